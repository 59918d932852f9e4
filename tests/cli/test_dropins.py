import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from averager.cli import dropins
from tests.frameworks import load_state_dict, make_layer, save_state_dict
from tests.helpers import RUNS, get_mean_value, run_command


def test_timm_dropin_averages_ema_weights():
    completed = run_command("--input", RUNS / "timm", program="averager-timm")
    assert f"SHA256: {hashlib.sha256(Path('averaged.pth').read_bytes()).hexdigest()}" in completed.stdout
    inputs = [torch.load(path, weights_only=False) for path in (RUNS / "timm").glob("checkpoint-*")]
    expected = torch.stack([state["state_dict_ema"]["fc.bias"] for state in inputs]).mean(0)
    assert torch.allclose(load_state_dict("averaged.pth")["fc.bias"], expected)
    assert run_command("--input", RUNS / "timm", program="averager-timm").returncode == 1

    run_command("--input", RUNS / "timm", "-n", "1", "--no-use-ema", "--safetensors", program="averager-timm")
    best = torch.load(RUNS / "timm/model_best.pth.tar", weights_only=False)["state_dict"]
    assert torch.equal(load_state_dict("averaged.safetensors")["fc.bias"], best["fc.bias"])


def test_timm_dropin_strips_prefixes_and_adds_suffix():
    for epoch in (1, 2):
        state = {f"module._orig_mod.{name}": tensor for name, tensor in make_layer(epoch).items()}
        save_state_dict(
            {"epoch": epoch, "state_dict": state, "metric": 70.0 + epoch}, f"run/checkpoint-{epoch}.pth.tar"
        )
    for arguments, output in (([], "mean.pth"), (["--safetensors"], "mean.safetensors")):
        assert dropins.run_timm(["--input", "run", "--output", "mean", *arguments]) == 0
        assert (
            sorted(load_state_dict(output)) == ["fc.bias", "fc.weight"]
            and get_mean_value(load_state_dict(output)) == 1.5
        )


def test_signx_dropin_writes_run_directory():
    for _ in range(2):
        arguments = ["--path", RUNS / "signx", "--checkpoints", "2", "--output", "out", "--gpu", "-1"]
        assert run_command(*arguments, program="averager-signx").returncode == 0
    assert {"average.pt", "checkpoint", "gloss_dict.json", "param.json"} <= set(os.listdir("out"))
    assert Path("out/checkpoint").read_text() == "average.pt\n"
    inputs = [load_state_dict(next((RUNS / "signx").glob(f"*epoch{n}_*"))) for n in (11, 12)]
    actual = load_state_dict("out/average.pt")
    assert list(actual) == list(inputs[-1])
    expected = sum(state["model_state_dict"]["aux_classifier.bias"] for state in inputs) / 2
    assert torch.allclose(actual["model_state_dict"]["aux_classifier.bias"], expected)


@pytest.mark.parametrize(
    "listed, expected", [([2, 3], 2.5), ([1, 5, 4, 3, 2], 2.5), ([4, 1], 2.5), (None, 3.5)]
)
def test_signx_dropin_uses_index_file_or_best_checkpoint(listed, expected):
    for epoch in range(1, 6):
        save_state_dict(
            {"epoch": epoch, "model_state_dict": make_layer(epoch)}, f"run/dev_20.0_epoch{epoch}_model.pt"
        )
    shutil.copy("run/dev_20.0_epoch2_model.pt", "run/best_model.pt")
    if listed:
        Path("run/checkpoint").write_text("".join(f"dev_20.0_epoch{n}_model.pt\r\n" for n in listed) + "\n")
    assert dropins.run_signx(["--path", "run", "--checkpoints", "2", "--output", "out"]) == 0
    actual = load_state_dict("out/average.pt")
    assert (get_mean_value(actual["model_state_dict"]), actual["epoch"]) == (
        expected,
        listed[-1] if listed else 2,
    )


def read_bias(path):
    with open(path, "rb") as stream:
        return torch.tensor(pickle.load(stream)["ctc_lo.bias"])


def test_paddlespeech_dropin_writes_summary():
    shutil.copytree(RUNS / "paddlespeech", "run")
    for arguments, epochs in ((["--val_best"], [6, 12, 11]), (["--max_epoch", "10"], [10, 9, 8])):
        arguments += ["--dst_model", "run/avg_3.pdparams", "--ckpt_dir", "run", "--num", "3"]
        assert run_command(*arguments, program="averager-paddlespeech").returncode == 0
        summary = json.loads(Path("run/avg_3.avg.json").read_text())
        losses = [json.loads(Path(f"run/{n}.json").read_text())["val_loss"] for n in epochs]
        assert (summary["epochs"], summary["val_losses"]) == (epochs, losses)
        assert summary["ckpts"] == [f"run/{n}.pdparams" for n in epochs]
        expected = sum(read_bias(path) for path in summary["ckpts"]) / 3
        assert torch.allclose(load_state_dict("run/avg_3.pdparams")["ctc_lo.bias"], expected)
