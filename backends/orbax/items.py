"""One item of an Orbax checkpoint: a tree of arrays, which `_METADATA` describes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from averager.engine.draft import Segment
from averager.errors import FormatError
from averager.storage.files import File
from averager.storage.places import Place, is_safe_relative_path
from averager.storage.text import read_json
from averager.tensors.geometry import Shape
from averager.tensors.lazy import Tensor, require_readable
from averager.tensors.tree import MAX_DEPTH, KeyPath

from ..directories.sidecars import copy_sidecar
from ..extras import import_extra
from . import stores, zarr

METADATA = "_METADATA"
STRINGS = "_strings.json"
COMMIT_MARKER = "commit_success.txt"
_COPIED_FILES = ("_sharding", STRINGS, "array_metadatas", "descriptor", COMMIT_MARKER)
_OCDBT_ENTRY = re.compile(r"d|manifest\.ocdbt|ocdbt\.\w+")
_NON_ARRAY_TYPES = {"string", "None", "Dict", "List", "Tuple", "NamedTuple"}


class ArrayOrigin(NamedTuple):
    """The `origin` of a tensor, by which a flat state dict is written back into the tree."""

    key: KeyPath


class _Leaf(NamedTuple):
    metadata_key: str
    key: KeyPath
    is_array: bool
    is_skipped: bool

    @property
    def name(self) -> str:
        return ".".join(self.key)


class Item:
    """`prefix` is the item's key in the checkpoint's tree, and is empty if the item is the checkpoint."""

    def __init__(self, directory: Place, prefix: KeyPath) -> None:
        self.directory, self.prefix = directory, prefix
        self.chunk_shapes: dict[KeyPath, Shape] = {}  # by key in the checkpoint
        self.files: list[File] = []
        self.other_names: list[str] = []  # the entries of `directory` that are not Orbax's

    def read_arrays(self) -> dict[KeyPath, Tensor]:
        """Return the arrays by their keys in the checkpoint, and set the attributes."""
        label, metadata = self.directory.label, self._read_metadata()
        import_extra("zstandard", "orbax", label)
        is_ocdbt = metadata.get("use_ocdbt") or stores.OCDBT_MANIFEST in self.directory.names
        store = (stores.OcdbtStore if is_ocdbt else stores.DirectoryStore)(self.directory)
        stores_all_chunks = bool(metadata.get("store_array_data_equal_to_fill_value"))
        tensors, own_names = {}, {METADATA, *_COPIED_FILES}
        for leaf in _parse_leaves(metadata):
            if not leaf.is_array:
                continue
            if leaf.is_skipped:
                raise FormatError(
                    f"Tensor {leaf.name!r} of {label} is not stored as an array. Save it with a newer Orbax.",
                    code="unsupported_layout",
                    path=label,
                    tensor=leaf.name,
                )
            if not is_safe_relative_path(leaf.name) or len(leaf.key) > MAX_DEPTH:
                raise ValueError(f"the tensor name {leaf.name!r} is an unsafe path, or is nested too deeply")
            key = (*self.prefix, *leaf.key)
            tensor, chunk_shape = zarr.read_array(store, leaf.name, stores_all_chunks=stores_all_chunks)
            tensor.origin, tensors[key], self.chunk_shapes[key] = ArrayOrigin(key), tensor, chunk_shape
            own_names.add(leaf.name.partition("/")[0])
        own_names |= set(filter(_OCDBT_ENTRY.fullmatch, self.directory.names)) if is_ocdbt else set()
        self.files, self.other_names = store.files, sorted(self.directory.names.keys() - own_names)
        return tensors

    def build_files(self, tensors: Mapping[KeyPath, Tensor]) -> dict[str, list[Segment]]:
        """Return the item's files, if it has any of `tensors`. Plain zarr has offsets known in advance."""
        metadata = self._read_metadata()
        leaves = _parse_leaves(metadata)
        kept_arrays = [leaf for leaf in leaves if (*self.prefix, *leaf.key) in tensors]
        if not kept_arrays:
            return {}
        files: dict[str, list[Segment]] = {}
        for leaf in kept_arrays:
            key = (*self.prefix, *leaf.key)
            require_readable(tensors[key], leaf.name, self.directory.label)
            array_files = zarr.build_array(tensors[key], self.chunk_shapes[key])
            files |= {f"{leaf.name}/{path}": segments for path, segments in array_files.items()}
        if len(kept_arrays) < sum(leaf.is_array for leaf in leaves):
            _remove_dropped_leaves(metadata, leaves, kept_arrays)
        metadata |= {"use_ocdbt": False, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
        files[METADATA] = [json.dumps(metadata).encode()]
        for name in filter(self.directory.names.__contains__, _COPIED_FILES):
            files.update(copy_sidecar(self.directory / name, name))
        return {"/".join((*self.prefix, path)): segments for path, segments in files.items()}

    def _read_metadata(self) -> Any:
        return read_json((self.directory / METADATA).file)


def _parse_leaves(metadata: Any) -> list[_Leaf]:
    leaves = []
    for metadata_key, fields in metadata["tree_metadata"].items():
        key, value = tuple(str(entry["key"]) for entry in fields["key_metadata"]), fields["value_metadata"]
        is_array = value["value_type"] not in _NON_ARRAY_TYPES
        leaves.append(_Leaf(metadata_key, key, is_array, bool(value.get("skip_deserialize"))))
    return leaves


def _remove_dropped_leaves(metadata: Any, leaves: list[_Leaf], kept_arrays: list[_Leaf]) -> None:
    """The empty leaves in a kept branch stay, since Orbax cannot restore a list that has a gap."""
    branches = {leaf.key[0] for leaf in kept_arrays}
    kept = {*kept_arrays, *(leaf for leaf in leaves if not leaf.is_array and leaf.key[0] in branches)}
    entries = metadata["tree_metadata"]
    metadata["tree_metadata"] = {
        leaf.metadata_key: entries[leaf.metadata_key] for leaf in leaves if leaf in kept
    }
    metadata.pop("value_metadata_tree", None)  # it would still list the dropped leaves
