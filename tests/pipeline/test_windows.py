import os
import random
from pathlib import Path

import numpy as np
import pytest

from averager import OptionError, OutputError, SelectionError, average, average_many, plan_windows
from tests.errors import expect_error
from tests.helpers import get_mean_value, get_used_paths, make_arrays, save_arrays


def make_run(steps):
    for step in steps:
        save_arrays(make_arrays(step), f"run/step{step}.safetensors")


def get_steps(plans):
    return [[entry.step for entry in plan.used] for plan in plans]


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"last": 2}, [[5, 6]]),
        ({"last": [1, 3]}, [[6], [4, 5, 6]]),
        ({"last": 4, "stride": 1}, [[1, 2, 3, 4], [2, 3, 4, 5], [3, 4, 5, 6]]),
        ({"last": 3, "stride": 3}, [[1, 2, 3], [4, 5, 6]]),
        ({"last": [1, 3], "stride": 2}, [[2], [4], [2, 3, 4], [6], [4, 5, 6]]),
        ({"last": 3, "stride": 2, "at_least": 2, "steps": (None, 5)}, [[1, 2], [2, 3, 4]]),
        ({"last": 2, "stride": 1, "every": 2}, [[2, 4], [4, 6]]),
        ({"weights": ["uniform", "ramp"], "steps": (5, None)}, [[5, 6], [5, 6]]),
    ],
)
def test_window_positions(options, expected):
    make_run(range(1, 7))
    assert get_steps(plan_windows("run", **options)) == expected


@pytest.mark.parametrize("seed", range(6))
def test_each_window_has_bits_of_separate_job(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    base, dtype = values.normal(size=3000), rng.choice([np.float16, np.float32, np.float64])
    for step in range(1, 9):
        save_arrays(
            {"w": (base + 0.05 * values.normal(size=3000)).astype(dtype)}, f"run/step{step}.safetensors"
        )
    lengths, stride = rng.sample(range(1, 6), 2), rng.randint(1, 3)
    schemes = rng.sample(["uniform", "ramp", "sqrt-decay", "exponential:0.5", "power:0.1"], 2)
    plans = plan_windows(
        "run", last=lengths, weights=schemes, stride=stride, output="{step}_{last}_{weights}.pt"
    )
    average_many(plans)
    expected = [(end, n, s) for end in range(stride, 9, stride) for n in lengths if n <= end for s in schemes]
    assert len(plans) == len(expected)
    for end, length, scheme in expected:
        average("run", steps=(None, end), last=length, weights=scheme, output="separate.pt", overwrite=True)
        assert (
            Path(f"{end}_{length}_{scheme.replace(':', '-')}.pt").read_bytes()
            == Path("separate.pt").read_bytes()
        )


def test_numeric_weights_interpolate_listed_models():
    make_run([10, 20])
    inputs = ["run/step20.safetensors", "run/step10.safetensors"]
    results = average_many(
        plan_windows(inputs, weights=[[0, 1], [0.25, 0.75]], output="mix-{weights}.safetensors")
    )
    assert [(result.output, get_mean_value(result)) for result in results] == [
        ("mix-0_1.safetensors", 10),
        ("mix-0.25_0.75.safetensors", 12.5),
    ]
    assert [get_used_paths(plan) for plan in plan_windows(inputs, weights=[1, 0])] == [["step20.safetensors"]]


def test_second_call_writes_only_new_windows():
    def run_windows():
        results = average_many(plan_windows("run", last=2, stride=1, output="run/avg-{step:03d}.safetensors"))
        return {result.output: (result.was_skipped, get_mean_value(result)) for result in results}

    make_run([1, 2])
    assert run_windows() == {"run/avg-002.safetensors": (False, 1.5)}
    make_run([3])
    assert run_windows() == {"run/avg-002.safetensors": (True, 1.5), "run/avg-003.safetensors": (False, 2.5)}


def test_unrelated_existing_output_is_not_replaced():
    make_run([1, 2, 3])
    Path("avg-3.pt").write_text("another file")
    with pytest.raises(OutputError):
        average_many(plan_windows("run", last=2, stride=1, output="avg-{step}.pt"))
    assert (sorted(os.listdir()), Path("avg-3.pt").read_text()) == (["avg-3.pt", "run"], "another file")


@pytest.mark.parametrize(
    "error_type, code, options",
    [
        (OptionError, "output_collision", {"last": [2, 3], "output": "avg.pt"}),
        (
            OptionError,
            "output_collision",
            {"last": 2, "stride": 1, "weights": ["ramp", "uniform"], "output": "{last}"},
        ),
        (OptionError, "output_collision", {"last": [2, 2], "output": "{last}.pt"}),
        (OptionError, "unknown_counter", {"last": 2, "output": "{epoch:02d}.pt"}),
        (OptionError, "invalid_option", {"output": "{step.real}.pt"}),
        (OptionError, "invalid_option", {"output": "{step.pt"}),
        (OptionError, "invalid_option", {"last": []}),
        (OptionError, "invalid_option", {"last": 2, "stride": 0}),
        (OptionError, "missing_option", {"stride": 1}),
        (OptionError, "conflicting_options", {"last": [2, 3], "best": 1}),
        (SelectionError, "too_few_checkpoints", {"last": [2, 4], "stride": 1}),
        (SelectionError, "too_few_checkpoints", {"last": 2, "stride": 5}),
    ],
)
def test_invalid_windows_raise_before_any_work(error_type, code, options):
    make_run([1, 2, 3])
    expect_error(error_type, code, plan_windows, "run", **options)
    assert os.listdir() == ["run"]


def test_stride_raises_without_order():
    for name in ("alpha", "beta"):
        save_arrays(make_arrays(len(name)), f"run/{name}.safetensors")
    with pytest.raises(SelectionError):
        plan_windows("run", last=1, stride=1)
