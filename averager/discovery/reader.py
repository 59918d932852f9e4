"""Opens candidates and collects their metadata. No weights are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from averager.discovery import sidecars, trainers
from averager.discovery.candidates import Candidate, DiscoveryOptions
from averager.discovery.metadata import CONTAINER_SOURCE, Metadata, extract_metadata, list_leaves
from averager.errors import AccessError, AveragerError, ChangedError, FormatError
from averager.formats import registry
from averager.formats.protocol import Document
from averager.formats.words import BEST, EMA, LAST
from averager.records import Note, SkippedEntry, format_full_name
from averager.state_dicts.extraction import find_state_dicts
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.storage import paths
from averager.storage.threads import map_in_threads
from averager.tensors.packed import TensorPacker
from averager.tensors.tree import OpaqueObject, get_node

_MAX_UNPACKED_TENSORS = 200_000  # in all inputs together


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CheckpointInfo(Candidate):
    """A candidate that was opened, with its metadata."""

    input: OpenCheckpoint
    metadata: Metadata
    duplicates: Sequence["CheckpointInfo"] = ()  # other files with the same weights

    @property
    def full_name(self) -> str:
        return format_full_name(self.name, self.input.key)

    @property
    def files(self) -> Sequence["CheckpointInfo"]:
        return self, *self.duplicates

    @property
    def is_named_best(self) -> bool:
        return any(file.parsed.words & BEST for file in self.files)

    @property
    def is_named_last(self) -> bool:
        return any(file.parsed.words & LAST and not file.parsed.words & BEST for file in self.files)

    def to_skipped_entry(self, reason: Note) -> SkippedEntry:
        return SkippedEntry(self.name, self.input.key, str(reason), reason.kind)

    def __repr__(self) -> str:
        return paths.escape_unprintable(self.full_name)


@dataclass(frozen=True)
class ReadFailure:
    error: AveragerError
    is_corrupt: bool  # otherwise the file was read, but contains no usable weights


def read_candidates(
    candidates: Sequence[Candidate], options: DiscoveryOptions, *, collects_failures: bool = False
) -> tuple[list[CheckpointInfo], dict[Candidate, ReadFailure]]:
    """Open each candidate. A file with several slots gives one checkpoint for each."""
    packer, failures = TensorPacker(), dict[Candidate, ReadFailure]()
    configs: dict[frozenset[tuple[str, str]], frozenset[tuple[str, str]]] = {}
    # Only the newest container is needed later. If that is another one, it is loaded again.
    likely_newest = max(reversed(candidates), key=lambda each: each.parsed.counters, default=None)

    def read_candidate(candidate: Candidate) -> list[CheckpointInfo]:
        document = candidate.document
        try:
            document = document or registry.load_document(candidate.place, options.backend)
            checkpoints = list(_read_checkpoints(candidate, document, options.key))
        except (FormatError, ChangedError, AccessError) as error:
            if not collects_failures or not candidate.path:
                raise
            failures[candidate] = ReadFailure(error.with_traceback(None), is_corrupt=document is None)
            return []
        for checkpoint in checkpoints:
            checkpoint.metadata.config = configs.setdefault(
                checkpoint.metadata.config, checkpoint.metadata.config
            )
            if candidate is not likely_newest:
                _release_memory(checkpoint, packer, len(candidates))
        if candidate.owns_directory and candidate.directory:
            candidate.directory.clear_cache()
        return checkpoints

    is_remote = any(paths.is_url(each.path) for each in candidates)
    results = map_in_threads(read_candidate, candidates, remote=is_remote)
    checkpoints = [checkpoint for result in results for checkpoint in result]
    return checkpoints, {each: failures[each] for each in candidates if each in failures}


def _release_memory(checkpoint: CheckpointInfo, packer: TensorPacker, checkpoint_count: int) -> None:
    state_dicts = checkpoint.input.state_dicts
    # A key that is an object would be another object in a tree that is loaded again.
    has_object_keys = any(isinstance(key, OpaqueObject) for path in state_dicts.by_key for key in path)
    if checkpoint.path and not has_object_keys:
        checkpoint.input.document.tree = None
    if checkpoint_count * sum(map(len, state_dicts.by_key.values())) > _MAX_UNPACKED_TENSORS:
        state_dicts.by_key = {path: packer(tensors) for path, tensors in state_dicts.by_key.items()}


def _read_checkpoints(candidate: Candidate, document: Document, key: str | None) -> Iterator[CheckpointInfo]:
    label = candidate.label
    metadata = Metadata(
        candidate.path, candidate.name, candidate.directory, document.tree, candidate.owns_directory
    )
    metadata.series = "ema" if candidate.parsed.words & EMA else None
    try:
        state_dicts = find_state_dicts(document.tree, label, key)
        leaves = list_leaves(document.tree, state_dicts.by_key.keys() - state_dicts.loose)
        extract_metadata(metadata, [*leaves, *list_leaves(document.facts)], CONTAINER_SOURCE)
        sidecars.read_sidecars(metadata, candidate)
    except RecursionError:
        message = f"The modules in {label} are nested too deeply. Save its state dict instead."
        raise FormatError(message, code="limit_exceeded", path=label) from None
    metadata = trainers.apply_layouts(metadata, candidate)
    metadata.tree = None
    state_dicts.apply_conventions(metadata.conventions)
    place = candidate.place if candidate.path else None
    opened = OpenCheckpoint(label, place, document, state_dicts, metadata.conventions, False)
    whole = CheckpointInfo(**vars(candidate), input=opened, metadata=metadata)
    if key is not None or not metadata.slot_scores:
        yield whole
        return
    for index, (slot, score) in enumerate(metadata.slot_scores.items()):
        slot_label = f"{label}#{paths.escape_unprintable(slot)}"
        slot_state_dicts = find_state_dicts(get_node(document.tree, (slot,)), slot_label)
        slot_metadata = replace(metadata, scores={}, index=None if metadata.index is None else index)
        slot_metadata.set_scores({"score": score})
        slot_input = replace(opened, label=slot_label, state_dicts=slot_state_dicts, key=slot)
        yield replace(whole, input=slot_input, metadata=slot_metadata)
