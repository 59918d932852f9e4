"""The stores' real clients, each with dummy credentials against a server on loopback."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from moto.server import ThreadedMotoServer

from averager import ChangedError, ReadError, average
from averager.storage.places import list_directory, open_file
from averager.storage.remote import objects, stores
from tests.errors import raises
from tests.helpers import RUNS, get_mean_value, get_used_paths, make_arrays, run_command, save_arrays
from tests.servers import serving
from tests.storage.helpers import assert_matches_local, write_large_pair, write_pair


@pytest.fixture(autouse=True)
def reset_clients(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it would ask Google about the bucket
    stores._create_client.cache_clear()


@pytest.fixture(scope="module")
def s3_url():
    store = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    store.start()
    yield f"http://127.0.0.1:{store.get_host_and_port()[1]}"
    store.stop()


def use_s3(monkeypatch, url):
    settings = {"endpoint_url": url, "key": "testing", "secret": "testing"}
    monkeypatch.setitem(fsspec.config.conf, "s3", settings | {"client_kwargs": {"region_name": "eu-west-1"}})


@pytest.fixture
def bucket(s3_url, monkeypatch):
    use_s3(monkeypatch, s3_url)
    filesystem = fsspec.filesystem("s3")
    if not filesystem.exists("models"):
        filesystem.mkdir("models")
    return filesystem


@pytest.mark.parametrize("name", ["timm", "hf_trainer", "dcp", "paddlespeech", "signx", "lightning"])
def test_run_in_bucket_matches_local(name, bucket):
    bucket.put(str(RUNS / name), f"models/{name}", recursive=True)
    assert_matches_local(f"s3://models/{name}", RUNS / name, best=3)


def test_glob_in_bucket_matches_and_detects_changed_object(bucket):
    for file in write_pair():
        bucket.put(file, f"models/pair 50%/x=1/{file}")
    assert isinstance(open_file("s3://models/pair 50%/x=1/a.safetensors"), objects.HttpFile)
    for pattern in ("x=1/*.safetensors", "*/[ab].*", "**/*.safetensors"):
        assert get_mean_value(average(f"s3://models/pair 50%/{pattern}")) == 2
    replacement = str(save_arrays(make_arrays(5), "new.safetensors"))
    with raises(ChangedError, "input_changed", path="s3://models/pair 50%/x=1/a.safetensors"):
        average(
            "s3://models/pair 50%/x=1/*",
            progress=lambda *_: bucket.put(replacement, "models/pair 50%/x=1/a.safetensors"),
        )


def test_bucket_that_rejects_signed_urls_is_read_through_client(server, monkeypatch):
    use_s3(monkeypatch, server.url)
    path = save_arrays(make_arrays(4), "models/a.safetensors")
    server.intercept = lambda request: None if "Authorization" in request.headers else 403
    assert open_file(f"s3://{path}").read(0, 100) == path.read_bytes()[:100]


def test_objects_are_read_from_bucket_that_denies_listing(server, monkeypatch):
    use_s3(monkeypatch, server.url)
    files = [save_arrays(make_arrays(n), f"models/run/step{n}.safetensors") for n in (1, 3)]
    server.intercept = lambda request: None if ".safetensors" in urlsplit(request.path).path else 403
    assert [list_directory(f"s3://{file}") for file in files] == [None, None]
    with raises(ReadError, "access_denied"):
        list_directory("s3://models/run")


def test_generic_store_detects_changed_object():
    store = fsspec.filesystem("memory")
    for file in write_pair():
        store.put(file, f"/run/{file}")
    assert get_used_paths(average("memory:///run/*.safetensors")) == write_pair()
    file = open_file("memory:///run/a.safetensors")
    store.put("b.safetensors", "/run/a.safetensors")
    with pytest.raises(ChangedError):
        file.read(0, 8)
    store.rm("/run", recursive=True)


def serve_gcs(request):
    """Implement the calls of Google's JSON API that reading needs."""
    path = unquote(urlsplit(request.path).path)
    if request.headers["Authorization"] != "Bearer dummy":
        return 403
    if path.startswith("/download/"):
        request.path = path.partition("/o/")[2]
        return None
    if path.rstrip("/").endswith("/o"):
        files = (
            sorted(Path("run").iterdir()) if "prefix=run" in request.path and ".s" not in request.path else []
        )
        items = [{"name": file.as_posix(), "size": file.stat().st_size} for file in files]
        return request.answer(200, json.dumps({"kind": "storage#objects", "items": items}).encode())
    return 404


@pytest.fixture
def gcs(server, monkeypatch):
    from google.oauth2.credentials import Credentials

    for scheme in ("gs", "gcs"):
        settings = {"token": Credentials("dummy"), "project": "dummy", "endpoint_url": server.url}
        monkeypatch.setitem(fsspec.config.conf, scheme, settings)
    for step in (1, 3):
        save_arrays(make_arrays(step), f"run/step{step}.safetensors")
    server.intercept = serve_gcs
    return server


def test_run_in_google_storage_is_averaged(gcs):
    assert get_mean_value(average("gs://models/run")) == 2


@pytest.mark.parametrize("status", [401, 403])
def test_denied_request_to_google_storage_is_not_retried(gcs, status):
    requested = []
    gcs.intercept = lambda request: requested.append(request.path) or status
    with raises(ReadError, "access_denied", reason=f"HTTP {status}"):
        average("gs://models/run")
    assert len(requested) == len(set(requested))


def test_hub_receives_token_and_sends_each_byte_once(server, tmp_path):
    files = write_large_pair()
    listing = [
        {"type": "file", "path": name, "size": os.path.getsize(name), "oid": "a" * 40} for name in files
    ]

    def serve_hub(request):
        path = urlsplit(request.path).path
        if request.headers["Authorization"] != "Bearer hf_dummy":
            return 401
        if path.startswith("/org/model/resolve/main/"):
            return request.answer(302, Location=f"{storage.url}/{path.rpartition('/')[2]}")
        responses = {"/api/models/org/model": {"id": "org/model"}, "/api/models/org/model/tree/main": listing}
        return request.answer(200, json.dumps(responses[path]).encode()) if path in responses else 404

    with serving(tmp_path) as storage:
        server.intercept = serve_hub
        storage.intercept = lambda request: 400 if "Authorization" in request.headers else None
        settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": "hf_dummy", "HF_HUB_DISABLE_TELEMETRY": "1"}
        urls = [f"hf://org/model/{name}" for name in files]
        process = run_command(*urls, "-o", "hub.safetensors", env=settings | {"HOME": str(tmp_path)})
    assert process.returncode == 0, process.stderr
    assert (
        Path("hub.safetensors").read_bytes()
        == Path(average(files, output="local.safetensors").output).read_bytes()
    )
    assert sum(storage.sent) < 1.05 * sum(map(os.path.getsize, files))


@pytest.mark.parametrize("package", ["fsspec", "urllib3"])
def test_missing_remote_extra_raises(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with raises(ReadError, "missing_dependency", package=package):
        average("gs://models/run")
