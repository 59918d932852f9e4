"""The command's many-output mode: lists of lengths or weights, `--stride`, `--watch` and `--evaluate`."""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from averager import api
from averager.cli import plot, process, table
from averager.cli.evaluate import EvaluationCommand
from averager.errors import FormatError, OptionError, ReadError, SelectionError
from averager.records import Plan, TimelineEntry, to_finite
from averager.selection.result import RunCheckpoint
from averager.windows import Window, resolve_windows

_MIN_POLL_SECONDS = 1.0
_IDLE_RATIO = 5  # of waiting to scanning, so that watching a large run stays cheap


class _Outcome(NamedTuple):
    window: Window
    plan: Plan
    status: str  # "planned", "written" or "up to date"
    score: float | None = None


class WindowCommand:
    def __init__(self, arguments: argparse.Namespace, options: Mapping[str, Any]) -> None:
        _validate_arguments(arguments)
        self._arguments, self._options = arguments, dict(options)
        self._last, self._weights = self._options.pop("last"), self._options.pop("weights")
        self._stride = arguments.stride
        has_counter = any(field in (arguments.output or "") for field in ("{step", "{epoch"))
        if arguments.watch and self._stride is None and self._last and has_counter:
            self._stride = 1  # or checkpoints that appear between two scans would get no window
        self._command = EvaluationCommand(arguments.evaluate) if arguments.evaluate else None
        # By curve label, the score at each window's newest checkpoint.
        self._curves: dict[str, dict[str, float]] = {"checkpoints": {}}
        self._plotted: dict[str, TimelineEntry] = {}

    def run(self) -> None:
        if self._arguments.watch:
            self._watch_run()
            return
        windows = self._resolve_windows(None)
        outcomes = self._process_windows(windows)
        if self._arguments.json:
            process.print_json([_to_record(outcome) for outcome in outcomes])
            return
        notes = dict.fromkeys(note for outcome in outcomes for note in outcome.plan.notes)
        lines = [*_format_outcomes(outcomes), *table.format_notes(notes, brief=True)]
        if self._arguments.output is None:
            lines += ["", "Nothing was written; add -o TEMPLATE, such as 'avg-{step}-{last}-{weights}'."]
        process.print_lines(*lines)

    def _watch_run(self) -> None:
        """Average a window once two consecutive scans find the same versions of its files."""
        live_numbers: dict[str, int] = {}
        previous: set[Hashable] = set()
        finished: set[Hashable] = set()
        reported_error, printed_notes = "", set[str]()
        while True:
            start_time, scan_seconds = time.monotonic(), 0.0
            try:
                windows = {_get_fingerprint(window): window for window in self._resolve_windows(live_numbers)}
                scan_seconds = time.monotonic() - start_time
                ready = [window for key, window in windows.items() if key in previous and key not in finished]
                for outcome in self._process_windows(ready) if ready else ():
                    self._print_live_outcome(outcome, printed_notes)
                finished, previous, reported_error = previous & windows.keys(), set(windows), ""
            except (SelectionError, ReadError, FormatError) as error:  # as while a trainer saves or deletes
                scan_seconds = scan_seconds or time.monotonic() - start_time
                if str(error) != reported_error:
                    process.print_error("averager: waiting", error)
                reported_error = str(error)
            time.sleep(max(_MIN_POLL_SECONDS, _IDLE_RATIO * scan_seconds))

    def _print_live_outcome(self, outcome: _Outcome, printed_notes: set[str]) -> None:
        if self._arguments.json:
            process.print_json(_to_record(outcome), indent=None)
            return
        notes = [note for note in outcome.plan.notes if note not in printed_notes]
        printed_notes.update(notes)
        process.print_lines(*_format_outcomes([outcome])[1:], *table.format_notes(notes, brief=True))

    def _resolve_windows(self, live_numbers: dict[str, int] | None) -> list[Window]:
        return resolve_windows(
            self._arguments.sources,
            last=self._last,
            weights=self._weights,
            stride=self._stride,
            output=self._arguments.output,
            options=self._options,
            live_numbers=live_numbers,
        )

    def _process_windows(self, windows: Sequence[Window]) -> list[_Outcome]:
        if self._arguments.output is None:
            outcomes = [_Outcome(window, api.build_plan(window.job), "planned") for window in windows]
        else:
            results = api.execute_jobs([window.job for window in windows], skip_current=True)
            outcomes = [
                _Outcome(window, result.plan, "up to date" if result.was_skipped else "written")
                for window, result in zip(windows, results, strict=True)
            ]
        if self._command:
            outcomes = [
                outcome._replace(score=_score_window(self._command, outcome.window)) for outcome in outcomes
            ]
            if self._arguments.plot:
                self._plot_scores(self._command, outcomes)
        return outcomes

    def _plot_scores(self, command: EvaluationCommand, outcomes: Sequence[_Outcome]) -> None:
        """Also evaluates each input alone, since the run's own scores may be of another metric."""
        for window, _, _, score in outcomes:
            for checkpoint in window.job.selection.timeline:
                if (name := checkpoint.full_name) not in self._plotted:
                    self._curves["checkpoints"][name] = _score_checkpoint(command, window, checkpoint)
                    metadata = checkpoint.metadata
                    self._plotted[name] = TimelineEntry(
                        checkpoint.name, metadata.key, metadata.step, metadata.epoch, None
                    )
            if score is not None:
                label = f"last {window.length}, {window.weights_label}"
                self._curves.setdefault(label, {})[window.newest.full_name] = score
        plot.draw_curves(list(self._plotted.values()), self._curves, self._arguments.plot)


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if arguments.soup:
        raise OptionError(
            "--soup writes one average, so it takes no `stride`, --watch, list or template.",
            code="conflicting_options",
        )
    if arguments.plot and not arguments.evaluate:
        raise OptionError(
            "--plot of several averages requires `evaluate` to score them.", code="missing_option"
        )
    if arguments.watch and arguments.output is None:
        raise OptionError("--watch requires `output`.", code="missing_option", option="output")


def _get_fingerprint(window: Window) -> Hashable:
    files = itertools.chain.from_iterable(
        checkpoint.input.document.files for checkpoint in window.job.selection.used
    )
    return (
        window.job.output,
        window.length,
        window.weights_label,
        *((file.label, file.version) for file in files),
    )


def _score_window(command: EvaluationCommand, window: Window) -> float:
    output = window.job.output
    return command.score_job(window.job, None) if output is None else command.score_path(output)


def _score_checkpoint(command: EvaluationCommand, window: Window, checkpoint: RunCheckpoint) -> float:
    """Write it as the averages are written, so that the command gets the same format and weight variant."""
    selection = dataclasses.replace(window.job.selection, used=[checkpoint], weights=[1.0])
    return command.score_job(dataclasses.replace(window.job, selection=selection), window.job.output)


def _to_record(outcome: _Outcome) -> dict[str, Any]:
    score = {} if outcome.score is None else {"score": to_finite(outcome.score)}
    return outcome.plan.to_dict() | {"status": outcome.status} | score


def _format_outcomes(outcomes: Sequence[_Outcome]) -> list[str]:
    rows = [["output", "checkpoints", "weights", "last", "score", ""]]
    for window, plan, status, score in outcomes:
        names = " to ".join(dict.fromkeys(entry.full_name for entry in (plan.used[0], plan.used[-1])))
        score_text = "" if score is None else f"{score:.6g}"
        rows.append(
            [window.job.output or "", names, window.weights_label, str(window.length), score_text, status]
        )
    return list(table.align_columns(rows, numeric=range(3, 5)))
