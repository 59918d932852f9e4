"""Builds a file that `torch.load` reads, without importing torch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from averager.engine.draft import Segment
from averager.errors import OutputError
from averager.tensors.geometry import compute_c_strides, invert_permutation, permute_items
from averager.tensors.lazy import Tensor, UnreadableTensor

from ..errors import WEIGHTS_ONLY
from ..pickles.arrays import ArrayOrigin, build_array_call
from ..pickles.nodes import Call, Global
from ..pickles.writer import InlineBytes, PersistentId, Pickler, Unshared
from ..zips import build_archive
from .reader import MARKER_MEMBER, STORAGE_CLASS_DTYPES, SUBCLASS_REBUILDERS

_STORAGE_CLASSES = {dtype: Global("torch", name) for name, dtype in STORAGE_CLASS_DTYPES.items()}
_UNTYPED_STORAGE = Global("torch.storage", "UntypedStorage")
_ORDERED_DICT = Global("collections", "OrderedDict")
_REBUILD_TYPED = Global("torch._utils", "_rebuild_tensor_v2")
_REBUILD_UNTYPED = Global("torch._utils", "_rebuild_tensor_v3")
# What `torch.load(weights_only=True)` allows, apart from the top level of torch.
_SAFE_GLOBALS = {"collections.OrderedDict", "collections.Counter", "builtins.set", "builtins.bytearray"}
_SAFE_PREFIXES = ("torch._utils._rebuild", "torch._tensor._rebuild", "torch.storage.", "_codecs.encode")
_MAX_CONSTANT_ARRAY_BYTES = 1 << 20


def build_checkpoint(tree: Any, protocol: int, *, mark: bool = False) -> tuple[list[Segment], set[str]]:
    """Return the archive, and the globals in it that require `weights_only=False`."""
    pickle_segments, storages, global_names = _pickle_tree(tree, protocol)
    # No `.format_version`: it makes torch compute offsets from the layout of its own writer.
    members: dict[str, Sequence[bytes | Tensor]] = {"data.pkl": pickle_segments, "byteorder": [b"little"]}
    members.update((f"data/{key}", (tensor,)) for key, tensor in enumerate(storages))
    members["version"] = [b"3\n"]
    if mark:
        members[MARKER_MEMBER] = [b"average\n"]
    other_globals = {
        name
        for name in global_names - _SAFE_GLOBALS
        if not name.startswith(_SAFE_PREFIXES) and name.rpartition(".")[0] != "torch"
    }
    return build_archive(members, "archive/"), other_globals


def _pickle_tree(tree: Any, protocol: int) -> tuple[list[bytes | Tensor], list[Tensor], set[str]]:
    """Return the pickle, its storages in key order, and its globals. The memo is freed on return."""
    encoder = _TensorEncoder()
    pickler = Pickler(protocol, encoder.reduce_tensor)
    return pickler.dump(tree), encoder.storages, pickler.globals


class _TensorEncoder:
    """Represents each tensor as its `origin` specifies, and collects the storages. Tied tensors share one."""

    def __init__(self) -> None:
        self.storages: list[Tensor] = []
        self._keys: defaultdict[str, dict[Hashable, str]] = defaultdict(dict)  # by class, then by identity

    def reduce_tensor(self, tensor: Tensor) -> Any:
        origin = tensor.origin
        if isinstance(tensor, UnreadableTensor):
            if isinstance(origin, Call):
                return origin
            message = f"A tensor in the newest input {tensor.problem}."
            raise OutputError(message, code="unsupported_tensor", suggestions=[WEIGHTS_ONLY])
        if isinstance(origin, ArrayOrigin) and origin.supports_dtype(tensor.dtype):
            return build_array_call(tensor, _read_constant_array(tensor) or InlineBytes(tensor), origin)
        if isinstance(origin, Global):  # a bare storage, whose dtype may have changed
            is_typed = origin.name in STORAGE_CLASS_DTYPES
            storage_class = _STORAGE_CLASSES.get(tensor.dtype, _UNTYPED_STORAGE) if is_typed else origin
            return self._add_storage(tensor, storage_class)
        call = self._build_rebuild_call(tensor)
        if not (isinstance(origin, tuple) and origin):
            return Unshared(call)
        for callee, arguments in origin:  # the parameter and subclass wrappers, innermost first
            if callee.path in SUBCLASS_REBUILDERS:
                subclass, state = arguments
                call = Call(callee, (call.callee, subclass, call.arguments, state))
            else:
                call = Call(callee, (call, *arguments))
        return call

    def _build_rebuild_call(self, tensor: Tensor) -> Call:
        stored, axes = tensor.to_storage_order()  # the inputs' layout is kept, so nothing is transposed
        strides = compute_c_strides(stored.shape)
        if axes is not None:
            strides = permute_items(strides, invert_permutation(axes))
        storage = self._add_storage(stored, _STORAGE_CLASSES.get(tensor.dtype, _UNTYPED_STORAGE))
        arguments = (storage, 0, (*tensor.shape,), strides, False, Call(_ORDERED_DICT))
        if tensor.dtype in _STORAGE_CLASSES:
            return Call(_REBUILD_TYPED, arguments)
        return Call(_REBUILD_UNTYPED, (*arguments, Global("torch", tensor.dtype)))

    def _add_storage(self, tensor: Tensor, storage_class: Global) -> PersistentId:
        keys, identity = self._keys[storage_class.path], tensor.identity
        if identity not in keys:
            keys[identity] = str(len(self.storages))
            self.storages.append(tensor)
        count = tensor.nbytes if storage_class is _UNTYPED_STORAGE else tensor.size
        return PersistentId(("storage", storage_class, keys[identity], "cpu", count))


def _read_constant_array(tensor: Tensor) -> bytes | None:
    """Return the bytes of a small array that is equal in all inputs, or else None.

    torch's restricted loader accepts bytes only as text, whose encoded length depends on the values.
    """
    inputs = getattr(tensor, "inputs", [tensor])
    if tensor.nbytes > _MAX_CONSTANT_ARRAY_BYTES or not all(
        isinstance(array.origin, ArrayOrigin) and (array.dtype, array.shape) == (tensor.dtype, tensor.shape)
        for array in inputs
    ):
        return None
    values = {array.read_array().tobytes() for array in inputs}
    return values.pop() if len(values) == 1 else None
