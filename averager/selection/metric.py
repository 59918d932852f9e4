"""Resolves which metric ranks the checkpoints, and in which direction."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from averager.discovery.metadata import NAME_SOURCE, SIDECAR_SOURCE, Metadata
from averager.discovery.reader import CheckpointInfo
from averager.errors import DirectionError, SelectionError, Suggestion, format_name_list
from averager.formats.words import BEST, split_words
from averager.metrics import names as metric_names
from averager.metrics.names import get_metric_key, get_split, normalize_metric_name
from averager.records import Mode
from averager.selection.scores import Scores, are_same_values
from averager.storage import paths

_SPLIT_RANKS = {"val": 0, "": 1, "test": 2, "train": 3}
_MAX_SUGGESTED_METRICS = 4


class MetricChoice(NamedTuple):
    scores: Scores
    reason: str
    competitors: Sequence[Scores] = ()  # which match the evidence equally well


class BestFile(NamedTuple):
    checkpoint: CheckpointInfo  # the one that it is, or duplicates
    file: CheckpointInfo

    def infer_direction(self, scores: Scores) -> Mode | None:
        """Return the direction in which it has the best score, unless the metric's name contradicts that."""
        values = set(filter(math.isfinite, scores.values.values()))
        ends: dict[float | None, Mode] = {min(values): "min", max(values): "max"} if len(values) > 1 else {}
        mode = ends.get(scores.values.get(self.checkpoint))
        return mode if scores.direction in (None, mode) else None


def is_unnamed(name: str) -> bool:
    return not get_split(name) and normalize_metric_name(name) in ((), ("score",))


def find_metric(name: str, found: Sequence[Scores], *, prefers_exact: bool = True) -> Scores | None:
    """Match a whole name in any spelling: "loss" finds "eval_loss", and "val_acc" finds "valid/Accuracy"."""
    split, tokens = get_metric_key(name)
    exact = [each for each in found if each.name == name]
    same = [each for each in found if normalize_metric_name(each.name) == tokens]
    same = [each for each in same if get_split(each.name) == split or (tokens and not split)]
    nested = [each for each in found if each.name.lower().endswith(f"/{name.lower()}")]  # as in coco/bbox_mAP
    matches = (exact if prefers_exact else []) or same or exact or (nested if len(nested) == 1 else [])
    return min(matches, key=lambda each: _SPLIT_RANKS[get_split(each.name)], default=None)


def list_metrics(found: Sequence[Scores]) -> list[str]:
    """Return the names that are metrics, or else those that may be, the most likely first."""
    possible = [each for each in found if metric_names.may_be_metric(each.name) and each.varies]
    metrics = [each for each in found if metric_names.is_metric(each.name)] or possible

    def rank_metric(scores: Scores) -> tuple[object, ...]:
        tokens = normalize_metric_name(scores.name)
        is_common = tokens in (("loss",), ("acc",))
        return (
            _SPLIT_RANKS[get_split(scores.name)],
            -len(scores.values),
            not is_common,
            not scores.direction,
            len(tokens),
        )

    return [each.name for each in sorted(metrics, key=rank_metric)]


def suggest_metrics(names: Sequence[str]) -> list[Suggestion]:
    return [Suggestion(f"rank by {name}", metric=name) for name in names[:_MAX_SUGGESTED_METRICS]]


def describe_competition(found: Sequence[Scores]) -> tuple[str, list[str]]:
    names = list_metrics(found)
    listed = paths.escape_unprintable(format_name_list(names, 30))
    return f"The run does not specify which metric counts: {listed}.", names


def _create_competition_error(found: Sequence[Scores]) -> SelectionError:
    message, names = describe_competition(found)
    return SelectionError(message, code="ambiguous_metric", suggestions=suggest_metrics(names), metrics=names)


