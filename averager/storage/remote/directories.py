"""Remote directories: a store's listings, a web server's index pages, and globs over either."""

import fnmatch
import glob
from collections.abc import Iterator, Sequence
from contextlib import closing
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from averager.errors import AccessError, ChangedError, ReadError
from averager.storage import paths
from averager.storage.remote import stores, transport
from averager.storage.threads import map_in_threads

_MAX_PAGE_BYTES = 16 << 20
_MAX_GLOB_DEPTH = 32  # links on a server may form a cycle

type Listing = dict[str, bool]


def list_directory(url: str) -> Listing | None:
    """Return the sorted entries, each with whether it is a directory. None if there are none."""
    if paths.is_http(url) and "?" in url:
        return None  # a signature authorises one object
    try:
        entries = _read_index_page(url) if paths.is_http(url) else _list_store(url)
    except ChangedError:
        return None
    names = (name for name in sorted(entries) if name not in ("", ".", "..") and "/" not in name)
    return {name: entries[name] for name in names} or None


def _list_store(url: str) -> Listing:
    try:
        return stores.call_client(url, _list_prefix)
    except AccessError:  # a bucket may permit reading its objects, but not listing them
        if url.endswith("/") or not stores.call_client(url, lambda client, path: client.isfile(path)):
            raise
        return {}


def _list_prefix(filesystem: Any, path: str) -> Listing:
    filesystem.invalidate_cache(path)
    prefix = path.rstrip("/") + "/"
    return {
        entry["name"].removeprefix(prefix).rstrip("/"): entry["type"] == "directory"
        for entry in filesystem.ls(path, detail=True)
        if entry["name"].startswith(prefix) and "?" not in entry["name"]  # it would start a query
    }


class _LinkParser(HTMLParser):
    def __init__(self, page: bytes) -> None:
        super().__init__()
        self.links: list[str] = []
        self.feed(page.decode(errors="replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)


def _read_index_page(url: str) -> Listing:
    address, label = stores.resolve_address(url), paths.format_path(url)
    assert address

    def fetch_page(headers: dict[str, str]) -> tuple[str, bytes]:
        response, final_address = transport.send_get(address, headers)
        with closing(response):
            if response.status not in (200, 206, 416):
                raise transport.StatusError(response)
            is_html = response.headers.get("Content-Type", "").lower().startswith("text/html")
            if response.status != 416 and is_html:
                page = response.read(_MAX_PAGE_BYTES)
                if response.length_remaining and len(page) < _MAX_PAGE_BYTES:
                    raise ConnectionResetError  # a partial page would hide checkpoints
                return final_address.url, page
            transport.discard_response(response)
            return "", b""

    def fetch_listing() -> Listing:
        if not url.endswith("/") and not fetch_page({"Range": "bytes=0-0"})[1]:
            return {}
        page_url, page = fetch_page({})
        entries = _find_children(page_url, _LinkParser(page).links)
        if entries and len(page) >= _MAX_PAGE_BYTES:
            raise ReadError(
                f"The index page of {label} exceeds {_MAX_PAGE_BYTES >> 20} MB. Pass the files' URLs.",
                code="limit_exceeded",
                path=label,
            )
        return entries

    return transport.call_with_retries(label, fetch_listing)


def _find_children(page_url: str, links: Sequence[str]) -> Listing:
    page = urlsplit(page_url)
    directory = page._replace(path=page.path.removesuffix("/index.html").rstrip("/") + "/", query="")
    prefix = unquote(directory.path)
    entries: Listing = {}
    for link in links:
        target = urlsplit(urljoin(directory.geturl(), link))
        path = unquote(target.path)
        if target.netloc == directory.netloc and not target.query and path.startswith(prefix):
            name = path.removeprefix(prefix).rstrip("/")
            entries[name] = entries.get(name, False) or path.endswith("/")
    return entries


def expand_glob(url: str) -> list[str]:
    """Return the sorted URLs that a glob matches."""
    components = url.rstrip("/").split("/")
    start = next(index for index, name in enumerate(components) if index > 2 and glob.has_magic(name))
    patterns = [unquote(name) if paths.is_http(url) else name for name in components[start:]]
    return sorted(set(_iter_matches("/".join(components[:start]), patterns, _MAX_GLOB_DEPTH)))


def _iter_matches(directory: str, patterns: list[str], depth: int) -> Iterator[str]:
    entries = (list_directory(f"{directory}/") if depth else None) or {}
    is_recursive = patterns[0] == "**"
    pattern, *remaining = (patterns[1:] or ["*"]) if is_recursive else patterns
    searches = []
    for name, is_directory in entries.items():
        path = paths.join_path(directory, name)
        if is_recursive and is_directory:
            searches.append((path, patterns))
        if fnmatch.fnmatchcase(name, pattern):
            if not remaining:
                yield path
            elif is_directory:
                searches.append((path, remaining))
    for matches in map_in_threads(
        lambda search: list(_iter_matches(*search, depth - 1)), searches, remote=depth == _MAX_GLOB_DEPTH
    ):
        yield from matches
