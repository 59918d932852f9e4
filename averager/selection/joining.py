"""Gives each checkpoint its row of a log, with the ambiguities that the join leaves."""

import bisect
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from averager.discovery.log_files import LogReader, iter_log_directories
from averager.discovery.reader import CheckpointInfo
from averager.errors import Suggestion
from averager.formats import registry
from averager.metrics import names as metric_names
from averager.metrics.names import get_metric_key, normalize_metric_name
from averager.metrics.number_parsing import to_number
from averager.metrics.table import Column
from averager.selection import offsets
from averager.selection.filtering import BEST_SCORE, Ambiguity, Values
from averager.selection.offsets import JoinKey, Rows
from averager.selection.scores import Scores, add_values, are_same_values, find_disagreement
from averager.selection.suggestions import suggest_exclusion
from averager.selection.timeline import Timeline
from averager.selection.trajectory import may_lie_between

_BY_FILE_NAME = "Pass `scores` with a checkpoint column, or as a mapping by file name."
_MAX_RANGE_RATIO = 1.5  # of the last logged to the last saved counter; any two units differ by more


class _Join(NamedTuple):
    key: JoinKey
    offsets: Sequence[int]  # the most likely first
    is_certain: bool = False  # from `log_offset`, or from a stored score

    def look_up(self, rows: Rows | None = None) -> dict[CheckpointInfo, float]:
        return (rows or self.key.curve.latest).look_up(self.key.counters, self.offsets[0])


class _Log(NamedTuple):
    """The evidence that all columns of one log share."""

    anchor: tuple[str, int] | None  # the join key and the offset, from a stored score
    start: float  # its first step, or else its first epoch
    optimal_rows: Mapping[str, set[float]]


def read_nearest_scores(timeline: Timeline, max_bytes: int) -> list[Scores]:
    """Return the scores in small logs beside the checkpoints. A deeper log may be another run's."""
    reader = LogReader(timeline.scan.root, timeline.checkpoints)
    for directories in iter_log_directories(timeline.scan, timeline.checkpoints, max_depth=1):
        if reader.read_directories(directories, metric_names.is_metric, max_bytes):
            break
    columns = [each for each in reader.get_columns() if (np.diff(each.progress_values) < 0).any()]
    return list(join_columns(columns, timeline, [], None))


def join_columns(
    columns: Sequence[Column], timeline: Timeline, stored: Sequence[Scores], log_offset: int | None
) -> Iterator[Scores]:
    """A score that both a checkpoint and a log have settles or contradicts the whole log's join."""
    anchors: dict[str, tuple[str, int]] = {}
    for column in columns:
        if anchor := _find_anchor(column, timeline, stored):
            anchors[column.source] = anchor
    logs = {}
    for source in {column.source for column in columns}:
        own = [column for column in columns if column.source == source]
        start = min(column.progress_values.min(initial=np.inf) for column in own)
        logs[source] = _Log(anchors.get(source), start, _find_optimal_rows(own, timeline))
    joined = (
        _join_by_name(column, timeline) or _join_by_counter(column, logs[column.source], timeline, log_offset)
        for column in columns
    )
    found = [scores for scores in joined if scores]
    unanchored = [each for each in found if each.source not in anchors and log_offset is None]
    conflicts = {
        each.source: conflict for each in unanchored if (conflict := _find_contradiction(each, stored))
    }
    for scores in found:
        conflict = conflicts.get(scores.source)
        yield replace(scores, ambiguities=[conflict, *scores.ambiguities]) if conflict else scores


def _find_anchor(column: Column, timeline: Timeline, stored: Sequence[Scores]) -> tuple[str, int] | None:
    """Return the join key and the only offset under which the column repeats a stored score."""
    accepted = (normalize_metric_name(column.name), (), ("score",))
    same = [scores for scores in stored if normalize_metric_name(scores.name) in accepted]
    for key in offsets.iter_join_keys(column, timeline.checkpoints, timeline.progress) if same else ():
        joined = {offset: key.curve.latest.look_up(key.counters, offset) for offset in offsets.OFFSETS}
        agreeing = [o for o, values in joined.items() if any(are_same_values(s.values, values) for s in same)]
        if len(agreeing) == 1:
            return key.description, agreeing[0]
    return None


