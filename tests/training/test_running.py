"""`RunningAverage` with its default state: float64, on the host."""

import concurrent.futures
import copy
import gc
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch

from averager import MismatchError, NumericError, OptionError, RunningAverage
from averager.backends.torch import load_average, to_state_dict
from averager.engine import kernel_loader
from averager.training import host_tensors
from tests import oracle
from tests.errors import raises
from tests.frameworks import make_layer, make_network, make_random_states, paddle, to_paddle
from tests.helpers import get_mean_value

FLOAT_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=["numpy", "compiled"])
def either_kernel(request, monkeypatch):
    monkeypatch.setattr(
        kernel_loader, "BREAK_EVEN_ELEMENTS", 0 if request.param == "compiled" else float("inf")
    )
    monkeypatch.setattr(
        host_tensors, "_BATCH_ELEMENTS", 5000
    )  # so that small tensors are split among threads too


def test_bfloat16_ema_does_not_stall():
    running = RunningAverage(decay=0.999)
    running.update({"w": torch.ones(1, dtype=torch.bfloat16)})
    for _ in range(1000):
        running.update({"w": torch.full((1,), 2, dtype=torch.bfloat16)})
    assert (float(running.average()["w"][0]), running.count) == (1.6328125, 1001)


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_swa_equals_the_offline_average(dtype):
    shared = {"frozen": torch.full((3,), 0.1, dtype=dtype), "mask": torch.tensor([-torch.inf, 0])}
    states = [s | shared | {"n": torch.tensor(n)} for n, s in enumerate(make_random_states(7, dtype, 1100))]
    running = RunningAverage()
    for state in states:
        running.update(state | {"fc.weight": state["fc.weight"].T.contiguous().T})
    oracle.assert_identical(to_state_dict(running.average()), oracle.compute_mean_state(states))


def test_ema_agrees_with_torch():
    swa = torch.optim.swa_utils
    reference, running = (
        swa.AveragedModel(make_network(), multi_avg_fn=swa.get_ema_multi_avg_fn(0.9)),
        RunningAverage(decay=0.9),
    )
    for seed in range(5):
        reference.update_parameters(make_network(seed))
        running.update(make_network(seed))
    assert torch.allclose(to_state_dict(running.average())["0.weight"], reference.module[0].weight, atol=1e-6)


@pytest.mark.parametrize("decay", [None, 0.7])
@pytest.mark.parametrize("framework", [torch, paddle], ids=["torch", "paddle"])
def test_resumed_average_is_identical(decay, framework):
    states = make_random_states(4, torch.bfloat16)
    if framework is paddle:
        states = [{name: to_paddle(tensor.reshape(-1)) for name, tensor in s.items()} for s in states]
    unbroken, resumed = RunningAverage(decay=decay), RunningAverage(decay=decay)
    for state in states:
        unbroken.update(state)
        resumed.update(state)
        framework.save(resumed.state_dict(), "state")
        resumed = RunningAverage(decay=decay)
        resumed.load_state_dict(framework.load("state"))
    oracle.assert_identical(to_state_dict(resumed.average()), to_state_dict(unbroken.average()))
    with raises(OptionError, "state_settings_mismatch", option="decay"):
        RunningAverage(decay=0.5).load_state_dict(resumed.state_dict())


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("decay", [None, 0.5])
@pytest.mark.parametrize(
    "bias, error, code",
    [
        (torch.full((2,), np.nan), NumericError, "nan_value"),
        (torch.full((2,), np.inf), NumericError, "infinite_value"),
        (torch.ones(1), MismatchError, "tensor_mismatch"),
    ],
)
def test_rejected_update_changes_nothing(bias, error, code, decay):
    running = RunningAverage(decay=decay)
    for value in (1, 3, 2):  # before and after the tensors have first changed
        running.update(make_layer(value))
        with raises(error, code, tensor="fc.bias"):
            running.update(make_layer(5) | {"fc.bias": bias})
    assert (running.average()["fc.weight"][0, 0], get_mean_value(running.average()), running.count) == (
        2,
        2,
        3,
    )


@pytest.mark.parametrize("decay", [None, 0, 0.5])
def test_infinity_must_be_in_every_update(decay):
    running = RunningAverage(decay=decay)
    for _ in range(2):
        running.update({"mask": torch.tensor([-np.inf, 1])})
    with raises(NumericError, "infinite_value", tensor="mask"):
        running.update({"mask": torch.ones(2)})
    assert running.average()["mask"].tolist() == [-np.inf, 1]


