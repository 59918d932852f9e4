"""Finds the state dicts in a checkpoint's tree, and assigns their roles."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from averager.dtypes import INTEGER_ITEMSIZES
from averager.errors import FormatError, SelectionError, Suggestion
from averager.formats.memory import is_extra_state_key
from averager.formats.protocol import SidecarFile
from averager.state_dicts import classification, model_config, roles
from averager.state_dicts.classification import StateClassifier, is_metadata_tensor
from averager.state_dicts.matching import has_same_structure, is_tensor_group
from averager.state_dicts.names import Tensors, get_name_prefix, has_parameter_names
from averager.state_dicts.roles import EmaMapping
from averager.tensors.lazy import Tensor
from averager.tensors.tree import (
    KeyPath,
    OpaqueObject,
    TreeWalker,
    format_key_path,
    get_children,
    to_builtin_value,
)

_COUNTER_SUFFIXES = ("n_averaged", "updates", "step", "steps")  # faster to test than the pattern
_COUNTER_NAME = re.compile(r"(.*\.)?(n_averaged|((ema|num|n|optimization|global)_)*(updates|steps?))")


class Conventions(NamedTuple):
    """What a trainer module knows about a checkpoint that its structure does not show."""

    # Roles, as keys into the tree. Each overrides what the key names suggest.
    raw: KeyPath | None = None
    ema: KeyPath | None = None
    main: KeyPath | None = None  # what the trainer's loader reads, if not the raw weights
    ema_in_place: bool = False  # the EMA has the model's names, and the raw weights are embedded in it
    running: KeyPath | None = None  # a running mean since the start of training, for `weights="interval"`
    required: tuple[str, ...] = ()  # globs of the keys (as a/b) or files that the trainer's loader needs
    loader: str | None = None  # Python code with {path}; "" if no single line loads the output


@dataclass
class StateDicts:
    """The state dicts of one checkpoint, and what must be known of it once its tree has been released."""

    label: str = ""
    by_key: dict[KeyPath, Tensors] = field(default_factory=dict)
    loose: set[KeyPath] = field(default_factory=set)  # containers of state dicts, and perhaps of tensors too
    raw: KeyPath | None = None
    ema: KeyPath | None = None
    requested: KeyPath | None = None  # by the option `key`
    main: KeyPath | None = None  # what a loader reads; None if there are several equal modules
    ema_mappings: list[EmaMapping] = field(default_factory=list)
    ema_in_place: bool = False
    ema_counters: dict[KeyPath, Tensor | int] = field(default_factory=dict)  # numbers of EMA updates
    state_keys: list[KeyPath] = field(default_factory=list)  # of the tensors outside every state dict
    sidecar_keys: list[KeyPath] = field(default_factory=list)
    score_candidates: dict[KeyPath, Any] = field(default_factory=dict)  # each is a score or a setting
    settings: dict[str, Any] = field(default_factory=dict)

    def apply_conventions(self, conventions: Conventions) -> None:
        self.ema_in_place = conventions.ema_in_place
        raw, ema = (key if key in self.by_key else None for key in (conventions.raw, conventions.ema))
        if raw is None and ema is None:
            return
        self.raw, self.ema = raw, ema
        self.main = ema if raw is None or (ema is not None and conventions.main == ema) else raw
        self.ema_mappings = [m for m in self.ema_mappings if not {m.base, m.key} & {raw, ema}]
        if raw is not None and ema is not None:
            base, other = (raw, ema) if self.main == raw else (ema, raw)
            self.ema_mappings.append(roles.create_ema_mapping(base, other, self.by_key))

    @property
    def has_raw_and_ema(self) -> bool:
        return bool(self.ema_mappings) and (self.raw is not None or self.ema is None)

    @property
    def has_complete_ema(self) -> bool:
        """Whether the EMA can be the default: it is the only one, is not embedded, and has every tensor."""
        if not self.has_raw_and_ema or self.is_swapped(self.main):
            return self.ema is not None
        for base in {mapping.base for mapping in self.ema_mappings} if self.main is None else [self.main]:
            mappings = self.get_ema_mappings(base)
            if len(mappings) != 1 or mappings[0].key == base:
                return False
            if mappings[0].links is not None and len(mappings[0].links) < len(self.by_key[base]):
                return False
        return True

    def is_swapped(self, key: KeyPath | None) -> bool:
        """Return whether the state dict at `key` is the EMA, and its mapping leads to the raw weights."""
        if key is None or key != self.ema:
            return False
        return self.ema_in_place if key == self.raw else self.raw is not None

    def get_ema_mappings(self, base: KeyPath | None) -> list[EmaMapping]:
        return [mapping for mapping in self.ema_mappings if mapping.base == base]

    def find_ema_pairs(self) -> list[EmaMapping]:
        """Return the mappings between raw weights and their one EMA. With `key`, only the selected."""
        requested, mappings = self.requested, self.ema_mappings if self.has_raw_and_ema else []
        if requested is None:
            mappings = [m for m in mappings if len(self.get_ema_mappings(m.base)) == 1]
        elif (*requested, "n_averaged") in self.ema_counters and self.main not in (None, requested):
            mappings = [
                roles.create_ema_mapping(self.main or (), requested, self.by_key)
            ]  # such as an SWA model
        else:
            mappings = [
                m
                for m in mappings
                if m.key != m.base and requested == (m.base if self.is_swapped(m.base) else m.key)
            ]
        return [mapping for mapping in mappings if mapping.is_matched]

    @property
    def primary(self) -> KeyPath | None:
        """The key of the state dict whose names the selected weights have."""
        if self.requested is None:
            return self.main
        return mapping.base if (mapping := self._find_requested_mapping()) else self.requested

    def _find_requested_mapping(self) -> EmaMapping | None:
        mappings = [mapping for mapping in self.ema_mappings if mapping.key == self.requested != mapping.base]
        return mappings[0] if len(mappings) == 1 and mappings[0].is_matched else None

    def get_substitute(self, key: KeyPath, ema: bool) -> EmaMapping | None:
        """Return the mapping whose tensors replace those at `key` in the requested weight variant."""
        if self.requested is not None:
            return self._find_requested_mapping() if key == self.primary else None
        mappings = self.get_ema_mappings(key)
        if not mappings or ema == self.is_swapped(key):
            return None
        keys = list(dict.fromkeys(format_key_path(mapping.key) for mapping in mappings))
        if len(mappings) > 1:
            raise SelectionError(
                f"{self.label} contains several EMAs: {', '.join(map(repr, keys))}.",
                code="ambiguous_ema",
                suggestions=[Suggestion(f"average {name!r}", key=name, ema=None) for name in keys],
                path=self.label,
                keys=keys,
            )
        if not mappings[0].is_matched:
            raise SelectionError(
                f"The tensors under {keys[0]!r} in {self.label} cannot be matched with the model's.",
                code="unmatched_ema",
                suggestions=[Suggestion("average them under their own names", key=keys[0], ema=None)],
                path=self.label,
                key=keys[0],
            )
        return mappings[0]

    def get_variant(self, key: KeyPath, ema: bool) -> Tensors:
        """Return the raw or EMA weights of `key`, under its names. An EMA may omit buffers."""
        tensors, mapping = self.by_key[key], self.get_substitute(key, ema)
        if mapping is None:
            return tensors
        substitutes, links = self.by_key[mapping.key], mapping.links
        if links is None:
            return substitutes
        return {name: substitutes[links[name]] if name in links else tensors[name] for name in tensors}

    def select_weights(self, ema: bool) -> Tensors:
        """Return a variant of the primary state dict or, without one, of every module under its key."""
        if (primary := self.primary) is not None:
            return self.get_variant(primary, ema)
        return self.flatten({key: self.get_variant(key, ema) for key in self.modules})

    @property
    def modules(self) -> list[KeyPath]:
        """The keys of the state dicts that may have been trained, without their EMAs and snapshots."""
        keys = [
            key
            for key, tensors in self.by_key.items()
            if not self.is_variant(key)
            and (
                has_parameter_names(tensors)
                or any(t.dtype not in INTEGER_ITEMSIZES for t in tensors.values())
            )
        ]
        return keys or list(self.by_key)

    @property
    def flat_keys(self) -> list[KeyPath]:
        """The keys of the state dicts that a flat output contains."""
        if (primary := self.primary) is None:
            return self.modules
        return [primary] if self.requested is not None else list(dict.fromkeys([primary, *self.modules]))

    def has_layers(self, key: KeyPath) -> bool:
        """Return whether the tensors at `key` are a module's, and not a prompt, statistics or other data."""
        return has_parameter_names(
            [n for n in self.by_key[key] if "." in n] if key in self.loose else self.by_key[key]
        )

    def is_variant(self, key: KeyPath) -> bool:
        """Return whether `key` is an EMA, or the primary state dict at another step or under a second key."""
        if any(mapping.key == key != mapping.base for mapping in self.ema_mappings):
            return True
        if roles.is_snapshot_key(key):
            return self.matches_primary(key)
        if (primary := self.primary) is None or key == primary or not roles.is_model_key(key):
            return False
        tensors, model = self.by_key[key], self.by_key[primary]
        return tensors.keys() == model.keys() and all(tensors[n].identity == model[n].identity for n in model)

    def matches_primary(self, key: KeyPath) -> bool:
        """Return whether another state dict, at `key`, has the names and shapes of the primary one."""
        if (primary := self.primary) is None or key == primary:
            return False
        return has_same_structure(self.by_key[key], self.by_key[primary])

    def flatten(self, parts: Mapping[KeyPath, Tensors], main: KeyPath | None = None) -> dict[str, Tensor]:
        """Merge state dicts into one. `main` keeps its names, and the others get their keys as prefixes."""
        tensors = {} if main is None else dict(parts[main])
        for key in (key for key in parts if key != main):
            prefix = get_name_prefix(key)
            for name, tensor in parts[key].items():
                if tensors.setdefault(prefix + name, tensor).identity != tensor.identity:
                    raise FormatError(
                        f"Two state dicts in {self.label} give the name {prefix + name!r} to different "
                        "tensors. An output in the inputs' format keeps them separate.",
                        code="duplicate_tensor_name",
                        suggestions=suggest_keys(list(parts)),
                        path=self.label,
                        tensor=prefix + name,
                    )
        return tensors


