"""Executes resolved jobs: prepares their outputs, computes them together, and publishes each one."""

import logging
import os
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from averager.engine.job import Job, ProgressCallback
from averager.engine.outputs import ArrayOutput, FileOutput, Output, list_differing_tensors
from averager.formats import registry
from averager.formats.adapters import Adapter
from averager.formats.memory import ArrayMapping
from averager.formats.protocol import Document
from averager.options import (
    Options,
)
from averager.pipeline import output_sets, planning, preparing, publishing
from averager.pipeline.preparing import PreparedOutput
from averager.records import Note, Plan
from averager.selection.result import Selection
from averager.state_dicts.builder import FlatStateDict
from averager.storage import paths
from averager.storage.files import LocalFile
from averager.storage.places import Place
from averager.tensors.lazy import Tensor

# The drafts of one pass are in memory together, at about 500 bytes for each segment.
MAX_SEGMENTS_PER_PASS = 70_000

_logger = logging.getLogger("averager")

type _Contents = tuple[Document, FlatStateDict]


class Average(ArrayMapping):
    """The result of averaging: a read-only mapping from tensor names to numpy arrays.

    With an output, each array is read from it on access. Without one, the mapping owns its arrays.

    Attributes:
        plan: The checkpoints that were averaged, their weights, and the notes.
        output: The path that was written, or None for a result in memory.
        loader: A line of Python that loads the output.
        adapters: The adapters in the result, with their ranks, scales and configs.
        was_skipped: Whether `average_many` found the output up to date, and did not write it again.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> result = average([{"w": np.zeros(2)}, {"w": np.ones(2)}], output="mean.safetensors")
        >>> result
        <Average of 2 checkpoints in 'mean.safetensors'>
        >>> dict(result), [entry.weight for entry in result.plan.used]
        ({'w': array([0.5, 0.5])}, [0.5, 0.5])
    """

    def __init__(
        self,
        plan: Plan,
        output: str | None,
        open_contents: Callable[[], _Contents],
        loader: str = "",
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.plan, self.output, self.loader, self.adapters = plan, output, loader, adapters
        self.was_skipped = False
        self._open_contents = open_contents
        self._contents: _Contents | None = None

    def _get_contents(self) -> _Contents:
        if self._contents is None:
            self._contents = self._open_contents()
        return self._contents

    def load_contents(self) -> tuple[Document, Mapping[str, Tensor]]:
        document, state_dict = self._get_contents()
        return document, state_dict.tensors

    @property
    def extras(self) -> Mapping[str, Any]:
        """The entries of the state dict that are not tensors, from the newest input."""
        return self._get_contents()[1].extras

    @property
    def auxiliary_tensor_names(self) -> Collection[str]:
        """The names of the tensors outside the main module, such as those of a separate head."""
        return self._get_contents()[1].auxiliary_tensor_names

    def __repr__(self) -> str:
        location = f" in {self.output!r}" if self.output else ""
        return f"<Average of {len(self.plan.used)} checkpoints{location}>"


@dataclass(frozen=True)
class ResolvedJob:
    """Selected checkpoints, with the arguments of the call."""

    sources: Any
    selection: Selection
    options: Options
    output: str | None
    for_live_model: bool = False  # the output must contain exactly the tensors of the result in memory
    amend_plan: Callable[[Plan], Plan] | None = None  # adds what only the caller knows about the inputs


def build_plan(job: ResolvedJob, *, allow_existing_output: bool = False) -> Plan:
    """Validate a job and return its plan. `allow_existing_output` leaves that check to the execution."""
    if job.output is not None and not allow_existing_output:
        publishing.check_output(job.output, job.selection, job.options)
    return _create_plan(job, _prepare_output(job, in_memory=False), job.sources)


def _prepare_output(job: ResolvedJob, *, in_memory: bool) -> PreparedOutput:
    return preparing.prepare_output(
        job.selection, job.options, job.output, in_memory=in_memory, for_live_model=job.for_live_model
    )


def _create_plan(job: ResolvedJob, prepared: PreparedOutput, sources: Any) -> Plan:
    planned = planning.create_plan(job.selection, job.output, prepared.notes)
    planned = replace(planned, copied=prepared.output_tree.copied, dropped=prepared.output_tree.dropped)
    planned = job.amend_plan(planned) if job.amend_plan else planned
    return planning.attach_request(planned, job.selection, sources, job.options, job.output)


def execute_job(job: ResolvedJob) -> Average:
    return execute_jobs([job])[0]


def execute_jobs(
    jobs: Sequence[ResolvedJob],
    *,
    skip_current: bool = False,
    on_result: Callable[[Average], None] = lambda result: None,
) -> list[Average]:
    """Execute jobs together, sharing the reads of the open checkpoints that they have in common.

    Args:
        jobs: The first one supplies `executor` and `progress` for all.
        skip_current: Skip an output whose record matches both the file and the job.
        on_result: Called with each result as soon as it is published or skipped.
    """
    if len(jobs) > 1:
        outputs = [job.output for job in jobs if job.output is not None]
        output_sets.check_collisions(outputs, (path for job in jobs for path in _iter_input_paths(job)))
    results: dict[int, Average] = {}
    for index, job in enumerate(jobs):
        if skip_current and (result := _find_current_result(job)) is not None:
            results[index] = result
        elif job.output is not None:
            publishing.check_output(job.output, job.selection, job.options)
    for result in results.values():
        on_result(result)
    pending = sorted(set(range(len(jobs))) - results.keys(), key=lambda i: (_get_sort_key(jobs[i]), i))
    with (
        _open_progress_bar(jobs[0].options.get("progress") if pending else None) as callback,
        closing(_execute_passes([jobs[index] for index in pending], callback)) as new_results,
    ):
        for result, index in zip(new_results, pending, strict=True):
            results[index] = result
            on_result(result)
    _log_notes(note for result in results.values() for note in result.plan.notes)
    return [results[index] for index in range(len(jobs))]


def _iter_input_paths(job: ResolvedJob) -> Iterator[str]:
    yield from (each.input.place.path for each in job.selection.timeline if each.input.place)
    if like := job.options.get("like"):
        yield str(like)


def _get_sort_key(job: ResolvedJob) -> tuple[str, float]:
    """Order jobs by their newest checkpoint, so that overlapping windows are adjacent."""
    newest = job.selection.used[-1]
    return job.selection.root, newest.metadata.time or 0


class _PreparedJob(NamedTuple):
    job: ResolvedJob
    prepared: PreparedOutput
    plan: Plan


def _prepare_job(job: ResolvedJob) -> _PreparedJob:
    prepared = _prepare_output(job, in_memory=job.output is None)
    is_on_disk = all(checkpoint.input.place for checkpoint in job.selection.timeline)
    planned = _create_plan(job, prepared, job.sources if is_on_disk else None)  # a result must not pin models
    if job.output is not None:
        digest = output_sets.compute_job_digest(job.selection, job.options, prepared.files)
        planned = replace(planned, job_digest=digest)
    return _PreparedJob(job, prepared, planned)


def create_lazy_result(job: ResolvedJob) -> Average:
    """Validate a job without an output, and return its tensors uncomputed, for a caller that needs parts."""
    _, prepared, planned = _prepare_job(job)
    _log_notes(planned.notes)
    contents = Document(None, None, prepared.files), _get_state_dict(prepared)
    return Average(planned, None, lambda: contents, "", prepared.adapters)


def _find_current_result(job: ResolvedJob) -> Average | None:
    """Return the existing output of `job`, if computing it again would give the same result."""
    record = None if job.output is None else output_sets.read_valid_record(job.output)
    if job.output is None or record is None or record.job_digest is None:
        return None
    _, prepared, planned = _prepare_job(job)
    if planned.job_digest != record.job_digest:
        return None
    planned = replace(planned, notes=record.notes, sha256=record.sha256, fingerprint=record.fingerprint)
    result = _create_file_result(planned, job.output, prepared)
    result.was_skipped = True
    return result


def _execute_passes(jobs: Sequence[ResolvedJob], callback: ProgressCallback | None) -> Generator[Average]:
    """Yield the result of each job. Jobs that share inputs run in one pass, up to the limit on memory.

    A pass ends as soon as no later job needs its inputs, so that an interruption loses less work.
    """
    last_uses = {each.input: index for index, job in enumerate(jobs) for each in job.selection.used}
    progress = _PassProgress(callback, len(jobs))
    batch: list[_PreparedJob] = []
    segment_count = last_sharing_index = 0
    for index, job in enumerate(jobs):
        batch.append(_prepare_job(job))
        last_sharing_index = max(last_sharing_index, *(last_uses[each.input] for each in job.selection.used))
        if draft := batch[-1].prepared.draft:
            segment_count += sum(map(len, draft.files.values()))
        if segment_count >= MAX_SEGMENTS_PER_PASS or index == last_sharing_index:
            progress.start_pass(len(batch))
            yield from _execute_pass(batch, progress.update if callback else None)
            batch, segment_count = [], 0


def _execute_pass(batch: Sequence[_PreparedJob], progress: ProgressCallback | None) -> Iterator[Average]:
    files = list(dict.fromkeys(file for item in batch for file in item.prepared.files))
    limits = (
        limit for job, prepared, _ in batch for limit in (job.options.get("threads"), prepared.max_threads)
    )
    threads, executor = min(filter(None, limits), default=None), batch[0].job.options.get("executor")
    with publishing.stage_outputs([job.output for job, _, _ in batch if job.output is not None]) as staged:
        staged_outputs = {each.output: each for each in staged}
        outputs: list[Output] = [
            FileOutput(prepared.draft, staged_outputs[job.output].path)
            if prepared.draft and job.output is not None
            else ArrayOutput(_get_state_dict(prepared).tensors)
            for job, prepared, _ in batch
        ]
        Job(files, threads, executor, progress).compute_outputs(outputs)
        for (job, prepared, planned), output in zip(batch, outputs, strict=True):
            notes = preparing.describe_differing_integers(list_differing_tensors(output))
            planned = replace(planned, notes=[*planned.notes, *notes])
            if isinstance(output, ArrayOutput):
                yield _create_memory_result(planned, output, prepared)
            elif job.output is not None:
                planned = staged_outputs[job.output].publish(planned, job.selection, job.options)
                yield _create_file_result(planned, job.output, prepared)


def _get_state_dict(prepared: PreparedOutput) -> FlatStateDict:
    return prepared.output_tree.flat or prepared.reader.read_state_dict(
        prepared.output_tree.tree, "the average"
    )


def _create_memory_result(planned: Plan, output: ArrayOutput, prepared: PreparedOutput) -> Average:
    contents = Document(None, None, []), _get_state_dict(prepared)._replace(tensors=output.take_results())
    return Average(planned, None, lambda: contents, "", prepared.adapters)


def _create_file_result(planned: Plan, output: str, prepared: PreparedOutput) -> Average:
    """Return a result that opens `output` on first use, and raises if it was replaced in the meantime."""
    path, output_format, reader = paths.make_absolute(output), prepared.format, prepared.reader
    flat = prepared.output_tree.flat
    auxiliary_names = flat.auxiliary_tensor_names if flat else ()
    published_file = LocalFile(os.path.join(path, registry.MANIFEST_NAME) if os.path.isdir(path) else path)

    def open_contents() -> _Contents:
        published_file.verify_unchanged()
        document = registry.load_document(Place.from_path(path), output_format)
        state_dict = reader.read_state_dict(document.tree, published_file.label)
        names = auxiliary_names or state_dict.auxiliary_tensor_names
        return document, state_dict._replace(auxiliary_tensor_names=names)

    loader = prepared.draft.loader.format(path=repr(output)) if prepared.draft else ""
    return Average(planned, output, open_contents, loader, prepared.adapters)


def _log_notes(notes: Iterable[Note]) -> None:
    for note in dict.fromkeys(notes):
        _logger.log(
            logging.WARNING if note.is_warning else logging.INFO, "%s", paths.escape_unprintable(note)
        )


class _PassProgress:
    """Reports all passes as one job. The size of later passes is extrapolated from the current one."""

    def __init__(self, callback: ProgressCallback | None, job_count: int) -> None:
        self._callback, self._remaining_jobs = callback, job_count
        self._pass_jobs = self._pass_bytes = self._finished_bytes = 0

    def start_pass(self, job_count: int) -> None:
        self._finished_bytes += self._pass_bytes
        self._remaining_jobs -= self._pass_jobs
        self._pass_jobs, self._pass_bytes = job_count, 0

    def update(self, done_bytes: int, total_bytes: int) -> None:
        self._pass_bytes = total_bytes
        remaining_bytes = total_bytes * self._remaining_jobs // self._pass_jobs
        if self._callback:
            self._callback(self._finished_bytes + done_bytes, self._finished_bytes + remaining_bytes)


@contextmanager
def _open_progress_bar(option: bool | ProgressCallback | None) -> Iterator[ProgressCallback | None]:
    if option is not True:
        yield option or None
        return
    from tqdm import tqdm

    with tqdm(unit="B", unit_scale=True, leave=False, desc="averaging") as bar:

        def update_bar(done_bytes: int, total_bytes: int) -> None:
            bar.total = total_bytes
            bar.update(done_bytes - bar.n)

        yield update_bar
