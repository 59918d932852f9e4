"""Nine runs that real trainers wrote, against the means that were logged while they trained."""

import json
import shutil
from pathlib import Path

import lightning
import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn

from averager import SelectionError, average, plan
from tests.errors import expect_error, get_note_kinds, get_skip_kinds
from tests.frameworks import paddle
from tests.helpers import RUNS, get_used_paths

MANIFEST = {run["name"]: run for run in json.loads((RUNS / "manifest.json").read_text())["runs"]}


class Digits(lightning.LightningModule):
    def __init__(self, a, b, lr):
        super().__init__()
        blocks = [[nn.Conv2d(i, o, 3, bias=False), nn.BatchNorm2d(o), nn.ReLU()] for i, o in ((1, a), (a, b))]
        self.net = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(16 * b, 10))


def load_distributed(path):
    layers = {"up": nn.Linear(64, 21), "norm": nn.BatchNorm1d(21), "down": nn.Linear(21, 10)}
    state = {"model": nn.ModuleDict(layers).state_dict(), "step": 0}
    dcp.load(state, checkpoint_id=path)
    assert state["step"] >= 110
    return state["model"]


def load_pretrained(path):
    assert transformers.AutoTokenizer.from_pretrained(path).vocab_size
    return transformers.AutoModelForCausalLM.from_pretrained(path).state_dict()


def load_adapter(path):
    base = transformers.AutoModelForCausalLM.from_pretrained(RUNS / "peft_lora_base")
    return peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(base, path))


LOADERS = {
    "cvnets": torch.load,
    "dcp": load_distributed,
    "hf_trainer": load_pretrained,
    "lightning": lambda path: Digits.load_from_checkpoint(path).state_dict(),
    "paddlespeech": lambda path: paddle.load(path),
    "peft_lora": load_adapter,
    "signx": lambda path: torch.load(path)["model_state_dict"],
    "supergradients": torch.load,
    "timm": lambda path: torch.load(path, weights_only=False)["state_dict"],
}


def assert_means(state, expected):
    for name, facts in expected.items():
        values = np.asarray(state[name].numpy() if hasattr(state[name], "numpy") else state[name], np.float64)
        assert values.ravel()[:3] == pytest.approx(facts["head"], rel=2e-7), name
        assert np.linalg.norm(values) == pytest.approx(facts["l2"], rel=2e-7), name


@pytest.mark.parametrize("selection", ["best", "last"])
@pytest.mark.parametrize("name", MANIFEST)
def test_picks_right_files_and_output_loads(name, selection):
    run = MANIFEST[name]
    result = average(RUNS / name, output="mean", **{selection: 3})
    assert sorted(get_used_paths(result)) == sorted(run[f"{selection}3"])
    assert selection == "best" or get_used_paths(result) == run["last3"]
    assert result.plan.mode == run["direction"]
    means = run["expected_mean"][f"{selection}3"]
    assert_means(LOADERS[name]("mean"), means["weights"])
    assert_means(result, means.get("ema", means["weights"]))


def test_ema_series():
    result = average(RUNS / "cvnets", best=3, ema=True)
    assert sorted(get_used_paths(result)) == sorted(MANIFEST["cvnets"]["ema_best3"])
    assert_means(result, MANIFEST["cvnets"]["expected_mean"]["ema_best3"]["ema"])
    expect_error(SelectionError, "missing_variant", plan, RUNS / "lightning", ema=True)


@pytest.mark.parametrize("name", MANIFEST)
def test_every_distinct_checkpoint_counts_once(name):
    expected = [entry["path"] for entry in MANIFEST[name]["checkpoints"] if "_ema_" not in entry["path"]]
    assert sorted(get_used_paths(plan(RUNS / name))) == sorted(expected)


@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("output", ["out", "out.safetensors"])
@pytest.mark.parametrize("name", MANIFEST)
def test_output_inside_run_changes_nothing(name, output, record):
    shutil.copytree(RUNS / name, "run")
    first = average("run", output=f"run/{output}", record=record)
    values = {name: array.tobytes() for name, array in first.items()}
    second = average("run", output=f"run/{output}", record=record, overwrite=True)
    assert get_used_paths(second) == get_used_paths(first)
    assert {name: array.tobytes() for name, array in second.items()} == values


def test_sidecars_are_carried_and_training_state_is_not():
    average(RUNS / "hf_trainer", last=2, output="mean")
    kept = "config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json"
    assert sorted(path.name for path in Path("mean").glob("[!.]*")) == kept.split()
    average(RUNS / "hf_trainer", last=2, output="mean", keep="all", overwrite=True)
    assert (
        Path("mean/optimizer.pt").read_bytes()
        == (RUNS / "hf_trainer/checkpoint-1300/optimizer.pt").read_bytes()
    )


def test_adapters_get_note():
    assert "adapter" in get_note_kinds(plan(RUNS / "peft_lora"))


def test_aliases_are_explained():
    assert get_skip_kinds(plan(RUNS / "timm", best=3))["model_best.pth.tar"] == "copy"


def test_glob_picks_what_its_directory_does():
    assert get_used_paths(plan(f"{RUNS}/timm/*", best=3)) == get_used_paths(plan(RUNS / "timm", best=3))
    assert get_used_paths(plan(f"{RUNS}/hf_trainer/checkpoint-*", best=3)) == get_used_paths(
        plan(RUNS / "hf_trainer", best=3)
    )


def test_several_runs_are_never_mixed():
    expect_error(SelectionError, "multiple_run_directories", plan, RUNS, best=3)
