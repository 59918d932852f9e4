"""The float64 recurrences that running averages are compared with. They share no code with the library."""

import numpy as np
import torch


def get_call_decay(decay, call, warmup=False):
    """The decay of one call of `update`, counted from 1."""
    if call == 1:
        return 0.0
    if isinstance(decay, str):
        inverse_variance = float(decay.removeprefix("power:")) ** -2
        gamma = np.roots([1, 7, 16 - inverse_variance, 12 - inverse_variance]).real.max()
        return (1 - 1 / call) ** (gamma + 1)
    return min(decay, call / (9 + call)) if warmup else decay


def compute_expected(history, decay, warmup=False, update_every=1):
    """The average of the float tensors of `history`, a list of state dicts."""
    samples = [
        {name: tensor.detach().cpu().double() for name, tensor in state.items() if tensor.is_floating_point()}
        for state in history
    ]
    if decay in (None, "uniform"):
        return {name: torch.stack([s[name] for s in samples[::update_every]]).mean(0) for name in samples[0]}
    expected, pending_decay = samples[0], 1.0
    for call, sample in enumerate(samples[1:], 2):
        pending_decay *= get_call_decay(decay, call, warmup)
        if (call - 1) % update_every == 0:
            expected = {
                name: pending_decay * m + (1 - pending_decay) * sample[name] for name, m in expected.items()
            }
            pending_decay = 1.0
    return expected


def assert_close_to(running, expected, decay=None, tolerance=2e-6):
    """Compares the state before its final rounding."""
    actual = running.average(decay=decay, dtype="float64")
    for name, tensor in expected.items():
        np.testing.assert_allclose(actual[name], tensor.numpy(), rtol=tolerance, atol=tolerance, err_msg=name)


def clone_state(model):
    state = model if isinstance(model, dict) else model.state_dict()
    return {name: tensor.detach().clone() for name, tensor in state.items()}
