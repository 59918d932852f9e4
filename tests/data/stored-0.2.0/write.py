"""Writes the files in this directory. Run it with release 0.2.0 (commit 6f12051), torch and Paddle."""

import argparse
from pathlib import Path

import numpy as np
import paddle
import torch

from averager import Keeper, RunningAverage, average


def make_arrays(value):
    return {
        "fc.weight": np.full((2, 3), value, "f4"),
        "fc.bias": np.full(2, value, "f4"),
        "frozen": np.float32([0.1, 7]),
        "wide": np.float64([0.1, value]),
        "count": np.array(value),
    }


def make_running_states(convert):
    states = {}
    for name, decay in (("swa", None), ("ema", 0.5)):
        running = RunningAverage(decay=decay)
        for value in (1, 2):
            running.update(convert(make_arrays(value)))
        states[name] = running.state_dict()
    return states


for framework, to_tensor in {
    "numpy": np.asarray,
    "torch": torch.from_numpy,
    "paddle": paddle.to_tensor,
}.items():

    def convert(arrays, to_tensor=to_tensor):
        return {name: to_tensor(array) for name, array in arrays.items()}

    keeper = Keeper(f"keeper-{framework}", mode="max", best=3)
    extra = make_running_states(convert) | {
        "tensor": to_tensor(np.float32([2, 2])),
        "plain": (0.1, 2, {"a"}, b"raw", None),
        "path": Path("data/set"),
        "args": argparse.Namespace(lr=0.1),
    }
    for step, score in ((10, 0.5), (30, 0.75), (20, 0.25)):  # step 20 abandons step 30
        value = step // 10
        weights, ema = convert(make_arrays(value)), convert(make_arrays(10 * value))
        keeper.add(weights, step=step, epoch=value, score=score, ema=ema, ema_score=score, extra=extra)

states = make_running_states(lambda arrays: {name: torch.from_numpy(array) for name, array in arrays.items()})
modules = RunningAverage(decay=0.5)
for value in (1, 2):
    weight = torch.full((2, 3), value, dtype=torch.bfloat16)
    modules.update({"model": {"fc.weight": weight, "tied.weight": weight}, "head": {"weight": weight * 10}})
torch.save(states | {"modules": modules.state_dict()}, "running.pt")

Path("run").mkdir()
for epoch in (1, 2, 3):
    torch.save(
        {name: torch.from_numpy(array) for name, array in make_arrays(epoch).items()}, f"run/epoch{epoch}.pt"
    )
for name in ("mix.pt", "blend.safetensors"):
    average("run", last=2, output=f"run/{name}")
