"""Adapters as numpy arrays, compared with dense updates in float64."""

import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from averager import average, plan, soup
from averager.errors import FormatError, MismatchError, NumericError, OptionError
from tests.errors import expect_error, get_note_kinds, raises
from tests.helpers import run_python, save_arrays
from tests.lora.helpers import get_adapter_note, get_stated_error, get_stated_rank

SHAPES = {"lora_unet_wide": (9, 70), "lora_unet_tall": (60, 33), "lora_unet_conv": (24, 5, 3, 3)}


def make_factors(seed, rank=4, alpha=2.0, noise=None, shapes=SHAPES, dtype=np.float32):
    """Return an adapter with kohya's names. With `noise`, all seeds are close to one adapter."""
    shared_rng, noise_rng = np.random.default_rng(0), np.random.default_rng(seed + 1)

    def draw_values(*shape):
        values = noise_rng.normal(size=shape)
        return (values if noise is None else shared_rng.normal(size=shape) + noise * values).astype(dtype)

    state = {}
    for name, (outputs, inputs, *kernel) in shapes.items():
        state[f"{name}.lora_down.weight"] = draw_values(rank, inputs, *kernel)
        state[f"{name}.lora_up.weight"] = draw_values(outputs, rank, *[1] * len(kernel))
        state[f"{name}.alpha"] = np.array(alpha, dtype)
    return state


def remove_alphas(state):
    """Return the state dict of a custom model, which stores no scales."""
    renamed = {name.replace("lora_unet_", "layers."): value for name, value in state.items()}
    return {name: value for name, value in renamed.items() if not name.endswith(".alpha")}


def compute_updates(state):
    updates = {}
    for name in (name.removesuffix(".lora_up.weight") for name in state if name.endswith(".lora_up.weight")):
        up, down = (state[f"{name}.lora_{side}.weight"].astype(np.float64) for side in ("up", "down"))
        scale = float(state.get(f"{name}.alpha", len(down))) / len(down)
        updates[name] = scale * up.reshape(len(up), -1) @ down.reshape(len(down), -1)
    return updates


def compute_exact_mean(states, weights=None):
    dense = list(map(compute_updates, states))
    return {name: np.average([each[name] for each in dense], axis=0, weights=weights) for name in dense[0]}


def measure_error(state, exact):
    updates = compute_updates(state)
    return max(np.linalg.norm(updates[name] - exact[name]) / np.linalg.norm(exact[name]) for name in updates)


def compute_best_error(exact, rank):
    spectra = [np.linalg.svd(update, compute_uv=False) for update in exact.values()]
    return max(np.linalg.norm(values[rank:]) / np.linalg.norm(values) for values in spectra)


def get_rank(state):
    (rank,) = {len(value) for name, value in state.items() if name.endswith(".lora_down.weight")}
    return rank


def save_states(states, **header):
    return [save_arrays(state, f"in{index}.safetensors", **header) for index, state in enumerate(states)]


def average_files(states, **options):
    result = average(save_states(states), output="out.safetensors", overwrite=True, **options)
    return result, load_file("out.safetensors")


@pytest.mark.parametrize("seed", range(15))
def test_any_ranks_scales_and_weights_give_the_best_update_of_each_rank(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 6)
    states = [make_factors(seed * 10 + i, rng.integers(1, 9), rng.uniform(0.1, 30)) for i in range(count)]
    weights = [*rng.uniform(-1, 1, count - 1), count]
    exact = compute_exact_mean(states, weights)

    result, state = average_files(states, weights=weights, rank="exact")
    assert get_stated_rank(result) == get_rank(state) == sum(map(get_rank, states))
    assert measure_error(state, exact) < 1e-6

    rank = int(rng.integers(1, 14))
    result, state = average_files(states, weights=weights, rank=rank)
    error = measure_error(state, exact)
    assert get_stated_rank(result) == get_rank(state) == rank
    assert error == pytest.approx(compute_best_error(exact, rank), abs=1e-5)
    assert get_stated_error(result) == pytest.approx(error, abs=0.006)
    assert get_adapter_note(result).is_warning == (error > 0.05)

    _, state = average_files(states, weights=weights)
    if len(set(map(get_rank, states))) > 1:
        assert measure_error(state, exact) <= 0.01 < compute_best_error(exact, get_rank(state) - 1)


def test_close_factors_get_their_bit_exact_elementwise_mean():
    states = [make_factors(seed, noise=0.1) for seed in range(3)]
    result, state = average_files(states)
    for name, values in state.items():
        assert (values == np.mean([each[name] for each in states], 0, np.float64).astype(np.float32)).all()
    assert get_stated_error(result) == pytest.approx(
        measure_error(state, compute_exact_mean(states)), abs=1e-4
    )
    assert not any(note.is_warning for note in result.plan.notes)


