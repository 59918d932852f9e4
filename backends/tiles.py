"""A tensor that is stored as rectangular tiles: the shards of ranks, or the chunks of a zarr array."""

from collections.abc import Sequence

import numpy as np

from averager.dtypes import STORAGE_DTYPES
from averager.storage.files import ReadBatch, Region
from averager.tensors.geometry import Shape, TensorPart, get_box_shape
from averager.tensors.lazy import Tensor

type Tile = tuple[Shape, Tensor]  # the offsets of its first element, and its values


class TiledTensor(Tensor):
    """The tiles must cover the tensor exactly once. `join_tiles` checks that."""

    __slots__ = ("_starts", "_stops", "_tiles")

    def __init__(self, dtype: str, shape: Shape, tiles: Sequence[Tile]) -> None:
        super().__init__(dtype, shape)
        self._tiles = [tile for _, tile in tiles]
        table_shape = len(tiles), len(shape)
        self._starts = np.array([offsets for offsets, _ in tiles], np.int64).reshape(table_shape)
        tile_shapes = np.array([tile.shape for tile in self._tiles], np.int64).reshape(table_shape)
        self._stops = self._starts + tile_shapes

    def is_stored_in(self, region: Region) -> bool:
        return any(tile.is_stored_in(region) for tile in self._tiles)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        box = part.box or ()
        box_start = np.array([side.start for side in box], np.int64)
        starts = np.maximum(self._starts, box_start)
        stops = np.minimum(self._stops, np.array([side.stop for side in box], np.int64))
        pieces = []
        for index in np.flatnonzero((starts < stops).all(axis=1)):
            source, target = (
                tuple(map(slice, (starts[index] - origin).tolist(), (stops[index] - origin).tolist()))
                for origin in (self._starts[index], box_start)
            )
            pieces.append((target, self._tiles[index].request_array(source, batch)))
        batch.flush()
        array = np.ndarray(get_box_shape(box), STORAGE_DTYPES[self.dtype], out)
        for target, values in pieces:
            array[target] = values

    def covers_exactly(self) -> bool:
        """Return whether every element is in exactly one tile."""
        starts, stops = self._starts, self._stops
        if sum(tile.size for tile in self._tiles) != self.size:
            return False
        if (starts < 0).any() or (stops > np.array(self.shape, np.int64)).any():
            return False
        if len(starts) < 2:
            return True
        # A sweep along the axis with the most offsets: a tile can only overlap those that start inside it.
        axis = max(range(len(self.shape)), key=lambda axis: len(set(starts[:, axis].tolist())), default=0)
        order = np.argsort(starts[:, axis])
        starts, stops = starts[order], stops[order]
        for index, end in enumerate(np.searchsorted(starts[:, axis], stops[:, axis])):
            later = slice(index + 1, end)
            if end > index + 1:
                overlaps = (starts[later] < stops[index]) & (stops[later] > starts[index])
                if overlaps.all(axis=1).any():
                    return False
        return True


def join_tiles(dtype: str, shape: Shape, tiles: Sequence[Tile]) -> Tensor:
    """Return the tensor that `tiles` make up. Raises `ValueError` if they overlap or leave a gap."""
    tiles = [(offsets, tile) for offsets, tile in tiles if tile.size]
    if len(tiles) == 1 and tiles[0][1].shape == shape and not any(tiles[0][0]):
        return tiles[0][1]
    tensor = TiledTensor(dtype, shape, tiles)
    if not tensor.covers_exactly():
        raise ValueError("the shards of a tensor overlap or leave a gap")
    return tensor
