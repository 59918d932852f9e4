"""torch checkpoints, zip and legacy. Only the four helpers import torch, on first use."""

import re
from typing import TYPE_CHECKING, Any

from averager.engine.draft import Draft
from averager.errors import FormatError, format_name_list
from averager.formats.protocol import Document, Format
from averager.formats.registry import SUFFIXES
from averager.records import Note
from averager.storage.places import Place

from .. import zips
from ..errors import translate_parse_errors
from ..extras import create_lazy_accessors
from ..pickles.nodes import Call
from . import reader, writer

if TYPE_CHECKING:
    from .helpers import average_state_dict, load_average, to_state_dict, update_bn

__all__ = ["average_state_dict", "load_average", "to_state_dict", "update_bn"]

_DEEPSPEED_RANK_FILE = re.compile(r"(bf16_)?zero_pp_rank_\d+_?mp_rank_\d+_(model|optim)_states\.pt")


class TorchFormat(Format):
    name = "torch"
    framework = "torch"
    suffixes = SUFFIXES[name]

    def recognise(self, place: Place) -> bool:
        return zips.has_top_directory(place.head) or reader.is_legacy_format(place.head)

    def load(self, place: Place) -> Document:
        if _DEEPSPEED_RANK_FILE.fullmatch(place.name):
            raise FormatError(
                f"{place.label} contains only one DeepSpeed rank's partition. Pass its directory instead.",
                code="partial_checkpoint",
                path=place.label,
            )
        tree, protocol, is_average = reader.read_checkpoint(place.region)
        with translate_parse_errors(place.label, "torch"):
            return Document(
                tree, self, [place.region.file], protocol, is_average, notes=_create_module_notes(tree)
            )

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        protocol = like.details if like else 2
        segments, other_globals = writer.build_checkpoint(tree, protocol, mark=mark)
        load_options = ", weights_only=False" if other_globals or protocol > 2 else ""
        return Draft({"": segments}, other_globals, loader=f"torch.load({{path}}{load_options})")


def _create_module_notes(tree: Any) -> list[Note]:
    """List the tensors of pickled modules that are neither trained nor in a state dict, such as caches."""
    nodes = [tree, *tree.values()] if isinstance(tree, dict) else [tree]
    modules = [node for node in nodes if isinstance(node, Call) and node.is_model]
    names = [name for module in modules for name in module.find_unlisted_tensors(module.get_children() or {})]
    listed = format_name_list(names, 5)
    text = f"Tensors outside a pickled module's state dict are copied from the newest input: {listed}"
    return [Note(text, "copied")] if names else []


FORMAT = TorchFormat()
__dir__, __getattr__ = create_lazy_accessors(globals())
