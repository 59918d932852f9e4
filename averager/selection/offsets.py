"""A log column as a curve, the counters that it can be joined on, and the offset between the two."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from averager.discovery.candidates import Directory
from averager.discovery.file_names import ParsedName, parse_name, parse_names
from averager.discovery.reader import CheckpointInfo
from averager.formats import registry
from averager.metrics.table import Column, FloatArray
from averager.records import Mode
from averager.selection.filtering import Values
from averager.selection.ordering import Progress, measure_gap
from averager.storage import paths

OFFSETS = (0, -1, 1)
_EPOCH_LENGTH = 1e9  # more steps than any epoch has


class Rows(NamedTuple):
    keys: FloatArray  # sorted and distinct
    values: FloatArray

    @staticmethod
    def keep_last(keys: FloatArray, values: FloatArray) -> "Rows":
        distinct, indices = np.unique(keys[::-1], return_index=True)
        return Rows(distinct, values[::-1][indices])

    def get_gains(self, mode: Mode) -> FloatArray:
        return np.nan_to_num(-self.values if mode == "min" else self.values, nan=-np.inf)

    def find_best_key(self, mode: Mode) -> float:
        return float(self.keys[self.get_gains(mode).argmax()])

    def look_up(self, counters: Values, offset: float) -> dict[CheckpointInfo, float]:
        keys = np.array(list(counters.values()), np.float64) + offset
        indices = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        found = zip(counters, self.keys[indices] == keys, self.values[indices].tolist(), strict=True)
        return {checkpoint: value for checkpoint, is_match, value in found if is_match}


class Curve(NamedTuple):
    """A column along one axis."""

    latest: Rows  # a later row replaces an earlier one
    current: Rows  # without the rows that training went back on and never reached again
    earliest: Rows | None = None  # set if most keys have several consecutive rows
    restarts: bool = False  # it goes back to its first key


def _build_curve(keys: FloatArray, values: FloatArray, steps: FloatArray | None = None) -> Curve:
    """Where the keys are epochs, `steps` distinguishes the rows within one."""
    if (keys[1:] > keys[:-1]).all() and not np.isnan(keys[0]):  # a long log is not copied
        return Curve(Rows(keys, values), Rows(keys, values))
    is_known = ~np.isnan(keys)
    keys, values = keys[is_known], values[is_known]
    if len(keys) > 2 and keys[-1] <= keys[-2] and keys[-1] in keys[:-1] and values[-1] in values[:-1]:
        keys, values = keys[:-1], values[:-1]  # the best model, evaluated again at the end
    latest = Rows.keep_last(keys, values)
    if len(latest.keys) == len(keys):
        return Curve(latest, latest)
    is_current = np.append(keys[:-1] < np.minimum.accumulate(keys[::-1])[::-1][1:], True)
    is_repeated = (keys[1:] == keys[:-1]) & (values[1:] != values[:-1])
    if steps is not None:
        is_repeated &= ~(np.diff(steps[is_known][: len(keys)]) > 0)
    is_interleaved = 2 * len(np.unique(keys[1:][is_repeated])) > max(len(latest.keys), 2)
    earliest = Rows.keep_last(keys[::-1], values[::-1]) if is_interleaved else None
    restarts = bool(((keys[1:] < keys[:-1]) & (keys[1:] == latest.keys[0])).any())
    return Curve(latest, Rows(keys[is_current], values[is_current]), earliest, restarts)


class JoinKey(NamedTuple):
    """One way to match checkpoints with the rows of a column."""

    description: str  # such as "epoch"
    counters: Values
    curve: Curve
    known_offset: int | None = None
    second_gap: int | None = None  # how far a second count of the same axis is ahead
    is_positional: bool = False  # the rows have no counter, and are numbered from 1
    skips_first_row: bool = False  # that row is from before training


def iter_join_keys(
    column: Column, checkpoints: Sequence[CheckpointInfo], progress: Progress
) -> Iterator[JoinKey]:
    """Yield the most likely first."""
    has_steps, has_epochs = (not np.isnan(axis).all() for axis in (column.steps, column.epochs))
    offsets = {axis: offset for each in checkpoints for axis, offset in each.metadata.log_offsets.items()}
    step_axis = next(filter(None, (each.metadata.log_step_axis for each in checkpoints)), None)
    epochs, numbers = _get_completed_epochs(progress), progress.number.values
    second_counts = [each for each in (*progress.secondary, progress.number) if each.kind != "step"]
    gaps = (measure_gap(progress.epoch, each) for each in second_counts)
    second_gap = next((int(gap) for gap in gaps if gap in (-1, 1)), None)

    def join_on_epochs(description: str, counters: Values, curve: Curve) -> JoinKey:
        return JoinKey(
            description, counters, curve, offsets.get("epoch"), second_gap if counters is epochs else None
        )

    step_curve = _build_curve(column.steps, column.values) if has_steps else None
    if step_curve and (has_epochs or step_axis != "epoch"):
        yield from _join_on_steps(column, step_curve, progress, offsets.get("step"))
    if has_epochs:
        curve = _build_curve(column.epochs, column.values, column.steps if has_steps else None)
        is_untrained = (
            len(column.steps) > 1 and column.epochs[0] == column.steps[0] == 0 and column.steps[1] > 1
        )
        yield join_on_epochs("epoch", epochs, curve)._replace(skips_first_row=is_untrained)
        if progress.epoch.distinct_count < 2:
            yield join_on_epochs("the number in the name, as the epoch", numbers, curve)
    elif (
        step_curve and step_axis != "step" and (step_axis or _may_count_epochs(step_curve, epochs, progress))
    ):
        yield join_on_epochs("epoch, which the log calls step", epochs, step_curve)
    if step_curve and progress.step.distinct_count < 2:
        if _may_count_epochs(step_curve, numbers, progress):
            yield join_on_epochs("the number in the name, as the step", numbers, step_curve)
        elif measure_stride(np.unique(list(numbers.values()))) != 1:
            yield JoinKey("the number in the name, as the step", numbers, step_curve)
    is_sparse = step_curve and progress.step.distinct_count < 2 and measure_stride(step_curve.latest.keys) > 1
    if not has_epochs and (counters := epochs or numbers) and (not step_curve or is_sparse):
        values, saved = (
            step_curve.current.values if step_curve else column.values,
            list_saved_counters(counters),
        )
        stride = measure_stride(saved)
        if (
            len(saved) == len(values) > 1
            and saved[0] <= stride
            and (stride == 1 or (stride and not step_curve))
        ):
            yield JoinKey("position, one row for each checkpoint", counters, _build_curve(saved, values), 0)
        elif not step_curve and saved[-1] <= len(values):
            curve = _build_curve(np.arange(1.0, len(values) + 1), values)
            key = join_on_epochs("position, one row for each epoch", counters, curve)
            known_offset = None if key.known_offset is None else key.known_offset + (key.known_offset < 1)
            yield key._replace(known_offset=known_offset, is_positional=True)


def _join_on_steps(column: Column, curve: Curve, progress: Progress, offset: int | None) -> Iterator[JoinKey]:
    steps, epochs = progress.step.values, progress.epoch.values
    if progress.steps_restart:
        counters = {
            each: epochs[each] * _EPOCH_LENGTH + step for each, step in steps.items() if each in epochs
        }
        if not np.isnan(keys := column.epochs * _EPOCH_LENGTH + column.steps).all():
            yield JoinKey("epoch and step", counters, _build_curve(keys, column.values))
    elif progress.step.distinct_count > 1 or len(steps) == 1:
        yield JoinKey("step", steps, curve, offset)
    # With accumulated gradients, the names may count updates while the containers count batches.
    for counter in progress.secondary:
        if counter.kind == "step" and not counter.repeats and measure_gap(progress.step, counter) is None:
            yield JoinKey(str(counter), counter.values, curve)


def _get_completed_epochs(progress: Progress) -> dict[CheckpointInfo, float]:
    """An epoch's score is not that of a checkpoint from the middle of the epoch."""
    epochs, steps = dict(progress.epoch.values), progress.step.values
    pairs = np.array([(epoch, steps[each]) for each, epoch in epochs.items() if each in steps]).reshape(-1, 2)
    is_regular = progress.step.distinct_count < 2 or progress.steps_restart or _are_proportional(*pairs.T)
    if is_regular and not progress.epoch.repeats:
        return epochs
    named = {
        each: epoch
        for each, epoch in epochs.items()
        if len(each.parsed.counters) == 1
        and each.parsed.step is None
        and abs(each.parsed.counters[0] - epoch) <= 1
    }
    return named if len(set(named.values())) == len(named) else {}


