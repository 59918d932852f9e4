"""Runs one work unit: reads a chunk of every input, merges the chunks, and writes the results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from averager.dtypes import STORAGE_DTYPES
from averager.engine.kernel_loader import Kernel
from averager.engine.tasks import Computation, RowRead, TensorTask
from averager.engine.work_units import WorkUnit, iter_input_ranges
from averager.errors import NumericError
from averager.storage.descriptors import OutputWriter
from averager.storage.files import ChunkChecksum, File, ReadBatch
from averager.tensors.geometry import TensorPart, list_run_starts
from averager.tensors.lazy import Array, InMemoryTensor, as_bytes

if TYPE_CHECKING:
    from averager.storage.remote.objects import RangePrefetcher

_MAX_POOLED_ELEMENTS = 1 << 14  # smaller chunks with the same schedule share their kernel calls
_CACHE_LINE_BYTES = 64
# glibc keeps freed blocks of up to 32 MiB in per-thread heaps, where they would accumulate over many jobs.
# A larger block is returned to the system, and its untouched pages use no memory.
_MIN_ARENA_BYTES = 33 << 20

type TaskPosition = tuple[int, int]  # the index of a chunk in its unit, and of a task in the chunk's group


class UnitReport(NamedTuple):
    """The result of a unit. It contains no tensor data."""

    input_checksums: list[ChunkChecksum]
    crc_terms: dict[TaskPosition, int]  # the CRC of a task is the XOR of its terms from all units
    differing_tasks: list[TaskPosition]


class _PoolMember(NamedTuple):
    chunk_index: int
    tasks: Sequence[TensorTask]
    part: TensorPart
    row_slice: slice


class _Pool:
    """Chunks with the same schedule, which are concatenated in each row and merged in one call."""

    def __init__(self, unit: WorkUnit, chunk_indexes: Sequence[int]) -> None:
        self.schedule = unit[chunk_indexes[0]].group.schedule
        self.members: list[_PoolMember] = []
        self.size = 0
        for index in chunk_indexes:
            group, part = unit[index]
            self.members.append(
                _PoolMember(index, group.tasks, part, slice(self.size, self.size + part.size))
            )
            self.size += part.size
        # Whether arrays in memory can be read and written in place.
        self.allows_views = len(self.members) == 1 and self.members[0].part.box is None
        self.row_buffers: list[Array] = []
        self.result_buffer: Array
        self.rows: dict[int, Array] = {}  # each is its buffer, or a view of an input


class Worker:
    """Runs units one after another, in one reused buffer."""

    def __init__(self, descriptors: Mapping[File, int], writer: OutputWriter, kernel: Kernel | None) -> None:
        self._descriptors, self._writer, self._kernel = descriptors, writer, kernel
        self._arena = np.empty(0, np.uint8)
        self._arena_offset = 0
        self._prefetcher: RangePrefetcher | None = None

    @contextmanager
    def prefetch_ranges(self, units: Iterable[WorkUnit], connection_count: int) -> Iterator[None]:
        """Stream the remote inputs of `units` over up to `connection_count` long requests."""
        if not connection_count:
            yield
            return
        from averager.storage.remote.objects import RangePrefetcher

        with closing(RangePrefetcher(iter_input_ranges(units), connection_count)) as self._prefetcher:
            yield

    def run_unit(self, unit: WorkUnit) -> UnitReport:
        batch = ReadBatch(self._descriptors, self._prefetcher)
        report = UnitReport(batch.checksums, {}, [])
        pools = _pool_chunks(unit)
        self._allocate_buffers(pools)
        for index in range(max(len(pool.schedule.stages) for pool in pools)):
            stages = [(pool, stage) for pool in pools for stage in pool.schedule.stages[index : index + 1]]
            for pool, stage in stages:
                for read in stage.reads:
                    pool.rows[read.row_index] = _request_row(pool, read, batch)
            batch.flush()
            for pool, stage in stages:
                for computation in stage.computations:
                    self._run_computation(pool, computation, report)
        return report

    def _allocate_buffers(self, pools: Sequence[_Pool]) -> None:
        required_bytes = _CACHE_LINE_BYTES
        for pool in pools:
            padding = 2 * _CACHE_LINE_BYTES * (len(pool.schedule.row_dtypes) + 1)
            required_bytes += pool.size * pool.schedule.buffer_itemsize + padding
        if self._arena.size < required_bytes:
            self._arena = np.empty(max(required_bytes + required_bytes // 8, _MIN_ARENA_BYTES), np.uint8)
        self._arena_offset = -self._arena.ctypes.data % _CACHE_LINE_BYTES
        for pool in pools:
            pool.row_buffers = [self._allocate_array(pool.size, dtype) for dtype in pool.schedule.row_dtypes]
            pool.result_buffer = self._allocate_array(pool.size * pool.schedule.output_itemsize, "uint8")

    def _allocate_array(self, size: int, dtype: str) -> Array:
        array = np.ndarray(size, STORAGE_DTYPES[dtype], self._arena, self._arena_offset)
        # Advance by an odd number of cache lines, or all rows would map to the same cache sets.
        self._arena_offset += (-(-array.nbytes // _CACHE_LINE_BYTES) | 1) * _CACHE_LINE_BYTES
        return array

    def _run_computation(self, pool: _Pool, computation: Computation, report: UnitReport) -> None:
        task_index, rows = computation.task_index, [pool.rows[index] for index in computation.row_indexes]
        first_task = pool.members[0].tasks[task_index]
        if first_task.operation is None:
            result = rows[0]
        elif pool.allows_views and not isinstance(first_task.destination, str):
            result = _get_destination_view(first_task, pool.members[0].part)
            self._merge_rows(pool, task_index, rows, result, report)
            return
        else:
            result = np.ndarray(pool.size, STORAGE_DTYPES[first_task.tensor.dtype], pool.result_buffer)
            self._merge_rows(pool, task_index, rows, result, report)
        for chunk_index, tasks, part, row_slice in pool.members:
            if crc_term := self._write_part(tasks[task_index], part, result[row_slice]):
                report.crc_terms[chunk_index, task_index] = crc_term

    def _merge_rows(
        self, pool: _Pool, task_index: int, rows: Sequence[Array], result: Array, report: UnitReport
    ) -> None:
        first_task = pool.members[0].tasks[task_index]
        operation = first_task.operation
        assert operation is not None
        try:
            if not operation.apply(rows, result, first_task.name, self._kernel):
                return
        except NumericError:
            if len(pool.members) == 1:
                raise
        # Merge each member separately, to find the tensors that fail or differ.
        for chunk_index, tasks, _, row_slice in pool.members:
            if operation.apply([row[row_slice] for row in rows], result[row_slice], tasks[task_index].name):
                report.differing_tasks.append((chunk_index, task_index))

    def _write_part(self, task: TensorTask, part: TensorPart, values: Array) -> int:
        """Write `values` to the task's destination. Return their term of its CRC, if it needs one."""
        if not isinstance(task.destination, str):
            view = _get_destination_view(task, part)
            view[...] = values.reshape(view.shape)
            return 0
        starts, data, crc_term = list_run_starts(task.tensor.shape, part), as_bytes(values), 0
        run_bytes = len(data) // len(starts)
        for index, start in enumerate(starts):
            run, offset = data[index * run_bytes : (index + 1) * run_bytes], start * values.itemsize
            self._writer.write(task.destination, run, task.offset + offset)
            if task.needs_crc:
                crc_term ^= crc32_combine(crc32(run), 0, task.tensor.nbytes - offset - run_bytes)
        return crc_term


