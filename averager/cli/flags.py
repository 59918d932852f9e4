"""Options as command-line flags: the parser, and the reverse direction for suggestions."""

import argparse
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, override

from averager import soups
from averager.errors import OptionError, Suggestion, render_message
from averager.options import OPTION_SPECS, OptionSpec, SelectionOptions
from averager.version import VERSION

_USAGE = """%(prog)s SOURCE... [-o OUTPUT] [options]
       %(prog)s inspect PATH
       %(prog)s diff A B"""
_EPILOG = """examples:
  averager runs/exp1                                  show the run; write nothing
  averager runs/exp1 --best 5 -o avg.pt               the five best checkpoints
  averager trainer_output --last 3 -o merged          a Trainer run, as a model directory
  averager hf://org/base hf://org/tuned --weights 1,3 -o mixed
                                                      two models from the Hub
  averager lora_output --last 5 --rank 16 -o adapter  LoRA adapters, by their updates
  averager runs/exp1 --last 5,10 --stride 1 -o 'avg-{step}-{last}.pt'
                                                      sliding windows, from one read
  averager inspect runs/exp1                          the runs in a directory, or a checkpoint's contents
  averager diff a.pt b.safetensors                    how two checkpoints differ

exit codes: 0 success, 1 error, 2 invalid usage"""
_NEGATABLE_OPTIONS = ("ema", "record", "progress")
_ARGUMENT_FLAGS = {"strategy": "--soup"} | {
    name: f"--{name}" for name in ("output", "stride", "budget", "evaluate")
}
_OPTION_MENTION = re.compile(r"`(\w+)`")


class ArgumentParser(argparse.ArgumentParser):
    """Raises usage errors, so that they are redacted and formatted like every other error."""

    @override
    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See {self.prog} --help.", code="invalid_usage")


def get_flag(option: str) -> str:
    return _ARGUMENT_FLAGS.get(option) or f"--{option.replace('_', '-')}"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "averager",
        usage=_USAGE,
        description="Average model checkpoints exactly, in constant memory.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a run directory, checkpoint, glob or URL"
    )
    parser.add_argument("-o", "--output", help="its suffix selects the format; without it, the plan is shown")
    parser.add_argument("--json", action="store_true", help="print the plan, or the error, as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the checkpoints' scores, weights and distances")
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    selecting, writing = map(parser.add_argument_group, ("selecting checkpoints", "averaging and writing"))
    for name, spec in OPTION_SPECS.items():
        if spec.parse:
            add_flag(selecting if name in SelectionOptions.__annotations__ else writing, name)
    writing.add_argument("--scheduler", metavar="ADDRESS", help="do the work on this Dask cluster")

    windows = parser.add_argument_group(
        "many averages from one read",
        "--last takes a list, such as 5,10, and --weights may be repeated. OUTPUT is then a\n"
        "template with {step}, {epoch}, {last} and {weights}.",
    )
    windows.add_argument("--stride", type=int, metavar="K", help="end a window at every Kth checkpoint")
    windows.add_argument("--watch", action="store_true", help="follow a live run until Ctrl-C")

    evaluating = parser.add_argument_group("evaluating")
    evaluating.add_argument(
        "--evaluate", metavar="'CMD {}'", help="a command that prints the score of the checkpoint at {} last"
    )
    evaluating.add_argument(
        "--soup", choices=soups.STRATEGIES, help="search for the best average; requires --evaluate and --mode"
    )
    evaluating.add_argument("--budget", type=int, metavar="N", help="evaluations for a search (default: 12)")
    return parser


def add_flag(parser: argparse._ActionsContainer, option: str) -> None:
    spec = OPTION_SPECS[option]
    parser.add_argument(get_flag(option), help=spec.help, default=None, **_get_flag_settings(option, spec))


def _get_flag_settings(name: str, spec: OptionSpec) -> dict[str, Any]:
    if not spec.metavar or spec.parse is None:
        return {"action": argparse.BooleanOptionalAction if name in _NEGATABLE_OPTIONS else "store_true"}
    parse = _parse_counts if name == "last" else spec.parse
    is_repeatable = spec.is_repeatable or name == "weights"
    return {
        "metavar": spec.metavar,
        "type": _name_parser(parse, spec.metavar),
        "action": "append" if is_repeatable else "store",
    }


def _parse_counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def _name_parser(parse: Callable[[str], Any], metavar: str) -> Callable[[str], Any]:
    """argparse would otherwise name the Python function in its message."""

    def parse_value(text: str) -> Any:
        try:
            return parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {metavar}, not {text!r}") from None

    return parse_value


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    joined = list(arguments)
    for index in reversed(range(len(joined) - 1)):
        if joined[index] == "--weights":  # argparse would take -1,2 for a flag
            joined[index : index + 2] = [f"--weights={joined[index + 1]}"]
    return build_parser().parse_intermixed_args(joined)


def format_flags(options: Mapping[str, Any]) -> str:
    """Format options so that they can be pasted into a shell."""
    return shlex.join(argument for option in options.items() for argument in _format_option(*option))


def _format_option(name: str, value: Any) -> Iterator[str]:
    flag = get_flag(name)
    if isinstance(value, bool):
        yield flag if value else flag.replace("--", "--no-", 1)
        return
    if not isinstance(value, list | tuple):
        texts = [str(value)]
    elif name in ("steps", "epochs"):
        texts = [":".join("" if end is None else f"{end:.15g}" for end in value)]
    elif name in ("weights", "last"):
        texts = [",".join(map(str, value))]
    else:
        texts = [str(item) for item in value]
    for text in texts:
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def render_with_flags(message: str, suggestions: Sequence[Suggestion] = ()) -> list[str]:
    """Render an error or a note with each option spelt as its flag."""

    def replace_mention(match: re.Match[str]) -> str:
        return get_flag(match[1]) if match[1] in OPTION_SPECS or match[1] in _ARGUMENT_FLAGS else match[0]

    lines = render_message(message, suggestions, format_flags)
    return [_OPTION_MENTION.sub(replace_mention, line) for line in lines]
