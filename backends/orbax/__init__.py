"""Orbax checkpoints: a step's directory of items, or one item alone. JAX and Orbax are never imported."""

import json
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from averager.engine.draft import Draft
from averager.errors import FormatError, OutputError
from averager.formats.configs import Config
from averager.formats.protocol import Document, Format
from averager.storage.places import Place
from averager.storage.text import read_json
from averager.tensors.lazy import Tensor
from averager.tensors.tree import KeyPath, format_key_path, get_children

from ..directories.model_directory import DirectoryContents, add_sidecar, load_directory
from ..directories.settings import ConfigFile, is_config_stem
from ..directories.sidecars import copy_sidecar
from ..errors import create_template_error, translate_parse_errors
from ..keras_config import SETTING_NAME, EmbeddedKerasConfig
from .items import COMMIT_MARKER, METADATA, STRINGS, ArrayOrigin, Item
from .optax_state import build_tree

_STEP_METADATA = "_CHECKPOINT_METADATA"
_METRICS = "metrics"  # an item, and the JSON file in it
_JSON_ITEM_FILES = (STRINGS, "metadata", "data.json")


class _Details(NamedTuple):
    directory: Place
    items: list[Item]  # those that have arrays
    contents: DirectoryContents  # everything else


class OrbaxFormat(Format):
    name = "orbax"
    framework = "JAX"

    def recognise(self, place: Place) -> bool:
        return _STEP_METADATA in place.names or METADATA in place.names

    def load(self, place: Place) -> Document:
        with translate_parse_errors(place.label, "Orbax"):
            metadata = _read_step_metadata(place)
            if ".orbax-checkpoint-tmp" in place.name or metadata.get("commit_timestamp_nsecs", 0) is None:
                raise FormatError(
                    f"Orbax has not finished saving {place.label}. Wait, or remove it from the inputs.",
                    code="incomplete_checkpoint",
                    path=place.label,
                )
            items, tensors = _find_items(place), dict[KeyPath, Tensor]()
            for item in items:
                tensors |= item.read_arrays()
            document = self._load_other_entries(place, items, metadata)
            document.tree = build_tree(tensors) | document.tree
        document.files += [file for item in items for file in item.files]
        document.details = _Details(place, [item for item in items if item.chunk_shapes], document.details)
        document.required = ("*",)  # a restore fails if a leaf is missing
        return document

    def _load_other_entries(self, directory: Place, items: list[Item], metadata: Any) -> Document:
        """Load all but the arrays: items of strings or JSON, the scores, and files that a user added."""
        if METADATA in directory.names:
            own_names = directory.names.keys() - set(items[0].other_names)
            return load_directory(directory, self, claimed={*own_names, _STEP_METADATA})
        array_items = {item.directory.name: item for item in items if item.chunk_shapes}
        handlers = metadata.get("item_handlers")
        names = {*(handlers if isinstance(handlers, dict) else ()), *(item.directory.name for item in items)}
        names |= {_METRICS} if _has_metrics_item(directory) else set()
        document = load_directory(directory, self, claimed={*names, _STEP_METADATA, COMMIT_MARKER})
        scores = metadata.get("metrics")
        for name in sorted(names & directory.names.keys()):
            if name in array_items:
                for other_name in array_items[name].other_names:
                    add_sidecar(document, f"{name}/{other_name}", directory / name / other_name)
            elif name == _METRICS and _has_metrics_item(directory):
                scores = read_json((directory / _METRICS / _METRICS).file)
                document.omitted = [*document.omitted, _METRICS]
            else:
                add_sidecar(document, name, directory / name)
                document.settings = {**document.settings, **_find_item_config(directory / name)}
        # Orbax stores no direction, since that is a setting of the manager.
        document.facts = {"metrics": scores} if scores else {}
        return document

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        if like is None:
            raise create_template_error("An Orbax checkpoint needs the structure of its whole tree")
        directory, items, contents = like.details
        arrays = dict(get_children(tree) or {})
        draft: Draft = contents.draft(
            {path: arrays.pop(path) for path in list(arrays) if path in contents}, like
        )
        known_keys = {key for item in items for key in item.chunk_shapes}
        tensors = dict(_iter_tensors(arrays, (), known_keys, directory.label))
        for item in items:
            draft.files |= item.build_files(tensors)
        if COMMIT_MARKER in directory.names:
            draft.files.update(copy_sidecar(directory / COMMIT_MARKER, COMMIT_MARKER))
        if _STEP_METADATA in directory.names:
            item_names = {path.partition("/")[0] for path in draft.files}
            draft.files[_STEP_METADATA] = [_update_step_metadata(_read_step_metadata(directory), item_names)]
        draft.loader = _format_loader([item.prefix for item in items])
        return draft


FORMAT = OrbaxFormat()


def _read_step_metadata(directory: Place) -> Any:
    return read_json((directory / _STEP_METADATA).file) if _STEP_METADATA in directory.names else {}


def _find_items(directory: Place) -> list[Item]:
    if METADATA in directory.names:
        return [Item(directory, ())]
    subdirectories = [directory / name for name, is_directory in directory.names.items() if is_directory]
    return [Item(entry, (entry.name,)) for entry in subdirectories if METADATA in entry.names]


def _has_metrics_item(directory: Place) -> bool:
    return _METRICS in directory.names and _METRICS in (directory / _METRICS).names


def _find_item_config(item: Place) -> Mapping[str, Config]:
    """Return the entry of `Document.settings` for an item of JSON or strings that is named as a config."""
    file_name = next((name for name in _JSON_ITEM_FILES if name in item.names), None)
    if file_name is None or not is_config_stem(item.name):
        return {}
    if (item.name, file_name) == (SETTING_NAME, STRINGS):
        strings = read_json((item / STRINGS).file)
        if list(strings) == ["config"]:  # as Keras saves a model
            return {item.name: EmbeddedKerasConfig(strings["config"], item.label)}
    return {item.name: ConfigFile(item / file_name, item.name, read_json)}


def _update_step_metadata(metadata: Any, item_names: Container[str]) -> bytes:
    """Remove the scores of the newest input, and the items that the output does not have."""
    handlers = metadata.get("item_handlers")
    if isinstance(handlers, dict):
        metadata["item_handlers"] = {
            name: handler for name, handler in handlers.items() if name in item_names
        }
    return json.dumps(metadata | {"metrics": {}}).encode()


def _iter_tensors(
    node: Any, key: KeyPath, known_keys: Container[KeyPath], label: str
) -> Iterator[tuple[KeyPath, Tensor]]:
    """Yield each tensor with its key in the checkpoint, which for a flat state dict is in its `origin`."""
    if not isinstance(node, Tensor):
        for name, child in (get_children(node) or {}).items():
            yield from _iter_tensors(child, (*key, name), known_keys, label)
    elif key in known_keys:
        yield key, node
    elif isinstance(node.origin, ArrayOrigin) and node.origin.key in known_keys:
        yield node.origin.key, node
    else:
        raise OutputError(
            f"The tree of {label} has no leaf for tensor {format_key_path(key)!r}. Write .safetensors.",
            code="tensor_mismatch",
            path=label,
            tensor=format_key_path(key),
        )


def _format_loader(prefixes: list[KeyPath]) -> str:
    """A manager takes a step and not a path, so there is a line only for a checkpoint of one item."""
    match prefixes:
        case [()]:
            path = "{path}"
        case [(name,)] if name.isidentifier():
            path = f"{{path}} + '/{name}'"
        case _:
            return ""
    return f"orbax.checkpoint.StandardCheckpointer().restore(os.path.abspath({path}), state)"
