"""The values of one metric: those that checkpoints store, those that the caller gives, and their merging."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from averager.discovery.metadata import CONTAINER_SOURCE, NAME_SOURCE
from averager.discovery.reader import CheckpointInfo
from averager.errors import OptionError, SelectionError, Suggestion
from averager.formats.words import BEST
from averager.metrics import names as metric_names
from averager.metrics.names import get_metric_key, normalize_metric_name
from averager.records import Checkpoint, Mode
from averager.redaction import redact_url
from averager.selection.filtering import Ambiguity, Values
from averager.selection.ordering import Progress
from averager.storage import paths

_SIGNIFICANT_DIGITS = 6  # that two scores do not share by chance
_PERFECT_SCORES = (0, 1, 100)


@dataclass(frozen=True, eq=False)
class Scores:
    name: str
    source: str
    values: Values
    ambiguities: Sequence[Ambiguity] = ()
    join: str = ""  # how a log's rows were matched with the checkpoints
    unused: Mapping[str, float] = field(default_factory=dict)  # some scores that have no checkpoint
    abandoned: Sequence[CheckpointInfo] = ()  # whose rows the log went back on
    running_best: Values = field(default_factory=dict)  # of the log, at each checkpoint's row
    may_be_running_best: bool = False  # it is stored, it never gets worse, and nothing has verified it
    is_verified: bool = False  # by a layout or a log
    # For best and final files without a row: the values in the unused rows where some metric is best.
    possible_scores: Mapping[CheckpointInfo, Sequence[float]] = field(default_factory=dict)

    @property
    def varies(self) -> bool:
        return len(set(self.values.values())) > 1

    @property
    def changes(self) -> list[float]:
        return [b - a for a, b in pairwise(filter(math.isfinite, self.values.values()))]

    @property
    def is_monotonic(self) -> bool:
        return not min(self.changes, default=0) < 0 < max(self.changes, default=0)

    @property
    def direction(self) -> Mode | None:
        return metric_names.get_direction(self.name, self.values.values())


def _format_digits(value: float) -> str:
    return np.format_float_positional(value, precision=7, fractional=False, trim="-")


def is_precise(value: float) -> bool:
    return len(_format_digits(value).replace(".", "").strip("-0")) >= _SIGNIFICANT_DIGITS


def are_close(a: float, b: float) -> bool:
    """Return whether one value may be the other, rounded."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return not math.isfinite(a) and not math.isfinite(b)
    decimals = min(len(_format_digits(value).partition(".")[2]) for value in (a, b))
    return abs(a - b) <= 0.51 * 10.0 ** -max(decimals, 1 if abs(a) < 10 else 0) + 1e-6 * abs(a)


def find_disagreement(first: Values, second: Values) -> CheckpointInfo | None:
    return next((each for each in first if each in second and not are_close(first[each], second[each])), None)


def are_same_values(first: Values, second: Values) -> bool:
    """Return whether two columns agree on two different values, or on one with many digits."""
    shared = {(value, second[each]) for each, value in first.items() if each in second}
    is_significant = len({a for a, _ in shared}) > 1 or any(
        is_precise(a) and is_precise(b) for a, b in shared
    )
    return is_significant and find_disagreement(first, second) is None


def merge_sources(found: Iterable[Scores]) -> list[Scores]:
    """Return one entry for each metric. The first source counts, and the others fill its gaps."""
    by_metric: dict[object, Scores] = {}
    for scores in found:
        key: object = get_metric_key(scores.name)
        first = by_metric.get(key, scores)
        if first.name != scores.name and (
            first.source == scores.source or not normalize_metric_name(scores.name)
        ):
            key = scores.name  # two columns of one source are two metrics
        by_metric[key] = _merge_pair(by_metric[key], scores) if key in by_metric else scores
    return list(by_metric.values())


