"""The in-place tensor operations that a running average needs from a framework.

The classes here implement them for numpy. Each framework's helpers subclass them.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from averager.dtypes import get_numpy_dtype
from averager.engine import kernel_loader
from averager.errors import FormatError
from averager.formats import registry
from averager.tensors.geometry import Box
from averager.tensors.lazy import InMemoryTensor

MIN_COMPILED_ELEMENTS = 1 << 20


class Sharding(Protocol):
    """The distribution of one tensor over ranks. Equal shardings give a rank the same elements."""

    @property
    def rank_count(self) -> int: ...

    @property
    def is_first_rank(self) -> bool: ...

    def get_box(self) -> Box | None:
        """Return this rank's part of the whole tensor, or None if that is not a single box."""

    def wrap_shard(self, shard: Any) -> Any:
        """Return the framework's distributed tensor for `shard`, without communication."""

    def select_shard(self, whole: Any) -> Any:
        """Return this rank's part of `whole`, without communication."""

    def gather_shards(self, shard: Any) -> Any:
        """Return the whole tensor. This is a collective call."""

    def gather_objects[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order. This is a collective call."""


def run_on_ranks[T](sharding: Sharding | None, function: Callable[[], T]) -> T:
    """Call `function`. If it raises on any rank, raise on every rank, so that none waits for the others."""
    if sharding is None:
        return function()
    try:
        result = function()
    except Exception as error:
        sharding.gather_objects(error)
        raise
    if errors := list(filter(None, sharding.gather_objects(cast(Exception | None, None)))):
        raise errors[0]
    return result


class UpdateTask(NamedTuple):
    """One tensor or shard, and its state for each decay."""

    name: str
    dtype: str  # of `value`
    value: Any
    state_dtype: str
    states: Sequence[Any]
    has_infinity: bool  # whether a state has infinite elements, as an attention mask does


class Operations:
    """Operations on one framework's tensors. None of them records gradients."""

    namespace: Any = np  # provides `isfinite`, `isnan`, `stack` and `where`

    def enter_raw_mode(self) -> AbstractContextManager[object]:
        """Disable gradients, automatic casts and floating-point warnings."""
        return np.errstate(all="ignore")

    def compute_fingerprint(self, model_or_tensor: Any) -> Hashable:
        """Return a value that changes if a tensor is added, moved or unfrozen; None if that is unknown."""
        return None

    def validate_model(self, model: Any) -> None:
        """Raise if the model's tensors cannot be read and written in place."""

    def list_shardings(self, model_or_tensor: Any) -> list[Sharding]:
        """Return the sharding of each sharded tensor."""
        return []

    def invalidate_caches(self, model: Any) -> None:
        """Make the next forward pass read the parameters again."""

    def split_sharding(self, tensor: Any) -> tuple[Any, Sharding | None]:
        """Return this rank's memory of `tensor`, and its sharding."""
        return np.asarray(tensor), None

    def get_trainability(self, name: str, tensor: Any) -> bool | None:
        """Return whether a parameter is trainable, or None for any other tensor."""
        return None

    def get_version(self, tensor: Any) -> int:
        """Return the number of in-place modifications, where the framework counts them."""
        return 0

    def get_layout(self, tensor: Any) -> Hashable:
        """Return the device and the memory format."""
        return None

    def get_host_addresses(self, task: UpdateTask) -> list[int] | None:
        """Return those of the value and the states, if all are gapless host memory in one element order."""
        arrays = [task.value, *task.states]
        is_flat = all(array.flags.c_contiguous and array.dtype.isnative for array in arrays)
        return [array.ctypes.data for array in arrays] if is_flat else None

    def get_thread_count(self) -> int:
        return 1

    def allocate_like(self, tensor: Any, dtype: str) -> Any:
        """Return zeros with the shape and the layout of `tensor`."""
        return np.zeros(tensor.shape, get_numpy_dtype(dtype))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(get_numpy_dtype(dtype), copy=False)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source

    def copy_to_host(self, tensor: Any) -> Any:
        return np.array(tensor)

    def to_native(self, tensor: InMemoryTensor) -> Any:
        return tensor.to_numpy()

    def interpolate(self, state: Any, value: Any, rate: float) -> Any:
        """Return state + (value - state) * rate in the dtype of `state`, and exactly `value` at rate 1."""
        value = value.astype(state.dtype)
        return value if rate == 1 else state + (value - state) * rate

    def create_updater(self) -> "Updater":
        return Updater(self)


class Updater:
    """Updates states without synchronising with the device.

    An element whose result is not finite keeps its state. That is an error, reported later, unless the
    value equals the state, as the infinities of a mask do.
    """

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._tasks: Sequence[UpdateTask] = ()
        self._compiled_updates: list[Any] = []
        self._invalid_names: set[str] = set()
        self._error_flags: dict[tuple[str, Hashable], Any] = {}  # by name and layout, on that device

    def set_tasks(self, tasks: Sequence[UpdateTask]) -> None:
        """Give large host states to the compiled kernel, if there is one, and route the others."""
        self._invalid_names.update(*(update.pop_invalid_names() for update in self._compiled_updates))
        self._all_tasks, self._compiled_updates = tasks, []  # the tasks keep the addresses valid
        hosted = {
            task.name: (task.name, math.prod(task.value.shape), addresses)
            for task in tasks
            if task.state_dtype == "float32" and (addresses := self._operations.get_host_addresses(task))
        }
        # The choice depends only on the model, so that a resumed run has the same bits.
        if sum(size for _, size, _ in hosted.values()) >= MIN_COMPILED_ELEMENTS and (
            module := _load_kernel()
        ):
            for dtype in module.DTYPES:
                if tensors := [
                    hosted[task.name] for task in tasks if task.dtype == dtype and task.name in hosted
                ]:
                    self._compiled_updates.append(module.CompiledUpdate(dtype, tensors))
            tasks = [task for task in tasks if task.dtype not in module.DTYPES or task.name not in hosted]
        self.route_tasks(tasks)

    def route_tasks(self, tasks: Sequence[UpdateTask]) -> None:
        """A subclass takes the tasks for which it has a faster path than `update_task`."""
        self._tasks = tasks

    def update_states(self, rates: Sequence[float]) -> None:
        for update in self._compiled_updates:
            update.run(rates, self._operations.get_thread_count())
        for task in self._tasks:
            self.update_task(task, rates)

    def update_task(self, task: UpdateTask, rates: Sequence[float]) -> None:
        operations, namespace = self._operations, self._operations.namespace
        key = task.name, operations.get_layout(task.states[0])
        for state, rate in zip(task.states, rates, strict=True):
            result = operations.interpolate(state, task.value, rate)
            is_finite = namespace.isfinite(result)
            is_error = (~is_finite & (operations.interpolate(state, task.value, 1) != state)).any()
            self._error_flags[key] = is_error | self._error_flags.get(key, is_error)
            operations.assign(state, namespace.where(is_finite, result, state))

    def pop_invalid_names(self) -> set[str]:
        """Return the tensors that had a non-finite value since the last call. This synchronises."""
        names = self._invalid_names.union(*(update.pop_invalid_names() for update in self._compiled_updates))
        names.update(name for (name, _), is_error in self._error_flags.items() if is_error)
        self._invalid_names, self._error_flags = set(), {}
        return names


def _load_kernel() -> Any:
    return kernel_loader.load_compiled_module(
        "averager.training.compiled_update", kernel_loader.BREAK_EVEN_ELEMENTS
    )


_NUMPY_OPERATIONS = Operations()


def find_operations(model_or_tensor: object) -> Operations:
    helpers = registry.find_framework_helpers(type(model_or_tensor))
    return helpers.OPERATIONS if helpers else _NUMPY_OPERATIONS


def create_partition_error(strategy: str, remedy: str) -> FormatError:
    return FormatError(
        f"The model's parameters are partitioned by {strategy}, and cannot be accessed in place. {remedy}",
        code="unsupported_sharding",
        strategy=strategy,
    )
