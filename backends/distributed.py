"""torch.distributed.checkpoint, with the files that trainers put beside it.

Its own files are a pickled index, and data files in which `torch.save` archives lie end to end.
"""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from averager.dtypes import ITEMSIZES
from averager.engine.draft import Draft, Segment, get_total_size
from averager.errors import FormatError
from averager.formats import registry
from averager.formats.directory_layout import is_trainer_state_name
from averager.formats.protocol import Document, Format
from averager.storage import paths
from averager.storage.files import File, ReadBatch, Region
from averager.storage.places import Place
from averager.storage.threads import map_in_threads
from averager.tensors.geometry import Shape, TensorPart
from averager.tensors.lazy import Tensor, create_unsupported_tensor
from averager.tensors.tree import MAX_DEPTH, KeyPath, format_key_path, get_children, to_builtin_value

from .archives.members import ArchiveMember
from .directories.model_directory import DirectoryContents, load_directory
from .directories.sidecars import merge_draft
from .errors import create_missing_rank_error, translate_parse_errors
from .pickles.nodes import Call, DeferredValue, Global
from .pickles.reader import Unpickler
from .pickles.writer import Pickler
from .tiles import join_tiles
from .torch import reader, writer

_INDEX = ".metadata"
_PACKAGE = "torch.distributed.checkpoint"
_OUTPUT_DATA_FILE = "__0_0.distcp"
_OWN_FILE = re.compile(r".*\.distcp|(__\d+|\d+)?\.metadata")
# Lightning and Megatron keep all that is not sharded in one of these. It is merged into the tree's root.
_COMMON_FILES = ("meta.pt", "common.pt")
_MEGATRON_COMMON_STATE = "common_state/shard_0_1"  # replaces common.pt in later versions
_MEGATRON_TRAINING_STATE = re.compile(
    r"(chained_\d+\.)?(optimizer[./]|rng_state/|rerun_state_machine_state/)"
)


class _IndexEntry(NamedTuple):
    name: str  # by which loaders request the value
    saved_key: KeyPath  # in the nested state dict that was saved
    is_tensor: bool


@dataclass
class _Details:
    contents: DirectoryContents
    index_version: Any
    entries: dict[KeyPath, _IndexEntry] = field(default_factory=dict)  # by key in the tree
    common_file: str = ""
    common_keys: Sequence[Any] = ()


class DistributedFormat(Format):
    name = "distributed"

    def recognise(self, place: Place) -> bool:
        return any(name.endswith(".distcp") for name in place.names)

    def list_parts(self, directory: Place) -> Sequence[str]:
        own_files = sorted(filter(_OWN_FILE.fullmatch, directory.names))
        return [*own_files, *(name for name in _COMMON_FILES if name in directory.names)]

    def load(self, place: Place) -> Document:
        _require_index(place)
        index = (place / _INDEX).file
        with translate_parse_errors(index.label, "distributed checkpoint"):
            fields = Unpickler(Region.from_file(index), window=1 << 22).load().attributes
            storage = _Storage(place, fields["storage_data"])
            values = list(_iter_values(fields, storage))
        own_files = list(filter(_OWN_FILE.fullmatch, place.names))
        common_file = next((name for name in _COMMON_FILES if name in place.names), "")
        document = load_directory(place, self, claimed={common_file, *own_files})
        document.files = [index, *storage.files.values(), *document.files]
        unused_files = [name for name in own_files if name != _INDEX and name not in storage.files]
        document.omitted = [*document.omitted, *unused_files]
        document.required = [*document.required, _MEGATRON_COMMON_STATE]
        document.details = _Details(document.details, fields.get("version"))
        with translate_parse_errors(index.label, "distributed checkpoint"):
            _insert_values(document, values)
        if common_file:
            _merge_common_file(document, place / common_file)
        return document

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        """Write one unsharded data file, which `dcp.load` shards for any number of ranks."""
        assert like is not None  # no suffix names this format
        details: _Details = like.details
        state = dict(get_children(tree) or {})
        other_files = {name: state.pop(name) for name in list(state) if name in details.contents}
        draft = details.contents.draft(other_files, like)
        if details.common_file:
            common = {name: state.pop(name) for name in details.common_keys if name in state}
            merge_draft(draft, registry.get_format("torch").draft(common, None), details.common_file)
        merge_draft(draft, _draft_data_and_index(_iter_leaves(state, details.entries), details.index_version))
        draft.loader = f"{_PACKAGE}.load(state_dict, checkpoint_id={{path}})"
        return draft


FORMAT = DistributedFormat()


def _require_index(directory: Place) -> None:
    label = directory.label
    if _INDEX in directory.names:
        return
    if "__0.metadata" in directory.names:
        raise _create_layout_error(label, "one index per rank", "Save it with use_collectives=True.")
    if any(re.fullmatch(r"\d+\.metadata", name) for name in directory.names):
        remedy = "Load it with paddle.distributed.load_state_dict, and save the state dict with paddle.save."
        raise _create_layout_error(label, "Paddle's format", remedy)
    raise FormatError(
        f"{label} has no {_INDEX}, so it may be incomplete. Save it again.",
        code="incomplete_checkpoint",
        path=label,
    )


