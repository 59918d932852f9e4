"""Generates this directory: real DeepSpeed checkpoints on CPU ranks, and `zero_to_fp32`'s result for each.

Run it here with an interpreter that has DeepSpeed: python make.py
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

BF16 = {"bf16": {"enabled": True}}
# By name: the number of ranks, ZeRO's settings, and DeepSpeed's other_settings.
CHECKPOINTS = {
    "stage0": (2, {"stage": 0}, {}),
    "stage1": (2, {"stage": 1}, {}),
    "stage1_bf16": (2, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2_bf16": (3, {"stage": 2, "round_robin_gradients": True}, BF16),
    "stage2_aligned": (2, {"stage": 2, "parameter_alignment": True}, BF16),
    "stage3": (2, {"stage": 3, "sub_group_size": 20}, {}),
    "stage3_bf16": (3, {"stage": 3, "stage3_param_persistence_threshold": 0}, BF16),
}


class Model(torch.nn.Module):
    """Odd sizes, a tie, a frozen layer, and buffers of both kinds."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(7, 5)
        self.up = torch.nn.Linear(5, 3)
        self.norm = torch.nn.LayerNorm(3)
        self.register_buffer("level", torch.zeros(3))
        self.register_buffer("calls", torch.tensor(0))
        self.frozen = torch.nn.Linear(3, 5).requires_grad_(False)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.head = torch.nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        self.level += torch.rand(3)
        self.calls += 1
        logits = self.head(self.frozen(self.norm(self.up(self.embed(tokens))))) * self.gain
        return torch.nn.functional.cross_entropy(logits.float(), tokens)


def train_and_save(name, steps):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    _, zero, other_settings = CHECKPOINTS[name]
    torch.manual_seed(0)
    model = Model().to(torch.bfloat16 if "bf16" in other_settings else torch.float32)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if p.ndim == dimensions]} for dimensions in (2, 1)]
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, **other_settings}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 0.02), config=config)[0]
    for _ in range(steps):
        engine.backward(engine(torch.randint(7, (4,))))
        engine.step()
    engine.save_checkpoint(name, client_state={"val_loss": 1 / steps})
    if torch.distributed.get_rank() == 0:
        convertible = name not in (
            "stage0",
            "stage1_bf16",
        )  # for those, the model in memory is the expected result
        state = get_fp32_state_dict_from_zero_checkpoint(name) if convertible else model.state_dict()
        torch.save({key: tensor.detach().clone() for key, tensor in state.items()}, f"answers/{name}.pt")
        for script in Path(name).glob("*.py"):
            script.unlink()


if "RANK" in os.environ:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no compiler
    deepspeed.init_distributed("gloo")
    for steps, (name, (ranks, *_)) in enumerate(CHECKPOINTS.items(), 1):
        if ranks == int(os.environ["WORLD_SIZE"]):
            train_and_save(name, steps)
else:
    for name in CHECKPOINTS:
        shutil.rmtree(name, ignore_errors=True)
    os.makedirs("answers", exist_ok=True)
    for ranks in (2, 3):
        launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
        subprocess.run([sys.executable, *launch, "--master-port=29641", __file__], check=True)
