"""Plans many averages of one run: several window lengths, weighting schemes and positions."""

import dataclasses
import os
import string
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from averager import weighting
from averager.api import ResolvedJob, Sources, build_plan, resolve_job
from averager.errors import OptionError, SelectionError, Suggestion
from averager.options import (
    Options,
    Path,
    validate_count,
    validate_local_path,
    validate_options,
    validate_value,
)
from averager.records import Plan
from averager.selection.result import RunCheckpoint, assign_weights
from averager.weighting import Weighting

TEMPLATE_FIELDS = ("step", "epoch", "last", "weights")

type WeightsOption = str | Weighting | Iterable[float]
type _Scheme = Weighting | list[float]


class Window(NamedTuple):
    job: ResolvedJob
    newest: RunCheckpoint
    length: int  # the requested number of checkpoints
    weights_label: str


def plan_windows(
    sources: Sources,
    *,
    last: int | Iterable[int] | None = None,
    weights: WeightsOption | Iterable[WeightsOption] | None = None,
    stride: int | None = None,
    output: Path | None = None,
    **options: Any,
) -> list[Plan]:
    """Plan one average for each window length, weighting and position. `average_many` executes them.

    Args:
        sources: The checkpoints, as for `average`.
        last: A window length in checkpoints, or a list of lengths. The default is all checkpoints.
        weights: A weighting as for `average`, or a list of them.
        stride: Windows end at checkpoint number `stride`, 2 * `stride` and so on, counted from the
            oldest. By default they end only at the newest checkpoint.
        output: A path template with the fields {step} and {epoch} of a window's newest checkpoint, {last}
            and {weights}. A field may have a format, as in {step:06d}. An output may already exist.
        **options: As for `average`. Filters narrow the run before it is cut into windows.

    Returns:
        The plans, ordered by position, then length, then weighting.

    Raises:
        OptionError: If `output` is not a valid template, or gives two windows the same path.
        SelectionError: If the run has no order, or fewer checkpoints than a window.

    Example:
        >>> import numpy as np
        >>> from averager import average_many, plan_windows
        >>> run = [{"step": step, "model": {"w": np.float32([step])}} for step in (10, 20, 30)]
        >>> plans = plan_windows(run, last=2, stride=1, output="avg-{step}.safetensors")
        >>> [(result.output, float(result["w"][0])) for result in average_many(plans)]
        [('avg-20.safetensors', 15.0), ('avg-30.safetensors', 25.0)]
    """
    windows = resolve_windows(
        sources, last=last, weights=weights, stride=stride, output=output, options=options
    )
    return [build_plan(window.job, allow_existing_output=True) for window in windows]


def resolve_windows(
    sources: Sources,
    *,
    last: Any,
    weights: Any,
    stride: int | None,
    output: Path | None,
    options: Mapping[str, Any],
    live_numbers: dict[str, int] | None = None,
) -> list[Window]:
    """Return the windows. They share their open checkpoints, so that each is read once.

    For a live run, `live_numbers` keeps each checkpoint's number between calls, so that deleting old
    checkpoints does not move the windows. Lengths that such a run has not reached yet are omitted.
    """
    lengths = [validate_value("last", length, validate_count) for length in _split_lengths(last)]
    schemes = [_validate_scheme(value, lengths, options) for value in _split_weights(weights)]
    template = None if output is None else _validate_template(output)
    if stride is not None:
        stride = validate_value("stride", stride, validate_count)
    is_sliced = stride is not None or len(lengths) > 1
    if is_sliced:
        _validate_slicing(lengths, options)
    sources = list(sources) if isinstance(sources, Iterator) else sources

    windows: list[tuple[int, Window]] = []
    for group in _group_schemes(schemes):
        run_options = {**options, "last": max(lengths, default=None), "weights": _get_probe(group, is_sliced)}
        if stride is not None:
            run_options |= {"last": sys.maxsize, "at_least": 1}
        run = resolve_job(sources, None, run_options, scored=not all(map(_is_built_in, group)))
        run = dataclasses.replace(run, options=validate_options(options))
        candidates = _get_candidates(run)
        ends = _find_ends(candidates, stride, live_numbers)
        for length in lengths or [len(candidates)]:
            minimum = min(run.options.get("at_least") or length, length) if is_sliced else 1
            if live_numbers is None and max(ends, default=0) < minimum:
                raise _create_short_run_error(run, len(candidates), minimum, stride)
            windows += [
                (end, _create_window(run, candidates[max(end - length, 0) : end], length, scheme, template))
                for end in ends
                if end >= minimum
                for scheme in group
            ]
    ordered = [window for _, window in sorted(windows, key=lambda pair: pair[0])]
    if template is not None:
        _require_distinct_outputs(ordered, template)
    return ordered


