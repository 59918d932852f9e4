"""Logs and checkpoints that count in different ways, and logs of other runs or splits."""

import json
import pickle
import shutil

import numpy as np
import pytest

from averager import SelectionError, plan
from tests.errors import expect_error
from tests.selection.helpers import SUFFIX, save_checkpoint, save_epochs, select_names, write_file, write_log

LOW = [0.4, 0.1, 0.5, 0.2]
OTHER = [0.1, 0.7, 0.5, 0.3]


def make_losses(keys, at):
    return [0.1 + abs(key - at) / 100 for key in keys]


@pytest.mark.parametrize(
    "name, saved, header, logged, lowest, best",
    [
        ("epoch{}", range(1, 5), "epoch", range(4), 1, 2),
        ("epoch{}", range(4), "epoch", range(1, 5), 2, 1),
        ("epoch{}", range(1, 5), "epoch", range(5), 2, 2),  # with an evaluation before training
        ("epoch{}", range(5), "epoch", range(1, 5), 2, 2),  # with a save before training
        ("epoch{}", range(1, 6), "epoch", range(1, 5), 2, 2),  # the newest is not evaluated yet
        ("epoch{}", [5, 10, 15], "epoch", range(15), 9, 10),
        ("epoch{}", [4, 9, 14], "epoch", range(17), 9, 9),
        ("epoch{}", [5, 10, 15], "epoch", [4, 9, 14], 9, 10),
        ("epoch{}", [3, 7, 8], "epoch", range(1, 11), 7, 7),
        ("epoch{}", range(1, 5), "step", range(4), 1, 2),
        ("epoch{}", range(1, 5), "step", [50, 100, 150, 200], 100, 2),
        ("model_{}", range(1, 21), "step", range(10, 201, 10), 20, 2),
        ("model_{}", [100, 200, 300], "step", [99, 199, 299], 199, 200),
        ("step{}", [100, 200, 300], "step", range(0, 301, 50), 200, 200),
    ],
)
def test_join_log_resolves_counter_bases(name, saved, header, logged, lowest, best):
    save_epochs(saved, name)
    write_log(logged, make_losses(logged, lowest), header=f"{header},val_loss")
    assert select_names(best=1) == [name.format(best)]


@pytest.mark.parametrize(
    "saved, logged",
    [
        ([8, 9, 10], range(10)),
        ([1, 2, 3], range(6)),
        ([0, 1, 2], range(1, 6)),
        ([1, 2, 3], range(0, 4, 1)[:2]),
    ],
)
def test_join_log_raises_on_ambiguous_offset(saved, logged):
    save_epochs(saved)
    write_log(logged, make_losses(logged, saved[1] - 0.6) if len(logged) > 2 else [0.5, 0.1])
    expect_error(SelectionError, "ambiguous_offset", plan, "run", best=1)


def test_best_file_determines_offset():
    save_epochs([1, 2, 3])
    write_log(range(6), make_losses(range(6), 1))
    shutil.copy(f"run/epoch2{SUFFIX}", f"run/best{SUFFIX}")
    assert select_names(best=1) == ["epoch2"]


def test_stored_score_determines_offset():
    for epoch in (2, 3, 4):
        save_checkpoint(f"epoch{epoch}", epoch, loss=1 / epoch)
    write_log(
        range(8),
        [f"{1 / (n + 1):.4f},{v}" for n, v in enumerate(make_losses(range(8), 2))],
        header="epoch,loss,val_loss",
    )
    assert select_names(best=1) == ["epoch3"]


@pytest.mark.parametrize("first", [0, 1])
def test_second_counter_determines_offset(first):
    for epoch in (2, 3, 4):
        save_checkpoint(f"epoch{epoch}", epoch, epoch=epoch - 1)
    write_log(range(first, first + 8), make_losses(range(8), 2))
    assert select_names(best=1) == ["epoch3"]


def test_step_column_may_count_epochs():
    for epoch in range(1, 9):
        save_checkpoint(f"epoch{epoch}", epoch, global_step=4 * epoch)
    write_log(range(1, 9), make_losses(range(1, 9), 3), header="step,val_loss")
    assert select_names(best=1) == ["epoch3"]


