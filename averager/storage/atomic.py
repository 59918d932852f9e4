"""Atomic publication: an output is written in a hidden workspace, synced, and renamed to its target.

A workspace is beside its target. If the target is a directory that cannot be replaced by a rename,
such as a mount point, the workspace is inside it and the entries are renamed one by one.
"""

import errno
import functools
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from averager.errors import OutputError, Suggestion
from averager.storage import paths
from averager.storage.descriptors import open_descriptor, sync_path, try_lock

_LOCK_NAME, _BACKUP_NAME = ".lock", ".previous"
_WORKSPACE_ENDING = re.compile(r"[0-9a-f]{12}\.partial")
_UNLOCKED_GRACE_SECONDS = 60  # a younger workspace without a lock may be about to get one
_LOCK_POLL_SECONDS = 0.005


@contextmanager
def create_workspaces(targets: Sequence[str]) -> Iterator[list[str]]:
    """Create a temporary directory for each target, and remove those that killed processes left.

    A lock marks a workspace as in use. All workspaces on one file system have hard links to the same
    lock file, so they need one descriptor in total.
    """
    list_once = functools.cache(_try_list_names)
    lock_paths: dict[int, str] = {}  # by device
    workspaces = []
    with ExitStack() as stack:
        for target in targets:
            absolute_target = paths.make_absolute(target)
            with translate_disk_errors(target):
                os.makedirs(os.path.dirname(absolute_target), exist_ok=True)
                for directory in (os.path.dirname(absolute_target), absolute_target):
                    for name in _filter_workspace_names(list_once(directory), absolute_target):
                        _remove_if_abandoned(os.path.join(directory, name), absolute_target)
                workspace = _make_workspace(absolute_target)
                stack.callback(remove_workspace, workspace, absolute_target)
                _lock_workspace(workspace, lock_paths, stack)
            workspaces.append(workspace)
        with translate_disk_errors(targets[0] if len(targets) == 1 else paths.find_common_parent(targets)):
            yield workspaces


@contextmanager
def create_workspace(target: str) -> Iterator[str]:
    with create_workspaces([target]) as (workspace,):
        yield workspace


def _try_list_names(directory: str) -> list[str]:
    """List the hidden entries, for a cleanup that is optional."""
    try:
        return [name for name in os.listdir(directory) if name.startswith(".")]
    except OSError:
        return []


def _get_prefix(target: str) -> str:
    return f".{os.path.basename(target)[:50]}."


def _filter_workspace_names(names: Sequence[str], target: str) -> list[str]:
    prefix = _get_prefix(target)
    return [
        name for name in names if name.startswith(prefix) and _WORKSPACE_ENDING.fullmatch(name, len(prefix))
    ]


def list_contents(target: str) -> list[str]:
    """List a target directory without the workspaces and the lock in it, or a mount's `lost+found`."""
    names = os.listdir(target)
    reserved = {*_filter_workspace_names(names, target), _get_prefix(target) + "lock"}
    return sorted(
        name for name in set(names) - reserved if not paths.is_recovery_directory(os.path.join(target, name))
    )


def _make_workspace(target: str) -> str:
    name = f"{_get_prefix(target)}{os.urandom(6).hex()}.partial"
    outer_path, inner_path = os.path.join(os.path.dirname(target), name), os.path.join(target, name)
    mode = 0o700 if os.path.exists(target) and not os.stat(target).st_mode & 0o077 else 0o777
    # Only an attempted rename detects a bind mount. Replacing the working directory would strand the shell.
    with suppress(OSError):
        os.mkdir(inner_path, mode)
        if not os.path.samefile(target, os.curdir):
            os.rename(inner_path, outer_path)
            return outer_path
    if os.path.isdir(inner_path):
        return inner_path
    os.mkdir(outer_path, mode)
    return outer_path


def _lock_workspace(workspace: str, lock_paths: dict[int, str], stack: ExitStack) -> None:
    path = os.path.join(workspace, _LOCK_NAME)
    shared_path = lock_paths.setdefault(os.stat(workspace).st_dev, path)
    if shared_path == path:
        descriptor = open_descriptor(path, os.O_RDWR | os.O_CREAT)
        stack.callback(os.close, descriptor)
        try_lock(descriptor)
        os.write(descriptor, b"locked")
        return
    try:
        os.link(shared_path, path)
    except OSError:  # no hard links: a lock that cannot be opened keeps the workspace from any cleanup
        os.mkdir(path)


def _remove_if_abandoned(workspace: str, target: str) -> None:
    with suppress(OSError):
        age = time.time() - os.path.getmtime(workspace)
        with open(os.path.join(workspace, _LOCK_NAME), "ab") as stream:
            is_abandoned = (stream.tell() or age > _UNLOCKED_GRACE_SECONDS) and try_lock(stream.fileno())
        if is_abandoned:
            remove_workspace(workspace, target)


def remove_workspace(workspace: str, target: str) -> None:
    """Delete a workspace. If a replacement was interrupted, restore the previous target first."""
    backup = os.path.join(workspace, _BACKUP_NAME)
    if os.path.lexists(backup) and not os.path.lexists(target):
        os.rename(backup, target)
    shutil.rmtree(workspace, ignore_errors=True)


