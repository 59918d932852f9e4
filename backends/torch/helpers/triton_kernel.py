"""One Triton launch that updates every state of every tensor on a device.

A table in device memory has one row for each tensor, and each program processes one block of one row.
A value is read once, whatever the number of decays. The semantics are those of `Updater.update_task`.
"""

# Triton has no type information, and gives the annotations of a kernel its own meaning.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from averager.training.operations import UpdateTask

BLOCK_ELEMENTS = 2048
WARP_COUNT = 8
_ALIGNMENT_BYTES = 16
_DTYPE_CODES = {torch.bfloat16: 0, torch.float32: 1, torch.float16: 2, torch.float64: 3}
_STATE_DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}
# A row: first block, element count, is aligned, dtype code, flag index, value address, state addresses.
_FIRST_STATE_COLUMN = tl.constexpr(6)


@triton.jit
def _get_pointers(address, offsets, dtype: tl.constexpr, is_vectorized: tl.constexpr):
    base = address.to(tl.pointer_type(dtype))
    if is_vectorized:
        # Four elements for each thread in both dtypes, so that no values pass through shared memory.
        base = tl.multiple_of(base, 8 if dtype.primitive_bitwidth == 16 else 16)
    return base + offsets


@triton.jit
def _update_block(
    row,
    rates,
    flags,
    offsets,
    mask,
    decay_count: tl.constexpr,
    state_dtype: tl.constexpr,
    is_vectorized: tl.constexpr,
):
    dtype_code, address = tl.load(row + 3), tl.load(row + 5)
    if dtype_code == 0:
        value = tl.load(_get_pointers(address, offsets, tl.bfloat16, is_vectorized), mask)
        converted = value.to(tl.float32).to(state_dtype)
    elif dtype_code == 1:
        converted = tl.load(_get_pointers(address, offsets, tl.float32, is_vectorized), mask).to(state_dtype)
    elif dtype_code == 2:
        converted = tl.load(_get_pointers(address, offsets, tl.float16, is_vectorized), mask).to(state_dtype)
    else:
        converted = tl.load(_get_pointers(address, offsets, state_dtype, is_vectorized), mask)
    is_error = offsets < 0
    for index in tl.static_range(decay_count):
        pointers = _get_pointers(
            tl.load(row + _FIRST_STATE_COLUMN + index), offsets, state_dtype, is_vectorized
        )
        state, rate = tl.load(pointers, mask), tl.load(rates + index).to(state_dtype)
        result = tl.where(rate == 1, converted, state + (converted - state) * rate)
        is_finite = tl.abs(result) < float("inf")
        tl.store(pointers, tl.where(is_finite, result, state), mask)
        is_error = is_error | ~(is_finite | (converted == state))
    if tl.max((is_error & mask).to(tl.int32)) > 0:
        tl.store(flags + tl.load(row + 4), 1)


@triton.jit
def update_kernel(
    table,
    row_indices,
    rates,
    flags,
    decay_count: tl.constexpr,
    state_dtype: tl.constexpr,
    block_size: tl.constexpr,
):
    block = tl.program_id(0)
    row = table + tl.load(row_indices + block).to(tl.int64) * (_FIRST_STATE_COLUMN + decay_count)
    start, element_count = (block - tl.load(row)) * block_size, tl.load(row + 1)
    offsets = start + tl.arange(0, block_size)
    if (start + block_size <= element_count) & (tl.load(row + 2) != 0):
        # Wide loads and stores need a known alignment and a constant mask.
        _update_block(
            row, rates, flags, offsets, tl.full((block_size,), 1, tl.int1), decay_count, state_dtype, True
        )
    else:
        _update_block(row, rates, flags, offsets, offsets < element_count, decay_count, state_dtype, False)


class FusedUpdate:
    """The launch for the tensors of one device whose states have one dtype. Nothing here synchronises."""

    def __init__(self, device: torch.device, state_dtype: torch.dtype) -> None:
        self._device, self._state_dtype = device, _STATE_DTYPES[state_dtype]
        self._tasks: Sequence[UpdateTask] = ()  # keeps the addresses in the table valid
        self._rows: list[list[int]] = []
        self._flag_indices: dict[str, int] = {}
        self._flags = torch.zeros(0, dtype=torch.int32, device=device)
        self._rates: Sequence[float] = ()

    def set_tasks(self, tasks: Sequence[UpdateTask]) -> None:
        rows, block_counts, first_block = [], [], 0
        for task in tasks:
            addresses = [tensor.data_ptr() for tensor in (task.value, *task.states)]
            is_aligned = all(address % _ALIGNMENT_BYTES == 0 for address in addresses)
            flag_index = self._flag_indices.setdefault(task.name, len(self._flag_indices))
            dtype_code, element_count = _DTYPE_CODES[task.value.dtype], task.value.numel()
            rows.append([first_block, element_count, is_aligned, dtype_code, flag_index, *addresses])
            block_counts.append(-(-element_count // BLOCK_ELEMENTS))
            first_block += block_counts[-1]
        if rows and rows != self._rows:
            self._table = self._upload(np.array(rows, np.int64))
            self._row_indices = self._upload(np.repeat(np.arange(len(rows), dtype=np.int32), block_counts))
            new_flags = self._flags.new_zeros(len(self._flag_indices) - len(self._flags))
            self._flags = torch.cat([self._flags, new_flags])
        self._tasks, self._rows, self._block_count = tasks, rows, first_block

    def _upload(self, array: Any) -> torch.Tensor:
        """A copy from pageable memory would wait for the stream."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._flags.is_cuda else tensor

    def launch(self, rates: Sequence[float]) -> None:
        if not self._tasks:
            return
        # Triton's interpreter runs the kernel on CPU tensors.
        with torch.cuda.device(self._device) if self._flags.is_cuda else nullcontext():
            if rates != self._rates:
                self._rates, self._device_rates = rates, self._upload(np.array(rates, np.float64))
            update_kernel[(self._block_count,)](
                self._table,
                self._row_indices,
                self._device_rates,
                self._flags,
                len(rates),
                self._state_dtype,
                BLOCK_ELEMENTS,
                num_warps=WARP_COUNT,
                enable_fp_fusion=False,  # the same bits in the vectorized and the masked branch
            )

    def pop_invalid_names(self) -> set[str]:
        flags = self._flags.tolist()
        self._flags.zero_()
        return {name for name, index in self._flag_indices.items() if flags[index]}
