"""Reads an adapter's structure from its tensor names, and its config from wherever that is stored."""

from collections.abc import Sequence
from typing import Any

from averager.errors import AccessError
from averager.formats.adapters import (
    Adapter,
    AdapterConfig,
    AdapterSource,
    LoraModule,
    MetadataUpdate,
    UnreadableConfig,
)
from averager.formats.keeper_index import INDEX_FILE_NAME
from averager.formats.memory import ArrayMapping

from ..errors import translate_parse_errors
from . import conventions, hyperparameters, live, names, peft
from .live import describe_model, pair_descriptions, read_target_adapter
from .names import create_product_group

__all__ = [
    "create_product_group",
    "describe_model",
    "find_lora_modules",
    "pair_descriptions",
    "read_adapter",
    "read_target_adapter",
]


def read_adapter(tensors: names.Tensors, source: AdapterSource) -> Adapter:
    with translate_parse_errors(source.label, "adapter"):
        adapter = _read_configured_adapter(tensors, source)
    if adapter.is_linear and any("prompt_encoder." in name for name in tensors):
        return adapter._replace(is_linear=False)  # a live model may compute its prompt with a network
    return names.convert_to_groups(adapter) if names.has_uncounted_experts(adapter) else adapter


def find_lora_modules(tensors: names.Tensors, model: Any) -> list[LoraModule]:
    adapter = names.group_tensors(tensors, "the model", {})
    return list(live.apply_description(adapter, describe_model(model)).modules)


def _read_configured_adapter(tensors: names.Tensors, source: AdapterSource) -> Adapter:
    """Try the sources of a config, from the most specific to the least."""
    try:
        records, unreadable = describe_model(source.model) or _read_keeper_records(source), None
    except AccessError as error:
        records, unreadable = None, UnreadableConfig(INDEX_FILE_NAME, error)
    if records:
        adapter = names.group_tensors(tensors, source.label, live.get_method_config(records))
        return live.apply_description(adapter, records)

    adapter = names.group_tensors(tensors, source.label, {})
    if averaged := _inherit_config(adapter, source.model):
        return averaged
    is_peft_file = source.file_name.startswith(peft.WEIGHTS_FILE_STEM)
    has_peft_names = any("base_model.model." in name for name in tensors)
    if not (is_peft_file or has_peft_names or adapter.modules or adapter.groups):
        return adapter
    if not is_peft_file and (described := _read_self_described(adapter, tensors, source)):
        return described

    try:
        config = _read_sidecar_config(source, is_peft_file)
    except AccessError as error:
        config, unreadable = None, UnreadableConfig(peft.CONFIG_FILE_NAME, error)
    if config is not None:
        if described := conventions.read_mlx_config(adapter, config):
            return described
        if config.keys() & {names.METHOD_KEY, "r", "lora_alpha"} or (is_peft_file and adapter.modules):
            return _apply_peft_config(tensors, config, source.label)._replace(
                sidecar_name=peft.CONFIG_FILE_NAME,
                create_metadata=lambda rank: MetadataUpdate(sidecar=peft.create_config(config, rank)),
            )
    if is_peft_file:
        if described := _read_self_described(adapter, tensors, source):
            return described
        unreadable = unreadable or UnreadableConfig(peft.CONFIG_FILE_NAME, None)

    stored = hyperparameters.read_hyperparameters(source)
    if len(stored.peft_configs) == 1:
        return _apply_peft_config(tensors, stored.peft_configs[0], source.label)
    configs = {f"peft_config.{index}": config for index, config in enumerate(stored.peft_configs)}
    alpha = stored.get_alpha()
    return adapter._replace(
        settings={**adapter.settings, **stored.settings, **_flatten_configs(configs)},
        alpha=alpha,
        unreadable_config=unreadable if alpha is None else None,
    )


def _inherit_config(adapter: Adapter, model: Any) -> Adapter | None:
    """An earlier average that is passed as an object knows its own scales and config."""
    outputs: Sequence[Adapter] = getattr(model, "adapters", ()) if isinstance(model, ArrayMapping) else ()
    if not outputs:
        return None
    modules = {module.up: module for output in outputs for module in output.modules}
    return outputs[0]._replace(
        modules=[modules.get(module.up, module) for module in adapter.modules] if modules else (),
        groups=names.convert_to_groups(adapter).groups if outputs[0].groups else (),
        sidecar_name=None,
    )


def _read_self_described(adapter: Adapter, tensors: names.Tensors, source: AdapterSource) -> Adapter | None:
    return (
        conventions.read_kohya(adapter, tensors, source)
        or conventions.read_diffusers_header(adapter, source)
        or conventions.read_diffusers_names(adapter, source)
    )


def _read_sidecar_config(source: AdapterSource, is_peft_file: bool) -> AdapterConfig | None:
    """If the directory contains PEFT's own weights file, the config describes only that file."""
    if not is_peft_file and any(name.startswith(peft.WEIGHTS_FILE_STEM) for name in source.list_sidecars()):
        return None
    config = source.read_sidecar(peft.CONFIG_FILE_NAME)
    if config is not None and not isinstance(config, dict):
        raise ValueError(f"{peft.CONFIG_FILE_NAME} is not a JSON object")
    return config


def _read_keeper_records(source: AdapterSource) -> list[live.AdapterRecord] | None:
    if not source.file_name.startswith("step-"):
        return None
    snapshots = (source.read_sidecar(INDEX_FILE_NAME) or {}).get("snapshots", ())
    return next((entry.get("adapter") for entry in snapshots if entry["file"] == source.file_name), None)


def _apply_peft_config(tensors: names.Tensors, config: AdapterConfig, label: str) -> Adapter:
    adapter = peft.apply_config(names.group_tensors(tensors, label, config), config)
    if adapter.groups:  # an elementwise mean cannot handle different scales
        sizes = {key: config.get(key) or None for key in sorted(peft.SIZE_KEYS)}
        return adapter._replace(settings={**adapter.settings, **sizes})
    adapter = adapter._replace(modules=list(peft.add_scales(adapter.modules, config, label)))
    return peft.double_legacy_scales(adapter, config)


def _flatten_configs(configs: dict[str, AdapterConfig]) -> dict[str, Any]:
    """For several PEFT configs in one checkpoint, whose scales cannot be assigned to modules."""
    return {
        f"{name}.{key}": value
        for name, config in configs.items()
        for key, value in (peft.normalize_config(config) | {k: config.get(k) for k in peft.SIZE_KEYS}).items()
    }
