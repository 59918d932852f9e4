"""The functions of `accumulation` as compiled vector code. A property test requires identical bits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from averager.dtypes import FLOAT_FORMATS, STORAGE_DTYPES
from averager.engine import accumulation, arithmetic
from averager.engine.vector_ir import (
    F64,
    I64,
    SUPPORTED_DTYPES,
    VectorBuilder,
    compile_kernel,
    create_builder,
)
from averager.tensors.lazy import Array

# The float8 dtypes encode NaN in ways that the range check does not detect.
_DTYPES = {dtype for dtype in SUPPORTED_DTYPES if FLOAT_FORMATS[dtype].itemsize > 1}


def build_range_check(dtype: str) -> VectorBuilder:
    """Each table row has an address and a size. Without the sign, bits are ordered like magnitudes."""
    info, limit = FLOAT_FORMATS[dtype], np.empty(1, STORAGE_DTYPES[dtype])
    arithmetic.encode_floats(np.array([min(info.max_value, accumulation.MAX_SAFE_MAGNITUDE)]), dtype, limit)
    builder, int_type = create_builder(I64, I64), ir.IntType(8 * info.itemsize)

    def emit_elements(index: Any) -> Any:
        builder.prefetch(address, index, info.itemsize)
        bits = builder.load(
            builder.get_pointer(address, index, info.itemsize, builder.get_vector_type(int_type)), align=1
        )
        magnitudes = builder.and_(bits, builder.broadcast(2 ** (int_type.width - 1) - 1, int_type))
        return builder.icmp_signed(
            ">", magnitudes, builder.broadcast(int(limit.view(f"u{info.itemsize}")[0]), int_type)
        )

    is_unsafe = [I64(0)]
    with _emit_row_loop(builder, 2, is_unsafe) as (address, size):
        is_unsafe[0] = builder.or_(
            is_unsafe[0], builder.emit_vector_loop(size, emit_elements, 64 // info.itemsize)
        )
    builder.ret(is_unsafe[0])
    return builder


def build_accumulation(dtype: str, has_rate: bool) -> VectorBuilder:
    """Each table row has the address of a state, the address of the values, and a size."""
    builder = create_builder(I64, I64, F64)
    rate = builder.function.args[2]

    def emit_elements(index: Any) -> None:
        builder.prefetch(state, index, 8)
        builder.prefetch(address, index, FLOAT_FORMATS[dtype].itemsize)
        pointer = builder.get_pointer(state, index, 8, builder.get_vector_type(F64))
        old, values = builder.load(pointer, align=1), builder.load_floats(address, index, dtype)
        change = builder.fmul(builder.fsub(values, old), builder.broadcast(rate)) if has_rate else values
        builder.store(builder.fadd(old, change), pointer, align=1)

    with _emit_row_loop(builder, 3, []) as (state, address, size):
        builder.emit_vector_loop(size, emit_elements)
    builder.ret(I64(0))
    return builder


@contextmanager
def _emit_row_loop(builder: VectorBuilder, width: int, carried: list[Any]) -> Iterator[list[Any]]:
    """Loop over the table in the first two arguments. One call for each tensor would contend for the GIL."""
    table, length = builder.function.args[:2]
    with builder.emit_loop(I64(0), length, width, carried) as start:
        yield [
            builder.load(builder.get_pointer(table, builder.add(start, I64(column)), 8, I64))
            for column in range(width)
        ]


def are_in_safe_range(rows: Sequence[Array], dtype: str) -> bool:
    if dtype not in _DTYPES:
        return accumulation.are_in_safe_range(rows, dtype)
    table = np.array([(bits.ctypes.data, bits.size) for bits in rows], np.int64)
    return not compile_kernel(build_range_check, dtype)(table.ctypes.data, table.size)


def accumulate_rows(states: Sequence[Array], rows: Sequence[Array], dtype: str, rate: float | None) -> None:
    """The states must be finite: preserving infinities would take a third longer."""
    if dtype not in _DTYPES:
        accumulation.accumulate_rows(states, rows, dtype, rate)
        return
    pairs = zip(states, rows, strict=True)
    table = np.array([(state.ctypes.data, bits.ctypes.data, bits.size) for state, bits in pairs], np.int64)
    compile_kernel(build_accumulation, dtype, rate is not None)(table.ctypes.data, table.size, rate or 0)
