"""Temporarily replaces a live model's weights in place, and restores every bit afterwards."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from averager.errors import MismatchError
from averager.formats import memory
from averager.training import live_state
from averager.training.live_state import LiveTensor
from averager.training.operations import find_operations

_LABEL = "the model"

type Assignments = Callable[[Mapping[str, LiveTensor], str], Iterable[tuple[LiveTensor, LiveTensor]]]


class WeightSwap:
    """The constructor assigns new values to the model's tensors, and `restore` undoes that."""

    def __init__(self, model: Any, iterate_assignments: Assignments) -> None:
        self._model = model
        self._invalidate_caches()
        self._tensors = live_state.read_live_state(model, _LABEL).tensors
        volatile_names = live_state.find_volatile_names(model, self._tensors, _LABEL)
        volatile = {self._tensors[name].identity: name for name in volatile_names}
        # A forward pass can change any buffer, whether or not it is averaged.
        self._backups = {
            tensor.identity: tensor.clone()
            for name, tensor in self._tensors.items()
            if tensor.is_trainable is None
            and name not in volatile_names
            and not memory.is_extra_state_key(name)
        }
        try:
            for target, value in iterate_assignments(self._tensors, _LABEL):
                if name := volatile.get(target.identity):
                    raise MismatchError(
                        f"The model's state_dict() returns a copy of tensor {name!r}, which therefore cannot "
                        "be swapped in place. Load the average into a second model with load_average.",
                        code="tensor_not_writable",
                        tensor=name,
                    )
                if target.identity not in self._backups:
                    self._backups[target.identity] = target.clone()
                target.assign(value)
        except BaseException:
            self.restore()
            raise

    def restore(self) -> None:
        backups = {
            name: backup for name, t in self._tensors.items() if (backup := self._backups.get(t.identity))
        }
        for name, backup in backups.items():
            self._tensors[name].assign(backup)
        self._invalidate_caches()
        # The model may have been moved to another device, or may have replaced a buffer.
        for name, tensor in live_state.read_live_state(self._model, _LABEL).tensors.items():
            if (
                name in backups
                and tensor.address != self._tensors[name].address
                and tensor.can_assign(backups[name])
            ):
                tensor.assign(backups[name])

    def _invalidate_caches(self) -> None:
        for member in live_state.iterate_members(self._model):
            find_operations(member).invalidate_caches(member)
