"""Run directories without a framework: a pickle of numpy arrays is a checkpoint too."""

import json
import pickle
from pathlib import Path

import numpy as np

from averager import plan
from tests.helpers import make_arrays, save_arrays

SUFFIX = ".pdparams"


def save_checkpoint(name, value, **metadata):
    """Its weights are all `value`, so that an average shows what went into it."""
    path = Path("run", name + SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        pickle.dumps({"model": make_arrays(value), **metadata} if metadata else make_arrays(value), 4)
    )


def save_series(*names):
    for value, name in enumerate(names, 1):
        save_checkpoint(name, value)


def save_epochs(numbers, name="epoch{}"):
    for number in numbers:
        save_checkpoint(name.format(number), number + 1)


def write_file(name, content):
    path = Path("run", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_log(keys, values, name="log.csv", header="epoch,val_loss"):
    write_file(
        name, "".join([f"{header}\n", *(f"{key},{value}\n" for key, value in zip(keys, values, strict=True))])
    )


def select_names(sources="run", **options):
    return [entry.path.removesuffix(SUFFIX) for entry in plan(sources, **options).used]


def make_random_weights(epoch, seed=0, width=32):
    """Return weights that drift slowly from the initialisation of `seed`."""
    initial = np.random.default_rng(seed).normal(size=(width, 32))
    drift = np.random.default_rng([seed, epoch]).normal(size=(width, 32)) / 50
    return {"fc.weight": (initial + drift).astype(np.float32), "fc.bias": np.full(width, epoch, np.float32)}


def save_container(name, container):
    path = Path("run", name + SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(container, 4))


def save_trainer_checkpoint(step, history=(), **files):
    """Write checkpoint-STEP as transformers' Trainer does. Each keyword is the stem of another JSON file."""
    save_arrays(make_arrays(step), f"run/checkpoint-{step}/model.safetensors")
    state = {"global_step": step, "log_history": [row for row in history if row["step"] <= step]}
    for stem, content in ({"config": {"model_type": "gpt2"}, "trainer_state": state} | files).items():
        write_file(f"checkpoint-{step}/{stem}.json", content)
