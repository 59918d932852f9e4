"""Reads the files that describe a checkpoint: its sidecar files, an index file, and the run's settings."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from averager.discovery.candidates import Candidate, Directory, read_data_file
from averager.discovery.file_names import parse_name
from averager.discovery.metadata import (
    METADATA_WORDS,
    SIDECAR_SOURCE,
    Metadata,
    extract_metadata,
    extract_metric_settings,
    list_leaves,
)
from averager.errors import FormatError
from averager.formats import registry
from averager.formats.words import CHECKPOINT, CONFIG, EPOCH, STEP, get_word_stems, split_words
from averager.metrics import names as metric_names
from averager.records import RECORD_SUFFIX
from averager.storage import paths
from averager.storage.places import Place
from averager.storage.text import read_text

INDEX_FILE_NAMES = ("checkpoint", "checkpoint.txt", "checkpoints.txt", "checkpoint_latest")
_DATA_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml")
_MAX_SIDECAR_BYTES = 1 << 20
_RESULT_DIRECTORIES = metric_names.VALIDATION | {"metrics", "results", "scores", "evals"}
# A file that is not named after its checkpoint is a sidecar only if its name consists of these words.
_SIDECAR_WORDS = METADATA_WORDS | CHECKPOINT | EPOCH | STEP | metric_names.TEST | {"train"}
_SIDECAR_ENDING = re.compile(r"[._-](meta|metadata|metrics|info|eval|val|scores|results)$")


def read_sidecars(metadata: Metadata, candidate: Candidate) -> None:
    if candidate.directory is None:
        return
    for directory, name in _find_sidecars(candidate, candidate.directory):
        is_nearby = directory is candidate.directory
        label = name if is_nearby else f"{paths.get_name(directory.path)}/{name}"
        if (data := directory.read(name, _read_sidecar)) is None:
            metadata.unreadable_sidecar = label
        ignored_words = {"training", *split_words(candidate.name)}
        split = metric_names.get_split(" ".join(w for w in split_words(label) if w not in ignored_words))
        extract_metadata(metadata, list_leaves(data), SIDECAR_SOURCE, split)
    if not candidate.is_directory:
        lines, metadata.missing_files = candidate.directory.get_cached(_read_index_file)
        name = candidate.file_name.lower()
        metadata.index_line = lines.get(name, lines.get(registry.strip_suffix(name)))


def _read_sidecar(path: str) -> Any:
    """Read JSON, YAML, or JSON Lines, whose later records replace earlier ones."""
    place = Place(path)
    if place.name.lower().endswith((".yaml", ".yml")):
        return read_data_file(path)
    text = read_text(place.file, _MAX_SIDECAR_BYTES)
    for parts in ([text], [line for line in text.splitlines() if line.strip()]):
        try:
            records = [json.loads(part) for part in parts]
        except (ValueError, RecursionError):
            continue
        if records:
            return {key: value for row in records if isinstance(row, dict) for key, value in row.items()}
    raise FormatError(f"{place.label} is not valid JSON.", code="corrupt_file", path=place.label)


def _index_sidecars(directory: Directory) -> dict[str | tuple[float, ...], list[str]]:
    """Index data files by the name that each extends, and files like metrics_3.json by their number."""
    index: dict[str | tuple[float, ...], list[str]] = {}
    for name in directory.names:
        # The history in trainer_state.json may be large, and is read by its trainer's module.
        if name.lower().endswith(_DATA_SUFFIXES) and not name.endswith((RECORD_SUFFIX, "trainer_state.json")):
            stem = name.lower().rpartition(".")[0]
            keys: list[str | tuple[float, ...]] = [stem, _SIDECAR_ENDING.sub("", stem)]
            if get_word_stems(stem) <= _SIDECAR_WORDS:
                keys.append(parse_name(stem).counters)
            for key in dict.fromkeys(keys):
                index.setdefault(key, []).append(name)
    return index


def _find_sidecars(candidate: Candidate, directory: Directory) -> Iterator[tuple[Directory, str]]:
    name, index = candidate.file_name.lower(), directory.get_cached(_index_sidecars)
    found = (
        [] if candidate.is_directory else [*index.get(name, ()), *index.get(registry.strip_suffix(name), ())]
    )
    if candidate.owns_directory:
        found += index.get((), ())
    yield from ((directory, sidecar) for sidecar in dict.fromkeys(found))
    outer = directory.parent if candidate.owns_directory else directory
    if outer and candidate.parsed.counters and not found:
        for nearby in outer.get_cached(_find_result_directories):
            numbered = nearby.get_cached(_index_sidecars).get(candidate.parsed.counters, ())
            yield from ((nearby, sidecar) for sidecar in numbered)


def _find_result_directories(directory: Directory) -> list[Directory]:
    """Return the directory, and those like eval/ in it or beside it."""
    found = [directory]
    for each in filter(None, (directory, directory.parent)):
        found += (
            each / name for name in each.names if each.names[name] and name.lower() in _RESULT_DIRECTORIES
        )
    return found


def _read_index_file(directory: Directory) -> tuple[dict[str, int], dict[str, str]]:
    """Return the line of each listed file that exists, and the name of the index for each missing one."""
    files = (name for name, is_directory in directory.names.items() if not is_directory)
    index_name = next((name for name in files if name.lower() in INDEX_FILE_NAMES), "")
    text = directory.read(index_name, lambda path: read_text(Place(path).file))
    if text is None:
        return {}, {}
    present = {form.lower() for name in directory.names for form in (name, registry.strip_suffix(name))}
    lines, missing = {}, {}
    for number, line in enumerate(text.splitlines()):
        path = re.sub(r"^\w*checkpoint_paths?\s*:", "", line.strip()).strip(" \t\"',;")
        name = re.split(r"[/\\]", path)[-1]
        if name.lower() in present:
            lines[name.lower()] = number
        elif not path.startswith("#") and (registry.may_contain_weights(name) or name.isdigit()):
            missing[name] = index_name
    return lines, missing


def read_run_settings(directories: Iterable[Directory]) -> Metadata:
    """Read the tracked metric and its direction, and nothing else, from files such as args.yaml."""
    settings = Metadata()
    for directory in directories:
        for name in directory.names:
            is_config = get_word_stems(name) & (CONFIG | {"params", "opt"}) or name.startswith("train.")
            if is_config and name.lower().endswith((".json", ".yaml", ".yml")):
                extract_metric_settings(settings, list_leaves(directory.read(name)), name)
    return settings
