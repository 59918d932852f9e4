"""Finds a run's logs, and reads them into columns with their splits, and with resumed parts joined."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

import numpy as np

from averager.discovery.candidates import Candidate, Directory, Scan, list_ancestors
from averager.discovery.file_names import SESSION_LABEL, is_generic_name, mask_digits, parse_name
from averager.errors import FormatError
from averager.formats import registry
from averager.formats.words import CHECKPOINT, get_word_stems, make_word_set
from averager.metrics import logs
from averager.metrics import names as metric_names
from averager.metrics.table import Column, FloatArray
from averager.redaction import redact_url
from averager.storage import paths
from averager.storage.places import Place

_LOG_DIRECTORIES = make_word_set(
    "log logs logdir tb tboard tblog tensorboard events runs mlruns vdl visualdl summary summaries metrics"
)
_LOG_WORDS = logs.LOG_TOKENS | {"tfevents", "vdlrecords"}
_RESUME_WORDS = make_word_set("resume resumed")
_PREDICTION_WORDS = make_word_set("prediction predictions pred preds")
_UNIX_TIME = re.compile(r"(?<!\d)1\d{9}(?!\d)")
_RUN_PREFIX = re.compile(r"^(\w+=[^/]*/)+(?=.)")  # of a column such as seed=2/val_loss
_MAX_DEPTH = 4
_MAX_DIRECTORIES_PER_DEPTH = 200

type NameFilter = Callable[[str], bool]


def iter_log_directories(
    scan: Scan, candidates: Sequence[Candidate], max_depth: int = _MAX_DEPTH
) -> Iterator[list[Directory]]:
    """Yield each level of directories above the candidates, nearest first, with their subdirectories."""
    ancestors = list_ancestors(scan, candidates)
    unmatched = [paths.join_path(scan.root, entry.path) for entry in scan.skipped if entry.kind == "pattern"]
    visited = {*map(paths.get_parent, unmatched), *(_normalize_path(each.path) for each in ancestors)}
    visited |= {_normalize_path(c.directory.path) for c in candidates if c.directory and c.owns_directory}
    own_names = {paths.get_name(each.path) for each in ancestors}
    directory_series = {mask_digits(paths.get_name(path)) for path in visited}
    numbered = (each for each in candidates if each.parsed.is_numbered and not each.owns_directory)
    file_series = {name for name in {mask_digits(each.file_name) for each in numbered} if "#" in name}
    file_series = set(filter(registry.find_format_by_suffix, file_series))

    def belongs_to_run(directory: Directory) -> bool:
        """False for version_0 beside our version_1, but True for logs/version_1."""
        name = paths.get_name(directory.path)
        is_sibling = (
            "#" in mask_digits(name) and mask_digits(name) in directory_series and name not in own_names
        )
        if is_sibling or _normalize_path(directory.path) in visited:
            return False
        return file_series.isdisjoint(map(mask_digits, directory.names)) and not _contains_other_run(
            directory
        )

    def list_children(directory: Directory) -> list[Directory]:
        names = directory.list_subdirectories()
        if namesakes := [name for name in names if name in own_names and not is_generic_name(name)]:
            # The siblings of a directory with the run's name are other runs, or logs/.
            names = [name for name in names if name in namesakes or get_word_stems(name) & _LOG_DIRECTORIES]
        return [directory / name for name in names if belongs_to_run(directory / name)]

    for _, peers in groupby(ancestors, lambda each: _normalize_path(each.path).count("/")):
        level = list(peers)
        found = list(level)
        for _ in range(max_depth):
            level = [child for each in level for child in list_children(each)][:_MAX_DIRECTORIES_PER_DEPTH]
            found += level
        yield found


def _contains_other_run(directory: Directory) -> bool:
    """Return whether a directory has numbered checkpoints, directly or in one like checkpoints/."""
    subdirectories = set(directory.list_subdirectories())
    for name, is_directory in directory.names.items():
        if not is_directory and not registry.find_format_by_suffix(name):
            continue
        parsed, names_model = parse_name(name), get_word_stems(registry.strip_suffix(name)) & CHECKPOINT
        if parsed.is_numbered and (names_model or not (is_directory or parsed.model_words)):
            return True
        if names_model and name in subdirectories and _contains_other_run(directory / name):
            return True
    return False


def _normalize_path(path: str) -> str:
    return paths.join_path(paths.get_parent(path.rstrip("/")), paths.get_name(path))


class LogReader:
    """Collects the columns of the logs that belong to `candidates`. Sources are relative to `root`."""

    def __init__(self, root: str, candidates: Sequence[Candidate]) -> None:
        self._root, self._columns = root, list[Column]()
        self.places: dict[str, Place] = {}
        self.errors: dict[str, FormatError] = {}
        numbered = [each for each in candidates if each.parsed.is_numbered] or candidates
        ends = (
            redact_url(paths.make_absolute(each.path)).split("/")[-3:] for each in (numbered[0], numbered[-1])
        )
        oldest, newest = (parse_name("/".join(parts)).run_labels for parts in ends)
        self._run_labels = dict(oldest.items() & newest.items())
        # For resnet_epoch3.pt beside vit_epoch3.pt, vit.csv is another model's, but resnet_vs_vit.csv is not.
        self._own_terms = {term for each in candidates for term in _get_model_terms(each.name)}
        siblings = numbered[-1].directory.names if numbered[-1].directory else {}
        models = (
            name for name in siblings if registry.may_contain_weights(name) and parse_name(name).is_numbered
        )
        others = [terms for terms in map(_get_model_terms, models) if terms - self._own_terms]
        self._other_terms = set[str]().union(*others)

    @property
    def corrupt_log_errors(self) -> list[FormatError]:
        """Any other table that cannot be read may be data."""
        return [error for source, error in self.errors.items() if get_word_stems(source) & _LOG_WORDS]

    def read_directories(
        self, directories: Iterable[Directory], name_filter: NameFilter, max_bytes: int | None = None
    ) -> bool:
        """Return whether they have logs. With `max_bytes`, read only small files that are named as logs."""
        places: list[Place] = []
        for directory in directories:
            if not any(
                store.is_folder and f"{directory.path}/".startswith(f"{store.path}/") for store in places
            ):
                places += logs.find_logs(directory.place)
        by_source = {paths.escape_unprintable(paths.make_relative(p.path, self._root)): p for p in places}
        by_source = {source: place for source, place in by_source.items() if self._is_own_log(source)}
        if max_bytes is not None:
            named = {
                s: p for s, p in by_source.items() if get_word_stems(p.name) & _LOG_WORDS and not p.is_folder
            }
            by_source = named if sum(place.file.size for place in named.values()) <= max_bytes else {}
        for source, place in by_source.items():
            try:
                columns = logs.read_columns(place, name_filter=lambda n: name_filter(_RUN_PREFIX.sub("", n)))
                self._columns += (column._replace(source=source) for column in columns)
            except FormatError as error:
                self.errors[source] = error.with_traceback(None)
        self.places |= by_source
        return bool(by_source)

    def read_path(self, place: Place, regex: str | None, name_filter: NameFilter) -> None:
        """Read the caller's log, or the logs in and below the caller's directory."""
        if place.is_folder:
            top = Directory(place.path, [], dict(place.names))
            self.read_directories([top, *(top / name for name in top.list_subdirectories())], name_filter)
            if errors := self.corrupt_log_errors:
                raise errors[0]
        if not self._columns:
            columns = logs.read_columns(place, regex=regex, name_filter=None if regex else name_filter)
            self._columns = [
                column._replace(source=paths.escape_unprintable(place.name)) for column in columns
            ]

    def _is_own_log(self, source: str) -> bool:
        terms, own, others = _get_model_terms(source), self._own_terms, self._other_terms
        if not terms & (own - others) and terms & (others - own):
            return False
        is_data = get_word_stems(os.path.basename(source)) & _PREDICTION_WORDS
        return not is_data and not _labels_conflict(parse_name(source).run_labels, self._run_labels)

    def get_columns(self) -> list[Column]:
        """Return the columns. Several have one name only if they are not parts of one series."""
        columns = self._drop_other_models(_label_splits(list(self._separate_runs())))
        ends: dict[object, float] = defaultdict(lambda: -np.inf)
        for column in (column for column in columns if len(column.progress_values) > 1):
            key = metric_names.get_metric_key(column.name)
            ends[key] = max(ends[key], column.progress_values.max())
        unchained, by_name = [], defaultdict(list)
        for column in columns:
            if column.checkpoints is not None or not len(column.progress_values):
                unchained.append(column)
            # A single row beside a series is a summary, often of the best model.
            elif (
                len(column.values) > 1
                or column.progress_values[0] > ends[metric_names.get_metric_key(column.name)]
            ):
                by_name[column.name].append(column)
        return [*unchained, *(column for parts in by_name.values() for column in _chain_columns(parts))]

    def _separate_runs(self) -> Iterator[Column]:
        """In a log of several seeds, each seed becomes a source of its own."""
        for column in self._columns:
            name = _RUN_PREFIX.sub("", column.name)
            run = paths.escape_unprintable(column.name.removesuffix(name).rstrip("/"))
            if not run:
                yield column
            elif not _labels_conflict(parse_name(run).run_labels, self._run_labels):
                yield column._replace(name=name, source=f"{column.source} ({run})")

    def _drop_other_models(self, columns: Sequence[Column]) -> list[Column]:
        """If resnet.csv and vit.csv have the same metric, the first is that of resnet_epoch3.pt."""
        terms = {column.source: _get_model_terms(os.path.basename(column.source)) for column in columns}
        own_metrics = {column.name for column in columns if terms[column.source] & self._own_terms}
        others = {source for source, found in terms.items() if found and not found & self._own_terms}
        return [column for column in columns if column.name not in own_metrics or column.source not in others]


def _get_model_terms(name: str) -> set[str]:
    """Return what could distinguish one model's files from another's, such as resnet50, aug or lr0.01."""
    terms = re.findall(r"[a-z]*\d+\.\d+|[a-z]+\d*", os.path.splitext(name.lower())[0])
    specific = (term for term in terms if not get_word_stems(term) & (_LOG_WORDS | _RESUME_WORDS))
    return {term for term in specific if not metric_names.get_split(term) and not _is_generic_term(term)}


def _is_generic_term(term: str) -> bool:
    return is_generic_name(term if "." in term else term.rstrip("0123456789"))


def _labels_conflict(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    return any(second.get(label, value) != value for label, value in first.items())


def _label_splits(columns: Sequence[Column]) -> list[Column]:
    """A file such as val_log.csv gives its columns a split. But train_log.csv may be the only log."""
    labelled = {column.source for column in columns if metric_names.get_split(column.name)}
    splits = {
        column.source: _get_file_split(column.source) for column in columns if column.source not in labelled
    }
    has_held_out_log = not {"val", "test"}.isdisjoint(splits.values())

    def get_name(column: Column) -> str:
        split, stem = splits.get(column.source), os.path.splitext(os.path.basename(column.source))[0]
        if metric_names.get_direction(stem) and column.name.lower() in ("score", "value"):
            return stem  # as in val_loss.csv
        if metric_names.get_direction(stem) and not metric_names.normalize_metric_name(column.name):
            return f"{stem}/{column.name}"  # as for "val" in losses.json
        return f"{split}/{column.name}" if split and (split != "train" or has_held_out_log) else column.name

    return [column._replace(name=get_name(column)) for column in columns]


def _get_file_split(source: str) -> metric_names.Split:
    *directories, name = source.split("/")
    in_name = "" if _UNIX_TIME.search(name) else metric_names.get_split(name)  # a host name follows the time
    return in_name or metric_names.get_split(directories[-1] if directories else "")


def _get_start_time(column: Column) -> tuple[float, ...]:
    if match := _UNIX_TIME.search(column.source):
        return 0, int(match[0])
    timestamps = parse_name(column.source).timestamps
    return (1, *timestamps[0]) if len(timestamps) == 1 else ()


def _chain_columns(parts: list[Column]) -> Iterator[Column]:
    chains: list[list[Column]] = []
    for column in sorted(parts, key=lambda each: (_get_start_time(each), each.progress_values[0])):
        if chain := next((chain for chain in chains if _continues_log(chain[-1], column)), None):
            chain.append(column)
        else:
            chains.append([column])
    for first, *rest in chains:
        if rest:
            arrays = {
                n: np.concatenate([getattr(c, n) for c in (first, *rest)])
                for n in ("values", "steps", "epochs")
            }
            yield Column(first.name, f"{first.source} and {len(rest)} more", **arrays)  # type: ignore[arg-type]
        else:
            yield first


def _continues_log(earlier: Column, later: Column) -> bool:
    """Return whether `later` was written by a resume or a restart of the run that wrote `earlier`."""
    first, second = (parse_name(_UNIX_TIME.split(column.source)[0]) for column in (earlier, later))
    before, after = earlier.progress_values, later.progress_values
    if np.isnan(earlier.steps).all() != np.isnan(later.steps).all() or later.source.endswith(")"):
        return False
    if _labels_conflict(first.run_labels, second.run_labels):
        return first.run_labels.keys() == {SESSION_LABEL} and _starts_as_resume(before, after)
    is_sequel = first.template == second.template or bool(get_word_stems(later.source) & _RESUME_WORDS)
    if is_sequel and () != _get_start_time(earlier) < _get_start_time(later):
        return True
    return bool(after[0] > before[0] and (is_sequel or after.max() > before.max()))


def _starts_as_resume(before: FloatArray, after: FloatArray) -> bool:
    """A log from scratch starts within one of its own intervals."""
    return bool(len(before) and len(after) > 1 and after[0] > max(before[0], np.diff(after).max()) + 1)


def are_logs_consecutive(directories: Iterable[Directory]) -> bool:
    """Return whether the logs of each directory start where a resume of the previous one would."""

    def read_progress_values(directory: Directory) -> FloatArray:
        arrays = [np.empty(0)]
        for place in logs.find_logs(directory.place):
            with contextlib.suppress(FormatError):
                arrays += (
                    c.progress_values for c in logs.read_columns(place, name_filter=metric_names.is_metric)
                )
        return np.unique(np.concatenate(arrays))

    return all(_starts_as_resume(*pair) for pair in pairwise(map(read_progress_values, directories)))
