import argparse
import collections
import copy
import inspect
import io
import typing

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization

from averager import (
    AveragerError,
    FormatError,
    MismatchError,
    NumericError,
    OptionError,
    OutputError,
    average,
)
from averager.backends import paddle as for_paddle
from averager.backends import torch as for_torch
from averager.backends.torch import load_average
from averager.options import OPTION_SPECS
from tests import oracle
from tests.errors import raises
from tests.frameworks import make_network, paddle, save_state_dicts


@pytest.mark.parametrize("helpers", [for_torch, for_paddle], ids=["torch", "paddle"])
def test_helpers_have_type_hints_and_option_docs(helpers):
    for name in helpers.__all__[:4]:
        function = getattr(helpers, name)
        assert typing.get_type_hints(function)
        if "options" in inspect.signature(function).parameters:
            assert all(f"{option}: " in function.__doc__ for option in OPTION_SPECS)


def test_averaged_models_checkpoints_fill_it_or_its_model():
    wrappers = [torch.optim.swa_utils.AveragedModel(make_network(seed)) for seed in (0, 1, 2)]
    wrappers[1].n_averaged += 7
    files = save_state_dicts([wrapper.state_dict() for wrapper in wrappers[:2]])
    expected, model = (
        oracle.compute_mean_state([wrapper.module.state_dict() for wrapper in wrappers[:2]]),
        make_network(3),
    )
    assert load_average(wrappers[2], files).dropped == [] and wrappers[2].n_averaged == 7
    assert load_average(model, files).dropped == ["n_averaged"]
    for loaded in (model, wrappers[2].module):
        oracle.assert_identical(loaded.state_dict(), expected)


def test_model_loads_its_module_and_plan_lists_the_others():
    heads = [nn.Linear(4, 2), nn.Linear(4, 2), nn.Linear(4, 2)]
    files = save_state_dicts(
        [{"model": make_network(n).state_dict(), "head": heads[n].state_dict()} for n in (0, 1)]
    )
    expected, model = (
        oracle.compute_mean_state([make_network(n).state_dict() for n in (0, 1)]),
        make_network(2),
    )
    assert load_average(model, files).dropped == ["head.weight", "head.bias"]
    oracle.assert_identical(model.state_dict(), expected)
    both = {"model": make_network(2), "head": heads[2]}
    assert load_average(both, files).dropped == []
    oracle.assert_identical(both["model"].state_dict(), expected)
    oracle.assert_identical(
        heads[2].state_dict(), oracle.compute_mean_state([head.state_dict() for head in heads[:2]])
    )


def test_part_loaded_on_purpose_is_reported():
    plan = load_average(make_network(), [{"2.bias": torch.ones(4), "other": torch.ones(2)}], strict=False)
    assert plan.dropped == ["other"]
    assert [note.kind for note in plan.notes if note.is_warning] == ["dropped", "unloaded"]
    with pytest.raises(MismatchError):
        load_average(make_network(), [{"other.weight": torch.ones(2)}], strict=False)


def test_no_module_of_a_dict_changes_if_one_is_rejected():
    target = {"G": make_network(0), "D": nn.Linear(2, 2)}
    with raises(MismatchError, "tensor_mismatch", tensor="D.weight"):
        load_average(target, [{"G": make_network(1), "D": nn.Linear(3, 2)}])
    oracle.assert_identical(target["G"].state_dict(), make_network(0).state_dict())


def test_enclosing_name_may_be_dropped_or_added_but_not_swapped():
    teacher, student = (
        nn.ModuleDict({"teacher": make_network(0)}),
        nn.ModuleDict({"student": make_network(1)}),
    )
    for target in (student, nn.DataParallel(student), {"student": make_network(1)}):
        with raises(MismatchError, "tensor_mismatch"):
            load_average(target, [teacher])
    network = make_network(2)
    load_average(network, [teacher])
    load_average(student, [network])
    oracle.assert_identical(student["student"].state_dict(), make_network(0).state_dict())


def test_tied_weights_need_one_consistent_value():
    def make_model(tied):
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = model[0 if tied else 1].weight
        return model

    model, ones = make_model(tied=True), torch.ones(2, 2)
    for state in ({"1.weight": ones}, {"0.weight": 2 * ones, "1.weight": 2 * ones}):
        load_average(model, [state])
        assert model[0].weight is model[1].weight and torch.equal(model[0].weight, state["1.weight"])
    with raises(MismatchError, "tied_tensor_mismatch", tensor="1.weight"):
        load_average(model, [make_model(tied=False)])
    with raises(MismatchError, "tensor_mismatch", missing=["0.weight"]):
        load_average(make_model(tied=False), [{"1.weight": ones}])


def test_observers_and_lazy_modules_take_their_shapes():
    def make_model():
        observer = quantization.PerChannelMinMaxObserver(eps=0.25)
        fake = quantization.default_per_channel_weight_fake_quant()
        return nn.Sequential(nn.LazyLinear(3), observer, fake)

    trained, fresh = make_model(), make_model()
    trained(torch.randn(5, 2))
    load_average(fresh, save_state_dicts([trained.state_dict()]))
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_unwritable_or_too_narrow_target_is_rejected():
    with raises(MismatchError, "tensor_not_writable", tensor="weight"):
        load_average(nn.Linear(2, 2, device="meta"), [nn.Linear(2, 2)])
    with raises(NumericError, "overflow", tensor="weight"):
        load_average(nn.Linear(1, 1, bias=False).half(), [{"weight": torch.full((1, 1), 1e9)}])
    with raises(OptionError, "invalid_model"):
        load_average("model.pt", [nn.Linear(2, 2)])


