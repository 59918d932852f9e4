import contextlib
import math
import os
import pickle
import shutil
import signal
import warnings
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch import plugins, strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.distributed.fsdp import fully_shard

import averager
from averager import OptionError
from averager.integrations.lightning import AveragingCallback
from tests.errors import expect_error, raises
from tests.helpers import get_used_paths
from tests.integrations.helpers import assert_average, assert_identical, copy_weights, run_module, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
DATA = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))


class Network(lightning.LightningModule):
    """It has dropout, BatchNorm and tied weights, and no dimension that is divisible by two."""

    def __init__(self, learning_rate=0.03, has_plateau_scheduler=False, shuffle=False):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 5))
        self.layers[3].weight = self.layers[0].weight

    def forward(self, batch):
        return (self.layers(batch) - batch.flip(1)).square().mean()

    def on_train_batch_start(self, batch, batch_index):
        if (self.current_epoch, batch_index) == (2, 0):  # runs resume here, with no stored generator state
            torch.manual_seed(0)

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("val_loss", self(batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test_loss", self(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.learning_rate)
        if not self.hparams.has_plateau_scheduler:
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}

    def train_dataloader(self):
        return torch.utils.data.DataLoader(DATA[:20], batch_size=4, shuffle=self.hparams.shuffle)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(DATA[20:], batch_size=4)

    test_dataloader = val_dataloader


class Recorder(lightning.Callback):
    def __init__(self, kill_step=None):
        self.weights_by_step, self.kill_step = {}, kill_step

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step and trainer.global_step not in self.weights_by_step:
            self.weights_by_step[trainer.global_step] = copy_weights(module)
        if trainer.global_step == self.kill_step:
            os.kill(os.getpid(), signal.SIGKILL)


def make_trainer(directory, options=None, *, callbacks=(), saver=None, **arguments):
    """With `options` of None, the trainer has no AveragingCallback. An epoch has three optimizer steps."""
    saver = {"filename": "{step}", "monitor": "val_loss", "save_top_k": -1} | (saver or {})
    averaging = [] if options is None else [AveragingCallback(**options)]
    callbacks = [Recorder(), *callbacks, *averaging, lightning_callbacks.ModelCheckpoint(directory, **saver)]
    defaults = {"max_epochs": 4, "accumulate_grad_batches": 2, "accelerator": "cpu", "logger": False}
    return lightning.Trainer(
        callbacks=callbacks, enable_progress_bar=False, enable_model_summary=False, **defaults | arguments
    )


def get_history(trainer):
    [recorder] = [callback for callback in trainer.callbacks if isinstance(callback, Recorder)]
    return list(recorder.weights_by_step.values())


def train_pair(create_trainer=make_trainer, create_module=Network, **options):
    """Train without and with the callback, and return the second trainer and the common trajectory."""
    (plain := create_trainer("plain", None)).fit(create_module())
    (trainer := create_trainer("out", options)).fit(create_module())
    assert_identical(get_history(trainer), get_history(plain))
    assert_identical(copy_weights(trainer.lightning_module), copy_weights(plain.lightning_module))
    return trainer, get_history(plain)


def load_weights(path):
    return Network.load_from_checkpoint(path).state_dict()


def assert_scores_describe_checkpoints(trainer):
    assert trainer.checkpoint_callback.best_k_models
    for path, score in trainer.checkpoint_callback.best_k_models.items():
        assert Network.load_from_checkpoint(path).eval()(DATA[20:]).item() == pytest.approx(
            score.item(), rel=1e-6
        )


def assert_same_outputs(directory, expected_directory):
    names = sorted(os.listdir(f"{expected_directory}/interval_means"))
    assert sorted(os.listdir(f"{directory}/interval_means")) == names and len(names) == 8
    for name in ["step=12.ckpt", *(f"interval_means/{name}" for name in names if name.endswith(".ckpt"))]:
        assert_identical(load_weights(f"{directory}/{name}"), load_weights(f"{expected_directory}/{name}"))


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_checkpoints_contain_the_validated_average_and_the_raw_weights(save_weights_only):
    def create_trainer(directory, options):
        return make_trainer(directory, options, saver={"save_weights_only": save_weights_only})

    trainer, history = train_pair(create_trainer, lambda: Network(shuffle=True), interval_means=True)
    assert_scores_describe_checkpoints(trainer)
    for step in (6, 9, 12):
        assert_average(load_weights(f"out/step={step}.ckpt"), history[:step])
        assert_identical(dict(torch.load(f"out/step={step}.ckpt")["current_model_state"]), history[step - 1])
        assert_average(
            load_weights(f"out/interval_means/step-{step}.ckpt"), history[step - 3 : step], "uniform"
        )


def test_checkpoints_and_interval_means_are_separate_runs():
    (trainer := make_trainer("out", {"interval_means": True})).fit(Network())
    assert get_used_paths(averager.plan("out")) == [f"step={step}.ckpt" for step in (3, 6, 9, 12)]
    averager.average("out", last=2, output="checkpoints.ckpt")
    assert load_weights("checkpoints.ckpt").keys() == get_history(trainer)[0].keys()
    averager.average("out/interval_means", last=3, output="mean.ckpt")
    assert_average(load_weights("mean.ckpt"), get_history(trainer)[3:], "uniform")


@pytest.mark.parametrize("reader", ["early_stopping", "plateau_scheduler"])
def test_training_that_depends_on_scores_validates_raw_weights(reader):
    def create_trainer(directory, options):
        callbacks = [lightning_callbacks.EarlyStopping("val_loss", patience=1)] * (reader == "early_stopping")
        return make_trainer(directory, options, callbacks=callbacks, max_epochs=8)

    trainer, history = train_pair(
        create_trainer, lambda: Network(0.3, reader == "plateau_scheduler"), decay=0.9
    )
    assert (
        len(history) < 24 if reader == "early_stopping" else trainer.optimizers[0].param_groups[0]["lr"] < 0.3
    )
    assert_scores_describe_checkpoints(trainer)
    assert_identical(dict(load_weights("out/step=6.ckpt")), history[5])
    assert_average(load_weights("out/average.ckpt"), history, 0.9)
    assert len(averager.plan("out").used) == len(history) // 3
    (trainer := create_trainer("explicit", {"evaluate_average": True})).fit(Network(0.3))
    assert_average(load_weights("explicit/step=6.ckpt"), get_history(trainer)[:6])


def test_compiled_module_with_validation_during_accumulation():
    def create_trainer(directory, options):
        return make_trainer(directory, options, val_check_interval=3)

    trainer, history = train_pair(
        create_trainer, lambda: torch.compile(Network(), backend="eager"), decay=0.5
    )
    assert_average(trainer.callbacks[1].running_average.average(), history, 0.5)
    assert_scores_describe_checkpoints(trainer)


def test_step_that_the_gradient_scaler_skips_is_not_averaged():
    class Overflowing(Network):
        def on_after_backward(self):
            self.layers[0].bias.grad *= math.inf if self.global_step in (0, 4) else 1

    def create_trainer(directory, options):
        precision = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))
        return make_trainer(directory, options, plugins=precision)

    _, history = train_pair(create_trainer, Overflowing, decay=0.5)
    assert_identical(history[4]["layers.0.weight"], history[3]["layers.0.weight"])
    assert_average(load_weights("out/step=12.ckpt"), history[1:4] + history[5:], 0.5)


