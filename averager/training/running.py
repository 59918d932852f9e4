"""`RunningAverage`: averages that are updated during training."""

import functools
import json
import numbers
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Unpack

from averager.api import Average, Source
from averager.errors import OptionError, SelectionError
from averager.formats import memory, registry
from averager.options import OutputOptions, Path
from averager.training.accumulator import Accumulator
from averager.training.decay import UNIFORM, Decay, DecaySchedule, parse_decay
from averager.training.device_accumulator import DeviceAccumulator
from averager.training.host_accumulator import HostAccumulator, upgrade_version_1
from averager.training.lora_error import LoraErrorEstimator
from averager.training.running_output import AverageReader
from averager.training.swapping import WeightSwap

STATE_VERSION = 3


class RunningAverage(memory.AverageProvider):
    """The mean of all updates (SWA), or moving averages m = d * m + (1 - d) * x (EMA).

    The first update is copied. Integers, and state that is not a weight, are not averaged. All methods
    are thread-safe. If the model is sharded, every rank must call `average`, `swap_weights`, `swap_in`
    and `state_dict`; `update` never communicates.

    Args:
        decay: The decay d per call of `update`, in [0, 1). "power:SIGMA" is a decay that grows with the
            run, so that the average spans a fixed fraction of it; 0.05 is a good default. None or
            "uniform" is the mean. A list keeps several averages.
        warmup: Limit a numeric decay to (1 + t) / (10 + t), after t updates.
        update_every: Read the model only at the calls 1, k + 1, 2k + 1 and so on. The decays of the
            skipped calls are applied then, so the time constant stays the same.
        device: None keeps the state in host memory, in float64. "model" keeps it beside each tensor or
            shard, and keeps none for frozen parameters.
        dtype: The dtype of the state with `device="model"`: "float32" (the default) or "float64".

    Raises:
        OptionError: If an argument is invalid.

    Example:
        >>> import numpy as np
        >>> from averager import RunningAverage
        >>> ema = RunningAverage(decay=[0.75, "uniform"], device="model")
        >>> for value in (0, 8):
        ...     ema.update({"weight": np.float32([value])})
        >>> ema.average(decay=0.75)["weight"], ema.average(decay="uniform")["weight"]
        (array([2.], dtype=float32), array([4.], dtype=float32))
    """

    def __init__(
        self,
        *,
        decay: Decay | Sequence[Decay] | None = None,
        warmup: bool = False,
        update_every: int = 1,
        device: Literal["model"] | None = None,
        dtype: str | None = None,
    ) -> None:
        self._is_list = isinstance(decay, list | tuple) and len(decay) > 0
        values: Any = decay if self._is_list else [UNIFORM if decay is None else decay]
        self._decays = tuple(map(parse_decay, values))
        is_count = isinstance(update_every, numbers.Integral) and not isinstance(update_every, bool)
        dtype_name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2] if dtype is not None else None
        _require(len(set(self._decays)) == len(self._decays), "decay", decay, "distinct values")
        _require(isinstance(warmup, bool), "warmup", warmup, "True or False")
        _require(is_count and update_every >= 1, "update_every", update_every, "a positive integer")
        _require(device in (None, "model"), "device", device, "None or 'model'")
        _require(dtype_name in (None, "float32", "float64"), "dtype", dtype, "'float32' or 'float64'")
        _require(device or dtype_name != "float32", "dtype", dtype, "'float64', unless `device` is 'model'")
        self._warmup, self._update_every = warmup, int(update_every)
        self._device, self._dtype = device, dtype_name or "float32"
        self._accumulator = self._create_accumulator([0] * len(self._decays))
        self._lora_estimator = LoraErrorEstimator(len(self._decays))
        self._get_model: Callable[[], Any] = lambda: None
        self._count = 0
        self._swap: WeightSwap | None = None
        self._lock = threading.RLock()

    @property
    def decay(self) -> Decay | list[Decay] | None:
        """The `decay` argument."""
        if self._is_list:
            return list(self._decays)
        return None if self._decays == (UNIFORM,) else self._decays[0]

    @property
    def decays(self) -> tuple[Decay, ...]:
        """The decay of each average. The first is the default of every method."""
        return self._decays

    @property
    def count(self) -> int:
        """The number of calls of `update` that did not raise."""
        return self._count

    @property
    def is_swapped(self) -> bool:
        """Whether a model currently contains the average instead of its own weights."""
        return self._swap is not None

    @property
    def is_sharded(self) -> bool:
        """Whether the state is distributed over ranks, which makes reading it a collective call."""
        return self._accumulator.sharding is not None

    def get_sample_count(self, decay: Decay | None = None) -> int:
        """Return the number of times that the model was read into an average since its last reset."""
        return self._accumulator.schedules[self._find_index(decay)].sample_count

    def update(self, state_or_model: Source) -> None:
        """Add the current weights to every average. A call that raises changes nothing.

        Args:
            state_or_model: A model, a state dict, or a dict of these.

        Raises:
            MismatchError: If tensor names or shapes differ from those of earlier updates.
            NumericError: If a value is not finite. With `device="model"` that element is skipped, and
                the next `average`, `swap_weights` or `state_dict` raises instead, once.
            FormatError: If a tensor is not dense, or is partitioned in an unsupported way.
            OptionError: If the average is swapped into a model.
        """
        with self._lock:
            self._require_unswapped("update")
            if self._count % self._update_every == 0:
                rates = [schedule.compute_rate() for schedule in self._accumulator.schedules]
                tensors = self._accumulator.update(state_or_model, f"update {self._count + 1}")
                self._lora_estimator.update(tensors, state_or_model, rates)
                self._remember_model(state_or_model)
            self._count += 1

    def attach(self, model: Source, *, averaged: Collection[str] = ()) -> None:
        """Allocate the state beside a model's tensors without counting an update.

        A distributed checkpoint can only be loaded after this call. Without `device`, there is nothing
        to allocate.

        Args:
            model: A model, a state dict, or a dict of these.
            averaged: Names of frozen parameters that need a state, because they were trained earlier.

        Raises:
            MismatchError: If the model does not match a state that is already loaded.
        """
        with self._lock:
            self._accumulator.attach(model, averaged)
            self._remember_model(model)

    def reset(self, decay: Decay | None = None) -> None:
        """Restart the average of one decay, or all of them. The next sample is copied."""
        with self._lock:
            for index in range(len(self._decays)) if decay is None else [self._find_index(decay)]:
                self._accumulator.reset(index)
                self._accumulator.schedules[index].sample_count = 0
            if decay is None:
                self._count = 0

    def average(
        self, *, decay: Decay | None = None, output: Path | None = None, **options: Unpack[OutputOptions]
    ) -> Average:
        """Return a copy of one average, rounded once to each tensor's own dtype.

        Args:
            decay: One of `decays`; by default the first.
            output: A file or directory to write. If the model is sharded, the first rank writes it, and
                every rank returns once it exists.
            **options: The output options of `averager.average`. `like` names a checkpoint of this model
                whose form the output takes, and `dtype` overrides the dtype.

        Returns:
            The tensors under the model's names. `plan.copied` lists those that are not averaged, and
            for LoRA factors a note estimates the error of their product.

        Raises:
            SelectionError: If there has been no update.
            NumericError: If an update skipped a non-finite value.
        """
        with self._lock:
            index = self._prepare_read(decay)
            model = memory.unwrap_model(self._get_model())
            return AverageReader(self._accumulator, self._lora_estimator, index, model).create_result(
                output, options
            )

    @contextmanager
    def swap_weights(self, model: Any, *, decay: Decay | None = None) -> Iterator[None]:
        """Put an average into a model for the duration of a `with` block, then restore every bit.

        Tensors are overwritten in place, so optimizers and compiled graphs stay valid. The backup takes
        one copy of the buffers and the trained parameters, on their devices.

        Args:
            model: A model, or a dict of models or tensors.
            decay: One of `decays`; by default the first.

        Raises:
            MismatchError: If the model's names or shapes differ from those of the average.
            SelectionError: If there has been no update.

        Example:
            >>> import numpy as np
            >>> from averager import RunningAverage
            >>> model, mean = {"weight": np.zeros(1)}, RunningAverage()
            >>> mean.update(model)
            >>> model["weight"] += 2
            >>> mean.update(model)
            >>> with mean.swap_weights(model):
            ...     print(model["weight"])
            [1.]
            >>> print(model["weight"])
            [2.]
        """
        self.swap_in(model, decay=decay)
        try:
            yield
        finally:
            self.swap_out()

    def swap_in(self, model: Any, *, decay: Decay | None = None) -> None:
        """Start what `swap_weights` does, for hooks that cannot use a `with` block."""
        with self._lock:
            self._require_unswapped("swap_in")
            index = self._prepare_read(decay)
            self._swap = WeightSwap(model, functools.partial(self._accumulator.iterate_assignments, index))

    def swap_out(self) -> None:
        """Restore the weights that `swap_in` replaced, if any."""
        with self._lock:
            if self._swap:
                self._swap.restore()
                self._swap = None

    def state_dict(self, *, gather: bool = False) -> dict[str, Any]:
        """Return a copy of the state in host memory, as tensors of the averaged framework.

        Args:
            gather: Return whole tensors instead of this rank's shards.

        Raises:
            NumericError: If an update skipped a non-finite value.
        """
        with self._lock:
            self._accumulator.raise_deferred_error()
            metadata, entries = self._accumulator.export_state(gather=gather)
            sample_counts = [schedule.sample_count for schedule in self._accumulator.schedules]
            metadata |= self._get_settings() | {"count": self._count, "sample_counts": sample_counts}
            metadata["lora"] = self._lora_estimator.export_state()
            # One string, because a distributed checkpoint restores only the keys that already exist.
            return {"version": STATE_VERSION, "metadata": json.dumps(metadata), **entries}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from the result of `state_dict`, of this release or an earlier one.

        Args:
            state: The state. Whole tensors can be loaded on any number of ranks.

        Raises:
            OptionError: If the state is corrupt, or was saved with another `decay`, `warmup`,
                `update_every` or `device`.
            MismatchError: If the state does not match the attached model.
        """
        with self._lock:
            try:
                metadata, entries = _parse_state(state)
                self._validate_settings(metadata)
                accumulator, count = (
                    self._create_accumulator(metadata["sample_counts"]),
                    int(metadata["count"]),
                )
                accumulator.import_state(metadata, entries)
                lora_estimator = LoraErrorEstimator(len(self._decays))
                lora_estimator.import_state(metadata.get("lora", {}))
            except OptionError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                message = f"The state of the running average is corrupt ({error!r})."
                raise OptionError(message, code="corrupt_state") from None
            source, self._lora_estimator = self._accumulator.source, lora_estimator
            self._accumulator, self._count = accumulator, count  # frees the old state before `attach`
            if source is not None:
                accumulator.attach(source, ())

    def __getstate__(self) -> dict[str, Any]:
        settings = self._get_settings() | {"decay": self.decay, "dtype": self._device and self._dtype}
        return {"settings": settings, "state": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        RunningAverage.__init__(self, **pickled["settings"])
        self.load_state_dict(pickled["state"])

    def _remember_model(self, source: Any) -> None:
        """`average(like=)` asks the model's library for the names under which it saves tensors."""
        if registry.find_framework_helpers(type(source)):
            self._get_model = weakref.ref(source)

    def _create_accumulator(self, sample_counts: Sequence[int]) -> Accumulator:
        schedules = [
            DecaySchedule(decay, self._warmup, self._update_every, int(sample_count))
            for decay, sample_count in zip(self._decays, sample_counts, strict=True)
        ]
        return DeviceAccumulator(schedules, self._dtype) if self._device else HostAccumulator(schedules)

    def _get_settings(self) -> dict[str, Any]:
        return {
            "decay": list(self._decays),
            "warmup": self._warmup,
            "update_every": self._update_every,
            "device": self._device,
        }

    def _validate_settings(self, metadata: Mapping[str, Any]) -> None:
        for option, value in self._get_settings().items():
            if metadata[option] != value:
                raise OptionError(
                    f"The state was saved with {option}={metadata[option]!r}, but this RunningAverage has "
                    f"{option}={value!r}. Create it with the saved value.",
                    code="state_settings_mismatch",
                    option=option,
                )

    def _find_index(self, decay: Decay | None) -> int:
        parsed = self._decays[0] if decay is None else parse_decay(decay)
        _require(parsed in self._decays, "decay", decay, f"one of {list(self._decays)}")
        return self._decays.index(parsed)

    def _prepare_read(self, decay: Decay | None) -> int:
        if not self.get_sample_count(decay):
            raise SelectionError("The running average is empty. Call update first.", code="no_updates")
        self._accumulator.raise_deferred_error()
        return self._find_index(decay)

    def _require_unswapped(self, method: str) -> None:
        if self._swap:
            message = f"Cannot call {method} while the average is swapped into a model."
            raise OptionError(message, code="weights_swapped")


def _require(condition: object, option: str, value: object, expected: str) -> None:
    if not condition:
        message = f"Invalid `{option}` {value!r:.100}: expected {expected}."
        raise OptionError(message, code="invalid_option", option=option)


def _parse_state(state: Mapping[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the metadata and the entries of the current version."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if version == STATE_VERSION:
        return json.loads(state["metadata"]), state
    if version not in (1, 2):
        raise OptionError(
            f"Unsupported state version {version!r:.100}. Pass the result of RunningAverage.state_dict, and "
            "upgrade averager if a newer release saved it.",
            code="unsupported_version",
        )
    state = upgrade_version_1(state) if version == 1 else state
    metadata = {
        "decay": [UNIFORM if state["decay"] is None else state["decay"]],
        "warmup": False,
        "update_every": 1,
        "device": None,
        "count": state["count"],
        "sample_counts": [state["count"]],
        "auxiliary": state["followers"],
    }
    return metadata, {"averages": {"0": state}, "extras": state["extras"]}
