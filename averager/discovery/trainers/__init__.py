"""Layouts: functions that correct a checkpoint's metadata where a trainer departs from convention."""

import copy
from dataclasses import replace
from typing import Protocol

from averager.discovery.candidates import Candidate
from averager.discovery.metadata import CONTAINER_SOURCE, Metadata, to_count
from averager.discovery.trainers import general, huggingface, lightning, sequence, vision
from averager.errors import AveragerError
from averager.formats import registry
from averager.records import Note


class Layout(Protocol):
    """A function that corrects the metadata of each checkpoint that is opened.

    Register it under the entry point group `averager.layouts`.

    Example:
        >>> from averager import Layout
        >>> def read_ledger(found):
        ...     ledger = found.folder and found.folder.read("ledger.json")
        ...     if ledger and found.name in ledger:
        ...         found.step, found.scores["drift"] = ledger[found.name]
        >>> layout: Layout = read_ledger
    """

    def __call__(self, found: Metadata, /) -> None:
        """Set the fields of `found` that the trainer stores in its own way."""


# Where two set the same field, the later one takes precedence.
_BUILT_IN_LAYOUTS = (
    *vision.LAYOUTS,
    *sequence.LAYOUTS,
    *huggingface.LAYOUTS,
    *lightning.LAYOUTS,
    *general.LAYOUTS,
)


def apply_layouts(metadata: Metadata, candidate: Candidate) -> Metadata:
    for layout in _BUILT_IN_LAYOUTS:
        layout(metadata)
    for name, plugin in registry.load_plugins("averager.layouts").items():
        try:
            metadata = _apply_plugin(plugin, metadata, candidate)
        except AveragerError:
            raise
        except Exception as error:
            if metadata.folder:
                message = f"the layout {name} failed with {type(error).__name__} and was ignored"
                metadata.folder.notes.append(Note(message, "layout", is_warning=True))
    return metadata


def _apply_plugin(plugin: Layout, metadata: Metadata, candidate: Candidate) -> Metadata:
    """Show the plug-in a copy that includes the generic values, and keep only what it changes."""
    step, epoch = (
        next(iter(metadata.counters[axis].values()), getattr(candidate.parsed, axis))
        for axis in ("step", "epoch")
    )
    before = replace(
        metadata,
        step=to_count(step) if metadata.step is None else metadata.step,
        epoch=epoch if metadata.epoch is None else metadata.epoch,
        scores={**({} if metadata.ignores_name_scores else candidate.parsed.scores), **metadata.scores},
        metric=metadata.metric or next(iter(metadata.configured_metrics), None),
        series=metadata.series or "raw",
    )
    after = replace(before, scores=dict(before.scores), modes=dict(before.modes))
    plugin(after)
    result = copy.copy(metadata)
    for name in ("step", "epoch", "index", "metric", "modes", "series", "skip"):
        if getattr(after, name) != getattr(before, name):
            setattr(result, name, getattr(after, name))
    if after.skip != before.skip:
        result.skip_kind = "layout"
    if after.scores != before.scores:
        result.scores, result.verified_scores = {}, set()
        result.set_scores(after.scores, CONTAINER_SOURCE, is_complete=True)
    return result
