"""`match_tensor_names`: matched, missing, unexpected and mismatched names."""

import numpy as np
import pytest

from averager.state_dicts.matching import match_tensor_names
from averager.tensors.lazy import from_numpy


def make_tensors(*names, shape=(2, 3), dtype=np.float32):
    return {name: from_numpy(np.ones(shape, dtype)) for name in names}


def test_every_name_is_in_exactly_one_category():
    expected = make_tensors("a.weight", "b.weight", "c.weight", "d.weight")
    actual = (
        make_tensors("module.a.weight", "e.weight")
        | make_tensors("b.weight", shape=(3,))
        | make_tensors("c.weight", dtype=np.int8)
    )
    assert match_tensor_names(expected, actual) == (
        {"a.weight": "module.a.weight"},
        ["d.weight"],
        ["e.weight"],
        {"b.weight": "b.weight", "c.weight": "c.weight"},
    )


def test_either_side_may_omit_a_tied_name():
    once = make_tensors("embed.weight")
    twice = once | {"head.weight": once["embed.weight"]}
    assert match_tensor_names(twice, once) == (dict.fromkeys(twice, "embed.weight"), [], [], {})
    assert match_tensor_names(once, twice) == ({"embed.weight": "embed.weight"}, [], [], {})


@pytest.mark.parametrize(
    "name, matching_levels",
    [
        ("net._orig_mod.fc.weight", ["wrappers", "prefix", "any"]),
        ("base.net.fc.weight", ["prefix", "any"]),
        ("ema_model.fc.weight", ["any"]),
        ("netfcweight", ["any"]),
        ("state.net.fc.weight.ema_params", ["any"]),
        ("net.other.weight", []),
    ],
)
def test_renaming_limits_how_names_may_differ(name, matching_levels):
    expected, actual = make_tensors("net.fc.weight"), make_tensors(name)
    levels = ["wrappers", "prefix", "any"]
    assert [
        level for level in levels if match_tensor_names(expected, actual, renaming=level).matched
    ] == matching_levels


@pytest.mark.parametrize("renaming", ["wrappers", "prefix", "any"])
def test_empty_state_dicts_match_nothing(renaming):
    assert match_tensor_names({}, make_tensors("a"), renaming=renaming) == ({}, [], ["a"], {})
    assert match_tensor_names(make_tensors("a"), {}, renaming=renaming) == ({}, ["a"], [], {})
