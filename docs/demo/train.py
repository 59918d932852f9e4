"""Trains the run beside this file, with an ordinary hand-written loop.

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).
"""

import math
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
images = images.float() / 16
training, validation = torch.randperm(len(labels)).split([1300, 497])
model = nn.Sequential(nn.Linear(64, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

run, best = Path(__file__).with_name("run"), math.inf
run.mkdir(exist_ok=True)
for epoch in range(1, 11):
    model.train()
    for batch in training[torch.randperm(len(training))].split(26):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    loss = nn.functional.cross_entropy(model.eval()(images[validation]), labels[validation]).item()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "epoch": epoch,
        "val_loss": loss,
    }
    for name in [f"epoch{epoch}", "last", *["best"] * (loss < best)]:
        torch.save(state, run / f"{name}.pt")
    best = min(best, loss)
