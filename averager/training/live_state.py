"""The tensors of a live model, by reference: on their own devices, and as this rank's shards."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from averager.dtypes import STORAGE_DTYPES
from averager.errors import MismatchError, format_name_list
from averager.formats import memory
from averager.state_dicts.matching import match_tensor_names
from averager.tensors.lazy import InMemoryTensor, Tensor, TensorSpec, UnreadableTensor, require_readable
from averager.tensors.tree import MAX_DEPTH
from averager.training import model_state
from averager.training.operations import Sharding, find_operations


class LiveTensor(TensorSpec):
    """A framework's tensor. `shape` is that of the whole tensor, and `local` is this rank's memory."""

    __slots__ = ("is_trainable", "local", "native", "operations", "sharding", "spec")

    def __init__(self, native: Any, name: str = "", spec: Tensor | None = None) -> None:
        if (spec := spec or memory.to_tensor(native, values=False)) is None:
            raise TypeError(f"{name!r} is not a tensor")
        super().__init__(spec.dtype, spec.shape, spec.identity)
        self.native, self.spec, self.operations = native, spec, find_operations(native)
        self.is_trainable = self.operations.get_trainability(name, native)
        self.local: Any
        self.sharding: Sharding | None
        is_readable = not isinstance(spec, UnreadableTensor)
        self.local, self.sharding = self.operations.split_sharding(native) if is_readable else (None, None)

    @property
    def is_frozen(self) -> bool:
        return self.is_trainable is False

    @property
    def address(self) -> Hashable:
        """Equal for tensors that are the same memory on this rank."""
        is_sharded = self.sharding is not None
        return LiveTensor(self.local).identity if is_sharded else self.identity

    def wrap_local(self, local: Any) -> "LiveTensor":
        """Return the tensor that has the sharding of this one, and `local` as this rank's memory."""
        return LiveTensor(self.sharding.wrap_shard(local) if self.sharding else local)

    def allocate_like(self, dtype: str) -> "LiveTensor":
        return self.wrap_local(self.operations.allocate_like(self.local, dtype))

    def clone(self) -> "LiveTensor":
        clone = self.allocate_like(self.dtype)
        clone.assign(self)
        return clone

    def can_assign(self, source: "LiveTensor") -> bool:
        return self.shape == source.shape and source.sharding in (None, self.sharding)

    def assign(self, source: "LiveTensor") -> None:
        """Copy `source`, which is whole or has the same sharding, into this tensor's memory."""
        local = source.local
        if source.operations is not self.operations:
            local = self.operations.to_native(source.copy_to_memory())
        if self.sharding and not source.sharding:
            local = self.sharding.select_shard(local)
        self.operations.assign(self.local, local)

    def gather(self) -> "LiveTensor":
        """Return the whole tensor. This is a collective call if it is sharded."""
        return LiveTensor(self.sharding.gather_shards(self.local)) if self.sharding else self

    def copy_to_host(self) -> Any:
        """Return a copy in host memory, with the same sharding."""
        local = self.operations.copy_to_host(self.local)
        return self.sharding.wrap_shard(local) if self.sharding else local

    def copy_to_memory(self) -> InMemoryTensor:
        """Return a contiguous copy of this rank's memory."""
        tensor = memory.to_tensor(self.operations.copy_to_host(self.local))
        assert isinstance(tensor, InMemoryTensor)
        return InMemoryTensor(tensor.array.astype(STORAGE_DTYPES[self.dtype], "C", copy=False), self.dtype)


class LiveState(NamedTuple):
    tensors: dict[str, LiveTensor]
    extras: dict[str, Any]
    auxiliary_tensor_names: frozenset[str]


def read_live_state(source: Any, label: str) -> LiveState:
    """Return references to the tensors of `source`. Only a frozen parameter may be unreadable."""
    for model in iterate_members(source):
        find_operations(model).validate_model(model)
    state = model_state.flatten_tree(memory.to_tree(source, label, values=False, live_extras=True), label)
    tensors = {}
    for name, spec in state.tensors.items():
        is_described = isinstance(spec, TensorSpec | UnreadableTensor) or isinstance(spec.origin, np.ndarray)
        native = spec.origin if is_described else spec.to_numpy()
        tensors[name] = LiveTensor(native, name, spec)
        if not tensors[name].is_frozen:
            require_readable(spec, name, label)
    return LiveState(tensors, state.extras, frozenset(state.auxiliary_tensor_names))


