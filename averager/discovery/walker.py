"""Walks a run directory, and lists the files and subdirectories that may be checkpoints."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from averager.discovery.candidates import Candidate, Directory, DiscoveryOptions, matches_pattern
from averager.discovery.file_names import (
    is_generic_name,
    is_single_checkpoint_name,
    mask_digits,
    parse_name,
)
from averager.discovery.sidecars import INDEX_FILE_NAMES
from averager.errors import AveragerError, SelectionError
from averager.formats import directory_layout, registry
from averager.formats.words import is_training_state_name
from averager.records import Note, SkippedEntry
from averager.storage import paths
from averager.storage.threads import map_in_threads

MAX_DEPTH = 6
MAX_DIRECTORY_COUNT = 20_000
_MAX_PROBED_TEMPLATES = 20
_RANK_FILES = Note(
    "each file contains one rank's part of the weights; consolidate them, or save a full state dict",
    "unreadable",
)


def is_checkpoint_name(name: str) -> bool:
    return not is_training_state_name(name) and parse_name(name).is_checkpoint


def _are_rank_files(listing: Mapping[str, bool]) -> bool:
    by_progress: dict[object, dict[str, bool]] = {}
    for name, is_directory in listing.items():
        by_progress.setdefault((parse_name(name).step, parse_name(name).epoch), {})[name] = is_directory
    return any(map(directory_layout.find_rank_files, by_progress.values()))


class Walker:
    """With `probes_content`, numbered files of any suffix are opened to detect their format."""

    def __init__(self, root: Directory, options: DiscoveryOptions, *, probes_content: bool = False) -> None:
        self._root, self._options, self._probes_content = root, options, probes_content
        self._visit_count = 0
        self._is_checkpoint_template: dict[str, bool] = {}
        self.skipped: list[SkippedEntry] = []

    def walk_directory(self, relative_path: str) -> Iterator[Candidate]:
        self._visit_count += 1
        if self._visit_count > MAX_DIRECTORY_COUNT:
            label = paths.format_path(self._root.path)
            message = f"{label} has over {MAX_DIRECTORY_COUNT:,} subdirectories. Pass one run's directory."
            raise SelectionError(message, code="limit_exceeded", path=label)
        directory, prefix = self._root / relative_path, f"{relative_path}/" if relative_path else ""
        whole = Candidate(directory.path, relative_path or directory.place.name, directory, True, True)
        is_single = bool(relative_path) and is_single_checkpoint_name(posixpath.basename(relative_path))
        parts = registry.list_parts(directory.place, self._options.backend)
        if parts and is_single:
            yield whole
            return

        files = [
            name for name in directory.names if name not in parts and self._may_be_weights(directory, name)
        ]
        children = [name for name in directory.list_subdirectories() if name not in parts]
        pattern = self._options.pattern
        if parts:  # its other files and subdirectories belong to it, unless they are named as checkpoints
            files = list(filter(is_checkpoint_name, files))
            children = [name for name in children if not relative_path or is_generic_name(name)]
        elif _are_rank_files(
            {n: n in children for n in files + children if matches_pattern(prefix + n, pattern)}
        ):
            self.skipped.append(whole.to_skipped_entry(_RANK_FILES))
            return
        found = [Candidate(paths.join_path(directory.path, name), prefix + name, directory) for name in files]
        if relative_path.count("/") + 1 < MAX_DEPTH:
            is_remote = paths.is_url(directory.path)
            map_in_threads(lambda name: (directory / name).names, children, remote=is_remote)
            found += (candidate for name in children for candidate in self.walk_directory(prefix + name))
            found += self._find_unreadable(directory, prefix, found)
        yield from _group_candidates(whole, prefix, parts, found, is_single=is_single)

    def _find_unreadable(self, directory: Directory, prefix: str, found: list[Candidate]) -> list[Candidate]:
        """Of the entries named like checkpoint directories, skip the empty and return the unreadable."""
        names = [each.name for each in found if not is_training_state_name(posixpath.basename(each.name))]
        names += [entry.path for entry in self.skipped]
        covered = {name.removeprefix(prefix).partition("/")[0] for name in names if name.startswith(prefix)}
        series = {mask_digits(n) for n in covered if directory.names.get(n) and is_single_checkpoint_name(n)}
        unreadable = []
        for name in directory.names if series else ():
            if name not in covered and mask_digits(name) in series:
                child = directory / name
                if directory.names[name] and (child.names or child.is_listable):
                    self.skipped.append(
                        SkippedEntry(prefix + name, None, "contains no weights", "incomplete")
                    )
                else:
                    unreadable.append(Candidate(child.path, prefix + name, directory))
        return unreadable

    def _may_be_weights(self, directory: Directory, name: str) -> bool:
        pattern, name_regex, backend, _ = self._options
        if directory.names[name] or registry.is_non_weight_file(name) or name.lower() in INDEX_FILE_NAMES:
            return False
        # A known suffix may be followed by a second one, as in model.pt.ep3.
        stem = name.rpartition(".")[0]
        if registry.may_contain_weights(name, backend) or (
            "." in stem and registry.find_format_by_suffix(stem, backend) and not registry.is_export(name)
        ):
            return True
        if (pattern and matches_pattern(name, pattern)) or (name_regex and re.search(name_regex, name)):
            return True
        return self._probes_content and self._probe_file(directory, name)

    def _probe_file(self, directory: Directory, name: str) -> bool:
        """The first file of a series decides for the others."""
        parsed, probed = parse_name(name), self._is_checkpoint_template
        if parsed.is_checkpoint and parsed.template not in probed and len(probed) < _MAX_PROBED_TEMPLATES:
            try:
                detected = registry.detect_format(directory.place / name, self._options.backend)
            except AveragerError:
                detected = None
            probed[parsed.template] = detected is not None
        return probed.get(parsed.template, False)


def _group_candidates(
    whole: Candidate, prefix: str, parts: list[str], found: list[Candidate], *, is_single: bool
) -> list[Candidate]:
    """Decide whether a directory is one checkpoint, a run with its own weights, or contains checkpoints."""
    weights = [each for each in found if not is_training_state_name(posixpath.basename(each.name))]
    has_directories = any(each.is_directory or "/" in each.name.removeprefix(prefix) for each in weights)
    outer_name = posixpath.basename(whole.name) if is_single else ""
    is_run = _contains_checkpoints(outer_name, prefix, weights, is_model=is_single or bool(parts))
    if parts and is_run:
        if has_directories or len(parts) > 1:
            return [replace(whole, name=prefix + parts[0]), *found]
        return [Candidate(paths.join_path(whole.path, parts[0]), prefix + parts[0], whole.directory), *found]
    if parts or (is_single and not is_run and (len(weights) > 1 or has_directories)):
        return [whole]
    if is_single and len(weights) == 1 and not has_directories:
        return [replace(each, owns_directory=True) if each is weights[0] else each for each in found]
    return found


def _contains_checkpoints(
    outer_name: str, prefix: str, found: Sequence[Candidate], *, is_model: bool
) -> bool:
    """A number in an auxiliary file's name, as in 2_Dense or step_5_normalizer, is no counter."""
    outer_counters = set(parse_name(outer_name).counters)
    parsed_names = {each: parse_name(each.name.removeprefix(prefix)) for each in found}
    series_sizes = Counter(parsed.template for parsed in parsed_names.values())
    for candidate, parsed in parsed_names.items():
        name = candidate.name.removeprefix(prefix)
        is_lone = parsed.is_numbered and series_sizes[parsed.template] == 1
        if outer_name and "/" in name:
            is_auxiliary = set(parsed.counters) == outer_counters or (is_lone and bool(parsed.numbers))
        else:
            is_auxiliary = is_model and is_lone and bool(parsed.model_words) and not candidate.is_directory
        if is_checkpoint_name(name) and not is_auxiliary:
            return True
    return False
