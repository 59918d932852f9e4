"""Libraries that save a model under other names than it has in memory. Their own code converts the names.

A library is imported only for one of its own models, so none of them is a dependency.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from averager.formats import registry
from averager.formats.memory import is_extra_state_key
from averager.training import loading
from averager.training.load_targets import LoadMapping, LoadProblem, LoadTarget, NamedValues
from averager.training.model_matching import ModelMatcher

from .modules import create_load_target, distribute_on_load
from .tensors import to_lazy_tensor

_PEFT_PREFIX = "base_model.model."


def _is_from_package(model: Any, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(model).__mro__)


def _is_pretrained_model(model: Any) -> bool:
    return _is_from_package(model, "transformers") and hasattr(model, "from_pretrained")


def _get_active_adapters(model: Any) -> list[str]:
    return list(model.active_adapters() if callable(model.active_adapters) else model.active_adapters)


def convert_to_saved_layout(model: Any, state_dict: dict[str, Any]) -> Mapping[str, Any] | None:
    """Return `state_dict` as `save_pretrained` would write it, or None for any other model."""
    if getattr(model, "peft_config", None):
        names = _get_active_adapters(model)
        return _get_adapter_state_dict(model, names[0], "auto", state_dict) if len(names) == 1 else None
    if _is_pretrained_model(model):
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(model, state_dict))
    return None


def match_saved_layouts(
    model: torch.nn.Module, values: NamedValues, matcher: ModelMatcher
) -> Iterator[LoadMapping]:
    if _is_from_package(model, "sentence_transformers"):
        yield matcher.match_parts(_get_sentence_transformer_parts(model, values), values)
    elif getattr(model, "peft_config", None):
        yield from _match_adapters(model, values, matcher)
    elif values and _is_pretrained_model(model):
        yield from _match_pretrained(model, values, matcher)


def _get_sentence_transformer_parts(model: torch.nn.Module, values: NamedValues) -> dict[str, Any]:
    """The first module is saved in the root, and each other one in a subdirectory such as 2_Dense."""
    parts: dict[str, Any] = {}
    for index, module in enumerate(model.children()):
        if module.state_dict():
            subdirectory = f"{index}_{type(module).__name__}."
            is_in_subdirectory = parts or any(name.startswith(subdirectory) for name in values)
            parts[subdirectory if is_in_subdirectory else ""] = getattr(module, "auto_model", module)
    return parts


def _match_adapters(model: Any, values: NamedValues, matcher: ModelMatcher) -> Iterator[LoadMapping]:
    """One adapter is saved in the root, and each other one in a subdirectory with its name."""
    nested = [name for name in model.peft_config if any(key.startswith(f"{name}.") for key in values)]
    others, active = [name for name in model.peft_config if name not in nested], _get_active_adapters(model)
    if nested or "default" in active:
        others = [name for name in others if name == "default"] or others
    root_candidates = [name for name in others if name in active] or others
    for has_embeddings in (False, True):
        parts = {f"{name}.": _create_adapter_target(model, name, has_embeddings) for name in nested}
        if len(root_candidates) == 1:
            parts[""] = _create_adapter_target(model, root_candidates[0], has_embeddings)
        mapping = matcher.match_parts(parts, values)
        yield mapping + LoadMapping(
            problems=list(_find_prompt_encoders(model, [*nested, *root_candidates[:1]]))
        )
        if not mapping.unexpected or not hasattr(model, "get_input_embeddings"):
            return


def _get_adapter_state_dict(
    model: Any, name: str, has_embeddings: Any, state_dict: Any = None
) -> dict[str, Any]:
    import peft

    saved = peft.get_peft_model_state_dict(model, state_dict, name, save_embedding_layers=has_embeddings)
    is_injected = not isinstance(model, peft.PeftModel) and hasattr(model, "_hf_peft_config_loaded")
    return {(_PEFT_PREFIX if is_injected else "") + key: tensor for key, tensor in saved.items()}


def _create_adapter_target(model: Any, name: str, has_embeddings: bool) -> LoadTarget:
    import peft

    def assign_values(values: dict[str, Any]) -> None:
        with distribute_on_load(model):  # PEFT's state dict has whole tensors
            peft.set_peft_model_state_dict(model, values, adapter_name=name)

    return LoadTarget(_get_adapter_state_dict(model, name, has_embeddings), assign_values)


def _find_prompt_encoders(model: Any, names: list[str]) -> Iterator[LoadProblem]:
    """If a network computes the prompt, only its output is saved."""
    for name in names:
        if model.peft_config[name].is_prompt_learning:
            encoder = model.prompt_encoder[name]
            if any(list(child.parameters()) for key, child in encoder.named_children() if key != "embedding"):
                description = "is a prompt that a network computes, so it can be loaded only for inference"
                yield LoadProblem(name, "prompt_encoder_not_saved", description)


def _match_pretrained(model: Any, values: NamedValues, matcher: ModelMatcher) -> Iterator[LoadMapping]:
    """Build a second model from the weights. It shares their memory, except where it fuses tensors."""
    tensors = {name: value for name, value in values.items() if not is_extra_state_key(name)}
    state_dict = loading.to_native_values(tensors, registry.import_framework_helpers("torch"))
    float_dtypes = [tensor.dtype for tensor in state_dict.values() if tensor.is_floating_point()]
    # FSDP2 replaces the class of the model with a subclass that cannot be constructed.
    model_type: Any = next(each for each in type(model).__mro__ if not each.__module__.startswith("torch."))
    try:
        with torch.random.fork_rng(devices=[]):
            converted_model, report = model_type.from_pretrained(
                None,
                config=model.config,
                state_dict=dict(state_dict),
                dtype=functools.reduce(torch.promote_types, float_dtypes),
                output_loading_info=True,
            )
    except Exception:  # not a checkpoint of this model; the mapping by name reports the difference
        return
    converted = converted_model.state_dict()
    optional_names = _find_silently_initialized(model, converted, state_dict)
    initialized = {*report["missing_keys"], *optional_names}
    loaded = {
        name: to_lazy_tensor(tensor, True) for name, tensor in converted.items() if name not in initialized
    }
    mapping = matcher.match_target(replace(create_load_target(model), optional_names=optional_names), loaded)
    yield mapping + matcher.classify_unmatched(
        {name: values.get(name) for name in sorted(report["unexpected_keys"])}
    )


def _find_silently_initialized(model: Any, converted: NamedValues, state_dict: NamedValues) -> set[str]:
    """Return what `from_pretrained` initialised silently, as the class allows it to be missing."""
    addresses = {tensor.data_ptr() for tensor in state_dict.values()}
    patterns = model._keys_to_ignore_on_load_missing or ()
    names = [name for name in converted if any(re.search(pattern, name) for pattern in patterns)]
    return {name for name in names if name not in state_dict and converted[name].data_ptr() not in addresses}
