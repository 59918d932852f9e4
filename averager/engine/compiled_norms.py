"""The sums of `norms` as vector code, for finite floats."""

import math

import numpy as np

from averager.engine.vector_ir import (
    F64,
    I64,
    SUPPORTED_DTYPES,
    VectorBuilder,
    compile_kernel,
    create_builder,
)
from averager.tensors.lazy import Array

_LANES = 16


def build_norms_kernel(first_dtype: str, second_dtype: str) -> VectorBuilder:
    """Build a function that writes, for each lane, the sums of first**2 and of (first - second)**2."""
    builder = create_builder(I64, I64, I64, I64)
    first, second, size, out = builder.function.args
    builder.lanes = _LANES
    vector_type = builder.get_vector_type(F64)
    sums = [vector_type(None), vector_type(None)]
    with builder.emit_loop(I64(0), size, _LANES, sums) as index:
        values = builder.load_floats(first, index, first_dtype)
        difference = builder.fsub(values, builder.load_floats(second, index, second_dtype))
        for row, term in enumerate((values, difference)):
            sums[row] = builder.fadd(sums[row], builder.fmul(term, term))
    for row, lane_sums in enumerate(sums):
        builder.store(lane_sums, builder.get_pointer(out, I64(row * _LANES), 8, vector_type), align=1)
    builder.ret(I64(0))
    return builder


def sum_squares(first: Array, first_dtype: str, second: Array, second_dtype: str) -> tuple[int, float, float]:
    """Return the number of leading elements that were summed, and both sums. numpy handles the others."""
    if not {first_dtype, second_dtype} <= SUPPORTED_DTYPES:
        return 0, 0.0, 0.0
    size, sums = first.size - first.size % _LANES, np.empty((2, _LANES))
    kernel = compile_kernel(build_norms_kernel, first_dtype, second_dtype)
    kernel(first.ctypes.data, second.ctypes.data, size, sums.ctypes.data)
    squared_norm, squared_distance = map(sum, sums.tolist())
    return (
        (size, squared_norm, squared_distance)
        if math.isfinite(squared_norm + squared_distance)
        else (0, 0.0, 0.0)
    )
