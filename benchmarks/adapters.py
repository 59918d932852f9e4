"""Five rank-16 adapters of a 7B model, against the dense SVDs of PEFT's `add_weighted_adapter`."""

import json
import sys
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.measure import AVERAGER, Cost, compare_speedup, run_interleaved, time_call, time_process

COUNT, RANK, LAYERS, WIDTH, HIDDEN = 5, 16, 32, 4096, 11008
PEFT = "PEFT's SVDs, extrapolated from 3 of the 224"
# Llama 2's seven projections, as outputs and inputs.
LAYER = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"} | {
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
}


def save_adapters(run_directory, noise):
    """Save adapters that differ from one shared adapter by `noise`."""
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK, "target_modules": list(LAYER)}
    for step in range(1, COUNT + 1):
        shared_rng, noise_rng, state = (
            torch.Generator().manual_seed(0),
            torch.Generator().manual_seed(step),
            {},
        )
        for index in range(LAYERS):
            for name, (outputs, inputs) in LAYER.items():
                for side, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                    values = torch.randn(shape, generator=shared_rng) + noise * torch.randn(
                        shape, generator=noise_rng
                    )
                    state[f"base_model.model.model.layers.{index}.{name}.lora_{side}.weight"] = 0.01 * values
        path = Path(run_directory, f"checkpoint-{step}")
        path.mkdir(parents=True)
        safetensors.torch.save_file(state, path / "adapter_model.safetensors")
        (path / "adapter_config.json").write_text(json.dumps(config))


def time_dense_svd(inputs, outputs):
    from peft import LoraConfig, get_peft_model

    names = [f"adapter{index}" for index in range(COUNT)]
    config = LoraConfig(r=RANK, target_modules=["0"], init_lora_weights=False)
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(inputs, outputs)), config, names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    merge = time_call(
        lambda: model.add_weighted_adapter(names, [1 / COUNT] * COUNT, "mean", svd_rank=COUNT * RANK)
    )
    return merge().seconds


def time_dense_svds():
    """One SVD takes many seconds, so one module of each shape represents all modules of that shape."""
    seconds = {shape: time_dense_svd(*shape[::-1]) for shape in set(LAYER.values())}
    return Cost(LAYERS * sum(seconds[shape] for shape in LAYER.values()))


def benchmark_adapters(name):
    peft_cost = time_dense_svds()
    save_adapters("distant", 0.5)
    save_adapters("close", 0.1)
    function = f"import averager; averager.average('distant', last={COUNT}, output='out', overwrite=True)"
    jobs = {
        "new factors, command": time_process(
            AVERAGER, "distant", "--last", COUNT, "-o", "out", "--overwrite"
        ),
        "new factors, function": time_process(sys.executable, "-c", function),
        "the factors' mean, command": time_process(
            AVERAGER, "close", "--last", COUNT, "-o", "out", "--overwrite"
        ),
    }
    for case, cost in run_interleaved(jobs, 1, warm_up=False).items():
        yield compare_speedup(f"{name}, {case}", PEFT, {"averager": cost, PEFT: peft_cost}, 20)


ROWS = {"5 adapters of a 7B model": benchmark_adapters}