def _are_proportional(epochs: FloatArray, steps: FloatArray) -> bool:
    """Return whether every epoch took the same number of steps, whether the first epoch is 0 or 1."""
    for counts in (epochs, epochs + 1):
        lengths = steps[counts > 0] / counts[counts > 0]
        if (not len(lengths) or np.ptp(lengths) <= max(1, 0.02 * lengths.max())) and (
            steps[counts == 0] <= 1
        ).all():
            return True
    return False


def _may_count_epochs(curve: Curve, epochs: Values, progress: Progress) -> bool:
    """Return whether a log's steps stay in the range of the epochs, as where a loop logs under its epoch."""
    saved, logged = np.unique(list(epochs.values())), curve.latest.keys
    if not len(saved):
        return False
    if logged[-1] <= saved[-1] + max(measure_stride(saved), 1) + 1:
        return True
    reaches_steps = logged[-1] + 1 >= max(progress.step.values.values(), default=np.inf)
    is_pruned = measure_stride(saved) != 1 or saved[0] > 1
    return measure_stride(logged) == 1 and is_pruned and not reaches_steps


def measure_stride(keys: FloatArray) -> float:
    """Return the distance between evenly spaced numbers, and otherwise 0."""
    gaps = np.diff(keys)
    return float(gaps[0]) if len(gaps) and (gaps == gaps[0]).all() else 0


