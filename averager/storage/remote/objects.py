"""Remote files, and prefetching of their long ranges.

Every range that is read is checked against the version that was opened.
"""

import functools
import itertools
import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

from averager.errors import AccessError, ReadError
from averager.storage import paths
from averager.storage.files import MAX_GAP_BYTES, File, Region, scatter_bytes
from averager.storage.remote import stores, transport
from averager.storage.remote.transport import Address, Response
from averager.storage.threads import start_thread

_HEAD_BYTES = 1024  # fetched with the first request, and enough to recognise any format
_SAMPLE_BYTES = 256
_MIN_PREFETCH_BYTES = 1 << 20  # shorter ranges are faster as concurrent requests
_MAX_PREFETCHES_PER_FILE = 3
_EXPIRED_SIGNATURE_STATUSES = {400, 401, 403, 404, 410}
_CONTENT_RANGE = re.compile(r"bytes (\d+)-.*/(\d+)")
_CONTENT_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "md5Hash")
_MODIFICATION_TIME_KEYS = ("LastModified", "last_modified", "mtime", "modify")
_short_request_slots = threading.Semaphore(64)  # each request needs a descriptor

type _Version = tuple[int, str | None, str | None]  # the size, a content tag, and without that a time


def open_url(url: str) -> File:
    if address := stores.resolve_address(url):
        try:
            return HttpFile(url, address)
        except AccessError:
            # A client supports more than an address: another region, a certificate, requester pays.
            if paths.is_http(url):
                raise
    return ClientFile(url)


