"""Keras weights in HDF5: `.weights.h5`, its shards, and the legacy `.h5`. Keras is never imported."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from averager.dtypes import INTEGER_ITEMSIZES
from averager.engine.draft import Draft
from averager.errors import FormatError, OutputError, Suggestion, UnknownFormatError
from averager.formats import registry
from averager.formats.protocol import Document, Format
from averager.formats.words import get_word_stems, make_word_set
from averager.storage.places import Place
from averager.tensors.lazy import Tensor, require_readable
from averager.tensors.tree import get_children

from ..directories.shards import read_shard_index
from ..errors import create_template_error, translate_parse_errors
from ..extras import import_extra
from ..keras_config import SETTING_NAME, EmbeddedKerasConfig
from ..state import OptimizerState
from . import hdf5

_AVERAGE_ATTRIBUTE = "averager"  # of the root group
_INDEX_SUFFIX = ".weights.json"  # x.weights.json lists x_00000.weights.h5 and the following shards
_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5")
_VARIABLE = re.compile(r"([^/]+/)*vars/.+")
_OPTIMIZER_WORDS = make_word_set(
    "opt optim optimizer optimizers adam adamw adamax nadam adadelta adafactor adagrad sgd rmsprop ftrl lamb "
    "lion muon"
)


class _Details(NamedTuple):
    groups: hdf5.Groups
    optimizer_paths: list[str]


class KerasWeightsFormat(Format):
    framework = "Keras"
    needs_suffix = True

    def __init__(self, name: str) -> None:
        self.name, self.suffixes = name, registry.SUFFIXES[name]

    def recognise(self, place: Place) -> bool:
        return place.head.startswith(b"\x89HDF") or _is_shard_index(place)

    def load(self, place: Place) -> Document:
        # HDF5 may contain any data, so only the name shows that h5py is worth installing.
        is_keras = registry.find_format_by_suffix(place.name) is WEIGHTS_H5 or _is_shard_index(place)
        import_extra("h5py", "keras", place.label, FormatError if is_keras else UnknownFormatError)
        groups: dict[str, Any] = {}
        tensors: dict[str, Tensor] = {}
        regions = [file.region for file in _list_hdf5_files(place)]
        for file_groups, file_tensors in map(hdf5.read_file, regions):
            groups |= file_groups
            tensors |= file_tensors
        named_optimizers, unnamed_optimizers = _find_optimizers(groups, tensors)
        details, root = _Details(groups, named_optimizers + unnamed_optimizers), groups["/"]
        document = Document(
            _build_tree(tensors, details.optimizer_paths),
            _detect_variant(groups, place.label),
            [region.file for region in regions],
            details,
            is_average=_AVERAGE_ATTRIBUTE in root,
            required=unnamed_optimizers,  # so that the model still loads if one is a layer after all
        )
        if SETTING_NAME in root:
            config = EmbeddedKerasConfig(root[SETTING_NAME], place.label, str(root.get("keras_version")))
            document.settings = {SETTING_NAME: config}
        return document

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        import_extra("h5py", "keras", "the output")
        tensors: dict[str, Tensor] = {}
        for name, node in (get_children(tree) or {}).items():
            tensors |= get_children(node) or {name: node}
        has_keras_names = all(_VARIABLE.fullmatch(str(name)) for name in tensors)
        if like is None and (self is LEGACY_H5 or not has_keras_names):
            raise create_template_error(f"A {self.suffixes[0]} file needs the variable paths of Keras")
        for name, tensor in tensors.items():
            require_readable(tensor, name, "the output")
            if self is LEGACY_H5 and tensor.dtype == "bfloat16":
                raise OutputError(
                    f"Tensor {name!r} would be bfloat16, which Keras cannot load from a legacy .h5 file.",
                    code="unsupported_dtype",
                    suggestions=[Suggestion("write float32", dtype="float32")],
                    tensor=name,
                    dtype=tensor.dtype,
                )
        self.require_dtypes(tensors, hdf5.DTYPES)
        groups = _remove_dropped_optimizers(like.details, tensors) if like else {}
        if mark:
            groups["/"] = {**groups.get("/", {}), _AVERAGE_ATTRIBUTE: "average"}
        # The attributes come from the input, and may be corrupt.
        with translate_parse_errors(like.files[0].label if like else "the output", "HDF5"):
            return Draft({"": hdf5.build_file(tensors, groups)}, loader="model.load_weights({path})")


def _is_shard_index(file: Place) -> bool:
    return file.name.lower().endswith(_INDEX_SUFFIX)


def _list_hdf5_files(file: Place) -> list[Place]:
    if _is_shard_index(file):
        return [file.parent / name for name in read_shard_index(file).shard_names]
    if (shard := _SHARD.fullmatch(file.name)) and (index := file.parent.find(shard[1] + _INDEX_SUFFIX)):
        # Not an UnknownFormatError, after which a directory would copy the shard as a sidecar file.
        raise FormatError(
            f"{file.label} is only one shard of {index.label}. Pass the index files as the inputs.",
            code="single_shard",
            path=file.label,
        )
    return [file]


def _detect_variant(groups: hdf5.Groups, label: str) -> KerasWeightsFormat:
    if groups["/"].keys() & {"layer_names", "layer_names0"} or "model_weights" in groups:
        return LEGACY_H5
    if any(_VARIABLE.fullmatch(f"{path}/0") for path in groups):
        return WEIGHTS_H5
    raise UnknownFormatError(
        f"The HDF5 file {label} contains no Keras weights. Check the path.", code="unknown_format", path=label
    )


def _find_optimizers(groups: hdf5.Groups, tensors: Mapping[str, Tensor]) -> tuple[list[str], list[str]]:
    """Return the groups that start with a step counter and have an optimizer's name, or else its slots."""
    named, unnamed = ["optimizer_weights"] if "optimizer_weights" in groups else [], []
    for name, tensor in tensors.items():
        if name.endswith("/vars/0") and tensor.dtype in INTEGER_ITEMSIZES and not tensor.shape:
            path = name.removesuffix("/vars/0")
            object_name = str(groups[f"{path}/vars"].get("name", ""))
            if get_word_stems(f"{path} {object_name.lower()}") & _OPTIMIZER_WORDS:
                named.append(path)
            elif "/layers/" not in f"/{path}" and _has_slots(path, tensors):
                unnamed.append(path)
    return named, unnamed


