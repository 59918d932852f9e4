"""Reduces the config of a Keras model to what it computes, wherever that config is stored."""

import json
import re
from collections.abc import Mapping
from typing import Any

from averager.errors import FormatError, Suggestion
from averager.formats.configs import Config

SETTING_NAME = "model_config"

# Generated identifiers, shapes that follow from the weights, and what only acts during training.
_HARMLESS_KEY = re.compile(
    r"name|module|registered_name|shared_object_id|trainable|compile_config|build_config|build_input_shape"
    r"|batch_(input_)?shape|\w+_(initializer|regularizer|constraint)"
)
_TRAINING_ONLY_LAYER = re.compile(
    r"(Spatial|Alpha|Gaussian)?Dropout(\dD)?|GaussianNoise|ActivityRegularization"
)


def is_keras_config(config: Any) -> bool:
    return isinstance(config, dict) and "class_name" in config and isinstance(config.get("config"), dict)


def normalize_keras_config(config: Any, keras_version: object = None) -> dict[str, Any]:
    """Raises `RecursionError` if `config` is nested too deeply."""
    normalized = _normalize_node(config, {})
    return {
        "keras_version": keras_version,
        **normalized.pop("config"),
        "class_name": normalized["class_name"],
    }


def _normalize_node(node: Any, layer_indices: Mapping[str, int]) -> Any:
    """Layers are referred to by index, since their names depend on what else the process has built."""
    match node:
        case [str(layer_name), int(), *_] if layer_name in layer_indices:
            return [layer_indices[layer_name], *_normalize_node(node[1:], layer_indices)]
        case list():
            return [_normalize_node(item, layer_indices) for item in node]
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return _normalize_node(history, layer_indices)
        case {"layers": list(layers)}:
            layers = [layer for layer in layers if not _is_removable(layer)]
            names = (layer.get("name") if isinstance(layer, dict) else None for layer in layers)
            layer_indices = {name: index for index, name in enumerate(names) if isinstance(name, str)}
            node = node | {"layers": layers}
        case {"config": dict()} if _is_training_only(node):
            node = node | {"config": {}}
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if not _HARMLESS_KEY.fullmatch(key)}
    return {key: _normalize_node(value, layer_indices) for key, value in kept.items()}


def _is_training_only(layer: Any) -> bool:
    return (
        isinstance(layer, dict) and _TRAINING_ONLY_LAYER.fullmatch(str(layer.get("class_name"))) is not None
    )


def _is_removable(layer: Any) -> bool:
    """In a Sequential model, no other layer refers to a training-only one."""
    return _is_training_only(layer) and "inbound_nodes" not in layer


class EmbeddedKerasConfig(Config):
    """The JSON text of a model's config, from an HDF5 attribute or an Orbax item."""

    def __init__(self, text: Any, label: str, keras_version: object = None) -> None:
        super().__init__(None, label)
        self._text, self._keras_version = text, keras_version

    def is_identical(self, other: Config) -> bool:
        return isinstance(other, EmbeddedKerasConfig) and str(self._text) == str(other._text)

    def load_values(self) -> Any:
        try:
            config = json.loads(self._text)
            return normalize_keras_config(config, self._keras_version) if is_keras_config(config) else config
        except (ValueError, TypeError, RecursionError):
            raise FormatError(
                f"The {SETTING_NAME} of {self.label} is not valid JSON, so it cannot be compared.",
                code="unreadable_config",
                suggestions=[Suggestion("skip the comparison", ignore_config=[f"*{SETTING_NAME}"])],
                path=self.label,
            ) from None
