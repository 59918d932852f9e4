"""Parses numbers as people and programs write them: decimal commas, thousands separators, percent signs."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from averager.errors import FormatError
from averager.formats.words import make_word_set
from averager.metrics.table import STEP_HEADERS, RowIndices, Table, is_index_header, normalize_header
from averager.tensors.lazy import Tensor, UnreadableTensor
from averager.tensors.tree import to_builtin_value

_MAX_NUMBER_LENGTH = 100
_MISSING_VALUES = make_word_set("None none null NULL N/A n/a NA #N/A - -- \u2013 \u2014") | {""}
_NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?%?")
_SHORT_INTEGER = re.compile(r"^[-+]?\d{2,3}$", re.MULTILINE)
# tensor(0.5), [0.5], or epoch 3/10
_WRAPPED = re.compile(r"(?:tensor|array|np\.float\d+)\(([^,()]+)[^()]*\)|\[([^,]+)\]|(\d+) ?/ ?\d+")
_SPACE_GROUPED = re.compile(r"[-+]?\d{1,3}(?:['\u2019 \u00a0\u202f\u2009]\d{3})+(?:[.,]\d+)?")  # 1 200,5
_GROUPED_INTEGER = re.compile(r"[-+]?\d{1,3}([.,])(?:\d{2,3}\1)+\d{3}")  # 1,234,567
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,200 is 1.2 or 1200
_DECIMAL_BY_MARK = {
    mark: re.compile(
        rf"[-+]?(?:\d*|\d{{1,3}}(?:[{separator}]\d{{2,3}})*[{separator}]\d{{3}})[{mark}]\d+(?:[eE][-+]?\d+)?"
    )
    for mark, separator in (".,", ",.")
}
_UNAMBIGUOUS_DECIMAL_BY_MARK = {
    mark: re.compile(rf"^(?!{_AMBIGUOUS.pattern} ?%?$){pattern.pattern} ?%?$", re.MULTILINE)
    for mark, pattern in _DECIMAL_BY_MARK.items()
}


def to_number(value: Any) -> float | None:
    """Convert a stored number, numeric string, numpy scalar or one-element tensor; otherwise return None."""
    value = to_builtin_value(value)
    if isinstance(value, Tensor):
        if value.size != 1 or isinstance(value, UnreadableTensor):
            return None
        value = value.to_numpy().item()
    if isinstance(value, bool) or not isinstance(value, Real | str):
        return None
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def is_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None


class CellParser:
    """Parses the text cells of one file into a table. The file's other numbers disambiguate "1,200"."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._decimal_marks: set[str] = set()  # those that the file has used unambiguously

    def add_rows(self, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        """Append `rows`, each of which has one cell for every header."""
        first_row = self._table.add_rows(len(rows))
        indices = np.arange(first_row, first_row + len(rows), dtype=np.uint32)
        columns = list(zip(*rows, strict=True))
        column_texts = ["\n".join(cells) for cells in columns]  # one search covers all cells of a column
        for text, (mark, pattern) in itertools.product(column_texts, _UNAMBIGUOUS_DECIMAL_BY_MARK.items()):
            if mark not in self._decimal_marks and mark in text and pattern.search(text):
                self._decimal_marks.add(mark)
        for header, cells, text in zip(headers, columns, column_texts, strict=False):
            if not header or self._table.is_free_text(header):
                continue
            if _MISSING_VALUES.isdisjoint(cells):
                self._add_column(header, indices, cells, text)
            elif any(mask := [cell not in _MISSING_VALUES for cell in cells]):
                self._add_column(header, indices[mask], list(itertools.compress(cells, mask)), text)

    def _add_column(self, header: str, rows: RowIndices, cells: Sequence[str], text: str) -> None:
        known_marks = self._decimal_marks
        mark, separator = (",", ".") if known_marks == {","} else (".", ",")
        is_integer = normalize_header(header) in STEP_HEADERS
        if is_integer and mark in known_marks and all(cell.endswith(f"{mark}000") for cell in cells):
            is_integer = False  # steps that were printed with three decimals
        if not (is_integer or known_marks) and mark in text and _SHORT_INTEGER.search(text):  # 950 and 1.200
            if cell := next(filter(_AMBIGUOUS.fullmatch, cells), None):
                self._record_ambiguity(header, cell)
        if separator not in text and not (is_integer and mark in text) and len(known_marks) < 2:
            with contextlib.suppress(ValueError):  # the fast path: float() accepts every cell
                literals = [cell.replace(",", ".") for cell in cells] if mark == "," else cells
                self._table.add_numbers(header, rows, np.fromiter(map(float, literals), float, len(cells)))
                return
        self._add_mixed_column(header, rows, list(map(str.strip, cells)), is_integer)

    def _add_mixed_column(self, header: str, rows: RowIndices, cells: list[str], is_integer: bool) -> None:
        parsed = {cell: self._parse_number(header, cell, is_integer) for cell in dict.fromkeys(cells)}
        if any(mask := [parsed[cell] is not None for cell in cells]):
            values = [parsed[cell] for cell in itertools.compress(cells, mask)]
            self._table.add_numbers(header, rows[mask], np.array(values))
        if any(mask := [parsed[cell] is None and cell not in _MISSING_VALUES for cell in cells]):
            self._table.add_texts(header, rows[mask].tolist(), list(itertools.compress(cells, mask)))

    def _parse_number(self, header: str, cell: str, is_integer: bool) -> float | None:
        if len(cell) > _MAX_NUMBER_LENGTH:
            return None
        text = cell.replace("\u2212", "-").removesuffix("%").strip()
        if wrapped := _WRAPPED.fullmatch(text):
            if wrapped[3] and not is_index_header(header):  # only a counter is written as "3/10"
                return None
            text = wrapped[wrapped.lastindex or 0]
        if _SPACE_GROUPED.fullmatch(text):
            text = re.sub(r"[^-+.,\d]", "", text)
        elif ambiguous := _AMBIGUOUS.fullmatch(text):
            is_fraction = not is_integer and self._is_decimal_mark(ambiguous[1], header, cell)
            text = text.replace(ambiguous[1], "." if is_fraction else "")
        elif grouped := _GROUPED_INTEGER.fullmatch(text):
            text = text.replace(grouped[1], "")
        elif _DECIMAL_BY_MARK["."].fullmatch(text):
            text = text.replace(",", "")
        if _DECIMAL_BY_MARK[","].fullmatch(text):
            text = text.replace(".", "").replace(",", ".")
        try:
            return float(text)
        except ValueError:
            return None

    def _is_decimal_mark(self, mark: str, header: str, cell: str) -> bool:
        if len(self._decimal_marks) == 1:
            return mark in self._decimal_marks
        if mark == "," or self._decimal_marks:
            self._record_ambiguity(header, cell)
        return True

    def _record_ambiguity(self, header: str, cell: str) -> None:
        if header not in self._table.column_errors:
            self._table.column_errors[header] = FormatError(
                f"{cell!r} in column {header!r} of {self._table.path} may have a decimal mark or a thousands "
                "separator. Remove the thousands separators, or write every score with a decimal point.",
                code="ambiguous_number",
                path=self._table.path,
                column=header,
                value=cell,
            )