def _find_contradiction(logged: Scores, stored: Sequence[Scores]) -> Ambiguity | None:
    """A log whose scores differ from the stored ones is from another run, or smoothed."""
    split = metric_names.get_split(logged.name)
    # Between epochs, a stored training score may be one batch's, and the logged one a moving average.
    is_comparable = split == "val" or (split == "train" and logged.join.startswith("epoch"))
    for scores in stored if is_comparable else ():
        if get_metric_key(scores.name) != get_metric_key(logged.name):
            continue
        scaled = ({c: v * factor for c, v in logged.values.items()} for factor in (1, 100, 0.01))
        interpretations = [*scaled, logged.running_best or logged.values]
        differing = [find_disagreement(scores.values, values) for values in interpretations]
        if all(differing) and (checkpoint := differing[0]):
            message = (
                f"{checkpoint!r} has {scores.name} {scores.values[checkpoint]:g} in {scores.source}, but "
                f"{logged.values[checkpoint]:g} in {logged.source}, which may be the log of another run. "
                "Pass the correct log as `scores`."
            )
            return Ambiguity("conflicting_scores", message, [{"scores": {}}])
    return None


def _join_by_name(column: Column, timeline: Timeline) -> Scores | None:
    if column.checkpoints is None:
        return None
    rows_by_stem = defaultdict(list)
    for row, text in enumerate(column.checkpoints):
        *directories, name = re.split(r"[/\\]", text.lower().rstrip("/\\"))
        rows_by_stem[registry.strip_suffix(name)].append((row, directories))
    checkpoints, values = timeline.checkpoints, dict[CheckpointInfo, float]()
    for checkpoint in checkpoints:
        rows = [n for file in checkpoint.files if (n := _find_named_row(file, rows_by_stem)) is not None]
        values |= {checkpoint: float(column.values[rows[0]])} if rows else {}
    if not values:
        return None
    names = [file.name for each in checkpoints for file in each.files] + [e.path for e in timeline.skipped]
    stems = {registry.strip_suffix(part) for name in names for part in name.lower().split("/")}
    unused_rows = (rows[-1][0] for stem, rows in rows_by_stem.items() if stem and stem not in stems)
    unused = {column.checkpoints[row]: float(column.values[row]) for row in unused_rows}
    ambiguities = []
    if unused and (unscored := [each for each in checkpoints if each not in values]):
        ends = (function(unused.values()) for function in (min, max))
        candidates = [dict.fromkeys(unscored, score) for score in ends]
        ambiguities.append(
            _create_unscored_ambiguity(column, timeline, values, candidates, next(iter(unused)))
        )
    cells = zip(column.checkpoints, column.values, strict=True)
    repeated = {a for (a, first), (b, second) in pairwise(cells) if a == b and first != second}
    if 2 * len(repeated) > len(set(column.checkpoints)) and not len(column.progress_values):
        message = f"{column.source} has several values of {column.name} for each file. Keep one."
        ambiguities.append(Ambiguity("repeated_rows", message, [{"scores": {}}]))
    return Scores(column.name, column.source, values, ambiguities, "file name", unused)


def _find_named_row(
    checkpoint: CheckpointInfo, rows_by_stem: Mapping[str, list[tuple[int, list[str]]]]
) -> int | None:
    """Return the last of the rows whose path shares the most trailing directories with the checkpoint's."""
    parts = re.split(r"[/\\]", (checkpoint.path or checkpoint.name).lower().rstrip("/\\"))
    # A file in a directory of its own has the same name as all others, and the directory may stand for it.
    is_sole_file = checkpoint.owns_directory and not checkpoint.is_directory
    for (*directories, name), required_count in (
        [(parts, 1), (parts[:-1], 0)] if is_sole_file else [(parts, 0)]
    ):
        ranked = []
        for row, logged in rows_by_stem.get(registry.strip_suffix(name), ()):
            matches = [a == b for a, b in zip(reversed(directories), reversed(logged), strict=False)]
            ranked.append(([*matches, False].index(False), row))
        if ranked and max(ranked)[0] >= required_count:
            return max(ranked)[1]
    return None


