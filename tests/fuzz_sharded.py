"""Any bytes in a sharded checkpoint give a result or an `AveragerError`. To fuzz, with atheris installed:

python -m tests.fuzz_sharded TARGET -max_total_time=120
"""

import contextlib
import json
import pickle
import shutil
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from tests import fuzz

# For each target: a checkpoint, and the file in it whose pickle is replaced.
ZERO = {
    "stage2-model": ("stage2_aligned", "*/mp_rank_00_model_states.pt"),
    "stage2-optimizer": ("stage2_aligned", "*/*rank_0_*optim_states.pt"),
    "stage3-model": ("stage3", "*/*rank_0_*model_states.pt"),
    "stage3-optimizer": ("stage3", "*/*rank_0_*optim_states.pt"),
}
_LAYER = {"class_name": "Dropout", "name": "a", "config": {"rate": 0.1}, "inbound_nodes": []}
WEIGHTS = {"fc.weight": np.ones((2, 3), np.float32)}
# For each target: the name of a file in a model directory, and its content.
JSON_FILES = {
    "config": ("config.json", {"model_type": "a", "id2label": {"0": "x"}, "rope_scaling": {"type": "b"}}),
    "tokenizer": (
        "tokenizer.json",
        {"added_tokens": [{"content": "a", "id": 1}], "model": {"vocab": [["b", 0]]}},
    ),
    "keras": ("config.json", {"class_name": "Model", "config": {"layers": [_LAYER], "outputs": ["a", 0, 0]}}),
    "yaml": ("config.yaml", {"model": {"labels": ["a"], "blocks": [{"size": 1}]}, "lr": 0.1}),
    "index": (
        "head.safetensors.index.json",
        {"metadata": {}, "weight_map": {"fc.weight": "model.safetensors"}},
    ),
}
TARGETS = (*ZERO, *JSON_FILES, "tiles", "objects")


def load_seeds(target):
    if target in ZERO:
        checkpoint, pattern = ZERO[target]
        with zipfile.ZipFile(next((fuzz.DATA / "zero" / checkpoint).glob(pattern))) as archive:
            return [archive.read(archive.namelist()[0])]
    if target in JSON_FILES:
        return [json.dumps(JSON_FILES[target][1], indent=2).encode()]
    if target == "tiles":
        return [b'{"fc.weight": {"saved_offsets": [2, 0]}}']
    objects = {"model": WEIGHTS, "head": types.SimpleNamespace(weight=np.ones(2)), "log": [0] * 3001}
    return [pickle.dumps(objects, protocol) for protocol in (2, 4)]


def try_input(target, data):
    """In the working directory. Returns whether the input was averaged."""
    from averager import AveragerError, average, plan

    valid, changed = Path(f"valid-{target}"), Path(target)
    if target in JSON_FILES and not valid.exists():  # their settings are only read to be compared
        _write_input(target, valid, load_seeds(target)[0])
    _write_input(target, changed, data)
    with contextlib.suppress(AveragerError):
        sources = [valid, changed] if target in JSON_FILES else [changed]
        plan(sources, output=f"mean-{target}")
        return len(average(sources)) >= 0
    return False


def _write_input(target, path, data):
    if target == "objects":
        path.write_bytes(data)
    elif target in ZERO:
        _write_zero_input(*ZERO[target], path, data)
    elif target == "tiles":
        path.mkdir(exist_ok=True)
        for rank, text in enumerate(['{"fc.weight": {"saved_offsets": [0, 0]}}', data.decode("latin1")], 1):
            shard = path / f"shard-0000{rank}-model-00001-of-00001.safetensors"
            safetensors.numpy.save_file(WEIGHTS, shard, {"DCP_SHARDING_INFO": text})
    else:
        path.mkdir(exist_ok=True)
        scale = 1.01 if path.name == target else 1  # an input with equal weights would be skipped as a copy
        weights = {name: scale * values for name, values in WEIGHTS.items()}
        safetensors.numpy.save_file(weights, path / "model.safetensors")
        (path / JSON_FILES[target][0]).write_bytes(data)


def _write_zero_input(checkpoint, pattern, path, data):
    """The pickle goes in a valid archive, or its CRC would stop every change."""
    original = fuzz.DATA / "zero" / checkpoint
    if not path.exists():
        shutil.copytree(original, path)
    with (
        zipfile.ZipFile(next(original.glob(pattern))) as old,
        zipfile.ZipFile(next(path.glob(pattern)), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, data if name.endswith("data.pkl") else old.read(name))


if __name__ == "__main__":
    backends = ("deepspeed", "directories.model_directory", "paddle")
    parsers = ["averager.formats.configs", *(f"averager.backends.{name}" for name in backends)]
    fuzz.run_fuzzer(parsers, load_seeds, try_input, *sys.argv[1:])
