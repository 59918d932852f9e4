"""Options and the record."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import averager
from averager import AveragerError, FormatError, OptionError, Plan, average, plan, soup
from averager.errors import Suggestion
from tests.errors import expect_error, raises
from tests.helpers import ROOT, get_mean_value, make_arrays, save_arrays


@pytest.fixture
def run():
    for step in range(1, 6):
        save_arrays(make_arrays(step), f"run/step{step}.safetensors", val_loss=abs(step - 3.2))
    return "run"


def test_record_round_trips(run):
    options = {
        "last": 3,
        "steps": (2, None),
        "weights": "exponential:0.5",
        "dtype": np.float16,
        "exclude": "none",
    }
    result = soup(run, get_mean_value, mode="max", output="mean.safetensors", sha256=True, **options)
    record = json.loads(Path("mean.safetensors.avg.json").read_text())
    assert record["library_version"] == averager.__version__ and os.path.samefile(record["root"], run)
    expected_options = options | {"steps": [2, None], "dtype": "float16", "exclude": ["none"], "sha256": True}
    assert record["options"] == expected_options
    restored = Plan.from_dict(record)
    assert restored.to_dict() == record == result.plan.to_dict()
    assert (restored.used, restored.trials) == (result.plan.used, result.plan.trials)
    assert [(note.kind, note.is_warning) for note in restored.notes] == [
        (note.kind, note.is_warning) for note in result.plan.notes
    ]


@pytest.mark.parametrize("release", ["stored-v1", "stored-0.2.0"])
def test_record_of_earlier_release_is_read(release):
    record = json.loads((ROOT / "tests/data" / release / "run/mix.pt.avg.json").read_text())
    restored = Plan.from_dict(record).to_dict()
    assert all(restored[key] == value for key, value in record.items() if key != "skipped")
    assert all(
        old.items() <= new.items() for old, new in zip(record["skipped"], restored["skipped"], strict=True)
    )


@pytest.mark.parametrize(
    "record, code",
    [({"version": 2}, "unsupported_version"), ({"version": 1}, "invalid_record"), ([], "invalid_record")],
)
def test_from_dict_raises_on_other_values(record, code):
    with raises(FormatError, code):
        Plan.from_dict(record)


def test_function_option_is_recorded_by_name(run):
    assert plan(run, select=list).to_dict()["options"] == {"select": "<list>"}


@pytest.mark.parametrize(
    "weights", [{0: 0.9, 1: 0.1}, {1, 2}, b"\1\2", {1: 2, 3: 4}.keys(), "exponential:2", "other"]
)
def test_invalid_weights_raise(weights):
    with raises(OptionError, "invalid_option", option="weights"):
        average([make_arrays(1), make_arrays(2)], weights=weights)


@pytest.mark.parametrize("options", [{"ema": False, "key": ""}, {"weights": [1, 2], "last": 2}])
def test_conflicting_options_raise(run, options):
    expect_error(OptionError, "conflicting_options", plan, run, **options)


def test_error_survives_pickling_without_credentials():
    url = "https://user:secret@host/a.pt?signature=secret"
    error = AveragerError(
        f"Cannot read {url}", code="example", suggestions=[Suggestion("go on", like=url)], key=1
    )
    restored = pickle.loads(pickle.dumps(error))
    assert (restored.code, restored.details, restored.suggestions) == ("example", {"key": 1}, [{"like": url}])
    assert "host/a.pt" in str(restored) and "secret" not in str(restored) + repr(restored)
