"""Inputs on a web server."""

import email.utils
import itertools
import logging
import os
import pickle
import re
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import traceback
import types
from pathlib import Path
from urllib.parse import quote

import fsspec
import numpy as np
import pytest

from averager import AveragerError, ChangedError, OptionError, ReadError, average, plan
from averager.engine import job, runners
from averager.storage.places import list_directory, open_file
from averager.storage.remote import transport
from tests.errors import raises
from tests.helpers import RUNS, get_mean_value, get_used_paths, make_arrays, save_arrays
from tests.servers import Proxy, serving
from tests.storage.helpers import assert_matches_local, write_large_pair, write_pair


def get_urls(server, files):
    return [f"{server.url}/{file}" for file in files]


def is_long(request):
    return len(request.span or ()) > 100_000


@pytest.mark.parametrize("name", ["timm", "hf_trainer", "lightning"])
def test_run_behind_index_pages_matches_local(name, server):
    shutil.copytree(RUNS / name, "run")
    assert_matches_local(f"{server.url}/run", RUNS / name, best=3)


@pytest.mark.parametrize("prefix", ["", "./", "/my%20run/", "../my run/", "{url}/my%20run/"])
def test_index_page_links_are_resolved_and_unquoted(prefix, server):
    names = [save_arrays(make_arrays(n), f"my run/epoch={n} 5%.safetensors").name for n in (9, 10, 11)]
    links = [prefix.format(url=server.url) + quote(name) for name in names] + [
        "../",
        "?C=N",
        "/other.pt",
        "#top",
    ]
    page = "".join(f'<A class=x HREF="{link}">file</A>' for link in links).encode()
    server.intercept = lambda r: r.path.endswith("/") and r.answer(200, page, Content_Type="text/html")
    for source in ("my%20run/", "my run/*.safetensors", "my%20run/epoch%3D1*"):
        planned = plan(f"{server.url}/{source}", last=2)
        assert (get_used_paths(planned), [entry.epoch for entry in planned.used]) == (names[1:], [10, 11])


def test_urls_that_differ_only_in_query_are_distinct(server):
    for number in (1, 2, 6):
        save_arrays(make_arrays(number), str(number))
    server.intercept = lambda request: setattr(request, "path", request.path[-1])
    sources = [f"{server.url}/download?id={number}" for number in (1, 2, 6)]
    assert get_mean_value(average(sources)) == 3
    assert get_mean_value(average(sources, last=2)) == 4
    scores = dict(zip(sources, [2, 1, 3], strict=True))
    assert get_mean_value(average(sources, best=1, scores=scores, mode="min")) == 2


def test_adjacent_reads_share_one_request(server, monkeypatch):
    monkeypatch.setattr(job, "BUFFER_BYTES", 200_000)
    files = write_large_pair()
    assert_matches_local(get_urls(server, files), files, threads=1)
    assert sum(server.sent) < 1.02 * sum(map(os.path.getsize, files))
    assert sum(size > 20_000 for size in server.sent) <= 6


def test_inputs_beyond_connection_limit_are_read_once(server, monkeypatch):
    monkeypatch.setattr(runners, "_MAX_CONNECTIONS", 1)
    files = write_large_pair()
    assert_matches_local(get_urls(server, files), files, threads=1)
    assert sum(server.sent) < 1.02 * sum(map(os.path.getsize, files))


def test_broken_connection_resumes_at_last_byte(server):
    files, server.max_response_bytes = write_large_pair(), 300_001
    assert_matches_local(get_urls(server, files), files)
    assert sum(server.sent) < 1.02 * sum(map(os.path.getsize, files))


def test_transient_errors_are_retried_a_bounded_number_of_times(server):
    sources, seen, requests = get_urls(server, write_large_pair()), set(), itertools.count()

    def fail_first_attempt(request):
        key = request.path, request.span
        return None if key in seen else seen.add(key) or 503

    server.intercept = fail_first_attempt
    assert_matches_local(sources, write_large_pair())
    server.intercept = lambda request: next(requests) * 0 + 503
    with raises(ReadError, "read_failed", reason="HTTP 503"):
        average(sources[0])
    assert next(requests) == 4


def test_server_without_ranges_raises(server):
    server.ranges = False
    with raises(ReadError, "unsupported_server"):
        average(get_urls(server, write_large_pair()))


def test_empty_file_has_size_zero(server):
    Path("empty").touch()
    assert open_file(f"{server.url}/empty").size == 0


