"""Reads and writes zip archives by byte range.

`zipfile` cannot write members in parallel or defer their CRCs, and it takes longer to parse the central
directory of a large checkpoint than all the rest of planning.
"""

import io
import struct
from collections.abc import Iterator, Mapping, Sequence

from zlib_ng import zlib_ng

from averager.engine.draft import DeferredSegment, Segment, compute_segments_crc, get_total_size
from averager.storage.files import BLOCK_BYTES, Region, create_corrupt_file_error
from averager.storage.streams import StagedFile

from .errors import UnsupportedInputError

MAGIC = b"PK\x03\x04"  # the signature of a local file header
_ENTRY_MAGIC, _END_MAGIC = b"PK\x01\x02", b"PK\x05\x06"
_END64_MAGIC, _LOCATOR64_MAGIC = b"PK\x06\x06", b"PK\x06\x07"
_END = struct.Struct("<4s4H2IH")
_END64 = struct.Struct("<4sQ2H2I4Q")
_LOCATOR64 = struct.Struct("<4sIQI")
_ENTRY = struct.Struct("<4s4x2H4x3I3H8xI")
_COMMON_FIELDS = struct.Struct("<5H3IH")  # of a local header and a central directory entry
_LOCAL_HEADER_BYTES = 30
_ENCRYPTED, _HAS_DESCRIPTOR, _UTF8 = 1, 8, 0x800  # flags
_STORED, _DEFLATED = 0, 8  # compression methods
_ZIP64_EXTRA_ID = 1
_DOS_DATE_1980 = 0x21
_ALIGNMENT = 64
_MAX32 = 0xFFFFFFFF
_MAX_DEFLATE_RATIO = 1032
_MAX_DIRECTORY_BYTES = 200_000_000


def has_top_directory(head: bytes) -> bool:
    """Return whether `head` starts a zip archive whose first member is in a directory, as torch's are."""
    name = head[_LOCAL_HEADER_BYTES:][: int.from_bytes(head[26:28], "little")]
    return head.startswith(MAGIC) and (b"/" in name or not name)


