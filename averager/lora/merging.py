"""Merges one adapter of each input into the tensors, the metadata and the note of the output."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from averager.dtypes import FLOAT_FORMATS, STORAGE_DTYPES
from averager.engine.arithmetic import decode_floats, encode_floats
from averager.errors import FormatError, MismatchError, NumericError, OptionError, Suggestion
from averager.formats.adapters import (
    MERGE_REMEDY,
    Adapter,
    FactorGroup,
    LoraModule,
    MetadataUpdate,
    UnmeasurableMethod,
    load_adapter_backend,
)
from averager.lora import ranks
from averager.lora.algebra import MAX_TOTAL_RANK, MIN_RELATIVE_NORM, MeanUpdate, NonFiniteError, UpdateErrors
from averager.lora.estimation import estimate_error, estimate_normalization_error
from averager.lora.factors import CombinedFactor, FactorStack
from averager.lora.inputs import is_ignored
from averager.records import Note
from averager.state_dicts.names import Tensors
from averager.state_dicts.tensor_planner import DtypeResolver
from averager.storage.threads import map_in_threads
from averager.tensors.lazy import InMemoryTensor, Tensor

_MAX_CONCURRENT_RANK = 256  # the total rank up to which remote modules are measured concurrently


class AdapterOptions(NamedTuple):
    """The caller's options, and what the output format preserves."""

    rank: ranks.RankOption
    keeps_headers: bool  # the output has the header of the newest input
    keeps_sidecars: bool
    allow_nonfinite: bool
    for_live_model: bool = False  # a live model cannot take a new rank
    ignore_config: Sequence[str] = ()


@dataclass
class MergedAdapter:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # those that are not an elementwise mean
    notes: list[Note] = field(default_factory=list)
    modules: list[LoraModule] = field(default_factory=list)
    metadata: MetadataUpdate | None = None


