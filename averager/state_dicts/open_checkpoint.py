"""One open checkpoint, with the results that every output from it shares."""

from collections import ChainMap
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from averager.errors import SelectionError, Suggestion
from averager.formats.protocol import Document
from averager.state_dicts import model_config, sampling
from averager.state_dicts.extraction import Conventions, StateDicts
from averager.state_dicts.names import Tensors, get_name_prefix
from averager.state_dicts.roles import is_ema_key
from averager.storage.places import Place
from averager.storage.text import read_json
from averager.tensors.lazy import Array, Tensor
from averager.tensors.tree import TreeWalker, format_key_path, get_node

_CONFIG_FILE = "config.json"
_SAMPLED_TENSORS = 8


@dataclass(eq=False)
class OpenCheckpoint:
    label: str  # for messages
    place: Place | None  # None for a mapping in memory
    document: Document
    state_dicts: StateDicts
    conventions: Conventions
    ema: bool  # whether the EMA weights are selected
    key: str | None = None  # set if one file contains several checkpoints

    @cached_property
    def weights(self) -> Tensors:
        return self.state_dicts.select_weights(self.ema)

    @cached_property
    def sample(self) -> Array:
        return sampling.sample_weights(self.weights)

    @cached_property
    def variant_sample(self) -> tuple[Array, Array]:
        return self.sample_variants()

    def sample_variants(self, *, every_tensor: bool = False) -> tuple[Array, Array]:
        """Return the raw and the EMA weights at the same positions, from the tensors that have an EMA."""
        state_dicts = self.state_dicts
        variants: tuple[dict[str, Tensor], ...] = ({}, {})
        for base, key, links in state_dicts.find_ema_pairs():
            prefix = "" if base == state_dicts.main else get_name_prefix(base)
            is_swapped = state_dicts.is_swapped(base)
            for name in links or state_dicts.by_key[base]:
                variants[is_swapped][prefix + name] = state_dicts.by_key[base][name]
                variants[not is_swapped][prefix + name] = state_dicts.by_key[key][
                    links[name] if links else name
                ]
        count = len(variants[0]) + 1 if every_tensor else _SAMPLED_TENSORS
        return sampling.sample_weights(variants[0], count), sampling.sample_weights(variants[1], count)

    @cached_property
    def settings(self) -> model_config.Settings:
        """Everything that must agree between inputs: from sidecar files, the container and the header."""
        header = model_config.extract_header_settings(self.document.facts, self.label)
        sources: list[Any] = [self.document.settings, self.state_dicts.settings, header]
        return ChainMap(*sources)

    @cached_property
    def producer(self) -> tuple[Any, list[Any]]:
        """The class that a model directory declares, and the versions of the libraries that saved it."""
        config_file = self.place is not None and self.place.is_folder and self.place.find(_CONFIG_FILE)
        config = read_json(config_file.file) if config_file else None
        fields = config if isinstance(config, dict) else {}
        return fields.get("architectures"), [fields[name] for name in fields if name.endswith("_version")]

    @property
    def is_remote(self) -> bool:
        return any(file.is_remote for file in self.document.files)

    def load_tree(self) -> Any:
        """Return the container. If it was released to save memory, it is indexed again and not kept."""
        document, tree = self.document, self.document.tree
        if tree is None and document.format and self.place:
            tree = document.format.load(self.place).tree
            for file in document.files:
                file.verify_unchanged()
        return tree if self.key is None else get_node(tree, (self.key,))

    def create_missing_variant_error(self, *, ema: bool) -> SelectionError:
        """Return the error for a checkpoint that has no EMA weights, or no raw weights."""
        message = f"{self.label} contains no {'EMA' if ema else 'raw'} weights."
        suggestions = [Suggestion("use the weights that it contains", ema=None)]
        tree = self.load_tree()
        for state_key in self.state_dicts.state_keys if ema else ():
            leaves = TreeWalker(self.label).iter_leaves(get_node(tree, state_key))
            parents = (key[:depth] for key, _ in leaves for depth in range(len(key)))
            if parent := next(filter(is_ema_key, parents), None):
                key = format_key_path((*state_key, *parent))
                message = (
                    f"The only EMA in {self.label} is optimizer state, at {key!r}. "
                    "It may be an average of the updates, or start from zero."
                )
                suggestions.append(Suggestion("average it anyway", key=key, ema=None))
                break
        return SelectionError(message, code="missing_variant", suggestions=suggestions, path=self.label)
