"""LoRA adapters that PEFT and diffusers saved, compared with the updates that PEFT computes."""

import copy
import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from torch import nn

from averager import average, lora, plan
from averager.backends.torch import load_average
from averager.errors import FormatError, MismatchError, NumericError, OptionError
from tests.errors import expect_error, get_note_kinds, raises
from tests.helpers import ROOT, RUNS
from tests.lora.helpers import get_adapter_note, get_stated_error, get_stated_rank

TARGETS = ["embed", "conv", "wide", "square"]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, 24)
        self.conv = nn.Conv1d(24, 24, 3)
        self.grouped = nn.Conv1d(24, 24, 3, groups=2)
        self.block = nn.ModuleDict({"wide": nn.Linear(24, 40), "square": nn.Linear(40, 40)})
        self.attention = nn.MultiheadAttention(16, 2)
        self.head = nn.Linear(40, 3)
        self.experts = nn.Module()
        self.experts.gate, self.experts.down = (nn.Parameter(torch.randn(3, 20, n)) for n in (30, 16))


def randomize_parameters(model, seed, noise=None):
    """With `noise`, all seeds are close to one adapter, like the checkpoints of a run."""
    shared_rng, noise_rng = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed + 1)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        values = torch.randn(parameter.shape, generator=noise_rng)
        if noise is not None:
            values = torch.randn(parameter.shape, generator=shared_rng) + noise * values
        parameter.data.copy_(values)
    return model


def build_model(seed, noise=None, **settings):
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": TARGETS} | settings)
    return randomize_parameters(get_peft_model(Network(), config), seed, noise)


def save_models(models):
    directories = [f"run/checkpoint-{step}" for step in range(1, len(models) + 1)]
    for model, directory in zip(models, directories, strict=True):
        model.save_pretrained(directory)
    return directories


def compute_updates(model, adapter=None):
    return {
        name: layer.get_delta_weight(adapter or layer.active_adapters[0]).detach().double().numpy()
        for name, layer in model.named_modules()
        if isinstance(layer, BaseTunerLayer)
    }


def measure_error(model, inputs, weights=None, adapter=None):
    dense, actual = [compute_updates(each, adapter) for each in inputs], compute_updates(model)
    assert actual.keys() == dense[0].keys() and actual
    exact = {name: np.average([each[name] for each in dense], 0, weights) for name in actual}
    return max(np.linalg.norm(actual[name] - exact[name]) / np.linalg.norm(exact[name]) for name in actual)


def average_and_load(models, base_model=None, **options):
    result = average(save_models(models), output="out", overwrite=True, **options)
    return result, PeftModel.from_pretrained(base_model or Network(), "out")


@pytest.mark.parametrize("seed", range(4))
def test_mixed_configs_and_negative_weights_give_the_mean_update(seed):
    rng = np.random.default_rng(seed)

    def draw_settings():
        return {
            "r": int(rng.integers(1, 7)),
            "lora_alpha": int(rng.integers(1, 33)),
            "use_rslora": bool(rng.integers(2)),
            "rank_pattern": {"block.wide": int(rng.integers(1, 7)), "wide": 9, "onv": 9},
            "alpha_pattern": {".*square": int(rng.integers(1, 33))},
        }

    models, weights = [build_model(seed + i, **draw_settings()) for i in range(3)], [rng.uniform(-1, 1), 1, 2]
    for rank, limit in ((None, 0.01), ("exact", 1e-6), (3, 1)):
        result, loaded = average_and_load(models, weights=weights, rank=rank)
        error = measure_error(loaded, models, weights)
        assert error <= limit and get_stated_error(result) == pytest.approx(error, abs=0.006)
        assert get_stated_rank(result) == loaded.peft_config["default"].r


