"""What the callbacks share: their options, their averages, and the state that a checkpoint stores."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypedDict

from averager.errors import OptionError, Suggestion
from averager.integrations import outputs
from averager.training.decay import Decay
from averager.training.running import RunningAverage

DEFAULT_DECAY = "power:0.05"
RAW_WEIGHTS_KEY = "current_model_state"  # as in the checkpoints of Lightning's own WeightAveraging
STATE_KEY = "AveragingCallback"

logger = logging.getLogger("averager")


class CallbackOptions(TypedDict, total=False):
    """The options of every `AveragingCallback`."""

    decay: Decay | Sequence[Decay]
    warmup: bool
    update_every: int
    device: Literal["model"] | None
    dtype: str | None
    interval_means: bool
    evaluate_average: bool | None


class _Wrapper(functools.partial[Any]):
    """A wrapped method. Unlike a closure, it can be pickled with its trainer."""


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `wrapper(original, ...)`, for an event that the trainer has no hook for.

    Only this instance is affected. The wrapper of an earlier callback is replaced.
    """
    original = getattr(owner, name)
    setattr(owner, name, _Wrapper(wrapper, original.args[-1] if isinstance(original, _Wrapper) else original))


def create_unsupported_error(problem: str, setting: str, *suggestions: Suggestion) -> OptionError:
    return OptionError(problem, code="unsupported_setting", suggestions=suggestions, setting=setting)


class AveragingCore:
    """The base class of each `AveragingCallback`. A subclass supplies the trainer's hooks and files."""

    _OUTPUT_SUFFIX = ""

    def __init__(
        self,
        *,
        decay: Decay | Sequence[Decay] = DEFAULT_DECAY,
        warmup: bool = False,
        update_every: int = 1,
        device: Literal["model"] | None = "model",
        dtype: str | None = None,
        interval_means: bool = False,
        evaluate_average: bool | None = None,
    ) -> None:
        for option, value in (("interval_means", interval_means), ("evaluate_average", evaluate_average)):
            if not isinstance(value, bool) and (value is not None or option == "interval_means"):
                message = f"Invalid `{option}` {value!r:.100}: expected True or False."
                raise OptionError(message, code="invalid_option", option=option)
        create = functools.partial(RunningAverage, device=device, dtype=dtype)
        self._create_running = functools.partial(
            create, decay=decay, warmup=warmup, update_every=update_every
        )
        self._create_mean = create if interval_means else None
        self._evaluate_average = evaluate_average
        self.running_average = self._create_running()
        self._interval_mean: RunningAverage | None = None
        self._interval_digests: dict[str, int] = {}  # of this run's interval means, by name
        self._directory: Path | None = None
        self._is_writer = True
        self._has_swapped = False  # a swap by the user is left alone

    def _serialize_average(self, average: RunningAverage, path: Path) -> None:
        """Write `average` in the trainer's format. This is called on every rank that trains."""
        raise NotImplementedError

    def _clear_averages(self) -> None:
        if self.running_average.count:
            self.running_average = self._create_running()
        self._interval_mean, self._interval_digests = None, {}

    def _start_run(
        self,
        model: Any,
        directory: Path | None,
        *,
        is_writer: bool,
        state: Mapping[str, Any] | None = None,
        checkpoint_path: Path | None = None,
    ) -> None:
        """Continue from `state`, or else from the averages in memory."""
        earlier_directories = [self._directory, checkpoint_path and checkpoint_path.parent]
        if state is not None:
            self._clear_averages()
            self.running_average.load_state_dict(state["running_average"])
            self._interval_digests = dict(state["interval_digests"])
            earlier_directories.append(state["directory"] and Path(state["directory"]))
        self._directory, self._is_writer = directory and directory.absolute(), is_writer
        self.running_average.attach(model)
        if self._create_mean is None:
            return
        self._interval_mean = self._interval_mean or self._create_mean()
        self._interval_mean.attach(model)
        if is_writer and self._directory:
            sources = [each / outputs.INTERVAL_MEANS for each in earlier_directories if each]
            target = self._directory / outputs.INTERVAL_MEANS
            outputs.restore_interval_means(target, self._interval_digests, sources)

    def _warn_of_restart(self, checkpoint: object) -> None:
        logger.warning("%s contains no state of AveragingCallback, so the average restarts.", checkpoint)

    def _update_averages(self, model: Any) -> None:
        self.running_average.update(model)
        if self._interval_mean:
            self._interval_mean.update(model)

    def _swap_in(self, model: Any) -> None:
        if not self.running_average.is_swapped:
            self.running_average.swap_in(model)
            self._has_swapped = True

    def _swap_out(self) -> None:
        if self._has_swapped:
            self._has_swapped = False
            self.running_average.swap_out()

    @contextmanager
    def _suspend_swap(self, model: Any) -> Iterator[None]:
        """Give `model` its raw weights, for a checkpoint that is saved during an evaluation."""
        had_swapped = self._has_swapped
        self._swap_out()
        try:
            yield
        finally:
            if had_swapped:
                self._swap_in(model)

    @property
    def _is_swapped_by_user(self) -> bool:
        return self.running_average.is_swapped and not self._has_swapped

    def _export_state(self) -> dict[str, Any]:
        """Call `_end_interval` first: the interval mean is then empty, and needs no stored state."""
        return {
            "running_average": self.running_average.state_dict(gather=True),
            "interval_digests": dict(self._interval_digests),
            "directory": self._directory and str(self._directory),
        }

    def _end_interval(self, step: int) -> None:
        """Write the mean of the steps since the previous call, if there were any."""
        if self._directory and self._interval_mean and self._interval_mean.count:
            path = self._publish_average(self._interval_mean, f"{outputs.INTERVAL_MEANS}/step-{step}")
            if self._is_writer:
                self._interval_digests[path.name] = outputs.compute_digest(path)
            self._interval_mean.reset()

    def _publish_average(self, average: RunningAverage, name: str) -> Path:
        assert self._directory
        path = self._directory / (name + self._OUTPUT_SUFFIX)
        with outputs.stage_output(path, is_writer=self._is_writer) as staged:
            self._serialize_average(average, staged)
        return path

    def _decide_evaluation(self, metric_readers: Sequence[object]) -> bool:
        """Return whether the trainer's only validation pass uses the average.

        `metric_readers` change the training according to that pass, so by default they get the raw weights.
        """
        if self._evaluate_average is None and metric_readers:
            logger.warning(
                "%s depends on validation scores, so validation and checkpoints use the raw weights, and the "
                "average is saved as average%s. Pass evaluate_average=True or False to choose explicitly.",
                type(metric_readers[0]).__name__,
                self._OUTPUT_SUFFIX,
            )
            return False
        return self._evaluate_average is not False

    def _validate_unique(self, callbacks: Sequence[object]) -> None:
        if sum(isinstance(callback, AveragingCore) for callback in callbacks) > 1:
            message = "A trainer accepts one AveragingCallback. For several averages, pass a list as `decay`."
            raise create_unsupported_error(message, "callbacks")
