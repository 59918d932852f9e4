"""The arithmetic against torch's own dtypes and files."""

import copy
import random

import pytest
import torch

from averager import MismatchError, NumericError, average
from averager.backends.torch import average_state_dict
from averager.engine import job
from tests import oracle
from tests.errors import expect_error, get_skip_kinds
from tests.frameworks import SUFFIXES, load_state_dict, make_layer, make_random_states, save_state_dicts

FLOAT_DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOAT8_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def average_tensors(tensors, **options):
    return average_state_dict([{"w": tensor.clone()} for tensor in tensors], **options)["w"]


def generate_finite_values(dtype, count, generator):
    """Finite values from the whole range, subnormals and both zeros included."""
    raw = torch.randint(256, (count * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)
    values = raw.double()
    is_in_range = values.abs() <= torch.finfo(dtype).max / 64
    return torch.where(is_in_range, values, torch.zeros_like(values).copysign(values.nan_to_num())).to(dtype)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES + FLOAT8_DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_mean_is_bit_identical_to_oracle(dtype, seed, either_kernel):
    generator, rng = torch.Generator().manual_seed(seed), random.Random(seed)
    count, size = rng.choice([1, 2, 3, 4, 5, 9]), rng.randint(1, 70_000)
    if seed % 2:
        tensors = [generate_finite_values(dtype, size, generator) for _ in range(count)]
    else:
        tensors = [torch.randn(size, generator=generator).to(dtype) for _ in range(count)]
    for tensor in tensors:
        tensor.view(oracle.BITS[dtype.itemsize])[::7] = tensors[0].view(oracle.BITS[dtype.itemsize])[::7]
    weights = [None, [rng.uniform(0.1, 3) for _ in tensors], [-0.2] * (count - 1) + [3]][seed % 3]
    target = rng.choice([dtype, torch.float32 if dtype != torch.float64 else dtype])
    oracle.assert_identical(
        average_tensors(tensors, weights=weights, dtype=target), oracle.compute_mean(tensors, weights, target)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FLOAT8_DTYPES], ids=str)
def test_rounds_once_around_every_midpoint(dtype, either_kernel):
    values = torch.arange(1 << 8 * dtype.itemsize - 1).to(oracle.BITS[dtype.itemsize]).view(dtype).double()
    values = values[values.isfinite()]
    midpoints = (values[1:] + values[:-1]) / 2
    probes = torch.cat([values, midpoints, midpoints * (1 + 2**-40), midpoints * (1 - 2**-40)])
    probes = torch.cat([probes, -probes])
    oracle.assert_identical(average_tensors([probes], dtype=dtype), oracle.round_once(probes, dtype))


@pytest.mark.parametrize(
    "dtype", [*FLOAT8_DTYPES, torch.float8_e8m0fnu, torch.float16, torch.bfloat16], ids=str
)
def test_every_code_is_read_and_written_like_torch(dtype, either_kernel):
    codes = torch.arange(1 << 8 * dtype.itemsize).to(oracle.BITS[dtype.itemsize]).view(dtype)
    exact = codes.double()
    numbers = exact[~exact.isnan()]
    oracle.assert_identical(average_tensors([numbers.to(dtype)], dtype="float64"), numbers)
    oracle.assert_identical(average_tensors([numbers], dtype=dtype), numbers.to(dtype))
    for nan in codes.view(oracle.BITS[dtype.itemsize])[exact.isnan()][[0, -1]]:
        expect_error(
            NumericError, "nan_value", average_tensors, [nan.repeat(20).view(dtype)], dtype="float64"
        )


