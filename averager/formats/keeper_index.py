"""keeper.json: the index of the snapshots in a Keeper's directory."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from averager.errors import FormatError
from averager.records import Mode, rank_scores

INDEX_FILE_NAME = "keeper.json"
VERSION = 1
# The names that a Keeper generates. A corrupt index therefore cannot make it delete any other file.
_FILE_NAME_PATTERN = re.compile(r"step-\d+(-ema)?(-v\d+)?(\.\w+)+")


@dataclass(frozen=True)
class Snapshot:
    """The field names are stored."""

    file: str
    step: int
    epoch: float | None
    score: float | None  # None if it is missing or not finite
    ema: bool
    extra: str | None  # a file that the raw and the EMA snapshot of one step share
    adapter: Any = field(default=None, compare=False)  # the configs and scales of the model's adapters


@dataclass(frozen=True)
class KeeperIndex:
    mode: Mode | None = None
    suffix: str | None = None
    snapshots: Sequence[Snapshot] = ()  # oldest first
    pending_files: Sequence[str] = ()  # about to be written or deleted; a later change deletes them
    abandoned_steps: Sequence[int] = ()  # higher than a step that was added after them

    @property
    def files(self) -> set[str]:
        return {name for snapshot in self.snapshots for name in (snapshot.file, snapshot.extra) if name}

    def get_snapshots(self, ema: bool) -> list[Snapshot]:
        return [snapshot for snapshot in self.snapshots if snapshot.ema == ema]

    def is_on_current_branch(self, snapshot: Snapshot) -> bool:
        """Only such snapshots count towards `last`."""
        return snapshot.step not in self.abandoned_steps

    def rank_snapshots(self, ema: bool) -> list[Snapshot]:
        """Return the snapshots that have a score, best first."""
        snapshots = self.get_snapshots(ema)
        ranking = rank_scores([snapshot.score for snapshot in snapshots], self.mode or "max")
        return [snapshots[index] for index in ranking]

    def to_json(self) -> str:
        snapshots = [
            {key: value for key, value in asdict(snapshot).items() if key != "adapter" or value}
            for snapshot in self.snapshots
        ]
        data = {"version": VERSION, "mode": self.mode, "suffix": self.suffix, "snapshots": snapshots}
        return (
            json.dumps(data | {"unwanted": self.pending_files, "abandoned": self.abandoned_steps}, indent=2)
            + "\n"
        )


def parse_index(data: Any, directory: str) -> KeeperIndex:
    if isinstance(data, dict) and isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise FormatError(
            f"{INDEX_FILE_NAME} in {directory} has version {data['version']}. Upgrade averager to open it.",
            code="unsupported_version",
            path=directory,
        )
    with suppress(LookupError, TypeError, OverflowError):
        snapshots = [Snapshot(**fields) for fields in data["snapshots"]]
        index = KeeperIndex(
            data["mode"], data["suffix"], snapshots, data["unwanted"], data.get("abandoned", [])
        )
        if _is_valid(index):
            return index
    raise create_corrupt_index_error(directory)


def create_corrupt_index_error(directory: str) -> FormatError:
    return FormatError(
        f"{INDEX_FILE_NAME} in {directory} is corrupt. Restore it, or move it away and average the files.",
        code="corrupt_file",
        path=directory,
    )


def _is_valid(index: KeeperIndex) -> bool:
    snapshots = index.snapshots
    steps = [*(snapshot.step for snapshot in snapshots), *index.abandoned_steps]
    numbers = [value for each in snapshots for value in (each.epoch, each.score) if value is not None]
    files = [*(snapshot.file for snapshot in snapshots), *index.files, *index.pending_files]
    checks = [
        index.mode in ("min", "max") or (index.mode is None and all(s.score is None for s in snapshots)),
        index.suffix is None or _FILE_NAME_PATTERN.fullmatch("step-0" + index.suffix),
        all(type(step) is int for step in steps),
        all(math.isfinite(number) for number in numbers),
        all(type(each.ema) is bool and isinstance(each.adapter, list | None) for each in snapshots),
        all(_FILE_NAME_PATTERN.fullmatch(name) for name in files),
        len({snapshot.file for snapshot in snapshots}) == len(snapshots),
    ]
    return all(checks)
