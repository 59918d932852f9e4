"""Exact, streaming averages of model checkpoints."""

import importlib
import logging
import pkgutil
from typing import TYPE_CHECKING

# Started in a checkout, Python finds this directory first; `backends` is then in the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from averager.api import Average, average, average_many, plan
from averager.discovery.trainers import Layout
from averager.dtypes import DtypePolicy
from averager.errors import (
    AveragerError,
    ChangedError,
    DirectionError,
    FormatError,
    MismatchError,
    NumericError,
    OptionError,
    OutputError,
    ReadError,
    SelectionError,
)
from averager.formats.array_backend import Backend
from averager.records import Checkpoint, Plan, Selector
from averager.soups import soup
from averager.version import VERSION
from averager.weighting import Weighting
from averager.windows import plan_windows

if TYPE_CHECKING:
    from averager import integrations as integrations
    from averager.inspection.comparing import diff_checkpoints
    from averager.inspection.inspecting import inspect_checkpoint
    from averager.training.keeper import Keeper, Restored
    from averager.training.running import RunningAverage
else:
    # Imported on first use, so that an averaging job starts sooner.
    _LAZY_MODULES = {
        "Keeper": "training.keeper",
        "Restored": "training.keeper",
        "RunningAverage": "training.running",
        "diff_checkpoints": "inspection.comparing",
        "inspect_checkpoint": "inspection.inspecting",
    }

    def __getattr__(name):
        if name == "integrations":
            return importlib.import_module("averager.integrations")
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'averager' has no attribute {name!r}")
        return getattr(importlib.import_module(f"averager.{_LAZY_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = VERSION
__all__ = [
    "Average",
    "AveragerError",
    "Backend",
    "ChangedError",
    "Checkpoint",
    "DirectionError",
    "DtypePolicy",
    "FormatError",
    "Keeper",
    "Layout",
    "MismatchError",
    "NumericError",
    "OptionError",
    "OutputError",
    "Plan",
    "ReadError",
    "Restored",
    "RunningAverage",
    "SelectionError",
    "Selector",
    "Weighting",
    "average",
    "average_many",
    "diff_checkpoints",
    "inspect_checkpoint",
    "plan",
    "plan_windows",
    "soup",
]

logging.getLogger("averager").addHandler(logging.NullHandler())