def _create_layout_error(label: str, layout: str, remedy: str) -> FormatError:
    return FormatError(
        f"The distributed checkpoint {label} uses {layout}, which is not supported. {remedy}",
        code="unsupported_layout",
        path=label,
        layout=layout,
    )


# Reading.


class _ArchivedTensor(Tensor):
    """One `torch.save` archive. It is indexed on the first read, so that planning need not open it."""

    __slots__ = ("_stored", "archive", "name")

    def __init__(self, dtype: str, shape: Shape, archive: Region, name: str) -> None:
        super().__init__(dtype, shape)
        if self.nbytes > archive.size:
            raise ValueError(f"its shape needs {self.nbytes} bytes, but {archive.size} are stored")
        self.archive, self.name = archive, name
        self._stored: Tensor | None = None

    def is_stored_in(self, region: Region) -> bool:
        return region.file is self.archive.file and 0 <= region.start - self.archive.start < self.archive.size

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        if self._stored is None:
            stored, label = reader.read_checkpoint(self.archive)[0], self.archive.file.label
            if not isinstance(stored, Tensor) or (stored.dtype, stored.shape) != (self.dtype, self.shape):
                raise FormatError(
                    f"Tensor {self.name!r} in {label} does not match {_INDEX}. Copy the checkpoint again.",
                    code="corrupt_file",
                    path=label,
                    tensor=self.name,
                )
            self._stored = stored
        self._stored.read(part, out, batch)


class _ArchivedObject(DeferredValue):
    """A value that is not a tensor, in an archive of its own."""

    def __init__(self, archive: Region) -> None:
        self._archive = archive

    def load_value(self) -> Any:
        return reader.read_checkpoint(self._archive)[0]


class _Storage:
    """Locates the chunks that the index lists in the data files."""

    def __init__(self, directory: Place, storage_data: dict[Call, Call]) -> None:
        self._locations = {_parse_chunk_key(key): info.attributes for key, info in storage_data.items()}
        names = sorted({location["relative_path"] for location in self._locations.values()})
        if unsafe := [name for name in names if name.startswith(".") or set(name) & set("/\\:\0")]:
            raise ValueError(f"the data file {unsafe[0]!r} is outside the checkpoint")
        if missing := [name for name in names if name not in directory.names]:
            raise create_missing_rank_error(directory.label, missing)
        is_remote = paths.is_url(directory.path)
        files = map_in_threads(lambda name: (directory / name).file, names, remote=is_remote)
        self.files = dict(zip(names, files, strict=True))
        self._load_safetensors = functools.cache(_load_embedded_safetensors)

    def get_value(self, name: str, fields: Any) -> Tensor | _ArchivedObject:
        if "chunks" not in fields:
            return _ArchivedObject(self._get_region(name, None))
        properties = fields["properties"]
        dtype = (properties.attributes.get("dtype") or properties.state[0]).name
        if dtype not in ITEMSIZES:
            return create_unsupported_tensor(dtype)
        tiles = []
        for chunk in to_builtin_value(fields["chunks"]):
            offsets, shape = (reader.parse_shape(chunk.attributes[key]) for key in ("offsets", "sizes"))
            if 0 not in shape:
                tiles.append((offsets, self._get_chunk(name, dtype, offsets, shape)))
        return join_tiles(dtype, reader.parse_shape(fields["size"]), tiles)

    def _get_chunk(self, name: str, dtype: str, offsets: Shape, shape: Shape) -> Tensor:
        region = self._get_region(name, offsets)
        if region.size != math.prod(shape) * ITEMSIZES[dtype]:
            return _ArchivedTensor(dtype, shape, region, name)
        # There is no room for an archive around the values, so the rest of the file is in safetensors format.
        tensor: Tensor = self._load_safetensors(region.file, region.start)[name]
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError("its dtype or shape does not match the index")
        return tensor

    def _get_region(self, name: str, offsets: Shape | None) -> Region:
        location = self._locations[name, offsets]
        file = self.files[location["relative_path"]]
        if location.get("transform_descriptors"):
            raise _create_layout_error(file.label, "compression", "Save it without extensions.")
        return Region.from_file(file).part(int(location["offset"]), int(location["length"]))


def _parse_chunk_key(key: Call) -> tuple[str, Shape | None]:
    fields: Any = key.attributes
    offsets = fields.get("offset")
    return fields["fqn"], None if offsets is None else reader.parse_shape(offsets)


def _load_embedded_safetensors(file: File, start: int) -> Any:
    region = Region.from_file(file).part(start, file.size - start)
    return registry.get_format("safetensors").load(ArchiveMember(file.label, "", lambda _: region)).tree