def test_manual_optimization_updates_once_for_each_batch():
    class TwoOptimizers(Network):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(self.layers[index].parameters(), 0.1) for index in (0, 1)]

        def training_step(self, batch):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(self(batch))
                    optimizer.step()

    def create_trainer(directory, options):
        return make_trainer(directory, options, accumulate_grad_batches=1, max_epochs=2)

    _, history = train_pair(create_trainer, TwoOptimizers)
    assert len(history) == 10
    assert_average(torch.load("out/step=20.ckpt")["state_dict"], history)


def test_module_that_omits_frozen_weights_from_checkpoints_resumes():
    class PartlyFrozen(Network):
        def __init__(self):
            super().__init__()
            self.strict_loading = False
            self.layers[0].weight.requires_grad_(False)

        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["layers.0.weight"], checkpoint["state_dict"]["layers.3.weight"]

    make_trainer("out", {}).fit(PartlyFrozen())
    make_trainer("resumed", {}).fit(PartlyFrozen(), ckpt_path="out/step=6.ckpt")
    expected, actual = (torch.load(f"{directory}/step=12.ckpt") for directory in ("out", "resumed"))
    for key in ("state_dict", "current_model_state"):
        assert "layers.0.weight" not in actual[key]
        assert_identical(actual[key], expected[key])


