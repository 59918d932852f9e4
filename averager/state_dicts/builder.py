"""Builds the output tree: a container around the averaged state dicts, or one flat state dict."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from averager.errors import OutputError
from averager.formats.memory import is_extra_state_key
from averager.formats.words import MAIN_KEYS
from averager.state_dicts import classification, model_config, roles
from averager.state_dicts.alignment import Aligner, Container, is_vector
from averager.state_dicts.buffers import is_constant_buffer
from averager.state_dicts.extraction import Conventions, StateDicts, find_state_dicts, suggest_keys
from averager.state_dicts.matching import has_same_structure, match_tensor_names
from averager.state_dicts.names import Tensors, get_name_prefix, unwrap_names
from averager.state_dicts.template import TemplateFiller
from averager.tensors.lazy import Tensor
from averager.tensors.tree import (
    DELETE,
    KeyPath,
    OpaqueObject,
    format_key_path,
    get_children,
    get_node,
    replace_nodes,
    to_builtin_value,
    with_children,
)

type _ByKey = Mapping[KeyPath, Tensors]

_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_MODEL_CLASS_KEYS = {"model_type", "_class_name", "peft_type"}  # of configs whose loader builds the model


class OutputLayout(NamedTuple):
    """What the options and the output format require of the output tree."""

    template: Container | None
    keep: str  # "weights" if the output has no container
    is_file: bool
    has_input_format: bool
    is_variant_selected: bool  # by the option `ema`
    use_template_dtypes: bool
    required: Sequence[str]  # globs of the keys that the loader needs


class FlatStateDict(NamedTuple):
    tensors: Tensors
    extras: Mapping[str, Any]  # the entries that are not tensors
    auxiliary_tensor_names: Collection[str]  # the names from other modules than the primary one


class OutputTree(NamedTuple):
    tree: Any
    copied: list[str]
    dropped: list[str]
    from_template: list[str]
    key: KeyPath | None  # of the selected weights, if a search of the tree would find others
    flat: FlatStateDict | None  # if the tree is one flat state dict


class OutputReader(NamedTuple):
    """Finds the averaged weights in an output tree."""

    key: KeyPath | None
    is_key_requested: bool
    ema: bool
    conventions: Conventions
    data_paths: Collection[str]  # as in `Aligner`

    def read_state_dict(self, tree: Any, label: str) -> FlatStateDict:
        state_dicts = find_state_dicts(tree, label, None if self.key is None else format_key_path(self.key))
        state_dicts.apply_conventions(self.conventions)
        if self.key is not None and not self.is_key_requested:
            state_dicts.main = state_dicts.raw = state_dicts.requested
            state_dicts.ema = state_dicts.requested = None
        ema = self.ema and self.key is None
        parts = {
            key: _remove_data(key, state_dicts.get_variant(key, ema), self.data_paths)
            for key in state_dicts.flat_keys
        }
        return _flatten_state_dicts(tree, state_dicts, parts)


def build_output_tree(aligner: Aligner, layout: OutputLayout) -> OutputTree:
    """Assign averaged tensors to the state dicts of a container, remove what is stale, and account for it."""
    state_dicts, container = aligner.state_dicts, layout.template or aligner.newest
    # Raw and EMA weights are both written only if every input has both.
    is_single_variant = (
        layout.is_variant_selected
        or state_dicts.requested is not None
        or (state_dicts.has_raw_and_ema and not all(i.state_dicts.has_raw_and_ema for i in aligner.inputs))
    )
    assigned: _ByKey
    key, flat = None, None
    if layout.template:
        filler = TemplateFiller(layout.template, aligner, is_single_variant, layout.use_template_dtypes)
        assigned, key = filler.fill_template()
    elif layout.keep == "weights":
        assigned = _assign_modules(aligner)
    else:
        assigned, key = _assign_variants(aligner, is_single_variant, layout.required)
    has_module_files = layout.has_input_format and container.checkpoint.document.parts and len(assigned) > 1
    if layout.keep == "weights" and not has_module_files:
        if layout.is_file:
            _require_one_model(state_dicts)
        flat = _flatten_state_dicts(container.tree, state_dicts, assigned)
        tree: Any = {**flat.tensors, **flat.extras}
        node = None if state_dicts.primary is None else get_node(container.tree, state_dicts.primary)
        if layout.has_input_format and isinstance(node, OpaqueObject) and not node.is_model:
            tree = node.with_children(tree)  # keeps the version table of a state dict
    else:
        changes = dict(_iter_changes(container, assigned))
        changes |= dict.fromkeys(_iter_stale_keys(container, aligner, layout), DELETE)
        tree = _unwrap_model_files(replace_nodes(container.tree, changes))
    return OutputTree(tree, *aligner.account(tree, layout.template, is_flat=flat is not None), key, flat)


def _assign_modules(aligner: Aligner) -> _ByKey:
    """Plan the selected variant of each module."""
    ema = aligner.newest.checkpoint.ema
    planned = {key: aligner.plan_average(key, ema).tensors for key in aligner.state_dicts.flat_keys}
    return {key: _remove_data(key, tensors, aligner.data_paths) for key, tensors in planned.items()}


def _remove_data(key: KeyPath, tensors: Tensors, data_paths: Collection[str]) -> Tensors:
    """Remove vectors of losses or statistics, which a model would reject as unexpected keys."""
    if not data_paths:
        return tensors
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not is_vector(tensor)
        or not any(format_key_path(path) in data_paths for path in (key, (*key, name)))
    }


def _assign_variants(
    aligner: Aligner, is_single_variant: bool, required: Sequence[str]
) -> tuple[_ByKey, KeyPath | None]:
    """Plan every state dict. A single variant moves to the main key, which is then returned too."""
    state_dicts, primary = aligner.state_dicts, aligner.state_dicts.primary
    ema = None if state_dicts.has_raw_and_ema and not is_single_variant else aligner.newest.checkpoint.ema
    assigned: dict[KeyPath, Tensors] = {
        key: aligner.plan_average(key, ema).tensors
        for key in state_dicts.by_key
        if not (is_single_variant and _is_unselected_variant(state_dicts, key))
    }
    selected_key, main = primary if is_single_variant else None, state_dicts.main
    if selected_key is not None and main is not None and state_dicts.matches_primary(main):
        assigned[main] = _rename_to_main(assigned.pop(selected_key), state_dicts.by_key[main])
        selected_key = main
    for key, tensors in state_dicts.by_key.items():
        if not assigned.get(key) and is_required(key, required):
            # The loader reads this variant too, so it gets the selected weights.
            selected: dict[str, Tensor] = {}
            for base, ema_key, links in state_dicts.ema_mappings:
                if ema_key == key and (source := assigned.get(base)):
                    pairs = {name: name for name in tensors} if links is None else links
                    selected |= {ema_name: source[name] for name, ema_name in pairs.items()}
            assigned[key] = {**tensors, **(selected or aligner.plan_average(key, None).tensors)}
    return assigned, selected_key


def _is_unselected_variant(state_dicts: StateDicts, key: KeyPath) -> bool:
    if key == state_dicts.primary:
        return False
    if state_dicts.requested is None:
        return state_dicts.is_variant(key)
    mappings = state_dicts.get_ema_mappings(state_dicts.primary)
    return state_dicts.matches_primary(key) or any(mapping.key == key for mapping in mappings)


def _rename_to_main(selected: Tensors, main: Tensors) -> Tensors:
    """Give `selected` the names of `main`, if the two have the same weights."""
    match = match_tensor_names(main, selected, renaming="any")
    if match.missing or not all(is_constant_buffer(name, selected[name]) for name in match.unexpected):
        return selected
    pairs = match.pairs
    return {name: selected[pairs[name]] for name in main}


def _flatten_state_dicts(tree: Any, state_dicts: StateDicts, parts: _ByKey) -> FlatStateDict:
    primary = state_dicts.primary
    tensors = state_dicts.flatten(parts, primary)
    extras = {
        name if key == primary else get_name_prefix(key) + name: child
        for key in parts
        for name, child in (get_children(get_node(tree, key)) or {}).items()
        if not isinstance(child, Tensor) and is_extra_state_key(name)
    }
    has_auxiliary = primary is not None and len(parts) > 1
    return FlatStateDict(
        tensors, extras, tensors.keys() - parts[primary or ()] if has_auxiliary else frozenset()
    )


def _require_one_model(state_dicts: StateDicts) -> None:
    """A file that should contain the model must not contain both a teacher and a student."""
    first, *others = keys = state_dicts.flat_keys
    by_key, names = state_dicts.by_key, list(map(format_key_path, keys))
    if (
        state_dicts.primary is None
        and others
        and all(has_same_structure(by_key[first], by_key[k]) for k in others)
    ):
        raise OutputError(
            f"{state_dicts.label} contains several models of the same structure: {names}.",
            code="ambiguous_state_dict",
            suggestions=suggest_keys(keys),
            path=state_dicts.label,
            keys=names,
        )


def _iter_changes(container: Container, assigned: _ByKey) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the node replacements that put `assigned` into the container and remove its other state dicts."""
    state_dicts = container.state_dicts
    for key, stored in state_dicts.by_key.items():
        tensors, is_loose = assigned.get(key, {}), key in state_dicts.loose
        if not tensors and not is_loose:
            yield from ((companion, DELETE) for companion in _find_companion_keys(container, key))
        elif not is_loose and tensors.keys() != stored.keys():
            yield key, dict(tensors)
        elif key in container.tensor_keys:
            for name, below in container.tensor_keys[key].items():
                yield (*key, *below), tensors.get(name, DELETE)
        else:
            yield key, with_children(get_node(container.tree, key), {name: tensors[name] for name in stored})