@pytest.mark.parametrize("tags", [True, False])
def test_object_that_changes_during_job_raises(tags, server):
    sources, server.tags = get_urls(server, write_large_pair()), tags
    with raises(ChangedError, "input_changed", path=f"{server.url}/a.safetensors"):
        average(sources, output="mean.pt", progress=lambda *_: shutil.copy("b.safetensors", "a.safetensors"))
    assert not Path("mean.pt").exists()


def test_range_from_another_version_raises(server):
    """A stale mirror behind the same address serves one range; the version checks before and after pass."""
    source = get_urls(server, write_large_pair())[0]
    os.utime("b.safetensors", (1, 1))
    server.intercept = lambda request: is_long(request) and setattr(request, "path", "b.safetensors")
    with raises(ChangedError, "input_changed", path=f"{server.url}/a.safetensors"):
        average([source])


@pytest.fixture
def stall_event(server):
    """An event that is set once the server stalls a request for weights."""
    reached, released = threading.Event(), threading.Event()
    server.intercept = lambda request: is_long(request) and (reached.set() or released.wait())
    yield reached
    released.set()


def test_stalled_request_times_out(server, stall_event, monkeypatch):
    monkeypatch.setattr(transport, "TIMEOUT_SECONDS", 0.3)
    with raises(ReadError, "timeout"):
        average(get_urls(server, write_large_pair()))
    assert stall_event.is_set()


def test_ctrl_c_ends_stalled_command(server, stall_event):
    files = write_large_pair()
    code = """import signal, averager.engine.job
signal.signal(signal.SIGINT, signal.default_int_handler)
averager.engine.job.BUFFER_BYTES = 4 << 20
import averager.__main__"""
    with subprocess.Popen([sys.executable, "-c", code, *get_urls(server, files), "-o", "mean.pt"]) as process:
        try:
            assert stall_event.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(5) == 130
        finally:
            process.kill()
    assert sorted(os.listdir()) == files


def test_credentials_are_sent_but_never_shown(server, caplog, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 1, "retry_wait": 0})
    caplog.set_level(logging.DEBUG)
    base = server.url.replace("//", "//user:SECRET@")
    sources = [f"{base}/{file}?signature=SECRET%2F" for file in write_pair()]

    def is_authorised(request):
        has_login = request.headers["Authorization"] == "Basic dXNlcjpTRUNSRVQ="
        return has_login and request.path.endswith("?signature=SECRET%2F")

    server.intercept = lambda request: None if is_authorised(request) else 403
    result = average(sources, output="mean.pt")
    assert get_mean_value(result) == 2
    texts = [Path("mean.pt.avg.json").read_text(), repr(result.plan)]
    for status in (403, 404, 500):
        server.intercept = lambda request, status=status: status
        with pytest.raises(ReadError) as caught:
            average(sources)
        texts += [*traceback.format_exception(caught.value), repr(caught.value.details)]
    for form in (" {}", "{}\n", "simplecache::{}", "zip://a.pt::{}", "'{}'", "<{}>", Path):
        with pytest.raises(AveragerError) as caught:
            average([Path(source) if form is Path else form.format(source) for source in sources])
        texts += traceback.format_exception(caught.value)
    assert {"urllib3.connectionpool", "fsspec.http"} <= {record.name for record in caplog.records}
    assert not re.search("SECRET|dXNlcjpTRUNSRVQ", "".join([*texts, caplog.text]))
    logging.getLogger("application").warning("outside %s", "a request")
    assert caplog.messages[-1] == "outside a request"


@pytest.fixture
def delays(monkeypatch):
    """The delays between attempts, which are recorded instead of being waited for."""
    recorded = []
    monkeypatch.setattr(transport, "time", types.SimpleNamespace(sleep=recorded.append))
    return recorded


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("header, expected", [("8", 8), ("date", 60), ("soon", 0), ("-1", 0)])
def test_retry_after_sets_delay(status, header, expected, server, delays):
    header = email.utils.formatdate(time.time() + 60, usegmt=True) if header == "date" else header
    server.intercept = lambda request: not delays and request.answer(status, Retry_After=header)
    assert get_mean_value(average(get_urls(server, write_pair()[:1]))) == 1
    assert delays == [pytest.approx(expected, abs=expected / 10)]


def test_retry_after_applies_to_prefetched_range(server, delays):
    server.intercept = lambda r: is_long(r) and not delays and r.answer(429, Retry_After=8)
    files = write_large_pair()[:1]
    assert_matches_local(get_urls(server, files), files, threads=1)
    assert delays == [8]


