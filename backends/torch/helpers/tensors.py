"""Conversions between torch's tensors and objects and the library's."""

import copy
import os
import pickle
import tempfile
from collections.abc import Hashable
from typing import Any

import torch

from averager.dtypes import ITEMSIZES, STORAGE_DTYPES
from averager.engine.job import Job
from averager.errors import FormatError, format_name_list
from averager.formats import registry
from averager.tensors.lazy import (
    InMemoryTensor,
    Tensor,
    TensorSpec,
    UnreadableTensor,
    create_unsupported_tensor,
)
from averager.tensors.tree import OpaqueObject

from ...pickles.nodes import Global, Payload
from .sharding import is_dtensor

_DTYPE_NAMES = {getattr(torch, name): name for name in ITEMSIZES if hasattr(torch, name)}
# For each dtype that numpy does not have, the integer dtype that stores its bits.
_BIT_DTYPES = {name: getattr(torch, bits.name) for name, bits in STORAGE_DTYPES.items() if bits.name != name}


def to_lazy_tensor(value: Any, values: bool) -> Tensor | None:
    """Return None unless `value` is a tensor. Without `values`, only its dtype and shape are described."""
    if not isinstance(value, torch.Tensor):
        return None
    if type(value) is not torch.Tensor and is_dtensor(value):
        if values:
            return UnreadableTensor(
                "is a DTensor. Gather the full state dict first, or use RunningAverage(device='model')."
            )
        local = to_lazy_tensor(value._local_tensor, False)  # type: ignore[attr-defined]
        # Empty shards have no address, and every rank must find the same ties.
        return (
            TensorSpec(local.dtype, tuple(value.shape), id(value)) if isinstance(local, TensorSpec) else local
        )
    if value.is_meta or value.is_quantized or value.is_nested or value.layout != torch.strided:
        return UnreadableTensor(
            "is a meta, quantized, nested or sparse tensor. Pass dense tensors with values."
        )
    if type(value) is not torch.Tensor:
        if hasattr(value, "__tensor_flatten__") or torch.nn.parameter.is_lazy(value):
            return UnreadableTensor("is a wrapper subclass or is not initialised. Pass plain tensors.")
    if (dtype := _DTYPE_NAMES.get(value.dtype)) is None:
        return create_unsupported_tensor(str(value.dtype))
    tie: Hashable = None  # an array on the CPU shares the tensor's memory, so its address shows its ties
    if not (values and value.is_cpu):
        tie = value.device, value.data_ptr(), value.stride(), value.is_conj(), value.is_neg(), dtype
    if not values:
        return TensorSpec(dtype, tuple(value.shape), tie)
    if dtype in _BIT_DTYPES:
        value = value.resolve_neg().view(_BIT_DTYPES[dtype])
    return InMemoryTensor(value.numpy(force=True), dtype, tie_key=tie)


def to_native_tensor(tensor: InMemoryTensor) -> torch.Tensor:
    """Return a CPU tensor that shares the memory of `tensor`."""
    values = torch.from_numpy(tensor.array)
    return values.view(getattr(torch, tensor.dtype)) if tensor.dtype in _BIT_DTYPES else values


def rebuild_object(name: str, node: object) -> Any:
    """Return a copy of a live object, or build one that a file describes with torch's restricted loader."""
    if not isinstance(node, OpaqueObject | Global | Payload):
        return copy.deepcopy(node)
    draft = registry.get_format("torch").draft(node, None)
    if draft.dropped:
        raise FormatError(
            f"The extra state {name!r} calls {draft.dropped[0]}, which is never executed. Remove it.",
            code="unsafe_extra_state",
            key=name,
        )
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "object")
        Job().write_draft(draft, path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            required = format_name_list(sorted(draft.foreign), 3) or "a class"
            raise FormatError(
                f"The extra state {name!r} requires {required}, which torch does not load by default. "
                "If you trust it, allow it with torch.serialization.add_safe_globals.",
                code="untrusted_extra_state",
                key=name,
            ) from None
