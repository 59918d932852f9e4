"""A Keeper's directory. Each change is announced in the index, made, and then committed in the index."""

import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from filelock import FileLock

from averager.engine.draft import Draft
from averager.engine.job import Job
from averager.errors import ChangedError, OptionError, ReadError
from averager.formats.keeper_index import (
    INDEX_FILE_NAME,
    KeeperIndex,
    create_corrupt_index_error,
    parse_index,
)
from averager.records import Mode
from averager.storage import atomic, paths

_WORKSPACE_NAME = ".keeper.partial"
_LOCK_NAME = ".keeper.lock"


class KeeperStore:
    def __init__(self, directory: str, mode: Mode | None) -> None:
        self._directory, self._mode = directory, mode
        self.label = paths.format_path(directory)

    @contextmanager
    def acquire_lock(self, *, for_writing: bool = True) -> Iterator[None]:
        with atomic.translate_disk_errors(self._directory):
            if for_writing:
                os.makedirs(self._directory, exist_ok=True)
            can_lock = for_writing or os.access(self._directory, os.W_OK)
            with FileLock(self._get_path(_LOCK_NAME)) if can_lock else nullcontext():
                yield

    def read_index(self) -> KeeperIndex:
        try:
            with open(self._get_path(INDEX_FILE_NAME), "rb") as stream:
                index = parse_index(json.load(stream), self.label)
        except (FileNotFoundError, NotADirectoryError):
            index = KeeperIndex()
        except OSError as error:
            message = f"Cannot read {INDEX_FILE_NAME} in {self.label}: {error.strerror}."
            raise ReadError(message, code="read_failed", path=self.label) from None
        except (ValueError, RecursionError):
            raise create_corrupt_index_error(self.label) from None
        if self._mode and index.mode and self._mode != index.mode:
            raise OptionError(
                f"The snapshots in {self.label} are ranked with mode={index.mode!r}, not {self._mode!r}. "
                "Use that mode, or another directory.",
                code="conflicting_options",
                option="mode",
                path=self.label,
            )
        return replace(index, mode=index.mode or self._mode)

    def require_file(self, name: str) -> str:
        """Return the path of a file that the index lists."""
        if not os.path.exists(self._get_path(name)):
            raise ChangedError(
                f"{name} is listed in {INDEX_FILE_NAME}, but is missing from {self.label}. "
                "Restore the file, or delete its entry.",
                code="file_not_found",
                path=self._get_path(name),
            )
        return self._get_path(name)

    def find_unused_name(self, index: KeeperIndex, step: int, ema: bool, suffix: str) -> str:
        """A repeated step gets a new name, so that the earlier snapshot exists until the commit."""
        versions = (f"-v{number}" if number > 1 else "" for number in itertools.count(1))
        names = (f"step-{step:08d}{'-ema' * ema}{version}{suffix}" for version in versions)
        return next(
            name for name in names if name not in index.files and not os.path.lexists(self._get_path(name))
        )

    def apply_change(self, old: KeeperIndex, new: KeeperIndex, drafts: Mapping[str, Draft]) -> None:
        if not (drafts or old.pending_files or has_changed(old, new)):
            return
        workspace = self._get_path(_WORKSPACE_NAME)
        shutil.rmtree(workspace, ignore_errors=True)  # under the lock, only a killed process can have left it
        os.mkdir(workspace)

        def commit_index(index: KeeperIndex) -> None:
            path = os.path.join(workspace, INDEX_FILE_NAME)
            atomic.write_synced_text(path, index.to_json())
            atomic.publish_path(path, self._get_path(INDEX_FILE_NAME))

        try:
            for name, draft in drafts.items():
                Job().write_draft(draft, os.path.join(workspace, name))
                atomic.sync_tree(os.path.join(workspace, name))
            if drafts:
                commit_index(replace(old, pending_files=[*old.pending_files, *drafts]))
            for name in drafts:
                atomic.publish_path(os.path.join(workspace, name), self._get_path(name))
            obsolete_files = sorted((old.files | set(old.pending_files)) - new.files)
            commit_index(replace(new, pending_files=obsolete_files))
            for name in obsolete_files:
                with suppress(FileNotFoundError):
                    os.remove(self._get_path(name))
            if obsolete_files:
                commit_index(replace(new, pending_files=()))
        finally:
            shutil.rmtree(workspace, ignore_errors=True)

    def _get_path(self, name: str) -> str:
        return os.path.join(self._directory, name)


def has_changed(old: KeeperIndex, new: KeeperIndex) -> bool:
    return list(old.snapshots) != list(new.snapshots) or list(old.abandoned_steps) != list(
        new.abandoned_steps
    )
