"""A running average whose state lies beside each tensor or shard of a live model.

Tensors are classified once. An update then compares a fingerprint of the model and runs the framework's
updater, with no synchronisation and no communication. What is not averaged is read from the model.

The stored form:

    values      for each decay, the state of each averaged tensor; a tied tensor is stored once
    buffers     the tensors that are not averaged, except frozen parameters and quantized codes
    extras      modules' extra state that is no tensor
"""

import copy
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from averager.dtypes import COMPLEX_COMPONENT_DTYPES, INTEGER_ITEMSIZES, ITEMSIZES
from averager.errors import MismatchError, SelectionError, format_name_list
from averager.formats import memory
from averager.state_dicts.buffers import find_quantized_weights, find_state_buffers
from averager.state_dicts.builder import FlatStateDict
from averager.tensors.lazy import InMemoryTensor, Tensor, TensorSpec, require_readable
from averager.training import live_state, model_state
from averager.training.accumulator import AveragedState, create_numeric_error
from averager.training.decay import DecaySchedule
from averager.training.host_tensors import TensorAccumulator, to_flat_bits
from averager.training.live_state import LiveTensor
from averager.training.operations import Operations, Sharding, Updater, UpdateTask

_LABEL = "the model"


@dataclass(eq=False)
class _State:
    """The averages of one tensor, one for each decay. Tied names share it."""

    averages: list[LiveTensor]
    is_initialized: bool = False
    is_rejected: bool = False  # every sample so far was non-finite
    has_infinity: bool = False


