"""torch modules: their wrappers, their state dicts, and loading into them."""

import collections
import copy
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from averager.dtypes import FLOAT_FORMATS
from averager.formats import registry
from averager.training import loading
from averager.training.load_targets import LoadTarget, NamedValues
from averager.training.operations import create_partition_error

from .sharding import DTensorSharding, is_dtensor

# The attribute that contains the model, by class name, because projects copy these classes.
_WRAPPED_ATTRIBUTES = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "AveragedModel": "module",
    "ModelEmaV2": "module",
    "ModelEmaV3": "module",
}
# By qualified name, because these classes also contain the online model.
_EMA_PAIR_CLASSES = {"ema_pytorch.ema_pytorch.EMA", "ema_pytorch.post_hoc_ema.KarrasEMA"}


def get_wrapped_model(model: Any) -> torch.nn.Module | None:
    """Return the model inside a wrapper. A subclass with weights of its own is a model, not a wrapper."""
    if not isinstance(model, torch.nn.Module):
        return None
    children = dict(model.named_children())
    for base in type(model).__mro__:
        if f"{base.__module__}.{base.__name__}" in _EMA_PAIR_CLASSES:
            return children.get("ema_model")
        if (inner := children.get(_WRAPPED_ATTRIBUTES.get(base.__name__, ""))) is not None:
            return None if _has_own_weights(model, inner) else inner
    return None


def _has_own_weights(wrapper: torch.nn.Module, inner: torch.nn.Module) -> bool:
    """Scalar buffers are counters and settings, not weights."""
    if any(child.state_dict() for child in wrapper.children() if child is not inner):
        return True
    own_buffers = [buffer for buffer in wrapper.buffers(recurse=False) if buffer.numel() > 1]
    return bool(own_buffers or list(wrapper.parameters(recurse=False)))


def validate_gathered(model: torch.nn.Module) -> None:
    """ZeRO-3 leaves an empty tensor in the place of each parameter that is not gathered."""
    if any(
        hasattr(each, "ds_id") and each.numel() != getattr(each, "ds_numel", None)
        for each in model.parameters()
    ):
        raise create_partition_error(
            "ZeRO-3",
            "Average the saved checkpoints instead, or gather the parameters with GatheredParameters.",
        )


def read_state_dict(model: Any, *, values: bool) -> Any:
    """Without `values`, return the parameters themselves, which show whether they are frozen or tied."""
    if not isinstance(model, torch.nn.Module):
        return model.state_dict()
    validate_gathered(model)
    parameters = {} if values else inspect.signature(model.state_dict).parameters
    if "keep_vars" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return model.state_dict(keep_vars=True)
    return model.state_dict()


def create_load_target(model: torch.nn.Module) -> LoadTarget:
    state_dict = read_state_dict(model, values=False)
    # With `strict_loading = False`, a module declares that its checkpoints omit a frozen part.
    optional = state_dict.keys() if getattr(model, "strict_loading", True) is False else ()
    assign = functools.partial(_load_values, model, state_dict)
    return LoadTarget(state_dict, assign, functools.partial(_can_resize, model), optional)


def _load_values(model: torch.nn.Module, state_dict: Any, values: Mapping[str, Any]) -> None:
    loaded: Any = collections.OrderedDict(values)
    loaded._metadata = getattr(state_dict, "_metadata", None)  # without it, modules assume an old version
    with distribute_on_load(model):
        model.load_state_dict(loaded, strict=False)


@contextmanager
def distribute_on_load(model: torch.nn.Module) -> Iterator[None]:
    """Let `load_state_dict` accept a whole tensor for a sharded parameter."""

    def select_shards(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
            if name in state_dict and is_dtensor(parameter) and not is_dtensor(state_dict[name]):
                sharding = DTensorSharding(parameter)
                state_dict[name] = sharding.wrap_shard(sharding.select_shard(state_dict[name]))

    with ExitStack() as hooks:
        for module in model.modules():
            if any(map(is_dtensor, module._parameters.values())):
                hooks.enter_context(module.register_load_state_dict_pre_hook(select_shards))
        yield


def _can_resize(model: torch.nn.Module, name: str, values: NamedValues) -> bool:
    """Observers and lazy modules take their shapes from what they load. Try that on a copy."""
    module_name, _, tensor_name = name.rpartition(".")
    prefix = name.removesuffix(tensor_name)
    module_values = {
        key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)
    }
    try:
        trial = copy.deepcopy(model.get_submodule(module_name))
        with warnings.catch_warnings(action="ignore"):
            native = loading.to_native_values(module_values, registry.import_framework_helpers("torch"))
            _load_values(trial, trial.state_dict(), native)
        loaded = trial.state_dict()[tensor_name]
    except Exception:  # a module may reject the values with any exception
        return False
    has_same_kind = loaded.is_floating_point() == (values[name].dtype in FLOAT_FORMATS)
    return has_same_kind and loaded.shape == values[name].shape and not loaded.is_meta
