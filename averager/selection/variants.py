"""Selects the weight variant (raw, EMA or running mean), and merges duplicate checkpoints."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from averager.discovery.metadata import Metadata
from averager.discovery.reader import CheckpointInfo
from averager.errors import SelectionError, Suggestion
from averager.formats.words import AVERAGE, get_word_stems
from averager.records import Note, WeightVariant
from averager.selection import deduplication
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.tensors.tree import format_key_path

# The metadata that a duplicate contributes: always, and only if it was saved at the same step and epoch.
_RUN_FIELDS = (
    *("metric", "modes", "configured_metrics", "configured_modes", "running_bests", "log_offsets"),
    *("related_files", "best_file_name"),
)
_PROGRESS_FIELDS = (
    "step",
    "epoch",
    "index",
    "unix_time",
    "index_line",
    "scores",
    "score_sources",
    "verified_scores",
)


class VariantChoice(NamedTuple):
    variant: WeightVariant
    without_variant: frozenset[CheckpointInfo] = frozenset()
    notes: Sequence[Note] = ()


def apply_variant(opened: OpenCheckpoint, variant: WeightVariant) -> OpenCheckpoint:
    if variant == "running_mean":
        return replace(opened, state_dicts=replace(opened.state_dicts, requested=opened.conventions.running))
    return replace(opened, ema=variant == "ema")


def choose_running_mean(checkpoints: Sequence[CheckpointInfo]) -> VariantChoice | None:
    """The interval scheme extrapolates, which is only valid between means since the start of training."""
    missing = [c for c in checkpoints if c.input.conventions.running not in c.input.state_dicts.by_key]
    if not missing:
        key = format_key_path(checkpoints[-1].input.conventions.running or ())
        return VariantChoice(
            "running_mean", notes=[Note(f"using the running averages under {key}", "series")]
        )
    if all("n_averaged" in each.input.weights or get_word_stems(each.name) & AVERAGE for each in checkpoints):
        return None
    raise SelectionError(
        f"The interval scheme needs running means, but nothing shows that {missing[0].label} contains one. "
        'If it does, pass its `key` ("" for the whole file).',
        code="no_running_mean",
        suggestions=[Suggestion("average the raw weights uniformly", weights=None)],
        path=missing[0].label,
    )


def _has_only_ema(checkpoint: CheckpointInfo) -> bool:
    state_dicts = checkpoint.input.state_dicts
    is_ema = checkpoint.metadata.series == "ema" or (state_dicts.raw is None and state_dicts.ema is not None)
    return is_ema and not state_dicts.has_raw_and_ema


def _has_partial_ema(checkpoint: CheckpointInfo) -> bool:
    state_dicts = checkpoint.input.state_dicts
    for mapping in state_dicts.ema_mappings:
        if mapping.links:
            inner = mapping.links.values() if mapping.key == mapping.base else []  # inside the state dict
            if state_dicts.by_key[mapping.base].keys() - {*mapping.links, *inner}:
                return True
    return False


def choose_variant(
    checkpoints: Sequence[CheckpointInfo], ema: bool | None, *, is_list: bool, needs_all: bool
) -> VariantChoice:
    both = {each for each in checkpoints if each.input.state_dicts.has_raw_and_ema}
    only_ema = set(filter(_has_only_ema, checkpoints))
    if both or only_ema:
        only_ema |= {each for each in checkpoints if each.metadata.is_ema_if_run_has_one}
    only_raw = set(checkpoints) - both - only_ema
    is_scored_on_ema = bool(only_ema) and any(each.metadata.is_scored_on_ema for each in checkpoints)
    # An export beside a numbered series does not decide for it.
    deciding = {each for each in checkpoints if each.parsed.is_numbered and not is_list} or set(checkpoints)
    is_ema_complete = not only_raw & deciding and all(
        each.input.state_dicts.has_complete_ema for each in both
    )
    is_ema = (is_scored_on_ema or is_ema_complete) if ema is None else ema

    without_variant, label = (only_raw, "EMA") if is_ema else (only_ema, "raw")
    is_required = (
        len(without_variant) == len(checkpoints) or needs_all or (is_list and is_ema and not only_ema)
    )
    if ema is not None and without_variant and is_required:
        first = next(each for each in checkpoints if each in without_variant)
        raise first.input.create_missing_variant_error(ema=is_ema)
    notes = []
    if both or only_ema:
        other = Suggestion(f"use the {'raw' if is_ema else 'EMA'} ones", ema=not is_ema)
        has_choice = ema is None and bool(both or without_variant)
        notes.append(Note(f"using the {label} weights", "series", suggestions=[other] if has_choice else []))
    if is_ema and any(map(_has_partial_ema, both)):
        notes.append(
            Note("the EMA covers only some tensors; the others come from the raw weights", "partial_ema")
        )
    if is_scored_on_ema and not is_ema:
        notes.append(Note("the run's scores were measured on the EMA weights, not on these", "series"))
    return VariantChoice("ema" if is_ema else "raw", frozenset(() if needs_all else without_variant), notes)


def merge_duplicates(
    checkpoints: Sequence[CheckpointInfo], choice: VariantChoice, *, keeps_duplicates: bool
) -> tuple[list[CheckpointInfo], dict[CheckpointInfo, Note]]:
    """Return the distinct checkpoints with the selected variant, and the others with a reason."""
    inputs = {each: apply_variant(each.input, choice.variant) for each in checkpoints}
    labels = ("raw", "EMA") if choice.variant == "ema" else ("EMA", "raw")
    other_variant = Note("{} weights; the {} ones are used".format(*labels), "series")
    skipped = dict.fromkeys(choice.without_variant, other_variant)
    # A file whose name specifies no variant may duplicate either one, so then both are compared.
    compared = (
        [c for c in checkpoints if c not in skipped]
        if not any(map(_is_anonymous, checkpoints))
        else checkpoints
    )
    owners = {inputs[each]: each for each in compared if each.path and not keeps_duplicates}
    sizes = Counter(each.parsed.template for each in checkpoints)
    duplicates: dict[CheckpointInfo, list[CheckpointInfo]] = {}
    for group in deduplication.find_duplicate_groups(list(owners)):
        kept, *rest = sorted(map(owners.__getitem__, group), key=lambda c: _rank_name(c, choice, sizes))
        if kept in choice.without_variant:
            skipped |= dict.fromkeys(rest, other_variant)
        else:
            duplicates[kept] = [c for c in rest if c not in choice.without_variant or _is_anonymous(c)]
            skipped |= dict.fromkeys(duplicates[kept], Note(f"the same weights as {kept.full_name}", "copy"))
    distinct = [
        replace(c, input=inputs[c], metadata=_merge_metadata(c, copies), duplicates=copies)
        for c in checkpoints
        if c not in skipped
        for copies in [duplicates.get(c, [])]
    ]
    return distinct, {each: skipped[each] for each in checkpoints if each in skipped}


def _is_anonymous(checkpoint: CheckpointInfo) -> bool:
    return not checkpoint.parsed.is_in_series and checkpoint.metadata.series is None


def _rank_name(checkpoint: CheckpointInfo, choice: VariantChoice, sizes: Counter[str]) -> tuple[object, ...]:
    """Return a sort key that is lowest for the most informative name."""
    parsed = checkpoint.parsed
    return (
        _is_anonymous(checkpoint),
        checkpoint in choice.without_variant,
        not parsed.is_numbered,
        parsed.is_best_or_last and (parsed.is_numbered or not parsed.scores),
        not parsed.scores,
        checkpoint.input.key is not None,
        -sizes[parsed.template],
        [-counter for counter in parsed.counters],
        len(parsed.template),
    )


def _merge_metadata(kept: CheckpointInfo, duplicates: Sequence[CheckpointInfo]) -> Metadata:
    merged = kept.metadata
    for duplicate in duplicates:
        other, fields = duplicate.metadata, _RUN_FIELDS
        pairs = [(_get_counter(merged, axis), _get_counter(other, axis)) for axis in ("step", "epoch")]
        if all(a == b or None in (a, b) for a, b in pairs) and not other.export_reason:
            fields += _PROGRESS_FIELDS  # type: ignore[assignment]
            merged = replace(
                merged, counters={a: other.counters[a] | merged.counters[a] for a in merged.counters}
            )
            if not other.ignores_name_scores and not merged.ignores_name_scores:
                other = replace(other, scores={**duplicate.parsed.scores, **other.scores})
        changes = {}
        for name in fields:
            own, added = getattr(merged, name), getattr(other, name)
            changes[name] = (
                added | own if isinstance(own, dict | set) else added if own in (None, []) else own
            )
        merged = replace(merged, **changes)
    return merged


def _get_counter(metadata: Metadata, axis: str) -> float | None:
    value: float | None = getattr(metadata, axis)
    return next(iter(metadata.counters[axis].values()), None) if value is None else value  # type: ignore[index]
