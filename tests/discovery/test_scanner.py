"""No checkpoint vanishes from a plan, and no other file enters it."""

import os
import pickle
import shutil
from pathlib import Path

import pytest

from averager import SelectionError, average, plan
from tests.errors import expect_error, get_note_kinds, get_skip_kinds
from tests.helpers import get_mean_value, get_used_paths, make_arrays, run_python, save_arrays
from tests.selection.helpers import SUFFIX, save_epochs, save_trainer_checkpoint, select_names
from tests.servers import serving


def save_trainer_run():
    for step in (10, 20, 30):
        save_trainer_checkpoint(step)


def test_corrupt_checkpoint_raises_only_if_it_could_be_selected():
    save_epochs(range(1, 6))
    Path(f"run/epoch2{SUFFIX}").write_bytes(b"\x80\x04")
    assert select_names(last=3) == ["epoch3", "epoch4", "epoch5"]
    assert get_skip_kinds(plan("run", last=3))[f"epoch2{SUFFIX}"] == "unreadable"
    for options in ({"last": 4}, {}, {"epochs": (2, 3)}, {"best": 1, "scores": {1: 1, 3: 2}, "mode": "min"}):
        expect_error(SelectionError, "unreadable_checkpoint", plan, "run", **options)


def test_dangling_newest_directory_raises():
    save_trainer_run()
    os.symlink("elsewhere", "run/checkpoint-40")
    expect_error(SelectionError, "unreadable_checkpoint", plan, "run", last=2)


def test_forbidden_newest_directory_raises():
    save_trainer_run()
    with serving(".") as server:
        server.intercept = lambda request: 403 if "checkpoint-30" in request.path else None
        expect_error(SelectionError, "unreadable_checkpoint", plan, f"{server.url}/run/", last=2)


def test_corrupt_complete_newest_directory_raises():
    save_trainer_run()
    Path("run/checkpoint-30/model.safetensors").write_bytes(b"corrupt")
    expect_error(SelectionError, "unreadable_checkpoint", plan, "run", last=2)


@pytest.mark.parametrize("missing", [["trainer_state.json"], ["model.safetensors"], ["*"]])
def test_incomplete_newest_directory_is_skipped_with_warning(missing):
    save_trainer_run()
    for path in [path for pattern in missing for path in Path("run/checkpoint-30").glob(pattern)]:
        path.unlink()
    planned = plan("run", last=2)
    assert get_used_paths(planned) == ["checkpoint-10", "checkpoint-20"]
    assert get_skip_kinds(planned)["checkpoint-30"] == "incomplete"
    assert "incomplete" in get_note_kinds(planned)


@pytest.mark.parametrize("template", ["model.safetensors.ep{}", "step-{}/model.safetensors.lora"])
def test_files_with_second_suffix_are_found(template):
    for step in (1, 2, 3):
        save_arrays(make_arrays(step), "run/" + template.format(step))
    assert get_mean_value(average("run", last=2)) == 2.5


def test_number_in_auxiliary_file_name_is_no_counter():
    for step in (100, 200, 300):
        save_arrays(make_arrays(step), f"run/{step}/policy/model.safetensors")
        Path(f"run/{step}/policy/config.json").write_text("{}")
        save_arrays({"mean": make_arrays(0)["fc.bias"]}, f"run/{step}/policy/pre_step_5_scaler.safetensors")
    assert get_used_paths(plan("run", last=2)) == ["200", "300"]


def test_directory_of_averages_is_run():
    for step in (1, 2, 3):
        average([make_arrays(step)], output=f"run/avg-{step}.safetensors")
    for _ in range(2):
        assert get_mean_value(average("run", last=2, output="run/mean.safetensors", overwrite=True)) == 2.5


def test_averages_in_subdirectories_are_not_another_run():
    save_trainer_run()
    for output in ("average", "interval_means/step-10", "interval_means/step-20"):
        average("run/checkpoint-10", output=f"run/{output}")
    assert get_used_paths(plan("run", last=2)) == ["checkpoint-20", "checkpoint-30"]
    shutil.rmtree("run/checkpoint-10")
    assert len(plan("run/interval_means").used) == 1  # the two have equal weights


def test_parent_of_several_urls_is_listed_once():
    save_epochs(range(8))
    requested_paths = []
    with serving(".") as server:
        server.intercept = lambda request: requested_paths.append(request.path)
        assert len(select_names([f"{server.url}/run/epoch{n}{SUFFIX}" for n in range(8)])) == 8
    assert requested_paths.count("/run/") == 1


def test_explicit_list_imports_no_log_reader():
    save_epochs([1, 2])
    job = f"averager.average(['run/epoch1{SUFFIX}', 'run/epoch2{SUFFIX}'])"
    modules = run_python(f"import averager, sys; {job}; print(*sys.modules)").split()
    assert "averager.selection.timeline" in modules
    assert "averager.metrics.logs" not in modules


def test_newest_directory_of_resumed_run_may_have_other_training_state():
    save_trainer_run()
    for step in (10, 20):
        Path(f"run/checkpoint-{step}/scaler.pt").write_bytes(pickle.dumps({"scale": 2.0}))
    assert get_used_paths(plan("run", last=1)) == ["checkpoint-30"]
