"""The tensors of a model, a state dict or a dict of these, under flat names.

As in an `Average`, the main state dict keeps its names, and the others are prefixed with their keys.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from averager.api import Average
from averager.dtypes import COMPLEX_COMPONENT_DTYPES, FLOAT_FORMATS
from averager.engine.job import Job
from averager.errors import FormatError, OptionError
from averager.formats import memory
from averager.formats.memory import is_extra_state_key
from averager.formats.protocol import Document
from averager.records import Plan, UsedEntry
from averager.state_dicts.buffers import find_binary_masks, find_mask_candidates
from averager.state_dicts.builder import FlatStateDict
from averager.state_dicts.classification import StateClassifier
from averager.state_dicts.extraction import find_state_dicts
from averager.tensors.lazy import InMemoryTensor, Tensor, TensorSpec, require_readable
from averager.tensors.tree import KeyPath, TreeWalker, format_key_path, get_children


@dataclass
class ModelState:
    tree: Any
    tensors: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)  # modules' extra state that is no tensor
    auxiliary_tensor_names: Collection[str] = ()  # those outside the main state dict
    # The entries of `tree` that belong to no model.
    training_state_keys: list[KeyPath] = field(default_factory=list)
    plain_value_keys: list[KeyPath] = field(default_factory=list)


def get_dtype_kind(dtype: str) -> str:
    if dtype in FLOAT_FORMATS:
        return "float"
    return "complex" if dtype in COMPLEX_COMPONENT_DTYPES else "integer"


def read_model_state(source: Any, label: str) -> ModelState:
    """Tensors on the CPU share the memory of `source`, and extra state is not copied."""
    state = flatten_tree(memory.to_tree(source, label, live_extras=True), label)
    for name, tensor in state.tensors.items():
        require_readable(tensor, name, label)
    return state


def flatten_tree(tree: Any, label: str) -> ModelState:
    if get_children(tree) is None:
        raise OptionError(
            f"Expected a model, a state dict or a dict of these in {label}, but got {type(tree).__name__}.",
            code="invalid_model",
        )
    state = ModelState(tree)
    classifier = StateClassifier(tree)
    if not classifier.is_training_state(None, tree):
        _collect_entries(tree, (), state, classifier, label)
    if not state.tensors:
        raise FormatError(f"Found no model weights in {label}.", code="no_weights")
    if prefix := find_main_prefix(tree, label):
        shortened = {name.removeprefix(prefix): tensor for name, tensor in state.tensors.items()}
        if len(shortened) == len(state.tensors):
            state.auxiliary_tensor_names = {name for name in state.tensors if not name.startswith(prefix)}
            state.tensors = shortened
            state.extras = {name.removeprefix(prefix): value for name, value in state.extras.items()}
    return state


def find_main_prefix(tree: Any, label: str) -> str:
    """Return the prefix of the main state dict's names; empty if `tree` is flat or has no main one."""
    children = get_children(tree) or {}
    if all(isinstance(child, Tensor) or is_extra_state_key(key) for key, child in children.items()):
        return ""
    key_path = find_state_dicts(tree, label).primary
    return format_key_path(key_path, ".") + "." if key_path else ""


def _collect_entries(
    node: Any, key_path: KeyPath, state: ModelState, classifier: StateClassifier, label: str
) -> None:
    prefix = "".join(f"{key}." for key in key_path)
    for key, child in (get_children(node) or {}).items():
        name = f"{prefix}{key}"
        if name in state.tensors:
            raise FormatError(
                f"Two tensors in {label} have the dotted name {name!r}. Rename one.",
                code="duplicate_tensor_name",
                tensor=name,
            )
        if isinstance(child, Tensor):
            state.tensors[name] = child
        elif is_extra_state_key(key):
            state.extras[name] = child
        elif classifier.is_training_state(key, child):
            state.training_state_keys.append((*key_path, key))
        elif get_children(child) == {} or TreeWalker(label).contains_tensors(child):
            _collect_entries(child, (*key_path, key), state, classifier, label)
        else:
            state.plain_value_keys.append((*key_path, key))


def find_masks[T: Tensor](tensors: Mapping[str, T], read_values: Callable[[T], Tensor | None]) -> set[str]:
    """Return the binary masks among `tensors`. `read_values` returns None for a tensor that is none."""
    candidates = {name: read_values(tensors[name]) for name in find_mask_candidates(tensors, "")}
    if not candidates:
        return set()
    # Only floats are read, so an excluded candidate is presented as an integer tensor.
    readable = {
        name: values or TensorSpec("bool", tensors[name].shape, name) for name, values in candidates.items()
    }
    return find_binary_masks({**tensors, **readable})


def materialize_tensors(tensors: Mapping[str, Tensor], job: Job) -> dict[str, InMemoryTensor]:
    """Return contiguous tensors in memory. Those that already are, are not copied."""
    ready = {name: t for name, t in tensors.items() if isinstance(t, InMemoryTensor) and t.is_contiguous}
    if len(ready) < len(tensors):
        ready |= job.compute_tensors({name: tensor for name, tensor in tensors.items() if name not in ready})
    return {name: ready[name] for name in tensors}


def create_average(state_dict: FlatStateDict, used: UsedEntry, root: str = "") -> Average:
    contents = Document(None, None, []), state_dict
    return Average(Plan(root, None, None, [used], [], [], None), None, lambda: contents)
