"""The error hierarchy. Every error has a stable code, its values, and the options that resolve it.

A message names an option in backticks, as in `at_least`; the command prints that as --at-least.
"""

import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from averager.redaction import redact_text


def format_name_list(names: Sequence[str], limit: int) -> str:
    """Join the first `limit` names, and count the others."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


class Suggestion(dict[str, Any]):
    """Option values that resolve an error or a warning. A value of None removes that option.

    Attributes:
        purpose: What the options achieve, as the end of the phrase "To ...".
    """

    def __init__(self, purpose: str, /, **options: Any) -> None:
        super().__init__(options)
        self.purpose = purpose


def format_keywords(options: Mapping[str, Any]) -> str:
    """Format options as the keyword arguments of a call."""
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def render_message(
    text: str,
    suggestions: Iterable[Suggestion],
    format_options: Callable[[Mapping[str, Any]], str] = format_keywords,
) -> list[str]:
    """Return `text` and one sentence for each suggestion, without credentials."""
    lines = [text]
    for suggestion in suggestions:
        added = {name: value for name, value in suggestion.items() if value is not None}
        removed = ", ".join(f"`{name}`" for name in suggestion if name not in added)
        actions = [f"remove {removed}"] if removed else []
        actions += [f"pass {format_options(added)}"] if added else []
        lines.append(f"To {suggestion.purpose}, {' and '.join(actions)}")
    return [redact_text(line) for line in lines]


class AveragerError(Exception):
    """The base class of every error that averager raises.

    Args:
        message: What is wrong, with the file and the values, and any remedy that is not an option.
        code: A stable identifier of the cause, in snake case.
        suggestions: Alternative sets of options, each of which resolves the error.
        **details: The values that the message names, such as `path` and `tensor`.

    Example:
        >>> from averager import AveragerError, plan
        >>> try:
        ...     plan("run", last=0)
        ... except AveragerError as error:
        ...     error.code, error.details
        ('invalid_option', {'option': 'last'})
    """

    def __init__(
        self,
        message: str = "",
        *,
        code: str = "error",
        suggestions: Iterable[Suggestion] = (),
        **details: Any,
    ) -> None:
        self.message = redact_text(message)
        self.code = code
        self.suggestions = list(suggestions)
        self.details = details
        super().__init__(self.message)

    def __str__(self) -> str:
        return "\n".join(render_message(self.message, self.suggestions))


class OptionError(AveragerError, ValueError):
    """The value of an option is invalid, or two options contradict each other."""


class FormatError(AveragerError):
    """An input is corrupt, or contains nothing that can be averaged."""


class UnknownFormatError(FormatError):
    """No backend recognises a file."""


class ReadError(AveragerError):
    """An input cannot be read."""


class AccessError(ReadError):
    """A server denies an input, and a retry would not help."""


class ChangedError(ReadError):
    """An input is missing, or changed while it was being read."""


class SelectionError(AveragerError):
    """The requested checkpoints cannot be selected."""


class DirectionError(SelectionError):
    """Nothing specifies whether a higher or a lower score is better."""


class MismatchError(AveragerError):
    """The inputs do not belong to the same model."""

    def __init__(self, message: str = "", **arguments: Any) -> None:
        paths = [arguments.get("path", ""), arguments.get("other_path", "")]
        if all("://" in path or os.path.exists(path) for path in paths):
            message += f" For every difference, run: averager diff {shlex.join(paths)}"
        super().__init__(message, **arguments)


class NumericError(AveragerError):
    """Values have no meaningful average: NaN, overflow or quantized codes."""


class OutputError(AveragerError):
    """The output cannot be written."""
