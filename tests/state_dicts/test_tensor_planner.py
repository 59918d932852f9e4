"""Tensors that differ in name, presence or storage between inputs."""

import json
from pathlib import Path

import numpy as np
import pytest

from averager import (
    MismatchError,
    average,
)
from tests.errors import expect_error, raises
from tests.helpers import make_arrays, save_arrays
from tests.state_dicts.helpers import (
    add_prefix,
    get_value,
    get_values,
    make_constant,
    make_noise,
    write_run,
)


@pytest.mark.parametrize(
    "kind, version, missing_count, passes",
    [
        ("Masked", "5", 1, True),
        ("Masked", "4", 1, False),
        ("Tagger", "5", 1, False),
        ("Masked", "5", 9, False),
    ],
)
def test_only_another_library_version_may_omit_unused_weights(kind, version, missing_count, passes):
    def write_directory(name, value, first, kind, version):
        layers = {f"layer{n}.weight": make_constant(value, 2, 2) for n in range(first, 20)}
        save_arrays(layers, f"{name}/model.safetensors")
        config = {"architectures": [kind], "model_type": "toy", "library_version": version}
        Path(name, "config.json").write_text(json.dumps(config))
        return name

    directories = [
        write_directory("base", 1, 0, "Masked", "4"),
        write_directory("tuned", 3, missing_count, kind, version),
    ]
    if passes:
        result = average(directories)
        assert set(get_values(result).values()) == {2}
        assert "model.safetensors/layer0.weight" in result.plan.dropped
    else:
        expect_error(
            MismatchError, "missing_tensor", average, directories, details={"tensor": "layer0.weight"}
        )


def test_base_model_matches_itself_under_prefix():
    assert (
        get_value(
            average([make_arrays(1), add_prefix("transformer.", make_arrays(3))])["transformer.fc.bias"]
        )
        == 2
    )


def make_language_model(t, head=None):
    embedding = make_noise(0, (8, 4)) + t
    heads = {"shared": embedding, "copy": embedding.copy(), "untied": -embedding}
    return {"embed.weight": embedding} | make_arrays(t) | ({"lm_head.weight": heads[head]} if head else {})


@pytest.mark.parametrize("head", ["shared", "copy"])
@pytest.mark.parametrize("owner_step", [1, 3])
def test_tied_head_may_be_stored_in_one_input(owner_step, head):
    result = average(write_run(lambda t: make_language_model(t, head if t == owner_step else None)))
    assert ("lm_head.weight" in result) == (owner_step == 3) and not result.plan.copied
    for name in result.keys() - make_arrays(0):
        np.testing.assert_allclose(result[name], make_noise(0, (8, 4)) + 2, atol=1e-6)


@pytest.mark.parametrize("owner_step", [1, 3])
def test_untied_head_in_one_input_raises(owner_step):
    run = write_run(lambda t: make_language_model(t, "untied" if t == owner_step else None))
    expect_error(MismatchError, "missing_tensor", average, run, details={"tensor": "lm_head.weight"})


def test_fused_and_separate_weights_raise_layout_mismatch():
    separate = {f"experts.{index}.weight": make_constant(1, 2, 3) for index in range(4)}
    fused = {"experts.weight": make_constant(3, 4, 2, 3)}
    with raises(MismatchError, "layout_mismatch", tensor="experts.weight"):
        average([make_arrays(1) | separate, make_arrays(3) | fused])


def test_shape_mismatch_suggests_excluding_every_mismatched_tensor():
    inputs = [
        make_arrays(t) | {"out.weight": make_constant(t, t, 2), "out.bias": make_constant(t, t)}
        for t in (1, 3)
    ]
    error = expect_error(MismatchError, "tensor_mismatch", average, inputs, details={"tensor": "out.weight"})
    assert error.suggestions == [{"exclude": ["out.weight", "out.bias"]}]
