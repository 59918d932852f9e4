"""The arithmetic, against exact fractions."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from averager import NumericError, OptionError, average
from averager.engine import job
from averager.engine.arithmetic import ScaledWeights
from averager.engine.operations import MergeOperation
from tests.errors import expect_error, get_note_kinds, raises
from tests.helpers import make_arrays


def find_nearest_code(exact, values):
    """`values` are the non-negative values, in the order of their codes. A tie goes to the even code."""
    upper = max(int(np.searchsorted(values, float(exact))), 1)
    return min((upper - 1, upper), key=lambda code: (abs(Fraction(values[code]) - exact), code % 2))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_round_to_nearest_of_exact_mean(name, either_kernel):
    dtype, rng = np.dtype(getattr(ml_dtypes, name, name)), np.random.default_rng(0)
    unsigned = f"u{dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << 8 * dtype.itemsize - 1).astype(unsigned).view(dtype).astype(np.float64)
    values = values[np.isfinite(values)]
    codes = rng.integers(0, len(values) - 20, 1003) + rng.integers(0, 20, (4, 1003))
    exact = [sum(map(Fraction, column)) / 4 for column in values[codes].T.tolist()]
    result = average([{"w": row.astype(unsigned).view(dtype)} for row in codes])["w"]
    assert result.view(unsigned).tolist() == [find_nearest_code(each, values) for each in exact]


def test_float32_mean_matches_exact_fractions():
    values = np.random.default_rng(0).normal(size=(5, 200)).astype(np.float32)
    exact = [float(sum(map(Fraction, column.tolist())) / 5) for column in values.T]
    assert average([{"w": row} for row in values])["w"].tolist() == np.float32(exact).tolist()


def test_counters_and_masks_are_copied_from_newest_input():
    states = [{"bn.num_batches_tracked": np.int64(n), "mask": np.array([n > 5, True])} for n in (4, 9)]
    result = average(states)
    assert (result["bn.num_batches_tracked"], result["mask"].tolist()) == (9, [True, True])
    assert "copied" in get_note_kinds(result)


def test_dtype_policy_chooses_dtype_of_each_tensor():
    def choose_dtype(name, dtypes):
        return "float16" if "weight" in name else dtypes[0]

    result = average([make_arrays(1)], dtype=choose_dtype)
    assert [array.dtype.name for array in result.values()] == ["float16", "float32"]


def test_non_float_dtype_is_rejected():
    with raises(OptionError, "invalid_option", option="dtype"):
        average([make_arrays(1)], dtype="int8")


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1], [1, float("nan")], "steep"])
def test_invalid_weights_are_rejected(weights):
    with pytest.raises(OptionError):
        average([make_arrays(1), make_arrays(2)], weights=weights)


@pytest.mark.parametrize("scale", [1e308, 1e-320])
def test_extreme_weights_are_normalized(scale):
    assert average([make_arrays(1), make_arrays(3)], weights=[scale, scale])["fc.bias"].tolist() == [2, 2]


@pytest.mark.parametrize(("value", "wider_dtype"), [(1e5, "float32"), (1e300, "float64")])
def test_overflow_suggests_narrowest_sufficient_dtype(value, wider_dtype):
    error = expect_error(NumericError, "overflow", average, [{"w": np.array([value])}], dtype="float16")
    assert error.suggestions[0] == {"dtype": wider_dtype}


def test_integer_overflow_under_negative_weights_is_rejected():
    states = [{"count": np.uint8([value])} for value in (200, 0)]
    options = {"weights": [-1, 2], "integers": "mean"}
    expect_error(NumericError, "overflow", average, states, details={"tensor": "count"}, **options)


def test_wrapper_prefixes_are_aligned():
    wrapped = {f"_orig_mod.module.{name}": tensor for name, tensor in make_arrays(3).items()}
    assert average([wrapped, make_arrays(1)])["fc.bias"].tolist() == [2, 2]


def test_result_in_memory_owns_its_arrays_and_is_read_only():
    state = {"w": np.ones(3)}
    result = average([state])
    state["w"][:] = 5
    assert result["w"].tolist() == [1, 1, 1]
    with pytest.raises(TypeError):
        result["w"] = state["w"]


def test_quantized_codes_with_nan_patterns_equal_themselves():
    operation = MergeOperation("equal", ("float32",) * 2, "float32", ScaledWeights([1, 1]), ("a", "b"))
    codes, out = np.array([0x7FC00001, 5], np.uint32).view(np.float32), np.empty(2, np.float32)
    assert not operation.apply([codes, codes.copy()], out, "w")
    assert out.tobytes() == codes.tobytes()


@pytest.mark.parametrize(("threads", "expected_count"), [(None, 8), (3, 3), (16, 16), (200, 32)])
def test_default_thread_limit_can_be_raised(threads, expected_count, monkeypatch):
    monkeypatch.setattr(job, "count_cores", lambda: 200)
    sizes = job.compute_buffer_sizes([], threads, is_remote=False, has_files=True)
    assert sizes.thread_count == expected_count
    assert sizes.thread_count * sizes.max_unit_bytes <= 128 << 20