class ZipReader:
    """The members of a zip archive. Use it inside `translate_parse_errors`."""

    def __init__(self, region: Region, *, is_torch_archive: bool = False) -> None:
        """If `is_torch_archive`, member names omit the top directory, which torch names after the file."""
        self._region, self._is_torch_archive = region, is_torch_archive
        # By name: flags, method, CRC, compressed size, size, header offset and name length.
        self._entries: dict[str, tuple[int, ...]] = {}
        self._inflated_members: dict[str, Region] = {}  # so that tied tensors share one region
        directory_offset, directory_size = self._find_directory()
        if directory_size > _MAX_DIRECTORY_BYTES:
            cause = f"the zip directory is larger than {_MAX_DIRECTORY_BYTES:,} bytes"
            raise UnsupportedInputError(cause, "limit_exceeded")
        self._parse_directory(region.read(directory_offset, directory_size))
        offsets = sorted(entry[5] for entry in self._entries.values())
        if offsets and offsets[-1] >= directory_offset:
            raise ValueError("a member starts after the zip directory")
        self._next_offsets = dict(zip(offsets, [*offsets[1:], directory_offset], strict=False))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get_member_sizes(self) -> dict[str, int]:
        """Return the uncompressed size that the directory specifies for each member."""
        return {
            name: compressed_size if method == _STORED else size
            for name, (_, method, _, compressed_size, size, _, _) in self._entries.items()
        }

    def get_member(self, name: str) -> Region:
        if (entry := self._entries.get(name)) is None:
            raise ValueError(f"member {name!r} is missing")
        flags, method, crc, compressed_size, size, offset, name_length = entry
        if flags & _ENCRYPTED:
            raise UnsupportedInputError(f"member {name!r} is encrypted", "unsupported_archive")
        if not compressed_size:  # saves reading the local header; ZeRO-3 files have one per parameter
            return self._region.part(offset, 0)
        # The data ends at the next member, minus the data descriptor. If that start has torch's alignment and
        # a CRC verifies it, the local header is not needed, which saves one read or request per tensor.
        descriptor_size = 0
        if flags & _HAS_DESCRIPTOR:
            descriptor_size = 16 if offset < _MAX32 and compressed_size < _MAX32 else 24
        start = self._next_offsets[offset] - descriptor_size - compressed_size
        extra_length = start - offset - _LOCAL_HEADER_BYTES - name_length
        if self._is_torch_archive and crc and start % _ALIGNMENT == 0 and 0 <= extra_length < 256:
            region = Region(self._region.file, self._region.start + start, compressed_size, crc)
        else:
            name_length, extra_length = struct.unpack("<2H", self._region.read(offset + 26, 4))
            start = offset + _LOCAL_HEADER_BYTES + name_length + extra_length
            region = self._region.part(start, compressed_size, crc)
        if method == _STORED:
            return region
        if method != _DEFLATED:
            cause = f"member {name!r} uses compression method {method}, but only deflate is supported"
            raise UnsupportedInputError(cause, "unsupported_archive")
        inflated = StagedFile(_inflate_member, [region], min(size, compressed_size * _MAX_DEFLATE_RATIO))
        return self._inflated_members.setdefault(name, Region.from_file(inflated))

    def _find_directory(self) -> tuple[int, int]:
        """Return the offset and size of the central directory."""
        for tail_size in (128, 66_000):  # the second allows for an archive comment
            tail = self._region.read(max(0, self._region.size - tail_size))
            end_offset = tail.rfind(_END_MAGIC, 0, len(tail) - _END.size + 4)
            if end_offset >= _LOCATOR64.size:
                magic, _, end64_offset, _ = _LOCATOR64.unpack_from(tail, end_offset - _LOCATOR64.size)
                if magic == _LOCATOR64_MAGIC:
                    *_, size, offset = _END64.unpack(self._region.read(end64_offset, _END64.size))
                else:
                    *_, size, offset, _ = _END.unpack_from(tail, end_offset)
                return offset, size
        raise ValueError("the zip directory is missing")

    def _parse_directory(self, directory: bytes) -> None:
        cursor = 0
        while cursor < len(directory):
            entry = _ENTRY.unpack_from(directory, cursor)
            magic, flags, method, crc, compressed_size, size = entry[:6]
            name_length, extra_length, comment_length, offset = entry[6:]
            if magic != _ENTRY_MAGIC:
                raise ValueError("an entry of the zip directory has an invalid signature")
            cursor += _ENTRY.size + name_length
            if size == _MAX32 or compressed_size == _MAX32 or offset == _MAX32:
                extra = directory[cursor : cursor + extra_length]
                size, compressed_size, offset = _resolve_zip64_fields(extra, size, compressed_size, offset)
            name = directory[cursor - name_length : cursor].decode(errors="surrogateescape")
            key = name.partition("/")[2] if self._is_torch_archive else name
            self._entries[key] = flags, method, crc, compressed_size, size, offset, name_length
            cursor += extra_length + comment_length


def _resolve_zip64_fields(extra: bytes, *fields: int) -> list[int]:
    """Return `fields`, with those that overflowed 32 bits taken from the zip64 extra field."""
    while (header := struct.unpack_from("<2H", extra))[0] != _ZIP64_EXTRA_ID:
        extra = extra[4 + header[1] :]
    zip64_values = list(struct.unpack_from(f"<{header[1] // 8}Q", extra, 4))
    return [zip64_values.pop(0) if field == _MAX32 else field for field in fields]


def _inflate_member(regions: Sequence[Region]) -> Iterator[bytes]:
    region, decoder, crc = regions[0], zlib_ng.decompressobj(-15), 0
    try:
        for block in region.iter_blocks():
            while data := decoder.decompress(block, BLOCK_BYTES):
                block, crc = decoder.unconsumed_tail, zlib_ng.crc32(data, crc)
                yield data
    except zlib_ng.error:  # type: ignore[misc]
        crc = -1
    if region.crc and crc != region.crc:
        raise create_corrupt_file_error(region.file.label, "has a member that fails its CRC check")


