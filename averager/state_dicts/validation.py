"""Rejects inputs whose mean would not be a model, although their names and shapes agree."""

import itertools
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from averager.dtypes import FLOAT_FORMATS
from averager.errors import FormatError, MismatchError, Suggestion
from averager.state_dicts.buffers import ROTARY_FREQUENCIES, are_same_shape_floats, read_samples
from averager.state_dicts.names import Tensors, is_parameter_name, is_variance, iter_tensor_specs
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.storage.threads import map_in_threads
from averager.tensors.lazy import Array, Tensor
from averager.tensors.tree import format_key_path

# A low-precision EMA stalls everywhere except near zero, where its spacing is finer.
_MIN_EMA_CHANGE = 0.1  # of the sampled values that change in the raw weights
_MIN_LARGE_VALUE_CHANGE = 0.01  # of the changes of a slow EMA that was only rounded for saving
_MIN_CHANGED_VALUES = 256
_MIN_RANDOM_VALUES = 64  # the correlation of fewer is noise
_MAX_RANDOM_CORRELATION = 0.3
_MIN_DRIFT_CORRELATION = 0.7
_MAX_RANDOM_MEAN = 2.5  # in standard deviations; a uniform distribution that starts at 0 has 1.73
_MIN_REDRAW_DISTANCE = 2  # in multiples of the distance that the other tensors drift
_MAX_RANDOM_CANDIDATES = 32
_MAX_REFERENCE_TENSORS = 8


def require_separate_memory(inputs: Sequence[OpenCheckpoint]) -> None:
    """Raise if two inputs in memory alias all their weights. They may share a frozen part.

    One mapping that is listed twice is a repetition, not two snapshots that were meant to differ.
    """
    owners: dict[frozenset[Hashable], OpenCheckpoint] = {}
    for checkpoint in (checkpoint for checkpoint in inputs if checkpoint.place is None and len(inputs) > 1):
        state_dicts = checkpoint.state_dicts
        modules = (state_dicts.get_variant(key, checkpoint.ema) for key in state_dicts.flat_keys)
        tensors = (tensor for module in modules for tensor in module.values())
        identities = frozenset(t.identity for t in tensors if t.dtype in FLOAT_FORMATS and t.size)
        owner, source = owners.setdefault(identities, checkpoint), checkpoint.document.details
        is_repetition = isinstance(source, Mapping) and source is owner.document.details
        if identities and owner is not checkpoint and not is_repetition:
            raise MismatchError(
                f"The tensors of {owner.label} and {checkpoint.label} share their memory. "
                "A model's state_dict() returns views: store a copy.deepcopy of it. "
                "To count one input twice, use `weights`.",
                code="shared_memory",
                path=checkpoint.label,
            )


def require_gathered_weights(tensors: Tensors, copied: Collection[str], label: str) -> None:
    """Raise if the weights are the placeholders that a sharded model leaves in its state dict."""
    empty = [name for name, spec in iter_tensor_specs(tensors) if spec.shape == (0,) and name not in copied]
    # Some layers store an empty bias, and an observer is empty until it has seen data.
    weights = [name for name in empty if is_parameter_name(name) and not name.endswith("bias")]
    if weights or 2 * len(empty) > len(tensors):
        raise FormatError(
            f"Tensor {(weights or empty)[0]!r} in {label} is empty, with shape (0,): the model was saved "
            "without gathering its sharded weights, as under ZeRO-3. Average its sharded checkpoints.",
            code="empty_weights",
            path=label,
            tensor=(weights or empty)[0],
        )