def test_save_from_any_hook_contains_every_step_and_the_raw_weights():
    class Saver(lightning.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.save_checkpoint("batch.ckpt")

        def on_validation_epoch_end(self, trainer, module):
            trainer.save_checkpoint("validation.ckpt")

    trainer, history = train_pair(lambda name, options: make_trainer(name, options, callbacks=[Saver()]))
    assert_scores_describe_checkpoints(trainer)
    for path in ("batch.ckpt", "validation.ckpt"):
        assert_average(load_weights(path), history)
        assert_identical(dict(torch.load(path)["current_model_state"]), history[-1])


def test_average_is_used_after_fit_until_the_weights_change():
    def measure_loss(weights):
        (module := Network().eval()).load_state_dict(weights)
        return pytest.approx(module(DATA[20:]).item())

    (trainer := make_trainer("out", {"decay": 0.9})).fit(module := Network())
    history = get_history(trainer)
    assert trainer.test(module, verbose=False)[0]["test_loss"] == measure_loss(
        load_weights("out/step=12.ckpt")
    )
    assert_identical(copy_weights(module), history[-1])
    trainer.fit_loop.max_epochs = 5
    trainer.fit(module)
    trainer.save_checkpoint("final.ckpt")
    assert_average(load_weights("final.ckpt"), get_history(trainer), 0.9)
    assert pickle.loads(pickle.dumps(trainer.callbacks[1])).running_average.count == 15
    [scores] = trainer.test(module, ckpt_path="out/step=6.ckpt", verbose=False)
    assert scores["test_loss"] == measure_loss(load_weights("out/step=6.ckpt"))
    module.load_state_dict(history[0])
    assert trainer.test(module, verbose=False)[0]["test_loss"] == measure_loss(history[0])


def test_swap_by_the_user_selects_the_weights_to_validate_and_save():
    (trainer := make_trainer("out", {"decay": [0.5, 0.9]})).fit(module := Network())
    with trainer.callbacks[1].running_average.swap_weights(module, decay=0.9):
        trainer.validate(module, verbose=False)
        trainer.save_checkpoint("second.ckpt")
        assert_average(copy_weights(module), get_history(trainer), 0.9)
    assert_average(load_weights("second.ckpt"), get_history(trainer), 0.9)


def test_learning_rate_search_does_not_enter_the_average():
    def create_trainer(directory, options):
        finder = lightning_callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
        trainer = make_trainer(directory, options, callbacks=[finder])
        return pickle.loads(pickle.dumps(trainer))  # as for ddp_spawn

    _, history = train_pair(create_trainer)
    assert_average(load_weights("out/step=12.ckpt"), history)


def test_exception_in_validation_restores_raw_weights():
    class Failing(Network):
        def validation_step(self, batch):
            self.log("val_loss", 1 / (self.current_epoch - 1))

    with pytest.raises(ZeroDivisionError):
        (trainer := make_trainer("out", {})).fit(module := Failing())
    assert_identical(copy_weights(module), get_history(trainer)[-1])


def test_checkpoint_without_state_restarts_the_average():
    make_trainer("plain").fit(Network())
    (trainer := make_trainer("out", {"decay": 0.5})).fit(Network(), ckpt_path="plain/step=6.ckpt")
    assert trainer.callbacks[1].running_average.count == 6


def test_unsupported_settings_raise():
    def train_remotely(**options):
        make_trainer("memory://run", options | {"interval_means": True}, max_epochs=1).fit(Network())

    expect_error(OptionError, "remote_directory", train_remotely)
    for other in (AveragingCallback(), lightning_callbacks.WeightAveraging()):
        with raises(OptionError, "unsupported_setting", setting="callbacks"):
            make_trainer("out", {}, callbacks=[other]).fit(Network())


def test_kill_ddp_and_fsdp2():
    run_module(__name__)


def check_resume_after_kill():
    warnings.filterwarnings("error", ".*add the following callbacks")
    make_trainer("unbroken", {"interval_means": True}).fit(Network())
    shutil.move("killed/step=6.ckpt", "moved.ckpt")
    make_trainer("resumed", {"interval_means": True}).fit(Network(), ckpt_path="moved.ckpt")
    assert_same_outputs("resumed", "unbroken")


class ShardedNetwork(Network):
    def configure_model(self):
        fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])


def check_ranks(create_strategy, create_module):
    def create_trainer(directory, options):
        environment = TorchElasticEnvironment()
        arguments = {"devices": 2, "accumulate_grad_batches": 1, "plugins": environment}
        return make_trainer(directory, options, strategy=create_strategy(), **arguments)

    trainer, history = train_pair(create_trainer, create_module, interval_means=True)
    assert trainer.callbacks[1].running_average.is_sharded == (create_module is ShardedNetwork)
    (resumed := create_trainer("resumed", {"interval_means": True})).fit(
        create_module(), ckpt_path="out/step=6.ckpt"
    )
    if trainer.is_global_zero:  # each rank has its own BatchNorm statistics
        assert_identical(get_history(resumed)[-1], history[-1])
        if create_module is ShardedNetwork:  # a distributed checkpoint takes them from any rank
            history = [{name: t for name, t in state.items() if "running" not in name} for state in history]
        for directory in ("out", "resumed"):
            assert_average(averager.average([f"{directory}/step=12.ckpt"]), history)
            assert_average(averager.average(f"{directory}/interval_means", last=3), history[3:], "uniform")


def train_until_killed():
    make_trainer("killed", {"interval_means": True}, callbacks=[Recorder(kill_step=11)]).fit(Network())


if __name__ == "__main__":
    assert run_ranks(train_until_killed) == [-signal.SIGKILL]
    assert run_ranks(check_resume_after_kill) == [0]
    for name, job in {
        "ddp": lambda: check_ranks(strategies.DDPStrategy, Network),
        "fsdp": lambda: check_ranks(lambda: strategies.ModelParallelStrategy(2, 1, False), ShardedNetwork),
        "dcp": lambda: check_ranks(lambda: strategies.ModelParallelStrategy(2, 1, True), ShardedNetwork),
    }.items():
        Path(name).mkdir()
        with contextlib.chdir(name):
            assert run_ranks(job, 2) == [0, 0], name
