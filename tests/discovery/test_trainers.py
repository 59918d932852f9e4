"""Trainers whose files need no framework to write."""

import pickle
from pathlib import Path

import pytest

from averager import SelectionError, average, plan
from tests.errors import expect_error
from tests.helpers import make_arrays
from tests.selection.helpers import SUFFIX, save_checkpoint, select_names
from tests.state_dicts.helpers import get_value, load_output


@pytest.mark.parametrize("unit, ema, raw", [("epoch", 20, 2), ("iter", 2, 20)])
def test_mmcv_swaps_its_ema_buffers_when_epoch_ends(unit, ema, raw):
    Path("run").mkdir()
    for t in (1, 3):
        buffers = {"ema_" + name.replace(".", "_"): array for name, array in make_arrays(t).items()}
        save = {"meta": {"mmcv_version": "1.7.0"}, "state_dict": make_arrays(10 * t) | buffers}
        Path(f"run/{unit}_{t}.pdparams").write_bytes(pickle.dumps(save, 4))
    assert get_value(average("run")["fc.bias"]) == 20
    for use_ema, expected in ((True, ema), (False, raw)):
        assert get_value(average("run", ema=use_ema)["fc.bias"]) == expected
        result = average("run", ema=use_ema, output=f"{use_ema}.pdparams")
        assert (
            get_value(load_output(result)["state_dict"]["fc.bias"])
            == get_value(result["fc.bias"])
            == expected
        )


def test_funasr_scores_are_keyed_by_file_name():
    accuracies = {}
    for epoch, accuracy in enumerate([0.61, 0.83, 0.79], 1):
        accuracies[f"ep{epoch}{SUFFIX}"] = accuracy
        save_checkpoint(f"ep{epoch}", epoch, val_acc_step_or_epoch=accuracies)
    assert select_names(best=1) == ["ep2"]


@pytest.mark.parametrize("last_names", [("last-v1.ckpt", "last.ckpt"), ("", "")])
def test_lightning_callback_state_separates_runs(last_names):
    for last_name, epochs in zip(last_names, ([1, 2], [8, 9]), strict=True):
        kept = {}
        for epoch in epochs:
            kept[f"/logs/epoch={epoch}{SUFFIX}"] = 1 / epoch
            state = {"monitor": "val_loss", "best_k_models": kept, "last_model_path": last_name}
            save_checkpoint(f"epoch={epoch}", epoch, epoch=epoch, callbacks={"ModelCheckpoint": state})
    error = expect_error(SelectionError, "multiple_runs", plan, "run", last=2)
    assert error.suggestions == [{"epochs": (None, 2)}, {"epochs": (8, None)}]


@pytest.mark.parametrize("is_resumed", [False, True])
def test_stable_baselines_sessions_must_resume_each_other(is_resumed):
    for step in (100, 200, 300, 400):
        session = {
            "start_time": 2e18 - (step > 200) * 1e9,
            "_num_timesteps_at_start": 200 * (is_resumed and step > 200),
        }
        save_checkpoint(f"rl_model_{step}_steps", step, **session)
    if is_resumed:
        assert len(select_names(last=3)) == 3
    else:
        expect_error(SelectionError, "multiple_runs", plan, "run", last=3)
