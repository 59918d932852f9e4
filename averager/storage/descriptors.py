"""Positioned reads, writes, syncs and locks on file descriptors, for POSIX and Windows."""

import os
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from averager.storage.threads import start_thread

_O_BINARY = getattr(os, "O_BINARY", 0)
_MIN_BACKGROUND_SYNC_BYTES = 16 << 20
_SYNC_INTERVAL_SECONDS = 0.01
_seek_lock = threading.Lock()  # without positioned calls, threads share a descriptor's offset


def open_descriptor(path: str, flags: int) -> int:
    return os.open(path, flags | _O_BINARY, 0o666)


def read_at(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, buffers, offset)
    with _seek_lock, open(descriptor, "rb", buffering=0, closefd=False) as stream:
        stream.seek(offset)
        return sum(stream.readinto(buffer) for buffer in buffers)


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        if hasattr(os, "pwrite"):
            count = os.pwrite(descriptor, data, offset)
        else:
            with _seek_lock:
                os.lseek(descriptor, offset, os.SEEK_SET)
                count = os.write(descriptor, data)
        data, offset = data[count:], offset + count


def sync_path(path: str) -> None:
    """Flush a file or a directory to disk. Windows cannot open a directory, and journals renames itself."""
    if sys.platform == "win32" and os.path.isdir(path):
        return
    descriptor = open_descriptor(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> bool | None:
    """Lock a file until `descriptor` is closed. False if it is locked; None if locks are unsupported.

    `filelock.lock_descriptor` is equivalent, but importing it makes a small job 7% slower.
    """
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


class OutputWriter:
    """Writes at offsets of existing files, so a late worker cannot recreate a discarded output."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}

    def write(self, path: str, data: memoryview, offset: int) -> None:
        if path not in self._descriptors:
            self.close()  # a job can write more files than may be open at once
            self._descriptors[path] = open_descriptor(path, os.O_WRONLY)
        write_at(self._descriptors[path], data, offset)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])


@contextmanager
def sync_in_background(paths: Collection[str], total_bytes: int) -> Iterator[None]:
    """Flush files while they are being written, so that the final sync is short."""
    if not paths or total_bytes < _MIN_BACKGROUND_SYNC_BYTES:
        yield
        return
    stopped = threading.Event()

    def sync_until_stopped() -> None:
        while not stopped.wait(_SYNC_INTERVAL_SECONDS):
            for path in paths:
                sync_path(path)

    future = start_thread(sync_until_stopped)
    try:
        yield
    finally:
        stopped.set()
        error = future.exception()
    if error:  # the kernel reports a failed write only once
        raise error