def test_bfloat16_is_not_rounded_twice(either_kernel):
    assert (
        average_tensors([torch.tensor([1 + 2**-8 + 2**-30], dtype=torch.float64)], dtype="bf16").item()
        == 1.0078125
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_output_is_independent_of_threads_and_chunk_size(suffix, monkeypatch, tmp_path, either_kernel):
    files, outputs = save_state_dicts(make_random_states(3, torch.bfloat16), suffix), set()
    for threads, buffer_bytes in [(1, 48 << 20), (2, 5000), (7, 100_000)]:
        monkeypatch.setattr(job, "BUFFER_BYTES", buffer_bytes)
        average(files, weights=[1, 2, 4], output=f"mean{suffix}", threads=threads, overwrite=True)
        outputs.add((tmp_path / f"mean{suffix}").read_bytes())
    assert len(outputs) == 1


def test_float16_sum_does_not_overflow(either_kernel):
    assert average_tensors([torch.tensor([40000], dtype=torch.float16)] * 2).item() == 40000


def test_300_bfloat16_inputs_lose_no_precision(either_kernel):
    assert average_tensors([torch.ones(3, dtype=torch.bfloat16)] * 300).tolist() == [1, 1, 1]


def test_element_equal_in_all_inputs_keeps_its_value(either_kernel):
    values = torch.tensor([0.1, 1 / 3, 1e308, -0.0, 5e-324], dtype=torch.float64)
    oracle.assert_identical(average_tensors([values] * 3, weights=[0.3, -0.1, 0.7]), values)


@pytest.mark.parametrize("integers", ["auto", "newest", "mean"])
def test_equal_integers_are_unchanged(integers):
    for values in (torch.arange(77), torch.tensor([2**53 + 1, -(2**63)]), torch.tensor([True, False])):
        oracle.assert_identical(
            average_tensors([values, values], weights=[0.9, 0.1], integers=integers), values
        )


def test_the_integer_mean_is_exact_and_floored():
    tensors = [torch.tensor([2**63 - 1, -3, 1]), torch.tensor([2**63 - 3, 0, 2])]
    assert average_tensors(tensors, integers="mean").tolist() == [2**63 - 2, -2, 1]


@pytest.mark.parametrize(
    "dtype, scale_name",
    [(torch.int8, None), (torch.int32, "q.scales"), (torch.float8_e4m3fn, "q.weight_scale")],
)
def test_quantized_codes_that_differ_are_rejected(dtype, scale_name):
    states = [{"q.weight": torch.full((4,), n).to(dtype), scale_name or "b": torch.ones(1)} for n in (1, 3)]
    details = {"path": "a.pt", "tensor": "q.weight"}
    expect_error(NumericError, "quantized_mismatch", average, save_state_dicts(states), details=details)
    assert average([states[0], copy.deepcopy(states[0])])["q.weight"].tolist() == [1] * 4


@pytest.mark.parametrize(
    "first, second, expected",
    [
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16),
        (torch.float64, torch.float16, torch.float64),
    ],
)
def test_mixed_dtypes_promote_to_narrowest_common_dtype(first, second, expected, either_kernel):
    result = average_tensors([torch.ones(2).to(first), torch.full((2,), 2.0).to(second)])
    oracle.assert_identical(result, torch.full((2,), 1.5, dtype=expected))


def test_complex_tensors_are_averaged():
    assert average_tensors([torch.tensor([1 + 2j]), torch.tensor([3 - 4j]).conj()]).tolist() == [2 + 3j]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_shared_infinity_is_preserved(dtype, either_kernel):
    tensors = [torch.tensor([-torch.inf, n], dtype=dtype) for n in (1, 4)]
    assert average_tensors(tensors, weights=[-1, 2]).tolist() == [-torch.inf, 7]


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("value, code", [(torch.nan, "nan_value"), (torch.inf, "infinite_value")])
def test_non_finite_values_are_rejected(dtype, value, code, either_kernel):
    states = [{"ok": torch.ones(3).to(dtype), "w": torch.tensor([1, v]).to(dtype)} for v in (1, value, 1)]
    details = {"path": "b.pt", "tensor": "w"}
    expect_error(NumericError, code, average, save_state_dicts(states), weights=[1, 1, 1], details=details)
    assert not average_state_dict(states, allow_nonfinite=True)["w"].double().isfinite()[1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_overflow_is_rejected(dtype, either_kernel):
    too_large = torch.finfo(getattr(torch, dtype)).max * 1.2
    for value in [too_large * (-2.0) ** power for power in range(0, 880, 23)]:
        tensors = [torch.tensor([value], dtype=torch.float64)]
        expect_error(NumericError, "overflow", average_tensors, tensors, dtype=dtype, details={"tensor": "w"})


def test_input_with_zero_weight_is_skipped():
    result = average(
        save_state_dicts([make_layer(1), make_layer(torch.nan), make_layer(4)]), weights=[2, 0, 1]
    )
    assert result["fc.bias"].tolist() == [2, 2]
    assert get_skip_kinds(result) == {"b.pt": "weight"}


@pytest.mark.parametrize(
    "bias",
    [{}, {"fc.bias": torch.ones(1)}, {"fc.bias": torch.tensor([1, 2])}],
    ids=["missing", "shape", "dtype"],
)
def test_mismatched_tensor_is_rejected(bias):
    with pytest.raises(MismatchError) as caught:
        average(save_state_dicts([make_layer(2), {"fc.weight": torch.ones(2, 3), **bias}]))
    assert "fc.bias" in str(caught.value)


def test_excluded_tensors_are_copied_from_newest_input():
    result = average([make_layer(1), make_layer(3) | {"fc.bias": torch.ones(5)}], exclude="*.bias")
    assert (result["fc.weight"][0, 0], result["fc.bias"].tolist()) == (2, [1] * 5)


def test_extra_state_is_copied_from_newest_input():
    states = [make_layer(n) | {"a._extra_state": torch.ones(n), "b._extra_state": {"n": n}} for n in (1, 3)]
    average(save_state_dicts(states), output="mean.pt")
    for result in (load_state_dict("mean.pt"), average_state_dict(states)):
        assert (result["a._extra_state"].tolist(), result["b._extra_state"]) == ([1, 1, 1], {"n": 3})
