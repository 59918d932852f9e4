"""The result of selection: a run's checkpoints, those that are used, and their weights."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from averager.errors import OptionError
from averager.records import (
    Checkpoint,
    Mode,
    Note,
    PlannedInput,
    SkippedEntry,
    TimelineEntry,
    Trial,
    WeightVariant,
    format_full_name,
)
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.weighting import Uniform, Weighting


@dataclass(frozen=True, eq=False)
class RunCheckpoint:
    """One distinct checkpoint."""

    name: str  # relative to the root
    metadata: Checkpoint
    input: OpenCheckpoint

    @property
    def full_name(self) -> str:
        return format_full_name(self.name, self.metadata.key)

    def with_score(self, score: float | None) -> "RunCheckpoint":
        return dataclasses.replace(self, metadata=dataclasses.replace(self.metadata, score=score))


class RunListing(NamedTuple):
    """A timeline as plain data, which many plans may share."""

    entries: list[TimelineEntry]
    inputs: Mapping[str, PlannedInput]  # by full name


@dataclass(frozen=True)
class Selection:
    root: str
    is_explicit_list: bool  # the caller or a plan listed the checkpoints one by one
    is_ordered: bool
    timeline: Sequence[RunCheckpoint]  # oldest first
    used: Sequence[RunCheckpoint]  # likewise
    weights: Sequence[float]
    unselected: Mapping[RunCheckpoint, Note]  # the rest of the timeline, each with the reason
    skipped: Sequence[SkippedEntry]  # what is not on the timeline
    notes: Sequence[Note]
    metric: str | None = None
    mode: Mode | None = None
    trials: Sequence[Trial] = ()
    variant: WeightVariant = "raw"
    protects_root: bool = False  # every file below `root` belongs to the run
    listing: RunListing | None = None  # if set, it stands for `timeline` in the plan


def normalize_weights(weights: Sequence[float]) -> list[float]:
    """Scale `weights` to sum to 1. Those that already do stay unchanged."""
    peak = max(map(abs, weights))
    total = math.fsum(weight / peak for weight in weights)
    return list(weights) if abs(total * peak - 1) < 1e-12 else [weight / peak / total for weight in weights]


def assign_weights(selection: Selection, scheme: Weighting | Sequence[float] | None) -> Selection:
    scheme = Uniform() if scheme is None else scheme
    checkpoints = [checkpoint.metadata for checkpoint in selection.used]
    weights = [float(weight) for weight in (scheme(checkpoints) if callable(scheme) else scheme)]
    if len(weights) != len(checkpoints) or not all(map(math.isfinite, weights)):
        message = f"`weights` must give {len(checkpoints)} finite numbers, not {weights!s:.200}."
        raise OptionError(message, code="invalid_option", option="weights")
    peak = max(map(abs, weights), default=0)
    if not peak or abs(math.fsum(weight / peak for weight in weights)) < 1e-15 * len(weights):
        raise OptionError(
            "`weights` sum to zero, so they define no average.", code="invalid_option", option="weights"
        )
    weighted = list(zip(selection.used, weights, strict=True))
    unweighted = {
        checkpoint: Note("its weight is 0", "weight") for checkpoint, weight in weighted if not weight
    }
    return dataclasses.replace(
        selection,
        used=[checkpoint for checkpoint, weight in weighted if weight],
        weights=[weight for weight in weights if weight],
        unselected={**selection.unselected, **unweighted},
    )