def _split_lengths(last: Any) -> list[Any]:
    if last is None:
        return []
    return (list(last) or [last]) if isinstance(last, Iterable) and not isinstance(last, str) else [last]


def _split_weights(weights: Any) -> list[Any]:
    """A list of numbers is one weighting, and any other list is several."""
    values = list(weights) if isinstance(weights, Iterator) else weights
    if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 1:
        if any(isinstance(value, Iterable) or callable(value) for value in values):
            return list(values)
    return [values]


def _validate_scheme(value: Any, lengths: Sequence[int], options: Mapping[str, Any]) -> _Scheme:
    validated = validate_options({**options, "last": max(lengths, default=None), "weights": value})
    return cast(_Scheme, validated.get("weights") or weighting.Uniform())


def _validate_slicing(lengths: Sequence[int], options: Mapping[str, Any]) -> None:
    if not lengths:
        raise OptionError(
            "`stride` requires a window length as `last`.", code="missing_option", option="last"
        )
    for name in ("best", "select"):
        if options.get(name) is not None:
            raise OptionError(
                f"`{name}` cannot be combined with `stride` or several values of `last`, because a window "
                "consists of consecutive checkpoints.",
                code="conflicting_options",
                suggestions=[Suggestion("average whole windows", **{name: None})],
            )


def _is_built_in(scheme: _Scheme) -> bool:
    return isinstance(scheme, list) or weighting.format_scheme(scheme) is not None


def _group_schemes(schemes: Sequence[_Scheme]) -> Iterable[list[_Scheme]]:
    """Numeric weights keep the caller's order and intervals read other tensors, so each selects alone."""
    groups: dict[tuple[bool, bool], list[_Scheme]] = {}
    for scheme in schemes:
        groups.setdefault((isinstance(scheme, list), isinstance(scheme, weighting.Interval)), []).append(
            scheme
        )
    return groups.values()


def _get_probe(group: Sequence[_Scheme], is_sliced: bool) -> _Scheme:
    """Return a weighting for the whole run that demands as much of it as any window does."""
    if isinstance(group[0], list | weighting.Interval):
        return group[0]
    needs_order = is_sliced or any(not isinstance(scheme, weighting.Uniform) for scheme in group)
    return weighting.Ramp() if needs_order else weighting.Uniform()


def _get_candidates(run: ResolvedJob) -> list[RunCheckpoint]:
    """Return the selected checkpoints, including those to which the probe gave no weight."""
    unselected = run.selection.unselected
    return [
        checkpoint
        for checkpoint in run.selection.timeline
        if checkpoint not in unselected or unselected[checkpoint].kind == "weight"
    ]


def _find_ends(
    candidates: Sequence[RunCheckpoint], stride: int | None, live_numbers: dict[str, int] | None
) -> list[int]:
    """Return the exclusive end index of each window position."""
    if stride is None:
        return [len(candidates)]
    numbers = {} if live_numbers is None else live_numbers
    for checkpoint in candidates:
        numbers.setdefault(checkpoint.full_name, len(numbers) + 1)
    return [
        end for end, checkpoint in enumerate(candidates, 1) if numbers[checkpoint.full_name] % stride == 0
    ]


def _create_short_run_error(run: ResolvedJob, count: int, length: int, stride: int | None) -> SelectionError:
    return SelectionError(
        f"{run.selection.root or 'The list of inputs'} has {count} checkpoints, too few for a window of "
        f"{length} with a `stride` of {stride}.",
        code="too_few_checkpoints",
        suggestions=[Suggestion("average all of them", last=count, stride=None)],
    )


