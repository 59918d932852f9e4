"""Converts a selection into a `Plan`, and a `Plan`, perhaps edited or read from a record, back."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from averager.discovery.candidates import Candidate, Directory, DiscoveryOptions
from averager.discovery.reader import read_candidates
from averager.discovery.scanner import wrap_mapping
from averager.errors import ChangedError, OptionError
from averager.formats.protocol import Format
from averager.options import Options, SelectionOptions, serialize_options, validate_options
from averager.records import (
    Checkpoint,
    Note,
    Plan,
    PlannedInput,
    Request,
    SkippedEntry,
    TimelineEntry,
    UsedEntry,
    to_finite,
)
from averager.redaction import redact_url
from averager.selection.result import RunCheckpoint, RunListing, Selection, assign_weights, normalize_weights
from averager.selection.variants import apply_variant
from averager.state_dicts import sampling
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.storage import paths
from averager.storage.places import Place
from averager.storage.threads import map_in_threads

type CheckpointCache = dict[Hashable, OpenCheckpoint]

_FIXED_FIELDS = ("root", "metric", "mode", "output")
_MAX_COMPARED_INPUTS = 30


def list_run(selection: Selection) -> RunListing:
    """Return the timeline as plain data. To share it between many plans, set it as `Selection.listing`."""
    if selection.listing is not None:
        return selection.listing
    inputs = {}
    for each in selection.timeline:
        place = each.input.place
        source = _make_absolute(place.path) if place else each.input.document.details
        inputs[each.full_name] = PlannedInput(
            source, bool(place and place.is_folder), each.metadata, _get_version(each.input)
        )
    return RunListing([TimelineEntry(*_get_row(each)) for each in selection.timeline], inputs)


def _make_absolute(path: str) -> str:
    return path if paths.is_url(path) else paths.make_absolute(path)


def _get_version(checkpoint: OpenCheckpoint) -> list[object]:
    return [file.version for file in checkpoint.document.files]


def _get_row(checkpoint: RunCheckpoint) -> tuple[str, str | None, int | None, float | None, float | None]:
    metadata = checkpoint.metadata
    return checkpoint.name, metadata.key, metadata.step, metadata.epoch, to_finite(metadata.score)


def create_plan(selection: Selection, output: str | None, notes: Sequence[Note]) -> Plan:
    root, used = redact_url(selection.root), selection.used
    unselected = [
        SkippedEntry(c.name, c.metadata.key, str(r), r.kind) for c, r in selection.unselected.items()
    ]
    compared = range(len(used))[:: -((len(used) - 1) // _MAX_COMPARED_INPUTS + 1)][::-1]
    distances = sampling.compute_distances([used[index].input.sample for index in compared])
    locations = {
        c.name: paths.make_relative(c.input.place.path, root) for c in used if c.input.place and root
    }
    is_local = bool(root) and not paths.is_url(root)
    return Plan(
        root,
        selection.metric,
        selection.mode,
        [UsedEntry(*_get_row(c), w) for c, w in zip(used, normalize_weights(selection.weights), strict=True)],
        [*unselected, *selection.skipped],
        list(dict.fromkeys([*selection.notes, *notes])),
        output and (paths.make_relative(output, root) if is_local else paths.get_name(output)),
        list(selection.trials),
        timeline=list_run(selection).entries,
        distances=dict(zip(compared, distances, strict=True)),
        variant=selection.variant,
        unscaled_weights=list(selection.weights),
        locations={name: location for name, location in locations.items() if location != name},
    )


def attach_request(
    plan: Plan, selection: Selection, sources: Any, options: Options, output: str | None
) -> Plan:
    """If `sources` is None, the plan keeps no reference to its inputs, and cannot be executed."""
    absolute_paths = {"like": _make_absolute(str(options["like"]))} if "like" in options else {}
    request = Request(
        None if sources is None else list_run(selection).inputs,
        {**options, **absolute_paths},
        output,
        selection.notes,
        {name: getattr(plan, name) for name in _FIXED_FIELDS},
        os.getcwd() if output and not os.path.isabs(output) else "",
        selection.protects_root,
        selection.is_ordered,
    )
    return replace(plan, options=serialize_options(options), request=request)


def get_request(plan: Plan, given_options: Options) -> Request:
    request = plan.request or _rebuild_request(plan, given_options)
    if request.inputs is None:
        message = "This plan no longer refers to its inputs. Pass them again, or a plan from plan()."
        raise OptionError(message, code="plan_without_inputs")
    for name, value in request.fixed_fields.items():
        if getattr(plan, name) != value:
            message = f"The plan's {name} was edited, but only its used entries can be. Make a new plan."
            raise OptionError(message, code="plan_edited", field=name)
    if request.output and request.working_directory and request.working_directory != os.getcwd():
        return replace(request, output=os.path.join(request.working_directory, request.output))
    return request


def _rebuild_request(plan: Plan, given_options: Options) -> Request:
    """Reconstruct the request of a plan that was read from a record."""
    is_local = bool(plan.root) and not paths.is_url(plan.root)

    def locate_input(entry: UsedEntry) -> PlannedInput:
        location = plan.locations.get(entry.path, entry.path)
        path = paths.join_path(plan.root, location) if plan.root else location
        path = paths.normalize_path(path) if is_local else path
        return PlannedInput(
            path, None, Checkpoint(path, entry.key, entry.step, entry.epoch, entry.score), None
        )

    inputs = {entry.full_name: locate_input(entry) for entry in plan.used}
    is_located = all(paths.is_url(each.source) or os.path.isabs(each.source) for each in inputs.values())
    fixed = SelectionOptions.__annotations__.keys() - {"key", "ema"}
    options = {name: value for name, value in plan.options.items() if name not in {*fixed, *given_options}}
    for name, value in options.items():
        if isinstance(value, str) and value.startswith("<"):
            message = f"The record cannot store the value of `{name}`, {value}. Pass it again."
            raise OptionError(message, code="plan_without_option", option=name)
    output = (
        paths.normalize_path(os.path.join(plan.root, plan.output))
        if plan.output and is_local
        else plan.output
    )
    return Request(inputs if is_located else None, validate_options(options), output, plan.notes, {})


def restore_selection(plan: Plan, request: Request, options: Options, cache: CheckpointCache) -> Selection:
    """Open exactly the plan's inputs. Plans that share `cache` share their open checkpoints."""
    inputs = request.inputs or {}
    if unknown := [entry.full_name for entry in plan.used if entry.full_name not in inputs]:
        label = paths.format_path(unknown[0])
        message = f"{label} is not on the plan's timeline. Pass a list of checkpoints instead."
        raise OptionError(message, code="plan_edited", path=label)
    discovery = DiscoveryOptions(backend=cast(Format | None, options.get("backend")), key=options.get("key"))

    def get_cache_key(planned: PlannedInput) -> Hashable:
        source = planned.source if isinstance(planned.source, str) else id(planned.source)
        return source, planned.checkpoint.key, plan.variant, discovery.key, id(discovery.backend)

    missing = {
        get_cache_key(inputs[e.full_name]): e
        for e in plan.used
        if get_cache_key(inputs[e.full_name]) not in cache
    }
    opened = _open_inputs({entry.path: inputs[entry.full_name] for entry in missing.values()}, discovery)
    for key, entry in missing.items():
        if entry.full_name in opened:
            cache[key] = apply_variant(opened[entry.full_name], plan.variant)
    used = []
    for entry in plan.used:
        planned = inputs[entry.full_name]
        checkpoint = cache.get(get_cache_key(planned))
        if checkpoint is None or planned.version not in (None, _get_version(checkpoint)):
            label = paths.format_path(entry.full_name)
            raise ChangedError(
                f"{label} changed after it was planned. Plan again.", code="input_changed", path=label
            )
        used.append(RunCheckpoint(entry.path, planned.checkpoint, checkpoint))
    selection = Selection(
        root=plan.root,
        is_explicit_list=True,
        is_ordered=request.is_ordered,
        timeline=used,
        used=used,
        weights=[],
        unselected={},
        skipped=_list_skipped(plan),
        notes=request.notes,
        metric=plan.metric,
        mode=plan.mode,
        trials=plan.trials,
        variant=plan.variant,
        protects_root=request.protects_root,
        listing=RunListing(plan.timeline, inputs),
    )
    weights = [entry.weight for entry in plan.used]
    is_unedited = bool(plan.unscaled_weights) and weights == normalize_weights(plan.unscaled_weights)
    return assign_weights(selection, plan.unscaled_weights if is_unedited else weights)


