"""The layout of an output, in which every byte has its offset before any tensor is computed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from zlib_ng.zlib_ng import crc32, crc32_combine

from averager.engine.operations import AveragedTensor
from averager.storage.files import ReadBatch, Region
from averager.tensors.geometry import Box, TensorPart, create_box_part, get_box_shape
from averager.tensors.lazy import Array, Tensor


class DeferredSegment:
    """Bytes of a known size that depend on the CRCs of tensors, and are therefore written last."""

    __slots__ = ()
    nbytes: int

    def compute_bytes(self, crcs: Mapping[int, int]) -> bytes:
        """Return the bytes. `crcs` maps the `id` of each tensor to its CRC-32."""
        raise NotImplementedError


type Segment = bytes | Tensor | DeferredSegment
type ComputeFunction = Callable[[Tensor], Array]
type WriterFunction = Callable[[str, ComputeFunction], None]


@dataclass
class Draft:
    """An output as a list of segments for each file. The engine fills in the tensors and checksums.

    Attributes:
        files: The segments (`bytes`, tensors and checksums) of each file, by its path inside the output
            directory. The path "" makes the output a single file.
        foreign: The classes that loading the output will import.
        dropped: The entries of the tree that the format cannot store.
        loader: A line of Python that loads the output, with `{path}` for its path.
        writers: A function for each path that only a library can write. It receives the path to write, and
            a function that computes a tensor as a numpy array.

    Example:
        >>> from averager.formats import Draft
        >>> Draft({"": [b"header"]}).is_folder, Draft({"index.json": [b"{}"]}).is_folder
        (False, True)
    """

    files: dict[str, list[Segment]]
    foreign: set[str] = field(default_factory=set)
    dropped: list[str] = field(default_factory=list)
    loader: str = ""
    writers: dict[str, WriterFunction] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        """Whether the output is a directory."""
        return "" not in self.files and "" not in self.writers


class Checksum(DeferredSegment):
    """A segment of four bytes: the little-endian CRC-32 of other segments.

    Args:
        of: The segments to checksum, in order. They may include other checksums.

    Example:
        >>> from averager.formats import Checksum, Draft
        >>> body = [b"123456789"]
        >>> draft = Draft({"": [*body, Checksum(body)]})
        >>> draft.files[""][-1].compute_bytes({}).hex()
        '2639f4cb'
    """

    nbytes = 4

    def __init__(self, of: Sequence[Segment]) -> None:
        self.of = of

    def compute_bytes(self, crcs: Mapping[int, int]) -> bytes:
        return compute_segments_crc(self.of, crcs).to_bytes(4, "little")


def compute_segments_crc(segments: Sequence[Segment], crcs: Mapping[int, int]) -> int:
    """Return the CRC-32 of consecutive segments. `crcs` maps the `id` of each tensor to its CRC-32."""
    crc = 0
    for segment in segments:
        if isinstance(segment, Tensor):
            crc = crc32_combine(crc, crcs[id(segment)], segment.nbytes)
        else:
            crc = crc32(segment if isinstance(segment, bytes) else segment.compute_bytes(crcs), crc)
    return crc


def get_segment_size(segment: Segment) -> int:
    return len(segment) if isinstance(segment, bytes) else segment.nbytes


def get_total_size(segments: Sequence[Segment]) -> int:
    return sum(map(get_segment_size, segments))


def cut(tensor: Tensor, box: Box) -> Tensor:
    """Return a rectangular part of a tensor, without reading it.

    Args:
        tensor: Any lazy tensor, including one that is yet to be averaged.
        box: One `slice(start, stop)` for each axis.

    Returns:
        A lazy tensor, to use as a segment or to pass to the `compute` function of a writer.

    Raises:
        ValueError: If `box` exceeds the shape of the tensor.

    Example:
        >>> from averager.formats import Tensor, cut
        >>> cut(Tensor("float32", (4, 6)), (slice(0, 2), slice(3, 6))).shape
        (2, 3)
    """
    if not all(0 <= side.start <= side.stop <= size for side, size in zip(box, tensor.shape, strict=True)):
        raise ValueError(f"The box {box} exceeds the tensor shape {tensor.shape}.")
    if get_box_shape(box) == tensor.shape:
        return tensor
    if isinstance(tensor, AveragedTensor):
        inputs = [_TensorSlice(source, box) for source in tensor.inputs]
        return AveragedTensor(tensor.name, inputs, tensor.operation, tensor.origin, object())
    return _TensorSlice(tensor, box)


class _TensorSlice(Tensor):
    __slots__ = ("base", "box", "is_splittable")

    def __init__(self, base: Tensor, box: Box) -> None:
        super().__init__(base.dtype, get_box_shape(box), base.origin)
        self.base, self.box, self.is_splittable = base, box, base.is_splittable

    @property
    def source_key(self) -> Hashable:
        return self.base.source_key, self.box

    def is_stored_in(self, region: Region) -> bool:
        return self.base.is_stored_in(region)

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        sides = zip(self.box, part.box or (), strict=True)
        box = tuple(slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in sides)
        self.base.read(create_box_part(self.base.shape, box), out, batch)
