"""Every tensor and file of a generated checkpoint is averaged, or the plan lists it as copied or dropped."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from averager import average, plan
from tests.state_dicts.helpers import load_output, make_adam_state, write_run

MODULE_KEYS = ["head", "sampler", "rng_proj", "scheduler", "scaler", "optimizer_net", "ema", "loss", "val"]
MODULE_KEYS += ["best_path", "callbacks_mlp", "optim", "hyperparams", "mu", "é", "a.b", "c/d"]
LAYER_NAMES = ["fc", "ema", "rng", "sampler", "optimizer", "module.inner", "loss_head", "random", "0", "é"]
LAYER_NAMES += ["mu", "state", "optim.0", "hyperparams"]
TENSOR_KEYS = ["prompt", "feature_map", "log_alpha", "rng_embedding", "class_weight", "reward_bias"]
STEPS = (1, 3, 8)
MEAN_STEP = 4


class CheckpointGenerator:
    """Tensor number n has the constant value 100 n + step, so a value identifies it and how it was merged."""

    def __init__(self, seed, step, *, identifiers_only=False):
        self.random, self.step, self.count, self.trained = random.Random(seed), step, 0, set()
        self.module_keys, self.layer_names = (
            [name for name in names if not identifiers_only or (name.isascii() and name.isidentifier())]
            for names in (MODULE_KEYS, LAYER_NAMES)
        )

    def make_tensor(self, dtype=np.float32, *, trained=False):
        self.count += 1
        if trained:
            self.trained.add(self.count)
        return np.full((2, self.count), 100 * self.count + self.step, dtype)

    def make_state_dict(self):
        layers = self.random.sample(self.layer_names, self.random.randint(1, 3))
        state = {f"{name}.weight": self.make_tensor(trained=True) for name in layers}
        if self.random.random() < 0.5:
            state["bn.num_batches_tracked"] = self.make_tensor(np.int32)
        return state

    def make_module(self):
        if self.random.random() < 0.7:
            return self.make_state_dict()
        layers = self.random.sample(self.layer_names, self.random.randint(1, 3))
        return {name: {"weight": self.make_tensor(trained=True)} for name in layers}

    def make_optimizer(self):
        return make_adam_state() | {"state": {"0": {"exp_avg": self.make_tensor()}}}

    def make_container(self):
        rng = self.random
        tree = {key: self.make_module() for key in rng.sample(self.module_keys, rng.randint(1, 4))}
        tree |= {key: self.make_tensor(trained=True) for key in rng.sample(TENSOR_KEYS, rng.randint(0, 2))}
        if rng.random() < 0.7:
            tree[rng.choice(["model", "state_dict", "net"])] = self.make_module()
        if rng.random() < 0.5:
            tree["experts"] = [self.make_module(), self.make_module()]
        if rng.random() < 0.7:
            tree[rng.choice(["optimizer", "opt", "solver"])] = self.make_optimizer()
        if rng.random() < 0.5:
            tree["rng_state"] = {"numpy": [self.make_tensor(np.int32)]}
        if rng.random() < 0.5:
            tree["order"] = self.make_tensor(np.int32)
        tree = {key: tree[key] for key in rng.sample(list(tree), len(tree))} | {"step": self.step}
        return {"app": tree, "version": 1} if rng.random() < 0.3 else tree

    def make_files(self):
        """Return the contents of a checkpoint directory by path: trees, and bytes for sidecar files."""
        files = {"model_state.pdparams": self.make_module(), "optimizer.pdparams": self.make_optimizer()}
        for key in self.random.sample(self.module_keys, 3):
            path = self.random.choice([f"{key}.pdparams", f"{key}/weights.pdparams", f"{key}.safetensors"])
            files[path] = self.make_state_dict() if path.endswith(".safetensors") else self.make_module()
        sidecars = ["README.md", "table.dat", "all_results.json", ".env", "model.onnx", "logs/train.log"]
        return files | dict.fromkeys(["config.json", *self.random.sample(sidecars, 3)], b"{}")


def iter_leaves(node, key=()):
    if isinstance(node, np.ndarray):
        yield "/".join(map(str, key)), node
    elif isinstance(node, dict | list | tuple):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from iter_leaves(child, (*key, name))


def is_listed(path, entries):
    """An entry includes everything under it. Within a state dict, the plan joins keys with dots."""
    dotted = path.replace("/", ".")
    return any(f"{dotted}.".startswith(entry.rstrip("/").replace("/", ".") + ".") for entry in entries)


def assert_accounted(result, output, generator, newest):
    values = {float(array.flat[0]) for _, array in iter_leaves(output) if array.size}
    for path, array in iter_leaves(newest):
        number = int(array.flat[0]) // 100
        is_mean, is_copy = 100 * number + MEAN_STEP in values, 100 * number + STEPS[-1] in values
        assert is_listed(path, result.plan.copied) == is_copy, path
        assert is_listed(path, result.plan.dropped) == (not is_mean and not is_copy), path
        assert is_mean == (number in generator.trained), path


def load_file(path):
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    return pickle.loads(path.read_bytes()) if path.suffix == ".pdparams" else None


def write_directory(directory, files):
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            safetensors.numpy.save_file(content, path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, 4))
    return directory


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"output": "out.pdparams"},
        {"output": "out.pdparams", "keep": "all"},
        {"output": "out.pdparams", "keep": "weights"},
        {"output": "out.safetensors"},
    ],
)
@pytest.mark.parametrize("seed", range(25))
def test_every_tensor_of_a_container_is_accounted_for(seed, options):
    run = write_run(lambda step: CheckpointGenerator(seed, step).make_container(), STEPS)
    planned, result = plan(run, **options), average(run, **options)
    generator = CheckpointGenerator(seed, STEPS[-1])
    output = load_file(Path(result.output)) if options else dict(result)
    assert_accounted(result, output, generator, generator.make_container())
    if options:
        assert (planned.copied, planned.dropped) == (result.plan.copied, result.plan.dropped)


@pytest.mark.parametrize("seed", range(10))
def test_every_tensor_is_accounted_for_with_like(seed):
    run = write_run(lambda step: CheckpointGenerator(seed, step).make_container(), STEPS)
    result = average(run, like="run/step8.pdparams", output="out.pdparams")
    generator = CheckpointGenerator(seed, STEPS[-1])
    assert_accounted(result, load_output(result), generator, generator.make_container())


@pytest.mark.parametrize(
    "archive, output, options",
    [
        ("", "out", {}),
        ("", "out", {"keep": "all"}),
        ("", "out", {"keep": "weights"}),
        ("", "out", {"like": "checkpoint-8"}),
        ("", "out.safetensors", {}),
        ("zip", "out.zip", {}),
        ("zip", "out.safetensors", {}),
        ("tar", "out.tar", {"keep": "all"}),
    ],
)
@pytest.mark.parametrize("seed", range(8))
def test_every_tensor_and_file_of_a_directory_is_accounted_for(seed, archive, output, options):
    inputs = [write_directory(f"checkpoint-{s}", CheckpointGenerator(seed, s).make_files()) for s in STEPS]
    inputs = [shutil.make_archive(path, archive, path) if archive else path for path in inputs]
    result = average(inputs, output=output, **options)
    if archive and output.endswith(archive):
        shutil.unpack_archive(output, "out")
    paths = [Path(output)] if output.endswith(".safetensors") else list(Path("out").rglob("*"))
    generator = CheckpointGenerator(seed, STEPS[-1])
    files = generator.make_files()
    assert_accounted(result, [load_file(path) for path in paths if path.is_file()], generator, files)
    for name in (name for name, content in files.items() if isinstance(content, bytes)):
        assert Path("out", name).exists() != is_listed(name, result.plan.dropped), name
