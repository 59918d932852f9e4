"""Checkpoints saved and loaded by the real frameworks, and the command run as a user runs it."""

import importlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch


class LazyModule:
    """Imports a module at the first use of an attribute. Paddle is installed on Python 3.13 only."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # pytest inspects every global of a test module
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


paddle = LazyModule("paddle")
SUFFIXES = [".pt", ".safetensors", ".pdparams"]


def to_paddle(tensor):
    if tensor.dtype == torch.bfloat16:
        return paddle.to_tensor(tensor.contiguous().view(torch.uint16).numpy())
    return paddle.to_tensor(tensor.numpy())


def to_torch(tensor):
    array = torch.from_numpy(np.array(tensor.numpy()))
    return array.view(torch.bfloat16) if tensor.dtype == paddle.bfloat16 else array


def save_state_dict(state, path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        safetensors.torch.save_file({name: t.contiguous().clone() for name, t in state.items()}, path)
    elif path.suffix in (".pdparams", ".pdema"):
        paddle.save({name: to_paddle(tensor) for name, tensor in state.items()}, str(path))
    else:
        torch.save(state, path)
    return path


def save_state_dicts(states, suffix=".pt"):
    """As a.pt, b.pt and so on, in the working directory."""
    return [save_state_dict(state, f"{chr(97 + index)}{suffix}") for index, state in enumerate(states)]


def load_state_dict(path):
    if Path(path).suffix == ".pdparams":
        return {name: to_torch(tensor) for name, tensor in paddle.load(str(path)).items()}
    return safetensors.torch.load_file(path) if Path(path).suffix == ".safetensors" else torch.load(path)


def make_layer(value):
    """A tiny state dict whose average shows which checkpoints went into it."""
    return {"fc.weight": torch.full((2, 3), float(value)), "fc.bias": torch.full((2,), float(value))}


def make_network(seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 4))
    model(torch.randn(5, 8))
    return model


def make_random_states(count, dtype=torch.float32, size=300):
    generator = torch.Generator().manual_seed(count)
    shapes = {"fc.weight": (size, 70), "fc.bias": (size,), "gain": ()}
    base = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return [
        {name: (t + 0.1 * torch.randn(t.shape, generator=generator)).to(dtype) for name, t in base.items()}
        for _ in range(count)
    ]
