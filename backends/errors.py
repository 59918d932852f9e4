"""Errors that several backends raise."""

import struct
import tokenize
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from averager.errors import AveragerError, FormatError, OutputError, Suggestion, format_name_list
from averager.storage.files import create_corrupt_file_error

WEIGHTS_ONLY = Suggestion("write only the weights", keep="weights")

_PARSE_ERRORS = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError, struct.error),
    *(SyntaxError, tokenize.TokenError),  # numpy parses an array header as Python source
)


class TorchScriptError(FormatError):
    """A file is a TorchScript program. In a model directory, such a file is an export."""


class StoredCallError(OutputError):
    """Loading the output would call a function of the standard library."""


class UnsupportedInputError(Exception):
    """Raised by a parser, inside `translate_parse_errors`, for input that is valid but cannot be read."""

    def __init__(self, cause: str, code: str) -> None:
        super().__init__(cause)
        self.code = code


def create_stored_call_error(function: str) -> StoredCallError:
    return StoredCallError(
        f"The newest input stores a call to {function!a}, which loading the output would execute. "
        "Unless you added that call, do not load that input.",
        code="stored_call",
        suggestions=[WEIGHTS_ONLY],
        function=function,
    )


def create_template_error(reason: str) -> OutputError:
    return OutputError(
        f"{reason}, which these inputs cannot supply. Pass a checkpoint of the same model as `like`, "
        "or write a .safetensors file.",
        code="template_required",
    )


def create_missing_rank_error(label: str, missing: Sequence[str]) -> FormatError:
    return FormatError(
        f"The sharded checkpoint {label} is missing {format_name_list(missing, 8)}. "
        "Gather the files of every node in this directory.",
        code="missing_rank",
        path=label,
        missing=list(missing[:8]),
    )


@contextmanager
def translate_parse_errors(path: str, format_name: str) -> Iterator[None]:
    """Convert any exception that a parser raises on invalid input to a `FormatError`.

    The text of a plain `ValueError` becomes part of the message.
    """
    try:
        yield
    except AveragerError:
        raise
    except UnsupportedInputError as error:
        raise FormatError(f"{path} cannot be read: {error}.", code=error.code, path=path) from None
    except _PARSE_ERRORS as error:
        cause = f": {error}" if type(error) is ValueError else ""
        raise create_corrupt_file_error(
            path, f"is a truncated or corrupt {format_name} file{cause}"
        ) from None