def _pool_chunks(unit: WorkUnit) -> list[_Pool]:
    pools: dict[object, list[int]] = {}
    for index, (group, part) in enumerate(unit):
        pools.setdefault(group.schedule if part.size < _MAX_POOLED_ELEMENTS else index, []).append(index)
    return [_Pool(unit, chunk_indexes) for chunk_indexes in pools.values()]


def _request_row(pool: _Pool, read: RowRead, batch: ReadBatch) -> Array:
    """Return the row for one input of every member. It contains their values once `batch` is flushed."""
    task_index, input_index, row_index = read
    row = pool.row_buffers[row_index]
    data, itemsize = row.data.cast("B"), row.itemsize
    for _, tasks, part, row_slice in pool.members:
        tensor = tasks[task_index].inputs[input_index]
        if type(tensor) is not InMemoryTensor or part.box is not None:
            tensor.read(part, data[row_slice.start * itemsize : row_slice.stop * itemsize], batch)
        elif pool.allows_views:
            return tensor.get_view(part)
        else:
            row[row_slice] = tensor.get_view(part)
    return row


def _get_destination_view(task: TensorTask, part: TensorPart) -> Array:
    assert not isinstance(task.destination, str)
    if part.box:
        return task.destination[part.box]
    return task.destination.reshape(-1)[part.start : part.start + part.size]
