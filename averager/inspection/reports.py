"""The results of `inspect_checkpoint` and `diff_checkpoints`, as plain data."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from averager.records import SkippedEntry, to_json_value


class _Report:
    def to_dict(self: Any) -> dict[str, Any]:
        """Return the report as JSON values, without credentials. A non-finite number becomes None."""
        values: dict[str, Any] = to_json_value(dataclasses.asdict(self))
        return values


@dataclass(frozen=True)
class TensorReport:
    name: str
    dtype: str
    shape: tuple[int, ...]
    tied_to: str | None = None  # an earlier name of the same memory
    norm: float | None = None  # Euclidean, over the finite elements; only with `statistics`
    nonfinite_count: int | None = None


@dataclass(frozen=True)
class StateDictReport:
    key: str  # a value for the option `key`; empty for a bare state dict
    role: Literal["model", "ema", "snapshot", "module"]
    parameter_count: int  # elements, including buffers, and counting tied tensors once
    tensors: list[TensorReport]


@dataclass(frozen=True)
class CheckpointReport(_Report):
    path: str
    format: str | None  # None for a mapping in memory
    step: int | None
    epoch: float | None
    scores: dict[str, float]  # every other number that it stores
    is_average: bool
    parameter_count: int  # of the model and the other modules, without EMAs and snapshots
    state_dicts: list[StateDictReport]
    training_state: list[str]  # the keys and files that are only needed to resume training


@dataclass(frozen=True)
class RunEntry:
    path: str
    step: int | None = None
    epoch: float | None = None
    score: float | None = None
    distance: float | None = None  # from the previous checkpoint, relative to that one's norm


@dataclass(frozen=True)
class RunReport:
    options: dict[str, Any]  # those that select this run
    checkpoints: list[RunEntry]  # oldest first
    metric: str | None = None
    problem: str | None = None  # why only the names are listed


@dataclass(frozen=True)
class DirectoryReport(_Report):
    path: str
    runs: list[RunReport]
    skipped: list[SkippedEntry]  # the files that are in no run, such as copies


@dataclass(frozen=True)
class TensorMismatch:
    name: str
    dtypes: tuple[str, str]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class ConfigDifference:
    source: str  # the file or key that contains the setting
    key: str
    values: tuple[Any, Any]


@dataclass(frozen=True)
class TensorDistance:
    name: str
    distance: float  # |second - first| / |first|; infinite if first is zero or a non-finite element differs
    dtypes: tuple[str, str]


@dataclass(frozen=True)
class DiffReport(_Report):
    paths: tuple[str, str]
    missing: list[str]  # only in the first
    unexpected: list[str]  # only in the second
    mismatched: list[TensorMismatch]  # the shapes differ, or one is a float and the other is not
    config: list[ConfigDifference]
    distance: float  # over all float tensors
    tensors: list[TensorDistance]  # the largest distance first
