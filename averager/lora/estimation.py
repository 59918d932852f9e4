"""Estimates the error of an elementwise mean from a sample of each update's elements."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from averager.engine.arithmetic import decode_floats
from averager.formats.adapters import FactorGroup
from averager.lora.algebra import MIN_RELATIVE_NORM, NonFiniteError
from averager.lora.factors import replace_axis
from averager.state_dicts.names import Tensors
from averager.tensors.geometry import create_full_box
from averager.tensors.lazy import Array, Tensor

_BLOCK_ELEMENTS = 1 << 21
_MIN_NORM = 1e-12  # an orthogonal transform at its initial value is the identity only to rounding error

type _SampleKey = tuple[str, int | None, int]  # role, axis and count


class Estimate(NamedTuple):
    """Frobenius norms, relative to that of the mean update."""

    error: float
    spread: float  # the root-mean-square distance of the inputs' updates from their mean


class _SampleReader:
    """The `FactorReader` of one input. With `samples` it returns those, and reads nothing."""

    def __init__(self, tensors: Mapping[str, Tensor], samples: dict[_SampleKey, Array] | None = None) -> None:
        self.shapes: Mapping[str, tuple[int, ...]] = {role: tensor.shape for role, tensor in tensors.items()}
        self.samples = samples or {}
        self._tensors = tensors

    def __call__(self, role: str, axis: int | None = None, count: int = 256) -> Array:
        if (role, axis, count) not in self.samples:
            self.samples[role, axis, count] = _read_sample(self._tensors[role], axis, count)
        return self.samples[role, axis, count]


@functools.lru_cache(64)
def _choose_indices(length: int, count: int) -> Array:
    return np.sort(np.random.default_rng(length).choice(length, count, replace=False))


def _read_sample(tensor: Tensor, axis: int | None, count: int) -> Array:
    if axis is None or tensor.shape[axis] <= count:
        stored = tensor.read_array()
    else:
        length = tensor.shape[axis]
        indices, blocks = _choose_indices(length, count), []
        step = max(_BLOCK_ELEMENTS * length // tensor.size, 1) if tensor.is_splittable else length
        for start in range(0, length, step):
            stop = min(start + step, length)
            block = tensor.read_array(replace_axis(create_full_box(tensor.shape), axis, slice(start, stop)))
            blocks.append(block.take(indices[(start <= indices) & (indices < stop)] - start, axis))
        stored = np.concatenate(blocks, axis)
    values = decode_floats(stored, tensor.dtype).astype(np.float64)
    if not np.isfinite(values).all():
        raise NonFiniteError
    return values


@np.errstate(all="ignore")
def estimate_error(group: FactorGroup, state_dicts: Sequence[Tensors], weights: Sequence[float]) -> Estimate:
    """Compare the update of the mean tensors with the mean update. `weights` sum to 1."""
    mean_samples: dict[_SampleKey, Array] = {}
    exact = absolute_sum = np.zeros(())
    norm_sum = square_sum = 0.0
    for state_dict, weight in zip(state_dicts, weights, strict=True):
        tensors = {role: state_dict[name] for role, name in group.tensor_names.items()}
        reader = _SampleReader(tensors)
        update = group.sample_update(reader)
        exact, absolute_sum = exact + weight * update, absolute_sum + abs(weight) * update
        norm = float(np.linalg.norm(update))
        norm_sum, square_sum = norm_sum + abs(weight) * norm, square_sum + abs(weight) * norm * norm
        for key, sample in reader.samples.items():
            mean_samples[key] = mean_samples.get(key, 0) + weight * sample
    distance = float(np.linalg.norm(group.sample_update(_SampleReader(tensors, mean_samples)) - exact))
    variance = square_sum + float(np.vdot(exact, sum(map(abs, weights)) * exact - 2 * absolute_sum))
    norm = max(float(np.linalg.norm(exact)), MIN_RELATIVE_NORM * norm_sum, _MIN_NORM / MIN_RELATIVE_NORM)
    error = distance / norm
    return Estimate(math.inf if math.isnan(error) else error, math.sqrt(max(variance, 0)) / norm)


def estimate_normalization_error(
    magnitudes: Sequence[Tensor], weights: Sequence[float], spread: float, update_norm: float = math.inf
) -> float:
    """Estimate the error that DoRA's normalisation adds to that of the update U, relative to U.

    The layer is m (W + U) / |W + U|, and the magnitudes m are close to the norms |W|. To second order, the
    mean of the layers differs from the layer of the means by the covariance of m with U, and by the
    curvature of the norm. `spread` is that of U. An unknown `update_norm` gives the largest curvature.
    """
    values = np.stack([_read_sample(tensor, None, 0).reshape(-1) for tensor in magnitudes])
    mean = np.asarray(weights) @ values
    norm = float(np.linalg.norm(mean)) or 1.0
    magnitude_spread = math.sqrt(np.abs(weights) @ ((values - mean) ** 2).sum(axis=1)) / norm
    return spread * magnitude_spread + spread**2 / 2 / math.hypot(1, norm / update_norm)
