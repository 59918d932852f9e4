"""Measures the time and peak memory of processes and calls, and compares each ratio with its target."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

AVERAGER = str(Path(sys.executable).with_name("averager"))
MEMORY_LIMIT_MB = 256

# The peak memory of a child starts at that of its parent, so a small intermediate process measures it.
_TIMER_PROGRAM = """import os, sys, time
start = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
sys.exit(status != 0)"""


class Cost(NamedTuple):
    seconds: float
    megabytes: float | None = None

    def __str__(self):
        seconds = f"{self.seconds:.3g}" if self.seconds < 1000 else f"{round(self.seconds, -2):,.0f}"
        return f"{seconds} s" + (f", {self.megabytes:.0f} MB" if self.megabytes else "")


class Result(NamedTuple):
    """A row of the table. Its target is a `ratio` of at least `at_least`, or at most `at_most`."""

    row: str
    baseline_name: str
    cost: Cost
    baseline_cost: Cost | None
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def meets_target(self):
        is_in_range = (self.at_least or 0) <= self.ratio <= (self.at_most or float("inf"))
        return is_in_range and (self.cost.megabytes or 0) <= MEMORY_LIMIT_MB

    def __str__(self):
        target = f"≥ {self.at_least}" if self.at_least else f"≤ {self.at_most}" if self.at_most else "none"
        target += "" if self.meets_target else " MISSED"
        cells = self.row, self.cost, self.baseline_name, self.baseline_cost or "", f"{self.ratio:.2f}", target
        return f"| {' | '.join(map(str, cells))} |"


def compare_speedup(row, baseline_name, costs, target=None, *, subject="averager"):
    """Return how many times faster `costs[subject]` is than the baseline."""
    cost, baseline_cost = costs[subject], costs[baseline_name]
    return Result(
        row, baseline_name, cost, baseline_cost, baseline_cost.seconds / cost.seconds, at_least=target
    )


def compare_overhead(row, baseline_name, costs, target=None, *, subject="averager"):
    """Return how many times the baseline's time `costs[subject]` takes."""
    cost, baseline_cost = costs[subject], costs[baseline_name]
    return Result(
        row, baseline_name, cost, baseline_cost, cost.seconds / baseline_cost.seconds, at_most=target
    )


def time_process(*arguments, **environment):
    """Return a function that runs a command and returns its `Cost`."""

    def run_process():
        command = [sys.executable, "-S", "-c", _TIMER_PROGRAM, *map(str, arguments)]
        process = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, check=False
        )
        if process.returncode:
            raise RuntimeError(f"{arguments[:3]} failed: {process.stderr[-2000:]}")
        return Cost(*map(float, process.stdout.split()))

    return run_process


def time_call(function):
    """Return a function that calls `function` and returns its `Cost`."""

    def run_call():
        start = time.perf_counter()
        function()
        return Cost(time.perf_counter() - start)

    return run_call


def run_interleaved(candidates, rounds=5, before=lambda: None, warm_up=True):
    """Run the candidates in turn for several rounds. Return the median time and peak memory of each."""
    samples = {name: [] for name in candidates}
    for round_index in range(-warm_up, rounds):
        for name, run_candidate in candidates.items():
            before()
            cost = run_candidate()
            if round_index >= 0:
                samples[name].append(cost)
    return {name: _summarize_costs(costs) for name, costs in samples.items()}


def _summarize_costs(costs):
    peak_megabytes = max(cost.megabytes or 0 for cost in costs)
    return Cost(statistics.median(cost.seconds for cost in costs), peak_megabytes or None)
