"""Classifies what a checkpoint contains besides weights: training state, scores and checksums.

A name only selects the nodes to examine. Their structure or their format decides.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from averager.dtypes import INTEGER_ITEMSIZES
from averager.formats import registry
from averager.formats.protocol import SidecarFile
from averager.formats.words import (
    BEST,
    CONFIG,
    EPOCH_KEYS,
    MAIN_KEYS,
    OPTIMIZER,
    STEP_KEYS,
    get_word_stems,
    is_training_state_name,
    make_word_set,
    normalize_key,
    split_words,
)
from averager.metrics.names import UNNAMED_METRIC, get_direction, get_split, is_metric
from averager.state_dicts.model_config import to_hashable
from averager.state_dicts.names import has_parameter_names, is_parameter_name, strip_wrapper_prefixes
from averager.tensors.lazy import Tensor
from averager.tensors.tree import OpaqueObject, TreeWalker, format_key_path, get_children, to_builtin_value

# Fields and tensor names that only the serialization formats of optimizers, schedulers and scalers have.
_FORMAT_FIELDS = ("param_groups", "base_lrs", "_growth_tracker", "LR_Scheduler", "master_weights")
_ACCUMULATOR_NAME = re.compile(r"[_/](moment\d?|velocity|beta\d_pow_acc)_\d+$")
_FORMAT_SLOT = re.compile(
    r"\b((max_)?exp_avg\w*|momentum_buffer|square_avg|sum_of_squares|v_row|v_col|fp32_param|param_groups"
    r"|distributed\.dp_group\w*)\b"
)
# Names of optimizer slots that a module may have too.
_SLOT_WORDS = make_word_set(
    "state states mu nu m v moment moments momentum velocity trace master vars slots ema"
)
_UNNAMED_OPTIMIZER_FIELDS = ("mu", "nu", "trace", "sum_of_squares", "v_row", "inner_state")
OPTIMIZER_PREFIX = re.compile(r"(chained_\d+\.)?(optim|optimizers?(_\d+)?|opt_state)[./]")
_COUNTER_NAME = re.compile(r"(^|[._/])(steps?|count|t|iter(ation)?s?)$")
_PROGRESS_WORDS = make_word_set(
    "epoch step index idx position pos ptr offset cursor seed generator yielded scale"
)
_SETTING_FIELDS = ("mean", "mean_", "type", "_class_name", "_target_")

_HISTORY_WORDS = make_word_set("metrics history losses scores scalars meters results logs")
_LOSS_PARAMETERS = make_word_set("w weights vars sigma sigmas logvar temperature tau scale margin centers")
_METADATA_KEYS = {*STEP_KEYS, *EPOCH_KEYS, "lr", "learning_rate", "time", "elapsed", "grad_norm", "ema_decay"}
_HASH_WORDS = make_word_set("hash sha md crc checksum checksums digest sums")
_HASH_SUBJECTS = make_word_set("model weights state dict checkpoint ckpt file")


def is_training_state(name: object, node: Any, root: Any = None) -> bool:
    """Return whether `node`, stored under `name` in the tree `root`, is only needed to resume training."""
    return StateClassifier(root).is_training_state(name, node)


class StateClassifier:
    """Recognises the training state in one tree. The tree is indexed only if a node needs it."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def is_training_state(self, name: object, node: Any) -> bool:
        name = name if isinstance(name, str) else ""
        if isinstance(node, Tensor):
            return self._is_state_tensor(name, node)
        if isinstance(node, str | int | float):
            return False  # such as "optimizer": "adam"
        if isinstance(node, OpaqueObject) and node.is_model:
            return False
        if _has_state_format(node):
            return True
        children, is_state_name = get_children(node) or {}, is_training_state_name(name)
        is_optimizer_name = bool(get_word_stems(normalize_key(name)) & OPTIMIZER)
        if is_state_name and not is_optimizer_name:
            return not _is_model_component(node, children)
        if is_optimizer_name or any(field in children for field in _UNNAMED_OPTIMIZER_FIELDS):
            return self._is_optimizer(name, node, is_named=is_optimizer_name or "inner_state" in children)
        return False

    def _is_state_tensor(self, name: str, tensor: Tensor) -> bool:
        """Classify a tensor of a flat checkpoint, in which an optimizer's tensors share a prefix."""
        if (prefix := OPTIMIZER_PREFIX.match(name)) is None:
            return tensor.dtype in INTEGER_ITEMSIZES and "." not in name and "rng" in get_word_stems(name)
        has_counter = prefix[0] in self._prefixes_with_counter
        return _is_counter(name, tensor) or self._is_slot(name, tensor, has_counter, {id(tensor)})

    def _is_optimizer(self, name: str, node: Any, *, is_named: bool) -> bool:
        leaves = _collect_leaves(node)
        tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
        if not tensors:
            return is_training_state_name(name) or (is_named and _create_walker().contains_tensors(node))
        has_counter = any(_is_counter(path, leaf) for path, leaf in leaves.items())
        floats = {path: tensor for path, tensor in tensors.items() if tensor.dtype not in INTEGER_ITEMSIZES}
        arrays = {path: t for path, t in floats.items() if t.size > 1 or is_parameter_name(path)}
        own_ids = set(map(id, tensors.values()))
        if not is_named:
            mirrored = [path for path in arrays if self._rate_mirroring(path, arrays[path], own_ids)]
            return 2 * len(mirrored) > len(arrays) and (has_counter or "trace" in (get_children(node) or {}))
        slots = {p for p in floats if self._is_slot(f"{name}.{p}", floats[p], has_counter, own_ids)}
        if has_parameter_names(arrays.keys() - slots):
            return False  # a learned optimizer
        contains_optimizer = any(map(_has_state_format, leaves.values()))
        return contains_optimizer or bool(slots) or not floats or (has_counter and not arrays)

    def _is_slot(self, path: str, tensor: Tensor, has_counter: bool, own_ids: set[int]) -> bool:
        """A slot needs two of: a parameter that it mirrors, a slot's name, and a step count beside it."""
        if _FORMAT_SLOT.search(path):
            return True
        has_slot_word = bool(get_word_stems(path) & _SLOT_WORDS)
        if not has_slot_word and not has_counter:
            return False
        mirroring = self._rate_mirroring(path, tensor, own_ids)
        if is_parameter_name(path):
            return mirroring + has_slot_word + has_counter >= 3
        is_indexed = any(map(str.isdecimal, re.split("[./]", path)))
        mirrors_shape = is_indexed and (tensor.size == 1 or self._has_shape(tensor, own_ids))
        return mirroring == 2 or mirrors_shape or (has_slot_word and has_counter)

    def _rate_mirroring(self, path: str, tensor: Tensor, own_ids: set[int]) -> int:
        """Return 2 if `path` contains the whole name of a parameter of this shape, 1 for its end, else 0."""
        components = strip_wrapper_prefixes(path).split(".")
        spans = range(len(components))
        names = (".".join(components[start : end + 1]) for start in spans for end in spans[start:])
        entries = (entry for name in names for entry in self._name_index.get((name, tensor.shape), ()))
        return next((rating for rating, tensor_id in sorted(entries)[::-1] if tensor_id not in own_ids), 0)

    def _has_shape(self, tensor: Tensor, own_ids: set[int]) -> bool:
        return any(other.shape == tensor.shape and id(other) not in own_ids for _, other in self._tensors)

    @cached_property
    def _tensors(self) -> list[tuple[list[str], Tensor]]:
        """Every tensor outside a serialized optimizer, with the components of its path."""
        tensors = []
        for key, leaf in _create_walker().iter_leaves(self._root, lambda _, node: _has_state_format(node)):
            if isinstance(leaf, Tensor):
                first = registry.strip_suffix(format_key_path(key[:1])) if len(key) > 1 else key[0]
                path = strip_wrapper_prefixes(format_key_path((first, *key[1:]), "."))
                tensors.append((path.split("."), leaf))
        return tensors

    @cached_property
    def _name_index(self) -> dict[tuple[str, tuple[int, ...]], list[tuple[int, int]]]:
        """For each name suffix and shape, the ratings and IDs of the tensors that have it."""
        index: dict[tuple[str, tuple[int, ...]], list[tuple[int, int]]] = {}
        for components, tensor in self._tensors:
            model_depths = [depth + 1 for depth, name in enumerate(components[:-1]) if name in MAIN_KEYS]
            for start in range(len(components)):
                is_whole = start == 0 or start in model_depths
                if is_whole or start < len(components) - 1:
                    suffix = ".".join(components[start:])
                    index.setdefault((suffix, tensor.shape), []).append((1 + is_whole, id(tensor)))
        return index

    @cached_property
    def _prefixes_with_counter(self) -> set[str]:
        return {
            prefix[0]
            for key, leaf in _create_walker().iter_leaves(self._root)
            if isinstance(key[-1], str)
            and (prefix := OPTIMIZER_PREFIX.match(key[-1]))
            and _is_counter(key[-1], leaf)
        }


