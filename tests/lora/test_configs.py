"""An adapter's config is read and compared the same way wherever it is stored."""

import argparse
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from averager import average, plan
from averager.errors import AccessError, FormatError, MismatchError
from tests.errors import expect_error, raises
from tests.helpers import save_arrays
from tests.lora.helpers import get_adapter_note, get_stated_error
from tests.servers import serving

DOWN, UP = (f"base_model.model.proj.lora_{side}.weight" for side in "AB")
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["proj"], "init_lora_weights": True}
WEIGHTS_FILE = "adapter_model.safetensors"


def make_factors(seed, noise=0.01):
    shared_rng, noise_rng = np.random.default_rng(0), np.random.default_rng(seed)
    shapes = {DOWN: (4, 32), UP: (32, 4)}
    return {name: shared_rng.normal(size=s) + noise * noise_rng.normal(size=s) for name, s in shapes.items()}


def save_adapter(directory, seed, file_name=WEIGHTS_FILE, **config):
    save_arrays(make_factors(seed), f"{directory}/{file_name}")
    Path(directory, "adapter_config.json").write_text(json.dumps(CONFIG | config))
    return directory


def save_pair(first_config, second_config):
    return [save_adapter("a", 1, **first_config), save_adapter("b", 2, **second_config)]


def load_update(directory, file_name=WEIGHTS_FILE):
    config = json.loads(Path(directory, "adapter_config.json").read_text())
    tensors = load_file(Path(directory, file_name))
    assert len(tensors[DOWN]) == config["r"]
    return config["lora_alpha"] / config["r"] * tensors[UP] @ tensors[DOWN]


