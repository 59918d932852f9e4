"""Output trees: containers, flat state dicts and model directories."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from safetensors.numpy import load_file

from averager import (
    FormatError,
    MismatchError,
    OutputError,
    average,
)
from tests.errors import expect_error, get_note_kinds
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
    write_model_directory,
    write_run,
)


def test_trained_subdirectory_is_averaged_with_frozen_backbone():
    for step in (1, 3):
        save_arrays(make_arrays(7), f"run/checkpoint-{step}/model.safetensors")
        save_arrays(make_head(step), f"run/checkpoint-{step}/2_Dense/model.safetensors")
        Path(f"run/checkpoint-{step}/config.json").write_text("{}")
    expected = get_model_values(7) | {"2_Dense.out.weight": 2}
    assert get_values(average("run")) == get_values(average("run", output="one.safetensors")) == expected
    for keep in ("config", "weights"):
        assert get_values(average("run", output=keep, keep=keep)) == expected
        assert get_value(safetensors.numpy.load_file(f"{keep}/2_Dense/model.safetensors")["out.weight"]) == 2


@pytest.mark.parametrize("output", [None, "out.safetensors", "out.pdparams"])
def test_auxiliary_modules_get_their_key_as_prefix(output):
    run = write_run(
        lambda t: {
            "model": make_arrays(t),
            "head": make_head(t),
            "prompt": make_constant(t, 3),
            "optimizer": make_adam_state(),
        }
    )
    result = average(run, output=output)
    assert get_values(result) == get_model_values(2) | {"head.out.weight": 2, "prompt": 2}
    assert set(result.auxiliary_tensor_names) == {"head.out.weight", "prompt"} and result.plan.dropped == [
        "optimizer"
    ]
    alone = average(run, key="model")
    assert get_values(alone) == get_model_values(2) and {"head", "prompt"} <= set(alone.plan.dropped)


def test_all_modules_get_prefixes_without_a_main_one():
    result = average(
        write_run(lambda t: {"encoder": make_arrays(t), "decoder": make_head(t)}), output="out.safetensors"
    )
    assert get_values(result) == add_prefix("encoder.", get_model_values(2)) | {"decoder.out.weight": 2}


def test_duplicate_flat_name_raises():
    expect_error(
        FormatError,
        "duplicate_tensor_name",
        average,
        write_run(lambda t: {"model": add_prefix("head.", make_head(t)), "head": make_head(t + 1)}),
        details={"tensor": "head.out.weight"},
    )


@pytest.mark.parametrize("owner_step", [1, 3])
def test_module_missing_from_one_input_raises_unless_excluded(owner_step):
    run = write_run(lambda t: {"model": make_arrays(t)} | ({"head": make_head(t)} if t == owner_step else {}))
    expect_error(MismatchError, "missing_tensor", average, run, details={"tensor": "head.out.weight"})
    result = average(run, exclude="head.*")
    assert ("head/out.weight" in result.plan.copied) if owner_step == 3 else ("head" in result.plan.dropped)


def test_prompt_is_averaged_despite_growing_history():
    run = write_run(
        lambda t: {"model": make_arrays(t), "prompt": make_constant(t, 2, 2), "seen": make_constant(t, t + 1)}
    )
    result = average(run, output="out.pdparams")
    assert (get_value(load_output(result)["prompt"]), get_value(load_output(result)["seen"])) == (2, 3)
    assert result.plan.copied == ["seen"] and "caution" in get_note_kinds(result)
    assert "seen" in average(run).plan.dropped and list(result) == list(average(run))


def test_record_lists_all_copied_and_dropped_names():
    counters = {f"bn{i}.num_batches_tracked": np.array(i) for i in range(50)}
    average(
        write_run(lambda t: {"model": make_arrays(t) | counters, "optimizer": make_adam_state()}),
        output="out.pdparams",
    )
    record = json.loads(Path("out.pdparams.avg.json").read_text())
    assert (record["copied"], record["dropped"]) == ([f"model/{name}" for name in counters], ["optimizer"])


def test_list_keeps_its_indices():
    result = average(
        write_run(lambda t: [make_arrays(t), make_adam_state(t), t, make_head(t)]), output="mean.pdparams"
    )
    model, optimizer, epoch, second = load_output(result)
    assert (get_values(model), optimizer, epoch, get_values(second)) == (
        get_model_values(2),
        None,
        3,
        {"out.weight": 2},
    )


def test_flat_output_omits_duplicates_and_training_state():
    def make_checkpoint(t):
        model, steps = make_arrays(t), [(make_constant(step, 3), 1) for step in range(t)]
        return {"state_dict": model, "model": model, "replay_buffer": steps, "ema_decay": make_constant(0.5)}

    assert get_values(average(write_run(make_checkpoint))) == get_model_values(2)
    assert get_values(load_output(average("run", output="mean.pdparams"))["model"]) == get_model_values(2)


@pytest.mark.parametrize("output", [None, "mean.safetensors", "mean.pdparams"])
def test_flat_output_omits_constant_data(output):
    def make_checkpoint(t):
        data = {
            "stats": {"mean": make_constant(5, 1, 3, 1, 1)},
            "criterion": {"weight": make_constant(5, 4)},
            "prior": make_constant(5, 4),
        }
        return {
            "model": make_arrays(t),
            "frozen": make_arrays(5),
            "table": make_constant(5, 2, 2),
            "gain": make_constant(t, 4),
            **data,
        }

    result = average(
        write_run(lambda t: make_checkpoint(t) | {"batch_stats": {"norm.mean": make_constant(5, 4)}}),
        output=output,
    )
    frozen = {*add_prefix("frozen.", make_arrays(1)), "table", "batch_stats.norm.mean"}
    assert set(result) == {*make_arrays(1), "gain", *frozen}
    if output == "mean.pdparams":
        assert load_output(result).keys() > make_checkpoint(1).keys()
    else:
        assert sorted(result.plan.dropped) == ["criterion", "prior", "stats"]


def test_factors_with_nemo_names_are_averaged_as_adapter():
    ones = {"linear_in.weight": make_constant(1, 1, 3), "linear_out.weight": make_constant(1, 4, 1)}
    stem = "attention.adapter_layer.lora_kqv_adapter."
    result = average(
        [{stem + name: sign * array for name, array in ones.items()} for sign in (1, -1)], rank=1
    )
    assert np.allclose(result[f"{stem}linear_out.weight"] @ result[f"{stem}linear_in.weight"], 1)


def test_trained_tensor_is_averaged_despite_growing_data_in_its_own_state_dict():
    def make_checkpoint(t):
        history = np.arange(3.0 * (t + 1)).reshape(-1, 3)
        return {"model": make_arrays(t), "tuner": {"prompt": make_constant(t, 2, 2), "trajectory": history}}

    result = average(write_run(make_checkpoint), output="out.pdparams")
    assert get_value(load_output(result)["tuner"]["prompt"]) == 2
    assert result.plan.copied == ["tuner/trajectory"]


def test_resized_prompt_raises():
    run = write_run(lambda t: {"model": make_arrays(t), "prompt": make_constant(t, t + 1, 2)})
    expect_error(MismatchError, "tensor_mismatch", average, run, details={"tensor": "prompt"})


@pytest.mark.parametrize("owner_step", [1, 3])
def test_prompt_in_one_input_raises(owner_step):
    run = write_run(
        lambda t: {"model": make_arrays(t), "prompt": make_constant(t, 2, 2) if t == owner_step else None}
    )
    expect_error(MismatchError, "missing_tensor", average, run, details={"tensor": "prompt"})


def test_file_of_teacher_and_student_requires_key():
    run = write_run(lambda t: {"teacher": make_arrays(t), "student": make_arrays(2 * t)})
    expect_error(OutputError, "ambiguous_state_dict", average, run, output="out.safetensors")


def test_unknown_key_suggests_existing_keys():
    run = write_run(lambda t: {"model": make_arrays(t), "head": make_head(t)})
    error = expect_error(FormatError, "key_not_found", average, run, key="net")
    assert error.suggestions == [{"key": "model"}, {"key": "head"}]


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
@pytest.mark.parametrize("config, is_stripped", [({"model_type": "toy"}, True), ({"width": 3}, False)])
def test_wrapper_prefixes_are_stripped_where_the_loader_builds_the_model(prefix, config, is_stripped):
    inputs = [write_model_directory(add_prefix(prefix, make_arrays(t)), f"in{t}", **config) for t in (1, 3)]
    result = average(inputs, output="out")
    expected = add_prefix("" if is_stripped else prefix, get_model_values(2))
    assert get_values(load_file("out/model.safetensors")) == expected
    assert result.plan.copied == result.plan.dropped == []


def test_unknown_files_are_listed_as_copied_or_dropped():
    inputs = [write_model_directory(make_arrays(t), f"in{t}") for t in (1, 3)]
    Path("in1/tokenizer.json").write_text("{}")
    Path("in3/table.dat").write_bytes(b"unknown")
    result = average(inputs, output="out")
    assert (result.plan.copied, result.plan.dropped) == (["table.dat"], ["tokenizer.json"])