def _create_walker() -> TreeWalker:
    return TreeWalker("the checkpoint")


def _has_state_format(node: Any) -> bool:
    """Return whether the backend, or a field of a serialization format, identifies `node` as state."""
    if isinstance(node, OpaqueObject) and (node.is_training_state or node.is_model):
        return node.is_training_state
    if isinstance(node, list | tuple) or not (children := get_children(node)):
        return False
    if any(field in children for field in _FORMAT_FIELDS) and "model" not in children:
        return not isinstance(children.get("master_weights"), Tensor)
    names = list(children)
    if _ACCUMULATOR_NAME.search(str(names[0])):
        return True
    return "param_groups." in str(names[-1]) and not has_parameter_names(list(map(str, names)))


def _collect_leaves(node: Any) -> dict[str, Any]:
    """Return the leaves by dotted path. A serialized optimizer is one leaf."""
    optimizers = {}

    def skip_optimizer(key: tuple[Any, ...], child: Any) -> bool:
        if is_optimizer := _has_state_format(child):
            optimizers[key] = child
        return is_optimizer

    leaves = dict(_create_walker().iter_leaves(node, skip_optimizer)) | optimizers
    return {format_key_path(key, "."): leaf for key, leaf in leaves.items()}


def _iter_floats(node: Any) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in _collect_leaves(node).items():
        if isinstance(leaf, Tensor) and leaf.dtype not in INTEGER_ITEMSIZES:
            yield path, leaf