def test_checkpoints_of_one_run_keep_their_config():
    models = [build_model(seed, 0.1, rank_pattern={"wide": 2}) for seed in range(3)]
    result, loaded = average_and_load(models)
    assert measure_error(loaded, models) == pytest.approx(get_stated_error(result), abs=1e-4)
    config = "adapter_config.json"
    assert Path("out", config).read_bytes() == Path("run/checkpoint-3", config).read_bytes()


def test_different_seeds_in_one_directory_are_averaged_without_a_warning():
    models = [build_model(seed) for seed in range(3)]
    save_models(models)
    result = average("run", output="out")
    assert get_stated_rank(result) == 12 and "caution" not in get_note_kinds(result)
    assert measure_error(PeftModel.from_pretrained(Network(), "out"), models) <= 0.01


def test_lora_bias_and_modules_to_save_are_averaged():
    settings = {"target_modules": ["wide"], "lora_bias": True, "modules_to_save": ["head"]}
    models = [build_model(seed, r=seed + 2, **settings) for seed in range(3)]
    _, loaded = average_and_load(models)
    x = torch.randn(5, 24)
    for layer in (lambda model: model.block["wide"](x), lambda model: model.head(x.repeat(1, 2)[:, :40])):
        assert torch.allclose(layer(loaded), sum(map(layer, models)) / 3, atol=1e-4)


def test_named_adapters_get_separate_ranks():
    models = [get_peft_model(Network(), LoraConfig(r=4, target_modules=TARGETS)) for _ in range(2)]
    for seed, model in enumerate(models):
        randomize_parameters(model, seed, 0.05)
        model.add_adapter("other", LoraConfig(r=3, lora_alpha=1, target_modules=TARGETS))
        model.set_adapter("other")
        randomize_parameters(model, seed)
    _, loaded = average_and_load(models)
    other = PeftModel.from_pretrained(Network(), "out/other")
    assert (loaded.peft_config["default"].r, other.peft_config["default"].r) == (4, 6)
    assert measure_error(loaded, models, adapter="default") < 0.05
    assert measure_error(other, models, adapter="other") < 1e-6


@pytest.mark.parametrize("rank", [None, 5])
def test_each_expert_is_a_separate_update(rank):
    settings = {"target_modules": ["wide"], "target_parameters": ["experts.gate", "down"]}
    settings |= {"rank_pattern": {".*gate": 1}, "alpha_pattern": {".*gate": 3}}
    models = [build_model(seed, r=seed + 2, **settings) for seed in range(3)]
    result, loaded = average_and_load(models, rank=rank)
    assert get_stated_rank(result) == (rank or 9)
    assert get_stated_error(result) == pytest.approx(measure_error(loaded, models), abs=0.006)


def test_experts_with_ambiguous_scales_raise():
    settings = {"target_parameters": ["experts.gate", "experts.down"], "alpha_pattern": {"gate": 3}}
    with raises(FormatError, "ambiguous_scale"):
        plan(save_models([build_model(seed, **settings) for seed in range(2)]))


@pytest.mark.parametrize(
    "targets", [["gate_proj", "up_proj"], ["q_proj", "gate_proj", "up_proj", "down_proj"]]
)
@pytest.mark.parametrize("rank", [None, 3])
def test_moe_with_shared_experts_loads_at_a_new_rank(targets, rank):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4}
    base = transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(vocab_size=30, **sizes, **counts))
    models = [
        randomize_parameters(
            get_peft_model(copy.deepcopy(base), LoraConfig(r=2, target_modules=targets)), seed
        )
        for seed in range(2)
    ]
    result, loaded = average_and_load(models, copy.deepcopy(base), rank=rank)
    assert get_stated_error(result) == pytest.approx(measure_error(loaded, models), abs=0.006)

    loaded.save_pretrained("saved_again")
    average(["saved_again"], output="again")
    assert measure_error(PeftModel.from_pretrained(base, "again"), [loaded]) < 1e-6


