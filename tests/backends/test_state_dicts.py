"""Checkpoints that real frameworks save, and their loading of the average."""

import copy
import dataclasses
import json
from pathlib import Path

import diffusers
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from diffusers.training_utils import EMAModel
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

from averager import FormatError, average
from averager.errors import MismatchError
from tests.errors import expect_error
from tests.frameworks import save_state_dict


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))


def perturb_parameters(model):
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)


def save_epochs(model, make_checkpoint):
    """Save three epochs into run/, and return the checkpoints."""
    saved = []
    for epoch in (1, 2, 3):
        perturb_parameters(model)
        model(torch.randn(4, 8))
        saved.append(copy.deepcopy(make_checkpoint()))
        save_state_dict(saved[-1], f"run/epoch{epoch}.pt")
    return saved


def compute_mean(tensors):
    return (sum(tensor.detach().double() for tensor in tensors) / len(tensors)).float()


def add_observers(model):
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
    quantization.prepare_qat(model, inplace=True)


@pytest.mark.parametrize(
    "change, state",
    [
        (lambda model: nn.utils.spectral_norm(model[0]), ("weight_u", "weight_v")),
        (lambda model: parametrizations.spectral_norm(model[0]), ("._u", "._v")),
        (lambda model: nn.utils.weight_norm(model[0]), ()),
        (lambda model: prune.l1_unstructured(model[0], "weight", 0.3), ("weight_mask",)),
        (add_observers, ("enabled", "scale", "zero_point", "min_val", "max_val")),
    ],
)
def test_state_buffers_are_copied_and_other_tensors_averaged(change, state):
    model = make_network()
    change(model)
    saved = save_epochs(model, model.state_dict)
    actual = torch.load(average("run", output="mean.pt").output)
    model.load_state_dict(actual)
    for name, tensor in actual.items():
        is_state = name.endswith((*state, "num_batches_tracked"))
        assert torch.equal(tensor, saved[-1][name] if is_state else compute_mean([s[name] for s in saved])), (
            name
        )


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM])
def test_dynamically_quantized_layers_raise(layer):
    models = [nn.Sequential(layer(3, 3), nn.LayerNorm(3)) for _ in "ab"]
    states = [quantization.quantize_dynamic(model, {layer}).state_dict() for model in models]
    for sources in (states, [save_state_dict(state, f"{n}.pt") for n, state in enumerate(states)]):
        with pytest.raises(FormatError) as caught:
            average(sources)
        assert caught.value.code in ("quantized_weights", "unsupported_tensor")


def test_ema_list_of_shadow_parameters_loads():
    model = make_network()
    ema = EMAModel(model.parameters(), decay=0.5)

    def make_checkpoint():
        ema.step(model.parameters())
        return {"model": model.state_dict(), "ema": ema.state_dict()}

    saved = save_epochs(model, make_checkpoint)
    result = average("run", ema=True)
    ema.load_state_dict(torch.load(average("run", output="mean.pt").output)["ema"])
    for position, (name, _) in enumerate(model.named_parameters()):
        expected = compute_mean([each["ema"]["shadow_params"][position] for each in saved])
        assert result[name].tolist() == ema.shadow_params[position].tolist() == expected.tolist()


def test_pickled_optimizer_is_dropped():
    model = make_network()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    save_epochs(model, lambda: {"model": model, "solver": optimizer, "schedule": schedule})
    result = average("run", output="mean.pt")
    assert list(result) == list(model.state_dict()) and result.plan.dropped == ["solver", "schedule"]


def test_distributed_checkpoints_become_a_pretrained_directory():
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    model, heads = transformers.LlamaForCausalLM(config), []
    model.save_pretrained("base", max_shard_size="4KB")
    for step in (1, 2):
        model.lm_head.weight.data += 0.01
        heads.append(model.lm_head.weight.clone())
        dcp.save({"model": model.state_dict()}, checkpoint_id=f"run/checkpoint-{step}/pytorch_model_fsdp_0")
    average("run", like="base", output="mean")
    assert torch.equal(
        transformers.LlamaForCausalLM.from_pretrained("mean").lm_head.weight, compute_mean(heads)
    )


