"""`average_many`: shared reads, identical bits, collisions, and resuming an interrupted job."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from averager import NumericError, OptionError, OutputError, average, average_many, plan
from averager.engine import job
from averager.pipeline import execution
from tests.errors import expect_error, get_note_kinds, raises
from tests.helpers import get_mean_value, make_arrays, run_python, save_arrays

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
SCHEMES = ["uniform", "ramp", "sqrt-decay", "exponential:0.7"]


def save_run(count, create_state=make_arrays):
    return [save_arrays(create_state(step), f"run/step-{step}.safetensors") for step in range(1, count + 1)]


def plan_sliding_windows(files, length, **options):
    return [
        plan(files[stop - length : stop], output=f"out/mean-{length}-{stop}.safetensors", **options)
        for stop in range(length, len(files) + 1)
    ]


def read_output(path):
    files = sorted(Path(path).rglob("*")) if Path(path).is_dir() else [Path(path)]
    return [file.read_bytes() for file in files if file.is_file()]


@pytest.mark.parametrize("seed", range(12))
def test_each_output_equals_separate_job(seed, monkeypatch, either_kernel):
    chooser, rng = random.Random(seed), np.random.default_rng(seed)
    shapes = {"a.weight": (40, 500), "b.weight": (7, 3), "b.bias": (7,), "c.bias": (7,), "empty": (0, 2)}
    dtypes = chooser.sample(DTYPES, chooser.choice([1, 1, 2]))
    initial = {name: rng.normal(size=shape) for name, shape in shapes.items()}

    def create_state(step):
        dtype = chooser.choice(dtypes)
        state = {name: (x + rng.normal(0, 0.1, x.shape)).astype(dtype) for name, x in initial.items()}
        return state | {"bn.num_batches_tracked": np.array(step // 5)}

    files, plans = save_run(chooser.choice([3, 12, 30]), create_state), []
    for index in range(12):
        stop = chooser.randint(1, len(files))
        window = files[max(stop - chooser.randint(1, 11), 0) : stop][:: chooser.choice([1, 1, 2])]
        options = {
            "weights": chooser.choice([*SCHEMES, [chooser.uniform(0.1, 2) for _ in window]]),
            "dtype": chooser.choice([None, None, "float32", "float8_e5m2"]),
            "exclude": chooser.choice([None, None, "b.*"]),
        }
        suffix = chooser.choice([".safetensors", ".pt", None])
        plans.append(plan(window, output=suffix and f"mean-{index}{suffix}", **options))
    monkeypatch.setattr(job, "BUFFER_BYTES", chooser.choice([100_000, 1 << 20, 32 << 20]))
    monkeypatch.setattr(execution, "MAX_SEGMENTS_PER_PASS", chooser.choice([30, 10_000]))
    results = average_many(plans, threads=chooser.choice([1, 3]))
    for planned, result in zip(plans, results, strict=True):
        expected = average(planned, output=result.output and f"separate/{result.output}")
        assert (result.plan.used, result.plan.notes) == (expected.plan.used, expected.plan.notes)
        assert {name: result[name].tobytes() for name in result} == {
            name: expected[name].tobytes() for name in expected
        }
        assert not result.output or read_output(result.output) == read_output(expected.output)


def test_transposed_inputs_give_separate_results():
    rng = np.random.default_rng(0)
    states = [{"w": rng.random((30, 20), np.float32).T} for _ in range(12)]
    results = average_many([plan(states[n : n + 3], output=f"{n}.safetensors") for n in range(10)])
    for start, result in enumerate(results):
        expected = sum(state["w"].astype(np.float64) for state in states[start : start + 3]) / 3
        assert result["w"].tobytes() == expected.astype(np.float32).tobytes()


@pytest.mark.parametrize("use_executor", [False, True])
def test_sliding_windows_read_each_input_once(use_executor, monkeypatch):
    files = save_run(
        24, lambda step: {f"fc{n}.weight": np.full((600, 400), step, np.float32) for n in (1, 2)}
    )
    plans = [*plan_sliding_windows(files, 9), *plan_sliding_windows(files, 3)]
    inodes, read_sizes, preadv = {file.stat().st_ino for file in files}, [], os.preadv

    def count_preadv(descriptor, buffers, offset):
        size = preadv(descriptor, buffers, offset)
        read_sizes.append(size if os.fstat(descriptor).st_ino in inodes else 0)
        return size

    monkeypatch.setattr(os, "preadv", count_preadv)
    with ThreadPoolExecutor(2) as executor:
        results = average_many(plans, executor=executor if use_executor else None)
    assert 1 <= sum(read_sizes) / sum(file.stat().st_size for file in files) <= 1.05
    assert [result["fc2.weight"][-1, -1] for result in results] == [*range(5, 21), *range(2, 24)]


def test_progress_covers_all_passes(monkeypatch):
    monkeypatch.setattr(execution, "MAX_SEGMENTS_PER_PASS", 7)
    calls = []
    average_many(plan_sliding_windows(save_run(9), 2), progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and [done == total for done, total in calls] == [False, False, True]


def test_outputs_with_disjoint_inputs_are_published_before_later_ones_are_computed():
    files, output_counts = save_run(6), []
    plans = [plan(files[n : n + 2], output=f"mean-{n}.safetensors") for n in (0, 2, 4)]
    average_many(plans, progress=lambda *_: output_counts.append(len(list(Path().glob("mean*tensors")))))
    assert output_counts == [0, 1, 2]


def test_notes_belong_to_their_own_output():
    files = save_run(3, lambda step: make_arrays(step) | {"bn.num_batches_tracked": np.array(step // 3)})
    results = average_many(plan_sliding_windows(files, 2))
    assert ["copied" in get_note_kinds(result) for result in results] == [False, True]


def test_non_finite_input_is_named_and_nothing_partial_remains():
    files = save_run(12, lambda step: make_arrays(np.nan if step == 11 else step))
    with pytest.raises(NumericError) as caught:
        average_many(plan_sliding_windows(files, 2))
    assert caught.value.code == "nan_value" and caught.value.details["path"].endswith("step-11.safetensors")
    assert not os.listdir("out")


@pytest.mark.parametrize("other", ["a.safetensors", "link/a.safetensors", "a.safetensors/b.safetensors"])
def test_colliding_outputs_are_rejected_before_any_work(other):
    files = save_run(3)
    os.symlink(".", "link")
    plans = [plan(files[:2], output="a.safetensors"), plan(files[1:], output=other)]
    with raises(OutputError, "output_collision"):
        average_many(plans, overwrite=True)
    assert sorted(os.listdir()) == ["link", "run"]


def test_output_that_is_input_of_another_plan_is_rejected():
    files = save_run(3)
    earlier = average(files[:2], output="earlier.safetensors").output
    plans = [plan(files, output=earlier, overwrite=True), plan([earlier, files[2]], output="b.safetensors")]
    with raises(OutputError, "output_is_input", path=earlier):
        average_many(plans)


@pytest.mark.parametrize("plans", ["run", [{"w": np.ones(1)}], None])
def test_arguments_that_are_not_plans_are_rejected(plans):
    with raises(OptionError, "invalid_option", option="plans"):
        average_many(plans)


def test_selection_options_are_rejected():
    expect_error(OptionError, "conflicting_options", average_many, [plan(save_run(2))], last=1)


def test_no_plans_give_no_results():
    assert average_many([]) == []


def test_current_outputs_are_skipped_and_missing_ones_are_written():
    plans = plan_sliding_windows(save_run(4), 2)
    first_results = average_many(plans)
    os.remove(first_results[1].output)
    results = average_many(plans)
    assert [result.was_skipped for result in results] == [True, False, True]
    assert [get_mean_value(result) for result in results] == [1.5, 2.5, 3.5]
    assert get_mean_value(first_results[0]) == 1.5  # raises if the file was replaced
    assert [result.plan for result in results] == [result.plan for result in first_results]


@pytest.mark.parametrize("change", ["input", "output", "weights", "dtype", "dtype function", "record"])
def test_stale_output_is_not_skipped(change):
    files, output = save_run(2), "mean.safetensors"
    options = {"dtype": lambda name, dtypes: "float32"} if change == "dtype function" else {}
    average(files, output=output, **options)
    if change == "input":
        os.utime(save_arrays(make_arrays(7), files[0]), (1, 1))
    elif change == "output":
        Path(output).write_bytes(Path(output).read_bytes()[:-4] + bytes(4))
    elif change == "record":
        Path(f"{output}.avg.json").write_text("{")
    elif change in ("weights", "dtype"):
        options = {change: {"weights": "ramp", "dtype": "float16"}[change]}
    planned = plan(files, output=output, overwrite=True, **options)
    with pytest.raises(OutputError) as caught:
        average_many([planned], overwrite=False)
    assert caught.value.code == "output_exists"
    (result,) = average_many([planned])
    assert not result.was_skipped and get_mean_value(result) == get_mean_value(average(files, **options))


def test_directory_with_missing_file_is_not_skipped():
    for step in (1, 2):
        save_arrays(make_arrays(step), f"run/checkpoint-{step}/model.safetensors")
        Path(f"run/checkpoint-{step}/config.json").write_text("{}")
    plans = [plan("run", output="mean", overwrite=True)]
    assert [average_many(plans)[0].was_skipped for _ in range(2)] == [False, True]
    os.remove("mean/config.json")
    assert not average_many(plans)[0].was_skipped and os.path.exists("mean/config.json")


KILLED_JOB = """import itertools, os, signal, sys
from averager import average_many, plan
plans = [plan(sys.argv[2:][n : n + 2], output=f"out/mean-2-{n + 2}.safetensors") for n in range(3)]
counter = itertools.count(1)

