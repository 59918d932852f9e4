"""An `AveragingCallback` for each trainer. A module imports its trainer only when it is first used."""

import importlib
from typing import TYPE_CHECKING

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in ("transformers", "lightning", "paddle"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
