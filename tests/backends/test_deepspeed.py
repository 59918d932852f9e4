"""Real DeepSpeed checkpoints, against the results of its own converter. data/zero/make.py made both."""

import io
import itertools
import json
import os
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from averager import FormatError, OutputError, average, plan
from averager.engine import job
from averager.formats import registry
from averager.storage.places import Place
from averager.tensors.geometry import split_into_boxes
from tests import oracle
from tests.errors import expect_error, raises
from tests.helpers import RUNS, run_python

ZERO = RUNS.parent / "zero"
CONVERTED = ["stage1", "stage2_bf16", "stage2_aligned", "stage3", "stage3_bf16"]


def load_expected(name):
    state = torch.load(ZERO / "answers" / f"{name}.pt")
    if name == "stage1":  # in this stage the converter loses the frozen layer, which all saves share
        state |= {key: tensor for key, tensor in load_expected("stage3").items() if key.startswith("frozen")}
    return state


def copy_checkpoint(name, to="save"):
    """Return the tag directory."""
    shutil.copytree(ZERO / name, to)
    return Path(to, Path(to, "latest").read_text())


def update_model_file(tag, **changes):
    path = min(tag.glob("*model_states.pt"))
    torch.save(torch.load(path, weights_only=False) | changes, path)


@pytest.mark.parametrize("name", ["stage0", *CONVERTED])
def test_single_checkpoint_matches_converter(name):
    result = average([ZERO / name], output="mean")
    actual = torch.load("mean")
    assert actual.keys() == load_expected(name).keys() and result.plan.timeline[0].step
    oracle.assert_identical({key: actual[key] for key in load_expected(name)}, load_expected(name))
    assert actual["head.weight"].data_ptr() == actual["embed.weight"].data_ptr()


def test_bf16_optimizer_masters_round_to_model_weights():
    """The converter rejects these files, as they name no stage."""
    actual = torch.load(average([ZERO / "stage1_bf16"], output="mean.pt").output)
    assert actual["up.weight"].dtype == torch.float32
    assert all(
        torch.equal(actual[key].to(kept.dtype), kept) for key, kept in load_expected("stage1_bf16").items()
    )


@pytest.mark.parametrize("names", [("stage1", "stage3"), ("stage2_bf16", "stage2_aligned", "stage3_bf16")])
@pytest.mark.parametrize("buffer_bytes", [64, 1 << 24])
def test_stages_and_rank_counts_may_differ(names, buffer_bytes, monkeypatch):
    monkeypatch.setattr(job, "BUFFER_BYTES", buffer_bytes)
    average([ZERO / name for name in names], output="mean.safetensors")
    expected = oracle.compute_mean_state([load_expected(name) for name in names])
    oracle.assert_identical({key: load_file("mean.safetensors")[key] for key in expected}, expected)


@pytest.mark.parametrize("name", CONVERTED)
def test_any_box_of_parameter_is_read(name):
    tensor = pickle.loads(
        pickle.dumps(registry.load_document(Place.from_path(str(ZERO / name))).tree["module"]["embed.weight"])
    )
    for limit, strides in itertools.product((1, 4, 9), ((5, 1), (1, 7))):
        for box in split_into_boxes(tensor.shape, limit, {strides: 1}):
            assert np.array_equal(tensor.read_array(box), load_expected(name)["embed.weight"].numpy()[box])


def test_run_of_tags_is_ranked_by_client_state():
    for name in ("stage1", "stage3"):
        shutil.copytree(ZERO / name, "run", dirs_exist_ok=True)
    assert [(row.path, row.step) for row in plan("run").used] == [("global_step2", 2), ("global_step6", 6)]
    assert [row.path for row in plan("run", best=1).used] == ["global_step6"]


def test_trainer_output_loads_with_from_pretrained():
    run = RUNS.parent / "real-runs/hf_zero3"
    result = average(run, best=3, output="mean")
    model, report = transformers.AutoModelForCausalLM.from_pretrained("mean", output_loading_info=True)
    assert not any(report.values()) and model.dtype == torch.float32
    assert model.model.embed_tokens.weight.double().sum().item() == pytest.approx(
        -0.3725048540897357, abs=1e-6
    )
    assert not [name for name in os.listdir("mean") if name.startswith(("global_step", "latest", "zero_to"))]
    assert "global_step12/" in result.plan.dropped


def test_new_dtype_is_written_to_config():
    average(RUNS.parent / "real-runs/hf_zero3", dtype="float16", output="mean")
    assert json.loads(Path("mean/config.json").read_text())["dtype"] == "float16"


