"""train_torch.py DIRECTORY [EPOCH]: trains, or resumes, then averages. EPOCH kills it during that epoch."""

import os
import signal
import sys

import torch
from digits import splits
from torch import nn

from averager import Keeper
from averager.backends.torch import load_average, update_bn

torch.manual_seed(0)
training, validation, test = ([torch.from_numpy(array) for array in part] for part in splits())
batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*training), 32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.ReLU(), nn.Dropout(0.2), nn.Linear(48, 10))
optimizer = torch.optim.AdamW(model.parameters(), 0.03)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


def compute_accuracy(images, labels):
    return (model.eval()(images).argmax(1) == labels).float().mean().item()


keeper = Keeper(sys.argv[1], mode="max", best=5)
if restored := keeper.restore(model):
    optimizer.load_state_dict(restored.extra["optimizer"])
    scheduler.load_state_dict(restored.extra["scheduler"])
    torch.set_rng_state(restored.extra["rng"])

for epoch in range(restored.epoch + 1 if restored else 1, 13):
    model.train()
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if sys.argv[2:] == [str(epoch)]:
            os.kill(os.getpid(), signal.SIGKILL)
    scheduler.step()
    extra = {"optimizer": optimizer, "scheduler": scheduler, "rng": torch.get_rng_state()}
    keeper.add(
        model, step=epoch * len(batches), epoch=epoch, score=compute_accuracy(*validation), extra=extra
    )

print(f"last: {compute_accuracy(*test):.4f}")
load_average(model, keeper.average())
update_bn(model, batches)
print(f"average of the best 5: {compute_accuracy(*test):.4f}")
