"""EMA weights, in each way that they are stored."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from averager import MismatchError, SelectionError, average
from averager.formats.memory import to_tree
from averager.state_dicts.extraction import Conventions, find_state_dicts
from tests.errors import expect_error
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

EMA_LAYOUTS = {
    "plain": make_arrays,
    "wrapped": lambda v: {"n_averaged": np.array(5)} | add_prefix("module.", make_arrays(v)),
    "nested": lambda v: {"decay": 0.9, "module": make_arrays(v)},
    "list": lambda v: list(make_arrays(v).values()),
    "shadow list": lambda v: {
        "decay": 0.9,
        "shadow_params": list(make_arrays(v).values()),
        "collected": None,
    },
    "two lists": lambda v: {
        "shadow_params": list(make_arrays(v).values()),
        "backup": list(make_arrays(0).values()),
    },
    "shadow dict": lambda v: {"shadow": make_arrays(v), "decay": 0.9},
    "groups": lambda v: {
        "shadow_params": {"fc.weight": make_constant(v, 2, 3)},
        "shadow_buffers": {"fc.bias": make_constant(v, 2)},
    },
    "by id": lambda v: dict(zip((99, 7), make_arrays(v).values(), strict=True)),
    "prefix": lambda v: {"step": np.array(5)} | add_prefix("ema_model.", make_arrays(v)),
    "online too": lambda v: (
        add_prefix("online_model.", make_arrays(0)) | add_prefix("ema_model.", make_arrays(v))
    ),
    "optimizer slots": lambda v: {f"state.{name}.ema_params": a for name, a in make_arrays(v).items()},
    "no dots": lambda v: (
        {name.replace(".", ""): a for name, a in make_arrays(v).items()} | {"decay": make_constant(0.9)}
    ),
}


@pytest.mark.parametrize("layout", EMA_LAYOUTS)
def test_ema_takes_raw_names(layout):
    run = write_run(lambda t: {"model": make_arrays(t), "ema": EMA_LAYOUTS[layout](10 * t)})
    assert get_values(average(run)) == get_values(average(run, ema=True)) == get_model_values(20)
    assert get_values(average(run, ema=False)) == get_model_values(2)
    both = average(run, output="both.pdparams")
    assert get_values(load_output(both)["model"]) == get_model_values(2) and get_values(
        both
    ) == get_model_values(20)
    chosen = average(run, output="chosen.pdparams", ema=True)
    assert list(load_output(chosen)) == ["model"] and get_values(
        load_output(chosen)["model"]
    ) == get_model_values(20)
    assert "model" in chosen.plan.dropped or "model/fc.bias" in chosen.plan.dropped


def test_ema_matches_model_with_prefix():
    run = write_run(lambda t: {"state_dict": add_prefix("net.", make_arrays(t)), "ema": make_arrays(10 * t)})
    assert get_values(average(run)) == add_prefix("net.", get_model_values(20))


@pytest.mark.parametrize(
    "format_name",
    [lambda n: "model_ema." + n.replace(".", ""), lambda n: "ema_model." + n, lambda n: f"model.{n}_ema"],
)
def test_embedded_ema_is_used_only_on_request(format_name):
    def make_checkpoint(t):
        shadow = {
            format_name(name): array for name, array in add_prefix("unet.", make_arrays(10 * t)).items()
        }
        return {
            "state_dict": add_prefix("model.unet.", make_arrays(t))
            | add_prefix("vae.", make_head(t))
            | shadow
        }

    assert get_value(average(write_run(make_checkpoint))["model.unet.fc.bias"]) == 2
    actual = load_output(average("run", ema=True, output="out.pdparams"))["state_dict"]
    assert list(actual) == list(make_checkpoint(1)["state_dict"])
    assert get_values(actual) == {name: 2 if name.startswith("vae") else 20 for name in actual}


def test_ema_list_omits_buffers_and_tied_names():
    def make_checkpoint(t):
        embedding = make_constant(t, 5, 2)
        model = {
            "embed.weight": embedding,
            "bn.weight": make_constant(t, 2),
            "bn.running_var": make_constant(t, 2),
        }
        shadows = [make_constant(10 * t, 5, 2), make_constant(10 * t, 2)]
        return {"model": model | {"out.weight": embedding}, "ema": {"shadow_params": shadows}}

    expected = {"embed.weight": 20, "bn.weight": 20, "bn.running_var": 2, "out.weight": 20}
    assert get_values(average([make_checkpoint(1), make_checkpoint(3)], ema=True)) == expected


def test_ema_list_with_ambiguous_positions_raises():
    model = lambda t: {"a.weight": make_constant(t, 2, 2), "b.weight": make_constant(t, 2, 2)}  # noqa: E731
    run = write_run(lambda t: {"model": model(t), "ema": [make_constant(10 * t, 2, 2)]})
    expect_error(SelectionError, "unmatched_ema", average, run, ema=True, details={"key": "ema"})
    assert get_value(load_output(average(run, output="out.pdparams"))["ema"][0]) == 20


@pytest.mark.parametrize("raw", [True, False])
def test_several_emas_require_key(raw):
    def make_checkpoint(t):
        return {
            "model": make_arrays(t) if raw else None,
            "ema_0.9": make_arrays(10 * t),
            "ema_0.99": make_arrays(100 * t),
        }

    expect_error(
        SelectionError,
        "ambiguous_ema",
        average,
        write_run(make_checkpoint),
        ema=True,
        details={"keys": ["ema_0.9", "ema_0.99"]},
    )
    assert get_values(average("run", key="ema_0.99")) == get_model_values(200)


def test_ema_with_unknown_names_raises_unmatched_ema():
    run = write_run(
        lambda t: {"model": make_arrays(t), "ema": {"p0": make_constant(t, 2, 3), "p1": make_constant(t, 2)}}
    )
    expect_error(SelectionError, "unmatched_ema", average, run, ema=True, details={"key": "ema"})


def test_missing_ema_of_one_module_raises():
    def make_checkpoint(t):
        return {
            "G": make_arrays(t),
            "G_ema": make_arrays(10 * t),
            "D": make_head(t),
            "D_ema": make_head(10 * t) if t > 1 else None,
        }

    expect_error(
        MismatchError,
        "missing_ema",
        average,
        write_run(make_checkpoint),
        ema=True,
        details={"path": "run/step1.pdparams", "key": "D"},
    )


def test_one_ema_covers_several_modules():
    def make_modules(value):
        return {"encoder": make_arrays(value), "decoder": make_head(value)}

    expected = add_prefix("encoder.", get_model_values(20)) | {"decoder.out.weight": 20}
    assert (
        get_values(average(write_run(lambda t: make_modules(t) | {"ema": make_modules(10 * t)}))) == expected
    )
    assert get_values(average("run", key="ema")) == expected
    nested = write_run(
        lambda t: {"G": make_modules(t), "D": make_modules(t), "G_ema": make_modules(10 * t)},
        directory="nested",
    )
    assert get_values(average(nested)) == add_prefix("G.", expected) | add_prefix(
        "D.", dict.fromkeys(expected, 2)
    )


def test_each_module_uses_its_own_ema():
    run = write_run(
        lambda t: {
            "G": make_arrays(t),
            "D": make_arrays(t),
            "G_ema": make_arrays(10 * t),
            "D_ema": make_arrays(20 * t),
        }
    )
    assert get_values(average(run)) == add_prefix("G.", get_model_values(20)) | add_prefix(
        "D.", get_model_values(40)
    )
    actual = load_output(average(run, ema=True, output="out.pdparams"))
    assert {key: get_value(state["fc.bias"]) for key, state in actual.items()} == {"G": 20, "D": 40}


def test_selecting_ema_keeps_second_module_of_same_shape():
    run = write_run(
        lambda t: {"model": make_arrays(t), "critic": make_arrays(2 * t), "ema": make_arrays(10 * t)}
    )
    actual = load_output(average(run, ema=True, output="out.pdparams"))
    assert {key: get_value(state["fc.bias"]) for key, state in actual.items()} == {"model": 20, "critic": 4}


def test_layer_named_ema_is_not_an_ema():
    run = write_run(
        lambda t: (
            make_arrays(t) | {"ema.weight": make_constant(10 * t, 2, 3), "ema.bias": make_constant(10 * t, 2)}
        )
    )
    expect_error(SelectionError, "missing_variant", average, run, ema=True)


def test_ema_in_subdirectory_replaces_raw_weights():
    for step in (1, 3):
        for part, value in (("unet", step), ("unet_ema", 10 * step)):
            save_arrays(
                make_arrays(value), f"run/checkpoint-{step}/{part}/diffusion_pytorch_model.safetensors"
            )
            Path(f"run/checkpoint-{step}/{part}/config.json").write_text("{}")
    assert get_values(average("run")) == get_model_values(20)
    average("run", ema=True, output="out")
    assert get_values(
        safetensors.numpy.load_file("out/unet/diffusion_pytorch_model.safetensors")
    ) == get_model_values(20)
    assert not Path("out/unet_ema").exists()


def test_conventions_swap_raw_and_ema():
    tree = {
        "state_dict": make_arrays(10),
        "ema_state_dict": {"steps": np.array(1)} | add_prefix("module.", make_arrays(1)),
    }
    state_dicts = find_state_dicts(to_tree(tree, ""), "")
    state_dicts.apply_conventions(
        Conventions(raw=("ema_state_dict",), ema=("state_dict",), main=("state_dict",))
    )
    actual = [
        {name: get_value(t.to_numpy()) for name, t in state_dicts.select_weights(ema).items()}
        for ema in (True, False)
    ]
    assert (
        actual == [get_model_values(10), get_model_values(1)]
        and state_dicts.has_raw_and_ema
        and state_dicts.has_complete_ema
    )


def test_backup_is_not_a_second_ema():
    run = write_run(
        lambda t: {"model": make_arrays(t), "ema": {"shadow": make_arrays(10 * t), "backup": make_arrays(t)}}
    )
    assert get_values(average(run, ema=True)) == get_model_values(20)


def test_ema_in_optimizer_state_requires_key():
    def make_checkpoint(t):
        optimizer = {"opt": make_adam_state(), "ema": tuple(make_arrays(10 * t).values()), "decay": 0.9}
        return {"state_dict": make_arrays(t), "optimizer_states": [optimizer]}

    assert get_values(average(write_run(make_checkpoint))) == get_model_values(2)
    error = expect_error(SelectionError, "missing_variant", average, "run", ema=True)
    assert {"key": "optimizer_states/0/ema", "ema": None} in error.suggestions
    assert get_values(average("run", key="optimizer_states/0/ema")) == get_model_values(20)
