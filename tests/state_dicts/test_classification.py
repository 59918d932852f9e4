"""Training state, scores and checksums, and the modules that are named like them."""

import functools

import numpy as np
import pytest
import safetensors.numpy

from averager import (
    average,
)
from tests.helpers import make_arrays, save_arrays
from tests.state_dicts.helpers import (
    add_prefix,
    get_model_values,
    get_value,
    get_values,
    load_output,
    make_adam_state,
    make_constant,
    make_head,
    write_run,
)


@pytest.mark.parametrize("name", ["sampler", "scheduler", "rng_proj", "optimizer", "ema", "loss", "metrics"])
def test_module_is_averaged_under_any_key(name):
    run = write_run(lambda t: {"model": make_arrays(t), name: make_head(t)})
    assert get_value(load_output(average(run, output="out.pdparams"))[name]["out.weight"]) == 2
    assert get_value(average(run)[f"{name}.out.weight"]) == 2


@pytest.mark.parametrize(
    "state",
    [
        {"solver": make_adam_state()},
        {"optimizer": {"state": {"fc.bias": {"exp_avg": make_constant(1, 2)}}}},
        {"opt_state": [{"count": np.array(3), "mu": make_arrays(1), "nu": make_arrays(1)}]},
        {"adam": {"linear_0.w_0_moment1_0": make_constant(1, 2, 3)}},
        {"sampler": {"epoch": 3, "weights": make_constant(1, 9), "generator": np.arange(9, dtype=np.uint8)}},
        {"scaler": {"scale": 65536.0, "_growth_tracker": 0}},
    ],
    ids=lambda state: next(iter(state)),
)
def test_training_state_is_never_averaged(state):
    run = write_run(lambda t: {"model": make_arrays(t)} | state)
    assert list(load_output(average(run, output="out.pdparams"))) == ["model"]
    assert get_values(average(run)) == get_model_values(2)
    assert list(load_output(average(run, output="all.pdparams", keep="all"))) == ["model", *state]


def test_learned_sampler_without_layers_is_averaged():
    run = write_run(
        lambda t: {"model": make_arrays(t), "sampler": {"logits": make_constant(t, 4), "temperature": 1.0}}
    )
    assert get_value(average(run)["sampler.logits"]) == 2


def test_flat_optimizer_tensors_are_training_state():
    moment = "optimizer.state.exp_avg.fc.weight"
    run = write_run(
        lambda t: (
            make_arrays(t) | {moment: make_constant(t, 2, 3), "optimizer.fc.weight": make_constant(t, 2)}
        )
    )
    assert average(run).plan.dropped == [moment] and get_value(average(run)["optimizer.fc.weight"]) == 2
    result = average(run, output="all.pdparams", keep="all")
    assert get_value(load_output(result)[moment]) == 3 and result.plan.copied == [moment]


def test_ema_in_callback_state_is_found():
    def make_checkpoint(t):
        callbacks = {
            "Saver": {"monitor": "loss", "kth_value": make_constant(t)},
            "EMA": {"weights": make_arrays(10 * t)},
        }
        return {"state_dict": make_arrays(t), "callbacks": callbacks}

    assert get_values(average(write_run(make_checkpoint), ema=True)) == get_model_values(20)
    assert list(load_output(average("run", output="out.pdparams"))["callbacks"]) == ["EMA"]


def test_settings_are_kept_and_scores_and_checksums_dropped():
    settings = {"feature_map": 64, "precision": 16, "iou": 0.5, "val_fraction": 0.1, "git_hash": "ab"}
    settings |= {"keep_best": 3, "metrics": ["acc"], "sampler": {"type": "ddim", "steps": 50}}
    settings |= {"scaler": {"mean": [1.0], "std": [2.0]}}

    def make_checkpoint(t):
        scores = {"acc": t / 10, "reward": t, "best_acc": 0.3, "val_loss": 0.5, "sha256": "ab"}
        return {"model": make_arrays(t), **settings, **scores}

    for steps in ((1, 3), range(1, 12)):
        result = average(write_run(make_checkpoint, steps), output="out.pdparams", overwrite=True)
        assert list(load_output(result)) == ["model", *settings]


def test_header_loses_scores_and_checksums():
    kept = {"format": "pt", "step": "3", "precision": "16", "loss_type": "l2"}
    stale = {"val_loss": "0.5", "accuracy": "0.9", "sshs_model_hash": "ab", "modelspec.hash_sha256": "0xab"}
    files = [save_arrays(make_arrays(t), f"{t}.safetensors", **kept, **stale) for t in (1, 3)]
    average(files, output="out.safetensors")
    assert safetensors.safe_open("out.safetensors", "np").metadata() == kept


