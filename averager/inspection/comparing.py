"""`diff_checkpoints`: how two checkpoints differ."""

from collections.abc import Sequence
from typing import Any

from averager.api import Source
from averager.discovery.candidates import DiscoveryOptions
from averager.discovery.reader import read_candidates
from averager.discovery.scanner import scan_sources
from averager.dtypes import INTEGER_ITEMSIZES
from averager.engine.norms import add_norms, compute_norms
from averager.errors import SelectionError, format_name_list
from averager.inspection.reports import ConfigDifference, DiffReport, TensorDistance, TensorMismatch
from averager.options import extract_options, validate_options
from averager.state_dicts.matching import match_tensor_names
from averager.state_dicts.model_config import find_setting_conflicts
from averager.state_dicts.names import Tensors
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.tensors.lazy import require_readable


def diff_checkpoints(
    first: Source, second: Source, *, key: str | None = None, ema: bool | None = None, backend: Any = None
) -> DiffReport:
    """Compare the tensors and the configuration of two checkpoints, in any formats.

    Names are matched as for averaging, so wrapper prefixes and ties that are stored once are no
    differences. Checkpoints with the same state dicts are compared in all of them, including EMAs.

    Args:
        first: A checkpoint, as a path or URL; or a state dict or model.
        second: Another one.
        key: Compare only the state dict under this key.
        ema: Compare only the EMA weights, or only the raw ones, of a checkpoint that has both.
        backend: As for `average`.

    Returns:
        The `missing`, `unexpected` and `mismatched` tensors, the differing `config`, the overall
        `distance`, and in `tensors` each one's distance relative to `first`, largest first.
        It has `to_dict()`.

    Raises:
        ReadError: If a checkpoint cannot be read.
        FormatError: If it is corrupt, or contains no weights.
        SelectionError: If a source is a run of several checkpoints.

    Example:
        >>> import numpy as np
        >>> from averager import diff_checkpoints
        >>> report = diff_checkpoints({"w": np.float32([3, 4])}, {"w": np.float32([3, 5]), "b": np.ones(1)})
        >>> report.unexpected, report.tensors[0].distance
        (['b'], 0.2)
    """
    discovery = extract_options(
        validate_options({"key": key, "ema": ema, "backend": backend}), DiscoveryOptions
    )
    checkpoints = [_open_checkpoint(source, discovery) for source in (first, second)]
    state_dicts = [checkpoint.state_dicts for checkpoint in checkpoints]
    if ema and not any(each.ema_mappings or each.ema is not None for each in state_dicts):
        raise checkpoints[0].create_missing_variant_error(ema=True)
    if key is None and ema is None and state_dicts[0].by_key.keys() == state_dicts[1].by_key.keys():
        parts = [each.by_key for each in state_dicts]
    else:
        parts = [{path: each.get_variant(path, bool(ema)) for path in each.flat_keys} for each in state_dicts]
    tensors = [each.flatten(part, each.primary) for each, part in zip(state_dicts, parts, strict=True)]
    return compare_checkpoints(checkpoints, tensors)


def _open_checkpoint(source: Source, options: DiscoveryOptions) -> OpenCheckpoint:
    scans = list(scan_sources(source, options, []).values())
    candidates = [candidate for scan in scans for candidate in scan.candidates]
    # A run directory may itself be a model, beside the checkpoints in it.
    candidates = [each for each in candidates if each.path == scans[0].root] or candidates
    checkpoints = read_candidates(candidates, options)[0] if len(candidates) == 1 else []
    if len(checkpoints) == 1:
        return checkpoints[0].input
    names = [each.full_name for each in checkpoints] or [each.name for each in candidates]
    raise SelectionError(
        f"{scans[0].label} contains {len(names)} checkpoints ({format_name_list(names, 3) or 'none'}), but a "
        "diff compares single checkpoints. Pass the path of one.",
        code="not_a_checkpoint",
        path=scans[0].label,
    )


def compare_checkpoints(checkpoints: Sequence[OpenCheckpoint], tensors: Sequence[Tensors]) -> DiffReport:
    """Compare two checkpoints in their settings, and in the given tensors of each."""
    first, second = tensors
    match = match_tensor_names(first, second, renaming="prefix")
    pairs = {name: (first[name], second[other_name]) for name, other_name in match.matched.items()}
    for name, pair in pairs.items():
        for tensor, checkpoint in zip(pair, checkpoints, strict=True):
            require_readable(tensor, name, checkpoint.label)
    files = [file for checkpoint in checkpoints for file in checkpoint.document.files]
    norms = dict(zip(pairs, compute_norms(list(pairs.values()), files), strict=True))
    distances = [
        TensorDistance(name, norms[name].relative_distance, (a.dtype, b.dtype))
        for name, (a, b) in pairs.items()
    ]
    float_norms = {
        a.identity: norms[name] for name, (a, _) in pairs.items() if a.dtype not in INTEGER_ITEMSIZES
    }
    conflicts = find_setting_conflicts([checkpoint.settings for checkpoint in checkpoints])
    return DiffReport(
        paths=(checkpoints[0].label, checkpoints[1].label),
        missing=match.missing,
        unexpected=match.unexpected,
        mismatched=[
            TensorMismatch(
                name, (first[name].dtype, second[other].dtype), (first[name].shape, second[other].shape)
            )
            for name, other in match.mismatched.items()
        ],
        config=[ConfigDifference(each.source, each.key, _to_plain_values(each.values)) for each in conflicts],
        distance=add_norms(list(float_norms.values())).relative_distance,
        tensors=sorted(distances, key=lambda each: -each.distance),
    )


def _to_plain_values(values: tuple[Any, Any]) -> tuple[Any, Any]:
    """A large table is compared by a hash, whose `repr` shows its first entries."""
    first, second = (
        value if value is None or type(value) in (bool, int, float, str, list, dict) else repr(value)
        for value in values
    )
    return first, second
