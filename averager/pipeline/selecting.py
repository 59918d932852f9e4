"""From sources and options to the checkpoints that will be averaged, each with its weight."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

from averager.discovery.candidates import Candidate, DiscoveryOptions, Scan
from averager.discovery.reader import CheckpointInfo
from averager.discovery.scanner import scan_sources
from averager.errors import AveragerError, OptionError, SelectionError, Suggestion, format_name_list
from averager.options import FILTERS, Options, extract_options
from averager.records import Note, Selector, rank_scores
from averager.selection import ordering, runs, suggestions
from averager.selection.filtering import Ambiguity, Evidence, Filters, Outcome, select_unambiguously
from averager.selection.partition import PartitionOptions
from averager.selection.ranking import Ranking, RankingOptions, rank_checkpoints
from averager.selection.result import RunCheckpoint, Selection, assign_weights
from averager.selection.scores import describe_checkpoint
from averager.selection.timeline import (
    Timeline,
    TimelineOptions,
    apply_list_order,
    build_timeline,
    create_shortfall_error,
    iter_unreadable_ambiguities,
    skip_repeated_steps,
)
from averager.storage import paths
from averager.weighting import SCHEMES, Interval, Uniform

_SCORE_OPTIONS = {"best", "metric", "mode", "scores", "select", "log_offset"}


def select_checkpoints(
    sources: Any, options: Options, output: str | None, *, scored: bool = False
) -> Selection:
    """With `scored`, scores are read for display even if no option needs them."""
    weights, read_notes = options.get("weights"), list[Note]()
    scan = runs.require_one_directory(
        scan_sources(sources, extract_options(options, DiscoveryOptions), read_notes)
    )
    is_weighted_by_order = not (weights is None or isinstance(weights, list | Uniform))
    filters = extract_options(options, Filters)._replace(is_weighted_by_order=is_weighted_by_order)
    timeline = _build_run_timeline(scan, options, filters, output)

    is_custom_scheme = callable(weights) and type(weights) not in SCHEMES.values()
    needs_scores = is_custom_scheme or bool(options.keys() & _SCORE_OPTIONS)
    ranking_options = extract_options(options, RankingOptions)
    ranking = rank_checkpoints(timeline, ranking_options, reads_logs=needs_scores)
    is_ranking_required = filters.best or (ranking.scores is None and options.keys() & {"metric", "scores"})
    if ranking.error and is_ranking_required:
        raise _add_context(ranking.error, timeline, options)
    outcome = _apply_filters(timeline, ranking, filters)
    if selector := options.get("select"):
        outcome = _apply_selector(selector, outcome, timeline, ranking)
    if outcome.shortfall or not outcome.selected:
        excluded = [each.to_skipped_entry(reason) for each, reason in outcome.excluded.items()]
        raise create_shortfall_error(scan, [*timeline.skipped, *excluded], outcome.shortfall)

    checkpoints = _sort_checkpoints(timeline, ranking)
    if scored and not needs_scores:
        ranking = rank_checkpoints(timeline, ranking_options, reads_logs=True)
    notes = list(_iter_notes(timeline, ranking, filters, outcome, shows_problems=scored or needs_scores))
    if ranking.has_competitors and not filters.best:
        ranking = Ranking()
    values = ranking.scores.values if ranking.scores else {}
    members = {
        each: RunCheckpoint(
            each.name, describe_checkpoint(each, timeline.progress, values.get(each)), each.input
        )
        for each in checkpoints
    }
    selection = Selection(
        root=scan.root if not scan.root or paths.is_url(scan.root) else paths.make_absolute(scan.root),
        is_explicit_list=scan.kind == "list",
        is_ordered=bool(timeline.order.ordered),
        timeline=list(members.values()),
        used=[member for each, member in members.items() if each not in outcome.excluded],
        weights=[],
        unselected={members[cast(CheckpointInfo, each)]: reason for each, reason in outcome.excluded.items()},
        skipped=timeline.skipped,
        notes=[*notes, *read_notes],
        metric=ranking.scores.name if ranking.scores else None,
        mode=ranking.mode,
        variant=timeline.variant,
        protects_root=scan.kind != "list",
    )
    return assign_weights(selection, cast(Any, weights))


def find_runs(sources: Any, options: Options) -> list[runs.Run]:
    """Partition a directory into its runs, each with the options that select it. Several are no error."""
    discovery = extract_options(options, DiscoveryOptions)
    scans, found = scan_sources(sources, discovery, []), []
    for name, scan in scans.items():
        in_directory = {"pattern": runs.find_directory_pattern(name, scans)} if len(scans) > 1 else {}
        try:
            timeline = build_timeline(scan, TimelineOptions(discovery, options.get("ema")))
        except AveragerError:
            if not in_directory:
                raise
            found.append(runs.Run([each.name for each in scan.candidates], None, None, in_directory))
            continue
        partition = runs.partition_timeline(timeline, extract_options(options, PartitionOptions))
        found += (
            run._replace(options={**in_directory, **run.options})
            for run in runs.describe_runs(timeline, partition)
        )
    return found


def _build_run_timeline(scan: Scan, options: Options, filters: Filters, output: str | None) -> Timeline:
    weights = options.get("weights")
    timeline_options = TimelineOptions(
        extract_options(options, DiscoveryOptions),
        options.get("ema"),
        skips_non_checkpoints=scan.kind != "list" or bool(options.keys() & FILTERS),
        is_verbatim=isinstance(weights, list),
        needs_running_means=isinstance(weights, Interval),
        keeps_abandoned="best" in options and "last" not in options,
        output=output,
    )
    if timeline_options.is_verbatim and scan.kind != "list" and len(scan.candidates) > 1:
        raise OptionError(
            "Numeric `weights` need an explicit list of checkpoints, in their order.",
            code="conflicting_options",
            suggestions=[Suggestion("weight all checkpoints equally", weights=None)],
            option="weights",
        )
    timeline = build_timeline(scan, timeline_options)
    if timeline_options.skips_non_checkpoints:
        timeline = runs.restrict_to_one_run(timeline, filters, extract_options(options, PartitionOptions))
        timeline = skip_repeated_steps(timeline)
    return apply_list_order(timeline, timeline_options) if scan.kind == "list" else timeline


def _apply_filters(timeline: Timeline, ranking: Ranking, filters: Filters) -> Outcome:
    order, scan = timeline.order, timeline.scan
    if filters.needs_order and not order.ordered:
        raise SelectionError(
            f"{scan.label}: Nothing specifies the order of these checkpoints. List the files oldest first, "
            "describe their names with `name_regex`, or select by `best`.",
            code="unknown_order",
            suggestions=suggestions.suggest_name_regexes(timeline.checkpoints),
            path=scan.label,
        )
    epochs, steps = (timeline.progress.get_window_values(axis) for axis in ("epoch", "step"))
    evidence = Evidence(order.ordered, order.unordered, epochs, steps)
    if ranking.scores and ranking.mode:
        evidence = evidence._replace(
            metric=ranking.scores.name, mode=ranking.mode, scores=ranking.scores.values
        )

    def iter_ambiguities() -> Iterator[Ambiguity]:
        yield from iter_unreadable_ambiguities(timeline, evidence)
        for ambiguity in order.ambiguities if filters.needs_order else ():
            open_files = filter(
                ordering.may_be_newest, order.unordered if ambiguity.code == "unknown_position" else ()
            )
            yield ambiguity._replace(
                suggestions=suggestions.suggest_exclusion(scan, timeline.checkpoints, list(open_files))
            )
        yield from ranking.ambiguities if filters.best else ()

    return select_unambiguously(evidence, iter_ambiguities(), filters, scan.label)


def _apply_selector(selector: Selector, outcome: Outcome, timeline: Timeline, ranking: Ranking) -> Outcome:
    values = ranking.scores.values if ranking.scores else {}
    selected = cast(list[CheckpointInfo], outcome.selected)
    shown = {each: describe_checkpoint(each, timeline.progress, values.get(each)) for each in selected}
    # Two URLs that differ only in their query have equal metadata, so identity is tried first.
    owners = {key: each for each, checkpoint in shown.items() for key in (checkpoint, id(checkpoint))}
    kept = {
        owners.get(id(checkpoint)) or owners.get(checkpoint) for checkpoint in selector(list(shown.values()))
    }
    if None in kept:
        message = "`select` must return some of the checkpoints that it is given."
        raise OptionError(message, code="invalid_option", option="select")
    excluded: dict[Candidate, Note] = {
        each: Note("excluded by select", "filter") for each in selected if each not in kept
    }
    return outcome._replace(
        selected=[each for each in selected if each in kept], excluded=outcome.excluded | excluded
    )


def _add_context(error: SelectionError, timeline: Timeline, options: Options) -> SelectionError:
    remedies = list(error.suggestions)
    if error.code == "no_scores" and timeline.order.ordered:
        cleared = {name: None for name in ("best", "metric", "mode") if name in options}
        count = options.get("best") or options.get("last") or 1
        remedies.insert(0, Suggestion("average the newest checkpoints", **cleared, last=count))
    label = timeline.scan.label
    return type(error)(
        f"{label}: {error.message}", code=error.code, suggestions=remedies, path=label, **error.details
    )


def _sort_checkpoints(timeline: Timeline, ranking: Ranking) -> Sequence[CheckpointInfo]:
    """Without an order, the best checkpoint takes the role of the newest."""
    checkpoints = timeline.checkpoints
    if timeline.order.ordered or not ranking.scores or not ranking.mode or ranking.has_competitors:
        return checkpoints
    indices = rank_scores([ranking.scores.values.get(each) for each in checkpoints], ranking.mode)
    ranks = {checkpoints[index]: -rank for rank, index in enumerate(indices)}
    return sorted(checkpoints, key=lambda each: ranks.get(each, -math.inf))


def _iter_notes(
    timeline: Timeline, ranking: Ranking, filters: Filters, outcome: Outcome, *, shows_problems: bool
) -> Iterator[Note]:
    if shows_problems and ranking.error and ranking.scores:
        yield Note(f"best cannot be used yet: {ranking.error.message}", "unranked")
    yield from timeline.notes
    if timeline.order.counter:
        yield Note(f"order: by {timeline.order.counter}", "order")
    if not ranking.has_competitors or filters.best:
        yield from ranking.notes
    elif shows_problems:
        yield Note(f"best may not be usable yet: {ranking.ambiguities[0].message}", "unranked")
    if timeline.order.ambiguities and not filters.needs_order:
        yield Note(f"the order is uncertain: {timeline.order.ambiguities[0].message}", "doubt")
    if filters.best and (scores := ranking.scores):
        sign = 1 if ranking.mode == "max" else -1
        worst = min(sign * scores.values[each] for each in outcome.selected)
        if better := [f"{name} ({score:g})" for name, score in scores.unused.items() if sign * score > worst]:
            message = f"scored better, but not among the checkpoints: {format_name_list(better, 5)}"
            yield Note(paths.escape_unprintable(message), "gone")
