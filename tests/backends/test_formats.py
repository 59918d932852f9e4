import argparse
import collections
import hashlib
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from omegaconf import OmegaConf

from averager import AveragerError, OutputError, average
from averager.backends.torch import average_state_dict
from averager.engine import job
from tests import oracle
from tests.errors import expect_error
from tests.frameworks import (
    SUFFIXES,
    load_state_dict,
    make_layer,
    make_network,
    make_random_states,
    paddle,
    save_state_dict,
    save_state_dicts,
)
from tests.helpers import join_notes, run_python


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", SUFFIXES)
@pytest.mark.parametrize("source", SUFFIXES)
def test_any_format_converts_to_any_other(source, target, dtype):
    others = {"ids": torch.arange(5), "mask": torch.tensor([True, False]), "empty": torch.zeros(0, 3)}
    states = [state | others for state in make_random_states(3, dtype)]
    result = average(save_state_dicts(states, source), output=f"mean{target}")
    expected = oracle.compute_mean_state(states)
    oracle.assert_identical(load_state_dict(result.output), expected)
    assert result["fc.bias"].astype(np.float64).tolist() == expected["fc.bias"].tolist()
    has_warning = any(note.is_warning for note in result.plan.notes)  # about the layout of linear layers
    assert has_warning == ({source, target} == {".pt", ".pdparams"})


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_every_dtype_round_trips(suffix):
    names = "float64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu complex64"
    names += " int8 int16 int32 uint8 uint16 uint32 uint64"
    state = {f"{name}.w": torch.tensor([1.0, 2, 4]).to(getattr(torch, name)) for name in names.split()}
    average(save_state_dicts([state, state], suffix), weights=[1, 2], output=f"mean{suffix}")
    oracle.assert_identical(load_state_dict(f"mean{suffix}"), state)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("name", ["x.pth.tar", "x.ckpt", "x.bin", "x", "x.pdparams"])
