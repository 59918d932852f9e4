"""A model's own checkpoints load into it, whatever its library calls the tensors on disk."""

import copy
import re

import peft
import pytest
import torch
import transformers

from averager import Keeper, MismatchError, RunningAverage, average
from averager.backends.torch import load_average
from tests.errors import get_note_kinds
from tests.training.reference import clone_state, compute_expected

SIZES = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def make_model(name, head="ForCausalLM", **settings):
    torch.manual_seed(0)
    return getattr(transformers, name + head)(getattr(transformers, f"{name}Config")(**SIZES | settings))


def save_run(model, save=lambda model, directory: model.save_pretrained(directory)):
    """Saves two checkpoints that differ in every element, and returns the mean of the live states."""
    states = []
    for step in (1, 2):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 1e-3 * torch.randn_like(parameter)
        save(model, f"run/checkpoint-{step}")
        states.append(copy.deepcopy(model.state_dict()))
    return {name: ((t.double() + states[1][name].double()) / 2).to(t.dtype) for name, t in states[0].items()}


def assert_state_equals(model, expected):
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)


def assert_load_raises(model, source, code):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MismatchError) as caught:
        load_average(model, source)
    assert caught.value.code == code
    assert_state_equals(model, before)


MODELS = {
    "fused experts": lambda: make_model("Mixtral", num_local_experts=3),
    "fused experts in bfloat16": lambda: make_model("Mixtral", num_local_experts=3).bfloat16(),
    "shared experts": lambda: make_model(
        "Qwen2Moe", num_experts=4, moe_intermediate_size=4, shared_expert_intermediate_size=4
    ),
    "tied": lambda: make_model("Llama", tie_word_embeddings=True),
    "fused and tied": lambda: make_model("Mixtral", num_local_experts=2, tie_word_embeddings=True),
    "renamed": lambda: make_model("ViT", "ForImageClassification", image_size=8, patch_size=4),
}


@pytest.mark.parametrize("name", MODELS)
def test_pretrained_model_loads_its_checkpoints(name):
    model = MODELS[name]()
    expected, parameters, rng_state = (
        save_run(model),
        list(map(id, model.parameters())),
        torch.get_rng_state(),
    )
    load_average(model, "run")
    assert_state_equals(model, expected)
    assert list(map(id, model.parameters())) == parameters and torch.equal(torch.get_rng_state(), rng_state)


def test_name_conversion_loses_no_precision_to_the_configuration():
    model = make_model("Mixtral", num_local_experts=2)
    expected = save_run(model)
    model.config.dtype = torch.bfloat16
    load_average(torch.nn.DataParallel(model), "run")
    assert_state_equals(model, expected)


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"num_local_experts": 3}]
)
def test_another_models_checkpoints_are_rejected(change):
    save_run(make_model("Mixtral", num_local_experts=2))
    assert_load_raises(make_model("Mixtral", **{"num_local_experts": 2} | change), "run", "tensor_mismatch")


def test_optional_tensor_is_not_reinitialised():
    class Lenient(transformers.MixtralForCausalLM):
        _keys_to_ignore_on_load_missing = ("lm_head",)

    trained = make_model("Mixtral", num_local_experts=2)
    expected, model = save_run(trained), Lenient(trained.config)
    expected["lm_head.weight"] = model.lm_head.weight.detach().clone()
    plan = load_average(model, [{n: a for n, a in average("run").items() if n != "lm_head.weight"}])
    assert_state_equals(model, expected)
    assert [note.kind for note in plan.notes if "lm_head" in note] == ["unloaded"]


def make_lora_config(**settings):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings)


ADAPTERS = {
    "lora": make_lora_config,
    "dora": lambda: make_lora_config(use_dora=True),
    "with a head": lambda: make_lora_config(modules_to_save=["lm_head"]),
    "with embeddings": lambda: make_lora_config(target_modules=["q_proj", "embed_tokens"]),
    "with biases": lambda: make_lora_config(bias="all"),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


@pytest.mark.parametrize("adapter_name", ["default", "mine"])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter_loads_its_checkpoints(name, adapter_name):
    model = peft.get_peft_model(make_model("Llama", attention_bias=True), ADAPTERS[name](), adapter_name)
    expected = save_run(model)
    load_average(model, ["run/checkpoint-1", "run/checkpoint-2"])
    assert_state_equals(model, expected)


@pytest.mark.parametrize("active", ["default", "second"])
def test_two_adapters_load_from_their_directories(active):
    model = peft.get_peft_model(make_model("Llama"), make_lora_config())
    model.add_adapter("second", make_lora_config(target_modules=["q_proj", "v_proj"]))
    model.base_model.set_adapter(["default", "second"])
    expected = save_run(model)
    model.set_adapter(active)
    load_average(model, "run")
    assert_state_equals(model, expected)


def test_injected_adapter_loads():
    model = make_model("Llama")
    model.add_adapter(make_lora_config())
    expected = save_run(model)
    load_average(model, "run")
    assert_state_equals(model, expected)


@pytest.mark.parametrize(
    "settings, code", [({"r": 4}, "scale_mismatch"), ({"target_modules": ["v_proj"]}, "tensor_mismatch")]
)
def test_another_adapter_is_rejected(settings, code):
    save_run(peft.get_peft_model(make_model("Llama"), make_lora_config()))
    assert_load_raises(peft.get_peft_model(make_model("Llama"), make_lora_config(**settings)), "run", code)
    assert_load_raises(make_model("Llama"), "run", "tensor_mismatch")


def test_computed_prompt_only_loads_for_inference():
    config = peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=4)
    model = peft.get_peft_model(make_model("Llama"), config)
    save_run(model)
    assert_load_raises(model, "run", "prompt_encoder_not_saved")
    loaded = peft.PeftModel.from_pretrained(make_model("Llama"), "run/checkpoint-1")
    load_average(loaded, "run")
    assert loaded.get_prompt(1)[0].tolist() == average("run")["prompt_embeddings"].tolist()


