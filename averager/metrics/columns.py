"""Converts a table to columns: indexes each row, and splits series by labels such as the split or seed."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from averager.errors import FormatError
from averager.formats.words import get_word_stems
from averager.metrics.names import get_direction, get_split, is_metric
from averager.metrics.table import (
    CHECKPOINT_HEADERS,
    EPOCH_HEADERS,
    GENERIC_NAME_HEADERS,
    MAX_COLUMNS,
    MAX_LABELS,
    METRIC_NAME_HEADERS,
    METRIC_VALUE_HEADERS,
    RUN_HEADERS,
    STEP_HEADERS,
    Column,
    FloatArray,
    RowIndices,
    Table,
    find_headers,
    is_counter_header,
    is_index_header,
    normalize_header,
)

type _IndexValues = tuple[FloatArray, FloatArray, tuple[str, ...] | None]  # steps, epochs and checkpoints


def extract_columns(table: Table, source: str, name_filter: Callable[[str], bool] | None) -> Iterator[Column]:
    """Yield the columns that pass `name_filter`. Empties `table`, so that a large log is not stored twice."""
    _record_invalid_numbers(table)
    metric_labels = _pop_metric_labels(table)
    index = _RowIndex(table)
    is_current = _mask_current_rows(table, index.steps)
    series = _pop_series(table, list(_pop_series_labels(table, index)), metric_labels)
    for count, (name, header, rows, values) in enumerate(series):
        if count >= MAX_COLUMNS:
            raise table.create_limit_error(MAX_COLUMNS, "columns")
        is_positional = is_metric(name) and not index.is_indexed[rows].any()
        mask = is_current[rows] & (index.is_indexed[rows] | is_positional)
        if mask.any() and (name_filter is None or name_filter(name)):
            if header in table.column_errors:
                raise table.column_errors[header]
            selector = slice(None) if mask.all() else mask  # a slice copies nothing
            yield Column(name, source, values[selector], *index.select_rows(rows[selector]))


def _record_invalid_numbers(table: Table) -> None:
    """Record an error for a score like "0.5*" or a step like "1k": skipping it may change the result."""
    for header, column in table.texts.items():
        is_score = is_metric(header) or normalize_header(header) in METRIC_VALUE_HEADERS
        if header not in table.numbers or not (is_score or is_counter_header(header)):
            continue
        if cell := next((cell[:40] for cell in column.strings if re.search(r"\d", cell)), None):
            message = f"{cell!r} in column {header!r} of {table.path} is not a number. Correct or clear it."
            error = FormatError(message, code="invalid_number", path=table.path, column=header, value=cell)
            table.column_errors.setdefault(header, error)


def _mask_current_rows(table: Table, steps: FloatArray) -> NDArray[np.bool_]:
    """Return False for each row that a later restart discarded."""
    is_current = np.ones(table.row_count, bool)
    earliest_step = np.inf
    for (end, step), (start, _) in itertools.pairwise(reversed([(0, 0.0), *table.restarts])):
        earliest_step = min(earliest_step, step)
        is_current[start:end] = steps[start:end] < earliest_step
    return is_current


class _RowIndex:
    """The step, epoch and checkpoint of every row. Removes their columns from the table."""

    def __init__(self, table: Table) -> None:
        self.steps = _pop_counter(table, STEP_HEADERS)
        self.epochs = _pop_counter(table, EPOCH_HEADERS)
        self.is_indexed = ~(np.isnan(self.steps) & np.isnan(self.epochs))
        self.keys: list[NDArray[Any]] = [self.steps, self.epochs]
        self._checkpoint_names: list[str] = []
        self._previous: tuple[RowIndices, _IndexValues] | None = None
        if checkpoints := _pop_checkpoint_labels(table):
            self._checkpoint_names = ["", *checkpoints.labels]
            self._checkpoint_codes = checkpoints.to_dense_codes(table.row_count)
            self.is_indexed[checkpoints.rows] = True
            self.keys.append(self._checkpoint_codes)

    def select_rows(self, rows: RowIndices) -> _IndexValues:
        """Return the index of `rows`. Consecutive calls with equal `rows` share the arrays."""
        if self._previous is None or not np.array_equal(rows, self._previous[0]):
            names = None
            if self._checkpoint_names and self._checkpoint_codes[rows].any():
                names = tuple(self._checkpoint_names[code] for code in self._checkpoint_codes[rows])
            steps, epochs = _select_counter(self.steps, rows), _select_counter(self.epochs, rows)
            self._previous = rows, (steps, epochs, names)
        return self._previous[1]


def _pop_counter(table: Table, role: Sequence[str]) -> FloatArray:
    headers = find_headers(table.numbers, role)
    if not headers:
        return np.broadcast_to(np.nan, table.row_count)  # allocates nothing
    counter = np.full(table.row_count, np.nan)
    for header in reversed(headers):
        if header in table.column_errors:
            raise table.column_errors[header]
        counter[table.numbers[header].rows] = table.numbers[header].values
        table.remove_column(header)
    counter[np.isinf(counter)] = np.nan
    return counter


def _select_counter(counter: FloatArray, rows: RowIndices) -> FloatArray:
    is_absent = counter.strides == (0,)
    return np.broadcast_to(np.nan, len(rows)) if is_absent else counter[rows]


class _LabelColumn(NamedTuple):
    """A categorical column: for each of `rows`, `codes` has an index into `labels`."""

    rows: RowIndices
    codes: NDArray[np.int32]
    labels: Sequence[str]

    def to_dense_codes(self, row_count: int) -> NDArray[np.int32]:
        """Return an index into `["", *labels]` for every row of the table."""
        codes = np.zeros(row_count, np.int32)
        codes[self.rows] = self.codes + 1
        return codes

    def normalize_labels(self) -> "_LabelColumn":
        """Merge labels such as "val", "Val." and " val"."""
        normalized = [unicodedata.normalize("NFKC", label).strip(" .").lower() for label in self.labels]
        indices = {label: index for index, label in enumerate(dict.fromkeys(normalized))}
        codes = np.array([indices[label] for label in normalized], np.int32)
        return _LabelColumn(self.rows, codes[self.codes], list(indices))

    def has_repeated_labels(self) -> bool:
        """Return False for dates, file names and other labels that differ from row to row."""
        return 2 * len(self.labels) <= len(self.rows)

    def is_split_column(self) -> bool:
        """Return whether most rows have a label such as "train" or "val"."""
        is_split = np.array([_is_split_label(label) for label in self.labels])
        return bool(2 * np.count_nonzero(is_split[self.codes]) >= len(self.rows))

    def has_multiple_labels_per_key(self, index: _RowIndex) -> bool:
        """Return whether two rows with the same step, epoch and checkpoint have different labels."""
        if len(self.labels) < 2:
            return False
        keys = [np.nan_to_num(key[self.rows], nan=-1) for key in index.keys]
        order = np.lexsort(keys)
        is_same_key = np.all([key[order][1:] == key[order][:-1] for key in keys], axis=0)
        return bool(np.diff(self.codes[order])[is_same_key].any())


def _is_split_label(label: str) -> bool:
    """Return True for "valid" and "dev-clean", and False for a file name, a metric name or a status."""
    is_short = len(get_word_stems(label)) <= 2 and "." not in label
    return is_short and bool(get_split(label)) and not get_direction(label) and label != "running"


def _read_labels(table: Table, header: str) -> _LabelColumn:
    """Read a column as labels. Numbers count too, since a seed or a checkpoint name may be one."""
    column = _LabelColumn(np.empty(0, np.uint32), np.empty(0, np.int32), [])
    if texts := table.texts.get(header):
        column = _LabelColumn(texts.rows, texts.values, list(texts.strings))
    if not (numbers := table.numbers.get(header)):
        return column
    unique_values, codes = np.unique(numbers.values, return_inverse=True)
    if len(unique_values) > MAX_LABELS:
        raise table.create_limit_error(MAX_LABELS, f"distinct values in column {header!r}")
    return _LabelColumn(
        np.concatenate([column.rows, numbers.rows]),
        np.concatenate([column.codes, codes + len(column.labels)], dtype=np.int32),
        [*column.labels, *(f"{value:.15g}" for value in unique_values)],
    )


def _pop_metric_labels(table: Table) -> _LabelColumn | None:
    """In the long format, return the metric names, and leave the value column as the only score."""
    value_headers = find_headers(table.numbers, METRIC_VALUE_HEADERS)
    name_headers = find_headers(table.texts, METRIC_NAME_HEADERS)
    if not value_headers or not name_headers:
        return None
    column = _read_labels(table, name_headers[0])
    if is_index_header(name_headers[0]) and not any(map(is_metric, column.labels)):
        return None  # the column names checkpoints
    table.remove_column(name_headers[0])
    for header in list(table.numbers):
        if not (
            header == value_headers[0] or is_index_header(header) or normalize_header(header) in RUN_HEADERS
        ):
            table.remove_column(header)
    return column


def _pop_checkpoint_labels(table: Table) -> _LabelColumn | None:
    for header in find_headers(table.texts | table.numbers, CHECKPOINT_HEADERS):
        column = _read_labels(table, header)
        is_generic = normalize_header(header) in GENERIC_NAME_HEADERS
        if not (is_generic and (column.has_repeated_labels() or column.is_split_column())):
            table.remove_column(header)
            return column
    return None


def _pop_series_labels(table: Table, index: _RowIndex) -> Iterator[_LabelColumn]:
    """Yield the columns that divide the rows into series: first runs and seeds, then splits and others."""
    for header in find_headers(table.texts | table.numbers, RUN_HEADERS):
        column = _read_labels(table, header)
        table.remove_column(header)
        if len(column.labels) > 1 and (
            column.has_repeated_labels() or column.has_multiple_labels_per_key(index)
        ):
            yield column._replace(labels=[f"{header}={label}" for label in column.labels])
    for header in [header for header in table.texts if header not in table.numbers]:
        column = _read_labels(table, header).normalize_labels()
        table.remove_column(header)
        if column.is_split_column() or (
            column.has_repeated_labels() and column.has_multiple_labels_per_key(index)
        ):
            yield column


def _combine_labels(table: Table, columns: Sequence[_LabelColumn]) -> tuple[NDArray[np.int32], list[str]]:
    """Return a code for every row, and the combined label of each code, such as "seed=1/val"."""
    codes, labels = columns[0].to_dense_codes(table.row_count), ["", *columns[0].labels]
    for column in columns[1:]:
        suffixes = ["", *column.labels]
        pair_codes = codes.astype(np.int64) * len(suffixes) + column.to_dense_codes(table.row_count)
        unique_codes = np.unique(pair_codes)
        if len(unique_codes) > MAX_COLUMNS:
            raise table.create_limit_error(MAX_COLUMNS, "columns")
        codes = np.searchsorted(unique_codes, pair_codes).astype(np.int32)
        pairs = (divmod(code, len(suffixes)) for code in unique_codes)
        labels = [f"{labels[first]}/{suffixes[second]}".strip("/") for first, second in pairs]
    return codes, labels


def _pop_series(
    table: Table, label_columns: list[_LabelColumn], metric_labels: _LabelColumn | None
) -> Iterator[tuple[str, str, RowIndices, FloatArray]]:
    """Group each numeric column by its rows' labels, and yield each group's name, header, rows and values."""
    if metric_labels:
        label_columns.append(metric_labels)
    codes, labels = _combine_labels(table, label_columns) if label_columns else (None, [])
    label_columns.clear()  # frees their arrays
    for header in list(table.numbers):
        column = table.numbers.pop(header)
        if codes is None:
            yield header, header, column.rows, column.values
            continue
        row_codes = codes[column.rows]
        order = np.argsort(row_codes, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(row_codes[order])) + 1):
            name = header
            if label := labels[row_codes[group[0]]]:
                name = label if metric_labels else f"{label}/{header}"
            yield name, header, column.rows[group], column.values[group]
