"""Averages of live torch models, and loading into them."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard, Unpack

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from averager.api import Average, Sources, average
from averager.formats import memory, registry
from averager.options import Options, append_option_docs
from averager.records import Plan
from averager.training import batch_norm, loading

from .libraries import convert_to_saved_layout, match_saved_layouts
from .modules import create_load_target, get_wrapped_model, read_state_dict
from .operations import OPERATIONS
from .tensors import rebuild_object, to_lazy_tensor, to_native_tensor

SUFFIX = ".pt"
TAG = "torch"  # stored in a Keeper's files
__all__ = ["average_state_dict", "load_average", "to_state_dict", "update_bn"]
# The interface that the core uses.
__all__ += ["OPERATIONS", "create_load_target", "get_wrapped_model", "match_saved_layouts", "read_state_dict"]
__all__ += ["convert_to_saved_layout", "rebuild_object", "to_lazy_tensor", "to_native_tensor"]


def _get_helpers() -> Any:
    return registry.import_framework_helpers(TAG)


@append_option_docs
def average_state_dict(sources: Sources | Plan, **options: Unpack[Options]) -> dict[str, torch.Tensor]:
    """Average checkpoints or models into a state dict.

    Args:
        sources: Anything that `averager.average` accepts.
        **options: The options of `averager.average`.

    Returns:
        CPU tensors, ready for `load_state_dict`. Tied names share one tensor.

    Raises:
        AveragerError: In the same cases as `averager.average`.

    Example:
        >>> import torch
        >>> from averager.backends.torch import average_state_dict
        >>> average_state_dict([{"weight": torch.ones([2])}, {"weight": torch.zeros([2])}])["weight"].tolist()
        [0.5, 0.5]
    """
    return loading.to_native_state_dict(average(sources, **options), _get_helpers(), share=True)


def to_state_dict(average: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Copy an `Average` into a state dict.

    Args:
        average: An `Average`, or any mapping from names to arrays.

    Returns:
        CPU tensors, ready for `load_state_dict`. Tied names share one tensor.

    Raises:
        ChangedError: If the file of the average has been replaced.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> from averager.backends.torch import to_state_dict
        >>> to_state_dict(average([{"weight": np.ones(2)}]))["weight"].tolist()
        [1.0, 1.0]
    """
    return loading.to_native_state_dict(average, _get_helpers())


@append_option_docs
def load_average(
    model: torch.nn.Module | Mapping[str, Any],
    sources_or_average: Sources | Plan | Average,
    *,
    strict: bool = True,
    **options: Unpack[Options],
) -> Plan:
    """Load an average into a model in place. The model is unchanged if this raises.

    If the model is sharded, every rank must call this, and each reads only its own shards.

    Args:
        model: A model, or a dict of models or tensors.
        sources_or_average: An `Average`, or anything that `averager.average` accepts.
        strict: Require every name to match. Pass False to load a part on purpose.
        **options: The options of `averager.average`.

    Returns:
        The plan. Its `dropped` lists the tensors that the model did not take.

    Raises:
        MismatchError: If names, shapes, ties or adapter scales differ from the model's.
        NumericError: If a value overflows the model's dtype.

    Example:
        >>> import torch
        >>> from averager.backends.torch import load_average
        >>> model = torch.nn.Linear(2, 2)
        >>> len(load_average(model, [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]).used)
        2
    """
    return loading.load_into_model(model, sources_or_average, strict, options)


def update_bn(model: torch.nn.Module, batches: Iterable[Any]) -> None:
    """Recompute the BatchNorm statistics of a model in one pass.

    Layers that are frozen, or that no batch reaches, keep their statistics.

    Args:
        model: The model, usually after `load_average`.
        batches: Each is the model's input, or a list that starts with the input.

    Raises:
        OptionError: If there are no batches.

    Example:
        >>> import torch
        >>> from averager.backends.torch import update_bn
        >>> model = torch.nn.BatchNorm1d(1)
        >>> update_bn(model, [torch.tensor([[1.0], [3.0]])])
        >>> model.running_mean.tolist()
        [2.0]
    """
    model = memory.unwrap_model(model)
    with batch_norm.enter_training_mode(model, model.modules()), torch.no_grad():
        momenta = {norm: norm.momentum for norm in model.modules() if _updates_statistics(norm)}
        if not momenta:
            return
        backups = {norm: [buffer.clone() for buffer in norm.buffers()] for norm in momenta}
        device, recomputed = next(next(iter(momenta)).buffers()).device, set()
        try:
            for norm in momenta:
                norm.reset_running_stats()
                norm.momentum = None  # the uniform mean of the batches
            for batch in batch_norm.iterate_inputs(batches):
                model(batch.to(device) if hasattr(batch, "to") else batch)
            recomputed = {norm for norm in momenta if norm.num_batches_tracked}
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
            for norm in momenta.keys() - recomputed:
                for buffer, backup in zip(norm.buffers(), backups[norm], strict=True):
                    buffer.copy_(backup)


def _updates_statistics(module: torch.nn.Module) -> TypeGuard[_BatchNorm]:
    if not isinstance(module, _BatchNorm):
        return False
    return module.training and module.track_running_stats and module.momentum != 0
