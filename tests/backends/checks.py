"""Assertions that the tests of several directory formats share."""

from averager import MismatchError, plan
from tests.errors import expect_error


def assert_config_mismatch(sources, key):
    expect_error(MismatchError, "config_mismatch", plan, sources, details={"key": key})
