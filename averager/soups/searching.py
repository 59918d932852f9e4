"""Searches the weights themselves, within a budget of evaluations.

A trial is (1 + a) W(L) - a W(2L), where W(L) is an exponential window of length L. A longer window removes
more noise but lags further behind, and a = 1 cancels the lag on a straight path. The window falls off either
with age or with the rank by stored score, which suits a run that overfits.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from averager.errors import NumericError, SelectionError, Suggestion
from averager.records import Mode, rank_scores
from averager.selection.result import RunCheckpoint, Selection, normalize_weights
from averager.soups.trials import TrialRunner, WeightsByCheckpoint
from averager.tensors.lazy import Array

DEFAULT_BUDGET = 12
_NEGLIGIBLE_WEIGHT = 1e-3  # the smallest weights, up to this much together, are omitted and so never read
_MAX_ROUNDS = 12
_STEP_DECAY = 0.6  # of the steps, after each round


class _BudgetExhaustedError(Exception):
    """The budget allows no more evaluations."""


class _Point(NamedTuple):
    length: float  # log2 of L, in mean gaps between checkpoints
    extrapolation: float  # a


_LOWER_BOUND, _MAX_EXTRAPOLATION = _Point(-2, -1), 8
_INITIAL_STEPS = _Point(1, 0.7)


class _Window:
    """Checkpoints, the heaviest first. Each represents the ages between two edges."""

    def __init__(
        self, checkpoints: Sequence[RunCheckpoint], edges: Array, candidates: Sequence[RunCheckpoint]
    ) -> None:
        self.checkpoints, self._edges, self._candidates = checkpoints, edges, candidates
        self.upper_bound = _Point(
            math.log2(len(checkpoints)), _MAX_EXTRAPOLATION
        )  # longer windows are all nearly uniform

    def _compute_exponential_weights(self, length: float) -> Array:
        weights = -np.diff(np.exp(-self._edges / length))
        return np.asarray(weights / weights.sum())

    def compute_weights(self, point: _Point) -> WeightsByCheckpoint:
        length = 2.0**point.length
        weights = (1 + point.extrapolation) * self._compute_exponential_weights(
            length
        ) - point.extrapolation * self._compute_exponential_weights(2 * length)
        smallest_first = np.argsort(abs(weights), kind="stable")
        weights[smallest_first[np.cumsum(abs(weights[smallest_first])) <= _NEGLIGIBLE_WEIGHT]] = 0
        by_checkpoint = dict(zip(self.checkpoints, weights.tolist(), strict=True))
        kept = [checkpoint for checkpoint in self._candidates if by_checkpoint.get(checkpoint)]
        # Exactly the numbers that the record will contain, so that it gives the same bits.
        return dict(
            zip(kept, normalize_weights([by_checkpoint[checkpoint] for checkpoint in kept]), strict=True)
        )


class _CostFunction:
    """The evaluation as a cost to minimise. No average is evaluated twice."""

    def __init__(self, runner: TrialRunner, budget: int) -> None:
        self._runner, self._budget = runner, budget
        self._cache: dict[object, float] = {}

    def __call__(self, weights: WeightsByCheckpoint) -> float:
        key = tuple((checkpoint, round(weight, 6)) for checkpoint, weight in weights.items())
        if key not in self._cache:
            if len(self._runner.trials) >= self._budget:
                raise _BudgetExhaustedError
            try:
                score = self._runner.run_trial(weights)
            except NumericError as error:
                if error.code != "overflow":
                    raise
                score = None  # an extrapolation left the range of the dtype
            sign = 1 if self._runner.mode == "min" else -1
            self._cache[key] = math.inf if score is None else sign * score
        return self._cache[key]


def search_weights(runner: TrialRunner, budget: int) -> Selection:
    selection = runner.job.selection
    if not selection.is_ordered and len(selection.used) > 1:
        raise SelectionError(
            f"A search requires an order, but the checkpoints in {selection.root} have no step or epoch.",
            code="order_required",
            suggestions=[Suggestion("add them by score instead", strategy="greedy", budget=None)],
        )
    compute_cost = _CostFunction(runner, budget)
    with suppress(_BudgetExhaustedError):
        windows = _create_windows(selection, compute_cost, runner.mode)
        if windows:
            start = _Point(math.log2(max(len(windows[0].checkpoints) / 8, 1)), 0.5)
            _run_coordinate_descent(
                min(windows, key=lambda window: compute_cost(window.compute_weights(start))),
                start,
                compute_cost,
            )
    return runner.get_best_selection("search", "has no weight in the best trial")


def _create_windows(selection: Selection, compute_cost: _CostFunction, mode: Mode) -> list[_Window]:
    """Evaluate the newest and the best checkpoint, and omit those that diverged."""
    candidates, newest = selection.used, selection.used[-1]
    finite = [m for m in candidates[:-1] if m.metadata.score is None or math.isfinite(m.metadata.score)]
    if _compute_single_cost(newest, compute_cost) < math.inf:
        finite.append(newest)
    if not finite:
        return []
    # If the direction of the stored score is unknown, the evaluation decides between its two extremes.
    modes: list[Mode] = [selection.mode] if selection.mode else [mode, "max" if mode == "min" else "min"]
    rankings = [[finite[i] for i in rank_scores([m.metadata.score for m in finite], each)] for each in modes]
    ranked = (
        min(rankings, key=lambda checkpoints: _compute_single_cost(checkpoints[0], compute_cost))
        if rankings[0]
        else []
    )
    windows = [_Window(finite[::-1], _compute_age_edges(finite), candidates)]
    if len(ranked) > 1:
        windows.append(_Window(ranked, np.arange(len(ranked) + 1.0), candidates))
    return windows


def _compute_single_cost(checkpoint: RunCheckpoint, compute_cost: _CostFunction) -> float:
    try:
        return compute_cost({checkpoint: 1.0})
    except NumericError:  # it contains NaN
        return math.inf


def _compute_age_edges(checkpoints: Sequence[RunCheckpoint]) -> Array:
    """A checkpoint represents the time since the previous one, so dense ranges do not count more."""
    times = [time for checkpoint in checkpoints if (time := checkpoint.metadata.time) is not None]
    if len(times) < max(len(checkpoints), 2) or any(later <= earlier for earlier, later in pairwise(times)):
        return np.arange(len(checkpoints) + 1.0)
    ages = (times[-1] - np.array(times[::-1], float)) / (times[-1] - times[0]) * (len(times) - 1)
    return np.append(ages, 2 * ages[-1] - ages[-2])


def _run_coordinate_descent(window: _Window, point: _Point, compute_cost: _CostFunction) -> None:
    for scale in (_STEP_DECAY**number for number in range(_MAX_ROUNDS)):
        point = _search_line(window, point, _Point(scale * _INITIAL_STEPS.length, 0), compute_cost)
        point = _search_line(window, point, _Point(0, scale * _INITIAL_STEPS.extrapolation), compute_cost)


def _search_line(window: _Window, start: _Point, step: _Point, compute_cost: _CostFunction) -> _Point:
    """The best point on a line: walk downhill, then try the vertex of the parabola through the last three."""

    def get_point(steps: float) -> _Point:
        return _Point(
            *np.clip(np.add(start, np.multiply(step, steps)), _LOWER_BOUND, window.upper_bound).tolist()
        )

    def get_cost(steps: float) -> float:
        return compute_cost(window.compute_weights(get_point(steps)))

    best, direction = 0.0, 1 if get_cost(1) < get_cost(0) else -1
    while get_cost(best + direction) < get_cost(best) or (get_cost(best) == math.inf and best > -3):
        best += direction
    before, middle, after = get_cost(best - 1), get_cost(best), get_cost(best + 1)
    curvature = before - 2 * middle + after
    shift = (before - after) / (2 * curvature) if 0 < curvature < math.inf else 0
    return get_point(min(best, best + shift, key=get_cost) if abs(shift) > 0.2 else best)
