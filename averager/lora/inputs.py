"""Reads the adapter of a checkpoint or a live model, and compares adapters with each other."""

import functools
import math
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from averager.errors import AccessError, MismatchError, Suggestion
from averager.formats.adapters import (
    Adapter,
    AdapterSource,
    LoraModule,
    has_adapter_names,
    load_adapter_backend,
)
from averager.formats.protocol import SidecarFile
from averager.state_dicts.model_config import require_same_settings
from averager.state_dicts.names import Tensors, strip_wrapper_prefixes
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.storage.places import Place
from averager.storage.text import read_json, read_yaml

_ALPHA_KEY = "lora_alpha"
_MODEL_LABEL = "the model"


def may_contain_adapter(checkpoint: OpenCheckpoint, tensor_names: Collection[str]) -> bool:
    file_names, place = list(checkpoint.document.parts), checkpoint.place
    if place:
        file_names += place.names if place.is_folder else [place.name]
    return has_adapter_names([*tensor_names, *file_names])


def group_by_file(checkpoint: OpenCheckpoint, tensors: Tensors) -> dict[str, list[str]]:
    """Group tensor names by their file in a directory or an archive. The key of a single file is ""."""
    if not (checkpoint.place and (checkpoint.place.is_folder or checkpoint.document.parts)):
        return {"": list(tensors)}
    files = {
        tensor.identity: str(key[0])
        for key, state_dict in checkpoint.state_dicts.by_key.items()
        if key
        for tensor in state_dict.values()
    }
    names: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(files.get(tensor.identity, ""), []).append(name)
    return names


class AdapterReader:
    """Reads adapters from checkpoints. A sidecar file that consecutive inputs share is parsed once."""

    def __init__(self) -> None:
        self._last_sidecars: dict[str, tuple[str, Any]] = {}  # by file name: the directory and the content

    def read_adapter(self, checkpoint: OpenCheckpoint, tensors: Tensors, file: str) -> Adapter:
        adapter: Adapter = load_adapter_backend().read_adapter(tensors, self._create_source(checkpoint, file))
        return adapter._replace(directory=file.rpartition("/")[0])

    def read_adapters(self, checkpoint: OpenCheckpoint) -> Iterator[Adapter]:
        """Yield one adapter for each file of the checkpoint's weights."""
        tensors = checkpoint.weights
        if may_contain_adapter(checkpoint, tensors):
            for file, names in group_by_file(checkpoint, tensors).items():
                yield self.read_adapter(checkpoint, {name: tensors[name] for name in names}, file)

    def _create_source(self, checkpoint: OpenCheckpoint, file: str) -> AdapterSource:
        document, place = checkpoint.document, checkpoint.place
        if place is None:
            return AdapterSource(checkpoint.label, load_tree=lambda: document.tree, model=document.details)
        subdirectory, _, file_name = file.rpartition("/")

        @functools.cache
        def load_tree() -> Any:
            """Unlike `checkpoint.load_tree`, this does not keep a released tree in memory."""
            if document.tree is None and document.format:
                return document.format.load(place).tree
            return document.tree

        @functools.cache
        def open_directory() -> Place:
            """Return the directory of the state dict's file, which may be in an archive."""
            if place.is_folder:
                return functools.reduce(operator.truediv, filter(None, subdirectory.split("/")), place)
            if not file:
                return place.parent
            directories = (
                node.place.parent
                for path, node in load_tree().items()
                if isinstance(node, SidecarFile) and path.rpartition("/")[0] == subdirectory
            )
            return next(directories, Place(place.path, {}))

        return AdapterSource(
            checkpoint.label,
            file_name or place.name,
            document.parts.get(file, document).facts,
            list_sidecars=lambda: open_directory().names if open_directory().is_listable else (),
            read_sidecar=lambda name: self._read_sidecar(open_directory(), name),
            load_tree=lambda: load_tree().get(file) if file else load_tree(),
        )

    def _read_sidecar(self, directory: Place, name: str) -> Any:
        if self._last_sidecars.get(name, (None,))[0] != directory.path:
            entry = directory.find(name)
            parse_file = read_json if name.endswith(".json") else read_yaml
            content = parse_file(entry.file) if entry and not entry.is_folder else None
            self._last_sidecars[name] = directory.path, content
        return self._last_sidecars[name][1]


def read_scales(checkpoint: OpenCheckpoint) -> Hashable:
    """Return a value that is equal for two checkpoints only if equal tensors give them equal updates."""
    adapters = list(AdapterReader().read_adapters(checkpoint))
    if any(adapter.unreadable_config and adapter.unreadable_config.error for adapter in adapters):
        return checkpoint
    return tuple(
        repr(([module.scale for module in sorted(adapter.modules)], adapter.configs, adapter.settings))
        for adapter in adapters
        if adapter.modules or adapter.configs or adapter.settings
    )


