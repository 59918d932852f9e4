"""The `inspect` and `diff` subcommands."""

import math
from collections.abc import Iterator, Sequence

from averager.cli import flags, process
from averager.cli.table import align_columns, format_number, format_skipped
from averager.errors import format_name_list
from averager.inspection.comparing import diff_checkpoints
from averager.inspection.inspecting import inspect_checkpoint
from averager.inspection.reports import CheckpointReport, DiffReport, DirectoryReport, RunReport

_INSPECT_OPTIONS = (
    "pattern",
    "name_regex",
    "key",
    "ema",
    "metric",
    "scores",
    "scores_regex",
    "log_offset",
    "backend",
)
_DIFF_OPTIONS = ("key", "ema", "backend")


def _create_parser(command: str, description: str, option_names: Sequence[str]) -> flags.ArgumentParser:
    parser = flags.ArgumentParser(f"averager {command}", description=description)
    parser.add_argument("--json", action="store_true", help="print the report, or the error, as JSON")
    for name in option_names:
        flags.add_flag(parser, name)
    return parser


def run_inspect(arguments: Sequence[str]) -> None:
    parser = _create_parser(
        "inspect", "Show what a checkpoint or a run directory contains.", _INSPECT_OPTIONS
    )
    parser.add_argument("source", metavar="PATH", help="a checkpoint or a run directory, as a path or URL")
    parser.add_argument(
        "--statistics",
        action="store_true",
        help="read all values, for norms, non-finite counts and exact distances",
    )
    options = vars(parser.parse_args(arguments))
    is_json = options.pop("json")
    report = inspect_checkpoint(**options)
    if is_json:
        process.print_json(report.to_dict())
    elif isinstance(report, DirectoryReport):
        process.print_lines(*_format_directory(report))
    else:
        process.print_lines(*_format_checkpoint(report))


def run_diff(arguments: Sequence[str]) -> None:
    parser = _create_parser("diff", "Show how two checkpoints differ, in any formats.", _DIFF_OPTIONS)
    parser.add_argument("first", metavar="A", help="a checkpoint; distances are relative to it")
    parser.add_argument("second", metavar="B", help="another checkpoint")
    options = vars(parser.parse_args(arguments))
    is_json = options.pop("json")
    report = diff_checkpoints(**options)
    if is_json:
        process.print_json(report.to_dict())
    else:
        process.print_lines(*_format_diff(report))


def _format_percentage(fraction: float | None) -> str:
    if fraction is None or not math.isfinite(fraction):
        return format_number(fraction, 3)
    return f"{100 * fraction:.0f}%" if fraction >= 1 else f"{100 * fraction:.3g}%"


def _format_checkpoint(report: CheckpointReport) -> Iterator[str]:
    summary = {
        "format": f"{report.format}{', an average' if report.is_average else ''}",
        "parameters": f"{report.parameter_count:,}",
        "step": format_number(report.step, 15),
        "epoch": format_number(report.epoch, 6),
        "scores": format_name_list([f"{name} {score:.6g}" for name, score in report.scores.items()], 20),
        "training state": ", ".join(report.training_state),
    }
    yield report.path
    yield from (f"  {name}: {value}" for name, value in summary.items() if value)
    for state_dict in report.state_dicts:
        key = f" under {state_dict.key!r}" if state_dict.key else ""
        yield ""
        sizes = f"{len(state_dict.tensors)} tensors, {state_dict.parameter_count:,} parameters"
        yield f"{state_dict.role}{key}: {sizes}"
        rows = [["tensor", "dtype", "shape", "norm", "non-finite", "tied to"]]
        rows += (
            [
                tensor.name,
                tensor.dtype,
                str(list(tensor.shape)),
                format_number(tensor.norm, 6),
                format_number(tensor.nonfinite_count, 15),
                tensor.tied_to or "",
            ]
            for tensor in state_dict.tensors
        )
        yield from (f"  {line}" for line in align_columns(rows, numeric=range(3, 5)))


def _format_directory(report: DirectoryReport) -> Iterator[str]:
    yield f"{report.path}: {len(report.runs)} run{'s' * (len(report.runs) != 1)}"
    for number, run in enumerate(report.runs, 1):
        selector = f", selected by {flags.format_flags(run.options)}" if run.options else ""
        yield ""
        yield f"run {number}: {len(run.checkpoints)} checkpoint{'s' * (len(run.checkpoints) != 1)}{selector}"
        yield from (f"  {line}" for line in _format_run(run))
    yield from format_skipped(report.skipped)


def _format_run(run: RunReport) -> Iterator[str]:
    rows = [["checkpoint", "step", "epoch", run.metric or "score", "distance from previous"]]
    for entry in run.checkpoints:
        numbers = format_number(entry.step, 15), format_number(entry.epoch, 6), format_number(entry.score, 6)
        rows.append([entry.path, *numbers, _format_percentage(entry.distance)])
    yield from align_columns(rows, numeric=range(1, 5))
    yield from run.problem.splitlines() if run.problem else ()


def _format_diff(report: DiffReport) -> Iterator[str]:
    yield from (f"{label}: {path}" for label, path in zip("AB", report.paths, strict=True))
    sections = {
        "Missing from B": report.missing,
        "Unexpected in B": report.unexpected,
        "Mismatched": [
            f"{each.name}: {each.dtypes[0]} {list(each.shapes[0])} in A, "
            f"{each.dtypes[1]} {list(each.shapes[1])} in B"
            for each in report.mismatched
        ],
        "Configuration": [
            f"{': '.join(dict.fromkeys((each.source, each.key)))} is {each.values[0]!r:.100} in A, "
            f"{each.values[1]!r:.100} in B"
            for each in report.config
        ],
    }
    for title, lines in sections.items():
        yield from ["", f"{title}:", *(f"  {line}" for line in lines)] if lines else ()
    differing = [each for each in report.tensors if each.distance or each.dtypes[0] != each.dtypes[1]]
    if differing:
        rows = [["tensor", "distance", "dtypes"]]
        for each in differing:
            dtypes = "" if each.dtypes[0] == each.dtypes[1] else " to ".join(each.dtypes)
            rows.append([each.name, _format_percentage(each.distance), dtypes])
        yield from ["", *align_columns(rows, numeric=range(1, 2))]
    yield ""
    yield (
        f"{len(differing)} of {len(report.tensors)} common tensors differ. "
        f"The overall distance is {_format_percentage(report.distance)} of the norm of A."
    )
