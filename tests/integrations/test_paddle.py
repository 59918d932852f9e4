import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import averager
from averager import OptionError
from tests.errors import expect_error, raises
from tests.frameworks import paddle
from tests.helpers import ROOT
from tests.integrations.helpers import assert_average, assert_identical

pytestmark = pytest.mark.paddle
INPUTS = np.random.default_rng(0).normal(size=(24, 5)).astype(np.float32)


def create_callback(**options):
    return averager.integrations.paddle.AveragingCallback(**options)


def make_dataset(rows):
    return paddle.io.TensorDataset([paddle.to_tensor(rows), paddle.to_tensor(rows[:, ::-1].copy())])


def make_model(learning_rate=0.03, optimizer_name="Adam", dropout=0.3):
    """The network has dropout, BatchNorm and tied weights."""
    paddle.seed(0)
    np.random.seed(0)
    nn = paddle.nn
    with paddle.utils.unique_name.guard():  # the names in a .pdopt file are those of a new process
        network = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1D(5), nn.Dropout(dropout), nn.Linear(5, 5))
    network[3].weight = network[0].weight
    model = paddle.Model(network)
    optimizer = getattr(paddle.optimizer, optimizer_name)(learning_rate, parameters=network.parameters())
    model.prepare(optimizer, nn.MSELoss())
    return model


def to_torch_state(state):
    return {name: torch.from_numpy(np.array(tensor)) for name, tensor in state.items()}


def copy_weights(model):
    return to_torch_state(model.network.state_dict())


def load_weights(path):
    return to_torch_state(paddle.load(f"{path}.pdparams"))


def fit_model(model, directory, *callbacks, epochs=4, shuffle=True, kill_step=None):
    """Return the weights after each optimizer step, of which an epoch has three, and each epoch's score."""
    history, scores = [], []

    class Recorder(paddle.callbacks.Callback):
        def on_train_batch_end(self, step, logs):
            if step in (1, 3, 4):
                history.append(copy_weights(model))
            if len(history) == kill_step:
                os.kill(os.getpid(), signal.SIGKILL)

        def on_eval_end(self, logs):
            scores.append(logs["loss"][0])

    data = make_dataset(INPUTS[:20]), make_dataset(INPUTS[20:])
    settings = {"batch_size": 4, "accumulate_grad_batches": 2, "verbose": 0, "shuffle": shuffle}
    with paddle.utils.unique_name.guard():
        model.fit(*data, epochs=epochs, save_dir=directory, callbacks=[Recorder(), *callbacks], **settings)
    return history, scores


def measure_loss(model):
    return model.evaluate(make_dataset(INPUTS[20:]), batch_size=4, verbose=0)["loss"][0]


def measure_checkpoint_loss(path):
    (model := make_model()).load(path, reset_optimizer=True)
    return measure_loss(model)


