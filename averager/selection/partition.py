"""Partitions checkpoints into runs, by their names, tensors, initialisation, configuration and history."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from averager.discovery.candidates import Scan
from averager.discovery.file_names import SESSION_LABEL
from averager.discovery.reader import CheckpointInfo
from averager.discovery.scanner import get_run_directory
from averager.dtypes import FLOAT_FORMATS
from averager.formats.adapters import has_adapter_names
from averager.formats.words import BEST, LAST, get_word_stems, make_word_set
from averager.selection.ordering import Order
from averager.selection.trajectory import iter_discontinuities
from averager.state_dicts import sampling, similarity
from averager.state_dicts.names import iter_tensor_specs, strip_wrapper_prefixes

type Group = list[CheckpointInfo]

# Words in configuration keys that a resume may change, and that do not affect the trajectory.
_SESSION_SETTINGS = make_word_set(
    "resume resumed restore load pretrained finetune init start initial last current cur global epoch "
    "epochs step steps iter iters iteration iterations updates max total stop patience path dir "
    "directory folder file root output out url port host address addr device devices gpu gpus "
    "cuda rank world node nodes dist "
    "distributed workers threads time timestamp date name id job version log logging save ckpt checkpoint "
    "print verbose debug wandb eval val test interval freq every best weights compile"
)
_RESUME_WORDS = make_word_set("resume resumed restore")
_FALSE_VALUES = ("False", "''", "0", "'None'", "'none'")
_MAX_RUN_COUNT = 30
_COMPARED_COUNT = 3  # of a run's newest checkpoints, since not every file has all metadata


class Conflict(NamedTuple):
    """The evidence that two checkpoints belong to different runs."""

    cause: str
    description: str
    config_key: str | None = None


class Partition(NamedTuple):
    groups: list[Group]  # each oldest first
    conflict: Conflict | None = None  # the first that was found


class PartitionOptions(NamedTuple):
    exclude: Sequence[str] = ()
    ignore_config: Sequence[str] = ()


def partition_checkpoints(scan: Scan, order: Order, options: PartitionOptions) -> Partition:
    checkpoints = [*order.ordered, *order.unordered]
    is_indexed = all(each.metadata.index is not None for each in checkpoints)  # by the trainer, as one run
    if is_indexed:
        return Partition([checkpoints])
    if not any(each.parsed.is_in_series for each in checkpoints):
        return _partition_unnumbered(scan, checkpoints, order)
    by_name = _partition_by_name(scan, checkpoints, order)
    comparison = _Comparison(scan, checkpoints, order, options)
    parts = [_partition_by_content(group, comparison) for group in by_name.groups]
    groups = [group for part in parts for group in part.groups]
    conflict = by_name.conflict or next((part.conflict for part in parts if part.conflict), None)
    if scan.kind != "directory" and len(groups) == len(checkpoints):  # the caller collected one from each run
        return Partition([checkpoints])
    return Partition(groups, conflict)


def _group_by(
    checkpoints: Iterable[CheckpointInfo], get_key: Callable[[CheckpointInfo], Hashable]
) -> list[Group]:
    groups = defaultdict(list)
    for checkpoint in checkpoints:
        groups[get_key(checkpoint)].append(checkpoint)
    return list(groups.values())


def _find_rank_label(checkpoints: Group, order: Order) -> set[str]:
    """Return {"rank"} if it ranks files by score. The files of distributed ranks share a step instead."""
    ranks = [each.parsed.run_labels["rank"] for each in checkpoints if "rank" in each.parsed.run_labels]
    return {"rank"} if order.ordered and not order.ties and len(set(ranks)) == len(ranks) else set()


def _partition_unnumbered(scan: Scan, checkpoints: Group, order: Order) -> Partition:
    """A run has one seed or fold, and gives its best files one model name."""

    def get_run_key(checkpoint: CheckpointInfo) -> Hashable:
        parsed = checkpoint.parsed
        labels = {**parsed.run_labels, **parsed.settings}
        model_words = parsed.model_words if len(best_names) > 1 else None
        return tuple(item for item in labels.items() if item[0] not in ignored_labels), model_words

    # Lightning appends -v1 to a name that exists, also within one run.
    ignored_labels = {"v", *_find_rank_label(checkpoints, order)}
    best_names = {each.parsed.model_words for each in checkpoints if get_word_stems(each.name) & BEST}
    groups = _group_by(checkpoints, get_run_key)
    if scan.kind != "directory" or len(groups) == 1:
        return Partition([checkpoints])
    return Partition(groups, Conflict("labels", f"{groups[0][0]!r} and {groups[1][0]!r} name different runs"))


def _partition_by_name(scan: Scan, checkpoints: Group, order: Order) -> Partition:
    series = [each for each in checkpoints if each.parsed.is_in_series]
    regular = [each for each in series if each.parsed.run_labels or not each.parsed.is_best_or_last]
    directories = _group_by(series, get_run_directory) if scan.kind != "directory" else []
    ignored_labels = _find_rank_label(series, order) | ({SESSION_LABEL} if len(directories) > 1 else set())

    def get_run_labels(checkpoint: CheckpointInfo) -> Hashable:
        return tuple(item for item in checkpoint.parsed.run_labels.items() if item[0] not in ignored_labels)

    # Each way to split them, with whether one group may continue another.
    splits = [
        (_group_by(regular, get_run_labels), False),
        (
            _group_by((c for c in series if c.parsed.settings), lambda c: tuple(c.parsed.settings.items())),
            True,
        ),
        (directories, True) if len(directories) > 1 else (_group_by_words(series), scan.kind == "list"),
    ]
    for groups, may_continue in splits:
        is_mixed = len(groups) > 1 and (scan.kind == "directory" or max(map(len, groups)) > 1)
        if is_mixed and not (may_continue and _are_consecutive(groups, order)):
            description = f"{groups[0][0]!r} and {groups[1][0]!r} belong to different series"
            indices = {each: index for index, group in enumerate(groups) for each in group}
            # A file such as best.pt has no series. Its weights, if anything, separate it from the first one.
            return Partition(
                _group_by(checkpoints, defaultdict(int, indices).__getitem__), Conflict("names", description)
            )
    return Partition([checkpoints])


def _group_by_words(series: Group) -> list[Group]:
    """Two series are one run if they share a duplicate, or if a file of one refers to a file of the other."""
    regular = [each for each in series if not each.parsed.is_best_or_last]
    groups = _group_by(regular, lambda each: each.parsed.model_words)
    if len(groups) < 2 or len(groups) == len(regular) > 2:  # then the words are tags, like a random name
        return groups[:1]
    words_by_name = {file.file_name: file.parsed.model_words for each in series for file in each.files}
    links = [
        {words_by_name[name] for name in each.metadata.related_files if name in words_by_name}
        | {file.parsed.model_words for file in each.files if file.parsed.is_numbered}
        for each in series
    ]
    linked = {groups[0][0].parsed.model_words}
    for _ in groups:
        linked.update(*(link for link in links if link & linked))
    return [groups[0], *(group for group in groups if group[0].parsed.model_words not in linked)]


def _are_consecutive(groups: Sequence[Group], order: Order) -> bool:
    """Return whether each group starts where another ends, as after a resume in a new directory."""
    indices = {each: index for index, each in enumerate(order.ordered)}
    if any(each not in indices for group in groups for each in group):
        return max(map(len, groups)) == 1
    spans = sorted(sorted(indices[each] for each in group) for group in groups)
    has_ties = any(a.parsed.is_numbered and b.parsed.is_numbered for a, b in order.ties)
    return not has_ties and not order.ambiguities and all(a[-1] < b[0] for a, b in pairwise(spans))


def _partition_by_content(checkpoints: Group, comparison: "_Comparison") -> Partition:
    """Append each checkpoint, oldest first, to the most recently extended run that it does not contradict."""
    groups: list[Group] = []
    first_conflict = None
    for checkpoint in checkpoints:
        template = checkpoint.parsed.template
        for group in reversed(sorted(groups, key=lambda each: each[-1].parsed.template == template)):  # noqa: C413
            conflict = comparison.find_conflict(group, checkpoint) if len(groups) < _MAX_RUN_COUNT else None
            if conflict is None:
                groups.remove(group)
                break
            first_conflict = first_conflict or conflict
        else:
            group = []
        group.append(checkpoint)
        groups.append(group)
    indices = {each: index for index, each in enumerate(checkpoints)}
    return Partition(sorted(groups, key=lambda group: indices[group[0]]), first_conflict)


class _Comparison:
    """Finds evidence that a checkpoint does not continue a run."""

    def __init__(self, scan: Scan, checkpoints: Group, order: Order, options: PartitionOptions) -> None:
        self._kind, self._order, self._options = scan.kind, order, options
        self._indices = {each: index for index, each in enumerate(order.ordered)}
        self._ties = set(order.ties)
        self._shapes: dict[CheckpointInfo, Mapping[str, tuple[int, ...]]] = {}
        self._known_shapes: dict[Hashable, Mapping[str, tuple[int, ...]]] = {}
        # Low-rank factors average exactly across seeds and ranks.
        self._is_adapter = has_adapter_names(checkpoints[0].input.weights)
        values = defaultdict(set)
        for key, value in (
            item for config in {each.metadata.config for each in checkpoints} for item in config
        ):
            values[key].add(value)
        # A value that differs in most checkpoints is a variable, not a setting.
        varying = (key for key in values if 1 < len(values[key]) <= max(2, len(checkpoints) // 2))
        self._config_keys = sorted(key for key in varying if self._affects_training(key))
        numbered = (each for each in order.ordered if each.parsed.is_numbered and scan.kind == "directory")
        self._discontinuities = {
            later: earlier
            for series in _group_by(numbered, lambda each: each.parsed.template)
            for earlier, later in iter_discontinuities(series)
        }

    def _affects_training(self, key: str) -> bool:
        inner_key = key.partition("/")[2]
        spellings = (key, inner_key, inner_key.replace("/", "."), key.rpartition("/")[2])
        if any(fnmatch.fnmatchcase(each, glob) for each in spellings for glob in self._options.ignore_config):
            return False
        return not get_word_stems(inner_key) & _SESSION_SETTINGS

    def find_conflict(self, run: Group, later: CheckpointInfo) -> Conflict | None:
        if self._kind != "list" and not self._is_adapter:
            if description := self._compare_shapes(run[-1], later):
                return Conflict("tensors", description)
            is_untrained = len(run) == 1 and run[0].parsed.counters == (0,)
            if not is_untrained and self._is_independent(run, later):
                return Conflict("initialization", f"the weights of {run[-1]!r} and {later!r} are unrelated")
        for earlier in reversed(run[-_COMPARED_COUNT:]):
            if conflict := self._compare_progress(earlier, later) or self._compare_config(earlier, later):
                return conflict
            if description := _compare_histories(earlier, later):
                return Conflict("history", description)
        if (predecessor := self._discontinuities.get(later)) and predecessor in run:
            return Conflict("trajectory", f"the weights of {later!r} do not continue from {predecessor!r}")
        return None

    def _is_independent(self, run: Group, later: CheckpointInfo) -> bool:
        # Where a tied tensor is stored twice, the sample is from other tensors.
        shapes = self._get_shapes(later)
        samples = (each.input.sample for each in reversed(run) if self._get_shapes(each) == shapes)
        results = (similarity.are_independent(sample, later.input.sample) for sample in samples)
        return next(results, False) and all(results)

    def _get_shapes(self, checkpoint: CheckpointInfo) -> Mapping[str, tuple[int, ...]]:
        """Return the shapes of the weight matrices. Checkpoints with equal shapes share one mapping."""
        if checkpoint not in self._shapes:
            specs = iter_tensor_specs(checkpoint.input.weights)
            items = tuple((n, t.shape) for n, t in specs if len(t.shape) > 1 and t.dtype in FLOAT_FORMATS)
            if items not in self._known_shapes:
                self._known_shapes[items] = {
                    strip_wrapper_prefixes(name): shape
                    for name, shape in items
                    if not any(fnmatch.fnmatchcase(name, glob) for glob in self._options.exclude)
                }
            self._shapes[checkpoint] = self._known_shapes[items]
        return self._shapes[checkpoint]

    def _compare_shapes(self, a: CheckpointInfo, b: CheckpointInfo) -> str | None:
        first, second = self._get_shapes(a), self._get_shapes(b)
        if first is second:
            return None
        if name := next((n for n in first if first[n] != second.get(n, first[n])), None):
            return f"{name} has the shape {first[name]} in {a!r}, but {second[name]} in {b!r}"
        if first and second and first.keys().isdisjoint(second):
            return f"{a!r} and {b!r} have no tensor in common, so they are different models or shards of one"
        for holder, other, extra in (
            (a, b, first.keys() - second.keys()),
            (b, a, second.keys() - first.keys()),
        ):
            if name := _find_untied_name(holder, extra):
                return f"{holder!r} contains {name}, but {other!r} does not"
        return None

    def _compare_progress(self, earlier: CheckpointInfo, later: CheckpointInfo) -> Conflict | None:
        if later not in self._indices or not earlier.parsed.is_numbered:
            return None
        roles_differ = (earlier.parsed.words ^ later.parsed.words) & (BEST | LAST)
        is_tied = (earlier, later) in self._ties and later.parsed.is_numbered and later.input.key is None
        if is_tied and not roles_differ and self._kind == "directory":
            return Conflict("progress", f"{earlier!r} and {later!r} have the same step or epoch")
        for counter in self._order.reversed_counters:
            values = counter.values
            if earlier in values and later in values and values[earlier] > values[later]:
                description = f"{later!r} follows {earlier!r} by {self._order.counter}, but not by {counter}"
                return Conflict("progress", description)
        # A file such as last.pt marks the end of its run, unless a callback writes it at another interval.
        latest = next(
            (f for f in earlier.files if f.parsed.words & (LAST - {"final"}) and not f.parsed.is_numbered),
            None,
        )
        if latest and self._kind == "directory" and not latest.metadata.related_files:
            following = self._order.ordered[self._indices[earlier] + 1 :]
            if sum(each.parsed.template == earlier.parsed.template for each in following) > 1:
                return Conflict(
                    "progress", f"{latest!r} equals {earlier!r}, but {later!r} is further in training"
                )
        return None

    def _compare_config(self, earlier: CheckpointInfo, later: CheckpointInfo) -> Conflict | None:
        if (
            self._kind != "directory"
            or not self._config_keys
            or earlier.metadata.config is later.metadata.config
            or earlier.metadata.histories.keys() & later.metadata.histories.keys()  # these are conclusive
        ):
            return None
        before, after = dict(earlier.metadata.config), dict(later.metadata.config)
        changed = (key for key, value in after.items() if value not in (before.get(key), *_FALSE_VALUES))
        if any(get_word_stems(key) & _RESUME_WORDS for key in changed):
            return None
        for key in self._config_keys:
            if key in before and key in after and before[key] != after[key]:
                description = f"{key} is {before[key]} in {earlier!r}, but {after[key]} in {later!r}"
                return Conflict("config", description, key)
        return None


def _find_untied_name(checkpoint: CheckpointInfo, extra_names: set[str]) -> str | None:
    """Return an extra tensor, unless each one repeats another tensor, as a tied one does."""
    weights = checkpoint.input.weights
    names = {strip_wrapper_prefixes(name): name for name in weights} if extra_names else {}
    for extra in sorted(extra_names):
        shape = weights[names[extra]].shape
        common = [
            name for short, name in names.items() if short not in extra_names and weights[name].shape == shape
        ]
        own, *others = (
            a.tobytes() for a in sampling.read_middle_values(weights, [names[extra], *common], 64)
        )
        if own not in others:
            return extra
    return None


def _compare_histories(earlier: CheckpointInfo, later: CheckpointInfo) -> str | None:
    """Compare what the trainer stored about the run before each of the two checkpoints."""
    before, after = earlier.metadata, later.metadata
    for name in sorted(before.histories.keys() & after.histories.keys()):
        rows = before.histories[name], after.histories[name]
        # Sampling keeps the first row, so two histories of one run always have a row in common.
        newest_common = np.intersect1d(rows[0][:, 0], rows[1][:, 0]).max(initial=-np.inf)
        first, second = (each[each[:, 0] == newest_common, 1] for each in rows)
        if not np.isclose(first[:, None], second, rtol=1e-6, atol=0, equal_nan=True).any():
            return f"{earlier!r} and {later!r} store different histories of {name}"
    if before.session and after.session and before.session[0] != after.session[0]:
        if after.session[1] < max(before.session[1] + 1, earlier.parsed.step or 0):
            return f"{later!r} was written by another process than {earlier!r}, which did not resume from it"
    if before.last_file_name and after.last_file_name and before.last_file_name != after.last_file_name:
        return f"{earlier!r} belongs to {before.last_file_name}, but {later!r} to {after.last_file_name}"
    for saver, names in before.retained_files.items():
        if earlier.file_name in names and earlier.file_name not in after.retained_files.get(saver, names):
            return f"{earlier!r} is not among the files that the run of {later!r} keeps"
    return None
