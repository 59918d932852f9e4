"""Finds each parameter in ZeRO's float32 partitions, and reads it from the ranks' flat vectors."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from averager.dtypes import ITEMSIZES, get_numpy_dtype
from averager.storage.files import File, ReadBatch, Region
from averager.tensors.geometry import Shape, TensorPart, create_box_part, is_contiguous_box
from averager.tensors.lazy import Stored, Tensor, UnreadableTensor
from averager.tensors.tree import to_builtin_value

from ..torch.reader import parse_shape
from .ranks import RankFiles, State, get_fields

_NO_VALUES = (
    "has no values in any rank's files, as DeepSpeed before 0.9 did not save frozen parameters; "
    "save the checkpoint with stage3_gather_16bit_weights_on_model_save"
)
_FRAGMENT_LOCATION = np.dtype([("start", "u8"), ("crc", "u4")])


def build_state_dict(ranks: RankFiles) -> dict[str, Any]:
    """Return the model's whole state dict. Without optimizer files, it is in the precision of training."""
    model_state = ranks.model_state
    module = dict(get_fields(model_state["module"]))
    if not ranks.is_stage_3 and not (ranks.has_optimizer_files and model_state.get("param_shapes")):
        return module

    partitions, optimizer = ranks.read_partitions()
    groups = get_parameter_groups(model_state)
    if ranks.is_stage_3:
        tensors = _join_frozen_parameters(ranks, len(partitions)) | _split_by_parameter(groups, partitions)
    else:
        tensors = _split_by_group(groups, partitions, optimizer)
    for name in module.keys() & set(to_builtin_value(model_state.get("buffer_names")) or ()):
        is_narrow = module[name].dtype in ("float16", "bfloat16")
        tensors[name] = _Float32View(module[name]) if is_narrow else module[name]
    _add_tied_parameters(tensors, module, get_fields(model_state.get("shared_params")))
    if ranks.is_stage_3:  # the other parameters in `module` are placeholders
        for name in module.keys() - tensors.keys():
            if isinstance(module[name], Tensor) and module[name].size < 2 and "_extra_state" not in name:
                module[name] = UnreadableTensor(_NO_VALUES)
    return module | tensors


def get_parameter_groups(model_state: State) -> list[dict[str, Shape]]:
    """Return the shapes of the trained parameters, for each group of the optimizer."""
    groups = model_state.get("param_shapes")
    return [_parse_shapes(group) for group in (groups if isinstance(groups, list) else [groups])]


def _parse_shapes(group: Any) -> dict[str, Shape]:
    return {name: parse_shape(size) for name, size in get_fields(group).items()}


def _split_by_group(
    groups: Sequence[dict[str, Shape]], partitions: Sequence[Sequence[Tensor]], optimizer: State
) -> dict[str, Tensor]:
    """Stages 1 and 2 concatenate the parameters of a group, and give each rank one range of the result."""
    tensors: dict[str, Tensor] = {}
    paddings = to_builtin_value(optimizer.get("param_alignment_paddings"))
    alignment = 2 * len(partitions)
    for index, group in enumerate(groups):
        vector = _FlatVector([rank_partitions[index] for rank_partitions in partitions])
        group_paddings = to_builtin_value(paddings[index]) if paddings else [0] * len(group)
        offset = 0
        for (name, shape), padding in zip(group.items(), group_paddings, strict=True):
            tensors[name] = PartitionedTensor(shape, [vector], offset)
            offset += tensors[name].size + padding
        if math.ceil(offset / alignment) != math.ceil(vector.size / alignment):
            raise ValueError("its partitions are longer than its parameters")
    return tensors


def _split_by_parameter(
    groups: Sequence[dict[str, Shape]], partitions: Sequence[Sequence[Tensor]]
) -> dict[str, Tensor]:
    """Stage 3 gives each rank an equal share of every parameter."""
    vectors = list(map(_FlatVector, partitions))
    if len({(vector.size, vector.dtype) for vector in vectors}) > 1:
        raise ValueError("the partitions of its ranks differ in length or dtype")
    tensors: dict[str, Tensor] = {}
    offset = 0
    for name, shape in itertools.chain.from_iterable(group.items() for group in groups):
        tensors[name] = tensor = PartitionedTensor(shape, vectors, offset)
        offset += tensor.share_size
    if offset != vectors[0].size:
        raise ValueError("its partitions are longer than its parameters")
    return tensors


def _join_frozen_parameters(ranks: RankFiles, rank_count: int) -> dict[str, Tensor]:
    """Stage 3 keeps each rank's fragment of a frozen parameter in that rank's model file."""
    shapes = _parse_shapes(ranks.model_state.get("frozen_param_shapes"))
    if not shapes:
        return {}
    prototypes = get_fields(ranks.model_state["frozen_param_fragments"])

    def locate_fragments(state: State) -> tuple[File, Any]:
        fragments = get_fields(state["frozen_param_fragments"])
        file = fragments[next(iter(shapes))].region.file
        locations = [_locate_fragment(fragments[name], prototypes[name], file) for name in shapes]
        return file, np.array(locations, _FRAGMENT_LOCATION)

    files, locations = zip(*ranks.map_model_states(rank_count, locate_fragments), strict=True)
    table = np.stack(locations, axis=1)
    return {
        name: PartitionedTensor(shape, _Fragments(prototypes[name], files, table[index]), 0)
        for index, (name, shape) in enumerate(shapes.items())
    }


