"""`AveragingCallback` for `paddle.Model`."""

import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import paddle

from averager.errors import OptionError, Suggestion
from averager.integrations.core import (
    RAW_WEIGHTS_KEY,
    STATE_KEY,
    AveragingCore,
    CallbackOptions,
    create_unsupported_error,
    logger,
    wrap_method,
)
from averager.options import Path as PathLike
from averager.training.running import RunningAverage


class AveragingCallback(AveragingCore, paddle.callbacks.Callback):  # type: ignore[misc]
    """Average the weights after every optimizer step, without changing the training.

    Evaluation uses the average, and a checkpoint's `.pdparams` file contains it. The `.pdopt` file also
    contains the raw weights, from which `fit` resumes after `model.load`. After `fit` the network has the
    raw weights; the model's `evaluate`, `predict` and `save` use the average until these are modified.

    Args:
        output_directory: The directory for `interval_means` and `average.pdparams`; by default `save_dir`.
        **options: `decay` (by default "power:0.05"), `warmup`, `update_every`, `device` (by default
            "model") and `dtype`, as for `RunningAverage`. `interval_means=True` also writes, at each save,
            the mean of the steps since the previous one. With `evaluate_average=False`, evaluation and
            checkpoints use the raw weights, and the result is `average.pdparams`. That is the default if
            `EarlyStopping` or `ReduceLROnPlateau` depends on evaluation scores.

    Attributes:
        running_average: The `RunningAverage` of the latest call of `fit`.

    Raises:
        OptionError: If an option is invalid or, at the start of training, a setting is not supported.

    Example:
        >>> import paddle
        >>> from averager.integrations.paddle import AveragingCallback
        >>> model = paddle.Model(paddle.nn.Linear(4, 1))
        >>> model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), paddle.nn.MSELoss())
        >>> data = paddle.io.TensorDataset([paddle.ones([3, 4]), paddle.zeros([3, 1])])
        >>> model.fit(data, verbose=0, callbacks=[callback := AveragingCallback()])
        >>> callback.running_average.count
        3
        >>> model.save("average")
    """

    _OUTPUT_SUFFIX = ".pdparams"

    def __init__(
        self, *, output_directory: PathLike | None = None, **options: Unpack[CallbackOptions]
    ) -> None:
        super().__init__(**options)
        self._output_directory = output_directory
        self.model: Any = None
        self._uses_average = False
        self._is_starting = self._is_fitting = False
        self._weights_checksum: int | None = None  # at the end of `fit`
        self._step = 0

    def on_train_begin(self, logs: Any = None) -> None:
        """Wrap the model's methods: no hook precedes a save, or runs after an exception."""
        if not paddle.in_dynamic_mode():
            message = "AveragingCallback requires dynamic mode. Call paddle.disable_static() first."
            raise create_unsupported_error(message, "static_mode")
        self._is_starting, self._is_fitting = True, False
        wrap_method(self.model, "_run_one_epoch", self._run_epoch)
        wrap_method(self.model, "train_batch", self._run_training_batch)
        wrap_method(self.model, "save", self._save_checkpoint)

    def on_train_end(self, logs: Any = None) -> None:
        """Write the last interval mean, and the average unless the checkpoints contain it."""
        self._end_fit()
        self._end_interval(self._step)
        if not self._uses_average and self._directory and self.running_average.count:
            self._publish_average(self.running_average, "average")

    def _start_fit(self, callbacks: list[Any]) -> None:
        """Only the first epoch receives the other callbacks."""
        self._validate_unique(callbacks)
        reader_types = paddle.callbacks.EarlyStopping, paddle.callbacks.ReduceLROnPlateau
        readers = [each for each in callbacks if isinstance(each, reader_types)]
        self._uses_average = self._decide_evaluation(readers)
        savers = [each for each in callbacks if isinstance(each, paddle.callbacks.ModelCheckpoint)]
        directory = self._output_directory or savers[0].save_dir
        if self._create_mean and not directory:
            raise OptionError(
                "`interval_means` requires a directory, but fit has no save_dir.",
                code="directory_required",
                suggestions=[Suggestion("write them without checkpoints", output_directory="averages")],
            )
        state = self._restore_checkpoint()
        if state is None and not self._is_current():
            self._clear_averages()
            self._step = 0
        is_writer = paddle.distributed.get_rank() == 0
        self._start_run(
            self.model.network, Path(directory) if directory else None, is_writer=is_writer, state=state
        )
        self._is_starting, self._is_fitting = False, True

    def _end_fit(self) -> None:
        if self._is_fitting:
            self._is_fitting, self._weights_checksum = False, _compute_checksum(self.model.network)

    def _restore_checkpoint(self) -> Any:
        """Return the state that `model.load` left in the optimizer, and restore its raw weights."""
        loaded, network = self.model._optimizer._accumulators_holder, self.model.network
        raw_weights, serialized = loaded.pop(RAW_WEIGHTS_KEY, None), loaded.pop(STATE_KEY, None)
        state = serialized and paddle.load(io.BytesIO(serialized["bytes"]))
        if not state or state["weights_checksum"] != _compute_checksum(network):
            if state:
                logger.warning(
                    "The weights are not those of the loaded .pdopt file, so the average restarts."
                )
            return None
        if raw_weights is not None:
            network.set_state_dict(raw_weights)
        self._step = state["step"]
        return state

    def _is_current(self) -> bool:
        """Return whether there is an average, and it belongs to the weights that the network has."""
        return self.running_average.count > 0 and (
            self._is_fitting or self._weights_checksum == _compute_checksum(self.model.network)
        )

    @contextmanager
    def _swap_if_used(self) -> Iterator[None]:
        if self.running_average.is_swapped or not (self._uses_average and self._is_current()):
            yield
            return
        self._swap_in(self.model.network)
        try:
            yield
        finally:
            self._swap_out()

    def _run_epoch(
        self, run_epoch: Callable[..., Any], loader: Any, callbacks: Any, mode: str, **kwargs: Any
    ) -> Any:
        try:
            if mode == "train" and self not in callbacks:
                self._is_fitting = False
            elif mode == "train" and self._is_starting:
                self._start_fit(list(callbacks))
            with nullcontext() if mode == "train" else self._swap_if_used():
                return run_epoch(loader, callbacks, mode, **kwargs)
        except BaseException:
            self._end_fit()
            raise

    def _run_training_batch(
        self, train_batch: Callable[..., Any], inputs: Any, labels: Any = None, update: bool = True
    ) -> Any:
        result = train_batch(inputs, labels, update)
        if update and self._is_fitting:
            self._step += 1
            if not getattr(getattr(self.model, "_scaler", None), "_cache_found_inf", False):
                self._update_averages(self.model.network)
        return result

    def _serialize_average(self, average: RunningAverage, path: Path) -> None:
        if self._is_writer:
            with average.swap_weights(self.model.network):
                paddle.save(self.model.network.state_dict(), str(path))

    def _save_checkpoint(self, save: Callable[..., None], path: str, training: bool = True) -> None:
        if not training or self._is_swapped_by_user or not (self._has_swapped or self._is_current()):
            with self._swap_if_used():
                return save(path, training)
        network, optimizer = self.model.network, self.model._optimizer
        with self._suspend_swap(network):
            self._end_interval(self._step)
            entries = dict(optimizer.state_dict())
            if self._uses_average:
                entries[RAW_WEIGHTS_KEY] = {name: np.array(t) for name, t in network.state_dict().items()}
            state = self._export_state() | {"step": self._step}
            with self._swap_if_used():
                paddle.save(state | {"weights_checksum": _compute_checksum(network)}, stream := io.BytesIO())
                entries[STATE_KEY] = {"bytes": stream.getvalue()}  # `model.load` cannot read nested tensors
                optimizer.state_dict = lambda: entries
                try:
                    return save(path, training)
                finally:
                    del optimizer.state_dict


def _compute_checksum(network: Any) -> int:
    checksum = 0
    for tensor in network.state_dict().values():
        checksum = zlib.crc32(np.ascontiguousarray(tensor.numpy()), checksum)
    return checksum
