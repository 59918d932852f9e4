"""Extracts the settings that a checkpoint stores beside its weights, and compares those of several inputs."""

import fnmatch
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from averager.errors import MismatchError, Suggestion
from averager.formats.configs import Config, TableHash, is_harmless_key
from averager.formats.protocol import SidecarFile
from averager.formats.words import CONFIG, get_word_stems, normalize_key
from averager.tensors.lazy import Tensor
from averager.tensors.tree import KeyPath, OpaqueObject, TreeWalker, format_key_path, to_builtin_value

type Settings = Mapping[str, Any]  # by file or key; a value is a `Config`, or is compared with ==

MAX_DEPTH = 4  # of the keys that are searched for settings
_MAX_CONFIG_DEPTH = 8
_CONTAINER_WORDS = CONFIG | {"meta", "metadata"}
_CONFIG_NAME = re.compile(
    r"(?!ds_)(\w+_)?(args|arguments|cfg|conf|configs?|configuration|hparams|hyper_?param\w*|opts|options"
    r"|settings|kwargs|params)|opt"
)
# Outside a configuration, most values are counters and scores, so only these are known to be settings.
_TABLE_NAME = re.compile(
    r"labels|classes|categories|names|speakers|symbols|(\w+_)?(vocab|vocabulary|stoi|itos)"
    r"|(label|class|tag|token|char|word|speaker)s?_(names|list|map|mapping|dict)"
    r"|\w+(2|_to)_(id|idx|index|ix)|(id|idx|index|ix)(2|_to)_\w+"
)
_ALPHABET_NAME = re.compile(r"chars|characters|charset|alphabet")  # a table that may be one string
_SCALAR_NAME = re.compile(
    r"rope_(theta|base|freq_base)|rotary_(emb_)?base|(n|num|\w*attention)_?heads?"
    r"|hidden_act|activation(_fn|_function)?|arch"
)
# The attributes of torch's own layers are constructor arguments, except these.
_LAYER_STATE_NAME = re.compile(r"_.*|training|\w*_id")


def extract_settings(
    key: KeyPath, node: Any, walker: TreeWalker, *, in_config: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield the settings in `node`: each whole configuration, and each table of labels or tokens."""
    if isinstance(node, SidecarFile):
        return  # the backend reports its settings
    name, value = normalize_key(key[-1]) if key else "", to_builtin_value(node)
    if (table := _hash_table(name, value)) is not None:
        yield format_key_path(key), table
        return
    if not in_config and _SCALAR_NAME.fullmatch(name) and isinstance(value, str | int | float):
        yield format_key_path(key), value
    if not in_config and _is_config(name, node, walker):
        in_config = True
        yield format_key_path(key), _load_config(json.dumps(_to_json_value(node, walker), default=str))
    is_model = _is_pickled_model(node)
    if is_model and not in_config:
        prefix = f"{format_key_path(key)}/" if key else ""
        yield from ((prefix + setting, value) for setting, value in _iter_layers(node, "", walker))
    may_contain_settings = is_model or in_config or get_word_stems(format_key_path(key)) & _CONTAINER_WORDS
    if may_contain_settings and isinstance(value, Mapping) and len(key) < MAX_DEPTH:
        walker.check_limits(len(key), len(value))
        for child_name, child in value.items():
            yield from extract_settings((*key, child_name), child, walker, in_config=in_config)


def _is_pickled_model(node: Any) -> bool:
    return isinstance(node, OpaqueObject) and node.is_model


def _iter_layers(module: Any, name: str, walker: TreeWalker) -> Iterator[tuple[str, Any]]:
    """Yield what a pickled model computes with besides its weights: activations, strides, head counts."""
    fields, class_path = _get_fields(module) or {}, getattr(module, "path", "")
    children, class_name = _get_fields(fields.get("_modules")) or {}, class_path.rpartition(".")[2]
    walker.check_limits(name.count("."), len(children))
    if class_name.endswith("Loss"):
        return
    settings: dict[str, Any] = {}
    if "Drop" in class_name:
        settings["class"] = "Identity"
    elif class_path.startswith("torch.nn."):  # another class may keep counters and caches in attributes
        values = {k: v for k, v in fields.items() if not _LAYER_STATE_NAME.fullmatch(str(k))}
        settings = {str(k): _to_layer_argument(v) for k, v in values.items()}
        settings |= {} if children else {"class": re.sub(r".*(BatchNorm).*", r"\1", class_name)}
    elif not children and not to_builtin_value(fields.get("_parameters")):
        settings["class"] = class_name
    for key in (key for key in settings if not is_harmless_key(key)):
        yield sys.intern(f"{name}.{key}".lstrip(".")), settings[key]
    for child_name, child in children.items():
        yield from _iter_layers(child, f"{name}.{child_name}".lstrip("."), walker)


def _to_layer_argument(value: Any) -> Any:
    """Return plain data as it is, and a function such as an activation by its name."""
    return getattr(value, "name", None) or to_hashable(value)


def extract_header_settings(header: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Return the settings in a file's header, whose values are strings that may contain JSON."""
    settings: dict[str, Any] = {}
    for name, text in header.items():
        if isinstance(text, str):
            value: Any = text
            with suppress(ValueError, RecursionError):
                value = json.loads(text)
            settings.update(extract_settings((name,), value, TreeWalker(label)))
    return settings


def _is_config(name: str, node: Any, walker: TreeWalker) -> bool:
    if not _CONFIG_NAME.fullmatch(name) or is_harmless_key(name):
        return False
    if isinstance(node, str):
        return "\n" in node or node.startswith("{")  # otherwise it is a path
    fields = _get_fields(node)
    if name == "opt" or name.rpartition("_")[2] == "params":  # which may be an optimizer, or weights
        return fields is not None and "param_groups" not in fields and not walker.contains_tensors(node)
    return fields is not None


def _get_fields(node: Any) -> Mapping[Any, Any] | None:
    """Return the items of a mapping, or the attributes of an object such as a Namespace."""
    value = to_builtin_value(node)
    fields = value if isinstance(value, Mapping | type) else getattr(value, "__dict__", None)
    return fields if isinstance(fields, Mapping) and not callable(value) else None


def _to_json_value(node: Any, walker: TreeWalker, ancestors: tuple[int, ...] = ()) -> Any:
    """Convert a stored configuration. A class, or an object without attributes, becomes the class name."""
    value = to_builtin_value(node)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor) or id(node) in ancestors or len(ancestors) > _MAX_CONFIG_DEPTH:
        return None
    ancestors, depth = (*ancestors, id(node)), len(ancestors)
    if _is_pickled_model(node):
        return dict(_iter_layers(node, "", walker))
    if isinstance(value, OpaqueObject):
        return _to_json_value(value, walker, ancestors)
    if isinstance(value, set | frozenset):
        return sorted(str(item) for item in value if isinstance(item, str | int | float))
    if isinstance(value, list | tuple):
        walker.check_limits(depth, len(value))
        return [_to_json_value(item, walker, ancestors) for item in value]
    if (fields := _get_fields(value)) is None:
        return getattr(node, "path", None) or getattr(node, "__qualname__", None)
    walker.check_limits(depth, len(fields))
    return {
        format_key_path((name,)): _to_json_value(child, walker, ancestors) for name, child in fields.items()
    }


