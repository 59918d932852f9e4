"""Checks for a job with many outputs: which paths collide, and which outputs are already up to date."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from averager.dtypes import FixedDtype
from averager.errors import ChangedError, FormatError, OutputError
from averager.formats import provenance, registry
from averager.options import Options, serialize_options
from averager.records import RECORD_SUFFIX, Plan
from averager.redaction import redact_url
from averager.selection.result import Selection
from averager.storage import paths
from averager.storage.files import File
from averager.storage.places import Place
from averager.storage.text import read_json


def check_collisions(outputs: Sequence[str], input_paths: Iterable[str]) -> None:
    """Raise `OutputError` if an output or its record would replace another output, or any input."""
    owners: dict[str, int] = {}  # the index of the output that writes each path
    for index, output in enumerate(outputs):
        for path in map(_resolve_path, (output, output + RECORD_SUFFIX)):
            if owners.setdefault(path, index) != index:
                raise _create_collision_error(outputs[owners[path]], output)
    for path, index in owners.items():
        for parent in _iter_parents(path):
            if owners.get(parent, index) != index:
                raise _create_collision_error(outputs[owners[parent]], outputs[index])
    for input_path in dict.fromkeys(input_paths):
        resolved = _resolve_path(input_path)
        for path in () if paths.is_url(input_path) else (resolved, *_iter_parents(resolved)):
            if path in owners:
                label = paths.format_path(outputs[owners[path]])
                raise OutputError(
                    f"Cannot replace {label}: that would delete the checkpoint "
                    f"{paths.format_path(input_path)}. Choose another `output`.",
                    code="output_is_input",
                    path=label,
                )


def _resolve_path(path: str) -> str:
    return os.path.normcase(os.path.realpath(path))


def _iter_parents(path: str) -> Iterator[str]:
    return map(str, PurePath(path).parents)


def _create_collision_error(output: str, other_output: str) -> OutputError:
    label, other_label = paths.format_path(output), paths.format_path(other_output)
    problem = f"Two plans have the output {label}"
    if label != other_label:
        problem = f"The outputs {label} and {other_label} overlap"
    return OutputError(
        f"{problem}. Give each plan its own `output`.", code="output_collision", path=other_label
    )


def compute_job_digest(selection: Selection, options: Options, files: Sequence[File]) -> str | None:
    """Return a hash of everything that determines an output, without reading any tensor.

    Return None if something cannot be identified: an input in memory, a remote file without a version, or
    a function as `dtype`.
    """
    inputs = []
    for checkpoint, weight in zip(selection.used, selection.weights, strict=True):
        if (place := checkpoint.input.place) is None:
            return None
        path = redact_url(place.path) if paths.is_url(place.path) else _resolve_path(place.path)
        inputs.append((path, checkpoint.full_name, weight))
    # The size, and the modification time or the ETag. Inode numbers can differ between hosts.
    versions = [file.version[:2] if isinstance(file.version, tuple) else (None, None) for file in files]
    if not all(tag for _, tag in versions) or not isinstance(options.get("dtype"), FixedDtype | None):
        return None
    description = json.dumps([inputs, versions, serialize_options(options)], sort_keys=True, default=str)
    return hashlib.sha256(description.encode()).hexdigest()[:32]


def read_valid_record(output: str) -> Plan | None:
    """Return the record of `output`, if there is one and the output is still complete and unmodified."""
    record_path = output + RECORD_SUFFIX
    if not (os.path.exists(output) and os.path.isfile(record_path)):
        return None
    try:
        record, existing = Plan.from_dict(read_json(Place(record_path).file)), Place.from_path(output)
        if not existing.is_folder:
            return record if record.fingerprint == provenance.compute_fingerprint(existing.file) else None
        manifest = read_json((existing / registry.MANIFEST_NAME).file)
        fingerprints = json.loads(provenance.build_manifest(existing))
    except (FormatError, ChangedError):
        return None
    return record if isinstance(manifest, dict) and manifest.items() <= fingerprints.items() else None
