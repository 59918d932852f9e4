"""`Keeper`: saves the best and the latest snapshots of a training run, and restores them."""

import logging
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack

from averager import lora
from averager.api import Average, Source, execute_job
from averager.engine.draft import Draft
from averager.engine.job import Job
from averager.errors import (
    ChangedError,
    FormatError,
    MismatchError,
    OptionError,
    OutputError,
    SelectionError,
    format_name_list,
)
from averager.formats import memory, registry
from averager.formats.keeper_index import KeeperIndex, Snapshot
from averager.options import FILTERS, Options, Path, append_option_docs, validate_local_path, validate_options
from averager.records import Mode, UsedEntry, to_finite
from averager.state_dicts.builder import FlatStateDict
from averager.state_dicts.extraction import find_state_dicts
from averager.state_dicts.matching import match_tensor_names
from averager.state_dicts.sampling import sample_weights
from averager.state_dicts.similarity import are_independent
from averager.storage import paths
from averager.storage.files import File
from averager.storage.places import Place
from averager.tensors.lazy import Tensor
from averager.tensors.tree import DELETE, format_key_path, replace_nodes
from averager.training import extra_encoding, loading, model_state
from averager.training.keeper_store import KeeperStore, has_changed
from averager.training.model_state import ModelState

_LABEL = "the snapshot"


@dataclass(frozen=True)
class Restored:
    """The snapshot that `Keeper.restore` found, with what a training loop needs to resume from it.

    Attributes:
        step: The `step` that was passed to `Keeper.add`. Likewise `epoch` and `score`.
        extra: The stored `extra`. Each object with a state dict has been replaced by that dict.
        weights: The snapshot's tensors.

    Example:
        >>> import numpy as np
        >>> from averager import Keeper
        >>> Keeper("store").add({"weight": np.ones(2)}, step=7, extra={"seed": 1})
        True
        >>> restored = Keeper("store").restore()
        >>> restored.step, restored.extra, restored.weights["weight"]
        (7, {'seed': 1}, array([1., 1.]))
    """

    step: int
    epoch: float | None
    score: float | None
    extra: Any
    weights: Average


