"""Lists the runs of a directory, and restricts a timeline to the one that the caller's options select."""

import glob
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from averager.discovery.candidates import Candidate, Scan
from averager.discovery.reader import CheckpointInfo
from averager.errors import MismatchError, SelectionError, Suggestion, format_name_list
from averager.records import Note
from averager.selection import suggestions
from averager.selection.filtering import Filters, is_in_window
from averager.selection.ordering import Progress
from averager.selection.partition import Conflict, Partition, PartitionOptions, partition_checkpoints
from averager.selection.timeline import Timeline
from averager.state_dicts.model_config import find_setting_conflicts
from averager.storage import paths

_MAX_LISTED_RUNS = 8
_MAX_LOG_BYTES = 1 << 20  # for the check of every selection; `best` reads logs of any size


class IncompatibleRunsError(SelectionError, MismatchError):
    """A directory contains several runs, whose models differ."""


class Run(NamedTuple):
    """One training run in a directory."""

    checkpoints: Sequence[str]  # relative to the directory, oldest first
    steps: tuple[float, float] | None  # the range, if it is known
    epochs: tuple[float, float] | None
    options: Mapping[str, Any]  # those that select this run; empty if it is the only one

    def __str__(self) -> str:
        ranges = [(axis, span) for axis, span in (("step", self.steps), ("epoch", self.epochs)) if span]
        names = self.checkpoints
        text = (
            f"{names[0]} to {names[-1]} ({len(names)} checkpoints" if len(names) > 1 else f"{names[0]} (alone"
        )
        text += "".join(f", {axis}s {first:.15g} to {last:.15g}" for axis, (first, last) in ranges[:1])
        return paths.escape_unprintable(text + ")")


def partition_timeline(timeline: Timeline, options: PartitionOptions) -> Partition:
    partition = partition_checkpoints(timeline.scan, timeline.order, options)
    return partition if partition.conflict else _partition_by_logs(timeline) or partition


def _partition_by_logs(timeline: Timeline) -> Partition | None:
    """A log that goes back, and never reaches some checkpoints again, shows that they are left over."""
    checkpoints = timeline.order.ordered
    has_own_evidence = any(c.metadata.histories or c.metadata.index is not None for c in checkpoints)
    if timeline.scan.kind == "list" or len(checkpoints) < 3 or has_own_evidence:
        return None
    from averager.selection import joining  # imports every log reader

    for scores in joining.read_nearest_scores(timeline, _MAX_LOG_BYTES):
        current = [each for each in checkpoints if each in scores.values and each not in scores.abandoned]
        if current and scores.abandoned:
            end = checkpoints.index(current[-1]) + 1
            stale = {*scores.abandoned, *(each for each in checkpoints[end:] if each.parsed.is_numbered)}
            groups = [
                [c for c in timeline.checkpoints if (c in stale) == is_stale] for is_stale in (False, True)
            ]
            description = f"{scores.source} goes back after the row of {groups[1][0]!r}, and ends before it"
            return Partition(groups, Conflict("log", description))
    return None


def describe_runs(timeline: Timeline, partition: Partition) -> list[Run]:
    runs = []
    for group in partition.groups:
        members = set(group)
        others = [each for each in timeline.checkpoints if each not in members]
        options = (
            suggestions.find_run_options(timeline.scan, group, others, timeline.progress) if others else {}
        )
        steps, epochs = (
            _get_range(c.values, group) for c in (timeline.progress.step, timeline.progress.epoch)
        )
        runs.append(Run([each.full_name for each in group], steps, epochs, options))
    return runs


def _get_range(values: Mapping[Any, Any], group: Sequence[Candidate]) -> tuple[float, float] | None:
    known = [values[each] for each in group if values.get(each) is not None]
    return (min(known), max(known)) if known else None


