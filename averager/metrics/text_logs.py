"""Text logs: CSV as people save it, and free text that is parsed with the caller's regular expression."""

import csv
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence

from averager.errors import FormatError, OptionError
from averager.formats.words import get_word_stems
from averager.metrics.names import get_direction, get_split
from averager.metrics.number_parsing import CellParser, is_numeric
from averager.metrics.table import (
    MAX_COLUMNS,
    METRIC_VALUE_HEADERS,
    Table,
    is_counter_header,
    is_index_header,
)
from averager.storage.files import File
from averager.storage.text import open_text, read_text_prefix

_DELIMITERS = ",;\t| "
_MAX_TITLE_LINES = 50
_BATCH_ROWS = 500  # small enough to be freed before the garbage collector traverses them
_BATCH_CELLS = 1 << 19
_INCOMPLETE_NUMBER = re.compile(r"[-+]?\d*[.,]|[-+]?[\d.,]+[eE][-+]?")
_ends_with_nul = operator.methodcaller("endswith", "\0")  # a crash leaves NUL bytes after the last write

_MAX_FREE_TEXT_BYTES = 32 << 20  # a match may span any number of lines, so the whole text is in memory
_BATCH_MATCHES = 4096
_INDEX_GROUPS = ("step", "epoch", "checkpoint")
_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_NO_BREAK_SPACE = re.compile(r"\u00a0(?!(?<=\d.)\d{3}\b)")  # unless it separates thousands
_AFTER_MINUS_SIGN = re.compile(r"(?<=[\s:=(\[][-\u2212])\.?\d")
_NUMBER_CONTINUATION = re.compile(r"(?<=\d)(?:\.?\d|[eE][-+]?\d|[,'\u00a0\u202f]\d{3}\b(?!\.\d+,))")


def read_csv(file: File, table: Table) -> None:
    """Read a delimited log. A file without the header row of a log leaves `table` empty."""
    layout = _find_header_row(read_text_prefix(file))
    if layout is None:
        return
    title_line_count, delimiter = layout
    has_final_newline = file.read(file.size - 1, 1) in b"\r\n\0"
    parser = CellParser(table)
    with open_text(file) as stream:
        lines = itertools.islice(itertools.filterfalse(_ends_with_nul, stream), title_line_count, None)
        try:
            for headers, rows in _iter_batches(_parse_rows(lines, delimiter), table, has_final_newline):
                parser.add_rows(headers, rows)
        except csv.Error as error:
            message = f"{table.path} is not valid CSV: {error}. Repair the file."
            raise FormatError(message, code="corrupt_file", path=table.path) from None


