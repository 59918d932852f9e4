"""Settings that must agree between inputs."""

import argparse
import json
import math
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from averager import (
    MismatchError,
    average,
    plan,
)
from tests.errors import expect_error
from tests.helpers import make_arrays, save_arrays
from tests.state_dicts.helpers import (
    get_value,
    write_run,
)


@pytest.mark.parametrize(
    "first, second",
    [
        ({"classes": ["cat", "dog"]}, {"classes": ["dog", "cat"]}),
        ({"meta": {"vocab": {"a": 0, "b": 1}}}, {"meta": {"vocab": {"a": 1, "b": 0}}}),
        ({"config": {"model": {"rope_theta": 1e4}}}, {"config": {"model": {"rope_theta": 1e6}}}),
        ({"meta": {"CLASSES": ("cat", "dog")}}, {"meta": {"CLASSES": ("dog", "cat")}}),
        ({"tag2id": {"B": 0, "I": 1}}, {"tag2id": {"B": 1, "I": 0}}),
        ({"src_vocab": ["a", "b"]}, {"src_vocab": ["a", "c"]}),
        ({"args": {"lr": 1, "causal": True}}, {"args": {"lr": 1, "causal": False}}),
        ({"hyper_parameters": {"net": {"eps": 1e-5}}}, {"hyper_parameters": {"net": {"eps": 1e-3}}}),
        ({"args": argparse.Namespace(pooling="max")}, {"args": argparse.Namespace(pooling="mean")}),
        ({"config": '{"window": 4}'}, {"config": '{"window": 8}'}),
        ({"meta": {"cfg": "stride = 1\nlr = 1"}}, {"meta": {"cfg": "stride = 2\nlr = 1"}}),
        ({"hparams": {"nonlinearity": math.tanh}}, {"hparams": {"nonlinearity": math.erf}}),
        ({"model_params": {"window": 4}}, {"model_params": {"window": 8}}),
        ({"arch": "resnet_relu"}, {"arch": "resnet_gelu"}),
        ({"chars": "abc"}, {"chars": "acb"}),
        ({"model_args": {"n_head": 2}}, {"model_args": {"n_head": 4}}),
        ({"config": {"hidden_act": "relu"}}, {"config": {"hidden_act": "gelu"}}),
    ],
)
def test_stored_settings_must_agree(first, second):
    run = write_run(lambda t: {"model": make_arrays(t)} | (first if t == 1 else second), range(1, 12))
    expect_error(MismatchError, "config_mismatch", plan, run, details={"path": "run/step1.pdparams"})
    expect_error(MismatchError, "config_mismatch", plan, run, like="run/step1.pdparams")
    assert get_value(average(run, ignore_config="*")["fc.bias"]) == 6


@pytest.mark.parametrize("name, around", [("labels", "{}"), ("config", '{{"classes": {}}}')])
def test_labels_in_header_must_agree(name, around):
    for file, labels in {"a": '["cat", "dog"]', "b": '["cat","dog"]', "c": '["dog", "cat"]'}.items():
        save_file(make_arrays(ord(file)), f"{file}.safetensors", {name: around.format(labels)})
    assert get_value(average("[ab].safetensors")["fc.bias"]) == 97.5
    expect_error(MismatchError, "config_mismatch", plan, "*.safetensors")


def test_harmless_differences_are_accepted():
    def make_checkpoint(t):
        config = {
            "dropout": t / 10,
            "lr": t,
            "resume": f"step{t}.pt",
            "start_epoch": t,
            "optimizer": {"kind": str(t)},
            "vocab": f"/data/{t}/vocab.txt",
            "id2label": dict([(0, "a"), (1, "b")][:: t - 2]),
        }
        of_an_evaluation = {
            "classes": {"cat": t / 10},
            "names": ["a", "a", "b"] * t,
            "class_counts": {"a": t},
        }
        return {"model": make_arrays(t), "config": config, "labels": [t, t]} | of_an_evaluation

    assert get_value(average(write_run(make_checkpoint))["fc.bias"]) == 2


def test_labels_are_compared_if_newest_has_none():
    for name, config in zip("abc", [{"id2label": {"0": "neg"}}, {"id2label": {"0": "pos"}}, {}], strict=True):
        save_arrays(make_arrays(ord(name)), f"{name}/model.safetensors")
        Path(name, "config.json").write_text(json.dumps({"model_type": "bert"} | config))
    expect_error(MismatchError, "config_mismatch", plan, ["a", "b", "c"])


def test_ignore_config_accepts_only_matching_keys():
    run = write_run(lambda t: {"model": make_arrays(t), "config": {"window": t, "rope": {"base": t}}})
    error = expect_error(MismatchError, "config_mismatch", plan, run, ignore_config="win*")
    assert error.details["key"] == "rope.base" and error.suggestions == [
        {"ignore_config": ["win*", "rope.base"]}
    ]
    assert get_value(average(run, ignore_config=["window", "config/rope.*"])["fc.bias"]) == 2
