"""The sharding of a DTensor, as FSDP2 and tensor parallelism create it."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from averager.tensors.geometry import Box


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded if a DTensor exists
    return module is not None and isinstance(value, module.DTensor)


class DTensorSharding:
    """A `Sharding` with the mesh, the placements and the global shape of a DTensor."""

    def __init__(self, tensor: Any) -> None:
        self._dtensor_type: Any = torch.distributed.tensor.DTensor
        self._mesh, self._placements = tensor.device_mesh, tuple(tensor.placements)
        self._shape, self._stride = tensor.shape, tensor.stride()
        self._coordinate = tuple(self._mesh.get_coordinate() or ())

    def _get_key(self) -> tuple[object, ...]:
        return tuple(self._mesh.shape), self._coordinate, self._placements, self._shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DTensorSharding) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __repr__(self) -> str:
        return f"{self._placements} at {self._coordinate} of a mesh of shape {tuple(self._mesh.shape)}"

    @property
    def rank_count(self) -> int:
        return int(self._mesh.size())

    @property
    def is_first_rank(self) -> bool:
        return not any(self._coordinate)

    def get_box(self) -> Box | None:
        from torch.distributed.tensor import Replicate, Shard, _utils

        if any(type(placement) not in (Replicate, Shard) for placement in self._placements):
            return None
        shape, offsets = _utils.compute_local_shape_and_global_offset(
            self._shape, self._mesh, self._placements
        )
        return tuple(slice(offset, offset + size) for offset, size in zip(offsets, shape, strict=True))

    def wrap_shard(self, shard: torch.Tensor) -> Any:
        # The global shape must be given: it cannot be inferred from an uneven shard. `from_local` moves its
        # argument to the mesh's device type, unless that is a meta tensor.
        template = self._dtensor_type.from_local(
            torch.empty_like(shard, device="meta"),
            self._mesh,
            self._placements,
            shape=self._shape,
            stride=self._stride,
        )
        return self._dtensor_type(shard, template._spec, requires_grad=False)

    def select_shard(self, whole: torch.Tensor) -> Any:
        distribute_tensor = torch.distributed.tensor.distribute_tensor
        return distribute_tensor(whole, self._mesh, self._placements, src_data_rank=None).to_local()

    def gather_shards(self, shard: torch.Tensor) -> Any:
        return self.wrap_shard(shard.to(self._mesh.device_type)).full_tensor()

    def gather_objects[T](self, value: T) -> list[T]:
        values = [value]
        for dimension in reversed(range(self._mesh.ndim)):
            gathered: list[Any] = [None] * self._mesh.size(dimension)
            dist.all_gather_object(gathered, values, self._mesh.get_group(dimension))
            values = [each for rank_values in gathered for each in rank_values]
        return values
