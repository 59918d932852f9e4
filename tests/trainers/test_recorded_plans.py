import json
from pathlib import Path

import pytest

from averager import Plan, average, plan
from tests.helpers import RUNS


@pytest.mark.parametrize(
    "directory",
    sorted(filter(Path.is_dir, RUNS.parent.glob("*runs/*"))),
    ids=lambda path: path.name,
)
def test_record_of_recorded_run_gives_bits_of_direct_call(directory):
    options = {"steps": (None, 12)} if directory.name == "hf_abandoned_branch" else {}
    direct = average(directory, **options)
    restored = average(Plan.from_dict(json.loads(plan(directory, **options).to_json())))
    assert {name: restored[name].tobytes() for name in restored} == {
        name: direct[name].tobytes() for name in direct
    }