@dataclass(frozen=True)
class AdapterMerger:
    """Each sequence has one item for each input, oldest first.

    Tensors that are missing or mismatched are not measured: the tensor planner rejects them.
    """

    adapters: Sequence[Adapter]
    state_dicts: Sequence[Tensors]
    labels: Sequence[str]
    weights: Sequence[float]  # they sum to 1
    options: AdapterOptions
    stores_rank: bool  # the output can specify a new rank to its loader
    is_remote: bool
    resolve_dtype: DtypeResolver

    def merge_adapters(self, copied: Collection[str]) -> MergedAdapter:
        newest = self.adapters[-1]
        if unmeasurable := next(filter(None, (adapter.unmeasurable for adapter in self.adapters)), None):
            return self._accept_unmeasurable(unmeasurable)
        try:
            if newest.modules:
                return self._merge_modules(copied)
            if newest.groups:
                return MergedAdapter(notes=self._measure_groups(newest.groups, copied))
        except NonFiniteError:
            if not self.options.allow_nonfinite or self.options.rank is not None:
                raise self._create_nonfinite_error() from None
            text = "adapter with non-finite values: the error of the mean of its factors is unknown"
            return MergedAdapter(notes=[Note(text, "adapter", is_warning=True)])
        if newest.is_linear:
            error = self._get_rounding_error(self.state_dicts[-1].keys() - set(copied))
            return MergedAdapter(notes=[ranks.create_note(ranks.RankSelection(None, error, ""))])
        return MergedAdapter()

    def _accept_unmeasurable(self, method: UnmeasurableMethod) -> MergedAdapter:
        if len(self.adapters) == 1:
            return MergedAdapter()
        ignore_config = self.options.ignore_config
        if not is_ignored(method.key, ignore_config):
            purpose = "take the elementwise mean with an unknown error"
            raise FormatError(
                f"{self.labels[-1]}: the update of this {method.name} adapter cannot be computed from its "
                f"tensors alone, so the error of their mean is unknown. {MERGE_REMEDY}",
                code="unsupported_adapter",
                suggestions=[Suggestion(purpose, ignore_config=[*ignore_config, method.key])],
                path=self.labels[-1],
                method=method.name,
            )
        text = f"{method.name} adapter: the error of the mean of its tensors is unknown, and may be large"
        return MergedAdapter(notes=[Note(text, "adapter", is_warning=True)])

    def _merge_modules(self, copied: Collection[str]) -> MergedAdapter:
        newest, options = self.adapters[-1], self.options
        modules = [module for module in newest.modules if not (module.up in copied or module.down in copied)]
        factor_names = [name for module in modules for name in (module.up, module.down)]
        if not modules or not all(map(self._is_in_all_inputs, factor_names)):
            return MergedAdapter()
        means = self._create_means(modules)
        total_rank = max(mean.total_rank for mean in means.values())
        if total_rank > MAX_TOTAL_RANK:
            reason = (
                f"the ranks of the inputs add up to {total_rank:,}, above the limit of {MAX_TOTAL_RANK:,}"
            )
            return self._merge_elementwise(means, reason, "limit_exceeded")
        if self._has_shared_factors(modules):
            return self._merge_elementwise(means, "several modules share one factor", "shared_factor")

        errors = self._measure_means(means)
        is_partial = len(modules) < len(newest.modules)
        selector = ranks.RankSelector(
            {module: self._rescale_errors(module_errors) for module, module_errors in errors.items()},
            self.labels[-1],
            can_grow=self.stores_rank and not options.for_live_model,
            fixed_rank_reason=newest.fixed_rank_reason or ("some factors are excluded" if is_partial else ""),
            rounding_error=self._get_rounding_error(factor_names),
            normalization_errors={
                module: self._estimate_normalization(module.magnitude, each.spread, each.norm)
                for module, each in errors.items()
                if module.magnitude
            },
        )
        selection = selector.select_rank(total_rank if options.rank == "exact" else options.rank)
        merged = self._build_output(means, selection.rank)
        remarks, warnings = self._describe_scale(merged.modules, modules)
        suggestions = []
        if selection.error > ranks.WARNING_ERROR and not options.for_live_model:
            suggestions = [
                suggestion
                for suggestion in selector.suggest_ranks()
                if selector.measure_rank(suggestion["rank"]).error <= ranks.WARNING_ERROR
            ]
        merged.notes.append(
            ranks.create_note(
                selection, merged.modules, remarks=remarks, warnings=warnings, suggestions=suggestions
            )
        )
        return merged

    def _merge_elementwise(
        self, means: Mapping[LoraModule, MeanUpdate], reason: str, code: str
    ) -> MergedAdapter:
        """For LoRA modules that cannot get new factors, which requires equal ranks and scales."""
        differ = any(len(set(zip(mean.up.ranks, mean.scales, strict=True))) > 1 for mean in means.values())
        if differ or self.options.rank:
            raise OptionError(
                f"{self.labels[-1]}: new factors cannot be computed, because {reason}."
                + (f" The ranks or scales of the inputs differ. {MERGE_REMEDY}" if differ else ""),
                code=code,
                suggestions=[] if differ else [Suggestion("average the factors elementwise", rank=None)],
                path=self.labels[-1],
            )
        groups = list(map(load_adapter_backend().create_product_group, means))
        return MergedAdapter(notes=self._measure_groups(groups, (), list(means)), modules=list(means))

    def _measure_groups(
        self, groups: Sequence[FactorGroup], copied: Collection[str], modules: Sequence[LoraModule] = ()
    ) -> list[Note]:
        errors, names = {}, list[str]()
        for group in groups:
            if all(name not in copied and self._is_aligned(name) for name in group.tensor_names.values()):
                error, spread = estimate_error(group, self.state_dicts, self.weights)
                error /= self._get_trained_fraction(spread)
                errors[group.name] = error + self._estimate_normalization(group.magnitude, spread)
                names += group.tensor_names.values()
        if not errors:
            return []
        selection = ranks.select_worst_estimate(errors, self._get_rounding_error(names))
        if selection.error > ranks.MAX_ERROR:
            raise NumericError(
                f"{self.labels[-1]} and the other adapters cannot be averaged elementwise: the mean of their "
                f"factors is off by about {ranks.format_percent(selection.error)} in "
                f"{selection.worst_module!r}. {MERGE_REMEDY} Or select closer checkpoints of one run.",
                code="adapter_mean_inaccurate",
                path=self.labels[-1],
                module=selection.worst_module,
            )
        return [ranks.create_note(selection, modules)]

    def _is_in_all_inputs(self, name: str) -> bool:
        return all(name in tensors for tensors in self.state_dicts)

    def _is_aligned(self, name: str) -> bool:
        return self._is_in_all_inputs(name) and all(
            tensors[name].dtype in FLOAT_FORMATS and tensors[name].shape == self.state_dicts[-1][name].shape
            for tensors in self.state_dicts
        )

    def _has_shared_factors(self, modules: Sequence[LoraModule]) -> bool:
        """New factors would differ between modules that tie only one of their two factors."""
        tensors = self.state_dicts[-1]
        pairs = {
            frozenset((tensors[module.up].identity, tensors[module.down].identity)) for module in modules
        }
        return len(frozenset[object]().union(*pairs)) < sum(map(len, pairs))

    def _create_means(self, modules: Sequence[LoraModule]) -> dict[LoraModule, MeanUpdate]:
        modules_by_input = [{module.up: module for module in adapter.modules} for adapter in self.adapters]
        means = {}
        for module in modules:
            up = self._create_stack(module.up, module, rank_axis=0 if module.transposed else 1)
            down = self._create_stack(module.down, module, rank_axis=1 if module.transposed else 0)
            scales = self._get_scales([by_name.get(module.up, module) for by_name in modules_by_input])
            means[module] = MeanUpdate(up, down, self.weights, scales)
        return means

    def _create_stack(self, name: str, module: LoraModule, rank_axis: int) -> FactorStack:
        stack = FactorStack([tensors[name] for tensors in self.state_dicts], rank_axis, module.experts)
        for label, tensor, rank in zip(self.labels, stack.tensors, stack.ranks, strict=True):
            if tensor.dtype not in FLOAT_FORMATS:
                raise NumericError(
                    f"{label}: the factor {name!r} has dtype {tensor.dtype}. Average before quantizing.",
                    code="quantized_factor",
                    path=label,
                    tensor=name,
                )
            if tensor.shape != stack.get_shape(rank):
                raise MismatchError(
                    f"Tensor {name!r} has shape {tensor.shape} in {label}, but {stack.tensors[-1].shape} in "
                    f"{self.labels[-1]}. Average adapters of one base model.",
                    code="tensor_mismatch",
                    path=label,
                    tensor=name,
                )
        return stack

    def _get_scales(self, modules: Sequence[LoraModule]) -> list[float]:
        """A scale that is not stored is assumed to be the common one, unless the inputs visibly differ."""
        known = [module.scale for module in modules if module.scale is not None]
        is_uniform = len(set(known)) <= 1 and len({module.rank for module in modules}) == 1
        for label, module in zip(self.labels, modules, strict=True):
            if module.experts != modules[-1].experts or (module.scale is None and not is_uniform):
                raise MismatchError(
                    f"The inputs differ in the rank or scale of {module.name!r}, and {label} does not store "
                    "its scale. Average checkpoints that include their adapter config.",
                    code="unknown_scale",
                    path=label,
                    module=module.name,
                )
        common_scale = known[0] if known else 1.0
        return [common_scale if module.scale is None else module.scale for module in modules]

    def _measure_means(self, means: Mapping[LoraModule, MeanUpdate]) -> dict[LoraModule, UpdateErrors]:
        is_small = all(mean.total_rank <= _MAX_CONCURRENT_RANK for mean in means.values())
        concurrent = self.is_remote and is_small
        errors = map_in_threads(MeanUpdate.measure_errors, list(means.values()), remote=concurrent)
        return dict(zip(means, errors, strict=True))

    def _get_trained_fraction(self, spread: float) -> float:
        """If the factors contain a part of the base weights, the trained update is much smaller than B A.

        That update is not stored, but it is at least as large as the spread in at least one input.
        """
        return min(max(spread, MIN_RELATIVE_NORM), 1) if self.adapters[-1].modifies_base else 1

    def _rescale_errors(self, errors: UpdateErrors) -> UpdateErrors:
        fraction = self._get_trained_fraction(errors.spread)
        return replace(errors, factor_mean=errors.factor_mean / fraction, by_rank=errors.by_rank / fraction)

    def _estimate_normalization(self, name: str | None, spread: float, norm: float = math.inf) -> float:
        if name is None or not self._is_aligned(name):
            return 0.0
        magnitudes = [tensors[name] for tensors in self.state_dicts]
        return estimate_normalization_error(magnitudes, self.weights, spread, norm)

    def _create_nonfinite_error(self) -> NumericError:
        newest = self.adapters[-1]
        names = [name for group in newest.groups for name in (*group.tensor_names.values(), group.magnitude)]
        names += [name for module in newest.modules for name in (module.down, module.up, module.magnitude)]
        options = {"allow_nonfinite": True, "rank": None} if self.options.rank else {"allow_nonfinite": True}
        for label, tensors in zip(self.labels, self.state_dicts, strict=True):
            for name in (name for name in names if name in tensors and name is not None):
                if not np.isfinite(decode_floats(tensors[name].read_array(), tensors[name].dtype)).all():
                    return NumericError(
                        f"{label}: tensor {name!r} contains NaN or an infinity. Omit this checkpoint.",
                        code="nonfinite",
                        suggestions=[Suggestion("average it anyway", **options)],
                        path=label,
                        tensor=name,
                    )
        return NumericError(
            f"{self.labels[-1]}: the adapter's update overflows float64. Check the inputs.",
            code="overflow",
            path=self.labels[-1],
        )

    def _get_dtype(self, name: str) -> str:
        return self.resolve_dtype(name, tuple(tensors[name].dtype for tensors in self.state_dicts))

    def _get_rounding_error(self, names: Iterable[str]) -> float:
        """Return an upper estimate of the relative error that rounding two factors gives their product."""
        float_names = (
            name
            for name in names
            if all(name in tensors and tensors[name].dtype in FLOAT_FORMATS for tensors in self.state_dicts)
        )
        bits = min((FLOAT_FORMATS[self._get_dtype(name)].mantissa_bits for name in float_names), default=52)
        return 0.4 * 2.0**-bits

    def _build_output(self, means: Mapping[LoraModule, MeanUpdate], rank: int | None) -> MergedAdapter:
        """The scales are those of the newest input, or 1 if the metadata specifies a new rank."""
        merged, create_metadata = MergedAdapter(), self.adapters[-1].create_metadata
        # An alpha that is a tensor is in every output, so it must always match the factors.
        stores_rank = self.stores_rank or any(module.alpha for module in means)
        if rank and stores_rank and create_metadata and any(module.rank != rank for module in means):
            merged.metadata = create_metadata(rank)
        # The two factors of a module are written consecutively.
        compute_coefficients = functools.lru_cache(1)(MeanUpdate.compute_coefficients)

        def get_matrix(mean: MeanUpdate, rank: int, scale: float, index: int) -> np.ndarray:
            return compute_coefficients(mean, rank, scale)[index]

        for module, mean in means.items():
            scale = 1.0 if merged.metadata else mean.scales[-1]
            merged.modules.append(module._replace(rank=rank or module.rank, scale=module.scale and scale))
            if rank:
                for index, (name, stack) in enumerate([(module.up, mean.up), (module.down, mean.down)]):
                    matrix = functools.partial(get_matrix, mean, rank, scale, index)
                    merged.tensors[name] = CombinedFactor(name, stack, rank, self._get_dtype(name), matrix)
            if module.bias and set(mean.scales) != {scale} and self._is_in_all_inputs(module.bias):
                merged.tensors[module.bias] = self._create_bias(module.bias, module, mean, scale)
            if module.alpha:
                new_rank = rank if merged.metadata else None
                merged.tensors[module.alpha] = self._create_alpha(module.alpha, new_rank)
        return merged

    def _create_bias(self, name: str, module: LoraModule, mean: MeanUpdate, scale: float) -> Tensor:
        coefficients = np.multiply(mean.weights, mean.scales)[:, None] / scale
        stack = self._create_stack(name, module, rank_axis=1)
        return CombinedFactor(name, stack, 1, self._get_dtype(name), coefficients)

    def _create_alpha(self, name: str, new_rank: int | None) -> Tensor:
        """An alpha is never averaged, and is widened to float32 if its dtype would round it."""
        newest = self.state_dicts[-1][name]
        value = np.array([new_rank or newest.to_numpy().item()], np.float64)
        dtype = self.resolve_dtype(name, (newest.dtype,)) if newest.dtype in FLOAT_FORMATS else "int64"
        stored = value.astype(STORAGE_DTYPES[dtype])
        if dtype in FLOAT_FORMATS and not (
            encode_floats(value, dtype, stored) and decode_floats(stored, dtype) == value
        ):
            stored, dtype = value.astype(np.float32), "float32"
        return InMemoryTensor(stored.reshape(newest.shape), dtype, newest.origin)

    def _describe_scale(
        self, output_modules: Sequence[LoraModule], input_modules: Sequence[LoraModule]
    ) -> tuple[list[str], list[str]]:
        """Return the remarks and the warnings about scales that an input or the output does not store."""
        remarks, warnings, newest = [], [], self.adapters[-1]
        unknown = [
            label
            for label, adapter in zip(self.labels, self.adapters, strict=True)
            if adapter.alpha is None and any(module.scale is None for module in adapter.modules)
        ]
        if len(self.labels) > 1 and len(unknown) == len(self.labels) and not newest.unreadable_config:
            remarks.append("no input stores its scale, so this assumes equal scales")
        elif len(self.labels) > 1 and unknown:
            warnings.append(f"the scale of {unknown[0]} is unknown, so this assumes equal scales")
        scales = {module.scale for module in output_modules}
        loses_header = newest.create_metadata and not newest.sidecar_name and scales != {1.0}
        is_stored = self.stores_rank or output_modules[0].alpha
        if not is_stored and (loses_header or output_modules != input_modules):
            value = f", {output_modules[0].scale:g}" if len(scales) == 1 and output_modules[0].scale else ""
            warnings.append(
                f"the output stores no rank or scale; load it with the newest input's scale{value}"
            )
        return remarks, warnings
