"""Orders that the weights contradict, in runs that share one initialisation."""

import numpy as np
import pytest

from averager import SelectionError
from tests.errors import expect_error
from tests.selection.helpers import save_container, select_names


def make_walk(seed, step_sizes=(1,) * 20):
    """Return the weights after each epoch of a random walk. Every seed starts from the same weights."""
    initial = np.random.default_rng(0).normal(size=(32, 32))
    steps = np.random.default_rng([1, seed]).normal(size=(len(step_sizes), 32, 32)) / 50
    walk = initial + np.cumsum(steps * np.reshape(step_sizes, (-1, 1, 1)), axis=0)
    return {epoch: {"fc.weight": weight.astype(np.float32)} for epoch, weight in enumerate(walk, 1)}


def save_walk(walk, epochs):
    for epoch in epochs:
        save_container(f"epoch{epoch}", walk[epoch])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("epoch_count", [5, 12, 19])
def test_overwritten_run_with_same_initialization_raises(seed, epoch_count):
    save_walk(make_walk(seed), range(1, 21))
    save_walk(make_walk(seed + 10), range(1, epoch_count + 1))
    error = expect_error(
        SelectionError, "multiple_runs", select_names, last=1, details={"cause": "trajectory"}
    )
    assert select_names(last=1, **error.suggestions[0]) == [f"epoch{epoch_count}"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "step_sizes",
    [[1] * 10 + [8] + [1] * 9, [2, 1, 0.5, 0.1] * 5, [0.1] * 10 + [3] * 10],
    ids=["loss_spike", "warm_restarts", "unfreezing"],
)
def test_large_update_does_not_split_run(seed, step_sizes):
    save_walk(make_walk(seed, step_sizes), range(1, 21))
    assert select_names(last=2) == ["epoch19", "epoch20"]


def test_deleted_checkpoints_do_not_split_run():
    save_walk(make_walk(0), [1, 2, 3, 18, 19, 20])
    assert select_names(last=4) == ["epoch3", "epoch18", "epoch19", "epoch20"]


@pytest.mark.parametrize(("final_epoch", "is_newest"), [(18, True), (6, False)])
def test_final_file_that_duplicates_best_is_newest_only_if_weights_agree(final_epoch, is_newest):
    walk = make_walk(0)
    save_walk(walk, [5, 10, 15])
    save_container("best", walk[final_epoch])
    save_container("final", walk[final_epoch])
    assert (select_names(last=1) != ["epoch15"]) == is_newest


def test_final_file_with_restored_weights_raises():
    walk = make_walk(0)
    save_walk(walk, [5, 10, 15])
    save_container("final", walk[6])
    error = expect_error(SelectionError, "unknown_position", select_names, last=2)
    assert select_names(last=2, **error.suggestions[0]) == ["epoch10", "epoch15"]


def test_overwriting_run_that_is_ahead_on_same_trajectory_raises():
    drift = np.random.default_rng(2).normal(size=(32, 32)).astype(np.float32) / 10
    for walk, speed, epochs in [(make_walk(0), 1, range(1, 21)), (make_walk(1), 1.6, range(1, 11))]:
        for epoch in epochs:
            save_container(f"epoch{epoch}", {"fc.weight": walk[epoch]["fc.weight"] + speed * epoch * drift})
    expect_error(SelectionError, "multiple_runs", select_names, last=1, details={"cause": "trajectory"})
