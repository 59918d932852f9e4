"""Checks that every update path must pass. As a script, it runs them in Triton's interpreter."""

import pytest
import torch

from averager import NumericError, RunningAverage
from averager.backends.torch.helpers import updater
from tests.errors import raises
from tests.training.reference import assert_close_to, clone_state, compute_expected

DECAYS = [0.9, "power:0.1", "uniform"]


def make_tensors(device):
    """Every dtype and layout, with sizes on both sides of a block boundary."""
    torch.manual_seed(0)
    tensors = {
        f"{dtype}.{size}": torch.randn(size, device=device).to(getattr(torch, dtype))
        for dtype in ("bfloat16", "float16", "float32", "float64")
        for size in (3, 4096, 4099)
    }
    return tensors | {
        "scalar": torch.randn((), device=device),
        "empty": torch.randn(0, 3, device=device),
        "unaligned": torch.randn(4100, device=device).bfloat16()[1:],
        "channels_last": torch.randn(4, 3, 2, 2, device=device).to(memory_format=torch.channels_last),
        "strided": torch.randn(5, 6, device=device)[:, ::2],
    }


def perturb(tensors):
    for tensor in tensors.values():
        tensor.add_(torch.randn_like(tensor))


def check_matches_reference(device):
    for dtype, tolerance in (("float32", 2e-6), ("float64", 1e-13)):
        tensors, history = make_tensors(device), []
        running, reference = (
            RunningAverage(decay=DECAYS, device="model", dtype=dtype),
            RunningAverage(decay=DECAYS),
        )
        for _ in range(4):
            perturb(tensors)
            history.append(clone_state(tensors))
            running.update(tensors)
            reference.update(tensors)
        for decay in DECAYS:
            host_state = reference.average(decay=decay, dtype="float64")
            assert_close_to(
                running, {name: torch.tensor(host_state[name]) for name in tensors}, decay, tolerance
            )
            assert_close_to(running, compute_expected(history, decay), decay, tolerance)


def check_skips_nonfinite_values(device):
    for value in (torch.nan, torch.inf, -3e38):  # the last one overflows in the subtraction
        for index in (5, -1):
            weight, running = (
                torch.full((4099,), 3e38, device=device),
                RunningAverage(decay=[0.5, 0.75], device="model"),
            )
            tensors = {"bias": torch.ones(2, device=device), "weight": weight}
            running.update(tensors)
            weight.fill_(1e38)[index] = value
            running.update(tensors)
            running.update({"bias": tensors["bias"] + 2, "weight": torch.full_like(weight, 1e38)})
            with raises(NumericError, "nonfinite_value", tensor="weight"):
                running.average()
            result = running.average()
            assert result["weight"][[0, index]] == pytest.approx([1.5e38, 2e38]) and result["bias"][0] == 2


def check_keeps_constant_infinities(device):
    mask, running = torch.tensor([-torch.inf, 0], device=device), RunningAverage(decay=0.5, device="model")
    for value in (0, 2):
        mask[1] = value
        running.update({"mask": mask})
    assert running.average()["mask"].tolist() == [-torch.inf, 1]
    running.update({"mask": mask.fill_(1)})
    with raises(NumericError, "nonfinite_value", tensor="mask"):
        running.state_dict()
    assert running.average()["mask"].tolist() == [-torch.inf, 1]


def check_reset_copies_exactly(device):
    running = RunningAverage(decay=[0.5, "uniform"], device="model")
    running.update({"weight": torch.full((4099,), 1e10, device=device)})
    running.reset("uniform")
    for value in (1, 2):
        running.update({"weight": torch.full((4099,), float(value), device=device)})
    assert set(running.average(decay="uniform")["weight"]) == {1.5}
    assert running.average()["weight"] == pytest.approx(2.5e9)
    assert (running.get_sample_count(), running.get_sample_count("uniform")) == (3, 2)


CHECKS = [
    check_matches_reference,
    check_skips_nonfinite_values,
    check_keeps_constant_infinities,
    check_reset_copies_exactly,
]

if __name__ == "__main__":
    from averager.backends.torch.helpers import triton_kernel

    launches = []
    triton_kernel.update_kernel.add_pre_run_hook(lambda *_, **__: launches.append(None))
    updater.uses_kernel = lambda device: True
    for check in CHECKS:
        launches.clear()
        check("cpu")
        assert launches, check
    launches.clear()
    RunningAverage(decay=DECAYS, device="model", dtype="float64").update(make_tensors("cpu"))
    assert len(launches) == 1
