"""Each trainer's directory, with its traps, as its own save code lays it out."""

import argparse
import datetime
import json
import math
import os
import pickle
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import ModelCheckpoint

from averager import AveragerError, SelectionError, average, plan
from tests.errors import expect_error, get_skip_kinds
from tests.frameworks import make_layer, save_state_dict
from tests.helpers import get_mean_value, get_used_paths

SCORES = {1: 0.4, 2: 0.1, 3: 0.5, 4: 0.2}  # the lowest two average to 3, the highest two to 2


def average_best_two(directory="run", **options):
    return get_mean_value(average(directory, best=2, **options))


def write_file(path, text):
    Path(path).write_text(text if isinstance(text, str) else yaml.dump(text))


def test_timm_with_loss():
    for n, score in SCORES.items():
        arguments = argparse.Namespace(eval_metric="loss", epochs=300)
        save_state_dict(
            {"epoch": n, "args": arguments, "state_dict": make_layer(n), "metric": score},
            f"run/checkpoint-{n}.pth.tar",
        )
    os.link("run/checkpoint-2.pth.tar", "run/model_best.pth.tar")
    write_file(
        "run/summary.csv", "epoch,train_loss,eval_loss,eval_top1\n1,4,.4,9\n2,3,.1,5\n3,2,.5,8\n4,1,.2,1\n"
    )
    assert (average_best_two(), average_best_two(metric="top1")) == (3, 2)


