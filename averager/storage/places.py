"""`Place`, the one path type, and the operations that work alike on local paths and URLs.

An entry that cannot be read is never reported as absent: absence is None, and anything else raises.
"""

import glob
import os
from collections.abc import Mapping
from functools import cached_property

from averager.errors import AccessError, ChangedError, ReadError
from averager.redaction import redact_url
from averager.storage import paths
from averager.storage.files import File, LocalFile, Region, create_read_error

_HEAD_BYTES = 512  # the first header of a tar archive


class Place:
    """A file or a directory, on a disk, behind a URL or in an archive.

    Nothing is opened or listed before its first use, and then only once.

    Args:
        path: A local path or a URL.
        names: The listing, if `path` is a directory. Without it, `path` is a file.

    Attributes:
        path: May contain credentials, and may name an archive member. Print `label`, and read `file`.
        is_folder: Whether this is a directory.

    Example:
        >>> from pathlib import Path
        >>> from averager.formats import Place
        >>> Path("step-1").mkdir()
        >>> _ = Path("step-1/weights.raw").write_bytes(b"RAW1")
        >>> directory = Place.from_path("step-1")
        >>> directory.names, (directory / "weights.raw").head, directory.find("config.json")
        ({'weights.raw': False}, b'RAW1', None)
    """

    def __init__(self, path: str, names: Mapping[str, bool] | None = None) -> None:
        self.path, self.is_folder = path, names is not None
        self._listing: Mapping[str, bool] | ReadError | None = names or {}  # None until it is requested
        self._is_complete = True
        self._subdirectories: dict[str, Place] = {}

    @staticmethod
    def from_path(path: str) -> "Place":
        """Return the file or the directory at `path`, whichever it is."""
        return Place(path, list_directory(path))

    @staticmethod
    def from_directory(path: str) -> "Place":
        """Return the directory at `path`, without listing it yet."""
        directory = Place(path, {})
        directory._listing = None
        return directory

    def _load_listing(self) -> Mapping[str, bool] | ReadError:
        if self._listing is None:
            try:
                listing = list_directory(self.path.rstrip("/") + "/")
            except AccessError as error:
                self._is_complete, self._listing = False, error
            else:
                # A web server may have files in a directory, but no index page for it.
                self._is_complete = listing is not None or not paths.is_http(self.path)
                self._listing = listing or {}
        return self._listing

    @property
    def names(self) -> Mapping[str, bool]:
        """The sorted entries of a directory, each with whether it is a directory. Empty for a file.

        Raises:
            ReadError: If the directory cannot be listed.
        """
        listing = self._load_listing()
        if isinstance(listing, ReadError):
            raise listing
        return listing

    @property
    def is_listable(self) -> bool:
        """False if listing is denied, or a web server has no index page. `find` may still succeed."""
        self._load_listing()
        return self._is_complete

    @property
    def name(self) -> str:
        """The last component of the path."""
        return paths.get_name(self.path)

    @property
    def label(self) -> str:
        """The path without credentials or control characters, for messages and records."""
        return paths.format_path(self.path)

    @cached_property
    def file(self) -> File:
        """The opened file. Raises `ChangedError` if it does not exist, and otherwise `ReadError`."""
        return open_file(self.path)

    @cached_property
    def region(self) -> Region:
        """The whole file, with its CRC if an archive stores one. Tensors in it are checked against that."""
        return Region.from_file(self.file)

    @cached_property
    def head(self) -> bytes:
        """The first 512 bytes of a file. Empty for a directory."""
        return b"" if self.is_folder else self.file.read(0, min(_HEAD_BYTES, self.file.size))

    @cached_property
    def parent(self) -> "Place":
        """The directory that contains this entry."""
        return Place.from_directory(paths.get_parent(self.path))

    def find(self, name: str) -> "Place | None":
        """Return the entry `name` of this directory, or None if it certainly does not exist.

        If the directory is not listable, the file is requested directly.

        Raises:
            ReadError: If it is unknown whether the entry exists, as after HTTP 403.
        """
        if self.is_listable:
            return self / name if name in self.names else None
        entry = self / name
        try:
            _ = entry.file
        except ChangedError:
            return None
        return entry

    def __truediv__(self, name: str) -> "Place":
        """Return the entry `name`, which need not exist. Subdirectories are cached with their listings."""
        path = paths.join_path(self.path, name)
        if self.is_listable and self.names.get(name):
            entry = self._subdirectories.setdefault(name, Place.from_directory(path))
        else:
            entry = Place(path)
        if "/" not in name:
            entry.parent = self
        return entry

    def __repr__(self) -> str:
        return f"<{self.label}>"


def is_safe_relative_path(path: str) -> bool:
    """Return whether a relative path stays inside its directory on every operating system."""
    components = path.replace("\\", "/").split("/")
    return not {"", ".", ".."} & set(components) and "\0" not in path and path[1:2] != ":"


def _require_remote_extra(url: str) -> None:
    try:
        import fsspec  # noqa: F401
        import urllib3  # noqa: F401
    except ImportError as error:
        label = paths.format_path(url)
        raise ReadError(
            f"Reading {label} requires {error.name}. Run: pip install 'checkpoint-averager[remote]'",
            code="missing_dependency",
            path=label,
            package=error.name,
        ) from None


def open_file(path: str) -> File:
    if paths.is_url(path):
        _require_remote_extra(path)
        from averager.storage.remote.objects import open_url

        return open_url(path)
    return LocalFile(path)


def list_directory(path: str) -> dict[str, bool] | None:
    """Return the sorted entries, each with whether it is a directory. None if `path` is no directory."""
    if paths.is_url(path):
        _require_remote_extra(path)
        from averager.storage.remote import directories

        return directories.list_directory(path)
    try:
        with os.scandir(path) as entries:
            listing = dict(sorted((entry.name, _is_directory(entry)) for entry in entries))
    except (NotADirectoryError, FileNotFoundError):
        return None
    except OSError as error:
        raise create_read_error(paths.format_path(path), error) from None
    if "lost+found" in listing and paths.is_recovery_directory(os.path.join(path, "lost+found")):
        del listing["lost+found"]
    return listing


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # an unreadable symlink, which raises when it is opened as a file
        return False


def expand_glob(path: str) -> list[str] | None:
    """Return the sorted matches of a glob. None if `path` is no glob; an existing path never is."""
    if paths.is_url(path):
        _require_remote_extra(path)
        from averager.storage.remote import directories

        if not any(map(glob.has_magic, redact_url(path).split("/")[3:])):
            return None
        return directories.expand_glob(path.partition("?")[0] if paths.is_http(path) else path)
    if os.path.lexists(path):
        return None
    if "://" in path:
        label = paths.format_path(path)
        raise ReadError(
            f"Invalid URL {label!r}: remove the characters before the scheme.", code="invalid_url", path=label
        )
    if not glob.has_magic(path):
        return None
    _check_searched_directories(path)
    return sorted(glob.glob(path, recursive=True))


def _check_searched_directories(pattern: str) -> None:
    """Raise if a directory that `pattern` searches is unreadable. `glob` would skip its checkpoints."""
    while glob.has_magic(pattern):
        parent, name = os.path.split(pattern)
        searched = pattern if name == "**" else parent or os.curdir
        mode = os.X_OK | os.R_OK if glob.has_magic(name) else os.X_OK
        for directory in glob.iglob(os.path.join(searched, ""), recursive=True):
            if not os.access(directory, mode) and not paths.is_recovery_directory(directory):
                raise create_read_error(paths.format_path(directory), PermissionError("Permission denied"))
        pattern = parent
