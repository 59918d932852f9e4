"""Reads a directory into one tree, with an entry for each file by its path, and drafts such a tree.

Shards count as one entry. Every file is either in the tree or in `Document.omitted`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from averager.engine.draft import Draft
from averager.errors import FormatError, OutputError, UnknownFormatError, format_name_list
from averager.formats import directory_layout as layout
from averager.formats import registry
from averager.formats.protocol import Document, Format, SidecarFile
from averager.formats.words import MAIN_KEYS, normalize_key
from averager.storage.files import File
from averager.storage.places import Place
from averager.tensors.tree import TreeWalker, get_children

from .. import numpy_files
from ..errors import TorchScriptError
from . import shards, sidecars
from .loaders import format_loader
from .settings import find_setting
from .shards import WeightEntry

MAX_ENTRIES = 20_000


class DirectoryFormat(Format):
    name = "model directory"
    is_single_part = False

    def recognise(self, place: Place) -> bool:
        return bool(self.list_parts(place))

    def list_parts(self, directory: Place) -> Sequence[str]:
        weight_files = layout.find_weight_files(directory.names) or layout.find_rank_files(directory.names)
        subdirectories = [name for name, is_directory in directory.names.items() if is_directory]
        components = list(filter(layout.is_component, subdirectories))
        main_components = [name for name in components if name in layout.MAIN_COMPONENTS]
        if not weight_files and not any(registry.detect_format(directory / name) for name in main_components):
            return []
        if "adapter_config.json" in directory.names:
            components += [name for name in subdirectories if _is_second_adapter(directory, name)]
        return [*weight_files, *components, *filter(layout.is_trainer_state_name, subdirectories)]

    def load(self, place: Place) -> Document:
        if not layout.find_weight_files(place.names) and (rank_files := layout.find_rank_files(place.names)):
            raise FormatError(
                f"In {place.label}, each of {format_name_list(rank_files, 3)} contains one rank's part of "
                "the weights, which only the model's code can join. Save a full state dict, or use "
                "torch.distributed.checkpoint.",
                code="per_rank_files",
                path=place.label,
            )
        rank_shards = list(filter(shards.RANK_SHARD.fullmatch, place.names))
        document = load_directory(place, self, claimed=rank_shards)
        if rank_shards and not any(map(layout.is_standard_weight_file, document.tree)):
            add_weights(document, "model.safetensors", *shards.load_rank_shards(place, rank_shards))
        else:
            document.omitted = [*document.omitted, *rank_shards]
        return document

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        assert like is not None  # no suffix names this format
        contents: DirectoryContents = like.details
        return contents.draft(tree, like)


FORMAT = DirectoryFormat()


def _is_second_adapter(directory: Place, name: str) -> bool:
    inside_checkpoint = layout.is_checkpoint_directory_name(directory.name)
    is_excluded = layout.is_excluded_subdirectory(directory, name, inside_checkpoint=inside_checkpoint)
    return not is_excluded and "adapter_config.json" in (directory / name).names


@dataclass
class DirectoryContents:
    """The `details` of a directory's document."""

    weights: dict[str, WeightEntry] = field(default_factory=dict)
    sidecar_paths: set[str] = field(default_factory=set)

    def __contains__(self, path: object) -> bool:
        return path in self.weights or path in self.sidecar_paths

    def draft(self, tree: Any, like: Document) -> Draft:
        tree = get_children(tree) or {}
        if tree and self.weights and not any(path in self for path in tree):  # one flat state dict
            main_paths = [path for path in self.weights if normalize_key(path) in MAIN_KEYS]
            tree = {(main_paths or list(self.weights))[0]: tree}
        draft = Draft({}, loader=format_loader(tree))
        for path, node in sidecars.update_config_dtypes(tree).items():
            if path in self.weights:
                _reject_compressed_archive(path)
                sidecars.merge_draft(draft, self.weights[path].draft(node, like.parts))
            elif not isinstance(node, SidecarFile):
                draft.files[path] = sidecars.encode_json(node)
            elif path == layout.SPEECHBRAIN_RECORD:
                sidecars.merge_draft(draft, sidecars.draft_speechbrain_record(node.place))
            else:
                draft.files.update(sidecars.copy_sidecar(node.place, path))
        return draft


def _reject_compressed_archive(path: str) -> None:
    if path.lower().endswith((".gz", ".tgz")):
        raise OutputError(
            f"{path} contains weights, but a compressed archive cannot be written. Unpack it in every input, "
            "or write a .safetensors file.",
            code="unwritable_member",
            path=path,
        )


def load_directory(directory: Place, format: Format, claimed: Collection[str] = ()) -> Document:
    """Load every entry of `directory` except those in `claimed`, which `format` reads itself."""
    reader = _DirectoryReader(directory)
    reader.add_directory(directory, "", claimed)
    files, notes, required = list[File](), list[str](), list[str]()
    for path, part in reader.parts.items():
        files += part.files
        notes += part.notes
        required += [f"{path}/{glob}" for glob in part.required]
        reader.omitted += [f"{path}/{name}" for name in part.omitted]
        reader.settings |= {f"{path}/{name}": setting for name, setting in part.settings.items()}
    return Document(
        reader.tree,
        format,
        files,
        reader.contents,
        is_average=registry.MANIFEST_NAME in directory.names,
        settings=reader.settings,
        notes=notes,
        required=required,
        parts=reader.parts,
        omitted=reader.omitted,
    )