@contextmanager
def lock_output(target: str, workspace: str) -> Iterator[None]:
    """Exclude other writers of `target`. The lock file exists only while it is locked."""
    path = os.path.join(os.path.dirname(workspace), _get_prefix(target) + "lock")
    while True:
        with open(path, "ab") as stream:
            if try_lock(stream.fileno()) is not False and _is_open_at_path(stream.fileno(), path):
                try:
                    yield
                finally:
                    with suppress(OSError):
                        os.remove(path)
                return
        time.sleep(_LOCK_POLL_SECONDS)


def _is_open_at_path(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


@contextmanager
def translate_disk_errors(target: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        label = paths.format_path(target)
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free disk space, or choose another path." if is_full else "Choose another path."
        raise OutputError(
            f"Cannot write {label}: {error.strerror or error}. {remedy}", code="write_failed", path=label
        ) from None


def create_exists_error(target: str) -> OutputError:
    label = paths.format_path(target)
    return OutputError(
        f"The output {label} already exists.",
        code="output_exists",
        suggestions=[Suggestion("replace it", overwrite=True)],
        path=label,
    )


def sync_tree(path: str) -> None:
    """Flush a file, or a directory with everything in it."""
    for directory, _, names in os.walk(path):
        for name in names:
            sync_path(os.path.join(directory, name))
        _sync_directory(directory)
    if not os.path.isdir(path):
        sync_path(path)


def _sync_directory(directory: str) -> None:
    with suppress(OSError):  # unsupported on some network file systems
        sync_path(directory)


def inherit_permissions(path: str, previous_path: str) -> None:
    """Copy the mode and the owner of `previous_path` if it has the same type, recursively."""
    if not os.path.exists(previous_path) or os.path.isdir(path) != os.path.isdir(previous_path):
        return
    for name in os.listdir(path) if os.path.isdir(path) else ():
        inherit_permissions(os.path.join(path, name), os.path.join(previous_path, name))
    status = os.stat(previous_path)
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):  # only root may change the user
            os.chown(path, *owner)
    with suppress(OSError):  # some mounts have no permissions
        os.chmod(path, stat.S_IMODE(status.st_mode))


def publish_path(path: str, target: str, *, replace: bool = True) -> None:
    """Rename a synced file or directory from a workspace to `target`.

    Without `replace`, the target must not exist or be an empty directory.
    """
    target, workspace = paths.make_absolute(target), os.path.dirname(path)
    if os.path.dirname(workspace) == target or not _remove_target(path, target, replace=replace):
        _publish_entries(path, target)
    elif replace or not _try_link(path, target):
        os.replace(path, target)
    _sync_directory(os.path.dirname(target))


def _remove_target(path: str, target: str, *, replace: bool) -> bool:
    """Remove a target that `os.replace` cannot replace. False if it is a directory that is in use."""
    try:
        if replace and os.path.lexists(target) and (os.path.isdir(path) or os.path.isdir(target)):
            os.rename(target, os.path.join(os.path.dirname(path), _BACKUP_NAME))
        elif os.path.isdir(target):
            os.rmdir(target)  # fails unless it is empty
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EACCES, errno.EPERM) or not os.path.isdir(target):
            raise
        return False
    return True


def _try_link(path: str, target: str) -> bool:
    """Publish by a hard link, which never replaces a file even without locks. False if unsupported."""
    try:
        os.link(path, target)
    except FileExistsError:
        raise create_exists_error(target) from None
    except OSError:
        return False
    return True


def _publish_entries(path: str, target: str) -> None:
    """Replace the contents of the directory `target` by those of `path`, and roll back after an error.

    The hidden manifest leaves last and arrives first, so the next run recognises an interrupted output.
    """
    if not os.path.isdir(path):
        raise IsADirectoryError(errno.EISDIR, "the output is a file, but this path is a directory")
    backup = os.path.join(os.path.dirname(path), _BACKUP_NAME)
    os.mkdir(backup)
    moves = [(target, backup, name) for name in sorted(list_contents(target), key=_is_hidden)]
    moves += [(path, target, name) for name in sorted(os.listdir(path), key=_is_hidden, reverse=True)]
    with ExitStack() as rollback:
        for source, destination, name in moves:
            old_path, new_path = os.path.join(source, name), os.path.join(destination, name)
            os.rename(old_path, new_path)
            rollback.callback(os.rename, new_path, old_path)
        rollback.pop_all()
    _sync_directory(target)


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def write_synced_text(path: str, text: str) -> None:
    """Write a text file in a workspace, ready for `publish_path`."""
    with open(path, "w", encoding="utf-8") as stream:
        stream.write(text)
    sync_path(path)


def write_text(target: str, text: str) -> None:
    """Create or replace a text file atomically."""
    with create_workspace(target) as workspace:
        path = os.path.join(workspace, "text")
        write_synced_text(path, text)
        publish_path(path, target)
