"""The tensor shapes of typical models, and checkpoints of them that the real frameworks save."""

import json
import math
from pathlib import Path

import safetensors.torch
import torch


def build_transformer_shapes(layers=12, width=1024, vocabulary=48_000):
    """The defaults give 250 million parameters."""
    shapes = {"embed.weight": (vocabulary, width)}
    for n in range(layers):
        shapes |= {f"layers.{n}.attention.{p}.weight": (width, width) for p in "qkvo"}
        shapes |= {f"layers.{n}.mlp.{p}.weight": (4 * width, width) for p in ("up", "gate")}
        shapes |= {f"layers.{n}.mlp.down.weight": (width, 4 * width)}
        shapes |= {f"layers.{n}.norm{i}.weight": (width,) for i in (1, 2)}
    return shapes


def build_resnet50_shapes():
    shapes, in_channels = {"fc.weight": (1000, 2048), "fc.bias": (1000,)}, 64

    def add_convolution(name, *shape):
        shapes[f"{name}.conv.weight"] = shape
        shapes.update(
            {f"{name}.bn.{p}": shape[:1] for p in ("weight", "bias", "running_mean", "running_var")}
        )
        shapes[f"{name}.bn.num_batches_tracked"] = ()

    add_convolution("stem", 64, 3, 7, 7)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width = 64 << stage
        add_convolution(f"layer{stage}.shortcut", 4 * width, in_channels, 1, 1)
        for block in range(blocks):
            add_convolution(f"layer{stage}.{block}.a", width, in_channels, 1, 1)
            add_convolution(f"layer{stage}.{block}.b", width, width, 3, 3)
            add_convolution(f"layer{stage}.{block}.c", 4 * width, width, 1, 1)
            in_channels = 4 * width
    return shapes


def build_small_tensor_shapes(count):
    return {f"experts.{n // 4}.part{n % 4}.weight": (16, 8 + n % 5 * 8) for n in range(count)}


def generate_state_dicts(shapes, dtype, count):
    """Yield noisy copies of one initialisation, like the checkpoints of a run."""
    generator = torch.Generator().manual_seed(0)
    length = min(1 << 22, 37 * len(shapes) + max(map(math.prod, shapes.values())))
    noise = torch.randn(length, generator=generator)
    for checkpoint_index in range(count):
        pool = (0.05 * noise + 0.01 * torch.randn(length, generator=generator)).to(dtype)
        state = {}
        for index, (name, shape) in enumerate(shapes.items()):
            size, start = math.prod(shape), index * 37 % (1 << 21)
            values = pool[start : start + size]
            if len(values) < size:
                values = values.repeat(size // len(values) + 1)[:size]
            state[name] = values.reshape(shape).clone() if shape else torch.tensor(100 * checkpoint_index)
        yield state


def add_adam_state(state, checkpoint_index):
    moments = {
        index: {"step": torch.tensor(1.0), "exp_avg": tensor.clone(), "exp_avg_sq": tensor.clone()}
        for index, (name, tensor) in enumerate(state.items())
        if name.endswith(("weight", "bias"))
    }
    optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": list(moments)}]}
    return {
        "model": state,
        "optimizer": optimizer,
        "epoch": checkpoint_index,
        "val_loss": checkpoint_index * 7 % 31 / 31,
    }


def to_paddle(node):
    import paddle

    if isinstance(node, dict):
        return {key: to_paddle(child) for key, child in node.items()}
    if not isinstance(node, torch.Tensor):
        return node
    return paddle.to_tensor((node.view(torch.uint16) if node.dtype == torch.bfloat16 else node).numpy())


def save_checkpoint(state, path):
    """The suffix selects the format: .hf is a sharded directory, and .dcp a distributed checkpoint."""
    path = Path(path)
    if path.suffix == ".safetensors":
        safetensors.torch.save_file(state, path)
    elif path.suffix == ".pdparams":
        import paddle

        paddle.save(to_paddle(state), str(path))
    elif path.suffix == ".hf":
        path.mkdir()
        weight_map = {
            name: f"model-0000{1 + 4 * i // len(state)}-of-00004.safetensors" for i, name in enumerate(state)
        }
        for shard in set(weight_map.values()):
            save_checkpoint({name: state[name] for name in state if weight_map[name] == shard}, path / shard)
        (path / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": weight_map})
        )
    elif path.suffix == ".dcp":
        from torch.distributed import checkpoint

        checkpoint.save(state, storage_writer=checkpoint.FileSystemWriter(path, thread_count=2), no_dist=True)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=path.suffix != ".legacy")
    return path
