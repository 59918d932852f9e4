"""Structured logs: JSON, JSON Lines, and histories that were saved as pickles or numpy files."""

import contextlib
import itertools
import json
import math
import os
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TextIO

from averager.errors import FormatError
from averager.formats import registry
from averager.formats.words import get_word_stems, make_word_set
from averager.metrics.names import TRAINING, VALIDATION, get_split, is_metric
from averager.metrics.number_parsing import to_number
from averager.metrics.table import GENERIC_NAME_HEADERS, Table, is_counter_header, is_index_header
from averager.storage.files import File
from averager.storage.places import Place
from averager.storage.text import open_text, read_text_prefix
from averager.tensors.lazy import Tensor
from averager.tensors.tree import to_builtin_value

MAX_OBJECT_CHARACTERS = 16 << 20  # an object is parsed whole, into ten times its size
_CHUNK_CHARACTERS = 1 << 20
_MAX_UNSCREENED_BYTES = 1 << 20  # a larger file is parsed only if its prefix has the key of a log
_MAX_DEPTH = 6
_MAX_INLINE_LIST_LENGTH = 32
_OBJECT_START = re.compile(r'(?:\A\s*\[\s*|^)\{\s*"(?:[^"\\\n]|\\.)*"\s*:', re.MULTILINE)
_OBJECT_SEPARATOR = re.compile(r"[\s,\[\]\ufeff]*")
_KEY = re.compile(r'"([^"]{1,100})"\s*:')
_FILE_SUFFIX = re.compile(r"\.[^\W\d]\w*$")
_GROUPING_TOKENS = make_word_set("metrics metric scores results stats log logs history records data values")

_NUMPY_FORMAT = "averager.backends.numpy_files:FORMAT"  # not a checkpoint format, so not in the registry
_NUMPY_SUFFIXES = (".npz", ".npy")
_HISTORY_SUFFIXES = (*_NUMPY_SUFFIXES, ".pkl", ".pickle", ".pt", ".pth")
_HISTORY_TOKENS = make_word_set(
    "history hist metrics log logs evaluations loss losses acc accs accuracy accuracies"
)
_MAX_HISTORY_BYTES = 16 << 20
_MAX_HISTORY_VALUES = 1 << 20
_MAX_HISTORY_DEPTH = 4
# The arrays of evaluations.npz that have one value per timestep and episode, and the names of their means.
_EPISODE_MEANS = {"results": "eval/mean_reward", "successes": "eval/success_rate"}


class _NamedList(NamedTuple):
    prefix: str
    key: str
    items: list[Any]


def is_json(prefix: str) -> bool:
    return _OBJECT_START.search(prefix) is not None


def read_json(file: File, table: Table) -> None:
    """Read one JSON document, or a sequence of records."""
    if file.size > _MAX_UNSCREENED_BYTES:
        keys = set(_KEY.findall(read_text_prefix(file)))
        if not any(is_counter_header(key) or is_metric(key) for key in keys):
            return
    with open_text(file) as stream:
        objects = _iter_objects(stream, table)
        first_objects = list(itertools.islice(objects, 2))
        if len(first_objects) == 1:
            _add_document(table, first_objects[0])
        else:
            for record in itertools.chain(first_objects, objects):
                _add_cells(table, table.add_rows(), record)


def _iter_objects(stream: TextIO, table: Table) -> Iterator[dict[str, Any]]:
    """Yield the outermost objects. Skips other lines of text, and a truncated last record."""
    decode = json.JSONDecoder().raw_decode
    buffer, consumed_line_count, has_objects = "", 0, False
    error_offset = None  # where parsing of the first object in `buffer` failed
    while chunk := stream.read(max(_CHUNK_CHARACTERS, len(buffer))):
        if len(buffer) >= MAX_OBJECT_CHARACTERS:
            raise table.create_limit_error(MAX_OBJECT_CHARACTERS, "characters in one JSON object or line")
        buffer, offset, error_offset = buffer + chunk, 0, None
        while buffer.startswith("{", offset := _find_next_object(buffer, offset)):
            try:
                record, offset = decode(buffer, offset)
            except (ValueError, RecursionError) as error:
                error_offset = getattr(error, "pos", offset) - offset
                break
            has_objects = True
            yield record
        consumed_line_count += buffer.count("\n", 0, offset)
        buffer = buffer[offset:]
        if error_offset is not None and "\n" in buffer[error_offset:].rstrip():  # more text cannot fix it
            break
    if error_offset is None:
        return
    is_truncated_record = has_objects and "\n" not in buffer.rstrip() and "}" not in buffer[error_offset:]
    if not is_truncated_record:
        line = consumed_line_count + buffer.count("\n", 0, error_offset) + 1
        message = f"{table.path} has invalid JSON at line {line}. Repair the file."
        raise FormatError(message, code="corrupt_file", path=table.path, line=line)


