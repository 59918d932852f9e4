"""Turns the caller's sources into candidates, grouped by the directory of their run."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from averager.discovery import file_names
from averager.discovery.candidates import Candidate, Directory, DiscoveryOptions, Scan, matches_pattern
from averager.discovery.file_names import is_generic_name, is_single_checkpoint_name, parse_name
from averager.discovery.walker import Walker, is_checkpoint_name
from averager.errors import OptionError, SelectionError, Suggestion
from averager.formats import memory, registry
from averager.formats.protocol import Document
from averager.formats.words import is_training_state_name
from averager.records import Note, SkippedEntry
from averager.storage import paths
from averager.storage.places import expand_glob, list_directory
from averager.storage.threads import map_in_threads


def scan_sources(sources: Any, options: DiscoveryOptions, notes: list[Note]) -> dict[str, Scan]:
    """Return one scan for each run directory. `notes` collects the sidecar files that cannot be read."""
    if options.name_regex is not None:
        file_names.compile_name_regex(options.name_regex)
    items = _list_sources(sources)
    expanded = [match for item in items for match in _expand_source(item)]
    parent_paths = (paths.get_parent(item) for item in expanded if isinstance(item, str))
    parents = {path: Directory(path, notes) for path in parent_paths}
    # A remote parent will be needed, so it is listed in the same round trip as the sources.
    remote = [parent for parent in parents.values() if paths.is_url(parent.path) and len(expanded) > 1]
    listings = map_in_threads(_list_entries, [*expanded, *remote], remote=bool(remote))[: len(expanded)]
    if len(expanded) == 1 and listings[0] is not None:
        scans = _scan_directory(Directory(expanded[0], notes, listings[0]), options)
    elif options.pattern is not None:
        raise OptionError(
            "`pattern` filters the files of one run directory. For other sources, pass a glob instead.",
            code="conflicting_options",
            suggestions=[Suggestion("use all sources", pattern=None)],
        )
    else:
        scan = _scan_list(expanded, listings, parents, options, notes)
        is_glob = any(item is not match for item, match in zip(items, expanded, strict=False))
        scans = {"": scan._replace(kind="glob") if is_glob or isinstance(sources, set | frozenset) else scan}
    return {name: _parse_names(scan, options.name_regex) for name, scan in scans.items()}


def _list_sources(sources: Any) -> list[Any]:
    is_single = (
        isinstance(sources, str)
        or not isinstance(sources, Iterable)
        or memory.is_model_or_state_dict(sources)
    )
    items = [sources] if is_single else list(sources)
    items = [os.path.expanduser(item) if isinstance(item, str | os.PathLike) else item for item in items]
    if not items or "" in [item for item in items if isinstance(item, str)]:
        message = "No sources were given. Pass a run directory, checkpoints or state dicts."
        raise OptionError(message, code="invalid_source")
    for item in items:
        if not isinstance(item, str) and not memory.is_model_or_state_dict(item):
            message = f"A {type(item).__name__} is not a source. Pass paths, state dicts or models."
            raise OptionError(message, code="invalid_source")
    return items


def _expand_source(item: Any) -> list[Any]:
    matches = expand_glob(item) if isinstance(item, str) else None
    if matches == []:
        label = paths.format_path(item)
        raise SelectionError(f"The glob {label} matches nothing.", code="no_checkpoints", path=label)
    return [item] if matches is None else matches


def _list_entries(item: Any) -> dict[str, bool] | None:
    if isinstance(item, Directory):
        return item.names
    return list_directory(item) if isinstance(item, str) else None


def _parse_names(scan: Scan, name_regex: str | None) -> Scan:
    names = [candidate.name for candidate in scan.candidates if candidate.path]
    parsed = dict(zip(names, file_names.parse_names(names), strict=True))
    if name_regex is not None:
        pattern = file_names.compile_name_regex(name_regex)
        parsed = {name: file_names.apply_name_regex(pattern, name, parsed[name]) for name in parsed}
    candidates = [replace(each, parsed=parsed[each.name]) if each.path else each for each in scan.candidates]
    return scan._replace(candidates=list(_disambiguate_urls(candidates)))


def _disambiguate_urls(candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    """Number the URLs that differ only in their query, which is never shown."""
    urls_by_name: dict[str, list[str]] = {}
    for candidate in candidates:
        urls = urls_by_name.setdefault(candidate.name, [])
        if paths.is_url(candidate.path) and candidate.path not in urls:
            urls.append(candidate.path)
        index = urls.index(candidate.path) if candidate.path in urls else 0
        yield replace(candidate, name=f"{candidate.name} ({index + 1})") if index else candidate


def _scan_directory(root: Directory, options: DiscoveryOptions) -> dict[str, Scan]:
    for probes_content in (False, True):
        walker = Walker(root, options, probes_content=probes_content)
        found = list(walker.walk_directory(""))
        if any(each.is_directory or parse_name(each.name).is_numbered for each in found):
            break
    if not found and not walker.skipped:
        label = paths.format_path(root.path)
        message = f"{label} contains no checkpoints. If their suffix is unusual, pass `pattern`."
        raise SelectionError(message, code="no_checkpoints", path=label)
    matching = {each: None for each in found if matches_pattern(each.name, options.pattern)}
    mismatch = Note(f"does not match the pattern {options.pattern!r}", "pattern")
    skipped = [*walker.skipped, *(each.to_skipped_entry(mismatch) for each in found if each not in matching)]
    scans = {}
    for name, (candidates, spans_directories) in _group_by_run_directory(root, list(matching)).items():
        members, outside = set(candidates), Note("outside the run's own directories", "stray")
        strays = [each.to_skipped_entry(outside) for each in matching if each not in members]
        scan = Scan(root.path, "directory", candidates, skipped + strays, root, accepts_pattern=True)
        scans[name] = scan._replace(kind="glob") if spans_directories else scan
    return scans


def get_run_directory(candidate: Candidate) -> str:
    """Return the candidate's relative path without the generic directories at its end."""
    *parts, last = candidate.name.split("/")
    is_whole_directory = candidate.is_directory and candidate.file_name == last
    if is_whole_directory and not is_single_checkpoint_name(last):
        parts.append(last)
    elif parts and not is_whole_directory:
        counters = parse_name(parts[-1]).counters
        is_sole_file = candidate.owns_directory and not candidate.is_directory
        if is_sole_file or (counters and counters == parse_name(last).counters):
            parts.pop()
    while parts and is_generic_name(parts[-1]):
        parts.pop()
    return "/".join(parts)


