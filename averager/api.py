"""`plan`, `average` and `average_many`, and the resolution of their arguments into jobs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, Unpack, cast

from averager.errors import OptionError, Suggestion
from averager.options import (
    Options,
    OutputOptions,
    Path,
    SelectionOptions,
    append_option_docs,
    validate_local_path,
    validate_options,
)
from averager.pipeline import planning
from averager.pipeline.execution import Average, ResolvedJob, build_plan, execute_job, execute_jobs
from averager.pipeline.selecting import select_checkpoints
from averager.records import Plan
from averager.storage import paths

__all__ = [
    "Average",
    "ResolvedJob",
    "average",
    "average_many",
    "build_plan",
    "execute_job",
    "execute_jobs",
    "plan",
]


class Model(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...


type Source = Path | Mapping[str, Any] | Model
type Sources = Source | Iterable[Source]


@append_option_docs
def plan(sources: Sources | Plan, *, output: Path | None = None, **options: Unpack[Options]) -> Plan:
    """Select and validate everything that `average` would, and write nothing.

    It reads only metadata and small samples, except that it measures the factors of an adapter.

    Args:
        sources: As for `average`.
        output: The path that `average` will write.
        **options: The options below.

    Returns:
        The plan, which `average` and `average_many` execute.

    Raises:
        AveragerError: The errors of `average`, except those that depend on the values of tensors.

    Example:
        >>> import numpy as np
        >>> from averager import average, plan
        >>> planned = plan([{"w": np.float32([value])} for value in (9, 1, 4)], last=2, weights="ramp")
        >>> [round(entry.weight, 2) for entry in planned.used]
        [0.33, 0.67]
        >>> average(planned)["w"]
        array([3.], dtype=float32)
    """
    return build_plan(resolve_job(sources, output, options, scored=options.get("last") is None))


@append_option_docs
def average(sources: Sources | Plan, *, output: Path | None = None, **options: Unpack[Options]) -> Average:
    """Average checkpoints into a file, a directory or memory.

    Args:
        sources: A run directory, a checkpoint, a glob, a URL, a state dict or a model; a sequence of
            these; or a `Plan`.
        output: The path to write, whose suffix selects the format. By default, the result is in memory.
        **options: The options below.

    Returns:
        A mapping from tensor names to arrays, with the `plan` that was executed.

    Raises:
        OptionError: If an option is invalid, or two options conflict.
        SelectionError: If the requested checkpoints cannot be selected.
        ReadError: If an input cannot be read, or changes during the job.
        FormatError: If an input is corrupt or unsupported.
        MismatchError: If the inputs are not checkpoints of one model.
        NumericError: If a tensor contains NaN, overflows, or has quantized codes that differ.
        OutputError: If `output` exists or cannot be written.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> average([{"w": np.float32([1, 2])}, {"w": np.float32([4, 8])}], weights=[2, 1])["w"]
        array([2., 4.], dtype=float32)
    """
    return execute_job(resolve_job(sources, output, options))


def average_many(plans: Iterable[Plan], **options: Unpack[OutputOptions]) -> list[Average]:
    """Execute several plans together, reading the checkpoints that they share once.

    Each result has the bits that `average(plan)` gives, and each output is published atomically on its own.
    An output is skipped if its record matches both the file and the plan, so that running an interrupted
    job again completes it.

    Args:
        plans: Plans from `plan` or `plan_windows`. One without an output gives a result in memory.
        **options: The options of `average` that do not select checkpoints, such as `threads`, `executor`,
            `progress` and `overwrite`. They override those of every plan.

    Returns:
        One result for each plan, in the same order.

    Raises:
        OutputError: Before any work, if an output collides with another output or with an input, or if it
            exists with other contents and `overwrite` is not set.
        AveragerError: Any error of `average`. Outputs that are already published remain.

    Example:
        >>> import numpy as np
        >>> from averager import average_many, plan
        >>> states = [{"w": np.float32([value])} for value in (1, 3, 8)]
        >>> results = average_many([plan(states[:2]), plan(states[1:]), plan(states)])
        >>> [result["w"].item() for result in results]
        [2.0, 5.5, 4.0]
    """
    return execute_jobs(resolve_plans(plans, options), skip_current=True)


def resolve_job(
    sources: Sources | Plan, output: Path | None, options: Mapping[str, Any], *, scored: bool = False
) -> ResolvedJob:
    """Validate the arguments and select the checkpoints. `scored` reads scores even if none are needed."""
    valid_options = validate_options(options)
    path = None if output is None else paths.normalize_path(validate_local_path("output", output))
    if isinstance(sources, Plan):
        return _resolve_plan(sources, path, valid_options, {})
    sources = list(sources) if isinstance(sources, Iterator) else sources
    selection = select_checkpoints(sources, valid_options, path, scored=scored)
    return ResolvedJob(sources, selection, valid_options, path)


def resolve_plans(plans: Iterable[Plan], options: Mapping[str, Any]) -> list[ResolvedJob]:
    """Open the checkpoints of all plans, each of them once."""
    valid_options = validate_options(options)
    items = list(plans) if isinstance(plans, Iterable) else []
    if not isinstance(plans, Iterable) or not all(isinstance(item, Plan) for item in items):
        raise OptionError(
            "`plans` must be a list of the plans that plan() or plan_windows() returns.",
            code="invalid_option",
            option="plans",
        )
    cache: planning.CheckpointCache = {}
    return [_resolve_plan(item, None, valid_options, cache) for item in items]


def _resolve_plan(
    planned: Plan, output: str | None, options: Options, cache: planning.CheckpointCache
) -> ResolvedJob:
    if names := sorted(options.keys() & SelectionOptions.__annotations__.keys()):
        raise OptionError(
            f"A plan has already selected its checkpoints, so `{names[0]}` must be passed to plan() instead.",
            code="conflicting_options",
            suggestions=[Suggestion("execute the plan unchanged", **dict.fromkeys(names))],
            option=names[0],
        )
    request = planning.get_request(planned, options)
    options, output = cast(Options, {**request.options, **options}), output or request.output
    return ResolvedJob(planned, planning.restore_selection(planned, request, options, cache), options, output)
