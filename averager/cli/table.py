"""Plans, trials and results as text."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from averager.api import Average
from averager.cli.flags import render_with_flags
from averager.errors import format_name_list
from averager.records import Note, Plan, SkippedEntry, Trial
from averager.storage.paths import escape_unprintable

_VERBOSE_NOTE_KINDS = ("order", "source", "unranked")  # shown only when nothing is written
_MAX_REPEATED_ROWS = 12  # consecutive rows that are skipped for one reason


def format_number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}g}"


def _format_scores(scores: Mapping[str, float]) -> dict[str, str]:
    short = {name: format_number(score, 6) for name, score in scores.items()}
    if any("e" in text for text in short.values()):
        return short
    decimals = max((len(text.partition(".")[2]) for text in short.values()), default=0)
    return {name: f"{score:.{decimals}f}" for name, score in scores.items()}


def format_plan(plan: Plan, *, brief: bool = False) -> list[str]:
    """`brief` omits the checkpoints that the caller's own filters skipped."""
    lines = [*format_trials(plan.trials), ""] if plan.trials else []
    lines += align_columns(list(_iter_rows(plan, brief)), numeric=range(2, 6))
    listed = {row.full_name for row in plan.timeline}
    lines += format_skipped(entry for entry in plan.skipped if entry.full_name not in listed)
    return lines + format_notes(plan.notes, brief=brief)


def format_skipped(entries: Iterable[SkippedEntry]) -> list[str]:
    names_by_reason: dict[str, list[str]] = {}
    for entry in sorted(entries, key=lambda entry: entry.reason):
        names_by_reason.setdefault(render_with_flags(entry.reason)[0], []).append(entry.full_name)
    lines = [f"  {format_name_list(names, 3)}: {reason}" for reason, names in names_by_reason.items()]
    return ["", "Skipped:", *lines] if lines else []


def format_notes(notes: Iterable[Note], *, brief: bool) -> list[str]:
    shown = [note for note in notes if not (brief and note.kind in _VERBOSE_NOTE_KINDS)]
    lines = [f"  {line}" for note in shown for line in render_with_flags(note.message, note.suggestions)]
    return ["", "Notes:", *lines] if lines else []


def _iter_rows(plan: Plan, brief: bool) -> Iterator[list[str]]:
    scores = _format_scores({row.full_name: row.score for row in plan.timeline if row.score is not None})
    skipped = {entry.full_name: entry for entry in plan.skipped}
    weights = iter(entry.weight for entry in plan.used)
    shown = [
        (row, skip.reason if skip else "")
        for row in plan.timeline
        if not (skip := skipped.get(row.full_name)) or not brief or skip.kind == "unscored"
    ]
    yield ["", "checkpoint", "step", "epoch", plan.metric or "score", "weight", ""]
    for reason, entries in itertools.groupby(shown, lambda pair: pair[1]):
        group = [
            [
                " " if reason else "*",
                row.full_name,
                format_number(row.step, 15),
                format_number(row.epoch, 6),
                scores.get(row.full_name, ""),
                "" if reason else format_number(next(weights, None), 4),
                reason,
            ]
            for row, _ in entries
        ]
        if reason and len(group) > _MAX_REPEATED_ROWS:
            group[2:-2] = [[" ", f"({len(group) - 4} more)", "", "", "", "", reason]]
        yield from group


def _format_trial_weights(trial: Trial) -> str:
    """List the heaviest checkpoints of a trial."""
    if len(set(trial.weights)) == 1:
        return format_name_list(trial.paths[::-1], 3)
    heaviest = sorted(zip(trial.weights, trial.paths, strict=True), key=lambda pair: -pair[0])
    return format_name_list([f"{weight:.2f} {path}" for weight, path in heaviest], 3)


def _format_trial_score(trial: Trial) -> str:
    return format_number(trial.score, 6) or "not finite"


def format_trial(number: int, trial: Trial) -> str:
    marker = " (the best so far)" if trial.accepted else ""
    return f"trial {number}: {_format_trial_score(trial)}{marker} for {_format_trial_weights(trial)}"


def format_trials(trials: Sequence[Trial]) -> list[str]:
    """Format a table of the trials, in which the best is marked."""
    best_number = max((number for number, trial in enumerate(trials, 1) if trial.accepted), default=0)
    rows = [
        [
            "*" if number == best_number else " ",
            str(number),
            _format_trial_score(trial),
            _format_trial_weights(trial),
        ]
        for number, trial in enumerate(trials, 1)
    ]
    return list(align_columns([["", "trial", "score", "checkpoints"], *rows], numeric=range(1, 3)))


def align_columns(rows: list[list[str]], numeric: range) -> Iterator[str]:
    columns = [[escape_unprintable(cell) for cell in column] for column in zip(*rows, strict=True)]
    padded = []
    for index, column in enumerate(columns):
        if any(column[1:]):
            pad = str.rjust if index in numeric else str.ljust
            width = max(map(len, column))
            padded.append([pad(cell, width) for cell in column])
    return ("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def format_result(result: Average) -> list[str]:
    count, digests = len(result.plan.used), result.plan.sha256 or {}
    lines = [*format_plan(result.plan, brief=True), ""]
    lines.append(f"Wrote {result.output}, the average of {count} checkpoint{'s' * (count > 1)}.")
    if isinstance(digests, str):
        lines.append(f"SHA256: {digests}")
    else:
        lines += [f"SHA256 of {name}: {digest}" for name, digest in digests.items()]
    return [*lines, "Load it with:", f"  {result.loader or f'averager.average([{result.output!r}])'}"]