def iterate_members(source: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the unwrapped models and the other leaves of `source`, which may be a nested container."""
    if isinstance(source, Mapping | list | tuple):
        if depth < MAX_DEPTH and not isinstance(source, memory.ArrayMapping):
            for child in source.values() if isinstance(source, Mapping) else source:
                yield from iterate_members(child, depth + 1)
    else:
        yield memory.unwrap_model(source)


def get_widest_sharding(shardings: Iterable[Sharding | None]) -> Sharding | None:
    return max(filter(None, shardings), key=lambda sharding: sharding.rank_count, default=None)


def find_model_sharding(source: Any) -> Sharding | None:
    members = iterate_members(source)
    return get_widest_sharding(
        each for member in members for each in find_operations(member).list_shardings(member)
    )


def compute_fingerprint(source: Any, depth: int = 0) -> Hashable:
    """Return a value that is equal as long as `read_live_state` gives the same tensors, or else None."""
    if not isinstance(source, Mapping):
        return find_operations(source).compute_fingerprint(source)
    if depth > MAX_DEPTH or isinstance(source, memory.ArrayMapping):
        return None
    children = [compute_fingerprint(child, depth + 1) for child in source.values()]
    return None if None in children else (*source, *children)


def find_volatile_names(source: Any, tensors: Mapping[str, LiveTensor], label: str) -> set[str]:
    """Return the names for which each call of `state_dict` gives a new copy, not the model's memory."""
    addresses = {tensor.address for tensor in read_live_state(source, label).tensors.values()}
    readable = ((name, tensor) for name, tensor in tensors.items() if tensor.local is not None)
    return {name for name, tensor in readable if tensor.address not in addresses}


def rename_tensors[T: Tensor](
    tensors: Mapping[str, T], expected: Mapping[str, Tensor], label: str
) -> Mapping[str, T]:
    """Return `tensors` under the names of earlier updates, from which they may differ by wrapper prefixes."""
    if not expected or tensors.keys() == expected.keys():
        return tensors
    match = match_tensor_names(expected, tensors)
    missing = [name for name in match.missing if not memory.is_extra_state_key(name)]
    unexpected = [name for name in match.unexpected if not memory.is_extra_state_key(name)]
    if missing or unexpected:
        raise create_name_error(label, missing, unexpected)
    renamed = {name: tensors[counterpart] for name, counterpart in match.pairs.items()}
    return renamed | {name: tensors[name] for name in match.unexpected}


def create_name_error(label: str, missing: list[str], unexpected: list[str]) -> MismatchError:
    groups = {"missing": missing, "unexpected": unexpected}
    listed = [
        f"{kind} {format_name_list(list(map(repr, names)), 3)}" for kind, names in groups.items() if names
    ]
    return MismatchError(
        f"The tensor names of {label} differ from those of the running average: {'; '.join(listed)}. "
        "Use one model throughout.",
        code="tensor_mismatch",
        tensor=(missing + unexpected)[0],
    )


def validate_compatible(name: str, tensor: Tensor, dtype: str, shape: tuple[int, ...], label: str) -> None:
    if tensor.shape != shape or model_state.get_dtype_kind(tensor.dtype) != model_state.get_dtype_kind(dtype):
        raise MismatchError(
            f"Tensor {name!r} is {tensor.dtype} {tensor.shape} in {label}, but {dtype} {shape} in the "
            "running average. Use one model throughout.",
            code="tensor_mismatch",
            tensor=name,
        )


def match_swap_targets(
    averaged: Mapping[str, Tensor], targets: Mapping[str, LiveTensor], label: str
) -> dict[str, LiveTensor]:
    """Return the target of each name of an average, which must cover every trainable parameter."""
    match = match_tensor_names(averaged, targets)
    missing = [name for name in match.missing if not memory.is_extra_state_key(name)]
    unexpected = [name for name in match.unexpected if targets[name].is_trainable]
    if missing or unexpected:
        raise create_name_error(label, missing, unexpected)
    matched: dict[str, LiveTensor] = {}
    first_names: dict[Hashable, str] = {}
    for name, counterpart in match.pairs.items():
        target, spec = targets[counterpart], averaged[name]
        if memory.is_extra_state_key(name) or target.local is None or target.size == spec.size == 0:
            continue
        validate_compatible(name, target, spec.dtype, spec.shape, label)
        first_name = first_names.setdefault(target.identity, name)
        if first_name == name:
            matched[name] = target
        elif averaged[first_name].identity != spec.identity:
            raise MismatchError(
                f"Tensors {first_name!r} and {name!r} are tied in {label}, but not in the running average.",
                code="tied_tensor_mismatch",
                tensor=name,
            )
    return matched
