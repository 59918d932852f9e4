import pytest

from averager.engine import kernel_loader

pytest.register_assert_rewrite("tests.oracle", "tests.frameworks", "tests.helpers", "tests.errors")


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["numpy", "compiled"])
def either_kernel(request, monkeypatch):
    monkeypatch.setattr(
        kernel_loader, "BREAK_EVEN_ELEMENTS", 0 if request.param == "compiled" else float("inf")
    )
    assert (kernel_loader.select_mean_kernel(1) is not None) == (request.param == "compiled")


def pytest_itemcollected(item):
    """`make test` runs the tests with the `paddle` marker on Python 3.13, and the others on 3.14."""
    if "paddle" in item.name.lower() or "pdparams" in item.name:
        item.add_marker("paddle")