@functools.lru_cache(maxsize=4)  # the checkpoints of a run share one instance
def _load_config(text: str) -> Config:
    values = json.loads(text)
    with suppress(TypeError, ValueError, RecursionError):
        values = json.loads(values)  # a configuration that was stored as JSON text
    return Config(values, "the stored configuration")


def _hash_table(name: str, value: Any) -> TableHash | None:
    """Return the hash of `value` if it is a table of labels or tokens."""
    is_alphabet = _ALPHABET_NAME.fullmatch(name)
    if not is_alphabet and not _TABLE_NAME.fullmatch(name):
        return None
    if isinstance(value, np.ndarray) or (is_alphabet and isinstance(value, str)):
        value = list(value) if isinstance(value, str) else value.tolist()
    table = to_hashable(value)
    # Labels that repeat or are all numbers belong to a batch, and floats are a score for each label.
    if not isinstance(table, tuple | frozenset) or len(set(table)) < len(table):
        return None
    types = {type(item) for row in table for item in (row if isinstance(row, tuple) else (row,))}
    if float in types or not any(issubclass(item_type, str) for item_type in types):
        return None
    return TableHash(table, value)


def to_hashable(value: Any, depth: int = 0) -> Any:
    """Convert plain data of up to two levels to a hashable value. Anything else becomes None."""
    if isinstance(value, str | int | float):
        return value
    if depth < 2 and isinstance(value, Mapping):
        items = value.items()
        return frozenset((to_hashable(k, 2), to_hashable(to_builtin_value(v), depth + 1)) for k, v in items)
    if depth < 2 and isinstance(value, list | tuple):
        return tuple(to_hashable(to_builtin_value(item), depth + 1) for item in value)
    return None


class SettingConflict(NamedTuple):
    source: str  # the file or key that contains the setting
    key: str  # what `ignore_config` must match
    values: tuple[Any, Any]
    indices: tuple[int, int]  # of the two inputs, the older one first


def find_setting_conflicts(
    settings: Sequence[Settings], ignore: Sequence[str] = ()
) -> Iterator[SettingConflict]:
    """Yield the differences between inputs, except in the keys that match a glob in `ignore`.

    An absent key may equal two different values, so each input is compared with the newest one that has
    the same source, and with the next one.
    """

    def is_ignored(*names: str) -> bool:
        return any(glob == name or fnmatch.fnmatchcase(name, glob) for glob in ignore for name in names)

    newer_indices: dict[str, list[int]] = {}
    for index in reversed(range(len(settings) if len(settings) > 1 else 0)):
        for source in settings[index]:
            if ignore and is_ignored(source, source.rpartition("/")[2]):
                continue
            newer = newer_indices.setdefault(source, [])
            for other in dict.fromkeys(newer[:1] + newer[-1:]):
                for key, *values in _find_differences(
                    source, settings[index][source], settings[other][source]
                ):
                    if not is_ignored(key, f"{source}/{key}", key.partition(".")[0], key.rpartition(".")[2]):
                        yield SettingConflict(source, key, (values[0], values[1]), (index, other))
            newer.append(index)


def _find_differences(source: str, first: Any, second: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(first, Config) and isinstance(second, Config):
        yield from first.find_differences(second)
    elif first is not second and first != second:
        yield source, first, second


def require_same_settings(
    settings: Sequence[Settings], labels: Sequence[str], ignore: Sequence[str] = ()
) -> None:
    """Raise `MismatchError` for the first conflict. Its suggestion ignores all conflicting keys."""
    if not (conflicts := list(find_setting_conflicts(settings, ignore))):
        return
    source, key, (value, other_value), (index, other_index) = conflicts[0]
    keys = list(dict.fromkeys(conflict.key for conflict in conflicts))
    raise MismatchError(
        f"Model configuration mismatch: {key if key == source else f'{key} in {source}'} is {value!r:.100} "
        f"for {labels[index]}, but {other_value!r:.100} for {labels[other_index]}.",
        code="config_mismatch",
        suggestions=[Suggestion("accept a difference that is harmless", ignore_config=[*ignore, *keys])],
        key=key,
        path=labels[index],
        other_path=labels[other_index],
    )
