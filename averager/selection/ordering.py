"""Resolves the step and the epoch of each checkpoint, and their order. File times never decide it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from averager.discovery.metadata import CONTAINER_SOURCE, NAME_SOURCE, Axis
from averager.discovery.reader import CheckpointInfo
from averager.formats.words import BEST, EPOCH_KEYS, STEP_KEYS, make_word_set
from averager.selection.filtering import Ambiguity
from averager.selection.trajectory import is_nearer_to_older
from averager.state_dicts.buffers import is_counter
from averager.state_dicts.names import strip_wrapper_prefixes
from averager.storage.files import ReadBatch

WALL_CLOCKS = ("time", "date")
_KEY_RANKS = {key: rank for rank, key in enumerate((*STEP_KEYS, *EPOCH_KEYS))}
_TOTAL_KEYS = ("epochs", "steps", "iterations", "iters", "updates")
_REFERENCE_MODELS = make_word_set("teacher base baseline reference original")
_MAX_TENSOR_COUNTERS = 16
_MAX_TIES = 16
_REMEDY = "List the files oldest first, or narrow them with `pattern`."


class ProgressCounter(NamedTuple):
    """One measure of training progress, for the checkpoints that have it."""

    kind: str
    source: str
    values: Mapping[CheckpointInfo, Any]
    never_resets: bool = False

    @property
    def distinct_count(self) -> int:
        return len(set(self.values.values()))

    @property
    def repeats(self) -> bool:
        return self.distinct_count < len(self.values)

    def __str__(self) -> str:
        return f"the {self.kind} in {self.source}"


class Progress(NamedTuple):
    step: ProgressCounter
    epoch: ProgressCounter
    number: ProgressCounter  # unlabelled, in the names
    secondary: Sequence[ProgressCounter]  # where both the names and the containers count steps or epochs

    @property
    def steps_restart(self) -> bool:
        """Whether steps are counted within each epoch."""
        pairs = {(step, self.epoch.values.get(each)) for each, step in self.step.values.items()}
        return len(pairs) > self.step.distinct_count > 0

    def get_window_values(self, axis: Axis) -> Mapping[CheckpointInfo, float]:
        """Without any step or epoch, the number in the names counts whichever the caller specifies."""
        counter = self.step if axis == "step" else self.epoch
        return counter.values if self.step.values or self.epoch.values else self.number.values


class Order(NamedTuple):
    ordered: Sequence[CheckpointInfo]  # oldest first
    unordered: Sequence[CheckpointInfo] = ()
    counter: ProgressCounter | None = None
    ties: Sequence[tuple[CheckpointInfo, CheckpointInfo]] = ()  # which no counter distinguishes
    ambiguities: Sequence[Ambiguity] = ()
    # Counters that disagree with `counter`, where one of the two is a wall clock.
    reversed_counters: Sequence[ProgressCounter] = ()


def resolve_progress(checkpoints: Sequence[CheckpointInfo]) -> Progress:
    number = _resolve_numbers(checkpoints)
    pairs = [_resolve_axis(checkpoints, "step"), _resolve_axis(checkpoints, "epoch")]
    step, epoch = (_fill_gaps(*pair) for pair in pairs)
    are_constant = max(step.distinct_count, epoch.distinct_count) == 1 and (step.repeats or epoch.repeats)
    if are_constant and number.distinct_count > 1:  # a value that never changes is a setting
        step, epoch = step._replace(values={}), epoch._replace(values={})
    return Progress(step, epoch, number, [second for _, second in pairs if second.values])


def _resolve_axis(
    checkpoints: Sequence[CheckpointInfo], axis: Axis
) -> tuple[ProgressCounter, ProgressCounter]:
    """Return the stored and the named counter, first the one that distinguishes more checkpoints."""
    by_key = defaultdict(list)
    for key, value in (item for each in checkpoints for item in each.metadata.counters[axis].items()):
        by_key[key].append(value)
    constant = {key for key, values in by_key.items() if len(values) > 1 and len(set(values)) == 1}
    keys = sorted(by_key, key=lambda key: (key in constant, _KEY_RANKS.get(key, len(_KEY_RANKS))))
    keys = [key for key in keys if key not in constant or key not in _TOTAL_KEYS]
    stored, named, is_global = {}, {}, axis == "step"
    for checkpoint in checkpoints:
        if (exact := getattr(checkpoint.metadata, axis)) is not None:
            stored[checkpoint] = exact
            continue
        counters = checkpoint.metadata.counters[axis]
        if own_key := next((key for key in keys if key in counters), None):
            stored[checkpoint] = counters[own_key]
            is_global &= "global" in own_key or "total" in own_key
        elif checkpoint.parsed.words & BEST and f"best_{axis}" in checkpoint.metadata.running_bests:
            stored[checkpoint] = checkpoint.metadata.running_bests[f"best_{axis}"]
        if in_names := [n for file in checkpoint.files if (n := getattr(file.parsed, axis)) is not None]:
            named[checkpoint] = in_names[0]
    is_only_counter = axis == "step" and all(each.parsed.epoch is None for each in named)
    first = ProgressCounter(axis, CONTAINER_SOURCE, stored, is_global)
    second = ProgressCounter(axis, NAME_SOURCE, named, is_only_counter)
    return (second, first) if second.distinct_count > first.distinct_count else (first, second)


def measure_gap(first: ProgressCounter, second: ProgressCounter) -> float | None:
    """Return how far `second` is ahead, if that is the same wherever both are known."""
    gaps = {second.values[each] - value for each, value in first.values.items() if each in second.values}
    return gaps.pop() if len(gaps) == 1 else None


def _fill_gaps(first: ProgressCounter, second: ProgressCounter) -> ProgressCounter:
    """One counter may start at 0 and the other at 1."""
    gap = measure_gap(first, second) if first.values.keys() & second.values.keys() else 0
    if gap not in (-1, 0, 1):
        return first
    values = {each: value - gap for each, value in second.values.items()} | dict(first.values)
    never_resets = first.never_resets or (bool(second.values) and second.never_resets)
    return first._replace(values=values, never_resets=never_resets)


def _resolve_numbers(checkpoints: Sequence[CheckpointInfo]) -> ProgressCounter:
    """Several unlabelled numbers in a name count only if they increase together."""
    by_length: dict[int, dict[CheckpointInfo, tuple[int, ...]]] = defaultdict(dict)
    for checkpoint in checkpoints:
        if numbers := checkpoint.parsed.numbers:
            by_length[len(numbers)][checkpoint] = numbers
    rows = max(by_length.values(), key=len, default={})
    if not _increase_together(list(rows.values())):
        rows = {}
    columns = list(zip(*rows.values(), strict=True))
    finest = max(reversed(columns), key=lambda column: len(set(column)), default=())
    return ProgressCounter("number", NAME_SOURCE, dict(zip(rows, finest, strict=True)))


def _increase_together(rows: Sequence[tuple[float, ...]]) -> bool:
    return all(list(column) == sorted(column) for column in zip(*sorted(rows), strict=True))


def resolve_order(checkpoints: Sequence[CheckpointInfo], progress: Progress) -> Order:
    """Order by the counter that distinguishes the most checkpoints, and check it against the others."""
    if len(checkpoints) < 2:
        return Order(checkpoints)
    counters = [counter for counter in _iter_counters(checkpoints, progress) if counter.values]
    main = max(counters, key=lambda counter: counter.distinct_count, default=None)
    if (
        not main
        or main.distinct_count < 2
        or any(c not in main.values and not c.is_named_last for c in checkpoints)
    ):
        counters.append(_read_tensor_counters(checkpoints))
        main = max(counters, key=lambda counter: counter.distinct_count)
    if not main.values or (main.distinct_count == 1 and main.repeats):
        return _order_best_and_last(checkpoints) or Order([], checkpoints, ties=list(pairwise(main.values)))

    inversions = [_find_inversion(main, counter) for counter in counters]
    agreeing = [counter for counter, pair in zip(counters, inversions, strict=True) if not pair]
    complete = [main, *(counter for counter in agreeing if main.values.keys() <= counter.values.keys())]
    keys = {
        each: [counter.values[each] for counter in complete] for each in checkpoints if each in main.values
    }
    ordered = sorted(keys, key=lambda each: (keys[each], each.is_named_last, not each.parsed.words & BEST))
    ties = [(a, b) for a, b in pairwise(ordered) if keys[a] == keys[b]]
    unordered = [
        each for each in checkpoints if each not in keys and not _insert_checkpoint(each, ordered, agreeing)
    ]
    newest = [each for each in unordered if each.is_named_last]
    # After early stopping, final.pt may contain the restored weights of an earlier epoch.
    if len(newest) == 1 and not is_nearer_to_older(newest[0], ordered):
        ordered += newest
        unordered.remove(newest[0])
    if len(ordered) < 2:
        return _order_best_and_last(checkpoints) or Order([], checkpoints)

    ambiguities, reversed_counters = list(_iter_open_positions(ordered, unordered, ties)), []
    is_confirmed = any(counter is progress.number for counter in complete[1:]) and not progress.number.repeats
    trusted = main._replace(never_resets=True) if is_confirmed and main is progress.step else main
    for counter, pair in zip(counters, inversions, strict=True):
        if pair and not _is_unrelated_to_progress(counter, trusted):
            message = f"{pair[1]!r} follows {pair[0]!r} by {main}, but precedes it by {counter}. {_REMEDY}"
            moved = iter(sorted((c for c in ordered if c in counter.values), key=counter.values.__getitem__))
            reordered = [next(moved) if each in counter.values else each for each in ordered]
            ambiguities.append(Ambiguity("conflicting_order", message, [{"ordered": reordered}]))
            if main.kind in WALL_CLOCKS or counter.kind in WALL_CLOCKS:
                reversed_counters.append(counter)
    return Order(ordered, unordered, main, ties, ambiguities, reversed_counters)


def _order_best_and_last(checkpoints: Sequence[CheckpointInfo]) -> Order | None:
    """Of only a best and a last file, the last is the newer."""
    first, *rest = sorted(checkpoints, key=lambda each: each.is_named_last)
    is_pair = len(rest) == 1 and rest[0].is_named_last and first.parsed.words & BEST
    return Order([first, *rest]) if is_pair else None


def _iter_counters(checkpoints: Sequence[CheckpointInfo], progress: Progress) -> Iterator[ProgressCounter]:
    """Yield the most trusted first."""

    def collect_values(field: str) -> dict[CheckpointInfo, float]:
        return {c: value for c in checkpoints if (value := getattr(c.metadata, field)) is not None}

    yield ProgressCounter("index", "the trainer's metadata", collect_values("index"), never_resets=True)
    yield from (progress.step, progress.epoch, *progress.secondary)
    epochs = progress.epoch.values
    for inner in (progress.step, progress.number):
        if inner.repeats:  # it may count within an epoch
            pairs = {each: (epochs[each], value) for each, value in inner.values.items() if each in epochs}
            yield ProgressCounter(f"epoch and {inner.kind}", inner.source, pairs, never_resets=True)
    yield progress.number
    # Day-first and month-first dates count only if every valid interpretation gives the same order.
    dates = [{c: c.parsed.timestamps[index] for c in checkpoints if c.parsed.timestamps} for index in (0, -1)]
    dates = [each for each in dates if all(timestamp[2] <= 12 for timestamp in each.values())]
    if len({tuple(sorted(each, key=each.__getitem__)) for each in dates}) == 1:
        yield ProgressCounter("date", NAME_SOURCE, dates[0])
    yield ProgressCounter("time", CONTAINER_SOURCE, collect_values("unix_time"))
    yield ProgressCounter("line", "the index file", collect_values("index_line"))


def _read_tensor_counters(checkpoints: Sequence[CheckpointInfo]) -> ProgressCounter:
    """Read step counters among the tensors, such as BatchNorm's, if they all increase together."""
    found = [
        {strip_wrapper_prefixes(name): t for name, t in each.input.weights.items() if is_counter(name, t)}
        for each in checkpoints
    ]
    names = sorted(set(found[0]).intersection(*found))
    names = names[:: len(names) // _MAX_TENSOR_COUNTERS + 1]
    batch = ReadBatch()
    arrays = [[tensors[name].request_array(None, batch) for name in names] for tensors in found]
    batch.flush()
    rows = [tuple(int(array.item()) for array in row) for row in arrays]
    values = dict(zip(checkpoints, rows, strict=True)) if names and _increase_together(rows) else {}
    return ProgressCounter("counters", "the weights", values)


def _find_inversion(main: ProgressCounter, other: ProgressCounter) -> tuple[CheckpointInfo, ...] | None:
    """Return two checkpoints, in the order of `main`, that `other` orders the other way."""
    common = [each for each in main.values if each in other.values]
    common.sort(key=lambda each: (main.values[each], other.values[each]))
    return next(((a, b) for a, b in pairwise(common) if other.values[a] > other.values[b]), None)


def _is_unrelated_to_progress(other: ProgressCounter, main: ProgressCounter) -> bool:
    """Return whether a counter that disagrees with `main` is known not to follow training."""
    if other.kind in ("line", "counters") or (main.never_resets and main.kind != "step"):
        return True
    if other.kind in WALL_CLOCKS or (main.kind in WALL_CLOCKS and other.kind != "number"):
        return False
    if other.kind == "number":
        is_beside_counter = all(len(c.parsed.counters) > len(c.parsed.numbers) for c in other.values)
        is_rank = all("best" in each.parsed.template.lower() for each in other.values)
        return is_beside_counter or is_rank or _counts_slots(other, main)
    if main.kind == "number":
        return other.repeats and not _counts_slots(main, other)
    # A resume resets a counter, which then repeats. But steps may also restart with each epoch.
    return other.repeats and (main.never_resets or (main.kind, other.kind) != ("step", "epoch"))


def _counts_slots(number: ProgressCounter, counter: ProgressCounter) -> bool:
    """Return whether the numbers index a ring buffer of files."""
    slots = sorted((each for each in number.values if each in counter.values), key=number.values.__getitem__)
    ring = [counter.values[each] for each in [*slots, slots[0]]]
    return (
        max(number.values.values()) <= len(number.values) + 1 and sum(a > b for a, b in pairwise(ring)) == 1
    )


def _insert_checkpoint(
    checkpoint: CheckpointInfo, ordered: list[CheckpointInfo], counters: Sequence[ProgressCounter]
) -> bool:
    """Insert a checkpoint that the main counter omits, if another counter determines its position."""
    for counter in (counter for counter in counters if checkpoint in counter.values):
        value, is_last = counter.values[checkpoint], checkpoint.is_named_last
        known = [
            (index, counter.values[each]) for index, each in enumerate(ordered) if each in counter.values
        ]
        start = (
            max((i for i, other in known if other < value or (other == value and is_last)), default=-1) + 1
        )
        stop = min((i for i, other in known if other > value), default=len(ordered))
        if start == stop or (known and not checkpoint.parsed.is_numbered and stop == start + 1):
            ordered.insert(start, checkpoint)
            return True
    return False


def may_be_newest(unordered: CheckpointInfo) -> bool:
    """Return True for model.pt beside epoch3.pt, but False for best.pt and teacher.pt."""
    parsed = unordered.parsed
    if unordered.is_named_best:
        return False
    has_other_role = parsed.words & _REFERENCE_MODELS or (parsed.scores and not parsed.is_numbered)
    return unordered.is_named_last or not has_other_role


def _iter_open_positions(
    ordered: Sequence[CheckpointInfo],
    unordered: Sequence[CheckpointInfo],
    ties: Sequence[tuple[CheckpointInfo, CheckpointInfo]],
) -> Iterator[Ambiguity]:
    if open_files := list(filter(may_be_newest, unordered)):
        message = (
            f"Nothing specifies whether {open_files[0]!r} precedes or follows {ordered[-1]!r}. {_REMEDY}"
        )
        alternatives = [{"ordered": [*ordered, each]} for each in open_files[-_MAX_TIES:]]
        yield Ambiguity("unknown_position", message, alternatives, details={"checkpoint": open_files[0].name})
    for a, b in ties[-_MAX_TIES:]:
        if a.is_named_last == b.is_named_last and not (a.parsed.words | b.parsed.words) & BEST:
            message = f"{a!r} and {b!r} contain different weights for the same step or epoch. {_REMEDY}"
            swapped = [{a: b, b: a}.get(each, each) for each in ordered]
            yield Ambiguity("conflicting_order", message, [{"ordered": swapped}])