class Keeper:
    """Keeps the best and the latest snapshots of a model, one file each, and deletes the others.

    Args:
        folder: The directory. It may contain the snapshots of an earlier process.
        mode: Whether a lower ("min") or a higher ("max") score is better. Required with scores.
        best: The number of snapshots to keep by score.
        last: The number of snapshots to keep by step. None keeps all.
        suffix: Selects the file format; by default that of the model's framework.

    Raises:
        OptionError: If an argument is invalid, or `mode` differs from that of the directory.
        FormatError: If the directory's index is corrupt.

    Example:
        >>> import numpy as np
        >>> from averager import Keeper
        >>> keeper = Keeper("store", mode="min", best=2, last=0)
        >>> losses = [0.3, 0.1, 0.2, 0.9]
        >>> [keeper.add({"w": np.float32([n])}, step=n, score=loss) for n, loss in enumerate(losses)]
        [True, True, True, False]
        >>> keeper.average()["w"]
        array([1.5], dtype=float32)
    """

    def __init__(
        self,
        folder: Path,
        *,
        mode: Mode | None = None,
        best: int = 5,
        last: int | None = 1,
        suffix: str | None = None,
    ) -> None:
        self.folder = paths.make_absolute(validate_local_path("folder", folder))
        self._store = KeeperStore(self.folder, validate_options({"mode": mode}).get("mode"))
        self._best = _validate_count("best", best)
        self._last = None if last is None else _validate_count("last", last)
        if not self._best and self._last == 0:
            message = "`best` and `last` are both 0, so no snapshot would be kept."
            raise OptionError(message, code="conflicting_options", option="last")
        self._suffix = None if suffix is None else "." + str(suffix).lstrip(".")
        if self._suffix and registry.find_format_by_suffix(f"snapshot{self._suffix}") is None:
            raise _create_option_error("suffix", suffix, "the suffix of a checkpoint format")
        self._store.read_index()

    def add(
        self,
        state_or_model: Source,
        *,
        step: int,
        epoch: float | None = None,
        score: float | None = None,
        ema: Source | None = None,
        ema_score: float | None = None,
        extra: Any = None,
    ) -> bool:
        """Save a snapshot if `best` or `last` retains it, and delete those that they no longer retain.

        Args:
            state_or_model: A model, a state dict, or a dict of these.
            step: The training step. It replaces a snapshot of the same step, and snapshots with a
                higher step no longer count towards `last`.
            epoch: The epoch, for `restore` and for selecting by epoch.
            score: The validation score of the raw weights. Requires `mode`.
            ema: The EMA weights of the same step, which are ranked separately.
            ema_score: The validation score of the EMA weights.
            extra: Training state: plain data, tensors, and objects with a state dict.

        Returns:
            True if the raw or the EMA weights were written.

        Raises:
            MismatchError: If the directory contains the snapshots of an unrelated model.
            OptionError: If a score is given without `mode`, or `extra` cannot be stored.
            OutputError: If a file cannot be written.
        """
        step, epoch = _validate_count("step", step), _to_finite_number("epoch", epoch)
        epoch = int(epoch) if epoch is not None and epoch.is_integer() else epoch
        if ema is None and ema_score is not None:
            raise OptionError("`ema_score` requires `ema`.", code="conflicting_options", option="ema_score")
        sources = {False: state_or_model} | ({} if ema is None else {True: ema})
        scores = {False: _to_finite_number("score", score), True: _to_finite_number("ema_score", ema_score)}
        with self._store.acquire_lock():
            index = self._store.read_index()
            if index.mode is None and (score is not None or ema_score is not None):
                message = "A score requires a direction. Create the Keeper with mode='max' or mode='min'."
                raise OptionError(message, code="missing_option", option="mode")
            helpers = memory.find_framework_helpers(state_or_model)
            suffix = self._suffix or index.suffix or (helpers.SUFFIX if helpers else registry.NEUTRAL_SUFFIX)
            extra_file = None if extra is None else self._store.find_unused_name(index, step, False, ".extra")
            raw_adapter, candidates = lora.describe_model(state_or_model), []
            for is_ema, source in sources.items():
                file = self._store.find_unused_name(index, step, is_ema, suffix)
                adapter = (is_ema and lora.describe_model(source)) or raw_adapter
                candidates.append(Snapshot(file, step, epoch, scores[is_ema], is_ema, extra_file, adapter))
            new_index = self._apply_limits(_insert_snapshots(replace(index, suffix=suffix), step, candidates))
            kept = [snapshot for snapshot in candidates if snapshot in new_index.snapshots]
            states = {each.ema: model_state.read_model_state(sources[each.ema], _LABEL) for each in kept}
            drafts = {each.file: _create_snapshot_draft(states[each.ema], each.file) for each in kept}
            if kept and extra_file:
                drafts[extra_file] = extra_encoding.create_draft(extra)
            if index.snapshots and has_changed(index, new_index):
                raw_state = states.get(False) or model_state.read_model_state(state_or_model, _LABEL)
                self._validate_same_run(index, step, {False: raw_state} | states)
            self._store.apply_change(index, new_index, drafts)
        return bool(kept)

    @append_option_docs
    def average(self, *, output: Path | None = None, **options: Unpack[Options]) -> Average:
        """Average the best snapshots, or all of them while none has a score.

        Args:
            output: The path to write. By default the result is in memory.
            **options: The options of `averager.average`. Any that selects checkpoints replaces the default.

        Returns:
            The average.

        Raises:
            SelectionError: If there is no snapshot.
            AveragerError: In the same cases as `averager.average`.
        """
        with self._store.acquire_lock(for_writing=False):
            index = self._store.read_index()
            if not index.snapshots:
                raise self._create_missing_error("snapshots")
            ema = bool(options.get("ema")) or not index.get_snapshots(False)
            if not validate_options(options).keys() & set(FILTERS):
                selected = index.get_snapshots(ema)
                if self._best and index.rank_snapshots(ema):
                    options |= {"best": self._best, "at_least": options.get("at_least") or 1}
                    selected = index.rank_snapshots(ema)[: self._best]
                for snapshot in selected:
                    self._store.require_file(snapshot.file)
            return execute_job(loading.resolve_model_job(self.folder, output, options))

    def restore(
        self, model: Any = None, *, which: Literal["last", "best"] = "last", ema: Any = None
    ) -> Restored | None:
        """Load a snapshot. No model is changed if this raises.

        Args:
            model: A model or a dict of models to load into, if any.
            which: "last" for the highest step, or "best" for the best score.
            ema: True to take the EMA weights instead of the raw ones, or a second model that receives
                the EMA weights of the same step.

        Returns:
            The snapshot, or None if there is none yet.

        Raises:
            MismatchError: If a model's tensors or adapter config differ from those of the snapshot.
            SelectionError: If no snapshot is of the requested kind.
            ChangedError: If a file of the snapshot is missing.
        """
        if which not in ("last", "best"):
            raise _create_option_error("which", which, "'last' or 'best'")
        with self._store.acquire_lock(for_writing=False):
            index = self._store.read_index()
            if not index.snapshots:
                return None
            snapshot = self._select_snapshot(index, which, ema is True)
            weights = self._load_weights(snapshot)
            loads = [] if model is None else [_prepare_restore(model, snapshot, weights)]
            if ema is not None and not isinstance(ema, bool):
                ema_snapshot = self._find_ema_snapshot(index, snapshot.step)
                loads.append(_prepare_restore(ema, ema_snapshot, self._load_weights(ema_snapshot)))
            extra = snapshot.extra and extra_encoding.read_extra(self._store.require_file(snapshot.extra))
        for load in loads:
            load.apply()
        return Restored(snapshot.step, snapshot.epoch, snapshot.score, extra, weights)

    def clear(self) -> None:
        """Delete this Keeper's snapshots, and no other file."""
        with self._store.acquire_lock():
            index = self._store.read_index()
            self._store.apply_change(index, replace(index, snapshots=(), abandoned_steps=()), {})

    def _apply_limits(self, index: KeeperIndex) -> KeeperIndex:
        best = {snapshot for ema in (False, True) for snapshot in index.rank_snapshots(ema)[: self._best]}
        steps = {snapshot.step for snapshot in index.snapshots}
        if self._last is not None:
            steps = set(sorted(steps.difference(index.abandoned_steps), reverse=True)[: self._last])
        kept = [snapshot for snapshot in index.snapshots if snapshot.step in steps or snapshot in best]
        abandoned_steps = {snapshot.step for snapshot in kept if not index.is_on_current_branch(snapshot)}
        return replace(index, snapshots=kept, abandoned_steps=sorted(abandoned_steps))

    def _validate_same_run(self, index: KeeperIndex, step: int, states: Mapping[bool, ModelState]) -> None:
        """Require a stored snapshot that is related to the new one, which may displace all of them.

        Training can move weights arbitrarily far, so values are compared only if the step does not advance.
        """
        steps = [snapshot.step for snapshot in index.snapshots if index.is_on_current_branch(snapshot)]
        compares_values = step in steps if self._last is None else step <= max(steps, default=step)
        unrelated = []
        for snapshot, stored in self._iterate_readable_states(index):
            tensors = states.get(snapshot.ema, states[False]).tensors
            if _are_related(stored.tensors, tensors, compares_values=compares_values):
                return
            unrelated.append(snapshot.file)
        if unrelated:
            raise MismatchError(
                f"The snapshot of step {step} has another architecture or initialisation than "
                f"{format_name_list(unrelated, 3)} in {self._store.label}. Use another directory, or call "
                "clear() to delete the earlier run.",
                code="unrelated_model",
                path=self._store.label,
            )

    def _iterate_readable_states(self, index: KeeperIndex) -> Iterator[tuple[Snapshot, ModelState]]:
        """A missing or corrupt snapshot must not prevent saving a new one."""
        for snapshot in reversed(index.snapshots):
            with suppress(ChangedError, FormatError):
                yield snapshot, self._open_snapshot(snapshot)[0]

    def _select_snapshot(self, index: KeeperIndex, which: str, ema: bool) -> Snapshot:
        newest_first = list(filter(index.is_on_current_branch, reversed(index.get_snapshots(ema))))
        if ordered := newest_first if which == "last" else index.rank_snapshots(ema):
            return ordered[0]
        condition = "on the current branch" if which == "last" else "with a score"
        raise self._create_missing_error(f"{'EMA' if ema else 'raw'} snapshot {condition}")

    def _find_ema_snapshot(self, index: KeeperIndex, step: int) -> Snapshot:
        for snapshot in index.get_snapshots(True):
            if snapshot.step == step:
                return snapshot
        raise self._create_missing_error(f"EMA snapshot of step {step}")

    def _create_missing_error(self, description: str) -> SelectionError:
        label = self._store.label
        return SelectionError(f"{label} contains no {description}.", code="no_snapshot", path=label)

    def _open_snapshot(self, snapshot: Snapshot) -> tuple[ModelState, list[File]]:
        """Return every tensor of the file, whatever its name suggests."""
        document = registry.load_document(Place(self._store.require_file(snapshot.file)))
        return model_state.flatten_tree(document.tree, snapshot.file), document.files

    def _load_weights(self, snapshot: Snapshot) -> Average:
        state, files = self._open_snapshot(snapshot)
        tensors = Job(files).compute_tensors(state.tensors)
        used = UsedEntry(snapshot.file, None, snapshot.step, snapshot.epoch, snapshot.score, 1.0)
        state_dict = FlatStateDict(tensors, state.extras, state.auxiliary_tensor_names)
        return model_state.create_average(state_dict, used, self.folder)