def _create_window(
    run: ResolvedJob, checkpoints: Sequence[RunCheckpoint], length: int, scheme: _Scheme, template: str | None
) -> Window:
    # A window's plan lists only its own checkpoints, or the records would grow with the square of the run.
    selection = dataclasses.replace(run.selection, timeline=checkpoints, used=checkpoints, unselected={})
    options = cast(Options, {**run.options, "weights": scheme})
    label = _format_weights_label(scheme)
    output = template and _format_output(template, checkpoints[-1], length, label)
    job = dataclasses.replace(
        run, selection=assign_weights(selection, scheme), options=options, output=output
    )
    return Window(job, checkpoints[-1], length, label)


def _format_weights_label(scheme: _Scheme) -> str:
    """Avoid colons and commas, which file systems and shells treat specially."""
    if isinstance(scheme, list):
        return "_".join(f"{weight:.15g}" for weight in scheme)
    name: str = weighting.format_scheme(scheme) or getattr(scheme, "__name__", type(scheme).__name__)
    return name.replace(":", "-").strip("<>")


def _validate_template(output: Path) -> str:
    template = validate_local_path("output", output)
    try:
        fields = {field for _, field, _, _ in string.Formatter().parse(template) if field is not None}
        if unknown := fields - set(TEMPLATE_FIELDS):
            raise ValueError(f"unknown field {{{min(unknown)}}}")
        template.format(step=1, epoch=1, last=1, weights="uniform")
    except (ValueError, LookupError) as error:
        raise OptionError(
            f"`output` {template} is not a valid template: {error}. The fields are {{step}}, {{epoch}}, "
            "{last} and {weights}, and a literal brace is written twice.",
            code="invalid_option",
            option="output",
        ) from None
    return template


def _get_counters(checkpoint: RunCheckpoint) -> dict[str, float]:
    """A counter that the name does not label serves as both the step and the epoch."""
    metadata = checkpoint.metadata
    is_unlabelled = metadata.step is None and metadata.epoch is None
    counters = {"step": metadata.step, "epoch": metadata.epoch}
    values = dict.fromkeys(counters, metadata.number) if is_unlabelled else counters
    return {
        name: int(value) if value == int(value) else round(value, 4)
        for name, value in values.items()
        if value is not None
    }


def _format_output(template: str, newest: RunCheckpoint, length: int, weights_label: str) -> str:
    counters = _get_counters(newest)
    try:
        return template.format(**counters, last=length, weights=weights_label)
    except KeyError as error:
        (field,) = error.args
        renamed = [template.replace(f"{{{field}", f"{{{counter}") for counter in counters]
        raise OptionError(
            f"`output` {template} contains {{{field}}}, but the {field} of {newest.name} is unknown.",
            code="unknown_counter",
            suggestions=[Suggestion("use the known counter", output=output) for output in renamed],
        ) from None
    except ValueError as error:
        raise OptionError(
            f"`output` {template} cannot format the counters {counters} of {newest.name}: {error}.",
            code="invalid_option",
            option="output",
        ) from None


def _require_distinct_outputs(windows: Sequence[Window], template: str) -> None:
    paths: set[str] = set()
    for output in (os.fspath(window.job.output or "") for window in windows):
        if output in paths:
            raise OptionError(
                f"`output` {template} gives several averages the path {output}.",
                code="output_collision",
                suggestions=list(_suggest_template(windows, template)),
                path=output,
            )
        paths.add(output)


def _suggest_template(windows: Sequence[Window], template: str) -> Iterator[Suggestion]:
    """Add the fields that vary between the windows, if they tell all of them apart."""
    counter = next(iter(_get_counters(windows[0].newest)), "step")
    rows = [
        (_get_counters(window.newest).get(counter), window.length, window.weights_label) for window in windows
    ]
    if len(set(rows)) < len(rows):
        return
    columns = zip((counter, "last", "weights"), zip(*rows, strict=True), strict=True)
    fields = [
        f"-{{{name}}}" for name, values in columns if len(set(values)) > 1 and f"{{{name}" not in template
    ]
    directory, name = os.path.split(template.rstrip(os.sep))
    stem, dot, suffix = name.partition(".")
    yield Suggestion(
        "name each of them", output=os.path.join(directory, stem + "".join(fields) + dot + suffix)
    )
