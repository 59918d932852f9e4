"""Trains with FSDP2 on three gloo ranks, and resumes on two. Every rank asserts its own results."""

import datetime
import os
import sys
import traceback
from pathlib import Path

import peft
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from averager import FormatError, MismatchError, NumericError, OutputError, RunningAverage, average
from averager.backends.torch import load_average, to_state_dict
from tests.errors import get_note_kinds, raises
from tests.training.reference import assert_close_to, compute_expected

DECAYS = [0.5, "power:0.1"]


def make_model():
    """No first dimension is divisible by three, and the last layer leaves some ranks an empty shard."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    return model


def shard_model(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gather_state(model):
    return {name: tensor.full_tensor().clone() for name, tensor in model.state_dict().items()}


def train(model, averages, step_count):
    optimizer, history = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(step_count):
        optimizer.zero_grad()
        model(torch.randn(5, 8)).square().mean().backward()
        optimizer.step()
        with torch.profiler.profile() as profile:
            for running in averages:
                running.update(model)
        assert not [event.name for event in profile.events() if "c10d" in event.name]
        history.append(gather_state(model))
    return history


def check_swap(model, running):
    before, inputs, whole = gather_state(model), torch.ones(2, 8), make_model()
    whole.load_state_dict(to_state_dict(running.average()))
    with torch.no_grad():
        raw = model(inputs)  # leaves the root's parameters gathered
        with running.swap_weights(model):
            assert torch.equal(model(inputs), whole(inputs))
        assert torch.equal(model(inputs), raw)
    torch.testing.assert_close(gather_state(model), before, rtol=0, atol=0)


def count_read_bytes():
    return int(Path("/proc/self/io").read_text().split()[1])


def save_inputs():
    template = make_model().state_dict()
    for index in range(2):
        state = {name: torch.randn_like(tensor) for name, tensor in template.items()}
        torch.save(state | {"2.weight": state["1.weight"]}, f"small{index}.pt")
        safetensors.torch.save_file({"weight": torch.randn(1000, 1000)}, f"large{index}.safetensors")
    torch.save(state | {"2.weight": state["1.weight"], "3.bias": torch.full((1,), torch.nan)}, "nan.pt")
    make_adapter(1).save_pretrained("adapter")
    make_mixtral(1).save_pretrained("mixtral")


def make_adapter(seed):
    torch.manual_seed(seed)
    return peft.get_peft_model(
        nn.Sequential(nn.Linear(8, 7)), peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    )


def make_mixtral(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=16, num_hidden_layers=1, num_local_experts=2, **sizes)
    )


def check_load_average():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model, inputs = shard_model(make_model().bfloat16()), ["small0.pt", "small1.pt"]
    expected = {name: tensor.bfloat16() for name, tensor in to_state_dict(average(inputs)).items()}
    with torch.no_grad():
        model(torch.ones(1, 8).bfloat16())
    for source in (inputs, average(inputs)):
        load_average(model, source)
        torch.testing.assert_close(gather_state(model), expected, rtol=0, atol=0)
    try:
        load_average(model, ["small0.pt", "nan.pt"])  # only the first rank reads the NaN
    except NumericError:
        torch.testing.assert_close(gather_state(model), expected, rtol=0, atol=0)
    else:
        raise AssertionError("NaN was loaded")

    model, inputs = (
        fully_shard(nn.Linear(1000, 1000, bias=False), mesh=mesh),
        ["large0.safetensors", "large1.safetensors"],
    )
    load_average(model, inputs[:1])  # the first call also reads Python modules
    expected, before = to_state_dict(average(inputs)), count_read_bytes()
    load_average(model, inputs)
    read_bytes = count_read_bytes() - before
    assert read_bytes < 1.2 * 8e6 / dist.get_world_size(), read_bytes
    torch.testing.assert_close(gather_state(model), expected, rtol=0, atol=0)

    for make_library_model, path, pattern in (
        (make_adapter, "adapter", "lora_"),
        (make_mixtral, "mixtral", ""),
    ):
        model = fully_shard(make_library_model(0), mesh=mesh)
        load_average(model, path)
        expected, actual = make_library_model(1).state_dict(), gather_state(model)
        assert all(torch.equal(actual[name], expected[name]) for name in expected if pattern in name)
        running = RunningAverage(device="model")
        running.update(model)
        result = running.average(output=f"{path}-average", like=path)
        assert ("adapter" in get_note_kinds(result)) == bool(pattern)
        assert {n: a.tolist() for n, a in result.items()} == {n: a.tolist() for n, a in average(path).items()}


def run_first_job(rank):
    check_load_average()
    model, running = shard_model(make_model()), RunningAverage(decay=DECAYS, device="model")
    history = train(model, [running], 3)
    check_swap(model, running)
    history += train(model, [running], 1)
    for decay in DECAYS:
        assert_close_to(running, compute_expected(history, decay), decay)
    written = running.average(output="ema.safetensors")
    assert {n: a.tolist() for n, a in written.items()} == {
        n: a.tolist() for n, a in running.average().items()
    }
    try:
        running.average(output="ema.safetensors")
    except OutputError as error:
        assert error.code == "output_exists"
    else:
        raise AssertionError("an existing output was replaced")

    dcp.save({"model": model.state_dict(), "ema": running}, checkpoint_id="checkpoint")
    torch.save(running.state_dict(), f"rank{rank}.pt")
    whole = running.state_dict(gather=True)
    if rank == 0:
        torch.save({"ema": whole, "history": history}, "whole.pt")
    resumed = RunningAverage(decay=DECAYS, device="model")
    resumed.load_state_dict(torch.load(f"rank{rank}.pt"))
    history += train(model, [resumed], 1)
    assert_close_to(resumed, compute_expected(history, 0.5))

    if rank == 1:
        model[1].weight.data.to_local()[0, 0] = torch.nan
    resumed.update(model)
    with raises(NumericError, "nonfinite_value", tensor="1.weight"):
        resumed.average()


def run_second_job(rank):
    model, saved = shard_model(make_model()), torch.load("whole.pt")
    from_checkpoint, from_whole, from_shard = (RunningAverage(decay=DECAYS, device="model") for _ in range(3))
    from_checkpoint.attach(model)
    dcp.load({"model": model.state_dict(), "ema": from_checkpoint}, checkpoint_id="checkpoint")
    from_whole.load_state_dict(saved["ema"])
    from_shard.load_state_dict(torch.load(f"rank{rank}.pt"))
    with raises(MismatchError, "sharding_mismatch"):
        from_shard.update(model)
    history = saved["history"] + train(model, [from_checkpoint, from_whole], 2)
    for running in (from_checkpoint, from_whole):
        assert running.is_sharded and running.average().plan.copied == ["0.bias"]
        for decay in DECAYS:
            assert_close_to(running, compute_expected(history, decay), decay)
    flattened = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    with raises(FormatError, "unsupported_sharding", strategy="FSDP1"):
        RunningAverage(device="model").update(flattened)


def run_ranks(job, rank_count):
    """Forks, so that torch is imported once."""
    process_ids = []
    for rank in range(rank_count):
        if process_id := os.fork():
            process_ids.append(process_id)
            continue
        # Recreates the thread pool after the fork. Otherwise the threads of gloo race to, and one aborts.
        torch.set_num_threads(1)
        try:
            store = Path(f"{job.__name__}.store").absolute().as_uri()
            timeout = datetime.timedelta(seconds=100)
            dist.init_process_group("gloo", store, timeout, rank_count, rank)
            job(rank)
            dist.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    statuses = [os.waitpid(process_id, 0)[1] for process_id in process_ids]
    if any(statuses):
        sys.exit(f"{job.__name__} failed")


if __name__ == "__main__":
    torch.set_num_threads(1)
    save_inputs()
    run_ranks(run_first_job, 3)
    run_ranks(run_second_job, 2)