class Scripted(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(3, 2)

    def training_step(self, batch, index):
        self.fc.bias.data.fill_(self.current_epoch + 1)

    def validation_step(self, batch, index):
        score = (SCORES | {5: 0.9})[self.current_epoch + 1]
        self.log_dict({"wobble": score, "val_acc": score % 0.6})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def fit_model(**settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(default_root_dir="run", max_epochs=5, **quiet, **settings)
    trainer.fit(Scripted(), *[torch.utils.data.DataLoader([0, 1])] * 2)


def test_lightning_with_several_callbacks_and_stale_last():
    first = ModelCheckpoint(monitor="wobble", mode="min", save_top_k=3, save_last=True)
    fit_model(
        callbacks=[
            first,
            ModelCheckpoint(filename="acc-{epoch}", monitor="val_acc", mode="max", save_top_k=2),
        ]
    )
    shutil.move("run", "moved")
    assert (average_best_two("moved"), average_best_two("moved", metric="val_acc")) == (3, 2)


def test_lightning_weights_only_saves_take_their_scores_from_log():
    fit_model(callbacks=[ModelCheckpoint(save_top_k=-1, save_weights_only=True)])
    assert average_best_two(metric="wobble", mode="min") == 3
    fit_model()
    expect_error(SelectionError, "multiple_run_directories", plan, "run")


def test_trainer_scores_come_from_history():
    history = []
    for n, score in (SCORES | {5: None}).items():
        history += [{"step": 10 * n, "loss": 1 / n}]
        history += [{"step": 10 * n, "eval_loss": score, "eval_wobble": score * 3}] if score else []
        best = max(entry.get("eval_wobble", 0) for entry in history)
        save_state_dict(make_layer(n), f"run/checkpoint-{10 * n}/model.safetensors")
        state = {"global_step": 10 * n, "epoch": n / 2, "best_metric": best, "log_history": history}
        write_file(f"run/checkpoint-{10 * n}/trainer_state.json", json.dumps(state))
    assert (average_best_two(), average_best_two(metric="loss"), average_best_two(metric="eval_loss")) == (
        2,
        4.5,
        3,
    )


@pytest.mark.parametrize("maximise, expected", [(True, 2), (False, 3)])
def test_fairseq(maximise, expected):
    for n, score in SCORES.items():
        settings = {"best_checkpoint_metric": "bleu", "maximize_best_checkpoint_metric": maximise}
        iterator = {"epoch": n + 1, "iterations_in_epoch": 0}
        state = {
            "cfg": {"checkpoint": settings},
            "model": make_layer(n),
            "optimizer_history": [{"num_updates": 70 * n}],
            "extra_state": {"val_loss": score, "best": 0.5, "train_iterator": iterator},
            "last_optimizer_state": {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []},
        }
        save_state_dict(state, f"run/checkpoint{n}.pt")
    shutil.copy("run/checkpoint4.pt", "run/checkpoint_last.pt")
    shutil.copy("run/checkpoint3.pt", "run/checkpoint.best_bleu_0.5007.pt")
    result = average("run", best=2, output="mean.pt")
    assert get_mean_value(result) == expected
    assert list(torch.load("mean.pt")) == ["cfg", "model", "optimizer_history", "extra_state"]
    assert get_used_paths(plan("run", epochs=(3, 4))) == ["checkpoint3.pt", "checkpoint4.pt"]


def test_espnet():
    time = datetime.timedelta(seconds=3)
    stats = {
        n: {"train": {"loss": 1 / n, "time": time}, "valid": {"loss": s, "acc": s}} for n, s in SCORES.items()
    }
    for n in SCORES:
        save_state_dict(make_layer(n), f"run/{n}epoch.pth")
    save_state_dict(
        {"model": make_layer(4), "reporter": {"stats": stats, "epoch": 4}, "optimizers": []},
        "run/checkpoint.pth",
    )
    save_state_dict(make_layer(9), "run/valid.acc.ave_2best.pth")
    for link, n in (("latest.pth", 4), ("valid.acc.best.pth", 3)):
        os.symlink(f"{n}epoch.pth", f"run/{link}")
    assert (average_best_two(), average_best_two(metric="valid/loss")) == (2, 3)
    write_file("run/config.yaml", {"best_model_criterion": [["valid", "loss", "min"]]})
    assert average_best_two() == 3 and len(plan("run").used) == 4


def test_wenet():
    for n, score in SCORES.items():
        name = f"epoch_{n // 2 - 1}" if n % 2 == 0 else f"step_{50 * n}"
        save_state_dict(make_layer(n), f"run/{name}.pt")
        losses = {"loss": score, "loss_ctc": 1 / n, "acc": n / 10}
        write_file(
            f"run/{name}.yaml", {"epoch": (n - 1) // 2, "step": 50 * n, "tag": name, "loss_dict": losses}
        )
    save_state_dict(make_layer(0), "run/init.pt")
    save_state_dict(make_layer(9), "run/avg_5.pt")
    os.symlink("1.pt", "run/final.pt")
    assert average_best_two() == 3 and get_used_paths(plan("run", last=2)) == ["step_150.pt", "epoch_1.pt"]


def test_icefall():
    for n in SCORES:
        facts = {
            "batch_idx_train": 200 * n + 7,
            "average_period": 200,
            "cur_epoch": n,
            "best_valid_loss": 0.1,
        }
        save_state_dict(
            {"model": make_layer(10 * n), "model_avg": make_layer(n), "sampler": {"a": 1}, **facts},
            f"run/epoch-{n}.pt",
        )
    shutil.copy("run/epoch-2.pt", "run/best-valid-loss.pt")
    save_state_dict({"model": make_layer(99), "batch_idx_train": 900}, "run/bad-model-0.pt")
    assert get_mean_value(average("run", last=2)) == 35
    average("run", epochs=(2, 4), weights="interval", output="mean.pt")
    assert get_mean_value(torch.load("mean.pt")["model"]) == (800 * 4 - 400 * 2) / 400
    expect_error(SelectionError, "no_scores", plan, "run", best=2)


def test_speechbrain():
    for n, score in SCORES.items():
        directory = Path(f"run/save/CKPT+2024-03-0{n}+1{9 - n}-00-00+00")
        save_state_dict(make_layer(n), directory / "model.ckpt")
        save_state_dict({"glob_mean": torch.full((2,), float(n)), "count": n}, directory / "normalizer.ckpt")
        save_state_dict({"state": {}, "param_groups": []}, directory / "optimizer.ckpt")
        write_file(directory / "counter.ckpt", str(n))
        write_file(directory / "CKPT.yaml", {"unixtime": 1.7e9 + n, "end-of-epoch": True, "WER": score})
    assert get_mean_value(average("run", last=2)) == 3.5
    average("run", best=2, output="mean")
    assert get_mean_value(torch.load("mean/model.ckpt")) == 3 and Path("mean/counter.ckpt").read_text() == "4"


def test_super_gradients_calls_loss_acc():
    for n, score in SCORES.items():
        metrics = {
            "tracked_metric_name": "CrossEntropyLoss",
            "valid": {"CrossEntropyLoss": score, "Accuracy": n},
        }
        state = {
            "net": make_layer(10 * n),
            "ema_net": make_layer(n),
            "acc": score,
            "epoch": n,
            "metrics": metrics,
        }
        save_state_dict(state, f"run/RUN_20240101_101010_123456/ckpt_epoch_{n}.pth")
    save_state_dict(
        {"net": make_layer(7), "acc": 0.0, "epoch": 4}, "run/RUN_20240101_101010_123456/average_model.pth"
    )
    assert (average_best_two(), average_best_two(ema=False)) == (3, 30)


def test_super_gradients_full_slots_have_no_order_or_direction():
    slots = {f"snapshot{n - 1}": make_layer(n) for n in SCORES}
    save_state_dict(
        slots | {"snapshots_metric": np.array(list(SCORES.values()))}, "run/averaging_snapshots.pkl"
    )
    assert average_best_two(mode="min") == 3
    for code, options in (("unknown_direction", {"best": 2}), ("unknown_order", {"last": 2})):
        expect_error(SelectionError, code, plan, "run", **options)
    save_state_dict(
        slots | {"snapshot4": None, "snapshots_metric": np.array([*SCORES.values(), math.inf])}, "slots.pkl"
    )
    assert average_best_two("slots.pkl") == 3


def test_paddle_ocr_keeps_only_best_so_far():
    for stem, n in (("iter_epoch_1", 1), ("iter_epoch_2", 2), ("latest", 3), ("best_accuracy", 1.5)):
        save_state_dict(make_layer(n), f"run/{stem}.pdparams")
        states = {"best_model_dict": {"acc": min(n, 1.5) / 2, "best_epoch": 2}, "epoch": math.ceil(n)}
        Path(f"run/{stem}.states").write_bytes(pickle.dumps(states | {"global_step": int(10 * n)}, 2))
    assert get_mean_value(average("run", last=2)) == 2.5
    assert get_used_paths(plan("run", best=2, at_least=1)) == ["best_accuracy.pdparams"]


def test_paddle_clas_swaps_suffixes_under_ema():
    for n, score in (SCORES | {5: 0.0}).items():
        save_state_dict(make_layer(10 * n), f"run/epoch_{n}.pdparams")
        save_state_dict(make_layer(n), f"run/epoch_{n}.pdema")
        Path(f"run/epoch_{n}.pdstates").write_bytes(pickle.dumps({"metric": score, "epoch": n}, 2))
    assert (average_best_two(), average_best_two(ema=True), average_best_two(mode="min")) == (2, 20, 3)


def test_paddle_detection():
    for stem, n in (("0", 1), ("1", 2), ("2", 3), ("model_final", 4), ("best_model", 3)):
        save_state_dict(make_layer(n), f"run/{stem}.pdparams")
        if n != 2:
            Path(f"run/{stem}.pdstates").write_bytes(pickle.dumps({"metric": SCORES[n], "epoch": n}, 2))
    save_state_dict(make_layer(3), "run/best_model/model.pdparams")
    assert average_best_two() == 2
    assert get_used_paths(plan("run", last=3)) == ["1.pdparams", "2.pdparams", "model_final.pdparams"]


def test_cvnets_with_loss():
    for n, score in SCORES.items():
        save_state_dict(make_layer(n), f"run/checkpoint_score_{score:.4f}.pt")
        save_state_dict(make_layer(10 * n), f"run/checkpoint_ema_score_{score:.4f}.pt")
    save_state_dict(make_layer(2), "run/checkpoint_best.pt")
    save_state_dict(make_layer(20), "run/checkpoint_ema_best.pt")
    assert (average_best_two(), average_best_two(ema=True)) == (3, 30)
    assert get_skip_kinds(plan("run"))["checkpoint_ema_score_0.1000.pt"] == "series"


def test_rank_files_raise():
    for step in (10, 20):
        for rank in (0, 1):
            state = {"module": {"fc.weight": torch.empty(0)}}
            save_state_dict(state, f"run/global_step{step}/zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    directories = ["run/global_step10", "run/global_step20"]
    for sources, code in (
        ("run", "missing_rank"),
        (directories, "missing_rank"),
        ("run/*/*.pt", "partial_checkpoint"),
    ):
        expect_error(AveragerError, code, plan, sources)
