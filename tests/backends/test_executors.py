"""Jobs on thread pools, process pools and Dask."""

import itertools
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from distributed import Client, LocalCluster

from averager import AveragerError, NumericError, average
from averager.discovery import reader
from averager.engine import job
from tests.errors import expect_error, raises
from tests.frameworks import SUFFIXES, make_layer, make_random_states, save_state_dict, save_state_dicts
from tests.helpers import RUNS, run_command, run_python


@pytest.fixture(autouse=True)
def use_small_units(monkeypatch):
    monkeypatch.setattr(job, "BUFFER_BYTES", 30_000)


@pytest.fixture(scope="module")
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def process_pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


def assert_matches_local_result(files, suffix, **options):
    average(files, output=f"local{suffix}", overwrite=True)
    average(files, output=f"distributed_mean{suffix}", overwrite=True, **options)
    assert Path(f"distributed_mean{suffix}").read_bytes() == Path(f"local{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_standard_executors_give_local_result(suffix, process_pool):
    files = save_state_dicts(make_random_states(3, torch.bfloat16), suffix)
    with ThreadPoolExecutor() as thread_pool:
        for executor in (thread_pool, process_pool):
            assert_matches_local_result(files, suffix, executor=executor)


def test_dask_averages_directories(client):
    assert_matches_local_result(RUNS / "dcp", ".pt", executor=client.get_executor(pure=False))


def test_dask_worker_error_keeps_code_and_suggestions(client):
    files = save_state_dicts([make_layer(1), make_layer(torch.nan)])
    options = {"output": "mean.pt", "executor": client.get_executor(pure=False)}
    error = expect_error(NumericError, "nan_value", average, files, details={"path": "b.pt"}, **options)
    assert error.suggestions


def test_scheduler_flag_gives_local_result(client):
    files = save_state_dicts(make_random_states(3))
    done = run_command(*files, "-o", "distributed_mean.pt", "--scheduler", client.scheduler.address)
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        Path("distributed_mean.pt").read_bytes()
        == Path(average(files, output="local.pt").output).read_bytes()
    )


def test_job_survives_killed_dask_worker(client):
    worker_pids = list(client.run(os.getpid).values())[:1]

    def kill_worker(done, total):
        if worker_pids:
            os.kill(worker_pids.pop(), signal.SIGKILL)

    files = save_state_dicts(make_random_states(3, size=30_000))
    assert_matches_local_result(files, ".pt", executor=client.get_executor(pure=False), progress=kill_worker)
    assert not worker_pids


def test_broken_pool_raises_and_leaves_no_output():
    files, numbers = save_state_dicts(make_random_states(3, size=30_000)), itertools.count()

    class CrashingExecutor(ProcessPoolExecutor):
        def submit(self, task):
            return super().submit(os._exit, 1) if next(numbers) == 3 else super().submit(task)

    pool = CrashingExecutor(2, multiprocessing.get_context("spawn"))
    with pool, raises(AveragerError, "executor_failed"):
        average(files, output="mean.pt", executor=pool)
    assert sorted(os.listdir()) == ["a.pt", "b.pt", "c.pt"]


def test_1000_checkpoints_need_at_most_256_open_files():
    for n in range(1000):
        save_state_dict(make_layer(n), f"run/step-{n}{('.pt', '.safetensors')[n % 2]}")
    code = """import resource, averager
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
print(averager.average("run", output="mean.pt")["fc.bias"][0])"""
    assert float(run_python(code)) == 499.5


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_packed_index_gives_same_bytes(suffix, process_pool, monkeypatch):
    states = [
        state | {"tied.weight": state["fc.weight"], "t.weight": state["fc.weight"].T}
        for state in make_random_states(3)
    ]
    files = save_state_dicts(states, suffix)
    expected = Path(average(files, output=f"unpacked{suffix}").output).read_bytes()
    monkeypatch.setattr(reader, "_MAX_UNPACKED_TENSORS", 0)
    for executor in (None, process_pool):
        average(files, output=f"packed{suffix}", overwrite=True, executor=executor)
        assert Path(f"packed{suffix}").read_bytes() == expected