def test_unet_is_written_into_pipeline():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, norm_num_groups=4, layers_per_block=1, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline")
    for step in (1, 3):
        for part, value in (("unet", step), ("unet_ema", 10 * step)):
            unet.conv_in.bias.data.fill_(value)
            unet.save_pretrained(f"run/checkpoint-{step}/{part}")
    average("run", like="pipeline", output="mean")
    assert diffusers.DDPMPipeline.from_pretrained("mean").unet.conv_in.bias.tolist() == [20] * 8


def test_spectral_norm_state_is_found_over_weight_norm():
    parametrize = torch.nn.utils.parametrizations
    states = [
        parametrize.spectral_norm(parametrize.weight_norm(torch.nn.Linear(5, 4))).state_dict() for _ in "ab"
    ]
    assert average(states).plan.copied == [f"parametrizations.weight.1.{name}" for name in ("_u", "_v")]


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model}])
def test_labels_of_pickled_models_must_agree(wrap):
    for file, names in {"a.pt": ["cat", "dog"], "b.pt": ["dog", "cat"]}.items():
        model = torch.nn.Linear(2, 2)
        model.names = dict(enumerate(names))
        torch.save(wrap(model), file)
    expect_error(MismatchError, "config_mismatch", average, ["a.pt", "b.pt"])


def test_activations_of_pickled_models_must_agree():
    layers = {
        "a.pt": (nn.ReLU(), nn.Dropout()),
        "b.pt": (nn.ReLU(), nn.Identity()),
        "c.pt": (nn.Tanh(), nn.Dropout()),
    }
    for path, block in layers.items():
        torch.save(nn.Sequential(nn.Linear(2, 2), nn.Sequential(*block)), path)
    assert len(average(["a.pt", "b.pt"]).plan.used) == 2
    expect_error(MismatchError, "config_mismatch", average, ["a.pt", "c.pt"], details={"key": "1.0.class"})


@pytest.mark.parametrize(
    "make_layer, key",
    [
        (lambda n: nn.LeakyReLU(n / 10), "1.negative_slope"),
        (lambda n: nn.Conv1d(2, 2, 3, dilation=n), "1.dilation"),
        (lambda n: nn.MultiheadAttention(4, n), "1.num_heads"),
        (lambda n: nn.LayerNorm(2) if n == 1 else nn.GroupNorm(1, 2), "1.class"),
    ],
)
def test_layer_arguments_of_pickled_models_must_agree(make_layer, key):
    for n in (1, 2):
        torch.save(nn.Sequential(nn.Linear(2, 2), make_layer(n)), f"{n}.pt")
    expect_error(MismatchError, "config_mismatch", average, ["1.pt", "2.pt"], details={"key": key})


def test_training_attributes_of_pickled_models_may_differ():
    first = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Dropout(0.1))
    second = nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2, momentum=0.5), nn.ReLU(True), nn.Dropout(0.2))
    first.epoch, second.epoch = 1, 2
    torch.save(first, "a.pt")
    torch.save(second.eval(), "b.pt")
    assert len(average(["a.pt", "b.pt"]).plan.used) == 2


@pytest.mark.parametrize(
    "first, second", [(nn.Tanh(), nn.Sigmoid()), ({"q"}, {"q", "v"})], ids=["module", "set"]
)
def test_objects_in_hyperparameters_must_agree(first, second):
    for path, value in {"a.pt": first, "b.pt": second}.items():
        torch.save({"model": nn.Linear(2, 2).state_dict(), "hyper_parameters": {"value": value}}, path)
    expect_error(MismatchError, "config_mismatch", average, ["a.pt", "b.pt"])


def test_every_field_of_training_arguments_is_harmless():
    names = [field.name for field in dataclasses.fields(transformers.TrainingArguments)]
    names.remove("label_names")  # elsewhere, these are the classes
    for n in (1, 2):
        torch.save({"model": nn.Linear(2, 2).state_dict(), "args": dict.fromkeys(names, n)}, f"{n}.pt")
    assert len(average(["1.pt", "2.pt"]).plan.used) == 2


