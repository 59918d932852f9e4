"""Files that are read by offset and detect modification, and batches of such reads.

Reads use `preadv`, not mmap: a mapped file that a live trainer truncates kills the process.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

from averager.errors import AccessError, ChangedError, FormatError, ReadError
from averager.storage import paths
from averager.storage.descriptors import open_descriptor, read_at
from averager.storage.threads import map_in_threads

BLOCK_BYTES = 1 << 20
MAX_GAP_BYTES = 4096  # reading over a gap this small is cheaper than another request
_MAX_OPEN_INPUTS = 128  # further inputs are opened for each read, to stay below a limit of 256 descriptors
_MAX_BUFFERS = 512  # below every system's IOV_MAX
_MAX_PENDING_REQUESTS = 1 << 14  # each takes 400 bytes, and a tensor may have a piece on each of many ranks
_GAP_BUFFER = memoryview(bytearray(MAX_GAP_BYTES))  # shared by all threads, and never read

type ScatterRead = tuple[int, Sequence[memoryview]]  # an offset, and buffers for the bytes from there on


class File:
    """Bytes that are read by offset: a local file, a remote object or an archive member.

    Attributes:
        label: The path without credentials, for messages and records.
        size: The size in bytes when the file was opened.

    Example:
        >>> from pathlib import Path
        >>> from averager.formats import Place
        >>> _ = Path("weights.raw").write_bytes(b"RAW1data")
        >>> file = Place("weights.raw").file
        >>> file.size, file.read(4, 4)
        (8, b'data')
    """

    is_remote = False
    label: str
    size: int
    version: object = None  # changes when the file does

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes from `offset` on.

        Raises:
            FormatError: If the range extends beyond the file.
            ReadError: If the file cannot be read, or has changed.
        """
        buffer = bytearray(Region.from_file(self).part(offset, size).size)
        self.read_into(offset, [memoryview(buffer)])
        return bytes(buffer)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers` with consecutive bytes from `offset` on. Thread-safe."""
        raise NotImplementedError

    def read_ranges(self, ranges: Iterable[ScatterRead], descriptor: int | None = None) -> None:
        """Perform several reads, through the `descriptor` from `open_descriptors` if there is one."""
        for offset, buffers in ranges:
            self.read_into(offset, buffers)

    def verify_unchanged(self) -> None:
        """Raise `ChangedError` if this is no longer the file that was opened."""

    def create_changed_error(self) -> ChangedError:
        return ChangedError(
            f"{self.label} was modified or deleted while it was being read. Retry when it is fully saved.",
            code="input_changed",
            path=self.label,
        )

    def __repr__(self) -> str:
        return f"<{self.label}>"


class LocalFile(File):
    version: tuple[int, ...]

    def __init__(self, path: str) -> None:
        self.path = paths.make_absolute(path)
        self.label = paths.format_path(path)
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            raise create_not_found_error(self.label) from None
        except OSError as error:
            raise create_read_error(self.label, error) from None
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(
                f"{self.label} is not a regular file. Save the checkpoint to a file first.",
                code="not_regular_file",
                path=self.label,
            )
        self.size = status.st_size
        self.version = _get_version(status)

    def __getstate__(self) -> dict[str, object]:
        """Omit the inode, which another host may number differently on a shared mount."""
        return vars(self) | {"version": self.version[:2]}

    def open(self) -> int:
        """Return a descriptor, which the caller must close."""
        try:
            descriptor = open_descriptor(self.path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            raise self.create_changed_error() from None
        except OSError as error:
            raise create_read_error(self.label, error) from None
        if _get_version(os.fstat(descriptor))[: len(self.version)] != self.version:
            os.close(descriptor)
            raise self.create_changed_error()
        return descriptor

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self.read_ranges([(offset, buffers)])

    def read_ranges(self, ranges: Iterable[ScatterRead], descriptor: int | None = None) -> None:
        source = self.open() if descriptor is None else descriptor
        try:
            for offset, buffers in ranges:
                count = read_at(source, buffers, offset)
                missing = sum(map(len, buffers)) - count
                if missing and not count:
                    raise self.create_changed_error()
                if missing:  # network file systems may return a short read
                    scatter_bytes(self.read(offset, count) + self.read(offset + count, missing), buffers)
        except OSError as error:
            raise create_read_error(self.label, error) from None
        finally:
            if descriptor is None:
                os.close(source)

    def verify_unchanged(self) -> None:
        os.close(self.open())


def _get_version(status: os.stat_result) -> tuple[int, int, int]:
    # Not ctime, which a new hard link changes, nor the device, which differs between a cluster's hosts.
    return status.st_size, status.st_mtime_ns, status.st_ino


class BytesFile(File):
    """A file in memory."""

    def __init__(self, data: bytes, label: str) -> None:
        self.data, self.label, self.size = data, label, len(data)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        scatter_bytes(memoryview(self.data)[offset:], buffers)


def scatter_bytes(data: bytes | memoryview, buffers: Sequence[memoryview]) -> None:
    rest = memoryview(data)
    for buffer in buffers:
        buffer[:], rest = rest[: len(buffer)], rest[len(buffer) :]


def create_not_found_error(label: str) -> ChangedError:
    return ChangedError(f"{label} does not exist. Check the path.", code="file_not_found", path=label)


def create_corrupt_file_error(label: str, problem: str, remedy: str = "Copy or save it again") -> FormatError:
    """`problem` continues a sentence whose subject is the file."""
    return FormatError(f"{label} {problem}. {remedy}.", code="corrupt_file", path=label)


def create_read_error(label: str, error: OSError) -> ReadError:
    message = f"Cannot read {label}: {error.strerror or error}."
    if isinstance(error, PermissionError):
        return AccessError(message, code="access_denied", path=label)
    return ReadError(message, code="read_failed", path=label)


@contextmanager
def open_descriptors(files: Iterable[File]) -> Iterator[dict[File, int]]:
    """Open the first 128 local files, and yield their descriptors."""
    local_files = [file for file in files if isinstance(file, LocalFile)]
    descriptors: dict[File, int] = {}
    try:
        for file in dict.fromkeys(local_files[:_MAX_OPEN_INPUTS]):
            descriptors[file] = file.open()
        yield descriptors
    finally:
        while descriptors:
            os.close(descriptors.popitem()[1])


class Region(NamedTuple):
    """A byte range of a file.

    Attributes:
        file: The file.
        start: The offset of the range in the file.
        size: The length of the range in bytes.
        crc: The CRC-32 of the range if the format stores one, and otherwise 0.

    Example:
        >>> from pathlib import Path
        >>> from averager.formats import Place
        >>> _ = Path("weights.raw").write_bytes(b"RAW1data")
        >>> Place("weights.raw").region.part(4, 4).read()
        b'data'
    """

    file: File
    start: int
    size: int
    crc: int = 0

    @classmethod
    def from_file(cls, file: File) -> "Region":
        """Return the region that covers all of `file`."""
        return cls(file, 0, file.size)

    def part(self, offset: int, size: int, crc: int = 0) -> "Region":
        """Return a subrange.

        Args:
            offset: Its start, relative to this region.
            size: Its length in bytes.
            crc: Its stored CRC-32, against which tensors in it are checked.

        Raises:
            FormatError: If it extends beyond this region.
        """
        if offset < 0 or size < 0 or offset + size > self.size:
            reference = f"{size} bytes at offset {offset} of a {self.size}-byte range"
            raise create_corrupt_file_error(
                self.file.label, f"is truncated or corrupt: it refers to {reference}"
            )
        return Region(self.file, self.start + offset, size, crc)

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Return `size` bytes from `offset` on; by default, the whole region.

        Raises:
            FormatError: If the bytes extend beyond this region.
            ReadError: If the file cannot be read, or has changed.
        """
        part = self.part(offset, self.size - offset if size is None else size)
        return self.file.read(part.start, part.size)

    def iter_blocks(self, size: int = BLOCK_BYTES) -> Iterator[bytes]:
        for offset in range(0, self.size, size):
            yield self.read(offset, min(size, self.size - offset))

    def compute_crc(self) -> int:
        crc = 0
        for block in self.iter_blocks():
            crc = crc32(block, crc)
        return crc


class ChunkChecksum(NamedTuple):
    """The CRC-32 of bytes that were read from a region with a stored CRC."""

    region: Region
    offset: int
    size: int
    crc: int


class Prefetcher(Protocol):
    def read_into(self, file: File, offset: int, buffers: Sequence[memoryview]) -> bool:
        """Fill `buffers` and return True if this range was prefetched."""


type _Request = tuple[int, memoryview, Region | None]  # with the region whose CRC it counts towards


class ReadBatch:
    """Collects small reads, which `flush` performs as a few large ones."""

    def __init__(
        self, descriptors: Mapping[File, int] | None = None, prefetcher: Prefetcher | None = None
    ) -> None:
        self.checksums: list[ChunkChecksum] = []  # yet to be compared with the stored CRCs
        self._descriptors, self._prefetcher = descriptors or {}, prefetcher
        self._requests: defaultdict[File, list[_Request]] = defaultdict(list)
        self._request_count = 0

    def add(self, region: Region, offset: int, buffer: memoryview, *, checksum: bool = True) -> None:
        self._requests[region.file].append((region.start + offset, buffer, region if checksum else None))
        self._request_count += 1
        if self._request_count >= _MAX_PENDING_REQUESTS:
            self.flush()

    def flush(self) -> None:
        requests, self._requests, self._request_count = self._requests, defaultdict(list), 0
        if remote_files := [file for file in requests if file.is_remote]:
            self._fetch_ranges(
                [(file, *read) for file in remote_files for read in _merge_requests(requests[file])]
            )
        for file, file_requests in requests.items():  # checksum each file's bytes while they are cached
            if not file.is_remote:
                file.read_ranges(_merge_requests(file_requests), self._descriptors.get(file))
            self._add_checksums(file_requests)

    def _fetch_ranges(self, reads: list[tuple[File, int, Sequence[memoryview]]]) -> None:
        if self._prefetcher:
            reads = [read for read in reads if not self._prefetcher.read_into(*read)]
        map_in_threads(lambda read: read[0].read_into(read[1], read[2]), reads, remote=True)

    def _add_checksums(self, requests: list[_Request]) -> None:
        """Record one CRC for each series of adjacent requests in a region. `requests` is sorted."""
        chunks: list[ChunkChecksum] = []
        for position, data, region in requests:
            if region and region.crc and (len(data) != region.size or crc32(data) != region.crc):
                offset, size, crc = position - region.start, 0, 0
                if chunks and chunks[-1].offset + chunks[-1].size == offset and chunks[-1].region == region:
                    _, offset, size, crc = chunks.pop()
                chunks.append(ChunkChecksum(region, offset, size + len(data), crc32(data, crc)))
        self.checksums += chunks


def _merge_requests(requests: list[_Request]) -> Iterator[ScatterRead]:
    requests.sort(key=itemgetter(0))
    start = end = requests[0][0]
    buffers: list[memoryview] = []
    for offset, buffer, _ in requests:
        gap = offset - end
        if not 0 <= gap <= MAX_GAP_BYTES or len(buffers) >= _MAX_BUFFERS:
            yield start, buffers
            start, buffers = offset, []
        elif gap:
            buffers.append(_GAP_BUFFER[:gap])
        buffers.append(buffer)
        end = offset + len(buffer)
    yield start, buffers