def _merge_pair(first: Scores, second: Scores) -> Scores:
    disagreement = find_disagreement(first.values, second.values)
    if second.values.keys() <= first.values.keys():
        pairs = sorted(
            (first.values[c], value) for c, value in second.values.items() if math.isfinite(first.values[c])
        )
        if disagreement is None or all(a[1] <= b[1] for a, b in pairwise(pairs)):  # as in per cent
            unscored = [  # a log may have an unused row for a checkpoint that stores no score
                _map_alternatives(each, lambda values: {**values, **first.values})
                for each in second.ambiguities
                if each.code in ("unscored_checkpoint", "log_starts_late")
            ]
            return replace(first, ambiguities=[*first.ambiguities, *unscored]) if unscored else first
    if disagreement is not None:
        message = (
            f"{disagreement!r} has {first.name} {first.values[disagreement]:g} in {first.source}, but "
            f"{second.values[disagreement]:g} in {second.source}. Pass the correct log as `scores`."
        )
        conflict = Ambiguity("conflicting_scores", message, [{"scores": {**first.values, **second.values}}])
        return replace(first, ambiguities=[*first.ambiguities, conflict])
    added = {each: value for each, value in second.values.items() if each not in first.values}
    ambiguities = [
        *(
            _map_alternatives(each, lambda values: {**second.values, **values, **added})
            for each in first.ambiguities
        ),
        *(_map_alternatives(each, lambda values: {**values, **first.values}) for each in second.ambiguities),
    ]
    source = first.source if first.source == second.source else f"{first.source} and {second.source}"
    values, unused = {**second.values, **first.values}, {} if first.join else second.unused
    possible = {} if first.join else second.possible_scores
    join = first.join or second.join
    return Scores(first.name, source, values, ambiguities, join, unused, possible_scores=possible)


def add_values(scores: Scores, added: Values) -> Scores:
    """Return `scores` with `added`, which also applies under each alternative."""
    ambiguities = [_map_alternatives(each, lambda values: {**values, **added}) for each in scores.ambiguities]
    return replace(scores, values={**scores.values, **added}, ambiguities=ambiguities)


def _map_alternatives(ambiguity: Ambiguity, function: Callable[[Values], Values]) -> Ambiguity:
    return ambiguity._replace(
        alternatives=[{"scores": function(each["scores"])} for each in ambiguity.alternatives]
    )


def collect_stored_scores(
    checkpoints: Sequence[CheckpointInfo], progress: Progress, *, is_ordered: bool
) -> tuple[list[Scores], list[str]]:
    """Return the scores in the containers, sidecars and names, and the names of running bests."""
    stored = [
        (each, name, value, each.metadata.score_sources.get(name, NAME_SOURCE))
        for each in checkpoints
        for name, value in each.metadata.scores.items()
    ]
    named = [
        (each, name, value, NAME_SOURCE)
        for each in checkpoints
        for name, value in each.parsed.scores.items()
        if not each.metadata.ignores_name_scores and name not in each.metadata.verified_scores
    ]
    found = [*_collect_columns(stored), *_collect_columns(named)]  # stored values have more digits
    found = list(map(drop_placeholders, found)) if is_ordered else found
    by_metric, running_best_names = {get_metric_key(scores.name): scores for scores in found}, []
    bests = [
        (c, name, value, CONTAINER_SOURCE)
        for c in checkpoints
        for name, value in c.metadata.running_bests.items()
    ]
    for running_best in _collect_columns(bests):
        plain = by_metric.get(get_metric_key(running_best.name))
        if plain is None and is_ordered and _is_own_score(running_best, progress):
            found.append(replace(running_best, is_verified=True))
        elif metric_names.is_metric(running_best.name):
            running_best_names.append(running_best.name)
            if plain is not None:  # in a file that was saved for being the best, it is the file's own score
                cells = running_best.values.items()
                own = {each: v for each, v in cells if each.parsed.words & BEST and each not in plain.values}
                found.append(Scores(plain.name, plain.source, own))
    verified = {name for each in checkpoints for name in each.metadata.verified_scores}
    verified_metrics = set(map(normalize_metric_name, [*verified, *running_best_names]))
    merged = []
    for scores in merge_sources(found):
        values = {each: scores.values[each] for each in checkpoints if each in scores.values}
        is_verified = (
            scores.is_verified or not is_ordered or normalize_metric_name(scores.name) in verified_metrics
        )
        scores = replace(scores, values=values, is_verified=is_verified)
        sign = {"max": 1, "min": -1, None: 0}[scores.direction]
        never_worse = bool(sign and scores.changes) and all(sign * change >= 0 for change in scores.changes)
        merged.append(replace(scores, may_be_running_best=never_worse and not is_verified))
    return merged, running_best_names