def _join_by_counter(column: Column, log: _Log, timeline: Timeline, log_offset: int | None) -> Scores | None:
    if column.checkpoints is not None and not len(column.progress_values):  # as in "checkpoint: 500"
        labels = np.array(list(map(to_number, column.checkpoints)), np.float64)
        if np.isnan(labels).all():
            return None
        column = column._replace(steps=labels, checkpoints=None)
    joins, mode = list[_Join](), metric_names.get_direction(column.name)
    for key in offsets.iter_join_keys(column, timeline.checkpoints, timeline.progress):
        if log_offset is not None:
            joins.append(_Join(key, [log_offset], is_certain=True))
        elif log.anchor and key.description == log.anchor[0]:
            joins.insert(0, _Join(key, [log.anchor[1]], is_certain=True))
        elif key.counters and (found := offsets.find_offsets(key, mode)):
            joins.append(_Join(key, found))
    join = max(
        joins, key=lambda each: (len(each.look_up()), not _may_differ_in_unit(each, column)), default=None
    )
    if join is None or not (values := join.look_up()):
        return None
    curve, offset = join.key.curve, join.offsets[0]
    current = join.look_up(curve.current)
    abandoned = [each for each in values if each not in current]
    is_unused = ~np.isin(curve.current.keys - offset, list(join.key.counters.values()))
    is_unused &= np.isfinite(curve.current.values)
    last = _assign_last_row(timeline, join) if is_unused[-1] else {}
    is_unused[-1] &= not last
    unused = Rows(curve.current.keys[is_unused], curve.current.values[is_unused])
    ambiguities = [
        *_iter_counter_ambiguities(column, join, abandoned),
        *_iter_late_start_ambiguities(column, log, timeline, join),
    ]
    if log_offset is None:
        ambiguities += _iter_unscored_ambiguities(column, timeline, join, unused, values | last)
    ends = (unused.values.argmin(), unused.values.argmax()) if is_unused.any() else ()
    running_best = (np.fmin if mode == "min" else np.fmax).accumulate(curve.latest.values)
    optimal_rows = {*log.optimal_rows.get(join.key.description, ())}
    optimal_rows |= {curve.current.find_best_key(mode)} if mode else set()
    scores = Scores(
        column.name,
        column.source,
        values,
        ambiguities,
        join.key.description + (f" {offset:+d}" if offset else ""),
        {f"row {unused.keys[end]:.15g} of the log": float(unused.values[end]) for end in ends},
        abandoned,
        join.look_up(Rows(curve.latest.keys, running_best)),
        possible_scores=_list_possible_scores(timeline, join, unused, optimal_rows),
    )
    scores = add_values(scores, last)
    return replace(scores, ambiguities=[*scores.ambiguities, *_iter_restored_ambiguities(scores, timeline)])


def _has_counter(checkpoint: CheckpointInfo, timeline: Timeline) -> bool:
    progress = timeline.progress
    return any(checkpoint in each.values for each in (progress.step, progress.epoch, progress.number))


def _assign_last_row(timeline: Timeline, join: _Join) -> dict[CheckpointInfo, float]:
    """If every epoch has a row, the last belongs to a newest file that is named last or final."""
    rows, counters, ordered = join.key.curve.current, join.key.counters, timeline.order.ordered
    if not ordered or not (newest := ordered[-1]).is_named_last or offsets.measure_stride(rows.keys) != 1:
        return {}
    end = rows.keys[-1] - join.offsets[0]
    if join.key.description == "step" or any(value > end for c, value in counters.items() if c is not newest):
        return {}
    # A final file may store the number of epochs where the others store an index.
    stores_total = "final" in newest.parsed.words and counters.get(newest) == end + 1
    return {newest: float(rows.values[-1])} if stores_total or not _has_counter(newest, timeline) else {}


def _may_own_row(checkpoint: CheckpointInfo, row: float, join: _Join) -> bool:
    """Return whether the weights of `checkpoint` are near those of the checkpoints around `row`."""
    counters = {each: value for each, value in join.key.counters.items() if each is not checkpoint}
    series = sorted(counters, key=counters.__getitem__)
    index = bisect.bisect(series, row - join.offsets[0], key=counters.__getitem__)
    return may_lie_between(checkpoint, series[max(index - 1, 0) : index + 1], series)


