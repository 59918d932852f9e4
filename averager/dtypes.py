"""The dtypes that can be averaged, and the policies that choose the dtype of an output.

A dtype is identified by its name, which is the same in every framework and file format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from averager.errors import OptionError


class FloatFormat(NamedTuple):
    itemsize: int
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    max_value: float

    def can_represent(self, other: "FloatFormat") -> bool:
        return (
            self.mantissa_bits >= other.mantissa_bits
            and self.max_value >= other.max_value
            and self.min_exponent - self.mantissa_bits <= other.min_exponent - other.mantissa_bits
        )


FLOAT_FORMATS = {
    "float8_e4m3fn": FloatFormat(1, 3, -6, 448.0),
    "float8_e4m3fnuz": FloatFormat(1, 3, -7, 240.0),
    "float8_e5m2": FloatFormat(1, 2, -14, 57344.0),
    "float8_e5m2fnuz": FloatFormat(1, 2, -15, 57344.0),
    "float8_e8m0fnu": FloatFormat(1, 0, -127, 2.0**127),
    "float16": FloatFormat(2, 10, -14, 65504.0),
    "bfloat16": FloatFormat(2, 7, -126, (2 - 2.0**-7) * 2.0**127),
    "float32": FloatFormat(4, 23, -126, (2 - 2.0**-23) * 2.0**127),
    "float64": FloatFormat(8, 52, -1022, (2 - 2.0**-52) * 2.0**1023),
}
COMPLEX_COMPONENT_DTYPES = {"complex64": "float32", "complex128": "float64"}
INTEGER_ITEMSIZES = {"bool": 1} | {
    f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)
}
ITEMSIZES = (
    {name: info.itemsize for name, info in FLOAT_FORMATS.items()}
    | {"complex64": 8, "complex128": 16}
    | INTEGER_ITEMSIZES
)

_ML_DTYPES = {name for name in FLOAT_FORMATS if name.startswith(("float8", "bfloat"))}
# For each dtype, the numpy dtype of the arrays that contain its bits.
STORAGE_DTYPES = {
    name: np.dtype(f"u{size}" if name in _ML_DTYPES else name) for name, size in ITEMSIZES.items()
}

_DTYPE_ALIASES = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "double": "float64",
}


def get_numpy_dtype(name: str) -> np.dtype[Any]:
    if name in _ML_DTYPES:
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return STORAGE_DTYPES[name]


def parse_float_dtype(dtype: object) -> str:
    """Return the name of a float dtype that is given as a string, or as a numpy or framework dtype."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    name = _DTYPE_ALIASES.get(name, name)
    if name not in FLOAT_FORMATS:
        message = f"`dtype` must be one of {', '.join(FLOAT_FORMATS)}, not {dtype!r}."
        raise OptionError(message, code="invalid_option", option="dtype")
    return name


class DtypePolicy(Protocol):
    """A function for the `dtype` option that chooses the output dtype of each float tensor.

    Args:
        name: The name of the tensor.
        dtypes: The name of its dtype in each input, oldest first.

    Returns:
        The name of a float dtype.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> def halve_weights(name, dtypes):
        ...     return "float16" if name.endswith("weight") else dtypes[-1]
        >>> state = {"fc.weight": np.ones((2, 2), np.float32), "fc.bias": np.ones(2, np.float32)}
        >>> [array.dtype.name for array in average([state], dtype=halve_weights).values()]
        ['float16', 'float32']
    """

    def __call__(self, name: str, dtypes: Sequence[str], /) -> str: ...


@dataclass(frozen=True)
class PreserveDtype:
    """The narrowest float dtype that can represent the values of every input."""

    def __call__(self, name: str, dtypes: Sequence[str], /) -> str:
        formats = {FLOAT_FORMATS[dtype] for dtype in dtypes}
        if len(formats) == 1:
            return dtypes[0]
        return next(dtype for dtype, info in FLOAT_FORMATS.items() if all(map(info.can_represent, formats)))


@dataclass(frozen=True)
class FixedDtype:
    """One dtype for every float tensor."""

    dtype: str

    def __call__(self, name: str, dtypes: Sequence[str], /) -> str:
        return self.dtype
