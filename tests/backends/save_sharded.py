"""Run by each of two processes: saves whole.pt's states sharded by rows, then by columns."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import exit_rank
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[1]), world_size=2)
mesh = dist.init_device_mesh("cpu", (2,))
for axis, state in enumerate(torch.load("whole.pt")[:2]):
    model = {k: distribute_tensor(t, mesh, [Shard(axis % t.ndim)]) if t.ndim else t for k, t in state.items()}
    dcp.save({"app": {"model": model, "step": axis}}, checkpoint_id=f"run/step-{axis}")
    serialization = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(f"safetensors/step-{axis}", serialization_format=serialization)
    dcp.save(model | {"step": axis}, storage_writer=writer)
    dcp.save(
        model, storage_writer=dcp.HuggingFaceStorageWriter(f"hugging_face/step-{axis}", save_distributed=True)
    )
exit_rank()
