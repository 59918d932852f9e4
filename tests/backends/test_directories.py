"""Model directories, as transformers and diffusers save and load them."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from averager import FormatError, OutputError, average, plan
from averager.backends.directories import settings
from averager.formats import registry
from averager.storage.places import Place
from tests import oracle
from tests.backends.checks import assert_config_mismatch
from tests.errors import expect_error, get_skip_kinds, raises
from tests.frameworks import load_state_dict, make_layer, save_state_dict
from tests.helpers import RUNS, get_used_paths


def make_language_model(seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def shift_parameters(model, amount):
    for parameter in model.parameters():
        parameter.data += amount / 1000
    return model


def save_bin_shards(model, directory):
    model.config.save_pretrained(directory)
    state = model.state_dict()
    weight_map = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for shard in set(weight_map.values()):
        save_state_dict(
            {name: state[name] for name in state if weight_map[name] == shard}, f"{directory}/{shard}"
        )
    Path(directory, "pytorch_model.bin.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": weight_map})
    )


SAVERS = {
    "single": lambda model, directory: model.save_pretrained(directory),
    "small shards": lambda model, directory: model.save_pretrained(directory, max_shard_size="8KB"),
    "large shards": lambda model, directory: model.save_pretrained(directory, max_shard_size="20KB"),
    "bin": lambda model, directory: (
        model.config.save_pretrained(directory),
        save_state_dict(model.state_dict(), f"{directory}/pytorch_model.bin"),
    ),
    "bin shards": save_bin_shards,
}


@pytest.mark.parametrize(
    "layouts",
    [
        ("single", "small shards"),
        ("small shards", "large shards"),
        ("large shards", "single"),
        ("bin", "bin shards"),
        ("bin shards", "bin"),
        ("bin", "single"),
        ("small shards", "bin"),
    ],
    ids=" and ".join,
)
def test_transformers_loads_mean_of_any_two_layouts(layouts):
    models = [make_language_model(seed) for seed in (0, 1)]
    for name, model, layout in zip("ab", models, layouts, strict=True):
        SAVERS[layout](model, name)
    average(["a", "b"], output="mean")
    actual = transformers.GPT2LMHeadModel.from_pretrained("mean").state_dict()
    oracle.assert_identical(actual, oracle.compute_mean_state([model.state_dict() for model in models]))


def test_new_dtype_is_written_to_config():
    average(RUNS / "hf_trainer", last=2, dtype="bfloat16", output="mean")
    assert transformers.AutoModelForCausalLM.from_pretrained("mean").dtype == torch.bfloat16


def test_directory_inputs_convert_to_flat_file():
    result = average(RUNS / "dcp", last=2, output="mean.pt")
    assert sorted(load_state_dict("mean.pt")) == sorted(result) and "up.weight" in result


@pytest.mark.parametrize("shard", ["../secret.safetensors", "{}/secret.safetensors"])
def test_shard_outside_directory_raises(shard, tmp_path):
    save_state_dict(make_layer(1), "secret.safetensors")
    os.mkdir("a")
    weight_map = dict.fromkeys(make_layer(1), shard.format(tmp_path))
    Path("a/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with raises(FormatError, "missing_shard"):
        average(["a", "a"])


def test_checkpoint_without_shard_index_is_skipped():
    for n in (1, 2, 3):
        SAVERS["small shards"](shift_parameters(make_language_model(0), n), f"run/checkpoint-{n}")
    os.remove("run/checkpoint-3/model.safetensors.index.json")
    result = plan("run", last=2)
    assert get_used_paths(result) == ["checkpoint-1", "checkpoint-2"]
    assert get_skip_kinds(result) == {"checkpoint-3": "incomplete"}


def test_overwrite_keeps_directory_with_user_files():
    average(RUNS / "hf_trainer", last=2, output="mean")
    Path("mean/results.txt").write_text("mine")
    with pytest.raises(OutputError):
        average(RUNS / "hf_trainer", last=2, output="mean", overwrite=True)


def write_model_directory(path, value, files=(), **config):
    """`files` gives text, JSON or weights by path."""
    save_state_dict(make_layer(value), f"{path}/model.safetensors")
    for name, content in ({"config.json": {"model_type": "llama"} | config} | dict(files)).items():
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str) or name.endswith(".json"):
            Path(path, name).write_text(content if isinstance(content, str) else json.dumps(content))
        else:
            save_state_dict(content, Path(path, name))
    return str(path)


@pytest.mark.parametrize(
    "name",
    [
        "value_head.th",
        "value_head",
        "head.v2",
        "sampler.pt",
        "rng_proj.bin",
        "2_Dense/model.safetensors",
        "query_1_Dense/pytorch_model.bin",
        "task2/adapter_model.safetensors",
        "routers/0/gate.pt",
        "expert_1/model.safetensors",
        "dialogs/adapter_model.safetensors",
        "final/adapter_model.safetensors",
    ],
)
def test_weights_anywhere_in_directory_are_averaged(name):
    for step in (1, 2):  # the backbone is frozen
        write_model_directory(
            f"run/checkpoint-{step}",
            7,
            {name: make_layer(step), "notes": "PK is no zip", "counter.ckpt": "3"},
        )
    assert get_used_paths(average("run", output="mean").plan) == ["checkpoint-1", "checkpoint-2"]
    oracle.assert_identical(load_state_dict(f"mean/{name}"), make_layer(1.5))
    assert Path("mean/notes").read_text() == "PK is no zip"


@pytest.mark.parametrize("subdirectory", ["checkpoint-9", "best", "gpt-2000", "checkpoints", "onnx"])
def test_nested_checkpoints_are_omitted(subdirectory):
    for name in "ab":
        write_model_directory(name, 1)
    write_model_directory(f"b/{subdirectory}", 5)
    document = registry.load_document(Place.from_path("b"))
    assert set(document.tree) == {"model.safetensors", "config.json"}
    assert document.omitted == [f"{subdirectory}/"]


@pytest.mark.parametrize("name", ["unet_{}00", "transformer_epoch{}", "{}_Baseline"])
def test_run_with_component_like_names_is_not_one_checkpoint(name):
    for step in (1, 2):
        write_model_directory(f"run/{name.format(step)}", step)
    assert registry.detect_format(Place.from_path("run")) is None


def test_dataset_shards_are_copied():
    write_model_directory("a", 1, {"index/data-00000-of-00001.arrow": "rows"})
    assert Path(average(["a"], output="mean").output, "index/data-00000-of-00001.arrow").read_text() == "rows"


def test_torchscript_export_is_dropped():
    write_model_directory("a", 1)
    shutil.copy(RUNS.parent / "samples/linear.torchscript", "a/model.torchscript")
    assert average(["a"], output="mean").plan.dropped == ["model.torchscript"]


@pytest.mark.parametrize("shards", ["8KB", "1GB"])
def test_loader_line_loads_variant(shards):
    models = [shift_parameters(make_language_model(0), step) for step in (1, 2)]
    for step, model in enumerate(models):
        model.save_pretrained(f"run/checkpoint-{step}", variant="fp16", max_shard_size=shards)
    actual = eval(average("run", output="mean").loader).state_dict()
    oracle.assert_identical(actual, oracle.compute_mean_state([model.state_dict() for model in models]))


def test_loader_line_loads_pipeline_and_component():
    import diffusers

    for step in (1, 3):
        unet = diffusers.UNet2DModel(
            block_out_channels=[4],
            down_block_types=["DownBlock2D"],
            up_block_types=["UpBlock2D"],
            norm_num_groups=2,
        )
        for parameter in unet.parameters():
            parameter.data.fill_(step)
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
        pipeline.save_pretrained(f"whole/step-{step}", variant="fp16", max_shard_size="4KB")
        unet.save_pretrained(f"part/step-{step}/unet")
    actual = [eval(average("whole", output="a").loader).unet, eval(average("part", output="b").loader)]
    assert all((parameter == 2).all() for unet in actual for parameter in unet.parameters())


@pytest.mark.parametrize(
    "files, line",
    [
        ({"modules.json": []}, "sentence_transformers.SentenceTransformer('mean')"),
        (
            {"config.json": {"model_type": "bert", "architectures": ["BertModel"], "paddlenlp_version": "3"}},
            "paddlenlp.transformers.BertModel.from_pretrained('mean')",
        ),
        ({"config.json": {"model_type": "bert", "architectures": ["BertForMyTask"]}}, ""),
        ({"config.json": {"model_type": "new", "architectures": ["NewModel"], "auto_map": {}}}, ""),
        ({"config.json": {"model_type": "bert", "architectures": ["bert; import os; Model"]}}, ""),
        ({"config.json": {"model_type": "bert"}}, ""),
    ],
)
def test_loader_line_is_valid_or_empty(files, line):
    assert average([write_model_directory("a", 1, files)], output="mean").loader == line


@pytest.mark.parametrize(
    "name, first, second, key",
    [
        ("config.json", {"id2label": {"0": "neg"}}, {"id2label": {"0": "pos"}}, "id2label.0"),
        ("unet/config.json", {"time_step_min": 1}, {"time_step_min": 2}, "time_step_min"),
        ("preprocessor_config.json", {"image_mean": [0.5]}, {"image_mean": [0.4]}, "image_mean"),
        ("tokenizer_config.json", {"do_lower_case": True}, {"do_lower_case": False}, "do_lower_case"),
        ("modules.json", [{"type": "st.Pooling"}], [{"type": "st.Normalize"}], "modules"),
        ("config.toml", "[model]\nscale = 1", "[model]\nscale = 2", "model.scale"),
    ],
)
def test_different_config_files_raise(name, first, second, key):
    assert_config_mismatch(
        [write_model_directory("a", 1, {name: first}), write_model_directory("b", 2, {name: second})], key
    )


@pytest.mark.parametrize(
    "name, first, second",
    [
        ("config.json", {"use_cache": True, "_name_or_path": "x"}, {"use_cache": False}),
        ("generation_config.json", {"temperature": 1}, {"temperature": 2}),
        ("tokenizer_config.json", {"padding_side": "left"}, {"padding_side": "right", "legacy": True}),
        ("modules.json", [{"type": "st.models.Pooling"}], [{"type": "st.modules.Pooling"}]),
        ("predictions.json", {"answer": 1}, {"answer": 2}),
        ("config.yaml", "identical: [", "identical: ["),
    ],
)
def test_harmless_config_differences_are_accepted(name, first, second):
    assert (
        average(
            [write_model_directory("a", 1, {name: first}), write_model_directory("b", 2, {name: second})]
        )["fc.bias"][0]
        == 1.5
    )


@pytest.mark.parametrize("name", ["config.yaml", "config.toml"])
def test_unreadable_config_raises(name):
    sources = [
        write_model_directory("a", 1, {name: "{["}),
        write_model_directory("b", 2, {name: "" if "toml" in name else "{}"}),
    ]
    expect_error(FormatError, "unreadable_config", plan, sources, details={"path": f"a/{name}"})


def make_tokenizer_files(tokens, added=(), truncation=None, pretty=True):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({t: n for n, t in enumerate(tokens)}, tokens[0])
    )
    tokenizer.add_special_tokens(list(added))
    if truncation:
        tokenizer.enable_truncation(truncation)
    return {"tokenizer.json": tokenizer.to_str(pretty)}


@pytest.mark.parametrize(
    "first, second",
    [
        (make_tokenizer_files("abc"), make_tokenizer_files("acb")),
        (make_tokenizer_files("a", ["<user>", "<tool>"]), make_tokenizer_files("a", ["<tool>", "<user>"])),
        ({"vocab.txt": "a\nb\n"}, {"vocab.txt": "b\na\n"}),
        ({"tokenizer.model": "ab"}, {"tokenizer.model": "ba"}),
    ],
)
def test_different_vocabularies_raise(first, second):
    assert_config_mismatch(
        [write_model_directory("a", 1, first), write_model_directory("b", 2, second)], next(iter(first))
    )


def test_tokenizer_is_parsed_once_per_distinct_content(monkeypatch):
    sources = [
        write_model_directory("a", 1, make_tokenizer_files("abc")),
        write_model_directory("b", 2, make_tokenizer_files("abc", truncation=8)),
    ]
    parsed_files, read_vocabulary = [], settings._read_without_merges
    monkeypatch.setattr(
        settings, "_read_without_merges", lambda file: parsed_files.append(file) or read_vocabulary(file)
    )
    assert len(plan(sources).used) == 2 and not parsed_files
    assert (
        len(plan([*sources, write_model_directory("c", 3, make_tokenizer_files("abc", pretty=False))]).used)
        == 3
    )
    assert len(parsed_files) == 2


def test_stored_call_in_sidecar_raises():
    write_model_directory("a", 1, {"hooks.pt": {"hook": functools.partial(os.mkdir, "marker")}})
    expect_error(OutputError, "stored_call", average, ["a"], output="mean", details={"path": "a/hooks.pt"})


def test_speechbrain_record_keeps_time_and_drops_scores():
    for n in (1, 3):
        Path(f"CKPT+{n}").mkdir()
        torch.save({"w": torch.full([2], n / 1)}, f"CKPT+{n}/model.ckpt")
        Path(f"CKPT+{n}/CKPT.yaml").write_text(
            f"WER: {n}.5\nend-of-epoch: true\nepoch: {n}\nunixtime: {n}.25\n"
        )
    result = average(["CKPT+1", "CKPT+3"], output="mean")
    assert Path("mean/CKPT.yaml").read_text() == "end-of-epoch: true\nepoch: 3\nunixtime: 3.25\n"
    assert "CKPT.yaml/WER" in result.plan.dropped
    assert torch.load("mean/model.ckpt")["w"].tolist() == [2, 2]