def kill_at_file_operation(event, arguments):
    if event in ("os.link", "os.rename", "os.mkdir") and next(counter) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_file_operation)
average_many(plans)"""


def test_killed_job_leaves_whole_outputs_and_resumes():
    files = save_run(4)
    plans = plan_sliding_windows(files, 2)
    expected = {result.output: read_output(result.output) for result in average_many(plans)}
    published_counts = set()
    for operation_index in range(7, 40):
        os.rename("out", f"out-{operation_index}")
        process = subprocess.run(
            [sys.executable, "-c", KILLED_JOB, str(operation_index), *files], check=False
        )
        published = [output for output in expected if os.path.exists(output)]
        assert all(read_output(output) == expected[output] for output in published)
        published_counts.add(len(published))
        results = average_many(plans)
        assert [result.output for result in results if result.was_skipped] == published
        assert {result.output: read_output(result.output) for result in results} == expected
        if process.returncode != -signal.SIGKILL:
            break
    assert process.returncode == 0 and published_counts == {0, 1, 2, 3}


def test_hundreds_of_outputs_need_at_most_256_open_files():
    code = """import resource, sys
from averager import average_many, plan
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
files = sys.argv[1:]
plans = [plan(files[n : n + 2], output=f"out/{n}/mean.safetensors") for n in range(len(files) - 1)]
print(sum(float(result["fc.bias"][0]) for result in average_many(plans)))"""
    assert float(run_python(code, *save_run(300))) == sum(n + 0.5 for n in range(1, 300))
