"""What every command does around its work: exit codes, signals, errors and safe printing."""

import atexit
import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any, TextIO

from averager.cli.flags import render_with_flags
from averager.errors import AveragerError, OptionError
from averager.records import to_json_value
from averager.redaction import redact_text
from averager.storage.paths import escape_unprintable


def print_lines(*lines: str, stream: TextIO | None = None) -> None:
    """Print lines without credentials or control characters, since names in them come from files."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = "\n".join(escape_unprintable(redact_text(line)) for line in lines)
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def print_json(value: Any, *, indent: int | None = 2) -> None:
    print(json.dumps(to_json_value(value), indent=indent, allow_nan=False), flush=True)


def print_error(prefix: str, error: AveragerError) -> None:
    first_line, *other_lines = render_with_flags(error.message, error.suggestions)
    print_lines(f"{prefix}: {first_line}", *other_lines, stream=sys.stderr)


def _tune_process() -> None:
    """Only a command owns its process; the library never does this."""
    # A tensor index is many small objects and no garbage, so frequent collections are wasted.
    gc.set_threshold(200_000, 50, 1000)
    atexit.register(gc.freeze)  # skips the final collection over every module


def run_program(program: str, run: Callable[[], None], *, json_errors: bool = False) -> int:
    """Call `run`, report its error if it raises one, and return the exit code."""
    _tune_process()
    # As an exception, SIGTERM removes the partial output while the stack unwinds.
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        run()
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (AveragerError, OSError, MemoryError) as raised:
        error = _to_averager_error(raised)
        print_error(f"{program}: error", error)
        if json_errors:
            message = "\n".join(render_with_flags(error.message, error.suggestions))
            print_json({"error": {"code": error.code, "message": message, "suggestions": error.suggestions}})
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        print_lines(f"{program}: interrupted", stream=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def _to_averager_error(error: Exception) -> AveragerError:
    if isinstance(error, AveragerError):
        return error
    if isinstance(error, MemoryError):
        return AveragerError("Out of memory.", code="out_of_memory")
    return AveragerError(str(error), code="system_error")