class MetricResolver:
    """Combines what a run specifies about its metric: in layouts, settings, names and its best file."""

    def __init__(
        self, checkpoints: Sequence[CheckpointInfo], settings: Metadata, running_bests: Sequence[str]
    ) -> None:
        self._checkpoints, self.running_bests = checkpoints, running_bests
        newest_first = [*(each.metadata for each in reversed(checkpoints)), settings]
        self.tracked = next((each.metric for each in newest_first if each.metric), None)  # by a layout
        self.configured = list(
            dict.fromkeys(name for each in newest_first for name in each.configured_metrics)
        )
        self._modes = {name: mode for each in reversed(newest_first) for name, mode in each.modes.items()}
        self._mode_settings = list(dict.fromkeys(s for each in newest_first for s in each.configured_modes))
        self._best_files = [
            BestFile(each, file)
            for each in checkpoints
            for file in each.files
            if file.parsed.words & BEST and not file.parsed.scores and get_split(file.name) != "train"
        ]

    @property
    def monitored(self) -> list[str]:
        return [self.tracked] if self.tracked else self.configured

    def find_best_file(self, metric: str | None = None) -> BestFile | None:
        """Return the one file like best.pt, or with `metric`, the one like best_loss.pt."""
        found = {}
        for best in self._best_files:
            words = " ".join(filter(metric_names.get_direction, split_words(best.file.name)))
            tokens = normalize_metric_name(words)
            is_generic = not tokens and not best.file.parsed.is_numbered
            if (
                is_generic
                if metric is None
                else tokens and tokens == normalize_metric_name(metric)[-len(tokens) :]
            ):
                found[best.checkpoint] = best
        return found.popitem()[1] if len(found) == 1 else None

    def choose_requested(self, name: str, found: Sequence[Scores]) -> MetricChoice:
        if scores := find_metric(name, found):
            return MetricChoice(scores, "as requested")
        if not (names := list_metrics(found)):
            raise self._create_no_scores_error("The checkpoints have no scores.", found, clears_metric=True)
        listed = paths.escape_unprintable(format_name_list(names, 30))
        message = f"Unknown metric {name!r}. The run has {listed}."
        raise SelectionError(
            message, code="unknown_metric", suggestions=suggest_metrics(names), metrics=names
        )

    def choose_default(self, found: Sequence[Scores], mode: Mode | None) -> MetricChoice:
        found = _drop_other_variant(found, is_ema=self._checkpoints[-1].input.ema)
        tracked = self.tracked if self.tracked and get_split(self.tracked) != "train" else None
        settings = [tracked] if tracked else self.configured
        matches = (_find_monitored(name, found, is_exact=bool(tracked)) for name in settings)
        if named := list(dict.fromkeys(filter(None, matches))):
            return MetricChoice(named[0], "the run's settings name it", named[1:])
        if tracked:
            raise self._create_no_scores_error(
                f"The run tracks {tracked}, but no checkpoint has that score.", found
            )
        pool = self._list_candidates(found)
        if not pool:
            running_bests = format_name_list(sorted(self.running_bests), 10)
            problem = f"The checkpoints have no {'validation ' if list_metrics(found) else ''}scores"
            problem += f" of their own ({running_bests} is only the best so far)." if running_bests else "."
            raise self._create_no_scores_error(problem, found)
        reason = "the only score"
        for preference, preferred in self._iter_preferences(pool, found, mode):
            if 0 < len(favoured := [each for each in pool if each in preferred]) < len(pool):
                pool, reason = favoured, preference
        if len(pool) > 1 and any(_may_be_training_loss(each, found) for each in pool):
            raise _create_competition_error(pool)  # they may agree only because all are training scores
        if len(pool) > 1 and not all(self._has_direction(each, mode) for each in pool):
            raise _create_competition_error(pool)
        return MetricChoice(
            pool[0], reason if len(pool) == 1 else "the other metrics select the same", pool[1:]
        )

    def _has_direction(self, scores: Scores, mode: Mode | None) -> bool:
        try:
            return bool(mode or self.resolve_direction(scores, is_monitored=False))
        except DirectionError:
            return False

    def _create_no_scores_error(
        self, problem: str, found: Sequence[Scores], *, clears_metric: bool = False
    ) -> SelectionError:
        names = list_metrics(found)
        message = paths.escape_unprintable(f"{problem} If they are in a log elsewhere, pass it as `scores`.")
        return SelectionError(message, code="no_scores", suggestions=suggest_metrics(names), metrics=names)

    def _list_candidates(self, found: Sequence[Scores]) -> list[Scores]:
        prefixes = tuple(f"{each.name}/" for each in found)  # loss, not loss/mean
        possible = [
            each
            for each in found
            if metric_names.may_be_metric(each.name) and get_split(each.name) != "train"
        ]
        possible = [each for each in possible if not each.name.startswith(prefixes)]
        metrics = [each for each in possible if metric_names.is_metric(each.name)]
        # A value that is the same in every checkpoint is a setting.
        pool = [s for s in metrics if s.varies] or [
            s for s in metrics if len(s.values) == 1 or s.is_verified or s.join
        ]
        if not pool:  # of unknown names, those that do not only count up
            return [each for each in possible if each.varies and not _is_trend(each)]
        held_out = [each for each in pool if not _may_be_training_loss(each, found)]
        # Beside such a loss, a plain accuracy, or a function of that loss, may be a training score too.
        losses = [each for each in pool if each not in held_out]
        if any(get_metric_key(s.name) == ("", ("acc",)) or _tracks_loss(s, losses) for s in held_out):
            return pool
        return held_out or list(filter(self._selects_best_file, pool))

    def _selects_best_file(self, loss: Scores) -> bool:
        """Return whether the run keeps its best by a plain loss. A falling loss matches any newest file."""
        best = self.find_best_file()
        has_running_best = get_metric_key(loss.name) in map(get_metric_key, self.running_bests)
        return not _is_trend(loss) and (has_running_best or bool(best and best.infer_direction(loss)))

    def _iter_preferences(
        self, pool: Sequence[Scores], found: Sequence[Scores], mode: Mode | None
    ) -> Iterator[tuple[str, Collection[Scores]]]:
        """Yield reasons to prefer some scores, the strongest first."""
        unnamed = [each for each in pool if is_unnamed(each.name)]
        named = [each for each in pool if each not in unnamed]
        yield (
            "the stored scores are its values",
            [s for s in named if any(are_same_values(u.values, s.values) for u in unnamed)],
        )
        labels = {name for each in self._checkpoints for name in each.parsed.scores} - {"score", "loss"}
        in_names = {normalize_metric_name(name) for name in labels if get_split(name) != "train"}
        yield (
            "the file names give it",
            [each for each in pool if normalize_metric_name(each.name) in in_names],
        )
        validation = [each for each in pool if get_split(each.name) == "val"]
        held_out = [each for each in pool if not validation or not _may_be_training_loss(each, found)]
        kept = {normalize_metric_name(name) for name in self.running_bests if get_split(name) != "train"}
        yield (
            "the run stores its best value",
            [each for each in held_out if normalize_metric_name(each.name) in kept],
        )
        yield "a best file is named after it", [each for each in pool if self.find_best_file(each.name)]
        best = self.find_best_file()
        yield (
            "the best file has its best value",
            [each for each in held_out if best and best.infer_direction(each)],
        )
        # A metric that only the best file stores cannot rank the others.
        yield "the only validation score", [each for each in validation if len(each.values) > 1] or validation
        yield "the only score with that direction", [each for each in pool if mode and each.direction == mode]
        yield "the others are its terms or variants", [each for each in pool if not _is_secondary(each, pool)]

    def resolve_direction(self, scores: Scores, *, is_monitored: bool) -> tuple[Mode, str]:
        """Return the direction and its source. What names no metric applies only to the monitored one."""
        by_name, name = scores.direction, scores.name
        if mode := next((m for n, m in self._modes.items() if _applies_to(n, name, is_monitored)), None):
            return mode, "the run records it" + (", against its name" if by_name not in (None, mode) else "")
        sources = {
            s.mode: f"a setting in {s.source}"
            for s in self._mode_settings
            if _applies_to(s.metric, name, is_monitored)
        }
        if len(sources) == 1 and by_name in (None, *sources):
            return next(iter(sources)), "the run records it"
        best = self.find_best_file(name) or (self.find_best_file() if is_monitored else None)
        if sources:
            higher, lower = sources.get("max", "its name"), sources.get("min", "its name")
            problem = f"A higher {name!r} is better by {higher}, but worse by {lower}."
        elif best and (mode := best.infer_direction(scores)):
            return mode, f"{best.file.name} has the {'highest' if mode == 'max' else 'lowest'} score"
        elif by_name:
            return by_name, "by its name"
        else:
            problem = f"Nothing specifies whether a higher {name!r} is better."
        remedies = [
            Suggestion("prefer lower scores", mode="min"),
            Suggestion("prefer higher scores", mode="max"),
        ]
        raise DirectionError(problem, code="unknown_direction", suggestions=remedies, metric=name)


