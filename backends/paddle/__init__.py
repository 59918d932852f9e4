"""Paddle checkpoints. Only the four helpers import paddle, on first use."""

from typing import TYPE_CHECKING

from ..extras import create_lazy_accessors
from .pickled import PaddleFormat

if TYPE_CHECKING:
    from .helpers import average_state_dict, load_average, to_state_dict, update_bn

__all__ = ["average_state_dict", "load_average", "to_state_dict", "update_bn"]

FORMAT = PaddleFormat()
__dir__, __getattr__ = create_lazy_accessors(globals())
