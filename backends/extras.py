"""Deferred imports: the optional dependencies of some formats, and each framework's helper functions."""

import importlib
from collections.abc import Callable
from typing import Any

from averager.errors import FormatError

_PACKAGES_BY_EXTRA = {"keras": "h5py", "orbax": "tensorstore zstandard"}


def import_extra(module: str, extra: str, path: str, error_type: type[FormatError] = FormatError) -> Any:
    """Import `module` for the file at `path`, or raise an error that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        message = f"The format of {path} requires the {extra} extra: pip install {_PACKAGES_BY_EXTRA[extra]}"
        raise error_type(message, code="missing_dependency", path=path, extra=extra) from None


def create_lazy_accessors(namespace: dict[str, Any]) -> tuple[Callable[[], list[str]], Callable[[str], Any]]:
    """Return `__dir__` and `__getattr__` for a package whose `__all__` comes from its `helpers` module."""

    def list_names() -> list[str]:
        return sorted({*namespace, *namespace["__all__"]})

    def import_helper(name: str) -> Any:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".helpers", namespace["__name__"]), name)

    return list_names, import_helper
