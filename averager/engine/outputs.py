"""The destinations of a job: new arrays in memory, or the files of a draft.

Tensors whose inputs are all transposed in the same way are merged in their storage order, and only the result
is transposed afterwards. That avoids reading every input in short runs.
"""

import errno
import os
import shutil
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np

from averager.dtypes import STORAGE_DTYPES
from averager.engine.draft import (
    ComputeFunction,
    DeferredSegment,
    Draft,
    Segment,
    compute_segments_crc,
    get_segment_size,
    get_total_size,
)
from averager.engine.operations import AveragedTensor
from averager.engine.tasks import TensorTask
from averager.errors import OutputError
from averager.storage.descriptors import write_at
from averager.storage.files import File, LocalFile, Region
from averager.tensors.geometry import Shape, compute_c_strides, invert_permutation, permute_items
from averager.tensors.lazy import InMemoryTensor, Stored, Tensor, copy_in_tiles


class ArrayOutput:
    """Named tensors to compute into new arrays. Tied tensors are computed once, and stay tied."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tasks: list[TensorTask] = []
        self._identities = {name: tensor.identity for name, tensor in tensors.items()}
        self._results: dict[Hashable, InMemoryTensor] = {}
        for name, tensor in tensors.items():
            if self._identities[name] not in self._results:
                self._results[self._identities[name]] = self._add_task(name, tensor)

    def _add_task(self, name: str, tensor: Tensor) -> InMemoryTensor:
        stored, axis_order = tensor.to_storage_order()
        try:
            array = np.empty(stored.shape, STORAGE_DTYPES[tensor.dtype])
        except MemoryError:
            raise OutputError(
                f"Cannot allocate {tensor.nbytes:,} bytes for tensor {name!r}. "
                "Pass `output` to write the average to a file instead.",
                code="out_of_memory",
                tensor=name,
            ) from None
        self.tasks.append(TensorTask(stored, array))
        return InMemoryTensor(
            array.transpose(invert_permutation(axis_order)) if axis_order else array, tensor.dtype
        )

    def take_results(self) -> dict[str, InMemoryTensor]:
        """Return the computed tensors, in C order. This discards the tasks."""
        self.tasks.clear()  # so that only one tensor at a time exists in both orders
        for identity, result in self._results.items():
            if not result.is_contiguous:
                array = np.empty(result.shape, result.array.dtype)
                copy_in_tiles(result.array, array)
                self._results[identity] = InMemoryTensor(array, result.dtype)
        return {name: self._results[identity] for name, identity in self._identities.items()}


class FileOutput:
    """The file, or the directory of files, that a draft describes at `path`."""

    def __init__(self, draft: Draft, path: str) -> None:
        self.path = path
        self.files = {self._resolve_name(name): segments for name, segments in draft.files.items()}
        self.nbytes = sum(map(get_total_size, self.files.values()))
        self.tasks: list[TensorTask] = []
        self._writers = draft.writers

    def _resolve_name(self, name: str) -> str:
        return os.path.join(self.path, name) if name else self.path

    def create_files(self, *, checksum_all: bool) -> None:
        """Create the files at their full size with their literal bytes, and add a task for each tensor."""
        for path, segments in self.files.items():
            needs_crc = checksum_all or any(isinstance(segment, DeferredSegment) for segment in segments)
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(path, "wb") as stream:
                stream.truncate(get_total_size(segments))
                for offset, segment in _iter_segment_offsets(segments):
                    if isinstance(segment, bytes):
                        write_at(stream.fileno(), memoryview(segment), offset)
                    elif isinstance(segment, Tensor):
                        self.tasks.append(TensorTask(segment, path, offset, needs_crc))

    def complete_files(self, compute: ComputeFunction, *, verify: bool) -> None:
        """Write the deferred segments and call the draft's writers, once the tasks have run.

        `verify` reads the files back, because some shared file systems lose writes from several hosts.
        """
        crcs = {id(task.tensor): task.crc for task in self.tasks if task.needs_crc}
        for path, segments in self.files.items():
            with open(path, "r+b", buffering=0) as stream:
                for offset, segment in _iter_segment_offsets(segments):
                    if isinstance(segment, DeferredSegment):
                        write_at(stream.fileno(), memoryview(segment.compute_bytes(crcs)), offset)
            if verify:
                _verify_file(path, compute_segments_crc(segments, crcs))
        for name, writer in self._writers.items():
            writer(self._resolve_name(name), compute)


type Output = ArrayOutput | FileOutput


def list_differing_tensors(output: Output) -> list[str]:
    """Return the names of the tensors that were copied from the newest input although the inputs differ."""
    return list(dict.fromkeys(task.name for task in output.tasks if task.inputs_differ))


def _iter_segment_offsets(segments: Sequence[Segment]) -> Iterator[tuple[int, Segment]]:
    offset = 0
    for segment in segments:
        yield offset, segment
        offset += get_segment_size(segment)


def _verify_file(path: str, expected_crc: int) -> None:
    if Region.from_file(LocalFile(path)).compute_crc() != expected_crc:
        name = os.path.basename(path)
        raise OutputError(
            f"{name} does not contain the data that the workers wrote, so it was discarded. Use a file "
            "system that supports writes to one file from several hosts, or remove `executor`.",
            code="write_lost",
            path=name,
        )


def check_free_space(outputs: Sequence[FileOutput]) -> None:
    """Raise `OSError` if a file system is too small for all outputs on it."""
    required_bytes: Counter[int] = Counter()
    for output in outputs:
        directory = os.path.dirname(output.path) or "."
        device, usage = os.stat(directory).st_dev, shutil.disk_usage(directory)
        required_bytes[device] += output.nbytes
        if usage.total and usage.total - usage.used < required_bytes[device]:  # some mounts report no size
            message = f"{os.strerror(errno.ENOSPC)}: at least {required_bytes[device]:,} bytes are required"
            raise OSError(errno.ENOSPC, message, output.path)


class TransposePass:
    """Redirects the transposed tensors of an output to a scratch file, and then copies them from there.

    Attributes:
        merge_tasks: The tasks to run first, in place of the output's own.
    """

    def __init__(self, output: Output, *, checksum_scratch: bool) -> None:
        self.merge_tasks = list(output.tasks)
        self.scratch_files: list[File] = []
        self._path = f"{output.path}.scratch" if isinstance(output, FileOutput) else ""
        self._redirected: list[tuple[TensorTask, TensorTask, Shape]] = []  # final task, merge task, strides
        self._copies: list[TensorTask] = []
        size = 0
        for index, task in enumerate(output.tasks if self._path else ()):
            stored, axis_order = task.tensor.to_storage_order()
            if axis_order and isinstance(stored, AveragedTensor):
                self.merge_tasks[index] = TensorTask(stored, self._path, size, checksum_scratch)
                strides = permute_items(compute_c_strides(stored.shape), invert_permutation(axis_order))
                self._redirected.append((task, self.merge_tasks[index], strides))
                size += stored.nbytes
        if self._redirected:
            with open(self._path, "xb") as stream:
                stream.truncate(size)

    def create_copy_tasks(self) -> list[TensorTask]:
        """Return the tasks that transpose the merged tensors from the scratch file into the output."""
        self.scratch_files = [LocalFile(self._path)] if self._redirected else []
        for final, merged, strides in self._redirected:
            region = Region(self.scratch_files[0], merged.offset, merged.tensor.nbytes, merged.crc)
            source = Stored(final.tensor.dtype, final.tensor.shape, region, 0, strides)
            self._copies.append(TensorTask(source, final.destination, final.offset, final.needs_crc))
        return self._copies

    def close(self) -> None:
        """Transfer the results to the output's own tasks, and remove the scratch file."""
        for (final, merged, _), copy in zip(self._redirected, self._copies, strict=False):
            final.crc, final.inputs_differ = copy.crc, merged.inputs_differ
        if self._redirected:
            os.remove(self._path)
