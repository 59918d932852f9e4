"""Rankings that the run itself contradicts, and the options that replace inference."""

import shutil

import pytest

from averager import OptionError, SelectionError, plan
from tests.errors import expect_error
from tests.selection.helpers import (
    SUFFIX,
    save_checkpoint,
    save_epochs,
    save_series,
    save_trainer_checkpoint,
    select_names,
    write_file,
    write_log,
)

LOSSES = [0.4, 0.1, 0.5, 0.2]


def test_smoothed_log_is_contradicted_by_best_file():
    save_epochs(range(1, 5))
    shutil.copy(f"run/epoch2{SUFFIX}", f"run/best{SUFFIX}")
    write_log(range(1, 5), [0.4, 0.28, 0.33, 0.27])
    expect_error(SelectionError, "contradicted_ranking", plan, "run", best=3)


def test_stored_scores_may_beat_best_file_within_selection():
    for epoch, loss in enumerate([0.4, 0.10001, 0.5, 0.1], 1):
        save_checkpoint(f"epoch{epoch}", epoch, val_loss=loss)
    shutil.copy(f"run/epoch2{SUFFIX}", f"run/best{SUFFIX}")
    assert select_names(best=2) == ["epoch2", "epoch4"]
    expect_error(SelectionError, "contradicted_ranking", plan, "run", best=1)


def test_unscored_checkpoint_next_to_unused_row_raises():
    save_epochs([100, 200, 300, 350], "step{}")
    write_log([100, 200, 300, 349], [0.4, 0.3, 0.5, 0.1], header="step,val_loss")
    expect_error(SelectionError, "unscored_checkpoint", plan, "run", best=1)


def test_log_that_ends_before_checkpoints_raises():
    save_epochs(range(1, 9))
    write_log(range(1, 5), LOSSES)
    expect_error(SelectionError, "log_ends_early", plan, "run", best=1)
    assert select_names(best=1, epochs=(None, 4)) == ["epoch2"]


def test_log_of_another_run_is_contradicted_by_stored_score():
    save_epochs([1, 2, 4])
    save_checkpoint("epoch3", 4, val_loss=0.7654321)
    write_log(range(1, 5), [f"{loss},{1 - loss}" for loss in LOSSES], header="epoch,val_loss,val_acc")
    expect_error(SelectionError, "conflicting_scores", plan, "run", best=1, metric="val_acc")


def test_untrained_checkpoint_gets_no_shifted_score():
    for epoch in range(4):
        save_checkpoint(f"epoch{epoch}", epoch, step=100 * epoch)
    write_log(range(1, 5), [0.1, 0.3, 0.5, 0.6])
    assert select_names(best=1) == ["epoch1"]


@pytest.mark.parametrize("offset, expected", [(0, "epoch2"), (-1, "epoch3"), (1, "epoch1")])
def test_log_offset_overrides_inference(offset, expected):
    save_epochs([1, 2, 3])
    write_log(range(6), [0.9, 0.5, 0.1, 0.3, 0.6, 0.4])
    assert select_names(best=1, log_offset=offset) == [expected]


@pytest.mark.parametrize("saved, expected", [([10, 20, 30], 20), ([0, 10, 20], 10)])
def test_bare_history_is_joined_by_epoch(saved, expected):
    save_epochs(saved)
    losses = [0.1 if epoch in (11, 20) else 0.5 + epoch / 100 for epoch in range(1, 31)]
    write_file("history.json", {"val_loss": losses})
    assert select_names(best=1) == [f"epoch{expected}"]


def test_training_loss_never_replaces_missing_evaluation():
    history = [{"step": step, "loss": 1 / step} for step in (10, 20, 30)] + [{"step": 15, "eval_loss": 0.5}]
    for step in (10, 20, 30):
        save_trainer_checkpoint(step, history)
    error = expect_error(SelectionError, "no_scores", plan, "run", best=2)
    assert error.suggestions[0] == {"best": None, "last": 2}


def test_logged_train_loss_does_not_promote_stored_loss():
    for epoch, loss in enumerate(LOSSES, 1):
        save_checkpoint(f"epoch{epoch}", epoch, loss=loss)
    write_log(range(1, 5), [0.9, 0.8, 0.7, 0.6], header="epoch,train_loss")
    expect_error(SelectionError, "no_scores", plan, "run", best=1)


def test_metric_name_matches_in_token_order():
    for epoch, bleu in enumerate([20.5, 27.5, 24.5], 1):
        save_checkpoint(f"epoch{epoch}", epoch, val_en_de_bleu=bleu)
    write_log([1, 2, 3], [33.5, 30.5, 31.5], header="epoch,val_de_en_bleu")
    assert select_names(best=1, metric="val_de_en_bleu") == ["epoch1"]


def test_competing_metrics_are_listed_likeliest_first():
    save_epochs(range(1, 5))
    rows = [f"{loss},{loss},{loss}" for loss in LOSSES]
    write_log(range(1, 5), rows, header="epoch,val_macro_recall,val_f1,val_loss")
    error = expect_error(SelectionError, "ambiguous_metric", plan, "run", best=1)
    assert error.details["metrics"] == ["val_loss", "val_f1", "val_macro_recall"]


