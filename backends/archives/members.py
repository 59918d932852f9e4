"""The members of an archive as `Place` objects, which any format can read."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from averager.errors import FormatError, UnknownFormatError
from averager.redaction import redact_url
from averager.storage.files import BLOCK_BYTES, File, Region, create_corrupt_file_error
from averager.storage.places import Place, is_safe_relative_path

MAX_MEMBERS = 50_000
_MAX_DIRECTORY_DEPTH = 32
_MAX_ARCHIVE_DEPTH = 2  # an archive in an archive
_BASE_UNPACKED_BYTES, _MAX_COMPRESSION_RATIO = 256 << 20, 100  # weights hardly compress
_MEMBER_OVERHEAD_BYTES = 4096
_REMEDY = "Copy or save the archive again"
_MACOS_METADATA = re.compile(r"(^|/)(__MACOSX/.*|\._[^/]*|\.DS_Store)$")

type _Directory = dict[str, _Directory | str]  # a file is represented by its name in the archive


class MemberIndex(NamedTuple):
    sizes: Mapping[str, int]  # of the regular files, by their names in the archive
    open_member: Callable[[str], Region]
    link_names: Sequence[str] = ()  # with all else that is neither a file nor a directory


class UnpackLimit:
    """The bytes that an archive may unpack to, together with the archives inside it."""

    def __init__(self, archive_size: int) -> None:
        self._max_bytes = _BASE_UNPACKED_BYTES + _MAX_COMPRESSION_RATIO * archive_size
        self._sizes: dict[str, int] = {}
        self._total_bytes = 0

    def reserve_bytes(self, label: str, size: int, member_count: int = 0) -> None:
        """Set the unpacked size of the archive `label`, and raise if the total is too large."""
        size += member_count * _MEMBER_OVERHEAD_BYTES
        self._total_bytes += size - self._sizes.get(label, 0)
        self._sizes[label] = size
        if member_count > MAX_MEMBERS or self._total_bytes > self._max_bytes:
            self._total_bytes -= self._sizes.pop(label)
            raise UnknownFormatError(
                f"The archive {label} has more than {MAX_MEMBERS:,} members, or unpacks to more than "
                f"{self._max_bytes >> 20} MB. Unpack the checkpoint.",
                code="limit_exceeded",
                path=label,
            )


class ArchiveMember(Place):
    """A file or a directory in an archive. Its `path` is only a label."""

    unpack_limit: UnpackLimit | None = None
    archive_depth = 1  # the number of archives around it

    def __init__(self, path: str, node: _Directory | str, open_member: Callable[[str], Region]) -> None:
        is_file = isinstance(node, str)
        self._children = {} if isinstance(node, str) else node
        names = {name: isinstance(self._children[name], dict) for name in sorted(self._children)}
        super().__init__(path, None if is_file else names)
        self._node, self._open_member = node, open_member
        self.parent = Place(path, {})  # nothing outside the archive is reachable from a member

    @cached_property
    def region(self) -> Region:
        if not isinstance(self._node, str):
            raise create_corrupt_file_error(self.label, "is a directory, but a file is expected", _REMEDY)
        return self._open_member(self._node)

    @cached_property
    def file(self) -> File:
        region = self.region
        # Larger members are checked as they are read, which saves a pass over them.
        if region.crc and region.size <= BLOCK_BYTES and region.compute_crc() != region.crc:
            raise create_corrupt_file_error(self.label, "fails its CRC check", _REMEDY)
        return _MemberFile(region, self.label)

    def __truediv__(self, name: str) -> "ArchiveMember":
        if name not in self._children:
            raise create_corrupt_file_error(self.label, f"does not contain {name!r}", _REMEDY)
        child = ArchiveMember(f"{self.path}/{name}", self._children[name], self._open_member)
        child.parent, child.unpack_limit, child.archive_depth = self, self.unpack_limit, self.archive_depth
        return child


class _MemberFile(File):
    def __init__(self, region: Region, label: str) -> None:
        self.region, self.label, self.size, self.is_remote = region, label, region.size, region.file.is_remote

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        self.region.file.read_into(self.region.start + offset, buffers)


class OpenedArchive(NamedTuple):
    root: ArchiveMember
    invalid_names: list[str]  # links, duplicates, and names that would be unpacked outside the directory
    macos_names: list[str]


def open_archive(archive: Place, read_index: Callable[[Place, UnpackLimit], MemberIndex]) -> OpenedArchive:
    outer = archive if isinstance(archive, ArchiveMember) else None
    depth = outer.archive_depth + 1 if outer else 1
    if depth > _MAX_ARCHIVE_DEPTH:
        raise FormatError(
            f"{archive.label} is nested in {_MAX_ARCHIVE_DEPTH} other archives. Unpack the outer one.",
            code="limit_exceeded",
            path=archive.label,
        )
    limit = (outer and outer.unpack_limit) or UnpackLimit(archive.file.size)
    index = read_index(archive, limit)
    limit.reserve_bytes(archive.label, sum(index.sizes.values()), len(index.sizes))
    tree: _Directory = {}
    invalid_names, macos_names = list(index.link_names), []
    for name in index.sizes:
        if _MACOS_METADATA.search(name):
            macos_names.append(name)
        elif not _insert_member(tree, name):
            invalid_names.append(name)
    root = ArchiveMember(redact_url(archive.path), tree, index.open_member)
    root.unpack_limit, root.archive_depth = limit, depth
    return OpenedArchive(root, invalid_names, macos_names)


def _insert_member(directory: _Directory, name: str) -> bool:
    """Return False if `name` would be unpacked outside the directory, or another member has it."""
    components = [component for component in re.split("/+", name) if component != "."]
    if not is_safe_relative_path("/".join(components)) or len(components) > _MAX_DIRECTORY_DEPTH:
        return False
    for component in components[:-1]:
        child = directory.setdefault(component, {})
        if isinstance(child, str):
            return False
        directory = child
    return directory.setdefault(components[-1], name) == name
