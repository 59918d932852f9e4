"""The entry point of the engine: computes any number of outputs in one pass over their inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from averager.engine import runners
from averager.engine.checksums import ChecksumVerifier
from averager.engine.draft import Draft
from averager.engine.outputs import ArrayOutput, FileOutput, Output, TransposePass, check_free_space
from averager.engine.tasks import TaskGroup, TensorTask, group_tasks
from averager.engine.work_units import WorkUnit, batch_units, count_input_bytes, split_into_units
from averager.engine.worker import UnitReport
from averager.errors import FormatError, NumericError
from averager.storage.descriptors import sync_in_background
from averager.storage.files import File, Region
from averager.storage.threads import count_cores, map_in_threads
from averager.tensors.lazy import Array, InMemoryTensor, Tensor
from averager.tensors.packed import get_prototypes

type ProgressCallback = Callable[[int, int], None]  # input bytes done, and their total

BUFFER_BYTES = 32 << 20  # for all threads together, up to `_DEFAULT_MAX_THREADS`
_LOCAL_READ_BYTES = 1 << 20  # of each input in a unit, which is then still cached when it is summed
_MIN_READ_BYTES = 1 << 17
_MAX_BATCH_BYTES = 256 << 20  # of input, in one task of an executor or one batch of remote requests
_DEFAULT_MAX_THREADS = 8
_MAX_THREADS = 32  # if the caller requests more than the default
_MANY_ROWS = 48
_TARGET_CONNECTIONS = 36  # enough to saturate a network


@dataclass
class Job:
    """The settings for computing outputs.

    Attributes:
        files: The input files. The job raises `ChangedError` if one of them changes.
        threads: The maximum number of threads, in this process or in each task of the executor.
        verified_regions: The regions that were read in full to verify their CRCs.
    """

    files: Sequence[File] = ()
    threads: int | None = None
    executor: Executor | None = None
    progress: ProgressCallback | None = None
    verified_regions: set[Region] = field(default_factory=set)

    def compute_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, InMemoryTensor]:
        """Compute `tensors` into new arrays. Tied tensors stay tied."""
        output = ArrayOutput(tensors)
        self.compute_outputs([output])
        return output.take_results()

    def write_draft(self, draft: Draft, path: str) -> None:
        """Create the file or the directory that `draft` describes at `path`."""
        self.compute_outputs([FileOutput(draft, path)])

    def compute_outputs(self, outputs: Sequence[Output]) -> None:
        """Compute all `outputs`, reading the inputs that they share once."""
        file_outputs = [output for output in outputs if isinstance(output, FileOutput)]
        executor = self.executor if len(file_outputs) == len(outputs) else None  # workers cannot fill arrays
        check_free_space(file_outputs)
        for output in file_outputs:
            output.create_files(checksum_all=bool(executor))
        written_paths = [] if executor else [path for output in file_outputs for path in output.files]
        with sync_in_background(written_paths, sum(output.nbytes for output in file_outputs)):
            self._merge_and_transpose(outputs, executor)
        for output in file_outputs:
            output.complete_files(replace(self, progress=None)._compute_array, verify=bool(executor))

    def _compute_array(self, tensor: Tensor) -> Array:
        name = getattr(tensor, "name", "")
        return self.compute_tensors({name: tensor})[name].to_numpy()

    def _merge_and_transpose(self, outputs: Sequence[Output], executor: Executor | None) -> None:
        with ExitStack() as stack:
            passes = [
                stack.enter_context(closing(TransposePass(output, checksum_scratch=bool(executor))))
                for output in outputs
            ]
            self._run_tasks([each.merge_tasks for each in passes], executor)
            for each in passes:
                if copy_tasks := each.create_copy_tasks():
                    Job(each.scratch_files, self.threads)._run_tasks([copy_tasks], executor)

    def _run_tasks(self, task_lists: Sequence[Sequence[TensorTask]], executor: Executor | None) -> None:
        tasks, groups = [task for each in task_lists for task in each], group_tasks(task_lists)
        total_bytes = sum(group.tasks[0].tensor.size * group.schedule.input_itemsize for group in groups)
        is_remote = any(file.is_remote for file in self.files)
        if executor and any(map(_has_inputs_in_memory, tasks)):
            executor = None  # sending them to the workers would cost more than averaging them
        max_threads = self.threads or (1 if executor else None)
        sizes = compute_buffer_sizes(groups, max_threads, is_remote=is_remote, has_files=bool(self.files))
        thread_count = min(sizes.thread_count, 1 + total_bytes // sizes.unit_bytes)
        verifier, done_bytes = ChecksumVerifier(tasks, self.verified_regions), 0

        def apply_report(unit: WorkUnit, report: UnitReport) -> None:
            nonlocal done_bytes
            for checksum in report.input_checksums:
                verifier.add(checksum)
            for (chunk_index, task_index), crc_term in report.crc_terms.items():
                unit[chunk_index].group.tasks[task_index].crc ^= crc_term
            for chunk_index, task_index in report.differing_tasks:
                unit[chunk_index].group.tasks[task_index].inputs_differ = True
            if self.progress:
                done_bytes += count_input_bytes(unit)
                self.progress(done_bytes, total_bytes)

        units = split_into_units(groups, sizes.unit_bytes, sizes.max_unit_bytes)
        with self._verify_inputs_unchanged(is_remote):
            if executor:
                batches = batch_units(units, min(_MAX_BATCH_BYTES, total_bytes / 16))
                runners.run_on_executor(batches, self.files, thread_count, executor, apply_report)
            else:
                # A batch reads each remote file in one request, so it should be long.
                batch_bytes = min(_MAX_BATCH_BYTES, total_bytes / thread_count) if is_remote else 0
                batches = batch_units(units, batch_bytes)
                kernel = runners.select_kernel((group, group.tasks[0].tensor.size) for group in groups)
                runners.run_on_threads(batches, self.files, thread_count, kernel, apply_report)
            verifier.verify_incomplete_regions()

    @contextmanager
    def _verify_inputs_unchanged(self, is_remote: bool) -> Iterator[None]:
        """Also verify after an invalid CRC or value, since a rewritten input would be its real cause."""
        try:
            yield
        except (FormatError, NumericError):
            map_in_threads(lambda file: file.verify_unchanged(), self.files, remote=is_remote)
            raise
        map_in_threads(lambda file: file.verify_unchanged(), self.files, remote=is_remote)


def _has_inputs_in_memory(task: TensorTask) -> bool:
    return any(isinstance(tensor, InMemoryTensor) for tensor in get_prototypes(task.inputs))


class BufferSizes(NamedTuple):
    thread_count: int
    unit_bytes: int  # the buffer of a typical unit
    max_unit_bytes: int  # the largest buffer that one thread may use


def compute_buffer_sizes(
    groups: Sequence[TaskGroup], max_threads: int | None, *, is_remote: bool, has_files: bool
) -> BufferSizes:
    """Divide the buffer memory among as many threads as are useful."""
    row_count = 1 + max((len(group.schedule.row_dtypes) for group in groups), default=1)
    thread_limit = min(max(max_threads or 0, _DEFAULT_MAX_THREADS), _MAX_THREADS)
    buffer_bytes = BUFFER_BYTES * thread_limit // _DEFAULT_MAX_THREADS
    # With more threads the reads would be so short that the threads mostly wait for the GIL.
    useful_threads = min(max(buffer_bytes // (row_count * _MIN_READ_BYTES), 2), thread_limit)
    # The throughput of a server depends on the number of connections, not on the number of cores.
    default_threads = max(_TARGET_CONNECTIONS // row_count, 2) if is_remote else count_cores()
    thread_count = min(max_threads or default_threads, useful_threads)
    if row_count > _MANY_ROWS and not is_remote:  # or every read would be short
        buffer_bytes = max(buffer_bytes, 2 * BUFFER_BYTES)
    max_unit_bytes = buffer_bytes // thread_count
    if is_remote or not has_files:
        return BufferSizes(thread_count, max_unit_bytes, max_unit_bytes)
    return BufferSizes(thread_count, min(max_unit_bytes, row_count * _LOCAL_READ_BYTES), max_unit_bytes)
