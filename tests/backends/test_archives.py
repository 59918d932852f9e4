"""Archives of torch files, as Stable-Baselines3 and NeMo write them."""

import io
import json
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from averager import average
from tests import fuzz, fuzz_archives
from tests.backends.checks import assert_config_mismatch
from tests.helpers import RUNS, get_used_paths

REAL_RUNS = RUNS.with_name("real-runs")


def load_torch_bytes(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def save_agent(path, step, **settings):
    """Write the members of a SAC agent, whose entropy coefficient is trained too."""
    states = {
        "pytorch_variables.pth": {"log_ent_coef": torch.full([1], step / 1)},
        "policy.pth": {"actor.mu.weight": torch.full([2, 2], step / 1)},
        "actor.optimizer.pth": {"state": {0: {"exp_avg": torch.full([2, 2], step / 1)}}, "param_groups": []},
    }
    Path(path).parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", json.dumps({"num_timesteps": step, "policy_kwargs": settings}))
        for name, state in states.items():
            with archive.open(name, "w", force_zip64=True) as stream:
                torch.save(state, stream)
    return path


def test_agents_are_ordered_by_step_and_keep_optimizers():
    for name, step in {"a": 300, "b": 100, "c": 200}.items():
        save_agent(f"run/{name}.zip", step)
    assert get_used_paths(average("run", last=2, output="mean.zip")) == ["c.zip", "a.zip"]
    archive = zipfile.ZipFile("mean.zip")  # reading checks each member's CRC, which covers the inner ones
    assert sorted(archive.namelist()) == sorted(zipfile.ZipFile("run/a.zip").namelist())
    assert load_torch_bytes(archive.read("policy.pth"))["actor.mu.weight"].unique() == 250
    assert load_torch_bytes(archive.read("pytorch_variables.pth"))["log_ent_coef"] == 250
    assert load_torch_bytes(archive.read("actor.optimizer.pth"))["state"][0]["exp_avg"].unique() == 300
    assert zipfile.ZipFile(archive.open("policy.pth")).testzip() is None


def test_replay_buffers_are_not_selected():
    for step in (10, 20, 30):
        save_agent(f"run/rl_model_{step}_steps.zip", step)
        for kind in ("replay_buffer", "vecnormalize"):
            seen = {"observations": torch.full([4, 2], step / 1).numpy()}
            Path(f"run/rl_model_{kind}_{step}_steps.pkl").write_bytes(pickle.dumps(seen))
    assert get_used_paths(average("run", last=2)) == ["rl_model_20_steps.zip", "rl_model_30_steps.zip"]


def test_content_distinguishes_agent_from_torch_file():
    torch.save({"w": torch.ones(2)}, "torch.zip")
    assert list(average("torch.zip")) == ["w"]
    assert "actor.mu.weight" in average(save_agent("agent.pth", 1))


def test_agents_with_different_activations_raise():
    agents = [save_agent(f"{n}.zip", n, activation_fn=name) for n, name in enumerate(["ReLU", "Tanh"], 1)]
    assert_config_mismatch(agents, "policy_kwargs.activation_fn")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_like_writes_nemo_file_from_run(mode):
    run = Path(shutil.copytree(REAL_RUNS / "nemo_expmanager", "run"))
    with tarfile.open(run / "checkpoints/toy.nemo") as source, tarfile.open("template.nemo", mode) as target:
        for member in source:
            target.addfile(member, source.extractfile(member))
        config = source.extractfile("./model_config.yaml").read()
    result = average(run, best=3, like="template.nemo", output="mean.nemo")
    states = [load_torch_bytes((run / path).read_bytes())["state_dict"] for path in get_used_paths(result)]
    with tarfile.open("mean.nemo", "r:") as archive:
        assert archive.extractfile("./model_config.yaml").read() == config
        weights = load_torch_bytes(archive.extractfile("./model_weights.ckpt").read())
    assert len(states) == 3 and list(weights) == list(states[0])
    mean = torch.stack([state["net.0.weight"].double() for state in states]).mean(0)
    assert torch.equal(weights["net.0.weight"], mean.float())


@pytest.mark.parametrize("target", fuzz_archives.TARGETS)
def test_corrupt_input_gives_result_or_averager_error(target):
    seeds = fuzz_archives.load_seeds(target)
    assert all(fuzz_archives.try_input(target, data) for data in seeds)
    outcomes = [fuzz_archives.try_input(target, data) for data in fuzz.mutate_seeds(seeds, 40, 0)]
    assert False in outcomes
