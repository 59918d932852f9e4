"""Directories that contain several runs, and runs that were resumed."""

import os
import random
import shutil

import numpy as np
import pytest

from averager import SelectionError, plan
from averager.pipeline.selecting import find_runs
from tests.errors import expect_error
from tests.helpers import get_used_paths
from tests.selection.helpers import (
    SUFFIX,
    make_random_weights,
    save_checkpoint,
    save_container,
    save_epochs,
    save_trainer_checkpoint,
    select_names,
    write_log,
)


def set_file_times(times):
    for number, seconds in times.items():
        os.utime(f"run/epoch{number}{SUFFIX}", (1e9 + seconds, 1e9 + seconds))


@pytest.mark.parametrize("seconds", [0.01, 1, 600])
def test_file_times_do_not_change_selection(seconds):
    numbers, rng = list(range(7, 13)), random.Random(0)
    save_epochs(numbers)
    write_log(numbers, [0.5, 0.1, 0.4, 0.2, 0.6, 0.3])
    rotations = [numbers[n:] + numbers[:n] for n in range(6)]
    for order in [*rotations, numbers[::-1], *(rng.sample(numbers, 6) for _ in range(30))]:
        set_file_times({n: seconds * (turn + rng.random() / 10) for turn, n in enumerate(order)})
        assert select_names(last=2) == ["epoch11", "epoch12"]
        assert select_names(best=2) == ["epoch8", "epoch10"]


def save_session(directory, kept, logged):
    scores = [0.9, 0.2, 0.7, 0.6, 0.1, 0.5, 0.8]
    for epoch in kept:
        save_checkpoint(f"{directory}/checkpoints/epoch={epoch}", epoch + len(logged) / 10, epoch=epoch)
    write_log(logged, [scores[n] for n in logged], f"{directory}/metrics.csv")


@pytest.mark.parametrize(
    "directories", [("version_9", "version_10"), ("2026-01-31_10-00", "2026-02-01_09-00")]
)
@pytest.mark.parametrize("source", ["run", f"run/*/checkpoints/*{SUFFIX}"])
def test_resume_in_new_directory_is_one_run(directories, source):
    save_session(directories[0], range(4), range(4))
    save_session(directories[1], range(4, 7), range(4, 7))
    assert [name[-1] for name in select_names(source, best=3)] == ["1", "4", "5"]
    assert [name[-1] for name in select_names(source, last=4)] == ["3", "4", "5", "6"]


def test_versions_that_each_start_from_scratch_are_several_runs():
    save_session("version_0", [1, 2], range(3))
    save_session("version_1", [4, 5], range(7))
    expect_error(SelectionError, "multiple_run_directories", select_names, last=3)


def test_resume_from_earlier_checkpoint_raises():
    save_session("version_0", range(6), range(6))
    save_session("version_1", range(3, 5), range(3, 5))
    expect_error(SelectionError, "multiple_runs", select_names, last=3)


def test_logs_of_two_versions_may_score_one_directory():
    save_epochs(range(7), "checkpoints/epoch{}")
    save_session("logs/version_0", [], range(4))
    save_session("logs/version_1", [], range(4, 7))
    assert [name[-1] for name in select_names(best=3)] == ["1", "4", "5"]


def expect_runs(cause, *expected_runs, **options):
    """Check the listed runs, and that each suggestion selects exactly its run."""
    error = expect_error(SelectionError, "multiple_runs", plan, "run", details={"cause": cause}, **options)
    assert [[name.removesuffix(SUFFIX) for name in run] for run in error.details["runs"]] == list(
        expected_runs
    )
    assert [select_names(**suggestion) for suggestion in error.suggestions] == list(expected_runs)


def name_epochs(first, last, template="epoch{}"):
    return [template.format(epoch) for epoch in range(first, last + 1)]


@pytest.mark.parametrize(
    "cause, changes",
    [("tensors", {"width": 48}), ("initialization", {"seed": 1})],
)
def test_short_run_that_overwrote_longer_run_is_detected_by_weights(cause, changes):
    for epoch in range(1, 9):
        save_container(f"epoch{epoch}", make_random_weights(epoch, **(changes if epoch < 5 else {})))
    expect_runs(cause, name_epochs(1, 4), name_epochs(5, 8), last=3)


def test_extra_layer_separates_runs_but_tied_tensor_does_not():
    for epoch in range(1, 7):
        weights = make_random_weights(epoch)
        save_container(
            f"epoch{epoch}", weights | ({"head.weight": weights["fc.weight"]} if epoch > 3 else {})
        )
    assert select_names(last=2) == ["epoch5", "epoch6"]
    for epoch in range(4, 7):
        save_container(f"epoch{epoch}", make_random_weights(epoch) | {"head.weight": np.eye(32, dtype="f4")})
    expect_runs("tensors", name_epochs(1, 3), name_epochs(4, 6), last=2)


def test_interleaved_runs_are_selected_by_pattern():
    for epoch in range(1, 7):
        save_container(f"epoch{epoch}", make_random_weights(epoch, seed=epoch % 2))
    expect_runs("initialization", ["epoch1", "epoch3", "epoch5"], ["epoch2", "epoch4", "epoch6"], last=2)


def test_stored_config_separates_runs_unless_it_is_ignored():
    for epoch in range(1, 7):
        save_checkpoint(f"epoch{epoch}", epoch, args={"lr": 0.1 if epoch < 4 else 0.3, "epochs": epoch})
    expect_runs("config", name_epochs(1, 3), name_epochs(4, 6), last=2)
    assert select_names(last=2, ignore_config="lr") == ["epoch5", "epoch6"]


