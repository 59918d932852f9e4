"""`RunningAverage(device="model")`, and what it shares with the host state. GPU cases need a GPU."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from averager import FormatError, MismatchError, NumericError, OptionError, RunningAverage, SelectionError
from averager.backends.torch import to_state_dict
from averager.backends.torch.helpers import updater
from averager.training import operations
from tests import oracle
from tests.errors import raises
from tests.frameworks import make_network, paddle, to_torch
from tests.helpers import ROOT
from tests.training import update_checks
from tests.training.reference import assert_close_to, clone_state, compute_expected

on_each_device = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
with_each_state = pytest.mark.parametrize("placement", [None, "model"])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def train(model, running, step_count=3):
    """Returns the state dict after each step."""
    optimizer, history = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(step_count):
        optimizer.zero_grad()
        model(torch.randn(5, 8).to(next(model.parameters()))).square().mean().backward()
        optimizer.step()
        running.update(model)
        history.append(clone_state(model))
    return history


def count_state_bytes(running):
    return sum(t.nbytes for values in running.state_dict()["values"].values() for t in values.values())


@on_each_device
@pytest.mark.parametrize("check", update_checks.CHECKS)
def test_update(check, device, monkeypatch):
    monkeypatch.setattr(updater, "_BATCH_ELEMENTS_PER_THREAD", 1000)
    check(device)


@pytest.mark.parametrize("check", update_checks.CHECKS)
def test_compiled_cpu_update(check, monkeypatch):
    from averager.training import compiled_update

    monkeypatch.setattr(operations, "MIN_COMPILED_ELEMENTS", 0)
    monkeypatch.setattr(compiled_update, "_ROW_ELEMENTS", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(
        updater._CpuBatch,
        "try_update",
        lambda batch, rates: batch.tasks[0].state_dtype == "float32" and pytest.fail(),
    )
    check("cpu")


@pytest.fixture(params=["framework", "compiled"])
def either_cpu_path(request, monkeypatch):
    if request.param == "compiled":
        monkeypatch.setattr(operations, "MIN_COMPILED_ELEMENTS", 0)


def test_kernel_passes_update_checks_in_interpreter():
    command = [sys.executable, "-m", "tests.training.update_checks"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


def test_kernel_compiles_to_vectorized_cuda_code(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from averager.backends.torch.helpers import triton_kernel

    constants = {
        "decay_count": 2,
        "state_dtype": triton.language.float32,
        "block_size": triton_kernel.BLOCK_ELEMENTS,
    }
    signature = {"table": "*i64", "row_indices": "*i32", "rates": "*fp64", "flags": "*i32"}
    source = triton.compiler.ASTSource(
        triton_kernel.update_kernel, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    options = {"num_warps": triton_kernel.WARP_COUNT, "enable_fp_fusion": False}
    assert "st.global.v4" in triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]


@needs_gpu
def test_update_is_one_kernel_launch_without_synchronisation():
    model, running = make_network().cuda(), RunningAverage(decay=[0.9, 0.99], device="model")
    model[0].bfloat16()
    for _ in range(2):
        running.update(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        running.update(model)
        torch.cuda.synchronize()
    assert [event.name for event in profile.events() if event.device_type.name == "CUDA"] == ["update_kernel"]
    changing = RunningAverage(decay="power:0.05", device="model")
    changing.update(model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        changing.update(model)
        changing.update(clone_state(model))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_state_follows_model_between_devices():
    model, running, history = make_network(), RunningAverage(decay=0.5, device="model"), []
    for device in ("cpu", "cuda", "cpu"):
        history += train(model.to(device), running)
    assert_close_to(running, compute_expected(history, 0.5))


@on_each_device
@pytest.mark.usefixtures("either_cpu_path")
def test_bfloat16_average_does_not_stall(device):
    torch.manual_seed(0)
    walk = (1 + torch.linspace(0, 1, 3000)[:, None] + 0.01 * torch.randn(3000, 64).cumsum(0)).bfloat16()
    model, running = (
        nn.Linear(64, 1, bias=False).to(device, torch.bfloat16),
        RunningAverage(decay=0.999, device="model"),
    )
    expected = walk[0].double()
    for values in walk:
        model.weight.data.copy_(values)
        running.update(model)
        expected = 0.999 * expected + 0.001 * values.double()
    assert np.abs(running.average(dtype="float32")["weight"] - expected.numpy()).max() < 1e-4


@with_each_state
@pytest.mark.parametrize(
    "options", [{}, {"warmup": True}, {"update_every": 3}, {"warmup": True, "update_every": 2}], ids=str
)
def test_schedules_match_their_definitions(placement, options):
    decays = [0.4, 0.99, "power:0.05", "uniform"]
    running = RunningAverage(decay=decays, device=placement, **options)
    history = train(make_network(), running, 11)
    for decay in decays:
        assert_close_to(running, compute_expected(history, decay, **options), decay)
    assert running.count == 11 and running.decay == decays


@pytest.mark.parametrize(
    "option, value",
    [
        *(
            ("decay", each)
            for each in (
                1,
                -0.1,
                np.nan,
                True,
                "0.9",
                "power:0",
                "power:0.3",
                "power:x",
                [],
                [0.9, 0.9],
                [None],
            )
        ),
        *(("update_every", each) for each in (0, 1.5, True)),
        *(("warmup", 100), ("device", "cuda"), ("dtype", "float32"), ("dtype", "bfloat16")),
    ],
)
def test_constructor_rejects_invalid_option(option, value):
    with raises(OptionError, "invalid_option", option=option):
        RunningAverage(**{option: value})


def test_reading_requires_an_update_and_a_known_decay():
    running = RunningAverage(decay=[0.5, "power:0.050"], device="model")
    with raises(SelectionError, "no_updates"):
        running.average()
    running.update({"w": np.ones(1)})
    assert running.average(decay="power:.05")["w"] == 1
    with raises(OptionError, "invalid_option", option="decay"):
        running.average(decay=0.9)
    with raises(OptionError, "invalid_option", option="last"):
        running.average(last=2)


@on_each_device
def test_frozen_parameter_has_no_state_until_it_is_unfrozen(device):
    model, running = (
        nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)).to(device),
        RunningAverage(decay=[0.5, 0.9], device="model"),
    )
    model[0].requires_grad_(False)
    history = train(model, running)
    assert count_state_bytes(running) == 2 * 4 * 10
    assert running.average().plan.copied == ["0.weight", "0.bias"]
    assert_close_to(running, compute_expected(history, 0.5))
    model[0].requires_grad_(True)
    later = train(model, running)
    assert count_state_bytes(running) == 2 * 4 * 46
    assert_close_to(
        running,
        compute_expected(history + later, 0.5)
        | {n: t for n, t in compute_expected(later, 0.5).items() if n[0] == "0"},
    )


def test_parameter_that_changes_without_gradients_is_averaged():
    model, running = (
        nn.Linear(1, 1, bias=False).requires_grad_(False),
        RunningAverage(decay=0.5, device="model"),
    )
    for value in (0, 0, 4, 8):
        model.weight.fill_(value)
        running.update(model)
    assert running.average()["weight"] == 5


def test_ties_are_stored_once_and_may_be_undone():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight, running = model[0].weight, RunningAverage(decay=0.5, device="model")
    history = train(model, running)
    state = to_state_dict(running.average())
    assert count_state_bytes(running) == 4 * 64 and state["0.weight"] is state["1.weight"]
    model[1].weight = nn.Parameter(model[0].weight.detach().clone())
    history += train(model, running)
    assert_close_to(running, compute_expected(history, 0.5))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.__setitem__(0, nn.Linear(8, 16)),
        lambda model: setattr(model[0].weight, "data", model[0].weight.data.T.contiguous().T),
    ],
)
def test_update_notices_replaced_tensors(change):
    model, running = make_network(), RunningAverage(decay=0.5, device="model")
    history = train(model, running)
    change(model)
    history += train(model, running)
    assert_close_to(running, compute_expected(history, 0.5))


def test_update_rejects_other_names_and_shapes():
    model, running = make_network(), RunningAverage(decay=0.5, device="model")
    history = train(model, running)
    model.append(nn.Linear(4, 4))
    with raises(MismatchError, "tensor_mismatch", tensor="3.weight"):
        running.update(model)
    with raises(MismatchError, "tensor_mismatch", tensor="2.bias"):
        running.update(history[0] | {"2.bias": torch.ones(1)})
    assert running.count == 3
    assert_close_to(running, compute_expected(history, 0.5))


def test_state_buffers_and_integers_are_not_averaged():
    from torch.nn.utils import parametrizations, prune

    model, running = make_network(), RunningAverage(device="model")
    parametrizations.spectral_norm(model[0])
    prune.random_unstructured(model[2], "weight", 0.5)
    latest, result = train(model, running)[-1], running.average()
    names = [
        "0.parametrizations.weight.0._u",
        "0.parametrizations.weight.0._v",
        "1.num_batches_tracked",
        "2.weight_mask",
    ]
    assert result.plan.copied == names
    assert all(result[name].tolist() == latest[name].tolist() for name in names)


def test_changed_quantized_codes_raise():
    state, running = (
        {"fc.weight": torch.ones(2, 2, dtype=torch.int8), "fc.weight_scale": torch.ones(1)},
        RunningAverage(device="model"),
    )
    running.update(state)
    state["fc.weight"].zero_()
    with raises(NumericError, "quantized_mismatch", tensor="fc.weight"):
        running.average()


def test_nonfinite_first_sample_raises_until_a_finite_one_arrives():
    model, running = nn.Linear(1, 1, bias=False), RunningAverage(decay=0.5, device="model")
    for value in (torch.inf, torch.nan, 3):
        model.weight.data.fill_(value)
        running.update(model)
        if value != 3:
            for _ in range(2):
                with raises(NumericError, "nonfinite_value", tensor="weight"):
                    running.average()
    assert running.average()["weight"] == 3


def test_partitioned_parameters_raise():
    model = nn.Linear(2, 2)
    model.weight.data, model.weight.ds_id, model.weight.ds_numel = torch.empty(0), 0, 4  # as ZeRO-3 leaves it
    for placement in (None, "model"):
        with raises(FormatError, "unsupported_sharding", strategy="ZeRO-3"):
            RunningAverage(device=placement).update(model)


class CopyingModule(nn.Linear):
    def state_dict(self):
        return {name: tensor.double() for name, tensor in super().state_dict().items()}


def test_state_dict_that_returns_copies_is_averaged_but_not_swapped():
    model, running = CopyingModule(8, 2), RunningAverage(decay=0.5, device="model")
    assert_close_to(running, compute_expected(train(model, running), 0.5))
    with raises(MismatchError, "tensor_not_writable", tensor="weight"):
        running.swap_in(model)
    assert not running.is_swapped


@on_each_device
@with_each_state
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_swap_restores_every_bit_after_an_exception(device, placement, dtype):
    model, running = (
        make_network().to(device, dtype),
        RunningAverage(decay=[0.9, 0.5], device=placement, dtype="float64"),
    )
    before = train(model, running)[-1]
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    with pytest.raises(KeyboardInterrupt), torch.inference_mode(), running.swap_weights(model, decay=0.5):
        oracle.assert_identical(
            {n: t.cpu() for n, t in model.state_dict().items()}, to_state_dict(running.average(decay=0.5))
        )
        model(torch.randn(5, 8).to(device, dtype))  # changes the BatchNorm buffers
        for call in (running.update, running.swap_in):
            with raises(OptionError, "weights_swapped"):
                call(model)
        raise KeyboardInterrupt
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert [tensor.data_ptr() for tensor in model.state_dict().values()] == addresses
    running.swap_out()
    train(model, running)


@with_each_state
def test_swap_fills_a_second_model_and_rejects_another_one(placement):
    running, second = RunningAverage(device=placement), make_network(1)
    model = make_network()
    model[0].requires_grad_(False)
    train(model, running)
    with running.swap_weights(nn.DataParallel(second)):
        oracle.assert_identical(
            {n: t.cpu() for n, t in second.state_dict().items()}, to_state_dict(running.average())
        )
    oracle.assert_identical(
        {n: t.cpu() for n, t in second.state_dict().items()}, make_network(1).state_dict()
    )
    with raises(MismatchError, "tensor_mismatch", tensor="3.weight"):
        running.swap_in(second.append(nn.Linear(4, 4)))


def test_swap_is_visible_under_autocast_and_survives_a_move():
    model, running, inputs = nn.Linear(8, 2), RunningAverage(device="model"), torch.ones(1, 8)
    before = train(model, running)[-1]
    with torch.autocast("cpu"):
        raw = model(inputs)
        with running.swap_weights(model):
            assert not torch.equal(model(inputs), raw)
        assert torch.equal(model(inputs), raw)
    with running.swap_weights(model):
        model.double()
    assert torch.equal(model.weight, before["weight"].double())


def resume_with_torch_save(running, fresh, model):
    torch.save(running.state_dict(), "state.pt")
    fresh.load_state_dict(torch.load("state.pt"))
    return fresh


def resume_with_distributed_checkpoint(running, fresh, model):
    dcp.save({"ema": running}, checkpoint_id="state", no_dist=True)
    fresh.attach(model)
    dcp.load({"ema": fresh}, checkpoint_id="state", no_dist=True)
    return fresh


@on_each_device
@pytest.mark.filterwarnings("ignore:.*(distributed is|existing checkpoint)")
@pytest.mark.parametrize(
    "placement, resume",
    [
        (None, resume_with_torch_save),
        ("model", resume_with_torch_save),
        ("model", resume_with_distributed_checkpoint),
        ("model", lambda running, *_: pickle.loads(pickle.dumps(running))),
        ("model", lambda running, *_: copy.deepcopy(running)),
    ],
)
def test_resumed_average_equals_unbroken_one(device, placement, resume):
    options = {"decay": [0.9, "power:0.1", "uniform"], "warmup": True, "update_every": 2, "device": placement}
    model, unbroken, resumed = make_network().to(device), RunningAverage(**options), RunningAverage(**options)
    model[2].bias.requires_grad_(False)
    for _ in range(5):
        train(model, unbroken, 1)
        resumed.update(model)
        resumed = resume(resumed, RunningAverage(**options), model)
    resumed.attach(model)
    for decay in options["decay"]:
        oracle.assert_identical(
            to_state_dict(resumed.average(decay=decay)), to_state_dict(unbroken.average(decay=decay))
        )


@pytest.mark.filterwarnings("ignore:.*distributed is")
def test_loaded_state_reports_what_it_is_missing():
    model, running, fresh = make_network(), RunningAverage(device="model"), RunningAverage(device="model")
    history = train(model, running)
    fresh.load_state_dict(running.state_dict())
    assert fresh.average()["1.num_batches_tracked"] == history[-1]["1.num_batches_tracked"].item()
    dcp.save({"ema": running}, checkpoint_id="state", no_dist=True)
    model[0].requires_grad_(False)
    fresh = RunningAverage(device="model")
    with raises(MismatchError, "model_not_attached") as caught:
        dcp.load({"ema": fresh}, checkpoint_id="state", no_dist=True)
    fresh.attach(model, averaged=caught.value.details["tensors"])
    dcp.load({"ema": fresh}, checkpoint_id="state", no_dist=True)
    assert_close_to(fresh, compute_expected(history, None))

    running, fresh = RunningAverage(device="model"), RunningAverage(device="model")
    running.update(model)
    fresh.load_state_dict(running.state_dict())
    with raises(SelectionError, "model_not_attached", tensor="0.weight"):
        fresh.average()
    with raises(OptionError, "state_settings_mismatch", option="device"):
        RunningAverage().load_state_dict(running.state_dict())


@pytest.mark.usefixtures("either_cpu_path")
def test_numpy_arrays_get_a_float32_state():
    running = RunningAverage(decay=0.5, device="model")
    for value in (1, 2):
        running.update({"w": np.float16([value]), "z": np.complex64([value * 1j]), "gain": np.float32(value)})
    assert running.state_dict()["values"]["0"]["w"].dtype == np.float32
    assert {name: array.tolist() for name, array in running.average().items()} == {
        "w": [1.5],
        "z": [1.5j],
        "gain": 1.5,
    }


@with_each_state
def test_average_writes_output_like_a_checkpoint(placement):
    model, running = make_network(), RunningAverage(decay=0.5, device=placement)
    train(model, running)
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": {"width": 16}}, "last.ckpt")
    result = running.average(output="ema.ckpt", like="last.ckpt")
    saved = torch.load(result.output)
    oracle.assert_identical(saved["state_dict"], to_state_dict(running.average()))
    assert saved["hyper_parameters"] == {"width": 16} and "1.num_batches_tracked" in " ".join(
        result.plan.copied
    )


def read_paddle_state(model):
    return {name: to_torch(tensor) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    "placement, dtype, tolerance",
    [("model", "float32", 2e-6), ("model", "float64", 1e-13), (None, None, 1e-13)],
)
@pytest.mark.usefixtures("either_cpu_path")
def test_paddle_model_is_averaged_swapped_and_resumed(placement, dtype, tolerance):
    model = paddle.nn.Sequential(paddle.nn.Linear(8, 4), paddle.nn.BatchNorm1D(4), paddle.nn.Linear(4, 2))
    model[0].bias.stop_gradient = True
    options = {"decay": [0.9, "uniform"], "device": placement, "dtype": dtype}
    optimizer, running, history = paddle.optimizer.SGD(0.1, model.parameters()), RunningAverage(**options), []
    for _ in range(4):
        model(paddle.randn([5, 8])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        paddle.save(running.state_dict(), "state.pdstates")
        running = RunningAverage(**options)
        running.load_state_dict(paddle.load("state.pdstates"))
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            running.update(model)
        history.append(read_paddle_state(model))
    for decay in options["decay"]:
        assert_close_to(running, compute_expected(history, decay), decay, tolerance)
    assert running.average().plan.copied == (["0.bias"] if placement else [])
    with running.swap_weights(model):
        oracle.assert_identical(read_paddle_state(model), to_state_dict(running.average()))
        model(paddle.randn([5, 8]))
    oracle.assert_identical(read_paddle_state(model), history[-1])
    assert not model[0].weight.stop_gradient


@pytest.mark.usefixtures("either_cpu_path")
def test_paddle_bfloat16_average_skips_nonfinite_values():
    running = RunningAverage(decay=0.999, device="model")
    for values in ([1, 1], [2, np.nan]):
        running.update({"w": paddle.to_tensor(np.float32(values)).astype("bfloat16")})
    with raises(NumericError, "nonfinite_value", tensor="w"):
        running.average()
    assert running.average(dtype="float32")["w"] == pytest.approx([1.001, 1])
    assert running.average()["w"].dtype.name == "bfloat16"


@with_each_state
@pytest.mark.parametrize("framework", [torch, paddle], ids=["torch", "paddle"])
@pytest.mark.parametrize(
    "up, down, extra",
    [
        ("fc.lora_B", "fc.lora_A", {}),
        (
            "lora_unet_fc.lora_up.weight",
            "lora_unet_fc.lora_down.weight",
            {"lora_unet_fc.alpha": np.float32([4])},
        ),
    ],
)
def test_lora_factors_in_a_state_dict_get_an_error_note(up, down, extra, framework, placement):
    running = RunningAverage(device=placement)
    to_native = torch.tensor if framework is torch else paddle.to_tensor
    for value in (1, 3):  # the mean product is 5, and the product of the means is 4
        arrays = {up: np.full((70, 2), value, "f4"), down: np.full((2, 6), value, "f4")} | extra
        running.update({name: to_native(array) for name, array in arrays.items()})
    (note,) = running.average().plan.notes
    assert note.kind == "adapter" and note.is_warning and "20%" in note


@with_each_state
def test_adapter_without_a_plain_product_is_averaged(placement):
    running = RunningAverage(device=placement)
    for value in (1.0, 3.0):
        running.update(
            {"fc.lora_A.weight": torch.full((4, 2, 3, 3), value), "fc.lora_B.weight": torch.ones(6, 2, 1, 1)}
        )
    assert running.average()["fc.lora_A.weight"].mean() == 2
    assert [(note.kind, note.is_warning) for note in running.average().plan.notes] == [("adapter", True)]
