"""Determines which state dict of a checkpoint is the model, and which are EMAs of another."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from averager.dtypes import INTEGER_ITEMSIZES
from averager.formats.words import AVERAGE, BEST, MAIN_KEYS, get_word_stems, normalize_key
from averager.state_dicts import matching
from averager.state_dicts.matching import EMA_WORDS, NamePairs, have_same_shapes, match_tensor_names
from averager.state_dicts.names import Tensors, get_name_prefix, has_parameter_names, is_variance
from averager.tensors.tree import KeyPath, format_key_path

type _ByKey = Mapping[KeyPath, Tensors]

# A key's rank is its index in MAIN_KEYS, or one of these. A lower rank is stronger evidence of the model.
_HINTED_RANK, _UNKNOWN_RANK = len(MAIN_KEYS), len(MAIN_KEYS) + 1
_CERTAIN_RANK = MAIN_KEYS.index("model")  # "weights" or "params" may belong to a loss
_BACKUP = "backup"  # where an EMA stores the raw weights while it is swapped in
_EMA_SUBSTRING = re.compile("ema|EMA|shadow")  # much faster than splitting every name into words


class EmaMapping(NamedTuple):
    """A second weight variant of the state dict at `base`, whose tensors can replace that one's."""

    base: KeyPath
    key: KeyPath  # equals `base` if one state dict contains both variants
    links: NamePairs | None  # None if the names are identical; empty if they could not be matched

    @property
    def is_matched(self) -> bool:
        return self.links != {}


def is_ema_key(key: KeyPath) -> bool:
    words = _get_key_words(key)
    return bool(words & EMA_WORDS) and _BACKUP not in words


def is_loss_key(key: KeyPath) -> bool:
    return bool(_get_key_words(key) & {"criterion", "loss"})


def is_model_key(key: KeyPath) -> bool:
    return bool(key) and _rank_component(key[-1]) <= _HINTED_RANK


def is_snapshot_key(key: KeyPath) -> bool:
    """Return whether `key` suggests the model at another step, or an average of it."""
    return bool(_get_key_words(key) & (AVERAGE | BEST | {_BACKUP}))


def is_state_dict_key(name: object) -> bool:
    """Return whether `name` is a conventional key of a whole state dict."""
    return _rank_component(name) < _HINTED_RANK or (isinstance(name, str) and is_ema_key((name,)))


def _get_key_words(key: KeyPath) -> frozenset[str]:
    return get_word_stems(format_key_path(key))


def _rank_component(component: object) -> int:
    name = normalize_key(component)
    if name in MAIN_KEYS:
        return MAIN_KEYS.index(name)
    return _HINTED_RANK if get_word_stems(name) & {"model", "state", "net"} else _UNKNOWN_RANK


def find_main_candidates(keys: Sequence[KeyPath], by_key: _ByKey) -> list[KeyPath]:
    """Return the keys that most likely contain the model: several, if nothing distinguishes them."""
    likely = [key for key in keys if _may_be_model(key, by_key[key])]
    ranks = {key: min(map(_rank_component, key), default=_UNKNOWN_RANK) for key in likely or keys}
    best_rank = min(ranks.values(), default=_UNKNOWN_RANK)
    candidates = [key for key, rank in ranks.items() if rank == best_rank]
    if best_rank >= _HINTED_RANK:
        return candidates
    depth = min(map(len, candidates))
    return [key for key in candidates if len(key) == depth]


def _may_be_model(key: KeyPath, tensors: Tensors) -> bool:
    if key and _rank_component(key[-1]) <= _CERTAIN_RANK:
        return True
    return has_parameter_names(tensors) and not is_loss_key(key) and not _get_key_words(key) & BEST


def find_ema_mappings(keys: Sequence[KeyPath], by_key: _ByKey) -> Iterator[EmaMapping]:
    raw_keys = [key for key in keys if not is_ema_key(key)]
    main_keys = find_main_candidates(raw_keys, by_key)
    bases = [key for key in raw_keys if key in main_keys or has_parameter_names(by_key[key])]
    for key in filter(is_ema_key, keys):
        if shared := _find_shared_ema(key, raw_keys, by_key):
            yield from shared
            continue
        matched = [mapping for base in bases if (mapping := create_ema_mapping(base, key, by_key)).is_matched]
        same_name = [mapping for mapping in matched if _get_key_words(mapping.base) <= _get_key_words(key)]
        best = same_name or [mapping for mapping in matched if mapping.base in main_keys] or matched
        if best:
            yield best[0] if len(best) == 1 else EmaMapping(best[0].base, key, {})
        elif main_keys and _is_unmatched_ema(key, by_key[key], by_key[main_keys[0]]):
            yield EmaMapping(main_keys[0], key, {})
    for base in bases:
        yield from (EmaMapping(base, base, pairs) for pairs in _find_embedded_emas(by_key[base]))


def create_ema_mapping(base: KeyPath, key: KeyPath, by_key: _ByKey) -> EmaMapping:
    raw, ema = by_key[base], by_key[key]
    if raw.keys() == ema.keys() and matching.has_same_structure(raw, ema):
        return EmaMapping(base, key, None)
    if not _find_tensor_list(ema) or _find_tensor_list(raw):
        return EmaMapping(base, key, match_tensor_names(raw, ema, renaming="any").pairs)
    is_in_model_order = "." not in format_key_path(base)  # a separate file may be sorted by name
    return EmaMapping(base, key, _pair_by_position(raw, ema) if is_in_model_order else {})


