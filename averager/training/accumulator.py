"""The interface between `RunningAverage` and the two kinds of state."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from averager.errors import NumericError
from averager.state_dicts.builder import FlatStateDict
from averager.tensors.lazy import Tensor
from averager.training.decay import DecaySchedule
from averager.training.live_state import LiveTensor
from averager.training.operations import Sharding

_NUMERIC_PROBLEMS = {
    "nan_value": "contains NaN",
    "infinite_value": "has an infinity that is not the same in every update",
    "overflow": "overflows float64 when it is accumulated",
    "nonfinite_value": "contained NaN or an infinity. Those elements were left out of the average",
    "quantized_mismatch": "contains quantized codes that changed. Average the model before quantizing it",
}


def create_numeric_error(code: str, name: str, label: str) -> NumericError:
    return NumericError(f"In {label}, tensor {name!r} {_NUMERIC_PROBLEMS[code]}.", code=code, tensor=name)


class AveragedState(NamedTuple):
    state_dict: FlatStateDict
    copied_names: list[str]  # of the tensors that are not averaged


class Accumulator(Protocol):
    """The state of every decay of one `RunningAverage`. An `index` selects one of `schedules`."""

    schedules: Sequence[DecaySchedule]
    source: Any  # the attached model, if any

    @property
    def sharding(self) -> Sharding | None:
        """That of the tensor that spans the most ranks."""

    def attach(self, source: Any, averaged_names: Collection[str]) -> None: ...

    def update(self, source: Any, label: str) -> Mapping[str, Tensor]:
        """Add one sample to every average, count it in `schedules`, and return its tensors."""

    def reset(self, index: int) -> None: ...

    def raise_deferred_error(self) -> None:
        """Raise what `update` could not, because detecting it needs a synchronisation."""

    def compute_average(self, index: int, *, is_rounded: bool, is_needed: bool = True) -> AveragedState:
        """Return host copies. A rank on which the result is not needed only takes part in the gathering."""

    def iterate_assignments(
        self, index: int, targets: Mapping[str, LiveTensor], label: str
    ) -> Iterator[tuple[LiveTensor, LiveTensor]]:
        """Yield the (target, value) pairs that put the average into a model."""

    def export_state(self, *, gather: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return JSON-compatible metadata, and the entries with tensors."""

    def import_state(self, metadata: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        """Restore a new accumulator. A corrupt state raises LookupError, TypeError or ValueError."""