def _list_files_without_row(timeline: Timeline) -> list[CheckpointInfo]:
    """Return the best and final files whose counter, if any, does not identify their row."""
    return [
        each
        for each in timeline.checkpoints
        if "final" in each.parsed.words or (each.is_named_best and not _has_counter(each, timeline))
    ]


def _find_optimal_rows(columns: Sequence[Column], timeline: Timeline) -> Mapping[str, set[float]]:
    """Return the rows at which a validation metric of one log is best, by the join key's description."""
    rows = defaultdict(set)
    for column in columns if _list_files_without_row(timeline) else ():
        mode = metric_names.get_direction(column.name)
        if mode and metric_names.get_split(column.name) == "val" and column.checkpoints is None:
            for key in offsets.iter_join_keys(column, timeline.checkpoints, timeline.progress):
                rows[key.description].add(key.curve.current.find_best_key(mode))
    return rows


def _list_possible_scores(
    timeline: Timeline, join: _Join, unused: Rows, rows: Collection[float]
) -> dict[CheckpointInfo, list[float]]:
    """Return the scores of those `rows` that each best or final file may have been saved at."""
    indices = np.flatnonzero(np.isin(unused.keys, list(rows)))
    return {
        each: [float(unused.values[i]) for i in indices if _may_own_row(each, unused.keys[i], join)]
        for each in _list_files_without_row(timeline)
        if each not in join.look_up()
    }


def _iter_restored_ambiguities(scores: Scores, timeline: Timeline) -> Iterator[Ambiguity]:
    """A final file may contain the restored best weights, unless the run keeps those in another file."""
    if any(each.is_named_best for each in timeline.checkpoints):
        return
    for final, candidates in scores.possible_scores.items():
        message = (
            f"{final!r} has no row in {scores.source}, and may contain the last or the restored best "
            f"weights. {_BY_FILE_NAME}"
        )
        alternatives = [{"scores": {**scores.values, final: score}} for score in candidates]
        remedies = suggest_exclusion(timeline.scan, timeline.checkpoints, [final])
        yield Ambiguity("unscored_checkpoint", message, alternatives, remedies, {"checkpoint": final.name})


def _iter_late_start_ambiguities(
    column: Column, log: _Log, timeline: Timeline, join: _Join
) -> Iterator[Ambiguity]:
    """A resume may have overwritten the log. If only validation starts late, other columns start earlier."""
    logged, offset = join.key.curve.latest.keys, join.offsets[0]
    interval = float(np.median(np.diff(logged))) if len(logged) > 1 else np.inf
    # The first row of a complete log is at most one interval after the start of training.
    earlier = [c for c, value in join.key.counters.items() if 0 < value + offset <= logged[0] - interval]
    if not earlier or 2 * log.start <= column.progress_values.min(initial=np.inf):
        return
    message = (
        f"{column.source} starts at {logged[0]:g}, after {earlier[0]!r}, so a resume may have overwritten it."
    )
    values = join.look_up()
    alternatives = [{"scores": values | dict.fromkeys(earlier, score)} for score in BEST_SCORE.values()]
    remedies = suggest_exclusion(timeline.scan, timeline.checkpoints, earlier)
    yield Ambiguity("log_starts_late", message, alternatives, remedies, {"checkpoint": earlier[0].name})


def _may_differ_in_unit(join: _Join, column: Column) -> bool:
    """Return whether regular, unlabelled numbers end long before the log does."""
    if join.is_certain or not join.key.description.startswith("the number"):
        return False
    saved, end = offsets.list_saved_counters(join.key.counters), join.key.curve.latest.keys[-1]
    stride = offsets.measure_stride(saved) if len(saved) > 2 else 0
    ends_early = stride > 0 and end > max(_MAX_RANGE_RATIO * saved[-1], saved[-1] + 2 * stride)
    return ends_early and not offsets.are_best_rows(
        join.key, metric_names.get_direction(column.name), join.offsets[0]
    )


