"""Calls to a store's own fsspec client, which lists directories and authorises HTTP requests."""

import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from averager.errors import ReadError
from averager.storage import paths
from averager.storage.remote import transport
from averager.storage.remote.transport import Address
from averager.storage.threads import start_thread

_CLIENT_TIMEOUT_FACTOR = 6  # a client retries and paginates by itself
_SIGNATURE_SECONDS = 3600
_CLIENT_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}
_client_lock = threading.Lock()


def call_client[T](url: str, operation: Callable[[Any, str], T]) -> T:
    """Call `operation` with the fsspec file system of `url` and the path in it, with retries."""
    label = paths.format_path(url)

    def call() -> T:
        with transport.hide_request_logs(url):
            return operation(*_get_client(url))

    def call_with_timeout() -> T:
        future = start_thread(call)
        if not concurrent.futures.wait([future], _CLIENT_TIMEOUT_FACTOR * transport.TIMEOUT_SECONDS).done:
            raise transport.create_timeout_error(label)
        return future.result()

    return transport.call_with_retries(label, call_with_timeout)


def resolve_address(url: str) -> Address | None:
    """Return a freshly authorised HTTP address, or None if only the store's client can read `url`."""
    if paths.is_http(url):
        settings = _get_settings(url)
        headers = settings.get("client_kwargs", {}).get("headers", {}) | settings.get("headers", {})
        return transport.call_with_retries(paths.format_path(url), lambda: Address.from_url(url, headers))
    resolver = _RESOLVERS.get(_get_scheme(url))
    return call_client(url, resolver) if resolver else None


def _resolve_s3(filesystem: Any, path: str) -> Address | None:
    if "proxies" in filesystem.config_kwargs:
        return None
    return Address(filesystem.sign(path, _SIGNATURE_SECONDS), {})


def _resolve_gcs(filesystem: Any, path: str) -> Address | None:
    if "proxy" in filesystem.session_kwargs:
        return None
    headers: dict[str, str] = {}
    filesystem.credentials.apply(headers)
    return Address(filesystem.url(path), headers)


def _resolve_hub(filesystem: Any, path: str) -> Address:
    from huggingface_hub.utils._headers import build_hf_headers

    return Address(filesystem.url(path), build_hf_headers(token=filesystem.token))


_RESOLVERS = {
    "s3": _resolve_s3,
    "s3a": _resolve_s3,
    "gs": _resolve_gcs,
    "gcs": _resolve_gcs,
    "hf": _resolve_hub,
}


def _get_scheme(url: str) -> str:
    return url.partition(":")[0].lower()


def _get_settings(url: str) -> dict[str, Any]:
    """Return the user's fsspec configuration for the scheme of `url`."""
    from fsspec.config import conf

    schemes = ("http", "https") if paths.is_http(url) else (_get_scheme(url),)
    return {key: value for scheme in schemes for key, value in conf.get(scheme, {}).items()}


def _get_client(url: str) -> tuple[Any, str]:
    with _client_lock:
        return _create_client(url, os.getpid())


@functools.lru_cache(maxsize=4096)
def _create_client(url: str, process_id: int) -> tuple[Any, str]:
    """fsspec caches a synchronous client for each thread, and every call here runs on a new one."""
    import fsspec

    scheme, options = _get_scheme(url), {}
    if scheme == "s3":  # by default botocore signs URLs with version 2, which newer buckets reject
        options["config_kwargs"] = {"signature_version": "s3v4"} | _get_settings(url).get("config_kwargs", {})
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError):
        label, package = paths.format_path(url), _CLIENT_PACKAGES.get(scheme)
        remedy = f"Run: pip install {package}" if package else "Check the scheme, or install its client."
        raise ReadError(
            f"Cannot read {label}: no fsspec client for {scheme}:// is available. {remedy}",
            code="missing_dependency",
            path=label,
            package=package,
        ) from None
    return filesystem, path