def _collect_columns(cells: Iterable[tuple[CheckpointInfo, str, float, str]]) -> list[Scores]:
    values: dict[str, dict[CheckpointInfo, float]] = defaultdict(dict)
    sources = {}
    for checkpoint, name, value, source in cells:
        values[name][checkpoint], sources[name] = value, source
    return [Scores(name, sources[name], values[name]) for name in values]


def _is_own_score(running_best: Scores, progress: Progress) -> bool:
    """Return whether a value with a name like best_acc is each checkpoint's own score after all."""
    changes = running_best.changes
    if not metric_names.may_be_metric(running_best.name) or not changes:
        return False
    if not running_best.is_monotonic:  # unless it also stalls, like a running best that a resume has reset
        return changes.count(0) < 2
    # If every file improves on the previous one, it was saved for that, unless it was saved periodically.
    epochs = [progress.epoch.values[each] for each in running_best.values if each in progress.epoch.values]
    gaps = {b - a for a, b in pairwise(epochs)}
    is_irregular = len(epochs) == len(running_best.values) > 2 and (gaps == {1} or len(gaps) > 2)
    return all(changes) and (is_irregular or all("best" in each.name.lower() for each in running_best.values))


def drop_placeholders(scores: Scores) -> Scores:
    """Between evaluations, loops store 0, -1, or the previous loss again."""
    is_loss = metric_names.is_loss(scores.name)
    if not is_loss and metric_names.get_direction(scores.name) != "min":
        return scores
    may_be_zero = not is_loss and not metric_names.ERROR_RATES.isdisjoint(normalize_metric_name(scores.name))

    def drop(values: Values) -> Values:
        blank = {each for each, value in values.items() if value == -1 or (value == 0 and not may_be_zero)}
        real = {value for each, value in values.items() if each not in blank}
        stale = (
            blank if len(real) > 1 and min(real) > 0 and (len(blank) > 1 or -1 in values.values()) else set()
        )
        stale |= {c for (_, a), (c, b) in pairwise(values.items()) if is_loss and a == b and is_precise(b)}
        return {each: value for each, value in values.items() if each not in stale}

    ambiguities = [_map_alternatives(each, drop) for each in scores.ambiguities]
    return replace(scores, values=drop(scores.values), ambiguities=ambiguities)


def verify_with_logs(stored: Iterable[Scores], logged: Sequence[Scores]) -> Iterator[Scores]:
    """A log verifies a stored score that it repeats, and replaces one that is only its running best."""
    for scores in stored:
        same = [
            each for each in logged if normalize_metric_name(each.name) == normalize_metric_name(scores.name)
        ]
        if any(are_same_values(scores.values, each.values) for each in same):
            yield replace(scores, may_be_running_best=False, is_verified=True)
        elif not (
            scores.may_be_running_best and any(are_same_values(scores.values, s.running_best) for s in same)
        ):
            yield scores


