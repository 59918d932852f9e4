"""The result of a scan: the files, directories and mappings that may be checkpoints."""

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from averager.discovery.file_names import ParsedName, is_generic_name, is_single_checkpoint_name
from averager.errors import FormatError
from averager.formats import registry
from averager.formats.protocol import Document, Format
from averager.records import RECORD_SUFFIX, Note, SkippedEntry
from averager.storage import paths
from averager.storage.places import Place
from averager.storage.text import read_json, read_yaml

_IGNORED_DIRECTORIES = {"__pycache__", "wandb", "node_modules", "site-packages"}
_UNPARSED = ParsedName()


class DiscoveryOptions(NamedTuple):
    pattern: str | None = None
    name_regex: str | None = None
    backend: Format | None = None
    key: str | None = None


def read_data_file(path: str) -> Any:
    """Read a JSON, YAML or pickle file as inert data."""
    place = Place(path)
    name = place.name.lower()
    if name.endswith(".json"):
        return read_json(place.file)
    return read_yaml(place.file) if name.endswith((".yaml", ".yml")) else registry.load_document(place).tree


class Directory:
    """A directory whose listing and data files are each read once. `notes` collects read failures."""

    def __init__(self, path: str, notes: list[Note], names: dict[str, bool] | None = None) -> None:
        self.path, self.notes, self._names = path, notes, names
        self.is_listable = True  # known once `names` has been read
        self.parent: Directory | None = None  # set if it was reached from its parent
        self._cache: dict[Any, Any] = {}
        self._children: dict[str, Directory] = {}

    @property
    def names(self) -> dict[str, bool]:
        """Each entry, with whether it is a directory."""
        if self._names is None:
            listed = Place.from_directory(self.path)
            self._names, self.is_listable = (
                dict(listed.names) if listed.is_listable else {},
                listed.is_listable,
            )
        return self._names

    @property
    def place(self) -> Place:
        return Place(self.path, self.names)

    def __truediv__(self, relative_path: str) -> "Directory":
        name, _, rest = relative_path.partition("/")
        if not name:
            return self
        if name not in self._children:
            self._children[name] = Directory(paths.join_path(self.path, name), self.notes)
            self._children[name].parent = self
        return self._children[name] / rest

    def list_subdirectories(self) -> list[str]:
        """Return the visible subdirectories, without links to this directory or to its ancestors."""
        names = (name for name, is_directory in self.names.items() if is_directory and name[0] != ".")
        return [name for name in names if name not in _IGNORED_DIRECTORIES and not self._is_cycle(name)]

    def _is_cycle(self, name: str) -> bool:
        path = paths.join_path(self.path, name)
        if not os.path.islink(path):
            return False
        return (os.path.realpath(self.path) + os.sep).startswith(os.path.realpath(path) + os.sep)

    def read(self, name: str, reader: Callable[[str], Any] = read_data_file) -> Any:
        """Return the data in a file, or None if it is missing or (with a note) corrupt."""
        if self.names.get(name) is not False:
            return None
        if name not in self._cache:
            try:
                self._cache[name] = reader(paths.join_path(self.path, name))
            except FormatError as error:
                self._cache[name] = None
                self.notes.append(Note(f"ignored {error.message}", "unread"))
        return self._cache[name]

    def get_cached[T](self, function: Callable[["Directory"], T]) -> T:
        """Return `function(self)`, which is computed once for all checkpoints in this directory."""
        if function not in self._cache:
            self._cache[function] = function(self)
        result: T = self._cache[function]
        return result

    def clear_cache(self) -> None:
        self._cache.clear()


@dataclass(frozen=True, eq=False, repr=False)
class Candidate:
    """A file, directory or mapping that may be a checkpoint."""

    path: str  # "" for a mapping
    name: str  # relative to the root of the scan
    directory: Directory | None = None  # the one that contains it, or that it is
    is_directory: bool = False
    owns_directory: bool = False  # every sidecar file in `directory` describes this checkpoint
    parsed: ParsedName = _UNPARSED
    document: Document | None = None  # of a mapping

    @property
    def place(self) -> Place:
        return Place(self.path, self.directory.names if self.is_directory and self.directory else None)

    @property
    def file_name(self) -> str:
        return paths.get_name(self.path) if self.path else ""

    @property
    def label(self) -> str:
        return paths.format_path(self.path) if self.path else self.name

    @property
    def has_record(self) -> bool:
        """Whether it has the record or the manifest of an average, which may be stale."""
        name = registry.MANIFEST_NAME if self.is_directory else self.file_name + RECORD_SUFFIX
        return self.directory is not None and name in self.directory.names

    def to_skipped_entry(self, reason: Note) -> SkippedEntry:
        return SkippedEntry(self.name, None, str(reason), reason.kind)

    def __repr__(self) -> str:
        return paths.escape_unprintable(self.name)


class Scan(NamedTuple):
    root: str
    # Only a list has an order of its own. A run that was resumed in other directories counts as a glob.
    kind: Literal["directory", "glob", "list"]
    candidates: Sequence[Candidate]
    skipped: Sequence[SkippedEntry] = ()
    root_directory: Directory | None = None  # None if the candidates have no common parent
    accepts_pattern: bool = False  # the source is one directory

    @property
    def label(self) -> str:
        return paths.format_path(self.root) or "the inputs"


def list_ancestors(scan: Scan, candidates: Sequence[Candidate]) -> list[Directory]:
    """Return the directories that contain the candidates, up to the run's own, nearest first."""
    if scan.root_directory is None:
        return []
    relative_paths = {""}
    for candidate in candidates:
        is_sole_file = candidate.owns_directory and not candidate.is_directory
        parts = candidate.name.split("/")[: -2 if is_sole_file else -1]
        relative_paths.update("/".join(parts[: end + 1]) for end in range(len(parts)))
    in_order = sorted(relative_paths, key=lambda path: (not path, -path.count("/"), path))
    ancestors = [scan.root_directory / path for path in in_order]
    name = paths.get_name(scan.root)
    if is_generic_name(name) and not is_single_checkpoint_name(name):  # such as RUN/checkpoints
        ancestors.append(Directory(paths.get_parent(scan.root.rstrip("/")), scan.root_directory.notes))
    return ancestors


def matches_pattern(name: str, pattern: str | None) -> bool:
    """Return whether `pattern` matches a relative path, a directory above it, or its last component.

    `{a,b}` matches either alternative. A pattern that starts with `./` must match the whole path.
    """
    if pattern is None:
        return True
    globs = [pattern]
    if braces := re.fullmatch(r"([^{}]*)\{([^{}]*)\}([^{}]*)", pattern):
        globs += (braces[1] + alternative + braces[3] for alternative in braces[2].split(","))
    parts = name.split("/")
    if pattern.startswith("./"):
        return any(g.count("/") == len(parts) and fnmatch.fnmatchcase(f"./{name}", g) for g in globs)
    forms = [parts[-1], *("/".join(parts[: end + 1]) for end in range(len(parts)))]
    variants = {variant for glob in globs for variant in (glob.strip("/"), glob.replace("**/", ""))}
    return any(fnmatch.fnmatchcase(form, glob) for form in forms for glob in variants)