@pytest.mark.parametrize("optimizer_name", ["Adam", "SGD"])
def test_checkpoints_contain_the_evaluated_average_and_the_raw_weights(optimizer_name):
    history, _ = fit_model(make_model(optimizer_name=optimizer_name), None)
    model = make_model(optimizer_name=optimizer_name)
    actual_history, scores = fit_model(model, "out", create_callback(interval_means=True))
    assert_identical([*actual_history, copy_weights(model)], [*history, history[-1]])
    for name, step in {"1": 6, "2": 9, "3": 12, "final": 12}.items():
        assert_average(load_weights(f"out/{name}"), history[:step])
        assert measure_checkpoint_loss(f"out/{name}") == scores[step // 3 - 1]
        raw_weights = paddle.load(f"out/{name}.pdopt")["current_model_state"]
        assert_identical(to_torch_state(raw_weights), history[step - 1])
        assert_average(load_weights(f"out/interval_means/step-{step}"), history[step - 3 : step], "uniform")


def test_checkpoints_and_interval_means_are_separate_runs():
    history, _ = fit_model(make_model(), "out", create_callback(interval_means=True))
    assert len(averager.plan("out").used) == 4
    averager.average("out/interval_means", last=3, output="mean.pdparams")
    (model := make_model()).load("mean")
    assert_average(copy_weights(model), history[3:], "uniform")


@pytest.mark.parametrize("reader_name", ["EarlyStopping", "ReduceLROnPlateau"])
def test_training_that_depends_on_scores_evaluates_raw_weights(reader_name):
    def create_reader():
        return getattr(paddle.callbacks, reader_name)(patience=1, verbose=0)

    history, scores = fit_model(model := make_model(0.3), "plain", create_reader(), epochs=8)
    assert len(history) < 24 if reader_name == "EarlyStopping" else model._optimizer.get_lr() < 0.3
    actual = fit_model(make_model(0.3), "out", create_callback(decay=0.9), create_reader(), epochs=8)
    assert_identical(actual, (history, scores))
    assert_identical(load_weights("out/final"), history[-1])
    assert_average(load_weights("out/average"), history, 0.9)


def test_best_model_of_early_stopping_is_the_evaluated_average():
    callbacks = paddle.callbacks.EarlyStopping(patience=2, verbose=0), create_callback(evaluate_average=True)
    history, scores = fit_model(make_model(), "out", *callbacks)
    assert measure_checkpoint_loss("out/best_model") == min(scores)
    assert_average(load_weights("out/final"), history)


def train_deterministically(directory, checkpoint=None, **settings):
    """Paddle stores no generator state, so only a run without randomness can be resumed exactly."""
    model = make_model(dropout=0)
    if checkpoint:
        model.load(checkpoint)
    fit_model(model, directory, create_callback(interval_means=True), shuffle=False, **settings)
    return model


def test_killed_run_resumes_from_moved_checkpoint():
    code = f"import os, {__name__} as tests; os.chdir({os.getcwd()!r})"
    command = [sys.executable, "-c", f"{code}; tests.train_deterministically('out', kill_step=11)"]
    assert subprocess.run(command, cwd=ROOT, check=False, timeout=600).returncode == -signal.SIGKILL
    for suffix in (".pdparams", ".pdopt"):
        shutil.move(f"out/1{suffix}", f"moved{suffix}")
    resumed, unbroken = train_deterministically("out", "moved", epochs=2), train_deterministically("unbroken")
    assert_identical(copy_weights(resumed), copy_weights(unbroken))
    for name in ["final", *(f"interval_means/step-{step}" for step in (3, 6, 9, 12))]:
        assert_identical(load_weights(f"out/{name}"), load_weights(f"unbroken/{name}"))
    assert len(list(Path("out/interval_means/.superseded").glob("*/step-9.pdparams"))) == 1


def test_weights_that_replace_a_loaded_checkpoint_restart_the_average():
    train_deterministically("out")
    (model := make_model()).load("out/final")
    model.network.set_state_dict(make_model().network.state_dict())
    history, _ = fit_model(model, "other", create_callback(decay=0.5), epochs=1)
    assert_average(load_weights("other/final"), history, 0.5)


def test_average_is_used_after_fit_until_the_weights_change():
    model, callback = make_model(), create_callback(decay=0.9)
    history, scores = fit_model(model, "out", callback)
    assert measure_loss(model) == scores[-1]
    history += fit_model(model, None, callback, epochs=1)[0]
    model.save("continued")
    assert_average(load_weights("continued"), history, 0.9)
    model.load("out/1", reset_optimizer=True)
    assert measure_loss(model) == scores[1]
    history, _ = fit_model(model, "second", create_callback(decay=0.5), epochs=1)
    assert_average(load_weights("second/final"), history, 0.5)
    history, _ = fit_model(model, "plain", epochs=1)
    assert_identical(load_weights("plain/final"), history[-1])


def test_exception_in_evaluation_restores_raw_weights():
    class Failure(paddle.callbacks.Callback):
        def on_eval_batch_end(self, step, logs):
            raise KeyboardInterrupt

    history, _ = fit_model(make_model(), None, epochs=1)
    with pytest.raises(KeyboardInterrupt):
        fit_model(model := make_model(), None, create_callback(decay=0.9), Failure())
    assert_identical(copy_weights(model), history[-1])


def test_unsupported_settings_raise():
    def train_without_directory(**options):
        fit_model(make_model(), None, create_callback(interval_means=True, **options), epochs=1)

    expect_error(OptionError, "directory_required", train_without_directory)
    with raises(OptionError, "unsupported_setting", setting="callbacks"):
        fit_model(make_model(), None, create_callback(), create_callback())
