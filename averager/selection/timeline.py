"""From a scan to the distinct checkpoints of one run, in the order of training."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from averager.discovery.candidates import Candidate, DiscoveryOptions, Scan
from averager.discovery.file_names import mask_digits
from averager.discovery.reader import CheckpointInfo, ReadFailure, read_candidates
from averager.errors import ChangedError, SelectionError, Suggestion, UnknownFormatError
from averager.formats import registry
from averager.formats.words import BEST
from averager.records import Note, SkippedEntry, WeightVariant
from averager.selection import roles, variants
from averager.selection.filtering import BEST_SCORE, Ambiguity, Evidence
from averager.selection.ordering import Order, Progress, resolve_order, resolve_progress
from averager.selection.suggestions import suggest_exclusion
from averager.storage import paths


class TimelineOptions(NamedTuple):
    discovery: DiscoveryOptions
    ema: bool | None = None
    skips_non_checkpoints: bool = True  # otherwise every candidate is required
    is_verbatim: bool = False  # the list keeps its order and its duplicates
    needs_running_means: bool = False
    keeps_abandoned: bool = False
    output: str | None = None


class Timeline(NamedTuple):
    scan: Scan
    order: Order
    progress: Progress
    variant: WeightVariant
    skipped: Sequence[SkippedEntry]
    notes: Sequence[Note]
    listed: Sequence[CheckpointInfo]  # in the order of the scan
    unreadable: Mapping[Candidate, ReadFailure]  # those that may be checkpoints of the run

    @property
    def checkpoints(self) -> list[CheckpointInfo]:
        """Oldest first, after those that have no position."""
        return [*self.order.unordered, *self.order.ordered]

    def exclude(self, excluded: Mapping[CheckpointInfo, Note]) -> "Timeline":
        listed = [each for each in self.listed if each not in excluded]
        progress = resolve_progress(listed)
        skipped = [*self.skipped, *(each.to_skipped_entry(reason) for each, reason in excluded.items())]
        return self._replace(
            order=resolve_order(listed, progress), progress=progress, skipped=skipped, listed=listed
        )


def build_timeline(scan: Scan, options: TimelineOptions) -> Timeline:
    """Return every distinct checkpoint of the scan. They may still belong to several runs."""
    skipped, notes = list(scan.skipped), list[Note]()
    if skipped and not options.skips_non_checkpoints:
        label = paths.format_path(skipped[0].path)
        raise SelectionError(f"Cannot use {label}: {skipped[0].reason}.", code="not_a_checkpoint", path=label)

    def skip[T: Candidate](items: Sequence[T], reasons: Mapping[Any, Note]) -> list[T]:
        skipped.extend(each.to_skipped_entry(reasons[each]) for each in items if each in reasons)
        return [each for each in items if each not in reasons]

    is_lenient = options.skips_non_checkpoints
    candidates = skip(scan.candidates, roles.skip_by_name(scan) if is_lenient else {})
    checkpoints, failures = read_candidates(candidates, options.discovery, collects_failures=is_lenient)
    _require_readable_series(checkpoints, failures)
    if is_lenient:
        if scan.kind != "list" and (incomplete := roles.find_incomplete(checkpoints, failures)):
            newest, reason = incomplete
            skip([newest], {newest: reason})
            checkpoints = [each for each in checkpoints if each is not newest]
            failures.pop(newest, None)
        skip(
            list(failures), {c: Note(failure.error.message, "unreadable") for c, failure in failures.items()}
        )
        skipped += _list_missing_files(checkpoints)
        checkpoints = skip(
            checkpoints, roles.skip_by_content(checkpoints, keeps_abandoned=options.keeps_abandoned)
        )
    elif not options.is_verbatim:
        checkpoints = skip(checkpoints, roles.skip_averages_of_listed(checkpoints, options.output))
    if not checkpoints:
        raise create_shortfall_error(scan, skipped, None)
    if incomplete_entries := [entry for entry in skipped if entry.kind == "incomplete"]:
        entry = incomplete_entries[-1]
        notes.append(Note(f"skipped {entry.path}: {entry.reason}", "incomplete", is_warning=True))

    choice = _choose_variant(scan, checkpoints, options)
    distinct, duplicates = variants.merge_duplicates(
        checkpoints, choice, keeps_duplicates=options.is_verbatim
    )
    skip(checkpoints, duplicates)
    distinct = skip(distinct, roles.skip_exports(distinct) if is_lenient else {})
    if not distinct:
        raise create_shortfall_error(scan, skipped, None)
    progress = resolve_progress(distinct)
    order = resolve_order(distinct, progress)
    unreadable = _find_unreadable_checkpoints(distinct, failures)
    return Timeline(
        scan, order, progress, choice.variant, skipped, [*notes, *choice.notes], distinct, unreadable
    )


def _choose_variant(
    scan: Scan, checkpoints: list[CheckpointInfo], options: TimelineOptions
) -> variants.VariantChoice:
    if options.discovery.key is not None:
        return variants.VariantChoice("raw")
    if (
        options.needs_running_means
        and not options.ema
        and (choice := variants.choose_running_mean(checkpoints))
    ):
        return choice
    return variants.choose_variant(
        checkpoints, options.ema, is_list=scan.kind == "list", needs_all=options.is_verbatim
    )


def _require_readable_series(
    checkpoints: Sequence[CheckpointInfo], failures: Mapping[Candidate, ReadFailure]
) -> None:
    """If a whole series cannot be read, a stray file that can is no substitute for it."""
    serious = [
        each for each, failure in failures.items() if not isinstance(failure.error, UnknownFormatError)
    ]
    numbered = [
        each for each in serious if each.parsed.is_numbered and registry.find_format_by_suffix(each.name)
    ]
    if failures and not checkpoints:
        raise failures[(serious or list(failures))[-1]].error
    if len(numbered) > len(checkpoints) and not any(each.parsed.is_numbered for each in checkpoints):
        raise failures[numbered[-1]].error


def _list_missing_files(checkpoints: Sequence[CheckpointInfo]) -> list[SkippedEntry]:
    by_directory = {posixpath.dirname(each.name): each.metadata.missing_files for each in checkpoints}
    return [
        SkippedEntry(posixpath.join(directory, name), None, f"listed in {index}, but missing", "gone")
        for directory, missing in by_directory.items()
        for name, index in missing.items()
    ]


def _get_series_name(candidate: Candidate) -> str:
    is_sole_file = candidate.owns_directory and not candidate.is_directory
    return mask_digits(posixpath.dirname(candidate.name) if is_sole_file else candidate.name)


def _find_unreadable_checkpoints(
    checkpoints: Sequence[CheckpointInfo], failures: Mapping[Candidate, ReadFailure]
) -> dict[Candidate, ReadFailure]:
    """Return the failures that are in a series of the run, or that are its corrupt best or last file."""
    series = {
        _get_series_name(file) for each in checkpoints for file in each.files if file.parsed.is_in_series
    }
    return {
        candidate: failure
        for candidate, failure in failures.items()
        if _get_series_name(candidate) in series
        or (
            candidate.parsed.is_best_or_last
            and failure.is_corrupt
            and not isinstance(failure.error, ChangedError)  # a dangling link is only another name
            and (candidate.is_directory or registry.find_format_by_suffix(candidate.name))
        )
    }


def iter_unreadable_ambiguities(timeline: Timeline, evidence: Evidence) -> Iterable[Ambiguity]:
    """An unreadable checkpoint is at the position that its name implies, and may have the best score."""
    suggestions = _suggest_readable_checkpoints(timeline) if timeline.unreadable else []
    for candidate, failure in timeline.unreadable.items():
        series, counters = _get_series_name(candidate), candidate.parsed.counters
        peers = [each for each in timeline.order.ordered if _get_series_name(each) == series and counters]
        successor = next((each for each in peers if each.parsed.counters > counters), None)
        ordered, unordered = list(evidence.ordered), list(evidence.unordered)
        if not counters and candidate.parsed.words & BEST:
            unordered.append(candidate)
        else:
            ordered.insert(ordered.index(successor) if successor else len(ordered), candidate)
        alternative: dict[str, Any] = {"ordered": ordered, "unordered": unordered}
        alternative["scores"] = {**evidence.scores, candidate: BEST_SCORE[evidence.mode]}
        for axis, values in (("steps", evidence.steps), ("epochs", evidence.epochs)):
            known = [(each.parsed.counters[-1], values[each]) for each in peers if each in values]
            estimate = _estimate_counter(known, counters[-1]) if known else max(values.values(), default=0)
            alternative[axis] = {**values, candidate: estimate}
        message = f"{candidate!r} cannot be read, and could change the selection. {failure.error.message}"
        yield Ambiguity(
            "unreadable_checkpoint", message, [alternative], suggestions, {"checkpoint": candidate.name}
        )


def _suggest_readable_checkpoints(timeline: Timeline) -> list[Suggestion]:
    """Suggest a window if only the newest checkpoints are unreadable, and otherwise a pattern."""
    newest = timeline.checkpoints[-1]
    are_newer = all(
        _get_series_name(each) == _get_series_name(newest) and each.parsed.counters > newest.parsed.counters
        for each in timeline.unreadable
    )
    for option, counter in (("steps", timeline.progress.step), ("epochs", timeline.progress.epoch)):
        if are_newer and newest in counter.values and not counter.repeats:
            return [Suggestion(f"stop at {newest!r}", **{option: (None, counter.values[newest])})]
    return suggest_exclusion(timeline.scan, timeline.checkpoints, timeline.unreadable)


def _estimate_counter(points: Sequence[tuple[float, float]], x: float) -> float:
    """Estimate a counter from the number in a name, by the line through the first and the last point."""
    (first_x, first_y), (last_x, last_y) = points[0], points[-1]
    return last_y + (x - last_x) * ((last_y - first_y) / (last_x - first_x) if last_x != first_x else 1)


def skip_repeated_steps(timeline: Timeline) -> Timeline:
    """Skip other forms of a numbered checkpoint, such as an export in half precision."""
    progress, repeats = timeline.progress, {}
    for pair in (
        timeline.order.ties if not progress.steps_restart and progress.step.distinct_count > 1 else ()
    ):
        numbered, other = sorted(pair, key=lambda each: not each.parsed.is_numbered)
        if numbered.parsed.is_numbered and not other.parsed.is_numbered and other in progress.step.values:
            repeats[other] = Note(f"another save of the same step as {numbered.full_name}", "copy")
    return timeline.exclude(repeats) if repeats else timeline


def apply_list_order(timeline: Timeline, options: TimelineOptions) -> Timeline:
    """An explicit list keeps the caller's order, unless the checkpoints show their own."""
    order, listed, notes = timeline.order, timeline.listed, list(timeline.notes)
    is_mostly_ordered = options.skips_non_checkpoints and len(order.ordered) > len(order.unordered)
    if not options.is_verbatim and (not order.unordered or is_mostly_ordered) and not order.ambiguities:
        return timeline
    if order.ambiguities and options.skips_non_checkpoints and not order.ties:  # a shell may have sorted it
        return timeline
    if options.is_verbatim and not order.unordered and list(order.ordered) != listed:
        notes.append(
            Note("the list is not in the order of training; its last entry counts as the newest", "list")
        )
    return timeline._replace(order=Order(listed), notes=notes)


def create_shortfall_error(
    scan: Scan, removed: Iterable[SkippedEntry], shortfall: tuple[int, int] | None
) -> SelectionError:
    """Return the error for too few checkpoints, with what each filter removed."""
    reasons = [("a duplicate" if entry.kind == "copy" else entry.reason, entry.path) for entry in removed]
    examples = dict(reversed(reasons))
    counts = Counter(reason for reason, _ in reasons).most_common(8)
    skipped = "; ".join(f"{examples[r]}{f' and {n - 1} more' * (n > 1)}: {r.rstrip('.')}" for r, n in counts)
    ending = paths.escape_unprintable(f" Skipped: {skipped}." if skipped else "")
    if not shortfall or not shortfall[1]:
        message = f"{scan.label}: No checkpoint is left to average.{ending}"
        return SelectionError(message, code="no_checkpoints", path=scan.label)
    requested, available = shortfall
    return SelectionError(
        f"{scan.label}: {requested} checkpoints were requested, but only {available} qualify.{ending}",
        code="too_few_checkpoints",
        suggestions=[Suggestion("accept fewer", at_least=1)],
        path=scan.label,
        requested=requested,
        available=available,
    )
