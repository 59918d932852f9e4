"""Optimizer state that a format identifies as such."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from averager.tensors.tree import OpaqueObject


@dataclass(eq=False, repr=False)
class OptimizerState(OpaqueObject):
    """A subtree whose tensors are copied or dropped together, unless `key` selects some."""

    children: Mapping[Any, Any]
    is_training_state = True

    def get_children(self) -> Mapping[Any, Any]:
        return self.children

    def with_children(self, children: Mapping[Any, Any]) -> "OptimizerState":
        return OptimizerState(children)
