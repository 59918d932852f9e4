"""A lazy tensor that is computed from another when it is read."""

from collections.abc import Hashable

import numpy as np

from averager.dtypes import COMPLEX_COMPONENT_DTYPES, FLOAT_FORMATS, STORAGE_DTYPES
from averager.storage.files import ReadBatch, Region
from averager.tensors.geometry import TensorPart
from averager.tensors.lazy import Tensor


class TransformedTensor(Tensor):
    """A tensor that is stored big-endian, or with a pending negation or conjugation."""

    __slots__ = ("conjugate", "inner", "is_contiguous", "negate", "strides", "swap")

    def __init__(self, inner: Tensor, swap: bool, negate: bool = False, conjugate: bool = False) -> None:
        super().__init__(inner.dtype, inner.shape, inner.origin)
        self.inner, self.swap, self.negate, self.conjugate = inner, swap, negate, conjugate
        self.is_contiguous, self.strides = inner.is_contiguous, inner.strides

    @property
    def identity(self) -> Hashable:
        return self.inner.identity, self.negate, self.conjugate

    def is_stored_in(self, region: Region) -> bool:
        return self.inner.is_stored_in(region)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        self.inner.read(part, out, batch)
        batch.flush()
        values = np.frombuffer(out, STORAGE_DTYPES[self.dtype])
        if self.swap:
            values.byteswap(inplace=True)
        if self.conjugate and self.dtype in COMPLEX_COMPONENT_DTYPES:
            np.conjugate(values, out=values)
        if self.negate and self.dtype in FLOAT_FORMATS:
            values.view(np.uint8)[values.itemsize - 1 :: values.itemsize] ^= 0x80
        elif self.negate:
            np.negative(values, out=values)
