"""Determines whether a file or a directory is still the average that was written there.

A trainer may have overwritten it, so a record or a manifest is valid only while its fingerprints match.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

from zlib_ng.zlib_ng import crc32

from averager.errors import AccessError, ChangedError, FormatError
from averager.formats import registry
from averager.records import RECORD_SUFFIX
from averager.storage.files import File, ReadBatch, Region
from averager.storage.places import Place
from averager.storage.text import read_json

_SAMPLE_COUNT, _SAMPLE_BYTES = 32, 4096
_MTIME_TOLERANCE_SECONDS = 2  # a copy may have written the two files in either order


def compute_fingerprint(file: File) -> str:
    """Return the size and a CRC of evenly spaced samples. The cost is independent of the size."""
    size = min(_SAMPLE_BYTES, file.size)
    offsets = sorted({(file.size - size) * index // (_SAMPLE_COUNT - 1) for index in range(_SAMPLE_COUNT)})
    data, batch = memoryview(bytearray(size * len(offsets))), ReadBatch()
    for index, offset in enumerate(offsets if size else ()):
        batch.add(Region.from_file(file), offset, data[index * size : (index + 1) * size])
    batch.flush()
    return f"{file.size}-{crc32(data):08x}"


def iter_files(directory: Place, prefix: str = "") -> Iterator[tuple[str, Place]]:
    """Yield every file below `directory` except the manifest, with its relative path."""
    for name, is_directory in directory.names.items():
        if is_directory:
            yield from iter_files(directory / name, f"{prefix}{name}/")
        elif prefix + name != registry.MANIFEST_NAME:
            yield prefix + name, directory / name


def build_manifest(directory: Place) -> str:
    return json.dumps({name: compute_fingerprint(entry.file) for name, entry in iter_files(directory)})


def has_valid_provenance(checkpoint: Place) -> bool:
    """Return whether a record or a manifest shows that these exact weights are an average.

    Raises:
        ReadError: If the record or the manifest exists, but cannot be read.
    """
    try:
        if checkpoint.is_folder:
            has_manifest = registry.MANIFEST_NAME in checkpoint.names
            return has_manifest and not any(map(registry.may_contain_weights, _list_modified(checkpoint)))
        record = _find_record(checkpoint)
        fields = record and read_json(record.file)
        if record is None or not isinstance(fields, dict):
            return False
        return _matches_fingerprint(checkpoint, fields.get("fingerprint"), record)
    except (FormatError, ChangedError):
        return False


def _find_record(checkpoint: Place) -> Place | None:
    record = Place(checkpoint.path + RECORD_SUFFIX)
    try:
        _ = record.file
    except AccessError:  # also the response to a missing object, if listing is not permitted
        if checkpoint.parent.is_listable and checkpoint.name + RECORD_SUFFIX in checkpoint.parent.names:
            raise
        return None
    return record


def is_unmodified_output(directory: Place) -> bool:
    """Return whether every file in `directory` is as averager wrote it, so that replacing it is safe."""
    try:
        manifest = _read_manifest(directory) if registry.MANIFEST_NAME in directory.names else {}
        has_extra_files = any(name not in manifest for name, _ in iter_files(directory))
        return not has_extra_files and not (manifest and _list_modified(directory))
    except (FormatError, ChangedError):
        return False


def _read_manifest(directory: Place) -> dict[str, Any]:
    """Return each file's fingerprint. Release 0.1.0 stored only the names."""
    manifest = read_json((directory / registry.MANIFEST_NAME).file)
    if isinstance(manifest, list):
        return dict.fromkeys(map(str, manifest))
    return manifest if isinstance(manifest, dict) else {}


def _list_modified(directory: Place) -> list[str]:
    fingerprints, manifest = _read_manifest(directory), directory / registry.MANIFEST_NAME
    return [
        name
        for name, entry in iter_files(directory)
        if name in fingerprints and not _matches_fingerprint(entry, fingerprints[name], manifest)
    ]


def _matches_fingerprint(entry: Place, fingerprint: Any, record: Place) -> bool:
    if fingerprint is not None:
        return bool(fingerprint == compute_fingerprint(entry.file))
    # Release 0.1.0 stored no fingerprint. A file that is newer than its record has been overwritten.
    if not os.path.exists(entry.path):  # behind a URL, the time is that of the upload
        return True
    return os.path.getmtime(entry.path) <= os.path.getmtime(record.path) + _MTIME_TOLERANCE_SECONDS
