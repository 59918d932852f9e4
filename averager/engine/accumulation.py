"""The reference update of a running average, in numpy. Arrays are flat, and the state is float64.

Without a `rate` the state is a sum, s + x. With one it is a moving average, m + (x - m) * rate, in which
an infinity stays as it is.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from averager.dtypes import FLOAT_FORMATS
from averager.engine.arithmetic import decode_floats
from averager.tensors.lazy import Array

# Values up to this size cannot make a finite state overflow.
MAX_SAFE_MAGNITUDE = FLOAT_FORMATS["float32"].max_value
_BLOCK_ELEMENTS = 1 << 16  # the temporaries stay in the cache


def decode_blocks(bits: Array, dtype: str) -> Iterator[tuple[slice, Array]]:
    """Yield the exact values of stored bits, one block at a time."""
    for start in range(0, bits.size, _BLOCK_ELEMENTS):
        yield (
            slice(start, start + _BLOCK_ELEMENTS),
            decode_floats(bits[start : start + _BLOCK_ELEMENTS], dtype),
        )


def are_in_safe_range(rows: Sequence[Array], dtype: str) -> bool:
    """Return False if any value is NaN, infinite or above `MAX_SAFE_MAGNITUDE`."""
    return all(
        np.abs(values).max() <= MAX_SAFE_MAGNITUDE
        for bits in rows
        for _, values in decode_blocks(bits, dtype)
    )


def has_same_bits(bits: Array, other: Array) -> bool:
    """A trained tensor differs in its first elements, so those are compared first."""
    first, second = bits.view(f"u{bits.itemsize}"), other.view(f"u{bits.itemsize}")
    if first[:64].tobytes() != second[:64].tobytes():
        return False
    size = 4 * _BLOCK_ELEMENTS
    return all(
        (first[start : start + size] == second[start : start + size]).all()
        for start in range(0, bits.size, size)
    )


def accumulate_rows(states: Sequence[Array], rows: Sequence[Array], dtype: str, rate: float | None) -> None:
    with np.errstate(all="ignore"):
        for state, bits in zip(states, rows, strict=True):
            for block, values in decode_blocks(bits, dtype):
                _accumulate_block(state[block], values, rate)


def _accumulate_block(state: Array, values: Array, rate: float | None) -> None:
    if rate is None:
        state += values
        return
    change = values - state
    change *= rate
    np.add(state, change, out=state, where=np.isfinite(state))
