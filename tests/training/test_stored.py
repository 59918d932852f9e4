"""What release 0.1.0 stored opens whole."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from averager import Keeper, RunningAverage, average, plan
from tests.frameworks import paddle
from tests.helpers import ROOT, get_mean_value, get_used_paths

STORED = ROOT / "tests/data/stored-v1"


def make_arrays(value):
    return {
        "fc.weight": np.full((2, 3), value, "f4"),
        "fc.bias": np.full(2, value, "f4"),
        "wide": np.float64([0.1, value]),
        "count": np.array(value),
    }


def assert_resumes(states):
    for name, decay, expected in (("swa", None, 3), ("ema", 0.5, 3.75)):
        running = RunningAverage(decay=decay)
        running.load_state_dict(states[name])
        assert (running.count, get_mean_value(running.average())) == (2, 1.5)
        migrated = running.state_dict()
        assert (states[name]["version"], migrated["version"]) == (1, 3)
        running.load_state_dict(migrated)
        running.update(make_arrays(6))
        result = running.average()
        assert (get_mean_value(result), result["wide"].tolist(), result["count"]) == (
            expected,
            [0.1, expected],
            6,
        )


@pytest.mark.paddle  # each `extra` contains a Paddle tensor
@pytest.mark.parametrize("kind", ["torch", "paddle", "numpy"])
def test_keeper_directory_opens(kind):
    shutil.copytree(STORED / f"keeper-{kind}", "store")
    keeper = Keeper("store", mode="max", best=2)
    restored = keeper.restore()
    assert (restored.step, restored.epoch, restored.score) == (20, 2, 0.25)
    assert {n: a.tolist() for n, a in restored.weights.items()} == {
        n: a.tolist() for n, a in make_arrays(2).items()
    }
    extra = restored.extra
    assert torch.equal(extra["torch"], torch.full((2,), 2, dtype=torch.bfloat16))
    assert isinstance(extra["paddle"], paddle.Tensor) and extra["paddle"].tolist() == [2, 2]
    assert extra["array"].tolist() == [2, 2] and type(extra["scalar"]) is np.float32
    assert extra["plain"] == (0.1, 2, {"a"}, b"raw", None)
    assert (extra["path"], extra["args"]) == (Path("data/set"), argparse.Namespace(lr=0.1))
    assert_resumes(extra)
    assert (get_mean_value(keeper.average()), get_mean_value(keeper.average(ema=True))) == (1.5, 15)
    assert keeper.add(make_arrays(5), step=30, score=0.75) and get_mean_value(keeper.average()) == 3


def test_running_average_state_resumes():
    assert_resumes(torch.load(STORED / "running.pt"))


@pytest.mark.parametrize("name", ["mix.pt", "blend.safetensors"])
def test_record_still_marks_its_average(name):
    shutil.copytree(STORED / "run", "run")
    assert get_used_paths(plan("run")) == ["epoch1.pt", "epoch2.pt", "epoch3.pt"]
    assert get_mean_value(average("run", last=1, output=f"run/{name}", overwrite=True)) == 3
