"""The key-value store of an Orbax item: one OCDBT database, or one file for each value."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from averager.errors import FormatError
from averager.storage.files import BytesFile, File, Region
from averager.storage.places import Place

from ..extras import import_extra

OCDBT_MANIFEST = "manifest.ocdbt"
MAX_KEYS = 1_000_000
_MAX_NODE_BYTES = 100_000_000  # Orbax's own limit


def create_incomplete_error(label: str, missing: str) -> FormatError:
    message = f"The Orbax checkpoint {label} is missing {missing}. Copy or save it again."
    return FormatError(message, code="incomplete_checkpoint", path=label)


class DirectoryStore:
    """The files of a directory by their relative paths. Only listed entries are reachable."""

    def __init__(self, directory: Place) -> None:
        self.label = directory.label
        self._entries = {"": directory}

    def get_value(self, key: str) -> Region | None:
        entry, path = self._entries[""], ""
        for name in key.split("/"):
            if name not in entry.names:
                return None
            path += f"/{name}"
            entry = self._entries.get(path) or self._entries.setdefault(path, entry / name)
        return Region.from_file(entry.file)

    @property
    def files(self) -> list[File]:
        """The files that were requested."""
        return [entry.file for entry in self._entries.values() if not entry.is_folder]


class OcdbtStore(DirectoryStore):
    """tensorstore decodes the index. It is given bytes, so that it opens no path or URL itself."""

    def get_value(self, key: str) -> Region | None:
        return self._values.get(key)

    @cached_property
    def _values(self) -> dict[str, Region]:
        root = self._decode_node(self._open_file(OCDBT_MANIFEST), OCDBT_MANIFEST)["versions"][-1]["root"]
        return dict(self._iter_values(root["location"], b"", set())) if "location" in root else {}

    def _iter_values(self, location: str, prefix: bytes, visited: set[str]) -> Iterator[tuple[str, Region]]:
        if location in visited or len(visited) > MAX_KEYS:
            raise ValueError(f"its index has a cycle, or more than {MAX_KEYS:,} entries")
        visited.add(location)
        path, region = self._resolve_location(location)
        location_in_region = f"{location.rsplit(':', 2)[0]}:0:{region.size}"
        for entry in self._decode_node(region, path, location_in_region)["entries"]:
            if "location" in entry:
                yield from self._iter_values(
                    entry["location"], prefix + entry["subtree_common_prefix"], visited
                )
                continue
            key = (prefix + entry["key"]).decode()
            visited.add(key)
            if "inline_value" in entry:
                yield key, Region.from_file(BytesFile(entry["inline_value"], self.label))
            else:
                yield key, self._resolve_location(entry["indirect_value"])[1]

    def _resolve_location(self, location: str) -> tuple[str, Region]:
        _kind, base, relative, offset, size = location.split(":")
        path = unquote(base + relative)
        return path, self._open_file(path).part(int(offset), int(size))

    def _open_file(self, path: str) -> Region:
        if (region := super().get_value(path)) is None:
            raise create_incomplete_error(self.label, f"the file {path!r}")
        return region

    def _decode_node(self, region: Region, path: str, location: str | None = None) -> Any:
        tensorstore = import_extra("tensorstore", "orbax", self.label)
        if region.size > _MAX_NODE_BYTES:
            raise ValueError(f"a node of its index is larger than {_MAX_NODE_BYTES:,} bytes")
        memory = tensorstore.KvStore.open("memory://").result()
        memory[path] = region.read()
        try:
            return tensorstore.ocdbt.dump(memory, location).result()
        except ValueError:
            raise ValueError("its index cannot be decoded") from None
