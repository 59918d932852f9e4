"""`AveragingCallback` for the `Trainer` of transformers, and for subclasses such as those of TRL."""

import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from averager.errors import MismatchError, OptionError, Suggestion
from averager.integrations.core import AveragingCore, CallbackOptions, create_unsupported_error, wrap_method
from averager.training.running import RunningAverage

STATE_FILE_NAME = "optimizer.averager.pt"  # loaders and upload filters treat `optimizer*` as training state
_RESUME_ATTRIBUTE = "_averager_resume_argument"


class AveragingCallback(AveragingCore, TrainerCallback):
    """Average the weights after every optimizer step, without changing the training.

    Checkpoints keep the raw weights, and the state that resumes the average. Each evaluation also logs
    the average's metrics as `eval_average_*`. The result is the model directory `average` in `output_dir`.

    Args:
        trainer: The trainer to which the callback will be added.
        **options: `decay` (by default "power:0.05"), `warmup`, `update_every`, `device` (by default
            "model") and `dtype`, as for `RunningAverage`. `interval_means=True` also writes, at each save,
            the mean of the steps since the previous one. `evaluate_average=False` omits `eval_average_*`.

    Attributes:
        running_average: The `RunningAverage` of the latest call of `train`.

    Raises:
        OptionError: If an option is invalid or, at the start of training, a setting is not supported.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments
        >>> from averager.integrations.transformers import AveragingCallback
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
        >>> rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
        >>> trainer = Trainer(model, TrainingArguments("out", disable_tqdm=True), train_dataset=rows)
        >>> trainer.remove_callback(PrinterCallback)
        >>> trainer.add_callback(AveragingCallback(trainer))
        >>> trainer.train().global_step
        3
        >>> average = GPT2LMHeadModel.from_pretrained("out/average")
    """

    def __init__(self, trainer: Trainer, **options: Unpack[CallbackOptions]) -> None:
        if not isinstance(trainer, Trainer):
            message = f"Invalid `trainer` {trainer!r:.100}: expected a transformers.Trainer."
            raise OptionError(message, code="invalid_option", option="trainer")
        super().__init__(**options)
        self._trainer: Any = trainer
        self._is_evaluating = False
        wrap_method(trainer, "train", functools.partial(_run_training, trainer))  # no hook receives it

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Validate the settings, and load the state of the resumed checkpoint."""
        trainer, checkpoint, stored = self._trainer, None, None
        self._validate_settings(args)
        if resume := vars(trainer).get(_RESUME_ATTRIBUTE):
            if resume is True:
                resume = get_last_checkpoint(args.output_dir)  # type: ignore[no-untyped-call]
            checkpoint = Path(resume).absolute()
            if (checkpoint / STATE_FILE_NAME).exists():
                stored = torch.load(checkpoint / STATE_FILE_NAME, map_location="cpu", weights_only=True)
            else:
                self._warn_of_restart(checkpoint)
        self._clear_averages()
        # No hook precedes a save or surrounds an evaluation.
        wrap_method(trainer, "evaluate", self._run_evaluation)
        wrap_method(trainer, "_save_checkpoint", self._save_checkpoint)
        directory = Path(trainer._get_output_dir(getattr(trainer, "_trial", None)))
        self._start_run(
            trainer.model, directory, is_writer=args.should_save, state=stored, checkpoint_path=checkpoint
        )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Update the averages. `on_step_end` would be too late for a checkpoint on SIGTERM."""
        if not self._trainer.accelerator.optimizer_step_was_skipped:
            self._update_averages(self._trainer.model)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Write the last interval mean and the average."""
        self._end_interval(state.global_step)
        if self.running_average.count:
            self._publish_average(self.running_average, "average")
        self._trainer.accelerator.wait_for_everyone()

    def _validate_settings(self, args: Any) -> None:
        self._validate_unique(self._trainer.callback_handler.callbacks)
        parallelism = getattr(getattr(self._trainer.model, "config", None), "distributed_config", None)
        if getattr(parallelism, "pp_size", 1) > 1:
            message = "With pp_size > 1, no rank has the whole model. Average the saved checkpoints instead."
            raise create_unsupported_error(message, "pp_size")
        if (
            getattr(args, "use_vllm", False)
            and args.eval_strategy != "no"
            and self._evaluate_average is not False
        ):
            raise create_unsupported_error(
                "With use_vllm=True, evaluation generates from vLLM's copy of the raw weights.",
                "use_vllm",
                Suggestion("evaluate only the raw weights", evaluate_average=False),
            )

    @property
    def _is_active(self) -> bool:
        return self.running_average.count > 0 and self in self._trainer.callback_handler.callbacks

    def _save_checkpoint(self, save_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The state precedes the trainer's files, so every checkpoint that can be resumed contains it."""
        trainer, step = self._trainer, self._trainer.state.global_step
        try:
            if self._is_active:
                self._end_interval(step)
                if not trainer.args.save_only_model and (self._is_writer or self.running_average.is_sharded):
                    self._write_state(self._export_state(), f"{PREFIX_CHECKPOINT_DIR}-{step}")
        finally:
            result = save_checkpoint(*args, **kwargs)
        return result

    def _write_state(self, state: dict[str, Any], checkpoint_name: str) -> None:
        """A resume takes the newest directory even if it is incomplete, so it is created last."""
        if self._is_writer and self._directory:
            staged, checkpoint = self._directory / f".{STATE_FILE_NAME}", self._directory / checkpoint_name
            self._directory.mkdir(parents=True, exist_ok=True)
            torch.save(state, staged)
            checkpoint.mkdir(exist_ok=True)
            staged.replace(checkpoint / STATE_FILE_NAME)

    def _serialize_average(self, average: RunningAverage, path: Path) -> None:
        trainer = self._trainer
        with average.swap_weights(trainer.model):
            if trainer.is_fsdp_enabled:  # `save_model` writes nothing if the checkpoints are sharded
                trainer._save(str(path), state_dict=trainer.accelerator.get_state_dict(trainer.model))
            else:
                trainer.save_model(str(path), _internal_call=True)
        if average.is_sharded:  # every rank takes part in writing
            trainer.accelerator.wait_for_everyone()

    def _run_evaluation(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_nested = self._is_evaluating or self.running_average.is_swapped
        if is_nested or not self._is_active or self._evaluate_average is False:
            return evaluate(*args, **kwargs)
        self._is_evaluating = True
        try:
            restore_initial_state = _capture_random_state(self._trainer)
            metrics = evaluate(*args, **kwargs)
            restore_final_state = _capture_random_state(self._trainer)
            try:
                restore_initial_state()  # both evaluations get the same random masks and samples
                average_metrics = self._evaluate_swapped(evaluate, args, kwargs)
            finally:
                restore_final_state()
        finally:
            self._is_evaluating = False
        self._validate_best_metric(metrics, average_metrics)
        return average_metrics | metrics

    def _validate_best_metric(self, metrics: Any, average_metrics: Any) -> None:
        """Only an evaluation shows whose metric a name such as `average_precision` is."""
        name = self._trainer.args.metric_for_best_model or ""
        if f"eval_{name.removeprefix('eval_')}" in average_metrics.keys() - metrics.keys():
            raise create_unsupported_error(
                f"metric_for_best_model={name!r} is a score of the average, but checkpoints contain the raw "
                "weights. Use the same metric without 'average_'.",
                "metric_for_best_model",
            )

    def _evaluate_swapped(self, evaluate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Other callbacks see only the logged metrics: early stopping, for one, counts evaluations."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        kwargs = dict(zip(("eval_dataset", "ignore_keys", "metric_key_prefix"), args, strict=False)) | kwargs
        kwargs["metric_key_prefix"] = kwargs.get("metric_key_prefix", "eval") + "_average"
        try:
            self.running_average.swap_in(trainer.model)
        except MismatchError:
            if trainer.is_in_train:
                raise
            return {}  # the model was replaced after training, as by merging an adapter
        callbacks, handler.callbacks = handler.callbacks, []
        try:
            metrics = evaluate(**kwargs)
        finally:
            handler.callbacks = callbacks
            self.running_average.swap_out()
        trainer.control = handler.on_log(trainer.args, trainer.state, trainer.control, dict(metrics))
        return metrics


def _run_training(trainer: Any, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    setattr(trainer, _RESUME_ATTRIBUTE, args[0] if args else kwargs.get("resume_from_checkpoint"))
    return train(*args, **kwargs)


def _capture_random_state(trainer: Any) -> Callable[[], None]:
    """Return a function that restores every generator from which an evaluation can draw."""
    device = trainer.args.device
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # A collator with a seed has one generator for both training and evaluation.
    attributes = getattr(trainer.data_collator, "__dict__", {}).values()
    generators = [
        torch.default_generator,
        *(each for each in attributes if isinstance(each, torch.Generator)),
    ]
    generator_states = [generator.get_state() for generator in generators]
    device_state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore_state() -> None:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, generator_states, strict=True):
            generator.set_state(state)
        if device_state is not None:
            torch.get_device_module(device).set_rng_state(device_state, device)

    return restore_state