def assert_is_mean_update(update, directories, file_name=WEIGHTS_FILE, tolerance=0.01):
    expected = np.mean([load_update(directory, file_name) for directory in directories], axis=0)
    assert np.linalg.norm(update - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("rank", [None, "exact"])
@pytest.mark.parametrize("has_top_directory", [False, True])
@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_archives_with_different_alphas_give_the_mean_update(archive_format, has_top_directory, rank):
    directories = save_pair({"lora_alpha": 16}, {"lora_alpha": 4})
    archives = [
        shutil.make_archive(name, archive_format, *((".", name) if has_top_directory else (name,)))
        for name in directories
    ]
    average(archives, output=f"out.{archive_format}", rank=rank)
    shutil.unpack_archive(f"out.{archive_format}", "out")
    assert_is_mean_update(load_update("out/b" if has_top_directory else "out"), directories)


@pytest.mark.parametrize("file_name", [WEIGHTS_FILE, "final.safetensors"])
@pytest.mark.parametrize("is_listable", [False, True])
def test_urls_of_weight_files_use_the_config_next_to_them(file_name, is_listable):
    directories = [
        save_adapter(name, alpha, file_name, lora_alpha=alpha) for name, alpha in (("a", 16), ("b", 4))
    ]
    with serving(Path.cwd()) as server:
        server.intercept = lambda request: 403 if request.path.endswith("/") and not is_listable else None
        result = average([f"{server.url}/{name}/{file_name}" for name in directories], rank=4)
    assert_is_mean_update(result[UP] @ result[DOWN], directories, file_name, tolerance=0.02)


@pytest.mark.parametrize("seeds", [(1, 2), (1, 1)], ids=["different factors", "equal factors"])
@pytest.mark.parametrize("file_name", [WEIGHTS_FILE, "final.safetensors"])
def test_forbidden_config_raises(file_name, seeds):
    for name, seed, alpha in zip("ab", seeds, (16, 4), strict=True):
        save_adapter(name, seed, file_name, lora_alpha=alpha)
    with serving(Path.cwd()) as server:
        server.intercept = lambda request: None if request.path.endswith(".safetensors") else 403
        urls = [f"{server.url}/{name}/{file_name}" for name in "ab"]
        assert expect_error(AccessError, "adapter_config_unreadable", average, urls).suggestions


def test_files_that_share_one_forbidden_config_are_averaged():
    paths = [save_arrays(make_factors(step), f"run/step{step}.safetensors") for step in (1, 2)]
    with serving(Path.cwd()) as server:
        server.intercept = lambda request: None if request.path.endswith(".safetensors") else 403
        result = average([f"{server.url}/{path}" for path in paths])
    assert np.allclose(result[UP], (make_factors(1)[UP] + make_factors(2)[UP]) / 2)


def test_config_missing_from_one_input_raises():
    directories = save_pair({}, {})
    Path("a/adapter_config.json").unlink()
    expect_error(MismatchError, "adapter_config_missing", average, directories)
    assert get_adapter_note(average(directories, ignore_config="adapter_config.json")).is_warning


@pytest.mark.parametrize(
    "key, first, second",
    [
        ("trainable_token_indices", [1, 2], [2, 1]),
        ("alora_invocation_tokens", [7], None),
        ("use_dora", False, True),
        ("init_lora_weights", "pissa", True),
        ("init_lora_weights", "a_future_method", "gaussian"),
        ("a_future_option", 3, None),
        ("a_future_seed", 0, None),
        ("base_model_name_or_path", "org/small", "org/large"),
        ("revision", "v1", "v2"),
        ("task_type", "SEQ_CLS", "TOKEN_CLS"),
    ],
)
def test_different_config_value_raises(key, first, second):
    directories = save_pair({key: first}, {key: second})
    expect_error(MismatchError, "config_mismatch", plan, directories, details={"key": key})
    expect_error(MismatchError, "config_mismatch", plan, directories, like="b", details={"key": key})


@pytest.mark.parametrize(
    "config",
    [
        {"lora_dropout": 0.5, "inference_mode": True, "peft_version": "0.18.0"},
        {"target_modules": "pro.*", "init_lora_weights": "gaussian"},
        {"bias": "none", "use_qalora": False, "qalora_group_size": 16, "loftq_config": {}},
        {"base_model_name_or_path": "/cache/models--org--Base/snapshots/abc", "task_type": "CAUSAL_LM"},
    ],
)
def test_harmless_config_difference_is_accepted(config):
    directories = save_pair(config, {"base_model_name_or_path": "org/base"})
    average(directories, output="out")
    assert_is_mean_update(load_update("out"), directories)


@pytest.mark.parametrize(
    "config, code",
    [
        ({"r": 99}, "adapter_rank_mismatch"),
        ({"r": "4"}, "corrupt_file"),
        ({"rank_pattern": {"(": 2}}, "corrupt_file"),
    ],
)
def test_invalid_config_raises(config, code):
    with raises(FormatError, code):
        plan(save_pair(config, {}))


def test_unknown_method_raises():
    directories = save_pair({"peft_type": "FUTURE"}, {"peft_type": "FUTURE"})
    expect_error(FormatError, "unsupported_adapter", average, directories, details={"method": "FUTURE"})
    assert get_adapter_note(average(directories, ignore_config="peft_type")).is_warning


@pytest.mark.parametrize(
    "input_config, template_config, code",
    [
        ({"init_lora_weights": "pissa"}, {}, "config_mismatch"),
        ({}, {"init_lora_weights": "olora"}, "config_mismatch"),
        ({"trainable_token_indices": [1]}, {"trainable_token_indices": [2]}, "config_mismatch"),
        ({}, {"lora_alpha": 1}, "scale_mismatch"),
    ],
)
def test_template_with_a_different_config_raises(input_config, template_config, code):
    directories = save_pair(input_config, input_config)
    template = save_adapter("template", 3, **template_config)
    expect_error(MismatchError, code, average, directories, like=template, output="out")
    average(directories, like=save_adapter("same", 3, **input_config), output="out")
    assert_is_mean_update(load_update("out"), directories)


def save_with_hyperparameters(container):
    def save_checkpoint(name, seed, alpha):
        Path(f"{name}.pdparams").write_bytes(
            pickle.dumps({"state_dict": make_factors(seed), **container(alpha)}, 4)
        )
        return f"{name}.pdparams"

    return save_checkpoint


def save_with_header(name, seed, alpha):
    return save_arrays(make_factors(seed), f"{name}.safetensors", lora_alpha=alpha, lora_loss=seed)


def save_with_yaml(name, seed, alpha):
    path = save_arrays(make_factors(seed), f"{name}/weights.safetensors")
    Path(name, "hyperparameters.yaml").write_text(f"lora_r: 4\nlora_alpha: {alpha}\nlora_dropout: 0.{seed}\n")
    return path


@pytest.mark.parametrize(
    "save_checkpoint",
    [
        save_with_hyperparameters(lambda alpha: {"hyper_parameters": {"lora_r": 4, "lora_alpha": alpha}}),
        save_with_hyperparameters(lambda alpha: {"hyper_parameters": {"rank": 4, "alpha": alpha}}),
        save_with_hyperparameters(
            lambda alpha: {"cfg": {"model": {"peft": {"lora_tuning": {"alpha": alpha}}}}}
        ),
        save_with_hyperparameters(lambda alpha: {"args": argparse.Namespace(LoRA_scale=alpha / 4)}),
        save_with_hyperparameters(lambda alpha: {"lora_alpha": alpha}),
        save_with_header,
        save_with_yaml,
    ],
)
def test_different_alphas_in_hyperparameters_raise(save_checkpoint):
    first = save_checkpoint("a", 1, 16)
    assert get_stated_error(average([first, save_checkpoint("b", 2, 16)])) < 0.01
    expect_error(MismatchError, "config_mismatch", average, [first, save_checkpoint("c", 3, 4)])


def test_alpha_in_hyperparameters_is_compared_with_a_config_file():
    sources = [save_with_header("a", 1, 16), f"{save_adapter('b', 2)}/{WEIGHTS_FILE}"]
    expect_error(MismatchError, "config_mismatch", average, sources, details={"key": "lora_alpha"})


def test_whole_config_in_hyperparameters_gives_the_scale():
    save_checkpoint = save_with_hyperparameters(lambda alpha: {"peft_config": CONFIG | {"lora_alpha": alpha}})
    result = average(
        [save_checkpoint("a", 1, 16), save_checkpoint("b", 2, 4)], rank="exact", ignore_config="lora_alpha"
    )
    directories = save_pair({"lora_alpha": 16}, {"lora_alpha": 4})
    assert_is_mean_update(result[UP] @ result[DOWN], directories, tolerance=1e-9)


def test_averages_in_memory_keep_their_scales():
    directories = save_pair({"lora_alpha": 16}, {"lora_alpha": 4})
    result = average([average([directory]) for directory in directories], rank="exact")
    assert_is_mean_update(result[UP] @ result[DOWN], directories, tolerance=1e-9)


def test_different_scale_buffers_raise():
    name = "base_model.model.proj.scaling"
    states = [make_factors(seed) | {name: np.array(float(seed))} for seed in (1, 2)]
    expect_error(MismatchError, "config_mismatch", average, states, details={"key": name})


def test_equal_factors_with_different_alphas_are_not_duplicates():
    directories = [save_adapter(f"run/checkpoint-{i}", 1, lora_alpha=a) for i, a in enumerate((2, 2, 6), 1)]
    result = average("run", output="out")
    assert len(result.plan.used) == 2
    assert_is_mean_update(load_update("out"), directories[1:], tolerance=1e-6)


def test_error_of_a_base_modifying_adapter_is_relative_to_the_trained_update():
    """PiSSA subtracts the initial product from the base weights, so it is not part of the update."""
    config = {"init_lora_weights": "pissa"}
    directories, initial = save_pair(config, config), make_factors(0, noise=0)
    result = average(directories, output="out")
    mean = np.mean(list(map(load_update, directories)), axis=0)
    error = np.linalg.norm(load_update("out") - mean) / np.linalg.norm(mean - 2 * initial[UP] @ initial[DOWN])
    assert get_stated_error(result) == pytest.approx(error, rel=0.3)


def test_loha_requires_equal_alphas():
    shapes = {"w1_a": (4, 2), "w1_b": (2, 4), "w2_a": (4, 2), "w2_b": (2, 4)}
    factors = {f"lora_unet_q.hada_{role}": np.ones(shape) for role, shape in shapes.items()}
    states = [factors | {"lora_unet_q.alpha": np.array(alpha)} for alpha in (1.0, 4.0)]
    expect_error(MismatchError, "config_mismatch", average, states, details={"key": "lora_unet_q.alpha"})
