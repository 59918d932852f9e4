"""Loads the compiled kernels once there is enough work to amortise the compiler's start-up time."""

import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from typing import Any

from averager.engine.arithmetic import ScaledWeights
from averager.tensors.lazy import Array

# The signature of `compiled_mean.average_floats`.
type Kernel = Callable[[Sequence[Array], Sequence[str], ScaledWeights, str, Array], bool]

# The number of input elements on which numpy loses about as much time as the compiler takes to start.
BREAK_EVEN_ELEMENTS = 60_000_000
_processed_elements = 0  # counted for the process, because many small jobs amortise the start too


def select_mean_kernel(element_count: int) -> Kernel | None:
    """Return the compiled mean for a job of `element_count` input elements, or None for numpy."""
    module = load_compiled_module("averager.engine.compiled_mean", element_count)
    return module.average_floats if module else None


def load_compiled_module(module_name: str, element_count: int) -> Any:
    """Return a module of compiled kernels, or None if numpy is still faster or llvmlite is unavailable."""
    global _processed_elements
    _processed_elements += element_count
    return _import_compiled_module(module_name) if _processed_elements >= BREAK_EVEN_ELEMENTS else None


@functools.cache
def _import_compiled_module(module_name: str) -> Any:
    try:
        return importlib.import_module(module_name)
    except (ImportError, OSError, RuntimeError) as error:  # not installed, or JIT execution is forbidden
        logging.getLogger("averager").debug("Using numpy instead of the compiled kernel: %s", error)
        return None
