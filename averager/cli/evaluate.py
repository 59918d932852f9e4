"""Scores checkpoints with the user's `--evaluate` command."""

import argparse
import dataclasses
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

from averager import soups
from averager.api import ResolvedJob, execute_job
from averager.cli import process, table
from averager.errors import AveragerError, OptionError
from averager.records import Trial
from averager.storage import atomic, paths


class EvaluationCommand:
    """The command is split once and never runs in a shell, so a path is always exactly one argument."""

    def __init__(self, command: str) -> None:
        try:
            self._arguments = shlex.split(command)
        except ValueError as error:
            raise OptionError(
                f"`evaluate` cannot be split into arguments: {error}.",
                code="invalid_option",
                option="evaluate",
            ) from None
        if not any("{}" in argument for argument in self._arguments[1:]):
            raise OptionError(
                "`evaluate` must contain {} for the checkpoint's path, as in 'python evaluate.py {}'.",
                code="invalid_option",
                option="evaluate",
            )

    def score_path(self, path: str) -> float:
        arguments = [argument.replace("{}", path) for argument in self._arguments]
        try:
            completed = subprocess.run(
                arguments, stdout=subprocess.PIPE, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise _create_evaluation_error(arguments, f"cannot be started: {error.strerror}") from None
        if completed.returncode:
            raise _create_evaluation_error(arguments, f"failed with exit code {completed.returncode}")
        last_line = completed.stdout.strip().rpartition("\n")[2]
        try:
            return float(last_line)
        except ValueError:
            problem = f"must print only the score on its last line, not {last_line[:80]!r}"
            raise _create_evaluation_error(arguments, problem) from None

    def score_job(self, job: ResolvedJob, output: str | None) -> float:
        """Score a temporary output of `job`, with the name and on the file system of `output`."""
        target = output or os.path.join(tempfile.gettempdir(), paths.get_name(job.selection.used[-1].name))
        with atomic.create_workspace(target) as workspace:
            path = os.path.join(workspace, paths.get_name(target))
            execute_job(dataclasses.replace(job, options=job.options | {"sha256": False}, output=path))
            return self.score_path(path)


def _create_evaluation_error(arguments: list[str], problem: str) -> AveragerError:
    return AveragerError(
        f"The `evaluate` command {shlex.join(arguments)} {problem}.", code="evaluation_failed"
    )


def run_soup(arguments: argparse.Namespace, options: Mapping[str, Any]) -> ResolvedJob:
    """Print each trial as it finishes. After an interruption, the finished trials are printed and saved."""
    stream, trials = sys.stderr if arguments.json else sys.stdout, list[Trial]()
    command, output = EvaluationCommand(arguments.evaluate), arguments.output

    def on_trial(trial: Trial) -> None:
        trials.append(trial)
        process.print_lines(table.format_trial(len(trials), trial), stream=stream)

    try:
        best_job = soups.run_trials(
            arguments.sources,
            lambda job: command.score_job(job, output),
            strategy=arguments.soup,
            budget=arguments.budget,
            output=output,
            options=options,
            on_trial=on_trial,
        )
    except BaseException:
        if trials:
            process.print_lines("", *table.format_trials(trials), stream=stream)
        if trials and output:
            path = output.rstrip(os.sep) + ".trials.json"
            atomic.write_text(path, json.dumps([vars(trial) for trial in trials], indent=2) + "\n")
            process.print_lines("", f"The finished trials and their weights are in {path}.", stream=stream)
        raise
    process.print_lines("", stream=stream)
    return best_job
