"""A fused update of float32 states in host memory, compiled with llvmlite.

A framework's own operations need one pass to check the values and another to use them. This kernel does
both in one, with the semantics of `Updater.update_task`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from averager.dtypes import ITEMSIZES
from averager.engine.vector_ir import (
    F32,
    I64,
    SUPPORTED_DTYPES,
    VectorBuilder,
    compile_kernel,
    create_builder,
)
from averager.storage.threads import map_in_threads
from averager.tensors.lazy import Array

DTYPES = SUPPORTED_DTYPES & {"float32", "bfloat16", "float16"}
_ROW_ELEMENTS = 1 << 18
_ROWS_PER_THREAD = 8  # at least, to repay starting the thread
_LANES = 16
_ERROR_COLUMN, _SIZE_COLUMN, _VALUE_COLUMN, _FIRST_STATE_COLUMN = range(4)


def build_update(dtype: str, decay_count: int) -> VectorBuilder:
    """The arguments are the address of a table, its number of cells, and the address of the rates."""
    builder, column_count = create_builder(I64, I64, I64), _FIRST_STATE_COLUMN + decay_count
    table, cell_count, rates_address = builder.function.args
    rates = [
        builder.load(builder.get_pointer(rates_address, I64(index), 4, F32)) for index in range(decay_count)
    ]

    def emit_elements(index: Any) -> Any:
        vector_type, is_error = builder.get_vector_type(F32), None
        builder.prefetch(value_address, index, ITEMSIZES[dtype])
        value = builder.fptrunc(builder.load_floats(value_address, index, dtype), vector_type)
        for address, rate in zip(state_addresses, rates, strict=True):
            builder.prefetch(address, index, 4)
            pointer = builder.get_pointer(address, index, 4, vector_type)
            state = builder.load(pointer, align=1)
            result = builder.fadd(
                state, builder.fmul(builder.fsub(value, state), builder.broadcast(rate, F32))
            )
            result = builder.select(builder.fcmp_ordered("==", rate, F32(1)), value, result)
            is_nonfinite = builder.fcmp_unordered(
                "!=", builder.fsub(result, result), builder.broadcast(0.0, F32)
            )
            builder.store(builder.select(is_nonfinite, state, result), pointer, align=1)
            is_skipped = builder.and_(is_nonfinite, builder.fcmp_unordered("!=", value, state))
            is_error = is_skipped if is_error is None else builder.or_(is_error, is_skipped)
        return is_error

    with builder.emit_loop(I64(0), cell_count, column_count, []) as start:
        cells = [
            builder.get_pointer(table, builder.add(start, I64(column)), 8, I64)
            for column in range(column_count)
        ]
        had_error, size, value_address, *state_addresses = map(builder.load, cells)
        has_error = builder.emit_vector_loop(size, emit_elements, _LANES)
        builder.store(builder.or_(had_error, has_error), cells[_ERROR_COLUMN])
    builder.ret(I64(0))
    return builder


class CompiledUpdate:
    """The update of gapless tensors of one dtype. The caller keeps their memory alive."""

    def __init__(self, dtype: str, tensors: Sequence[tuple[str, int, Sequence[int]]]) -> None:
        """Each tensor has a name, a number of elements, and the addresses of its value and its states."""
        self._names: list[str] = []
        rows = []
        for name, size, (value_address, *state_addresses) in tensors:
            for start in range(0, size, _ROW_ELEMENTS):
                addresses = [
                    value_address + start * ITEMSIZES[dtype],
                    *(each + start * 4 for each in state_addresses),
                ]
                rows.append([0, min(size - start, _ROW_ELEMENTS), *addresses])
                self._names.append(name)
        self._table = np.array(rows, np.int64)
        self._row_ends = self._table[:, _SIZE_COLUMN].cumsum()
        self._kernel = compile_kernel(build_update, dtype, self._table.shape[1] - _FIRST_STATE_COLUMN)

    def run(self, rates: Sequence[float], max_threads: int) -> None:
        rate_array, element_count = np.array(rates, np.float32), int(self._row_ends[-1])
        thread_count = max(min(max_threads, element_count // (_ROWS_PER_THREAD * _ROW_ELEMENTS)), 1)
        boundaries = self._row_ends.searchsorted(np.arange(1, thread_count) * element_count // thread_count)

        def update_rows(rows: Array) -> None:
            self._kernel(rows.ctypes.data, rows.size, rate_array.ctypes.data)

        map_in_threads(update_rows, np.split(self._table, boundaries), thread_count=thread_count)

    def pop_invalid_names(self) -> set[str]:
        names = {self._names[index] for index in np.flatnonzero(self._table[:, _ERROR_COLUMN])}
        self._table[:, _ERROR_COLUMN] = 0
        return names
