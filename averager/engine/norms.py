"""Norms of tensors and distances between pairs of them, streamed in constant memory."""

import math
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from averager.dtypes import COMPLEX_COMPONENT_DTYPES, FLOAT_FORMATS, ITEMSIZES, STORAGE_DTYPES
from averager.engine import kernel_loader
from averager.engine.arithmetic import decode_floats
from averager.engine.checksums import ChecksumVerifier
from averager.storage.files import ChunkChecksum, File, ReadBatch, open_descriptors
from averager.storage.threads import count_cores, map_in_threads
from averager.tensors.geometry import (
    TensorPart,
    compute_c_strides,
    create_box_part,
    create_full_box,
    split_into_boxes,
)
from averager.tensors.lazy import Array, Tensor

_CHUNK_BYTES = 1 << 20  # of each tensor; it is still in the cache when it is summed
_BLOCK_ELEMENTS = 1 << 15  # for numpy's float64 temporaries
_MAX_THREADS = 16

type _Chunk = tuple[int, TensorPart]  # the index of a pair, and a part of its tensors


class Norms(NamedTuple):
    """Sums over the finite elements of a tensor, and of its difference from a second one."""

    squared_norm: float = 0.0
    squared_distance: float = 0.0  # infinite if the two differ in a non-finite element
    nonfinite_count: int = 0

    @property
    def relative_distance(self) -> float:
        if not self.squared_distance:
            return 0.0
        return math.sqrt(self.squared_distance / self.squared_norm) if self.squared_norm else math.inf


def add_norms(parts: Sequence[Norms]) -> Norms:
    return Norms(*map(sum, zip(*parts, strict=True)))


def compute_norms(pairs: Sequence[Sequence[Tensor]], files: Sequence[File]) -> list[Norms]:
    """Return the norms for each of `pairs`, which is one tensor or two of the same shape in `files`."""
    element_count = sum(tensor.size for pair in pairs for tensor in pair)
    compiled = kernel_loader.load_compiled_module("averager.engine.compiled_norms", element_count)
    buffers = threading.local()

    def process_chunks(chunks: list[_Chunk]) -> tuple[list[Norms], list[ChunkChecksum]]:
        sizes = [part.size * ITEMSIZES[tensor.dtype] for index, part in chunks for tensor in pairs[index]]
        offsets = np.cumsum([0, *(size + -size % 16 for size in sizes)]).tolist()
        if len(getattr(buffers, "data", ())) < offsets[-1]:
            buffers.data = np.empty(offsets[-1], np.uint8)
        views = (buffers.data[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False))
        batch, rows = ReadBatch(descriptors), []
        for index, part in chunks:
            row = [(tensor, next(views)) for tensor in pairs[index]]
            for tensor, view in row:
                tensor.read(part, view.data, batch)
            rows.append([_get_real_values(view, tensor.dtype) for tensor, view in row])
        batch.flush()
        return [_compute_chunk_norms(row[0], row[-1], compiled) for row in rows], batch.checksums

    batches = list(_split_into_batches(pairs))
    with open_descriptors(files) as descriptors:
        is_remote, thread_count = any(file.is_remote for file in files), min(count_cores(), _MAX_THREADS)
        results = map_in_threads(process_chunks, batches, thread_count=thread_count, remote=is_remote)
    for file in files:
        file.verify_unchanged()
    totals, verifier = [Norms()] * len(pairs), ChecksumVerifier([], set())
    for chunks, (chunk_norms, checksums) in zip(batches, results, strict=True):
        for (index, _), norms in zip(chunks, chunk_norms, strict=True):
            totals[index] = add_norms([totals[index], norms])
        for checksum in checksums:
            verifier.add(checksum)
    verifier.verify_incomplete_regions()
    return totals


def _split_into_batches(pairs: Sequence[Sequence[Tensor]]) -> Iterator[list[_Chunk]]:
    """Split large tensors and group small ones."""
    batch: list[_Chunk] = []
    batch_bytes = 0
    for index, pair in enumerate(pairs):
        itemsize = max(ITEMSIZES[tensor.dtype] for tensor in pair)
        for part in _split_into_parts(pair, _CHUNK_BYTES // itemsize):
            if batch and batch_bytes + part.size * itemsize > _CHUNK_BYTES:
                yield batch
                batch, batch_bytes = [], 0
            batch.append((index, part))
            batch_bytes += part.size * itemsize
    if batch:
        yield batch


def _split_into_parts(pair: Sequence[Tensor], limit: int) -> Iterator[TensorPart]:
    size, shape = pair[0].size, pair[0].shape
    if not size or all(tensor.is_contiguous for tensor in pair):
        return (TensorPart(start, min(limit, size - start)) for start in range(0, size, limit))
    if not all(tensor.is_splittable for tensor in pair):
        return iter([create_box_part(shape, create_full_box(shape))])
    layouts = Counter(tensor.strides or compute_c_strides(shape) for tensor in pair)
    return (create_box_part(shape, box) for box in split_into_boxes(shape, limit, layouts))


class _Values(NamedTuple):
    bits: Array
    dtype: str

    def decode_block(self, block: slice) -> Array:
        bits = self.bits[block]
        return (decode_floats(bits, self.dtype) if self.dtype in FLOAT_FORMATS else bits).astype(np.float64)


def _get_real_values(data: Array, dtype: str) -> _Values:
    dtype = COMPLEX_COMPONENT_DTYPES.get(dtype, dtype)
    return _Values(data.view(STORAGE_DTYPES[dtype]), dtype)


def _compute_chunk_norms(first: _Values, second: _Values, compiled: Any) -> Norms:
    parts, start = [], 0
    if compiled:
        start, squared_norm, squared_distance = compiled.sum_squares(*first, *second)
        parts.append(Norms(squared_norm, squared_distance))
    with np.errstate(all="ignore"):
        for offset in range(start, first.bits.size, _BLOCK_ELEMENTS):
            parts.append(_compute_block_norms(first, second, slice(offset, offset + _BLOCK_ELEMENTS)))
    return add_norms(parts)


def _compute_block_norms(first: _Values, second: _Values, block: slice) -> Norms:
    values, others = first.decode_block(block), second.decode_block(block)
    difference = values - others
    if first.dtype not in FLOAT_FORMATS:  # float64 cannot tell large integers apart
        difference[(difference == 0) & (first.bits[block] != second.bits[block])] = 1
    squared_norm, squared_distance = (float(np.einsum("i,i", each, each)) for each in (values, difference))
    if math.isfinite(squared_norm + squared_distance):
        return Norms(squared_norm, squared_distance)
    is_finite = np.isfinite(values)
    is_equal = (values == others) | (np.isnan(values) & np.isnan(others))
    distance = np.where(np.isnan(difference), np.inf, difference)[~is_equal]
    return Norms(
        float(np.square(values[is_finite]).sum()), float(np.square(distance).sum()), int((~is_finite).sum())
    )
