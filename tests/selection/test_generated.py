"""Generated runs with known answers: the result is right or an error, and right if the evidence suffices."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from averager import SelectionError
from tests.selection.helpers import save_checkpoint, select_names, write_file, write_log

NAMES = [
    "epoch{e}",
    "model_{e:03d}",
    "resnet50-ep{e}",
    "step_{s}",
    "e{e}_step{s}",
    "epoch_{e}/model",
    "ckpt-{s}",
]
METRICS = {"val_loss": 1, "valid/WER": 1, "dev_ppl": 1, "val_acc": -1, "eval_bleu": -1, "val_max_f1": -1}


@dataclass
class GeneratedRun:
    names: list[str]  # oldest first
    costs: list[float]  # lower is better
    is_complete: bool

    def get_best(self, count):
        ranked = sorted(range(len(self.names)), key=self.costs.__getitem__)
        return [self.names[n] for n in sorted(ranked[:count])]


def generate_run(rng):
    count, length = rng.randint(5, 9), rng.choice([7, 100, 391])
    metric, sign = rng.choice(list(METRICS.items()))
    scores = [value / 1000 for value in rng.sample(range(1, 1000), count)]
    name, directory = rng.choice(NAMES), rng.choice(["", "checkpoints/"])
    name_base, stored_base = rng.randint(0, 1), rng.choice([None, 0, 1])
    source = rng.choice(["stored", "side file", "log", "log", "log"])
    kept = range(rng.choice([0, 0, 2]), count)

    names = []
    for n in kept:
        names.append(directory + name.format(e=n + name_base, s=(n + 1) * length))
        facts = {} if stored_base is None else {"epoch": n + stored_base, "global_step": (n + 1) * length}
        facts |= {"loss": 1 / (n + 2), "config": {"epochs": 50, "mode": "max"}} if facts and count % 2 else {}
        facts |= {metric: scores[n]} if source == "stored" else {}
        save_checkpoint(names[-1], n, **facts)
        if source == "side file":
            write_file(f"{names[-1]}.json", {metric: scores[n]})
        if n == count - 1 and rng.random() < 0.5:
            save_checkpoint(f"{directory}last", n, **facts)
    save_checkpoint(directory + rng.choice(["init", "avg_3", "tmp"]), 99)
    write_file("labels.csv", "name,label\ncat.jpg,1\ndog.jpg,2\n")

    is_complete = True
    if source == "log":
        axes = write_random_log(rng, metric, scores, length)
        by_step = "step" in axes and ("{s" in name or stored_base is not None)
        by_epoch = axes != "step" and ("{e" in name or stored_base is not None)
        is_complete = by_step or (by_epoch and kept[0] == 0)
    return GeneratedRun(names, [sign * scores[n] for n in kept], is_complete)


def write_random_log(rng, metric, scores, length):
    axes, base, lag = (
        rng.choice(["epoch", "step", "epoch,step", "iter"]),
        rng.randint(0, 1),
        rng.randint(0, 1),
    )

    def key(n):
        times = {"epoch": n + base, "step": (n + 1) * length - lag, "iter": n + base}
        return ",".join(str(times[axis]) for axis in axes.split(","))

    rows = list(enumerate(scores))
    parts = [rows]
    if resumed := rng.choice([0, 0, 2, 3]):  # two epochs were lost, and run again
        lost = [(n, rng.random()) for n in (resumed, resumed + 1)]
        parts = [rows[:resumed] + lost, rows[resumed:]]
        parts = [parts[0] + parts[1]] if rng.random() < 0.5 else parts
    log_name = rng.choice(["metrics_{}.csv", "logs/history{}.csv"])
    for number, part in enumerate(parts):
        values = [f"{1 / (n + 2)},{score},0.1" for n, score in part]
        write_log(
            [key(n) for n, _ in part], values, log_name.format(number), f"{axes},train_loss,{metric},lr"
        )
    return axes


def select_or_none(**options):
    try:
        return select_names(**options)
    except SelectionError:
        return None


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "60"))))
def test_generated_run_selects_correctly_or_raises(seed):
    rng = random.Random(seed)
    run = generate_run(rng)
    for path in sorted(Path("run").rglob("*")):  # as copying may leave them
        os.utime(path, (0, rng.uniform(1e9, 1e9 + 1e4)))
    assert select_names(last=3) == run.names[-3:]
    assert (select_names if run.is_complete else select_or_none)(best=2) in (run.get_best(2), None)
