"""`average_many` on the recorded runs of real trainers: each output equals that of a separate job."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from averager import average, average_many, plan, plan_windows
from tests.helpers import RUNS, save_arrays
from tests.servers import serving
from tests.test_baseline import hash_output, hash_tensors

REAL_RUNS = RUNS.parent / "real-runs"
JOBS = {
    "model directory": (RUNS / "hf_trainer", "", {}),
    "like": (RUNS / "hf_trainer", "", {"like": RUNS / "hf_trainer/checkpoint-700"}),
    "adapter": (RUNS / "peft_lora", "", {}),
    "torch container": (RUNS / "lightning", ".ckpt", {"keep": "all"}),
    "raw and EMA": (REAL_RUNS / "diffusers_ema", "", {}),
    "distributed": (RUNS / "dcp", "", {}),
    "ZeRO": (REAL_RUNS / "hf_zero3", ".safetensors", {}),
    "Orbax": (REAL_RUNS / "flax_orbax", "", {}),
    "Keras": (REAL_RUNS / "keras_full", ".keras", {}),
    "NeMo": (REAL_RUNS / "nemo_ema", ".ckpt", {}),
    "archive": (REAL_RUNS / "sb3_checkpoint", ".zip", {}),
    "pickled arrays": (REAL_RUNS / "paddle_fit", ".pdparams", {}),
}


def assert_outputs_equal_separate_jobs(source, suffix, options, executor=None):
    counter = "epoch" if plan(source, last=1).used[-1].step is None else "step"
    output = f"shared/{{{counter}}}{suffix}"
    plans = plan_windows(source, last=2, weights="ramp", stride=1, output=output, **options)[-2:]
    results = average_many(plans, executor=executor)
    assert len(results) == 2
    for planned, result in zip(plans, results, strict=True):
        separate = average(planned, output=f"separate/{os.path.basename(result.output)}")
        assert hash_tensors(result) == hash_tensors(separate)
        if suffix != ".keras":  # HDF5 stores the time of writing
            assert hash_output(Path(result.output)) == hash_output(Path(separate.output))
    assert all(result.was_skipped for result in average_many(plans))


@pytest.mark.parametrize("name", JOBS)
def test_outputs_equal_separate_jobs(name):
    assert_outputs_equal_separate_jobs(*JOBS[name])


def test_outputs_of_process_pool_equal_separate_jobs():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert_outputs_equal_separate_jobs(*JOBS["torch container"], executor)


def test_urls_are_downloaded_once(tmp_path):
    states = ({"fc.weight": np.full((1000, 1000), step, np.float32)} for step in range(12))
    files = [save_arrays(state, f"step-{step}.safetensors") for step, state in enumerate(states)]
    with serving(tmp_path) as server:
        urls = [f"{server.url}/{file}" for file in files]
        results = average_many(plan_windows(urls, last=5, stride=1, output="mean-{step}.safetensors"))
    assert sum(server.sent) <= 1.05 * sum(map(os.path.getsize, files))
    assert [result["fc.weight"][-1, -1] for result in results] == list(range(2, 10))
