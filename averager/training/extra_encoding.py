"""Training state as tagged lists and tensors, so that restoring it runs no pickled code."""

import argparse
import collections
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from averager.engine.draft import Draft
from averager.engine.job import Job
from averager.errors import FormatError, OptionError
from averager.formats import memory, registry
from averager.storage import paths
from averager.storage.places import Place
from averager.tensors.lazy import InMemoryTensor, Tensor, from_numpy, require_readable
from averager.tensors.tree import MAX_DEPTH, TreeWalker

# The tags are stored in files, so they never change.
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}


def create_draft(extra: Any) -> Draft:
    return registry.get_format(registry.NESTED_FORMAT).draft([_encode_value(extra)], None)


def read_extra(path: str) -> Any:
    document = registry.load_document(Place(path), registry.get_format(registry.NESTED_FORMAT))
    leaves = TreeWalker(paths.format_path(path)).iter_leaves(document.tree)
    tensors = {str(id(leaf)): leaf for _, leaf in leaves if isinstance(leaf, Tensor)}
    values = Job(document.files).compute_tensors(tensors)
    try:
        return _decode_value(document.tree[0], values)
    except (LookupError, TypeError, ValueError):
        label = paths.format_path(path)
        message = f"{label} is not the `extra` that a Keeper stored. Restore the file."
        raise FormatError(message, code="corrupt_file", path=label) from None


def _encode_value(value: Any, location: str = "extra", depth: int = 0) -> Any:
    def encode_child(child: Any, key: object = "...") -> Any:
        return _encode_value(child, f"{location}[{key!r}]", depth + 1)

    if depth > MAX_DEPTH // 4:  # each level is stored as up to three
        message = f"{location:.200} is nested too deeply, or contains itself."
        raise OptionError(message, code="limit_exceeded", key=location)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return [
            "array" if isinstance(value, np.ndarray) else "scalar",
            _validate_readable(from_numpy(np.asarray(value)), location),
        ]
    if isinstance(value, bytes):
        return ["bytes", from_numpy(np.frombuffer(value, np.uint8))]
    if isinstance(value, pathlib.PurePath):
        return ["path", str(value)]
    if isinstance(value, argparse.Namespace):
        return ["namespace", encode_child(vars(value))]
    if memory.has_state_dict(value):  # not unwrapped, because a wrapper loads its own state dict
        return _encode_value(value.state_dict(), location, depth + 1)
    if isinstance(value, Mapping):
        tag = next((name for name, mapping_type in _MAPPINGS.items() if type(value) is mapping_type), "dict")
        return [tag, [[encode_child(key), encode_child(child, key)] for key, child in value.items()]]
    if tag := next((name for name, base in _SEQUENCES.items() if isinstance(value, base)), ""):
        return [tag, [encode_child(child, index) for index, child in enumerate(value)]]
    helpers = registry.find_framework_helpers(type(value))
    if tensor := helpers and helpers.to_lazy_tensor(value, True):
        return [helpers.TAG, _validate_readable(tensor, location)]
    raise OptionError(
        f"{location} is a {type(value).__name__}, which cannot be stored. Pass plain data or tensors.",
        code="unsupported_extra",
        key=location,
    )


def _validate_readable(tensor: Tensor, location: str) -> Tensor:
    require_readable(tensor, location, "the Keeper")
    return tensor


def _decode_value(node: Any, values: Mapping[str, InMemoryTensor]) -> Any:
    """`values` maps the id of each lazy tensor to its contents."""
    if not isinstance(node, list):
        return node
    tag, content = node
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode_value(child, values) for child in content)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](
            {_decode_value(key, values): _decode_value(child, values) for key, child in content}
        )
    if tag in ("path", "namespace"):
        return (
            pathlib.Path(content) if tag == "path" else argparse.Namespace(**_decode_value(content, values))
        )
    tensor = values[str(id(content))]
    if tag in ("array", "scalar", "bytes"):
        array = tensor.to_numpy()
        return array if tag == "array" else array[()] if tag == "scalar" else array.tobytes()
    return registry.import_framework_helpers(tag).to_native_tensor(tensor)
