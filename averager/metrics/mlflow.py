"""MLflow stores: a directory with one file per metric, or an SQLite database."""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from averager.errors import FormatError
from averager.metrics.table import Table, is_reserved_tag
from averager.storage.files import File
from averager.storage.places import Place
from averager.storage.text import open_text, read_text_prefix

_MAX_KEY_DEPTH = 8
# MLflow stores step 0 when the caller omits it, so a metric with several values, all at 0, has no steps.
_QUERY = """
SELECT run_uuid, key, timestamp, value, is_nan, CASE WHEN has_steps THEN step END
FROM metrics JOIN runs USING (run_uuid) JOIN (
    SELECT run_uuid, key, COUNT(*) = 1 OR MAX(step != 0) AS has_steps FROM metrics GROUP BY run_uuid, key
) USING (run_uuid, key)
WHERE lifecycle_stage != 'deleted' ORDER BY run_uuid, timestamp, step
"""


class _Point(NamedTuple):
    run: str
    key: str
    timestamp: float
    value: float
    step: float | None

    @property
    def row_key(self) -> tuple[str, float | None, float | None]:
        """Consecutive points are one row if they have the same step, or no step and the same timestamp."""
        return self.run, self.step, self.timestamp if self.step is None else None


def is_database(name: str) -> bool:
    return name.startswith("mlflow") and name.endswith((".db", ".sqlite"))


def is_store_directory(parent: Place, name: str) -> bool:
    """Return whether the subdirectory `name` of `parent` is a whole store, or the metrics of one run."""
    return name == "mlruns" or (name == "metrics" and "meta.yaml" in parent.names)


def read_store(path: Place, table: Table) -> None:
    points = _iter_directory_points(path) if path.is_folder else _iter_database_points(path)
    for (run, step, _), row_points in itertools.groupby(points, lambda point: point.row_key):
        row = table.add_rows()
        table.add_texts("run", [row], [run])
        if step is not None:
            table.add_number("step", row, step)
        for point in row_points:
            if not is_reserved_tag(point.key):
                table.add_number(point.key, row, point.value)


def _iter_directory_points(directory: Place, depth: int = 0) -> Iterator[_Point]:
    if directory.name == "metrics":
        yield from _iter_run_points(directory, "")
    elif "metrics" in directory.names and is_store_directory(directory, "metrics"):
        if "lifecycle_stage: deleted" not in read_text_prefix((directory / "meta.yaml").file):
            yield from _iter_run_points(directory / "metrics", directory.name)
    elif depth < 2:  # experiments, then runs
        for name, is_directory in directory.names.items():
            if is_directory and name not in (".trash", "models"):
                yield from _iter_directory_points(directory / name, depth + 1)


def _iter_run_points(directory: Place, run: str) -> Iterator[_Point]:
    """Yield each value, followed by the epoch that was logged with the same timestamp and step."""
    files = dict(_iter_metric_files(directory))
    epoch_lines = _parse_metric_file(files.pop("epoch")) if "epoch" in files else ()
    epochs = {(timestamp, step): epoch for timestamp, epoch, step in epoch_lines}
    for key, file in files.items():
        has_steps = _has_steps(file)
        for timestamp, value, step in _parse_metric_file(file):
            point = _Point(run, key, timestamp, value, step if has_steps else None)
            yield point
            if (timestamp, step) in epochs:
                yield point._replace(key="epoch", value=epochs[timestamp, step])


def _iter_metric_files(directory: Place, prefix: str = "") -> Iterator[tuple[str, File]]:
    for name, is_directory in directory.names.items():
        if not is_directory and not name.startswith("."):
            yield prefix + name, (directory / name).file
        elif is_directory and prefix.count("/") < _MAX_KEY_DEPTH:  # the key contains a slash
            yield from _iter_metric_files(directory / name, f"{prefix}{name}/")


def _has_steps(file: File) -> bool:
    line_count = 0
    for _, _, step in _parse_metric_file(file):
        if step:
            return True
        line_count += 1
    return line_count == 1


def _parse_metric_file(file: File) -> Iterator[tuple[float, float, float]]:
    """Yield each timestamp, value and step. A last line without a newline counts if its step increases."""
    step = math.inf
    with open_text(file) as lines:
        for line_number, line in enumerate(lines, 1):
            previous_step, has_newline = step, line.endswith("\n")
            if not line.strip():
                continue
            try:
                timestamp, value, step = map(float, line.split(maxsplit=3)[:3])
            except ValueError:
                if not has_newline:
                    return
                message = f"Line {line_number} of {file.label} is not a timestamp, value and step. Repair it."
                raise FormatError(message, code="corrupt_file", path=file.label, line=line_number) from None
            if has_newline or step > previous_step:
                yield timestamp, value, step


def _iter_database_points(path: Place) -> Iterator[_Point]:
    import sqlite3

    if path.file.is_remote:
        message = f"The database {path.label} cannot be read through a URL. Pass a local copy as `scores`."
        raise FormatError(message, code="remote_database", path=path.label)
    uri = f"{Path(path.path).absolute().as_uri()}?mode=ro"
    try:
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            for run, key, timestamp, stored_value, is_nan, step in database.execute(_QUERY):
                value = math.nan if is_nan else float(stored_value)
                if abs(value) == sys.float_info.max:  # MLflow clamps infinities to this value
                    value *= math.inf
                yield _Point(str(run), str(key), timestamp, value, None if step is None else float(step))
    except (sqlite3.Error, TypeError, ValueError) as error:
        message = f"{path.label} cannot be read as an MLflow database: {error}. Repair the file."
        raise FormatError(message, code="corrupt_file", path=path.label) from None
