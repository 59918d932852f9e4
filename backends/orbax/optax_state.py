"""Nests the arrays of an Orbax checkpoint, and marks the state of Optax transformations by its structure."""

from collections.abc import Mapping
from typing import Any

from averager.dtypes import INTEGER_ITEMSIZES
from averager.formats.words import OPTIMIZER, get_word_stems, make_word_set, split_words
from averager.tensors.lazy import Tensor
from averager.tensors.tree import KeyPath

from ..state import OptimizerState

type _Arrays = Mapping[KeyPath, Tensor]

_WEIGHT_KEYS = make_word_set("params model target")
# Optax's names for the arrays of a transformation, and for the state of one that another wraps.
_SLOTS = make_word_set(
    "mu nu nu_max trace sum_of_squares v v_row v_col e_g e_x ema m n exp_avg exp_avg_sq x0 grad_sum"
)
_SLOTS_WITHOUT_COUNTER = ({"trace"}, {"sum_of_squares"}, {"e_g", "e_x"}, {"nu"}, {"mu", "nu"})
_INNER_STATES = make_word_set("inner_state inner_states inner_opt_state base_optimizer_state fast_state")
_FLAX_STATES = ("param_states", "dynamic_scale", "loss_scale")


def build_tree(tensors: _Arrays) -> dict[str, Any]:
    """Return nested dicts, in which the state of each optimizer is one `OptimizerState`."""
    return _build_branch(tensors, tensors, 0, is_classified=False)


def _build_branch(
    tensors: _Arrays, all_arrays: _Arrays, depth: int, *, is_classified: bool
) -> dict[str, Any]:
    branches: dict[str, dict[KeyPath, Tensor]] = {}
    for key, tensor in tensors.items():
        branches.setdefault(key[depth], {})[key] = tensor
    tree: dict[str, Any] = {}
    for name, arrays in branches.items():
        first_key = next(iter(arrays))
        if len(arrays) == 1 and len(first_key) == depth + 1:
            tree[name] = arrays[first_key]
            continue
        is_state = not is_classified and _is_optimizer_state(first_key[: depth + 1], arrays, all_arrays)
        # Flax keeps the weights of every module, whatever its name, below "params".
        is_settled = is_classified or is_state or name == "params"
        branch = _build_branch(arrays, all_arrays, depth + 1, is_classified=is_settled)
        tree[name] = OptimizerState(branch) if is_state else branch
    return tree


def _is_optimizer_state(key: KeyPath, arrays: _Arrays, all_arrays: _Arrays) -> bool:
    """A name alone never decides: the arrays must mirror weights elsewhere, or have a step counter."""
    name, inside = key[-1], {path[len(key) :]: tensor for path, tensor in arrays.items()}
    children, fields = {path[0] for path in inside}, {field for path in inside for field in path}
    if children & _WEIGHT_KEYS:
        return False
    slots = {path[0] for path, tensor in inside.items() if tensor.shape}
    counters = {
        path for path, tensor in inside.items() if not tensor.shape and tensor.dtype in INTEGER_ITEMSIZES
    }
    if name in _FLAX_STATES or get_word_stems(name) & OPTIMIZER:
        is_named_state = name in _FLAX_STATES or split_words(name)[-1] in ("state", "states")
        has_optax_fields = is_named_state or bool(fields & (_SLOTS | _INNER_STATES | {"opt_state"}))
        if has_optax_fields and counters:
            return True
        is_candidate = has_optax_fields or bool(counters)
    elif any(path[0] == "count" for path in counters):
        is_candidate = bool(children & {*_INNER_STATES, "hyperparams"}) or (bool(slots) and slots <= _SLOTS)
    elif children & _INNER_STATES:
        is_candidate = bool(counters or fields & _SLOTS)
    else:
        is_candidate = name.isdecimal() and slots in _SLOTS_WITHOUT_COUNTER  # an element of a chain
    return is_candidate and _mirrors_other_arrays(arrays, all_arrays)


def _mirrors_other_arrays(arrays: _Arrays, all_arrays: _Arrays) -> bool:
    """Return whether each array has the shape of one elsewhere, or is a factored moment."""
    shapes = {tensor.shape for key, tensor in all_arrays.items() if key not in arrays}
    unmatched = (key for key, tensor in arrays.items() if tensor.size > 1 and tensor.shape not in shapes)
    return all({"v_row", "v_col"} & set(key) for key in unmatched)
