"""Assertions on errors: their type, code and values, and that every suggestion resolves them."""

import contextlib
import os
import shutil

import pytest

from averager import AveragerError, average, plan


def assert_details(error, code, details):
    assert error.code == code, error
    assert {name: error.details.get(name) for name in details} == details, error


@contextlib.contextmanager
def raises(error_type, code, **details):
    """Like `pytest.raises`, for an error without suggestions. Use `expect_error` for one that has some."""
    with pytest.raises(error_type) as caught:
        yield caught
    assert_details(caught.value, code, details)
    assert not caught.value.suggestions, f"use expect_error, which applies the suggestions of {code}"


def expect_error(error_type, code, function, *arguments, details=None, **options):
    """Return the error of `function(*arguments, **options)`, after checking each of its suggestions."""
    with pytest.raises(error_type) as caught:
        function(*arguments, **options)
    assert_details(caught.value, code, details or {})
    assert_suggestions_resolve(caught.value, function, *arguments, **options)
    return caught.value


def assert_suggestions_resolve(error, function, *arguments, **options):
    """Each suggestion must remove the error. No file is replaced, and a new output is deleted again."""
    for suggestion in error.suggestions:
        changed = options | suggestion
        output = changed.get("output")
        existed = output is not None and os.path.lexists(output)
        try:
            (plan if existed and function is average else function)(*arguments, **changed)
        except AveragerError as remaining:
            assert remaining.code not in (error.code, "invalid_option"), f"{suggestion} leaves: {remaining}"
        if output is not None and not existed:
            remove_output(output)


def remove_output(output):
    shutil.rmtree(output, ignore_errors=True)
    for path in (output, f"{output}.avg.json"):
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def get_note_kinds(result):
    return [note.kind for note in getattr(result, "plan", result).notes]


def get_skip_kinds(result):
    return {entry.path: entry.kind for entry in getattr(result, "plan", result).skipped}
