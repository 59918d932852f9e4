"""Averaging of adapters: the mean of their updates, or the error of the mean of their tensors."""

from averager.lora.averaging import AdapterAverager
from averager.lora.inputs import (
    describe_model,
    find_lora_modules,
    read_scales,
    validate_description,
    validate_model,
)
from averager.lora.merging import AdapterOptions
from averager.lora.ranks import create_estimate_note

__all__ = [
    "AdapterAverager",
    "AdapterOptions",
    "create_estimate_note",
    "describe_model",
    "find_lora_modules",
    "read_scales",
    "validate_description",
    "validate_model",
]