def _find_companion_keys(container: Container, key: KeyPath) -> list[KeyPath]:
    """Return what is removed with a state dict, such as an EMA's decay or the config in its subdirectory."""
    state_dicts = container.state_dicts
    others = [f"{format_key_path(k)}/" for k in state_dicts.by_key if k != key and k not in state_dicts.loose]
    path = format_key_path(key)
    while roles.is_ema_key((parent := path.rpartition("/")[0],)):
        if any(other.startswith(f"{parent}/") for other in others):
            break
        path = parent
    outermost = next((key[:depth] for depth in range(len(key)) if format_key_path(key[:depth]) == path), key)
    files = [k for k in container.other_nodes if len(k) == 1 and format_key_path(k).startswith(f"{path}/")]
    return [outermost, *files]


def _iter_stale_keys(container: Container, aligner: Aligner, layout: OutputLayout) -> Iterator[KeyPath]:
    """Yield what `keep` removes. "config" removes training state, scores and checksums."""
    older = [] if layout.template else [checkpoint.state_dicts for checkpoint in aligner.inputs[:-1]]
    for key, node in container.other_nodes.items() if layout.keep != "all" else ():
        values = [each.score_candidates.get(key) for each in older if len(key) <= model_config.MAX_DEPTH]
        if layout.keep == "weights" or (
            not is_required(key, layout.required)
            and (
                container.is_training_state(key)
                or classification.is_callback_key(key[:-1])
                or classification.is_score(key[-1], node, values)
                or classification.is_checksum(key[-1], node)
            )
        ):
            yield key