def save_and_resume(running):
    torch.save(running.state_dict(), "state.pt")
    fresh = RunningAverage(decay=running.decay)
    fresh.load_state_dict(torch.load("state.pt"))
    return fresh


def compute_by_definition(history, decay):
    if decay is None:
        return oracle.compute_mean_state(history)
    moving = {name: tensor.double() for name, tensor in history[0].items()}
    for state in history[1:]:
        moving = {name: m + (state[name].double() - m) * (1 - decay) for name, m in moving.items()}
    return moving


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("seed", range(12))
def test_tensors_may_change_or_be_untied_at_any_update(seed):
    generator, decay = random.Random(seed), [None, 0.9][seed % 2]
    dtype = generator.choice(FLOAT_DTYPES if decay is None else FLOAT_DTYPES[:2])
    torch.manual_seed(seed)
    live = {f"{n}.weight": torch.randn(size).to(dtype) for n, size in enumerate([1, 70, 12_001, 12_001])}
    live["tied.weight"], running, history = live["3.weight"], RunningAverage(decay=decay), []
    for _ in range(14):
        running.update(live)
        history.append({name: tensor.clone() for name, tensor in live.items()})
        name, event = generator.choice(list(live)), generator.random()
        if event < 0.5:
            live[name][generator.choice([slice(None), -1])] += 0.37
        elif event < 0.65:
            live[name] = live[name].clone()
        elif event < 0.85:
            running = save_and_resume(running)
    expected = {name: tensor.to(dtype) for name, tensor in compute_by_definition(history, decay).items()}
    oracle.assert_identical(to_state_dict(running.average()), expected)


@pytest.mark.parametrize("decay", [None, 0.9])
def test_constant_tensor_takes_one_copy_in_its_own_dtype(decay):
    base, adapter = torch.ones(2_000_000, dtype=torch.bfloat16), torch.zeros(1000)
    running, sizes = RunningAverage(decay=decay), []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(12):
            running.update({"embed.weight": base, "head.weight": base, "adapter.weight": adapter.add_(1)})
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    arrays = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) < 1.01 * base.nbytes
    assert sizes[1] - sizes[0] < base.nbytes
    state = to_state_dict(save_and_resume(running).average())
    assert state["embed.weight"] is state["head.weight"] and os.path.getsize("state.pt") < 1.01 * base.nbytes


@pytest.mark.usefixtures("either_kernel")
@pytest.mark.parametrize("decay, second", [(None, 1.6e308), (0.5, -1.7e308)])
def test_update_raises_on_overflow(decay, second):
    running = RunningAverage(decay=decay)
    for n in (1.0, 2.0, 1.0)[: 3 if decay is None else 1]:
        running.update({"w": np.array([1.7e308, n])})
    before = running.average()["w"].tolist()
    with raises(NumericError, "overflow", tensor="w"):
        running.update({"w": np.array([second, 1])})
    assert running.average()["w"].tolist() == before and before[0] == 1.7e308


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda running: pickle.loads(pickle.dumps(running))])
def test_copy_is_independent(clone):
    running = RunningAverage()
    for n in (1, 3):
        running.update(make_layer(n) | {"frozen": torch.ones(2)})
    duplicate = clone(running)
    duplicate.update(make_layer(8) | {"frozen": torch.full((2,), 4.0)})
    assert (get_mean_value(duplicate.average()), duplicate.average()["frozen"][0]) == (4, 2)
    assert (get_mean_value(running.average()), running.average()["frozen"][0]) == (2, 1)


def test_names_may_differ_only_by_wrapper_prefixes():
    running = RunningAverage()
    running.update(make_layer(1))
    running.update({f"module.{name}": tensor for name, tensor in make_layer(3).items()})
    with raises(MismatchError, "tensor_mismatch", tensor="other"):
        running.update(make_layer(5) | {"other": torch.ones(2)})
    assert get_mean_value(running.average()) == 2


def test_mixed_and_complex_dtypes():
    running = RunningAverage()
    running.update({"w": np.float16([1]), "z": np.complex64([1 + 2j])})
    running.update({"w": np.float32([2**-20]), "z": np.complex64([2 + 4j])})
    result = running.average()
    assert (result["w"].dtype, result["w"][0]) == (np.float32, 0.5 + 2**-21)
    assert (result["z"].dtype, result["z"][0]) == (np.complex64, 1.5 + 3j)


