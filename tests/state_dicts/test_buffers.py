"""State buffers and quantized weights."""

import numpy as np
import pytest

from averager import NumericError, RunningAverage, average
from tests.errors import expect_error, get_note_kinds
from tests.helpers import make_arrays
from tests.state_dicts.helpers import add_prefix, get_value, get_values, make_constant, write_run

PARAMETRIZED = "fc.parametrizations.weight."


STATE = {
    "spectral norm": ({"fc.weight_orig": (2, 3)}, {"fc.weight_u": (2,), "fc.weight_v": (3,)}),
    "parametrized": (
        {f"{PARAMETRIZED}original": (2, 3)},
        {f"{PARAMETRIZED}0._u": (2,), f"{PARAMETRIZED}0._v": (3,)},
    ),
    "unnamed u": ({"sn/layer/vars/0": (2, 3), "sn/vars/0": (2, 3)}, {"sn/vars/1": (1, 3)}),
    "named u": ({"sn/dense/kernel": (2, 3)}, {"sn/vector_u": (1, 3)}),
    "u beside sigma": ({"fc.kernel": (2, 3)}, {"sn.fc/kernel/u": (1, 3), "sn.fc/kernel/sigma": ()}),
    "trained rows": ({"flow.u": (1, 3), "flow.w": (1, 3), "a/vars/0": (2, 3), "a/vars/1": (1, 3)}, {}),
    "weight norm": ({"fc.weight_g": (2, 1), "fc.weight_v": (2, 3)}, {}),
    "relative attention": ({"attn.pos_bias_u": (2, 3), "attn.pos_bias_v": (2, 3)}, {}),
    "pruning": ({"fc.weight_orig": (2, 3)}, {"fc.weight_mask": (2, 3)}),
    "trained mask": ({"fc.weight": (2, 3), "fc.mask": (2, 3)}, {}),
    "histogram": ({"fc.weight": (2, 3)}, {"o.histogram": (8,), "o.min_val": (), "o.max_val": ()}),
    "learned quantizer": ({"q.scale": (1,), "q.zero_point": (1,)}, {}),
}


@pytest.mark.parametrize("kind", STATE)
def test_state_buffers_are_copied_from_newest(kind):
    weights, state = STATE[kind]
    result = average(
        write_run(lambda t: {name: make_constant(t, *shape) for name, shape in (weights | state).items()})
    )
    assert get_values(result) == dict.fromkeys(weights, 2) | dict.fromkeys(state, 3)
    assert result.plan.copied == list(state)


def test_binary_mask_is_copied():
    result = average(
        [{"fc.weight": make_constant(1, 2), "fc.mask": np.float32([1, kept])} for kept in (1, 0)]
    )
    assert result["fc.mask"].tolist() == [1, 0] and "copied" in get_note_kinds(result)


def test_scale_is_copied_with_its_zero_point():
    def make_checkpoint(t):
        return make_arrays(t) | add_prefix(
            "fc.fake.", {"scale": make_constant(t, 2), "zero_point": np.int32([t, t])}
        )

    assert list(get_values(average(write_run(make_checkpoint))).values()) == [2, 2, 3, 3]


def test_negative_mean_variance_is_replaced_by_newest():
    states = [
        {
            "a.running_var": make_constant(a, 2),
            "b.running_var": make_constant(b, 2),
            "log_var": make_constant(c, 2),
        }
        for a, b, c in ((5, 1, 1), (1, 2, -1))
    ]
    result = average(states, weights=[-1, 2])
    assert get_values(result) == {"a.running_var": 1, "b.running_var": 3, "log_var": -3}


@pytest.mark.parametrize(
    "name, array",
    [
        ("queue_ptr", np.int64([1])),
        ("queue_labels", np.ones((1, 8), np.int64)),
        ("order", np.ones(8, np.int32)),
        ("generator", np.ones(8, np.uint8)),
        ("mask", np.ones((2, 4), np.uint8)),
    ],
)
def test_integers_with_scale_are_not_quantized(name, array):
    assert get_value(average([{"logit_scale": make_constant(2), name: array * t} for t in (1, 3)])[name]) == 3


@pytest.mark.parametrize(
    "codes, dtype, scale",
    [
        ("up.weight", np.float16, "up.weight.absmax"),
        ("up.weight", np.uint8, "up.SCB"),
        ("up.qweight", np.int32, "up.scales"),
        ("up.W_q", np.float32, "up.scale"),
        ("up.weight_packed", np.int32, "up.weight_scale"),
        ("up.codes", np.int16, "up.scales"),
        ("experts.down_proj_blocks", np.uint8, "experts.down_proj_scales"),
    ],
)
def test_quantized_weights_raise_in_any_dtype(codes, dtype, scale):
    expect_error(
        NumericError,
        "quantized_mismatch",
        average,
        [{codes: np.full((4, 2), t, dtype), scale: make_constant(1, 4)} for t in (1, 3)],
        details={"tensor": codes},
    )


@pytest.mark.parametrize("owner_step", [1, 3])
@pytest.mark.parametrize(
    "name, buffer",
    [
        ("embeddings.position_ids", np.arange(4)[None]),
        ("attn.bias", np.ones((1, 1, 4, 4), bool)),
        ("attn.bias", make_constant(1, 1, 1, 4, 4)),
        ("rotary.inv_freq", np.float32([1, 0.1])),
    ],
)
def test_constant_buffer_may_be_in_only_one_input(name, buffer, owner_step):
    result = average([make_arrays(t) | ({name: buffer} if t == owner_step else {}) for t in (1, 3)])
    assert get_value(result["fc.bias"]) == 2 and (name in result) == (owner_step == 3)
    assert (result.plan.copied if owner_step == 3 else result.plan.dropped) == [name]


def test_masks_in_separate_state_dict_are_copied():
    checkpoints = [
        {"model": make_arrays(t), "masks": {"fc.weight": make_constant(t > 1, 2, 3)}} for t in (1, 3)
    ]
    running = RunningAverage()
    for checkpoint in checkpoints:
        running.update(checkpoint)
    for result in (average(checkpoints), running.average()):
        assert (get_value(result["fc.weight"]), get_value(result["masks.fc.weight"])) == (2, 1)