def _group_by_run_directory(
    root: Directory, candidates: Sequence[Candidate]
) -> dict[str, tuple[list[Candidate], bool]]:
    """Return the candidates of each run, and whether that run was resumed in other directories."""
    models = [each for each in candidates if not is_training_state_name(posixpath.basename(each.name))]
    groups: dict[str, list[Candidate]] = {}
    for candidate in [each for each in models if not each.has_record] or models:
        groups.setdefault(get_run_directory(candidate), []).append(candidate)
    runs = [
        directory
        for directory, members in groups.items()
        if any(is_checkpoint_name(each.name.removeprefix(directory).lstrip("/")) for each in members)
    ] or list(groups)
    # A run's best and last files may be above the directory of its numbered files.
    numbered = [run for run in runs if any(parse_name(each.name).is_numbered for each in groups[run])]
    is_nested = len(numbered) == 1 and all(
        f"{numbered[0]}/".startswith(f"{run}/".lstrip("/")) for run in runs
    )
    spans_directories = len(runs) > 1 and not is_nested
    if spans_directories and not _are_resumed_sessions(root, runs):
        return {run: (groups[run], False) for run in runs}
    strays = {each for directory, members in groups.items() if directory not in runs for each in members}
    return {"": ([each for each in candidates if each not in strays], spans_directories)}


def _are_resumed_sessions(root: Directory, directories: Sequence[str]) -> bool:
    """Return whether versioned or dated directories have logs that continue each other."""
    parsed = {directory: parse_name(directory) for directory in directories}
    labels = {label for name in parsed.values() for label in name.run_labels}
    if len({name.template for name in parsed.values()}) > 1 or not labels <= {file_names.SESSION_LABEL}:
        return False
    from averager.discovery import log_files  # imports every log reader

    in_order = sorted(
        directories, key=lambda name: (parsed[name].timestamps, *parsed[name].run_labels.values())
    )
    return log_files.are_logs_consecutive(root / directory for directory in in_order)


def _scan_list(
    items: Sequence[Any],
    listings: Sequence[dict[str, bool] | None],
    parents: Mapping[str, Directory],
    options: DiscoveryOptions,
    notes: list[Note],
) -> Scan:
    candidates: list[Candidate] = []
    skipped: list[SkippedEntry] = []
    has_runs = False
    for number, (item, listing) in enumerate(zip(items, listings, strict=True), 1):
        if not isinstance(item, str):
            candidates.append(wrap_mapping(item, f"input {number}"))
            continue
        parent, name = parents[paths.get_parent(item)], paths.get_name(item)
        if listing is None:
            is_sole_file = is_single_checkpoint_name(paths.get_name(parent.path)) and not is_checkpoint_name(
                name
            )
            candidates.append(Candidate(item, "", parent, owns_directory=is_sole_file))
        elif registry.detect_format((directory := Directory(item, notes, listing)).place, options.backend):
            candidates.append(Candidate(item, "", directory, True, True))
        else:  # one checkpoint in several files, or a part of a run
            walker = Walker(parent, options)
            runs = _group_by_run_directory(parent, list(walker.walk_directory(name))).values()
            found = [each for run, _ in runs for each in run if not is_training_state_name(each.file_name)]
            empty = [] if found else [SkippedEntry(name, None, "contains no checkpoints", "stray")]
            skipped += walker.skipped or empty
            has_runs |= len(found) > 1
            candidates += found
    if has_runs:
        _reject_runs_beside_models(items, candidates)
    root = paths.find_common_parent([each.path for each in candidates if each.path])
    candidates = [replace(c, name=paths.make_relative(c.path, root)) if c.path else c for c in candidates]
    root_directory = parents.get(root, Directory(root, notes)) if root else None
    return Scan(root, "glob" if has_runs else "list", candidates, skipped, root_directory)


def wrap_mapping(state: Any, label: str) -> Candidate:
    files = state.files if isinstance(state, memory.ArrayMapping) else []
    return Candidate("", label, document=Document(memory.to_tree(state, label), None, files, details=state))


def _reject_runs_beside_models(items: Sequence[Any], candidates: Sequence[Candidate]) -> None:
    """A run's many checkpoints would outweigh the single models beside it."""
    listed = {item for item in items if isinstance(item, str)}
    nested = [each for each in candidates if each.path and each.path not in listed]
    runs = set(map(get_run_directory, nested))
    if runs != {""} and (len(runs) > 1 or len(nested) < len(candidates)):
        label = paths.escape_unprintable(max(runs))
        raise SelectionError(
            f"{label} contains the checkpoints of a run, which cannot be mixed with other models. "
            "Pass one of its checkpoints, or average the run first.",
            code="run_among_models",
            path=label,
        )