def add_weights(document: Document, path: str, tensors: Mapping[str, Any], files: Sequence[File]) -> None:
    """Add tensors that were read from several ranks' `files`, to be written as one safetensors file."""
    contents: DirectoryContents = document.details
    contents.sidecar_paths.discard(path)
    document.tree[path], contents.weights[path] = dict(tensors), WeightEntry([path])
    part = Document(None, registry.get_format("safetensors"), list(files), facts={"format": "pt"})
    document.parts = {**document.parts, path: part}
    document.files += files


def add_sidecar(document: Document, path: str, sidecar: Place) -> None:
    """Add a claimed file or directory, to be copied unchanged."""
    document.tree[path] = SidecarFile(sidecar)
    document.details.sidecar_paths.add(path)


class _DirectoryReader:
    def __init__(self, root: Place) -> None:
        self._root = root
        self.contents = DirectoryContents()
        self.tree: dict[str, Any] = {}
        self.parts: dict[str, Document] = {}  # without their trees
        self.settings: dict[str, Any] = {}
        self.omitted: list[str] = []

    def add_directory(self, directory: Place, prefix: str, claimed: Collection[str] = ()) -> None:
        if len(self.tree) + len(directory.names) > MAX_ENTRIES:
            raise FormatError(
                f"With {directory.label}, the checkpoint has more than {MAX_ENTRIES:,} files. "
                "Move unrelated files out of the checkpoint.",
                code="limit_exceeded",
                path=directory.label,
            )
        files = [name for name in layout.list_visible_files(directory.names) if name not in claimed]
        self._add_files(directory, files, prefix)
        for name, is_directory in directory.names.items():
            if name in claimed or name == registry.MANIFEST_NAME:
                continue
            if layout.is_portable_hidden_entry(name):
                self._add_sidecar(directory / name, prefix + name)
            elif name.startswith("."):
                self.omitted.append(prefix + name)
            elif is_directory:
                self._add_subdirectory(directory, name, prefix + name)

    def _add_files(self, directory: Place, names: list[str], prefix: str) -> None:
        stale = layout.find_stale_files(directory.names)
        model_files = [name for name in names if not layout.is_trainer_state_name(name)]
        index_names = list(filter(layout.get_unsharded_name, model_files))
        shard_names = set(filter(layout.is_shard, model_files))
        if shard_names and not index_names:
            raise FormatError(
                f"{directory.label} has shards but no index, so it may be incomplete. Save it again.",
                code="incomplete_checkpoint",
                path=directory.label,
            )
        for name in index_names:
            if name not in stale:
                self._add_shards(directory / name, prefix)
        for name in names:
            if prefix + name in self.parts:  # an index lists it
                continue
            if name in stale or name in shard_names:
                self.omitted.append(prefix + name)
            elif name not in index_names:
                self._add_file(directory / name, prefix + name)

    def _add_shards(self, index: Place, prefix: str) -> None:
        path, sharded = f"{prefix}{layout.get_unsharded_name(index.name)}", shards.load_indexed_shards(index)
        documents = {prefix + name: document for name, document in sharded.documents.items()}
        self.tree[path] = sharded.tensors
        self.contents.weights[path] = WeightEntry(list(documents), prefix + index.name, sharded.index_fields)
        self.parts |= documents
        self.omitted += [prefix + name for name in sharded.omitted]

    def _add_file(self, file: Place, path: str) -> None:
        is_standard = layout.is_standard_weight_file(file.name)
        try:
            document = registry.load_document(file) if is_standard else _load_if_weights(file)
        except TorchScriptError:  # an export
            self.omitted.append(path)
            return
        if document is None:
            self._add_sidecar(file, path)
        elif document.is_average and not is_standard and normalize_key(file.name) not in MAIN_KEYS:
            self.omitted.append(path)
        else:
            self._add_weights(document, path)

    def _add_subdirectory(self, parent: Place, name: str, path: str) -> None:
        inside_checkpoint = layout.is_checkpoint_directory_name(self._root.name)
        if layout.is_excluded_subdirectory(parent, name, inside_checkpoint=inside_checkpoint):
            self.omitted.append(f"{path}/")
            return
        directory = parent / name
        sidecars.check_directory_depth(directory, path)
        if layout.is_trainer_state_name(name):
            self._add_sidecar(directory, path)
        elif (format := registry.detect_format(directory)) and format.is_single_part:
            self._add_weights(format.load(directory), path)
        else:
            self.add_directory(directory, f"{path}/")

    def _add_sidecar(self, sidecar: Place, path: str) -> None:
        self.tree[path] = SidecarFile(sidecar)
        self.contents.sidecar_paths.add(path)
        if setting := find_setting(sidecar, path, self._root):
            self.settings[path] = setting

    def _add_weights(self, document: Document, path: str) -> None:
        self.tree[path], document.tree = document.tree, None
        self.contents.weights[path] = WeightEntry([path])
        self.parts[path] = document


def _load_if_weights(file: Place) -> Document | None:
    """Return None for a sidecar. Content decides: weights can have any suffix, and a .pt file no tensors."""
    if registry.is_non_weight_file(file.name) or layout.is_trainer_state_name(file.name) or not file.head:
        return None
    if numpy_files.FORMAT.recognise(file):
        document = numpy_files.FORMAT.load(file)
    elif registry.may_contain_weights(file.name) or registry.detect_format(file):
        try:
            document = registry.load_document(file)
        except UnknownFormatError:
            if registry.may_contain_weights(file.name) and normalize_key(file.name) in MAIN_KEYS:
                raise
            return None
    else:
        return None
    return document if TreeWalker(file.label).contains_tensors(document.tree) else None
