"""Updates the states of a running average: fused on CUDA, and with list operations on the CPU."""

import functools
import importlib.util
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from averager.training.operations import Operations, Updater, UpdateTask

_FAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_BATCH_ELEMENTS_PER_THREAD = 1 << 18  # a batch is still in the cache when it is read a second time


def get_dense_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the strides of `empty_like(tensor)`, or None if they are contiguous."""
    if tensor.is_contiguous():
        return None
    dense = torch.empty_like(tensor, device="meta")
    return None if dense.is_contiguous() else dense.stride()


def is_flat(task: UpdateTask) -> bool:
    """Return whether the value and its states are gapless, with their elements in the same order."""
    value, state = task.value, task.states[0]
    has_same_order = (value.is_contiguous() and state.is_contiguous()) or value.stride() == state.stride()
    return bool(has_same_order and value.dtype in _FAST_DTYPES and not value.is_neg())


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def uses_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and _has_triton()


class TorchUpdater(Updater):
    """Sends each tensor to the fastest path that supports it. The base class takes the others."""

    def __init__(self, operations: Operations) -> None:
        super().__init__(operations)
        self._kernels: dict[Hashable, Any] = {}  # by device and state dtype; they keep the error flags
        self._batches: list[_CpuBatch] = []

    def route_tasks(self, tasks: Sequence[UpdateTask]) -> None:
        kernel_tasks: dict[Hashable, list[UpdateTask]] = {key: [] for key in self._kernels}
        cpu_tasks, other_tasks = [], []
        for task in tasks:
            if is_flat(task) and uses_kernel(task.value.device):
                kernel_tasks.setdefault((task.value.device, task.states[0].dtype), []).append(task)
            elif is_flat(task) and task.value.is_cpu and not task.has_infinity:
                cpu_tasks.append(task)
            else:
                other_tasks.append(task)
        for key, group in kernel_tasks.items():
            if key not in self._kernels:
                from .triton_kernel import FusedUpdate

                self._kernels[key] = FusedUpdate(group[0].value.device, group[0].states[0].dtype)
            self._kernels[key].set_tasks(group)
        self._batches = _create_batches(cpu_tasks)
        super().route_tasks(other_tasks)

    def update_states(self, rates: Sequence[float]) -> None:
        for kernel in self._kernels.values():
            kernel.launch(rates)
        for batch in self._batches:
            if not batch.try_update(rates):
                for task in batch.tasks:
                    self.update_task(task, rates)
        super().update_states(rates)

    def pop_invalid_names(self) -> set[str]:
        return (
            super().pop_invalid_names().union(*(each.pop_invalid_names() for each in self._kernels.values()))
        )


@dataclass
class _CpuBatch:
    """Flat slices of tensors of one dtype."""

    tasks: list[UpdateTask] = field(default_factory=list)
    element_count: int = 0

    def prepare(self, scratch: torch.Tensor | None) -> None:
        """`scratch` receives the values in the dtype of the states, if theirs is another."""
        self._values = [task.value for task in self.tasks]
        self._states = [list(states) for states in zip(*(task.states for task in self.tasks), strict=True)]
        self._scratch = None if scratch is None else scratch[: self.element_count]
        if self._scratch is not None:
            self._converted = list(self._scratch.split([value.numel() for value in self._values]))

    def try_update(self, rates: Sequence[float]) -> bool:
        """Update the states if every square is finite, which also rules out an overflow."""
        if self._scratch is None:
            values, checked = self._values, self._values
        else:
            torch._foreach_copy_(self._converted, self._values)
            values, checked = self._converted, [self._scratch]
        if not all(math.isfinite(torch.dot(each, each).tolist()) for each in checked):  # type: ignore[arg-type]
            return False
        for states, rate in zip(self._states, rates, strict=True):
            if rate == 1:
                torch._foreach_copy_(states, values)
            else:
                torch._foreach_lerp_(states, values, rate)
        return True


def _create_batches(tasks: Sequence[UpdateTask]) -> list[_CpuBatch]:
    limit = _BATCH_ELEMENTS_PER_THREAD * torch.get_num_threads()
    groups: dict[tuple[torch.dtype, torch.dtype], list[_CpuBatch]] = {}
    for task in tasks:
        batches = groups.setdefault((task.value.dtype, task.states[0].dtype), [_CpuBatch()])
        flat = [tensor.as_strided((tensor.numel(),), (1,)) for tensor in (task.value, *task.states)]
        for value, *states in zip(*(tensor.split(limit) for tensor in flat), strict=True):
            if batches[-1].element_count + value.numel() > limit:
                batches.append(_CpuBatch())
            batches[-1].tasks.append(task._replace(value=value, states=states))
            batches[-1].element_count += value.numel()
    for (value_dtype, state_dtype), batches in groups.items():
        size = max(batch.element_count for batch in batches)
        scratch = None if value_dtype == state_dtype else torch.empty(size, dtype=state_dtype, device="cpu")
        for batch in batches:
            batch.prepare(scratch)
    return [batch for batches in groups.values() for batch in batches]
