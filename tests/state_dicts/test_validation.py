"""Inputs whose mean would not be a model."""

import numpy as np
import pytest

from averager import FormatError, MismatchError, average
from tests.errors import expect_error, raises
from tests.helpers import make_arrays
from tests.state_dicts.helpers import add_prefix, get_value, make_constant, make_head, make_noise, write_run


def test_different_rotary_frequencies_raise():
    states = [
        make_arrays(1) | {"rotary.inv_freq": np.float32(base ** -np.arange(0, 1, 1 / 32))}
        for base in (1e4, 1e6)
    ]
    expect_error(MismatchError, "rotary_mismatch", average, states, details={"tensor": "rotary.inv_freq"})


def make_weights(t):
    """Return two layers that drift slowly with `t`."""
    return {f"layer{n}.weight": make_noise(n) + 0.01 * t * make_noise(10 + n) for n in range(2)}


def test_state_dicts_that_share_all_memory_raise():
    state = make_arrays(1)
    with raises(MismatchError, "shared_memory"):
        average([make_arrays(3), dict(state), {name: array[...] for name, array in state.items()}])


def test_one_mapping_may_be_listed_twice():
    assert get_value(average([make_arrays(1)] * 2 + [make_arrays(4)])["fc.bias"]) == 2


def test_state_dicts_may_share_a_frozen_part():
    backbone = make_arrays(7)
    assert get_value(average([backbone | make_head(t) for t in (1, 3)])["out.weight"]) == 2


def test_ungathered_weights_raise():
    run = write_run(lambda t: make_arrays(t) | {"fc.weight": make_constant(0, 0)})
    with raises(FormatError, "empty_weights", tensor="fc.weight"):
        average(run)


def test_empty_bias_and_observer_are_accepted():
    empty = dict.fromkeys(["out.bias", "observer.min_val"], make_constant(0, 0))
    assert get_value(average(write_run(lambda t: make_arrays(t) | make_head(t) | empty))["fc.bias"]) == 2


@pytest.mark.parametrize(
    "add_counter",
    [
        lambda ema, count: {"ema": {"num_updates": count, "shadow": ema}},
        lambda ema, count: {"ema": add_prefix("module.", ema) | {"n_averaged": np.array(count)}},
        lambda ema, count: {"ema": ema, "ema_updates": count},
    ],
)
def test_ema_that_was_never_updated_raises(add_counter):
    def make_checkpoint(t):
        return {"model": make_weights(9 * t)} | add_counter(make_weights(t if t > 1 else 0), t - 1)

    run = write_run(make_checkpoint, (1, 2, 3))
    expect_error(MismatchError, "ema_not_started", average, run, details={"path": "run/step1.pdparams"})
    assert len(average(run, last=2).plan.used) == 2


@pytest.mark.parametrize("step_factor", [0, 1], ids=["step 0", "unused counter"])
def test_zero_ema_counter_is_accepted_if_the_ema_is_valid(step_factor):
    def make_checkpoint(t):
        return {"model": make_weights(9 * t), "ema": make_weights(t), "ema_updates": 0 if step_factor else t}

    assert len(average(write_run(make_checkpoint, (step_factor, 3))).plan.used) == 2


@pytest.mark.parametrize("ema_steps", [(0, 0, 0), (1, 2, 2), (0, 0, 1)])
def test_stalled_ema_raises(ema_steps):
    run = write_run(lambda t: {"model": make_weights(t), "ema": make_weights(ema_steps[t] / 2)}, range(3))
    expect_error(MismatchError, "ema_stalled", average, run)


def test_low_precision_ema_that_only_changes_near_zero_raises():
    checkpoints, ema = [], make_noise(0).astype(np.float16)
    for step in range(1, 61):
        weight = make_noise(0) + 1e-3 * step * make_noise(1)
        ema = ema + np.float16(1e-4) * (weight.astype(np.float16) - ema)
        if step % 30 == 0:
            checkpoints.append({"model": {"fc.weight": weight}, "ema": {"fc.weight": ema}})
    expect_error(MismatchError, "ema_stalled", average, checkpoints)