def test_distant_factors_get_a_higher_rank_and_a_matching_header():
    states = [make_factors(seed, noise=0.4) for seed in range(3)]
    header = {"ss_network_dim": 4, "ss_network_alpha": 2.0, "ss_network_args": '{"conv_dim": "4"}'}
    sources = save_states(states, **header, sshs_model_hash="abc", ss_output_name="cat")
    result = average(sources, output="out.safetensors")
    state = load_file("out.safetensors")
    assert measure_error(state, compute_exact_mean(states)) <= 0.01
    assert get_adapter_note(plan(sources)) == get_adapter_note(result)
    with safe_open("out.safetensors", "np") as file:
        written = file.metadata()
    rank = str(get_rank(state))
    assert written["ss_network_dim"] == written["ss_network_alpha"] == rank != "4"
    assert json.loads(written["ss_network_args"]) == {"conv_dim": rank}
    assert written["ss_output_name"] == "cat" and "sshs_model_hash" not in written


def test_equal_updates_with_different_alphas_give_that_update():
    first = make_factors(0, alpha=1.0)
    second = {
        name: np.asarray(value * (16 if name.endswith("alpha") else 0.25)) for name, value in first.items()
    }
    _, state = average_files([first, second])
    assert get_rank(state) == 4 and measure_error(state, compute_updates(first)) < 1e-6


@pytest.mark.parametrize("output", [None, "out.safetensors"])
def test_output_without_a_config_keeps_the_rank_or_raises(output):
    def run_average(noise, **options):
        states = [remove_alphas(make_factors(seed, noise=noise)) for seed in range(3)]
        result = average(
            save_states(states), **options, **({"output": output, "overwrite": True} if output else {})
        )
        return result, measure_error(dict(result), compute_exact_mean(states))

    result, error = run_average(0.4)
    note = get_adapter_note(result)
    assert 0.05 < error < 0.25 and get_stated_error(result) == pytest.approx(error, abs=0.006)
    assert note.is_warning and note.suggestions
    assert all(run_average(0.4, **suggestion)[1] < 0.05 for suggestion in note.suggestions)

    raised = expect_error(NumericError, "adapter_mean_inaccurate", run_average, None)
    assert raised.suggestions == [{"rank": 4}, {"rank": 12}]
    result, error = run_average(None, rank=12)
    assert error < 1e-6 and get_adapter_note(result).is_warning


def test_alpha_tensors_match_the_factors_of_a_mapping():
    states = [make_factors(seed, alpha=alpha) for seed, alpha in enumerate((1.0, 8.0))]
    exact = compute_exact_mean(states)
    assert measure_error(dict(average(states, rank="exact")), exact) < 1e-6
    same_rank = dict(average(states, rank=4))
    assert same_rank["lora_unet_wide.alpha"] == 8
    assert measure_error(same_rank, exact) == pytest.approx(compute_best_error(exact, 4))


def test_different_ranks_require_stored_scales():
    with raises(MismatchError, "unknown_scale"):
        average([remove_alphas(make_factors(0, rank=2)), remove_alphas(make_factors(1))], rank="exact")


@pytest.mark.parametrize("noise", [0.001, 0.4])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_stated_error_includes_the_rounding_of_narrow_floats(dtype, noise):
    states = [make_factors(seed, noise=noise, dtype=dtype) for seed in range(4)]
    result, _ = average_files(states)
    assert {values.dtype for values in result.values()} == {np.dtype(dtype)}
    assert (
        measure_error(dict(result), compute_exact_mean(states)) <= get_stated_error(result) + 1e-4 <= 0.0101
    )


def test_alpha_is_widened_if_its_dtype_would_round_it():
    states = [make_factors(seed, dtype=ml_dtypes.bfloat16) for seed in range(2)]
    assert average(states, rank=257)["lora_unet_wide.alpha"] == 257


def test_factors_of_very_different_magnitudes_give_the_best_update():
    states = [make_factors(0), make_factors(1)]
    for name in SHAPES:
        states[0][f"{name}.lora_up.weight"] *= 1e-9
        states[0][f"{name}.lora_down.weight"] *= 1e9
    exact = compute_exact_mean(states)
    error = measure_error(average_files(states, rank=7)[1], exact)
    assert error == pytest.approx(compute_best_error(exact, 7), abs=1e-5)