def test_torch_files_are_detected_by_content(name, protocol, is_zip):
    states = [make_network(seed).state_dict() for seed in (0, 1)]
    for prefix, state in zip("ab", states, strict=True):
        torch.save(state, prefix + name, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    average([f"a{name}", f"b{name}"], output="mean.pt")
    result = torch.load("mean.pt", mmap=True, weights_only=protocol == 2)
    oracle.assert_identical(result, oracle.compute_mean_state(states))
    assert result._metadata == states[0]._metadata
    assert zipfile.ZipFile("mean.pt").testzip() is None


def test_tied_weights_stay_tied():
    states = [dict.fromkeys(["embed.weight", "head.weight"], torch.full((3,), n)) for n in (1.0, 3.0)]
    files = save_state_dicts(states)
    tied, copied = (
        load_state_dict(average(files, output=name).output) for name in ("mean.pt", "mean.safetensors")
    )
    assert tied["embed.weight"].data_ptr() == tied["head.weight"].data_ptr()
    assert [t.tolist() for t in (*tied.values(), *copied.values())] == [[2, 2, 2]] * 4


def make_random_view(rng, base):
    view = base.permute(*rng.sample(range(4), 4))
    sides = [slice(rng.randrange(2), None, rng.choice([1, 1, 2, 5])) for _ in range(4)]
    view = view[tuple(sides)] if rng.random() < 0.5 else view
    return view[:1].expand(3, *view.shape[1:]) if rng.random() < 0.2 else view


@pytest.mark.parametrize("buffer_bytes", [3000, 1 << 24])
@pytest.mark.parametrize("seed", range(4))
def test_strided_views_are_averaged(seed, buffer_bytes, monkeypatch):
    monkeypatch.setattr(job, "BUFFER_BYTES", buffer_bytes)
    torch.manual_seed(seed)
    states = []
    for number in range(3):
        rng, base = random.Random(seed), torch.randn(11, 6, 13, 17)
        state = {f"view{i}.weight": make_random_view(rng, base) for i in range(5)} | {
            "t.weight": base[0, 0].T
        }
        states.append({k: v.contiguous() for k, v in state.items()} if number == seed % 4 else state)
    for sources in (save_state_dicts(states), states):
        oracle.assert_identical(average_state_dict(sources), oracle.compute_mean_state(states))
        average(sources, output="mean.safetensors", overwrite=True)
        oracle.assert_identical(load_state_dict("mean.safetensors"), oracle.compute_mean_state(states))
        average(sources, output="mean.pt", overwrite=True)
        oracle.assert_identical(load_state_dict("mean.pt"), oracle.compute_mean_state(states))
        assert zipfile.ZipFile("mean.pt").testzip() is None


def test_lazy_negation_and_conjugation_are_applied():
    z = torch.tensor([1 + 2j, 3 - 1j])
    result = average(save_state_dicts([{"c": z.conj(), "n": z.clone().conj().imag}]))
    assert (result["c"].tolist(), result["n"].tolist()) == ([1 - 2j, 3 + 1j], [-2, 1])


def rewrite_archive(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, edit(name, data))


def test_cuda_tags_big_endian_deflate_and_missing_crcs_are_read():
    def to_big_endian(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "f4").byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    states = make_random_states(4)
    files = save_state_dicts(states)
    rewrite_archive(files[0], lambda name, data: data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:1"))
    rewrite_archive(files[1], to_big_endian)
    rewrite_archive(files[2], compression=zipfile.ZIP_DEFLATED)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        save_state_dict(states[3], files[3])
    average(files[::-1], output="mean.pt")
    oracle.assert_identical(load_state_dict("mean.pt"), oracle.compute_mean_state(states[::-1]))


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_modules_are_averaged(is_zip):
    models = [make_network(seed) for seed in (0, 1)]
    for model in models:
        model.register_buffer("scratch", torch.rand(2), persistent=False)
    files = ["a.pt", "b.pt"]
    for n, model in enumerate(models):
        torch.save({"model": model, "epoch": n}, files[n], _use_new_zipfile_serialization=is_zip)
    expected = oracle.compute_mean_state([model.state_dict() for model in models])
    assert "torch.nn.modules.linear.Linear" in join_notes(average(files, output="mean.pt"))
    merged = torch.load("mean.pt", weights_only=False)["model"]
    oracle.assert_identical(merged.state_dict(), expected)
    assert isinstance(merged[0].weight, torch.nn.Parameter) and torch.equal(merged.scratch, models[1].scratch)
    oracle.assert_identical(
        load_state_dict(average(files, output="bare.pt", keep="weights").output), expected
    )


def make_training_checkpoint(n):
    model = make_network(n)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    return {
        "epoch": n,
        "state_dict": model.state_dict(),
        "state_dict_ema": make_network(10 + n).state_dict(),
        "optimizer": optimizer.state_dict(),
        "rng_state": torch.get_rng_state(),
        "val_loss": 1 / n,
        "args": argparse.Namespace(lr=0.1, data=Path("data")),
        "cfg": OmegaConf.create({"model": {"depth": [1, 2]}}),
        "stats": {"mean": np.arange(3.0), "count": np.int64(7)},
    }


def test_container_is_kept_with_every_state_dict_averaged():
    inputs = [make_training_checkpoint(n) for n in (1, 2)]
    result = average(save_state_dicts(inputs), output="mean.pt")
    output = torch.load("mean.pt", weights_only=False)
    assert list(output) == ["epoch", "state_dict", "state_dict_ema", "args", "cfg", "stats"]
    for key in ("state_dict", "state_dict_ema"):
        oracle.assert_identical(
            output[key], oracle.compute_mean_state([checkpoint[key] for checkpoint in inputs])
        )
    assert (output["epoch"], output["args"], output["cfg"]) == (2, inputs[1]["args"], inputs[1]["cfg"])
    assert (output["stats"]["mean"].tolist(), output["stats"]["count"]) == ([0, 1, 2], 7)
    assert result.plan.dropped == ["optimizer", "rng_state", "val_loss"]
    assert result["0.bias"].tolist() == output["state_dict_ema"]["0.bias"].tolist()


@pytest.mark.parametrize(
    "options, key",
    [({"ema": True}, "state_dict_ema"), ({"ema": False}, "state_dict"), ({"key": "state_dict_ema"},) * 2],
)
def test_selected_state_dict_takes_the_main_key(options, key):
    inputs = [make_training_checkpoint(n) for n in (1, 2)]
    result = average(save_state_dicts(inputs), output="mean.pt", **options)
    output = torch.load("mean.pt", weights_only=False)
    assert "state_dict_ema" not in output
    key = options.get("key", key)
    oracle.assert_identical(
        output["state_dict"], oracle.compute_mean_state([checkpoint[key] for checkpoint in inputs])
    )
    assert result["0.bias"].tolist() == output["state_dict"]["0.bias"].tolist()


def test_keep_all_output_is_resumable():
    inputs = [make_training_checkpoint(n) for n in (1, 2)]
    output = torch.load(
        average(save_state_dicts(inputs), output="mean.pt", keep="all").output, weights_only=False
    )
    torch.optim.Adam(make_network().parameters()).load_state_dict(output["optimizer"])
    oracle.assert_identical(output["optimizer"]["state"][0], inputs[1]["optimizer"]["state"][0])


def test_model_and_generator_are_both_averaged():
    files = save_state_dicts(
        [{"model": make_layer(n), "generator": {"0.weight": torch.full((2,), n)}} for n in (1.0, 3.0)]
    )
    output = load_state_dict(average(files, output="mean.pt").output)
    assert output["model"]["fc.bias"].tolist() == output["generator"]["0.weight"].tolist() == [2, 2]


def test_nested_key_selects_a_state_dict():
    files = save_state_dicts([{"app": {"teacher": make_layer(9), "student": make_layer(n)}} for n in (1, 3)])
    assert average(files, key="app/student")["fc.bias"].tolist() == [2, 2]
    expect_error(AveragerError, "ambiguous_state_dict", average, files, output="mean.safetensors")


@pytest.mark.paddle
def test_no_framework_is_imported():
    files = [save_state_dict(make_random_states(1, torch.bfloat16)[0], f"a{suffix}") for suffix in SUFFIXES]
    code = """import sys, averager
for suffix in ("pt", "pdparams", "safetensors"):
    averager.average(sys.argv[1:], weights=[1, 2, 3], output=f"mean.{suffix}")
print(*{"torch", "paddle", "llvmlite", "ml_dtypes", "fsspec", "safetensors", "yaml"} & set(sys.modules))"""
    assert run_python(code, *files).strip() == ""


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("nested", [False, True])
def test_paddle_models_are_averaged(protocol, nested):
    def build_model():
        return paddle.nn.Sequential(paddle.nn.Linear(30, 40), paddle.nn.BatchNorm1D(40))

    models = [build_model(), build_model()]
    for n, model in enumerate(models):
        state = {"model": model.state_dict(), "epoch": n} if nested else model.state_dict()
        paddle.save(state, f"{n}.pdparams", protocol=protocol)
    output = paddle.load(average(["0.pdparams", "1.pdparams"], output="mean.pdparams").output)
    merged = build_model()
    assert merged.set_state_dict(output["model"] if nested else output) == ([], [])
    expected = sum(model[0].weight.numpy().astype(np.float64) for model in models) / 2
    assert np.array_equal(merged[0].weight.numpy(), expected.astype(np.float32))


def test_paddle_bfloat16_is_not_averaged_as_integers():
    for n in (1, 4):
        paddle.save({"w": paddle.full([3], n).astype("bfloat16")}, f"{n}.pdparams")
    output = paddle.load(average(["1.pdparams", "4.pdparams"], output="mean.pdparams").output)["w"]
    assert output.dtype == paddle.bfloat16 and output.astype("float32").tolist() == [2.5] * 3


def test_paddle_fortran_order_is_read():
    values = np.arange(600, dtype=np.float32).reshape(20, 30)
    paddle.save({"w": paddle.to_tensor(values).T}, "a.pdparams")
    paddle.save({"w": np.asfortranarray(values.T + 2)}, "b.pdparams")
    average(["a.pdparams", "b.pdparams"], output="mean.pdparams")
    assert np.array_equal(paddle.load("mean.pdparams")["w"].numpy(), values.T + 1)


def test_paddle_sliced_arrays_are_joined():
    flat = np.arange(600, dtype=np.float32)
    table = {"w": {"OriginShape": (20, 30), "slices": ["w@@.0", "w@@.1"]}}
    state = collections.OrderedDict(
        {"w@@.0": flat[:400], "w@@.1": flat[400:], "UnpackBigParamInfor@@": table}
    )
    Path("a.pdparams").write_bytes(pickle.dumps(state, 2))
    assert np.array_equal(average("a.pdparams")["w"], paddle.load("a.pdparams")["w"].numpy())


def test_paddle_output_rejects_float8():
    options = {"dtype": "float8_e5m2", "output": "mean.pdparams"}
    expect_error(OutputError, "unsupported_dtype", average, [make_layer(1)], **options)


def test_safetensors_metadata_is_kept():
    for n in (1, 3):
        safetensors.torch.save_file(make_layer(n), f"{n}.safetensors", {"format": "pt", "note": f'"é"\n{n}'})
    average(["1.safetensors", "3.safetensors"], output="mean.safetensors")
    assert safetensors.safe_open("mean.safetensors", "pt").metadata() == {"format": "pt", "note": '"é"\n3'}


def test_record_lists_inputs_and_checksum():
    files = save_state_dicts([{"model": make_layer(n), "step": 10 * n} for n in (3, 1)])
    result = average(files, output="out/mean.pt", sha256=True)
    record = json.loads(Path("out/mean.pt.avg.json").read_text())
    assert record == result.plan.to_dict()
    assert record["used"] == [
        {"path": name, "key": None, "step": step, "epoch": None, "score": None, "weight": 0.5}
        for name, step in (("b.pt", 10), ("a.pt", 30))
    ]
    assert (record["version"], record["output"]) == (1, "out/mean.pt")
    assert record["sha256"] == hashlib.sha256(Path("out/mean.pt").read_bytes()).hexdigest()
    average(files, output="out/mean.pt", record=False, overwrite=True)
    assert os.listdir("out") == ["mean.pt"]


def test_torch_output_larger_than_4_gib_loads():
    column = torch.arange(1 << 15, dtype=torch.float64)
    save_state_dict({"big.weight": column[:, None].expand(-1, (1 << 14) + 1), "after.weight": column}, "a.pt")
    try:
        output = torch.load(average("a.pt", output="mean.pt").output, mmap=True)
        assert output["big.weight"].nbytes > 1 << 32
        assert torch.equal(output["big.weight"][-5:, -1], column[-5:])
        assert torch.equal(output["after.weight"], column)
        assert average("mean.pt", output="copy.safetensors")["after.weight"].tolist() == column.tolist()
    finally:
        for name in os.listdir():
            os.remove(name)