def _open_inputs(inputs: Mapping[str, PlannedInput], options: DiscoveryOptions) -> dict[str, OpenCheckpoint]:
    """Open each input by its path alone, without listing the directory around it."""

    def create_candidate(name: str) -> Candidate:
        source, is_directory = inputs[name].source, inputs[name].is_directory
        if not isinstance(source, str):
            return wrap_mapping(source, name)
        if is_directory is not False and (place := Place.from_path(source)).is_folder:
            return Candidate(source, name, Directory(source, [], dict(place.names)), True, True)
        return Candidate(source, name)

    is_remote = any(isinstance(each.source, str) and paths.is_url(each.source) for each in inputs.values())
    checkpoints, _ = read_candidates(
        map_in_threads(create_candidate, list(inputs), remote=is_remote), options
    )
    return {each.full_name: each.input for each in checkpoints}


def _list_skipped(plan: Plan) -> Sequence[SkippedEntry]:
    """Return the plan's skipped entries, adjusted for an edit of `used`."""
    used = {(entry.path, entry.key) for entry in plan.used}
    skipped = [entry for entry in plan.skipped if (entry.path, entry.key) not in used or entry.kind == "copy"]
    listed = used | {(entry.path, entry.key) for entry in skipped}
    removed = (entry for entry in plan.timeline if (entry.path, entry.key) not in listed)
    return [*skipped, *(SkippedEntry(entry.path, entry.key, "not in the plan", "plan") for entry in removed)]
