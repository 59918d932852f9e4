import pytest

import averager
from tests.helpers import run_python


def test_trainer_is_imported_only_with_its_integration():
    run_python("""import sys, averager
assert "averager.integrations" not in sys.modules
package = averager.integrations
assert not {"torch", "transformers", "lightning", "paddle"} & sys.modules.keys()""")


@pytest.mark.parametrize("name", ["transformers", "lightning", "paddle"])
def test_integration_is_an_attribute(name):
    assert (
        getattr(averager.integrations, name).AveragingCallback.__module__ == f"averager.integrations.{name}"
    )
    assert not hasattr(averager.integrations, "keras")
