"""The reference implementation of the mean, in numpy.

A float result is `sum(w * x) / sum(w)` in float64, summed oldest first and rounded once, to nearest even.
An element that is equal in all inputs keeps its value. An integer result is exact and floored.

All arrays have the dtypes of `STORAGE_DTYPES`, and `rows` has one flat array for each input.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from averager.dtypes import FLOAT_FORMATS, get_numpy_dtype
from averager.tensors.lazy import Array

type NonFiniteCause = Literal["nan_value", "infinite_value", "overflow"]

# Large enough to amortise releasing the GIL, and small enough for the CPU cache.
_BLOCK_ELEMENTS = 1 << 18
_FLOAT64_EXPONENT_MASK = np.uint64(0x7FF << 52)


class ScaledWeights:
    """Weights divided by their largest magnitude, and their sum, taken oldest first."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.unscaled = tuple(weights)
        self.values = np.array(weights, np.float64) / max(map(abs, weights))
        self.total = float(np.cumsum(self.values)[-1])
        self.positive = min(weights) > 0
        self.uniform = self.positive and min(weights) == max(weights)

    def preserves_equal_values(self, input_dtypes: Sequence[str], output_dtype: str) -> bool:
        """Return whether rounding alone restores an element that is equal in all inputs."""
        return self.positive and output_dtype != "float64" and set(input_dtypes) == {output_dtype}


@functools.cache
def _build_decoding_table(dtype: str) -> Array:
    """Return the float32 value of every bit pattern of an 8-bit or 16-bit dtype."""
    itemsize = FLOAT_FORMATS[dtype].itemsize
    codes = np.arange(1 << 8 * itemsize).astype(f"u{itemsize}")
    if dtype == "bfloat16":
        return decode_floats(codes, dtype)
    with np.errstate(invalid="ignore"):
        return codes.view(get_numpy_dtype(dtype)).astype(np.float32)


@functools.cache
def _find_special_codes(dtype: str) -> tuple[int, int, int]:
    """Return the bit patterns of the largest value, of an overflow and of NaN."""
    values, info = _build_decoding_table(dtype), FLOAT_FORMATS[dtype]
    max_code = int(np.argmax(values == info.max_value))
    quiet_bit = 1 << info.mantissa_bits - 1 if np.isinf(values[max_code + 1]) else 0
    return max_code, max_code + 1, max_code + 1 | quiet_bit


def decode_floats(bits: Array, dtype: str, scratch: Array | None = None) -> Array:
    """Return the exact values as float32 or float64. The result may be `scratch`, a float32 array."""
    if FLOAT_FORMATS[dtype].itemsize > 2:
        return bits
    values = np.empty(bits.shape, np.float32) if scratch is None else scratch
    if dtype == "bfloat16":
        np.left_shift(bits, 16, out=values.view(np.uint32), dtype=np.uint32)
    else:  # a table lookup is several times faster than a cast
        _build_decoding_table(dtype).take(bits.view(f"u{bits.itemsize}"), mode="wrap", out=values)
    return values


def encode_floats(values: Array, dtype: str, out: Array, scratch: Array | None = None) -> bool:
    """Round float64 `values` once into `out`, and return whether every result is finite.

    `scratch` is a pair of float64 arrays with the shape of `values`.
    """
    info = FLOAT_FORMATS[dtype]
    if info.itemsize > 2:
        out[...] = values
        return bool(np.isfinite(out).all())
    max_code, overflow_code, nan_code = _find_special_codes(dtype)
    bits, dropped_bits = values.view(np.uint64), 52 - info.mantissa_bits
    magnitudes, addends = np.empty((2, *values.shape)) if scratch is None else scratch
    codes, addend_bits = magnitudes.view(np.uint64), addends.view(np.uint64)
    # Casts to these dtypes round twice, or are slow. Adding a power of two whose ULP equals the ULP of the
    # result rounds once, and leaves the mantissa in the lowest bits of the sum.
    np.bitwise_and(bits, _FLOAT64_EXPONENT_MASK, out=addend_bits)
    np.clip(addends, 2.0**info.min_exponent, 2.0**200, out=addends)
    addend_bits += np.uint64(dropped_bits << 52)
    np.abs(values, out=magnitudes)
    magnitudes += addends
    codes -= addend_bits
    addend_bits >>= np.uint64(dropped_bits)
    codes += addend_bits  # the exponent, with the bias of float64
    codes -= np.uint64(1023 + info.min_exponent + dropped_bits << info.mantissa_bits)
    if not info.mantissa_bits:  # e8m0 has no zero and no sign
        codes -= np.uint64(1)
        codes[np.signbit(values)] = overflow_code
    is_finite = bool(codes.max() <= max_code)
    if not is_finite:
        codes[codes > max_code] = overflow_code
        codes[np.isnan(values)] = nan_code
    signs = np.right_shift(bits, np.uint64(63), out=addend_bits)
    if dtype.endswith("uz"):  # these dtypes have no negative zero
        signs[codes == 0] = 0
    signs <<= np.uint64(8 * info.itemsize - 1)
    codes |= signs
    np.copyto(out.view(f"u{info.itemsize}"), codes, casting="unsafe")
    return is_finite