def test_extra_state_is_a_copy_of_the_latest_and_is_stored():
    note, running = {"scale": torch.ones(2), "name": "a"}, RunningAverage()
    for size in (1, 2):
        running.update(make_layer(size) | {"fc._extra_state": note, "_extra_state": torch.ones(size)})
    note["scale"] += 1
    state = to_state_dict(save_and_resume(running).average())
    assert state["_extra_state"].tolist() == state["fc._extra_state"]["scale"].tolist() == [1, 1]


def test_state_that_is_not_a_weight_comes_from_the_latest():
    from torch.nn.utils import parametrizations, prune

    running, states = RunningAverage(), []
    for _ in range(3):
        pruned = prune.random_unstructured(torch.nn.Linear(4, 4), "weight", 0.5)
        states.append(torch.nn.Sequential(parametrizations.spectral_norm(torch.nn.Linear(4, 3)), pruned))
        running.update(states[-1])
    expected = oracle.compute_mean_state([model.state_dict() for model in states])
    expected |= dict(states[-1].named_buffers())
    oracle.assert_identical(to_state_dict(running.average()), expected)
    assert running.average().plan.copied == list(dict(states[-1].named_buffers()))
    assert save_and_resume(running).average().plan.copied == running.average().plan.copied


def test_quantized_codes_may_not_change():
    running, scale = RunningAverage(), {"fc.weight_scale": np.ones(1)}
    for _ in range(2):
        running.update({"fc.weight": np.ones((2, 2), np.int8)} | scale)
    with raises(NumericError, "quantized_mismatch", tensor="fc.weight"):
        running.update({"fc.weight": np.zeros((2, 2), np.int8)} | scale)


@pytest.mark.parametrize("keys", [("G", "D"), ("model", "head"), ("model", "ema"), ("net", "sampler")])
def test_dict_of_modules_is_averaged_whole(keys):
    running, fresh = RunningAverage(), {key: make_network(9) for key in keys}
    for n in (0, 2):
        models = {keys[0]: make_network(n), keys[1]: make_network(n + 1)}
        running.update(models | {"optimizer": torch.optim.SGD(models[keys[0]].parameters()), "epoch": n})
    load_average(fresh, running.average())
    for first, model in enumerate(fresh.values()):
        expected = oracle.compute_mean_state([make_network(n).state_dict() for n in (first, first + 2)])
        oracle.assert_identical(model.state_dict(), expected)


@pytest.mark.parametrize("device", [None, "model"])
@pytest.mark.parametrize(
    "change, code",
    [
        ({"version": 4}, "unsupported_version"),
        ({"metadata": "{"}, "corrupt_state"),
        ({"averages": {}, "values": {}}, "corrupt_state"),
        (
            {
                "averages": {"0": {"dtypes": {}, "ties": {}}},
                "values": {"0": dict.fromkeys(make_layer(1), "x")},
            },
            "corrupt_state",
        ),
    ],
)
def test_invalid_state_is_rejected_and_changes_nothing(change, code, device):
    running = RunningAverage(device=device)
    running.update(make_layer(1))
    with raises(OptionError, code):
        running.load_state_dict(running.state_dict() | change)
    assert get_mean_value(running.average()) == 1


@pytest.mark.parametrize("device", [None, "model"])
def test_concurrent_updates_give_the_mean_of_all(device):
    running = RunningAverage(device=device)
    with concurrent.futures.ThreadPoolExecutor(4) as executor:
        list(executor.map(running.update, [{"w": np.full(50_000, value, np.float64)} for value in range(80)]))
    assert running.count == 80
    np.testing.assert_allclose(running.average()["w"], 39.5, rtol=1e-12)


def test_decay_accepts_numpy_scalars_and_is_read_only():
    running = RunningAverage(decay=np.float32(0.75))
    with pytest.raises(AttributeError):
        running.decay = 1.5
    for value in (0, 4):
        running.update(make_layer(value) | {"count": np.array(value)})
    assert (get_mean_value(running.average()), running.average().plan.copied) == (1, ["count"])


def test_reset_restarts_one_average_or_all():
    running = RunningAverage(decay=[0.5, "uniform"])
    running.update(make_layer(8))
    running.reset("uniform")
    running = save_and_resume(running)
    for value in (2, 4):
        running.update(make_layer(value))
    assert [get_mean_value(running.average(decay=decay)) for decay in running.decays] == [4.5, 3]
    running.reset()
    running.update(make_layer(7))
    assert (running.count, get_mean_value(running.average())) == (1, 7)