def _prepare_restore(model: Any, snapshot: Snapshot, weights: Average) -> loading.PreparedLoad:
    lora.validate_description(model, snapshot.adapter, snapshot.file)
    return loading.prepare_load(model, weights)


def _are_related(stored: Mapping[str, Tensor], new: Mapping[str, Tensor], *, compares_values: bool) -> bool:
    """A model may gain or lose layers, or resize some, as long as most of the smaller one is unchanged."""
    pairs = match_tensor_names(stored, new, renaming="prefix").matched
    shared_size = sum(stored[name].size for name in pairs)
    smaller_size = min(sum(tensor.size for tensor in tensors.values()) for tensors in (stored, new))
    if 2 * len(pairs) <= min(len(stored), len(new)) and 2 * shared_size < smaller_size:
        return False
    if not compares_values:
        return True
    stored_sample = sample_weights({name: stored[name] for name in pairs})
    return not are_independent(
        stored_sample, sample_weights({name: new[other] for name, other in pairs.items()})
    )


def _insert_snapshots(index: KeeperIndex, step: int, new: list[Snapshot]) -> KeeperIndex:
    """The new snapshots replace those of their step, and abandon those of higher steps."""
    others = [snapshot for snapshot in index.snapshots if snapshot.step != step]
    abandoned = {other.step for other in others if other.step > step or not index.is_on_current_branch(other)}
    snapshots = sorted([*others, *new], key=lambda snapshot: (snapshot.step, snapshot.ema))
    return replace(index, snapshots=snapshots, abandoned_steps=sorted(abandoned))


