"""Reads and writes the file of `paddle.save`, one pickle of numpy arrays, without importing paddle."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from averager.dtypes import ITEMSIZES
from averager.engine.draft import Draft
from averager.formats.protocol import Document, Format
from averager.formats.registry import SUFFIXES
from averager.storage.files import Region
from averager.storage.places import Place
from averager.storage.streams import StagedFile
from averager.tensors.lazy import Stored, Tensor
from averager.tensors.tree import DELETE, KeyPath, get_children, replace_nodes

from ..errors import translate_parse_errors
from ..pickles import arrays
from ..pickles.nodes import Call, Global
from ..pickles.reader import Unpickler
from ..pickles.writer import InlineBytes, Pickler
from ..torch.reader import is_legacy_format

_PICKLE_HEADERS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"
_MARKER = b"\naveraged\n"  # follows the STOP opcode, so loaders ignore it
# Paddle reads uint16 as bfloat16, and saves float8 as int8.
DTYPES = {name for name in ITEMSIZES if not name.startswith(("float8", "uint"))} | {"uint8"}
_ARRAY_ONLY_DTYPES = {"uint32", "uint64"}  # a file may contain such numpy arrays, as for a random state
_TUPLE = Global("builtins", "tuple")
_FORMAT_GLOBALS = ("numpy.", "builtins.tuple", "collections.OrderedDict", "_codecs.encode")


class PaddleFormat(Format):
    name = "paddle"
    framework = "Paddle"
    suffixes = SUFFIXES[name]

    def recognise(self, place: Place) -> bool:
        return place.head.startswith(_PICKLE_HEADERS) and not is_legacy_format(place.head)

    def load(self, place: Place) -> Document:
        file = place.file
        reducers = {
            **arrays.create_reducers(file.label, is_paddle=True),
            "builtins.tuple": _reduce_named_tensor,
            "builtins.eval": _reduce_dense_tensor,
            "paddle.framework.io_utils._reconstruct_dense_tensor_data": lambda arguments: arguments[0],
        }
        with translate_parse_errors(file.label, "Paddle"):
            unpickler = Unpickler(Region.from_file(file), reducers)
            tree, parameter_names = _resolve_tables(unpickler.load())
            end = unpickler.position
            is_average = file.size - end == len(_MARKER) and file.read(end, len(_MARKER)) == _MARKER
        return Document(tree, self, [file], parameter_names, is_average)

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        self.require_dtypes(tree, DTYPES | _ARRAY_ONLY_DTYPES if like else DTYPES)
        if like and isinstance(like.details, dict):  # paddle.load fails on a name without its tensor
            children = get_children(tree) or {}
            parameter_names = {key: name for key, name in like.details.items() if key in children}
            tree = replace_nodes(tree, {(_NAME_TABLE,): parameter_names})
        pickler = Pickler(4, _build_tensor_call)
        segments = pickler.dump(tree)
        if mark:
            segments.append(_MARKER)
        other_globals = {path for path in pickler.globals if not path.startswith(_FORMAT_GLOBALS)}
        return Draft({"": list(segments)}, other_globals, loader="paddle.load({path})")


def _resolve_tables(tree: Any) -> tuple[Any, Any]:
    """Return `tree` with sliced arrays joined and Paddle's tables removed, and the parameter name table."""
    children = get_children(tree) or {}
    changes: dict[KeyPath, Any] = {(key,): DELETE for key in (_NAME_TABLE, _SLICE_TABLE) if key in children}
    for name, entry in children.get(_SLICE_TABLE, {}).items():
        changes |= {(key,): DELETE for key in entry["slices"]}
        changes[name,] = _join_slices([children[key] for key in entry["slices"]], entry["OriginShape"])
    return replace_nodes(tree, changes), children.get(_NAME_TABLE)


def _reduce_named_tensor(arguments: Any) -> Tensor | None:
    """Outside a flat state dict, Paddle saves a tensor as a pair of its parameter name and its array."""
    match arguments:
        case ((str(name), Tensor() as tensor),):
            tensor = copy.copy(tensor)
            tensor.origin = name
            return tensor
    return None


def _reduce_dense_tensor(arguments: Any) -> Tensor | None:
    match arguments:
        case ("data", {"data": Tensor() as tensor}):
            return tensor
    return None


def _join_slices(slices: list[Stored], shape: Any) -> Stored:
    """With protocols 2 and 3, Paddle splits an array of 1 GiB or more into flat slices."""
    regions = [tensor.region for tensor in slices]
    file = StagedFile(_concatenate_regions, regions, sum(region.size for region in regions))
    return Stored(slices[0].dtype, shape, Region.from_file(file))


def _concatenate_regions(regions: Sequence[Region]) -> Iterator[bytes]:
    for region in regions:
        yield from region.iter_blocks()


def _build_tensor_call(tensor: Tensor) -> Call:
    stored, axes = tensor.to_storage_order()
    is_fortran = axes == tuple(reversed(range(len(tensor.shape))))
    uses_ml_dtypes = isinstance(tensor.origin, arrays.ArrayOrigin) and tensor.origin.uses_ml_dtypes
    payload = InlineBytes(stored if is_fortran else tensor)
    origin = arrays.ArrayOrigin(uses_ml_dtypes=uses_ml_dtypes)
    array = arrays.build_array_call(tensor, payload, origin, is_fortran=is_fortran)
    return Call(_TUPLE, ((tensor.origin, array),)) if isinstance(tensor.origin, str) else array