def test_constant_value_is_no_score():
    for epoch in range(1, 4):
        save_checkpoint(f"epoch{epoch}", epoch, precision=16)
    expect_error(SelectionError, "no_scores", plan, "run", best=1)


def test_name_regex_gives_counters_and_scores():
    save_series("x9-q0.5", "x10-q0.1", "x11-q0.3")
    regex = r"x(?P<step>\d+)-q(?P<val_wer>\d\.\d)"
    assert select_names(best=1, name_regex=regex) == ["x10-q0.1"]
    assert select_names(steps=(10, None), name_regex=regex) == ["x10-q0.1", "x11-q0.3"]


def test_unknown_order_suggests_name_regex():
    save_series("slot9", "slot10", "slot11")
    error = expect_error(SelectionError, "unknown_order", plan, "run", last=2)
    assert select_names(last=2, **error.suggestions[0]) == ["slot10", "slot11"]


@pytest.mark.parametrize("stem", ["model", "net"])
def test_two_unlabelled_numbers_that_agree_give_order(stem):
    names = [f"{stem}-{epoch}-{step}" for epoch, step in [(1, 500), (1, 1000), (2, 1500), (2, 2000)]]
    save_series(*names)
    assert select_names(last=3) == names[1:]


@pytest.mark.parametrize("others", [[], ["best"]])
def test_unknown_order_suggests_epoch_and_step(others):
    names = [f"model-{epoch}-{step}" for epoch in (9, 10) for step in (500, 1000)]
    save_series(*names, *others)
    error = expect_error(SelectionError, "unknown_order", plan, "run", last=3)
    assert select_names(last=3, **error.suggestions[0]) == names[1:]


@pytest.mark.parametrize("regex", ["(", r"\d+", r"(?P<step>\w+)"])
def test_invalid_name_regex_raises(regex):
    save_epochs([1, 2])
    expect_error(
        OptionError, "invalid_option", plan, "run", name_regex=regex, details={"option": "name_regex"}
    )


def test_extra_checkpoint_beside_zero_based_log_is_ambiguous():
    save_epochs(range(5))
    write_log(range(4), LOSSES)
    expect_error(SelectionError, "ambiguous_offset", plan, "run", best=1)
    assert select_names(best=1, log_offset=-1) == ["epoch2"]


def test_periodic_series_without_checkpoint_for_last_row_is_ambiguous():
    save_epochs([3, 6, 9])
    write_log(range(1, 13), [9, 9, 1, 5, 9, 4, 2, 9, 6, 7, 9, 9])
    expect_error(SelectionError, "ambiguous_offset", plan, "run", best=1)
    assert select_names(best=1, log_offset=1) == ["epoch6"]


def test_stored_training_loss_contradicts_log_of_another_run():
    for epoch in range(1, 5):
        save_checkpoint(f"epoch{epoch}", epoch, epoch=epoch, train_loss=1.13 / epoch)
    cells = [f"{1.57 / epoch},{loss}" for epoch, loss in enumerate(LOSSES, 1)]
    write_log(range(1, 5), cells, header="epoch,train_loss,val_loss")
    expect_error(SelectionError, "conflicting_scores", plan, "run", best=1)


def test_function_of_training_loss_is_no_validation_score():
    for epoch, loss in enumerate(LOSSES, 1):
        save_checkpoint(f"epoch{epoch}", epoch, loss=loss, perplexity=2**loss)
    expect_error(SelectionError, "ambiguous_metric", plan, "run", best=1)


def test_best_epoch_positions_best_file():
    for epoch in (5, 10, 15):
        save_checkpoint(f"epoch{epoch}", epoch, epoch=epoch)
    save_checkpoint("best", 12, best_epoch=12)
    assert select_names(last=2) == ["best", "epoch15"]


def test_epoch_count_in_final_file_does_not_determine_offset():
    for epoch in (0, 3, 6):
        save_checkpoint(f"epoch{epoch}", epoch, epoch=epoch)
    save_checkpoint("final", 8, epoch=8)
    write_log(range(1, 9), [9, 9, 1, 5, 9, 4, 2, 9])
    expect_error(SelectionError, "ambiguous_offset", plan, "run", best=1)


def test_best_row_of_another_checkpoint_contradicts_unscored_best_file():
    save_epochs([2, 4, 6])
    save_checkpoint("best", 99)
    write_log(range(1, 7), [0.9, 0.5, 0.7, 0.1, 0.6, 0.4])
    expect_error(SelectionError, "unscored_checkpoint", plan, "run", best=2)


@pytest.mark.parametrize("other_checkpoint", ["iter_5", "checkpoints/unet_model_5", "checkpoint-5/model"])
def test_log_beside_checkpoints_of_another_run_gives_no_scores(other_checkpoint):
    save_epochs(range(1, 5))
    save_checkpoint(f"runs/other/{other_checkpoint}", 99)
    write_log(range(1, 5), LOSSES, "runs/other/logs/log.csv")
    expect_error(SelectionError, "no_scores", plan, f"run/epoch*{SUFFIX}", best=1)


def test_distant_log_does_not_partition_checkpoints():
    save_epochs(range(1, 5))
    write_log([1, 2, 3, 4, 1, 2], [*LOSSES, 0.7, 0.6], "runs/other/log.csv")
    assert select_names(last=1) == ["epoch4"]
