"""The accounting property, for generated checkpoints that each framework saves and loads itself."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from averager import average
from tests.state_dicts.test_accounting import (
    MODULE_KEYS,
    STEPS,
    CheckpointGenerator,
    assert_accounted,
    is_listed,
    load_file,
    write_directory,
)


def map_arrays(function, node):
    if isinstance(node, dict):
        return {name: map_arrays(function, child) for name, child in node.items()}
    if isinstance(node, list | tuple):
        return [map_arrays(function, child) for child in node]
    return function(node) if hasattr(node, "shape") else node


def save_torch(tree, path, **options):
    import torch

    torch.save(map_arrays(torch.from_numpy, tree), path, **options)


def load_torch(path):
    import torch

    return map_arrays(np.asarray, torch.load(path))


def save_distributed(tree, path):
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save(map_arrays(torch.from_numpy, tree), checkpoint_id=path, no_dist=True)


def load_distributed(path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(path, "converted.pt")
    return load_torch("converted.pt")


def save_paddle(tree, path):
    from tests.frameworks import paddle

    paddle.save(map_arrays(paddle.to_tensor, tree), path)


def load_paddle(path):
    from tests.frameworks import paddle

    return paddle.load(path, return_numpy=True)


def save_orbax(tree, path):
    import orbax.checkpoint as ocp

    ocp.PyTreeCheckpointer().save(Path(path).absolute(), tree)


def load_orbax(path):
    import orbax.checkpoint as ocp

    return map_arrays(np.asarray, ocp.PyTreeCheckpointer().restore(Path(path).absolute()))


FORMATS = {
    "torch": (".pt", save_torch, load_torch),
    "legacy torch": (".pt", lambda *a: save_torch(*a, _use_new_zipfile_serialization=False), load_torch),
    "distributed": ("", save_distributed, load_distributed),
    "orbax": ("", save_orbax, load_orbax),
    "paddle": (".pdparams", save_paddle, load_paddle),
}


def assert_outputs_accounted(inputs, suffix, load, generator, newest):
    for keep in ("config", "all"):
        result = average(inputs, output=keep + suffix, keep=keep)
        assert_accounted(result, load(result.output), generator, newest)
    result = average(inputs, output="flat.safetensors")
    assert_accounted(result, load_file(Path(result.output)), generator, newest)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format_name", FORMATS)
def test_every_tensor_is_accounted_for(format_name, seed):
    suffix, save, load = FORMATS[format_name]
    inputs = [f"step{step}{suffix}" for step in STEPS]
    for step, path in zip(STEPS, inputs, strict=True):
        generator = CheckpointGenerator(seed, step, identifiers_only=format_name == "orbax")
        save(newest := generator.make_container(), path)
    assert_outputs_accounted(inputs, suffix, load, generator, newest)


@pytest.mark.parametrize("seed", range(4))
def test_every_tensor_of_sharded_safetensors_is_accounted_for(seed):
    from huggingface_hub import save_torch_state_dict
    from torch import from_numpy

    for step in STEPS:
        generator = CheckpointGenerator(seed, step)
        state = make_flat_state_dict(generator)
        directory = write_directory(f"run/checkpoint-{step}", {"config.json": b"{}"})
        save_torch_state_dict(map_arrays(from_numpy, state), directory, max_shard_size=2000)

    def load_shards(path):
        return [load_file(shard) for shard in Path(path).glob("*-of-*.safetensors")]

    assert_outputs_accounted("run", "", load_shards, generator, {"model.safetensors": state})


def make_flat_state_dict(generator):
    return {f"{key}.{n}": a for key in MODULE_KEYS[:-3] for n, a in generator.make_state_dict().items()}


@pytest.mark.parametrize("seed", range(4))
def test_every_tensor_and_file_of_a_nemo_archive_is_accounted_for(seed):
    files = {"model_config.yaml": b"target: model", "tokenizer.model": b"tokens", "statistics.dat": b"1"}
    for step in STEPS:
        generator = CheckpointGenerator(seed, step)
        directory = write_directory(f"contents{step}", files)
        save_torch(state := make_flat_state_dict(generator), f"{directory}/model_weights.ckpt")
        Path(shutil.make_archive(directory, "tar", directory)).rename(f"step{step}.nemo")

    def load_archive(path):
        shutil.unpack_archive(path, directory := Path(path).stem, "tar")
        assert all(Path(directory, name).read_bytes() == content for name, content in files.items())
        return load_torch(f"{directory}/model_weights.ckpt")

    assert_outputs_accounted("step*.nemo", ".nemo", load_archive, generator, {"model_weights.ckpt": state})


@pytest.mark.parametrize("seed", range(4))
def test_every_tensor_of_zero_partitions_is_accounted_for(seed):
    import torch

    from tests.backends.test_deepspeed import save_as_stage_3

    for step in STEPS:
        generator, model = CheckpointGenerator(seed, step), torch.nn.Module()
        for name, array in (state := make_flat_state_dict(generator)).items():
            *path, leaf = name.split(".")
            layer = model
            for component in path:
                layer = layer._modules.setdefault(component, torch.nn.Module())
            if array.dtype.kind == "f":
                is_frozen = generator.random.random() < 0.3
                layer.register_parameter(leaf, torch.nn.Parameter(torch.from_numpy(array), not is_frozen))
            else:
                layer.register_buffer(leaf, torch.from_numpy(array))
        save_as_stage_3(model, f"save{step}", seed + 1, seed + 1)
    inputs = [f"save{step}" for step in STEPS]
    for output, load in {
        "mean.pt": load_torch,
        "mean.safetensors": lambda path: load_file(Path(path)),
    }.items():
        result = average(inputs, output=output)
        assert_accounted(result, load(output), generator, {"module": state})


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5", ".h5"])
def test_every_variable_of_a_keras_model_is_accounted_for(suffix):
    import h5py
    import keras

    names = random.Random(suffix).sample([key for key in MODULE_KEYS if key.isascii()][:-2], 5)
    model = keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2, name=name) for name in names)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    for step in STEPS:
        for number, variable in enumerate([*model.weights, *model.optimizer.variables[2:]], 1):
            variable.assign(np.full(variable.shape, 100 * number + step))
        (model.save_weights if suffix == ".weights.h5" else model.save)(f"step{step}{suffix}")
    result = average(f"step*{suffix}", output=f"mean{suffix}")
    if suffix != ".keras":
        with h5py.File(f"step8{suffix}") as newest, h5py.File(result.output) as output:
            paths = []
            newest.visititems(
                lambda path, item: paths.append(path) if isinstance(item, h5py.Dataset) else None
            )
            assert all((path in output) != is_listed(path, result.plan.dropped) for path in paths)
    restored = keras.models.clone_model(model)
    restored.load_weights(result.output)
    assert [float(weight.flat[0]) for weight in restored.get_weights()] == [100 * n + 4 for n in range(1, 11)]
    assert not result.plan.copied
