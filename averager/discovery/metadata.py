"""The metadata of one checkpoint, and its extraction from a container or a sidecar file."""

import datetime
import itertools
import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from averager.discovery.candidates import Directory
from averager.formats import words as known
from averager.formats.protocol import SidecarFile
from averager.formats.words import get_word_stems, make_word_set, normalize_key, split_words
from averager.metrics import names as metric_names
from averager.metrics.number_parsing import to_number
from averager.records import Mode
from averager.state_dicts.classification import is_training_state
from averager.state_dicts.extraction import Conventions
from averager.storage import paths
from averager.tensors.lazy import Tensor
from averager.tensors.tree import KeyPath, OpaqueObject, format_key_path, to_builtin_value

type Axis = Literal["step", "epoch"]
type Leaves = Sequence[tuple[KeyPath, Any]]

CONTAINER_SOURCE, SIDECAR_SOURCE, NAME_SOURCE = "the checkpoints", "the sidecar files", "the names"
METADATA_WORDS = make_word_set(
    "meta metadata metrics metric info state stats eval val valid validation results result scores score "
    "ckpt checkpoint trainer training extra"
)
_GROUP_WORDS = (METADATA_WORDS - metric_names.VALIDATION) | make_word_set("dict logs log app history")
_COUNTER_QUALIFIERS = make_word_set(
    "global cur current num n nb total train training completed last env count idx id"
)
_STEP_WORDS = make_word_set(
    "step steps it iter iters iteration iterations itr itrs niter update updates timestep timesteps"
)
_TIME_WORDS = make_word_set("time timestamp unixtime date datetime saved created")
_HISTORY_WORDS = make_word_set("history hist losses accs accuracies scores list")
_METRIC_KEYS = make_word_set(
    "eval_metric metric_for_best_model best_checkpoint_metric checkpoint_metric monitor metric_to_watch "
    "tracked_metric_name metric_name main_indicator main_metric key_metric primary_metric metric save_best "
    "monitor_metric best_metric best_metric_name valid_metric val_metric validation_metric selection_metric "
    "metric_key monitor_key early_stopping_metric early_stop_metric"
)
_MODE_KEYS = make_word_set("metric_mode monitor_mode best_mode checkpoint_mode")
_MAXIMIZE_KEYS = make_word_set(
    "greater_is_better higher_is_better larger_is_better bigger_is_better maximize_best_checkpoint_metric "
    "checkpoint_metric_max greater_metric_to_watch_is_better maximize_metric valid_metric_bigger maximize"
)
_MINIMIZE_KEYS = make_word_set("lower_is_better smaller_is_better less_is_better minimize_metric minimize")
_GENERIC_MODE_KEYS = make_word_set("mode direction rule goal maximize minimize")  # only beside a metric's key
_MODES: dict[str, Mode] = {"min": "min", "max": "max", "less": "min", "greater": "max"}
_OTHER_MONITORS = make_word_set("scheduler plateau early stopping stop earlystopping lr")
_MAX_DEPTH = 4
_MAX_ENTRY_COUNT = 5000
_MIN_UNIX_TIME = 1e9  # a smaller number is a duration
_HISTORY_SAMPLE_SIZE = 128


class ModeSetting(NamedTuple):
    metric: str  # "" for whichever metric the run tracks
    mode: Mode
    source: str


