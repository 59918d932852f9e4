"""The cells of a log, the roles that its headers specify, and the columns that it is read into."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from averager.errors import FormatError
from averager.formats.words import EPOCH_KEYS, STEP_KEYS, get_word_stems, make_word_set, normalize_key
from averager.metrics.names import TEST, TRAINING, VALIDATION

type FloatArray = NDArray[np.float64]
type RowIndices = NDArray[np.uint32]

MAX_CELLS = 12_000_000
MAX_COLUMNS = 20_000
MAX_LABELS = 100_000
_MAX_LABEL_LENGTH = 250

# Normalized headers by role, in order of priority.
STEP_HEADERS = (
    *STEP_KEYS,
    *("training_step", "step_count", "step_num", "n_iter", "itr", "itrs", "training_iteration"),
    *("timesteps", "total_timesteps", "num_timesteps", "timestep", "env_step", "env_steps"),
)
EPOCH_HEADERS = (*EPOCH_KEYS, "epoch_number", "epoch_no", "epoch_index", "ep", "round", "episode", "kimg")
GENERIC_NAME_HEADERS = ("name", "model")  # these may also name runs, splits or metrics
CHECKPOINT_HEADERS = (
    *(
        noun + suffix
        for noun in ("checkpoint", "ckpt", "snapshot")
        for suffix in ("", "_path", "_name", "_file", "_dir", "_dir_name", "_pkl")
    ),
    *("model_path", "model_file", "path", "file", "filename", "file_name", *GENERIC_NAME_HEADERS),
)
RUN_HEADERS = ("experiment", "run", "run_id", "run_name", "trial", "trial_id", "seed", "fold", "rank")
# In the long format, one column names the metric and another contains its value.
METRIC_NAME_HEADERS = ("metric", "metric_name", "tag", "key", "variable", "measure", "name")
METRIC_VALUE_HEADERS = ("value", "metric_value", "score", "result")

_COUNTER_HEADERS = frozenset(STEP_HEADERS + EPOCH_HEADERS)
_COUNTER_GROUPS = make_word_set("trainer meta state progress info counters general misc other")
_COUNTER_GROUPS |= TRAINING | VALIDATION | TEST
_COUNTERS_IN_ANY_GROUP = ("global_step", "total_timesteps")


def normalize_header(header: str) -> str:
    """Return "epoch" for both "Epoch #" and "trainer/epoch", but "loss_epoch" for "loss/epoch"."""
    group, _, last_part = header.rpartition("/")
    key = normalize_key(last_part)
    is_ungrouped = get_word_stems(group) <= _COUNTER_GROUPS or key in _COUNTERS_IN_ANY_GROUP
    return key if is_ungrouped else normalize_key(header)


def is_counter_header(header: str) -> bool:
    """Return whether the column contains steps or epochs."""
    return normalize_header(header) in _COUNTER_HEADERS


def is_index_header(header: str) -> bool:
    """Return whether the column identifies what a row was measured on: a step, epoch or checkpoint."""
    return is_counter_header(header) or normalize_header(header) in CHECKPOINT_HEADERS


def is_reserved_tag(tag: str) -> bool:
    """Return whether a logged scalar named `tag` would be mistaken for its row's step, checkpoint or run."""
    return normalize_header(tag) in STEP_HEADERS + CHECKPOINT_HEADERS + RUN_HEADERS


def find_headers(headers: Iterable[str], role: Sequence[str]) -> list[str]:
    """Return the `headers` whose normalized form is in `role`, in order of priority."""
    matches = [header for header in headers if normalize_header(header) in role]
    return sorted(matches, key=lambda header: (role.index(normalize_header(header)), header.count("/")))


class SparseColumn:
    """The non-empty cells of one column. The values of a text column are indices into `strings`."""

    __slots__ = ("row_buffer", "strings", "value_buffer")

    def __init__(self, typecode: str) -> None:
        self.row_buffer = array("I")
        self.value_buffer: array[Any] = array(typecode)
        self.strings: dict[str, int] = {}

    @property
    def rows(self) -> RowIndices:
        return np.frombuffer(self.row_buffer, np.uint32)

    @property
    def values(self) -> NDArray[Any]:
        return np.frombuffer(self.value_buffer, self.value_buffer.typecode)