def _create_snapshot_draft(state: ModelState, file: str) -> Draft:
    if state.training_state_keys:
        key = format_key_path(state.training_state_keys[0])
        message = f"The snapshot's entry {key!r} is training state. Pass it in `extra`."
        raise OptionError(message, code="training_state_in_snapshot", key=key)
    if state.plain_value_keys:
        keys = format_name_list(list(map(format_key_path, state.plain_value_keys)), 5)
        message = f"The snapshot's entries {keys} are not tensors, and are not saved. Pass them in `extra`."
        logging.getLogger("averager").warning("%s", message)
    output_format = registry.find_format_by_suffix(file)
    if output_format is None:
        message = f"No backend writes {file}. Install the backend for its suffix, or pass `suffix`."
        raise OptionError(message, code="unknown_format", path=file)
    if output_format.framework and _can_store_nested(state):  # only a framework's own format can nest
        tree = replace_nodes(state.tree, dict.fromkeys(state.plain_value_keys, DELETE))
    else:
        tree = {**state.tensors, **state.extras}
    draft = output_format.draft(memory.to_tree(tree, _LABEL), None)
    if draft.dropped:
        message = f"The format of {file} cannot store {draft.dropped[0]!r}. Pass another `suffix`."
        raise OutputError(message, code="unsupported_entry", path=file, key=draft.dropped[0])
    return draft


def _can_store_nested(state: ModelState) -> bool:
    """Return whether an average of such files would have every tensor, and identify the main module."""
    if not state.auxiliary_tensor_names:
        return False
    state_dicts = find_state_dicts(state.tree, _LABEL)
    return sum(len(state_dicts.by_key[key]) for key in state_dicts.modules) == len(state.tensors)


def _create_option_error(option: str, value: object, expected: str) -> OptionError:
    return OptionError(
        f"Invalid `{option}` {value!r:.100}: expected {expected}.", code="invalid_option", option=option
    )


def _validate_count(option: str, value: Any) -> int:
    with suppress(TypeError):
        if operator.index(value) >= 0 and not isinstance(value, bool):
            return operator.index(value)
    raise _create_option_error(option, value, "a non-negative integer")


def _to_finite_number(option: str, value: Any) -> float | None:
    try:
        number = None if value is None else float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise _create_option_error(option, value, "a number") from None
    return to_finite(number)