@pytest.mark.parametrize("rank", [None, 3])
@pytest.mark.parametrize("seeds, signs", [((0, 1), (0, 0)), ((0, 0), (1, -1))], ids=["untrained", "opposite"])
def test_untrained_and_cancelling_adapters_give_a_zero_update(seeds, signs, rank):
    states = [
        {name: value * sign if "up" in name else value for name, value in make_factors(seed).items()}
        for seed, sign in zip(seeds, signs, strict=True)
    ]
    result = average(states, rank=rank)
    assert get_stated_error(result) < 0.01
    assert all(abs(update).max() < 1e-5 for update in compute_updates(dict(result)).values())


def test_large_factors_have_the_same_bytes_on_threads_and_processes():
    shapes = {"lora_unet_a": (60_000, 24), "lora_unet_b": (24, 7000, 3, 3)}
    states, contents = [make_factors(seed, 8, shapes=shapes) for seed in range(3)], set()
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        for options in ({"threads": 1}, {"threads": 3}, {"executor": executor}):
            _, state = average_files(states, rank=20, **options)
            contents.add(Path("out.safetensors").read_bytes())
    assert len(contents) == 1
    exact = compute_exact_mean(states)
    assert measure_error(state, exact) == pytest.approx(compute_best_error(exact, 20), abs=1e-5)


@pytest.mark.parametrize("shape", [(12, 12), (7, 20)])
def test_transposed_factors_use_the_scale_of_the_mlx_config(shape):
    rng, updates, paths = np.random.default_rng(0), [], []
    for run, scale in (("a", 20.0), ("b", 5.0)):
        down, up = rng.normal(size=(shape[0], 3)), rng.normal(size=(3, shape[1]))
        paths.append(save_arrays({"q.lora_a": down, "q.lora_b": up}, f"{run}/0000100_adapters.safetensors"))
        config = {"lora_parameters": {"rank": 3, "scale": scale}}
        Path(run, "adapter_config.json").write_text(json.dumps(config))
        updates.append(scale * down @ up)
    result = average(paths, rank="exact", output="out.safetensors")
    assert np.allclose(5.0 * result["q.lora_a"] @ result["q.lora_b"], np.mean(updates, 0))


def test_total_rank_above_the_limit_gives_the_factor_mean_with_an_estimate():
    states = [make_factors(seed, 64, noise=0.3, shapes={"lora_unet_a": (500, 400)}) for seed in range(25)]
    result, state = average_files(states)
    assert get_stated_rank(result) == 64
    assert get_stated_error(result) == pytest.approx(
        measure_error(state, compute_exact_mean(states)), rel=0.1
    )
    expect_error(OptionError, "limit_exceeded", average, states, rank=100)


def test_factor_shared_by_modules_stays_shared():
    shapes = {"lora_unet_a": (30, 20), "lora_unet_b": (30, 20)}
    states = [make_factors(seed, noise=0.1, shapes=shapes) for seed in range(2)]
    for state in states:
        state["lora_unet_b.lora_down.weight"] = state["lora_unet_a.lora_down.weight"]
    result = average(states)
    assert get_stated_error(result) == pytest.approx(
        measure_error(dict(result), compute_exact_mean(states)), rel=0.05
    )
    expect_error(OptionError, "shared_factor", average, states, rank=4)


def test_excluded_factors_are_copied_and_fix_the_rank():
    states = [make_factors(seed) for seed in range(2)]
    expect_error(OptionError, "fixed_rank", average, states, rank=8, exclude="*wide*")
    _, state = average_files(states, rank=4, exclude="*wide*")
    assert (compute_updates(state)["lora_unet_wide"] == compute_updates(states[-1])["lora_unet_wide"]).all()


@pytest.mark.parametrize(
    "name, value, error_type, code",
    [
        ("wide.lora_up.weight", np.full((9, 4), np.nan, np.float32), NumericError, "nonfinite"),
        ("tall.lora_up.weight", np.full((60, 4), np.inf, np.float32), NumericError, "nonfinite"),
        ("wide.lora_up.weight", np.ones((10, 4), np.float32), MismatchError, "tensor_mismatch"),
        ("wide.lora_up.weight", np.ones((9, 4), np.int8), NumericError, "quantized_factor"),
        ("conv.lora_down.weight", np.ones((8, 5, 3, 3), np.float32), FormatError, "unsupported_adapter"),
        ("wide.alpha", np.ones(2, np.float32), FormatError, "invalid_alpha"),
    ],
)
def test_invalid_factor_raises_with_its_name(name, value, error_type, code):
    sources = save_states([make_factors(0) | {f"lora_unet_{name}": value}, make_factors(1)])
    error = expect_error(error_type, code, average, sources, details={"tensor": f"lora_unet_{name}"})
    assert "in0" in error.details["path"]


