"""train_paddle.py DIRECTORY [EPOCH]: trains, or resumes, then averages. EPOCH kills it during that epoch."""

import os
import signal
import sys

import numpy as np
import paddle
from digits import splits
from paddle import nn

from averager import Keeper
from averager.backends.paddle import load_average, update_bn

paddle.seed(0)
shuffler = np.random.default_rng(0)
training, validation, test = splits()
model = nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1D(48), nn.ReLU(), nn.Linear(48, 10))
schedule = paddle.optimizer.lr.ExponentialDecay(0.03, 0.95)
optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())


def iterate_batches():
    for rows in shuffler.permutation(800).reshape(25, 32):
        yield [paddle.to_tensor(array[rows]) for array in training]


def compute_accuracy(images, labels):
    model.eval()
    return (model(paddle.to_tensor(images)).numpy().argmax(1) == labels).mean()


keeper = Keeper(sys.argv[1], mode="max", best=5)
if restored := keeper.restore(model):
    optimizer.set_state_dict(restored.extra["optimizer"])  # with its learning-rate schedule
    shuffler.bit_generator.state = restored.extra["rng"]

for epoch in range(restored.epoch + 1 if restored else 1, 13):
    model.train()
    for images, labels in iterate_batches():
        optimizer.clear_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        if sys.argv[2:] == [str(epoch)]:
            os.kill(os.getpid(), signal.SIGKILL)
    schedule.step()
    extra = {"optimizer": optimizer, "rng": shuffler.bit_generator.state}
    keeper.add(model, step=25 * epoch, epoch=epoch, score=compute_accuracy(*validation), extra=extra)

print(f"last: {compute_accuracy(*test):.4f}")
load_average(model, keeper.average())
update_bn(model, iterate_batches())
print(f"average of the best 5: {compute_accuracy(*test):.4f}")
