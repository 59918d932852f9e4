"""Any archive, HDF5 or Orbax file gives a result or an `AveragerError`. To fuzz, with atheris installed:

python -m tests.fuzz_archives TARGET -max_total_time=120
"""

import contextlib
import gzip
import json
import shutil
import sys
from pathlib import Path

import google_crc32c

from tests import fuzz

REAL = fuzz.DATA / "real-runs"
FILES = {
    "zip": "sb3_checkpoint/rl_model_64_steps.zip",
    "nemo": "nemo_expmanager/checkpoints/toy.nemo",
    "weights.h5": "keras_weights/cp-0001.weights.h5",
}
# Of an Orbax item with one array. OCDBT's index has checksums, which would stop every change.
ORBAX_FILES = {"tree": "_METADATA", "zarr": "w/.zarray", "chunk": "w/0.0"}
TARGETS = (*FILES, "tar.gz", *ORBAX_FILES)

_SHARD_INDEX = b"".join(number.to_bytes(8, "little") for number in (0, 8, 8, 8))
_LEAF = {"key_metadata": [{"key": "w"}], "value_metadata": {"value_type": "jax.Array"}}
_ZARR2 = {"zarr_format": 2, "shape": [3, 2], "chunks": [2, 2], "dtype": "<f4", "order": "C"}
_ZARR2 |= {"compressor": {"id": "zstd"}, "filters": None, "fill_value": None}
_SHARDING = {"chunk_shape": [1, 2], "codecs": [{"name": "bytes"}], "index_codecs": [{"name": "crc32c"}]}
_ZARR3 = {"zarr_format": 3, "shape": [2, 2], "data_type": "float32", "fill_value": 0}
_ZARR3 |= {
    "chunk_grid": {"configuration": {"chunk_shape": [2, 2]}},
    "chunk_key_encoding": {"name": "default"},
}
_ZARR3 |= {"codecs": [{"name": "sharding_indexed", "configuration": _SHARDING}]}


def load_seeds(target):
    if target == "tar.gz":
        return [gzip.compress(load_seeds("nemo")[0])]
    if target == "tree":
        return [json.dumps({"tree_metadata": {"('w',)": _LEAF}}).encode()]
    if target == "zarr":
        return [json.dumps(header).encode() for header in (_ZARR2, _ZARR3)]
    if target == "chunk":
        return [b"(\xb5/\xfd \x10\x81\0\0" + bytes(16)]  # one frame, of one raw block
    return [(REAL / FILES[target]).read_bytes()]


def try_input(target, data):
    """In the working directory. Returns whether the input was averaged."""
    from averager import AveragerError, average

    source = Path(f"input.{target}")
    if target in ORBAX_FILES:
        (source / "w/c/0").mkdir(parents=True, exist_ok=True)
        (source / "w/c/0/0").write_bytes(
            bytes(16) + _SHARD_INDEX + google_crc32c.value(_SHARD_INDEX).to_bytes(4, "little")
        )
        for each, name in ORBAX_FILES.items():
            (source / name).write_bytes(data if each == target else load_seeds(each)[0])
    else:
        source.write_bytes(data)
    output = "out/mean.weights.h5" if target == "weights.h5" else "out/mean"
    shutil.rmtree("out", ignore_errors=True)
    with contextlib.suppress(AveragerError):
        return len(average([source], output=output, record=False)) >= 0
    return False


if __name__ == "__main__":
    parsers = [f"averager.backends.{name}" for name in ("archives", "keras", "orbax")]
    fuzz.run_fuzzer(parsers, load_seeds, try_input, *sys.argv[1:])
