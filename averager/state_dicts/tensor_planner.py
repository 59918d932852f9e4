"""Assigns a merge operation to each output tensor. It reads only samples, and tensors that may be tied."""

import fnmatch
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

from averager.dtypes import (
    COMPLEX_COMPONENT_DTYPES,
    FLOAT_FORMATS,
    INTEGER_ITEMSIZES,
    ITEMSIZES,
    DtypePolicy,
    PreserveDtype,
    parse_float_dtype,
)
from averager.engine.arithmetic import ScaledWeights
from averager.engine.operations import AveragedTensor, MergeOperation
from averager.errors import MismatchError, Suggestion, format_name_list
from averager.formats.memory import is_extra_state_key
from averager.state_dicts import buffers, validation
from averager.state_dicts.matching import match_tensor_names
from averager.state_dicts.names import Tensors, strip_wrapper_prefixes
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.tensors.lazy import Tensor, require_readable
from averager.tensors.packed import TensorColumn, get_prototypes

type MergeMethod = Literal["mean", "newest", "equal"]
type DtypeResolver = Callable[[str, tuple[str, ...]], str]  # from a tensor's name and its input dtypes
# Plans the tensors that are not an elementwise mean, from the aligned inputs, a prefix and the copied names.
type GroupPlanner = Callable[[Sequence[Tensors], str, Collection[str], DtypeResolver], Mapping[str, Tensor]]

_UNIT_WEIGHT = ScaledWeights([1.0])
_MAX_UNUSED_FRACTION = 0.1  # an input that is missing more tensors has omitted its frozen ones
_MAX_SUGGESTED_NAMES = 8


class TensorOptions(NamedTuple):
    """The options that apply to individual tensors."""

    dtype: DtypePolicy | None = None
    exclude: Sequence[str] = ()
    integers: Literal["auto", "newest", "mean"] = "auto"
    allow_nonfinite: bool = False


class PlannedStateDict(NamedTuple):
    tensors: dict[str, Tensor]  # under the newest input's names
    copied: set[str]  # the names whose values come from the newest input
    older_names: list[str]  # the names that only older inputs have