class Table:
    """The cells of one log, stored sparsely because most rows fill few columns."""

    def __init__(self, path: str) -> None:
        self.path = path  # for messages
        self.numbers: dict[str, SparseColumn] = {}
        self.texts: dict[str, SparseColumn] = {}
        self.row_count = 0
        self.restarts: list[tuple[int, float]] = []  # (row, step): earlier rows from that step on are void
        self.column_errors: dict[str, FormatError] = {}  # by header; raised only if that column is used
        self._cell_count = 0
        self._free_text_headers: set[str] = set()

    def add_rows(self, count: int = 1) -> int:
        """Append `count` empty rows, and return the index of the first."""
        if max(self._cell_count, self.row_count) > MAX_CELLS:
            raise self.create_limit_error(MAX_CELLS, "values")
        self.row_count += count
        return self.row_count - count

    def add_number(self, header: str, row: int, value: float) -> None:
        column = self.numbers.get(header) or self._add_column(self.numbers, header)
        column.row_buffer.append(row)
        column.value_buffer.append(value)
        self._cell_count += 1

    def add_numbers(self, header: str, rows: RowIndices, values: FloatArray) -> None:
        column = self.numbers.get(header) or self._add_column(self.numbers, header)
        column.row_buffer.frombytes(rows.tobytes())
        column.value_buffer.frombytes(values.tobytes())
        self._cell_count += len(rows)

    def add_texts(self, header: str, rows: Sequence[int], texts: Sequence[str]) -> None:
        """Store names and labels. A column of free text, such as messages or dates, is discarded."""
        if header in self._free_text_headers:
            return
        column = self.texts.get(header) or self._add_column(self.texts, header)
        strings = column.strings
        column.row_buffer.extend(rows)
        column.value_buffer.extend([strings.setdefault(text, len(strings)) for text in texts])
        self._cell_count += len(rows)
        if len(strings) <= MAX_COLUMNS and max(map(len, texts)) <= _MAX_LABEL_LENGTH:
            return
        if normalize_header(header) not in CHECKPOINT_HEADERS:
            self._free_text_headers.add(header)
            self._cell_count -= len(self.texts.pop(header).rows)
        elif len(strings) > MAX_LABELS:
            raise self.create_limit_error(MAX_LABELS, "checkpoint names")

    def remove_column(self, header: str) -> None:
        self.numbers.pop(header, None)
        self.texts.pop(header, None)

    def is_free_text(self, header: str) -> bool:
        return header in self._free_text_headers and header not in self.numbers

    def create_limit_error(self, limit: int, unit: str) -> FormatError:
        return FormatError(
            f"{self.path} contains more than {limit:,} {unit}. Pass a file with only the scores as `scores`.",
            code="limit_exceeded",
            path=self.path,
            limit=limit,
        )

    def _add_column(self, columns: dict[str, SparseColumn], header: str) -> SparseColumn:
        if len(columns) >= MAX_COLUMNS:
            raise self.create_limit_error(MAX_COLUMNS, "columns")
        columns[header] = SparseColumn("d" if columns is self.numbers else "i")
        return columns[header]


class Column(NamedTuple):
    """One logged series in file order, including the repeated steps that a resumed run leaves.

    `steps` and `epochs` are NaN where the log does not specify them, and a NaN in `values` was logged as
    such. Columns may share their arrays, which must not be modified.
    """

    name: str  # prefixed with the labels of its rows, as in "val/loss" or "seed=2/val_loss"
    source: str
    values: FloatArray
    steps: FloatArray
    epochs: FloatArray
    checkpoints: tuple[str, ...] | None = None  # "" where a row names no checkpoint

    @property
    def progress_values(self) -> FloatArray:
        """The known steps, or the known epochs if there are no steps."""
        counters = self.epochs if np.isnan(self.steps).all() else self.steps
        return counters[~np.isnan(counters)]

    @property
    def is_positional(self) -> bool:
        """True if no row has a step, epoch or checkpoint, so that only the order of the values is known."""
        return self.checkpoints is None and not len(self.progress_values)
