"""Lazy slices of tensors and of their averages, so that a rank reads only its shard."""

from collections.abc import Hashable

from averager.engine.operations import AveragedTensor
from averager.storage.files import ReadBatch, Region
from averager.tensors.geometry import Box, TensorPart, create_box_part, create_full_box, get_box_shape
from averager.tensors.lazy import Tensor


def slice_tensor(tensor: Tensor, box: Box) -> Tensor:
    if isinstance(tensor, AveragedTensor):
        inputs = [_SlicedTensor(each, box) for each in tensor.inputs]
        return AveragedTensor(tensor.name, inputs, tensor.operation, None, (tensor.identity, box))
    return _SlicedTensor(tensor, box)


class _SlicedTensor(Tensor):
    __slots__ = ("box", "is_splittable", "whole")

    def __init__(self, whole: Tensor, box: Box) -> None:
        super().__init__(whole.dtype, get_box_shape(box))
        self.whole, self.box, self.is_splittable = whole, box, whole.is_splittable

    @property
    def identity(self) -> Hashable:
        return self.whole.identity, self.box

    def is_stored_in(self, region: Region) -> bool:
        return self.whole.is_stored_in(region)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        sides = zip(self.box, part.box or create_full_box(self.shape), strict=True)
        box = tuple(slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in sides)
        self.whole.read(create_box_part(self.whole.shape, box), out, batch)
