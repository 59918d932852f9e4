"""Loads averages into state dicts and live models, for the frameworks' helpers and the Keeper."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from averager import lora
from averager.api import Average, ResolvedJob, execute_job, resolve_job
from averager.dtypes import FLOAT_FORMATS
from averager.engine.arithmetic import ScaledWeights
from averager.engine.job import Job
from averager.engine.operations import AveragedTensor, MergeOperation
from averager.errors import MismatchError, NumericError, format_name_list
from averager.formats import memory
from averager.formats.memory import ArrayMapping, is_extra_state_key
from averager.pipeline.execution import create_lazy_result
from averager.records import Note, Plan
from averager.state_dicts.names import strip_wrapper_prefixes
from averager.tensors.lazy import InMemoryTensor, Tensor
from averager.training import live_state, model_state
from averager.training.live_state import LiveTensor
from averager.training.load_targets import LoadMapping, LoadTarget, NamedValues
from averager.training.model_matching import ModelMatcher
from averager.training.operations import run_on_ranks
from averager.training.slicing import slice_tensor


@dataclass(frozen=True)
class PreparedLoad:
    """Weights that have been validated against a model, and converted for it."""

    calls: list[tuple[LoadTarget, dict[str, Any]]]
    plan: Plan

    def apply(self) -> None:
        for target, values in self.calls:
            target.assign(values)


def resolve_model_job(source: Any, output: Any, options: Mapping[str, Any]) -> ResolvedJob:
    """Resolve an average that, in memory, has every tensor that a dict of models may need."""
    return replace(resolve_job(source, output, options), for_live_model=output is None)


def load_into_model(model: Any, source: Any, strict: bool, options: Mapping[str, Any]) -> Plan:
    sharding = live_state.find_model_sharding(model)

    def prepare() -> PreparedLoad:
        if isinstance(source, Average) and not options:
            return prepare_load(model, source, strict=strict)
        job = resolve_model_job(source, None, options)
        is_flattened = all(checkpoint.input.document.is_average for checkpoint in job.selection.used)
        weights = create_lazy_result(job) if sharding else execute_job(job)
        return prepare_load(model, weights, strict=strict, is_flattened=is_flattened)

    load = run_on_ranks(sharding, prepare)  # an invalid value may be in one rank's shard only
    load.apply()
    return load.plan


def prepare_load(
    model: Any, weights: Average, *, strict: bool = True, is_flattened: bool = False
) -> PreparedLoad:
    """Validate every name, shape and value, without changing the model.

    `is_flattened` is for the file of an earlier average, where the names of a second module are among
    those of the model.
    """
    auxiliary_names = weights.auxiliary_tensor_names
    lora.validate_model(model, weights.adapters)
    tensors = dict(weights.tensors)
    auxiliary_ids = {id(tensors[name]) for name in auxiliary_names}
    auxiliary_ids -= {id(tensor) for name, tensor in tensors.items() if name not in auxiliary_names}
    mapping = ModelMatcher(auxiliary_ids).match_model(model, {**tensors, **weights.extras})
    _validate_mapping(mapping, strict and not (is_flattened and _omits_only_whole_modules(mapping, tensors)))
    job = Job(weights.files)
    calls = [(target, _convert_values(target, values, job)) for target, values in mapping.loads]
    return PreparedLoad(calls, _add_load_notes(weights.plan, mapping))


def _omits_only_whole_modules(mapping: LoadMapping, tensors: Mapping[str, Tensor]) -> bool:
    """A separate head may be omitted. One more numbered layer or a single vector indicates another model."""

    def get_module_name(name: str) -> str:
        return strip_wrapper_prefixes(name).partition(".")[0].rstrip("0123456789")

    unexpected = set(mapping.unexpected)
    if mapping.missing or not unexpected <= tensors.keys():
        return False
    with_matrices = {
        get_module_name(name) for name in unexpected if "." in name and len(tensors[name].shape) > 1
    }
    loaded = {get_module_name(name) for name in tensors.keys() - unexpected}
    return set(map(get_module_name, unexpected)) <= with_matrices - loaded


def _validate_mapping(mapping: LoadMapping, strict: bool) -> None:
    """No error suggests `strict=False`: if names differ unexpectedly, that gives a wrong model."""
    remedy = "Build the model as it was trained."
    if mapping.problems:
        name, code, description = mapping.problems[0]
        raise MismatchError(f"Tensor {name!r} {description}. {remedy}", code=code, tensor=name)
    if not mapping.tensor_count or (strict and not mapping.is_exact):
        groups = {"from the weights": mapping.missing, "from the model": mapping.unexpected}
        listed = [
            f"Missing {side}: {format_name_list(list(map(repr, names)), 3)}."
            for side, names in groups.items()
            if names
        ]
        raise MismatchError(
            " ".join(["The tensor names of the weights and the model differ.", *listed, remedy]),
            code="tensor_mismatch",
            tensor=next(iter(mapping.missing + mapping.unexpected), None),
            missing=mapping.missing,
            unexpected=mapping.unexpected,
        )


def _add_load_notes(plan: Plan, mapping: LoadMapping) -> Plan:
    unused, notes = mapping.unexpected + mapping.allowed_unexpected, list(plan.notes)
    if unused:
        text = f"not loaded, because the model has no such tensors: {format_name_list(unused, 10)}"
        notes.append(Note(text, "dropped", is_warning=bool(mapping.unexpected)))
    if unchanged := mapping.missing + mapping.allowed_missing:
        text = f"unchanged, because the weights have no such tensors: {format_name_list(unchanged, 10)}"
        notes.append(Note(text, "unloaded", is_warning=bool(mapping.missing)))
    return replace(plan, notes=notes, dropped=[*plan.dropped, *unused])


def _convert_values(target: LoadTarget, values: NamedValues, job: Job) -> dict[str, Any]:
    """Return the values in the model's framework and dtypes. Of a sharded tensor, read only the shard."""
    live = {name: LiveTensor(target.state_dict[name]) for name in values if not is_extra_state_key(name)}
    boxes = {
        name: box for name, tensor in live.items() if tensor.sharding and (box := tensor.sharding.get_box())
    }
    parts = {
        name: slice_tensor(values[name], boxes[name]) if name in boxes else values[name] for name in live
    }
    tensors = model_state.materialize_tensors(parts, job)
    dtypes = {name: tensor.dtype for name, tensor in live.items() if tensor.dtype in FLOAT_FORMATS}
    tensors |= _cast_tensors(
        tensors, {name: dtype for name, dtype in dtypes.items() if dtype != tensors[name].dtype}
    )
    helpers = memory.find_framework_helpers(target.state_dict)
    converted = to_native_values({**values, **tensors}, helpers) if helpers else {**values, **tensors}
    return converted | {name: live[name].wrap_local(converted[name]).native for name in boxes}


