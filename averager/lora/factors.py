"""The concatenated factors of all inputs, and lazy tensors that are linear combinations of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from averager.dtypes import STORAGE_DTYPES
from averager.engine.arithmetic import decode_floats, encode_floats
from averager.errors import NumericError, Suggestion
from averager.storage.files import ReadBatch, Region
from averager.tensors.geometry import Shape, TensorPart, create_full_box, get_box_shape
from averager.tensors.lazy import Array, Tensor

_BLOCK_ELEMENTS = 1 << 19  # of a stack, in memory at once
# Every part of a new factor reads all ranks of all inputs, so small factors are not split.
_MIN_SPLIT_BYTES = 4 << 20


@dataclass(frozen=True)
class FactorStack:
    """One factor of each input, viewed as an array of shape (experts, rows, sum of the ranks)."""

    tensors: Sequence[Tensor]
    rank_axis: int  # 0 or 1; a bias has no axis 1 and counts as rank 1
    experts: int = 1

    @property
    def ranks(self) -> list[int]:
        return [(*tensor.shape, 1)[self.rank_axis] // self.experts for tensor in self.tensors]

    @property
    def feature_axis(self) -> int:
        return 1 - self.rank_axis

    def get_shape(self, rank: int) -> Shape:
        """Return the stored shape of a factor of this rank."""
        shape = self.tensors[-1].shape
        return tuple(rank * self.experts if axis == self.rank_axis else n for axis, n in enumerate(shape))

    def iter_blocks(self, batch: ReadBatch, span: slice | None = None) -> Iterator[Array]:
        """Yield `span` of the feature axis, or all of it, in blocks of float64."""
        length = self.tensors[0].shape[self.feature_axis]
        start, stop, _ = (span or slice(None)).indices(length)
        step = max(_BLOCK_ELEMENTS * length // sum(tensor.size for tensor in self.tensors), 1)
        for first in range(start, stop, step):
            rows = slice(first, min(first + step, stop))
            arrays = [
                tensor.request_array(
                    replace_axis(create_full_box(tensor.shape), self.feature_axis, rows), batch
                )
                for tensor in self.tensors
            ]
            batch.flush()
            values = [
                self._split_experts(decode_floats(array, tensor.dtype))
                for array, tensor in zip(arrays, self.tensors, strict=True)
            ]
            yield np.concatenate(values, axis=2, dtype=np.float64)

    def _split_experts(self, stored: Array) -> Array:
        if self.rank_axis == 0:
            return stored.reshape(self.experts, len(stored) // self.experts, -1).swapaxes(1, 2)
        return stored.reshape(len(stored), -1, self.experts).transpose(2, 0, 1)

    def to_stored_layout(self, values: Array) -> Array:
        """Invert the view for a block of any rank."""
        ordered = values.swapaxes(1, 2) if self.rank_axis == 0 else values.transpose(1, 2, 0)
        return ordered.reshape(replace_axis(self.get_shape(values.shape[2]), self.feature_axis, -1))


def replace_axis(items: tuple[Any, ...], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


class CombinedFactor(Tensor):
    """A stack times a small matrix, rounded once. A callable `matrix` is evaluated on each read."""

    __slots__ = ("matrix", "name", "stack")

    def __init__(
        self, name: str, stack: FactorStack, rank: int, dtype: str, matrix: Array | Callable[[], Array]
    ) -> None:
        super().__init__(dtype, stack.get_shape(rank), stack.tensors[-1].origin)
        self.name, self.stack, self.matrix = name, stack, matrix

    @property
    def is_splittable(self) -> bool:  # type: ignore[override]
        return self.nbytes > _MIN_SPLIT_BYTES

    def is_stored_in(self, region: Region) -> bool:
        return any(tensor.is_stored_in(region) for tensor in self.stack.tensors)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        box, stack, matrix = part.box or create_full_box(self.shape), self.stack, self._get_matrix()
        block_box = replace_axis(box, stack.feature_axis, slice(None))
        if stack.experts == 1 and stack.rank_axis == 0:  # compute only the requested ranks
            matrix, block_box = matrix[..., box[0]], replace_axis(block_box, 0, slice(None))
        result, offset = np.ndarray(get_box_shape(box), STORAGE_DTYPES[self.dtype], out), 0
        for block in stack.iter_blocks(batch, box[stack.feature_axis]):
            values = np.ascontiguousarray(stack.to_stored_layout(block @ matrix)[block_box])
            span = slice(offset, offset + values.shape[stack.feature_axis])
            destination = result[replace_axis((slice(None),), stack.feature_axis, span)]
            with np.errstate(all="ignore"):
                if not encode_floats(values, self.dtype, destination):
                    raise NumericError(
                        f"Tensor {self.name!r} overflows {self.dtype}.",
                        code="overflow",
                        suggestions=[Suggestion("store it in a wider dtype", dtype="float64")],
                        tensor=self.name,
                    )
            offset = span.stop

    def _get_matrix(self) -> Array:
        return self.matrix() if callable(self.matrix) else self.matrix

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Workers with different LAPACK builds could choose different signs for the two factors of a module.
        matrix = self._get_matrix()
        return CombinedFactor, (self.name, self.stack, matrix.shape[-1], self.dtype, matrix)
