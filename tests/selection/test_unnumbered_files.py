"""Best, last and final files beside a periodic series, and logs that cover only part of a run."""

import shutil

import numpy as np
import pytest

from averager import SelectionError, plan
from tests.errors import expect_error
from tests.selection.helpers import (
    SUFFIX,
    save_checkpoint,
    save_container,
    save_epochs,
    select_names,
    write_log,
)

EPOCH_COUNT = 23
SAVED = (5, 10, 15, 20)
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(20, 20)) + RANDOM.normal(0, 0.02, (EPOCH_COUNT + 1, 20, 20)).cumsum(0)


def save_weights(name, completed_epochs, **metadata):
    weights = {"fc.weight": WEIGHTS[completed_epochs].astype(np.float32)}
    save_container(name, {"model": weights, **metadata} if metadata else weights)


def compute_loss(epoch, best_epoch):
    return 0.1 + abs(epoch - best_epoch) / 100 + epoch / 1e4


def create_run(best_epoch, best_accuracy_epoch=None):
    for epoch in SAVED:
        save_weights(f"epoch{epoch}", epoch)
    epochs = range(1, EPOCH_COUNT + 1)
    rows = [compute_loss(epoch, best_epoch) for epoch in epochs]
    if best_accuracy_epoch:
        rows = [f"{rows[n - 1]},{1 - compute_loss(n, best_accuracy_epoch)}" for n in epochs]
    write_log(epochs, rows, header="epoch,val_loss" + ",val_acc" * bool(best_accuracy_epoch))


def test_best_file_gets_unused_optimum():
    create_run(best_epoch=12)
    save_weights("best", 12)
    assert {entry.path: entry.score for entry in plan("run", best=2).used} == {
        f"best{SUFFIX}": compute_loss(12, 12),
        f"epoch10{SUFFIX}": compute_loss(10, 12),
    }


@pytest.mark.parametrize("best_epoch", [10, 18])
def test_best_file_raises_if_optimum_is_used_or_distant(best_epoch):
    create_run(best_epoch)
    save_weights("best", 3)
    expect_error(SelectionError, "unscored_checkpoint", plan, "run", best=2)


def test_best_file_of_unknown_metric_raises_only_if_selection_differs():
    create_run(best_epoch=11, best_accuracy_epoch=13)
    save_weights("best", 13)
    assert select_names(best=2, metric="val_loss") == ["best", "epoch10"]
    expect_error(SelectionError, "unscored_checkpoint", plan, "run", best=1, metric="val_loss")


def test_best_file_of_other_metric_gets_score_of_its_row():
    create_run(best_epoch=3, best_accuracy_epoch=18)
    save_weights("best", 18)
    assert select_names(best=3, metric="val_loss") == ["epoch5", "epoch10", "epoch15"]


@pytest.mark.parametrize("name", ["last", "final"])
def test_newest_file_gets_last_row(name):
    create_run(best_epoch=EPOCH_COUNT)
    save_weights(name, EPOCH_COUNT)
    assert select_names(best=2) == ["epoch20", name]


def test_final_file_with_epoch_count_gets_last_row():
    losses = [0.9, 0.5, 0.8, 0.4, 0.1]
    for index in (1, 3):
        save_checkpoint(f"epoch{index}", index, epoch=index, val_loss=losses[index])
    save_checkpoint("final", 5, epoch=5)
    write_log(range(5), losses)
    assert select_names(best=2) == ["epoch3", "final"]


def test_final_file_may_contain_restored_weights():
    create_run(best_epoch=17)
    save_weights("final", EPOCH_COUNT)
    assert select_names(best=3) == ["epoch15", "epoch20", "final"]
    expect_error(SelectionError, "unscored_checkpoint", plan, "run", best=1)
    save_weights("best", 17)
    assert select_names(best=1) == ["best"]


def test_final_file_near_older_checkpoint_raises():
    create_run(best_epoch=7)
    save_weights("final", 7)
    expect_error(SelectionError, "unscored_checkpoint", plan, "run", best=2)


def test_last_file_determines_offset():
    for index in (0, 3, 6):
        save_checkpoint(f"epoch{index}", index, epoch=index)
    write_log(range(1, 9), [9, 9, 1, 5, 9, 4, 2, 9])
    expect_error(SelectionError, "ambiguous_offset", plan, "run", best=1)
    save_checkpoint("last", 7, epoch=7)
    assert select_names(best=1) == ["epoch6"]


@pytest.mark.parametrize("logged", [range(16), range(3, 17)])
def test_periodic_series_raises_if_log_may_count_from_zero(logged):
    save_epochs([5, 10, 15])
    write_log(logged, [{9: 0.1, 15: 0.2}.get(key, 0.5) for key in logged])
    expect_error(SelectionError, "ambiguous_offset", plan, "run", best=1)
    shutil.copy(f"run/epoch10{SUFFIX}", f"run/best{SUFFIX}")
    assert select_names(best=1) == ["epoch10"]


@pytest.mark.parametrize("log_offset", [None, 0])
def test_log_overwritten_on_resume_raises(log_offset):
    save_epochs(range(1, 9))
    write_log(range(5, 9), [0.4, 0.1, 0.5, 0.2])
    error = expect_error(SelectionError, "log_starts_late", plan, "run", best=1, log_offset=log_offset)
    assert (
        select_names(best=1, **error.suggestions[0]) == select_names(best=1, epochs=(5, None)) == ["epoch6"]
    )


def test_explicit_log_may_cover_only_newer_checkpoints():
    save_epochs(range(1, 9))
    write_log(range(5, 9), [0.4, 0.1, 0.5, 0.2])
    assert select_names(best=1, scores="run/log.csv", log_offset=0) == ["epoch6"]


def test_validation_may_start_later_than_training():
    save_epochs(range(1, 9))
    rows = [f"{1 / epoch},{loss}" for epoch, loss in enumerate(["", "", "", "", 0.4, 0.1, 0.5, 0.2], 1)]
    write_log(range(1, 9), rows, header="epoch,train_loss,val_loss")
    assert select_names(best=1) == ["epoch6"]


def test_second_log_covers_rows_before_resume():
    save_epochs(range(1, 9))
    write_log(range(1, 5), [0.9, 0.15, 0.7, 0.6], "log.csv")
    write_log(range(5, 9), [0.4, 0.1, 0.5, 0.2], "resumed.csv")
    assert select_names(best=2) == ["epoch2", "epoch6"]


def test_pruned_periodic_series_raises_on_ambiguous_offset():
    save_epochs([10, 15, 20])
    write_log(range(1, 24), [{11: 0.1, 15: 0.2}.get(epoch, 0.5) for epoch in range(1, 24)])
    expect_error(SelectionError, "ambiguous_offset", plan, "run", best=1)


def test_suggestion_excludes_best_and_final_files_together():
    create_run(best_epoch=17)
    save_weights("best", 3)
    save_weights("final", EPOCH_COUNT)
    error = expect_error(SelectionError, "unscored_checkpoint", plan, "run", best=1)
    assert select_names(best=1, **error.suggestions[0]) == ["epoch15"]
