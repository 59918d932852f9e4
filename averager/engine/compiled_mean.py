"""`arithmetic.average_floats` as vector code. A property test checks that the two are bit-identical."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from averager.dtypes import FLOAT_FORMATS
from averager.engine.arithmetic import ScaledWeights
from averager.engine.vector_ir import (
    F64,
    I64,
    SUPPORTED_DTYPES,
    VectorBuilder,
    compile_kernel,
    create_builder,
)
from averager.tensors.lazy import Array


class KernelVariant(NamedTuple):
    input_dtype: str
    output_dtype: str
    is_weighted: bool
    restore_equal: bool  # whether an element that is equal in all inputs must be detected and copied


def build_mean_kernel(variant: KernelVariant) -> VectorBuilder:
    """Build a function that writes the mean, and returns non-zero if a result may be non-finite."""
    builder = create_builder(I64, I64, I64, I64, I64, F64)
    row_addresses, weights, row_count, out, size, weight_sum = builder.function.args

    def load_term(row: Any, index: Any) -> tuple[Any, Any]:
        """Return the weighted and the unweighted values."""
        address = builder.load(builder.get_pointer(row_addresses, row, 8, I64))
        builder.prefetch(address, index, FLOAT_FORMATS[variant.input_dtype].itemsize)
        values = builder.load_floats(address, index, variant.input_dtype)
        weight = builder.broadcast(builder.load(builder.get_pointer(weights, row, 8, F64)))
        return builder.fmul(values, weight) if variant.is_weighted else values, values

    def emit_mean(index: Any) -> Any:
        bits_type = builder.get_vector_type(I64)
        term, first = load_term(I64(0), index)
        carried = [term, bits_type(None)]  # the sum, and the bits in which any input differs from the first
        with builder.emit_loop(I64(1), row_count, 1, carried) as row:
            term, values = load_term(row, index)
            carried[0] = builder.fadd(carried[0], term)
            if variant.restore_equal:
                difference = builder.xor(*(builder.bitcast(each, bits_type) for each in (values, first)))
                carried[1] = builder.or_(carried[1], difference)
        mean = builder.fdiv(carried[0], builder.broadcast(weight_sum))
        if variant.restore_equal:
            mean = builder.select(builder.icmp_signed("==", carried[1], bits_type(None)), first, mean)
        return builder.store_floats(out, index, variant.output_dtype, mean)

    # Use as many lanes as the registers allow, which amortises loading the address of each row.
    builder.ret(builder.emit_vector_loop(size, emit_mean, 8 if variant.restore_equal else 32))
    return builder


def average_floats(
    rows: Sequence[Array], input_dtypes: Sequence[str], weights: ScaledWeights, output_dtype: str, out: Array
) -> bool:
    """Write the weighted mean into `out`.

    Return False for mixed or unsupported dtypes and for non-finite results, which `arithmetic` handles.
    """
    if len(set(input_dtypes)) > 1 or not {input_dtypes[0], output_dtype} <= SUPPORTED_DTYPES:
        return False
    restore_equal = not weights.preserves_equal_values(input_dtypes, output_dtype)
    variant = KernelVariant(input_dtypes[0], output_dtype, not weights.uniform, restore_equal)
    row_addresses = np.array([row.ctypes.data for row in rows], np.int64)
    pointers = row_addresses.ctypes.data, weights.values.ctypes.data
    kernel = compile_kernel(build_mean_kernel, variant)
    return not kernel(*pointers, len(rows), out.ctypes.data, out.size, weights.total)
