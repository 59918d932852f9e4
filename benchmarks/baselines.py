"""The scripts that people write instead of using averager. Each one syncs its outputs."""

import json
import os
from pathlib import Path


def open_lazily(path):
    """Return the tensor names, and a function that reads one tensor."""
    import torch
    from safetensors import safe_open

    if path.suffix == ".safetensors":
        file = safe_open(path, "pt")
        return file.keys(), file.get_tensor
    if path.suffix == ".hf":
        weight_map = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
        shards = {shard: safe_open(path / shard, "pt") for shard in set(weight_map.values())}
        return list(weight_map), lambda name: shards[weight_map[name]].get_tensor(name)
    if path.suffix == ".dcp":
        from torch.distributed import checkpoint

        entries = checkpoint.FileSystemReader(path).read_metadata().state_dict_metadata
        state = {name: torch.empty(e.size, dtype=e.properties.dtype) for name, e in entries.items()}
        checkpoint.load(state, checkpoint_id=path, no_dist=True)
    elif path.suffix == ".pdparams":
        state = {name: torch.from_numpy(array) for name, array in load_paddle(path).items()}
        state = {k: t.view(torch.bfloat16) if t.dtype == torch.uint16 else t for k, t in state.items()}
    else:
        state = torch.load(path, mmap=path.suffix != ".legacy")
    state = state.get("model", state)
    return list(state), state.__getitem__


def load_paddle(path):
    import paddle

    state = paddle.load(str(path), return_numpy=True)
    return state.get("model", state)


def run_tuned_loop(paths, weights):
    """Sum one memory-mapped tensor at a time, in place, in float32."""
    import torch

    readers, result = [open_lazily(path) for path in paths], {}
    for name in readers[-1][0]:
        newest = result[name] = readers[-1][1](name)
        if newest.is_floating_point():
            total = newest.to(torch.float32, copy=True).mul_(weights[-1])
            for (_, read), weight in zip(readers[:-1], weights, strict=False):
                total.add_(read(name).float() if newest.itemsize == 1 else read(name), alpha=weight)
            result[name] = total.to(newest.dtype)
    return result


def run_tuned_paddle_loop(paths, weights):
    """Paddle cannot map a file, so one is loaded at a time and summed in place in float32."""
    import paddle

    totals, dtypes = {}, {}
    for path, weight in zip(paths, weights, strict=True):
        for name, array in load_paddle(path).items():
            tensor = paddle.to_tensor(array)
            dtypes[name], term = tensor.dtype, tensor.astype("float32").scale_(weight)
            totals[name] = totals[name].add_(term) if name in totals else term
    return {name: total.astype(dtypes[name]) for name, total in totals.items()}


def run_float64_loop(paths, weights):
    """Load whole checkpoints into a float64 sum, and return float32."""
    totals = {}
    for path in paths:
        names, read = open_lazily(path)
        for name, tensor in {name: read(name).clone() for name in names}.items():
            totals[name] = totals[name].add_(tensor.double()) if name in totals else tensor.double()
    return {name: (total / len(paths)).float() for name, total in totals.items()}


def run_sliding_loop(paths, length, output):
    """Keep a float32 running sum: add the checkpoint that enters the window, subtract the one that leaves."""
    import torch

    from benchmarks.inputs import save_checkpoint

    readers, totals = [open_lazily(path) for path in paths], {}
    for index, (names, read) in enumerate(readers):
        for name in names:
            if name in totals:
                totals[name].add_(read(name))
            else:
                totals[name] = read(name).to(torch.float32, copy=True)
            if index >= length:
                totals[name].sub_(readers[index - length][1](name))
        if index >= length - 1:
            state = {
                name: torch.div(total, length, out=torch.empty_like(read(name)))
                for name, total in totals.items()
            }
            save_checkpoint(state, output.with_stem(f"{output.stem}-{index}"))


def main(method, parameter, output, *paths):
    """`parameter` is the window length for "sliding", and otherwise the weighting: "uniform" or "ramp"."""
    output, paths = Path(output), [Path(path) for path in paths]
    weights = [index + 1 if parameter == "ramp" else 1 for index in range(len(paths))]
    weights = [weight / sum(weights) for weight in weights]
    if method == "sliding":
        run_sliding_loop(paths, int(parameter), output)
    elif output.suffix == paths[0].suffix == ".pdparams":
        import paddle

        paddle.save(run_tuned_paddle_loop(paths, weights), str(output))
    else:
        from benchmarks.inputs import save_checkpoint

        state = {"tuned": run_tuned_loop, "float64": run_float64_loop}[method](paths, weights)
        if output.suffix == ".safetensors":
            state = {name: tensor.contiguous() for name, tensor in state.items()}
        save_checkpoint(state, output)
    os.sync()
