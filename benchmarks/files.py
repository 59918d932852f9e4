"""One average from local files to a local file, with a warm page cache and a synced output."""

import functools
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import bfloat16, float16, float32

import averager
from benchmarks import baselines, inputs
from benchmarks.measure import (
    AVERAGER,
    compare_overhead,
    compare_speedup,
    run_interleaved,
    time_call,
    time_process,
)

ROOT = str(Path(__file__).parent.parent)
WITHOUT_FAST = "import sys; sys.modules['llvmlite'] = None; import averager.__main__"
BASELINE_PROGRAM = """import sys
sys.path.append(sys.argv[1])
from benchmarks import baselines
baselines.main(*sys.argv[2:])"""
FUNCTION_PROGRAM = "import sys, averager; averager.average(sys.argv[2:], output=sys.argv[1])"


def transpose_tensors(state, index):
    return {name: tensor.t().contiguous().t() for name, tensor in state.items()}


def to_channels_last(state, index):
    return {
        name: tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
        for name, tensor in state.items()
    }


@dataclass
class Workload:
    """`count` checkpoints of one model. `arrange` turns a state dict and its index into what is saved."""

    shapes: dict
    dtype: torch.dtype = bfloat16
    source: str = ".safetensors"  # the suffix of the inputs
    target: str | None = None  # the suffix of the output, if it differs
    count: int = 8
    arrange: Callable = lambda state, index: state
    weights: str = "uniform"

    def create_files(self):
        self.output, self.files = f"out/mean{self.target or self.source}", []
        for index, state in enumerate(inputs.generate_state_dicts(self.shapes, self.dtype, self.count)):
            self.files.append(inputs.save_checkpoint(self.arrange(state, index), f"step{index}{self.source}"))
        self.bytes_each = sum(tensor.nbytes for tensor in state.values())
        return self

    def time_averager(self, *program, **environment):
        arguments = [*self.files, "-o", self.output, "--weights", self.weights]
        return time_process(*program or [AVERAGER], *arguments, **environment)

    def time_without_fast(self):
        return self.time_averager(sys.executable, "-c", WITHOUT_FAST)

    def time_baseline(self, method="tuned"):
        arguments = method, self.weights, self.output, *self.files
        return time_process(sys.executable, "-c", BASELINE_PROGRAM, ROOT, *arguments)

    def time_io_floor(self):
        """Read the bytes of the weights, copy those of one input, and sync the copy."""
        paths = [" ".join(map(str, file.iterdir())) if file.is_dir() else str(file) for file in self.files]
        read, write = f"cat {' '.join(paths)}", f"cat {paths[0]} > out/copy"
        if self.arrange is inputs.add_adam_state:
            read_prefix = f"dd bs=128K count={self.bytes_each}B status=none if="
            read, write = (
                "; ".join(read_prefix + path for path in paths),
                f"{read_prefix}{paths[0]} of=out/copy",
            )
        return time_process("sh", "-ec", f"{read}; {write}; sync out/copy")


def reset_output_directory():
    shutil.rmtree("out", ignore_errors=True)
    os.mkdir("out")
    os.sync()


def benchmark_headline(name):
    workload = Workload(LARGE).create_files()
    candidates = {
        "averager": workload.time_averager(),
        "function": time_process(sys.executable, "-c", FUNCTION_PROGRAM, workload.output, *workload.files),
        "floor": workload.time_io_floor(),
    }
    costs = run_interleaved(candidates, 7, reset_output_directory)
    yield compare_overhead(name, "floor", costs, 1.5)
    yield compare_overhead(f"{name}, function", "floor", costs, 1.5, subject="function")

    candidates = {"numpy": workload.time_without_fast(), "tuned loop": workload.time_baseline()}
    costs |= run_interleaved(candidates, 3, reset_output_directory, warm_up=False)
    yield compare_speedup(name, "tuned loop", costs, 3)
    yield compare_speedup(f"{name}, without fast", "tuned loop", costs, 2, subject="numpy")

    candidates = {"float64 loop": workload.time_baseline("float64")}
    costs |= run_interleaved(candidates, 1, reset_output_directory, warm_up=False)
    yield compare_speedup(name, "float64 loop", costs, 10)

    if mergekit := os.environ.get("MERGEKIT"):
        models = "".join(f"- model: {file}\n  parameters: {{weight: 1}}\n" for file in workload.files)
        Path("merge.yaml").write_text(f"merge_method: linear\nmodels:\n{models}")
        candidates = {"mergekit": time_process("sh", "-ec", '"$0" merge.yaml out/merged; sync', mergekit)}
        costs |= run_interleaved(candidates, 3, reset_output_directory)
        yield compare_speedup(name, "mergekit", costs, 6)


