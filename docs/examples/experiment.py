"""experiment.py [SEEDS [TASK]]: compares averages by test loss. Only validation loss selects among them."""

import copy
import statistics
import sys
import tempfile
from pathlib import Path

import tasks
import torch

from averager import Keeper, RunningAverage, soup
from averager.backends.torch import load_average

EMA_DECAYS = [0.9, 0.97, 0.99, 0.997, 0.999]
SOUP_COLUMNS = ["Last checkpoint", "Average of the last 10", "Greedy soup", "Search", "Retraining with decay"]
RUNNING_COLUMNS = [
    "Last checkpoint",
    "EMA 0.999",
    "power:0.05",
    "Best of five EMAs",
    "Search",
    "Interval means",
]


def run_training(task_class, rate, seed, directory):
    """Return the test loss of each column."""
    torch.manual_seed(seed)
    task = task_class(seed)
    checkpoints = Keeper(directory / "checkpoints", mode="min", last=None)
    interval_means = Keeper(directory / "means", last=None)
    running = RunningAverage(decay=[*EMA_DECAYS, "power:0.05", "uniform"], device="model")
    optimizer = torch.optim.AdamW(task.model.parameters(), weight_decay=0.05)
    for number in range(1, task.checkpoint_count + 1):
        tasks.train_model(task, optimizer, [rate] * task.save_steps, [running])
        step = number * task.save_steps
        checkpoints.add(task.model, step=step, score=tasks.measure_loss(task, task.validation))
        interval_means.add(running.average(decay="uniform"), step=step)
        running.reset("uniform")
        if number == task.checkpoint_count * 4 // 5:
            branch = copy.deepcopy((task, optimizer))
    emas = {decay: running.average(decay=decay) for decay in [*EMA_DECAYS, "power:0.05"]}

    def measure_loss(weights, split=task.validation):
        load_average(task.model, weights)
        return tasks.measure_loss(task, split)

    averages = {
        "Last checkpoint": checkpoints.average(last=1),
        "Average of the last 10": checkpoints.average(last=10),
        "Greedy soup": soup(directory / "checkpoints", measure_loss, mode="min", strategy="greedy"),
        "Search": soup(directory / "checkpoints", measure_loss, mode="min", strategy="search"),
        "Interval means": soup(directory / "means", measure_loss, mode="min", strategy="search"),
        "Best of five EMAs": min((emas[decay] for decay in EMA_DECAYS), key=measure_loss),
        "EMA 0.999": emas[0.999],
        "power:0.05": emas["power:0.05"],
    }
    losses = {column: measure_loss(weights, task.test) for column, weights in averages.items()}
    step_count = task.checkpoint_count // 5 * task.save_steps
    tasks.train_model(*branch, [rate * (1 - step / step_count) for step in range(step_count)])
    return losses | {"Retraining with decay": tasks.measure_loss(branch[0], task.test)}


def print_table(results, columns, candidate, baseline):
    """Print mean losses, and compare the column `candidate` with `baseline` run by run."""
    header = ["Task", "Learning rate", *columns, f"{candidate} ≤ {baseline}", "Worst run"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for (task_name, rate), runs in results.items():
        means = [f"{statistics.fmean(run[column] for run in runs):.4f}" for column in columns]
        ratios = [run[candidate] / run[baseline] for run in runs]
        win_count = f"{sum(ratio <= 1 for ratio in ratios)} of {len(runs)}"
        print("|", " | ".join([task_name, str(rate), *means, win_count, f"{max(ratios) - 1:+.1%}"]), "|")
    print()


torch.set_num_threads(1)
results = {}
for task_name in sys.argv[2:] or ["Language", "Digits"]:
    for rate in getattr(tasks, task_name).rates:
        for seed in range(int(sys.argv[1]) if sys.argv[1:] else 5):
            with tempfile.TemporaryDirectory() as directory:
                losses = run_training(getattr(tasks, task_name), rate, seed, Path(directory))
            results.setdefault((task_name, rate), []).append(losses)
            print(task_name, rate, seed, losses, file=sys.stderr)
print_table(results, SOUP_COLUMNS, "Search", "Greedy soup")
print_table(results, RUNNING_COLUMNS, "Interval means", "Best of five EMAs")
