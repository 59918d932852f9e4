"""Every method of the installed PEFT either loads to the stated error, or raises."""

import copy
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer

from averager import average, plan
from averager.errors import FormatError, MismatchError, NumericError
from tests.errors import expect_error
from tests.lora.helpers import get_adapter_note, get_stated_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNMEASURABLE = {"DEFT", "LILY", "OSF", "PEANUT", "POLY", "SHADOW", "VBLORA", "XLORA"}
SETTINGS = {
    "ADALORA": {"total_step": 9, "r": 8},
    "ADAMSS": {"num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "CPT": {"cpt_token_ids": [1, 2, 3]},
    "FOURIERFT": {"n_frequency": 20},
    "FROD": {"progressbar": False},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["post_attention_layernorm"]},
    "MULTITASK_PROMPT_TUNING": {"num_tasks": 2, "num_ranks": 2},
    "OFT": {"r": 0, "oft_block_size": 4},
    "OSF": {"effective_rank": 12},
    "P_TUNING": {"encoder_hidden_size": 8},
    "PACA": {"random_seed": 1},
    "PSOFT": {"r": 8},
    "PVERA": {"r": 32},
    "ROAD": {"group_size": 4},
    "SHADOW": {"target_modules": None},
    "SHIRA": {"random_seed": 1},
    "SUPERTUNING": {"sparsity": 0.9},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [1, 2]},
    "VBLORA": {"vector_length": 8},
    "VERA": {"r": 32},
    "WAVEFT": {"n_frequency": 20},
}
VARIANTS = [
    ("LORA", {"use_dora": True}),
    ("LORA", {"kasa_config": {}}),
    ("LORA", {"use_bdlora": {"target_modules_bd_b": ["up_proj"], "nblocks": 2}}),
    ("LORA", {"use_bdlora": {"target_modules_bd_a": ["up_proj"], "nblocks": 2}}),
    ("BOFT", {"boft_n_butterfly_factor": 2}),
    ("GRALORA", {"hybrid_r": 2}),
    ("HRA", {"apply_GS": True}),
    ("LOKR", {"r": 1, "decompose_both": True}),
    ("MISS", {"init_weights": "bat"}),
    ("OFT", {"use_cayley_neumann": False}),
    ("OFT", {"coft": True, "eps": 0.3}),
    ("PSOFT", {"use_cayley_neumann": True}),
    ("ROAD", {"variant": "road_4"}),
]
CASES = [(method.value, {}) for method in PEFT_TYPE_TO_CONFIG_MAPPING] + VARIANTS


@pytest.fixture(scope="module")
def base_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=30, initializer_range=0.2, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def build_model(base_model, method, seed, noise=0.3, **settings):
    """Each parameter is its initial value, plus a step that all seeds share, plus `noise` times that."""
    config_type = PEFT_TYPE_TO_CONFIG_MAPPING[method]
    defaults = {"target_modules": ["up_proj"], "r": 4, "num_virtual_tokens": 3}
    defaults = {key: value for key, value in defaults.items() if key in config_type.__dataclass_fields__}
    if method == "XLORA":
        build_model(base_model, "LORA", 0).save_pretrained("expert")
        defaults = {"hidden_size": 32, "adapters": {"0": "expert"}}
    torch.manual_seed(0)
    config = config_type(task_type="CAUSAL_LM", **defaults | SETTINGS.get(method, {}) | settings)
    model = peft.get_peft_model(copy.deepcopy(base_model), config)
    shared_rng, noise_rng = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed + 1)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        step, deviation = (torch.randn(parameter.shape, generator=rng) for rng in (shared_rng, noise_rng))
        parameter.data += 0.1 * (step + noise * deviation)
    return model


def save_models(models, form="directory"):
    paths = []
    for index, model in enumerate(models):
        model.save_pretrained(f"input{index}", save_embedding_layers=False)
        paths.append(
            shutil.make_archive(f"input{index}", "zip", f"input{index}") if form == "zip" else f"input{index}"
        )
    return paths


def get_prompt(model):
    if model.peft_type in ("MULTITASK_PROMPT_TUNING", "P_TUNING"):
        return model.get_prompt(2, torch.arange(2))
    return model.get_prompt_embedding_to_save("default")


@torch.no_grad()
def load_update(base_model, directory):
    """Return what the adapter adds to its layer's output on unit vectors, or else its prompt."""
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base_model), directory).eval()
    if model.active_peft_config.is_prompt_learning:
        return get_prompt(model)
    if model.peft_type == "ADAPTION_PROMPT":
        attention = model.get_base_model().model.layers[0].self_attn
        return attention.adaption_gate * attention.adaption_prompt
    name, layer = next(
        pair for pair in model.get_base_model().named_modules() if isinstance(pair[1], BaseTunerLayer)
    )
    inputs = torch.arange(30) if name.endswith("embed_tokens") else torch.eye(32)
    return layer(inputs) - base_model.get_submodule(name)(inputs)


