"""Reads logs, and converts their columns to plain values."""

import math
from pathlib import Path

from averager.metrics import logs
from averager.storage.places import Place
from tests.helpers import RUNS

SAMPLES = RUNS.parent / "logs"


def read_log(content, name="log.txt", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return logs.read_columns(Place(name), **options)


def to_pairs(columns, index="epochs"):
    """Return each column as (index, value) pairs, with None for NaN."""

    def replace_nans(items):
        return [None if isinstance(item, float) and math.isnan(item) else item for item in items]

    return {
        column.name: list(zip(replace_nans(getattr(column, index)), replace_nans(column.values), strict=True))
        for column in columns
    }
