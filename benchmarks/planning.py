"""Selecting checkpoints, before any weights are read."""

import os
import sys

import numpy as np
import safetensors.numpy
import torch

import averager
from averager.formats import keeper_index
from benchmarks import inputs
from benchmarks.measure import (
    AVERAGER,
    compare_overhead,
    compare_speedup,
    run_interleaved,
    time_call,
    time_process,
)
from tests.servers import serving


def measure_planning(name, count=30):
    os.mkdir("run")
    for number, state in enumerate(
        inputs.generate_state_dicts(inputs.build_resnet50_shapes(), torch.float32, count)
    ):
        inputs.save_checkpoint(inputs.add_adam_state(state, number), f"run/epoch{number}.pt")

    def load_each():
        return sorted(os.listdir("run"), key=lambda file: torch.load(f"run/{file}")["val_loss"])[:5]

    assert sorted(load_each()) == sorted(entry.path for entry in averager.plan("run", best=5).used)
    os.sync()
    candidates = {
        "averager": time_call(lambda: averager.plan("run", best=5)),
        "torch.load on each": time_call(load_each),
    }
    yield compare_speedup(name, "torch.load on each", run_interleaved(candidates), 10)
    script = "import glob, torch; sorted(glob.glob('run/*'), key=lambda file: torch.load(file)['val_loss'])"
    candidates = {
        "averager": time_process(AVERAGER, "run", "--best", 5),
        "torch.load on each": time_process(sys.executable, "-c", script),
    }
    yield compare_speedup(f"{name}, command", "torch.load on each", run_interleaved(candidates), 10)


def _write_keeper(directory, count):
    """Write the files directly, since `Keeper.add` would also sync each one and the index."""
    os.mkdir(directory)
    snapshots = []
    for step in range(count):
        file = f"step-{step}.safetensors"
        safetensors.numpy.save_file(
            {"fc.weight": np.full((4, 4), 1 + step, np.float32)}, f"{directory}/{file}"
        )
        snapshots.append(keeper_index.Snapshot(file, step, None, step * 7919 % count / count, False, None))
    with open(f"{directory}/{keeper_index.INDEX_FILE_NAME}", "w") as index:
        index.write(keeper_index.KeeperIndex("min", ".safetensors", snapshots).to_json())
    return time_call(lambda: averager.plan(directory, best=5))


def measure_keeper_planning(name, count=5000):
    """Ten times the snapshots must take about ten times as long."""
    candidates = {
        "averager": _write_keeper("many", count),
        "a tenth of them": _write_keeper("few", count // 10),
    }
    yield compare_overhead(name, "a tenth of them", run_interleaved(candidates, 3), 13)


def _write_run(directory, count):
    """Write `count` checkpoints of 300 small tensors, and a log of their scores."""
    os.mkdir(directory)
    generator = np.random.default_rng(0)
    initial = {f"layers.{index}.weight": generator.normal(size=(16, 16)).astype("f4") for index in range(300)}
    for epoch in range(1, count + 1):
        state = {key: array + np.float32(epoch / 1e4) for key, array in initial.items()}
        safetensors.numpy.save_file(state, f"{directory}/epoch{epoch}.safetensors")
    rows = (f"{epoch},{generator.random()}\n" for epoch in range(1, count + 1))
    with open(f"{directory}/log.csv", "w") as log:
        log.writelines(["epoch,val_loss\n", *rows])


def measure_long_run_planning(name, count=1000):
    """Four times the checkpoints must take about four times as long, within the memory limit."""
    _write_run("many", count)
    _write_run("few", count // 4)
    with serving(".") as server:
        server.delay = 0.05
        for row, prefix in ((name, ""), (f"{name}, HTTP at 50 ms", f"{server.url}/")):
            candidates = {
                "averager": time_process(AVERAGER, f"{prefix}many/", "--best", 3),
                "a quarter of them": time_process(AVERAGER, f"{prefix}few/", "--best", 3),
            }
            yield compare_overhead(row, "a quarter of them", run_interleaved(candidates, 1, warm_up=False), 5)


ROWS = {
    "planning": measure_planning,
    "planning a Keeper of 5,000 snapshots": measure_keeper_planning,
    "planning 1,000 checkpoints": measure_long_run_planning,
}
