"""torch.distributed.checkpoint, as the trainers wrap it and load it."""

import argparse
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from averager import FormatError, average, plan
from averager.engine import job
from tests import oracle
from tests.errors import raises
from tests.frameworks import make_layer, make_random_states


def load_into(template, directory):
    dcp.load(template, checkpoint_id=directory)
    return template


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Return a directory that two real ranks saved into, and the states in it."""
    directory, states = tmp_path_factory.mktemp("ranks"), make_random_states(3, torch.bfloat16, 301)
    torch.save(states, directory / "whole.pt")
    script = Path(__file__).with_name("save_sharded.py")
    ranks = [
        subprocess.Popen([sys.executable, script, rank, directory / "group"], cwd=directory) for rank in "01"
    ]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    return directory, states


@pytest.mark.parametrize("buffer_bytes", [9000, 1 << 24])
def test_inputs_may_be_sharded_differently(two_ranks, buffer_bytes, monkeypatch):
    directory, states = two_ranks
    dcp.save({"app": {"model": states[2], "step": 2}}, checkpoint_id="step-2")
    monkeypatch.setattr(job, "BUFFER_BYTES", buffer_bytes)
    average([directory / "run/step-0", directory / "run/step-1", "step-2"], output="mean")
    zeros = {name: torch.zeros_like(tensor) for name, tensor in states[0].items()}
    actual = load_into({"app": {"model": zeros, "step": -1}}, "mean")
    oracle.assert_identical(actual["app"]["model"], oracle.compute_mean_state(states))
    assert actual["app"]["step"] == 2


@pytest.mark.parametrize("variant", ["safetensors", "hugging_face"])
def test_safetensors_variants_load_as_mean(two_ranks, variant):
    directory, states = two_ranks
    average(directory / variant, output="mean")
    actual = {name: torch.zeros_like(tensor) for name, tensor in states[0].items()}
    reader = dcp.HuggingFaceStorageReader if variant == "hugging_face" else dcp.FileSystemReader
    dcp.load(actual, storage_reader=reader("mean"))
    oracle.assert_identical(actual, oracle.compute_mean_state(states[:2]))


def test_accelerate_loads_enclosing_directory():
    from accelerate.utils import merge_fsdp_weights

    history = []
    for step, loss in ((10, 0.2), (20, 0.3), (30, 0.9)):
        directory = Path(f"run/checkpoint-{step}")
        dcp.save({"model": make_layer(step)}, checkpoint_id=directory / "pytorch_model_fsdp_0")
        dcp.save(
            {"optimizer": {"state": {"exp_avg": torch.ones(2)}}}, checkpoint_id=directory / "optimizer_0"
        )
        history.append({"step": step, "eval_loss": loss})
        (directory / "trainer_state.json").write_text(
            json.dumps({"global_step": step, "log_history": history})
        )
    average("run", best=2, output="mean")
    assert not os.path.exists("mean/optimizer_0")
    merge_fsdp_weights("mean/pytorch_model_fsdp_0", "merged", safe_serialization=False)
    oracle.assert_identical(torch.load("merged/pytorch_model.bin"), make_layer(15))
    average("run", best=2, output="whole", keep="all")
    state = load_into({"optimizer": {"state": {"exp_avg": torch.zeros(2)}}}, "whole/optimizer_0")
    assert state["optimizer"]["state"]["exp_avg"].tolist() == [1, 1]


def test_lightning_recognises_and_loads_output():
    from lightning.fabric.strategies.fsdp import _is_sharded_checkpoint
    from lightning.fabric.utilities.load import _load_distributed_checkpoint

    best_models = {}
    for step, loss in ((1, 0.2), (2, 0.3), (3, 0.9)):
        best_models[f"run/epoch={step}.ckpt"] = torch.tensor(loss)
        optimizer = {"state": {"fc.bias": {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}
        dcp.save(
            {"model": make_layer(step), "optimizer_0": optimizer}, checkpoint_id=f"run/epoch={step}.ckpt"
        )
        tracker = {"monitor": "val_loss", "best_k_models": best_models}
        meta = {
            "global_step": step,
            "epoch": step,
            "pytorch-lightning_version": "2.6.6",
            "hyper_parameters": {"width": 2},
        }
        meta["callbacks"] = {"ModelCheckpoint{'monitor': 'val_loss', 'mode': 'min'}": tracker}
        torch.save(meta, f"run/epoch={step}.ckpt/meta.pt")
    result = average("run", best=2, output="mean")
    assert [row.step for row in result.plan.used] == [1, 2] and _is_sharded_checkpoint(Path("mean"))
    actual = _load_distributed_checkpoint(Path("mean"))
    oracle.assert_identical(actual["model"], make_layer(1.5))
    assert actual["hyper_parameters"] == {"width": 2} and not actual.keys() & {"optimizer_0", "callbacks"}
    average("run", best=2, output="whole", keep="all")
    assert _load_distributed_checkpoint(Path("whole"))["optimizer_0"]["param_groups"] == [{"lr": 0.1}]


@pytest.mark.parametrize("common", ["common.pt", "common_state/shard_0_1"])
def test_megatron_keeps_flat_names_and_sidecars(common):
    for name, step in (("b", 1), ("a", 2)):
        state = {"iteration": step, "args": argparse.Namespace(hidden_size=2)}
        flat = make_layer(step) | {
            "optimizer.state.exp_avg.fc.weight": torch.ones(2),
            "rng_state/shard_0.0_1.1": [step],
        }
        flat["fc._extra_state/shard_0_1"] = [io.BytesIO(b"fp8")]
        flat |= {} if common == "common.pt" else {common: [state]}
        dcp.save(flat, checkpoint_id=name, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))
        Path(name, "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
        if common == "common.pt":
            torch.save(state, f"{name}/common.pt")
    result = average(["b", "a"], output="mean")
    assert [row.step for row in result.plan.used] == [1, 2] and set(result) == set(make_layer(0))
    assert set(os.listdir("mean")) >= set(os.listdir("a"))
    names = set(dcp.FileSystemReader("mean").read_metadata().state_dict_metadata)
    assert names == {name for name in flat if not name.startswith(("optimizer", "rng"))}
    oracle.assert_identical(load_into(make_layer(0), "mean"), make_layer(1.5))
    average(["b", "a"], output="whole", keep="all")
    assert set(dcp.FileSystemReader("whole").read_metadata().state_dict_metadata) == set(flat)


def test_extra_state_converts_to_torch():
    for step in (1, 2):
        dcp.save(
            {"model": make_layer(step) | {"fc._extra_state": f"v{step}"}}, checkpoint_id=f"run/step-{step}"
        )
    assert torch.load(average("run", output="mean.pt").output)["fc._extra_state"] == "v2"


@pytest.mark.parametrize(
    "files, code",
    [
        ("0_0.distcp 0.metadata", "unsupported_layout"),
        ("__0_0.distcp __0.metadata", "unsupported_layout"),
        ("__0_0.distcp", "incomplete_checkpoint"),
        ("pytorch_model_fsdp_rank0.bin pytorch_model_fsdp_rank1.bin", "per_rank_files"),
        ("model_state.tp00.pdparams model_state.tp01.pdparams", "per_rank_files"),
        ("consolidated.00.pth consolidated.01.pth", "per_rank_files"),
        ("mp_rank_00_000/model_optim_rng.pt mp_rank_00_001/model_optim_rng.pt", "per_rank_files"),
    ],
)
def test_unsupported_layout_raises(files, code):
    for path in (Path("run/step-1", name) for name in files.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with raises(FormatError, code):
        plan(["run/step-1"])


def test_missing_rank_raises():
    dcp.save(make_layer(1), storage_writer=dcp.FileSystemWriter("a", single_file_per_rank=False))
    os.remove("a/__0_1.distcp")
    with raises(FormatError, "missing_rank", missing=["__0_1.distcp"]):
        plan(["a"])


def test_accelerate_and_lightning_load_output_on_two_ranks():
    launch = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    script = Path(__file__).with_name("train_sharded.py")
    subprocess.run(
        [sys.executable, *launch.split(), "--local-addr=127.0.0.1", script], check=True, timeout=600
    )
    assert {"meta.pt", ".metadata"} <= set(os.listdir("mean"))
