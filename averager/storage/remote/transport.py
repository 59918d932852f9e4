"""HTTP requests, bounded retries, and errors and log records without credentials.

urllib3 provides the connection pool, TLS and proxies. Redirects and retries are handled here, because a
redirect's target is reused for later ranges, and a retry also covers a broken body or a store's client.
"""

import base64
import functools
import logging
import os
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from http.client import HTTPResponse
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urljoin, urlsplit

import urllib3

from averager.errors import AccessError, AveragerError, ChangedError, ReadError
from averager.redaction import redact_url
from averager.storage import paths
from averager.storage.files import create_not_found_error

RETRY_DELAY_SECONDS = (0.1, 0.4, 1.5, 4.0)
TIMEOUT_SECONDS = 20.0  # without a byte from the server
_MAX_RETRY_AFTER_SECONDS = 300
_TRANSIENT_STATUSES = {408, 425, 429}  # and every 5xx
_PERMANENT_ERRORS = (PermissionError, ValueError, TypeError, ssl.SSLCertVerificationError)
_MAX_REDIRECTS = 10
_MAX_DRAINED_BYTES = 1 << 12
_MAX_POOLS, _MAX_IDLE_CONNECTIONS = 3, 64  # a pool is for one host
_DEFAULT_HEADERS = {"User-Agent": "averager", "Accept": "*/*", "Accept-Encoding": "identity"}

type Response = urllib3.BaseHTTPResponse

_manager_lock = threading.Lock()  # loading certificates is slow, so only one thread should
_confidential_label: ContextVar[str | None] = ContextVar("averager_confidential_label", default=None)
_create_original_record = logging.getLogRecordFactory()


class Address(NamedTuple):
    """A URL and the headers that authorise it, which are sent only to its own host."""

    url: str
    headers: Mapping[str, str]

    @classmethod
    def from_url(cls, url: str, headers: Mapping[str, str]) -> "Address":
        """Move the user name and password of `url` to a header."""
        url, login = _split_login(url)
        return cls(url, {**headers, **({"Authorization": login} if login else {})})

    def __repr__(self) -> str:
        return "<address>"


class StatusError(Exception):
    """A response with an unexpected status."""

    def __init__(self, response: Response) -> None:
        self.status, self.headers = response.status, response.headers


def send_get(address: Address, headers: Mapping[str, str]) -> tuple[Response, Address]:
    """Follow redirects, and return the final response, with its body unread, and its address."""
    for _ in range(_MAX_REDIRECTS):
        with hide_request_logs(address.url):
            response = _get_manager(address.url).urlopen(
                "GET",
                address.url,
                headers={**_DEFAULT_HEADERS, **address.headers, **headers},
                timeout=TIMEOUT_SECONDS,
                redirect=False,
                retries=False,
                preload_content=False,
                decode_content=False,
            )
        if not (location := response.get_redirect_location()):
            return response, address
        discard_response(response)
        target = urljoin(address.url, location)
        address = Address.from_url(target, address.headers if _is_same_server(address.url, target) else {})
    raise StatusError(response)


def read_body_into(response: Response, buffer: memoryview) -> int:
    """Receive bytes directly into `buffer`. urllib3's `readinto` would copy each of them."""
    body: HTTPResponse = vars(response)["_original_response"]
    count = body.readinto(buffer)
    if body.length == 0:
        response.release_conn()
    return count


def discard_response(response: Response) -> None:
    """Close a response. A short body is read first, so that the connection can be reused."""
    if response.length_remaining is not None and response.length_remaining <= _MAX_DRAINED_BYTES:
        response.drain_conn()
    response.close()


def _is_same_server(url: str, target: str) -> bool:
    """An upgrade to HTTPS counts as the same server."""
    old, new = urlsplit(url), urlsplit(target)
    return old.netloc == new.netloc and new.scheme in (old.scheme, "https")


def _split_login(url: str) -> tuple[str, str | None]:
    """Return `url` without user information, and that information as a Basic authorisation."""
    parts = urlsplit(url)
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    if not parts.username and not parts.password:
        return url, None
    pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return url, f"Basic {base64.b64encode(pair).decode()}"


def _get_manager(url: str) -> urllib3.PoolManager:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("not an HTTP URL")
    proxy = urllib.request.getproxies().get(parts.scheme)
    if proxy and urllib.request.proxy_bypass(parts.netloc):
        proxy = None
    with _manager_lock:
        return _create_manager(parts.scheme, proxy, os.getpid())