def _applies_to(subject: str, name: str, is_monitored: bool) -> bool:
    if not subject or (is_unnamed(subject) and subject != name):
        return is_monitored
    if subject == name or name.endswith(f"/{subject}"):
        return True
    tokens = _drop_ema(normalize_metric_name(name))
    return (
        bool(tokens)
        and normalize_metric_name(subject) == tokens
        and len({get_split(subject), get_split(name)} - {""}) < 2
    )


def _drop_ema(tokens: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(token for token in tokens if token != "ema")


def _drop_other_variant(found: Sequence[Scores], *, is_ema: bool) -> Sequence[Scores]:
    """Where a score was measured on both the raw and the EMA weights, keep that of the weights in use."""
    by_key, dropped = {get_metric_key(each.name): each for each in found}, []
    for (split, tokens), on_ema in by_key.items():
        raw_tokens = normalize_metric_name(" ".join(_drop_ema(tokens)))
        if "ema" in tokens and (on_raw := by_key.get((split, raw_tokens))):
            dropped.append(on_raw if is_ema else on_ema)
    return [each for each in found if each not in dropped]


def _find_monitored(name: str, found: Sequence[Scores], *, is_exact: bool) -> Scores | None:
    scores = find_metric(name, found, prefers_exact=is_exact) or find_metric(f"{name}_ema", found)
    if scores is None and get_split(name) == "val":  # a checkpoint may store it without its split
        same = (each for each in found if get_metric_key(each.name) == ("", normalize_metric_name(name)))
        scores = next((each for each in same if not each.join and not each.is_verified), None)
    return scores if scores and get_split(scores.name) != "train" else None


def _is_trend(scores: Scores) -> bool:
    """Return whether the values never turn. Two different values are too few to tell."""
    return scores.is_monotonic and (len(scores.values) > 2 or not scores.varies)


def _may_be_training_loss(scores: Scores, found: Sequence[Scores]) -> bool:
    """A plain loss is the training loss, unless it labels the file, or is stored beside a train_loss."""
    if get_split(scores.name) or not metric_names.is_loss(scores.name):
        return False
    same = [each for each in found if normalize_metric_name(each.name) == normalize_metric_name(scores.name)]
    if any(get_split(each.name) in ("val", "test") for each in same):
        return True
    training = [each for each in same if get_split(each.name) == "train" and each.source == scores.source]
    is_contrasted = not scores.join and any(
        each.values.keys() >= scores.values.keys() and each.values != scores.values for each in training
    )
    return not (is_contrasted or NAME_SOURCE in scores.source or scores.source == SIDECAR_SOURCE)


def _tracks_loss(scores: Scores, losses: Sequence[Scores]) -> bool:
    """Return whether a score without a split orders the checkpoints as a loss does, like its perplexity."""
    if get_split(scores.name) or scores.direction != "min":
        return False
    ranking = sorted(scores.values, key=scores.values.__getitem__)
    return any(sorted(loss.values, key=loss.values.__getitem__) == ranking for loss in losses)


def _is_secondary(scores: Scores, pool: Sequence[Scores]) -> bool:
    """Return True for val_loss_ce beside val_loss, and for top5 beside top1."""
    split, tokens = get_metric_key(scores.name)
    others = {get_metric_key(each.name) for each in pool}
    is_term = len(tokens) > 1 and "loss" in tokens and (split, ("loss",)) in others
    return is_term or (tokens == ("acc5",) and (split, ("acc",)) in others)