@dataclass
class Metadata:
    """What is known about one checkpoint. A layout reads the first five fields, and sets the others."""

    path: str = ""  # "" for a mapping
    name: str = ""  # relative to the run directory
    folder: Directory | None = None  # the directory that contains it, or that it is
    tree: Any = field(default=None, repr=False)  # its container; released after the layouts have run
    owns_directory: bool = False  # every sidecar file in `folder` describes this checkpoint

    # Set by a layout. Each takes precedence over the name and over generic keys.
    step: int | None = None
    epoch: float | None = None
    index: float | None = None  # any other measure of progress, which also shows that it is one run
    metric: str | None = None  # the metric that the run tracks
    modes: dict[str, Mode] = field(default_factory=dict)  # by metric
    series: Literal["raw", "ema"] | None = None  # the weight variant of a file that contains only one
    skip: str | None = None  # the reason not to use it
    scores: dict[str, float] = field(default_factory=dict)

    # Progress, from generic keys.
    counters: dict[Axis, dict[str, float]] = field(default_factory=lambda: {"step": {}, "epoch": {}})
    unix_time: float | None = None
    index_line: int | None = None  # in an index file, which users may write in any order

    # Scores.
    score_sources: dict[str, str] = field(default_factory=dict)
    verified_scores: set[str] = field(default_factory=set)  # those that a layout set
    ignores_name_scores: bool = False
    running_bests: dict[str, float] = field(default_factory=dict)  # values with a name like best_acc
    configured_metrics: list[str] = field(default_factory=list)
    configured_modes: list[ModeSetting] = field(default_factory=list)
    best_file_name: str | None = None  # the best checkpoint so far under `metric`
    log_offsets: dict[Axis, int] = field(default_factory=dict)
    log_step_axis: Axis | None = None  # what the step column of its logs counts
    unreadable_sidecar: str | None = None

    # Weights.
    conventions: Conventions = field(default_factory=Conventions)
    is_scored_on_ema: bool = False
    is_ema_if_run_has_one: bool = False
    slot_scores: dict[str, float] = field(default_factory=dict)  # by the keys that each contain a checkpoint

    # The run that it belongs to.
    skip_kind: str = "stray"
    export_reason: str | None = None  # why it does not count beside numbered checkpoints
    is_fully_written: bool = False  # the file that its trainer writes after the weights is there
    is_abandoned: bool = False  # training went back to an earlier step
    config: frozenset[tuple[str, str]] = frozenset()
    histories: dict[str, NDArray[np.float64]] = field(default_factory=dict)  # sampled (progress, value) rows
    session: tuple[object, int] | None = None  # the ID of the training process, and its first step
    last_file_name: str | None = None  # the name under which its run saves the newest checkpoint
    retained_files: dict[str, frozenset[str]] = field(default_factory=dict)  # all that each saver keeps
    related_files: set[str] = field(default_factory=set)  # names of some files of its run
    missing_files: dict[str, str] = field(default_factory=dict)  # each with the index that lists it

    @cached_property
    def file_name(self) -> str:
        return paths.get_name(self.path) if self.path else ""

    @property
    def siblings(self) -> Mapping[str, bool]:
        return self.folder.names if self.folder else {}

    def get(self, *keys: Any) -> Any:
        """Return a value of the container, or None."""
        return get_nested(self.tree, *keys)

    def read_sidecar(self, name: str, *keys: Any) -> Any:
        """Return a value of a file in `folder`, or None."""
        return get_nested(self.folder and self.folder.read(name), *keys)

    def set_scores(self, scores: Any, source: str = CONTAINER_SOURCE, *, is_complete: bool = False) -> None:
        """Set a score for each number in a mapping. With `is_complete`, discard all other scores."""
        if is_complete:
            self.scores.clear()
            self.ignores_name_scores = True
        for name, stored in get_items(scores):
            if (value := to_number(stored)) is not None:
                self.scores[str(name)], self.score_sources[str(name)] = value, source
                self.verified_scores.add(str(name))

    def set_history(self, name: str, rows: Sequence[Sequence[float]] | NDArray[np.float64]) -> None:
        """Keep the newest rows, and older ones at indices that longer histories of the same run keep too."""
        indices = np.arange(len(rows))
        stride = 1 << (len(rows) // _HISTORY_SAMPLE_SIZE).bit_length()
        is_kept = (indices % stride == 0) | (indices >= len(rows) - _HISTORY_SAMPLE_SIZE)
        self.histories[name] = np.array(rows, np.float64)[is_kept]


def get_nested(node: Any, *keys: Any) -> Any:
    """Return a nested value as built-in data, or None. A list accepts the indices 0 and -1."""
    for key in keys:
        node = to_builtin_value(node)
        if isinstance(node, Mapping):
            node = node.get(key)
        else:
            node = node[key] if isinstance(node, list | tuple) and key in (0, -1) and node else None
    return to_builtin_value(node)


def get_items(node: Any) -> list[tuple[Any, Any]]:
    node = to_builtin_value(node)
    return list(node.items()) if isinstance(node, Mapping) else []


def to_count(value: Any) -> int | None:
    number = to_number(value)
    return int(number) if number is not None and number.is_integer() and number >= 0 else None


def list_leaves(tree: Any, state_dict_keys: Container[KeyPath] = ()) -> Leaves:
    """Return the leaves under text keys, shallowest first, without weights, training state and files."""
    leaves, budget = [], _MAX_ENTRY_COUNT
    level: list[tuple[KeyPath, Any]] = [((), tree)]
    for _ in range(_MAX_DEPTH):
        next_level = []
        for path, node in level:
            for key, child in itertools.islice(_iter_children(path, node, state_dict_keys), budget):
                budget -= 1
                if isinstance(value := to_builtin_value(child), Mapping):
                    next_level.append(((*path, key), child))
                else:
                    leaves.append(((*path, key), value))
        level = next_level
    return leaves


def _iter_children(
    path: KeyPath, node: Any, state_dict_keys: Container[KeyPath]
) -> Iterator[tuple[str, Any]]:
    children, is_state_dict = to_builtin_value(node), path in state_dict_keys
    if not isinstance(children, Mapping) or (path and is_state_dict) or getattr(node, "is_model", False):
        return
    for key, child in children.items():
        is_long_list = isinstance(child, OpaqueObject) and isinstance(child, Sized)  # costly to unpack
        is_data = (
            is_long_list or isinstance(child, SidecarFile) or (is_state_dict and isinstance(child, Tensor))
        )
        if type(key) is str and not is_data and not is_training_state(key, child):
            yield key, child


def extract_metadata(metadata: Metadata, leaves: Leaves, source: str, split: str = "") -> None:
    """Add counters, scores and settings. Existing values stay. `split` labels scores that name none."""
    config, lists, scores = [], [], dict[str, float]()
    for path, leaf in leaves:
        if get_word_stems(format_key_path(path[:-1])) & known.CONFIG:
            config += [(format_key_path(path), repr(leaf))] if isinstance(leaf, str | int | float) else []
        elif isinstance(leaf, list):
            lists.append((path, leaf))
        elif (score := _extract_scalar(metadata, path, leaf)) is not None:
            scores.setdefault(_get_metric_name(path), score)
    for path, items in lists:
        scores = _extract_history(metadata, path, items) | scores
    for name, score in scores.items():
        labelled_name = f"{split}/{name}" if split and not metric_names.get_split(name) else name
        metadata.scores.setdefault(labelled_name, score)
        metadata.score_sources.setdefault(labelled_name, source)
    metadata.config = metadata.config or frozenset(config)
    extract_metric_settings(metadata, leaves, source)


def _get_metric_name(path: KeyPath) -> str:
    groups = (key for key in path[:-1] if not get_word_stems(key) <= _GROUP_WORDS)
    return format_key_path((*groups, path[-1]))


def _get_axis(key: str) -> Axis | None:
    words = set(split_words(key)) - _COUNTER_QUALIFIERS
    if key in known.STEP_KEYS or (len(words) == 1 and words <= _STEP_WORDS):
        return "step"
    return "epoch" if words in ({"epoch"}, {"epochs"}) else None


def _extract_scalar(metadata: Metadata, path: KeyPath, leaf: Any) -> float | None:
    """Store a time, a running best or a counter in `metadata`. Return any other number."""
    key, value = normalize_key(path[-1]), to_number(leaf)
    if get_word_stems(key) & _TIME_WORDS and (unix_time := _parse_time(leaf, value)) is not None:
        metadata.unix_time = metadata.unix_time or unix_time
    elif value is not None:
        if metric_names.may_be_running_best(name := _get_metric_name(path)):
            metadata.running_bests.setdefault(name, value)
        elif (axis := _get_axis(key)) is None:
            return value
        elif math.isfinite(value) and value >= 0:
            metadata.counters[axis].setdefault(
                key, int(value) if axis == "step" or value.is_integer() else value
            )
    return None


def _parse_time(leaf: Any, value: float | None) -> float | None:
    if value is not None:
        return value if _MIN_UNIX_TIME < value < 10 * _MIN_UNIX_TIME else None
    try:
        return datetime.datetime.fromisoformat(leaf).timestamp() if len(leaf) > len("2000-01-01") else None
    except (TypeError, ValueError, OverflowError, OSError):
        return None


def _extract_history(metadata: Metadata, path: KeyPath, items: list[Any]) -> dict[str, float]:
    """Return the checkpoint's own scores from a list that has grown by one entry an epoch."""
    if not items or not get_word_stems(format_key_path(path)) & _HISTORY_WORDS:
        return {}
    counters = {value for values in metadata.counters.values() for value in values.values()}
    if isinstance(items[-1], dict):
        row = Metadata()
        extract_metadata(row, [leaf for leaf in list_leaves(items[-1]) if not isinstance(leaf[1], list)], "")
        row_counters = {value for values in row.counters.values() for value in values.values()}
        return row.scores if row_counters and row_counters <= counters else {}
    name, value = _get_metric_name(path), to_number(items[-1])
    if value is None or not metric_names.is_metric(name) or not {len(items), len(items) - 1} & counters:
        return {}
    if all(type(item) is float for item in items):
        metadata.set_history(name, np.column_stack([np.arange(len(items)), items]))
    return {name: value}


def extract_metric_settings(metadata: Metadata, leaves: Leaves, source: str) -> None:
    """Add the settings that specify which metric the run tracks, and its direction."""
    sections: dict[KeyPath, dict[str, str | bool]] = {}
    for path, value in leaves:
        if isinstance(value, str | bool):
            sections.setdefault(path[:-1], {})[normalize_key(path[-1])] = value
    for path, section in sections.items():
        metrics = {}
        for key in sorted(section.keys() & _METRIC_KEYS):
            if isinstance(text := section[key], str) and get_word_stems(text) - {"e", "none", "auto"}:
                match = re.fullmatch(r"(min|max) +(\S+)", text)  # as in monitor: "min val_loss"
                metrics[key] = match[2] if match else text
                metadata.configured_modes += (
                    [ModeSetting(match[2], _MODES[match[1]], source)] if match else []
                )
        tracked = [name for key, name in metrics.items() if not _is_other_monitor((*path, key))]
        metadata.configured_metrics += tracked
        subjects = set(tracked or metrics.values())
        for key, value in section.items():
            if mode := _parse_mode(key, value):
                is_standalone = not subjects and key not in _GENERIC_MODE_KEYS and not _is_other_monitor(path)
                if len(subjects) == 1 or is_standalone:
                    metadata.configured_modes.append(ModeSetting(min(subjects, default=""), mode, source))


def _is_other_monitor(path: KeyPath) -> bool:
    """Return whether a setting belongs to something else that monitors a score, such as a scheduler."""
    return bool(get_word_stems(format_key_path(path)) & _OTHER_MONITORS)


def _parse_mode(key: str, value: str | bool) -> Mode | None:
    if isinstance(value, str):
        is_mode_key = key in _MODE_KEYS or key in _GENERIC_MODE_KEYS
        return _MODES.get(value.lower().removesuffix("imize")) if is_mode_key else None
    if key in _MAXIMIZE_KEYS or key in _MINIMIZE_KEYS:
        return "max" if value == (key in _MAXIMIZE_KEYS) else "min"
    return None
