"""The pure function from evidence and options to selected checkpoints, and its open questions."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from averager.discovery.candidates import Candidate
from averager.errors import SelectionError, Suggestion
from averager.records import Mode, Note, rank_scores

type Window = tuple[float | None, float | None]
type Values = Mapping[Any, float]  # by checkpoint

BEST_SCORE: Mapping[Mode, float] = {"min": -1e300, "max": 1e300}


class Filters(NamedTuple):
    epochs: Window | None = None
    steps: Window | None = None
    every: int | None = None
    last: int | None = None
    best: int | None = None
    at_least: int | None = None
    is_weighted_by_order: bool = False

    @property
    def needs_order(self) -> bool:
        return bool(self.last or self.every or self.is_weighted_by_order)


class Evidence(NamedTuple):
    """One interpretation of a run: everything that the filters depend on."""

    ordered: Sequence[Candidate]  # oldest first
    unordered: Sequence[Candidate]
    epochs: Values
    steps: Values
    metric: str = ""
    mode: Mode = "max"
    scores: Values = MappingProxyType({})


class Ambiguity(NamedTuple):
    """An open question. It is an error only if an alternative selects other checkpoints."""

    code: str
    message: str
    alternatives: Sequence[Mapping[str, Any]]  # each replaces some fields of the `Evidence`
    suggestions: Sequence[Suggestion] = ()
    details: Mapping[str, Any] = MappingProxyType({})

    def to_error(self, label: str) -> SelectionError:
        details = {"path": label, **self.details}
        return SelectionError(
            f"{label}: {self.message}", code=self.code, suggestions=self.suggestions, **details
        )


class Outcome(NamedTuple):
    selected: list[Candidate]  # oldest first
    excluded: dict[Candidate, Note]
    shortfall: tuple[int, int] | None  # the requested and the available count, if there are too few


def is_in_window(value: float | None, window: Window | None) -> bool:
    if window is None:
        return True
    first, last = -math.inf if window[0] is None else window[0], math.inf if window[1] is None else window[1]
    return value is not None and first <= value <= last


def apply_filters(evidence: Evidence, filters: Filters) -> Outcome:
    selected = list(dict.fromkeys([*evidence.unordered, *evidence.ordered][::-1]))[::-1]
    excluded: dict[Candidate, Note] = {}
    shortfalls = []

    def keep(kept: Iterable[Candidate], reason: str, kind: str = "filter") -> None:
        kept, note = set(kept), Note(reason, kind)
        excluded.update((each, note) for each in selected if each not in kept)
        selected[:] = [each for each in selected if each in kept]

    def require(count: int) -> None:
        if len(selected) < min(count, filters.at_least or count):
            shortfalls.append((count, len(selected)))

    for axis, values, window in (
        ("epoch", evidence.epochs, filters.epochs),
        ("step", evidence.steps, filters.steps),
    ):
        if window:
            keep(values, f"its {axis} is not known")
            ends = ":".join("" if end is None else f"{end:.15g}" for end in window)
            keep(
                (each for each in selected if is_in_window(values[each], window)),
                f"not within {axis}s {ends}",
            )
    if filters.needs_order:
        keep(evidence.ordered, "has no step or epoch", "unplaced")
        keep(selected[:: -(filters.every or 1)], f"skipped by every {filters.every}")
    if filters.last:
        require(filters.last)
        keep(selected[-filters.last :], f"not among the last {filters.last}")
    if filters.best:
        keep(evidence.scores, f"has no {evidence.metric}", "unscored")
        ranked = [
            selected[i] for i in rank_scores([evidence.scores[each] for each in selected], evidence.mode)
        ]
        keep(ranked, f"its {evidence.metric} is not finite", "unscored")
        require(filters.best)
        keep(ranked[: filters.best], f"not among the best {filters.best}")
    return Outcome(selected, excluded, next(iter(shortfalls), None))


def select_unambiguously(
    evidence: Evidence, ambiguities: Iterable[Ambiguity], filters: Filters, label: str
) -> Outcome:
    """Select once for each alternative of each ambiguity, and raise if any result differs."""

    def get_result(outcome: Outcome) -> Collection[Candidate]:
        return outcome.selected if filters.is_weighted_by_order else set(outcome.selected)

    outcome = apply_filters(evidence, filters)
    for ambiguity in ambiguities:
        for alternative in ambiguity.alternatives:
            if get_result(apply_filters(evidence._replace(**alternative), filters)) != get_result(outcome):
                raise ambiguity.to_error(label)
    return outcome
