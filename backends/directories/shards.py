"""Weights that are spread over files: by an index of tensor names, or by rank."""

import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from averager.engine.draft import Draft
from averager.errors import FormatError
from averager.formats import registry
from averager.formats.protocol import Document
from averager.storage import paths
from averager.storage.files import File, create_corrupt_file_error
from averager.storage.places import Place
from averager.storage.text import read_json
from averager.storage.threads import map_in_threads
from averager.tensors.geometry import Shape
from averager.tensors.lazy import Tensor, require_readable
from averager.tensors.tree import get_children

from ..errors import create_missing_rank_error, translate_parse_errors
from ..tiles import join_tiles
from .sidecars import encode_json, merge_draft

RANK_SHARD = re.compile(r"shard-(\d+)-model-\d+-of-\d+\.safetensors")  # of HuggingFaceStorageWriter


class ShardIndex(NamedTuple):
    fields: dict[str, Any]  # the whole JSON object
    shard_names: list[str]


def read_shard_index(index: Place) -> ShardIndex:
    """Read the index of Hugging Face or of Keras. Every shard must be a file beside it."""
    fields = read_json(index.file)
    weight_map = fields.get("weight_map") if isinstance(fields, dict) else None
    if not (weight_map and isinstance(weight_map, dict) and isinstance(fields.get("metadata") or {}, dict)):
        raise create_corrupt_file_error(index.label, "has no valid weight_map", "Save the model again")
    names = [
        name for entry in weight_map.values() for name in (entry if isinstance(entry, list) else [entry])
    ]
    listing = index.parent.names
    for name in names:
        if not isinstance(name, str) or listing.get(name) is not False:  # so no name leaves the directory
            raise FormatError(
                f"The shard {name!r} of {index.label} is not in its directory. Copy the checkpoint again.",
                code="missing_shard",
                path=index.label,
                shard=name,
            )
    return ShardIndex(fields, list(dict.fromkeys(names)))


class WeightEntry(NamedTuple):
    """An entry of a directory's tree that contains weights: a file, a subdirectory, or indexed shards."""

    paths: list[str]  # relative to the checkpoint
    index_path: str = ""
    index_fields: dict[str, Any] | None = None

    def draft(self, node: Any, parts: Mapping[str, Document]) -> Draft:
        draft, trees = Draft({}), dict.fromkeys(self.paths, node)
        if self.index_fields is not None:
            tensors = get_children(node) or {}
            weight_map = _assign_shards(list(tensors), self.index_fields["weight_map"])
            shard_paths, trees = {path.rpartition("/")[2]: path for path in self.paths}, {}
            for name, shard in weight_map.items():
                trees.setdefault(shard_paths[shard], {})[name] = tensors[name]
            total_size = sum(tensor.nbytes for tensor in tensors.values())
            metadata = (self.index_fields.get("metadata") or {}) | {"total_size": total_size}
            fields = self.index_fields | {"metadata": metadata, "weight_map": weight_map}
            draft.files[self.index_path] = encode_json(fields)
        for path, tree in trees.items():
            like = parts[path]
            assert like.format is not None
            merge_draft(draft, like.format.draft(tree, like), path)
        return draft


def _assign_shards(names: list[str], weight_map: Mapping[str, str]) -> dict[str, str]:
    """Shard the tensors as the input was. A renamed tensor goes to the shard of its position."""
    shards = list(weight_map.values())
    return {
        name: weight_map.get(name) or shards[min(position, len(shards) - 1)]
        for position, name in enumerate(names)
    }


class ShardedWeights(NamedTuple):
    tensors: dict[str, Tensor]
    index_fields: dict[str, Any]  # with every tensor in its weight_map
    documents: dict[str, Document]  # by file name, without their trees
    omitted: list[str]  # entries of the shards that are no tensors, or that the index assigns to another


def load_indexed_shards(index: Place) -> ShardedWeights:
    fields, names = read_shard_index(index)
    documents = dict(zip(names, _load_documents(index.parent, names), strict=True))
    contents = {shard: get_children(document.tree) or {} for shard, document in documents.items()}
    weight_map = fields["weight_map"]
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or not isinstance(contents[shard].get(name), Tensor):
            raise FormatError(
                f"Tensor {name!r} is not in the shard {shard!r}, which {index.label} specifies for it. "
                "Copy the checkpoint again.",
                code="corrupt_file",
                path=index.label,
                tensor=name,
            )
    omitted = []
    for shard, entries in contents.items():
        documents[shard].tree = None
        for name, node in entries.items():  # loaders also take the tensors that the index does not list
            if not isinstance(node, Tensor) or weight_map.setdefault(name, shard) != shard:
                omitted.append(f"{shard}/{name}")
    tensors = {name: contents[shard][name] for name, shard in weight_map.items()}
    return ShardedWeights(tensors, fields, documents, omitted)


def _load_documents(directory: Place, names: Sequence[str]) -> list[Document]:
    is_remote = paths.is_url(directory.path)
    return map_in_threads(lambda name: registry.load_document(directory / name), names, remote=is_remote)


def load_rank_shards(directory: Place, names: Sequence[str]) -> tuple[dict[str, Tensor], list[File]]:
    """Join shards without an index, whose headers specify the offsets of their tensors."""
    documents = _load_documents(directory, names)
    tiles: dict[str, dict[Shape, Tensor]] = {}
    with translate_parse_errors(directory.label, "distributed checkpoint"):
        ranks = {int(name.split("-")[1]) for name in names}
        if missing := sorted(set(range(1, len(ranks) + 1)) - ranks):
            raise create_missing_rank_error(directory.label, [f"shard-{rank:05}" for rank in missing])
        for document in documents:
            sharding = json.loads(document.facts["DCP_SHARDING_INFO"])
            for name, tile in document.tree.items():
                require_readable(tile, name, directory.label)
                tiles.setdefault(name, {})[tuple(map(int, sharding[name]["saved_offsets"]))] = tile
        tensors = {name: _join_rank_tiles(tensor_tiles) for name, tensor_tiles in tiles.items()}
    return tensors, [file for document in documents for file in document.files]


def _join_rank_tiles(tiles: dict[Shape, Tensor]) -> Tensor:
    dtypes = {tile.dtype for tile in tiles.values()}
    if len(dtypes) > 1:
        raise ValueError("the shards of a tensor differ in dtype")
    stops = [list(map(operator.add, offsets, tile.shape)) for offsets, tile in tiles.items()]
    shape = tuple(map(max, zip(*stops, strict=True)))
    return join_tiles(dtypes.pop(), shape, list(tiles.items()))
