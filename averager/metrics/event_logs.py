"""TensorBoard and VisualDL logs: length-prefixed records, each a Protocol Buffers message."""

import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c

from averager.errors import FormatError
from averager.metrics.table import Table, is_reserved_tag
from averager.storage import paths
from averager.storage.files import File
from averager.storage.places import Place
from averager.storage.text import open_bytes

_MAX_RECORDS = 5_000_000
MAX_SCALAR_RECORD_BYTES = 1 << 20  # larger records contain images, audio or graphs, and are skipped
_FLOAT32, _FLOAT64 = struct.Struct("<f"), struct.Struct("<d")
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # wire types

# Field numbers from TensorBoard's event.proto, summary.proto and tensor.proto.
_EVENT_STEP, _EVENT_SUMMARY, _EVENT_SESSION_LOG = 2, 5, 7
_SESSION_STATUS, _STATUS_START = 1, 1
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1, 2, 8
_TENSOR_DTYPE, _TENSOR_CONTENT = 1, 4
_TENSOR_FLOAT_TYPES = {1: (_FLOAT32, 5), 2: (_FLOAT64, 6)}  # by dtype: the encoding and the typed field
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_CHECKSUM_MASK_DELTA = 0xA282EAD8
# Field numbers from VisualDL's record.proto.
_VISUALDL_STEP, _VISUALDL_TAG, _VISUALDL_SCALAR = 1, 2, 4


def read_tensorboard(path: Place, table: Table) -> None:
    scalars = _ScalarCollector(table)
    with _translate_decode_errors(table.path):
        for record in _iter_records(path.file, table, _LENGTH_BYTES + _CHECKSUM_BYTES, _parse_event_size):
            event = dict(_parse_fields(_verify_checksum(record)))
            step = event.get(_EVENT_STEP, 0)
            if _EVENT_SUMMARY in event:
                _add_summary(scalars, step, event[_EVENT_SUMMARY])
            elif (_SESSION_STATUS, _STATUS_START) in _parse_fields(event.get(_EVENT_SESSION_LOG, b"")):
                scalars.add_restart(step)
    _append_curve_name(table, paths.get_name(paths.get_parent(path.path)))


def read_visualdl(path: Place, table: Table) -> None:
    scalars = _ScalarCollector(table)
    with _translate_decode_errors(table.path):
        for record in _iter_records(path.file, table, _LENGTH_BYTES, _parse_visualdl_size):
            for _, message in _parse_fields(record):
                value = dict(_parse_fields(message))
                if _VISUALDL_SCALAR in value:
                    (number,) = _FLOAT32.unpack(value[_VISUALDL_SCALAR])
                    scalars.add_scalar(value.get(_VISUALDL_STEP, 0), value.get(_VISUALDL_TAG, b""), number)


class _ScalarCollector:
    """Puts consecutive scalars of one step in one row, so that a logged "epoch" indexes the others."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._step: int | None = None
        self._row = 0
        self._headers: dict[bytes, str] = {}

    def add_scalar(self, step: int, tag: bytes, value: float) -> None:
        if step != self._step:
            self._step, self._row = step, self._table.add_rows()
            self._table.add_number("step", self._row, step - (step >> 63 << 64))  # two's complement
        header = self._headers.get(tag)
        if header is None:
            name = tag.decode(errors="replace")
            header = self._headers[tag] = "" if is_reserved_tag(name) else name
        if header:
            self._table.add_number(header, self._row, value)

    def add_restart(self, step: int) -> None:
        self._step = None
        self._table.restarts.append((self._table.row_count, float(step)))


def _add_summary(scalars: _ScalarCollector, step: int, summary: bytes) -> None:
    for _, message in _parse_fields(summary):
        value = dict(_parse_fields(message))
        if _VALUE_SIMPLE in value:
            scalars.add_scalar(step, value.get(_VALUE_TAG, b""), *_FLOAT32.unpack(value[_VALUE_SIMPLE]))
        elif _VALUE_TENSOR in value and (number := _parse_scalar_tensor(value[_VALUE_TENSOR])) is not None:
            scalars.add_scalar(step, value.get(_VALUE_TAG, b""), number)


def _parse_scalar_tensor(message: bytes) -> float | None:
    fields = _parse_fields(message)
    dtype = dict(fields).get(_TENSOR_DTYPE)
    if dtype not in _TENSOR_FLOAT_TYPES:
        return None
    encoding, typed_field = _TENSOR_FLOAT_TYPES[dtype]
    content = b"".join(data for number, data in fields if number in (_TENSOR_CONTENT, typed_field))
    return float(*encoding.unpack(content)) if len(content) == encoding.size else None


def _append_curve_name(table: Table, directory_name: str) -> None:
    """`add_scalars` writes each curve of a chart under the chart's tag, into a directory TAG_CURVE."""
    tags = [header for header in table.numbers if header != "step"]
    if len(tags) == 1 and directory_name.startswith(prefix := tags[0].replace("/", "_") + "_"):
        table.numbers[f"{tags[0]}/{directory_name.removeprefix(prefix)}"] = table.numbers.pop(tags[0])


