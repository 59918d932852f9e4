"""Finds the options that select a subset of a directory's checkpoints."""

import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from averager.discovery.candidates import Candidate, Scan, matches_pattern
from averager.discovery.reader import CheckpointInfo
from averager.errors import Suggestion
from averager.selection.filtering import is_in_window
from averager.selection.ordering import Progress

_MAX_NUMBER_COUNT = 4  # of one name, for which a `name_regex` is suggested


def find_pattern(scan: Scan, included: Sequence[Candidate], excluded: Collection[Candidate]) -> str | None:
    """Return a `pattern` that matches `included`, but neither `excluded` nor what was already unmatched."""
    if not scan.accepts_pattern or not included:
        return None
    names = [each.name for each in included]
    others = [each.name for each in excluded] + [
        entry.path for entry in scan.skipped if entry.kind == "pattern"
    ]
    prefix = "".join(
        column[0] for column in itertools.takewhile(lambda c: len(set(c)) == 1, zip(*names, strict=False))
    )
    masks = sorted({re.sub(r"\d+(\.\d+)?", "*", glob.escape(name)) for name in names})
    short = [
        glob.escape(prefix[: prefix.rfind("/") + 1]) + "*",
        glob.escape(re.sub(r"[\d.]+$", "", prefix)) + "*",
    ]
    for pattern in (*short, _join_globs(masks), f"./{_join_globs(masks)}"):
        if all(matches_pattern(n, pattern) for n in names) and not any(
            matches_pattern(n, pattern) for n in others
        ):
            return pattern
    return "./" + _join_globs([re.sub("[{,}]", "?", glob.escape(name)) for name in names])


def _join_globs(globs: Sequence[str]) -> str:
    return globs[0] if len(globs) == 1 else "{" + ",".join(globs) + "}"


def suggest_exclusion(
    scan: Scan, checkpoints: Sequence[CheckpointInfo], excluded: Collection[Candidate]
) -> list[Suggestion]:
    files = {file for each in excluded for file in getattr(each, "files", [each])}
    included = [file for each in checkpoints for file in each.files if file not in files]
    pattern = find_pattern(scan, included, files) if files else None
    return (
        [Suggestion(f"leave {'it' if len(excluded) == 1 else 'them'} out", pattern=pattern)]
        if pattern
        else []
    )


def find_run_options(
    scan: Scan, run: Sequence[CheckpointInfo], others: Sequence[CheckpointInfo], progress: Progress
) -> dict[str, Any]:
    """Return a window that selects `run`, or else a pattern. Return {} if no option does."""
    for axis in ("step", "epoch") if progress.step.distinct_count > 1 else ("epoch", "step"):
        values = progress.get_window_values(axis)
        own = [values[each] for each in run if each in values]
        rest = [values[each] for each in others if each in values]
        if own and all(each in values or not each.parsed.is_numbered for each in run):
            first = min(own) if any(value < min(own) for value in rest) else None
            last = max(own) if any(value > max(own) for value in rest) else None
            if not any(is_in_window(value, (first, last)) for value in rest) and (first, last) != (
                None,
                None,
            ):
                return {f"{axis}s": (first, last)}
    # A file such as best.pt is selected only if it is not a duplicate.
    pattern = find_pattern(scan, run, [file for each in others for file in each.files])
    return {"pattern": pattern} if pattern else {}


def suggest_name_regexes(checkpoints: Sequence[CheckpointInfo]) -> Iterator[Suggestion]:
    """Suggest each integer of the names that distinguishes a series as its step, or else each such pair."""
    by_template = defaultdict(list)
    for each in checkpoints:
        parts = re.split(r"(\d+)", each.name)
        by_template[tuple(parts[::2])].append(parts)
    splits = max(by_template.values(), key=len)
    example, indices = splits[-1], range(1, len(splits[0]), 2)
    for axes in (("step",), ("epoch", "step")) if len(splits) > 1 else ():
        choices = [
            dict(zip(chosen, axes, strict=True))
            for chosen in itertools.permutations(indices[-_MAX_NUMBER_COUNT:], len(axes))
            if len({tuple(int(parts[index]) for index in chosen) for parts in splits}) == len(splits)
        ]
        for groups in choices:
            pieces = [r"\d+" if index % 2 else re.escape(text) for index, text in enumerate(example)]
            for index, axis in groups.items():
                pieces[index] = rf"(?P<{axis}>\d+)"
            roles = " and ".join(f"the {example[index]} as the {axis}" for index, axis in groups.items())
            yield Suggestion(
                f"read {roles} of {''.join(example)!r}", name_regex="^" + "".join(pieces[: max(groups) + 1])
            )
        if choices:
            return