def average_floats(
    rows: Sequence[Array], input_dtypes: Sequence[str], weights: ScaledWeights, output_dtype: str, out: Array
) -> bool:
    """Write the weighted mean into `out`, and return whether every result is finite."""
    # One buffer serves every block, because each temporary array would cause new page faults.
    buffer = np.empty((3, min(out.size, _BLOCK_ELEMENTS)))
    restore_equal = not weights.preserves_equal_values(input_dtypes, output_dtype)
    is_finite = True
    with np.errstate(all="ignore"):
        for start in range(0, out.size, _BLOCK_ELEMENTS):
            block = slice(start, start + _BLOCK_ELEMENTS)
            scratch, block_rows = buffer[:, : out[block].size], [row[block] for row in rows]
            mean = _compute_float64_mean(block_rows, input_dtypes, weights, restore_equal, scratch)
            if not encode_floats(mean, output_dtype, out[block], scratch[1:]):
                is_finite = False
                mean[np.isnan(mean)] = np.nan  # the payload of a NaN sum depends on the CPU instructions
                encode_floats(mean, output_dtype, out[block])
    return is_finite


def _compute_float64_mean(
    rows: Sequence[Array], dtypes: Sequence[str], weights: ScaledWeights, restore_equal: bool, scratch: Array
) -> Array:
    """Return the mean before rounding, in the first row of `scratch`."""
    total: Array = scratch[0]
    first_scratch, row_scratch = scratch[2].view(np.float32).reshape(2, -1)
    first = decode_floats(rows[0], dtypes[0], first_scratch)
    total[...] = first
    if weights.values[0] != 1:
        total *= weights.values[0]
    equal_mask = np.ones(total.shape, bool) if restore_equal else None
    for row, dtype, weight in zip(rows[1:], dtypes[1:], weights.values[1:], strict=True):
        values = decode_floats(row, dtype, row_scratch)
        total += values if weight == 1 else np.multiply(values, weight, out=scratch[1], dtype=np.float64)
        if equal_mask is not None:
            equal_mask &= _compare_bits(values, first)
    total /= weights.total
    if equal_mask is not None:
        np.copyto(total, first, where=equal_mask)
    return total


def _compare_bits(left: Array, right: Array) -> Array:
    """Compare elementwise like `==`, except that 0.0 and -0.0 differ."""
    if left.dtype != right.dtype:
        left, right = left.astype(np.float64), right.astype(np.float64)
    return np.asarray(left.view(f"u{left.itemsize}") == right.view(f"u{left.itemsize}"))


def diagnose_nonfinite(
    rows: Sequence[Array], input_dtypes: Sequence[str], output_dtype: str, out: Array
) -> tuple[int, NonFiniteCause] | None:
    """Return the index of the input that makes `out` non-finite, and the cause.

    Return None if the only non-finite values are infinities that all inputs share.
    """
    result = decode_floats(out, output_dtype)
    nonfinite_mask = ~np.isfinite(result)
    inputs = [
        decode_floats(row[nonfinite_mask], dtype) for row, dtype in zip(rows, input_dtypes, strict=True)
    ]
    for index, values in enumerate(inputs):
        if np.isnan(values).any():
            return index, "nan_value"
    shared_mask = np.logical_and.reduce([values == inputs[0] for values in inputs])
    for index, values in enumerate(inputs):
        if (np.isinf(values) & ~shared_mask).any():
            return index, "infinite_value"
    if (shared_mask & (result[nonfinite_mask] == inputs[0])).all():
        return None
    return int(np.argmax([np.abs(values).max() for values in inputs])), "overflow"


def average_integers(rows: Sequence[Array], weights: Sequence[float], out: Array) -> bool:
    """Write the floored mean into `out`. Return False if it overflows, which negative weights allow."""
    # A weight is read as its decimal representation, so that 0.7 and 0.3 average 0 and 10 to exactly 3.
    fractions = [Fraction(repr(float(weight))) for weight in weights]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    numerators = [int(fraction * denominator) for fraction in fractions]
    max_magnitude = max(max(-int(row.min()), int(row.max()), 1) for row in rows)
    sum_dtype = np.int64 if max_magnitude * sum(map(abs, numerators)) < 2**63 else object
    total = np.zeros(out.shape, sum_dtype)
    for row, numerator in zip(rows, numerators, strict=True):
        total += row.astype(sum_dtype) * numerator
    total //= sum(numerators)
    low, high = (0, 1) if out.dtype == bool else (np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
    if int(total.min()) < low or int(total.max()) > high:
        return False
    out[...] = total
    return True
