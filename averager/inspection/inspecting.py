"""`inspect_checkpoint`: what a checkpoint or a run directory contains."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from averager.api import Source
from averager.discovery.candidates import Candidate, DiscoveryOptions
from averager.discovery.reader import CheckpointInfo, read_candidates
from averager.discovery.scanner import scan_sources
from averager.engine.norms import Norms, compute_norms
from averager.errors import AveragerError
from averager.formats import provenance
from averager.inspection.comparing import compare_checkpoints
from averager.inspection.reports import (
    CheckpointReport,
    DirectoryReport,
    RunEntry,
    RunReport,
    StateDictReport,
    TensorReport,
)
from averager.options import Options, extract_options, validate_options
from averager.pipeline.selecting import find_runs, select_checkpoints
from averager.records import SkippedEntry
from averager.selection.ordering import resolve_progress
from averager.selection.runs import Run
from averager.selection.scores import describe_checkpoint
from averager.state_dicts.classification import StateClassifier
from averager.state_dicts.extraction import StateDicts
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.tensors.lazy import Tensor, UnreadableTensor
from averager.tensors.tree import KeyPath, format_key_path, get_children, get_node


def inspect_checkpoint(
    source: Source, *, statistics: bool = False, **options: Any
) -> CheckpointReport | DirectoryReport:
    """Describe a checkpoint, or the runs in a directory.

    Args:
        source: A checkpoint or a run directory, as a path or URL; or a state dict or model.
        statistics: Read every value, for each tensor's norm and non-finite count, or for exact distances
            in a run. Otherwise a checkpoint's weights are not read, and a run's are only sampled.
        **options: The options of `average` that find checkpoints and scores, such as `pattern` or `metric`.

    Returns:
        For a checkpoint: its `format`, `step`, `epoch`, `scores`, `parameter_count`, `training_state` and
        `state_dicts`, each with its `tensors`. For a directory: its `runs`, each with the `options` that
        select it and its `checkpoints`. Either has `to_dict()`.

    Raises:
        ReadError: If `source` cannot be read.
        FormatError: If it is corrupt, or contains no weights.

    Example:
        >>> import numpy as np
        >>> from averager import inspect_checkpoint
        >>> report = inspect_checkpoint({"step": 7, "model": {"w": np.float32([3, 4])}}, statistics=True)
        >>> report.step, report.parameter_count, report.state_dicts[0].tensors[0].norm
        (7, 2, 5.0)
    """
    validated = validate_options(options)
    discovery = extract_options(validated, DiscoveryOptions)
    scans = list(scan_sources(source, discovery, []).values())
    candidates: list[Candidate] = [candidate for scan in scans for candidate in scan.candidates]
    if len(candidates) == 1 and (scans[0].kind == "list" or candidates[0].path == scans[0].root):
        checkpoints, _ = read_candidates(candidates, discovery)
        if len(checkpoints) == 1:
            return _describe_checkpoint(checkpoints[0], statistics)
    skipped: dict[str, SkippedEntry] = {}
    runs = [
        _describe_run(source, run, validated, statistics, skipped) for run in find_runs(source, validated)
    ]
    in_runs = {entry.path for run in runs for entry in run.checkpoints}
    return DirectoryReport(
        scans[0].label, runs, [entry for name, entry in skipped.items() if name not in in_runs]
    )


def _describe_checkpoint(checkpoint: CheckpointInfo, statistics: bool) -> CheckpointReport:
    opened, metadata = checkpoint.input, describe_checkpoint(checkpoint, resolve_progress([checkpoint]))
    document, state_dicts = opened.document, opened.state_dicts
    norms = _compute_all_norms(opened) if statistics else {}
    modules = (state_dicts.by_key[key].values() for key in state_dicts.flat_keys)
    return CheckpointReport(
        path=opened.label,
        format=document.format.name if document.format else None,
        step=metadata.step,
        epoch=metadata.epoch,
        scores=dict(metadata.scalars),
        is_average=document.is_average
        or bool(opened.place and provenance.has_valid_provenance(opened.place)),
        parameter_count=_count_elements(tensor for tensors in modules for tensor in tensors),
        state_dicts=[
            StateDictReport(
                format_key_path(key),
                _get_role(state_dicts, key),
                _count_elements(tensors.values()),
                list(_describe_tensors(tensors, norms)),
            )
            for key, tensors in state_dicts.by_key.items()
        ],
        training_state=[
            format_key_path(key) for key in _find_training_state(opened.load_tree(), state_dicts)
        ],
    )


def _compute_all_norms(checkpoint: OpenCheckpoint) -> dict[Hashable, Norms]:
    tensors = {
        tensor.identity: tensor
        for tensors in checkpoint.state_dicts.by_key.values()
        for tensor in tensors.values()
        if not isinstance(tensor, UnreadableTensor)
    }
    norms = compute_norms([[tensor] for tensor in tensors.values()], checkpoint.document.files)
    return dict(zip(tensors, norms, strict=True))


def _count_elements(tensors: Iterable[Tensor]) -> int:
    sizes = {tensor.identity: tensor.size for tensor in tensors if not isinstance(tensor, UnreadableTensor)}
    return sum(sizes.values())


def _get_role(state_dicts: StateDicts, key: KeyPath) -> Literal["model", "ema", "snapshot", "module"]:
    if key == state_dicts.raw:
        return "model"
    if key == state_dicts.ema or any(each.key == key != each.base for each in state_dicts.ema_mappings):
        return "ema"
    return "snapshot" if state_dicts.is_variant(key) else "module"


def _describe_tensors(
    tensors: Mapping[str, Tensor], norms: Mapping[Hashable, Norms]
) -> Iterator[TensorReport]:
    first_names: dict[Hashable, str] = {}
    for name, tensor in tensors.items():
        first_name = first_names.setdefault(tensor.identity, name) if tensor.size else name
        sums = norms.get(tensor.identity)
        statistics = (math.sqrt(sums.squared_norm), sums.nonfinite_count) if sums else (None, None)
        yield TensorReport(
            name, tensor.dtype, tensor.shape, None if first_name == name else first_name, *statistics
        )


def _find_training_state(tree: Any, state_dicts: StateDicts) -> Iterator[KeyPath]:
    classifier = StateClassifier(tree)
    for container in sorted(state_dicts.loose, key=format_key_path):
        for name, child in (get_children(get_node(tree, container)) or {}).items():
            if classifier.is_training_state(name, child):
                yield (*container, name)


def _describe_run(
    source: Source, run: Run, options: Options, statistics: bool, skipped: dict[str, SkippedEntry]
) -> RunReport:
    """Add what the run's selection skips to `skipped`, by name."""
    try:
        selection = select_checkpoints(source, options | validate_options(run.options), None, scored=True)
    except AveragerError as error:
        return RunReport(dict(run.options), [RunEntry(name) for name in run.checkpoints], problem=str(error))
    timeline = selection.timeline
    distances = [
        _measure_distance(older.input, newer.input, statistics) for older, newer in pairwise(timeline)
    ]
    entries = [
        RunEntry(each.full_name, each.metadata.step, each.metadata.epoch, each.metadata.score, distance)
        for each, distance in zip(timeline, [None, *distances], strict=True)
    ]
    skipped |= {entry.full_name: entry for entry in selection.skipped if entry.kind != "pattern"}
    return RunReport(dict(run.options), entries, selection.metric)


def _measure_distance(older: OpenCheckpoint, newer: OpenCheckpoint, is_exact: bool) -> float | None:
    if is_exact:
        return compare_checkpoints((older, newer), (older.weights, newer.weights)).distance
    if older.sample.shape != newer.sample.shape:
        return None
    with np.errstate(all="ignore"):
        difference = newer.sample - older.sample
        return Norms(float(older.sample @ older.sample), float(difference @ difference)).relative_distance
