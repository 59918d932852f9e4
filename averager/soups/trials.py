"""Evaluates trial averages for any strategy, and records each."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from averager.api import ResolvedJob
from averager.errors import OptionError, SelectionError
from averager.records import Mode, Note, Trial, rank_scores, to_finite
from averager.selection.result import RunCheckpoint, Selection, assign_weights, normalize_weights

TrialEvaluator = Callable[[ResolvedJob], Any]  # the score of one trial
WeightsByCheckpoint = Mapping[RunCheckpoint, float]  # weights, oldest first


class TrialRunner:
    def __init__(
        self, job: ResolvedJob, evaluate_job: TrialEvaluator, mode: Mode, on_trial: Callable[[Trial], None]
    ) -> None:
        self.job, self.mode, self._evaluate_job, self._on_trial = job, mode, evaluate_job, on_trial
        self.trials: list[Trial] = []
        self._best_weights: WeightsByCheckpoint = {}
        self._best_score: float | None = None

    def run_trial(self, weights: WeightsByCheckpoint) -> float | None:
        """Evaluate one average. Only a strict improvement is accepted. A non-finite score becomes None."""
        selection = self._create_selection(weights)
        returned = self._evaluate_job(dataclasses.replace(self.job, selection=selection, output=None))
        try:
            score = to_finite(float(returned))
        except (TypeError, ValueError):
            raise OptionError(
                f"`evaluate` must return one number, not {returned!r:.100}.",
                code="invalid_option",
                option="evaluate",
            ) from None
        # The newer of two single checkpoints wins a tie; otherwise the running best does.
        if len(weights) == len(self._best_weights) == 1 and self._is_newer(*weights, *self._best_weights):
            is_improvement = rank_scores([self._best_score, score], self.mode)[:1] == [1]
        else:
            is_improvement = rank_scores([score, self._best_score], self.mode)[:1] == [0]
        if is_improvement:
            self._best_weights, self._best_score = weights, score
        trial = Trial(
            [checkpoint.full_name for checkpoint in selection.used],
            score,
            is_improvement,
            normalize_weights(selection.weights),
        )
        self.trials.append(trial)
        logging.getLogger("averager").info("trial %d: %s", len(self.trials), trial)
        self._on_trial(trial)
        return score

    def _is_newer(self, checkpoint: RunCheckpoint, other: RunCheckpoint) -> bool:
        timeline = self.job.selection.timeline
        return timeline.index(checkpoint) > timeline.index(other)

    def _create_selection(self, weights: WeightsByCheckpoint) -> Selection:
        return assign_weights(
            dataclasses.replace(self.job.selection, used=list(weights)), list(weights.values())
        )

    def get_best_selection(self, strategy: str, skip_reason: str) -> Selection:
        """Return the best trial's checkpoints and weights. The others are skipped with `skip_reason`."""
        if self._best_score is None:
            raise SelectionError(
                f"`evaluate` returned no finite score in {len(self.trials)} trials. Check the evaluation.",
                code="no_finite_score",
            )
        candidates, selection = self.job.selection.used, self._create_selection(self._best_weights)
        summary = f"{strategy} soup: {len(selection.used)} of {len(candidates)} checkpoints"
        summary += f" score {self._best_score:.6g}"
        single_scores = [trial.score for trial in self.trials if len(trial.paths) == 1]
        for best in rank_scores(single_scores, self.mode)[:1]:
            summary += f", against {single_scores[best]:.6g} for the best single one evaluated"
        unselected = {
            checkpoint: Note(skip_reason, "soup")
            for checkpoint in candidates
            if checkpoint not in self._best_weights
        }
        return dataclasses.replace(
            selection,
            unselected={**selection.unselected, **unselected},
            notes=[*selection.notes, Note(summary, "soup")],
            trials=self.trials,
        )
