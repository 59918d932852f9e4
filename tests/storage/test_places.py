"""An entry that cannot be read is never reported as absent."""

import os
from pathlib import Path

import pytest

from averager import ReadError, average
from averager.formats.provenance import has_valid_provenance
from averager.storage.places import Place, expand_glob
from tests.errors import raises
from tests.helpers import make_arrays


@pytest.fixture(autouse=True)
def write_run(tmp_path):
    for step in (1, 2):
        (tmp_path / f"run/step-{step}").mkdir(parents=True)
        (tmp_path / f"run/step-{step}/config.json").write_text("{}")


def test_each_directory_is_listed_once_and_on_demand(server):
    requested = []
    server.intercept = lambda request: requested.append(request.path)
    run = Place.from_directory(f"{server.url}/run")
    assert not requested
    for _ in range(2):
        assert (run / "step-1").names == {"config.json": False}
        assert run.find("step-3") is None and (run / "step-1" / "config.json").parent.parent is run
    assert requested == ["/run/", "/run/step-1/"]


@pytest.mark.parametrize("status", [403, 404])
def test_find_requests_file_if_directory_is_not_listable(status, server):
    server.intercept = lambda request: status if request.path.endswith("/") else None
    directory = Place(f"{server.url}/run/step-1/model.pt").parent
    assert not directory.is_listable
    assert directory.find("config.json").region.read() == b"{}"
    assert directory.find("other.json") is None


def test_denied_directory_and_file_raise(server):
    server.intercept = lambda request: 403 if "step-2" in request.path else None
    directory = Place.from_path(f"{server.url}/run") / "step-2"
    for operation in (
        lambda: directory.names,
        lambda: directory.find("config.json"),
        lambda: expand_glob(f"{server.url}/run/*/config.json"),
    ):
        with raises(ReadError, "access_denied"):
            operation()


@pytest.fixture
def deny_step_2(monkeypatch):
    """The tests may run as root, to whom permissions do not apply."""
    scandir = os.scandir

    def scan_unless_denied(path):
        if "step-2" in str(path):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_denied)
    monkeypatch.setattr(os, "access", lambda path, mode: "step-2" not in str(path))


@pytest.mark.parametrize("pattern", ["run/*/config.json", "run/step-*/*.json", "run/**/*.json", "run/**"])
def test_local_glob_raises_on_unreadable_directory(pattern, deny_step_2):
    with raises(ReadError, "access_denied"):
        expand_glob(pattern)


def test_local_glob_ignores_directory_that_it_does_not_search(deny_step_2):
    assert expand_glob("run/*1/*.json") == ["run/step-1/config.json"]
    assert expand_glob("run/*") == ["run/step-1", "run/step-2"]
    with raises(ReadError, "access_denied"):
        _ = (Place.from_path("run") / "step-2").names


def test_listed_record_that_is_denied_raises(server):
    average([make_arrays(1)], output="run/mean.safetensors")
    url = f"{server.url}/run/mean.safetensors"
    assert has_valid_provenance(Place(url))
    server.intercept = lambda request: 403 if request.path.endswith(".avg.json") else None
    with raises(ReadError, "access_denied"):
        has_valid_provenance(Place(url))
    Path("run/mean.safetensors.avg.json").unlink()
    assert not has_valid_provenance(Place(url))
