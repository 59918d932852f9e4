"""Inputs whose axes are stored in another order than the output's."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

from averager import NumericError, average
from averager.engine import job


@pytest.mark.parametrize("seed", range(8))
def test_axis_order_does_not_change_result(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(job, "BUFFER_BYTES", int(rng.choice([3000, 100_000, 32 << 20])))
    shapes = {f"w{n}": tuple(rng.integers(1, 30, rng.integers(2, 5))) for n in range(3)}
    orders = {name: rng.permutation(len(shape)) for name, shape in shapes.items()}
    states = [
        {name: rng.random(shape, np.float32).transpose(orders[name]) for name, shape in shapes.items()}
        for _ in range(3)
    ]
    if seed % 2:  # the inputs have different strides
        states[0] = {name: array.copy() for name, array in states[0].items()}
    with ThreadPoolExecutor(2) as executor:
        average(states, output="mean.safetensors", executor=executor if seed % 4 < 2 else None)
    written, in_memory = safetensors.numpy.load_file("mean.safetensors"), average(states)
    for name in shapes:
        expected = (sum(state[name].astype(np.float64) for state in states) / 3).astype(np.float32)
        assert written[name].tobytes() == in_memory[name].tobytes() == expected.tobytes()
        assert in_memory[name].flags.c_contiguous
    assert sorted(os.listdir()) == ["mean.safetensors", "mean.safetensors.avg.json"]


def test_failure_leaves_no_scratch_file():
    with pytest.raises(NumericError):
        average([{"w": np.full((3, 4), value).T} for value in (1.0, np.nan)], output="mean.safetensors")
    assert not os.listdir()
