"""The tar container, plain or gzipped, by byte range."""

import functools
import itertools
import tarfile
from collections.abc import Iterator, Mapping, Sequence

from zlib_ng import gzip_ng, zlib_ng

from averager.engine.draft import Segment, get_total_size
from averager.storage.files import BLOCK_BYTES, Region
from averager.storage.places import Place
from averager.storage.streams import RegionStream, StagedFile

from .members import MAX_MEMBERS, MemberIndex, UnpackLimit

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_HEADER_BYTES = 1 << 14


def is_tar(file: Place) -> bool:
    header = file.head
    if header.startswith(_GZIP_MAGIC):
        try:
            compressed = file.file.read(0, min(file.file.size, 4096))
            header = zlib_ng.decompressobj(31).decompress(compressed, tarfile.BLOCKSIZE)
        except zlib_ng.error:  # type: ignore[misc]
            return False
    return header[257:262] == b"ustar"


def read_index(archive: Place, limit: UnpackLimit) -> MemberIndex:
    region = Region.from_file(archive.file)
    if archive.head.startswith(_GZIP_MAGIC):
        decompress = functools.partial(_decompress_gzip, limit, archive.label)
        region = Region.from_file(StagedFile.from_unknown_size(decompress, [region]))
    regions, link_names = {}, []
    for member in _list_members(region):
        if member.isreg() and not member.issparse():
            regions[member.name] = region.part(member.offset_data, member.size)
        elif not member.isdir():
            link_names.append(member.name)
    return MemberIndex({name: part.size for name, part in regions.items()}, regions.__getitem__, link_names)


class _HeaderStream(RegionStream):
    """Limits reads, since `tarfile` reads an extended header of whatever length it claims."""

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise ValueError(f"a member's header is longer than {_MAX_HEADER_BYTES} bytes")
        return super().read(size) or b""


def _list_members(region: Region) -> list[tarfile.TarInfo]:
    try:
        with tarfile.open(fileobj=_HeaderStream(region), mode="r:", encoding="utf-8") as archive:
            members = list(itertools.islice(archive, 2 * MAX_MEMBERS))
            # tarfile takes a corrupt header for the end of the archive.
            is_complete = not any(region.read(archive.offset, tarfile.BLOCKSIZE))
    except tarfile.TarError:
        is_complete = False
    if not is_complete:
        raise ValueError(f"a member's header is corrupt, or it has more than {MAX_MEMBERS:,} members")
    return members


def _decompress_gzip(limit: UnpackLimit, label: str, regions: Sequence[Region]) -> Iterator[bytes]:
    size = 0
    try:
        with gzip_ng.open(RegionStream(regions[0])) as stream:  # type: ignore[no-untyped-call]
            while block := stream.read(BLOCK_BYTES):
                size += len(block)
                limit.reserve_bytes(label, size)
                yield block
    except (EOFError, gzip_ng.BadGzipFile, zlib_ng.error):  # type: ignore[misc]
        raise ValueError("it cannot be decompressed") from None


def build_archive(files: Mapping[str, Sequence[Segment]], prefix: str, comment: bytes) -> list[Segment]:
    """Return an uncompressed archive. `comment` follows its end marker, where no reader looks."""
    segments: list[Segment] = []
    for name, content in files.items():
        member = tarfile.TarInfo(f"./{prefix}{name}")
        member.size = get_total_size(content)
        padding = bytes(-member.size % tarfile.BLOCKSIZE)
        segments += [member.tobuf(tarfile.PAX_FORMAT, "utf-8"), *content, padding]
    trailer_size = 3 * tarfile.BLOCKSIZE
    trailer_size += -(get_total_size(segments) + trailer_size) % tarfile.RECORDSIZE
    return [*segments, comment.rjust(trailer_size, b"\0")]