@pytest.mark.parametrize(
    "down, up, stack_shape",
    [
        ("q.lora_a", "q.lora_b", (5,)),
        ("decoder.layers.qkv.adapter.linear_in.weight", "decoder.layers.qkv.adapter.linear_out.weight", (2,)),
        ("qkv.adapter.linear_in.weight", "qkv.adapter.linear_out.weight", ()),
        ("q.loraA", "q.loraB", ()),
        ("q.LoRA.A", "q.LoRA.B", ()),
        ("q.lora_right_weight", "q.lora_left_weight", ()),
        ("attention.lora_q_A.weight", "attention.lora_q_B.weight", ()),
        ("lora_layers.3.down_proj.weight", "lora_layers.3.up_proj.weight", ()),
        ("fc.low_rank_a", "fc.low_rank_b", ()),
    ],
)
def test_custom_and_stacked_factors_are_measured(down, up, stack_shape):
    def make_state(seed, noise):
        state = make_factors(seed, noise=noise, shapes=dict.fromkeys(range(math.prod(stack_shape)), (60, 33)))
        sides = ([v for name, v in state.items() if side in name] for side in ("lora_down", "lora_up"))
        return {
            name: np.reshape(side, (*stack_shape, *side[0].shape))
            for name, side in zip((down, up), sides, strict=True)
        }

    states = [make_state(seed, 0.4) for seed in range(3)]
    result, exact = average(states), np.mean([state[up] @ state[down] for state in states], 0)
    error = np.linalg.norm(result[up] @ result[down] - exact) / np.linalg.norm(exact)
    assert get_stated_error(result) == pytest.approx(error, rel=0.1)
    expect_error(
        NumericError, "adapter_mean_inaccurate", average, [make_state(seed, None) for seed in range(3)]
    )


def test_lora_with_a_convolution_in_the_middle_is_measured():
    shapes = {"down": (4, 9, 1, 1), "mid": (4, 4, 3, 3), "up": (12, 4, 1, 1)}

    def make_state(seed):
        shared_rng, noise_rng = np.random.default_rng(0), np.random.default_rng(seed)
        return {
            f"lora_unet_a.lora_{role}.weight": shared_rng.normal(size=shape)
            + 0.2 * noise_rng.normal(size=shape)
            for role, shape in shapes.items()
        }

    def compute_update(state):
        down, mid, up = (state[f"lora_unet_a.lora_{role}.weight"].squeeze() for role in shapes)
        return np.einsum("or,rshw,si->oihw", up, mid, down)

    states = [make_state(seed) for seed in (1, 2, 3)]
    result, exact = average(states), np.mean(list(map(compute_update, states)), 0)
    error = np.linalg.norm(compute_update(result) - exact) / np.linalg.norm(exact)
    assert get_stated_error(result) == pytest.approx(error, abs=1e-4)


@pytest.mark.parametrize("names", [("down", "up"), ("in_conv", "out_conv")])
def test_module_named_adapter_is_averaged_elementwise(names):
    rng = np.random.default_rng(0)
    states = [{f"adapter.{name}.weight": rng.normal(size=(8, 8)) for name in names} for _ in range(2)]
    result = average(states)
    assert all((result[name] == (states[0][name] + states[1][name]) / 2).all() for name in states[0])
    assert "adapter" not in get_note_kinds(result)


def test_incomplete_method_raises_format_error():
    states = [{"q.hada_w1_b": np.full((2, 4), value)} for value in (1.0, 2.0)]
    with raises(FormatError, "corrupt_file"):
        average(states)


def test_rank_raises_without_lora_factors():
    states = [{"exploration.weight": np.full((2, 2), value)} for value in (1.0, 3.0)]
    assert not average(states).plan.notes
    expect_error(OptionError, "rank_without_lora", average, states, rank=2)


def test_other_jobs_do_not_import_the_adapter_backend():
    run_python("""import sys, numpy, averager
averager.average([{"w": numpy.ones(2)}])
assert "averager.backends.adapters" not in sys.modules""")


def test_soup_writes_the_adapter_that_it_scored():
    states = [make_factors(seed, noise=0.3) for seed in range(3)]
    for step, state in enumerate(states):
        save_arrays(state, f"run/step{step}.safetensors")
    assert get_rank(average("run", output="plain.safetensors")) > 4
    exact = compute_exact_mean(states)
    result = soup("run", lambda trial: measure_error(trial, exact), mode="min", output="soup.safetensors")
    best_score = min(trial.score for trial in result.plan.trials)
    assert len(result.plan.used) == 3 and measure_error(load_file("soup.safetensors"), exact) == best_score