def _is_counter(path: str, leaf: Any) -> bool:
    if not isinstance(leaf, Tensor):
        return isinstance(leaf, int) and _COUNTER_NAME.search(path) is not None
    is_unnamed = leaf.dtype in INTEGER_ITEMSIZES and path[-1:].isdecimal()  # a field of a tuple
    return leaf.size == 1 and (is_unnamed or _COUNTER_NAME.search(path) is not None)


def _is_model_component(node: Any, children: Mapping[Any, Any]) -> bool:
    """Return whether a node named like a sampler or scaler is a learned one, statistics or a setting."""
    floats = dict(_iter_floats(node))
    if has_parameter_names(floats) or any(field in children for field in _SETTING_FIELDS):
        return True
    # Nested scalars are a callback's scores, and the items of a list are stored samples.
    may_be_learned = any(
        path in children or (tensor.size > 1 and not path.rpartition(".")[2].isdecimal())
        for path, tensor in floats.items()
    )
    tracks_progress = any(get_word_stems(str(name)) & _PROGRESS_WORDS for name in children.keys() - floats)
    return may_be_learned and not tracks_progress and not isinstance(node, list | tuple)


def is_callback_key(key: tuple[Any, ...]) -> bool:
    """Return whether `key` is in a trainer's callbacks, which are training state apart from weights."""
    return any(isinstance(name, str) and "callbacks" in name and is_training_state_name(name) for name in key)


def is_metadata_container(name: object, node: Any) -> bool:
    """Return whether the tensors in `node` are settings or a history of scores."""
    if not isinstance(name, str):
        return False
    words = get_word_stems(name)
    is_history = bool(words & _HISTORY_WORDS) or _is_unambiguous_score(name)
    if not is_history and not words & (CONFIG - {"param"}):
        return False
    leaves = _collect_leaves(node)
    tensors = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Tensor)}
    if has_parameter_names(tensors) or any(len(tensor.shape) > 1 for tensor in tensors.values()):
        return False
    if not is_history:  # a configuration has plain values too, unlike a module of learned hyperparameters
        return len(tensors) < len(leaves) or (isinstance(node, OpaqueObject) and not _is_mapping(node))
    return normalize_key(name) != "loss" or not any(get_word_stems(p) & _LOSS_PARAMETERS for p in tensors)


