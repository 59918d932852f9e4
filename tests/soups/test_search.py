import json
import math
import random
import sys
from pathlib import Path

import numpy as np
import pytest

from averager import OptionError, SelectionError, average, soup
from tests.errors import expect_error
from tests.helpers import get_mean_value, get_used_paths, make_arrays, run_command, save_arrays


def make_run(values, steps=None, scores=None, metric="val_loss"):
    for index, (step, value) in enumerate(zip(steps or range(1, len(values) + 1), values, strict=True)):
        state = {"w": np.float64(value)} if np.ndim(value) else make_arrays(value)
        save_arrays(state, f"run/step{step}.safetensors", **({metric: scores[index]} if scores else {}))


def run_search(evaluate, **options):
    return soup("run", evaluate, strategy="search", **{"mode": "min"} | options)


def make_noisy_descent(steps):
    """Weights that approach 0 with noise, and their quadratic loss."""
    noise = np.random.default_rng(0).normal(size=(len(steps), 200))
    make_run([3 * math.exp(-step / steps[-1]) - 0.9 + 0.3 * noise[i] for i, step in enumerate(steps)], steps)
    return lambda weights: float(np.mean(weights["w"] ** 2))


@pytest.mark.parametrize("steps", [range(1, 41), [*range(1, 30), *range(40, 400, 20)]])
def test_search_beats_greedy_soup_on_noisy_descent(steps):
    loss = make_noisy_descent(steps)
    result = run_search(loss)
    assert len(result.plan.trials) == 12 and min(entry.weight for entry in result.plan.used) < 0
    assert loss(result) < loss(soup("run", loss, mode="min"))


@pytest.mark.parametrize("seed", range(40))
def test_search_respects_budget_and_matches_newest_or_best(seed):
    rng = random.Random(seed)
    count, budget, mode = rng.randint(1, 15), rng.randint(2, 20), rng.choice(["min", "max"])
    scores = [rng.random() if rng.random() < 0.8 else math.nan for _ in range(count)]
    make_run([n * n for n in range(count)], sorted(rng.sample(range(1000), count)), scores)
    calls = []

    def compute_random_score(value):
        return random.Random(f"{seed} {value}").choice([math.nan, math.inf, *range(30)])

    def evaluate(weights):
        calls.append(get_mean_value(weights))
        return compute_random_score(calls[-1])

    best = min(
        (n for n in range(count) if not math.isnan(scores[n])), key=scores.__getitem__, default=count - 1
    )
    baseline_scores = list(
        filter(math.isfinite, (compute_random_score(float(n * n)) for n in (count - 1, best)))
    )
    try:
        result = run_search(evaluate, mode=mode, budget=budget)
    except SelectionError:
        assert not baseline_scores
        return
    actual, first = compute_random_score(get_mean_value(result)), calls[:]
    assert len(calls) == len(result.plan.trials) <= budget
    assert actual == {"min": min, "max": max}[mode]([actual, *baseline_scores])
    run_search(evaluate, mode=mode, budget=budget)
    assert calls == first * 2


def test_recorded_weights_reproduce_output():
    run_search(make_noisy_descent(range(1, 21)), output="soup.safetensors")
    entries = json.loads(Path("soup.safetensors.avg.json").read_text())["used"]
    files, weights = [f"run/{e['path']}" for e in entries], [e["weight"] for e in entries]
    average(files, weights=weights, output="again.safetensors")
    assert Path("again.safetensors").read_bytes() == Path("soup.safetensors").read_bytes()


def test_search_omits_negligible_weights():
    make_run(range(200))
    result = run_search(lambda weights: abs(get_mean_value(weights) - 198))
    assert all(abs(weight) > 1e-6 for trial in result.plan.trials for weight in trial.weights)
    assert len(get_used_paths(result)) < 200


def test_diverged_checkpoints_stay_out_of_every_window():
    make_run([1, 2, math.nan, 4, 6, math.nan], scores=[5, 4, math.nan, 2, 3, math.nan])
    result = run_search(lambda weights: abs(get_mean_value(weights) - 4.6))
    assert get_mean_value(result) == pytest.approx(4.6, abs=0.2)


def test_a_score_of_unknown_direction_is_tried_at_both_ends():
    make_run([1, 50, 3, 4, 5], scores=[1, 9, 3, 4, 5], metric="val_wobble")
    assert get_mean_value(run_search(lambda weights: -get_mean_value(weights), budget=3)) == 50


def test_search_raises_without_order():
    for value, name in enumerate(["zeta", "alpha"]):
        save_arrays(make_arrays(value), f"run/{name}.safetensors")
    expect_error(SelectionError, "order_required", soup, "run", get_mean_value, mode="min", strategy="search")


def test_search_continues_after_extrapolation_overflows():
    for step in range(1, 9):
        save_arrays({"w": np.full(4, 8000 * step, np.float16)}, f"run/step{step}.safetensors")
    result = run_search(lambda trial: float(trial["w"][0]), mode="max")
    assert 64000 <= result["w"][0] < math.inf


@pytest.mark.parametrize(
    "options, code",
    [
        ({"budget": 1}, "invalid_option"),
        ({"budget": 2.5}, "invalid_option"),
        ({"weights": "ramp"}, "conflicting_options"),
        ({"budget": 5, "strategy": "greedy"}, "conflicting_options"),
    ],
)
def test_invalid_options_raise(options, code):
    expect_error(
        OptionError,
        code,
        soup,
        [make_arrays(1)],
        get_mean_value,
        mode="min",
        **{"strategy": "search"} | options,
    )


@pytest.mark.parametrize("strategy", ["greedy", "window", "search"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_failure_carries_the_finished_trials(strategy, failure):
    make_run(range(5))
    scores = [7.0, 8.0]

    def evaluate(weights):
        if not scores:
            raise failure
        return scores.pop()

    with pytest.raises(failure) as caught:
        soup("run", evaluate, mode="min", strategy=strategy)
    assert [trial.score for trial in caught.value.trials] == [8, 7]


def run_soup_command(script, *more):
    make_run(range(8))
    Path("score.py").write_text(
        f"import os, sys, safetensors.numpy as s\nx = s.load_file(sys.argv[1])['fc.bias'][0]\n{script}"
    )
    arguments = ["--soup", "search", "--mode", "min", "--evaluate", f"{sys.executable} score.py {{}}"]
    return run_command(
        "run",
        *arguments,
        "-o",
        "soup.safetensors",
        *more,
        before="import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)",
    )


def test_command_prints_and_plots_trials():
    completed = run_soup_command("print(abs(x - 5))", "--budget", 4, "--plot", "trials.png")
    assert completed.stdout.startswith("trial 1: 2 (the best so far) for step8.safetensors\n"), (
        completed.stderr
    )
    assert (
        "trial 4:" in completed.stdout
        and "trial 5:" not in completed.stdout
        and "score  checkpoints" in completed.stdout
    )
    assert Path("trials.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("ending, code", [("sys.exit(3)", 1), ("os.kill(os.getppid(), 2)", 130)])
def test_interrupted_command_saves_finished_trials(ending, code):
    completed = run_soup_command(f"print(2.5 if x == 7 else {ending})")
    assert completed.returncode == code and "*      1    2.5  step8.safetensors" in completed.stdout
    (trial,) = json.loads(Path("soup.safetensors.trials.json").read_text())
    assert (trial["paths"], trial["weights"], trial["score"]) == (["step8.safetensors"], [1], 2.5)
