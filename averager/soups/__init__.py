"""Finds the average that scores best under the caller's evaluation function."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Unpack, get_args

from averager.api import Average, ResolvedJob, Sources, execute_job, resolve_job
from averager.errors import DirectionError, OptionError, Suggestion
from averager.options import (
    Options,
    Path,
    append_option_docs,
    validate_count,
    validate_options,
    validate_value,
)
from averager.pipeline import publishing
from averager.records import Plan, Trial
from averager.soups import searching, stepwise
from averager.soups.trials import TrialEvaluator, TrialRunner

Strategy = Literal["greedy", "window", "search"]
STRATEGIES = get_args(Strategy)


@append_option_docs
def soup(
    sources: Sources | Plan,
    evaluate: Callable[[Average], float],
    *,
    strategy: Strategy = "greedy",
    budget: int | None = None,
    output: Path | None = None,
    **options: Unpack[Options],
) -> Average:
    """Evaluate several averages of the selected checkpoints, and return the best.

    Args:
        sources: The checkpoints, as for `average`.
        evaluate: Returns the score of one trial average.
        strategy: "search" tunes the weights. "greedy" adds checkpoints from the best down while they
            help. "window" tries the last 1..N, or the best 1..N if `best` is given or there is no order.
            The last two take 2N - 1 evaluations.
        budget: The maximum number of evaluations of a search. The default is 12.
        output: Where to write the best average.
        **options: As for `average`. `mode` is required, and is the direction of the scores of `evaluate`.

    Returns:
        The best average. Its `plan.trials` lists every trial.

    Raises:
        OptionError: If `mode` is missing, or an option does not apply to `strategy`.
        SelectionError: If no trial has a finite score, or a search finds no order.
        BaseException: Whatever interrupts the trials, with the finished ones as its attribute `trials`.

    Example:
        >>> import numpy as np
        >>> from averager import soup
        >>> inputs = [{"w": np.float32([value])} for value in (3, 20, 6)]
        >>> soup(inputs, lambda trial: abs(trial["w"][0] - 5), mode="min")["w"]
        array([4.5], dtype=float32)
    """
    if not callable(evaluate):
        raise OptionError(
            "`evaluate` must be a function from an Average to its score.",
            code="invalid_option",
            option="evaluate",
        )
    best_job = run_trials(
        sources,
        lambda job: evaluate(execute_job(job)),
        strategy=strategy,
        budget=budget,
        output=output,
        options=options,
    )
    # The output must contain exactly the tensors that were evaluated.
    return execute_job(dataclasses.replace(best_job, for_live_model=True))


def run_trials(
    sources: Sources | Plan,
    evaluate_job: TrialEvaluator,
    *,
    strategy: str,
    budget: int | None,
    output: Path | None,
    options: Mapping[str, Any],
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> ResolvedJob:
    """Run the trials, and return the job that produces the best of them."""
    validated = validate_options(options)
    if (mode := validated.get("mode")) is None:
        raise OptionError(
            "A soup requires `mode`, the direction in which the evaluation's scores improve.",
            code="missing_option",
            suggestions=[Suggestion("minimise them", mode="min"), Suggestion("maximise them", mode="max")],
            option="mode",
        )
    _validate_strategy(strategy, budget, validated)
    sources = list(sources) if isinstance(sources, Iterator) else sources
    try:  # the run's own metric may improve in the other direction
        job = resolve_job(sources, output, {**options, "mode": None}, scored=strategy == "search")
    except DirectionError:
        job = resolve_job(sources, output, options, scored=strategy == "search")
    if job.output is not None:  # before the evaluations, which can take hours
        publishing.check_output(job.output, job.selection, job.options)
    runner = TrialRunner(job, evaluate_job, mode, on_trial)
    try:
        if strategy == "search":
            selection = searching.search_weights(runner, budget or searching.DEFAULT_BUDGET)
        else:
            selection = stepwise.add_checkpoints(runner, strategy)
    except BaseException as error:
        vars(error)["trials"] = runner.trials
        raise
    return dataclasses.replace(job, selection=selection)


def _validate_strategy(strategy: str, budget: int | None, options: Options) -> None:
    if strategy not in STRATEGIES:
        raise OptionError(
            f"`strategy` must be one of {', '.join(STRATEGIES)}, not {strategy!r}.",
            code="invalid_option",
            option="strategy",
        )
    if "weights" in options and (strategy == "search" or isinstance(options["weights"], list)):
        raise OptionError(
            f"A {strategy} soup determines the weights itself, so this value of `weights` does not apply.",
            code="conflicting_options",
            suggestions=[Suggestion("continue", weights=None)],
        )
    if budget is not None and strategy != "search":
        raise OptionError(
            f"`budget` applies only to a search, not to a {strategy} soup.",
            code="conflicting_options",
            suggestions=[Suggestion("search", strategy="search"), Suggestion("run every trial", budget=None)],
        )
    if budget is not None and validate_value("budget", budget, validate_count) < 2:
        raise OptionError(
            f"`budget` must be at least 2, for the newest and the best checkpoint, not {budget}.",
            code="invalid_option",
            option="budget",
        )
