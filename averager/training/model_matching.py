"""Finds the mapping of weights to a model, or to a container of models, without changing anything.

The model's names in memory are tried first. Then come the names inside its wrappers, those under which
its library saves it, and those that differ by the name of one enclosing module.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from averager.errors import OptionError
from averager.formats import memory, registry
from averager.state_dicts.buffers import is_counter
from averager.state_dicts.classification import StateClassifier
from averager.tensors.lazy import Tensor
from averager.tensors.tree import TreeWalker, format_key_path, get_children
from averager.training.load_targets import (
    LoadMapping,
    LoadTarget,
    NamedValues,
    create_in_place_target,
    match_by_name,
)
from averager.training.model_state import find_main_prefix

_LABEL = "the model"


@dataclass(frozen=True)
class ModelMatcher:
    auxiliary_ids: Collection[int]  # of the tensors of a second module, which a model need not have
    can_rename: bool = True

    def match_model(self, model: Any, values: NamedValues) -> LoadMapping:
        """Return the first exact mapping, or else the closest."""
        candidates = []
        for mapping in self._iterate_mappings(model, values):
            if mapping.is_exact:
                return mapping
            candidates.append(mapping)
        closest = min(candidates, key=lambda mapping: (not mapping.tensor_count, mapping.difference_count))
        return next(
            (each for each in self._iterate_renamed_mappings(model, values) if each.is_exact), closest
        )

    def match_target(self, target: LoadTarget, values: NamedValues) -> LoadMapping:
        mapping, unmatched = match_by_name(target, values)
        return mapping + self.classify_unmatched(unmatched)

    def match_parts(self, parts: Mapping[str, Any], values: NamedValues) -> LoadMapping:
        """Give each value to the part, a model or a `LoadTarget`, with the longest prefix of its name."""
        groups: dict[str, dict[str, Any]] = {prefix: {} for prefix in sorted(parts, key=len, reverse=True)}
        unmatched = {}
        for name, value in values.items():
            prefix = next((prefix for prefix in groups if name.startswith(prefix)), None)
            if prefix is None:
                unmatched[name] = value
            else:
                groups[prefix][name.removeprefix(prefix)] = value
        total = self.classify_unmatched(unmatched)
        for prefix, part in parts.items():
            match_part = self.match_target if isinstance(part, LoadTarget) else self.match_model
            total += match_part(part, groups[prefix]).with_prefix(prefix)
        return total

    def classify_unmatched(self, values: NamedValues) -> LoadMapping:
        mapping = LoadMapping()
        for name, value in values.items():
            is_step_count = isinstance(value, Tensor) and is_counter(name, value)
            is_allowed = is_step_count or memory.is_extra_state_key(name) or id(value) in self.auxiliary_ids
            (mapping.allowed_unexpected if is_allowed else mapping.unexpected).append(name)
        return mapping

    def _iterate_mappings(self, model: Any, values: NamedValues) -> Iterator[LoadMapping]:
        if isinstance(model, Mapping | list | tuple):
            yield from self._match_container(model, values)
            return
        if isinstance(model, memory.AverageProvider):
            message = "Weights cannot resume a RunningAverage. Call its load_state_dict instead."
            raise OptionError(message, code="invalid_model")
        if not memory.is_model_or_state_dict(model):
            message = f"Cannot load weights into a {type(model).__name__}. Pass a model or a dict of models."
            raise OptionError(message, code="invalid_model")
        helpers, inner = registry.find_framework_helpers(type(model)), memory.unwrap_model(model)
        if inner is not model:
            if helpers and (whole := self.match_target(helpers.create_load_target(model), values)).is_exact:
                yield whole  # the wrapper's own checkpoint
            yield self.match_model(inner, values)
        elif helpers:
            yield self.match_target(helpers.create_load_target(model), values)
            yield from helpers.match_saved_layouts(model, values, self)
        else:
            yield from self._match_object(model, values)

    def _iterate_renamed_mappings(self, model: Any, values: NamedValues) -> Iterator[LoadMapping]:
        """Match a network with a training module that contains nothing else, in either direction.

        One enclosing name may be removed or added, but not replaced: a teacher is not a student.
        """
        helpers = registry.find_framework_helpers(type(model))
        if not (helpers and self.can_rename):
            return
        main_names = [name for name, value in values.items() if id(value) not in self.auxiliary_ids]
        if prefix := _find_common_component(main_names):
            stripped = {name.removeprefix(prefix): value for name, value in values.items()}
            if len(stripped) == len(values):
                yield replace(self, can_rename=False).match_model(model, stripped)
        target = helpers.create_load_target(model)
        if prefix := _find_common_component(target.state_dict):
            yield self.match_target(target, {prefix + name: value for name, value in values.items()})

    def _match_object(self, model: Any, values: NamedValues) -> Iterator[LoadMapping]:
        """The object's state dict may be a copy, so it is filled and then passed to `load_state_dict`."""
        state_dict = model.state_dict()
        load_state_dict = getattr(model, "load_state_dict", lambda _: None)
        for mapping in self._match_container(state_dict, values):
            yield mapping + LoadMapping([(LoadTarget({}, lambda _: load_state_dict(state_dict)), {})])

    def _match_container(self, container: Any, values: NamedValues) -> Iterator[LoadMapping]:
        """Try every part under its key, and then the main part without its key, as in an `Average`."""
        tree = memory.to_tree(container, _LABEL, values=False, live_extras=True)
        parts = dict(_iterate_parts(container, tree, "", StateClassifier(tree)))
        yield self.match_parts(parts, values)
        if main_prefix := find_main_prefix(tree, _LABEL):
            names = {format_key_path(key, ".") for key, _ in TreeWalker(_LABEL).iter_leaves(tree)}
            other_keys = {name.partition(".")[0] for name in names if not name.startswith(main_prefix)}
            renamed = {}
            for name, value in values.items():
                is_main = main_prefix + name in names or name.partition(".")[0] not in other_keys
                renamed[main_prefix + name if is_main else name] = value
            yield replace(self, can_rename=False).match_parts(parts, renamed)


def _find_common_component(names: Collection[str]) -> str:
    """Return the first component of the names, with its dot, if they all share it."""
    components = {name[: name.find(".") + 1] for name in names}
    return components.pop() if len(components) == 1 else ""


def _iterate_parts(
    container: Any, tree: Any, prefix: str, classifier: StateClassifier
) -> Iterator[tuple[str, Any]]:
    """Yield the models in a container, and its own tensors, each with the prefix of their names."""
    tensors = {}
    for key, node in (get_children(tree) or {}).items():
        child = container[key]
        if isinstance(node, Tensor):
            tensors[str(key)] = child
        elif memory.is_extra_state_key(key) or classifier.is_training_state(key, node):
            continue
        elif isinstance(child, Mapping | list | tuple):
            yield from _iterate_parts(child, node, f"{prefix}{key}.", classifier)
        elif memory.is_model_or_state_dict(child):
            yield f"{prefix}{key}.", child
    if tensors:
        yield prefix, create_in_place_target(tensors)
