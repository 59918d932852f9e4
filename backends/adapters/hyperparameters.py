"""Adapter settings among the hyperparameters that a training script stored with a state dict."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from averager.errors import FormatError
from averager.formats.adapters import AdapterConfig, AdapterSource
from averager.formats.words import make_word_set
from averager.tensors.lazy import Tensor
from averager.tensors.tree import TreeWalker, to_builtin_value

from .names import METHOD_KEY
from .peft import CONFIG_FILE_NAME

_MAX_DEPTH = 6
_CONFIG_FILE = re.compile(r"\w*(config|args|h?params|hyperparameters)\.(json|ya?ml)")
_CONFIG_WORD = re.compile(r"\w*(args|arguments|cfg|conf|configs?|h?params|parameters|opts?|options|settings)")
_ADAPTER_WORD = re.compile(r"[a-z]*[ld]ora|peft|adapters?")
_SCALE_WORDS = make_word_set("alpha scale scaling multiplier rslora")
# Where the adapter was loaded from and how it was trained. The rank is visible in the shapes.
_HARMLESS_WORDS = make_word_set(
    "r rank dim dropout lr learning decay ratio path dir file name checkpoint ckpt resume output save "
    "version step steps epoch epochs loss grad target targets modules mode"
)
_STATE_WORDS = make_word_set("optimizer optimizers optim scheduler schedulers callbacks loops")


class Hyperparameters(NamedTuple):
    settings: dict[str, Any]  # by key path
    peft_configs: list[AdapterConfig]

    def get_alpha(self) -> float | None:
        """Return the LoRA alpha if there is exactly one value for it."""
        alphas = {
            value
            for key, value in self.settings.items()
            if "alpha" in _split_words(key)[-1:] and isinstance(value, int | float)
        }
        return alphas.pop() if len(alphas) == 1 else None


def read_hyperparameters(source: AdapterSource) -> Hyperparameters:
    """Search the container, the header and the config files next to the state dict."""
    result, walker = Hyperparameters({}, []), TreeWalker(source.label)

    def visit_node(node: Any, path: tuple[str, ...], in_config: bool, in_adapter: bool) -> None:
        value = to_builtin_value(node)
        if isinstance(value, Mapping):
            if METHOD_KEY in value:
                if (config := _to_json_value(value, walker)) not in result.peft_configs:
                    result.peft_configs.append(config)
            elif len(path) < _MAX_DEPTH:
                walker.check_limits(len(path), len(value))
                for key, child in value.items():
                    words = [] if isinstance(child, Tensor) else _split_words(str(key))
                    if words and _STATE_WORDS.isdisjoint(words):
                        is_config = in_config or any(map(_CONFIG_WORD.fullmatch, words))
                        is_adapter = in_adapter or any(map(_ADAPTER_WORD.fullmatch, words))
                        visit_node(child, (*path, str(key)), is_config, is_adapter)
        elif path and _is_setting(path, in_config, in_adapter):
            plain = _to_json_value(value, walker)
            if plain is not None and not isinstance(plain, list):
                result.settings[f"{path[0]}/{'.'.join(path[1:])}".removesuffix("/")] = plain

    visit_node(source.load_tree(), (), False, False)
    visit_node(dict(_parse_header(source.header)), (), False, False)
    for name in filter(_CONFIG_FILE.fullmatch, source.list_sidecars()):
        if name != CONFIG_FILE_NAME:
            with suppress(FormatError):  # such as YAML with tags that only its trainer can construct
                visit_node(source.read_sidecar(name), (name,), True, False)
    return result


def _is_setting(path: tuple[str, ...], in_config: bool, in_adapter: bool) -> bool:
    """Outside a config, a value may be a metric or a counter, so only scales count there."""
    words = _split_words(path[-1])
    if not in_adapter:
        is_top_level = len(path) == 1 or (in_config and len(path) == 2)
        return is_top_level and words in (["alpha"], ["network", "alpha"])
    return _HARMLESS_WORDS.isdisjoint(words) and (in_config or not _SCALE_WORDS.isdisjoint(words))


def _split_words(key: str) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z]{2})(?=[A-Z][a-z])", "_", key).lower())


def _parse_header(header: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A header contains strings, so other values are stored in it as JSON."""
    for key, value in header.items():
        try:
            yield key, json.loads(value)
        except (ValueError, TypeError, RecursionError):
            yield key, value


def _to_json_value(node: Any, walker: TreeWalker, depth: int = 0) -> Any:
    """Convert an unpickled config to what JSON would give. Anything else becomes None."""
    value = to_builtin_value(node)
    if value is None:  # a pickled enum member is a call with its value, and so is a set in old protocols
        value = getattr(node, "sole_argument", None)
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        walker.check_limits(depth, len(value))
        if isinstance(value, Mapping):
            return {str(key): _to_json_value(child, walker, depth + 1) for key, child in value.items()}
        items = [_to_json_value(child, walker, depth + 1) for child in value]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return value if isinstance(value, str | int | float) else None