def _find_next_object(text: str, offset: int) -> int:
    """Return the offset of the next object, or of a last line of other text that has no newline yet."""
    while True:
        separator = _OBJECT_SEPARATOR.match(text, offset)
        offset = separator.end() if separator else offset
        if text.startswith("{", offset) or (line_end := text.find("\n", offset)) < 0:
            return offset
        offset = line_end


def is_saved_history(name: str) -> bool:
    """Return True for a file name such as history.pkl, val_losses.npy or evaluations.npz."""
    stem, suffix = os.path.splitext(name)
    tokens = get_word_stems(stem) - TRAINING - VALIDATION
    return bool(tokens) and tokens <= _HISTORY_TOKENS and suffix in _HISTORY_SUFFIXES


def read_saved_history(path: Place, table: Table) -> None:
    """Read a pickle or numpy file like a JSON document, with arrays as lists. Nothing in it is executed."""
    if path.file.size > _MAX_HISTORY_BYTES:
        raise table.create_limit_error(_MAX_HISTORY_BYTES, "bytes")
    stem, suffix = os.path.splitext(path.name)
    load = pkgutil.resolve_name(_NUMPY_FORMAT).load if suffix in _NUMPY_SUFFIXES else registry.load_document
    value_counter = itertools.count(1)  # a small pickle may refer to one list many times

    def convert_node(name: str, node: Any, depth: int) -> tuple[str, Any]:
        node = to_builtin_value(node)
        if isinstance(node, Tensor) and name and node.shape and 0 < node.size <= _MAX_HISTORY_VALUES:
            if name in _EPISODE_MEANS and len(node.shape) == 2:
                return _EPISODE_MEANS[name], node.to_numpy().mean(axis=1).tolist()
            node = node.to_numpy().tolist() if len(node.shape) == 1 else None
        if next(value_counter) > _MAX_HISTORY_VALUES:
            raise table.create_limit_error(_MAX_HISTORY_VALUES, "values")
        if isinstance(node, Mapping) and depth:
            return name, dict(convert_node(str(key), child, depth - 1) for key, child in node.items())
        if isinstance(node, list) and depth:
            return name, [convert_node("", item, depth - 1)[1] for item in node]
        return name, node if isinstance(node, str) else to_number(node)

    _, data = convert_node(stem, load(path).tree, _MAX_HISTORY_DEPTH)
    _add_document(table, data if isinstance(data, dict) else {stem: data})


def _extend_prefix(prefix: str, key: str) -> str:
    tokens = get_word_stems(key)
    return prefix if tokens and tokens <= _GROUPING_TOKENS else f"{prefix}{key}/"


def _add_cells(table: Table, row: int, record: Mapping[str, Any], prefix: str = "", depth: int = 0) -> None:
    for key, cell in record.items():
        cell_type = type(cell)
        if cell_type is float or (cell_type is int and cell.bit_length() < 1000):  # more overflows a float
            table.add_number(prefix + key, row, cell)
        elif cell_type is str and cell:
            _add_string(table, prefix + key, row, cell)
        elif cell_type is dict and depth < _MAX_DEPTH:
            _add_cells(table, row, cell, _extend_prefix(prefix, key), depth + 1)
        elif cell_type is list and len(cell) <= _MAX_INLINE_LIST_LENGTH:
            numbers = {
                f"{key}/{index}": item for index, item in enumerate(cell) if type(item) in (int, float)
            }
            _add_cells(table, row, numbers, prefix)