def test_excessive_retry_after_raises_without_waiting(server, delays):
    server.intercept = lambda request: request.answer(429, Retry_After=3600)
    with raises(ReadError, "rate_limited"):
        average(get_urls(server, write_pair()))
    assert not delays


def test_truncated_index_page_is_not_a_shorter_listing(server):
    def send_half_page(request):
        request.close_connection = True
        return request.answer(200, b'<a href="a.pt">', Content_Type="text/html", Content_Length=30)

    server.intercept = send_half_page
    with raises(ReadError, "read_failed"):
        list_directory(f"{server.url}/run/")


def test_requests_reuse_one_connection(server):
    ports = set()
    server.intercept = lambda request: ports.add(request.client_address[1])
    file = open_file(get_urls(server, write_large_pair())[0])
    for offset in range(5000, 50_000, 5000):
        assert file.read(offset, 100) == Path("a.safetensors").read_bytes()[offset : offset + 100]
    assert len(ports) == 1


def test_pickled_file_omits_credentials(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Token": "SECRET"}})
    server.intercept = lambda request: None if request.headers["X-Token"] == "SECRET" else 401
    sent = pickle.dumps(open_file(get_urls(server, write_large_pair())[0]))
    assert b"SECRET" not in sent
    assert pickle.loads(sent).read(5000, 10) == Path("a.safetensors").read_bytes()[5000:5010]


def test_redirect_is_cached_until_expiry_and_drops_headers(server, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Token": "dummy"}})
    with serving(tmp_path) as storage:
        signature = "?first"

        def redirect(request):
            if request.headers["X-Token"] != "dummy":
                return 401
            return request.answer(302, Location=storage.url + request.path + signature)

        server.intercept = redirect
        storage.intercept = lambda r: (
            None if r.path.endswith(signature) and "X-Token" not in r.headers else 403
        )
        file = open_file(get_urls(server, write_large_pair())[0])
        expected = Path("a.safetensors").read_bytes()[5000:6000]
        signature = "?second"
        assert file.read(5000, 1000) == expected
        server.intercept = lambda request: 500
        assert file.read(5000, 1000) == expected


@pytest.mark.parametrize("target", ["/loop", "file:///a.safetensors"])
def test_invalid_redirect_raises(target, server):
    server.intercept = lambda request: request.answer(302, Location=target)
    with raises(ReadError, "access_denied"):
        average(get_urls(server, write_pair()))


@pytest.fixture
def tls_server(tmp_path):
    """A server whose certificate is in `own.pem`."""
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout own.key -out own.pem -addext"
    subprocess.run(
        ["openssl", *request.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("own.pem", "own.key")
    transport._create_manager.cache_clear()
    with serving(tmp_path, tls=context) as server:
        yield server
    transport._create_manager.cache_clear()


def test_unknown_certificate_raises(tls_server):
    with raises(ReadError, "access_denied", reason="SSLCertVerificationError"):
        average(get_urls(tls_server, write_pair()))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_variables_are_honoured(scheme, server, tls_server, tmp_path, monkeypatch):
    origin, files = tls_server if scheme == "https" else server, write_large_pair()
    monkeypatch.setenv("SSL_CERT_FILE", "own.pem")
    with serving(tmp_path, Proxy) as proxy:
        proxy.target = origin.server_port
        monkeypatch.setenv(f"{scheme}_proxy", proxy.url.replace("//", "//user:word@"))
        monkeypatch.setenv("no_proxy", "")
        assert_matches_local(get_urls(origin, files), files)
        assert set(proxy.sent) == {"Basic dXNlcjp3b3Jk"}
        proxy.sent.clear()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert average(get_urls(origin, files)) and not proxy.sent


def test_url_as_output_raises():
    with pytest.raises(OptionError):
        average([make_arrays(1)], output="s3://models/mean.pt")


def test_inputs_are_opened_and_sampled_concurrently():
    for n in range(3):
        save_arrays({"w": np.full((100, 100), n + 1.0)}, f"step{n}.safetensors")
    barrier, arrivals = threading.Barrier(3), []

    def wait_for_other_requests(request):
        if request.path.endswith(".safetensors"):
            arrivals.append(barrier.wait(5))

    with serving(".") as server:
        server.intercept = wait_for_other_requests
        assert len(plan([f"{server.url}/step{n}.safetensors" for n in range(3)]).used) == 3
    assert len(arrivals) >= 9 and not barrier.broken
