"""In-place operations on live torch tensors and modules."""

import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from averager.tensors.lazy import InMemoryTensor
from averager.training.operations import Operations, Sharding, Updater, UpdateTask, create_partition_error

from .modules import validate_gathered
from .sharding import DTensorSharding, is_dtensor
from .tensors import to_native_tensor
from .updater import TorchUpdater, get_dense_strides, is_flat

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class TorchOperations(Operations):
    namespace = torch

    @contextmanager
    def enter_raw_mode(self) -> Iterator[None]:
        # A state that is created in inference mode could not be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            yield

    def compute_fingerprint(self, model_or_tensor: Any) -> Hashable:
        if isinstance(model_or_tensor, torch.Tensor):
            return self._fingerprint_tensors([model_or_tensor])
        if not isinstance(model_or_tensor, torch.nn.Module):
            return None
        # `parameters()` and `state_dict()` build names, which takes longer than updating a small model.
        modules: list[Any] = [model_or_tensor]
        seen, tensors = set[int](), list[Any]()
        for module in modules:
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                modules += module._modules.values()
                tensors += module._parameters.values()
                if buffers := module._buffers:
                    skipped = module._non_persistent_buffers_set
                    tensors += (
                        [buffers[key] for key in buffers if key not in skipped]
                        if skipped
                        else buffers.values()
                    )
        return self._fingerprint_tensors([tensor for tensor in tensors if tensor is not None])

    def _fingerprint_tensors(self, tensors: list[Any]) -> Hashable:
        """The accumulator references the old tensors, so no other tensor can reuse their addresses."""
        try:
            return tuple(
                [
                    (
                        tensor.data_ptr(),
                        tensor.dtype,
                        tensor.shape,
                        tensor.stride(),
                        self._get_freeze_state(tensor),
                    )
                    if type(tensor) in _PLAIN_TYPES
                    else self._fingerprint_subclass(tensor)
                    for tensor in tensors
                ]
            )
        except (RuntimeError, ValueError):  # a sparse or uninitialised tensor, which has no address
            return None

    def _fingerprint_subclass(self, tensor: Any) -> Hashable:
        local = tensor._local_tensor if is_dtensor(tensor) else tensor
        return id(tensor), local.data_ptr(), local.dtype, local.shape, self._get_freeze_state(tensor)

    def _get_freeze_state(self, tensor: Any) -> int | None:
        is_buffer = type(tensor) is torch.Tensor  # `isinstance` with Parameter is slow
        if tensor.requires_grad or is_buffer or not isinstance(tensor, torch.nn.Parameter):
            return None
        return self.get_version(tensor)

    def validate_model(self, model: Any) -> None:
        if isinstance(model, torch.nn.Module):
            validate_gathered(model)
            if any(getattr(parameter, "_fsdp_flattened", False) for parameter in model.parameters()):
                raise create_partition_error("FSDP1", "Shard the model with fully_shard (FSDP2) instead.")

    def list_shardings(self, model_or_tensor: Any) -> list[Sharding]:
        if not isinstance(model_or_tensor, torch.nn.Module):
            return [DTensorSharding(model_or_tensor)] if is_dtensor(model_or_tensor) else []
        self.invalidate_caches(model_or_tensor)
        return [DTensorSharding(each) for each in model_or_tensor.parameters() if is_dtensor(each)]

    def invalidate_caches(self, model: Any) -> None:
        torch.clear_autocast_cache()
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and isinstance(model, torch.nn.Module):
            for module in model.modules():
                if isinstance(module, fsdp.FSDPModule):
                    module.reshard()  # a forward pass leaves the root's parameters gathered

    def split_sharding(self, tensor: Any) -> tuple[Any, Sharding | None]:
        # `data` has its own version counter, so a swap does not invalidate a pending backward pass.
        with torch.inference_mode(False):
            if is_dtensor(tensor):
                return tensor._local_tensor.data, DTensorSharding(tensor)
            return tensor.data, None

    def get_trainability(self, name: str, tensor: Any) -> bool | None:
        return bool(tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else None

    def get_version(self, tensor: Any) -> int:
        return 0 if tensor.is_inference() else int(tensor._version)

    def get_layout(self, tensor: Any) -> Hashable:
        return tensor.device, get_dense_strides(tensor)

    def get_host_addresses(self, task: UpdateTask) -> list[int] | None:
        return (
            [each.data_ptr() for each in (task.value, *task.states)]
            if task.value.is_cpu and is_flat(task)
            else None
        )

    def get_thread_count(self) -> int:
        return torch.get_num_threads()

    def allocate_like(self, tensor: Any, dtype: str) -> Any:
        with torch.inference_mode(False):
            return torch.zeros_like(tensor, dtype=getattr(torch, dtype))

    def cast(self, tensor: Any, dtype: str) -> Any:
        return tensor.to(getattr(torch, dtype))

    def assign(self, target: Any, source: Any) -> None:
        with torch.inference_mode(target.is_inference()):
            target.copy_(source)

    def copy_to_host(self, tensor: Any) -> Any:
        with torch.inference_mode(False):
            return tensor.to("cpu", copy=True)

    def to_native(self, tensor: InMemoryTensor) -> Any:
        return to_native_tensor(tensor)

    def interpolate(self, state: Any, value: Any, rate: float) -> Any:
        value = value.to(state.dtype)
        return value if rate == 1 else torch.lerp(state, value, rate)

    def create_updater(self) -> Updater:
        return TorchUpdater(self)


OPERATIONS = TorchOperations()