class _RemoteFile(File):
    is_remote = True
    version: _Version

    def __init__(self, url: str) -> None:
        self._url, self.label = url, paths.format_path(url)
        self.version = self._fetch_version()
        self.size = self.version[0]
        self._sample = self._fetch_sample()

    def _fetch_version(self) -> _Version:
        raise NotImplementedError

    def _fetch_sample(self) -> bytes:
        """A time has a resolution of one second, so without a tag the content is sampled as well."""
        return b"" if self.version[1] else self.read(self.size // 2, min(_SAMPLE_BYTES, self.size // 2))

    def verify_unchanged(self) -> None:
        if self._fetch_version() != self.version or self._fetch_sample() != self._sample:
            raise self.create_changed_error()


class ClientFile(_RemoteFile):
    """Read through a store's client. That returns no version, so it is fetched after each read."""

    def _fetch_version(self) -> _Version:
        size, tag, time = stores.call_client(self._url, _query_version)
        if size is None:
            raise ReadError(
                f"The server does not report the size of {self.label}. Download the file first.",
                code="unsupported_server",
                path=self.label,
            )
        return size, tag, time

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        if size := sum(map(len, buffers)):
            data = stores.call_client(
                self._url, lambda client, path: client.cat_file(path, start=offset, end=offset + size)
            )
            if len(data) != size or self._fetch_version() != self.version:
                raise self.create_changed_error()
            scatter_bytes(data, buffers)


def _query_version(filesystem: Any, path: str) -> tuple[int | None, str | None, str | None]:
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    tag, time = (
        " ".join(str(info[key]) for key in keys if info.get(key))
        for keys in (_CONTENT_TAG_KEYS, _MODIFICATION_TIME_KEYS)
    )
    if not tag and not time:
        time = str(info.get("created"))  # which an overwrite need not change
        with suppress(NotImplementedError):
            time += f" {filesystem.modified(path)}"
    return info.get("size"), tag or None, None if tag else time


class HttpFile(_RemoteFile):
    def __init__(self, url: str, address: Address) -> None:
        self._address: Address | None = address
        self._redirected_address: Address | None = None  # of the last response
        self._head = b""
        super().__init__(url)

    def __getstate__(self) -> dict[str, object]:
        """A worker on another host uses its own credentials, so these do not cross the network."""
        return vars(self) | {"_address": None, "_redirected_address": None}

    def _fetch_version(self) -> _Version:
        def fetch_head() -> _Version:
            self._redirected_address = None  # the URL may redirect to another object by now
            with closing(self._send_request(0, _HEAD_BYTES)) as response:
                if response.status == 416 or response.length_remaining == 0:
                    return 0, "empty", None
                version = self._parse_version(response, 0, _HEAD_BYTES)
                self._head = response.read(_HEAD_BYTES)
                return version

        return transport.call_with_retries(self.label, fetch_head)

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        stop = offset + sum(map(len, buffers))
        if stop <= len(self._head):
            scatter_bytes(self._head[offset:stop], buffers)
        else:
            with _short_request_slots, closing(RangeStream(self, offset, stop)) as stream:
                stream.read_into(offset, buffers)

    def request_range(self, start: int, stop: int) -> Response:
        """Return a response whose body is that range of the opened version. Does not retry."""
        response = self._send_request(start, stop)
        try:
            if response.status == 416 or self._parse_version(response, start, stop) != self.version:
                raise self.create_changed_error()
        except BaseException:
            response.close()
            raise
        return response

    def _send_request(self, start: int, stop: int) -> Response:
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        cached_address = self._redirected_address or self._address
        response, address = transport.send_get(cached_address or self._renew_address(), headers)
        if cached_address and response.status in _EXPIRED_SIGNATURE_STATUSES:
            response.close()
            if (renewed_address := self._renew_address()) != cached_address:
                response, address = transport.send_get(renewed_address, headers)
        if response.status not in (200, 206, 416):
            response.close()
            raise transport.StatusError(response)
        self._redirected_address = address
        return response

    def _renew_address(self) -> Address:
        self._address = address = stores.resolve_address(self._url)
        if address is None:
            raise AccessError(
                f"Cannot read {self.label}: a worker's fsspec settings differ from the caller's. "
                "Use the same settings on every host.",
                code="worker_settings_mismatch",
                path=self.label,
            )
        return address

    def _parse_version(self, response: Response, start: int, stop: int) -> _Version:
        headers, length = response.headers, response.length_remaining
        content_range = _CONTENT_RANGE.match(headers.get("Content-Range", ""))
        if headers.get("Content-Encoding", "identity") not in ("identity", ""):
            raise self._create_unsupported_error("only sends a compressed body")
        if response.status == 206 and content_range and int(content_range[1]) == start:
            size = int(content_range[2])
        elif response.status == 200 and start == 0 and length is not None and length <= stop:
            size = length  # the range covers the whole file
        else:
            raise self._create_unsupported_error("ignores byte ranges")
        tag = headers.get("x-goog-generation") or headers.get("ETag")
        return size, tag, None if tag else headers.get("Last-Modified")

    def _create_unsupported_error(self, reason: str) -> AccessError:
        return AccessError(
            f"Cannot read {self.label}: the server {reason}. Download the file first.",
            code="unsupported_server",
            path=self.label,
        )


class RangeStream:
    """One range that is read sequentially. A retry resumes at the current position."""

    def __init__(self, file: HttpFile, start: int, stop: int) -> None:
        self.file, self.position, self.stop = file, start, stop
        self._response: Response | None = None
        self._connect_error: Exception | None = None

    def connect(self) -> None:
        """Send the request early. An error is handled, with its Retry-After, by the first read."""
        try:
            self._response = self.file.request_range(self.position, self.stop)
        except Exception as error:
            self._connect_error = error

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in (memoryview(bytearray(offset - self.position)), *buffers):
            filled = 0
            while filled < len(buffer):
                read_chunk = functools.partial(self._read_chunk, buffer[filled:])
                filled += transport.call_with_retries(self.file.label, read_chunk)

    def _read_chunk(self, buffer: memoryview) -> int:
        error, self._connect_error = self._connect_error, None
        if error:
            raise error
        if self._response is None:
            self._response = self.file.request_range(self.position, self.stop)
        try:
            count = transport.read_body_into(self._response, buffer)
            if not count:
                raise ConnectionResetError
        except BaseException:
            self.close()
            raise
        self.position += count
        return count

    def close(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None


class RangePrefetcher:
    """Serves a worker's many short reads from a few long requests, sent before their bytes are needed.

    Bytes that arrive early wait in the socket buffers, so a round trip costs neither time nor memory.
    """

    def __init__(self, upcoming: Iterable[Region], connection_count: int) -> None:
        """`upcoming` is a hint of what will be read, in order. Any other read is left to the file."""
        self._pending = dict(itertools.islice(_merge_long_ranges(upcoming).items(), connection_count))
        self._depth = min(_MAX_PREFETCHES_PER_FILE, connection_count // max(len(self._pending), 1))
        self._active: dict[File, deque[tuple[RangeStream, Future[None]]]] = {
            file: deque() for file in self._pending
        }
        for file in self._pending:
            self._start_streams(file)

    def read_into(self, file: File, offset: int, buffers: Sequence[memoryview]) -> bool:
        """Fill `buffers` and return True if an active stream covers this range."""
        stop = offset + sum(map(len, buffers))
        for index, (stream, connected) in enumerate(self._active.get(file, ())):
            if 0 <= offset - stream.position <= MAX_GAP_BYTES and stop <= stream.stop:
                connected.result()
                stream.read_into(offset, buffers)
                self._close_streams(file, index + (stop == stream.stop))
                self._start_streams(file)
                return True
        return False

    def close(self) -> None:
        for file, streams in self._active.items():
            self._close_streams(file, len(streams))

    def _start_streams(self, file: File) -> None:
        while self._pending[file] and len(self._active[file]) < self._depth:
            stream = self._pending[file].popleft()
            self._active[file].append((stream, start_thread(stream.connect)))

    def _close_streams(self, file: File, count: int) -> None:
        for _ in range(count):
            stream, connected = self._active[file].popleft()
            connected.add_done_callback(functools.partial(_close_stream, stream))


def _close_stream(stream: RangeStream, connected: Future[None]) -> None:
    stream.close()


def _merge_long_ranges(regions: Iterable[Region]) -> dict[File, deque[RangeStream]]:
    streams: dict[File, deque[RangeStream]] = {}
    last_streams: dict[File, RangeStream] = {}
    for file, start, size, _ in regions:
        if not isinstance(file, HttpFile):
            continue
        stream = last_streams.get(file)
        if stream is None or not 0 <= start - stream.stop <= MAX_GAP_BYTES:
            stream = last_streams[file] = RangeStream(file, start, start)
        was_short = stream.stop - stream.position < _MIN_PREFETCH_BYTES
        stream.stop = start + size
        if was_short and stream.stop - stream.position >= _MIN_PREFETCH_BYTES:
            streams.setdefault(file, deque()).append(stream)
    return streams
