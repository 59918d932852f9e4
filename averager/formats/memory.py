"""Models, state dicts and arrays in memory, as trees of lazy tensors. Nothing is copied or changed."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from averager.formats import registry
from averager.formats.protocol import Document
from averager.formats.words import EMA, get_word_stems
from averager.storage.files import File
from averager.tensors.lazy import Array, Tensor, from_numpy
from averager.tensors.tree import TreeWalker


class ArrayMapping(Mapping[str, Array]):
    """Lazy tensors as a mapping of numpy arrays."""

    def load_contents(self) -> tuple[Document, Mapping[str, Tensor]]:
        raise NotImplementedError

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.load_contents()[1]

    @property
    def files(self) -> list[File]:
        return self.load_contents()[0].files

    def __getitem__(self, name: str) -> Array:
        return self.tensors[name].to_numpy()

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


class AverageProvider:
    """Represents its average wherever weights are expected. Its state dict is only for resuming it."""

    def average(self) -> ArrayMapping:
        raise NotImplementedError


def is_model_or_state_dict(source: object) -> bool:
    return isinstance(source, Mapping) or has_state_dict(source) or _find_contained_ema(source) is not None


def has_state_dict(source: object) -> bool:
    return callable(getattr(source, "state_dict", None)) and not isinstance(source, type)


def _find_contained_ema(holder: object) -> Any:
    """Return the EMA in an object without a state dict. An attribute `model` may be the raw model."""
    models = {name: value for name, value in getattr(holder, "__dict__", {}).items() if has_state_dict(value)}
    if models.keys() == {"module"}:
        return models["module"]
    emas = [model for name, model in models.items() if get_word_stems(name) & EMA]
    return emas[0] if len(emas) == 1 else None


def unwrap_model(model: Any) -> Any:
    """Return the model inside EMA containers and inside the wrappers of its framework."""
    if has_state_dict(model):
        helpers = registry.find_framework_helpers(type(model))
        inner = helpers.get_wrapped_model(model) if helpers else None
    else:
        inner = None if isinstance(model, Mapping) else _find_contained_ema(model)
    return model if inner is None else unwrap_model(inner)


def get_state_dict(source: Any, *, values: bool = True) -> Any:
    if isinstance(source, AverageProvider):
        return source.average()
    if isinstance(source, Mapping):
        return source
    model = unwrap_model(source)
    helpers = registry.find_framework_helpers(type(model))
    return helpers.read_state_dict(model, values=values) if helpers else model.state_dict()


def find_framework_helpers(source: Any) -> Any:
    """Return the helpers for a model or for the first tensor of a state dict; None for numpy."""
    walker = TreeWalker("the state")

    def search_node(node: Any, depth: int) -> Any:
        if helpers := registry.find_framework_helpers(type(node)):
            return helpers
        if is_model_or_state_dict(node) and not isinstance(node, ArrayMapping | AverageProvider):
            node = list(get_state_dict(node).values())
        children = node if isinstance(node, list | tuple) else ()
        walker.check_limits(depth, len(children))
        return next(filter(None, (search_node(child, depth + 1) for child in children)), None)

    return search_node(source, 0)


def to_tensor(value: Any, *, values: bool = True) -> Tensor | None:
    """Return None unless `value` is a tensor.

    With `values`, a tensor on an accelerator is copied to the host. Without, the result only describes
    the tensor, and its `origin` is `value`.
    """
    tensor: Tensor | None
    if helpers := registry.find_framework_helpers(type(value)):
        tensor = helpers.to_lazy_tensor(value, values)
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUS":
        tensor = from_numpy(np.asarray(value))
    else:
        return value if isinstance(value, Tensor) else None
    if tensor is not None and not values:
        tensor.origin = value
    return tensor


def is_extra_state_key(name: object) -> bool:
    """Return whether a state dict's key names a module's extra state, which may be any object."""
    return isinstance(name, str) and "_extra_state" in name


def to_tree(source: Any, label: str, *, values: bool = True, live_extras: bool = False) -> Any:
    """With `live_extras`, extra state that is no tensor is not converted or copied."""
    walker = TreeWalker(label)

    def convert(node: Any, key: Any, depth: int) -> Any:
        if tensor := to_tensor(node, values=values):
            return tensor
        if is_extra_state_key(key):
            return node if live_extras else convert_extra(node, depth)
        if isinstance(node, ArrayMapping):
            return {**node.tensors, **getattr(node, "extras", {})}
        if isinstance(node, Mapping):
            walker.check_limits(depth, len(node))
            return {key: convert(child, key, depth + 1) for key, child in node.items()}
        if type(node) in (list, tuple):
            walker.check_limits(depth, len(node))
            return type(node)(convert(child, None, depth + 1) for child in node)
        if is_model_or_state_dict(node):
            return convert(get_state_dict(node, values=values), None, depth + 1)
        return node

    def convert_extra(node: Any, depth: int) -> Any:
        """Convert only what can be converted back to the same type."""
        walker.check_limits(depth, 1)
        if type(node) in (dict, OrderedDict):
            return type(node)((key, convert_extra(child, depth + 1)) for key, child in node.items())
        if type(node) in (list, tuple):
            return type(node)(convert_extra(child, depth + 1) for child in node)
        return node if isinstance(node, np.ndarray | np.generic) else to_tensor(node, values=values) or node

    return convert(source, None, 0)
