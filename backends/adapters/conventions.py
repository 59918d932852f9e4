"""Adapters whose file specifies its own scales (kohya's sd-scripts, diffusers), and MLX's config."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from averager.formats.adapters import Adapter, AdapterConfig, AdapterSource, LoraModule, MetadataUpdate

from . import names, peft

_DIFFUSERS_HEADER_KEY = "lora_adapter_metadata"
DIFFUSERS_COMPONENT = re.compile(r"^(unet|transformer|text_encoder|diffusion_model)(_\d)?\.")
_KOHYA_ARGUMENTS_KEY = "ss_network_args"
_KOHYA_BLOCK_ARGUMENTS = ("block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas")


def read_kohya(adapter: Adapter, tensors: names.Tensors, source: AdapterSource) -> Adapter | None:
    """Each module has its alpha as a tensor."""
    if adapter.groups:  # an elementwise mean requires equal alphas
        alphas = {
            name: names.read_scalar(name, tensors, source.label)
            for name in tensors
            if name.startswith(("lora_", "lycoris_", "oft_")) and name.endswith(".alpha")
        }
        return adapter._replace(settings={**adapter.settings, **alphas}) if alphas else None
    if not any(
        f"{module.name}.alpha" in tensors or module.name.startswith(("lora_unet", "lora_te"))
        for module in adapter.modules
    ):
        return None

    def add_scale(module: LoraModule) -> LoraModule:
        name = f"{module.name}.alpha"
        if name not in tensors:
            return module._replace(scale=1.0)
        alpha = names.read_scalar(name, tensors, source.label) or module.rank  # as kohya's loader does
        return module._replace(scale=alpha / module.rank, alpha=name)

    return adapter._replace(
        modules=list(map(add_scale, adapter.modules)),
        create_metadata=lambda rank: MetadataUpdate(header=_create_kohya_header(source.header, rank)),
    )


def _create_kohya_header(header: Mapping[str, Any], rank: int) -> dict[str, Any]:
    """Loaders use the tensors, but people and their tools read the header."""
    changes = dict.fromkeys(header.keys() & {"ss_network_dim", "ss_network_alpha"}, str(rank))
    with suppress(KeyError, ValueError, AttributeError):
        arguments = json.loads(header[_KOHYA_ARGUMENTS_KEY])
        arguments = {key: value for key, value in arguments.items() if key not in _KOHYA_BLOCK_ARGUMENTS}
        arguments |= dict.fromkeys(arguments.keys() & {"conv_dim", "conv_alpha"}, str(rank))
        changes[_KOHYA_ARGUMENTS_KEY] = json.dumps(arguments)
    return changes


def read_diffusers_header(adapter: Adapter, source: AdapterSource) -> Adapter | None:
    """A pipeline prefixes each config key with the component's name. A single model uses no prefix."""
    if _DIFFUSERS_HEADER_KEY not in source.header:
        return None
    stored = json.loads(source.header[_DIFFUSERS_HEADER_KEY])
    prefixes = [key.removesuffix("r") for key in stored if key == "r" or key.endswith(".r")]
    configs = {
        prefix: {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}
        for prefix in prefixes
    }
    modules = {module.down: module._replace(scale=1.0) for module in adapter.modules}
    for prefix, config in configs.items():
        adapter = peft.apply_config(adapter, config, prefix.removesuffix("."))
        component = [module for module in adapter.modules if module.name.startswith(prefix)]
        modules |= {
            module.down: module for module in peft.add_scales(component, config, source.label, prefix)
        }

    def create_metadata(rank: int) -> MetadataUpdate:
        updated = dict(stored)
        for prefix, config in configs.items():
            updated |= {prefix + key: value for key, value in peft.create_config(config, rank).items()}
        return MetadataUpdate(header={_DIFFUSERS_HEADER_KEY: json.dumps(updated, indent=2, sort_keys=True)})

    scaled = [modules[module.down] for module in adapter.modules]
    return adapter._replace(modules=scaled, create_metadata=create_metadata)


def read_diffusers_names(adapter: Adapter, source: AdapterSource) -> Adapter | None:
    """diffusers loads a file without a config with the scale 1. A live model's names differ from these."""
    is_saved = bool(source.file_name and adapter.modules) and all(
        DIFFUSERS_COMPONENT.match(module.down) and module.down.endswith((".lora_A.weight", "down.weight"))
        for module in adapter.modules
    )
    if not is_saved:
        return None
    modules = [module._replace(scale=1.0) for module in adapter.modules]
    return adapter._replace(modules=modules, create_metadata=lambda rank: MetadataUpdate())


def read_mlx_config(adapter: Adapter, config: AdapterConfig) -> Adapter | None:
    """One rank and one scale for all modules. The other keys are the arguments of the training command."""
    match config:
        case {"lora_parameters": {"scale": int(scale) | float(scale)} as parameters} if scale:

            def create_metadata(rank: int) -> MetadataUpdate:
                updated = {**parameters, "rank": rank, "scale": 1.0}
                return MetadataUpdate(sidecar={**config, "lora_parameters": updated})

            settings = {**adapter.settings, **({"lora_parameters.scale": scale} if adapter.groups else {})}
            if isinstance(model := config.get("model"), str):
                settings["model"] = peft.normalize_model_name(model)
            return adapter._replace(
                modules=[module._replace(scale=scale) for module in adapter.modules],
                settings=settings,
                sidecar_name=peft.CONFIG_FILE_NAME,
                create_metadata=create_metadata,
            )
    return None
