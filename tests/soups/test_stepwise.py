import json
import math
import os
import random
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from averager import OptionError, soup
from tests.errors import expect_error
from tests.helpers import get_mean_value, get_used_paths, make_arrays, run_command, save_arrays


def make_run(values, directory="run"):
    for n, value in enumerate(values, 1):
        save_arrays(make_arrays(value), f"{directory}/epoch{n}.safetensors", val_loss=1 / n)


def score_closeness(result):
    return -abs(get_mean_value(result) - 5)


def test_greedy_records_every_trial():
    make_run([3, 20, 6, 8])
    result = soup("run", score_closeness, mode="max", output="mean.safetensors")
    assert (get_used_paths(result), get_mean_value(result)) == (
        ["epoch1.safetensors", "epoch3.safetensors"],
        4.5,
    )
    trials = json.loads(Path("mean.safetensors.avg.json").read_text())["trials"]
    assert [(len(trial["paths"]), trial["accepted"]) for trial in trials[4:]] == [
        (2, True),
        (3, False),
        (3, False),
    ]
    assert [trial["score"] for trial in trials[:4]] == [-2, -15, -1, -3]


def test_window_tries_the_newest():
    make_run([30, 1, 6, 8])
    assert get_used_paths(soup("run", score_closeness, mode="max", strategy="window")) == [
        f"epoch{n}.safetensors" for n in (2, 3, 4)
    ]


@pytest.mark.parametrize("strategy", ["greedy", "window"])
@pytest.mark.parametrize("seed", range(10))
def test_soup_is_never_worse_than_best_checkpoint(seed, strategy):
    def compute_random_score(value):
        return random.Random(f"{seed} {value}").choice([math.nan, *range(20)])

    values = [float(n * n) for n in range(6)]
    result = soup(
        [make_arrays(v) for v in values],
        lambda trial: compute_random_score(get_mean_value(trial)),
        mode="min",
        strategy=strategy,
    )
    assert compute_random_score(get_mean_value(result)) <= min(
        score for score in map(compute_random_score, values) if not math.isnan(score)
    )


def test_tie_is_not_accepted():
    assert len(soup([make_arrays(1), make_arrays(2)], lambda trial: 1.0, mode="max").plan.used) == 1


def test_soup_raises_without_mode():
    expect_error(
        OptionError, "missing_option", soup, [make_arrays(1)], score_closeness, details={"option": "mode"}
    )


def test_evaluate_command_runs_without_shell():
    make_run([3, 20, 6])
    Path("score it.py").write_text(
        "import sys, averager\nprint('loading')\nprint(abs(averager.average(sys.argv[1])['fc.bias'][0] - 5))"
    )
    output = "$(touch ran); 'x'.safetensors"
    arguments = ["run", "--soup", "greedy", "--mode", "min", "-o", output, "--evaluate"]
    assert (
        "evaluation_failed" in run_command(*arguments, f"{sys.executable} missing.py {{}}", "--json").stdout
    )
    completed = run_command(*arguments, f"{sys.executable} 'score it.py' {{}}")
    assert get_mean_value(load_file(output)) == 4.5 and completed.returncode == 0
    assert sorted(os.listdir()) == [output, f"{output}.avg.json", "run", "score it.py"]