def test_tied_embedding_may_be_stored_under_either_name():
    model, states = make_language_model(tie_word_embeddings=True), []
    model.save_pretrained("base")
    for step in (1, 2):
        perturb_parameters(model)
        states.append(copy.deepcopy(model.state_dict()))
        safetensors.torch.save_model(model, f"step{step}.safetensors")
    assert "model.embed_tokens.weight" not in safetensors.torch.load_file("step1.safetensors")
    average("step*.safetensors", like="base", output="mean")
    assert_loads_mean("mean", states)
    model.save_pretrained("final")
    average(["step1.safetensors", "final"], output="mixed")
    assert_loads_mean("mixed", states)


@pytest.mark.parametrize("mode", ["mean", "cls"])
def test_pooling_mode_is_compared_across_sentence_transformers_versions(mode):
    from sentence_transformers.sentence_transformer.modules import Pooling

    for path, version in {"old": "2.0.0", "new": "6.0.0"}.items():
        make_language_model().save_pretrained(path)
        Path(path, "1_Pooling").mkdir()
        versions = {"__version__": {"sentence_transformers": version}}
        Path(path, "config_sentence_transformers.json").write_text(json.dumps(versions))
    flags = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    Path("old/1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 16} | flags))
    Pooling(16, pooling_mode=mode).save("new/1_Pooling")
    if mode == "mean":
        assert len(average(["old", "new"]).plan.used) == 2
    else:
        expect_error(
            MismatchError, "config_mismatch", average, ["old", "new"], details={"key": "pooling_mode"}
        )


def test_state_dicts_of_one_live_model_raise():
    model = make_network()
    expect_error(MismatchError, "shared_memory", average, [model.state_dict(), model.state_dict()])


def make_language_model(**settings):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1, **settings))


def assert_loads_mean(directory, states):
    model, report = transformers.LlamaForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor, compute_mean([state[name] for state in states])), name


@pytest.mark.parametrize("max_shard_size", ["1MB", "4KB"])
def test_checkpoints_of_compiled_model_load_in_transformers(max_shard_size):
    model, states = make_language_model(), []
    for step in (1, 2):
        perturb_parameters(model)
        states.append(copy.deepcopy(model.state_dict()))
        compiled = {f"_orig_mod.{name}": tensor for name, tensor in states[-1].items()}
        model.save_pretrained(f"run/checkpoint-{step}", state_dict=compiled, max_shard_size=max_shard_size)
    assert b"_orig_mod." in min(Path("run/checkpoint-2").glob("*.safetensors")).read_bytes()
    assert_loads_mean(average("run", output="mean").output, states)


@pytest.mark.parametrize("directory", ["run/checkpoint-1", "run/checkpoint-2", "base"])
def test_tied_head_that_one_directory_stores_loads_in_transformers(directory):
    model, states = make_language_model(tie_word_embeddings=True), []
    model.save_pretrained("base")
    for step in (1, 2):
        perturb_parameters(model)
        states.append(copy.deepcopy(model.state_dict()))
        model.save_pretrained(f"run/checkpoint-{step}")
    path = Path(directory, "model.safetensors")
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    result = average("run", output="mean", like="base" if directory == "base" else None)
    assert_loads_mean(result.output, states)


def test_ema_in_optimizer_layout_of_distributed_checkpoint_is_selected():
    model, emas = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), []
    for step in (1, 2):
        perturb_parameters(model)
        emas.append({name: 0.9 * tensor for name, tensor in model.state_dict().items()})
        slots = {f"state.{name}.ema_params": tensor for name, tensor in emas[-1].items()}
        dcp.save({**model.state_dict(), "ema": slots}, checkpoint_id=f"run/step-{step}")
    result = average("run", ema=True)
    assert {name: result[name].tolist() for name in result} == {
        name: compute_mean([ema[name] for ema in emas]).tolist() for name in emas[0]
    }