def _add_string(table: Table, header: str, row: int, text: str) -> None:
    with contextlib.suppress(ValueError):  # some loggers format their numbers
        return table.add_number(header, row, float(text.removesuffix("%")))
    return table.add_texts(header, [row], [text])


def _add_document(table: Table, document: dict[str, Any]) -> None:
    """Add a single object: one record, lists of records, parallel lists, or scores by checkpoint."""
    if _is_data_frame(document):
        document = {key: list(cells.values()) for key, cells in document.items()}
    lists = list(_iter_lists(document))
    record_lists = [entry for entry in lists if isinstance(entry.items[0], dict)]
    if _is_record(document) and not any(_is_record(entry.items[0]) for entry in record_lists):
        _add_cells(table, table.add_rows(), document)
    elif lists:
        _add_record_lists(table, record_lists)
        _add_parallel_lists(table, [entry for entry in lists if not isinstance(entry.items[0], dict)])
    else:
        _add_scores_by_checkpoint(table, document)


def _is_data_frame(document: Mapping[str, Any]) -> bool:
    """Return whether each column is a mapping from row number to cell, as in DataFrame.to_json()."""
    is_numbered = all(isinstance(cells, dict) and all(map(str.isdigit, cells)) for cells in document.values())
    return is_numbered and any(map(is_index_header, document))


def _is_record(document: Mapping[str, Any]) -> bool:
    """Return whether `document` has a scalar index. `"epochs": 10` and `"model": "small"` are settings."""
    settings = ("epochs", "steps", "iterations", *GENERIC_NAME_HEADERS)
    indices = [cell for key, cell in document.items() if is_index_header(key) and key not in settings]
    return bool(indices) and not any(isinstance(cell, list) for cell in indices)


def _iter_lists(node: Mapping[str, Any], prefix: str = "", depth: int = 0) -> Iterator[_NamedList]:
    for key, child in node.items():
        if isinstance(child, list) and child:
            yield _NamedList(prefix, key, child)
        elif isinstance(child, dict) and depth < _MAX_DEPTH:
            yield from _iter_lists(child, _extend_prefix(prefix, key), depth + 1)


def _add_record_lists(table: Table, lists: Sequence[_NamedList]) -> None:
    for prefix, key, records in lists:
        is_label = len(lists) > 1 or get_split(key) or is_metric(key)
        record_prefix = _extend_prefix(prefix, key) if is_label else prefix
        for record in records:
            if isinstance(record, dict):
                _add_cells(table, table.add_rows(), record, record_prefix)


def _add_parallel_lists(table: Table, lists: Sequence[_NamedList]) -> None:
    """Index each list by the steps or epochs of equal length in the same object, or else at the top level."""
    indices: dict[tuple[str, int], dict[str, list[Any]]] = {}
    scores: dict[tuple[str, int], dict[str, list[Any]]] = {}
    for prefix, key, items in lists:
        if is_index_header(key):
            indices.setdefault((prefix, len(items)), {})[key] = items
        else:
            scores.setdefault((prefix, len(items)), {})[prefix + key] = items
    for (prefix, length), columns in scores.items():
        index_columns = indices.get((prefix, length)) or indices.get(("", length), {})
        placeholder = None if index_columns else math.nan  # without an index, a null keeps its position
        columns |= index_columns
        for cells in zip(*columns.values(), strict=True):
            values = (placeholder if cell is None else cell for cell in cells)
            _add_cells(table, table.add_rows(), dict(zip(columns, values, strict=True)))


def _add_scores_by_checkpoint(table: Table, document: Mapping[str, Any]) -> None:
    for key, scores in document.items():
        if not is_metric(key) or _FILE_SUFFIX.search(key):  # a file name may contain a metric name
            record = scores if isinstance(scores, dict) else {"score": scores}
            _add_cells(table, table.add_rows(), {"checkpoint": key} | record)
        elif isinstance(scores, dict):
            for name, score in scores.items():
                _add_cells(table, table.add_rows(), {"checkpoint": name, key: score})
