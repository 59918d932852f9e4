"""Verifies the stored CRCs of input regions, by combining the CRCs of the chunks that were read."""

from collections.abc import Iterator, Sequence

from zlib_ng.zlib_ng import crc32_combine

from averager.engine.tasks import TensorTask
from averager.errors import FormatError
from averager.storage.files import ChunkChecksum, Region


class RangeChecksums:
    """The ranges of one region whose CRCs are known."""

    __slots__ = ("ranges",)

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int, int]] = []  # offset, size and CRC

    def add(self, offset: int, size: int, crc: int) -> None:
        """Add a range, merging it with the previous range if the two are adjacent."""
        if self.ranges and sum(self.ranges[-1][:2]) == offset:
            offset, previous_size, previous_crc = self.ranges.pop()
            size, crc = previous_size + size, crc32_combine(previous_crc, crc, size)
        self.ranges.append((offset, size, crc))

    def iter_ranges(self, region_size: int) -> Iterator[tuple[int, int, int | None]]:
        """Yield ranges that cover the region exactly once. The CRC of a gap is None."""
        end = 0
        for offset, size, crc in [*sorted(self.ranges), (region_size, 0, 0)]:
            if offset > end:
                yield end, offset - end, None
            if offset >= end:
                yield offset, size, crc
                end = offset + size

    def compute_crc(self, region: Region) -> int:
        """Return the CRC of the whole region. This reads the gaps that views and strides leave."""
        total = 0
        for offset, size, known_crc in self.iter_ranges(region.size):
            crc = region.part(offset, size).compute_crc() if known_crc is None else known_crc
            total = crc32_combine(total, crc, size)
        return total


class ChecksumVerifier:
    """Checks every region that `tasks` read from against its stored CRC.

    `verified_regions` is shared between passes, so that a region with gaps is read in full only once.
    """

    def __init__(self, tasks: Sequence[TensorTask], verified_regions: set[Region]) -> None:
        self._tasks, self._verified_regions = tasks, verified_regions
        self._incomplete: dict[Region, RangeChecksums] = {}

    def add(self, chunk: ChunkChecksum) -> None:
        """Record the CRC of a chunk, and verify its region once all of the region has been read."""
        region = chunk.region
        if chunk.size == region.size:
            self._verify_crc(region, chunk.crc)
            self._incomplete.pop(region, None)
            return
        checksums = self._incomplete.get(region) or self._incomplete.setdefault(region, RangeChecksums())
        if chunk.size:
            checksums.add(chunk.offset, chunk.size, chunk.crc)
            _, size, crc = checksums.ranges[-1]
            if size == region.size:
                self._verify_crc(region, crc)
                del self._incomplete[region]

    def verify_incomplete_regions(self) -> None:
        for region, checksums in self._incomplete.items():
            if region not in self._verified_regions:
                self._verify_crc(region, checksums.compute_crc(region))
                self._verified_regions.add(region)

    def _verify_crc(self, region: Region, crc: int) -> None:
        if crc == region.crc:
            return
        names = (task.name for task in self._tasks if any(each.is_stored_in(region) for each in task.inputs))
        name, path = next(names, ""), region.file.label
        subject = f"tensor {name!r}" if name else f"the data at offset {region.start}"
        raise FormatError(
            f"{path} is corrupt: {subject} has the CRC {crc:08x}, but {region.crc:08x} is stored. "
            "Copy the file again, or omit it.",
            code="corrupt_file",
            path=path,
            tensor=name or None,
        )