@pytest.mark.parametrize("with_adapter", [False, True])
def test_sentence_transformer_loads_each_module(with_adapter, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    make_model("Bert", "Model").save_pretrained("base")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained("base")
    modules = [Transformer(str(tmp_path / "base")), Pooling(8), Dense(8, 4), Dense(4, 4)]
    model = SentenceTransformer(modules=modules, device="cpu")
    if with_adapter:
        model.add_adapter(make_lora_config(target_modules=["query"]))
    expected = save_run(model, lambda model, directory: model.save(directory, create_model_card=False))
    load_average(model, "run")
    assert_state_equals(model, expected)


@pytest.mark.parametrize("partial", [False, True])
def test_lightning_checkpoint_fills_module_or_network(partial):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2))
            self.strict_loading = not partial

        def on_save_checkpoint(self, checkpoint):
            if partial:
                del checkpoint["state_dict"]["net.0.weight"]

    def save(model, directory):
        trainer = lightning.Trainer(logger=False, enable_checkpointing=False, accelerator="cpu")
        trainer.strategy.connect(model)
        trainer.save_checkpoint(f"{directory}.ckpt")

    model = Module()
    expected, files = save_run(model, save), ["run/checkpoint-1.ckpt", "run/checkpoint-2.ckpt"]
    for target in [model] if partial else [model, model.net]:
        model.net[1].reset_parameters()
        load_average(target, files)
        assert_state_equals(model, expected)


def perturb_and_update(model, running, step_count=3, scale=0.01):
    history = []
    for _ in range(step_count):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += scale * torch.randn_like(parameter)
        running.update(model)
        history.append(clone_state(model))
    return history


@pytest.mark.parametrize("device", [None, "model"])
@pytest.mark.parametrize("name", ["fused and tied", "tied", "lora", "with a head"])
def test_running_average_is_written_like_a_saved_model(name, device):
    model = MODELS[name]() if name in MODELS else peft.get_peft_model(make_model("Llama"), ADAPTERS[name]())
    running = RunningAverage(decay=0.5, device=device)
    perturb_and_update(model, running)
    model.save_pretrained("checkpoint-3")
    torch.save(model.state_dict(), "live.pt")
    result = running.average(output="ema", like="checkpoint-3")
    running.average(output="ema.pt", like="live.pt")
    if name in MODELS:
        loaded = type(model).from_pretrained("ema")
    else:
        loaded = peft.PeftModel.from_pretrained(make_model("Llama"), "ema")
        assert [note for note in result.plan.notes if note.kind == "adapter"] == running.average().plan.notes
    with running.swap_weights(model):
        assert_state_equals(loaded, model.state_dict())
        assert_state_equals(model, torch.load("ema.pt"))


@pytest.mark.parametrize("device", [None, "model"])
@pytest.mark.parametrize("scale", [0.01, 0.1])
def test_running_average_states_the_error_of_lora_factors(device, scale):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(96, 64)), make_lora_config(r=4, target_modules=["0"])
    )
    running, history = RunningAverage(decay=[0.8, "uniform"], device=device), []
    for _ in range(2):
        history += perturb_and_update(model, running, 4, scale)
        state, running = running.state_dict(), RunningAverage(decay=running.decay, device=device)
        running.load_state_dict(state)
    running.attach(model)
    up, down = (f"base_model.model.0.lora_{side}.default.weight" for side in "BA")
    for decay in running.decays:
        means = compute_expected([state | {"product": state[up] @ state[down]} for state in history], decay)
        expected = (means[up] @ means[down] - means["product"]).norm() / means["product"].norm()
        expected, result = float(expected), running.average(decay=decay)
        assert get_note_kinds(result) == ["adapter"] and result.plan.notes[0].is_warning == (expected > 0.05)
        assert float(re.search(r"([\d.]+)%", result.plan.notes[0])[1]) / 100 == pytest.approx(
            expected, rel=0.3
        )


def test_keeper_stores_the_adapter_config():
    def make_adapter(**settings):
        return peft.get_peft_model(make_model("Llama"), make_lora_config(**settings))

    model, running, keeper = make_adapter(lora_alpha=16), RunningAverage(), Keeper("store")
    running.update(model)
    keeper.add(model, step=1, ema=running)
    other = make_adapter(lora_alpha=4)
    for options in ({"model": other}, {"ema": other}):
        with pytest.raises(MismatchError) as caught:
            keeper.restore(**options)
        assert caught.value.code == "scale_mismatch"
    assert_load_raises(other, "store", "scale_mismatch")
    assert keeper.restore(make_adapter(lora_alpha=16)).step == 1