def benchmark_command(workload, name):
    workload.create_files()
    candidates = {
        "averager": workload.time_averager(),
        "tuned loop": workload.time_baseline(),
        "floor": workload.time_io_floor(),
    }
    if workload.dtype.itemsize < 4:  # numpy is slowest on these dtypes
        candidates["numpy"] = workload.time_without_fast()
    costs = run_interleaved(candidates, 3, reset_output_directory, warm_up=False)
    yield compare_speedup(name, "tuned loop", costs, 3)
    if "numpy" in costs:
        yield compare_speedup(f"{name}, without fast", "tuned loop", costs, 2, subject="numpy")
    if workload.bytes_each * workload.count > 1e9:
        yield compare_overhead(name, "floor", costs, 1.5 if workload.arrange is inputs.add_adam_state else 2)


def write_synced(data):
    with open("out/copy", "wb") as stream:
        stream.write(data)
        os.fsync(stream.fileno())


def benchmark_call(workload, name):
    """Time calls in this process, so that neither the import of torch nor that of averager counts.

    The target is 3 times the tuned loop. If the disk is too slow for that, it is 1.25 times the time that
    writing and syncing the output takes.
    """
    files, output = workload.create_files().files, workload.output
    candidates = {
        "averager": time_call(lambda: averager.average(files, output=output)),
        "tuned loop": time_call(lambda: baselines.main("tuned", "uniform", output, *files)),
        "synced write": time_call(functools.partial(write_synced, files[0].read_bytes())),
    }
    costs = run_interleaved(candidates, 3, reset_output_directory)
    is_disk_bound = 1.25 * costs["synced write"].seconds > costs["tuned loop"].seconds / 3
    yield compare_speedup(name, "tuned loop", costs, None if is_disk_bound else 3)
    if is_disk_bound:
        yield compare_overhead(name, "synced write", costs, 1.25)


def benchmark_small_job(name):
    for suffix in (".safetensors", ".pt"):
        workload = Workload(inputs.build_small_tensor_shapes(20), source=suffix, count=3).create_files()
        import_numpy = time_process(sys.executable, "-c", "import numpy")
        candidates = {"averager": workload.time_averager(), "import numpy": import_numpy}
        costs = run_interleaved(candidates, 11, reset_output_directory)
        yield compare_overhead(f"{name}, {suffix}", "import numpy", costs)


LARGE = inputs.build_transformer_shapes()
MEDIUM = inputs.build_transformer_shapes(9, 768, 32_000)
RESNET = inputs.build_resnet50_shapes()
CALL_WORKLOADS = {
    "bfloat16 safetensors": Workload(LARGE),
    "float16 torch": Workload(LARGE, float16, ".pt"),
    "5,000 small tensors": Workload(inputs.build_small_tensor_shapes(5000), float32),
    "5,000 small torch tensors": Workload(inputs.build_small_tensor_shapes(5000), float32, ".pt"),
}
COMMAND_WORKLOADS = {
    "safetensors float16": Workload(LARGE, float16),
    "safetensors float8": Workload(LARGE, torch.float8_e4m3fn),
    "torch to safetensors, float32": Workload(MEDIUM, float32, ".pt", ".safetensors"),
    "torch with Adam": Workload(LARGE, source=".pt", arrange=inputs.add_adam_state),
    "Paddle, float32": Workload(MEDIUM, float32, ".pdparams"),
    "2 files, ramp weights": Workload(inputs.build_transformer_shapes(24), count=2, weights="ramp"),
    "100 files": Workload(inputs.build_transformer_shapes(4, 512, 8000), source=".pt", count=100),
    "transposed to safetensors": Workload(MEDIUM, float32, ".pt", ".safetensors", arrange=transpose_tensors),
    "channels-last ResNet-50": Workload(RESNET, float32, ".pt", count=12, arrange=to_channels_last),
    "sharded directories": Workload(LARGE, source=".hf"),
    "distributed directories": Workload(LARGE, source=".dcp"),
}
ROWS = {
    "headline": benchmark_headline,
    "tiny job": benchmark_small_job,
    **{
        f"in one process, {name}": functools.partial(benchmark_call, each)
        for name, each in CALL_WORKLOADS.items()
    },
    **{name: functools.partial(benchmark_command, each) for name, each in COMMAND_WORKLOADS.items()},
}