def _has_slots(path: str, tensors: Mapping[str, Tensor]) -> bool:
    """Return whether a group has arrays of several shapes, each of which a weight outside it has too."""
    inside = {
        tensor.shape for name, tensor in tensors.items() if name.startswith(f"{path}/") and tensor.shape
    }
    outside = {tensor.shape for name, tensor in tensors.items() if not name.startswith(f"{path}/")}
    return len(inside) > 1 and inside <= outside


def _build_tree(tensors: Mapping[str, Tensor], optimizer_paths: list[str]) -> dict[str, Any]:
    """Return the weights by their whole paths, and one entry for each outermost optimizer."""
    tree: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if owners := [path for path in optimizer_paths if name.startswith(f"{path}/")]:
            tree.setdefault(min(owners), OptimizerState({})).children[name] = tensor
        else:
            tree[name] = tensor
    return tree


def _remove_dropped_optimizers(details: _Details, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The legacy loader would take the empty group of a dropped optimizer for a corrupt one."""
    prefixes = (f"{path}/" for path in details.optimizer_paths)
    dropped = tuple(prefix for prefix in prefixes if not any(name.startswith(prefix) for name in tensors))
    return {path: group for path, group in details.groups.items() if not f"{path}/".startswith(dropped)}


WEIGHTS_H5, LEGACY_H5 = KerasWeightsFormat("keras-weights"), KerasWeightsFormat("keras-h5")