class TensorPlanner:
    """Plans any number of state dicts from the same inputs, and preserves ties between them too."""

    def __init__(
        self,
        weights: Sequence[float],
        options: TensorOptions,
        checkpoints: Sequence[OpenCheckpoint],
        plan_groups: GroupPlanner,
        *,
        is_one_run: bool,
    ) -> None:
        self._labels, self._weights, self._options = (
            tuple(each.label for each in checkpoints),
            ScaledWeights(weights),
            options,
        )
        self._checkpoints, self._plan_groups, self._is_one_run = checkpoints, plan_groups, is_one_run
        self._dtype_policy = options.dtype or PreserveDtype()
        self._operations: dict[Hashable, MergeOperation] = {}
        self._first_ties: dict[int, AveragedTensor] = {}  # by a hash of the operation and the newest tensor
        self.unused_globs = list(options.exclude)
        self.state_buffers: dict[str, None] = {}  # the floats that are copied although `exclude` omits them

    def plan_state_dict(
        self, inputs: Sequence[Tensors], prefix: str, dtypes: Mapping[str, str]
    ) -> PlannedStateDict:
        """Plan one state dict. `exclude` matches with or without `prefix`; `dtypes` overrides `dtype`."""
        newest = inputs[-1]
        copied = self.find_excluded(newest, prefix) | set(filter(is_extra_state_key, newest))
        inputs, older_names = self._align_inputs(inputs, prefix, copied)
        validation.require_same_frequencies(inputs, copied, self._labels)
        state = buffers.find_state_buffers(newest) | buffers.find_binary_masks(newest, prefix)
        state = (state | buffers.find_negative_variances(inputs, copied, self._weights)) - copied
        copied |= state

        def resolve_dtype(name: str, input_dtypes: tuple[str, ...]) -> str:
            if input_dtypes[-1] not in FLOAT_FORMATS:
                return max(input_dtypes, key=ITEMSIZES.__getitem__)
            dtype = dtypes.get(name) or self._dtype_policy(name, input_dtypes)
            return dtype if isinstance(dtype, str) and dtype in FLOAT_FORMATS else parse_float_dtype(dtype)

        grouped = self._plan_groups(inputs, prefix, copied, resolve_dtype)
        quantized = buffers.find_quantized_weights(newest)
        planned: dict[str, Tensor] = {}
        for name in newest:
            if name in grouped:
                planned[name] = grouped[name]
            elif name in copied:
                planned[name] = self._plan_copy(name, newest[name], resolve_dtype)
            else:
                column = TensorColumn(inputs, name)
                tensor = self._plan_average(name, column, name in quantized, resolve_dtype)
                if isinstance(tensor, int):
                    raise self._create_mismatch_error(inputs, tensor, name, prefix, copied)
                planned[name] = tensor
                if tensor.operation.method != "mean":
                    copied.add(name)
        self._require_no_resampling(inputs, prefix, copied | grouped.keys())
        if state and len(inputs) > 1:
            floats = (name for name in newest if name in state and newest[name].dtype in FLOAT_FORMATS)
            self.state_buffers |= dict.fromkeys(floats)
        return PlannedStateDict(planned, copied - grouped.keys(), older_names)

    def find_excluded(self, tensors: Tensors, prefix: str) -> set[str]:
        """Return the names that `exclude` matches, and those tied to them, so that ties are preserved."""
        identities = set()
        for glob in self._options.exclude:
            for name in tensors:
                spellings = (name, strip_wrapper_prefixes(name), prefix + name)
                if glob in spellings or any(fnmatch.fnmatchcase(spelling, glob) for spelling in spellings):
                    identities.add(tensors[name].identity)
                    self.unused_globs = [other for other in self.unused_globs if other != glob]
        return {name for name in tensors if tensors[name].identity in identities} if identities else set()

    def _align_inputs(
        self, inputs: Sequence[Tensors], prefix: str, copied: set[str]
    ) -> tuple[list[Tensors], list[str]]:
        """Return the inputs under the newest's names, and the names that only older inputs have.

        The buffers that an older input is missing are added to `copied`.
        """
        newest, aligned, older_names = inputs[-1], list(inputs), dict[str, None]()
        newest_ties: dict[frozenset[str], dict[str, str]] = {}
        errors: list[tuple[str, int, int]] = []  # a name, an input without it, and an input with it
        for index, tensors in enumerate(inputs):
            if tensors.keys() == newest.keys():
                continue
            match = match_tensor_names(newest, tensors, renaming="prefix")
            pairs = match.pairs
            if (names := frozenset(pairs)) not in newest_ties:
                newest_ties[names] = buffers.find_stored_ties(newest, names)
            pairs |= {name: pairs[tied_name] for name, tied_name in newest_ties[names].items()}
            aligned[index] = {name: tensors[counterpart] for name, counterpart in pairs.items()}
            older_names |= dict.fromkeys(match.unexpected)
            excluded = self.find_excluded({name: tensors[name] for name in match.unexpected}, prefix)
            missing = [name for name in match.missing if name not in pairs and name not in copied]
            excluded.update(buffers.find_stored_ties(tensors, set(pairs.values())))
            unexpected = [n for n in match.unexpected if n not in excluded and not is_extra_state_key(n)]
            require_same_layout(
                {name: newest[name] for name in missing},
                {name: tensors[name] for name in unexpected},
                (self._labels[-1], self._labels[index]),
            )
            errors += [(name, index, -1) for name in self._find_required(missing, newest, index)]
            errors += [(name, -1, index) for name in self._find_required(unexpected, tensors, index)]
            copied.update(missing)
        if errors:
            (name, without, with_name), all_names = (
                errors[0],
                list(dict.fromkeys(error[0] for error in errors)),
            )
            more = f" (and {len(all_names) - 1} more)" if len(all_names) > 1 else ""
            is_whole_module = bool(prefix) and not all(inputs)
            raise MismatchError(
                f"{self._labels[without]} is missing the tensor {prefix + name!r}{more}, which "
                f"{self._labels[with_name]} has. Average checkpoints of one model.",
                code="missing_tensor",
                suggestions=self._suggest_exclude(["*"] if is_whole_module else all_names, prefix),
                path=self._labels[without],
                other_path=self._labels[with_name],
                tensor=prefix + name,
            )
        return aligned, list(older_names)

    def _find_required(self, names: Sequence[str], tensors: Tensors, index: int) -> list[str]:
        """Return those of `names` that must not be in only one of the newest input and the one at `index`."""
        weights = [name for name in names if not buffers.is_constant_buffer(name, tensors[name])]
        if weights and len(weights) <= _MAX_UNUSED_FRACTION * len(tensors):
            # Another release of a library omits the weights that the same model class does not use.
            (classes, versions), (other_classes, other_versions) = (
                self._checkpoints[i].producer for i in (index, -1)
            )
            if classes and classes == other_classes and versions != other_versions:
                return []
        return weights

    def _require_no_resampling(
        self, inputs: Sequence[Tensors], prefix: str, skipped: Collection[str]
    ) -> None:
        if names := validation.find_resampled_tensors(
            inputs, skipped, self._checkpoints, include_weights=self._is_one_run
        ):
            globs = {re.sub(r"\b\d+\b", "*", name) for name in names}
            is_exact = {name for glob in globs for name in fnmatch.filter(inputs[-1], glob)} == set(names)
            raise MismatchError(
                f"The values of {format_name_list([prefix + name for name in names], 3)} are independent "
                f"in {self._labels[-2]} and {self._labels[-1]}, while the other tensors only drift. "
                "The mean of a randomly redrawn tensor shrinks towards a constant.",
                code="resampled_tensor",
                suggestions=self._suggest_exclude(sorted(globs) if is_exact else names, prefix),
                path=self._labels[-1],
                tensor=prefix + names[0],
            )

    def _suggest_exclude(self, names: Sequence[str], prefix: str) -> list[Suggestion]:
        globs = [*self._options.exclude, *(prefix + name for name in names)]
        suggestion = Suggestion("take such tensors from the newest input alone", exclude=globs)
        return [suggestion] if len(names) <= _MAX_SUGGESTED_NAMES else []

    def _create_mismatch_error(
        self, inputs: Sequence[Tensors], index: int, name: str, prefix: str, copied: Collection[str]
    ) -> MismatchError:
        tensor, newest = inputs[index][name], inputs[-1][name]
        mismatched = (match_tensor_names(inputs[-1], tensors).mismatched for tensors in inputs)
        names = dict.fromkeys(
            [name, *(other for pairs in mismatched for other in pairs if other not in copied)]
        )
        return MismatchError(
            f"Tensor {prefix + name!r} is {tensor.dtype} {tensor.shape} in {self._labels[index]}, but "
            f"{newest.dtype} {newest.shape} in {self._labels[-1]}. Average checkpoints of one model.",
            code="tensor_mismatch",
            suggestions=self._suggest_exclude(list(names), prefix),
            path=self._labels[index],
            other_path=self._labels[-1],
            tensor=prefix + name,
        )

    def _plan_copy(self, name: str, tensor: Tensor, resolve_dtype: DtypeResolver) -> Tensor:
        if is_extra_state_key(name):
            return tensor
        require_readable(tensor, name, self._labels[-1])
        method: MergeMethod = "newest" if tensor.dtype in INTEGER_ITEMSIZES else "mean"
        return self._create_tensor(
            name, [tensor], method, (tensor.dtype,), resolve_dtype(name, (tensor.dtype,))
        )

    def _plan_average(
        self, name: str, column: Sequence[Tensor], is_quantized: bool, resolve_dtype: DtypeResolver
    ) -> AveragedTensor | int:
        """Return the output tensor, or the index of the first input whose shape or dtype is incompatible."""
        specs = get_prototypes(column)
        newest, dtypes = specs[-1], tuple([spec.dtype for spec in specs])
        if "unreadable" in dtypes:
            index = dtypes.index("unreadable")
            require_readable(specs[index], name, self._labels[index])
        is_integer = newest.dtype in INTEGER_ITEMSIZES
        method: MergeMethod = "equal" if is_quantized else "newest" if is_integer else "mean"
        if is_integer and self._options.integers != "auto":
            method = self._options.integers
        may_convert = method == "mean" or is_integer
        for index, spec in enumerate(specs):
            is_compatible = spec.dtype == newest.dtype or (
                may_convert and _are_same_kind(spec.dtype, newest.dtype)
            )
            if spec.shape != newest.shape or not is_compatible:
                return index
        dtype = resolve_dtype(name, dtypes) if may_convert else newest.dtype
        return self._create_tensor(name, column, method, dtypes, dtype)

    def _create_tensor(
        self, name: str, inputs: Sequence[Tensor], method: MergeMethod, dtypes: tuple[str, ...], dtype: str
    ) -> AveragedTensor:
        operation = self._operations.get((method, dtypes, dtype))
        if operation is None:
            weights = self._weights if len(inputs) == len(self._labels) else _UNIT_WEIGHT
            labels = self._labels[-len(inputs) :]
            operation = MergeOperation(method, dtypes, dtype, weights, labels, self._options.allow_nonfinite)
            self._operations[method, dtypes, dtype] = operation
        newest = inputs[-1]
        tensor = AveragedTensor(name, inputs, operation, newest.origin, object())
        first = self._first_ties.setdefault(hash((operation, newest.identity)), tensor)
        if first is not tensor and first.operation is operation:
            if all(a.identity == b.identity for a, b in zip(first.inputs, inputs, strict=True)):
                tensor.tie_key = first.tie_key
        return tensor


def _are_same_kind(first: str, second: str) -> bool:
    """Return True for two floats, two complex dtypes, or two integers of the same signedness."""
    if first in INTEGER_ITEMSIZES and second in INTEGER_ITEMSIZES:
        return first[0] == second[0]
    return any(first in kind and second in kind for kind in (FLOAT_FORMATS, COMPLEX_COMPONENT_DTYPES))


def require_same_layout(first: Tensors, second: Tensors, labels: tuple[str, str]) -> None:
    """Raise if the unmatched tensors of two checkpoints look like the same weights in another layout."""
    sizes = [sum(t.size for t in tensors.values() if t.dtype in FLOAT_FORMATS) for tensors in (first, second)]
    if sizes[0] == sizes[1] > 0:
        raise MismatchError(
            f"{labels[0]} has {format_name_list(list(first), 2)} where {labels[1]} has "
            f"{format_name_list(list(second), 2)}, with the same number of values. If this is one model, its "
            "library converted the names or the layout on saving, as between fused and per-expert weights. "
            "Load the checkpoints with that library, and save them all in the same way.",
            code="layout_mismatch",
            path=labels[1],
            tensor=next(iter(first)),
        )
