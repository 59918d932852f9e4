"""`like`: the average in another checkpoint's layout."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from averager import MismatchError, OptionError, average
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
    make_noise,
    write_model_directory,
    write_run,
)


def test_template_provides_names_dtypes_and_sidecar_files():
    halves = {name: array.astype(np.float16) for name, array in make_arrays(9).items()}
    write_model_directory(halves | add_prefix("frozen.", make_head(9)), "base")
    run = write_run(
        lambda t: {"state_dict": add_prefix("model.", make_arrays(t)), "optimizer": make_adam_state()}
    )
    result = average(run, like="base", output="out")
    actual = load_file("out/model.safetensors")
    assert get_values(actual) == get_values(result) == get_model_values(2) | {"frozen.out.weight": 9}
    assert actual["fc.bias"].dtype == average(run, like="base")["fc.bias"].dtype == np.float16
    assert Path("out/config.json").read_text() == Path("base/config.json").read_text()
    assert (result.plan.copied, result.plan.dropped) == (
        ["model.safetensors/frozen.out.weight"],
        ["optimizer"],
    )
    assert average(run, like="base", dtype="float64")["fc.bias"].dtype == np.float64


def test_component_is_written_into_pipeline():
    name = "diffusion_pytorch_model.safetensors"
    write_model_directory(make_arrays(9), "pipeline/unet", name)
    write_model_directory(make_head(9), "pipeline/vae", name)
    Path("pipeline/model_index.json").write_text("{}")
    result = average(
        [write_model_directory(make_arrays(t), f"{t}/unet", name) for t in (1, 3)],
        like="pipeline",
        output="out",
    )
    assert get_values(load_file(f"out/unet/{name}")) == get_model_values(2)
    assert get_value(load_file(f"out/vae/{name}")["out.weight"]) == 9 and result.plan.copied == [
        f"vae/{name}"
    ]
    assert Path("out/model_index.json").exists()


def test_modules_are_written_under_their_prefixes():
    save_arrays(
        add_prefix("encoder.", make_arrays(9)) | add_prefix("decoder.", make_arrays(9)), "base.safetensors"
    )
    result = average(
        write_run(lambda t: {"encoder": make_arrays(t), "decoder": make_arrays(2 * t)}),
        like="base.safetensors",
    )
    assert get_values(result) == add_prefix("encoder.", get_model_values(2)) | add_prefix(
        "decoder.", get_model_values(4)
    )


def test_flat_state_dict_is_written_into_its_container():
    run = write_run(
        lambda t: {
            "params": make_arrays(t),
            "batch_stats": {"bn": {"mean": make_constant(t, 2)}},
            "head": make_head(t),
        }
    )
    bare = average(run, output="bare.safetensors")
    result = average([bare.output], like="run/step1.pdparams", output="out.pdparams")
    assert (
        get_values(result) == get_values(bare)
        and get_value(load_output(result)["batch_stats"]["bn"]["mean"]) == 2
    )


@pytest.mark.parametrize("has_ema, expected", [(True, [2, 20]), (False, [2, 2])])
def test_template_ema_is_replaced(has_ema, expected):
    write_run(
        lambda t: {
            "model": make_arrays(t),
            "ema": make_arrays(t),
            "optimizer": make_adam_state(),
            "val_loss": 0.1,
        },
        [9],
        "base",
    )
    run = write_run(lambda t: {"model": make_arrays(t), "ema": make_arrays(10 * t) if has_ema else None})
    actual = load_output(average(run, like="base/step9.pdparams", output="out.pdparams"))
    assert [get_value(state["fc.bias"]) for state in actual.values()] == expected


def test_template_may_omit_second_name_of_tied_tensor():
    write_model_directory({"embed.weight": make_constant(9, 2, 3)}, "base")
    tied = write_run(
        lambda t: {"embed.weight": make_constant(t, 2, 3), "lm_head.weight": make_constant(t, 2, 3)},
        directory="tied",
    )
    assert average(tied, like="base", output="out").plan.dropped == ["lm_head.weight"]
    untied = write_run(
        lambda t: {"embed.weight": make_constant(t, 2, 3), "lm_head.weight": make_constant(-t, 2, 3)},
        directory="untied",
    )
    expect_error(
        MismatchError,
        "template_missing_tensor",
        average,
        untied,
        like="base",
        details={"tensor": "lm_head.weight"},
    )


@pytest.mark.parametrize(
    "template, code, tensor",
    [
        (make_arrays(9) | {"fc.bias": make_constant(9, 5)}, "tensor_mismatch", "fc.bias"),
        ({"out.weight": make_constant(9, 3, 3)}, "template_missing_tensor", "fc.weight"),
        (make_head(9), "layout_mismatch", "fc.weight"),
        (make_arrays(9) | {"fc.weight": np.ones((2, 3), np.int8)}, "quantized_template", "fc.weight"),
    ],
)
def test_template_names_and_shapes_must_match(template, code, tensor):
    expect_error(
        MismatchError,
        code,
        average,
        write_run(make_arrays),
        like=write_model_directory(template, "base"),
        output="out",
        details={"tensor": tensor},
    )


def test_module_without_target_raises():
    run = write_run(lambda t: {"model": make_arrays(t), "head": make_head(t)})
    expect_error(
        MismatchError,
        "template_missing_module",
        average,
        run,
        like=write_model_directory(make_arrays(9), "base"),
        details={"key": "head"},
    )
    assert get_values(average(run, like="base", key="model")) == get_model_values(2)


@pytest.mark.parametrize("options", [{"output": "out.pt"}, {"output": "out", "keep": "weights"}])
def test_like_conflicts_with_other_format_and_keep_weights(options):
    expect_error(
        OptionError,
        "conflicting_options",
        average,
        write_run(make_arrays),
        like=write_model_directory(make_arrays(9), "base"),
        **options,
    )


def test_template_may_omit_class_weights():
    run = write_run(lambda t: {"model": make_arrays(t), "criterion": {"weight": make_constant(5, 4)}})
    result = average(run, like=save_arrays(make_arrays(0), "base.safetensors"), output="mean.safetensors")
    assert get_values(result) == get_model_values(2) and result.plan.dropped == ["criterion"]


def test_every_stored_name_of_a_tied_tensor_gets_the_average():
    template = {"embed.weight": make_noise(9, (4, 3)), "lm_head.weight": make_noise(9, (4, 3))}
    run = write_run(lambda t: {"embed.weight": make_constant(t, 4, 3)})
    result = average(run, like=write_model_directory(template, "base"), output="out")
    assert get_values(load_file("out/model.safetensors")) == dict.fromkeys(template, 2)
    assert not result.plan.copied


@pytest.mark.parametrize(
    "nest", [add_prefix, lambda prefix, state: {prefix[:-1]: state}], ids=["name", "key"]
)
@pytest.mark.parametrize(
    "source, target",
    [("text.", "vision."), ("encoder.", "encoder_2."), ("head1.", "head2."), ("net_g.", "net_d.")],
)
def test_weights_are_not_written_into_another_module(nest, source, target):
    write_run(lambda t: nest(target, make_arrays(t)), [9], "base")
    run = write_run(lambda t: nest(source, make_arrays(t)))
    with pytest.raises(MismatchError) as caught:
        average(run, like="base/step9.pdparams")
    assert caught.value.code in ("layout_mismatch", "template_missing_module")


@pytest.mark.parametrize("source, target", [("best_model", "last_model"), ("net_g", "model"), ("0", "bert")])
def test_keys_that_name_no_other_module_match(source, target):
    write_run(lambda t: {target: make_arrays(t)}, [9], "base")
    result = average(write_run(lambda t: {source: make_arrays(t)}), like="base/step9.pdparams")
    assert get_values(result) == get_model_values(2)


def test_equal_initial_values_are_not_a_tie():
    template = make_arrays(9) | dict.fromkeys(
        ["embed.norm.weight", "pooler.norm.weight"], make_constant(1, 4)
    )
    run = write_run(lambda t: make_arrays(t) | {"embed.norm.weight": make_constant(t, 4)})
    assert get_value(average(run, like=write_model_directory(template, "base"))["pooler.norm.weight"]) == 1


def test_note_lists_what_came_from_the_template():
    inputs = [write_model_directory(make_arrays(t), f"in{t}") for t in (1, 3)]
    template = write_model_directory(make_arrays(9) | make_head(9), "base")
    result = average(inputs, like=template, output="out")
    (note,) = [note for note in result.plan.notes if note.kind == "template"]
    assert "out.weight" in note and "config.json" in note
    assert (result.plan.copied, result.plan.dropped) == (["model.safetensors/out.weight"], [])


@pytest.mark.parametrize("directory", ["base", "base/unet"])
def test_inputs_must_agree_with_template_settings(directory):
    name = "diffusion_pytorch_model.safetensors"
    write_model_directory(make_arrays(9), directory, name, _class_name="Toy", id2label={"0": "dog"})
    Path("base/model_index.json").write_text("{}")
    inputs = [
        write_model_directory(make_arrays(t), f"in{t}", name, _class_name="Toy", id2label={"0": "cat"})
        for t in (1, 3)
    ]
    expect_error(MismatchError, "config_mismatch", average, inputs, like="base", output="out")
