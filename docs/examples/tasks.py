"""Two small tasks that train in seconds: a network on handwritten digits, and a language model of bytes."""

from pydoc_data.topics import topics

import digits
import torch
from torch import nn


class Digits:
    """30 checkpoints, one an epoch."""

    rates, checkpoint_count, save_steps = (0.003, 0.01, 0.03), 30, 25

    def __init__(self, seed):
        parts = ([torch.from_numpy(array) for array in part] for part in digits.splits(seed))
        self.training, self.validation, self.test = parts
        self.model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))

    def sample_batch(self):
        indices = torch.randint(len(self.training[1]), (32,))
        return [tensor[indices] for tensor in self.training]


class ByteModel(nn.Module):
    def __init__(self, context, width=48):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(128, width), nn.Parameter(torch.zeros(context, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128))
        self.mask = nn.Transformer.generate_square_subsequent_mask(context)

    def forward(self, tokens):
        return self.head(self.layer(self.tokens(tokens) + self.positions, self.mask, is_causal=True))


class Language:
    """40 checkpoints of a one-layer transformer, on the language reference that comes with Python."""

    rates, checkpoint_count, save_steps, context = (0.001, 0.004, 0.016), 40, 40, 24

    def __init__(self, seed):
        text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
        sequences = torch.tensor(list(text)).unfold(0, self.context + 1, self.context + 1)
        sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(seed))]
        parts = ([part[:, :-1], part[:, 1:]] for part in sequences.tensor_split([400, 1400]))
        self.validation, self.test, self.training = parts
        self.model = ByteModel(self.context)

    def sample_batch(self):
        indices = torch.randint(len(self.training[1]), (16,))
        return [tensor[indices] for tensor in self.training]


def compute_loss(model, inputs, labels):
    return nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())


def train_model(task, optimizer, rates, averages=()):
    """Take one step at each learning rate, and update the running `averages` after it."""
    task.model.train()
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        compute_loss(task.model, *task.sample_batch()).backward()
        optimizer.step()
        for average in averages:
            average.update(task.model)


@torch.no_grad()
def measure_loss(task, split):
    return compute_loss(task.model.eval(), *split).item()
