"""HDF5 by byte range. h5py locates and allocates the datasets; their values never pass through it."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from averager.dtypes import ITEMSIZES, STORAGE_DTYPES
from averager.engine.draft import Segment
from averager.errors import FormatError
from averager.storage.atomic import translate_disk_errors
from averager.storage.files import Region
from averager.tensors.lazy import Stored, Tensor, UnreadableTensor, create_unsupported_tensor

from ..errors import translate_parse_errors

type Groups = Mapping[str, Mapping[str, Any]]  # the attributes of each group, by its path; the root is "/"

DTYPES = {name for name in ITEMSIZES if not name.startswith("float8")}
_INDEXER_SCRIPT = os.path.join(os.path.dirname(__file__), "indexer.py")
_IDLE_TIMEOUT_SECONDS = 2


def read_file(region: Region) -> tuple[Groups, dict[str, Tensor]]:
    with translate_parse_errors(region.file.label, "HDF5"):
        groups, datasets = _INDEXER.list_file(region)
        return groups, {path: _create_tensor(region, *layout) for path, layout in datasets.items()}


def _create_tensor(region: Region, dtype: str, shape: tuple[int, ...], offset: int | None) -> Tensor:
    if dtype not in DTYPES:
        return create_unsupported_tensor(dtype)
    if offset is None:
        return UnreadableTensor("is chunked, compressed or in another file; save the weights with Keras")
    return Stored(dtype, shape, region, offset)


def build_file(tensors: Mapping[str, Tensor], groups: Groups) -> list[Segment]:
    """h5py writes a sparse file with holes for the values. The bytes between the holes are kept."""
    import h5py

    with translate_disk_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as sparse_file:
        with h5py.File(sparse_file, "w") as root:
            for path, attributes in groups.items():
                root.require_group(path).attrs.update(attributes)
            by_offset = {_allocate_dataset(root, name, tensor): tensor for name, tensor in tensors.items()}
        sparse_file.seek(0)
        segments: list[Segment] = []
        for offset in sorted(filter(None, by_offset)):
            segments += [sparse_file.read(offset - sparse_file.tell()), by_offset[offset]]
            sparse_file.seek(offset + by_offset[offset].nbytes)
        return [*segments, sparse_file.read()]


def _allocate_dataset(root: Any, path: str, tensor: Tensor) -> int | None:
    """Return the offset of the new dataset's values, or None if it is empty."""
    import h5py

    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    is_opaque = tensor.dtype == "bfloat16"
    datatype = h5py.h5t.py_create(np.dtype("V2") if is_opaque else STORAGE_DTYPES[tensor.dtype], logical=True)
    parent, _, name = path.rpartition("/")
    group, dataspace = root.require_group(parent or "/"), h5py.h5s.create_simple(tensor.shape)
    dataset = h5py.h5d.create(group.id, name.encode(), datatype, dataspace, dcpl=properties)
    if is_opaque:
        group[name].attrs["dtype"] = "bfloat16"
    return dataset.get_offset() if tensor.size else None


class _IndexerProcess:
    """The child process that lists HDF5 files. One child serves consecutive files, and ends when idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Any = None
        self._idle_timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, self.close)

    def list_file(self, region: Region) -> Any:
        """Return the attributes of each group, and the dtype, shape and offset of each dataset, by path."""
        with self._lock:
            self._idle_timer.cancel()
            try:
                listing = self._request_listing(region)
            except BaseException:
                self._kill_child()
                raise
            self._idle_timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, self.close)
            self._idle_timer.daemon = True
            self._idle_timer.start()
            return listing

    def close(self) -> None:
        with self._lock:
            self._kill_child()

    def _request_listing(self, region: Region) -> Any:
        if self._child is None:
            self._start_child(region.file.label)
        kind, value = self._exchange_message(region.size)
        while kind == "read":
            kind, value = self._exchange_message(region.read(*value) if value[1] > 0 else b"")
        if kind != "listed":
            raise ValueError(value)
        return value

    def _start_child(self, label: str) -> None:
        # The child must find the same h5py. Threads for linear algebra would only exhaust its memory limit.
        variables = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        try:
            self._child = subprocess.Popen(
                [sys.executable, _INDEXER_SCRIPT], env=os.environ | variables, **pipes
            )
            pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise FormatError(
                f"Reading {label} needs a child process, but '{sys.executable} {_INDEXER_SCRIPT}' fails.",
                code="subprocess_failed",
                path=label,
            ) from None

    def _exchange_message(self, message: Any) -> Any:
        try:
            self._child.stdin.write(pickle.dumps(message))
            self._child.stdin.flush()
            return pickle.load(self._child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            return "failed", "the HDF5 library hangs or crashes on it"

    def _kill_child(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with suppress(OSError), child:
                child.kill()


_INDEXER = _IndexerProcess()
atexit.register(_INDEXER.close)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _IndexerProcess.__init__(_INDEXER))