def _find_shared_ema(key: KeyPath, bases: Sequence[KeyPath], by_key: _ByKey) -> list[EmaMapping]:
    """Match one EMA of several state dicts, which stores each of them under its key."""
    mappings, ema = [], by_key[key]
    for base in bases:
        raw = by_key[base]
        for prefix in (get_name_prefix(base[depth:]) for depth in range(len(base))):
            pairs = {name: prefix + name for name in raw if prefix + name in ema}
            if pairs and have_same_shapes(pairs, raw, ema):
                mappings.append(EmaMapping(base, key, matching.add_tied_names(pairs, raw)))
                break
    words = _get_key_words(key)
    mappings = [mapping for mapping in mappings if _get_key_words(mapping.base[:1]) <= words] or mappings
    names = [name for mapping in mappings for name in set((mapping.links or {}).values())]
    return mappings if len(mappings) > 1 and len(set(names)) == len(names) else []


def _is_unmatched_ema(key: KeyPath, tensors: Tensors, model: Tensors) -> bool:
    """Distinguish an EMA with unknown names from a module that is only named like one."""
    if _find_tensor_list(tensors):
        return True
    if has_parameter_names(tensors) and not is_model_key(key):
        return False
    shapes, model_shapes = (
        Counter(tensor.shape for tensor in state_dict.values() if tensor.size > 1)
        for state_dict in (tensors, model)
    )
    return shapes <= model_shapes and 2 * shapes.total() > model_shapes.total()


def _find_embedded_emas(tensors: Tensors) -> Iterator[NamePairs]:
    """Yield each EMA that a state dict contains of its other tensors, as under *_ema or model_ema.*."""
    suffixed = {name[: -len("_ema")]: name for name in tensors if name.endswith(("_ema", ".ema"))}
    suffixed = {name: ema_name for name, ema_name in suffixed.items() if name in tensors}
    if 3 * len(suffixed) > len(tensors) and have_same_shapes(suffixed, tensors, tensors):
        yield suffixed  # it covers more than half of the other tensors
    groups: dict[str, list[str]] = {}
    for name in tensors:
        if _EMA_SUBSTRING.search(name) and (prefix := _get_ema_prefix(name)):
            groups.setdefault(prefix, []).append(name)
    if not 0 < len(groups) <= matching.MAX_PREFIX_CANDIDATES:
        return
    ema_names = {name for names in groups.values() for name in names}
    raw = {name: tensor for name, tensor in tensors.items() if name not in ema_names}
    for prefix, names in groups.items():
        ema = {name.removeprefix(prefix): tensors[name] for name in names}
        pairs = match_tensor_names(raw, ema, renaming="any").pairs or _pair_by_position(raw, ema)
        # A module that is only named "ema" has tensors without a counterpart.
        if pairs and {name for name, tensor in ema.items() if tensor.size > 1} <= set(pairs.values()):
            yield {name: prefix + ema_name for name, ema_name in pairs.items()}


def _get_ema_prefix(name: str) -> str:
    if name.startswith("ema_") and "." not in name:
        return "ema_"
    return next((prefix for prefix in matching.iter_prefixes(name) if get_word_stems(prefix) & EMA_WORDS), "")


def _find_tensor_list(tensors: Tensors) -> list[str]:
    """Return the names of a list of tensors, if the state dict has at most scalars and other lists too."""
    lists: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        parent, _, index = name.rpartition(".")
        if index.isdecimal() and len(index) < 30:
            lists.setdefault(parent, []).append(name)
        elif tensor.size > 1:
            return []
    if len(lists) > 1:
        lists = {parent: names for parent, names in lists.items() if get_word_stems(parent) & EMA_WORDS}
    if len(lists) != 1:
        return []
    (names,) = lists.values()
    by_index = {int(name.rpartition(".")[2]): name for name in names}
    is_sequence = by_index.keys() == set(range(len(names)))  # other numbers are object IDs, in saved order
    return [by_index[index] for index in range(len(names))] if is_sequence else names


def _pair_by_position(raw: Tensors, ema: Tensors) -> NamePairs:
    """Match a list in parameter order. It may omit parameters, if the shapes determine which."""
    ema_names = _find_tensor_list(ema)
    if not ema_names:
        return {}
    first_names = {raw[name].identity: name for name in reversed(list(raw))}
    parameters = [
        name
        for name, tensor in raw.items()
        if first_names[tensor.identity] == name
        and not (tensor.dtype in INTEGER_ITEMSIZES or name.endswith("_mean") or is_variance(name))
    ]
    for names in (list(raw), parameters):
        pairs = _pair_in_order(names, raw, ema_names, ema)
        if pairs and pairs == _pair_in_order(names[::-1], raw, ema_names[::-1], ema):
            return matching.add_tied_names(pairs, raw)
    return {}


def _pair_in_order(names: list[str], raw: Tensors, ema_names: list[str], ema: Tensors) -> NamePairs:
    remaining, pairs = iter(names), {}
    for ema_name in ema_names:
        name = next((name for name in remaining if raw[name].shape == ema[ema_name].shape), None)
        if name is None:
            return {}
        pairs[name] = ema_name
    return pairs
