"""Arrays in zarr 2 and 3, as Orbax writes them.

A chunk is often a whole array in one zstd frame. tensorstore would decode all of it for any slice,
so the frames are streamed instead.
"""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from averager.dtypes import ITEMSIZES, STORAGE_DTYPES
from averager.engine.draft import Segment, cut
from averager.storage.files import BLOCK_BYTES, BytesFile, Region, create_corrupt_file_error
from averager.storage.streams import RegionStream, StreamedFile
from averager.tensors.geometry import Shape, compute_c_strides
from averager.tensors.lazy import Stored, Tensor, UnreadableTensor, create_unsupported_tensor

from ..tiles import TiledTensor
from .stores import DirectoryStore, create_incomplete_error

MAX_CHUNKS = 16_384  # of one array
_MAX_HEADER_BYTES = 1 << 16
_MAX_ZSTD_RATIO = 1 << 15
_MAX_ZSTD_WINDOW_BYTES = 8 << 20  # enough for every level up to 19
_ABSENT_OFFSET = 2**64 - 1
_ZARR2_DTYPES = {dtype.str: name for name, dtype in STORAGE_DTYPES.items() if dtype.name == name}
_ZEROS = Region.from_file(BytesFile(bytes(16), "zeros"))


class _Header(NamedTuple):
    dtype: str
    shape: Shape
    chunk_shape: Shape
    codecs: list[str]  # applied to the little-endian bytes of a chunk in C order
    fill_value: Any
    key_prefix: tuple[str, ...]
    key_separator: str
    shard_shape: Shape | None = None  # a shard contains several chunks, and ends with their index


def read_array(store: DirectoryStore, name: str, *, stores_all_chunks: bool) -> tuple[Tensor, Shape]:
    """Return an array and its chunk shape. Unless `stores_all_chunks`, a chunk of zeros may be absent."""
    header = _read_header(store, name)
    if header.dtype not in ITEMSIZES:
        return create_unsupported_tensor(header.dtype), ()
    if header.codecs not in ([], ["zstd"]):
        return UnreadableTensor(f"is encoded with {header.codecs}; save it with Orbax's defaults"), ()
    if not math.prod(header.shape):
        return Stored(header.dtype, header.shape, _ZEROS), header.chunk_shape
    if math.prod(_count_chunks(header.shape, header.chunk_shape)) > MAX_CHUNKS:
        return UnreadableTensor(f"has over {MAX_CHUNKS:,} chunks; save it with a larger chunk_byte_size"), ()
    tiles = []
    for offsets, region in _iter_chunks(store, name, header):
        if region is None and (stores_all_chunks or header.fill_value not in (None, 0)):
            raise create_incomplete_error(store.label, f"a chunk of tensor {name!r}")
        tiles.append((offsets, _create_tile(header, offsets, region)))
    tensor = tiles[0][1] if len(tiles) == 1 else TiledTensor(header.dtype, header.shape, tiles)
    return tensor, header.chunk_shape


def _create_tile(header: _Header, offsets: Shape, region: Region | None) -> Tensor:
    """A chunk at an edge is stored whole, and only its start belongs to the array."""
    axes = zip(header.chunk_shape, header.shape, offsets, strict=True)
    shape = [min(side, extent - offset) for side, extent, offset in axes]
    if region is None:
        return Stored(header.dtype, shape, _ZEROS, 0, [0] * len(shape))
    size = math.prod(header.chunk_shape) * ITEMSIZES[header.dtype]
    is_plausible = size <= region.size * _MAX_ZSTD_RATIO if header.codecs else size == region.size
    if not is_plausible:
        raise ValueError(f"a chunk of {size} bytes is stored in {region.size}")
    if header.codecs:
        region = Region.from_file(StreamedFile(_ZstdDecoder, region, size))
    return Stored(header.dtype, shape, region, 0, compute_c_strides(header.chunk_shape))