def _iter_values(fields: Any, storage: _Storage) -> Iterator[tuple[_IndexEntry, Any]]:
    saved_keys = fields.get("planner_data") or {}
    for name, metadata in fields["state_dict_metadata"].items():
        saved_key = tuple(saved_keys.get(name) or (name,))
        if len(saved_key) > MAX_DEPTH:
            raise ValueError(f"{name!r} is nested more than {MAX_DEPTH} levels deep")
        try:
            value = storage.get_value(name, metadata.attributes)
        except ValueError as error:
            raise ValueError(f"tensor {name!r}: {error}") from None
        yield _IndexEntry(name, saved_key, isinstance(value, Tensor)), value


def _insert_values(document: Document, values: Iterable[tuple[_IndexEntry, Any]]) -> None:
    metadata = to_builtin_value(document.tree.get("metadata.json"))
    is_megatron = isinstance(metadata, dict) and "sharded_backend" in metadata
    for entry, value in values:
        key = _get_megatron_key(entry.name) if is_megatron else entry.saved_key
        is_training_state = any(is_trainer_state_name(str(component)) for component in key[:-1])
        parent = document.tree
        for component in key[:-1]:
            parent = parent.setdefault(component, {})
        is_needed = isinstance(value, _ArchivedObject) and not is_training_state
        parent[key[-1]] = value.load_value() if is_needed else value
        document.details.entries[key] = entry
    if isinstance(common_state := document.tree.get(_MEGATRON_COMMON_STATE), list):
        document.facts = get_children(common_state[0]) or {}


def _get_megatron_key(name: str) -> KeyPath:
    """Megatron's names are flat. The weights and the training state get a branch each."""
    if name == _MEGATRON_COMMON_STATE:
        return (name,)
    return ("optimizer_0" if _MEGATRON_TRAINING_STATE.match(name) else "state_dict"), name


def _merge_common_file(document: Document, file: Place) -> None:
    common = registry.load_document(file)
    entries = get_children(common.tree) or {}
    if duplicate := next((key for key in entries if key in document.tree), None):
        raise FormatError(
            f"The key {duplicate!r} is both in {file.label} and in the distributed checkpoint. Remove one.",
            code="duplicate_key",
            path=file.label,
            key=duplicate,
        )
    document.tree.update(entries)
    document.files += common.files
    document.details.common_file, document.details.common_keys = file.name, list(entries)


# Writing.


def _iter_leaves(
    node: Any, entries: Mapping[KeyPath, _IndexEntry], key: KeyPath = ()
) -> Iterator[tuple[_IndexEntry, Any]]:
    for component, child in (get_children(node) or {}).items():
        child_key = (*key, component)
        if child_key in entries:
            yield entries[child_key], child
        elif get_children(child) is None:
            yield _IndexEntry(format_key_path(child_key, "."), child_key, isinstance(child, Tensor)), child
        else:
            yield from _iter_leaves(child, entries, child_key)


def _draft_data_and_index(leaves: Iterable[tuple[_IndexEntry, Any]], version: Any) -> Draft:
    data: list[Segment] = []
    draft = Draft({_OUTPUT_DATA_FILE: data})
    metadata, storage_data, saved_keys, offset = {}, {}, {}, 0
    for (name, saved_key, is_tensor), leaf in leaves:
        chunk_key: dict[str, Any] = {"fqn": name, "index": None}
        if is_tensor:
            chunk_key |= {"index": 0, "offset": _build_size([0] * len(leaf.shape))}
        metadata[name] = _build_tensor_metadata(leaf) if is_tensor else _build_object("BytesStorageMetadata")
        segments, foreign = writer.build_checkpoint(leaf, 2)
        size = get_total_size(segments)
        location = {"relative_path": _OUTPUT_DATA_FILE, "offset": offset, "length": size}
        storage_info = _build_object("_StorageInfo", location, "filesystem")
        storage_data[_build_object("MetadataIndex", chunk_key)] = storage_info
        saved_keys[name] = saved_key
        data += segments
        offset += size
        draft.foreign |= foreign
    fields: dict[str, Any] = {"state_dict_metadata": metadata, "planner_data": saved_keys}
    fields |= {"storage_data": storage_data} | ({"version": version} if isinstance(version, str) else {})
    draft.files[_INDEX] = list(Pickler(4, lambda tensor: None).dump(_build_object("Metadata", fields)))
    return draft


def _build_object(class_name: str, state: Any = None, module: str = "metadata") -> Call:
    call = Call(Global(f"{_PACKAGE}.{module}", class_name), new=True)
    call.state = state
    return call


def _build_size(shape: Iterable[int]) -> Call:
    return Call(Global("torch", "Size"), ((*shape,),))


def _build_tensor_metadata(tensor: Tensor) -> Call:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    state = Global("torch", tensor.dtype), strided, False, contiguous, False
    size, offsets = _build_size(tensor.shape), _build_size([0] * len(tensor.shape))
    chunk = _build_object("ChunkStorageMetadata", {"offsets": offsets, "sizes": size})
    fields = {"properties": _build_object("TensorProperties", state), "size": size, "chunks": [chunk]}
    return _build_object("TensorStorageMetadata", fields)
