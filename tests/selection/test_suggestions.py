"""Every suggestion that the recorded runs produce resolves its error."""

import pytest

from averager import AveragerError, plan
from tests.errors import assert_suggestions_resolve
from tests.helpers import RUNS

RUN_DIRECTORIES = [path for path in sorted(RUNS.parent.glob("*runs/*")) if path.is_dir()]
OPTION_SETS = ({"best": 3}, {"last": 3}, {"best": 2, "metric": "unknown"}, {"last": 99})


@pytest.mark.parametrize(
    "directory", [RUNS, *RUN_DIRECTORIES], ids=lambda path: path.name.replace("paddle", "pd")
)
def test_suggestions_resolve_errors_and_notes(directory):
    error_count = 0
    for options in OPTION_SETS:
        try:
            notes = plan(directory, **options).notes
        except AveragerError as error:
            error_count += 1
            assert_suggestions_resolve(error, plan, directory, **options)
        else:
            for note in notes:
                for suggestion in note.suggestions:
                    assert note not in plan(directory, **options | suggestion).notes
    assert error_count >= 2