class _ZstdDecoder:
    def __init__(self, region: Region) -> None:
        import zstandard

        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW_BYTES)
        read_size = min(region.size, BLOCK_BYTES if region.file.is_remote else BLOCK_BYTES // 8)
        self._stream = decompressor.stream_reader(RegionStream(region), read_size)
        self._label, self._error_type = region.file.label, zstandard.ZstdError

    def readinto(self, buffer: memoryview, /) -> int:
        try:
            return self._stream.readinto(buffer)
        except self._error_type:
            raise create_corrupt_file_error(self._label, "has a chunk that cannot be decompressed") from None


def _read_header(store: DirectoryStore, name: str) -> _Header:
    region = store.get_value(f"{name}/.zarray") or store.get_value(f"{name}/zarr.json")
    if region is None or region.size > _MAX_HEADER_BYTES:
        raise create_incomplete_error(store.label, f"the header of tensor {name!r}")
    fields = json.loads(region.read())
    header = _parse_zarr2_header(fields) if fields["zarr_format"] == 2 else _parse_zarr3_header(fields)
    sides = (*header.chunk_shape, *(header.shard_shape or ()))
    is_integral = all(type(size) is int and 0 <= size < 2**62 for size in (*sides, *header.shape))
    if not is_integral or 0 in sides:
        raise ValueError(f"tensor {name!r} has an invalid shape")
    return header


def _parse_zarr2_header(fields: Any) -> _Header:
    codecs = [codec["id"] for codec in (*(fields["filters"] or ()), fields["compressor"]) if codec]
    codecs += ["transpose"] if fields["order"] != "C" else []
    dtype = _ZARR2_DTYPES.get(fields["dtype"], fields["dtype"])
    separator = fields.get("dimension_separator", ".")
    shape, chunk_shape = tuple(fields["shape"]), tuple(fields["chunks"])
    return _Header(dtype, shape, chunk_shape, codecs, fields["fill_value"], (), separator)


def _parse_zarr3_header(fields: Any) -> _Header:
    chunk_shape, shard_shape = tuple(fields["chunk_grid"]["configuration"]["chunk_shape"]), None
    codecs = fields["codecs"]
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        is_at_end = sharding.get("index_location", "end") == "end"
        if is_at_end and _get_codec_names(sharding["index_codecs"]) == ["crc32c"]:
            shard_shape, chunk_shape, codecs = chunk_shape, tuple(sharding["chunk_shape"]), sharding["codecs"]
    encoding = fields["chunk_key_encoding"]
    prefix, separator = (("c",), "/") if encoding["name"] == "default" else ((), ".")
    separator = encoding.get("configuration", {}).get("separator", separator)
    dtype, shape, names = fields["data_type"], tuple(fields["shape"]), _get_codec_names(codecs)
    return _Header(dtype, shape, chunk_shape, names, fields["fill_value"], prefix, separator, shard_shape)


def _get_codec_names(codecs: list[Any]) -> list[str]:
    """Omit the codec that only specifies little-endian bytes."""
    little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
    return [codec["name"] for codec in codecs if codec not in (little_endian, {"name": "bytes"})]


def _count_chunks(shape: Shape, chunk_shape: Shape) -> list[int]:
    return [-(-extent // side) for extent, side in zip(shape, chunk_shape, strict=True)]


def _iter_grid(shape: Shape, chunk_shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Yield the grid indices of each chunk, and the offsets of its first element."""
    for indices in itertools.product(*map(range, _count_chunks(shape, chunk_shape))):
        yield indices, tuple(index * side for index, side in zip(indices, chunk_shape, strict=True))


def _iter_chunks(store: DirectoryStore, name: str, header: _Header) -> Iterator[tuple[Shape, Region | None]]:
    stored_shape = header.shard_shape or header.chunk_shape
    if any(stored % side for stored, side in zip(stored_shape, header.chunk_shape, strict=True)):
        raise ValueError(f"the chunks of tensor {name!r} do not divide its shards")
    for indices, offsets in _iter_grid(header.shape, stored_shape):
        key = header.key_separator.join([*header.key_prefix, *map(str, indices)]) or "0"
        region = store.get_value(f"{name}/{key}")
        if header.shard_shape is None:
            yield offsets, region
        else:
            yield from _iter_shard_chunks(header, header.shard_shape, offsets, region)


def _iter_shard_chunks(
    header: _Header, shard_shape: Shape, shard_offsets: Shape, shard: Region | None
) -> Iterator[tuple[Shape, Region | None]]:
    count = math.prod(_count_chunks(shard_shape, header.chunk_shape))
    if count > MAX_CHUNKS:
        raise ValueError(f"a shard has more than {MAX_CHUNKS:,} chunks")
    ranges = _read_shard_index(shard, count) if shard else [[_ABSENT_OFFSET, 0]] * count
    grid = _iter_grid(shard_shape, header.chunk_shape)
    for (_, chunk_offsets), (start, size) in zip(grid, ranges, strict=True):
        offsets = tuple(map(sum, zip(shard_offsets, chunk_offsets, strict=True)))
        if all(offset < extent for offset, extent in zip(offsets, header.shape, strict=True)):
            yield offsets, shard.part(start, size) if shard and start != _ABSENT_OFFSET else None


def _read_shard_index(shard: Region, chunk_count: int) -> Any:
    """Return the start and the size of each chunk."""
    trailer = shard.read(shard.size - 16 * chunk_count - 4, 16 * chunk_count + 4)
    index, checksum = trailer[:-4], int.from_bytes(trailer[-4:], "little")
    if google_crc32c.value(index) != checksum:
        raise ValueError("the index of a shard fails its CRC check")
    return np.frombuffer(index, "<u8").reshape(chunk_count, 2).tolist()


def build_array(tensor: Tensor, chunk_shape: Shape) -> dict[str, list[Segment]]:
    """Return the files of an uncompressed zarr 2 array. The input's chunks suit a sharded restore."""
    shape, dtype = tensor.shape, STORAGE_DTYPES[tensor.dtype]
    if len(chunk_shape) != len(shape) or any(
        extent % side for extent, side in zip(shape, chunk_shape, strict=True)
    ):
        chunk_shape = tuple(max(extent, 1) for extent in shape)
    header = {
        "zarr_format": 2,
        "shape": shape,
        "chunks": chunk_shape,
        "order": "C",
        "dimension_separator": ".",
        "dtype": dtype.str if dtype.name == tensor.dtype else tensor.dtype,
        **dict.fromkeys(("compressor", "filters", "fill_value")),
    }
    files: dict[str, list[Segment]] = {".zarray": [json.dumps(header).encode()]}
    for indices, offsets in _iter_grid(shape, chunk_shape):
        box = tuple(slice(offset, offset + side) for offset, side in zip(offsets, chunk_shape, strict=True))
        files[".".join(map(str, indices)) or "0"] = [cut(tensor, box)]
    return files