def _parse_listing(directory: Directory) -> Mapping[str, ParsedName]:
    names = [name for name in directory.names if directory.names[name] or registry.may_contain_weights(name)]
    return dict(zip(names, parse_names(names), strict=True))


def _parse_parent_listing(directory: Directory) -> Mapping[str, ParsedName]:
    return _parse_listing(directory.parent or Directory(paths.get_parent(directory.path), directory.notes))


def list_saved_counters(counters: Values) -> FloatArray:
    """Return the counters, with those of the files in the same series that a glob or a pattern omits."""
    found = set(counters.values())
    checkpoint = max(counters, key=lambda each: each.parsed.is_numbered)
    if directory := checkpoint.directory:
        if checkpoint.owns_directory or not parse_name(checkpoint.file_name).is_numbered:
            name, listing = paths.get_name(directory.path), directory.get_cached(_parse_parent_listing)
        else:
            name, listing = checkpoint.file_name, directory.get_cached(_parse_listing)
        own = listing.get(name, ParsedName())
        series = [
            other.counters
            for other in listing.values()
            if (other.template, other.run_labels, other.settings)
            == (own.template, own.run_labels, own.settings)
        ]
        for index, number in enumerate(own.counters):
            gap = counters[checkpoint] - number
            on_disk = {each[index] + gap for each in series if len(each) > index}
            if abs(gap) <= 1 and found <= on_disk:
                return np.unique(list(on_disk))
    return np.unique(list(found))


def find_offsets(key: JoinKey, mode: Mode | None) -> list[int]:
    """Return what to add to a checkpoint's counter to get its row's: several, if the evidence allows them."""
    # A best or final file interrupts the period of a series, and may count differently.
    series = {each: value for each, value in key.counters.items() if each.parsed.is_numbered}
    saved, logged = list_saved_counters(series or key.counters), key.curve.latest.keys
    counts = {
        offset: int(
            (np.searchsorted(logged, saved + offset, "right") - np.searchsorted(logged, saved + offset)).sum()
        )
        for offset in OFFSETS
    }
    most = max(counts.values())
    if key.known_offset is not None and counts.get(key.known_offset) == most > 0:
        return [key.known_offset]
    if not counts[0]:  # one counts finished steps, and the other the step that was running
        return [offset for offset in OFFSETS if counts[offset] == most > 0]
    if key.second_gap:
        offsets = _find_offsets_of_two_counts(saved, logged, counts, key.second_gap)
    else:
        offsets = _find_offsets_of_one_count(key, saved, counts, mode)
    if len(offsets) > 1 and mode:  # the files that the run kept are independent evidence
        offsets = _filter_by_kept_files(key, offsets, mode)
    if key.is_positional and len(logged) > saved[-1] + max(measure_stride(saved), 1):
        # Nothing else shows that the rows are epochs.
        return [offset for offset in OFFSETS if len(saved) > 2 and are_best_rows(key, mode, offset)]
    return offsets


def _filter_by_kept_files(key: JoinKey, offsets: list[int], mode: Mode) -> list[int]:
    """Keep the offsets that give a best file the optimum's row, or else a last file the last row."""
    rows = key.curve.latest
    best_row = rows.find_best_key(mode)
    best = [value for each, value in key.counters.items() if each.is_named_best]
    if len(best) == 1 and best_row - best[0] in offsets:
        return [int(best_row - best[0])]
    # A final file that duplicates no numbered one may store the number of epochs.
    last = [
        value
        for each, value in key.counters.items()
        if each.is_named_last and "final" not in each.parsed.words
    ]
    matching = [offset for offset in offsets if len(last) == 1 and last[0] + offset == rows.keys[-1]]
    may_be_restored = len(matching) == 1 and best_row - last[0] in offsets and best_row != rows.keys[-1]
    return matching if matching and not may_be_restored else offsets


