"""A best-so-far value that is stored under the score's plain name."""

from itertools import accumulate

import pytest

from averager import SelectionError
from tests.errors import expect_error
from tests.selection.helpers import save_checkpoint, select_names, write_log

OWN = [0.1, 0.7, 0.4, 0.8, 0.3, 0.5]
RUNNING_BESTS = list(accumulate(OWN, max))


def save_scores(values, name="val_acc", **more):
    for epoch, value in enumerate(values, 1):
        save_checkpoint(f"epoch{epoch}", epoch, epoch=epoch, **{name: value}, **more)


@pytest.mark.parametrize("stored, logged", [("acc", "acc"), ("val_acc", "val_acc"), ("acc", "test_acc")])
def test_log_replaces_stored_running_best(stored, logged):
    save_scores(RUNNING_BESTS, stored)
    write_log(range(1, 7), OWN, header=f"epoch,{logged}")
    assert select_names(best=2) == select_names(best=2, metric=stored) == ["epoch2", "epoch4"]


def test_log_replaces_strictly_improving_running_best():
    for epoch, running_best in {2: 0.5, 4: 0.6, 6: 0.9}.items():
        save_checkpoint(f"epoch{epoch}", epoch, epoch=epoch, val_acc=running_best)
    write_log(range(1, 7), [0.1, 0.5, 0.4, 0.6, 0.9, 0.2], header="epoch,val_acc")
    assert select_names(best=1) == ["epoch4"]


@pytest.mark.parametrize(
    "name, values", [("acc", RUNNING_BESTS), ("val_wer", [1 - value for value in RUNNING_BESTS])]
)
def test_running_best_requires_explicit_metric(name, values):
    save_scores(values, name)
    expect_error(SelectionError, "repeated_scores", select_names, best=2)
    assert select_names(best=2, metric=name) == ["epoch5", "epoch6"]


@pytest.mark.parametrize(
    "values", [[0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [0.1, 0.2, 0.3, 0.4, 0.5, 0.5], [0.2, 0.9, 1, 1, 1, 1]]
)
def test_steadily_improving_scores_are_used(values):
    save_scores(values)
    assert select_names(best=2) == ["epoch5", "epoch6"]


def test_log_verifies_plateau():
    save_scores(RUNNING_BESTS)
    write_log(
        range(1, 7),
        [f"{a},{b}" for a, b in zip(RUNNING_BESTS, OWN, strict=True)],
        header="epoch,val_acc,val_loss",
    )
    assert select_names(best=2) == ["epoch5", "epoch6"]


def test_final_file_repeating_best_score_raises():
    save_scores(OWN)
    save_checkpoint("final", 9, val_acc=max(OWN))
    expect_error(SelectionError, "repeated_scores", select_names, best=2)
