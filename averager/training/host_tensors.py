"""The float64 state of one tensor in host memory, and the threaded passes over many such states."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from averager.dtypes import COMPLEX_COMPONENT_DTYPES, STORAGE_DTYPES, PreserveDtype
from averager.engine import accumulation, arithmetic, kernel_loader
from averager.storage.threads import count_cores, map_in_threads
from averager.tensors.geometry import Shape
from averager.tensors.lazy import Array, InMemoryTensor

_BATCH_ELEMENTS = 1 << 21  # that a thread processes at a time
_MAX_THREADS = 8


def to_flat_bits(tensor: InMemoryTensor) -> tuple[Array, str]:
    """Return a contiguous tensor as one row of real elements, and their dtype."""
    bits, dtype = tensor.array.reshape(-1), tensor.dtype
    if component := COMPLEX_COMPONENT_DTYPES.get(dtype):
        return bits.view(component), component
    return bits, dtype


def get_widest_dtype(dtype: str) -> str:
    return "complex128" if dtype in COMPLEX_COMPONENT_DTYPES else "float64"


@dataclass(eq=False)
class TensorAccumulator:
    """The state of one tensor, which tied names share. It has either a `value` or a `state`."""

    dtype: str
    shape: Shape
    value: InMemoryTensor | None = None  # of a tensor that has never changed, or that is not averaged
    state: Array | None = None  # the flat float64 sum or moving average; complex components are interleaved
    # A sum of equal float64 values can round, so unchanged elements are stored too. NaN marks a changed one.
    constants: Array | None = None
    has_infinity: bool = False

    @classmethod
    def from_value(cls, tensor: InMemoryTensor) -> Self:
        return cls(tensor.dtype, tensor.shape, InMemoryTensor(tensor.array.copy(), tensor.dtype))

    def has_value(self, tensor: InMemoryTensor) -> bool:
        if self.value is None or (self.dtype, self.shape) != (tensor.dtype, tensor.shape):
            return False
        return accumulation.has_same_bits(to_flat_bits(self.value)[0], to_flat_bits(tensor)[0])

    def promote_to_float64(self, sample_count: int, rate: float | None) -> Self:
        """Return the accumulator that `sample_count` updates with `value` would have produced."""
        assert self.value is not None
        bits, dtype = to_flat_bits(self.value)
        state, constants = np.empty(bits.size), None
        for block, values in accumulation.decode_blocks(bits, dtype):
            state[block] = values
        has_infinity = not accumulation.are_in_safe_range([bits], dtype)
        if rate is None and dtype == "float64":
            constants = state.copy()
            for _ in range(sample_count - 1):  # each of these sums may round
                accumulation.accumulate_rows([state], [bits], dtype, None)
        elif rate is None:
            state *= sample_count  # exact for up to 2**29 samples
        return replace(self, value=None, state=state, constants=constants, has_infinity=has_infinity)

    def copy(self) -> Self:
        state, constants = (None if array is None else array.copy() for array in (self.state, self.constants))
        return replace(self, state=state, constants=constants)

    def widen_dtype(self, dtype: str) -> Self:
        if dtype == self.dtype:
            return self
        is_complex = dtype in COMPLEX_COMPONENT_DTYPES
        return replace(self, dtype="complex128" if is_complex else PreserveDtype()("", [self.dtype, dtype]))

    def find_error_code(self, tensor: InMemoryTensor, rate: float | None) -> str | None:
        """Try an update on a copy. As in an offline average, an infinity must be the same in every sample."""
        assert self.state is not None
        bits, dtype = to_flat_bits(tensor)
        for block, values in accumulation.decode_blocks(bits, dtype):
            old, new = self.state[block], self.state[block].copy()
            accumulation.accumulate_rows([new], [bits[block]], dtype, rate)
            previous = old if self.constants is None else self.constants[block]
            is_invalid = ~np.isfinite(new) & (values != previous)
            if np.isnan(values).any():
                return "nan_value"
            if np.isinf(values[is_invalid]).any() or np.isinf(previous[is_invalid]).any():
                return "infinite_value"
            if is_invalid.any():
                return "overflow"
        return None

    def discard_changed_constants(self, tensor: InMemoryTensor) -> None:
        if self.constants is not None:
            for block, values in accumulation.decode_blocks(*to_flat_bits(tensor)):
                self.constants[block][self.constants[block] != values] = np.nan

    def compute_mean(self, divisor: int, dtype: str) -> InMemoryTensor:
        """Return a new tensor: `value` as it is, or the state divided and rounded once to `dtype`."""
        if self.value is not None:
            return InMemoryTensor(self.value.array.copy(), self.dtype)
        assert self.state is not None
        result = InMemoryTensor(np.empty(self.shape, STORAGE_DTYPES[dtype]), dtype)
        bits, component_dtype = to_flat_bits(result)
        with np.errstate(all="ignore"):
            for block, state in accumulation.decode_blocks(self.state, "float64"):
                values = state / divisor
                if self.constants is not None:
                    np.copyto(values, self.constants[block], where=~np.isnan(self.constants[block]))
                arithmetic.encode_floats(values, component_dtype, bits[block])
        return result


type Sample = tuple[TensorAccumulator, InMemoryTensor]


@dataclass
class _Batch:
    dtype: str
    has_infinity: bool
    states: list[Array] = field(default_factory=list)
    rows: list[Array] = field(default_factory=list)
    element_count: int = 0


class BatchedSamples:
    """Samples in batches of similar size: large tensors are split, and small ones are grouped."""

    def __init__(self, samples: Iterable[Sample]) -> None:
        self._batches: list[_Batch] = []
        self._open_batches: dict[tuple[str, bool], _Batch] = {}
        for accumulator, tensor in samples:
            assert accumulator.state is not None
            bits, dtype = to_flat_bits(tensor)
            for start in range(0, bits.size, _BATCH_ELEMENTS):
                batch = self._get_open_batch(dtype, accumulator.has_infinity)
                batch.states.append(accumulator.state[start : start + _BATCH_ELEMENTS])
                batch.rows.append(bits[start : start + _BATCH_ELEMENTS])
                batch.element_count += batch.rows[-1].size
        self._element_count = sum(batch.element_count for batch in self._batches)
        compiled = kernel_loader.load_compiled_module(
            "averager.engine.compiled_accumulation", self._element_count
        )
        self._kernels = compiled or accumulation

    def _get_open_batch(self, dtype: str, has_infinity: bool) -> _Batch:
        batch = self._open_batches.get((dtype, has_infinity))
        if batch is None or batch.element_count >= _BATCH_ELEMENTS // 2:
            batch = self._open_batches[dtype, has_infinity] = _Batch(dtype, has_infinity)
            self._batches.append(batch)
        return batch

    def are_in_safe_range(self) -> bool:
        def scan_batch(batch: _Batch) -> bool:
            return bool(self._kernels.are_in_safe_range(batch.rows, batch.dtype))

        return all(_map_by_size(scan_batch, self._batches, self._element_count))

    def accumulate(self, rate: float | None) -> None:
        def accumulate_batch(batch: _Batch) -> None:
            kernels = accumulation if batch.has_infinity else self._kernels
            kernels.accumulate_rows(batch.states, batch.rows, batch.dtype, rate)

        _map_by_size(accumulate_batch, self._batches, self._element_count)


def compare_with_values(samples: Sequence[Sample]) -> list[bool]:
    """Return for each sample whether the tensor equals its accumulator's `value`, bit for bit."""
    element_count = sum(tensor.array.size for _, tensor in samples)
    return _map_by_size(lambda sample: TensorAccumulator.has_value(*sample), samples, element_count)


def _map_by_size[T, R](function: Callable[[T], R], items: Sequence[T], element_count: int) -> list[R]:
    thread_count = min(element_count // _BATCH_ELEMENTS, _MAX_THREADS, count_cores())
    return map_in_threads(function, items, thread_count=thread_count)
