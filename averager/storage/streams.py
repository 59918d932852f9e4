"""Adapters between random and sequential access: a region as a stream, and a decoder as a file."""

import functools
import io
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from averager.errors import FormatError, ReadError
from averager.storage.descriptors import read_at, write_at
from averager.storage.files import BLOCK_BYTES, File, Region, create_corrupt_file_error, scatter_bytes

_DECODER_STATE_BYTES = 1_100_000  # approximately, between reads
_MAX_REORDER_BYTES = 8 << 20  # how far threads run ahead of each other
_MAX_IDLE_BYTES = 64 << 20  # for all decoders and their skipped bytes
_SAMPLE_BYTES = 1 << 14
_MAX_PASSES = 4


class Decoder(Protocol):
    def readinto(self, buffer: memoryview, /) -> int:
        """Decode the next bytes. Raises `FormatError` if they are corrupt."""


type DecoderFactory = Callable[[Region], Decoder]
type BlockDecoder = Callable[[Sequence[Region]], Iterable[bytes]]


class RegionStream(io.RawIOBase):
    """A region as a file object. With an open `descriptor`, a trainer may append to the file meanwhile."""

    def __init__(self, region: Region, descriptor: int | None = None) -> None:
        self._region, self._descriptor, self._position = region, descriptor, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._region.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._region.size - self._position), 0)
        if size:
            part = self._region.part(self._position, size)
            part.file.read_ranges([(part.start, [memoryview(buffer)[:size]])], self._descriptor)
        self._position += size
        return size


def _create_size_error(label: str, size: int) -> FormatError:
    return create_corrupt_file_error(
        label, f"has a payload that does not decode to the declared {size} bytes"
    )


class _TemporaryFile:
    def __init__(self) -> None:
        import tempfile

        self.stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed by the finalizer)
        self.size = 0
        weakref.finalize(self, self.stream.close)


# By process ID. Staged files share one, as there may be more of them than descriptors.
_temporary_files: weakref.WeakValueDictionary[int, _TemporaryFile] = weakref.WeakValueDictionary()
_staging_lock = threading.RLock()  # a staged file may consist of others


class StagedFile(File):
    """An encoded payload (deflate, UTF-8) that is decoded into a temporary file on first use."""

    def __init__(self, decode: BlockDecoder, regions: Sequence[Region], size: int) -> None:
        self.decode, self.regions, self.size = decode, regions, size
        self.label = regions[0].file.label
        self._location: tuple[_TemporaryFile, int] | None = None

    @classmethod
    def from_unknown_size(cls, decode: BlockDecoder, regions: Sequence[Region]) -> "StagedFile":
        """Decode a payload that does not declare its size now, into a temporary file of its own."""
        staged = cls(decode, regions, 0)
        with staged._translate_errors():
            temporary = _TemporaryFile()
            staged.size = staged._decode_into(temporary, 0, math.inf)
        staged._location = temporary, 0
        return staged

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StagedFile, (self.decode, self.regions, self.size)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._translate_errors():
            with _staging_lock:
                temporary, start = self._location = self._location or self._decode_payload()
            read_at(temporary.stream.fileno(), buffers, start + offset)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ReadError(
                f"Cannot decode {self.label} into a temporary file: {error.strerror}. "
                "Set TMPDIR to a directory with free space.",
                code="temporary_file_failed",
                path=self.label,
            ) from None

    def _decode_payload(self) -> tuple[_TemporaryFile, int]:
        temporary = _temporary_files.get(os.getpid())
        if temporary is None:
            temporary = _temporary_files[os.getpid()] = _TemporaryFile()
        start = temporary.size
        temporary.size += self.size
        if self._decode_into(temporary, start, self.size) != self.size:
            raise _create_size_error(self.label, self.size)
        return temporary, start

    def _decode_into(self, temporary: _TemporaryFile, start: int, max_size: float) -> int:
        """Return the decoded size. Decoding stops as soon as that exceeds `max_size`."""
        size = 0
        for block in self.decode(self.regions):
            size += len(block)
            if size > max_size:
                break
            write_at(temporary.stream.fileno(), memoryview(block), start + size - len(block))
        return size


