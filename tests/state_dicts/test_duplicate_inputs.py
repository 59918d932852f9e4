"""Inputs with several modules that are duplicates of each other, or unrelated."""

from pathlib import Path

import pytest
import safetensors.numpy

from averager import MismatchError, average, plan
from tests.errors import get_note_kinds, get_skip_kinds
from tests.helpers import get_used_paths, make_arrays, save_arrays
from tests.state_dicts.helpers import make_constant, make_head, make_noise, write_run


@pytest.mark.parametrize(
    "trained", [lambda t: {"head": make_arrays(t)}, lambda t: {"prompt": make_constant(t, 2, 2)}]
)
def test_frozen_backbone_does_not_make_duplicates(trained):
    assert len(get_used_paths(plan(write_run(lambda t: {"model": make_arrays(7), **trained(t)})))) == 2


def test_one_equal_variant_does_not_make_duplicates():
    run = write_run(lambda t: {"model": make_arrays(t), "ema": make_arrays(7)})
    assert len(plan(run, ema=False).used) == 2
    for ema in (True, False):
        run = write_run(lambda t: {"model": make_arrays(7), "ema": make_arrays(t)})
        assert len(plan(run, ema=ema).used) == 2


def test_flat_checkpoint_is_duplicate_of_its_container():
    write_run(lambda t: {"model": make_arrays(t), "head": make_head(t)})
    save_arrays(make_arrays(3), "run/best.safetensors")
    assert get_skip_kinds(plan("run")) == {"best.safetensors": "copy"}


def test_average_is_skipped_until_it_is_saved_again():
    for t in (1, 3):
        save_arrays(make_arrays(t), f"run/step{t}.safetensors")
    average("run", output="run/step9.safetensors", record=False)
    assert len(get_used_paths(plan("run"))) == 2
    save_arrays(safetensors.numpy.load_file("run/step9.safetensors"), "run/step9.safetensors")
    assert len(get_used_paths(plan("run"))) == 3


@pytest.mark.parametrize("seed", range(0, 18, 3))
def test_unrelated_weights_raise_in_directory_and_warn_in_list(seed):
    run = write_run(
        lambda t: {"embed.weight": make_noise(seed + t), "fc.weight": make_noise(99 + seed + t) / 50}
    )
    with pytest.raises(MismatchError):
        plan(run)
    assert "caution" in get_note_kinds(plan(sorted(Path(run).iterdir())))


def test_buffer_in_one_input_does_not_make_it_unrelated():
    layers = {f"h.{i}.weight": make_noise(i) for i in range(20)}
    run = write_run(
        lambda t: (
            layers
            | {"bias": make_constant(t, 2)}
            | ({"h.0.attn.bias": make_constant(1, 1, 1, 4, 4)} if t == 1 else {})
        )
    )
    assert "caution" not in get_note_kinds(plan(run))


def test_long_run_that_drifts_from_its_start_is_one_run():
    weights = [make_noise(0)]
    for step in range(1, 12):
        weights.append(0.6 * weights[-1] + 0.8 * make_noise(step))
    run = write_run(lambda t: {"fc.weight": weights[t]}, range(12))
    assert len(plan(run).used) == 12 and len(plan(run, every=11).used) == 2
