"""The greedy and the window soup: evaluate every checkpoint, then add one at a time."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import cast

from averager.records import Mode, rank_scores
from averager.selection.result import RunCheckpoint, Selection, assign_weights
from averager.soups.trials import TrialRunner, WeightsByCheckpoint
from averager.weighting import Weighting


def add_checkpoints(runner: TrialRunner, strategy: str) -> Selection:
    selection, options = runner.job.selection, runner.job.options
    candidates = selection.used

    def compute_weights(checkpoints: Collection[RunCheckpoint]) -> WeightsByCheckpoint:
        subset = dataclasses.replace(
            selection, used=[checkpoint for checkpoint in candidates if checkpoint in checkpoints]
        )
        weighted = assign_weights(subset, cast(Weighting | None, options.get("weights")))
        return dict(zip(weighted.used, weighted.weights, strict=True))

    single_scores = [runner.run_trial({checkpoint: 1.0}) for checkpoint in candidates]
    ranked = [candidates[index] for index in rank_scores(single_scores, runner.mode)]
    is_newest_first = strategy == "window" and selection.is_ordered and "best" not in options
    queue = (
        [checkpoint for checkpoint in reversed(candidates) if checkpoint in ranked]
        if is_newest_first
        else ranked
    )
    checkpoints = ranked[:1]
    for count in range(2, len(queue) + 1):
        trial = [*checkpoints, queue[count - 1]] if strategy == "greedy" else queue[:count]
        runner.run_trial(compute_weights(trial))
        if runner.trials[-1].accepted:
            checkpoints = trial
    best_selection = runner.get_best_selection(strategy, "did not improve the soup")
    return _replace_scores(best_selection, dict(zip(candidates, single_scores, strict=True)), runner.mode)


def _replace_scores(
    selection: Selection, scores: Mapping[RunCheckpoint, float | None], mode: Mode
) -> Selection:
    """Replace the run's own scores by those of the evaluation."""
    scored = {checkpoint: checkpoint.with_score(scores.get(checkpoint)) for checkpoint in selection.timeline}
    return dataclasses.replace(
        selection,
        timeline=list(scored.values()),
        used=[scored[checkpoint] for checkpoint in selection.used],
        unselected={scored[checkpoint]: reason for checkpoint, reason in selection.unselected.items()},
        notes=[note for note in selection.notes if note.kind not in ("metric", "unranked")],
        metric="evaluate",
        mode=mode,
    )
