"""The adapters of a live model, whose layers know the scales that its state dict omits.

`describe_model` turns them into JSON data, which a Keeper stores. Both are then read by the same code.
"""

import dataclasses
import enum
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from averager.formats import memory
from averager.formats.adapters import Adapter, AdapterConfig, LoraModule

from ..errors import translate_parse_errors
from . import peft
from .conventions import DIFFUSERS_COMPONENT

_MAX_DEPTH = 8


class AdapterRecord(TypedDict):
    """One named adapter. The keys are stored in keeper.json."""

    owner: str  # the module that has the PEFT config, under its key in a dict of models
    name: str  # "" for LoRA layers that are not PEFT's
    active: bool
    config: AdapterConfig | None
    scale: float | None  # the most common one
    scales: dict[str, float]  # of the other layers
    experts: dict[str, int]  # of the layers with more than one


def describe_model(model: Any, prefix: str = "", depth: int = 0) -> list[AdapterRecord]:
    if isinstance(model, Mapping):
        children = model.items() if depth < _MAX_DEPTH and not isinstance(model, memory.ArrayMapping) else ()
        return [
            record
            for key, child in children
            for record in describe_model(child, f"{prefix}{key}.", depth + 1)
        ]
    model = memory.unwrap_model(model)
    records: dict[tuple[str, str], AdapterRecord] = {}
    owner: str | None = None
    for path, module in _iter_modules(model):
        if owner and not path.startswith(f"{owner}."):
            owner = None
        if owner is None and isinstance(configs := getattr(module, "peft_config", None), Mapping):
            owner = path
            for name, config in configs.items():
                records[path, name] = _create_record(prefix + path, name, _is_active(module, name), config)
        if scales := _get_layer_scales(module):
            layer = peft.strip_model_prefix(path)
            for name, scale in scales.items():
                key = (owner or "", name) if name else ("", "")
                record = records.setdefault(key, _create_record(prefix + key[0], name, True, None))
                record["scales"][layer] = float(scale)
                if (experts := getattr(module, "num_experts", 1)) != 1:
                    record["experts"][layer] = experts
    for record in records.values():
        if record["scales"]:
            record["scale"] = statistics.mode(record["scales"].values())
            record["scales"] = {
                key: value for key, value in record["scales"].items() if value != record["scale"]
            }
    return list(records.values())


