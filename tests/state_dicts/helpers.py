"""Small containers of numpy arrays, in memory and as pickles, which can store any tree."""

import json
import pickle
from pathlib import Path

import numpy as np

from tests.helpers import make_arrays, save_arrays


def make_constant(value, *shape):
    return np.full(shape, value, np.float32)


def add_prefix(prefix, state):
    return {prefix + name: array for name, array in state.items()}


def make_head(value):
    return {"out.weight": make_constant(value, 4, 2)}


def make_adam_state(value=1):
    return {"state": {0: {"exp_avg": make_constant(value, 2, 3)}}, "param_groups": [{"params": [0]}]}


def get_value(array):
    """Return the value of a constant array."""
    (value,) = set(np.asarray(array).ravel().tolist())
    return value


def get_values(state):
    return {name: get_value(array) for name, array in state.items()}


def write_run(make_checkpoint, steps=(1, 3), directory="run"):
    """Write one pickled container for each step, and return the directory."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    for step in steps:
        Path(directory, f"step{step}.pdparams").write_bytes(pickle.dumps(make_checkpoint(step), 4))
    return directory


def load_output(result):
    return pickle.loads(Path(result.output).read_bytes())


def get_model_values(value):
    return get_values(make_arrays(value))


def make_noise(seed, shape=(64, 64)):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def write_model_directory(state, path, name="model.safetensors", **config):
    save_arrays(state, f"{path}/{name}")
    Path(path, "config.json").write_text(json.dumps({"_name_or_path": path} | config))
    return path
