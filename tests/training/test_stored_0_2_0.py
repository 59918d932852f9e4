"""What release 0.2.0 stored opens whole."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from averager import Keeper, RunningAverage, average, plan
from tests.helpers import ROOT, get_mean_value, get_used_paths

STORED = ROOT / "tests/data/stored-0.2.0"


def make_arrays(value):
    return {
        "fc.weight": np.full((2, 3), value, "f4"),
        "fc.bias": np.full(2, value, "f4"),
        "frozen": np.float32([0.1, 7]),
        "wide": np.float64([0.1, value]),
        "count": np.array(value),
    }


def to_lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def assert_running_states_resume(states):
    for name, decay, expected in (("swa", None, 3), ("ema", 0.5, 3.75)):
        assert states[name]["version"] == 2
        running = RunningAverage(decay=decay)
        running.load_state_dict(states[name])
        assert (running.count, get_mean_value(running.average())) == (2, 1.5)
        running.update(make_arrays(6))
        assert to_lists(running.average()) == to_lists(make_arrays(expected)) | {"count": 6}


@pytest.mark.parametrize("framework", ["torch", "paddle", "numpy"])
def test_keeper_directory_opens(framework):
    shutil.copytree(STORED / f"keeper-{framework}", "store")
    keeper = Keeper("store", mode="max", best=3)
    restored = keeper.restore()
    assert (restored.step, restored.epoch, restored.score) == (20, 2, 0.25)
    assert to_lists(restored.weights) == to_lists(make_arrays(2))
    extra = restored.extra
    assert type(extra["tensor"]).__module__.startswith(framework) and extra["tensor"].tolist() == [2, 2]
    assert extra["plain"] == (0.1, 2, {"a"}, b"raw", None)
    assert (extra["path"], extra["args"]) == (Path("data/set"), argparse.Namespace(lr=0.1))
    assert_running_states_resume(extra)
    assert keeper.restore(which="best").step == 30
    assert (get_mean_value(keeper.average()), get_mean_value(keeper.average(ema=True))) == (2, 20)
    assert keeper.add(make_arrays(5), step=40, score=1.0) and get_mean_value(keeper.average()) == 3


def test_running_average_state_resumes():
    assert_running_states_resume(torch.load(STORED / "running.pt"))


def test_running_average_state_keeps_second_module_and_dtype():
    running = RunningAverage(decay=0.5)
    running.load_state_dict(torch.load(STORED / "running.pt")["modules"])
    result = running.average()
    values = {name: float(array[0, 0]) for name, array in result.items()}
    assert values == {"fc.weight": 1.5, "tied.weight": 1.5, "head.weight": 15}
    assert result["fc.weight"].dtype.name == "bfloat16"


@pytest.mark.parametrize("name", ["mix.pt", "blend.safetensors"])
def test_record_marks_output_as_average(name):
    shutil.copytree(STORED / "run", "run")
    assert get_used_paths(plan("run")) == ["epoch1.pt", "epoch2.pt", "epoch3.pt"]
    assert get_mean_value(average("run", last=1, output=f"run/{name}", overwrite=True)) == 3
