import copy

import numpy as np
import pytest
import torch

from averager import MismatchError, OptionError, average
from averager.backends import paddle as for_paddle
from averager.backends import torch as for_torch
from tests import oracle
from tests.errors import raises
from tests.frameworks import make_network, make_random_states, paddle, save_state_dicts, to_paddle, to_torch


def make_paddle_network():
    return paddle.nn.Sequential(paddle.nn.Linear(8, 16), paddle.nn.BatchNorm1D(16), paddle.nn.Linear(16, 4))


class ModelEmaV3(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = model


WRAPPERS = [torch.nn.DataParallel, torch.compile, torch.optim.swa_utils.AveragedModel, ModelEmaV3]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_torch_wrappers_are_unwrapped(wrap):
    models = [make_network(seed) for seed in (0, 1)]
    expected = oracle.compute_mean_state([model.state_dict() for model in models])
    oracle.assert_identical(for_torch.average_state_dict([wrap(model) for model in models]), expected)
    target = wrap(make_network(2))
    plan = for_torch.load_average(target, save_state_dicts([model.state_dict() for model in models]))
    oracle.assert_identical(next(target.children()).state_dict(), expected)
    assert len(plan.used) == 2


def test_distributed_data_parallel_is_unwrapped(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(make_network())
        oracle.assert_identical(for_torch.average_state_dict(wrapped), make_network().state_dict())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("count", [1, 3])
def test_torch_inputs_are_never_changed_or_shared(count, device):
    originals = [
        {name: t.t() for name, t in state.items()} for state in make_random_states(count, torch.bfloat16)
    ]
    states = [{k: t.clone().to(device).requires_grad_() for k, t in state.items()} for state in originals]
    result = for_torch.average_state_dict(states)
    oracle.assert_identical(result, oracle.compute_mean_state(originals))
    for tensor in result.values():
        tensor.zero_()
    oracle.assert_identical({name: tensor.cpu() for name, tensor in states[-1].items()}, originals[-1])


def test_to_state_dict_copies_and_keeps_ties():
    result = average([dict.fromkeys("ab", torch.ones(3))])
    state = for_torch.to_state_dict(result)
    state["a"] += 1
    assert state["b"].tolist() == [2, 2, 2] and result["a"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("change", [{"2.bias": torch.ones(1)}, {"other.weight": torch.ones(1)}])
def test_load_average_checks_everything_first(change):
    model = make_network(0)
    with raises(MismatchError, "tensor_mismatch", tensor=next(iter(change))):
        for_torch.load_average(model, [make_network(1).state_dict() | change])
    oracle.assert_identical(model.state_dict(), make_network(0).state_dict())


def test_load_average_without_strict():
    model = make_network(0)
    for_torch.load_average(model, average([{"2.bias": torch.ones(4), "other": torch.ones(1)}]), strict=False)
    oracle.assert_identical(model.state_dict(), make_network(0).state_dict() | {"2.bias": torch.ones(4)})


def test_torch_update_bn_matches_swa_utils():
    model, batches = make_network().eval(), [(torch.randn(6, 8), None) for _ in range(3)]
    expected = copy.deepcopy(model)
    torch.optim.swa_utils.update_bn(batches, expected)
    for_torch.update_bn(model, batches)
    with raises(OptionError, "invalid_option", option="batches"):
        for_torch.update_bn(model, [])
    oracle.assert_identical(model.state_dict(), expected.state_dict())
    assert not model.training and model[1].momentum == 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_paddle_state_dicts_are_averaged(dtype):
    states = make_random_states(3, dtype)
    inputs = [{name: to_paddle(tensor).t() for name, tensor in state.items()} for state in states]
    for result in (for_paddle.average_state_dict(inputs), for_paddle.to_state_dict(average(inputs))):
        oracle.assert_identical(
            {name: to_torch(t).t() for name, t in result.items()}, oracle.compute_mean_state(states)
        )
    oracle.assert_identical({name: to_torch(tensor).t() for name, tensor in inputs[0].items()}, states[0])


def test_paddle_slices_ties_and_scalars():
    base = paddle.arange(12, dtype="float32").reshape([3, 4])
    state = {"a.w": base[1:], "b.w": base[1:], "c.w": base[:, 2], "d.w": base[2, 3], "e.w": base[:0]}
    result = for_paddle.average_state_dict([state])
    assert {name: t.tolist() for name, t in result.items()} == {name: t.tolist() for name, t in state.items()}
    assert result["a.w"] is result["b.w"]


def test_paddle_load_average():
    models, target = [make_paddle_network(), make_paddle_network()], make_paddle_network()
    for_paddle.load_average(target, models)
    expected = (models[0][0].weight.numpy().astype(np.float64) + models[1][0].weight.numpy()) / 2
    assert np.array_equal(target[0].weight.numpy(), expected.astype(np.float32))
    with raises(MismatchError, "tensor_mismatch"):
        for_paddle.load_average(paddle.nn.Linear(2, 2), models)


def test_paddle_update_bn_averages_batch_statistics():
    model, batches = make_paddle_network(), [paddle.randn([6, 8]) + n for n in range(3)]
    model.eval()
    for_paddle.update_bn(model, batches)
    hidden = np.stack([model[0](batch).numpy() for batch in batches])
    assert np.allclose(model[1]._mean.numpy(), hidden.mean(1).mean(0), atol=1e-5)
    assert np.allclose(model[1]._variance.numpy(), hidden.var(1).mean(0), atol=1e-5)
    assert not model.training and model[1]._momentum == 0.9