def copy_into_trainer_directory(name, directory, **files):
    tag = copy_checkpoint(name, directory)
    for file, content in ({"trainer_state": {"global_step": 1}} | files).items():
        Path(directory, f"{file}.json").write_text(json.dumps(content))
    return tag


def test_gathered_weights_take_precedence_over_partitions():
    for value in (1.0, 2.0):
        copy_into_trainer_directory("stage3", f"m{value}")
        save_file({"fc.weight": torch.full((2,), value)}, f"m{value}/model.safetensors")
    average(["m1.0", "m2.0"], output="mean")
    assert load_file("mean/model.safetensors")["fc.weight"].tolist() == [1.5, 1.5]
    expect_error(OutputError, "cannot_resume", average, ["m1.0", "m2.0"], output="again", keep="all")


def test_keep_all_raises():
    expect_error(OutputError, "cannot_resume", average, [ZERO / "stage1"], output="mean", keep="all")


def test_lightning_directory_becomes_checkpoint_file():
    tag = copy_checkpoint("stage3", "last.ckpt")
    update_model_file(tag, **{"pytorch-lightning_version": "2.6.6", "hyper_parameters": {"width": 5}})
    tag.rename("last.ckpt/checkpoint")
    actual = torch.load(average(["last.ckpt"], output="mean.ckpt").output)
    assert actual["hyper_parameters"] == {"width": 5}
    assert torch.equal(actual["state_dict"]["up.weight"], load_expected("stage3")["up.weight"])


def test_weights_in_client_state_are_averaged():
    for value, name in enumerate(("stage1", "stage3")):
        update_model_file(copy_checkpoint(name, name), head={"out.weight": torch.full((2,), float(value))})
    actual = torch.load(average(["stage1", "stage3"], output="mean").output)
    assert actual["head"]["out.weight"].tolist() == [0.5, 0.5] and "up.weight" in actual["module"]


def test_missing_optimizer_files_are_needed_only_in_stage_3():
    for name in ("stage2_bf16", "stage3"):
        for path in copy_checkpoint(name, name).glob("*optim_states.pt"):
            path.unlink()
    actual = torch.load(average(["stage2_bf16"], output="mean").output)
    assert torch.equal(actual["up.weight"], load_expected("stage2_bf16")["up.weight"].bfloat16())
    with raises(FormatError, "missing_rank"):
        plan(["stage3"])


@pytest.mark.parametrize(
    "name, kind", [("stage2_bf16", "optim"), ("stage3_bf16", "optim"), ("stage3_bf16", "model")]
)
@pytest.mark.parametrize("rank", [0, 2])
def test_missing_rank_raises(name, kind, rank):
    next(copy_checkpoint(name).glob(f"*pp_rank_{rank}_*{kind}_states.pt")).unlink()
    with raises(FormatError, "missing_rank", missing=[f"the {kind}_states file of rank {rank}"]):
        plan(["save"])