def require_updated_ema(inputs: Sequence[OpenCheckpoint]) -> None:
    """Raise if the selected EMA was never updated, or does not follow the raw weights."""
    inputs = [
        each
        for each in inputs
        if (each.ema or each.state_dicts.requested is not None) and each.state_dicts.find_ema_pairs()
    ]
    if not inputs:
        return
    is_remote = any(checkpoint.is_remote for checkpoint in inputs)
    samples = map_in_threads(lambda checkpoint: checkpoint.variant_sample, inputs, remote=is_remote)
    if len({raw.size for raw, _ in samples}) > 1:
        return  # the inputs have EMAs of different tensors
    counts = list(map(_read_update_counts, inputs))
    for name in counts[-1]:
        unstarted = [index for index, count in enumerate(counts) if count.get(name) == 0]
        # If the EMA changes while its counter stays at 0, the counter is unused.
        if len({samples[index][1].tobytes() for index in unstarted}) == 1:
            for index in unstarted:
                if not np.allclose(*samples[index], rtol=0.01, atol=1e-7, equal_nan=True):
                    problem = f"was never updated ({name} is 0), so it contains the initial weights"
                    raise _create_ema_error(inputs[index], problem, "ema_not_started")
    first, last = samples[0], samples[-1]
    if len(inputs) > 1 and not is_remote and np.array_equal(first[0], last[0]):  # the sample is all frozen
        first, last = (inputs[index].sample_variants(every_tensor=True) for index in (0, -1))
    stalled = [(0, -1)] if _has_stalled(first, last, _MIN_EMA_CHANGE) else []
    for older, newer in itertools.pairwise(range(len(inputs))):
        is_between_updates = counts[older] == counts[newer] and any(counts[newer].values())
        if not is_between_updates and _has_stalled(samples[older], samples[newer], 0):
            stalled.append((older, newer))
    for older, newer in stalled:
        problem = f"has stalled: it does not change from {inputs[older].label}, although the raw weights do"
        raise _create_ema_error(inputs[newer], problem, "ema_stalled")


def _read_update_counts(checkpoint: OpenCheckpoint) -> dict[str, int]:
    """Read the counters of the selected EMA, and not those that are stored with another average."""
    state_dicts, counts = checkpoint.state_dicts, {}
    selected = {key for mapping in state_dicts.find_ema_pairs() for key in mapping[:2]}
    averages = {
        *filter(state_dicts.has_layers, state_dicts.by_key),
        *(m.key for m in state_dicts.ema_mappings),
    }
    for key, count in state_dicts.ema_counters.items():
        owners = {other for other in averages if other[: len(key) - 1] == key[:-1]}
        if not owners or owners & selected:
            counts[format_key_path(key)] = count.to_numpy().item() if isinstance(count, Tensor) else count
    return counts


def _has_stalled(older: tuple[Array, Array], newer: tuple[Array, Array], min_change: float) -> bool:
    raw_changes, ema_changes = ((old < new) | (old > new) for old, new in zip(older, newer, strict=True))
    if raw_changes.sum() < _MIN_CHANGED_VALUES:
        min_change = 0
    if (
        not raw_changes.any()
        or ema_changes.sum() > min_change * raw_changes.sum()
        or np.isnan(newer[1]).any()
    ):
        return False
    magnitudes = abs(newer[1])
    large_changes = ema_changes & (magnitudes > np.median(magnitudes[raw_changes]))
    return bool(large_changes.sum() <= _MIN_LARGE_VALUE_CHANGE * ema_changes.sum())


def _create_ema_error(checkpoint: OpenCheckpoint, problem: str, code: str) -> MismatchError:
    without_key: dict[str, Any] = {} if checkpoint.state_dicts.requested is None else {"key": None}
    return MismatchError(
        f"The EMA in {checkpoint.label} {problem}.",
        code=code,
        suggestions=[Suggestion("average the raw weights", ema=False, **without_key)],
        path=checkpoint.label,
    )


def require_same_frequencies(
    inputs: Sequence[Tensors], copied: Collection[str], labels: Sequence[str]
) -> None:
    """Compare the stored rotary frequencies, which show the rotary base where no configuration does."""
    name = next((name for name in inputs[-1] if name.endswith(ROTARY_FREQUENCIES)), None)
    if name is None or name in copied or not are_same_shape_floats([tensors[name] for tensors in inputs]):
        return
    tables = read_samples([tensors[name] for tensors in inputs])
    for table, label in zip(tables, labels, strict=True):
        head = table[:8]  # trained frequencies are not a geometric series, and may be averaged
        is_geometric = head.size > 1 and np.allclose(head, head[1] ** np.arange(head.size), rtol=0.02)
        if is_geometric and not np.allclose(table, tables[-1], rtol=0.02, atol=1e-6):
            raise MismatchError(
                f"The rotary frequencies {name!r} differ between {label} and {labels[-1]}. "
                "Average checkpoints that have the same rotary base.",
                code="rotary_mismatch",
                path=label,
                tensor=name,
            )


