"""Small samples of weights, to distinguish and compare inputs without reading them whole."""

import functools
from collections.abc import Sequence

import numpy as np

from averager.dtypes import FLOAT_FORMATS
from averager.engine.arithmetic import decode_floats
from averager.state_dicts.names import Tensors, iter_tensor_specs, strip_wrapper_prefixes
from averager.storage.files import ReadBatch
from averager.tensors.geometry import Box, Shape
from averager.tensors.lazy import Array

_SAMPLED_TENSOR_COUNT = 8
_ELEMENTS_PER_TENSOR = 256


@functools.lru_cache(maxsize=4096)
def get_middle_box(shape: Shape, limit: int) -> Box:
    """Return at most `limit` contiguous elements from the middle, since padding rows come first."""
    box: list[slice] = []
    for extent in reversed(shape):
        side = min(extent, limit)
        box.insert(0, slice((extent - side) // 2, (extent - side) // 2 + side))
        limit = limit // extent if extent and side == extent else 1
    return tuple(box)


def read_middle_values(tensors: Tensors, names: Sequence[str], limit: int) -> list[Array]:
    batch = ReadBatch()
    arrays = [
        tensors[name].request_array(get_middle_box(tensors[name].shape, limit), batch) for name in names
    ]
    batch.flush()
    return arrays


def sample_weights(tensors: Tensors, count: int = _SAMPLED_TENSOR_COUNT) -> Array:
    """Sample matrices across the model. Norm scales and biases are initialised alike under every seed."""
    ranks = {
        name: len(t.shape)
        for name, t in iter_tensor_specs(tensors)
        if t.dtype in FLOAT_FORMATS and 0 not in t.shape
    }
    names = sorted([name for name, rank in ranks.items() if rank > 1] or ranks, key=strip_wrapper_prefixes)
    names = names[:: -(len(names) // count + 1)]
    arrays = read_middle_values(
        tensors, names, max(_ELEMENTS_PER_TENSOR, _ELEMENTS_PER_TENSOR * count // max(len(names), 1))
    )
    values = [
        decode_floats(array.reshape(-1), tensors[name].dtype)
        for name, array in zip(names, arrays, strict=True)
    ]
    with np.errstate(invalid="ignore"):
        return np.concatenate([np.empty(0), *values])


def compute_distances(samples: Sequence[Array]) -> list[list[float]]:
    """Return the distance between each pair, relative to the mean norm."""
    values = np.stack([sample[: min(map(len, samples))] for sample in samples])
    values = values[:, (abs(values) < 1e3).all(axis=0)]
    scale = np.linalg.norm(values, axis=1).mean() or 1.0
    return [(np.linalg.norm(values - row, axis=1) / scale).tolist() for row in values]