def suggest_keys(keys: list[KeyPath]) -> list[Suggestion]:
    names = [format_key_path(key) for key in keys if key][:8]
    return [Suggestion(f"average only {name!r}", key=name) for name in names]


def find_state_dicts(tree: Any, label: str, requested_key: str | None = None) -> StateDicts:
    """Index `tree`. The node at `requested_key` is one state dict, whatever its structure."""
    requested = None if requested_key is None else resolve_key_path(tree, requested_key.strip("/"))
    state_dicts = StateDicts(label, requested=requested)
    _Scanner(state_dicts, tree).scan_tree()
    if requested_key is not None and requested not in state_dicts.by_key:
        raise FormatError(
            f"{label} has no weights under the key {requested_key!r}.",
            code="key_not_found",
            suggestions=suggest_keys(list(state_dicts.by_key))
            or [Suggestion("use the whole file", key=None)],
            path=label,
            key=requested_key,
        )
    if not state_dicts.by_key:
        raise FormatError(
            f"{label} contains no weights. Check that it is a model checkpoint.",
            code="no_weights",
            path=label,
        )
    _assign_roles(state_dicts)
    return state_dicts


def resolve_key_path(node: Any, path: str) -> KeyPath | None:
    """Return the key that `path` names. A key may itself contain a separator, so every split is tried."""
    if not path:
        return ()
    for name, child in (get_children(node) or {}).items():
        text = format_key_path((name,))
        if text and (path == text or path.startswith((f"{text}/", f"{text}."))):
            rest = resolve_key_path(child, path[len(text) + 1 :])
            if rest is not None:
                return (name, *rest)
    return None