def _cast_tensors(tensors: Mapping[str, Tensor], dtypes: Mapping[str, str]) -> dict[str, InMemoryTensor]:
    """Round the tensors that `dtypes` names, once."""
    casts = {}
    for name, dtype in dtypes.items():
        tensor = tensors[name]
        operation = MergeOperation("mean", (tensor.dtype,), dtype, ScaledWeights([1.0]), ("the weights",))
        casts[name] = AveragedTensor(name, [tensor], operation, None, (tensor.identity, dtype))
    try:
        return Job().compute_tensors(casts)
    except NumericError as error:
        error.suggestions.clear()  # no option changes the model's dtype
        raise


def to_native_state_dict(weights: Mapping[str, Any], helpers: Any, *, share: bool = False) -> dict[str, Any]:
    """Return a framework's tensors, with ties kept. With `share` they may use the memory of `weights`."""
    state = model_state.read_model_state(weights, "the weights")
    job = Job(weights.files if isinstance(weights, ArrayMapping) else ())
    tensors = (
        model_state.materialize_tensors(state.tensors, job) if share else job.compute_tensors(state.tensors)
    )
    return to_native_values({**tensors, **state.extras}, helpers)


def to_native_values(values: NamedValues, helpers: Any) -> dict[str, Any]:
    """Tensors that are in memory share it, and keep their ties. Extra state is copied."""
    lazy = {name: value for name, value in values.items() if not is_extra_state_key(name)}
    tensors = model_state.materialize_tensors(lazy, Job())
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    natives = {key: helpers.to_native_tensor(tensor) for key, tensor in distinct.items()}
    return {
        name: natives[id(tensors[name])] if name in tensors else _rebuild_extra_state(name, value, helpers)
        for name, value in values.items()
    }


def _rebuild_extra_state(name: str, node: Any, helpers: Any) -> Any:
    if isinstance(node, Tensor):
        copy = Job().compute_tensors({name: node})[name]
        return helpers.to_native_tensor(InMemoryTensor(np.array(copy.array), node.dtype))
    if type(node) in (dict, OrderedDict):
        return type(node)(_rebuild_extra_state(name, item, helpers) for item in node.items())
    if type(node) in (list, tuple, set, frozenset):
        return type(node)(_rebuild_extra_state(name, child, helpers) for child in node)
    return helpers.rebuild_object(name, node)
