"""What lies around the checkpoints: other models, their logs, and files that the caller leaves out."""

import os

import pytest

from averager import SelectionError
from tests.errors import expect_error
from tests.selection.helpers import SUFFIX, save_checkpoint, save_epochs, select_names, write_file, write_log

LOW = [0.4, 0.1, 0.5, 0.2]  # lowest at the second
OTHER = [0.3, 0.6, 0.1, 0.2]
FOUR = range(1, 5)


@pytest.mark.parametrize(
    "sources", [f"run/epoch[2-4]{SUFFIX}", [f"run/epoch{n}{SUFFIX}" for n in (1, 2, 3)]], ids=["glob", "list"]
)
def test_unmatched_files_determine_offset(sources):
    save_epochs(range(1, 6))
    write_log(range(5), [*LOW, 0.9])
    assert [os.path.basename(name) for name in select_names(sources, best=1)] == ["epoch2"]


def test_unmatched_directories_determine_offset():
    save_epochs(range(1, 6), "epoch{}/model")
    write_log(range(5), [*LOW, 0.9])
    assert select_names(f"run/epoch[2-4]/model{SUFFIX}", best=1)[0].endswith("epoch2/model")


def test_rows_without_counter_are_matched_with_whole_series():
    save_epochs(FOUR)
    write_file("history.json", {"val_loss": LOW})
    assert select_names(f"run/epoch[2-3]{SUFFIX}", best=1) == ["epoch2"]


@pytest.mark.parametrize(
    "own_prefix, other_prefix, other_log",
    [
        ("resnet_", "vit_", "vit_log.csv"),
        ("resnet_", "vit_", "logs/vit/metrics.csv"),
        ("resnet18_", "resnet50_", "resnet50.csv"),
        ("lr0.1_", "lr0.01_", "log_lr0.01.csv"),
        ("unet_", "unet_aug_", "unet_aug.csv"),
        ("", "old/", "old/log.csv"),
    ],
)
def test_log_of_another_series_gives_no_scores(own_prefix, other_prefix, other_log):
    save_epochs(FOUR, own_prefix + "epoch{}")
    save_epochs(FOUR, other_prefix + "epoch{}")
    write_log(FOUR, OTHER, other_log)
    expect_error(SelectionError, "no_scores", select_names, f"run/{own_prefix}epoch*", best=1)
    assert select_names(f"run/{other_prefix}epoch*", best=1)[0].endswith("epoch3")


def test_of_logs_named_after_models_own_one_counts():
    save_epochs(FOUR, "resnet_epoch{}")
    write_log(FOUR, LOW, "logs/resnet.csv")
    write_log(FOUR, OTHER, "logs/vit.csv")
    assert select_names(best=1) == ["resnet_epoch2"]


def test_log_with_other_scores_is_not_another_models():
    save_epochs(FOUR, "resnet_epoch{}")
    write_log(FOUR, OTHER, "resnet.csv", "epoch,train_loss")
    write_log(FOUR, LOW, "performance.csv")
    assert select_names(best=1) == ["resnet_epoch2"]


def test_copy_in_half_precision_is_no_series():
    save_epochs(FOUR)
    save_checkpoint("epoch4_fp16", 9)
    assert select_names(last=2) == ["epoch3", "epoch4"]
