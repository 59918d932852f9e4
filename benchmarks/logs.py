"""Selection from a run whose log has the maximum size."""

import itertools
import json
import random

import numpy as np
import safetensors.numpy
from tensorboard.compat.proto.event_pb2 import Event

from averager.storage.text import MAX_TEXT_BYTES
from benchmarks.measure import AVERAGER, Cost, Result, run_interleaved, time_process
from tests.fuzz_logs import frame_event

TARGET_SECONDS = 10
EVENT_COUNT = 1_000_000
SAVE_INTERVAL, CHECKPOINT_COUNT = 10_000, 10
TRAINING_METRICS = ("loss", "acc", "grad_norm", "lr", "time")


def generate_rows():
    """Yield one row per step, with a validation score at each saved step."""
    rng = random.Random(0)
    for step in itertools.count(1):
        row = {"step": step} | {f"train_{name}": round(rng.random(), 6) for name in TRAINING_METRICS}
        is_saved = step % SAVE_INTERVAL == 0 and step <= SAVE_INTERVAL * CHECKPOINT_COUNT
        yield row | {"val_loss": round(rng.random(), 6)} if is_saved else row


def generate_csv_lines():
    headers = ["step", *(f"train_{name}" for name in TRAINING_METRICS), "val_loss"]
    yield ",".join(headers)
    for row in generate_rows():
        yield ",".join(str(row.get(header, "")) for header in headers)


def write_text(path, lines):
    with open(path, "w") as file:
        size = 0
        for line in lines:
            size += len(line) + 1
            if size > MAX_TEXT_BYTES:
                return
            print(line, file=file)


def write_events(path):
    scalars = ((row["step"], *item) for row in generate_rows() for item in row.items() if item[0] != "step")
    with open(path, "wb") as file:
        for step, tag, value in itertools.islice(scalars, EVENT_COUNT):
            event = Event(wall_time=step, step=step)
            event.summary.value.add(tag=tag, simple_value=value)
            file.write(frame_event(event.SerializeToString()))


def create_benchmark(write_log):
    def run_benchmark(name):
        write_log()
        for step in range(SAVE_INTERVAL, SAVE_INTERVAL * CHECKPOINT_COUNT + 1, SAVE_INTERVAL):
            weights = {"fc.weight": np.full((4, 4), 1 + step / 1e6, np.float32)}
            safetensors.numpy.save_file(weights, f"step{step}.safetensors")
        cost = run_interleaved({"averager": time_process(AVERAGER, ".", "--best", 3)}, 3, warm_up=False)[
            "averager"
        ]
        yield Result(name, "the limit", cost, Cost(TARGET_SECONDS), cost.seconds / TARGET_SECONDS, at_most=1)

    return run_benchmark


ROWS = {
    "log: 64 MB of CSV": create_benchmark(lambda: write_text("metrics.csv", generate_csv_lines())),
    "log: 64 MB of JSON Lines": create_benchmark(
        lambda: write_text("log.jsonl", map(json.dumps, generate_rows()))
    ),
    "log: a million TensorBoard events": create_benchmark(lambda: write_events("events.out.tfevents.1.host")),
}
