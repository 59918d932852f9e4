"""The `averager` command."""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from averager import api
from averager.cli import flags, process, table
from averager.errors import AveragerError, OptionError, ReadError, Suggestion
from averager.options import FILTERS, OPTION_SPECS
from averager.windows import TEMPLATE_FIELDS

_HUB_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_DECAY = re.compile(r"0?\.\d+")
_SCHEDULER_TIMEOUT_SECONDS = 15


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    return process.run_program(
        "averager", lambda: _dispatch_command(arguments), json_errors="--json" in arguments
    )


def _dispatch_command(arguments: Sequence[str]) -> None:
    """An existing path with the name of a subcommand is a source."""
    if arguments and arguments[0] in ("inspect", "diff") and not os.path.lexists(arguments[0]):
        from averager.cli import inspection

        (inspection.run_inspect if arguments[0] == "inspect" else inspection.run_diff)(arguments[1:])
    else:
        _run_averaging(flags.parse_arguments(arguments))


def _run_averaging(arguments: argparse.Namespace) -> None:
    _validate_arguments(arguments)
    options: dict[str, Any] = {name: getattr(arguments, name, None) for name in OPTION_SPECS}
    if options["progress"] is None:
        options["progress"] = sys.stderr.isatty()
    with (
        _suggest_hub_urls(arguments.sources),
        _connect_to_cluster(arguments.scheduler) as options["executor"],
    ):
        if _requests_windows(arguments):
            from averager.cli.windows import WindowCommand

            WindowCommand(arguments, options).run()
        else:
            first_values = {name: options[name][0] for name in ("last", "weights") if options[name]}
            _run_one_average(arguments, options | first_values)


def _requests_windows(arguments: argparse.Namespace) -> bool:
    return (
        any(len(values or ()) > 1 for values in (arguments.last, arguments.weights))
        or any(f"{{{field}" in (arguments.output or "") for field in TEMPLATE_FIELDS)
        or arguments.stride is not None
        or arguments.watch
        or bool(arguments.evaluate and not arguments.soup)
    )


def _validate_arguments(arguments: argparse.Namespace) -> None:
    if (arguments.soup or arguments.budget is not None) and not (arguments.soup and arguments.evaluate):
        raise OptionError(
            "A soup requires both flags, as in --soup search --evaluate 'python test.py {}'.",
            code="missing_option",
        )
    for source in arguments.sources if arguments.ema else ():
        if _DECAY.fullmatch(source) and not os.path.lexists(source):
            raise OptionError(
                f"`ema` takes no value: it selects the EMA weights that a trainer stored. Remove {source}.",
                code="invalid_usage",
                suggestions=[
                    Suggestion(
                        "weight the checkpoints by that decay", ema=None, weights=f"exponential:{source}"
                    )
                ],
            )
    if arguments.plot:
        from averager.cli import plot

        plot.validate_plot_path(arguments.plot, overwrite=bool(arguments.overwrite))


def _run_one_average(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    output = arguments.output
    if arguments.soup:
        from averager.cli.evaluate import run_soup

        job = run_soup(arguments, options)
    else:
        is_overview = output is None and all(options[name] is None for name in FILTERS)
        job = api.resolve_job(arguments.sources, output, options, scored=is_overview or bool(arguments.plot))
    result = None if output is None else api.execute_job(job)
    plan = api.build_plan(job) if result is None else result.plan
    if arguments.plot:
        from averager.cli import plot

        plot.draw_plan(plan, arguments.plot)
    if arguments.json:
        sys.stdout.write(plan.to_json())
    elif result is None:
        hint = "Nothing was written; add -o OUTPUT to average the rows marked *."
        process.print_lines(*table.format_plan(plan), "", hint)
    else:
        process.print_lines(*table.format_result(result))


@contextmanager
def _suggest_hub_urls(sources: Sequence[str]) -> Iterator[None]:
    """Extend the error for a missing source that has the form of a Hub repository's name."""
    try:
        yield
    except ReadError as error:
        for source in sources:
            is_missing = source in error.message and not os.path.lexists(os.path.dirname(source))
            if is_missing and _HUB_REPOSITORY.fullmatch(source):
                error.message += f" For a model on the Hugging Face Hub, write hf://{source}."
        raise


@contextmanager
def _connect_to_cluster(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise OptionError(
            "--scheduler requires the dask extra: pip install 'dask[distributed]'", code="missing_dependency"
        ) from None
    try:
        client = Client(address, timeout=_SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise AveragerError(
            f"No Dask scheduler responds at {address}. Check the address.", code="scheduler_unreachable"
        ) from None
    with client:
        yield client.get_executor(pure=False)