def _iter_counter_ambiguities(
    column: Column, join: _Join, abandoned: Sequence[CheckpointInfo]
) -> Iterator[Ambiguity]:
    counters, curve = join.key.counters, join.key.curve
    ranges = (
        f"{column.source} counts from {curve.latest.keys[0]:g} to {curve.latest.keys[-1]:g}, and the "
        f"checkpoints from {min(counters.values()):g} to {max(counters.values()):g}"
    )
    example = max(counters, key=counters.__getitem__)
    remedies = [
        Suggestion(f"give {example!r} the row {counters[example] + offset:g}", log_offset=offset)
        for offset in join.offsets
    ]
    if len(join.offsets) > 1:
        alternatives = [{"scores": curve.latest.look_up(counters, offset)} for offset in join.offsets[1:]]
        message = f"{ranges}. Nothing shows whether they start from the same number."
        yield Ambiguity("ambiguous_offset", message, alternatives, remedies, {"offsets": list(join.offsets)})
    if _may_differ_in_unit(join, column):
        message = f"{ranges}, and their names do not specify the unit. {_BY_FILE_NAME}"
        yield Ambiguity("ambiguous_unit", message, [{"scores": {}}], remedies)
    if curve.earliest:
        message = f"{column.source} has several {column.name} values for each {join.key.description}."
        message += f" {_BY_FILE_NAME}"
        yield Ambiguity("repeated_rows", message, [{"scores": join.look_up(curve.earliest)}])
    if abandoned and (current := join.look_up(curve.current)):
        message = (
            f"{column.source} goes back after the row of {abandoned[0]!r} and ends before it, "
            "so that checkpoint is from another run. Select one run with `steps` or `epochs`."
        )
        yield Ambiguity("multiple_runs", message, [{"scores": current}])
    if curve.restarts and max(counters.values()) + join.offsets[0] > curve.latest.keys[-1] + 1:
        message = (
            f"{ranges}, but the log starts again, so a resume may have reset its counter. {_BY_FILE_NAME}"
        )
        yield Ambiguity("counter_reset", message, [{"scores": {}}])


def _iter_unscored_ambiguities(
    column: Column, timeline: Timeline, join: _Join, unused: Rows, values: dict[CheckpointInfo, float]
) -> Iterator[Ambiguity]:
    """A checkpoint without a score may own a nearby unused row, or lie beyond the end of the log."""
    logged, offset = join.key.curve.latest.keys, join.offsets[0]
    unscored = [each for each in timeline.checkpoints if each not in values]
    interval = float(np.median(np.diff(logged))) if unscored and len(logged) > 1 else 0
    nearby, row = {}, 0.0
    for checkpoint in unscored if len(unused.keys) else ():
        counter = join.key.counters.get(
            checkpoint, logged[-1] - offset if checkpoint.is_named_last else np.inf
        )
        index = np.abs(unused.keys - counter - offset).argmin()
        is_untrained = counter == 0 and checkpoint in join.key.counters
        if abs(unused.keys[index] - counter - offset) <= max(1, interval / 10) and not is_untrained:
            nearby[checkpoint], row = float(unused.values[index]), unused.keys[index]
    if nearby:
        yield _create_unscored_ambiguity(column, timeline, values, [nearby], f"{row:g}")
    beyond = [
        each for each in unscored if join.key.counters.get(each, -np.inf) + offset > logged[-1] + interval
    ]
    if len(beyond) > 1 or (beyond and join.key.description.startswith("the number")):
        message = (
            f"{column.source} ends at {logged[-1]:g}, before {beyond[0]!r}, so it is incomplete, or the "
            "checkpoints are from several runs."
        )
        alternatives = [{"scores": values | dict.fromkeys(beyond, score)} for score in BEST_SCORE.values()]
        remedies = suggest_exclusion(timeline.scan, timeline.checkpoints, beyond)
        yield Ambiguity("log_ends_early", message, alternatives, remedies, {"checkpoint": beyond[0].name})


def _create_unscored_ambiguity(
    column: Column, timeline: Timeline, values: Values, candidates: Sequence[Values], row: str
) -> Ambiguity:
    unscored = list(candidates[0])
    message = (
        f"{unscored[-1]!r} has no {column.name} in {column.source}, while the row {row} has no checkpoint. "
        f"{_BY_FILE_NAME}"
    )
    alternatives = [{"scores": {**values, **each}} for each in candidates]
    remedies = suggest_exclusion(timeline.scan, timeline.checkpoints, unscored)
    return Ambiguity(
        "unscored_checkpoint", message, alternatives, remedies, {"checkpoint": unscored[-1].name}
    )
