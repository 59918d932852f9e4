"""The compiled kernels are bit-identical to their numpy references, and compile for Arm."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

from averager.dtypes import FLOAT_FORMATS, STORAGE_DTYPES
from averager.engine import accumulation, arithmetic, compiled_accumulation, compiled_mean, compiled_norms
from averager.training import compiled_update
from tests.helpers import ROOT


def generate_random_bits(rng, size, dtype):
    return rng.integers(0, 256, size * FLOAT_FORMATS[dtype].itemsize, np.uint8).view(STORAGE_DTYPES[dtype])


@pytest.mark.parametrize("rate", [None, 1.0, 1 - 0.999])
@pytest.mark.parametrize("dtype", FLOAT_FORMATS)
def test_accumulation_is_bit_identical_to_numpy(dtype, rate):
    rng = np.random.default_rng(0)
    for size in (0, 1, 7, 8, 9, 70_001):
        bits = generate_random_bits(rng, size, dtype)
        with np.errstate(all="ignore"):  # the kernel receives only finite values
            bits = bits[np.abs(arithmetic.decode_floats(bits, dtype)) <= accumulation.MAX_SAFE_MAGNITUDE]
        state = arithmetic.decode_floats(bits, dtype).astype(np.float64) * rng.choice(
            [1, -1, 0.3, 1e9], bits.size
        )
        expected, actual = state.copy(), state.copy()
        accumulation.accumulate_rows([expected], [bits], dtype, rate)
        compiled_accumulation.accumulate_rows(np.array_split(actual, 2), np.array_split(bits, 2), dtype, rate)
        assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "float8_e4m3fnuz"])
def test_range_check_finds_unsafe_value_at_any_index(dtype):
    max_safe_value, unsafe_values = (
        min(FLOAT_FORMATS[dtype].max_value, accumulation.MAX_SAFE_MAGNITUDE),
        [np.nan, np.inf, -np.inf, -1e39],
    )
    for value, index in itertools.product(
        [max_safe_value, -max_safe_value, -0.0, *unsafe_values], [0, 31, 64, 66]
    ):
        values, bits = np.ones(67), np.empty(67, STORAGE_DTYPES[dtype])
        values[index] = value
        with np.errstate(all="ignore"):
            arithmetic.encode_floats(values, dtype, bits)
        for kernels in (accumulation, compiled_accumulation):
            assert kernels.are_in_safe_range([np.zeros(3, bits.dtype), bits, bits[:0]], dtype) == (
                value not in unsafe_values
            ), (value, index)


def iter_kernels():
    for dtype in FLOAT_FORMATS.keys() - {"float8_e8m0fnu"}:
        yield compiled_mean.build_mean_kernel(compiled_mean.KernelVariant(dtype, dtype, True, True))
        yield compiled_mean.build_mean_kernel(compiled_mean.KernelVariant(dtype, "float32", False, False))
        yield from (compiled_accumulation.build_accumulation(dtype, has_rate) for has_rate in (False, True))
        yield compiled_accumulation.build_range_check(dtype)
        yield compiled_norms.build_norms_kernel(dtype, "float32")
    yield from (compiled_update.build_update(dtype, 2) for dtype in ("float16", "bfloat16", "float32"))


def compile_for_arm():
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for triple, cpu in (("aarch64-unknown-linux-gnu", "neoverse-v1"), ("arm64-apple-darwin", "apple-m1")):
        machine = binding.Target.from_triple(triple).create_target_machine(cpu)
        for kernel in iter_kernels():
            assert machine.emit_object(binding.parse_assembly(str(kernel.module)))


def test_every_kernel_compiles_for_arm():
    """Runs in a subprocess, because LLVM aborts the process on failure."""
    code = f"from {__name__} import compile_for_arm; compile_for_arm()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
    # llvmlite 0.45 to 0.47 abort on this type.
    assert not any("<1 x half>" in str(kernel.module) for kernel in iter_kernels())


@pytest.mark.parametrize("dtype", sorted(compiled_mean.SUPPORTED_DTYPES - {"float32", "float64"}))
def test_rounding_is_bit_identical_to_numpy(dtype):
    """Covers every tie and its neighbours, the vector and scalar loops, and float32 underflow."""
    codes = np.arange(1 << 8 * FLOAT_FORMATS[dtype].itemsize).astype(f"u{FLOAT_FORMATS[dtype].itemsize}")
    with np.errstate(invalid="ignore"):
        exact = np.unique(arithmetic.decode_floats(codes, dtype).astype(np.float64))
    exact = exact[np.isfinite(exact)]
    ties, tiny = (exact[1:] + exact[:-1]) / 2, 2.0 ** np.arange(-1074, -120)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), tiny, -tiny])
    expected, actual = np.empty((2, values.size), STORAGE_DTYPES[dtype])
    arithmetic.encode_floats(values, dtype, expected)
    for length in (values.size, 31):
        actual[:] = 0
        for start in range(0, values.size, length):
            part = slice(start, start + length)
            assert compiled_mean.average_floats(
                [values[part]], ["float64"], arithmetic.ScaledWeights([1]), dtype, actual[part]
            )
        assert actual.tobytes() == expected.tobytes()
