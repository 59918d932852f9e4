"""String operations that apply alike to local paths and URLs."""

import itertools
import os
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

from averager.redaction import redact_url

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def is_http(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def escape_unprintable(text: str) -> str:
    """Escape the characters that could move a terminal's cursor or break a line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_path(path: str) -> str:
    """Return `path` for a message, without credentials or control characters."""
    return escape_unprintable(redact_url(path))


def normalize_path(path: str) -> str:
    """Like `os.path.normpath`, except that `link/..` is the parent of the symlink's target."""
    normalized = os.path.normpath(path)
    if os.pardir not in path or os.path.realpath(normalized) == os.path.realpath(path):
        return normalized
    components = path.replace(os.sep, "/").split("/")
    end = len(components) - components[::-1].index(os.pardir)
    return os.path.normpath(os.path.join(os.path.realpath("/".join(components[:end])), *components[end:]))


def make_absolute(path: str) -> str:
    """Like `os.path.abspath`, except that `link/..` is the parent of the symlink's target."""
    return os.path.abspath(normalize_path(path) if os.pardir in path else path)


def is_recovery_directory(path: str) -> bool:
    """Return whether `path` is the `lost+found` of a mount, which only root may list."""
    parent, name = os.path.split(path.rstrip("/"))
    return name == "lost+found" and os.path.ismount(os.path.realpath(parent))


def get_name(path: str) -> str:
    if is_url(path):
        return _unquote_component(path, redact_url(path).rstrip("/").rpartition("/")[2])
    return os.path.basename(make_absolute(path))


def get_parent(path: str) -> str:
    return os.path.dirname(path.partition("?")[0].rstrip("/") if is_url(path) else make_absolute(path))


def join_path(directory: str, relative_path: str) -> str:
    if not is_url(directory):
        return os.path.join(directory, relative_path)
    base, separator, query = directory.partition("?")
    quoted_path = quote(relative_path) if is_http(directory) else relative_path
    return f"{base.rstrip('/')}/{quoted_path}{separator}{query}"


def find_common_parent(paths: Sequence[str]) -> str:
    """Return the deepest directory that contains all `paths`, or "" if there is none."""
    levels = zip(*(_canonicalize_path(path).split("/")[:-1] for path in paths), strict=False)
    shared = [names[0] for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels)]
    if len(shared) < 3 and any(map(is_url, paths)):  # different hosts
        return ""
    return "/" if shared == [""] else "/".join(shared)


def make_relative(path: str, root: str) -> str:
    """Return `path` as it is recorded: relative to `root`, with forward slashes and no credentials."""
    if not root:
        return _canonicalize_path(path)
    if not is_url(root) and not is_url(path):
        return os.path.relpath(make_absolute(path), make_absolute(root)).replace(os.sep, "/")
    return _unquote_component(path, _canonicalize_path(path).removeprefix(f"{_canonicalize_path(root)}/"))


def _canonicalize_path(path: str) -> str:
    return redact_url(path).rstrip("/") if is_url(path) else make_absolute(path).replace(os.sep, "/")


def _unquote_component(url: str, component: str) -> str:
    """Only HTTP URLs are percent-encoded."""
    return unquote(component) if is_http(url) else component
