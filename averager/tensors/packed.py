"""A compact index for checkpoints with very many tensors, which creates each `Stored` object on access."""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from averager.storage.files import File, Region
from averager.tensors.lazy import Stored, Tensor

_FIELD_COUNT = 6  # prototype index, file index, region start, region size, region CRC and offset


class PackedTensors(Mapping[str, Tensor]):
    """A state dict in a tenth of the memory. Tensors that differ only in location share a prototype."""

    def __init__(self, indexes: dict[str, int], tensors: Iterable[Stored]) -> None:
        prototypes: dict[Hashable, tuple[int, Stored]] = {}
        files: dict[File, int] = {}
        self._indexes, self._fields = indexes, array("q")
        for tensor in tensors:
            key = tensor.dtype, tensor.shape, tensor.strides, tensor.origin
            prototype_index, _ = prototypes.setdefault(key, (len(prototypes), tensor))
            file, *byte_range = tensor.region
            self._fields.extend(
                [prototype_index, files.setdefault(file, len(files)), *byte_range, tensor.offset]
            )
        self._prototypes, self._files = [tensor for _, tensor in prototypes.values()], list(files)

    def __getitem__(self, name: str) -> Tensor:
        first = _FIELD_COUNT * self._indexes[name]
        prototype_index, file_index, start, size, crc, offset = self._fields[first : first + _FIELD_COUNT]
        tensor = self._prototypes[prototype_index].with_region(
            Region(self._files[file_index], start, size, crc)
        )
        tensor.offset = offset
        return tensor

    def get_prototype(self, name: str) -> Tensor:
        return self._prototypes[self._fields[_FIELD_COUNT * self._indexes[name]]]

    def __contains__(self, name: object) -> bool:
        return name in self._indexes

    def keys(self) -> Any:
        return self._indexes.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._indexes)

    def __len__(self) -> int:
        return len(self._indexes)


class TensorPacker:
    """Packs state dicts. Those with the same tensor names share one index of the names."""

    def __init__(self) -> None:
        self._indexes: dict[tuple[str, ...], dict[str, int]] = {}

    def __call__(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        packable = [t for t in tensors.values() if type(t) is Stored and isinstance(t.origin, str | None)]
        if len(packable) < len(tensors):
            return tensors
        names = tuple(tensors)
        if names not in self._indexes:
            self._indexes[names] = {name: index for index, name in enumerate(names)}
        return PackedTensors(self._indexes[names], packable)


class TensorColumn(Sequence[Tensor]):
    """The tensor with one name in each of several state dicts, in less memory than a list takes."""

    __slots__ = ("_name", "_state_dicts")

    def __init__(self, state_dicts: Sequence[Mapping[str, Tensor]], name: str) -> None:
        self._state_dicts, self._name = state_dicts, name

    def get_prototypes(self) -> list[Tensor]:
        name = self._name
        return [
            each.get_prototype(name) if type(each) is PackedTensors else each[name]
            for each in self._state_dicts
        ]

    def __getitem__(self, index: Any) -> Any:
        return self._state_dicts[index][self._name]

    def __iter__(self) -> Iterator[Tensor]:
        return (tensors[self._name] for tensors in self._state_dicts)

    def __len__(self) -> int:
        return len(self._state_dicts)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return list, (list(self),)  # a worker does not need the other tensors


def get_prototypes(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return tensors with the same dtypes, shapes and strides, without unpacking any."""
    return tensors.get_prototypes() if type(tensors) is TensorColumn else tensors