def is_ignored(key: str, ignore_config: Sequence[str]) -> bool:
    return any(fnmatchcase(key, glob) for glob in ignore_config)


def require_same_configs(
    adapters: Sequence[Adapter], labels: Sequence[str], ignore_config: Sequence[str]
) -> None:
    """Compare every config key. Only LoRA ranks and stored scales may differ."""
    _require_readable_configs(adapters, labels, ignore_config)
    keys: dict[str, dict[str, None]] = {}
    for adapter in adapters:
        for name, config in adapter.configs.items():
            keys.setdefault(name, {}).update(dict.fromkeys(config))
    has_unknown_scale = any(module.scale is None for adapter in adapters for module in adapter.modules)

    def collect_settings(adapter: Adapter) -> dict[str, Any]:
        settings = {
            f"{name}.{key}" if name else key: config.get(key)
            for name, config in adapter.configs.items()
            for key in keys[name]
        }
        alpha_keys = (key.rpartition("/")[2] for key in adapter.settings if key.endswith("alpha"))
        is_alpha_ignored = any(is_ignored(key, ignore_config) for key in alpha_keys)
        if has_unknown_scale and adapter.alpha is not None and not is_alpha_ignored:
            settings[_ALPHA_KEY] = adapter.alpha
        return {**settings, **adapter.settings}

    require_same_settings(list(map(collect_settings, adapters)), labels, ignore_config)


def _require_readable_configs(
    adapters: Sequence[Adapter], labels: Sequence[str], ignore_config: Sequence[str]
) -> None:
    """Inputs may all have no config, or all share one unreadable file."""
    errors = [adapter.unreadable_config and adapter.unreadable_config.error for adapter in adapters]
    denied_files = {error and error.message for error in errors}
    for adapter, label in zip(adapters, labels, strict=True):
        if adapter.unreadable_config is None:
            continue
        file_name, error = adapter.unreadable_config
        if is_ignored(file_name, ignore_config):
            continue
        suggestions = [
            Suggestion("assume that the configs are equal", ignore_config=[*ignore_config, file_name])
        ]
        if error and len(denied_files) > 1:
            raise AccessError(
                f"{label}: the adapter's scale is unknown, as {file_name} is unreadable. {error.message}",
                code="adapter_config_unreadable",
                suggestions=suggestions,
                path=label,
            )
        if not error and any(other.configs for other in adapters) and _MODEL_LABEL not in labels:
            raise MismatchError(
                f"{label}: {file_name} is missing, so the adapter cannot be compared with the other inputs. "
                "Restore the config that was saved with these weights.",
                code="adapter_config_missing",
                suggestions=suggestions,
                path=label,
            )


def require_compatible_target(average: Adapter, target: Adapter, label: str) -> None:
    """Check that the factors of `average` give the same update under the config of `target`."""
    ignore_config = average.ignore_config
    require_same_configs([average, target], ["the average", label], ignore_config)
    expected_scales = {strip_wrapper_prefixes(module.up): module.scale for module in average.modules}
    for module in () if is_ignored(_ALPHA_KEY, ignore_config) else target.modules:
        expected = expected_scales.get(strip_wrapper_prefixes(module.up))
        if expected and module.scale and not module.alpha and not math.isclose(expected, module.scale):
            raise MismatchError(
                f"Adapter scale mismatch: {module.name!r} has the scale {module.scale:g} in {label}, but "
                f"{expected:g} in the weights. Configure {label} with r={module.rank} and "
                f"lora_alpha={expected * module.rank:g}.",
                code="scale_mismatch",
                module=module.name,
                expected=expected,
                actual=module.scale,
            )


def describe_model(model: Any) -> list[dict[str, Any]] | None:
    """Return the adapter configs and scales of a model, or a dict of models, as JSON data; None if none."""
    return load_adapter_backend().describe_model(model) or None


def validate_model(model: Any, adapters: Sequence[Adapter]) -> None:
    """Raise `MismatchError` unless averaged `adapters` mean the same in a live model."""
    if adapters and (description := describe_model(model)):
        for adapter in adapters:
            target = load_adapter_backend().read_target_adapter(description, adapter)
            require_compatible_target(adapter, target, _MODEL_LABEL)


def validate_description(model: Any, description: Any, label: str) -> None:
    """Raise `MismatchError` unless a live model matches an earlier result of `describe_model`."""
    if description and (current := describe_model(model)):
        stored, target = load_adapter_backend().pair_descriptions(description, current, label)
        try:
            require_compatible_target(stored, target, _MODEL_LABEL)
        except MismatchError as error:
            error.suggestions.clear()  # the caller has no `ignore_config`
            raise


def find_lora_modules(tensors: Mapping[str, Any], model: Any = None) -> list[LoraModule]:
    """Return the pairs of LoRA factors among lazy `tensors`, which are the state of `model` if given."""
    if not has_adapter_names(tensors):
        return []
    return list(load_adapter_backend().find_lora_modules(tensors, model))
