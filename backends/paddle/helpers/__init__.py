"""Averages of live Paddle models, and loading into them."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Unpack

import paddle

from averager.api import Average, Sources, average
from averager.formats import memory, registry
from averager.options import Options, append_option_docs
from averager.records import Plan
from averager.training import batch_norm, loading
from averager.training.load_targets import LoadMapping, LoadTarget, NamedValues, create_in_place_target
from averager.training.model_matching import ModelMatcher

from .tensors import OPERATIONS, rebuild_object, to_lazy_tensor, to_native_tensor

SUFFIX = ".pdparams"
TAG = "paddle"  # stored in a Keeper's files
__all__ = ["average_state_dict", "load_average", "to_state_dict", "update_bn"]
# The interface that the core uses.
__all__ += ["OPERATIONS", "create_load_target", "get_wrapped_model", "match_saved_layouts", "read_state_dict"]
__all__ += ["convert_to_saved_layout", "rebuild_object", "to_lazy_tensor", "to_native_tensor"]


def _get_helpers() -> Any:
    return registry.import_framework_helpers(TAG)


@append_option_docs
def average_state_dict(sources: Sources | Plan, **options: Unpack[Options]) -> dict[str, paddle.Tensor]:
    """Average checkpoints or models into a state dict.

    Args:
        sources: Anything that `averager.average` accepts.
        **options: The options of `averager.average`.

    Returns:
        CPU tensors, ready for `set_state_dict`. Tied names share one tensor.

    Raises:
        AveragerError: In the same cases as `averager.average`.

    Example:
        >>> import paddle
        >>> from averager.backends.paddle import average_state_dict
        >>> states = [{"weight": paddle.ones([2])}, {"weight": paddle.zeros([2])}]
        >>> average_state_dict(states)["weight"].tolist()
        [0.5, 0.5]
    """
    return loading.to_native_state_dict(average(sources, **options), _get_helpers(), share=True)


def to_state_dict(average: Mapping[str, Any]) -> dict[str, paddle.Tensor]:
    """Copy an `Average` into a state dict.

    Args:
        average: An `Average`, or any mapping from names to arrays.

    Returns:
        CPU tensors, ready for `set_state_dict`. Tied names share one tensor.

    Raises:
        ChangedError: If the file of the average has been replaced.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> from averager.backends.paddle import to_state_dict
        >>> to_state_dict(average([{"weight": np.ones(2)}]))["weight"].tolist()
        [1.0, 1.0]
    """
    return loading.to_native_state_dict(average, _get_helpers(), share=True)  # Paddle itself copies


@append_option_docs
def load_average(
    model: paddle.nn.Layer | Mapping[str, Any],
    sources_or_average: Sources | Plan | Average,
    *,
    strict: bool = True,
    **options: Unpack[Options],
) -> Plan:
    """Load an average into a model in place. The model is unchanged if this raises.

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
        >>> import paddle
        >>> from averager.backends.paddle import load_average
        >>> model = paddle.nn.Linear(2, 2)
        >>> len(load_average(model, [paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 2)]).used)
        2
    """
    return loading.load_into_model(model, sources_or_average, strict, options)


def update_bn(model: paddle.nn.Layer, batches: Iterable[Any]) -> None:
    """Recompute the BatchNorm statistics of a model in one pass.

    Layers that are frozen, or that no batch reaches, keep their statistics.

    Args:
        model: The model, usually after `load_average`.
        batches: Each is the model's input, or a list that starts with the input.

    Raises:
        OptionError: If there are no batches.

    Example:
        >>> import paddle
        >>> from averager.backends.paddle import update_bn
        >>> model = paddle.nn.BatchNorm1D(1)
        >>> update_bn(model, [paddle.to_tensor([[1.0], [3.0]])])
        >>> model._mean.tolist()
        [2.0]
    """
    model = memory.unwrap_model(model)
    layers = model.sublayers(include_self=True)
    with batch_norm.enter_training_mode(model, layers), paddle.no_grad(), ExitStack() as cleanup:
        norms = [layer for layer in layers if _updates_statistics(layer)]
        if not norms:
            return
        backups = [(tensor, tensor.clone()) for norm in norms for tensor in (norm._mean, norm._variance)]
        for norm in norms:
            cleanup.callback(setattr, norm, "_momentum", norm._momentum)
            hook = functools.partial(_set_uniform_momentum, itertools.count())
            cleanup.callback(norm.register_forward_pre_hook(hook).remove)
        try:
            for batch in batch_norm.iterate_inputs(batches):
                model(paddle.to_tensor(batch))
        except BaseException:
            for tensor, backup in backups:
                tensor.set_value(backup)
            raise


def _updates_statistics(layer: paddle.nn.Layer) -> bool:
    if not (hasattr(layer, "_variance") and hasattr(layer, "_momentum") and layer.training):
        return False
    return not getattr(layer, "_use_global_stats", False) and layer._momentum != 1


def _set_uniform_momentum(call_counts: Iterator[int], norm: paddle.nn.Layer, _: object) -> None:
    count = next(call_counts)
    norm._momentum = count / (count + 1)  # Paddle's momentum is the weight of the old value


def get_wrapped_model(model: Any) -> Any:
    return model._layers if isinstance(model, paddle.DataParallel) else None


def read_state_dict(model: Any, *, values: bool) -> Any:
    return model.state_dict()


def create_load_target(model: paddle.nn.Layer) -> LoadTarget:
    return create_in_place_target(model.state_dict())


def convert_to_saved_layout(model: Any, state_dict: dict[str, Any]) -> None:
    """Paddle's libraries save a model under the names that it has in memory."""


def match_saved_layouts(
    model: paddle.nn.Layer, values: NamedValues, matcher: ModelMatcher
) -> Iterable[LoadMapping]:
    return ()
