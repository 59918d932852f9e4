"""Gives each checkpoint its score, and checks the ranking against the run's own best checkpoint."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from averager.discovery import sidecars
from averager.discovery.candidates import list_ancestors
from averager.discovery.metadata import SIDECAR_SOURCE
from averager.errors import DirectionError, FormatError, SelectionError, Suggestion, format_name_list
from averager.metrics import names as metric_names
from averager.metrics.names import get_split, normalize_metric_name
from averager.records import Mode, Note
from averager.selection import metric, scores
from averager.selection.filtering import BEST_SCORE, Ambiguity
from averager.selection.metric import BestFile, MetricChoice, MetricResolver
from averager.selection.scores import Scores
from averager.selection.suggestions import suggest_exclusion
from averager.selection.timeline import Timeline
from averager.storage.places import Place

if TYPE_CHECKING:
    from averager.discovery.log_files import LogReader


class RankingOptions(NamedTuple):
    metric: str | None = None
    mode: Mode | None = None
    scores: Any = None
    scores_regex: str | None = None
    log_offset: int | None = None


class Ranking(NamedTuple):
    scores: Scores | None = None
    mode: Mode | None = None
    notes: Sequence[Note] = ()
    ambiguities: Sequence[Ambiguity] = ()
    error: SelectionError | None = None  # why the checkpoints cannot be ranked
    has_competitors: bool = False  # several metrics match the evidence


def rank_checkpoints(timeline: Timeline, options: RankingOptions, *, reads_logs: bool) -> Ranking:
    """Errors are returned in `Ranking.error`, since only `best` needs a ranking."""
    try:
        return _Ranker(timeline, options, reads_logs).build_ranking()
    except SelectionError as error:
        return Ranking(error=error)


class _Ranker:
    def __init__(self, timeline: Timeline, options: RankingOptions, reads_logs: bool) -> None:
        self._timeline, self._options, self._reads_logs = timeline, options, reads_logs
        self._checkpoints = checkpoints = timeline.checkpoints
        is_ordered = bool(timeline.order.ordered)
        stored, running_bests = scores.collect_stored_scores(
            checkpoints, timeline.progress, is_ordered=is_ordered
        )
        settings = sidecars.read_run_settings(
            list_ancestors(timeline.scan, checkpoints) if reads_logs else []
        )
        self._resolver = MetricResolver(checkpoints, settings, running_bests)
        self._stored = _name_unnamed_score(stored, self._resolver)

    def build_ranking(self) -> Ranking:
        given, name = self._options.scores, self._options.metric
        if isinstance(given, str):
            return self._rank_by_given_log(given)
        if given is not None:
            found = scores.collect_given_scores(
                given, name or "score", self._checkpoints, self._timeline.progress
            )
            return self._apply_choice(MetricChoice(found, "as given"), is_monitored=False)
        if not self._reads_logs:
            return self._choose_metric(self._stored)._replace(error=None)
        return self._rank_by_run_logs()

    def _rank_by_given_log(self, path: str) -> Ranking:
        from averager.discovery.log_files import LogReader  # imports every log reader

        place, reader = Place.from_path(path), LogReader(path, self._checkpoints)
        reader.read_path(place, self._options.scores_regex, self._may_rank)
        found = scores.merge_sources(self._join_logs(reader))
        if not found and all(column.is_positional for column in reader.get_columns()):
            message = f"{place.label} has no rows of scores under a step or epoch column."
            raise FormatError(message, code="no_score_rows", path=place.label)
        if not found:
            message = f"No row of {place.label} matches a checkpoint. Key them by step, epoch or file name."
            raise SelectionError(message, code="unmatched_scores")
        if self._options.metric is None and len(found) == 1:
            return self._apply_choice(MetricChoice(found[0], "the only score"), is_monitored=False)
        return self._choose_metric(found)

    def _rank_by_run_logs(self) -> Ranking:
        """Logs are read from the nearest outwards, and only while the ranking is not settled."""
        found, settled = self._stored, self._find_settled(self._stored)
        if settled and not settled.may_be_running_best:
            return self._choose_metric(found)
        from averager.discovery import log_files  # imports every log reader

        reader = log_files.LogReader(self._timeline.scan.root, self._checkpoints)
        for directories in log_files.iter_log_directories(self._timeline.scan, self._checkpoints):
            tokens = settled and normalize_metric_name(settled.name)
            name_filter = (
                (lambda name, tokens=tokens: normalize_metric_name(name) == tokens)
                if settled
                else self._may_rank
            )
            if reader.read_directories(directories, name_filter):
                logged = self._join_logs(reader)
                found = scores.merge_sources([*scores.verify_with_logs(self._stored, logged), *logged])
                if (settled := self._find_settled(found)) and not settled.may_be_running_best:
                    break
        try:
            ranking = self._choose_metric(found)
        except SelectionError as error:
            message = error.message + _describe_logs(reader) * (error.code != "ambiguous_metric")
            raise type(error)(
                message, code=error.code, suggestions=error.suggestions, **error.details
            ) from None
        notes = [Note(f"ignored {error.message}", "unread") for error in reader.corrupt_log_errors]
        ambiguities = [*ranking.ambiguities, *self._iter_source_ambiguities(ranking.scores, reader)]
        return ranking._replace(ambiguities=ambiguities, notes=[*ranking.notes, *notes])

    def _may_rank(self, name: str) -> bool:
        tokens = set(normalize_metric_name(name))
        requested = filter(None, (self._options.metric, *self._resolver.monitored))
        return metric_names.may_be_metric(name) or any(
            tokens.issuperset(normalize_metric_name(r)) for r in requested
        )

    def _join_logs(self, reader: "LogReader") -> list[Scores]:
        from averager.selection import joining

        joined = joining.join_columns(
            reader.get_columns(), self._timeline, self._stored, self._options.log_offset
        )
        if self._options.scores is not None:  # the caller may have scored only the newer checkpoints
            joined = (
                replace(scores, ambiguities=[a for a in scores.ambiguities if a.code != "log_starts_late"])
                for scores in joined
            )
        return [
            each
            for each in map(scores.drop_placeholders, joined)
            if not (metric_names.may_be_running_best(each.name) and each.is_monotonic)
            or each.name == self._options.metric
        ]

    def _find_settled(self, found: Sequence[Scores]) -> Scores | None:
        """Return the scores that rank the checkpoints, unless a further log could have better ones."""
        try:
            ranking = self._choose_metric(found)
        except SelectionError:
            return None
        chosen = ranking.scores
        if chosen is None or ranking.mode is None or ranking.has_competitors:
            return None
        if not chosen.join and len(chosen.values) < len(self._checkpoints):
            return None
        is_validation, best = get_split(chosen.name) == "val", self._resolver.find_best_file()
        if self._options.metric is not None:
            return chosen if is_validation or chosen.name == self._options.metric else None
        is_monitored = any(metric.find_metric(name, [chosen]) for name in self._resolver.monitored)
        return (
            chosen if is_monitored or (is_validation and (not best or best.infer_direction(chosen))) else None
        )

    def _iter_source_ambiguities(self, chosen: Scores | None, reader: "LogReader") -> Iterator[Ambiguity]:
        """An unreadable log or sidecar may have the scores that are missing."""
        if chosen is None:
            return
        unscored = [each for each in self._checkpoints if each not in chosen.values]
        for error in reader.corrupt_log_errors if unscored or get_split(chosen.name) != "val" else ():
            yield Ambiguity("unreadable_scores", f"{error.message} Or pass `scores`.", [{"scores": {}}])
        if chosen.join and len(chosen.values) == 1 and unscored:
            message = f"{chosen.source} scores only one checkpoint, as a summary does. Pass `scores`."
            yield Ambiguity("too_few_scores", message, [{"scores": {}}])
        unreadable = [each for each in unscored if each.metadata.unreadable_sidecar]
        if unreadable and (
            SIDECAR_SOURCE in chosen.source or chosen.source == unreadable[0].metadata.unreadable_sidecar
        ):
            sidecar = unreadable[0].metadata.unreadable_sidecar
            message = f"{sidecar!r} is empty or corrupt, and may have the score of {unreadable[0]!r}."
            alternatives = [
                {"scores": {**chosen.values, **dict.fromkeys(unreadable, s)}} for s in BEST_SCORE.values()
            ]
            remedies = suggest_exclusion(self._timeline.scan, self._checkpoints, unreadable)
            yield Ambiguity(
                "unreadable_scores", message, alternatives, remedies, {"checkpoint": unreadable[0].name}
            )

    def _choose_metric(self, found: Sequence[Scores]) -> Ranking:
        if self._options.metric is None:
            return self._apply_choice(
                self._resolver.choose_default(found, self._options.mode), is_monitored=True
            )
        choice, is_monitored = self._resolver.choose_requested(self._options.metric, found), False
        with contextlib.suppress(SelectionError):
            default = self._resolver.choose_default(found, None)
            is_monitored = default.scores is choice.scores and not default.competitors
        return self._apply_choice(choice, is_monitored=is_monitored)

    def _resolve_direction(self, chosen: Scores, *, is_monitored: bool) -> tuple[Mode, str]:
        if self._options.mode:
            return self._options.mode, "as requested"
        return self._resolver.resolve_direction(chosen, is_monitored=is_monitored)

    def _apply_choice(self, choice: MetricChoice, *, is_monitored: bool) -> Ranking:
        chosen, competitors = choice.scores, choice.competitors
        try:
            mode, source = self._resolve_direction(chosen, is_monitored=is_monitored and not competitors)
            modes = [self._resolve_direction(each, is_monitored=False)[0] for each in competitors]
        except DirectionError as error:
            return Ranking(chosen, error=error)
        if not competitors and mode == chosen.direction:
            is_chosen_by_mode = self._options.mode is not None and self._options.metric is None
            chosen = self._score_best_file(chosen, mode, is_monitored=is_monitored and not is_chosen_by_mode)
        ambiguities = []
        if competitors:
            message, names = metric.describe_competition([chosen, *competitors])
            alternatives = [{"scores": s.values, "mode": m} for s, m in zip(competitors, modes, strict=True)]
            ambiguities.append(
                Ambiguity(
                    "ambiguous_metric",
                    message,
                    alternatives,
                    metric.suggest_metrics(names),
                    {"metrics": names},
                )
            )
        if self._options.metric is None and self._options.scores is None:
            ambiguities += scores.find_repeated_scores(chosen, mode)
        ambiguities += [*chosen.ambiguities, *self._check_best_checkpoint(chosen, mode)]
        direction, join = (
            "higher" if mode == "max" else "lower",
            chosen.join and f", matched by {chosen.join}",
        )
        notes = [
            Note(f"metric: {chosen.name} ({choice.reason}); {direction} is better ({source})", "metric"),
            Note(f"scores: from {chosen.source}{join}", "metric" if join else "source"),
        ]
        return Ranking(chosen, mode, notes, ambiguities, has_competitors=bool(competitors))

    def _find_own_best(self, chosen: Scores) -> tuple[BestFile | None, bool]:
        """Return the run's best checkpoint unless it is for another metric, and whether it is surely not."""
        resolver = self._resolver
        if named := resolver.find_best_file(chosen.name):
            return named, True
        subjects = resolver.monitored or resolver.running_bests
        is_same_metric = any(
            metric.find_metric(name, [chosen]) or metric.is_unnamed(name) for name in subjects
        )
        if subjects and not is_same_metric:
            return None, False
        recorded = next(
            filter(None, (each.metadata.best_file_name for each in reversed(self._checkpoints))), None
        )
        files = (BestFile(each, file) for each in self._checkpoints for file in each.files)
        best = next((each for each in files if each.file.file_name == recorded), None) if recorded else None
        return best or resolver.find_best_file(), is_same_metric

    def _score_best_file(self, chosen: Scores, mode: Mode, *, is_monitored: bool) -> Scores:
        """A best file without a counter was saved at the optimum of the monitored metric, or else of any."""
        best, _ = self._find_own_best(chosen)
        if best is None or best.checkpoint in chosen.values:
            return chosen
        possible = sorted(chosen.possible_scores.get(best.checkpoint, ()), reverse=mode == "max")
        if not possible:
            return chosen
        scored = scores.add_values(chosen, {best.checkpoint: possible[0]})
        if is_monitored:  # `_check_best_checkpoint` verifies that it ranks first
            return scored
        message = (
            f"{best.file!r} has no {chosen.name}, and nothing specifies for which metric in {chosen.source} "
            "it is the best."
        )
        ambiguity = Ambiguity(
            "unscored_checkpoint",
            message,
            [{"scores": {**chosen.values, best.checkpoint: score}} for score in possible[1:]],
            self._suggest_without_best(chosen, best),
            {"checkpoint": best.file.name},
        )
        return replace(scored, ambiguities=[*scored.ambiguities, ambiguity])

    def _suggest_without_best(self, chosen: Scores, best: BestFile) -> list[Suggestion]:
        """Without the best file, a final file without a row would be ambiguous, so it is excluded too."""
        excluded = {best.checkpoint, *chosen.possible_scores}
        return suggest_exclusion(self._timeline.scan, self._checkpoints, excluded)

    def _check_best_checkpoint(self, chosen: Scores, mode: Mode) -> Iterator[Ambiguity]:
        """The first rank must be the checkpoint that the run itself keeps as its best."""
        options, sign = self._options, 1 if mode == "max" else -1
        best, is_same_metric = self._find_own_best(chosen)
        finite = {each: value for each, value in chosen.values.items() if math.isfinite(value)}
        is_reversed = options.mode is not None and self._is_reversed(chosen, best, mode)
        if best is None or not finite or is_reversed or (options.scores is not None and not chosen.join):
            return
        top = max(finite, key=lambda each: sign * finite[each])
        alternative = {"scores": {**chosen.values, best.checkpoint: BEST_SCORE[mode]}}
        details = {"checkpoint": best.file.name}
        is_checked = options.scores is None and (options.metric is None or is_same_metric)
        if best.checkpoint not in chosen.values:
            # Its row is an unused one. If none of those is the best, the rows may be shifted.
            if not chosen.join or any(
                is_checked or sign * v > sign * finite[top] for v in chosen.unused.values()
            ):
                message = f"{best.file!r} is the run's best checkpoint, but has no {chosen.name}."
                remedies = self._suggest_without_best(chosen, best)
                yield Ambiguity("unscored_checkpoint", message, [alternative], remedies, details)
            return
        own_score = chosen.values[best.checkpoint]
        if not is_checked or math.isclose(own_score, finite[top], rel_tol=1e-6):
            return
        message = (
            f"The run keeps {best.file!r} as its best checkpoint, with {chosen.name} {own_score:g}, "
            f"but {top!r} has {finite[top]:g} in {chosen.source}. "
            "The scores may be smoothed, shifted, or of another metric."
        )
        if not is_same_metric:
            remedies = [Suggestion("rank by these scores anyway", metric=chosen.name)]
        elif best.file.parsed.is_numbered:
            remedies = []
        else:
            remedies = suggest_exclusion(self._timeline.scan, self._checkpoints, [best.file])
        # A trainer may ignore a small improvement, so stored scores only have to agree on the selection.
        yield Ambiguity(
            "contradicted_ranking",
            message,
            [{"scores": {}} if chosen.join else alternative],
            remedies,
            details,
        )

    def _is_reversed(self, chosen: Scores, best: BestFile | None, mode: Mode) -> bool:
        """Return whether the caller's `mode` is the opposite of the run's own direction."""
        with contextlib.suppress(DirectionError):
            return self._resolver.resolve_direction(chosen, is_monitored=True)[0] != mode
        return False


def _name_unnamed_score(stored: list[Scores], resolver: MetricResolver) -> list[Scores]:
    """A score that is only called "metric" is the one that the run's settings name."""
    names = {*filter(None, [resolver.tracked]), *resolver.configured}
    unnamed = [each for each in stored if metric.is_unnamed(each.name)]
    if len(names) != 1 or len(unnamed) != 1:
        return stored
    named = metric.find_metric(min(names), stored)
    if named and get_split(named.name) != "train":
        return stored
    return [replace(each, name=min(names)) if each is unnamed[0] else each for each in stored]


def _describe_logs(reader: "LogReader") -> str:
    if errors := reader.corrupt_log_errors or list(reader.errors.values()):
        return f" One file could not be read as a log: {errors[0].message}"
    if not reader.places:
        return ""
    has_free_text = reader.places.keys() - {column.source for column in reader.get_columns()}
    hint = " Free text needs `scores` and `scores_regex`." if has_free_text else ""
    return f" These logs were searched: {format_name_list(list(reader.places), 8)}.{hint}"
