"""The parts of recomputing BatchNorm statistics that are the same in every framework."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from averager.errors import OptionError


@contextmanager
def enter_training_mode(model: Any, layers: Iterable[Any]) -> Iterator[None]:
    """A layer stays in evaluation mode if `model.train` leaves it so, or if only that layer was in it."""
    modes = [(layer, layer.training) for layer in layers]
    frozen = [layer for layer, is_training in modes if model.training and not is_training]
    try:
        model.train()
        for layer in frozen:
            layer.training = False
        yield
    finally:
        for layer, is_training in modes:
            layer.training = is_training


def iterate_inputs(batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the input of each batch, and raise if there is no batch."""
    is_empty = True
    for batch in batches:
        is_empty = False
        yield batch[0] if isinstance(batch, list | tuple) else batch
    if is_empty:
        raise OptionError(
            "`batches` is empty, so no statistics can be computed. An iterator may already be exhausted.",
            code="invalid_option",
            option="batches",
        )