@functools.cache
def _create_manager(scheme: str, proxy: str | None, process_id: int) -> urllib3.PoolManager:
    """`process_id` keeps a forked child from using its parent's sockets."""
    options: dict[str, Any] = {"num_pools": _MAX_POOLS, "maxsize": _MAX_IDLE_CONNECTIONS}
    if scheme == "https":
        options["ssl_context"] = ssl.create_default_context()
    if not proxy:
        return urllib3.PoolManager(**options)
    proxy_url, login = _split_login(proxy if "//" in proxy else f"http://{proxy}")
    proxy_headers = {"Proxy-Authorization": login} if login else {}
    return urllib3.ProxyManager(proxy_url, proxy_headers=proxy_headers, **options)


@contextmanager
def hide_request_logs(url: str) -> Iterator[None]:
    """If `url` has credentials, replace the text of the log records that are created in this context.

    urllib3 and fsspec log queries and authorisation headers, in forms that redaction would not match.
    """
    token = _confidential_label.set(paths.format_path(url) if redact_url(url) != url else None)
    try:
        yield
    finally:
        _confidential_label.reset(token)


def _create_log_record(*arguments: Any, **options: Any) -> logging.LogRecord:
    record = _create_original_record(*arguments, **options)
    if label := _confidential_label.get():
        record.msg = "Request for %s; the details are omitted because they may contain credentials"
        record.args, record.exc_info = (label,), None
    return record


logging.setLogRecordFactory(_create_log_record)


def call_with_retries[T](label: str, action: Callable[[], T]) -> T:
    """Call `action`, retry after transient errors, and translate the last one to a `ReadError`."""
    delays = iter(RETRY_DELAY_SECONDS)
    while True:
        try:
            return action()
        except AveragerError:
            raise
        except Exception as client_error:
            error, retry_after = _translate_error(label, client_error), _get_retry_after(client_error)
        # Raised outside the handler, the error does not have the client's, with its URL, as its context.
        delay = None if isinstance(error, AccessError | ChangedError) else next(delays, None)
        if delay is None:
            raise error
        if retry_after > _MAX_RETRY_AFTER_SECONDS:
            raise ReadError(
                f"Cannot read {label}: the server requests a retry after {retry_after:.0f} seconds, but "
                f"averager waits at most {_MAX_RETRY_AFTER_SECONDS}. Run the job again later.",
                code="rate_limited",
                path=label,
            )
        time.sleep(max(delay, retry_after))


def create_timeout_error(label: str) -> ReadError:
    return ReadError(
        f"Cannot read {label}: the request timed out. Check the network.", code="timeout", path=label
    )


def _translate_error(label: str, error: Exception) -> ReadError:
    """Client libraries quote the whole URL in their errors, so only the status or the type is kept."""
    causes = list(_iter_causes(error))
    status = next(filter(None, map(_get_status, causes)), None)
    if status in (404, 410) or (status is None and isinstance(error, FileNotFoundError)):
        return create_not_found_error(label)
    if status is None and any(isinstance(cause, TimeoutError) for cause in causes):
        return create_timeout_error(label)
    if status:
        reason, is_transient = f"HTTP {status}", status in _TRANSIENT_STATUSES or status >= 500
    else:
        root = causes[-1] if isinstance(error, urllib3.exceptions.HTTPError) else error
        reason = type(root).__name__
        is_transient = not isinstance(root, _PERMANENT_ERRORS) and "Credentials" not in reason
    message = f"Cannot read {label}: {reason}. Check the URL and the credentials."
    error_type, code = (ReadError, "read_failed") if is_transient else (AccessError, "access_denied")
    return error_type(message, code=code, path=label, reason=reason)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        wrapped = (argument for argument in error.args if isinstance(argument, BaseException))
        error = error.__cause__ or next(wrapped, None)


def _get_status(error: BaseException) -> int | None:
    if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs, for HTTP 403
        return 403
    response = getattr(error, "response", None)
    status = (
        getattr(error, "status", None)  # StatusError, aiohttp
        or getattr(response, "status_code", None)  # huggingface_hub
        or (isinstance(response, dict) and response.get("ResponseMetadata", {}).get("HTTPStatusCode"))  # S3
        or getattr(error, "code", None)  # gcsfs
    )
    return status if isinstance(status, int) and 200 <= status < 600 else None


def _get_retry_after(error: Exception) -> float:
    """Return the delay that a valid Retry-After header specifies, in seconds, or 0."""
    for cause in _iter_causes(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        with suppress(urllib3.exceptions.InvalidHeader):
            return urllib3.Retry().parse_retry_after(headers.get("Retry-After", ""))
    return 0