def find_resampled_tensors(
    inputs: Sequence[Tensors],
    skipped: Collection[str],
    checkpoints: Sequence[OpenCheckpoint],
    *,
    include_weights: bool,
) -> list[str]:
    """Return the tensors that are drawn anew in each of the newest three inputs, while the others drift.

    Args:
        inputs: The aligned state dicts.
        skipped: The names that are not averaged elementwise.
        checkpoints: Their models show the drift if `inputs` has only matrices that are stored beside them.
        include_weights: Whether to examine the weights of layers too. Between the runs of a soup, a new
            head is independent as well, but was trained.
    """
    inputs = inputs[-3:]
    floats = {name: shape for name, shape in _iter_float_shapes(inputs[-1]) if name not in skipped}
    groups: dict[Hashable, list[str]] = {}
    for name in sorted(floats, key=is_parameter_name) if len(inputs) > 1 else ():
        is_matrix = len(floats[name]) > 1
        is_statistic = not is_matrix and (is_variance(name) or re.search(r"mean(_\d+)?$|vars[./]\d+$", name))
        if (include_weights and is_matrix) if is_parameter_name(name) else not is_statistic:
            groups.setdefault((re.sub(r"\d+", "", name), floats[name]), []).append(name)

    def measure_redraws(names: list[str]) -> dict[str, float]:
        is_remote = any(checkpoint.is_remote for checkpoint in checkpoints[-1:])
        distances = map_in_threads(lambda name: _measure_redraw(inputs, name), names, remote=is_remote)
        return {name: distance for name, distance in zip(names, distances, strict=True) if distance}

    # Layers repeat their tensors, so each group is sampled before any is sampled twice.
    interleaved = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups.values())))
    if not (found := measure_redraws(list(itertools.islice(interleaved, _MAX_RANDOM_CANDIDATES)))):
        return []
    distances = measure_redraws([name for names in groups.values() if found.keys() & names for name in names])
    references, others = inputs[-2:], sorted(floats.keys() - distances.keys())
    if not others and any(len(floats[name]) > 1 and not is_parameter_name(name) for name in distances):
        references = [checkpoint.weights for checkpoint in checkpoints[-2:]]
        others = [name for name, _ in _iter_float_shapes(references[-1]) if name in references[0]]
    samples = (
        _sample_inputs(references, name) for name in others[:: len(others) // _MAX_REFERENCE_TENSORS + 1]
    )
    drifts = [
        (_correlate(*pair), np.std(pair[1] - pair[0]))
        for pair in samples
        if pair and not np.array_equal(pair[0], pair[1])
    ]
    if not drifts:
        return []
    correlation, drift = np.median(np.nan_to_num(drifts), axis=0)
    # A parameter that starts at zero is uncorrelated too, but moves no farther than the others.
    names = [name for name, distance in distances.items() if distance > _MIN_REDRAW_DISTANCE * drift]
    return names if correlation > _MIN_DRIFT_CORRELATION else []


def _iter_float_shapes(tensors: Tensors) -> Iterator[tuple[str, tuple[int, ...]]]:
    specs = iter_tensor_specs(tensors)
    return ((name, s.shape) for name, s in specs if s.size >= _MIN_RANDOM_VALUES and s.dtype in FLOAT_FORMATS)


def _sample_inputs(inputs: Sequence[Tensors], name: str) -> list[Array]:
    tensors = [state_dict[name] for state_dict in inputs]
    return read_samples(tensors) if are_same_shape_floats(tensors) else []


def _measure_redraw(inputs: Sequence[Tensors], name: str) -> float:
    """Return how far a tensor moves if its values are independent draws from one distribution, or else 0."""
    distance = 0.0
    for older, newer in reversed(list(itertools.pairwise(_sample_inputs(inputs, name)))):
        with np.errstate(all="ignore"):
            if not (
                abs(_correlate(older, newer)) < _MAX_RANDOM_CORRELATION
                and 2 / 3 < older.std() / newer.std() < 1.5
                and abs(newer.mean()) < _MAX_RANDOM_MEAN * newer.std()  # else it is noise around a value
            ):
                return 0
        distance = distance or float(np.std(newer - older))
    return distance


def _correlate(first: Array, second: Array) -> float:
    """Return the Pearson correlation, which is NaN for constant or non-finite values."""
    with np.errstate(all="ignore"):
        return float(
            np.mean((first - first.mean()) * (second - second.mean())) / (first.std() * second.std())
        )