@pytest.mark.filterwarnings("ignore:.*eva")
@pytest.mark.parametrize("initialization", [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_every_factor_initialization_loads_at_a_new_rank(initialization):
    settings = {"init_lora_weights": initialization, "target_modules": ["wide"]}
    models = [build_model(seed, **settings) for seed in range(2)]
    _, loaded = average_and_load(models, rank=25)  # odd, and above the smaller dimension
    x = torch.randn(5, 24)
    assert torch.allclose(loaded.block.wide(x), sum(model.block.wide(x) for model in models) / 2, atol=1e-3)


@pytest.mark.parametrize("initialization", ["pissa", "olora"])
def test_base_modifying_initialization_fixes_the_rank(initialization):
    models = [
        build_model(seed, init_lora_weights=initialization, target_modules=["wide"]) for seed in range(2)
    ]
    directories = save_models(models)
    assert expect_error(NumericError, "adapter_mean_inaccurate", plan, directories).suggestions == [
        {"rank": 4}
    ]
    expect_error(OptionError, "fixed_rank", plan, directories, rank="exact")
    result, loaded = average_and_load(models, rank=4)
    assert get_stated_error(result) == pytest.approx(measure_error(loaded, models), rel=0.1)
    assert get_adapter_note(result).is_warning
    assert torch.allclose(loaded.block.wide.base_layer.weight, models[0].block.wide.base_layer.weight)


@pytest.mark.filterwarnings("ignore:.*applied the out_proj")
def test_multihead_attention_from_an_older_peft_has_twice_the_scale():
    models = [build_model(seed, 0.01, target_modules=["attention"]) for seed in range(2)]
    directories = save_models(models)
    config_path = Path(directories[0], "adapter_config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"peft_version": "0.20.0"}))
    average(directories, output="out")
    first, second, loaded = (PeftModel.from_pretrained(Network(), path) for path in (*directories, "out"))
    assert measure_error(loaded, [first, second]) < 0.01


def test_dora_keeps_its_rank_by_default():
    settings = {"use_dora": True, "target_modules": ["wide"]}
    assert (
        get_stated_rank(average_and_load([build_model(seed, 0.2, **settings) for seed in range(3)])[0]) == 4
    )
    models = [build_model(seed, **settings) for seed in range(2)]
    expect_error(NumericError, "adapter_mean_inaccurate", plan, save_models(models))
    result, loaded = average_and_load(models, rank=8)
    assert measure_error(loaded, models) < 1e-6
    assert get_adapter_note(result).is_warning  # the normalisation dominates, as the updates are large


def test_grouped_convolution_raises():
    with raises(FormatError, "unsupported_adapter"):
        plan(save_models([build_model(seed, target_modules=["grouped"]) for seed in range(2)]))


@pytest.mark.parametrize("form", ["directories", "files", "models"])
def test_mapping_has_the_scale_of_the_newest_input(form):
    models = [build_model(0, lora_alpha=2), build_model(1, r=2, lora_alpha=32)]
    directories = save_models(models)
    files = [f"{directory}/adapter_model.safetensors" for directory in directories]
    sources = {"directories": directories, "files": files, "models": models}[form]
    expect_error(NumericError, "adapter_mean_inaccurate", average, sources)
    state = {name: torch.tensor(value) for name, value in average(sources, rank="exact").items()}
    target = build_model(2, r=6, lora_alpha=16 * 6)
    if form == "models":
        target.load_state_dict(state)
    else:
        set_peft_model_state_dict(target, state)
    assert measure_error(target, models) < 1e-6


@pytest.mark.parametrize("wrap", [lambda model: {"model": model}, nn.Sequential, nn.DataParallel])
def test_scales_are_read_from_a_wrapped_live_model(wrap):
    models = [build_model(seed, 0.01, lora_alpha=alpha) for seed, alpha in enumerate((2, 32))]
    expect_error(NumericError, "adapter_mean_inaccurate", average, list(map(wrap, models)))


def test_scale_is_read_from_a_custom_lora_layer():
    def build_layer(scaling):
        layer = nn.Module()
        layer.lora_A, layer.lora_B = nn.Parameter(torch.ones(2, 6)), nn.Parameter(torch.ones(5, 2))
        layer.scaling = scaling
        return nn.Sequential(layer)

    result = average([build_layer(1.0), build_layer(3.0)], rank=2)
    assert np.allclose(3.0 * result["0.lora_B"] @ result["0.lora_A"], 2.0 * 2)


def test_load_average_requires_the_rank_and_scale_of_the_average():
    models = [build_model(seed) for seed in range(2)]
    directories, model = save_models(models), build_model(7, r=8, lora_alpha=16)
    with pytest.raises(NumericError) as caught:
        load_average(model, directories)
    assert {"rank": 8} in caught.value.suggestions
    load_average(model, directories, rank=8)
    assert measure_error(model, models) < 1e-6

    other = build_model(7, r=8, lora_alpha=8)
    with raises(MismatchError, "scale_mismatch"):
        load_average(other, directories, rank=8)
    assert measure_error(other, [build_model(7, r=8, lora_alpha=8)]) == 0
    load_average(other, average(directories, output="out"))  # this output has the scale 1
    assert measure_error(other, models) < 1e-6


@pytest.mark.parametrize(
    "settings, code",
    [
        ({"lora_alpha": 4}, "scale_mismatch"),
        ({"alpha_pattern": {"wide": 1}}, "scale_mismatch"),
        ({"init_lora_weights": "olora"}, "config_mismatch"),
    ],
)
def test_stored_description_is_compared_with_a_live_model(settings, code):
    targets = {"target_modules": ["wide", "square", "head"], "r": 2}
    description = json.loads(json.dumps(lora.describe_model(build_model(0, **targets))))
    lora.validate_description(nn.DataParallel(build_model(1, **targets)), description, "keeper.json")
    with raises(MismatchError, code):
        lora.validate_description(build_model(1, **targets, **settings), description, "keeper.json")


def test_load_average_compares_the_config_with_the_model():
    def load_into_model(**options):
        load_average(build_model(5, target_modules=["wide"]), directories, **options)

    settings = {"target_modules": ["wide"], "init_lora_weights": "olora"}
    directories = save_models([build_model(seed, 0.01, **settings) for seed in range(2)])
    expect_error(MismatchError, "config_mismatch", load_into_model)


def test_each_named_adapter_is_compared_with_its_own_scale():
    def build_two_adapters(seed, alpha):
        model = build_model(seed, 0.01, target_modules=["wide"])
        model.add_adapter("other", LoraConfig(r=3, lora_alpha=alpha, target_modules=["wide"]))
        return model

    directories = save_models([build_two_adapters(seed, 1) for seed in range(2)])
    load_average(build_two_adapters(5, 1), directories)
    with raises(MismatchError, "scale_mismatch", actual=2):
        load_average(build_two_adapters(5, 6), directories)


def test_load_average_compares_the_alpha_in_hyperparameters():
    def load_into_model(alpha, **options):
        load_average(build_model(5, lora_alpha=alpha), "last.ckpt", **options)

    torch.save(
        {"state_dict": build_model(0).state_dict(), "hyper_parameters": {"lora_alpha": 8}}, "last.ckpt"
    )
    load_into_model(8)
    expect_error(MismatchError, "config_mismatch", load_into_model, 4, details={"key": "lora_alpha"})


def test_pickled_peft_config_gives_the_scale():
    models = [build_model(seed, lora_alpha=alpha) for seed, alpha in enumerate((2, 32))]
    for index, model in enumerate(models):
        hyperparameters = {"peft_config": model.peft_config["default"]}
        torch.save({"state_dict": model.state_dict(), "hyper_parameters": hyperparameters}, f"{index}.ckpt")
    target = build_model(5, r=8, lora_alpha=64)
    load_average(target, ["0.ckpt", "1.ckpt"], rank="exact", ignore_config="lora_alpha")
    assert measure_error(target, models) < 1e-6


def test_torch_files_get_new_factors_and_their_checksums_are_verified():
    models = [build_model(seed) for seed in range(2)]
    for step, model in enumerate(models):
        model.save_pretrained(f"run/checkpoint-{step}", safe_serialization=False)
    average("run", last=2, output="out")
    assert measure_error(PeftModel.from_pretrained(Network(), "out"), models) < 1e-6
    file = Path("run/checkpoint-0/adapter_model.bin")
    value = models[0].block["wide"].lora_A["default"].weight.detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(value, bytes(len(value))))
    with pytest.raises(FormatError, match="checkpoint-0"):
        average("run", last=2, output="again")


@pytest.fixture(scope="module")
def unet():
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [16], "cross_attention_dim": 16, "norm_num_groups": 4}
    return UNet2DConditionModel(**blocks, **sizes, layers_per_block=1)


def save_for_diffusers(model, form, path):
    from diffusers import StableDiffusionPipeline
    from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya

    state, config = get_peft_model_state_dict(model), model.peft_config["default"]
    if form == "model":
        model.save_lora_adapter(path.parent, weight_name=path.name)
    elif form == "kohya":
        state = convert_state_dict_to_kohya({f"unet.{name}": value for name, value in state.items()})
        alphas = {name: torch.tensor(float(config.lora_alpha)) for name in state if name.endswith(".alpha")}
        path.parent.mkdir()
        save_file(state | alphas, path)
    else:
        metadata = config.to_dict() if form == "header" else None
        state = convert_state_dict_to_diffusers(state)
        StableDiffusionPipeline.save_lora_weights(path.parent, state, unet_lora_adapter_metadata=metadata)


@pytest.mark.parametrize(
    "form, from_directories, output",
    [
        *((form, False, "out.safetensors") for form in ("header", "bare", "model", "kohya")),
        *((form, True, "out") for form in ("header", "kohya")),
        ("header", True, "out.safetensors"),
    ],
)
def test_single_files_load_in_diffusers(unet, form, from_directories, output):
    from diffusers import StableDiffusionPipeline

    models, paths = [], [Path(f"checkpoint-{step}/pytorch_lora_weights.safetensors") for step in (1, 2)]
    for seed, path in enumerate(paths):
        rank, model = seed + 2, copy.deepcopy(unet).requires_grad_(False)
        alpha = rank if form == "bare" else 5 - seed
        model.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=["to_q", "to_out.0", "conv1"]))
        models.append(randomize_parameters(model, seed))
        save_for_diffusers(model, form, path)
    average([path.parent if from_directories else path for path in paths], output=output)
    file = Path(output, paths[0].name) if output == "out" else Path(output)
    loaded = copy.deepcopy(unet)
    if form == "model":
        loaded.load_lora_adapter(file.parent, weight_name=file.name, prefix=None)
    else:
        state, alphas, metadata = StableDiffusionPipeline.lora_state_dict(
            file.parent, weight_name=file.name, return_lora_metadata=True
        )
        StableDiffusionPipeline.load_lora_into_unet(state, alphas, loaded, metadata=metadata)
    assert measure_error(loaded, models) <= 0.01
    assert load_file(file).keys() == load_file(paths[0]).keys()


def test_example_script_scores_the_output_like_the_exact_mean(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["adapters.py", str(RUNS / "peft_lora_base"), "10"])
    runpy.run_path(str(ROOT / "docs/examples/adapters.py"))
    losses = [float(loss) for loss in re.findall(r"\| ([\d.]+) \|$", capsys.readouterr().out, re.MULTILINE)]
    assert len(losses) == 8
    factor_mean_loss, exact_loss, output_loss = losses[4:7]
    assert abs(output_loss - exact_loss) < 0.01 < factor_mean_loss - exact_loss
