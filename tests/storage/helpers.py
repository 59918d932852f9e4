"""Helpers for the tests of remote inputs."""

from pathlib import Path

import numpy as np

from averager import average
from tests.helpers import get_used_paths, make_arrays, save_arrays


def write_pair():
    """Two files whose average is 2."""
    return [
        save_arrays(make_arrays(value), f"{name}.safetensors").name for name, value in (("a", 1), ("b", 3))
    ]


def write_large_pair():
    """Two files of 4 MB, enough for long requests."""
    generator = np.random.default_rng(0)
    states = [{f"layer{n}.weight": generator.random((256, 256), "f4") for n in range(16)} for _ in "ab"]
    return [save_arrays(state, f"{name}.safetensors").name for name, state in zip("ab", states, strict=True)]


def assert_matches_local(remote, local, **options):
    actual, expected = average(remote, output="remote", **options), average(local, output="local", **options)
    assert get_used_paths(actual) == get_used_paths(expected)
    assert read_contents(Path("remote")) == read_contents(Path("local"))


def read_contents(root):
    return [file.read_bytes() for file in sorted([root, *root.rglob("*")]) if file.is_file()]