@pytest.mark.parametrize("form", ["directory", "zip"])
@pytest.mark.parametrize("method, settings", CASES, ids=["-".join([m, *s]) for m, s in CASES])
def test_method_loads_to_the_stated_error_or_raises(base_model, method, settings, form):
    sources = save_models([build_model(base_model, method, seed, **settings) for seed in range(2)], form)
    if method in UNMEASURABLE:
        expect_error(FormatError, "unsupported_adapter", plan, sources, details={"method": method})
        return
    result = average(sources, output="out.zip" if form == "zip" else "out")
    if form == "zip":
        shutil.unpack_archive("out.zip", "out")
    first, second, actual = (load_update(base_model, path).double() for path in ("input0", "input1", "out"))
    expected = (first + second) / 2
    assert not torch.equal(first, second)
    error, stated_error = float((actual - expected).norm() / expected.norm()), get_stated_error(result)
    assert error <= 1.3 * stated_error + 1e-4
    assert get_adapter_note(result).is_warning == (stated_error > 0.05)
    if (
        not settings.keys() & {"use_dora", "kasa_config"} and method != "SUPERTUNING"
    ):  # these are upper estimates
        assert stated_error <= 1.5 * error + 1e-4


@pytest.mark.parametrize("method", ["ADALORA", "DELORA", "HRA", "LOHA", "LOKR", "OFT", "VERA"])
@pytest.mark.parametrize("form", ["models", "state dicts"])
def test_nonlinear_method_is_measured_in_memory(base_model, method, form):
    def get_sources(models):
        return models if form == "models" else [model.state_dict() for model in models]

    models = [build_model(base_model, method, seed) for seed in range(2)]
    expected = get_stated_error(plan(save_models(models)))
    assert get_stated_error(plan(get_sources(models))) == pytest.approx(expected, rel=0.2)
    distant = [build_model(base_model, method, seed, noise=30) for seed in range(2)]
    expect_error(NumericError, "adapter_mean_inaccurate", plan, get_sources(distant))


@pytest.mark.parametrize("config_type", [peft.LoHaConfig, peft.LoKrConfig])
@pytest.mark.parametrize("has_core", [False, True])
def test_lycoris_convolution_is_measured(config_type, has_core):
    def build_convolution(seed):
        torch.manual_seed(0)
        config = config_type(r=2, target_modules=["0"], use_effective_conv2d=has_core, init_weights=False)
        model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Conv2d(36, 36, 3)), config)
        torch.manual_seed(seed)
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data *= 1 + 0.2 * torch.randn(parameter.shape)
        return model

    models = [build_convolution(seed) for seed in range(3)]
    result = average(models[:2])
    models[2].load_state_dict({name: torch.tensor(value) for name, value in result.items()})
    first, second, actual = (model.model[0].get_delta_weight("default").detach().numpy() for model in models)
    error = np.linalg.norm(2 * actual - first - second) / np.linalg.norm(first + second)
    assert get_stated_error(result) == pytest.approx(error, rel=0.05)


@pytest.mark.parametrize("form", ["directory", "zip", "models"])
@pytest.mark.parametrize(
    "method, key, values",
    [
        ("PACA", "paca_alpha", (4, 32)),
        ("RANDLORA", "randlora_alpha", (8, 64)),
        ("LOHA", "alpha", (1, 8)),
        ("ADALORA", "lora_alpha", (1, 8)),
        ("FOURIERFT", "random_loc_seed", (1, 2)),
        ("TRAINABLE_TOKENS", "token_indices", ([1, 2], [1, 3])),
    ],
)
def test_different_method_setting_raises(base_model, method, key, values, form):
    models = [build_model(base_model, method, seed, **{key: value}) for seed, value in enumerate(values)]
    sources = models if form == "models" else save_models(models, form)
    expect_error(MismatchError, "config_mismatch", plan, sources, details={"key": key})


def test_different_sparse_indices_raise(base_model):
    models = [build_model(base_model, "SHIRA", seed) for seed in range(2)]
    indices = models[0].get_base_model().model.layers[0].mlp.up_proj.shira_indices["default"]
    indices[1] = (indices[1] + 1) % 32
    error = expect_error(MismatchError, "config_mismatch", plan, save_models(models))
    assert error.details["key"].endswith("shira_indices")
