"""Every option, declared once. Its flag, its validation and its help come from its `OptionSpec`."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from concurrent.futures import Executor
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, cast

from averager import weighting
from averager.dtypes import FixedDtype, parse_float_dtype
from averager.errors import OptionError, Suggestion
from averager.formats import registry
from averager.formats.array_backend import Backend
from averager.formats.protocol import Format
from averager.records import Checkpoint, Mode, Selector
from averager.weighting import Weighting

Path = str | os.PathLike[str]
Span = tuple[float | None, float | None]
Scores = Mapping[Any, float | None] | Callable[[Checkpoint], float | None] | Path


class OptionSpec(NamedTuple):
    """How an option is validated, documented and parsed from the command line."""

    validate: Callable[[Any], Any]  # returns the normalized value, or raises ValueError(what was expected)
    help: str
    metavar: str = ""  # empty for a switch
    parse: Callable[[str], Any] | None = str  # None if the option has no flag
    is_repeatable: bool = False


def _require_value(condition: object, expected: str) -> None:
    if not condition:
        raise ValueError(expected)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def validate_count(value: Any) -> int:
    _require_value(_is_integer(value) and value > 0, "a positive integer")
    return int(value)


def _validate_integer(value: Any) -> int:
    _require_value(_is_integer(value), "an integer")
    return int(value)


def _validate_rank(value: Any) -> int | str:
    _require_value(value == "exact" or (_is_integer(value) and value > 0), "a positive integer or 'exact'")
    return "exact" if value == "exact" else int(value)


def _validate_span(value: Any) -> Span:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    _require_value(is_pair and all(isinstance(end, Real | None) for end in value), "a pair (first, last)")
    _require_value(None in value or value[0] <= value[1], "a pair (first, last) with first <= last")
    return value[0], value[1]


def _require_type(expected_type: Any, description: str) -> Callable[[Any], Any]:
    def validate_type(value: Any) -> Any:
        _require_value(isinstance(value, expected_type), description)
        return value

    return validate_type


def _validate_path(value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    _require_value(isinstance(path, str) and path and "\0" not in path, "a path")
    return os.path.expanduser(str(path))


def _validate_scores(value: Any) -> Any:
    return value if callable(value) or isinstance(value, Mapping) else _validate_path(value)


def _validate_weights(value: Any) -> Weighting | list[float]:
    if isinstance(value, str):
        return weighting.parse_scheme(value)
    if callable(value):
        return cast(Weighting, value() if isinstance(value, type) else value)
    # Iterating over a mapping gives its keys, and over a set an arbitrary order.
    is_ordered = isinstance(value, Iterable) and not isinstance(value, Mapping | Set | bytes)
    numbers: list[Any] = list(value) if is_ordered else [None]
    _require_value(
        all(hasattr(number, "__float__") and math.isfinite(number) for number in numbers),
        "a scheme, or a sequence of finite numbers in the order of the inputs",
    )
    return [float(number) for number in numbers]


def _validate_globs(value: Any) -> list[str]:
    globs = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    _require_value(all(isinstance(glob, str) for glob in globs), "a glob or a list of globs")
    return globs


def _validate_dtype(value: Any) -> Any:
    return value if callable(value) and not isinstance(value, type) else FixedDtype(parse_float_dtype(value))


def _validate_backend(value: Any) -> Format:
    if isinstance(value, str):
        return registry.get_format(value)
    _require_value(hasattr(value, "suffixes"), "a backend or the name of one")
    return registry.to_format(value() if isinstance(value, type) else value)


def _validate_executor(value: Any) -> Any:
    _require_value(hasattr(value, "submit"), "a concurrent.futures.Executor")
    return value


def _parse_span(text: str) -> Span:
    first, last = text.split(":") if ":" in text else (text, text)
    return float(first) if first.strip() else None, float(last) if last.strip() else None


def _parse_rank(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


def _parse_weights(text: str) -> list[float] | str:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        return text


def _declare_choice(choices: str, help: str) -> OptionSpec:
    def validate_choice(value: Any) -> Any:
        _require_value(value in choices.split("|"), f"one of {choices.replace('|', ', ')}")
        return value

    return OptionSpec(validate_choice, help, choices, str.lower)


def _declare_count(help: str, metavar: str = "N") -> OptionSpec:
    return OptionSpec(validate_count, help, metavar, int)


def _declare_text(help: str, metavar: str) -> OptionSpec:
    return OptionSpec(_require_type(str, "a string"), help, metavar)


def _declare_switch(help: str) -> OptionSpec:
    return OptionSpec(_require_type(bool, "True or False"), help)


def _declare_span(counter: str) -> OptionSpec:
    return OptionSpec(
        _validate_span, f"{counter} A to B, inclusive; either may be omitted", "A:B", _parse_span
    )


def _declare_globs(help: str) -> OptionSpec:
    return OptionSpec(_validate_globs, f"{help}; may be repeated", "GLOB", is_repeatable=True)


class SelectionOptions(TypedDict, total=False):
    """The options that select checkpoints and their weights."""

    best: Annotated[int | None, _declare_count("the N best checkpoints")]
    last: Annotated[int | None, _declare_count("the N newest checkpoints")]
    epochs: Annotated[Span | None, _declare_span("epochs")]
    steps: Annotated[Span | None, _declare_span("steps")]
    every: Annotated[int | None, _declare_count("every Kth checkpoint, counting back from the newest", "K")]
    select: Annotated[
        Selector | None,
        OptionSpec(_require_type(Callable, "a function"), "a function that filters checkpoints", parse=None),
    ]
    at_least: Annotated[int | None, _declare_count("accept as few as M checkpoints for best or last", "M")]
    metric: Annotated[str | None, _declare_text("the metric to rank by (default: the run's own)", "NAME")]
    mode: Annotated[Mode | None, _declare_choice("min|max", "whether lower or higher scores are better")]
    scores: Annotated[
        Scores | None,
        OptionSpec(_validate_scores, "a log of scores: CSV, JSON, TensorBoard, VisualDL or MLflow", "LOG"),
    ]
    scores_regex: Annotated[
        str | None, _declare_text("parse scores as text, with groups named step, epoch or a metric", "REGEX")
    ]
    log_offset: Annotated[
        int | None,
        OptionSpec(_validate_integer, "add N to a checkpoint's step or epoch to find its log row", "N", int),
    ]
    name_regex: Annotated[
        str | None,
        _declare_text("parse checkpoint names, with groups named step, epoch or a metric", "REGEX"),
    ]
    pattern: Annotated[str | None, _declare_text("consider only these entries of a run directory", "GLOB")]
    weights: Annotated[
        Iterable[float] | str | Weighting | None,
        OptionSpec(
            _validate_weights, f"numbers such as 2,1, or {', '.join(weighting.SCHEMES)}", "W", _parse_weights
        ),
    ]
    ema: Annotated[bool | None, _declare_switch("use only the EMA weights, or only the raw weights")]
    key: Annotated[str | None, _declare_text("the state dict's key in each file, as in app/model", "KEY")]


class OutputOptions(TypedDict, total=False):
    """The options that control averaging and writing."""

    exclude: Annotated[str | Sequence[str] | None, _declare_globs("copy these tensors from the newest input")]
    ignore_config: Annotated[
        str | Sequence[str] | None, _declare_globs("allow these configuration keys to differ")
    ]
    dtype: Annotated[
        Any, OptionSpec(_validate_dtype, "float dtype of the output (default: each tensor's own)", "DTYPE")
    ]
    integers: Annotated[
        Literal["auto", "newest", "mean"] | None,
        _declare_choice(
            "auto|newest|mean", "for integer tensors that differ (auto: newest, but reject quantized codes)"
        ),
    ]
    keep: Annotated[
        Literal["weights", "config", "all"] | None,
        _declare_choice(
            "weights|config|all", "only the weights, their container too (default), or also training state"
        ),
    ]
    like: Annotated[
        Path | None, OptionSpec(_validate_path, "write the average in this checkpoint's form", "CHECKPOINT")
    ]
    rank: Annotated[
        int | Literal["exact"] | None,
        OptionSpec(
            _validate_rank,
            "rank of an averaged adapter (default: the smallest accurate one)",
            "N|exact",
            _parse_rank,
        ),
    ]
    overwrite: Annotated[bool | None, _declare_switch("replace an existing output")]
    record: Annotated[bool | None, _declare_switch("write the record OUTPUT.avg.json (default: yes)")]
    allow_nonfinite: Annotated[bool | None, _declare_switch("allow NaN, infinities and overflow")]
    sha256: Annotated[bool | None, _declare_switch("record the output's SHA-256")]
    backend: Annotated[
        str | Backend | Format | None,
        OptionSpec(_validate_backend, "the format of files with an unknown suffix", "NAME"),
    ]
    threads: Annotated[int | None, _declare_count("at most N threads (default: one a core, up to 8)")]
    progress: Annotated[
        bool | Callable[[int, int], None] | None,
        OptionSpec(
            _require_type((bool, Callable), "True, False or a function"),
            "show a progress bar (default: on a terminal)",
        ),
    ]
    executor: Annotated[
        Executor | None,
        OptionSpec(_validate_executor, "a concurrent.futures.Executor that does the work", parse=None),
    ]


class Options(SelectionOptions, OutputOptions, total=False):
    """All options. None always means the default."""


OPTION_SPECS: dict[str, OptionSpec] = {
    name: hint.__metadata__[0] for name, hint in Options.__annotations__.items()
}
FILTERS = ("epochs", "steps", "every", "last", "best", "select")
_UNRECORDED_OPTIONS = ("overwrite", "record", "threads", "progress", "executor")  # no effect on the output
_PATH_OPTIONS = ("scores", "like")


def validate_options(values: Mapping[str, Any]) -> Options:
    """Return the options that are not None, normalized."""
    options: dict[str, Any] = {}
    for name, value in values.items():
        if name not in OPTION_SPECS:
            raise OptionError(
                f"Unknown option {name!r}. The options are: {', '.join(OPTION_SPECS)}.",
                code="unknown_option",
                option=name,
            )
        if value is not None:
            options[name] = validate_value(name, value, OPTION_SPECS[name].validate)
    if "ema" in options and "key" in options:
        raise OptionError(
            "`ema` and `key` both select the weights of each checkpoint.",
            code="conflicting_options",
            suggestions=[Suggestion("select by key", ema=None), Suggestion("select by variant", key=None)],
        )
    if "scores_regex" in options and not isinstance(options.get("scores"), str):
        raise OptionError(
            "`scores_regex` requires the path of a text log as `scores`.",
            code="missing_option",
            option="scores",
        )
    filters = sorted(options.keys() & {*FILTERS, "pattern"})
    if isinstance(options.get("weights"), list) and filters:
        raise OptionError(
            f"Numeric `weights` require an explicit list of checkpoints, but `{filters[0]}` filters them.",
            code="conflicting_options",
            suggestions=[Suggestion("use a scheme instead", weights="uniform")],
        )
    return cast(Options, options)


def validate_value[T](name: str, value: Any, validate: Callable[[Any], T]) -> T:
    try:
        return validate(value)
    except OptionError:
        raise
    except ValueError as expected:
        message = f"`{name}` must be {expected}, not {value!r:.200}."
    raise OptionError(message, code="invalid_option", option=name)


def validate_local_path(name: str, value: Path) -> str:
    path = validate_value(name, value, _validate_path)
    if "://" in path:
        raise OptionError(
            f"`{name}` must be on a local or shared file system, not the URL {path}. Upload it afterwards.",
            code="invalid_option",
            option=name,
        )
    return path


def serialize_options(options: Options) -> dict[str, Any]:
    """Return the options that affect the output, as JSON values that are valid in any working directory.

    An object that JSON cannot represent becomes its name in angle brackets.
    """
    serialized = {
        name: _serialize_value(value) for name, value in options.items() if name not in _UNRECORDED_OPTIONS
    }
    for name in _PATH_OPTIONS:
        if isinstance(path := options.get(name), str) and "://" not in path:
            serialized[name] = os.path.join(os.getcwd(), path)
    return serialized


def _serialize_value(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case Real():
            return float(value) if math.isfinite(value) else None
        case list() | tuple():
            return [_serialize_value(item) for item in value]
        case FixedDtype():
            return value.dtype
        case Format():
            return value.name
    return weighting.format_scheme(value) or f"<{getattr(value, '__name__', type(value).__name__)}>"


def extract_options[T](options: Options, record_type: type[T]) -> T:
    """Return the options that `record_type` has fields for, as an instance of it."""
    values: Mapping[str, Any] = options
    return record_type(**{name: values[name] for name in record_type.__annotations__ if name in values})


def append_option_docs[F: Callable[..., Any]](function: F) -> F:
    """Append the help of every option to the docstring of `function`."""
    lines = (f"    {name}: {spec.help}" for name, spec in OPTION_SPECS.items())
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *lines])
    return function