def test_ema_may_be_equal_between_two_updates():
    def make_checkpoint(t):
        return {"model": make_weights(t), "ema": make_weights(0.5 + t // 2), "ema_updates": 1 + t // 2}

    assert len(average(write_run(make_checkpoint, range(4))).plan.used) == 4
    expect_error(MismatchError, "ema_stalled", average, "run", last=2)


def test_setting_of_zero_steps_is_not_an_ema_counter():
    ema = {"update_after_step": 0, "optimization_step": 5, "shadow": make_weights(0)}
    assert np.array_equal(average([{"model": make_weights(9), "ema": ema}])["layer0.weight"], make_noise(0))


def test_stalled_ema_is_found_despite_frozen_layers():
    frozen = {f"frozen{n}.weight": make_noise(n, (4, 4)) for n in range(40)}
    run = write_run(
        lambda t: {
            "model": frozen | {"adapter.weight": make_noise(t, (4, 4))},
            "ema": frozen | {"adapter.weight": make_noise(0, (4, 4))},
        }
    )
    expect_error(MismatchError, "ema_stalled", average, run)


@pytest.mark.parametrize("shape", [(64, 16), (256,)])
def test_resampled_buffers_raise(shape):
    def make_checkpoint(t):
        return make_weights(t) | {
            f"attention.{n}.features": make_noise(100 * t + n, shape) for n in range(12)
        }

    inputs = [make_checkpoint(t) for t in (1, 2, 3)]
    error = expect_error(MismatchError, "resampled_tensor", average, inputs)
    result = average(inputs, **error.suggestions[0])
    assert np.array_equal(result["attention.11.features"], inputs[-1]["attention.11.features"])


def test_embedding_that_grows_from_zero_is_not_resampled():
    inputs = [make_weights(t) | {"pos_embed": make_noise(20 + t) * 10.0**t} for t in (1, 2)]
    assert not average(inputs).plan.copied


def make_redrawn_layer(t):
    return make_weights(t) | {"layer2.weight": make_noise(100 + t), "layer3.weight": make_noise(3)}


def test_resampled_weight_of_one_run_raises():
    error = expect_error(MismatchError, "resampled_tensor", average, write_run(make_redrawn_layer, (1, 2, 3)))
    assert error.suggestions == [{"exclude": ["layer2.weight"]}]


def test_independent_heads_of_a_soup_are_averaged():
    paths = [f"{write_run(make_redrawn_layer, [t], f'seed{t}')}/step{t}.pdparams" for t in (1, 2, 3)]
    assert not average(paths).plan.copied


def test_resampled_matrix_beside_the_model_raises():
    run = write_run(lambda t: {"model": make_weights(t), "projection": make_noise(100 + t)})
    expect_error(MismatchError, "resampled_tensor", average, run, details={"tensor": "projection"})


@pytest.mark.parametrize("offset, spread", [(0, 0.01), (10, 1)], ids=["starts at zero", "noisy statistic"])
def test_noise_around_a_value_is_not_resampled(offset, spread):
    run = write_run(lambda t: make_weights(t) | {"gate": offset + spread * make_noise(100 + t)}, (1, 2, 3))
    assert not average(run).plan.copied


def test_slow_ema_that_was_rounded_for_saving_is_accepted():
    def make_checkpoint(t):
        ema = (make_noise(0) + 3e-6 * t * make_noise(1)).astype(np.float16)
        return {"model": {"fc.weight": make_noise(0) + 0.01 * t * make_noise(1)}, "ema": {"fc.weight": ema}}

    first, last = (make_checkpoint(t)["ema"]["fc.weight"] for t in (1, 3))
    assert np.mean(first != last) < 0.1
    assert len(average(write_run(make_checkpoint)).plan.used) == 2


def test_ema_that_is_selected_by_key_is_checked():
    run = write_run(
        lambda t: {"model": make_weights(t), "ema1": make_weights(0), "ema2": make_weights(t / 2)}
    )
    expect_error(MismatchError, "ema_stalled", average, run, key="ema1")
    assert all(len(average(run, key=key).plan.used) == 2 for key in ("ema2", "model"))


def test_counter_of_another_average_is_ignored():
    def make_checkpoint(t):
        unstarted = add_prefix("module.", make_weights(0)) | {"n_averaged": np.array(0)}
        return {"model": make_weights(9 * t), "ema": make_weights(t), "swa_model": unstarted}

    run = write_run(make_checkpoint)
    assert len(average(run, last=1).plan.used) == 1
    expect_error(MismatchError, "ema_not_started", average, run, key="swa_model")
