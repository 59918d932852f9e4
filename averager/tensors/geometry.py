"""Shapes, strides and boxes. A box is a rectangular part of a tensor: one slice for each axis."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

type Shape = tuple[int, ...]
type Box = tuple[slice, ...]


class TensorPart(NamedTuple):
    """`size` elements of a tensor: those in `box`, or else consecutive ones from the flat index `start`."""

    start: int
    size: int
    box: Box | None = None


def compute_c_strides(shape: Shape) -> Shape:
    """Return the strides of a C-ordered tensor, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def permute_items[T](items: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[index] for index in order)


def invert_permutation(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def create_full_box(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def get_box_shape(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def create_box_part(shape: Shape, box: Box) -> TensorPart:
    start = sum(side.start * stride for side, stride in zip(box, compute_c_strides(shape), strict=True))
    return TensorPart(start, math.prod(get_box_shape(box)), box)


def is_contiguous_box(shape: Shape, box: Box) -> bool:
    """Return whether the elements of `box` are consecutive in C order."""
    box_shape = get_box_shape(box)
    first_axis = next((axis for axis, size in enumerate(box_shape) if size > 1), len(box_shape))
    return box_shape[first_axis + 1 :] == shape[first_axis + 1 :]


def list_run_starts(shape: Shape, part: TensorPart) -> list[int]:
    """Return the flat index of each run of consecutive elements in `part`. All runs have equal length."""
    starts = [part.start]
    if part.box is None or is_contiguous_box(shape, part.box):
        return starts
    box_shape = get_box_shape(part.box)
    last_partial_axis = max(axis for axis, size in enumerate(box_shape) if size != shape[axis])
    for size, stride in zip(box_shape[:last_partial_axis], compute_c_strides(shape), strict=False):
        starts = [start + index * stride for start in starts for index in range(size)]
    return starts


def split_into_boxes(
    shape: Shape, limit: int, stride_counts: Mapping[Shape, int] | None = None
) -> Iterator[Box]:
    """Cover `shape` with boxes of at most `limit` elements, which by default are contiguous in C order.

    `stride_counts` has the number of tensors with each set of strides. Each split is along the axis that
    leaves those tensors the fewest runs to read and write.
    """

    def count_runs(box_shape: Shape, axis: int) -> float:
        halved = (*box_shape[:axis], box_shape[axis] // 2, *box_shape[axis + 1 :])
        counts = (stride_counts or {}).items()
        return sum(count / _count_contiguous_elements(halved, strides) for strides, count in counts)

    pending = [create_full_box(shape)]
    while pending:
        box = pending.pop()
        box_shape = get_box_shape(box)
        if math.prod(box_shape) <= limit:
            yield box
            continue
        _, axis = min((count_runs(box_shape, axis), axis) for axis, size in enumerate(box_shape) if size > 1)
        middle = box[axis].start + box_shape[axis] // 2
        for side in (slice(middle, box[axis].stop), slice(box[axis].start, middle)):
            pending.append((*box[:axis], side, *box[axis + 1 :]))


def _count_contiguous_elements(box_shape: Shape, strides: Shape) -> int:
    """Return the length of each run of a box in a tensor with `strides`."""
    length = 1
    for stride, size in sorted(zip(strides, box_shape, strict=True)):
        length *= size if stride == length else 1
    return length
