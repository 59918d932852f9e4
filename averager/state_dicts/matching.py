"""Matches the tensor names of two state dicts of one model."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from averager.dtypes import COMPLEX_COMPONENT_DTYPES, INTEGER_ITEMSIZES
from averager.formats.words import EMA, get_word_stems, make_word_set
from averager.state_dicts.names import Tensors, index_by_stripped_name, strip_wrapper_prefixes
from averager.tensors.lazy import Tensor

type NamePairs = dict[str, str]  # from a name in the expected state dict to one in the actual state dict

EMA_WORDS = EMA | {"emas", "shadow"}
# Words of a prefix that identifies no particular module.
WRAPPER_WORDS = EMA_WORDS | make_word_set("model module net network online params parameters state dict")
MAX_PREFIX_CANDIDATES = 16
_MAX_PREFIX_DEPTH = 3
_SEPARATORS = str.maketrans("", "", "./_-")
_EMA_SLOT = re.compile(r"\.(ema|shadow)_param(eter)?s?$")  # of an EMA that is stored like an optimizer
_HEAD = re.compile(r"(lm_head|predictions\.decoder|shared)\.weight$")
_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|shared)\.weight$")


class NameMatch(NamedTuple):
    matched: NamePairs
    missing: list[str]  # expected names without a counterpart
    unexpected: list[str]  # actual names without a counterpart
    mismatched: NamePairs  # the names correspond, but the shape or the kind of dtype differs

    @property
    def pairs(self) -> NamePairs:
        return self.matched | self.mismatched


def match_tensor_names(
    expected: Tensors, actual: Tensors, *, renaming: Literal["wrappers", "prefix", "any"] = "wrappers"
) -> NameMatch:
    """Pair the names of two state dicts. It reads no values and never raises.

    Either state dict may omit the further names of a tied tensor.

    Args:
        expected: The state dict whose names are the keys of the result.
        actual: The state dict in which their counterparts are looked up.
        renaming: How names may differ. "wrappers" allows what wrappers such as DataParallel add.
            "prefix" also allows one leading component, as between a base model and a model with a head.
            "any" allows a prefix on both sides and removed dots, if most names and all shapes confirm it.
    """
    if renaming == "any":
        pairs = _pair_renamed(expected, actual)
    else:
        pairs = _pair_stripped(expected, actual, allow_prefix=renaming == "prefix")
    pairs = add_tied_names(pairs, expected)
    paired = set(pairs.values())
    if unexpected := [name for name in actual if name not in paired]:
        identities = {actual[name].identity for name in paired if actual[name].size}
        unexpected = [name for name in unexpected if actual[name].identity not in identities]
    missing = [name for name in expected if name not in pairs]
    if pairs and (tie := _pair_tied_head(expected, missing, actual, unexpected)):
        pairs |= tie
        missing = [name for name in missing if name not in tie]
        unexpected = [name for name in unexpected if name not in tie.values()]
    match = NameMatch({}, missing, unexpected, {})
    for name, counterpart in pairs.items():
        is_compatible = _get_signature(expected[name]) == _get_signature(actual[counterpart])
        (match.matched if is_compatible else match.mismatched)[name] = counterpart
    return match


def _pair_tied_head(
    expected: Tensors, missing: list[str], actual: Tensors, unexpected: list[str]
) -> NamePairs:
    """Pair the only unmatched matrices if one side stores a tied embedding as the head, and the other not."""
    first, second = (
        [name for name in names if len(tensors[name].shape) == 2 and name.endswith(".weight")]
        for tensors, names in ((expected, missing), (actual, unexpected))
    )
    if len(first) != 1 or len(second) != 1 or expected[first[0]].shape != actual[second[0]].shape:
        return {}
    names = first[0], second[0]
    is_tie = any(_HEAD.search(head) and _EMBEDDING.search(other) for head, other in (names, names[::-1]))
    return dict([names]) if is_tie else {}


def _get_signature(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype in INTEGER_ITEMSIZES, tensor.dtype in COMPLEX_COMPONENT_DTYPES


def add_tied_names(pairs: NamePairs, expected: Tensors) -> NamePairs:
    """Give every name of a tied tensor the counterpart of the name that has one."""
    if not pairs or len(pairs) == len(expected):
        return pairs
    counterparts = {expected[name].identity: pairs[name] for name in pairs if expected[name].size}
    identities = ((name, expected[name].identity) for name in expected)
    return {name: counterparts[identity] for name, identity in identities if identity in counterparts} | pairs


def has_same_structure(first: Tensors, second: Tensors) -> bool:
    """Return whether most names of the smaller state dict are in the other, all with the same shapes."""
    pairs = _pair_stripped(first, second)
    return 2 * len(pairs) >= min(len(first), len(second)) > 0 and have_same_shapes(pairs, first, second)


def have_same_shapes(pairs: NamePairs, expected: Tensors, actual: Tensors) -> bool:
    return all(expected[name].shape == actual[counterpart].shape for name, counterpart in pairs.items())


def _pair_stripped(expected: Tensors, actual: Tensors, *, allow_prefix: bool = False) -> NamePairs:
    identical = {name: name for name in expected if name in actual}
    if len(identical) == len(expected):
        return identical
    expected_names, actual_names = index_by_stripped_name(expected), index_by_stripped_name(actual)
    if allow_prefix and expected_names.keys().isdisjoint(actual_names):
        expected_names, actual_names = (
            _remove_first_component(expected_names, actual_names),
            _remove_first_component(actual_names, expected_names),
        )
    pairs = {name: actual_names[short] for short, name in expected_names.items() if short in actual_names}
    return pairs | identical


def _remove_first_component(index: NamePairs, other_index: NamePairs) -> NamePairs:
    """Remove the one leading component by which the keys of `index` differ from those of `other_index`."""
    components = {name.partition(".")[0] for name in index if name.partition(".")[2] in other_index}
    if len(components) != 1 or not any("." in name for name in other_index):
        return index
    prefix = f"{components.pop()}."
    return {short.removeprefix(prefix): name for short, name in index.items()}


def _pair_renamed(expected: Tensors, actual: Tensors) -> NamePairs:
    if has_same_structure(expected, actual):
        return _pair_stripped(expected, actual)
    # An EMA may store its parameters and its buffers in separate groups.
    grouped = [name for name in actual if is_tensor_group(name.partition(".")[0])]
    full_names = {name.partition(".")[2]: name for name in grouped}
    ungrouped = {short: actual[name] for short, name in full_names.items()}
    if len(full_names) == len(grouped) and has_same_structure(expected, ungrouped):
        return {name: full_names[short] for name, short in _pair_stripped(expected, ungrouped).items()}
    # An EMA wrapper may also contain the online model.
    ema_part = {name: actual[name] for name in actual if get_word_stems(name.partition(".")[0]) & EMA_WORDS}
    return _pair_by_prefix(expected, ema_part) or _pair_by_prefix(expected, actual)


def is_tensor_group(name: object) -> bool:
    return isinstance(name, str) and bool(get_word_stems(name) & {"params", "parameters", "buffers"})


def _pair_by_prefix(expected: Tensors, actual: Tensors) -> NamePairs:
    """The longest name proposes a prefix for each side, and most other names must confirm exactly one."""
    arrays = [name for name, tensor in actual.items() if tensor.size > 1]
    if not arrays:
        return {}
    anchor = max(arrays, key=len)
    candidates = [name for name, tensor in expected.items() if tensor.shape == actual[anchor].shape]
    for actual_prefix in iter_prefixes(anchor):
        prefixes = set(_iter_anchor_prefixes(candidates, anchor, actual_prefix))
        if len(prefixes) > MAX_PREFIX_CANDIDATES:
            return {}
        attempts = [_pair_under_prefixes(expected, prefix, actual, actual_prefix) for prefix in prefixes]
        if confirmed := [pairs for pairs in attempts if 2 * len(pairs) > len(arrays)]:
            return confirmed[0] if len(confirmed) == 1 else {}
    return {}


def _iter_anchor_prefixes(names: list[str], anchor: str, anchor_prefix: str) -> Iterator[str]:
    """Yield each prefix after which one of `names` equals `anchor` after `anchor_prefix`."""
    normalized_anchor = _normalize_name(anchor, anchor_prefix)
    for name in names:
        for prefix in iter_prefixes(name):
            if _normalize_name(name, prefix) != normalized_anchor:
                continue
            includes_layer = "." in name[len(prefix) :]  # "weight" alone would match any layer
            if includes_layer or get_word_stems(prefix + anchor_prefix) <= WRAPPER_WORDS:
                yield prefix


def iter_prefixes(name: str) -> Iterator[str]:
    yield (prefix := "")
    for component in name.split(".", _MAX_PREFIX_DEPTH)[:-1]:
        yield (prefix := f"{prefix}{component}.")


def _normalize_name(name: str, prefix: str) -> str:
    return strip_wrapper_prefixes(_EMA_SLOT.sub("", name[len(prefix) :])).translate(_SEPARATORS)


def _pair_under_prefixes(expected: Tensors, prefix: str, actual: Tensors, actual_prefix: str) -> NamePairs:
    index = {_normalize_name(name, actual_prefix): name for name in actual if name.startswith(actual_prefix)}
    normalized = ((name, _normalize_name(name, prefix)) for name in expected if name.startswith(prefix))
    pairs = {name: index[short] for name, short in normalized if short in index}
    is_injective = len(set(pairs.values())) == len(pairs)
    return pairs if is_injective and have_same_shapes(pairs, expected, actual) else {}
