"""Publishes averages that a trainer serialises, and maintains the directory of interval means."""

import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from averager.formats import provenance, registry
from averager.records import RECORD_SUFFIX, Plan, UsedEntry
from averager.storage.places import Place

INTERVAL_MEANS = "interval_means"
_STAGING, _SUPERSEDED = ".averager-staging", ".superseded"
_INTERVAL_NAME = re.compile(r"step-\d+(\.\w+)?")


@contextmanager
def stage_output(path: Path, *, is_writer: bool) -> Iterator[Path]:
    """Yield a temporary path, which is the same on every rank, and then rename it to `path`."""
    staged = path.parent / _STAGING / path.name
    if not is_writer:
        yield staged
        return
    staged.parent.mkdir(parents=True, exist_ok=True)
    _remove_path(staged)  # of a killed run
    try:
        yield staged
        _write_provenance(staged, path)
        if path.exists() and not _is_replaceable(path):
            _move_to_superseded([path])
        if staged.is_dir() or path.is_dir():
            _remove_path(path)
        for source, target in zip(_list_with_record(staged), _list_with_record(path), strict=True):
            source.replace(target)
    finally:
        shutil.rmtree(staged.parent, ignore_errors=True)


def compute_digest(path: Path) -> int:
    """Return a checksum of samples of a file or a directory. Its cost is independent of the size."""
    place = Place.from_path(str(path))
    files = [entry for _, entry in provenance.iter_files(place)] if path.is_dir() else [place]
    return zlib.crc32(" ".join(sorted(provenance.compute_fingerprint(each.file) for each in files)).encode())


def restore_interval_means(directory: Path, digests: Mapping[str, int], sources: Iterable[Path]) -> None:
    """Leave in `directory` exactly the means that `digests` lists, as far as they still exist.

    The others belong to an earlier run, or to steps that are about to be repeated, and are moved to a
    hidden subdirectory. A missing one is copied from there or from `sources`.
    """

    def is_listed(path: Path) -> bool:
        return path.name in digests and path.exists() and compute_digest(path) == digests[path.name]

    means = [path for path in directory.glob("step-*") if _INTERVAL_NAME.fullmatch(path.name)]
    if unlisted := [path for path in means if not is_listed(path)]:
        _move_to_superseded(unlisted)
    sources = [
        each for source in (directory, *sources) for each in (source, *source.glob(f"{_SUPERSEDED}/*"))
    ]
    for name in filter(_INTERVAL_NAME.fullmatch, digests):
        original = next(filter(is_listed, (source / name for source in sources)), None)
        if original and not (directory / name).exists():
            with stage_output(directory / name, is_writer=True) as staged:
                (shutil.copytree if original.is_dir() else shutil.copy)(original, staged)


def _list_with_record(path: Path) -> list[Path]:
    """The record is first, so that a kill never leaves an average that looks like a checkpoint."""
    return [path.with_name(path.name + RECORD_SUFFIX), path]


def _write_provenance(staged: Path, path: Path) -> None:
    """Mark the output as an average, which keeps it out of a selection from the enclosing run."""
    used = UsedEntry("the running average", None, None, None, None, 1.0)
    plan, place = Plan("", None, None, [used], [], [], path.name), Place.from_path(str(staged))
    if staged.is_dir():
        (staged / registry.MANIFEST_NAME).write_text(provenance.build_manifest(place))
    else:
        plan = replace(plan, fingerprint=provenance.compute_fingerprint(place.file))
    _list_with_record(staged)[0].write_text(plan.to_json())


def _is_replaceable(path: Path) -> bool:
    place = Place.from_path(str(path))
    return provenance.is_unmodified_output(place) if path.is_dir() else provenance.has_valid_provenance(place)


def _move_to_superseded(paths: list[Path]) -> None:
    parent = paths[0].parent / _SUPERSEDED
    parent.mkdir(exist_ok=True)
    destination = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
    shutil.copymode(parent, destination)
    for path in paths:
        for each in filter(os.path.lexists, reversed(_list_with_record(path))):
            each.rename(destination / each.name)


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
