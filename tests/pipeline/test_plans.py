import copy
import dataclasses
import gc
import json
import os
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from averager import ChangedError, OptionError, OutputError, Plan, average, plan
from averager.cli import table
from tests.errors import expect_error
from tests.helpers import get_mean_value, make_arrays
from tests.selection.helpers import SUFFIX, save_checkpoint, save_trainer_checkpoint


def save_epoch(epoch):
    os.makedirs("run", exist_ok=True)
    save_file({"w": np.full(3, epoch / 7)}, f"run/epoch{epoch}.safetensors")


@pytest.fixture(autouse=True)
def run_directory(use_empty_directory):
    for epoch in (1, 2, 3, 4):
        save_epoch(epoch)


def get_mean_epoch(planned):
    return round(average(planned)["w"][0] * 7, 9)


def test_plan_is_plain_data():
    planned = plan("run", last=2)
    assert not [field.name for field in dataclasses.fields(planned) if field.name.startswith("_")]
    for duplicate in (pickle.loads(pickle.dumps(planned)), copy.deepcopy(planned)):
        assert (
            duplicate == planned
            and table.format_plan(duplicate) == table.format_plan(planned)
            and get_mean_epoch(duplicate) == 3.5
        )


def test_plan_ignores_new_checkpoints_and_working_directory():
    planned = plan("run", last=2)
    save_epoch(5)
    os.chdir("run")
    assert get_mean_epoch(planned) == 3.5


@pytest.mark.parametrize("weights", ["ramp", "sqrt-decay", "exponential:0.7"])
def test_plan_gives_same_bits_as_its_options(weights):
    direct = average("run", weights=weights)
    for planned in (plan("run", weights=weights), direct.plan):
        assert average(planned)["w"].tobytes() == direct["w"].tobytes()


def test_edits_of_used_checkpoints_are_honoured():
    planned = plan("run", last=2)
    first, second = planned.used
    assert (
        get_mean_epoch(dataclasses.replace(planned, used=[dataclasses.replace(first, weight=1.5), second]))
        == 3.25
    )
    planned.used[0] = dataclasses.replace(first, path="epoch1.safetensors")
    assert get_mean_epoch(planned) == 2.5
    planned.used[0] = dataclasses.replace(first, path="elsewhere.safetensors")
    expect_error(OptionError, "plan_edited", average, planned)


@pytest.mark.parametrize("field", ["root", "metric", "mode", "output"])
def test_other_edits_raise(field):
    expect_error(OptionError, "plan_edited", average, dataclasses.replace(plan("run"), **{field: "max"}))


def test_plan_checks_its_output():
    expect_error(OutputError, "output_is_input", plan, "run", output="run/epoch1.safetensors", overwrite=True)


@pytest.mark.parametrize("output", [None, "mean.safetensors"])
def test_result_releases_inputs(output):
    states = [{"w": np.full(1000, value, np.float32)} for value in range(3)]
    arrays = [weakref.ref(state["w"]) for state in states]
    result = average(states, output=output)
    del states
    gc.collect()
    assert not any(array() is not None for array in arrays) and result["w"][0] == 1
    expect_error(OptionError, "plan_without_inputs", average, result.plan)


def read_back(planned):
    return Plan.from_dict(json.loads(planned.to_json()))


@pytest.mark.parametrize("convert", [lambda planned: planned, read_back])
def test_plan_opens_only_its_inputs_with_its_variant(convert):
    for epoch in range(1, 6):
        save_checkpoint(f"ema/epoch{epoch}", epoch, model_ema=make_arrays(10.1 * epoch))
    planned = convert(plan("run/ema", last=3, weights="ramp"))
    expected = average("run/ema", last=3, weights="ramp")["fc.bias"].tobytes()
    save_checkpoint("ema/epoch6", 6)
    Path(f"run/ema/epoch1{SUFFIX}").write_bytes(b"corrupt")
    os.chdir("run")
    assert average(planned)["fc.bias"].tobytes() == expected


@pytest.mark.parametrize("convert", [lambda planned: planned, read_back])
def test_relative_output_is_resolved_when_planning(convert, tmp_path):
    planned = convert(plan("run", last=2, output="mean.safetensors"))
    os.chdir("run")
    average(planned)
    assert (tmp_path / "mean.safetensors").exists()


def test_record_of_model_directory_executes():
    save_trainer_checkpoint(7)
    assert get_mean_value(average(read_back(plan("run/checkpoint-7")))) == 7


def test_record_of_mappings_cannot_execute():
    expect_error(OptionError, "plan_without_inputs", average, read_back(plan([make_arrays(1)])))


def test_changed_input_raises():
    planned = plan("run", last=2)
    save_file({"w": np.zeros(3)}, "run/epoch4.safetensors", {"changed": "yes"})
    expect_error(ChangedError, "input_changed", average, planned)


def test_plan_protects_unselected_checkpoints():
    with pytest.raises(OutputError):
        average(plan("run", last=2), output="run/epoch1.safetensors", overwrite=True)


@pytest.mark.parametrize("convert", [lambda planned: planned, read_back])
def test_plan_may_list_one_file_twice(convert):
    paths = [f"run/epoch{epoch}.safetensors" for epoch in (1, 1, 4)]
    assert get_mean_epoch(convert(plan(paths, weights=[1, 2, 1]))) == 1.75


def test_record_keeps_running_mean_variant():
    for step in (100, 200):
        save_checkpoint(f"means/step{step}", 0, model_avg=make_arrays(step), step=step)
    assert get_mean_value(average(read_back(plan("run/means", weights="interval")))) == 300
