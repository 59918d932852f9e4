"""Splits a job into work units.

Units are independent, picklable and idempotent.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from averager.engine.tasks import TaskGroup
from averager.storage.files import Region
from averager.tensors.geometry import (
    TensorPart,
    compute_c_strides,
    create_box_part,
    create_full_box,
    split_into_boxes,
)
from averager.tensors.lazy import Tensor
from averager.tensors.packed import get_prototypes

_READ_OVERHEAD_BYTES = 4096  # twice the size of the Python objects for one read
_MAX_READS_PER_BATCH = 1 << 16  # limits the size of a task of very small tensors


class Chunk(NamedTuple):
    """The same part of every tensor in a group."""

    group: TaskGroup
    part: TensorPart


type WorkUnit = list[Chunk]


def split_into_units(groups: Iterable[TaskGroup], unit_bytes: int, max_unit_bytes: int) -> Iterator[WorkUnit]:
    """Split large tensors and combine small ones into units that need about `unit_bytes` of buffer.

    A strided tensor gets up to `max_unit_bytes`, because it needs one system call for each row of a box.
    """
    unit: WorkUnit = []
    used_bytes = 0
    for group in groups:
        schedule = group.schedule
        for part in _split_group(group, unit_bytes, max_unit_bytes):
            chunk_bytes = part.size * schedule.buffer_itemsize + schedule.read_count * _READ_OVERHEAD_BYTES
            if unit and used_bytes + chunk_bytes > unit_bytes:
                yield unit
                unit, used_bytes = [], 0
            unit.append(Chunk(group, part))
            used_bytes += chunk_bytes
    if unit:
        yield unit


def _split_group(group: TaskGroup, unit_bytes: int, max_unit_bytes: int) -> Iterable[TensorPart]:
    size, shape = group.tasks[0].tensor.size, group.tasks[0].tensor.shape
    if not size:
        return []
    inputs = [tensor for task in group.tasks for tensor in get_prototypes(task.inputs)]
    limit = unit_bytes // group.schedule.buffer_itemsize
    limit = limit - limit % 1024 or max(limit, 1)
    if all(tensor.is_contiguous for tensor in inputs):
        return (TensorPart(start, min(limit, size - start)) for start in range(0, size, limit))
    if not all(tensor.is_splittable for tensor in inputs):
        return [TensorPart(0, size, create_full_box(shape))]
    c_strides = compute_c_strides(shape)
    stride_counts = Counter(tensor.strides or c_strides for tensor in inputs)
    if any(tensor.strides for tensor in inputs):
        stride_counts[c_strides] += len(group.tasks)  # the outputs
        limit = max(max_unit_bytes // group.schedule.buffer_itemsize, 1)
    return (create_box_part(shape, box) for box in split_into_boxes(shape, limit, stride_counts))


def count_input_bytes(unit: WorkUnit) -> int:
    return sum(part.size * group.schedule.input_itemsize for group, part in unit)


def batch_units(units: Iterable[WorkUnit], batch_bytes: float) -> Iterator[list[WorkUnit]]:
    """Yield lists of consecutive units. A list ends once its units read at least `batch_bytes`."""
    batch: list[WorkUnit] = []
    input_bytes = read_count = 0
    for unit in units:
        batch.append(unit)
        input_bytes += count_input_bytes(unit)
        read_count += sum(group.schedule.read_count for group, _ in unit)
        if input_bytes >= batch_bytes or read_count >= _MAX_READS_PER_BATCH:
            yield batch
            batch, input_bytes, read_count = [], 0, 0
    if batch:
        yield batch


def iter_group_inputs(group: TaskGroup) -> Iterator[Tensor]:
    """Yield each input that the group reads, once."""
    for stage in group.schedule.stages:
        for task_index, input_index, _ in stage.reads:
            yield group.tasks[task_index].inputs[input_index]


def iter_input_ranges(units: Iterable[WorkUnit]) -> Iterator[Region]:
    """Yield the byte ranges that the units will read, in the order in which each file is read."""
    for unit in units:
        ranges = (tensor.get_byte_range(part) for group, part in unit for tensor in iter_group_inputs(group))
        yield from sorted(filter(None, ranges), key=lambda region: region.start)