def _assign_roles(state_dicts: StateDicts) -> None:
    by_key = state_dicts.by_key
    keys = [key for key in by_key if key not in state_dicts.loose or state_dicts.has_layers(key)]
    mappings = state_dicts.ema_mappings = list(roles.find_ema_mappings(keys or list(by_key), by_key))
    ema_keys = {mapping.key for mapping in mappings if mapping.key != mapping.base}
    candidates = roles.find_main_candidates([key for key in keys or by_key if key not in ema_keys], by_key)
    first = candidates[0]
    if all(roles.is_ema_key(key) and has_same_structure(by_key[key], by_key[first]) for key in candidates):
        state_dicts.main = state_dicts.ema = first
        if len(candidates) > 1:  # so that the caller must select one
            mappings += [EmaMapping(first, key, {}) for key in candidates]
        return
    # Of a generator and a discriminator, the one that has an EMA is the model.
    candidates = [key for key in candidates if state_dicts.get_ema_mappings(key)] or candidates
    if len(candidates) == 1:
        state_dicts.main = state_dicts.raw = candidates[0]
        state_dicts.ema = next((mapping.key for mapping in state_dicts.get_ema_mappings(candidates[0])), None)


class _Scanner:
    """Walks one tree, and fills in a `StateDicts`."""

    def __init__(self, state_dicts: StateDicts, tree: Any) -> None:
        self._result, self._tree, self._walker = state_dicts, tree, TreeWalker(state_dicts.label)
        self._is_state = StateClassifier(tree).is_training_state

    def scan_tree(self) -> None:
        self._result.settings.update(model_config.extract_settings((), self._tree, self._walker))
        if self._result.requested is not None or not self._is_state(None, self._tree):
            self._scan_node(self._tree, ())

    def _scan_node(self, node: Any, key: KeyPath) -> None:
        result, children = self._result, get_children(node) or {}
        self._walker.check_limits(len(key), len(children))
        requested = result.requested or ()
        is_above_requested = len(requested) > len(key) and requested[: len(key)] == key
        nested = {}  # the children that contain further weights
        for name, child in children.items():
            if isinstance(name, str) and name.endswith(_COUNTER_SUFFIXES) and _COUNTER_NAME.fullmatch(name):
                self._record_ema_counter((*key, name), child)
            if isinstance(child, Tensor):
                continue
            self._record_metadata((*key, name), child)
            if not self._walker.contains_tensors(child):
                continue
            is_requested = is_above_requested and name == requested[len(key)]
            if is_requested or not (
                self._is_state(name, child) or classification.is_metadata_container(name, child)
            ):
                nested[name] = child
            else:
                result.state_keys.append((*key, name))
        if key == result.requested or (not is_above_requested and self._is_state_dict(key, children, nested)):
            self._add_state_dict(key, self._iter_tensors(node, children))
            return
        result.loose.add(key)
        weights = self._find_direct_weights(children)
        self._add_state_dict(key, ((format_key_path((name,)), tensor) for name, tensor in weights.items()))
        for name, child in nested.items():
            self._scan_node(child, (*key, name))

    def _record_ema_counter(self, key: KeyPath, node: Any) -> None:
        is_integer = isinstance(node, Tensor) and node.dtype in INTEGER_ITEMSIZES and node.size == 1
        if (is_integer or isinstance(node, int)) and (key[-1] == "n_averaged" or roles.is_ema_key(key)):
            self._result.ema_counters[key] = node

    def _record_metadata(self, key: KeyPath, node: Any) -> None:
        if isinstance(node, SidecarFile):
            self._result.sidecar_keys.append(key)
        elif isinstance(key[-1], str) and len(key) <= model_config.MAX_DEPTH:
            self._result.settings.update(model_config.extract_settings(key, node, self._walker))
            if classification.may_be_score(key[-1], node):
                self._result.score_candidates[key] = model_config.to_hashable(to_builtin_value(node))

    def _add_state_dict(self, key: KeyPath, items: Iterator[tuple[str, Tensor]]) -> None:
        tensors: dict[str, Tensor] = {}
        for name, tensor in items:
            if name in tensors:
                raise FormatError(
                    f"Two tensors in {self._result.label} have the dotted name {name!r}. Rename one.",
                    code="duplicate_tensor_name",
                    path=self._result.label,
                    tensor=name,
                )
            tensors[sys.intern(name)] = tensor
        is_callback_state = (
            classification.is_callback_key(key[:-1])
            and key != self._result.requested
            and not (has_parameter_names(tensors) or roles.is_ema_key(key))
        )
        if tensors and not is_callback_state:
            self._result.by_key[key] = tensors

    def _is_state_dict(self, key: KeyPath, children: Mapping[Any, Any], nested: Mapping[Any, Any]) -> bool:
        """Return whether a node is one state dict, rather than a container of several."""
        if not nested:  # a single score beside an optimizer is not a model
            tensors = ((name, child) for name, child in children.items() if isinstance(child, Tensor))
            return len(children) < 2 or not all(is_metadata_tensor(name, child) for name, child in tensors)
        # As in {"decay": ..., "shadow_params": [...], "collected_params": [...]}.
        is_grouped_ema = roles.is_ema_key(key[-1:]) and all(
            isinstance(child, list) or is_tensor_group(name) for name, child in nested.items()
        )
        if any(map(roles.is_state_dict_key, nested)) and not is_grouped_ema:
            return False
        if key and roles.is_state_dict_key(key[-1]):
            return True
        weights = self._find_direct_weights(children)
        return any("." in str(name) or tensor.size > 1 for name, tensor in weights.items())

    def _find_direct_weights(self, children: Mapping[Any, Any]) -> dict[Any, Tensor]:
        return {
            name: child
            for name, child in children.items()
            if isinstance(child, Tensor)
            and not is_metadata_tensor(name, child)
            and not self._is_state(name, child)
        }

    def _iter_tensors(self, node: Any, children: Mapping[Any, Any]) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of a state dict, which may be nested, with their dotted names."""
        if all(type(name) is str and isinstance(child, Tensor) for name, child in children.items()):
            # The usual case, which is several times faster without the walk.
            may_be_state = classification.OPTIMIZER_PREFIX.match
            return (
                item for item in children.items() if not (may_be_state(item[0]) and self._is_state(*item))
            )
        leaves = self._walker.iter_leaves(node, self._is_outside_state_dict)
        return ((format_key_path(key, "."), leaf) for key, leaf in leaves if isinstance(leaf, Tensor))

    def _is_outside_state_dict(self, key: KeyPath, child: Any) -> bool:
        if is_extra_state_key(key[-1]) and not isinstance(child, Tensor):
            return True
        may_be_state = len(key) == 1 or (isinstance(child, OpaqueObject) and child.is_training_state)
        return may_be_state and self._is_state(key[-1], child)
