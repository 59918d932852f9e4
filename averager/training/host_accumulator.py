"""The reference running average: float64 state in host memory, validated before each update.

The stored form of one decay:

    dtypes      every tensor's name and dtype
    values      sums or moving averages, as float64 or complex128
    constants   for sums of float64 tensors: the elements that never changed, and NaN elsewhere
    held        tensors that never changed or are not averaged, as they are
    ties        for a name that is stored under another name, that name

Version 1 had only the first three, with integers and extra state among the values.
"""

import collections
import copy
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from averager.dtypes import INTEGER_ITEMSIZES
from averager.engine import accumulation
from averager.engine.job import Job
from averager.formats import memory, registry
from averager.state_dicts.buffers import find_quantized_weights, find_state_buffers
from averager.state_dicts.builder import FlatStateDict
from averager.storage.threads import start_thread
from averager.tensors.lazy import InMemoryTensor, Tensor, TensorSpec
from averager.training import model_state
from averager.training.accumulator import AveragedState, create_numeric_error
from averager.training.decay import DecaySchedule
from averager.training.host_tensors import (
    BatchedSamples,
    Sample,
    TensorAccumulator,
    compare_with_values,
    get_widest_dtype,
    to_flat_bits,
)
from averager.training.live_state import LiveTensor, match_swap_targets, rename_tensors, validate_compatible

type Accumulators = Mapping[str, TensorAccumulator]