class DeviceAccumulator:
    """An `Accumulator` whose state is in the framework's own tensors."""

    def __init__(self, schedules: Sequence[DecaySchedule], dtype: str) -> None:
        self.schedules, self._dtype = schedules, dtype
        self._specs: dict[str, Tensor] = {}
        self._states: dict[str, _State] = {}
        self._tensors: Mapping[str, LiveTensor] = {}  # the model's, or until it is attached, loaded buffers
        self._extras: Mapping[str, Any] = {}
        self._auxiliary_tensor_names: Collection[str] = ()
        self._copied_names: set[str] | None = None  # never averaged; None until the tensors are classified
        self._quantized_names: set[str] = set()
        self._versions: dict[str, tuple[Hashable, int]] = {}  # of stateless tensors, at the latest update
        self._invalid_names: set[str] = set()
        self._updaters: dict[Operations, Updater] = {}
        self._fingerprint: Hashable = None
        self._volatile_names: set[str] = set()  # of which `state_dict` returns copies
        self.source: Any = None

    @property
    def sharding(self) -> Sharding | None:
        tensors = [*self._tensors.values(), *(state.averages[0] for state in self._states.values())]
        return live_state.get_widest_sharding(tensor.sharding for tensor in tensors)

    def attach(self, source: Any, averaged_names: Collection[str]) -> None:
        self._versions = {}
        self._bind(source, _LABEL, averaged_names)

    def update(self, source: Any, label: str) -> Mapping[str, Tensor]:
        fingerprint = live_state.compute_fingerprint(source)
        if fingerprint is None or fingerprint != self._fingerprint:
            self._bind(source, label, ())
            self._prepare_updaters(source, label, can_cache=fingerprint is not None)
        rates = [schedule.compute_rate() for schedule in self.schedules]
        for operations, updater in self._updaters.items():
            with operations.enter_raw_mode():
                updater.update_states(rates)
        for schedule in self.schedules:
            schedule.sample_count += 1
        return self._tensors

    def reset(self, index: int) -> None:
        """The next sample has the rate 1, and overwrites the state."""

    def _bind(self, source: Any, label: str, averaged_names: Collection[str]) -> None:
        """Reference the tensors of `source`, and put each state beside its tensor."""
        live = live_state.read_live_state(source, label)
        tensors = live_state.rename_tensors(live.tensors, self._specs, label)
        if self._copied_names is None:
            self._classify_tensors(tensors)
        assert self._copied_names is not None
        averaged = {
            name: tensor
            for name, tensor in tensors.items()
            if name in self._states or name in averaged_names or self._is_averaged(name, tensor, label)
        }
        for name, tensor in averaged.items():
            self._validate_tensor(name, tensor, label)
        self._fingerprint = None
        placed: dict[Hashable, _State] = {}
        reused: set[_State] = set()
        for name, tensor in averaged.items():
            state = self._states.get(name)
            if (key := (state, tensor.identity)) not in placed:
                placed[key] = self._place_state(state, tensor, must_copy=state in reused)
                reused.add(placed[key])
            self._states[name] = placed[key]
        self._specs = {
            name: TensorSpec(t.dtype, t.shape, (t.identity, self._states.get(name)))
            for name, t in tensors.items()
        }
        self._tensors, self._extras, self.source = tensors, live.extras, source
        self._auxiliary_tensor_names = live.auxiliary_tensor_names

    def _classify_tensors(self, tensors: Mapping[str, LiveTensor]) -> None:
        def read_candidate(tensor: LiveTensor) -> Tensor | None:
            is_excluded = tensor.is_trainable or tensor.sharding or tensor.local is None
            return None if is_excluded else tensor.copy_to_memory()

        readable = {name: tensor for name, tensor in tensors.items() if tensor.local is not None}
        self._quantized_names = find_quantized_weights(readable)
        self._copied_names = find_state_buffers(readable) | model_state.find_masks(readable, read_candidate)

    def _is_averaged(self, name: str, tensor: LiveTensor, label: str) -> bool:
        if memory.is_extra_state_key(name) or name in (self._copied_names or ()) or tensor.local is None:
            return False
        if name in self._quantized_names:
            if tensor.is_trainable or self._was_modified(name, tensor):
                raise create_numeric_error("quantized_mismatch", name, label)
            return False
        # A parameter that is frozen only at the time of the update, as in adversarial training, is trained.
        return tensor.dtype not in INTEGER_ITEMSIZES and (
            not tensor.is_frozen or self._was_modified(name, tensor)
        )

    def _was_modified(self, name: str, tensor: LiveTensor) -> bool:
        identity, version = self._versions.get(name, (None, 0))
        return identity == tensor.identity and version != tensor.operations.get_version(tensor.native)

    def _validate_tensor(self, name: str, tensor: LiveTensor, label: str) -> None:
        require_readable(tensor.spec, name, label)
        if (state := self._states.get(name)) is None:
            return
        average = state.averages[0]
        live_state.validate_compatible(name, tensor, average.dtype, average.shape, label)
        _validate_sharding(name, tensor, average)

    def _place_state(self, state: _State | None, tensor: LiveTensor, *, must_copy: bool) -> _State:
        """Return a state with the device, layout and sharding of `tensor`."""
        dtype, operations = _get_state_dtype(tensor.dtype, self._dtype), tensor.operations
        if state is None:
            return _State([tensor.allocate_like(dtype) for _ in self.schedules])
        first = state.averages[0]
        if not must_copy and (first.operations, first.sharding, first.dtype) == (
            operations,
            tensor.sharding,
            dtype,
        ):
            if operations.get_layout(first.local) == operations.get_layout(tensor.local):
                return state
        averages = [tensor.allocate_like(dtype) for _ in self.schedules]
        for average, previous in zip(averages, state.averages, strict=True):
            average.assign(previous)
        return _State(averages, state.is_initialized, state.is_rejected, state.has_infinity)

    def _prepare_updaters(self, source: Any, label: str, *, can_cache: bool) -> None:
        tasks: dict[Operations, list[UpdateTask]] = {operations: [] for operations in self._updaters}
        for state, name in self._get_first_names().items():
            tensor = self._tensors[name]
            if not state.is_initialized:
                self._initialize_state(name, state, tensor)
            if state.is_initialized and 0 not in tensor.local.shape:
                states = [average.local for average in state.averages]
                task = UpdateTask(
                    name, tensor.dtype, tensor.local, state.averages[0].dtype, states, state.has_infinity
                )
                tasks.setdefault(tensor.operations, []).append(task)
        for operations in tasks:
            if operations not in self._updaters:
                self._updaters[operations] = operations.create_updater()
            with operations.enter_raw_mode():
                self._updaters[operations].set_tasks(tasks[operations])
        self._versions = {
            name: (tensor.identity, tensor.operations.get_version(tensor.native))
            for name, tensor in self._tensors.items()
            if name not in self._states and tensor.local is not None
        }
        if can_cache and all(state.is_initialized for state in self._states.values()):
            self._volatile_names = live_state.find_volatile_names(source, self._tensors, label)
            if self._volatile_names.isdisjoint(self._states):
                self._fingerprint = live_state.compute_fingerprint(source)

    def _initialize_state(self, name: str, state: _State, tensor: LiveTensor) -> None:
        """Copy the first sample. This is the only synchronisation, once for each tensor."""
        for average in state.averages:
            average.assign(tensor)
        namespace, values = tensor.operations.namespace, state.averages[0].local
        state.has_infinity = not namespace.isfinite(values).all()
        # A buffer may have infinities that never change, as an attention mask does.
        state.is_rejected = state.has_infinity and bool(tensor.is_trainable or namespace.isnan(values).any())
        state.is_initialized = not state.is_rejected
        if state.is_rejected:
            self._invalid_names.add(name)
            state.averages = [average.allocate_like(average.dtype) for average in state.averages]

    def _get_first_names(self) -> dict[_State, str]:
        first_names: dict[_State, str] = {}
        for name, state in self._states.items():
            first_names.setdefault(state, name)
        return first_names

    def raise_deferred_error(self) -> None:
        names = self._invalid_names.union(
            *(updater.pop_invalid_names() for updater in self._updaters.values())
        )
        names |= {name for name, state in self._states.items() if state.is_rejected}
        self._invalid_names = set()
        if sharding := self.sharding:
            names = set().union(*sharding.gather_objects(names))
        if names:
            raise create_numeric_error("nonfinite_value", min(names), "an earlier update")
        for name in self._quantized_names & self._tensors.keys():
            if self._was_modified(name, self._tensors[name]):
                raise create_numeric_error("quantized_mismatch", name, _LABEL)

    def _read_unaveraged(self) -> tuple[Mapping[str, LiveTensor], Mapping[str, Any]]:
        """Return the model's tensors and extra state, with what is not referenced read again."""
        if self.source is None or not (self._extras or self._volatile_names):
            return self._tensors, self._extras
        live = live_state.read_live_state(self.source, _LABEL)
        fresh = {name: live.tensors[name] for name in self._volatile_names & live.tensors.keys()}
        return {**self._tensors, **fresh}, live.extras

    def _get_value(
        self, index: int, name: str, tensors: Mapping[str, LiveTensor], dtype: str | None
    ) -> LiveTensor:
        """Return one tensor of an average. A state is rounded once to `dtype`, unless that is None."""
        state = self._states.get(name)
        if state and state.is_initialized:
            return _round_state(state.averages[index], dtype) if dtype else state.averages[index]
        if name not in tensors:
            missing = [name for name in self._specs if name not in tensors and name not in self._states]
            raise SelectionError(
                f"The loaded state does not contain {format_name_list(missing or [name], 3)}, which are "
                "frozen. Call attach(model) or update(model) first.",
                code="model_not_attached",
                tensor=name,
            )
        return tensors[name]

    def compute_average(self, index: int, *, is_rounded: bool, is_needed: bool = True) -> AveragedState:
        tensors, extras = self._read_unaveraged()
        distinct: dict[Hashable, InMemoryTensor | None] = {}
        for name, spec in self._specs.items():
            if spec.identity not in distinct:
                value = self._get_value(index, name, tensors, spec.dtype if is_rounded else None)
                require_readable(value.spec, name, _LABEL)
                whole = value.gather()
                distinct[spec.identity] = whole.copy_to_memory() if is_needed else None
        result = {name: tensor for name, spec in self._specs.items() if (tensor := distinct[spec.identity])}
        copied = [
            name for name in self._specs if not (name in self._states and self._states[name].is_initialized)
        ]
        return AveragedState(
            FlatStateDict(result, copy.deepcopy(extras), self._auxiliary_tensor_names), copied
        )

    def iterate_assignments(
        self, index: int, targets: Mapping[str, LiveTensor], label: str
    ) -> Iterator[tuple[LiveTensor, LiveTensor]]:
        # The model itself supplies what is not averaged, also where its shape has changed since the update.
        is_own = self.source is None or any(
            name in targets and targets[name].address == tensor.address
            for name, tensor in self._tensors.items()
            if tensor.size
        )
        specs = {
            name: spec
            for name, spec in self._specs.items()
            if not is_own or (name in self._states and self._states[name].is_initialized)
        }
        if is_own:
            targets = {name: t for name, t in targets.items() if name in specs or name not in self._specs}
        for name, target in live_state.match_swap_targets(specs, targets, label).items():
            value = self._get_value(index, name, self._tensors, target.dtype)
            _validate_sharding(name, target, value)
            yield target, value

    def export_state(self, *, gather: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        def export_tensor(tensor: LiveTensor) -> Any:
            return (tensor.gather() if gather else tensor).copy_to_host()

        tensors, extras = self._read_unaveraged()
        first_names = self._get_first_names()
        values = {
            str(index): {name: export_tensor(state.averages[index]) for state, name in first_names.items()}
            for index in range(len(self.schedules))
        }
        buffers = {
            name: export_tensor(tensor)
            for name, tensor in tensors.items()
            if not (name in self._states or name in self._quantized_names or tensor.is_frozen)
        }
        metadata = {
            "tensors": {name: [spec.dtype, spec.shape] for name, spec in self._specs.items()},
            "averaged": {
                name: first_names[state] for name, state in self._states.items() if state.is_initialized
            },
            "auxiliary": sorted(self._auxiliary_tensor_names),
        }
        return metadata, {"values": values, "buffers": buffers, "extras": copy.deepcopy(dict(extras))}

    def import_state(self, metadata: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        stored = (
            [state["values"][str(index)] for index in range(len(self.schedules))]
            if metadata["averaged"]
            else []
        )
        if missing := [name for name in metadata["averaged"].values() if name not in stored[0]]:
            raise MismatchError(
                f"The state contains no average of {format_name_list(missing, 3)}. A distributed checkpoint "
                "fills only existing tensors: call attach(model) before loading it, with the names of "
                "parameters that are now frozen in `averaged`.",
                code="model_not_attached",
                tensors=missing,
            )
        distinct = {
            name: _import_state([values[name] for values in stored], name)
            for name in dict.fromkeys(metadata["averaged"].values())
        }
        self._states = {name: distinct[first_name] for name, first_name in metadata["averaged"].items()}
        self._specs = {
            name: TensorSpec(dtype, tuple(shape), self._states.get(name, name))
            for name, (dtype, shape) in metadata["tensors"].items()
        }
        for name, each in self._states.items():
            if any(average.shape != self._specs[name].shape for average in each.averages):
                raise ValueError(f"the average of {name!r} does not have the shape {self._specs[name].shape}")
        self._tensors = {name: LiveTensor(t, name).clone() for name, t in state.get("buffers", {}).items()}
        self._extras = copy.deepcopy(state.get("extras", {}))
        self._auxiliary_tensor_names = set(metadata["auxiliary"])


def _import_state(natives: Sequence[Any], name: str) -> _State:
    averages = [LiveTensor(native, name) for native in natives]
    if any(average.dtype not in ("float32", "float64", *COMPLEX_COMPONENT_DTYPES) for average in averages):
        raise ValueError(f"the average of {name!r} is {averages[0].dtype}")
    namespace = averages[0].operations.namespace
    has_infinity = not all(namespace.isfinite(average.local).all() for average in averages)
    return _State([LiveTensor(each.copy_to_host()) for each in averages], True, has_infinity=has_infinity)


def _get_state_dtype(tensor_dtype: str, requested: str) -> str:
    """A state is never narrower than its tensor."""
    if tensor_dtype in COMPLEX_COMPONENT_DTYPES:
        return "complex128" if requested == "float64" else tensor_dtype
    return "float64" if tensor_dtype == "float64" else requested


def _round_state(state: LiveTensor, dtype: str) -> LiveTensor:
    if state.dtype == "float64" and ITEMSIZES[dtype] < 4:  # frameworks round twice, through float32
        local = state.copy_to_memory()
        rounded = TensorAccumulator(dtype, local.shape, state=to_flat_bits(local)[0]).compute_mean(1, dtype)
        result = state.allocate_like(dtype)
        state.operations.assign(result.local, state.operations.to_native(rounded))
        return result
    return state.wrap_local(state.operations.cast(state.local, dtype))


def _validate_sharding(name: str, tensor: LiveTensor, average: LiveTensor) -> None:
    if not tensor.can_assign(average):
        raise MismatchError(
            f"Tensor {name!r} is sharded differently in the model ({tensor.sharding}) and in the running "
            f"average ({average.sharding}). Save the state with state_dict(gather=True) or in a distributed "
            "checkpoint, which any number of ranks can load.",
            code="sharding_mismatch",
            tensor=name,
        )
