"""Arrays, labels and configs beside a model's weights."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from averager import average, plan
from averager.errors import FormatError, MismatchError
from tests.backends.checks import assert_config_mismatch
from tests.errors import raises
from tests.helpers import make_arrays, save_arrays


def write_run(model=make_arrays):
    for step in (1, 3):
        save_arrays(model(step), f"run/checkpoint-{step}/model.safetensors")
        yield step, Path(f"run/checkpoint-{step}")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_files_are_averaged(save):
    ramp = np.arange(6.0).reshape(2, 3)
    for step, directory in write_run(lambda _: make_arrays(0)):
        np.save(directory / "prompt.npy", np.asfortranarray(step * ramp).astype(">f4"))
        save(directory / "head.npz", weight=step * ramp, count=step)
        np.save(directory / "notes.npy", np.array([f"saved at {step}"]))
    result = average("run")
    assert result["prompt.npy"].tolist() == result["head.npz.weight"].tolist() == (2 * ramp).tolist()
    average("run", output="mean")
    with np.load("mean/head.npz") as head:
        assert head["weight"].tolist() == np.load("mean/prompt.npy").tolist() == (2 * ramp).tolist()
        assert head["count"] == 3
    assert np.load("mean/notes.npy").tolist() == ["saved at 3"]


def test_truncated_numpy_file_raises():
    for _, directory in write_run():
        np.save(directory / "prompt.npy", np.ones(9))
    (directory / "prompt.npy").write_bytes((directory / "prompt.npy").read_bytes()[:-1])
    with raises(FormatError, "corrupt_file", path="run/checkpoint-3/prompt.npy"):
        plan(["run/checkpoint-1", "run/checkpoint-3"])


@pytest.mark.parametrize(
    "name, text",
    [("labels.txt", "{}\nother"), ("classes.json", '["{}"]'), ("params.json", '{{"n_head": {}}}')],
)
def test_different_label_files_raise(name, text):
    for step, directory in write_run():
        (directory / name).write_text(text.format(step))
    with pytest.raises(MismatchError):
        plan("run")


@pytest.mark.parametrize("dtype", [str, object])
def test_different_pickled_label_arrays_raise(dtype):
    for step, labels in enumerate([["cat", "dog"], ["dog", "cat"]]):
        save = {"model": make_arrays(step), "classes": np.array(labels, dtype)}
        Path(f"step{step}.pdparams").write_bytes(pickle.dumps(save, 4))
    with pytest.raises(MismatchError):
        plan("step*.pdparams")


@pytest.mark.parametrize("name", ["losses.npy", "history.npz", "random_state.npy", "predictions.npy"])
def test_growing_numpy_files_are_accepted(name):
    for step, directory in write_run():
        save = np.savez if name.endswith(".npz") else np.save
        save(directory / name, np.ones((step, 2) if name == "predictions.npy" else step))
    average("run", output="mean")
    assert (safetensors.numpy.load_file("mean/model.safetensors")["fc.bias"] == 2).all()


def write_checkpoints(files):
    for step in (1, 3):
        save_arrays(make_arrays(step), f"checkpoint-{step}/model.safetensors")
        for name, text in files(step).items():
            Path(f"checkpoint-{step}", name).parent.mkdir(exist_ok=True)
            Path(f"checkpoint-{step}", name).write_text(text)
    return ["checkpoint-1", "checkpoint-3"]


@pytest.mark.parametrize(
    "text, key",
    [
        ("model:\n  encoder:\n    window: {0}", "model.encoder.window"),
        ("train_ds:\n  labels: [cat{0}, dog]", "train_ds.labels"),
        ("model: !new:Model\n  size: !ref <n{0}>", "model.size"),
        ("activation: !name:torch.nn.Act{0}", "activation"),
    ],
)
def test_different_yaml_configs_raise(text, key):
    assert_config_mismatch(write_checkpoints(lambda step: {"config.yaml": text.format(step)}), key)


def test_yaml_training_arguments_may_differ():
    text = "lr: 0.{0}\nresume: step{0}\nhead_lr: {0}\nlabels: /data/{0}\nmodel: !new:Model\n  size: 2"
    assert average(write_checkpoints(lambda step: {"config.yaml": text.format(step)}))["fc.bias"][0] == 2


def test_hidden_files_are_copied_or_dropped():
    kept, dropped = [".gitattributes", ".hydra/config.yaml"], [".git/HEAD", ".env", ".secrets", ".half.pt"]
    result = average(write_checkpoints(lambda step: dict.fromkeys(kept + dropped, str(step))), output="mean")
    assert [Path("mean", name).read_text() for name in kept] == ["3", "3"]
    assert sorted(result.plan.dropped) == sorted(name.partition("/")[0] for name in dropped)


@pytest.mark.parametrize("trained", [[], ["prompt.npy"]])
def test_keep_weights_drops_constant_arrays(trained):
    sources = write_checkpoints(lambda step: {"config.json": "{}"})
    for step, directory in enumerate(sources):
        np.savez(f"{directory}/statistics.npz", mean=np.ones(3))
        np.save(f"{directory}/prior.npy", np.ones(3))
        for name in trained:
            np.save(f"{directory}/{name}", np.full(3, 2.0 * step))
    result = average(sources, output="mean", keep="weights")
    assert sorted(result.plan.dropped) == ["config.json", "prior.npy", "statistics.npz"]
    assert sorted(path.name for path in Path("mean").glob("[!.]*")) == ["model.safetensors", *trained]
    assert all(np.load(f"mean/{name}").tolist() == [1, 1, 1] for name in trained)
