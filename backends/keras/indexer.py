"""A program that lists HDF5 files for its parent, which answers its reads. It imports nothing of averager.

A corrupt file can make the HDF5 library loop for ever, crash or take gigabytes. Here that ends only this
process. Each message is a pickle: a file's size in, then ranges out and their bytes in, then the listing out.
"""

import io
import pickle
import signal
import sys
from collections.abc import Iterator
from typing import Any

import h5py

MAX_OBJECTS = 200_000
MAX_PATH_LENGTH = 1000  # which limits nesting too
_MAX_SECONDS = 2  # of processor time, for one object
_MAX_BYTES = 256 << 20
_READ_BYTES = 1 << 15


def _exchange_message(kind: str, value: Any) -> Any:
    sys.stdout.buffer.write(pickle.dumps((kind, value)))
    sys.stdout.buffer.flush()
    return pickle.load(sys.stdin.buffer)


class _ParentFile(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = _exchange_message(
            "read", (self._position, min(len(buffer), self._size - self._position, _READ_BYTES))
        )
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readable(self) -> bool:
        return True

    seekable = readable


def _iter_objects(node: Any, path: str, visited: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield every group and dataset with its path. Like Keras, follow no link."""
    yield path or "/", node
    if not isinstance(node, h5py.Group):
        return
    visited.add(hash(node))
    for name in sorted(node, key=lambda name: (len(name), name)):  # so that 2 comes before 10
        is_hard_link = node.id.links.get_info(name.encode()).type == h5py.h5l.TYPE_HARD
        if not is_hard_link or hash(child := node[name]) in visited:
            raise ValueError(f"{name!r} is a link, which Keras does not write")
        yield from _iter_objects(child, f"{path}/{name}".lstrip("/"), visited)


def _describe_dataset(dataset: Any) -> tuple[str, tuple[int, ...], int | None]:
    """Return the dtype, shape and offset. The offset is None unless the values are contiguous in the file."""
    dtype = dataset.dtype.name if dataset.dtype.isnative else dataset.dtype.str
    if dtype == "void16" and dataset.attrs.get("dtype") == "bfloat16":
        dtype = "bfloat16"
    offset = dataset.id.get_offset() if dataset.size else 0
    return dtype, dataset.shape, offset if dataset.id.get_storage_size() == dataset.nbytes else None


def _list_file(size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    groups, datasets = {}, {}
    with h5py.File(io.BufferedReader(_ParentFile(size), _READ_BYTES)) as root:
        cache = root.id.get_mdc_config()
        cache.max_size = cache.initial_size  # it takes many times its stated size in memory
        root.id.set_mdc_config(cache)
        for count, (path, node) in enumerate(_iter_objects(root, "", set())):
            _reset_timeout()
            if count > MAX_OBJECTS or len(path) > MAX_PATH_LENGTH:
                raise ValueError(
                    f"it exceeds {MAX_OBJECTS:,} objects or {MAX_PATH_LENGTH:,} characters in a path"
                )
            if isinstance(node, h5py.Group):
                groups[path] = dict(node.attrs)
            else:
                datasets[path] = _describe_dataset(node)
    return groups, datasets


def _reset_timeout() -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, _MAX_SECONDS)


def main() -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    size = _exchange_message("ready", None)
    while True:
        _reset_timeout()
        try:
            reply: tuple[str, Any] = "listed", _list_file(size)
        except Exception as error:
            reply = "failed", str(error)
        size = _exchange_message(*reply)


if __name__ == "__main__":
    main()