def is_required(key: KeyPath, globs: Sequence[str]) -> bool:
    """Return whether a glob matches `key` or one of its ancestors, or names one of its descendants."""
    paths = [format_key_path(key[: depth + 1]) for depth in range(len(key))] if globs else []
    return any(
        glob.startswith(f"{format_key_path(key)}/") or any(fnmatch.fnmatchcase(path, glob) for path in paths)
        for glob in globs
    )


def _unwrap_model_files(tree: Any) -> Any:
    """Remove wrapper prefixes in a model directory, whose loader would silently skip such tensors."""
    changes = {}
    for path, node in tree.items() if isinstance(tree, dict) else ():
        directory, separator, file_name = str(path).rpartition("/")
        configs = [tree[p] for name in _MODEL_CONFIGS if (p := directory + separator + name) in tree]
        if configs and file_name.partition(".")[0] in MAIN_KEYS:
            children = get_children(node) or {}
            names = unwrap_names(list(map(str, children)))
            if names != list(map(str, children)) and any(map(_declares_model_class, configs)):
                changes[(path,)] = with_children(node, dict(zip(names, children.values(), strict=True)))
    return replace_nodes(tree, changes)


def _declares_model_class(config: Any) -> bool:
    values = to_builtin_value(config)
    return isinstance(values, dict) and not _MODEL_CLASS_KEYS.isdisjoint(values)
