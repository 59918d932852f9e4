"""Indexes the tensors in a file that `torch.save` wrote, without importing torch."""

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

from averager.dtypes import ITEMSIZES
from averager.errors import UnknownFormatError
from averager.storage.files import BytesFile, Region
from averager.tensors.geometry import Shape
from averager.tensors.lazy import Stored, Tensor, UnreadableTensor, create_unsupported_tensor
from averager.tensors.tree import to_builtin_value

from ..errors import TorchScriptError, translate_parse_errors
from ..pickles import arrays
from ..pickles.nodes import REQUIRES_GRAD, Call, Global
from ..pickles.reader import Reducers, Unpickler
from ..views import TransformedTensor
from ..zips import ZipReader

type _StorageLocator = Callable[[str, int], Region]  # takes the key of a storage and its size in bytes

STORAGE_CLASS_DTYPES = {
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
MARKER_MEMBER = "averager"  # a zip member that torch ignores
SUBCLASS_REBUILDERS = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_PARAMETER_REBUILDERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_TENSOR_REBUILDER = "torch._utils._rebuild_tensor_v2"
_LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_WINDOW_BYTES = 1 << 22
# By the function that rebuilds such a tensor: the end of the sentence "Tensor NAME in PATH ...".
_UNREADABLE_TENSORS = {
    "_rebuild_qtensor": "is quantized. Average the checkpoints before quantizing",
    "_rebuild_sparse_tensor": "is sparse. Save it with .to_dense()",
    "_rebuild_nested_tensor": "is a nested tensor. Save it as dense tensors",
    "_rebuild_meta_tensor_no_storage": "is a meta tensor without values. Save the model after loading it",
    "_rebuild_device_tensor_from_numpy": "was saved from an XLA device. Save it with .cpu()",
    "_rebuild_wrapper_subclass": (
        "is a DTensor or another wrapper subclass, of which the file contains at most one rank's shard. "
        "Save the full state dict, or use torch.distributed.checkpoint"
    ),
}


def parse_shape(size: Any) -> Shape:
    """Return a pickled `torch.Size` as a validated tuple."""
    shape = tuple(to_builtin_value(size))
    if len(shape) > 32 or not all(type(extent) is int and 0 <= extent < 2**40 for extent in shape):
        raise ValueError("a tensor has an invalid shape")
    return shape


def is_legacy_format(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:24]


def read_checkpoint(region: Region) -> tuple[Any, int, bool]:
    """Return the tree, the pickle protocol, and whether the file is marked as an average."""
    with translate_parse_errors(region.file.label, "torch"):
        head = region.read(0, min(24, region.size))
        return _read_legacy_file(region) if is_legacy_format(head) else _read_zip_file(region)


def _read_zip_file(region: Region) -> tuple[Any, int, bool]:
    archive, path = ZipReader(region, is_torch_archive=True), region.file.label
    if "constants.pkl" in archive:
        message = f"{path} is a TorchScript program, not a checkpoint. Save the model's state_dict() instead."
        raise TorchScriptError(message, code="torchscript_file", path=path)
    if "data.pkl" not in archive:
        message = f"{path} is a zip archive that torch.save did not write. Extract it, or check the file."
        raise UnknownFormatError(message, code="unknown_format", path=path)
    is_big_endian = "byteorder" in archive and archive.get_member("byteorder").read() == b"big"
    pickle_region = archive.get_member("data.pkl")
    if pickle_region.crc and pickle_region.compute_crc() != pickle_region.crc:
        raise ValueError("data.pkl fails its CRC check")

    def locate_storage(key: str, size: int) -> Region:
        member = archive.get_member(f"data/{key}")
        if size > member.size:
            raise ValueError(f"storage {key!r} requires {size:,} bytes, but {member.size:,} are stored")
        return member

    reducers = _create_reducers(path, is_big_endian)
    fast_paths = {_TENSOR_REBUILDER: _TensorFastPath(locate_storage, reducers[_TENSOR_REBUILDER])}
    persistent_load = functools.partial(_load_storage, locate_storage)
    unpickler = Unpickler(pickle_region, reducers, persistent_load, _WINDOW_BYTES, fast_paths)
    return unpickler.load(), unpickler.protocol, MARKER_MEMBER in archive


def _read_legacy_file(region: Region) -> tuple[Any, int, bool]:
    """The storages follow the pickles, so one pass collects their sizes and a second creates the tensors."""
    sizes: dict[str, int] = {}

    def record_size(key: str, size: int) -> Region:
        sizes.setdefault(key, size)
        return region._replace(size=size)

    scanner = Unpickler(region, persistent_load=functools.partial(_load_storage, record_size))
    _magic, _version, _system = scanner.load(), scanner.load(), scanner.load()
    tree_offset = scanner.position
    _tree, keys = scanner.load(), scanner.load()
    storages, offset = {}, scanner.position
    for key in keys:  # each is an 8-byte element count, then little-endian data on any host
        storages[key] = region.part(offset + 8, sizes[key])
        offset += 8 + sizes[key]
    persistent_load = functools.partial(_load_storage, lambda key, _: storages[key])
    unpickler = Unpickler(region, _create_reducers(region.file.label, is_big_endian=False), persistent_load)
    unpickler.position = tree_offset
    return unpickler.load(), unpickler.protocol, False


def _load_storage(locate_storage: _StorageLocator, persistent_id: Any) -> Any:
    """Return a storage as a flat tensor whose `origin` is the storage class."""
    if persistent_id[0] == "module":  # a legacy file stores the source code of a module with its class
        return persistent_id[1]
    _, storage_class, key, _device, count, *view = persistent_id
    default_dtype = "int32" if storage_class.name == "QInt32Storage" else "uint8"
    dtype = STORAGE_CLASS_DTYPES.get(storage_class.name, default_dtype)
    region, start = locate_storage(key, int(count) * ITEMSIZES[dtype]), 0
    if view and view[0]:
        _, start, count = view[0]
    return Stored(dtype, (count,), region, start * ITEMSIZES[dtype], None, storage_class)


def _create_reducers(path: str, is_big_endian: bool) -> Reducers:
    def create_view(arguments: Any, dtype: str, flags: Any) -> Tensor:
        storage, offset, shape, strides = arguments[:4]
        origin = REQUIRES_GRAD if len(arguments) > 4 and arguments[4] is True else None
        try:
            start = storage.offset + int(offset) * ITEMSIZES[dtype]
            tensor = Stored(dtype, shape, storage.region, start, strides, origin)
        except ValueError as error:  # reported later, with the name of the tensor
            return UnreadableTensor(f"is corrupt: {error}. Copy or save the file again")
        if not (is_big_endian or flags):
            return tensor
        flags = flags or {}
        return TransformedTensor(tensor, is_big_endian, bool(flags.get("neg")), bool(flags.get("conj")))

    def reduce_typed_tensor(arguments: Any) -> Tensor:
        return create_view(arguments, arguments[0].dtype, arguments[6] if len(arguments) > 6 else None)

    def reduce_untyped_tensor(arguments: Any) -> Tensor:
        dtype = arguments[6].name
        if dtype in ITEMSIZES:
            return create_view(arguments, dtype, arguments[7] if len(arguments) > 7 else None)
        return create_unsupported_tensor(dtype, Call(Global("torch._utils", "_rebuild_tensor_v3"), arguments))

    def reduce_subclass(callee: Global, arguments: Any) -> Tensor:
        rebuilder, subclass, inner_arguments, state = arguments
        tensor = reducers[rebuilder.path](inner_arguments) if rebuilder.path in reducers else None
        if isinstance(tensor, Tensor) and not isinstance(tensor, UnreadableTensor):
            return _wrap_tensor(callee, (tensor, subclass, state))
        problem = tensor.problem if tensor else _UNREADABLE_TENSORS["_rebuild_wrapper_subclass"]
        return UnreadableTensor(problem, Call(callee, arguments))

    reducers: dict[str, Callable[[Any], Any]] = {
        "torch._utils._rebuild_tensor": reduce_typed_tensor,
        _TENSOR_REBUILDER: reduce_typed_tensor,
        "torch._utils._rebuild_tensor_v3": reduce_untyped_tensor,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda arguments: arguments[0],
        **{name: functools.partial(reduce_subclass, _parse_global(name)) for name in SUBCLASS_REBUILDERS},
    }
    return {**reducers, **_STATIC_REDUCERS, **arrays.create_reducers(path)}


def _parse_global(name: str) -> Global:
    return Global(*name.rsplit(".", 1))


def _wrap_tensor(callee: Global, arguments: Any) -> Tensor:
    """Return the tensor `arguments[0]`, with the callee and the other arguments appended to its `origin`."""
    tensor: Tensor = copy.copy(arguments[0])
    if isinstance(tensor, UnreadableTensor):
        tensor.origin = tensor.origin and Call(callee, (tensor.origin, *arguments[1:]))
    else:
        tensor.origin = (*(tensor.origin or ()), (callee, arguments[1:]))
    return tensor


def _reduce_unreadable_tensor(name: str, arguments: Any) -> Tensor:
    return UnreadableTensor(_UNREADABLE_TENSORS[name], Call(Global("torch._utils", name), arguments))


_STATIC_REDUCERS = {
    **{
        f"torch._utils.{name}": functools.partial(_reduce_unreadable_tensor, name)
        for name in _UNREADABLE_TENSORS
    },
    **{name: functools.partial(_wrap_tensor, _parse_global(name)) for name in _PARAMETER_REBUILDERS},
}

_PUT = rb"(?:r....|q.|)"
_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....)"
_TUPLE = rb"(?:(\)|%b{1,3}[\x85-\x87]|\(%b*t)%b)" % (_INT, _INT, _PUT)
# The opcodes after the callee in `_rebuild_tensor_v2(("storage", class, key, device, count), offset, shape,
# strides, False, OrderedDict())`. Of the objects that they memoize, only the key is ever referenced again.
_TENSOR_OPCODES = re.compile(
    rb"\(\((%b%b)X[\x01-\x09]\0\0\0(\d+)r(....)%b(%b)t%bQ(%b)%b%b\x89%b\)R%bt%bR"
    % (_GET, _GET, _GET, _INT, _PUT, _INT, _TUPLE, _TUPLE, _GET, _PUT, _PUT),
    re.DOTALL,
)


