"""Run on each rank by DeepSpeed's interpreter: trains a model of the given shapes, and saves every step."""

import json
import sys
from pathlib import Path

import deepspeed
import torch

stage, count = map(int, sys.argv[1:])
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no compiler
deepspeed.init_distributed("gloo")


class Layer(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.weight = torch.nn.Parameter(0.05 * torch.randn(shape))

    def forward(self, loss):
        return loss + self.weight.square().sum()


torch.manual_seed(0)
model = torch.nn.Sequential(*map(Layer, json.loads(Path("shapes.json").read_text())))
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]
for _ in range(count):
    engine.backward(engine(torch.zeros(())))
    engine.step()
    engine.save_checkpoint("run")
