"""Run by each of two ranks: real trainers save sharded checkpoints, and their loaders take the average."""

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, utils
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from ranks import exit_rank
from torch.distributed.fsdp import fully_shard

from averager import average

dist.init_process_group("gloo")
MESH = dist.init_device_mesh("cpu", (2,))
BATCHES = torch.utils.data.DataLoader(torch.ones(2, 4))


def fill_parameters(model, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def collect_values(model):
    return {value for parameter in model.parameters() for value in parameter.full_tensor().flatten().tolist()}


def average_once(*sources, **options):
    dist.barrier()
    if dist.get_rank() == 0:
        average(*sources, **options)
    dist.barrier()


def check_accelerate():
    accelerator = Accelerator(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    model = fully_shard(torch.nn.Linear(4, 6), mesh=MESH)
    optimizer = torch.optim.Adam(model.parameters())
    for step in (1, 3):
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        utils.save_fsdp_model(
            plugin, accelerator, fill_parameters(model, step), f"accelerate/checkpoint-{step}"
        )
        utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, f"accelerate/checkpoint-{step}")
    average_once("accelerate", output="resumable", keep="all")
    optimizer = torch.optim.Adam(model.parameters())
    utils.load_fsdp_model(plugin, accelerator, model, "resumable")
    utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, "resumable")
    assert collect_values(model) == {2} and [state["step"] for state in optimizer.state.values()] == [2, 2]


class Module(lightning.LightningModule):
    def configure_model(self):
        self.net = fully_shard(torch.nn.Linear(4, 6), mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        return fill_parameters(self.net, self.current_epoch)(batch).sum()

    def validation_step(self, batch, index):
        self.log("val_loss", [0.5, 0.2, 0.9, 0.3][self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0)


def create_trainer(**options):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet, **options)


def check_lightning():
    saver = ModelCheckpoint("lightning", monitor="val_loss", save_top_k=-1)
    create_trainer(max_epochs=4, callbacks=[saver]).fit(Module(), BATCHES, BATCHES)
    average_once("lightning", best=2, output="mean")
    module = Module()
    create_trainer(enable_checkpointing=False).validate(module, BATCHES, ckpt_path="mean", verbose=False)
    assert collect_values(module) == {2}


check_accelerate()
check_lightning()
exit_rank()