@pytest.mark.parametrize(
    "file, kind",
    [
        ("mp_rank_01_model_states.pt", "tensor or pipeline"),
        ("layer_03-model_00-model_states.pt", "pipeline"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert"),
    ],
)
def test_model_parallel_files_raise(file, kind):
    (copy_checkpoint("stage1") / file).touch()
    with raises(FormatError, "unsupported_layout", layout=kind):
        plan(["save"])


def test_tensor_parallel_metadata_raises():
    update_model_file(
        copy_checkpoint("stage1"), checkpoint_parallel_dimensions={"pp_degree": 1, "tp_degree": 2}
    )
    with raises(FormatError, "unsupported_layout", layout="tensor"):
        plan(["save"])


def test_leftover_rank_file_raises():
    tag = copy_checkpoint("stage1")
    shutil.copy(
        tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt", tag / "zero_pp_rank_2_mp_rank_00_optim_states.pt"
    )
    with raises(FormatError, "mixed_rank_files"):
        plan(["save"])


def test_single_rank_file_raises():
    with pytest.raises(FormatError):
        plan([min(copy_checkpoint("stage3").glob("*model_states.pt"))])


@pytest.mark.parametrize("name, step", [("stage1", 2), ("stage1_bf16", 3), ("stage3", 6)])
@pytest.mark.parametrize("changed_key", ["step", "lr"])
def test_optimizer_files_of_different_steps_raise(name, step, changed_key):
    """The bytes are edited, since only DeepSpeed can unpickle the file."""
    layout, value = ("<f", step) if changed_key == "step" else (">d", 0.02)
    path = next(copy_checkpoint(name).glob("*pp_rank_1_*optim_states.pt"))
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as original, zipfile.ZipFile(path, "w") as changed:
        for member in original.namelist():
            content = original.read(member)
            changed.writestr(member, content.replace(struct.pack(layout, value), struct.pack(layout, 9)))
    with raises(FormatError, "mixed_rank_files"):
        plan(["save"])


@pytest.mark.parametrize(
    "name, changes",
    [
        ("stage1", {"global_steps": 1}),
        ("stage3", {"global_steps": 99}),
        ("stage3", {"global_steps": 99, "frozen_param_shapes": None}),
    ],
)
def test_model_file_of_another_step_raises(name, changes):
    update_model_file(copy_checkpoint(name), **changes)
    with raises(FormatError, "mixed_rank_files"):
        plan(["save"])


def test_placeholder_weights_are_replaced_by_master_weights():
    copy_into_trainer_directory("stage3", "save")
    torch.save({"up.weight": torch.empty(0), "up.bias": torch.ones(3)}, "save/pytorch_model.bin")
    result = average(["save"], output="mean")
    assert torch.equal(load_file("mean/model.safetensors")["up.weight"], load_expected("stage3")["up.weight"])
    assert {"pytorch_model.bin", "latest"} <= set(result.plan.dropped)


def save_as_stage_3(model, directory, rank_count=2, written_ranks=2):
    """Partition the parameters as the stage 3 checkpoints in data/zero do."""

    def get_share(parameter, rank):
        share_size = -(-parameter.numel() // rank_count)
        padded = torch.cat([parameter.detach().flatten(), torch.zeros(share_size * rank_count)])
        return padded[rank * share_size : (rank + 1) * share_size].clone()

    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    frozen = {name: parameter for name, parameter in model.named_parameters() if name not in trained}
    Path(directory, "global_step1").mkdir(parents=True)
    Path(directory, "latest").write_text("global_step1")
    for rank in range(written_ranks):
        model_state = {
            "module": model.state_dict() | {name: torch.empty(0) for name in trained | frozen},
            "buffer_names": [name for name, _ in model.named_buffers()],
            "param_shapes": [{name: parameter.shape for name, parameter in trained.items()}],
            "frozen_param_shapes": {name: parameter.shape for name, parameter in frozen.items()},
            "frozen_param_fragments": {name: get_share(frozen[name], rank) for name in frozen},
        }
        partition = torch.cat([get_share(parameter, rank) for parameter in trained.values()])
        optimizer = {"partition_count": rank_count, "fp32_flat_groups": [partition]}
        optimizer["optimizer_state_dict"] = {"state": {0: {"step": 1}}}
        prefix = f"{directory}/global_step1/zero_pp_rank_{rank}_mp_rank_00"
        torch.save(model_state, f"{prefix}_model_states.pt")
        torch.save({"optimizer_state_dict": optimizer}, f"{prefix}_optim_states.pt")


def save_ungathered_adapter(config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    base_config = transformers.LlamaConfig(**sizes, vocab_size=9, attention_bias=True)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(base_config), config)
    for parameter in model.parameters():
        parameter.data.normal_()
    save_as_stage_3(model, "save")
    model.peft_config["default"].save_pretrained("save")
    save_file({}, "save/adapter_model.safetensors")
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules=["q_proj"], bias="all"),
        peft.LoraConfig(r=2, target_modules=["q_proj"], bias="lora_only", modules_to_save=["lm_head"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True),
        peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[1]),
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    ],
)
def test_ungathered_adapter_matches_what_peft_saves(config):
    expected = peft.get_peft_model_state_dict(save_ungathered_adapter(config))
    actual = registry.load_document(Place.from_path("save")).tree["adapter_model.safetensors"]
    assert actual.keys() == expected.keys()
    assert all(np.array_equal(actual[name].to_numpy(), expected[name]) for name in expected)


def test_ungathered_adapter_that_peft_converts_raises():
    save_ungathered_adapter(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with raises(FormatError, "ungathered_weights"):
        plan(["save"])


def test_memory_does_not_grow_with_ranks_times_parameters():
    """Each rank has one element of each of 300 parameters."""
    rank_count, prefix = 400, "global_step1/zero_pp_rank_{}_mp_rank_00"
    model = torch.nn.ParameterList(torch.full([rank_count], float(index)) for index in range(300))
    save_as_stage_3(model, "save", rank_count, written_ranks=1)
    for rank, kind in itertools.product(range(1, rank_count), ["model", "optim"]):
        os.link(*(f"save/{prefix.format(number)}_{kind}_states.pt" for number in (0, rank)))
    code = """import averager, pathlib
get_peak_kb = lambda: int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
averager.plan(["save"])
before = get_peak_kb()
averager.average(["save", "save"], output="mean.safetensors")
print(get_peak_kb() - before)"""
    assert int(run_python(code)) < 30_000
    assert all((tensor == int(name)).all() for name, tensor in load_file("mean.safetensors").items())