def test_learned_loss_parameters_are_averaged():
    run = write_run(
        lambda t: {"model": make_arrays(t), "loss": {"w": make_constant(t, 1), "b": make_constant(-t, 1)}}
    )
    assert get_values(average(run)) == get_model_values(2) | {"loss.w": 2, "loss.b": -2}
    assert get_values(load_output(average(run, output="mean.pdparams"))["loss"]) == {"w": 2, "b": -2}


def test_per_class_scores_are_dropped():
    result = average(write_run(lambda t: {"model": make_arrays(t), "per_class_iou": np.array([t, np.nan])}))
    assert (get_values(result), result.plan.dropped) == (get_model_values(2), ["per_class_iou"])


def test_learned_sampler_may_have_counter_like_names():
    run = write_run(
        lambda t: {
            "model": make_arrays(t),
            "sampler": {"pos_embed": make_constant(t, 4), "log_scale": make_constant(t, 4)},
        }
    )
    assert get_values(average(run)) == get_model_values(2) | {"sampler.pos_embed": 2, "sampler.log_scale": 2}


def test_learned_optimizer_may_have_numbered_layers():
    checkpoints = [
        make_arrays(t)
        | {"optimizer.0.weight": make_constant(t, 2), "optimizer.0.exp_avg": make_constant(t, 2)}
        for t in (1, 3)
    ]
    assert get_values(average(checkpoints)) == get_model_values(2) | {"optimizer.0.weight": 2}


LAYER = {"linear.weight": (2, 3), "linear.bias": (2,)}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "module, shapes",
    [
        ("optim", add_prefix("0.", LAYER)),
        ("optim", {"mu.weight": (2, 3), "mu.bias": (2,), "state.weight": (2, 3)}),
        ("optimizer", {"state.0.weight": (2, 3), "step.weight": (2, 3), "momentum.weight": (2, 3)}),
        ("optim", {"0": (2, 3), "1": (2,)}),
        ("optim", {"mu": (2, 3), "log_rate": ()}),
        ("opt_state", {"proj.kernel": (2, 3)}),
        ("hyperparams", {"lengthscale": (4,)}),
        ("hparams", {"lengthscale": (4,), "noise": ()}),
        ("mu", LAYER),
        ("head", {"mu.fc.weight": (2, 3), "nu.fc.weight": (2, 3)}),
        ("sampler", {"proj.w": (2, 3), "scale": ()}),
    ],
)
def test_module_named_like_training_state_is_averaged(module, shapes, is_nested):
    def make_checkpoint(t):
        tensors = {name: make_constant(t, *shape) for name, shape in shapes.items()}
        if not is_nested:
            return make_arrays(t) | add_prefix(f"{module}.", tensors)
        tree = {}
        for name, tensor in tensors.items():
            *parents, leaf = name.split(".")
            functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[leaf] = tensor
        return {"model": make_arrays(t), module: tree}

    result = average(write_run(make_checkpoint), output="out.pdparams")
    assert get_values(result) == get_model_values(2) | add_prefix(f"{module}.", dict.fromkeys(shapes, 2))
    assert result.plan.copied == result.plan.dropped == []


@pytest.mark.parametrize(
    "name, make_state",
    [
        ("second", lambda t: {"count": np.array(t), "mu": make_arrays(t), "nu": make_arrays(t)}),
        ("second", lambda t: {"trace": make_arrays(t)}),
        ("optimizer", lambda t: {"step": t, "buffers": make_arrays(t)}),
        ("optimizer", lambda t: {"t": t, "m": make_constant(t, 8), "v": make_constant(t, 8)}),
        ("optimizer_state", lambda t: list(make_arrays(t).values())),
        ("opt", lambda t: {"count": np.array(t), "hyperparams": {"lr": make_constant(t)}}),
    ],
)
def test_optimizer_is_recognised_by_structure(name, make_state):
    result = average(write_run(lambda t: {"model": make_arrays(t), name: make_state(t)}))
    assert (get_values(result), result.plan.dropped) == (get_model_values(2), [name])


def test_flat_slots_that_mirror_parameters_are_training_state():
    slots = ["optim.state.fc.weight.m", "optim.state.fc.weight.v"]
    result = average([make_arrays(t) | dict.fromkeys(slots, make_constant(t, 2, 3)) for t in (1, 3)])
    assert (get_values(result), result.plan.dropped) == (get_model_values(2), slots)