def restrict_to_one_run(timeline: Timeline, filters: Filters, options: PartitionOptions) -> Timeline:
    partition = partition_timeline(timeline, options)
    if partition.conflict is None:
        return timeline
    is_filtered = filters.needs_order or filters.best or filters.epochs or filters.steps
    if not is_filtered and (partition.conflict.cause == "labels" or _fails_validation(timeline, partition)):
        return timeline  # all are averaged, as a soup, so their validation reports each difference
    in_windows = [
        g for g in partition.groups if any(_is_in_windows(c, timeline.progress, filters) for c in g)
    ]
    if len(in_windows) > 1:
        raise _create_runs_error(
            timeline.scan, describe_runs(timeline, partition), partition.conflict, filters
        )
    members, reason = set((in_windows or partition.groups)[0]), Note("belongs to another run", "other_run")
    return timeline.exclude({each: reason for each in timeline.checkpoints if each not in members})


def _fails_validation(timeline: Timeline, partition: Partition) -> bool:
    cause = partition.conflict and partition.conflict.cause
    if cause == "config":
        settings = [each.input.settings for each in timeline.checkpoints]
        return any(True for _ in find_setting_conflicts(settings))
    return cause == "tensors" and len(partition.groups) == len(timeline.checkpoints)


def _is_in_windows(checkpoint: CheckpointInfo, progress: Progress, filters: Filters) -> bool:
    step, epoch = progress.get_window_values("step"), progress.get_window_values("epoch")
    return is_in_window(step.get(checkpoint), filters.steps) and is_in_window(
        epoch.get(checkpoint), filters.epochs
    )


def _create_runs_error(
    scan: Scan, runs: Sequence[Run], conflict: Conflict, filters: Filters
) -> SelectionError:
    cleared = {name: None for name in ("epochs", "steps") if getattr(filters, name)}
    listed = sorted(runs, key=lambda run: -len(run.checkpoints))[:_MAX_LISTED_RUNS]
    listed = [run for run in runs if run in listed]
    remedies = [Suggestion(f"select {run}", **{**cleared, **run.options}) for run in listed if run.options]
    unselectable = "".join(f" One run is {run}." for run in listed if not run.options)
    if conflict.config_key:
        unselectable += " If one run was resumed with this change, pass that key as `ignore_config`."
    error_type = (
        IncompatibleRunsError if conflict.cause in ("tensors", "initialization", "config") else SelectionError
    )
    description = paths.escape_unprintable(conflict.description)
    return error_type(
        f"{scan.label} contains {len(runs)} runs: {description}.{unselectable}",
        code="multiple_runs",
        suggestions=remedies,
        path=scan.label,
        cause=conflict.cause,
        runs=[list(run.checkpoints) for run in runs],
    )


def find_directory_pattern(name: str, scans: Mapping[str, Scan]) -> str | None:
    """Return the `pattern` that selects one of several run directories."""
    others = [each for other, scan in scans.items() if other != name for each in scan.candidates]
    if name and not any(
        f"{other}/".startswith(f"{name}/") or f"/{name}/" in f"/{other}/" for other in scans if other != name
    ):
        return glob.escape(name) + "/*" * all(each.name != name for each in scans[name].candidates)
    return suggestions.find_pattern(scans[name], scans[name].candidates, others)


def require_one_directory(scans: Mapping[str, Scan]) -> Scan:
    """Return the only scan. Several run directories are reported without opening their files."""
    first, *others = scans.values()
    if not others:
        return first
    remedies = []
    for name, scan in list(scans.items())[:_MAX_LISTED_RUNS]:
        candidates = sorted(scan.candidates, key=lambda each: each.parsed.counters)
        steps, epochs = (
            _get_range({c: getattr(c.parsed, axis) for c in candidates}, candidates)
            for axis in ("step", "epoch")
        )
        run = Run([each.name for each in candidates], steps, epochs, {})
        remedies.append(Suggestion(f"select {run}", pattern=find_directory_pattern(name, scans)))
    directories = [name or "." for name in scans]
    listed = paths.escape_unprintable(format_name_list(directories, _MAX_LISTED_RUNS))
    raise SelectionError(
        f"{first.label} contains several runs, in {listed}. Pass one of these directories.",
        code="multiple_run_directories",
        suggestions=remedies,
        path=first.label,
        directories=directories,
    )