def _parse_rows(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = (line.strip("# \n\ufeff") + "\n" for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_header_row(prefix: str) -> tuple[int, str] | None:
    """Return the number of lines above the header row and the delimiter, or None if there is no header."""
    lines = prefix.split("\n")[: _MAX_TITLE_LINES + 1]
    for delimiter, (index, line) in itertools.product(_DELIMITERS, enumerate(lines)):
        if delimiter not in line or not _is_header_row(headers := next(_parse_rows([line], delimiter))):
            continue
        data_line = next((text for text in lines[index + 1 :] if any(map(str.isdigit, text))), "")
        cells = next(_parse_rows([data_line], delimiter), [])
        # Any sentence contains spaces, so they are delimiters only above a full row of mostly numbers.
        is_numeric_row = len(cells) == len(headers) and 2 * sum(map(is_numeric, cells)) >= len(cells)
        if len(cells) > 1 and (delimiter != " " or is_numeric_row):
            return index, delimiter
    return None


def _is_header_row(cells: Sequence[str]) -> bool:
    headers = [cell.strip() for cell in cells if cell.strip()]
    while headers and headers[-1].isdigit():  # per-class scores
        headers.pop()
    if len(headers) < 2 or any(map(is_numeric, headers)):
        return False
    if any(map(is_counter_header, headers)):
        return True
    if any(map(is_index_header, headers)):  # a dataset manifest has a column of files too
        return any(_may_be_score(name) or get_word_stems(name) & {"checkpoint", "ckpt"} for name in headers)
    return any(get_direction(header) and get_split(header) for header in headers)


def _may_be_score(header: str) -> bool:
    is_generic = not get_word_stems(header).isdisjoint((*METRIC_VALUE_HEADERS, "metric"))
    return is_generic or bool(get_direction(header) or get_split(header))


def _iter_batches(
    rows: Iterator[list[str]], table: Table, has_final_newline: bool
) -> Iterator[tuple[list[str], list[list[str]]]]:
    """Yield batches of full-width rows with their headers, which a resumed run may write again."""
    cells = next(rows, [])
    headers, header_cells = _parse_headers(cells, table)
    width = len(headers)
    batch: list[list[str]] = []
    for cells in rows:
        if len(batch) >= _BATCH_ROWS or len(batch) * width >= _BATCH_CELLS:
            yield headers, batch
            batch = []
        if not header_cells.isdisjoint(cells) and _is_header_row(cells):
            yield headers, batch
            headers, header_cells = _parse_headers(cells, table)
            width, batch = len(headers), []
        elif len(cells) == width:
            batch.append(cells)
        elif cells:
            batch.append(_pad_row(cells, width, table.path))
    if cells and not has_final_newline and (len(cells) < width or _INCOMPLETE_NUMBER.fullmatch(cells[-1])):
        batch = batch[:-1]  # the last row is truncated
    yield headers, batch


def _parse_headers(cells: Sequence[str], table: Table) -> tuple[list[str], set[str]]:
    """Return the headers, and the cells by which a repeated header row is detected."""
    if len(cells) > MAX_COLUMNS:
        raise table.create_limit_error(MAX_COLUMNS, "columns")
    headers = [cell.strip(' \t\u00a0\ufeff"').removeprefix("#").strip() for cell in cells]
    seen: set[str] = set()
    for header in filter(None, headers):
        if header in seen and _may_be_score(header):
            message = f"{table.path} has two columns named {header!r}. Rename one."
            raise FormatError(message, code="duplicate_column", path=table.path, column=header)
        seen.add(header)
    return headers, {*cells, *map(str.strip, cells)} - {""}


def _pad_row(cells: list[str], width: int, path: str) -> list[str]:
    if not any(map(str.strip, cells[width:])):
        return cells[:width] + [""] * (width - len(cells))
    if not any(is_numeric(cell.strip()) for cell in cells):  # a comment
        return [""] * width
    raise FormatError(
        f"The row of {path} that starts with {cells[0][:40]!r} has {len(cells)} cells, but the header has "
        f"{width}. If the numbers contain commas, use semicolons as the delimiter.",
        code="extra_cells",
        path=path,
    )


def read_regex_matches(file: File, table: Table, regex: str) -> None:
    """Read each match of `regex` as a row, with the named groups as headers."""
    pattern = _compile_pattern(regex)
    groups = list(pattern.groupindex)
    read_text_prefix(file)  # raises unless the file is UTF-8 text
    with open_text(file, _MAX_FREE_TEXT_BYTES) as stream:
        chunks = map("".join, iter(lambda: stream.readlines(1 << 20), []))
        # The pattern was written for the text as a terminal displays it.
        text = "".join(_NO_BREAK_SPACE.sub(" ", _ANSI_COLOR.sub("", chunk)) for chunk in chunks)
    parser = CellParser(table)
    for matches in itertools.batched(pattern.finditer(text), _BATCH_MATCHES):
        parser.add_rows(
            groups, [[_get_cell(match, name, table.path) for name in groups] for match in matches]
        )
    if not table.row_count:
        message = f"`scores_regex` matches nothing in {table.path}. Check the pattern."
        raise FormatError(message, code="regex_no_match", path=table.path)


def _compile_pattern(regex: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(regex, re.MULTILINE)
    except (re.error, RecursionError, OverflowError) as error:
        message = f"`scores_regex` is not a valid regular expression: {error}."
        raise OptionError(message, code="invalid_option", option="scores_regex") from None
    index_groups = pattern.groupindex.keys() & _INDEX_GROUPS
    if not index_groups or index_groups == pattern.groupindex.keys():
        raise OptionError(
            "`scores_regex` requires a group named step, epoch or checkpoint, and another for the score, "
            r"as in 'epoch (?P<epoch>\d+).*loss (?P<val_loss>\S+)'.",
            code="invalid_option",
            option="scores_regex",
        )
    return pattern


def _get_cell(match: re.Match[str], group: str, path: str) -> str:
    cell, (start, end), text = match[group] or "", match.span(group), match.string
    is_score = bool(cell) and group not in _INDEX_GROUPS
    if is_score and (_AFTER_MINUS_SIGN.match(text, start) or _NUMBER_CONTINUATION.match(text, end)):
        context = text[max(start - 10, 0) : end + 10]
        raise FormatError(
            f"Group {group!r} of `scores_regex` matches only {cell[:40]!r} of the number in {context[:60]!r} "
            f"in {path}. Make the group match the whole number.",
            code="regex_partial_match",
            path=path,
            column=group,
        )
    return cell.rstrip(".,;")