def find_repeated_scores(scores: Scores, mode: Mode) -> Iterator[Ambiguity]:
    """A tie is no chance in the final file, at a fixed period, or twice in a running best."""
    plateaus = [list(group) for _, group in groupby(scores.values, key=scores.values.__getitem__)]
    repeats = [
        each for plateau in plateaus for each in plateau[1:] if scores.values[each] not in _PERFECT_SCORES
    ]
    is_periodic = len(plateaus) > 3 and len({len(plateau) for plateau in plateaus[1:-1]}) == 1 < len(
        plateaus[1]
    )
    if not is_periodic and (not scores.may_be_running_best or len(repeats) < 2):
        final = [each for each in scores.values if "final" in each.parsed.words and each.metadata.scores]
        others = [value for each, value in scores.values.items() if each not in final]
        best = (max if mode == "max" else min)(others, default=None)
        repeats = [each for each in final if scores.values[each] == best and best not in _PERFECT_SCORES]
    if repeats:
        message = f"The {scores.name} of {repeats[-1]!r} repeats an earlier one, and may not be its own."
        alternative = {"scores": {each: scores.values[each] for each in scores.values.keys() - repeats}}
        yield Ambiguity(
            "repeated_scores", message, [alternative], [Suggestion("use it anyway", metric=scores.name)]
        )


def describe_checkpoint(
    checkpoint: CheckpointInfo, progress: Progress, score: float | None = None
) -> Checkpoint:
    metadata = checkpoint.metadata
    in_name = {} if metadata.ignores_name_scores else checkpoint.parsed.scores
    return Checkpoint(
        redact_url(checkpoint.path) or checkpoint.name,
        checkpoint.input.key,
        progress.step.values.get(checkpoint),
        progress.epoch.values.get(checkpoint),
        score,
        progress.number.values.get(checkpoint),
        {**metadata.running_bests, **in_name, **metadata.scores},
    )


def collect_given_scores(
    given: Any, name: str, checkpoints: Sequence[CheckpointInfo], progress: Progress
) -> Scores:
    """Collect the scores from the caller's mapping or function."""
    if isinstance(given, Mapping):
        keys = _match_keys(given, checkpoints, progress)
        values = {each: given[key] for each, key in keys.items()}
        unused = {str(key): given[key] for key in given.keys() - set(keys.values())}
    else:
        values, unused = {each: given(describe_checkpoint(each, progress)) for each in checkpoints}, {}
    if not (numbers := _to_floats(values)):
        message = "None of `scores` matches a checkpoint. Key them by step, epoch or file name."
        raise SelectionError(message, code="unmatched_scores")
    return Scores(name, "the caller", numbers, unused=_to_floats(unused))


def _to_floats(values: Mapping[Any, Any]) -> dict[Any, float]:
    try:
        return {key: float(value) for key, value in values.items() if value is not None}
    except (TypeError, ValueError):
        raise OptionError(
            "Each of `scores` must be a number or None.", code="invalid_option", option="scores"
        ) from None


def _match_keys(
    given: Mapping[Any, Any], checkpoints: Sequence[CheckpointInfo], progress: Progress
) -> dict[Any, Any]:
    """Return the key of each checkpoint, under the kind of key that matches the most."""
    keys = {os.fspath(key) if isinstance(key, os.PathLike) else key: key for key in given}
    keys |= {paths.make_absolute(key): original for key, original in keys.items() if isinstance(key, str)}
    counters = [progress.step, progress.epoch, *progress.secondary, progress.number]
    indices = (
        {} if any(each.values for each in counters) else {c: index for index, c in enumerate(checkpoints)}
    )
    getters: list[Callable[[CheckpointInfo], Any]] = [
        lambda each: each.full_name,
        lambda each: (
            each.path if not each.path or paths.is_url(each.path) else paths.make_absolute(each.path)
        ),
        lambda each: os.path.basename(each.name),
        *(counter.values.get for counter in counters),
        indices.get,
    ]
    files = [(each, file) for each in checkpoints for file in reversed(each.files)]
    matched = max(
        ({c: keys[get(file)] for c, file in files if get(file) in keys} for get in getters), key=len
    )
    for counter in (progress.epoch, progress.number) if len(matched) < len(checkpoints) else ():
        saved = set(counter.values.values())
        if any(given.keys() == {value + offset for value in saved} for offset in (-1, 1)):
            raise SelectionError(
                f"The keys of `scores` count from {min(given)}, but {counter} from {min(saved)}. "
                "Key them as the checkpoints count, or by file name.",
                code="shifted_scores",
            )
    return matched