class StreamedFile(File):
    """An encoded payload that is decoded while it is read.

    Reads are nearly sequential, so one decoder serves them. A payload that is read in another order
    becomes a `StagedFile` after a few passes.
    """

    def __init__(self, create_decoder: DecoderFactory, region: Region, size: int) -> None:
        self.create_decoder, self.region, self.size = create_decoder, region, size
        self.label = region.file.label
        self._lock = threading.Lock()
        self._decoded_bytes = 0
        self._staged: File | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StreamedFile, (self.create_decoder, self.region, self.size)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if len(buffers) > 1:
            return scatter_bytes(self.read(offset, sum(map(len, buffers))), buffers)
        with self._lock:
            if self._decoded_bytes < _MAX_PASSES * max(self.size, _SAMPLE_BYTES):
                return self._decode_range(offset, buffers[0])
            decode = functools.partial(_iter_decoded_blocks, self.create_decoder)
            self._staged = self._staged or StagedFile(decode, [self.region], self.size)
        return self._staged.read_into(offset, buffers)

    def _decode_range(self, offset: int, buffer: memoryview) -> None:
        cursor = _idle_cursors.pop(self)
        if cursor is None or not cursor.read_skipped(offset, buffer):
            if cursor is None or cursor.position > offset:
                cursor = _Cursor(self.create_decoder(self.region), self.size, self.label)
            self._decoded_bytes += offset + len(buffer) - cursor.position
            is_sample = len(buffer) <= _SAMPLE_BYTES and offset + len(buffer) < self.size
            cursor.skip_to(offset, retained_bytes=_SAMPLE_BYTES if is_sample else _MAX_REORDER_BYTES)
            cursor.fill_buffer(buffer)
        if cursor.skipped or cursor.position < self.size:
            _idle_cursors.add(self, cursor)


def _iter_decoded_blocks(create_decoder: DecoderFactory, regions: Sequence[Region]) -> Iterator[bytes]:
    decoder, block = create_decoder(regions[0]), memoryview(bytearray(BLOCK_BYTES))
    while count := decoder.readinto(block):
        yield bytes(block[:count])


class _Cursor:
    """A decoder, with the bytes that it skipped and that another thread is about to request."""

    def __init__(self, decoder: Decoder, size: int, label: str) -> None:
        self.decoder, self.size, self.label = decoder, size, label
        self.position = 0
        self.skipped: dict[int, bytes] = {}  # by offset

    @property
    def memory_bytes(self) -> int:
        return _DECODER_STATE_BYTES + sum(map(len, self.skipped.values()))

    def fill_buffer(self, buffer: memoryview) -> None:
        while buffer and (count := self.decoder.readinto(buffer)):
            self.position, buffer = self.position + count, buffer[count:]
        if buffer or (self.position == self.size and self.decoder.readinto(memoryview(bytearray(1)))):
            raise _create_size_error(self.label, self.size)

    def skip_to(self, offset: int, retained_bytes: int) -> None:
        while (discarded_bytes := offset - retained_bytes - self.position) > 0:
            self.fill_buffer(memoryview(bytearray(min(discarded_bytes, BLOCK_BYTES))))
        if offset > self.position:
            start, data = self.position, bytearray(offset - self.position)
            self.fill_buffer(memoryview(data))
            self.skipped[start] = bytes(data)

    def read_skipped(self, offset: int, buffer: memoryview) -> bool:
        for start, data in self.skipped.items():
            first, last = offset - start, offset - start + len(buffer)
            if first >= 0 and last <= len(data):
                buffer[:] = memoryview(data)[first:last]
                del self.skipped[start]
                remainders = {start: data[:first], start + last: data[last:]}
                self.skipped |= {position: rest for position, rest in remainders.items() if rest}
                return True
        return False


class _CursorCache:
    """The cursors that are between reads, within one memory limit. The least recently used are evicted."""

    def __init__(self) -> None:
        self._cursors: weakref.WeakKeyDictionary[File, _Cursor] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def pop(self, file: File) -> _Cursor | None:
        with self._lock:
            return self._cursors.pop(file, None)

    def add(self, file: File, cursor: _Cursor) -> None:
        with self._lock:
            self._cursors[file] = cursor
            total_bytes = 0
            for cached_file, cached_cursor in reversed(list(self._cursors.items())):
                total_bytes += cached_cursor.memory_bytes
                if total_bytes > _MAX_IDLE_BYTES:
                    del self._cursors[cached_file]


_idle_cursors = _CursorCache()
