"""Conversions between Paddle's tensors and the library's, and in-place operations on live tensors."""

import copy
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle

from averager.dtypes import ITEMSIZES, STORAGE_DTYPES
from averager.errors import FormatError, OutputError
from averager.tensors.lazy import (
    InMemoryTensor,
    Tensor,
    TensorSpec,
    UnreadableTensor,
    create_unsupported_tensor,
)
from averager.tensors.tree import OpaqueObject
from averager.training.operations import Operations, Sharding, UpdateTask, create_partition_error

from ...pickles.nodes import Global, Payload
from ..pickled import DTYPES

_STATISTICS_NAMES = ("_mean", "_variance")  # BatchNorm stores them as parameters without gradients


def to_lazy_tensor(value: Any, values: bool) -> Tensor | None:
    """Return None unless `value` is a tensor. Without `values`, only its dtype and shape are described."""
    if not isinstance(value, paddle.Tensor):
        return None
    if not value.is_dense():
        return UnreadableTensor("is sparse or distributed. Pass dense, whole tensors.")
    dtype = str(value.dtype).rpartition(".")[2]
    if dtype not in ITEMSIZES:
        return create_unsupported_tensor(dtype)
    tie = str(value.place), value.data_ptr() if value.size else 0, tuple(value.strides), dtype
    if not values:
        return TensorSpec(dtype, tuple(value.shape), tie)
    if not (value.size and value.place.is_cpu_place() and value.is_contiguous()):
        return InMemoryTensor(value.numpy(), dtype, tie_key=tie)
    # `numpy()` copies, which takes longer than averaging. The view keeps its tensor alive.
    interface = {
        "shape": tuple(value.shape),
        "typestr": STORAGE_DTYPES[dtype].str,
        "data": (value.data_ptr(), True),
        "version": 3,
    }
    view = SimpleNamespace(tensor=value.detach(), __array_interface__=interface)
    return InMemoryTensor(np.asarray(view), dtype, tie_key=tie)


def to_native_tensor(tensor: InMemoryTensor) -> paddle.Tensor:
    """Return a copy of `tensor` on the CPU."""
    if tensor.dtype.startswith("float8") and hasattr(paddle, tensor.dtype):
        return paddle.to_tensor(tensor.to_numpy().astype("float32"), place="cpu").astype(tensor.dtype)
    if tensor.dtype not in DTYPES:
        message = f"Paddle has no {tensor.dtype} tensors. Convert them before averaging."
        raise OutputError(message, code="unsupported_dtype", dtype=tensor.dtype)
    return paddle.to_tensor(tensor.array, place="cpu")  # it reads uint16 as bfloat16


def rebuild_object(name: str, node: object) -> Any:
    """Return a copy of a live object."""
    if isinstance(node, OpaqueObject | Global | Payload):
        message = f"The extra state {name!r} is a pickled object, which only torch can load."
        raise FormatError(message, code="untrusted_extra_state", key=name)
    return copy.deepcopy(node)


class PaddleOperations(Operations):
    namespace = paddle

    @contextmanager
    def enter_raw_mode(self) -> Iterator[None]:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            yield

    def validate_model(self, model: Any) -> None:
        if isinstance(model, paddle.nn.Layer) and any(
            hasattr(each, "fw_storage") for each in model.parameters()
        ):
            raise create_partition_error("group sharding stage 3", "Average the saved checkpoints instead.")

    def split_sharding(self, tensor: Any) -> tuple[Any, Sharding | None]:
        return tensor.detach(), None

    def get_trainability(self, name: str, tensor: Any) -> bool | None:
        is_parameter = isinstance(tensor, paddle.base.framework.EagerParamBase)
        if not is_parameter or (tensor.stop_gradient and name.endswith(_STATISTICS_NAMES)):
            return None
        return not tensor.stop_gradient

    def get_layout(self, tensor: Any) -> Hashable:
        return str(tensor.place)

    def get_host_addresses(self, task: UpdateTask) -> list[int] | None:
        tensors = [task.value, *task.states]
        is_flat = all(tensor.place.is_cpu_place() and tensor.is_contiguous() for tensor in tensors)
        return [tensor.data_ptr() for tensor in tensors] if is_flat else None

    def allocate_like(self, tensor: Any, dtype: str) -> Any:
        return paddle.to_tensor(np.zeros(tensor.shape, STORAGE_DTYPES[dtype]), place=tensor.place)

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(dtype)

    def assign(self, target: Any, source: Any) -> None:
        source = source.astype(target.dtype).contiguous()
        if target.is_contiguous():
            target.copy_(source, str(source.place) != str(target.place))  # blocks only between devices
        else:
            target[...] = source

    def copy_to_host(self, tensor: Any) -> Any:
        return paddle.to_tensor(tensor.numpy(), place="cpu")

    def to_native(self, tensor: InMemoryTensor) -> Any:
        return to_native_tensor(tensor)

    def interpolate(self, state: Any, value: Any, rate: float) -> Any:
        value = value.astype(state.dtype)
        return value if rate == 1 else state + (value - state) * rate


OPERATIONS = PaddleOperations()