def _verify_checksum(record: bytes) -> bytes:
    """Return `record` without the masked CRC-32C that ends it."""
    data = record[:-_CHECKSUM_BYTES]
    crc = google_crc32c.value(data)
    masked_crc = ((crc >> 15 | crc << 17) + _CHECKSUM_MASK_DELTA) & 0xFFFFFFFF
    if masked_crc != int.from_bytes(record[-_CHECKSUM_BYTES:], "little"):
        raise ValueError("checksum mismatch")
    return data


def _parse_event_size(header: bytes) -> int:
    return int.from_bytes(_verify_checksum(header), "little") + _CHECKSUM_BYTES


def _parse_visualdl_size(header: bytes) -> int:
    size = int.from_bytes(header, "little")
    if size >= 1 << 31:
        raise ValueError(f"invalid length {size}")
    return size


def _iter_records(
    file: File, table: Table, header_size: int, parse_size: Callable[[bytes], int]
) -> Iterator[bytes]:
    """Yield each complete record without its header. A killed writer leaves a partial record or zeros."""
    offset = 0
    with open_bytes(file) as stream:
        for _ in range(_MAX_RECORDS):
            header = stream.read(header_size)
            if len(header) < header_size or not (any(header) or any(stream.peek())):
                return
            size = parse_size(header)
            offset += header_size + size
            if offset > file.size:
                return
            if size > MAX_SCALAR_RECORD_BYTES:
                stream.seek(offset)
            else:
                yield stream.read(size)
    raise table.create_limit_error(_MAX_RECORDS, "records")


def _parse_fields(message: bytes) -> list[tuple[int, Any]]:
    """Return each field's number and content: an integer for a varint, and bytes for other wire types."""
    fields: list[tuple[int, Any]] = []
    offset, end = 0, len(message)
    while offset < end:
        key, offset = message[offset], offset + 1
        if key > 127:  # one-byte varints are decoded inline, for speed
            key, offset = _parse_varint(message, offset - 1)
        wire_type = key & 7
        if wire_type in (_VARINT, _LENGTH_DELIMITED):
            number, offset = message[offset], offset + 1
            if number > 127:
                number, offset = _parse_varint(message, offset - 1)
            if wire_type == _VARINT:
                fields.append((key >> 3, number))
                continue
            size = number
        elif wire_type in (_FIXED32, _FIXED64):
            size = 4 if wire_type == _FIXED32 else 8
        else:
            raise ValueError(f"unknown wire type {wire_type}")
        fields.append((key >> 3, message[offset : offset + size]))
        offset += size
    if offset > end:
        raise ValueError("a field extends past the end of its message")
    return fields


def _parse_varint(message: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, offset = message[offset], offset + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, offset
    raise ValueError("a varint is longer than 10 bytes")


@contextlib.contextmanager
def _translate_decode_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError, TypeError, AttributeError, struct.error) as error:
        message = f"{path} has a corrupt record: {error}. Restore or remove the file."
        raise FormatError(message, code="corrupt_file", path=path) from None