class _TensorFastPath:
    """Parses all opcodes of a plain tensor with one regular expression, which halves the planning time.

    The first tensor of each dtype and geometry is created by the unpickler, and later ones are copies of it.
    """

    def __init__(self, locate_storage: _StorageLocator, reduce_tensor: Callable[[Any], Any]) -> None:
        self._locate_storage, self._reduce_tensor = locate_storage, reduce_tensor
        self._templates: dict[tuple[bytes, ...], tuple[Stored, int]] = {}  # with the size of the storage

    def __call__(self, data: bytes, offset: int, memo: dict[int, Any]) -> tuple[Any, int] | None:
        match = _TENSOR_OPCODES.match(data, offset)
        if match is None:
            return None
        storage_type, key_digits, memo_index, count, storage_offset, shape, strides = match.groups()
        key = memo[int.from_bytes(memo_index, "little")] = key_digits.decode()
        signature = (storage_type, count, storage_offset, shape, strides)
        if template := self._templates.get(signature):
            return template[0].with_region(self._locate_storage(key, template[1])), match.end()
        opcodes = Region.from_file(BytesFile(b"(%b%b%b%b%bt." % signature, ""))
        tag, storage_class, element_count, *geometry = Unpickler(opcodes).load(memo)
        storage = _load_storage(self._locate_storage, (tag, storage_class, key, None, element_count))
        tensor = self._reduce_tensor((storage, *geometry))
        if type(tensor) is Stored and type(storage_class) is Global:
            self._templates[signature] = tensor, storage.nbytes
        return tensor, match.end()
