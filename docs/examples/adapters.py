"""adapters.py [MODEL [STEPS]]: trains one LoRA with three seeds, and scores each way of averaging them.

The text is the language reference that comes with Python. Its last tenth is held out.
"""

import copy
import sys
import tempfile
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from averager import average

name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
steps = int(sys.argv[2]) if sys.argv[2:] else 30
base = AutoModelForCausalLM.from_pretrained(name)
text = " ".join(
    dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
)
tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
length = min(32, base.config.n_positions)
rows = tokens[: len(tokens) // length * length].reshape(-1, length)
training, held_out = rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :][::4]


def train_adapter(seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = get_peft_model(copy.deepcopy(base), config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    for _ in range(steps):
        batch = training[torch.randint(len(training), (4,))]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    return model


def average_parameters(models):
    """Return a model with the elementwise mean of every parameter."""
    mean, states = copy.deepcopy(models[0]), [model.state_dict() for model in models]
    mean.load_state_dict({key: sum(state[key] for state in states) / len(states) for key in states[0]})
    return mean


@torch.no_grad()
def print_loss(label, model):
    model.eval()
    loss = sum(model(batch, labels=batch).loss * len(batch) for batch in held_out.split(8)) / len(held_out)
    print(f"| {label} | {loss:.3f} |", flush=True)


print("| Weights | Held-out loss |\n|---|---|")
print_loss("no adapter", base)
models = [train_adapter(seed) for seed in range(3)]
with tempfile.TemporaryDirectory() as directory:
    sources = [f"{directory}/seed{seed}" for seed in range(3)]
    for seed, model in enumerate(models):
        print_loss(f"seed {seed}", model)
        model.save_pretrained(sources[seed])
    print_loss("the factors' mean", average_parameters(models))
    print_loss(
        "the exact mean, of the merged models",
        average_parameters([model.merge_and_unload() for model in models]),
    )
    for rank in (None, 8):
        result = average(sources, output=f"{directory}/mean", rank=rank, overwrite=True)
        print_loss(
            f"averager: {result.plan.notes[-1].message}",
            PeftModel.from_pretrained(copy.deepcopy(base), result.output),
        )