def _iter_modules(model: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(model, "named_modules"):  # torch
        yield from model.named_modules()
    elif hasattr(model, "named_sublayers"):  # Paddle
        yield from model.named_sublayers(include_self=True)


def _get_layer_scales(layer: Any) -> Mapping[str, float]:
    """PEFT has a scale for each adapter name. loralib, and the layers modelled on it, have one number."""
    scaling = vars(layer).get("scaling")
    if scaling is None or not hasattr(layer, "lora_A"):
        return {}
    scales = scaling if isinstance(scaling, dict) else {"": scaling}
    return {name: scale for name, scale in scales.items() if isinstance(scale, int | float) and scale}


def _is_active(model: Any, name: str) -> bool:
    active = getattr(model, "active_adapters", [name])
    return name in (active() if callable(active) else active)


def _create_record(owner: str, name: str, is_active: bool, config: Any) -> AdapterRecord:
    values = None if config is None else _serialize_value(config)
    if values and peft.get_method(values) == "ADALORA":
        values["rank_pattern"] = None  # changes during training, while the live tensors keep their shapes
    return {
        "owner": owner.removesuffix("."),
        "name": name,
        "active": is_active,
        "config": values,
        "scale": None,
        "scales": {},
        "experts": {},
    }


def _serialize_value(value: Any) -> Any:
    """Return the value as `save_pretrained` writes it. Objects without a JSON form become None."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): _serialize_value(child) for key, child in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_serialize_value, sorted(value) if isinstance(value, set) else value))
    return value if isinstance(value, str | int | float) else None


def _get_labels(records: Sequence[AdapterRecord]) -> list[str]:
    return [
        f"{record['owner']}.{record['name']}".strip(".") if len(records) > 1 else "" for record in records
    ]


def get_method_config(records: Sequence[AdapterRecord]) -> AdapterConfig:
    return next(filter(None, (record["config"] for record in records)), {})


def apply_description(adapter: Adapter, records: Sequence[AdapterRecord]) -> Adapter:
    """Add the scales and configs of the model that the state dict belongs to."""
    adapter = adapter._replace(modules=[_add_scale(module, records) for module in adapter.modules])
    is_ambiguous = adapter.groups or any(module.scale is None for module in adapter.modules)
    for label, record in zip(_get_labels(records), records, strict=True):
        if record["config"]:
            adapter = peft.apply_config(adapter, record["config"], label)
        if is_ambiguous:
            scales = {f"{label}.scaling".lstrip("."): [record["scale"], record["scales"]]}
            adapter = adapter._replace(settings={**adapter.settings, **scales})
    return adapter


def _find_records(
    tensor_name: str, module_name: str, records: Sequence[AdapterRecord]
) -> list[AdapterRecord]:
    """A live name contains the adapter's name after the module's, and a saved directory has it in front."""
    parts = {*tensor_name.rpartition(module_name or "\0")[2].split("."), tensor_name.partition(".")[0]}
    named = [record for record in records if record["name"] in parts - {""}]
    candidates = named or [record for record in records if record["active"]]
    return [record for record in candidates if tensor_name.startswith(f"{record['owner']}.")] or candidates


def _add_scale(module: LoraModule, records: Sequence[AdapterRecord]) -> LoraModule:
    name = peft.strip_model_prefix(module.name)
    keys = (name, DIFFUSERS_COMPONENT.sub("", name), name.partition(".")[2])
    sizes = {
        (
            next((record["scales"][key] for key in keys if key in record["scales"]), record["scale"]),
            next((record["experts"][key] for key in keys if key in record["experts"]), 1),
        )
        for record in _find_records(module.up, module.name, records)
    }
    scale, experts = sizes.pop() if len(sizes) == 1 else (None, module.experts)
    return module._replace(rank=module.rank * module.experts // experts, scale=scale, experts=experts)


def read_target_adapter(records: Sequence[AdapterRecord], average: Adapter) -> Adapter:
    """Return the adapter of a live model that `average` is loaded into."""
    root = average.prefix.partition(".")[0]
    if root and not any(root in (record["name"], record["owner"].partition(".")[0]) for record in records):
        return Adapter()  # a secondary state dict that the model does not have
    labelled = dict(zip(_get_labels(records), records, strict=True))
    if len(records) > 1 and len(matching := _find_records(average.prefix, "", records)) == 1:
        labelled[""] = matching[0]
    target = Adapter(modules=[_add_scale(module, records) for module in average.modules])
    configs = {label: config for label, record in labelled.items() if (config := record["config"])}
    return target._replace(
        configs={label: peft.normalize_config(config) for label, config in configs.items()},
        alpha=configs.get("", {}).get("lora_alpha"),
    )


def pair_descriptions(stored: Any, current: Sequence[AdapterRecord], label: str) -> tuple[Adapter, Adapter]:
    """Return two comparable adapters, with one module for each distinct scale."""
    with translate_parse_errors(label, "adapter"):
        is_single = len(stored) == len(current) == 1
        pairs = [
            (old, new)
            for old in stored
            for new in current
            if is_single or (old["owner"], old["name"]) == (new["owner"], new["name"])
        ]
        labels = _get_labels([old for old, _ in pairs])
        adapters = []
        for side in (0, 1):
            modules, configs = [], {}
            for name, pair in zip(labels, pairs, strict=True):
                record, config = pair[side], pair[side]["config"] or {}
                configs[name] = peft.normalize_config(config)
                for layer in ["*", *pair[0]["scales"], *pair[1]["scales"]]:
                    key, scale = f"{name}.{layer}".lstrip("."), record["scales"].get(layer, record["scale"])
                    modules.append(LoraModule(key, key, key, config.get("r") or 1, scale))
            adapters.append(Adapter(modules=modules, configs=configs))
    return adapters[0], adapters[1]