def _find_offsets_of_two_counts(
    saved: FloatArray, logged: FloatArray, counts: dict[int, int], gap: int
) -> list[int]:
    """The log uses one of the two counts. The lower is from 0, unless the upper is the next epoch to run."""
    lower, upper = sorted((0, gap))
    if logged[0] == 0:
        if np.array_equal(saved + upper, logged[1:]):  # the first row may be from before training
            return [upper, lower]
        return [lower, lower - 1] if saved[0] + lower > 0 and saved[-1] + lower > logged[-1] else [lower]
    if logged[0] == 1 and saved[0] + lower == 0:
        return [upper]
    if counts[lower] != counts[upper]:
        return [max((lower, upper), key=counts.__getitem__)]
    ending = [offset for offset in (lower, upper) if saved[-1] + offset == logged[-1]]
    return ending or ([upper] if logged[0] == 1 else [lower, upper])


def _find_offsets_of_one_count(
    key: JoinKey, saved: FloatArray, counts: dict[int, int], mode: Mode | None
) -> list[int]:
    """Only one shift is plausible: down to a log that counts from 0, or up to one that does not."""
    logged, stride = key.curve.latest.keys, measure_stride(saved)
    log_stride = measure_stride(logged)
    is_zero_based = logged[0] == 0 or (log_stride > 2 and (logged[0] + 1) % log_stride == 0)
    shift = -1 if is_zero_based else 1
    if saved[0] == logged[0] == 0 and saved[-1] == logged[-1] + 1 and not key.skips_first_row:
        return [0, -1]  # either the newest has no row yet, or the oldest is from before training
    # The untrained model has no score, and the log's row for it belongs to no other checkpoint.
    has_untrained = key.description != "step" and any(
        value == 0 and 0 in (each.metadata.step, *each.metadata.counters["step"].values())
        for each, value in key.counters.items()
    )
    counts_epochs = key.description != "step" and log_stride == 1
    is_one_based = stride > 0 and saved[0] > 0 and saved[0] % stride == 0  # as 5, 10, 15 would be
    is_periodic = counts_epochs and is_one_based and stride > 1
    if is_periodic and logged[0] > 1 and 0 != logged[-1] - saved[-1] < stride - 1:
        return [0, -1]  # a log that starts late does not show whether it counts from 0
    if key.skips_first_row or has_untrained or (is_zero_based and saved[0] == 0) or counts[shift] < counts[0]:
        return [0]
    if saved[-1] == logged[-1] and counts[shift] == counts[0]:
        # The rows 0 to 15 may also be 16 epochs, of which the last was not due for a checkpoint.
        return [0, -1] if is_periodic and is_zero_based else [0]
    # An offset fits if each checkpoint of an unpruned series has a row, and each row that is due has one.
    is_unpruned = saved[0] <= stride > 0 and (is_zero_based or saved[0] == 0)
    fitting = [o for o in (0, shift) if counts[o] == len(saved) and saved[-1] + stride + o > logged[-1]]
    is_end_explained = is_zero_based or saved[-1] + stride <= logged[-1]
    if is_unpruned and len(fitting) == 1 and is_end_explained:
        return fitting
    if is_zero_based:  # as 5, 10, 15 would count from 1
        is_plausible = counts[shift] > counts[0] or (stride > 0 and saved[0] % stride == 0)
    else:  # as 4, 9, 14 would count from 0
        is_regular = stride > 0 and saved[0] + stride > logged[0] + 1 and (saved[0] + 1) % stride == 0
        # Counted from 1, the series 10, 20, 30 would also have a checkpoint for a last row 40.
        omits_last_row = stride > 1 == log_stride and saved[-1] + stride == logged[-1]
        is_shifted = is_regular and (stride > 2 or saved[-1] + stride >= logged[-1])
        # A pruned series 30, 40, 50 may have started with a checkpoint 0.
        is_pruned = counts_epochs and is_one_based and saved[0] > stride > 1 and len(saved) > 2
        is_plausible = saved[0] == 0 or omits_last_row or is_shifted or is_pruned
    retained = [offset for offset in (0, shift) if are_best_rows(key, mode, offset)]
    if len(retained) == 1 and len(key.counters) > 3 and not stride:
        return retained
    return [0, shift] if is_plausible or (key.is_positional and not stride) or retained == [shift] else [0]


def are_best_rows(key: JoinKey, mode: Mode | None, offset: int) -> bool:
    """Return whether the checkpoints are those that a trainer keeps: the top few, or each improvement."""
    is_kept = np.isin(key.curve.latest.keys, np.array(list(key.counters.values())) + offset)
    if mode is None or is_kept.all() or is_kept.sum() < len(key.counters):
        return False
    gains = key.curve.latest.get_gains(mode)
    are_improvements = (gains[is_kept] == np.maximum.accumulate(gains)[is_kept]).all()
    return bool(
        gains[is_kept].max() == gains.max()
        and (are_improvements or gains[is_kept].min() >= gains[~is_kept].max())
    )