class ExtraStateModule(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


EXTRA_STATES = [
    {"scale": torch.arange(3.0), "names": ("a", [1, None])},
    torch.arange(5, dtype=torch.uint8),
    collections.OrderedDict(a=torch.ones(1), b={1, 2}),
    b"bytes" * 100,
    torch.Size([2, 3]),
    torch.float16,
]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("extra", EXTRA_STATES, ids=lambda extra: type(extra).__name__)
def test_extra_state_reaches_the_model_as_it_was(extra, on_disk):
    states, model = (
        [nn.Sequential(ExtraStateModule(each)).state_dict() for each in (extra, extra)],
        nn.Sequential(ExtraStateModule()),
    )
    load_average(model, save_state_dicts(states) if on_disk else states)
    assert repr(model[0].extra) == repr(extra) and type(model[0].extra) is type(extra)


def test_array_in_extra_state_stays_an_array_or_is_rejected():
    model, trained = ExtraStateModule(), ExtraStateModule({"scale": np.ones(2)})
    load_average(model, [trained])
    assert type(model.extra["scale"]) is np.ndarray and model.extra["scale"] is not trained.extra["scale"]
    with pytest.raises(OutputError):
        average([trained], output="mean.pt")


def test_extra_state_object_must_be_a_safe_global():
    files, model = (
        save_state_dicts([ExtraStateModule(argparse.Namespace(lr=1)).state_dict()]),
        ExtraStateModule("untouched"),
    )
    with raises(FormatError, "untrusted_extra_state", key="_extra_state"):
        load_average(model, files)
    with pytest.raises(AveragerError):
        load_average(model, save_state_dicts([ExtraStateModule(io.BytesIO(b"scales")).state_dict()], ".pth"))
    assert model.extra == "untouched"
    with torch.serialization.safe_globals([argparse.Namespace]):
        load_average(model, files)
    assert model.extra == argparse.Namespace(lr=1)


def test_arrays_are_filled_in_place():
    target = {"enc": {"w": np.zeros(2, ">f4")}, "dec": {"w": np.zeros((2, 2)).T}}
    load_average(target, average([{"enc.w": np.float32([1, 2]), "dec.w": np.float32([[1, 2], [3, 4]])}]))
    assert (target["enc"]["w"].tolist(), target["dec"]["w"].tolist()) == ([1, 2], [[1, 2], [3, 4]])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleDict({name: nn.BatchNorm1d(2) for name in ("live", "frozen", "unused")})

    def forward(self, x):
        return self.norms["live"](x) + self.norms["frozen"](x)


class FreezesItself(Branches):
    def train(self, mode=True):
        super().train(mode)
        self.norms["frozen"].eval()
        return self


FREEZE_METHODS = {
    "by hand": lambda model: model.norms["frozen"].eval(),
    "by momentum": lambda model: setattr(model.norms["frozen"], "momentum", 0),
    "by not tracking": lambda model: setattr(model.norms["frozen"], "track_running_stats", False),
    "by its own train": lambda model: setattr(model.eval(), "__class__", FreezesItself),
}


@pytest.mark.parametrize("method", FREEZE_METHODS)
def test_torch_keeps_frozen_statistics(method):
    model, batch = Branches(), torch.randn(8, 2)
    model(batch + 50)
    FREEZE_METHODS[method](model)
    before, modes = copy.deepcopy(model), [module.training for module in model.modules()]
    for_torch.update_bn(model, [batch])
    for name in ("frozen", "unused"):
        for statistic in ("running_mean", "running_var"):
            assert torch.equal(getattr(model.norms[name], statistic), getattr(before.norms[name], statistic))
    assert torch.allclose(model.norms["live"].running_mean, batch.mean(0))
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize("method", ["by hand", "by setting"])
def test_paddle_keeps_frozen_statistics(method):
    frozen = paddle.nn.BatchNorm1D(2, use_global_stats=True if method == "by setting" else None)
    model, batch = paddle.nn.Sequential(paddle.nn.BatchNorm1D(2), frozen), paddle.randn([8, 2])
    frozen._mean.set_value(np.float32([7, 7]))
    (frozen if method == "by hand" else model).eval()
    for_paddle.update_bn(model, [batch])
    assert frozen._mean.tolist() == [7, 7] and not frozen.training
    assert np.allclose(model[0]._mean.numpy(), batch.numpy().mean(0), atol=1e-6)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_only_an_averages_flat_file_may_contain_another_module(suffix):
    state, model = make_network(1).state_dict(), make_network(0)
    head = {"head.out.weight": torch.ones(2, 4), "head.out.bias": torch.ones(2)}

    def write_average(state):
        return average([state], output=f"mean{suffix}", overwrite=True).output

    for unexpected_name in ("9.weight", "0.gate.weight", "pos"):
        with raises(MismatchError, "tensor_mismatch", missing=[]):
            load_average(model, write_average(state | head | {unexpected_name: torch.ones(4, 4)}))
    with raises(MismatchError, "tensor_mismatch", missing=[]):
        load_average(model, save_state_dicts([state | head], suffix))
    plan = load_average(model, write_average(state | head))
    assert sorted(plan.dropped) == sorted(head) and plan.notes[-1].is_warning
    oracle.assert_identical(model.state_dict(), state)


def test_dict_of_models_gets_the_constants_that_it_needs():
    checkpoints = [{"model": make_network(n).state_dict(), "prior": torch.ones(3)} for n in (0, 1)]
    both = {"model": make_network(2), "prior": torch.zeros(3)}
    load_average(both, checkpoints)
    assert both["prior"].tolist() == [1, 1, 1]
