"""`AveragingCallback` for Lightning's `Trainer`."""

import copy
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, Unpack

import torch
from lightning.pytorch import Callback, strategies
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging, WeightAveraging
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau

from averager.errors import OptionError, Suggestion
from averager.integrations.core import (
    RAW_WEIGHTS_KEY,
    STATE_KEY,
    AveragingCore,
    CallbackOptions,
    create_unsupported_error,
    wrap_method,
)
from averager.options import Path as PathLike
from averager.storage import paths
from averager.training.running import RunningAverage

_SUPPORTED_STRATEGIES = (
    strategies.SingleDeviceStrategy,
    strategies.DDPStrategy,
    strategies.ModelParallelStrategy,
)


class AveragingCallback(AveragingCore, Callback):
    """Average the weights after every optimizer step, without changing the training.

    Validation uses the average. A checkpoint's `state_dict` is the average, and its `current_model_state`
    the raw weights, from which `fit(ckpt_path=...)` resumes. After `fit` the module has the raw weights;
    `validate`, `test` and `predict` use the average until these are modified.

    Args:
        output_directory: The local directory for `interval_means` and `average.ckpt`; by default that of
            the checkpoints.
        **options: `decay` (by default "power:0.05"), `warmup`, `update_every`, `device` (by default
            "model") and `dtype`, as for `RunningAverage`. `interval_means=True` also writes, at each save,
            the mean of the steps since the previous one. With `evaluate_average=False`, validation and
            checkpoints use the raw weights, and the result is `average.ckpt`. That is the default if
            early stopping or a plateau scheduler depends on validation scores.

    Attributes:
        running_average: The `RunningAverage` of the latest call of `fit`.

    Raises:
        OptionError: If an option is invalid or, at the start of training, a setting is not supported.

    Example:
        >>> import torch
        >>> from lightning import Trainer
        >>> from lightning.pytorch.demos import BoringModel
        >>> from averager.integrations.lightning import AveragingCallback
        >>> trainer = Trainer(max_steps=3, callbacks=[AveragingCallback()], enable_progress_bar=False,
        ...                   enable_model_summary=False, logger=False)
        >>> trainer.fit(BoringModel())
        >>> average = BoringModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    """

    _OUTPUT_SUFFIX = ".ckpt"

    def __init__(
        self, *, output_directory: PathLike | None = None, **options: Unpack[CallbackOptions]
    ) -> None:
        super().__init__(**options)
        self._output_directory = output_directory
        self._trainer: Any = None
        self._uses_average = False
        self._is_fitting = self._is_serializing = False
        self._loaded_state: Mapping[str, Any] | None = None
        self._weights_version: Hashable = None  # at the end of `fit`
        self._step, self._loss_scale = 0, 0.0  # at the start of the batch

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint."""
        return STATE_KEY

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Validate the settings."""
        if stage != "fit":
            return
        self._validate_unique(trainer.callbacks)
        name, is_deepspeed = (
            type(trainer.strategy).__name__,
            isinstance(trainer.strategy, strategies.DeepSpeedStrategy),
        )
        if is_deepspeed or not isinstance(trainer.strategy, _SUPPORTED_STRATEGIES):
            message = f"AveragingCallback does not support {name}. To shard, use ModelParallelStrategy."
            raise create_unsupported_error(message, "strategy")
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                message = (
                    f"{type(callback).__name__} and AveragingCallback both replace the weights. Remove one."
                )
                raise create_unsupported_error(message, "callbacks")
        if not (self._is_current(pl_module) and trainer is self._trainer):
            self._clear_averages()
        self._trainer, self._loaded_state = trainer, None
        # No callback hook runs for a checkpoint with `save_weights_only`.
        wrap_method(trainer._checkpoint_connector, "dump_checkpoint", self._dump_checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Replace the average, which the trainer has just loaded, by the raw weights."""
        if trainer.state.fn != "fit":
            return
        self._clear_averages()
        self._loaded_state = checkpoint["callbacks"].get(STATE_KEY)
        if self._loaded_state is None and checkpoint["global_step"]:
            self._warn_of_restart(trainer.ckpt_path)
        if RAW_WEIGHTS_KEY in checkpoint:
            raw = {**checkpoint, "state_dict": checkpoint[RAW_WEIGHTS_KEY]}
            pl_module.on_load_checkpoint(raw)
            if isinstance(trainer.strategy, strategies.ModelParallelStrategy):
                options = StateDictOptions(full_state_dict=True, strict=pl_module.strict_loading)
                set_model_state_dict(pl_module, raw["state_dict"], options=options)
            else:
                trainer.strategy.load_model_state_dict(raw, strict=pl_module.strict_loading)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start or resume the averages. Every strategy has restored the checkpoint by now."""
        readers = [each for each in trainer.callbacks if isinstance(each, EarlyStopping)]
        readers += [
            config.scheduler
            for config in trainer.lr_scheduler_configs
            if config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
        ]
        self._uses_average = self._decide_evaluation(readers if trainer.enable_validation else [])
        state, self._loaded_state = self._loaded_state, None
        self._start_run(
            pl_module,
            self._find_directory(trainer),
            is_writer=trainer.is_global_zero,
            state=state,
            checkpoint_path=Path(trainer.ckpt_path) if trainer.ckpt_path else None,
        )
        self._is_fitting, self._step = True, trainer.global_step

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """Record what shows whether this batch ends with an optimizer step."""
        self._step, self._loss_scale = trainer.global_step, self._get_loss_scale()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        """Update the averages."""
        self._update_after_step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Write the last interval mean, and the average unless the checkpoints contain it."""
        self._end_interval(trainer.global_step)
        if not self._uses_average and self._directory and self.running_average.count:
            self._publish_average(self.running_average, "average")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Record the version of the weights to which the average belongs."""
        if self._is_fitting:
            self._is_fitting, self._weights_version = False, _get_weights_version(pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Restore the raw weights."""
        self._swap_out()
        self.teardown(trainer, pl_module, "fit")

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        """Swap the average in."""
        if self._uses_average and self._is_current(pl_module):
            # The first forward pass broadcasts buffers. That must reach the raw ones, as without a swap.
            if (
                isinstance(trainer.model, DistributedDataParallel)
                and trainer.model.will_sync_module_buffers()
            ):
                trainer.model._sync_buffers()
            self._swap_in(pl_module)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Restore the raw weights."""
        self._swap_out()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def _is_current(self, module: Any) -> bool:
        """Return whether there is an average, and it belongs to the weights that `module` has."""
        return self.running_average.count > 0 and (
            self._is_fitting or self._weights_version == _get_weights_version(module)
        )

    def _find_directory(self, trainer: Any) -> Path | None:
        if trainer.fast_dev_run or (self._uses_average and self._create_mean is None):
            return None
        checkpoints = getattr(trainer.checkpoint_callback, "dirpath", None)
        directory = str(self._output_directory or checkpoints or trainer.default_root_dir)
        if paths.is_url(directory):
            raise OptionError(
                f"Averages cannot be written to {directory}, which is not a local directory.",
                code="remote_directory",
                suggestions=[Suggestion("write them locally", output_directory="averages")],
            )
        return Path(directory)

    def _get_loss_scale(self) -> float:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return float(scaler.get_scale()) if scaler else 0.0

    def _update_after_step(self) -> None:
        """`global_step` also counts a step that the gradient scaler skipped, which reduces the scale."""
        if self._is_fitting and self._trainer.global_step > self._step:
            self._step = self._trainer.global_step
            if self._get_loss_scale() >= self._loss_scale:
                self._update_averages(self._trainer.lightning_module)

    def _serialize_average(self, average: RunningAverage, path: Path) -> None:
        self._is_serializing = True
        try:
            self._trainer.strategy.barrier()  # the writer has prepared the directory
            with average.swap_weights(self._trainer.lightning_module):
                self._trainer.save_checkpoint(path, weights_only=True)
        finally:
            self._is_serializing = False

    def _dump_checkpoint(self, dump: Callable[..., dict[str, Any]], weights_only: bool | None = None) -> Any:
        trainer, running = self._trainer, self.running_average
        if self._is_serializing or self._is_swapped_by_user or self not in trainer.callbacks:
            return dump(weights_only)
        self._update_after_step()  # an earlier callback may be saving from `on_train_batch_end`
        if not self._is_current(module := trainer.lightning_module):
            return dump(weights_only)
        with self._suspend_swap(module):
            self._end_interval(trainer.global_step)
            checkpoint = dump(weights_only)
            if not weights_only:
                checkpoint["callbacks"][STATE_KEY] = self._export_state()
            if self._uses_average:
                # Only `state_dict` can be sharded in a checkpoint.
                raw = module.state_dict() if running.is_sharded else checkpoint["state_dict"]
                checkpoint[RAW_WEIGHTS_KEY] = _copy_state_dict(raw, gather=True)
                with running.swap_weights(module):
                    checkpoint["state_dict"] = _copy_state_dict(dump(True)["state_dict"], gather=False)
            return checkpoint


def _get_weights_version(module: Any) -> Hashable:
    """Loading or editing a parameter changes its version, and a swap does not."""
    return id(module), tuple(0 if each.is_inference() else each._version for each in module.parameters())


def _copy_state_dict(state_dict: Any, *, gather: bool) -> Any:
    """Return a copy in host memory. Tied tensors stay tied, and are therefore stored once."""
    result, copies = copy.copy(state_dict), dict[Hashable, torch.Tensor]()
    for name, value in state_dict.items():
        if isinstance(value, DTensor):
            result[name] = value.full_tensor().to("cpu", copy=True) if gather else value.clone()
        elif isinstance(value, torch.Tensor):
            key = (
                (value.data_ptr(), value.dtype, value.shape, value.stride())
                if value.layout == torch.strided
                else name
            )
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True)
            result[name] = copies[key]
    return result
