"""Lazy tensors: a dtype, a shape, and a way to read any part as C-ordered little-endian bytes."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from averager.dtypes import ITEMSIZES, STORAGE_DTYPES, get_numpy_dtype
from averager.errors import FormatError
from averager.storage.files import BLOCK_BYTES, ChunkChecksum, ReadBatch, Region
from averager.tensors.geometry import (
    Box,
    Shape,
    TensorPart,
    compute_c_strides,
    create_box_part,
    create_full_box,
    get_box_shape,
    is_contiguous_box,
    permute_items,
    split_into_boxes,
)

type Array = NDArray[Any]

_MAX_DIMENSIONS = 32
_TILE_BYTES = 1 << 18
_MAX_BROADCAST_ELEMENTS = 1 << 30  # with a stride of 0, a few stored bytes can describe any size
_NUMPY_DTYPE_NAMES = {dtype: name for name, dtype in STORAGE_DTYPES.items() if dtype.name == name}


class Tensor:
    """A dtype and a shape, with values that are read on demand. The base class of all lazy tensors.

    Args:
        dtype: The name of the dtype, such as "bfloat16".
        shape: The size of each axis.
        origin: A backend's description of how the tensor was saved. Its average has the same `origin`.

    Example:
        >>> from averager.formats import Tensor
        >>> tensor = Tensor("bfloat16", (2, 3))
        >>> tensor.size, tensor.nbytes
        (6, 12)
    """

    __slots__ = ("dtype", "origin", "shape")

    is_contiguous = False  # whether `read` accepts a part without a box
    is_splittable = True  # whether reading a part is cheaper than reading the whole tensor
    strides: Shape | None = None  # in elements; None is C order

    def __init__(self, dtype: str, shape: Shape, origin: Any = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.origin = origin

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEMSIZES[self.dtype]

    @property
    def identity(self) -> Hashable:
        """A key that is equal for the tied tensors of one checkpoint."""
        return id(self)

    @property
    def source_key(self) -> Hashable:
        """A key that is equal only for tensors that read the same bytes, whatever their checkpoints."""
        return self

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        """Request `part`, so that `out` contains it once `batch` is flushed."""
        raise NotImplementedError

    def is_stored_in(self, region: Region) -> bool:
        return False

    def get_byte_range(self, part: TensorPart) -> Region | None:
        """Return the byte range of `part`, if that is known and contiguous."""
        return None

    def to_storage_order(self) -> tuple["Tensor", Shape | None]:
        """Return a contiguous view of a transposed or channels-last tensor, and the order of its axes.

        Any other tensor is returned unchanged, with None.
        """
        if self.strides is None:
            return self, None
        order = tuple(sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True))
        permuted = self.permute_axes(order)
        return (permuted, order) if permuted and permuted.is_contiguous else (self, None)

    def permute_axes(self, order: Shape) -> "Tensor | None":
        return None

    def read_array(self, box: Box | None = None, batch: ReadBatch | None = None) -> Array:
        """Read `box`, or the whole tensor, as an array of its dtype in `STORAGE_DTYPES`."""
        batch = batch or ReadBatch()
        array = self.request_array(box, batch)
        batch.flush()
        return array

    def request_array(self, box: Box | None, batch: ReadBatch) -> Array:
        """Like `read_array`, but the array contains the values only once `batch` is flushed."""
        box = create_full_box(self.shape) if box is None else box
        array = np.empty(get_box_shape(box), STORAGE_DTYPES[self.dtype])
        if array.size:
            self.read(create_box_part(self.shape, box), as_bytes(array), batch)
        return array

    def to_numpy(self) -> Array:
        return self.read_array().view(get_numpy_dtype(self.dtype))

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self


class UnreadableTensor(Tensor):
    """A tensor whose values cannot be read. It is an error only in a job that needs them.

    `problem` completes the sentence "Tensor NAME in PATH ...".
    """

    __slots__ = ("problem",)

    def __init__(self, problem: str, origin: Any = None) -> None:
        super().__init__("unreadable", (), origin)
        self.problem = problem


class InMemoryTensor(Tensor):
    """A view of a numpy array. `tie_key` identifies the original of a copy from a device."""

    __slots__ = ("array", "is_contiguous", "strides", "tie_key")

    def __init__(self, array: Array, dtype: str, origin: Any = None, tie_key: Hashable = None) -> None:
        self.dtype, self.shape, self.origin, flags = dtype, array.shape, origin, array.flags
        self.array = array if array.dtype is STORAGE_DTYPES[dtype] else array.view(STORAGE_DTYPES[dtype])
        self.is_contiguous = flags.c_contiguous and flags.aligned
        self.strides = (
            None if self.is_contiguous else tuple(abs(step) // array.itemsize for step in array.strides)
        )
        self.tie_key = tie_key

    @property
    def identity(self) -> Hashable:
        return self.tie_key or self.array.ctypes.data, self.shape, self.array.strides, self.dtype

    @property
    def source_key(self) -> Hashable:
        return self.array.ctypes.data, self.shape, self.array.strides, self.dtype

    def permute_axes(self, order: Shape) -> Tensor:
        return InMemoryTensor(self.array.transpose(order), self.dtype)

    def get_view(self, part: TensorPart) -> Array:
        if part.box is None:
            return self.array.ravel()[part.start : part.start + part.size]
        return self.read_array(part.box)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        view = self.get_view(part)
        np.ndarray(view.shape, view.dtype, out)[...] = view

    def read_array(self, box: Box | None = None, batch: ReadBatch | None = None) -> Array:
        index: Any = (*(box or ()), ...)  # the ellipsis keeps a 0-d array from becoming a scalar
        return self.array[index]  # type: ignore[no-any-return]

    def request_array(self, box: Box | None, batch: ReadBatch) -> Array:
        return self.read_array(box)


class Stored(Tensor):
    """A lazy tensor whose little-endian values are stored in a region of a file.

    Args:
        dtype: The name of the dtype, such as "bfloat16".
        shape: The size of each axis.
        region: The byte range that contains the values.
        offset: The offset of the first element in `region`, in bytes.
        strides: The stride of each axis, in elements. The default is C order.
        origin: As for `Tensor`.

    Raises:
        ValueError: If the shape or the strides are invalid, or the tensor exceeds `region`.

    Example:
        >>> import numpy as np
        >>> from averager.formats import Place, Stored
        >>> np.float32([0, 1, 2, 3, 4]).tofile("values.raw")
        >>> Stored("float32", (2, 2), Place("values.raw").region, offset=4).to_numpy().tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """

    __slots__ = ("is_contiguous", "offset", "region", "strides")

    def __init__(
        self,
        dtype: str,
        shape: Sequence[int],
        region: Region,
        offset: int = 0,
        strides: Sequence[int] | None = None,
        origin: Any = None,
    ) -> None:
        self.dtype, self.origin, self.region, self.offset = dtype, origin, region, offset
        self.shape, self.strides, span = _validate_geometry(
            tuple(shape), None if strides is None else tuple(strides)
        )
        self.is_contiguous = self.strides is None
        if span and (type(offset) is not int or not 0 <= offset <= region.size - span * ITEMSIZES[dtype]):
            raise ValueError(
                f"a {dtype} tensor of shape {self.shape} at offset {offset!r} "
                f"exceeds the {region.size:,} stored bytes"
            )

    def with_region(self, region: Region) -> "Stored":
        """Return the same view of another region. The caller must ensure that it is large enough."""
        view = Stored.__new__(Stored)
        view.dtype, view.shape, view.strides, view.offset = self.dtype, self.shape, self.strides, self.offset
        view.origin, view.is_contiguous, view.region = self.origin, self.is_contiguous, region
        return view

    @staticmethod
    def from_region(region: Region) -> "Stored":
        """Return the bytes of `region` as a tensor, to copy them unchanged."""
        return Stored("uint8", (region.size,), region)

    @property
    def identity(self) -> Hashable:
        return self.region, self.offset, self.shape, self.strides, self.dtype

    source_key = identity

    def is_stored_in(self, region: Region) -> bool:
        return self.region == region

    def permute_axes(self, order: Shape) -> Tensor:
        strides = permute_items(self.strides or compute_c_strides(self.shape), order)
        return Stored(self.dtype, permute_items(self.shape, order), self.region, self.offset, strides)

    def _is_contiguous_part(self, part: TensorPart) -> bool:
        return part.box is None or (self.strides is None and is_contiguous_box(self.shape, part.box))

    def get_byte_range(self, part: TensorPart) -> Region | None:
        itemsize = ITEMSIZES[self.dtype]
        if not self._is_contiguous_part(part):
            return None
        return self.region.part(self.offset + part.start * itemsize, part.size * itemsize)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        itemsize = ITEMSIZES[self.dtype]
        if part.box is None or self._is_contiguous_part(part):
            batch.add(self.region, self.offset + part.start * itemsize, out)
            return
        if self.region.crc:  # an empty chunk makes the verifier read the whole region
            batch.checksums.append(ChunkChecksum(self.region, 0, 0, 0))
        strides = [stride * itemsize for stride in self.strides or compute_c_strides(self.shape)]
        offset = self.offset + sum(
            side.start * stride for side, stride in zip(part.box, strides, strict=True)
        )
        self._read_strided(
            offset, strides, np.ndarray(get_box_shape(part.box), STORAGE_DTYPES[self.dtype], out), batch
        )

    def _read_strided(self, offset: int, strides: list[int], out: Array, batch: ReadBatch) -> None:
        """Read each dense run of a strided view into one buffer, and rearrange the values from there."""
        run_bytes, outer_axes = out.itemsize, list[int]()
        for stride, axis in sorted((stride, axis) for axis, stride in enumerate(strides)):
            extended_bytes = run_bytes + stride * (out.shape[axis] - 1)
            is_dense = stride <= 2 * run_bytes or (stride <= 1024 and extended_bytes <= BLOCK_BYTES)
            if out.shape[axis] == 1 or (is_dense and not outer_axes):
                run_bytes = extended_bytes
            else:
                outer_axes.append(axis)
        starts, buffer_strides, buffer_bytes = [offset], list(strides), run_bytes
        for axis in outer_axes:
            starts = [start + index * strides[axis] for index in range(out.shape[axis]) for start in starts]
            buffer_strides[axis], buffer_bytes = buffer_bytes, buffer_bytes * out.shape[axis]
        if buffer_bytes > max(4 * out.nbytes, 2 * BLOCK_BYTES):  # a sparse view: read one half at a time
            axis, middle = outer_axes[-1], out.shape[outer_axes[-1]] // 2
            first_half, second_half = np.split(out, [middle], axis)
            self._read_strided(offset, strides, first_half, batch)
            self._read_strided(offset + middle * strides[axis], strides, second_half, batch)
            return
        buffer = np.empty(buffer_bytes, np.uint8)
        for start, run in zip(starts, buffer.reshape(-1, run_bytes), strict=True):
            batch.add(self.region, start, run.data, checksum=False)
        batch.flush()
        copy_in_tiles(as_strided(buffer.view(out.dtype), out.shape, buffer_strides), out)


def _validate_geometry(shape: Shape, strides: Shape | None) -> tuple[Shape, Shape | None, int]:
    """Return the shape, the strides (None for C order) and the number of stored elements that they span."""
    if not {int}.issuperset(map(type, shape + strides if strides else shape)):
        raise ValueError("the shape or the strides of a tensor are not integers")
    return _compute_geometry(shape, strides)


# A run repeats a few shapes thousands of times. The cache also lets those tensors share one tuple.
@functools.lru_cache(maxsize=4096)
def _compute_geometry(shape: Shape, strides: Shape | None) -> tuple[Shape, Shape | None, int]:
    if len(shape) > _MAX_DIMENSIONS or not all(0 <= value < 2**62 for value in (*shape, *(strides or ()))):
        raise ValueError("the shape or the strides of a tensor are out of range")
    size = math.prod(shape)
    if strides is None or not size:
        return shape, None, size
    axes = list(zip(shape, strides, compute_c_strides(shape), strict=True))
    span = 1 + sum((length - 1) * stride for length, stride, _ in axes)
    if size > max(span, _MAX_BROADCAST_ELEMENTS):
        raise ValueError(f"a tensor of shape {shape} is broadcast from only {span:,} stored elements")
    is_c_order = all(length == 1 or stride == c_stride for length, stride, c_stride in axes)
    return shape, None if is_c_order else strides, span


class TensorSpec(Tensor):
    """The dtype and shape of a model's tensor, without its values."""

    __slots__ = ("tie_key",)

    def __init__(self, dtype: str, shape: Shape, tie_key: Hashable) -> None:
        super().__init__(dtype, shape)
        self.tie_key = tie_key

    @property
    def identity(self) -> Hashable:
        return self.tie_key, self.shape


def from_numpy(array: Array) -> Tensor:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    name = _NUMPY_DTYPE_NAMES.get(array.dtype) or array.dtype.name
    return InMemoryTensor(array, name) if name in ITEMSIZES else create_unsupported_tensor(name)


def create_unsupported_tensor(name: object, origin: Any = None) -> UnreadableTensor:
    return UnreadableTensor(
        f"has dtype {name!r}, which cannot be averaged. Convert it to a float dtype", origin
    )


def require_readable(tensor: Tensor, name: str, label: str) -> None:
    if isinstance(tensor, UnreadableTensor):
        message = f"Tensor {name!r} in {label} {tensor.problem.removesuffix('.')}."
        raise FormatError(message, code="unsupported_tensor", path=label, tensor=name)


def copy_in_tiles(source: Array, target: Array) -> None:
    """Copy between arrays with different axis orders, in tiles of the size of the CPU cache."""
    stride_counts = {tuple(step // array.itemsize for step in array.strides): 1 for array in (source, target)}
    for box in split_into_boxes(source.shape, _TILE_BYTES // source.itemsize, stride_counts):
        target[box] = source[box]


def as_bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