def test_mid_epoch_checkpoint_gets_no_epoch_score():
    for step in (150, 250, 350):
        save_checkpoint(f"step{step}", step, epoch=step // 100)
    write_log(range(4), LOW)
    expect_error(SelectionError, "no_scores", plan, "run", best=1)


@pytest.mark.parametrize(
    "right, wrong, header",
    [
        ("val_log.csv", "train_log.csv", "epoch,loss"),
        ("logs/valid.csv", "logs/test.csv", "epoch,loss"),
        ("logs/validation/log.csv", "logs/train/log.csv", "epoch,loss"),
        ("logs/seed1.csv", "logs/seed2.csv", "epoch,val_loss"),
        ("exp_1/log.csv", "exp_0/log.csv", "epoch,val_loss"),
        ("logs/exp_1/log.csv", "logs/exp_0/log.csv", "epoch,val_loss"),
        ("logs/20270102_090000/log.csv", "logs/20270101_090000/log.csv", "epoch,val_loss"),
    ],
)
def test_join_log_selects_own_log(right, wrong, header):
    save_epochs([1, 2, 3, 4], "exp_1/checkpoints/seed1_epoch{}")
    write_log([1, 2, 3, 4], LOW, right, header)
    write_log([1, 2, 3, 4], OTHER, wrong, header)
    assert select_names(best=1) == ["exp_1/checkpoints/seed1_epoch2"]


def test_conflicting_logs_raise_only_if_selection_differs():
    save_epochs([1, 2, 3, 4])
    write_log([1, 2, 3, 4], LOW, "a.csv")
    write_log([1, 2, 3, 4], [0.3, 0.15, 0.6, 0.4], "b.csv")
    assert select_names(best=1) == ["epoch2"]
    expect_error(SelectionError, "conflicting_scores", plan, "run", best=2)


@pytest.mark.parametrize("name, best", [("seed2_epoch{}", "seed2_epoch1"), ("epoch{}", None)])
def test_join_log_separates_seeds(name, best):
    save_epochs([1, 2, 3, 4], name)
    write_log(
        [1, 2, 3, 4] * 2, [f"1,{x}" for x in LOW] + [f"2,{x}" for x in OTHER], header="epoch,seed,val_loss"
    )
    if best:
        assert select_names(best=1) == [best]
    else:
        expect_error(SelectionError, "conflicting_scores", plan, "run", best=1)


@pytest.mark.parametrize(
    "keys, values, code",
    [
        ([1, 2, 3, 4, 2], [0.5, 0.4, 0.3, 0.2, 0.35], "multiple_runs"),
        ([1, 2, 1, 2], [0.5, 0.4, 0.3, 0.2], "counter_reset"),
        ([1, 1, 2, 2, 3, 3, 4, 4], [0.1, 0.5, 0.2, 0.4, 0.3, 0.35, 0.45, 0.6], "repeated_rows"),
    ],
)
def test_join_log_raises_on_repeated_rows(keys, values, code):
    save_epochs([1, 2, 3, 4])
    write_log(keys, values)
    expect_error(SelectionError, code, plan, "run", best=1)


def test_final_reevaluation_row_is_ignored():
    save_epochs([1, 2, 3, 4])
    write_log([1, 2, 3, 4, 4], [*LOW, 0.1])
    write_file("eval_results.json", {"epoch": 4, "val_loss": 0.1})
    assert select_names(best=1) == ["epoch2"]


def test_log_above_checkpoint_directory_is_found():
    save_epochs([1, 2, 3, 4], "checkpoints/epoch{}")
    write_file("history.json", {"loss": OTHER, "val_loss": LOW})
    assert select_names("run/checkpoints", best=1) == select_names("run/checkpoints/*", best=1) == ["epoch2"]


def test_rows_of_other_run_are_ignored():
    save_epochs([1, 2], "a/epoch{}")
    write_log(
        [f"{run}/epoch{n}{SUFFIX}" for run in "ab" for n in (1, 2)],
        [0.4, 0.1, 0.2, 0.3],
        header="path,val_loss",
    )
    assert select_names(best=1) == ["a/epoch2"]


def test_training_loss_requires_explicit_metric():
    save_epochs([1, 2, 3, 4])
    write_log([1, 2, 3, 4], LOW, header="epoch,loss")
    expect_error(SelectionError, "no_scores", plan, "run", best=1)
    assert select_names(best=1, metric="loss") == select_names(best=1, scores="run/log.csv") == ["epoch2"]


def test_two_columns_of_one_log_are_two_metrics():
    save_epochs([1, 2, 3, 4])
    write_log(
        [1, 2, 3, 4],
        [f"{a},{b}" for a, b in zip(LOW, OTHER, strict=True)],
        header="epoch,val_iou,val_mean_iou",
    )
    assert (select_names(best=2, metric="val_iou"), select_names(best=1, metric="val_mean_iou")) == (
        ["epoch1", "epoch3"],
        ["epoch2"],
    )


def test_shifted_score_mapping_raises():
    save_epochs([1, 2, 3, 4])
    expect_error(
        SelectionError, "shifted_scores", plan, "run", best=1, mode="min", scores=dict(enumerate(LOW))
    )


def test_corrupt_log_raises_if_scores_are_missing():
    save_epochs([1, 2, 3, 4])
    write_log([1, 2], [0.4, 0.3], "log_1.csv")
    write_file("log_2.csv", "epoch,val_loss\n3,0,2\n4,0,1\n")
    expect_error(SelectionError, "unreadable_scores", plan, "run", best=1)


def test_log_may_be_named_after_its_only_metric():
    save_epochs([1, 2, 3, 4])
    write_file("val_loss.json", {f"epoch{n}{SUFFIX}": loss for n, loss in enumerate(LOW, 1)})
    assert select_names(best=1) == ["epoch2"]


@pytest.mark.parametrize("name", ["snap-{:06d}", "snap-{}kimg"])
def test_join_log_raises_on_ambiguous_unit(name):
    save_epochs([200, 400, 600, 800], name)
    steps = range(200, 3201, 200)
    losses = [0.1 if step == 2400 else 0.2 + step / 1e4 for step in steps]
    write_log(steps, losses, header="step,val_loss")
    expect_error(SelectionError, "ambiguous_unit", select_names, best=1)
    write_log([f"{step},{step // 4}" for step in steps], losses, header="step,kimg,val_loss")
    assert select_names(best=1) == [name.format(600)]


def test_join_log_raises_on_checkpoints_beyond_log():
    save_epochs([200, 400, 600, 800], "snap-{}")
    write_log([100, 200, 300, 400], [0.4, 0.3, 0.1, 0.2], header="step,val_loss")
    expect_error(SelectionError, "log_ends_early", select_names, best=1)


def test_best_files_may_stop_long_before_log():
    save_epochs([100, 200, 300], "model_{}")
    write_log(range(100, 1000, 100), [0.3, 0.1, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9], header="step,val_loss")
    assert select_names(best=1) == ["model_200"]


@pytest.mark.parametrize("heading", ["snapshot_pkl", "ckpt_file", "checkpoint_dir"])
def test_rows_that_name_snapshot(heading):
    save_epochs([0, 200, 400], "network-snapshot-{:06d}")
    rows = (
        {"results": {"fid50k_full": fid}, "metric": "fid50k_full", heading: f"network-snapshot-{n:06d}.pkl"}
        for n, fid in {0: 300.0, 200: 8.5, 400: 9.1}.items()
    )
    write_file("metric-fid50k_full.jsonl", "\n".join(map(json.dumps, rows)))
    assert select_names(best=1) == ["network-snapshot-000200"]


@pytest.mark.parametrize("name", ["history.pkl", "train_history.npz"])
def test_history_that_was_saved_as_data(name):
    save_epochs([1, 2, 3])
    curves = {"train_loss": [0.3, 0.2, 0.1], "val_loss": [np.float32(0.4), np.float32(0.2), np.float32(0.3)]}
    with open(f"run/{name}", "wb") as file:
        np.savez(file, **curves) if name.endswith(".npz") else pickle.dump(curves, file)
    assert select_names(best=1) == ["epoch2"]


@pytest.mark.parametrize(
    "name, curves",
    [
        ("history.pkl", [{"epoch": n, "val_loss": loss} for n, loss in enumerate([0.4, 0.2, 0.3], 1)]),
        ("history.pkl", {"train": {"loss": [0.3, 0.2, 0.1]}, "val": {"loss": [0.4, 0.2, 0.3]}}),
        ("losses.pkl", {"train": [0.3, 0.2, 0.1], "val": np.array([0.4, 0.2, 0.3])}),
        ("val_losses.pkl", [0.4, 0.2, 0.3]),
    ],
)
def test_other_shapes_of_pickled_history(name, curves):
    save_epochs([1, 2, 3])
    with open(f"run/{name}", "wb") as file:
        pickle.dump(curves, file)
    assert select_names(best=1) == ["epoch2"]


def test_oversized_pickled_history_is_not_used():
    save_epochs([1, 2, 3])
    with open("run/history.pkl", "wb") as file:
        pickle.dump({"val_loss": [[["x"] * 200] * 200] * 200}, file)
    expect_error(SelectionError, "no_scores", select_names, best=1)


def test_single_summary_row_raises():
    save_epochs([1, 2, 3])
    write_file("metrics.json", {"epoch": 3, "val_loss": 0.5})
    expect_error(SelectionError, "too_few_scores", select_names, best=1)


def test_repeated_file_rows_raise():
    save_epochs([1, 2])
    write_log(["epoch1", "epoch1", "epoch2", "epoch2"], [1, 4, 2, 3], "eval.csv", "checkpoint,wer")
    expect_error(SelectionError, "repeated_rows", select_names, best=1)
