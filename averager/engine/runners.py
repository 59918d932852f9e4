"""Runs work units on threads or on the caller's executor, and delivers their reports in order."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import dataclass

from averager.engine import kernel_loader
from averager.engine.kernel_loader import Kernel
from averager.engine.tasks import TaskGroup
from averager.engine.work_units import WorkUnit
from averager.engine.worker import UnitReport, Worker
from averager.errors import AveragerError
from averager.storage.descriptors import OutputWriter, sync_path
from averager.storage.files import File, open_descriptors
from averager.storage.threads import run_in_threads

type ReportCallback = Callable[[WorkUnit, UnitReport], None]

_MAX_PENDING_TASKS = 512  # keeps a large cluster busy; a task contains only offsets
_MAX_CONNECTIONS = 96  # for long requests; with the short requests, this stays below 256 open files
_MIN_COMPILED_ELEMENTS = 4096


def select_kernel(workload: Iterable[tuple[TaskGroup, int]]) -> Kernel | None:
    """Select the kernel for groups, each with the number of elements to compute.

    Small tensors do not count: arithmetic is not their bottleneck, and the compiler costs memory.
    """
    element_count = 0
    for group, size in workload:
        if size > _MIN_COMPILED_ELEMENTS:
            element_count += size * sum(len(task.inputs) for task in group.tasks if task.operation)
    return kernel_loader.select_mean_kernel(element_count)


def run_on_threads(
    batches: Iterator[Sequence[WorkUnit]],
    files: Sequence[File],
    thread_count: int,
    kernel: Kernel | None,
    on_report: ReportCallback,
) -> None:
    """Run all units. Each thread, including the calling one, takes one batch at a time."""
    queue = _UnitQueue(batches, on_report)
    connection_count = _MAX_CONNECTIONS // thread_count if any(file.is_remote for file in files) else 0

    def run_worker(cancelled: threading.Event) -> None:
        unit_index = -1
        try:
            with closing(OutputWriter()) as writer:
                worker = Worker(descriptors, writer, kernel)
                while units := queue.take_batch():
                    with worker.prefetch_ranges(units.values(), connection_count):
                        for unit_index, unit in units.items():
                            if cancelled.is_set() or queue.has_failed_before(unit_index):
                                return
                            queue.add_report(unit_index, unit, worker.run_unit(unit))
        except Exception as error:
            queue.errors[unit_index] = error

    with open_descriptors(files) as descriptors:
        run_in_threads(run_worker, thread_count)
    if queue.errors:
        raise queue.errors[min(queue.errors)]  # the same error on every run


class _UnitQueue:
    """Distributes numbered units, and delivers their reports in order, from one thread at a time."""

    def __init__(self, batches: Iterator[Sequence[WorkUnit]], on_report: ReportCallback) -> None:
        self._batches, self._on_report = batches, on_report
        self._lock = threading.Lock()
        self._undelivered: dict[int, tuple[WorkUnit, UnitReport]] = {}
        self._taken_count = self._next_index = 0
        self.errors: dict[int, Exception] = {}  # by unit index

    def take_batch(self) -> dict[int, WorkUnit]:
        """Return the next units by their indexes, or none if the job is finished or has failed."""
        with self._lock:
            batch = [] if self.errors else next(self._batches, [])
            units = dict(enumerate(batch, self._taken_count))
            self._taken_count += len(units)
        return units

    def has_failed_before(self, unit_index: int) -> bool:
        """Units before a failed one still run, because the earliest error is the one that is raised."""
        return bool(self.errors) and min(self.errors) < unit_index

    def add_report(self, unit_index: int, unit: WorkUnit, report: UnitReport) -> None:
        with self._lock:
            self._undelivered[unit_index] = unit, report
            while self._next_index in self._undelivered and not self.has_failed_before(self._next_index):
                self._on_report(*self._undelivered.pop(self._next_index))
                self._next_index += 1


@dataclass(repr=False)
class _ExecutorResult:
    """Not a tuple: Dask pickles the items of a tuple separately, which would duplicate the files."""

    reports: list[UnitReport]
    files: Sequence[File]


@dataclass(repr=False)
class _ExecutorTask:
    """A batch of units. It is pickled as one object, so that its tensors still refer to its `files`."""

    units: list[WorkUnit]
    files: Sequence[File]
    thread_count: int

    def __call__(self) -> _ExecutorResult:
        chunks = [chunk for unit in self.units for chunk in unit]
        batches = itertools.batched(self.units, -(-len(self.units) // self.thread_count))
        kernel = select_kernel((group, part.size) for group, part in chunks)
        reports: list[UnitReport] = []
        run_on_threads(batches, self.files, self.thread_count, kernel, lambda _, each: reports.append(each))
        for path in {str(task.destination) for group, _ in chunks for task in group.tasks}:
            sync_path(path)  # on a shared file system, only the host that wrote the data can flush it
        return _ExecutorResult(reports, self.files)


def run_on_executor(
    batches: Iterable[list[WorkUnit]],
    files: Sequence[File],
    thread_count: int,
    executor: Executor,
    on_report: ReportCallback,
) -> None:
    """Run each batch as one task of `executor`, on `thread_count` threads of its worker."""
    tasks = (_ExecutorTask(units, files, thread_count) for units in batches)
    submissions = ((task, executor.submit(task)) for task in tasks)
    pending: deque[tuple[_ExecutorTask, Future[_ExecutorResult]]] = deque()
    try:
        pending.extend(itertools.islice(submissions, max(8, _MAX_PENDING_TASKS * 16 // max(len(files), 16))))
        while pending:
            task, future = pending.popleft()
            if not isinstance(future.exception(), AveragerError | OSError | None):
                future = executor.submit(task)  # one retry: Dask fails a task whose worker dies late
            result = future.result()
            original_files = dict(zip(result.files, files, strict=True))
            for unit, report in zip(task.units, result.reports, strict=True):
                for index, checksum in enumerate(report.input_checksums):
                    region = checksum.region._replace(file=original_files[checksum.region.file])
                    report.input_checksums[index] = checksum._replace(region=region)
                on_report(unit, report)
            pending.extend(itertools.islice(submissions, 1))
    except (AveragerError, OSError):
        raise
    except Exception as error:
        raise AveragerError(
            f"A task of the `executor` failed with {type(error).__name__}, so its outputs were not written. "
            "Check that the workers are running and have averager installed, then run the job again.",
            code="executor_failed",
        ) from error
    finally:
        for _, future in pending:
            future.cancel()
