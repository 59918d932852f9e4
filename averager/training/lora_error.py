"""Estimates how far the product of averaged LoRA factors is from the average of their products.

The average of a sample of each product, a few rows by a few columns, is updated with the factors. It
stays on their device, and needs no synchronisation. A product of sharded factors would need communication,
so it is not sampled.
"""

import base64
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from averager import lora
from averager.errors import FormatError
from averager.formats.adapters import LoraModule
from averager.records import Note
from averager.tensors.lazy import Array, InMemoryTensor, Tensor
from averager.training.live_state import LiveTensor

_SAMPLE_SIZE = 32  # rows and columns
_NOT_MEASURED = (
    "adapter, the mean of the factors: its error is not measured, because the factors are sharded, are not "
    "a plain product, or come from the state of an earlier release"
)


def _sample_factors(module: LoraModule, up: Any, down: Any) -> tuple[Any, Any]:
    """Return evenly spaced rows of `up` and columns of `down`, for the first expert."""
    up, down = (each.T if module.transposed else each.reshape([each.shape[0], -1]) for each in (up, down))
    row_step, column_step = (max(size // _SAMPLE_SIZE, 1) for size in (up.shape[0], down.shape[1]))
    rank = down.shape[0] // module.experts
    return (
        up[: row_step * _SAMPLE_SIZE : row_step, :: module.experts],
        down[:rank, : column_step * _SAMPLE_SIZE : column_step],
    )


class _ModuleGroup:
    """Modules whose samples have one shape and device, and are multiplied together."""

    def __init__(self, modules: Sequence[LoraModule], template: LiveTensor, means: Sequence[Array]) -> None:
        self.modules, self._operations = modules, template.operations
        self.means = []  # for each decay, of shape (modules, rows, columns)
        for mean in means:
            zeros = self._operations.allocate_like(template.local, "float32")
            self._operations.assign(zeros, self._operations.to_native(InMemoryTensor(mean, "float32")))
            self.means.append(zeros)

    def update(self, products: Any, rates: Sequence[float]) -> None:
        operations, namespace = self._operations, self._operations.namespace
        for mean, rate in zip(self.means, rates, strict=True):
            result = operations.interpolate(mean, products, rate)
            operations.assign(mean, namespace.where(namespace.isfinite(result), result, mean))


class LoraErrorEstimator:
    def __init__(self, decay_count: int) -> None:
        self._decay_count = decay_count
        self._modules: list[LoraModule] | None = None  # None until the first update
        self._groups: dict[Hashable, _ModuleGroup] = {}
        self._saved_means: dict[str, Array] = {}  # by `up`, of shape (decays, rows, columns)
        self._is_complete = True  # whether every sample of the factors is in the means

    def update(self, tensors: Mapping[str, Tensor], source: Any, rates: Sequence[float]) -> None:
        if self._modules is None:
            self._modules = self._find_modules(tensors, source)
        samples: dict[Hashable, list[tuple[LoraModule, Any, Any]]] = {}
        for module in self._modules:
            up, down = (_to_live_tensor(tensors[name]) for name in (module.up, module.down))
            if up.sharding or down.sharding or up.local is None or down.local is None:
                self._is_complete = False
                return
            rows, columns = _sample_factors(module, up.local, down.local)
            key: Hashable = (
                up.operations,
                up.operations.get_layout(up.local),
                up.dtype,
                down.dtype,
                *rows.shape,
                *columns.shape,
            )
            samples.setdefault(key, []).append((module, rows, columns))
        for key, group in samples.items():
            modules, rows, columns = zip(*group, strict=True)
            operations = _to_live_tensor(tensors[modules[0].up]).operations
            with operations.enter_raw_mode():
                left, right = (
                    operations.cast(operations.namespace.stack(each), "float32") for each in (rows, columns)
                )
                products = (left[:, :, :, None] * right[:, None]).sum(2)  # a matmul may be autocast
                if key not in self._groups or self._groups[key].modules != modules:
                    self._groups[key] = self._create_group(modules, LiveTensor(products), rates)
                self._groups[key].update(products, rates)

    def _find_modules(self, tensors: Mapping[str, Tensor], source: Any) -> list[LoraModule]:
        try:
            return lora.find_lora_modules(tensors, source)
        except FormatError:  # the update is not a plain product, as for a grouped convolution
            self._is_complete = False
            return []

    def _create_group(
        self, modules: Sequence[LoraModule], products: LiveTensor, rates: Sequence[float]
    ) -> _ModuleGroup:
        """Continue from the means that were loaded, or that are on another device."""
        moved = {module.up for module in modules}
        for key, group in list(self._groups.items()):
            if any(module.up in moved for module in group.modules):
                self._saved_means |= _copy_means(self._groups.pop(key))
        means = np.zeros((self._decay_count, *products.shape), np.float32)
        for index, module in enumerate(modules):
            if module.up in self._saved_means:
                means[:, index] = self._saved_means.pop(module.up)
            elif any(rate != 1 for rate in rates):
                self._is_complete = False
        return _ModuleGroup(modules, products, list(means))

    def _collect_means(self) -> dict[str, Array]:
        means = dict(self._saved_means)
        for group in self._groups.values():
            means |= _copy_means(group)
        return means

    def create_notes(self, index: int, averaged: Mapping[str, Tensor]) -> list[Note]:
        """`averaged` is the average of one decay."""
        modules = self._find_modules(averaged, None) if self._modules is None else self._modules
        if not modules and self._is_complete:
            return []
        means = self._collect_means()
        if not self._is_complete or any(module.up not in means for module in modules):
            return [Note(_NOT_MEASURED, "adapter", is_warning=True)]
        errors = {}
        for module in modules:
            rows, columns = _sample_factors(
                module, averaged[module.up].to_numpy(), averaged[module.down].to_numpy()
            )
            expected = means[module.up][index].astype(np.float64)
            difference = rows.astype(np.float64) @ columns.astype(np.float64) - expected
            errors[module.name] = float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1))
        return [lora.create_estimate_note(errors)]

    def export_state(self) -> dict[str, Any]:
        """Return JSON data."""
        means = self._collect_means() if self._is_complete else {}
        return {
            name: [mean.shape, base64.b64encode(mean.astype("<f4").tobytes()).decode()]
            for name, mean in means.items()
        }

    def import_state(self, state: Mapping[str, Any]) -> None:
        self._saved_means = {
            name: np.frombuffer(base64.b64decode(text), "<f4").reshape(shape)
            for name, (shape, text) in state.items()
        }


def _to_live_tensor(tensor: Tensor) -> LiveTensor:
    return tensor if isinstance(tensor, LiveTensor) else LiveTensor(tensor.to_numpy())


def _copy_means(group: _ModuleGroup) -> dict[str, Array]:
    means = np.stack([LiveTensor(mean).copy_to_memory().array for mean in group.means], axis=1)
    return {module.up: mean for module, mean in zip(group.modules, means, strict=True)}