@pytest.mark.parametrize("resumed", [{"epochs": 9, "output_dir": "b"}, {"resume": "epoch3.pt", "lr": 0.01}])
def test_resume_with_changed_config_is_one_run(resumed):
    for epoch in range(1, 7):
        original = {"lr": 0.1, "epochs": 3, "output_dir": "a", "resume": ""}
        save_checkpoint(f"epoch{epoch}", epoch, args=original | (resumed if epoch > 3 else {}))
    assert select_names(last=4) == name_epochs(3, 6)


@pytest.mark.parametrize(
    "name, is_stale", [("last", True), ("latest", True), ("final", False), ("best", False)]
)
def test_last_file_that_duplicates_older_checkpoint_ends_its_run(name, is_stale):
    save_epochs(range(1, 7))
    shutil.copy(f"run/epoch3{SUFFIX}", f"run/{name}{SUFFIX}")
    if is_stale:
        expect_runs("progress", name_epochs(1, 3), name_epochs(4, 6), last=2)
    else:
        assert select_names(last=2) == ["epoch5", "epoch6"]


def test_log_that_goes_back_separates_runs():
    save_epochs(range(1, 6))
    write_log([1, 2, 3, 4, 5, 1, 2, 3], [0.9, 0.8, 0.7, 0.6, 0.5, 0.45, 0.4, 0.3])
    expect_runs("log", name_epochs(1, 3), name_epochs(4, 5), last=2)
    assert select_names(best=1, epochs=(4, None)) == ["epoch5"]


def test_long_histories_that_diverge_early_separate_runs():
    for step in (400, 800, 1200, 1600):
        save_trainer_checkpoint(step, [{"step": n, "loss": (1 + (step > 800)) / n} for n in range(1, 1601)])
    expect_runs(
        "history", ["checkpoint-400", "checkpoint-800"], ["checkpoint-1200", "checkpoint-1600"], last=1
    )


def test_shards_numbered_before_epoch_are_not_checkpoints():
    for epoch in range(3):
        for shard in (1, 2):
            save_container(f"model_{shard:04}_{epoch}", {f"{shard}.weight": np.full((2, 2), epoch, "f4")})
    with pytest.raises(SelectionError):
        plan("run", last=2)


def test_run_directories_are_listed_with_patterns():
    for directory in ("", "seed1/", "seed1/nested/", "seed2/"):
        save_epochs([1, 2], directory + "epoch{}")
    error = expect_error(SelectionError, "multiple_run_directories", plan, "run", last=1)
    selected = sorted(name for options in error.suggestions for name in select_names(last=1, **options))
    assert selected == ["epoch2", "seed1/epoch2", "seed1/nested/epoch2", "seed2/epoch2"]


def test_find_runs_lists_every_run_without_raising():
    save_epochs([1, 2], "a/epoch{}")
    for epoch in range(1, 5):
        save_container(f"b/epoch{epoch}", make_random_weights(epoch, seed=int(epoch > 2)))
    runs = find_runs("run", {})
    assert [run.epochs for run in runs] == [(1, 2), (1, 2), (3, 4)]
    for run in runs:
        assert get_used_paths(plan("run", **run.options)) == run.checkpoints


@pytest.mark.parametrize(
    "names",
    [
        ["best_fold0", "best_fold1", "best_fold2"],
        ["model_lr0.1", "model_lr0.01", "model_lr0.001"],
        ["baseline_best", "baseline_last", "mixup_best"],
    ],
)
def test_unnumbered_files_of_several_runs_are_averaged_but_not_ordered(names):
    for epoch, name in enumerate(names, 1):
        save_checkpoint(name, epoch, epoch=epoch)
    assert len(select_names()) == 3
    expect_error(SelectionError, "multiple_runs", select_names, last=2, details={"cause": "labels"})


@pytest.mark.parametrize("template", ["best_rank{rank}", "rank{rank}_epoch{epoch}"])
def test_rank_by_score_does_not_name_run(template):
    for rank, epoch in enumerate([7, 9, 4], 1):
        save_checkpoint(template.format(rank=rank, epoch=epoch), epoch, epoch=epoch)
    assert select_names(last=1) == [template.format(rank=2, epoch=9)]


def test_trainer_histories_without_common_step_are_two_runs():
    for steps in ([63, 126], [125, 250]):
        for step in steps:
            save_trainer_checkpoint(step, [{"step": each, "loss": 1 / each} for each in steps])
    error = expect_error(SelectionError, "multiple_runs", select_names, last=2)
    assert error.details["runs"] == [
        ["checkpoint-63", "checkpoint-126"],
        ["checkpoint-125", "checkpoint-250"],
    ]


def test_tied_tensor_stored_twice_does_not_split_run():
    for epoch in (1, 2, 3):
        weights = {f"layer{n}.weight": make_random_weights(epoch, seed=n)["fc.weight"] for n in range(8)}
        tied = {"output.weight": weights["layer0.weight"]} if epoch == 3 else {}
        save_container(f"epoch{epoch}", weights | tied)
    assert len(find_runs("run", {})) == 1


@pytest.mark.parametrize("history", [[], [{"step": 1, "loss": 0.5}]], ids=["empty", "shared"])
def test_trainer_epoch_length_separates_runs_unless_history_is_shared(history):
    for step, max_steps in [(10, 20), (20, 20), (50, 100), (100, 100)]:
        state = {"global_step": step, "max_steps": max_steps, "num_train_epochs": 2, "log_history": history}
        save_trainer_checkpoint(step, trainer_state=state)
    if history:
        assert select_names(last=1) == ["checkpoint-100"]
    else:
        expect_error(SelectionError, "multiple_runs", select_names, last=1, details={"cause": "config"})
