"""Order and lines of training, from names and counters as people write them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from averager import SelectionError, plan
from tests.errors import expect_error, get_note_kinds
from tests.helpers import get_skip_reasons, make_arrays, save_arrays
from tests.selection.helpers import (
    SUFFIX,
    save_checkpoint,
    save_epochs,
    save_series,
    select_names,
    write_file,
)


@pytest.mark.parametrize(
    "names",
    [
        "step_900 step_2.5k step_750k step_1M step_1.2B",
        "step_50000 step_1e5 step_2e5",
        "step_900 step_1_000 step_12_500",
        "step100-9e7fa1c2 step200-b3e5d0aa step300-41e2bc77 step1000-12345678",
        "model_30-12-2026 model_31-12-2026 model_01-01-2027",
        "model_12-30-2026 model_12-31-2026 model_01-01-2027",
        "m_20261231_235900 m_20270101_000100 m_20270101_100000",
        "m_2026-12-31T23-59-00 m_2027-01-01T00-01-00",
        "9epoch 10epoch 11epoch",
        "rl_model_64_steps rl_model_128_steps",
        "9_epochs_0.5_loss 10_epochs_0.3_loss",
        "epoch1_step500 epoch1_step1000 epoch2_step500 epoch2_step1000",
        "e1_b500 e1_b1000 e2_b500",
        "ep0-ba900-rank0 ep0-ba1000-rank0 ep1-ba100000-rank0",
        "checkpoint_1_900 checkpoint_1_1800 checkpoint_2_2700",
        "resnet50_bs32_lr0.1_epoch9 resnet50_bs32_lr0.1_epoch10 resnet50_bs32_lr0.01_epoch11",
        "llama-7b-9 llama-7b-10 llama-7b-final",
        "avg_pool_epoch1 avg_pool_epoch2 avg_pool_last",
        "pretrained_vit_9 pretrained_vit_10 last",
        "merged_data_epoch1 merged_data_epoch2 last",
        "epoch1_8734 epoch2_1203 epoch3_5521",
        "epoch_0.5 epoch_1.0 epoch_1.5 epoch_10.0",
        "net_epoch1 net_epoch2 interrupted_net_epoch3",
        "9/model 10/model 11/model",
        "epoch_9/weights epoch_10/weights last/weights",
        "epoch_1_train_step_4_eval_step_9 epoch_2_train_step_8_eval_step_2",
        "periodic/epoch1 best/epoch2 periodic/epoch3",
        "tokens900B tokens1T",
        "m_30122026 m_01012027",
        "step_20100900 step_20101000 step_20200000",
        "best last",
        "exp/epoch1 exp/epoch2 last",
        "model_1735689600 model_1735689700",
    ],
)
def test_names_give_order(names):
    names = names.split()
    for value, name in reversed(list(enumerate(names))):
        save_checkpoint(name, value)
    assert select_names(weights="ramp") == names
    assert select_names(last=1) == names[-1:]


@pytest.mark.parametrize(
    "names, code",
    [
        ("model_01-02-2027 model_02-01-2027", "unknown_order"),
        ("slot0 slot1 slot2", "unknown_order"),
        ("model_9e7fa1c2 model_b3e5d0aa", "unknown_order"),
        ("model_1_900 model_2_100 model_2_900", "unknown_order"),
        ("epoch1 epoch2 step500 step900", "unknown_position"),
        ("epoch1 epoch2 last final", "unknown_position"),
        ("seed1_step100 seed1_step200 seed2_step310 seed2_step420", "multiple_runs"),
        ("fold0_epoch3 fold1_epoch5", "multiple_runs"),
        ("stage1_epoch1 stage1_epoch2 stage2_epoch3", "multiple_runs"),
        ("pretrain_epoch8 pretrain_epoch9 finetune_epoch1 finetune_epoch2", "multiple_runs"),
        ("pretrained_net_epoch1 pretrained_net_epoch2 net_epoch3 net_epoch4", "multiple_runs"),
        ("lr0.1_epoch1 lr0.1_epoch3 lr0.01_epoch2 lr0.01_epoch4", "multiple_runs"),
        ("dim64_epoch1 dim64_epoch2 dim128_epoch1 dim128_epoch2", "multiple_runs"),
        ("epoch1 epoch2 seed2_epoch3", "multiple_runs"),
        ("step1_rank0 step1_rank1 step2_rank0 step2_rank1", "no_checkpoints"),
        ("epoch1_20270101_1000 epoch2_20270101_1100 epoch1_20270102_1000", "multiple_runs"),
        ("step_100 step_200 step_2bn", "unknown_position"),
        ("G_100 G_200 D_100 D_200", "multiple_runs"),
        ("epoch1_loss0.5 epoch1_loss0.6 epoch2_loss0.4", "multiple_runs"),
        ("a/epoch1 a/epoch2 b/epoch3", "multiple_run_directories"),
    ],
)
def test_ambiguous_names_raise(names, code):
    save_series(*names.split())
    expect_error(SelectionError, code, plan, "run", last=1)


@pytest.mark.parametrize(
    "files",
    [
        {"slot3": {"step": 30}, "slot4": {"step": 40}, "slot0": {"step": 50}},
        {"ckpt_2": {"epoch": 2}, "ckpt_3": {"epoch": 3}, "ckpt_0": {"epoch": 4}, "ckpt_1": {"epoch": 5}},
        {"best_3": {"epoch": 2}, "best_1": {"epoch": 5}, "best_2": {"epoch": 7}},
        {f"step_{100 * n}": {"global_step": 100 * n, "epoch": (n - 1) % 3} for n in range(1, 6)},
        {f"epoch{n}": {"epoch": n, "step": 100 * ((n - 1) % 3 + 1)} for n in range(1, 6)},
        {f"model_{n}": {"epoch": (n - 1) % 3} for n in range(1, 6)},
        {f"model_{n}": {"step": 10 * n, "epoch": (n - 1) % 2} for n in range(1, 5)},
        {f"model_{n}": {"epochs": 100, "iteration": 0} for n in (9, 10)},
        {name: {"iteration": 0, "num_timesteps": n} for n, name in enumerate("cab")},
        {name: {"timestamp": 1.8e9 + n} for n, name in enumerate("cab")},
        {"epoch1": {}, "epoch2": {}, "last": {"epoch": 2}},
        {"epoch1": {"epoch": 0}, "best": {"epoch": 1}, "epoch3": {"epoch": 2}},
    ],
)
def test_stored_counters_give_order(files):
    for value, name in enumerate(sorted(files)):
        save_checkpoint(name, value, **files[name])
    assert select_names(weights="ramp") == list(files)
    assert select_names(last=2) == list(files)[-2:]


def test_conflicting_counters_raise_only_if_selection_differs():
    for epoch, step in enumerate([100, 200, 50, 150], 1):
        save_checkpoint(f"epoch{epoch}", epoch, step=step, val_loss=1 / epoch)
    expect_error(SelectionError, "conflicting_order", plan, "run", last=2)
    assert len(select_names(last=4)) == 4
    assert sorted(select_names(best=2)) == ["epoch3", "epoch4"] and "doubt" in get_note_kinds(
        plan("run", best=2)
    )


def test_stored_time_separates_runs():
    for step, time in ((1, 1), (2, 5), (3, 3), (4, 4)):
        save_checkpoint(f"step{step}", step, time=1.8e9 + time)
    expect_error(SelectionError, "multiple_runs", plan, "run", last=1)
    assert select_names(last=1, steps=(None, 2)) == ["step2"]


def test_stored_history_separates_runs():
    old, new = [0.9, 0.8, 0.7, 0.6], [0.9, 0.5]
    for epoch, losses in enumerate([old, new, old, old], 1):
        save_checkpoint(f"epoch{epoch}", epoch, epoch=epoch, val_losses=losses[:epoch])
    expect_error(SelectionError, "multiple_runs", plan, "run", last=1)
    assert select_names(best=1, epochs=(None, 2)) == ["epoch2"]


def test_plan_has_order_note():
    save_epochs([1, 2])
    assert "order" in get_note_kinds(plan("run"))


def test_roles_beside_series_are_skipped():
    strays = ["swa_epoch2", "swa_epoch3", "avg_2", "avg_3", "pretrained", "tmp"]
    save_series("epoch1", "epoch2", "epoch3", *strays)
    assert set(get_skip_reasons(plan("run"))) == {name + SUFFIX for name in strays}


def test_another_form_of_one_step_counts_once():
    save_checkpoint("step1", 1, step=1)
    save_checkpoint("step2", 2, step=2)
    save_checkpoint("final", 2.001, step=2)
    assert select_names(last=2) == ["step1", "step2"]


def test_series_that_share_copy_are_one_run():
    for name, value in (("nightly_step1", 1), ("nightly_step3", 3), ("good_step2", 2), ("good_step3", 3)):
        save_checkpoint(name, value)
    assert len(select_names(last=3)) == 3


def test_glob_accepts_one_model_per_run_or_resumed_run():
    save_series("a/epoch1", "a/epoch2", "b/epoch3", "c/epoch1")
    assert len(select_names(f"run/*/epoch1{SUFFIX}")) == 2
    assert select_names("run/[ab]/*", last=2) == ["a/epoch2", "b/epoch3"]
    expect_error(SelectionError, "multiple_runs", plan, "run/*/*", last=2)
    expect_error(SelectionError, "run_among_models", plan, ["run/a", f"run/b/epoch3{SUFFIX}"])


def test_numbered_files_without_known_suffix_are_found_by_content():
    for n in (9, 10, 11):
        save_checkpoint("x", n)
        os.rename(f"run/x{SUFFIX}", f"run/params.{n:05d}")
        write_file(f"decode.{n:05d}", "some words")
    shutil.copy("run/params.00010", "run/params.best")
    assert select_names(last=2) == ["params.00010", "params.00011"]


def test_stale_record_does_not_hide_checkpoint():
    save_epochs([1, 2])
    Path(f"run/epoch2{SUFFIX}.avg.json").write_text('{"version": 1, "fingerprint": "0-0"}')
    assert select_names() == ["epoch1", "epoch2"]


def test_interval_raises_on_raw_weights():
    for step in (100, 200):
        save_checkpoint(f"step{step}", step, step=step)
    expect_error(SelectionError, "no_running_mean", plan, "run", weights="interval")
    assert [entry.weight for entry in plan("run", weights="interval", key="model").used] == [-1, 2]


def test_numbered_data_does_not_displace_pickled_checkpoints():
    for n in (1, 2):
        save_checkpoint(f"net_{n}", n)
        os.rename(f"run/net_{n}{SUFFIX}", f"run/net_{n}.pkl")
        save_arrays({"logits": np.full((4, 2), n, np.float32)}, f"run/predictions_{n}.safetensors")
    assert select_names(last=2) == ["net_1.pkl", "net_2.pkl"]


def test_steps_may_be_grouped_by_underscores():
    save_series("step_750", "step_1_000", "step_1_250", "step_1_500")
    assert select_names(last=2) == ["step_1_250", "step_1_500"]


def test_numbers_of_clients_give_no_order():
    save_series("client_1", "client_2", "client_3")
    assert len(select_names()) == 3
    expect_error(SelectionError, "multiple_runs", select_names, last=2)


def test_counter_called_it_orders_slots():
    for step in (4, 5, 6):
        save_checkpoint(f"ckpt_{step % 3}", step, it=100 * step)
    assert select_names(last=2) == ["ckpt_2", "ckpt_0"]


def test_kohya_final_file_is_ordered_by_metadata():
    for epoch, name in enumerate(["style-000001", "style-000002", "style-000003", "style"], 1):
        metadata = {"ss_epoch": str(epoch), "ss_steps": str(50 * epoch), "ss_num_epochs": "4"}
        save_file(make_arrays(epoch), f"{name}.safetensors", metadata)
    assert select_names(".", last=2) == ["style-000003.safetensors", "style.safetensors"]


def test_rotated_backups_are_not_taken_for_newest():
    for value, ending in enumerate([".3", ".2", ".1", ""]):
        save_arrays(make_arrays(value), f"run/ckpt.safetensors{ending}")
    expect_error(SelectionError, "unknown_position", plan, "run", last=2)


@pytest.mark.parametrize("name", ["style", "trained_model"])
def test_file_without_counter_may_be_newest(name):
    save_series("style-000001", "style-000002", "style-000003", name)
    expect_error(SelectionError, "unknown_position", select_names, last=2)
    assert select_names(last=2, pattern="style-*") == ["style-000002", "style-000003"]


@pytest.mark.parametrize("name", ["best", "teacher"])
def test_file_with_another_role_is_not_newest(name):
    save_series("epoch1", "epoch2", "epoch3", name)
    assert select_names(last=2) == ["epoch2", "epoch3"]
