"""Any bytes in a checkpoint give a result or an `AveragerError`. To fuzz, with atheris installed:

python -m tests.fuzz TARGET -max_total_time=120
"""

import contextlib
import importlib
import io
import os
import pickle
import random
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np

DATA = Path(__file__).parent / "data"
SHARDED = DATA / "runs/dcp/step-100"
# The seeds of a target are the files in data/samples with that suffix, unless load_seeds generates them.
TARGETS = ("pt", "pkl", "legacy", "pdparams", "numpy", "safetensors", "metadata")


def load_seeds(target):
    if target == "metadata":
        return [(SHARDED / ".metadata").read_bytes()]
    if target == "pkl":
        archives = [zipfile.ZipFile(io.BytesIO(data)) for data in load_seeds("pt")]
        return [archive.read(archive.namelist()[0]) for archive in archives]
    if target == "numpy":
        arrays = {"a": np.ones((2, 3, 11)).transpose(1, 0, 2), "b": np.ones(2, ml_dtypes.bfloat16)}
        checkpoint = {"model": arrays, "val_loss": ml_dtypes.bfloat16(0.5), "epoch": np.int8(1)}
        return [pickle.dumps(checkpoint, protocol) for protocol in (2, 5)]
    return [path.read_bytes() for path in sorted(DATA.glob(f"samples/*/*.{target}"))]


def try_input(target, data):
    """Write `data` to the working directory, and return whether it can be averaged."""
    from averager import AveragerError, average

    source = Path(f"input.{target}")
    if target == "metadata":
        if not source.exists():
            shutil.copytree(SHARDED, source)
        (source / ".metadata").write_bytes(data)
    elif target == "pkl":  # in a valid archive, or the CRC check would reject every mutation
        with zipfile.ZipFile(source, "w") as archive:
            archive.writestr("a/data.pkl", data)
            for key in range(12):
                archive.writestr(f"a/data/{key}", bytes(256))
    else:
        source.write_bytes(data)
    with contextlib.suppress(AveragerError):
        average([source], output=f"mean-{target}", overwrite=True, record=False)
        return True
    return False


def run_fuzzer(modules, load_seeds, try_input, target, *flags):
    """Fuzz `try_input(target, data)`, guided by the coverage of `modules` and their imports."""
    import atheris

    with atheris.instrument_imports(include=["averager"]):
        for module in modules:
            importlib.import_module(module)

    seeds = load_seeds(target)
    os.chdir(tempfile.mkdtemp(prefix="fuzz-"))
    print("Failing inputs are written to", os.getcwd())
    os.mkdir("corpus")
    for index, data in enumerate(seeds):
        Path("corpus", str(index)).write_bytes(data)
    arguments = [target, "corpus", "-timeout=20", "-rss_limit_mb=1024", *flags]
    atheris.Setup(arguments, lambda data: try_input(target, data))
    atheris.Fuzz()


def mutate_seeds(seeds, count, random_seed):
    """Yield `count` seeds with a few bytes changed, for a quick test that needs no fuzzer."""
    rng = random.Random(random_seed)
    for _ in range(count):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 3])):
            offset = rng.randrange(len(data))
            replacement = rng.choice([rng.randbytes(1), data[offset - 3 : offset - 2]])
            data[offset : offset + rng.choice([0, 1, 1, 1, 4])] = replacement
        yield bytes(data)


if __name__ == "__main__":
    parsers = [f"averager.backends.{name}" for name in ("distributed", "paddle", "safetensors")]
    run_fuzzer(parsers, load_seeds, try_input, *sys.argv[1:])
