"""text_loss.py CHECKPOINT TEXT [BASE]: a language model's loss on a text. An adapter needs BASE."""

import sys
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

checkpoint, text, *base = sys.argv[1:]
source = base[0] if base else checkpoint
model = AutoModelForCausalLM.from_pretrained(source)
if base:
    model = PeftModel.from_pretrained(model, checkpoint)
tokens = AutoTokenizer.from_pretrained(source)(Path(text).read_text(), return_tensors="pt").input_ids
pieces = [
    piece for piece in tokens.split(min(model.config.max_position_embeddings, 512), 1) if piece.numel() > 1
]
with torch.no_grad():
    total = sum(model.eval()(piece, labels=piece).loss.item() * (piece.numel() - 1) for piece in pieces)
print(total / sum(piece.numel() - 1 for piece in pieces))
