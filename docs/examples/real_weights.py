"""real_weights.py [MODEL]: fine-tunes a language model, averages its checkpoints, and checks every bit."""

import sys
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from averager import average

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
tokens = AutoTokenizer.from_pretrained(name)("the mean is best", return_tensors="pt")
optimizer = torch.optim.AdamW(model.parameters(), 2e-4)

sums = {}
with tempfile.TemporaryDirectory() as run:
    for step in range(1, 6):
        optimizer.zero_grad()
        model(tokens["input_ids"], labels=tokens["input_ids"]).loss.backward()
        optimizer.step()
        model.save_pretrained(f"{run}/checkpoint-{step}", max_shard_size=f"{50 * step}MB")
        for key, tensor in model.state_dict().items():
            sums[key] = sums[key] + tensor.double() if key in sums else tensor.double()
    averaged = AutoModelForCausalLM.from_pretrained(average(run, last=5, output=f"{run}/mean").output)

    wrong = changed = 0
    for key, tensor in averaged.state_dict().items():
        fraction, exponent = np.frexp(sums[key].numpy() / 5)  # bfloat16 keeps 8 bits, and rint rounds to even
        expected = torch.from_numpy(np.ldexp(np.rint(fraction * 256), exponent - 8)).bfloat16()
        wrong += (tensor.view(torch.int16) != expected.view(torch.int16)).sum().item()
        changed += (tensor != model.state_dict()[key]).sum().item()
total = sum(map(torch.numel, sums.values()))
print(f"{total:,} values: {changed:,} differ from the last step's, {wrong} from the oracle's")
sys.exit(bool(wrong or not changed))