def _is_mapping(node: OpaqueObject) -> bool:
    return node.is_model or to_builtin_value(node) is get_children(node)


def is_metadata_tensor(name: object, node: Any) -> bool:
    """Return whether `node` is a step, an epoch or scores that were saved as a tensor."""
    if not isinstance(node, Tensor) or not isinstance(name, str) or "." in name or len(node.shape) > 1:
        return False
    if node.size != 1:
        is_per_class = bool(get_word_stems(name) & {"per", "class"})
        return (is_per_class or _is_unambiguous_score(name)) and is_metric(name) and _ends_in_metric(name)
    if normalize_key(name) in _METADATA_KEYS:
        return True
    return is_metric(name) and (_is_unambiguous_score(name) or _ends_in_metric(name))


def _ends_in_metric(name: str) -> bool:
    last_word = split_words(name)[-1]
    return get_direction(last_word) is not None or last_word in UNNAMED_METRIC


def _is_unambiguous_score(name: str) -> bool:
    words = get_word_stems(name)
    if words and words <= UNNAMED_METRIC | {"loss", "losses"}:
        return True
    if words & BEST:  # keep_best and best_of are settings
        is_setting = split_words(name)[0] not in BEST or bool(words & (_HASH_SUBJECTS | {"params", "of"}))
        return is_metric(name) or not is_setting
    return is_metric(name) and bool(get_split(name)) and bool(get_direction(name) or words & UNNAMED_METRIC)


def may_be_score(name: object, node: Any) -> bool:
    """Return whether `node` is numbers under a metric's name. `precision` or `iou` may still be a setting."""
    if not isinstance(name, str) or "." in name or not (is_metric(name) or get_word_stems(name) & BEST):
        return False
    if isinstance(node, Tensor):
        return is_metadata_tensor(name, node)
    value = to_builtin_value(node)
    if isinstance(value, dict | list):
        items = [to_builtin_value(item) for item in (value.values() if isinstance(value, dict) else value)]
        if get_word_stems(name) & UNNAMED_METRIC:  # unless it lists the metrics to compute
            return not items or not all(isinstance(item, str) for item in items)
        return all(isinstance(item, float | Tensor) for item in items)
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_score(name: object, node: Any, other_values: Sequence[Any]) -> bool:
    """Return whether `node` is a score. A setting equals the other inputs' values, `other_values`."""
    if isinstance(name, str) and name.endswith(".json"):
        return bool(get_word_stems(name) & {"results", "metrics", "scores"})
    if not may_be_score(name, node):
        return False
    if isinstance(node, Tensor) or _is_unambiguous_score(str(name)):
        return True
    value = to_hashable(to_builtin_value(node))
    return any(other != value for other in other_values) if other_values else not isinstance(value, int)


def is_checksum(name: object, node: Any) -> bool:
    """Return whether `node` is a checksum of the weights, which would be wrong for the average."""
    if not isinstance(name, str) or not get_word_stems(name) & _HASH_WORDS:
        return False
    if isinstance(node, str):
        return get_word_stems(name) <= _HASH_WORDS | _HASH_SUBJECTS
    return isinstance(node, SidecarFile) and "hash" not in get_word_stems(name)


def remove_stale_metadata(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return a file's header without the scores and checksums that only describe that file."""
    return {name: text for name, text in header.items() if not _is_stale_header_field(name, str(text))}


def _is_stale_header_field(name: str, text: str) -> bool:
    if get_word_stems(name) & _HASH_WORDS:
        return not get_word_stems(name) & {"commit", "git"}
    try:
        float(text)
    except ValueError:
        return _is_unambiguous_score(name) and text.startswith(("{", "["))
    return _is_unambiguous_score(name) or (is_metric(name) and _ends_in_metric(name) and not text.isdigit())