class HostAccumulator:
    """An `Accumulator` whose state is in numpy arrays."""

    sharding = None

    def __init__(self, schedules: Sequence[DecaySchedule]) -> None:
        self.schedules = schedules
        self.source: Any = None
        self._averages: list[Accumulators] = [{} for _ in schedules]
        self._specs: Mapping[str, Tensor] = {}
        self._copied_names: Collection[str] = ()
        self._extras: Mapping[str, Any] = {}
        self._auxiliary_tensor_names: Collection[str] = ()
        self._framework: str | None = None  # None for numpy

    def attach(self, source: Any, averaged_names: Collection[str]) -> None:
        """The state is independent of the model."""

    def raise_deferred_error(self) -> None:
        """`update` raises every error itself."""

    def update(self, source: Any, label: str) -> Mapping[str, Tensor]:
        state = model_state.read_model_state(source, label)
        tensors = model_state.materialize_tensors(rename_tensors(state.tensors, self._specs, label), Job())
        sample = _HostSample(tensors, label)
        updates = [_Update(*pair, sample) for pair in zip(self._averages, self.schedules, strict=True)]
        helpers, extras = memory.find_framework_helpers(source), copy.deepcopy(state.extras)

        def commit_updates() -> None:
            self._averages = [update.apply() for update in updates]
            self._copied_names, self._auxiliary_tensor_names = (
                sample.copied_names,
                state.auxiliary_tensor_names,
            )
            self._extras, self._framework = extras, helpers and helpers.TAG
            if self._specs.keys() != tensors.keys():
                self._specs = _describe_accumulators(self._averages[0])

        committed = start_thread(commit_updates)  # Ctrl-C must not leave some tensors updated and others not
        try:
            committed.result()
        finally:
            committed.exception()
        return tensors

    def reset(self, index: int) -> None:
        self._averages[index] = {}

    def compute_average(self, index: int, *, is_rounded: bool, is_needed: bool = True) -> AveragedState:
        accumulators = self._averages[index]
        means = {
            each: self._compute_mean(index, each, each.dtype if is_rounded else get_widest_dtype(each.dtype))
            for each in set(accumulators.values())
        }
        tensors = {name: means[accumulator] for name, accumulator in accumulators.items()}
        copied = [
            name for name in tensors if name in self._copied_names or tensors[name].dtype in INTEGER_ITEMSIZES
        ]
        return AveragedState(
            FlatStateDict(tensors, copy.deepcopy(self._extras), self._auxiliary_tensor_names), copied
        )

    def _compute_mean(self, index: int, accumulator: TensorAccumulator, dtype: str) -> InMemoryTensor:
        schedule = self.schedules[index]
        return accumulator.compute_mean(schedule.sample_count if schedule.is_uniform else 1, dtype)

    def iterate_assignments(
        self, index: int, targets: Mapping[str, LiveTensor], label: str
    ) -> Iterator[tuple[LiveTensor, LiveTensor]]:
        accumulators = self._averages[index]
        for name, target in match_swap_targets(_describe_accumulators(accumulators), targets, label).items():
            accumulator = accumulators[name]
            if target.is_frozen and accumulator.value and accumulator.has_value(target.copy_to_memory()):
                continue  # a frozen base model then needs no backup
            mean = self._compute_mean(index, accumulator, target.dtype)
            yield target, LiveTensor(target.operations.to_native(mean))

    def export_state(self, *, gather: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        averages = {str(index): self._export_average(average) for index, average in enumerate(self._averages)}
        metadata = {"auxiliary": sorted(self._auxiliary_tensor_names)}
        return metadata, {"averages": averages, "extras": copy.deepcopy(dict(self._extras))}

    def _export_average(self, accumulators: Accumulators) -> dict[str, Any]:
        stored: dict[str, Any] = {key: {} for key in ("dtypes", "values", "constants", "held", "ties")}
        first_names: dict[TensorAccumulator, str] = {}
        for name, accumulator in accumulators.items():
            stored["dtypes"][name] = accumulator.dtype
            if first_names.setdefault(accumulator, name) != name:
                stored["ties"][name] = first_names[accumulator]
            elif accumulator.value is not None:
                stored["held"][name] = self._copy_to_native(accumulator.value.array, accumulator.dtype)
            elif accumulator.state is not None:
                dtype = get_widest_dtype(accumulator.dtype)
                values = accumulator.state.view(dtype).reshape(accumulator.shape)
                stored["values"][name] = self._copy_to_native(values, dtype)
                if accumulator.constants is not None:
                    stored["constants"][name] = self._copy_to_native(accumulator.constants, "float64")
        return stored

    def _copy_to_native(self, array: Any, dtype: str) -> Any:
        tensor = InMemoryTensor(array.copy(), dtype)
        if self._framework is None:
            return tensor.to_numpy()
        return registry.import_framework_helpers(self._framework).to_native_tensor(tensor)

    def import_state(self, metadata: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        for index, schedule in enumerate(self.schedules):
            if not schedule.sample_count:
                continue
            stored = state["averages"][str(index)]
            names, ties = list(stored["dtypes"]), stored["ties"]
            if not names:
                raise ValueError("it counts updates, but contains no tensors")
            distinct = {name: _import_accumulator(stored, name) for name in names if name not in ties}
            self._averages[index] = average = {name: distinct[ties.get(name, name)] for name in names}
            self._specs = _describe_accumulators(average)
            values = {name: each.value or self._specs[name] for name, each in average.items()}
            self._copied_names = _find_unaveraged_names(values)
            helpers = memory.find_framework_helpers([stored["values"], stored["held"]])
            self._framework = helpers and helpers.TAG
        self._extras, self._auxiliary_tensor_names = (
            copy.deepcopy(state["extras"]),
            set(metadata["auxiliary"]),
        )


def upgrade_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    dtypes = state["dtypes"].items()
    names = [name for name, dtype in dtypes if dtype in INTEGER_ITEMSIZES or memory.is_extra_state_key(name)]
    held = {name: state["values"][name] for name in names}
    return {**state, "held": held, "ties": {}, "extras": {}, "followers": []}


def _import_accumulator(stored: Mapping[str, Any], name: str) -> TensorAccumulator:
    def copy_entry(key: str, dtype: str) -> InMemoryTensor:
        tensor = memory.to_tensor(stored[key][name])
        if not isinstance(tensor, InMemoryTensor) or tensor.dtype != dtype:
            raise ValueError(f"{name!r} is not a {dtype} tensor")
        return InMemoryTensor(tensor.array.copy(), dtype)

    dtype = stored["dtypes"][name]
    if name in stored["held"]:
        value = copy_entry("held", dtype)
        return TensorAccumulator(dtype, value.shape, value)
    values = copy_entry("values", get_widest_dtype(dtype))
    state = to_flat_bits(values)[0]
    constants = (
        copy_entry("constants", "float64").array.reshape(state.shape) if name in stored["constants"] else None
    )
    return TensorAccumulator(dtype, values.shape, None, state, constants, bool(np.isinf(state).any()))


def _describe_accumulators(accumulators: Accumulators) -> dict[str, Tensor]:
    return {name: TensorSpec(each.dtype, each.shape, id(each)) for name, each in accumulators.items()}


def _find_unaveraged_names(tensors: Mapping[str, Tensor]) -> set[str]:
    """Return the float tensors that are state rather than weights. Only one with values can be a mask."""
    masks = model_state.find_masks(
        tensors, lambda tensor: tensor if isinstance(tensor, InMemoryTensor) else None
    )
    return find_state_buffers(tensors) | masks | set(filter(memory.is_extra_state_key, tensors))


class _HostSample:
    """The tensors of one update, with what all decays share."""

    def __init__(self, tensors: Mapping[str, InMemoryTensor], label: str) -> None:
        self.tensors, self.label = tensors, label
        self.copied_names = _find_unaveraged_names(tensors)
        self._copies: dict[str, TensorAccumulator] = {}

    @cached_property
    def quantized_names(self) -> set[str]:
        return find_quantized_weights(self.tensors)

    def copy_value(self, name: str) -> TensorAccumulator:
        if name not in self._copies:
            self._copies[name] = TensorAccumulator.from_value(self.tensors[name])
        return self._copies[name]


class _Update:
    """One update of one decay. The constructor validates and allocates; only `apply` changes the state."""

    def __init__(self, previous: Accumulators, schedule: DecaySchedule, sample: _HostSample) -> None:
        self._previous, self._schedule, self._sample = previous, schedule, sample
        self._rate = None if schedule.is_uniform else schedule.compute_rate()
        self._changed: dict[str, Sample] = {}
        self._reused: set[TensorAccumulator] = set()

        first_names = self._find_first_tied_names()
        distinct = dict.fromkeys(first_names.values())
        constant = [name for name in distinct if name in previous and previous[name].value]
        are_equal = compare_with_values([(previous[name], sample.tensors[name]) for name in constant])
        unchanged = set(itertools.compress(constant, are_equal))
        updated = {name: previous[name] if name in unchanged else self._prepare(name) for name in distinct}
        self._accumulators = {name: updated[first_name] for name, first_name in first_names.items()}
        self._batches = BatchedSamples(self._changed.values())
        self._validate_values()

    def apply(self) -> Accumulators:
        for accumulator, tensor in self._changed.values():
            accumulator.discard_changed_constants(tensor)
        self._batches.accumulate(self._rate)
        self._schedule.sample_count += 1
        return self._accumulators

    def _find_first_tied_names(self) -> dict[str, str]:
        """Map each name to the first name that has been tied to it in every update."""
        name_counts = collections.Counter(self._previous.values())
        first_by_tie: dict[Hashable, str] = {}
        first_names = {}
        for name, tensor in self._sample.tensors.items():
            accumulator = self._previous.get(name)
            is_untied = accumulator is not None and name_counts[accumulator] == 1
            first_names[name] = (
                name if is_untied else first_by_tie.setdefault((accumulator, tensor.identity), name)
            )
        return first_names

    def _prepare(self, name: str) -> TensorAccumulator:
        """Return the accumulator of a tensor that is new or has changed."""
        sample, previous = self._sample, self._previous.get(name)
        tensor = sample.tensors[name]
        if name in sample.copied_names:
            return sample.copy_value(name)
        if previous is None:
            if tensor.dtype not in INTEGER_ITEMSIZES:
                if any(
                    np.isnan(values).any() for _, values in accumulation.decode_blocks(*to_flat_bits(tensor))
                ):
                    raise create_numeric_error("nan_value", name, sample.label)
            return sample.copy_value(name)
        if previous.shape != tensor.shape or previous.dtype != tensor.dtype:
            validate_compatible(name, tensor, previous.dtype, previous.shape, sample.label)
        if previous.value is None:
            accumulator = previous.copy() if previous in self._reused else previous  # a copy if it was untied
            self._reused.add(previous)
        elif tensor.array.size > 1 and name in sample.quantized_names:
            raise create_numeric_error("quantized_mismatch", name, sample.label)
        elif tensor.dtype in INTEGER_ITEMSIZES:
            return sample.copy_value(name)
        else:
            accumulator = previous.promote_to_float64(self._schedule.sample_count, self._rate)
        self._changed[name] = accumulator.widen_dtype(tensor.dtype), tensor
        return self._changed[name][0]

    def _validate_values(self) -> None:
        """One fast pass accepts nearly every update. Only extreme values need a trial update."""
        are_all_safe = self._batches.are_in_safe_range()
        for name, (accumulator, tensor) in self._changed.items():
            is_safe = are_all_safe or BatchedSamples([(accumulator, tensor)]).are_in_safe_range()
            if accumulator.has_infinity or not is_safe:
                if code := accumulator.find_error_code(tensor, self._rate):
                    raise create_numeric_error(code, name, self._sample.label)