def build_archive(
    members: Mapping[str, Sequence[Segment]], name_prefix: str = "", comment: bytes = b""
) -> list[Segment]:
    """Return an uncompressed archive whose members are aligned, as `torch.load(mmap=True)` requires."""
    segments: list[Segment] = []
    headers: list[_LocalHeader] = []
    offset = 0
    for name, content in members.items():
        headers.append(header := _LocalHeader(name_prefix + name, content, offset))
        segments += [header, *content]
        offset += header.nbytes + get_total_size(content)
    directory = _CentralDirectory(headers)
    count, size = len(members), directory.nbytes
    count16, size32, offset32 = min(count, 0xFFFF), min(size, _MAX32), min(offset, _MAX32)
    end = _END64.pack(_END64_MAGIC, _END64.size - 12, 45, 45, 0, 0, count, count, size, offset)
    end += _LOCATOR64.pack(_LOCATOR64_MAGIC, 0, offset + size, 1)
    end += _END.pack(_END_MAGIC, 0, 0, count16, count16, size32, offset32, len(comment))
    return [*segments, directory, end + comment]


def _encode_name(name: str) -> tuple[bytes, int]:
    """Return the bytes and flags of a member's name. A name in another encoding keeps its bytes."""
    try:
        return name.encode(), 0 if name.isascii() else _UTF8
    except UnicodeEncodeError:
        return name.encode(errors="surrogateescape"), 0


class _LocalHeader(DeferredSegment):
    """The local header of a member. Its bytes are not cached, as an archive may have 100,000 members."""

    __slots__ = ("_name", "_offset", "content", "nbytes")

    def __init__(self, name: str, content: Sequence[Segment], offset: int) -> None:
        self._name, self.content, self._offset = name, content, offset
        self.nbytes = len(self._pack_header(0))

    def compute_bytes(self, crcs: Mapping[int, int]) -> bytes:
        return self._pack_header(compute_segments_crc(self.content, crcs))

    def pack_directory_entry(self, crc: int) -> bytes:
        fields, name, zip64_sizes = self._pack_common_fields(crc)
        extra = struct.pack("<2H3Q", _ZIP64_EXTRA_ID, 24, *zip64_sizes, self._offset) if zip64_sizes else b""
        entry_fields = struct.pack("<4H2I", len(extra), 0, 0, 0, 0, _MAX32 if zip64_sizes else self._offset)
        return _ENTRY_MAGIC + fields[:2] + fields + entry_fields + name + extra

    def _pack_header(self, crc: int) -> bytes:
        fields, name, zip64_sizes = self._pack_common_fields(crc)
        extra = struct.pack("<2H2Q", _ZIP64_EXTRA_ID, 16, *zip64_sizes) if zip64_sizes else b""
        padding = -(self._offset + _LOCAL_HEADER_BYTES + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
        return MAGIC + fields + struct.pack("<H", len(extra)) + name + extra

    def _pack_common_fields(self, crc: int) -> tuple[bytes, bytes, tuple[int, ...]]:
        """Return the fields that the header and the directory entry share, the name, and any zip64 sizes."""
        (name, flags), size = _encode_name(self._name), get_total_size(self.content)
        is_zip64 = size >= _MAX32 or self._offset >= _MAX32
        version, size32 = (45, _MAX32) if is_zip64 else (20, size)
        fields = _COMMON_FIELDS.pack(
            version, flags, _STORED, 0, _DOS_DATE_1980, crc, size32, size32, len(name)
        )
        return fields, name, (size, size) if is_zip64 else ()


class _CentralDirectory(DeferredSegment):
    def __init__(self, headers: Sequence[_LocalHeader]) -> None:
        self._headers = headers
        self.nbytes = sum(len(header.pack_directory_entry(0)) for header in headers)

    def compute_bytes(self, crcs: Mapping[int, int]) -> bytes:
        entries = io.BytesIO()
        for header in self._headers:
            entries.write(header.pack_directory_entry(compute_segments_crc(header.content, crcs)))
        return entries.getvalue()