def _locate_fragment(fragment: Any, prototype: Tensor, file: File) -> tuple[int, int]:
    """Return the start of a fragment's bytes, and their CRC if they are a whole member of the archive."""
    if not isinstance(fragment, Stored) or not fragment.is_contiguous or fragment.region.file is not file:
        raise ValueError("a fragment of a frozen parameter is not stored as a flat vector")
    if (fragment.dtype, fragment.size) != (prototype.dtype, prototype.size):
        raise ValueError("the fragments of a frozen parameter differ in length or dtype")
    region = fragment.region
    return region.start + fragment.offset, region.crc if region.size == fragment.nbytes else 0


def _add_tied_parameters(tensors: dict[str, Tensor], module: dict[str, Any], owners: State) -> None:
    for alias, owner in owners.items():
        if owner in tensors:
            tensors[alias] = tensors[owner]
        elif owner not in module:  # a frozen parameter that was excluded from the checkpoint
            module.pop(alias, None)
    # `shared_params` misses a module that one parent contains twice, and older versions do not have it.
    identities = {name: node.identity for name, node in module.items() if isinstance(node, Tensor)}
    known = {(identities[name], tensors[name]) for name in identities.keys() & tensors.keys()}
    counts = Counter(identity for identity, _ in known)
    by_identity = {identity: tensor for identity, tensor in known if counts[identity] == 1}
    for name, identity in identities.items():
        if name not in tensors and identity in by_identity:
            tensors[name] = by_identity[identity]


class _FlatVector:
    """The concatenation of flat tensors of one dtype."""

    __slots__ = ("_pieces", "_starts", "dtype", "size")

    def __init__(self, pieces: Sequence[Tensor]) -> None:
        if not all(piece.is_contiguous for piece in pieces) or len({piece.dtype for piece in pieces}) != 1:
            raise ValueError("its partitions are not flat vectors of one dtype")
        self._pieces, self.dtype = pieces, pieces[0].dtype
        self._starts = [0, *itertools.accumulate(piece.size for piece in pieces)]
        self.size = self._starts[-1]

    def iter_ranges(self, start: int, size: int) -> Iterator[tuple[Tensor, TensorPart]]:
        index = bisect.bisect_right(self._starts, start) - 1
        while size:
            if count := min(size, self._starts[index + 1] - start):
                yield self._pieces[index], TensorPart(start - self._starts[index], count)
            start, size, index = start + count, size - count, index + 1


class _Fragments:
    """One parameter's fragment on each rank. A table takes a twentieth of the memory of as many tensors."""

    def __init__(self, prototype: Tensor, files: Sequence[File], locations: Any) -> None:
        self._prototype, self._files, self._locations = prototype, files, locations

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, rank: int) -> _FlatVector:
        start, crc = self._locations[rank].item()
        region = Region(self._files[rank], start, self._prototype.nbytes, crc)
        return _FlatVector([Stored(self._prototype.dtype, (self._prototype.size,), region)])


class PartitionedTensor(Tensor):
    """An equal share of each vector in turn, at the same offset in all. The last shares may be padded."""

    __slots__ = ("_offset", "_vectors", "share_size")
    is_contiguous = True

    def __init__(self, shape: Shape, vectors: Sequence[_FlatVector] | _Fragments, offset: int) -> None:
        super().__init__(vectors[0].dtype, shape)
        self._vectors, self._offset = vectors, offset
        self.share_size = -(-self.size // len(vectors))
        if not 0 <= offset <= vectors[0].size - self.share_size:
            raise ValueError("its partitions are shorter than its parameters")

    def is_stored_in(self, region: Region) -> bool:
        return any(piece.is_stored_in(region) for piece, _ in self._iter_ranges(0, self.size))

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        position, itemsize = 0, ITEMSIZES[self.dtype]
        for contiguous_part in _iter_contiguous_parts(self.shape, part):
            for piece, piece_part in self._iter_ranges(contiguous_part.start, contiguous_part.size):
                end = position + piece_part.size * itemsize
                piece.read(piece_part, out[position:end], batch)
                position = end

    def _iter_ranges(self, start: int, size: int) -> Iterator[tuple[Tensor, TensorPart]]:
        while size:
            rank, share_offset = divmod(start, self.share_size)
            count = min(size, self.share_size - share_offset)
            yield from self._vectors[rank].iter_ranges(self._offset + share_offset, count)
            start, size = start + count, size - count


def _iter_contiguous_parts(shape: Shape, part: TensorPart) -> Iterator[TensorPart]:
    box = part.box
    if box is None or is_contiguous_box(shape, box):
        yield part
        return
    axis = next(axis for axis, side in enumerate(box) if side.stop - side.start > 1)
    for index in range(box[axis].start, box[axis].stop):
        row = (*box[:axis], slice(index, index + 1), *box[axis + 1 :])
        yield from _iter_contiguous_parts(shape, create_box_part(shape, row))


class _Float32View(Tensor):
    """A float16 or bfloat16 tensor as float32."""

    __slots__ = ("_source",)

    def __init__(self, source: Tensor) -> None:
        super().__init__("float32", source.shape)
        self._source = source

    def is_stored_in(self, region: Region) -> bool:
        return self._source.is_stored_in(region)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        bits = self._source.read_array(part.box, batch).reshape(-1)
        np.frombuffer(out, np.float32)[:] = bits.view(get_numpy_dtype(self._source.dtype))
