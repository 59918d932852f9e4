"""The option `like`: assigns the averaged weights to the state dicts of another checkpoint."""

import re
from collections.abc import Sequence
from typing import Any

from averager.dtypes import FLOAT_FORMATS, INTEGER_ITEMSIZES
from averager.engine.operations import AveragedTensor
from averager.errors import MismatchError, Suggestion
from averager.formats.words import BEST, LAST, get_word_stems, make_word_set
from averager.state_dicts import buffers, roles
from averager.state_dicts.alignment import Aligner, Container, is_vector
from averager.state_dicts.extraction import suggest_keys
from averager.state_dicts.matching import WRAPPER_WORDS, NamePairs, add_tied_names, match_tensor_names
from averager.state_dicts.names import Tensors, get_name_prefix, has_parameter_names, strip_wrapper_prefixes
from averager.state_dicts.tensor_planner import require_same_layout
from averager.tensors.lazy import Tensor
from averager.tensors.tree import KeyPath, format_key_path

_GENERIC_WORDS = WRAPPER_WORDS | make_word_set("base weights pytorch diffusion adapter")
_MODULE_NUMBER = re.compile(r"\b\d+\b|(?<!\d)\d(?!\d)")  # as in layers.12 or head2, but not fp16 or a step


class TemplateFiller:
    """Matches each module of the inputs with a state dict of the template, the target.

    Every `NamePairs` here maps the template's names to the inputs' names.
    """

    def __init__(
        self, template: Container, aligner: Aligner, is_single_variant: bool, use_template_dtypes: bool
    ) -> None:
        self._template, self._inputs, self._aligner = template.state_dicts, aligner.state_dicts, aligner
        self._is_single_variant, self._use_template_dtypes = is_single_variant, use_template_dtypes
        self._filled: dict[KeyPath, dict[str, Tensor]] = {}
        self._copied: set[str] = set()  # of the module that is being assigned

    def fill_template(self) -> tuple[dict[KeyPath, Tensors], KeyPath | None]:
        """Return the new tensors of every state dict in the template, and the primary module's target."""
        primary_target = None
        for key in self._inputs.flat_keys:
            self._copied = set()
            targets = self._find_targets(key)
            for target, pairs in targets.items():
                self._fill_variants(key, target, self._add_stored_ties(target, pairs))
            self._require_all_assigned(key, targets)
            if key == self._inputs.primary:
                primary_target = next(iter(targets))
        by_key = self._template.by_key
        for key, tensors in self._inputs.by_key.items() if self._inputs.requested is None else ():
            # Snapshots and integer data are not modules, but must not keep the template's values either.
            is_pending = key not in self._filled and key not in self._inputs.flat_keys
            if is_pending and len(match_tensor_names(by_key.get(key, {}), tensors).matched) == len(tensors):
                planned = self._aligner.plan_average(key, None).tensors
                self._filled[key] = {name: planned[name] for name in by_key[key] if name in planned}
        return {key: {**by_key[key], **self._filled.get(key, {})} for key in by_key}, primary_target

    def _find_targets(self, key: KeyPath) -> dict[KeyPath, NamePairs]:
        tensors, targets = self._inputs.by_key[key], {}
        for target in self._template.modules:  # a flat input has its other modules under their keys
            prefix, names = get_name_prefix(target), self._template.by_key[target]
            if prefix and all(prefix + name in tensors for name in names):
                targets[target] = {name: prefix + name for name in names}
        assigned = {name for pairs in targets.values() for name in pairs.values()}
        remaining = {name: tensors[name] for name in tensors if name not in assigned}
        return (self._find_best_target(key, remaining) if remaining else {}) | targets

    def _find_best_target(self, key: KeyPath, tensors: Tensors) -> dict[KeyPath, NamePairs]:
        template, is_primary = self._template, key == self._inputs.primary
        candidates = {
            target: pairs
            for target in template.modules
            if (pairs := self._match_names(key, tensors, target))
            and self._filled.get(target, {}).keys().isdisjoint(pairs)
        }
        max_count = max(map(len, candidates.values()), default=0)
        best = [target for target, pairs in candidates.items() if len(pairs) == max_count]
        same_name = [target for target in best if get_name_prefix(target) == get_name_prefix(key)]
        best = same_name or [target for target in best if is_primary and target == template.main] or best
        if len(best) == 1:
            return {best[0]: candidates[best[0]]}
        if best:
            keys = list(map(format_key_path, best))
            problem = f"has several state dicts that match the inputs' weights: {', '.join(map(repr, keys))}"
            raise self._create_error(problem, "ambiguous_template", keys=keys)
        if is_primary:  # match what is possible, so that the error names the first tensor that differs
            target = template.modules[0] if template.main is None else template.main
            if not self._are_different_modules(key, target):
                return {target: match_tensor_names(template.by_key[target], tensors).pairs}
        is_module = has_parameter_names(tensors) and not roles.is_loss_key(key)
        if is_primary or is_module or not all(map(is_vector, tensors.values())):
            others = [other for other in self._inputs.flat_keys if other != key]
            problem = f"has no state dict for the weights under {format_key_path(key)!r}"
            suggestions = suggest_keys([key] if is_primary else others[:1])
            raise self._create_error(
                problem, "template_missing_module", suggestions, key=format_key_path(key)
            )
        return {}

    def _match_names(self, key: KeyPath, tensors: Tensors, target: KeyPath) -> NamePairs:
        """Return no pairs if the keys and prefixes name different modules, such as text and vision."""
        expected = self._template.by_key[target]
        prefix = "" if key == self._inputs.primary else get_name_prefix(key)
        if prefix and all(prefix + name in expected for name in tensors):  # modules in one state dict
            return add_tied_names({prefix + name: name for name in tensors}, expected)
        pairs = match_tensor_names(expected, tensors, renaming="any").pairs
        # The fewest words that distinguish any pair: the further names of a tied tensor differ in more.
        prefixes = min(
            map(_split_prefixes, pairs, pairs.values()), key=lambda words: sum(map(len, words)), default=None
        )
        return {} if prefixes is None or self._are_different_modules(key, target, *prefixes) else pairs

    def _are_different_modules(
        self,
        key: KeyPath,
        target: KeyPath,
        target_words: frozenset[str] = frozenset(),
        input_words: frozenset[str] = frozenset(),
    ) -> bool:
        """Compare the words of both keys and name prefixes. A module that `key` selects may have any key."""
        key = key if self._inputs.requested is None else ()
        names = [format_key_path(each[-1:]) for each in (key, target)]
        first, second = (get_word_stems(name) & _GENERIC_WORDS for name in names)
        # Keys of one scheme, such as net_g and net_d, are compared although each alone means "the model".
        is_one_scheme = first == second and "." not in "".join(names)
        return _are_different_words(
            input_words | _get_key_words(key, is_one_scheme),
            target_words | _get_key_words(target, is_one_scheme),
        )

    def _add_stored_ties(self, target: KeyPath, pairs: NamePairs) -> NamePairs:
        """Give the average to every name under which the template stores a copy of a matched tensor."""
        ties = buffers.find_stored_ties(self._template.by_key[target], pairs)
        return pairs | {name: pairs[tied_name] for name, tied_name in ties.items()}

    def _fill_variants(self, key: KeyPath, target: KeyPath, pairs: NamePairs) -> None:
        """If both sides have raw and EMA weights, each is assigned separately. Else both get the selected."""
        mappings = [mapping for mapping in self._template.get_ema_mappings(target) if mapping.is_matched]
        input_mappings = self._inputs.get_ema_mappings(key)
        is_target_ema = is_mapped_ema = self._aligner.newest.checkpoint.ema
        if (
            mappings
            and len(input_mappings) == 1
            and input_mappings[0].is_matched
            and not self._is_single_variant
        ):
            is_target_ema = self._template.is_swapped(target)
            is_mapped_ema = not is_target_ema
        self._fill_state_dict(key, is_target_ema, target, pairs)
        for mapping in mappings:
            links = mapping.links or {name: name for name in pairs}
            mapped_pairs = {links[name]: pairs[name] for name in pairs if name in links}
            self._fill_state_dict(key, is_mapped_ema, mapping.key, mapped_pairs)

    def _fill_state_dict(self, key: KeyPath, ema: bool, target: KeyPath, pairs: NamePairs) -> None:
        expected = self._template.by_key[target]
        if quantized := buffers.find_quantized_weights(expected) & pairs.keys():
            problem = f"stores {min(quantized)!r} quantized; quantize the average afterwards instead"
            raise self._create_error(problem, "quantized_template", tensor=min(quantized))
        dtypes = {
            pairs[name]: expected[name].dtype for name in pairs if expected[name].dtype in FLOAT_FORMATS
        }
        planned = self._aligner.plan_average(key, ema, dtypes if self._use_template_dtypes else None)
        self._copied |= planned.copied
        for name, input_name in pairs.items():
            stored, tensor = expected[name], planned.tensors[input_name]
            is_same_kind = (stored.dtype in INTEGER_ITEMSIZES) == (tensor.dtype in INTEGER_ITEMSIZES)
            if stored.shape != tensor.shape or not is_same_kind:
                problem = (
                    f"has {name!r} as {stored.dtype} {stored.shape}, not as {tensor.dtype} {tensor.shape}"
                )
                raise self._create_error(problem, "tensor_mismatch", tensor=name)
            if isinstance(tensor, AveragedTensor):
                tensor.origin = stored.origin
            self._filled.setdefault(target, {}).setdefault(name, tensor)

    def _require_all_assigned(self, key: KeyPath, targets: dict[KeyPath, NamePairs]) -> None:
        """A template may omit only buffers, an embedded EMA, and the further names of a tied tensor."""
        tensors = self._inputs.by_key[key]
        assigned = {name for pairs in targets.values() for name in pairs.values()}
        identities = {tensors[name].identity for name in assigned}
        optional = self._copied | buffers.find_stored_ties(tensors, assigned).keys()
        unassigned = {
            name: tensor
            for name, tensor in (tensors.items() if targets else ())
            if not (
                name in optional or tensor.identity in identities or buffers.is_constant_buffer(name, tensor)
            )
            and not (roles.is_ema_key((name.partition(".")[0],)) and self._inputs.get_ema_mappings(key))
        }
        if unassigned:
            target, pairs = next(iter(targets.items()))
            unfilled = {name: t for name, t in self._template.by_key[target].items() if name not in pairs}
            require_same_layout(unassigned, unfilled, (self._inputs.label, self._template.label))
            name = next(iter(unassigned))
            problem = f"has no tensor {name!r}, which the inputs have"
            raise self._create_error(problem, "template_missing_tensor", tensor=name)

    def _create_error(
        self, problem: str, code: str, suggestions: Sequence[Suggestion] = (), **details: Any
    ) -> MismatchError:
        label = self._template.label
        message = f"The template {label} {problem}. `like` requires a checkpoint of the same model."
        return MismatchError(message, code=code, suggestions=suggestions, path=label, **details)


def _get_specific_words(text: str) -> frozenset[str]:
    """Return the words and numbers that name a particular module."""
    return (get_word_stems(text) - _GENERIC_WORDS - BEST - LAST).union(_MODULE_NUMBER.findall(text))


def _get_key_words(key: KeyPath, include_model_keys: bool) -> frozenset[str]:
    prefix = get_name_prefix(key[-1:])
    return _get_specific_words(prefix if include_model_keys or not roles.is_model_key((prefix,)) else "")


def _split_prefixes(first_name: str, second_name: str) -> list[frozenset[str]]:
    """Return the specific words of each name before their common suffix."""
    first, second = (strip_wrapper_prefixes(name).split(".") for name in (first_name, second_name))
    while first and second and first[-1] == second[-1]:
        del first[-1], second[-1]
    return [_get_specific_words(".".join(prefix)) for prefix in (first, second)]


def _are_different_words(first: frozenset[str], second: frozenset[str]) -> bool:
    """One side may have further words, but equal words need equal numbers, unlike encoder and encoder_2."""
    first_words, second_words = (
        {word for word in words if not word.isdecimal()} for words in (first, second)
    )
    if first_words == second_words:
        return bool(first and second) and first != second
    return not (first_words < second_words or second_words < first_words)
