"""Selects the rank of the output from the error at each rank, and reports that error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from averager.errors import NumericError, OptionError, Suggestion
from averager.formats.adapters import MERGE_REMEDY, LoraModule
from averager.lora.algebra import MAX_TOTAL_RANK, UpdateErrors
from averager.records import Note

type RankOption = int | Literal["exact"] | None

TARGET_ERROR = 0.01  # for an automatically selected rank
WARNING_ERROR = 0.05  # up to this the factor mean is preferred: it keeps the rank and can be trained further
MAX_ERROR = 0.25  # unless the caller passes `rank`


class RankSelection(NamedTuple):
    rank: int | None  # None for the elementwise mean of the factors
    error: float
    worst_module: str
    is_estimate: bool = False


@dataclass(frozen=True)
class RankSelector:
    """The measured errors of an adapter's modules, and the constraints on the output's rank."""

    errors: Mapping[LoraModule, UpdateErrors]
    label: str
    can_grow: bool  # the output can get a new rank without the `rank` option
    fixed_rank_reason: str
    rounding_error: float  # of the output dtype
    normalization_errors: Mapping[LoraModule, float]

    def select_rank(self, requested: int | None) -> RankSelection:
        if requested is not None:
            self._validate_rank(requested)
            return self.measure_rank(requested)
        factor_mean = self.measure_rank(None)
        if factor_mean.error <= math.hypot(WARNING_ERROR, self.rounding_error):
            return factor_mean
        if self.can_grow and not (self.normalization_errors or self.fixed_rank_reason):
            return self.measure_rank(self._find_accurate_rank())
        if factor_mean.error <= MAX_ERROR:
            return factor_mean
        problem = (
            f"the mean of their factors is off by {format_percent(factor_mean.error)} in "
            f"{factor_mean.worst_module!r}"
            if math.isfinite(factor_mean.error)
            else "their ranks differ"
        )
        raise NumericError(
            f"{self.label} and the other adapters cannot be averaged elementwise: {problem}."
            + (f" {MERGE_REMEDY}" if self.fixed_rank_reason or self.normalization_errors else ""),
            code="adapter_mean_inaccurate",
            suggestions=self.suggest_ranks(),
            path=self.label,
            module=factor_mean.worst_module,
        )

    def measure_rank(self, rank: int | None) -> RankSelection:
        def measure_module(module: LoraModule) -> float:
            errors = self.errors[module]
            error = errors.factor_mean if rank is None else errors.get_truncation_error(rank)
            return math.hypot(error, self.rounding_error) + self.normalization_errors.get(module, 0)

        worst = max(self.errors, key=measure_module)
        return RankSelection(rank, measure_module(worst), worst.name, bool(self.normalization_errors))

    def suggest_ranks(self) -> list[Suggestion]:
        """The inputs' own rank and, if the rank may change, the smallest accurate one."""
        input_ranks = {module.rank for module in self.errors}
        ranks = list(input_ranks) if len(input_ranks) == 1 else []
        if not self.fixed_rank_reason:
            ranks = sorted({max(input_ranks), self._find_accurate_rank()})
        return [
            Suggestion(
                f"compute new factors with an error of {format_percent(self.measure_rank(rank).error)}",
                rank=rank,
            )
            for rank in ranks
        ]

    def _validate_rank(self, rank: int) -> None:
        if rank > MAX_TOTAL_RANK:
            raise OptionError(
                f"`rank` must be at most {MAX_TOTAL_RANK:,} or 'exact', not {rank}.",
                code="invalid_option",
                option="rank",
            )
        if self.fixed_rank_reason and any(module.rank != rank for module in self.errors):
            raise OptionError(
                f"{self.label}: the rank cannot change to {rank}, because {self.fixed_rank_reason}. "
                + MERGE_REMEDY,
                code="fixed_rank",
                suggestions=self.suggest_ranks(),
                option="rank",
                path=self.label,
            )

    def _find_accurate_rank(self) -> int:
        remaining = TARGET_ERROR**2 - self.rounding_error**2
        limit = math.sqrt(remaining) if remaining > 0 else TARGET_ERROR
        return max(1, *(int((errors.by_rank > limit).sum()) for errors in self.errors.values()))


def select_worst_estimate(errors: Mapping[str, float], rounding_error: float = 0) -> RankSelection:
    worst = max(errors, key=errors.__getitem__)
    return RankSelection(None, math.hypot(errors[worst], rounding_error), worst, is_estimate=True)


def create_estimate_note(errors: Mapping[str, float]) -> Note:
    """Return the note for an elementwise mean of factors, from the estimated error of each module."""
    return create_note(select_worst_estimate(errors))


def create_note(
    selection: RankSelection,
    modules: Sequence[LoraModule] = (),
    *,
    remarks: Sequence[str] = (),
    warnings: Sequence[str] = (),
    suggestions: Sequence[Suggestion] = (),
) -> Note:
    """`modules` are those of the output. An error above `WARNING_ERROR` makes the note a warning."""
    ranks = " and ".join(map(str, sorted({module.rank for module in modules})))
    method = "the mean of the factors" if selection.rank is None else "with new factors"
    error = ("about " if selection.is_estimate else "") + format_percent(selection.error)
    is_large = selection.error > WARNING_ERROR
    text = f"adapter{ranks and ' of rank '}{ranks}, {method}: its update is "
    text += (
        f"inaccurate, off by {error} from the exact mean" if is_large else f"within {error} of the exact mean"
    )
    if selection.error > TARGET_ERROR and selection.worst_module:
        text += f" (worst in {selection.worst_module})"
    return Note(
        "; ".join([text, *remarks, *warnings]),
        "adapter",
        is_warning=is_large or bool(warnings),
        suggestions=suggestions,
    )


def format_percent(error: float) -> str:
    return f"{max(error, 1e-4):.2%}" if error < 0.1 else f"{error:.0%}"
