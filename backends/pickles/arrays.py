"""Converts pickled numpy arrays to tensors, and tensors to pickled numpy arrays."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from averager.dtypes import ITEMSIZES, STORAGE_DTYPES
from averager.tensors.geometry import compute_c_strides, permute_items
from averager.tensors.lazy import Stored, Tensor, create_unsupported_tensor

from ..views import TransformedTensor
from .nodes import Call, Global, get_payload_region, parse_numpy_dtype
from .reader import Reducers

_PACKAGES = ("numpy.core", "numpy._core")  # before and since numpy 2; every version loads the first
_EMPTY_ARRAY_ARGUMENTS = (Global("numpy", "ndarray"), (0,), b"b")
_ML_DTYPE_FLAGS = 64  # NPY_USE_SETITEM


@dataclass(frozen=True)
class ArrayOrigin:
    """The `origin` of a tensor that was saved as a numpy array."""

    package: str = _PACKAGES[0]
    uses_ml_dtypes: bool = False

    def supports_dtype(self, dtype: str) -> bool:
        """Return whether an array of `dtype` loads with the packages that the input requires."""
        return self.uses_ml_dtypes or STORAGE_DTYPES[dtype].name == dtype


class _ArrayDecoder(NamedTuple):
    label: str
    package: str
    is_paddle: bool

    def create_tensor(self, payload: Any, dtype_node: Any, shape: Any, axes: Any = None) -> Tensor | None:
        """Return the C-ordered array of `shape`, transposed by `axes`, or None if it is not numeric."""
        dtype = parse_numpy_dtype(dtype_node)
        if dtype is None or dtype.name not in ITEMSIZES:
            return None
        shape, strides = tuple(map(int, shape)), None
        region = get_payload_region(payload, math.prod(shape) * ITEMSIZES[dtype.name], self.label)
        if axes is not None:
            if sorted(axes) != list(range(len(shape))):
                raise ValueError("the axis order of an array is not a permutation")
            shape, strides = permute_items(shape, axes), permute_items(compute_c_strides(shape), axes)
        name = "bfloat16" if self.is_paddle and dtype.name == "uint16" else dtype.name
        origin = (
            ArrayOrigin(self.package, dtype.is_ml_dtype) if dtype.is_ml_dtype or not self.is_paddle else None
        )
        tensor = Stored(name, shape, region, 0, strides, origin)
        return TransformedTensor(tensor, swap=True) if dtype.is_big_endian else tensor

    def reduce_frombuffer(self, arguments: Any) -> Tensor | None:
        payload, dtype, shape, order, *optional = arguments
        if order == "F":
            return self.create_tensor(payload, dtype, shape[::-1], tuple(reversed(range(len(shape)))))
        return self.create_tensor(payload, dtype, shape, optional[0] if optional and order == "K" else None)


def create_reducers(label: str, *, is_paddle: bool = False) -> Reducers:
    """Return reducers for numpy arrays. In a Paddle file they represent tensors, and uint16 is bfloat16."""
    reducers: dict[str, Callable[[Any], Any]] = {}
    for package in _PACKAGES:
        decoder = _ArrayDecoder(label, package, is_paddle)
        reducers[f"{package}.multiarray._reconstruct"] = functools.partial(_ArrayCall, decoder)
        reducers[f"{package}.numeric._frombuffer"] = decoder.reduce_frombuffer
    return reducers


class _ArrayCall(Call):
    """An array that is created empty and then given its state. A numeric one then becomes a tensor."""

    __slots__ = ("_decoder",)

    def __init__(self, decoder: _ArrayDecoder, arguments: Any) -> None:
        super().__init__(Global(f"{decoder.package}.multiarray", "_reconstruct"), arguments)
        self._decoder = decoder

    def set_state(self, state: Any) -> Any:
        _, shape, dtype_node, is_fortran, payload = self.state = state
        if (dtype := parse_numpy_dtype(dtype_node)) and dtype.name not in ITEMSIZES:
            return create_unsupported_tensor(dtype.name, self)
        return self._decoder.reduce_frombuffer((payload, dtype_node, shape, "F" if is_fortran else "C"))

    def to_builtin_value(self) -> Any:
        """Return the items of an array of strings or objects, such as class names."""
        match self.state:
            case _, _, _, _, list(items):
                return items
            case _, _, Call(arguments=[str(code), *_]), _, bytes(text) if code.startswith("U"):
                with suppress(TypeError, ValueError, SystemError):
                    return np.frombuffer(text, code).tolist()
        return None


def build_array_call(tensor: Tensor, payload: Any, origin: ArrayOrigin, *, is_fortran: bool = False) -> Call:
    """Return the node that unpickles to an array with the dtype and shape of `tensor`, from `payload`."""
    dtype = tensor.dtype if origin.uses_ml_dtypes else STORAGE_DTYPES[tensor.dtype].name
    array = Call(Global(f"{origin.package}.multiarray", "_reconstruct"), _EMPTY_ARRAY_ARGUMENTS)
    array.state = (1, tensor.shape, _DTYPE_CALLS[dtype], is_fortran, payload)
    return array


def _build_dtype_call(name: str) -> Call:
    storage_dtype, size = STORAGE_DTYPES[name], ITEMSIZES[name]
    if storage_dtype.name == name:
        call = Call(Global("numpy", "dtype"), (storage_dtype.str[1:], False, True))
        call.state = (3, storage_dtype.str[0], None, None, None, -1, -1, 0)
    else:
        call = Call(Global("numpy", "dtype"), (Global("ml_dtypes", name), False, True))
        call.state = (3, "<", None, None, None, size, size, _ML_DTYPE_FLAGS)
    return call


_DTYPE_CALLS = {name: _build_dtype_call(name) for name in ITEMSIZES}  # shared, so each is pickled once
