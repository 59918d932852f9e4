"""Keras, Orbax and archives through the command, against a loop over each format's own library."""

import io
import json
import os
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np

from benchmarks.files import reset_output_directory
from benchmarks.measure import AVERAGER, compare_speedup, run_interleaved, time_process

COUNT = 5
LAYERS = [(2048, 2048)] * 24  # 400 MB of float32
ONE_ARRAY = [(131_072, 1024)]  # 540 MB
BASELINE_PROGRAM = """import sys; sys.path.append(sys.argv[1])
from benchmarks import frameworks
frameworks.run_baseline(*sys.argv[2:])"""


def compute_mean(states):
    """In float32, one input at a time, as a careful script does."""
    total = None
    for state in states:
        if total is None:
            total = {name: np.array(array) for name, array in state.items()}
        else:
            for name, array in state.items():
                total[name] += np.asarray(array)
    return {name: np.divide(array, COUNT, out=array) for name, array in total.items()}


class KerasWeights:
    suffix, library = ".weights.h5", "h5py loop"

    def save(self, state, path):
        import h5py

        with h5py.File(path, "w") as root:
            for name, array in state.items():
                root[f"layers/{name}/vars/0"] = array

    def load(self, path):
        import h5py

        with h5py.File(path) as root:
            return {name: layer["vars/0"][()] for name, layer in root["layers"].items()}


class KerasModel(KerasWeights):
    suffix = ".keras"

    def save(self, state, path):
        super().save(state, weights := io.BytesIO())
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("config.json", "{}")
            archive.writestr("model.weights.h5", weights.getbuffer())

    def load(self, path):
        return super().load(io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5")))


class Orbax:
    suffix, library = "", "Orbax loop"

    def save(self, state, path):
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(os.path.abspath(path), {"params": state})

    def load(self, path):
        import orbax.checkpoint as ocp

        return ocp.StandardCheckpointer().restore(os.path.abspath(path))["params"]


def save_torch(state, stream):
    import torch

    torch.save({f"{name}.weight": torch.from_numpy(array) for name, array in state.items()}, stream)


def load_torch(stream):
    import torch

    return {name.removesuffix(".weight"): tensor.numpy() for name, tensor in torch.load(stream).items()}


class StableBaselines:
    suffix, library = ".zip", "zipfile and torch loop"

    def save(self, state, path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data", json.dumps({}))
            with archive.open("policy.pth", "w", force_zip64=True) as stream:
                save_torch(state, stream)

    def load(self, path):
        return load_torch(io.BytesIO(zipfile.ZipFile(path).read("policy.pth")))


class Nemo:
    suffix, library = ".nemo", "tarfile and torch loop"

    def save(self, state, path):
        save_torch(state, weights := io.BytesIO())
        with tarfile.open(path, "w") as archive:
            for name, data in {
                "./model_config.yaml": b"",
                "./model_weights.ckpt": weights.getvalue(),
            }.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))

    def load(self, path):
        with tarfile.open(path) as archive:
            return load_torch(archive.extractfile("./model_weights.ckpt"))


def run_baseline(format_name, output, *paths):
    file_format = globals()[format_name]()
    file_format.save(compute_mean(map(file_format.load, paths)), output)
    os.sync()


def create_benchmark(file_format, shapes):
    def run_benchmark(name):
        rng = np.random.default_rng(0)
        state = {f"dense_{n}": rng.standard_normal(shape, np.float32) for n, shape in enumerate(shapes)}
        paths, output = (
            [f"step{n}{file_format.suffix}" for n in range(COUNT)],
            f"out/mean{file_format.suffix}",
        )
        for path in paths:
            for array in state.values():
                array *= 1.01
            file_format.save(state, path)
        arguments = Path(__file__).parent.parent, type(file_format).__name__, output, *paths
        candidates = {
            "averager": time_process(AVERAGER, *paths, "-o", output),
            file_format.library: time_process(sys.executable, "-c", BASELINE_PROGRAM, *arguments),
        }
        yield compare_speedup(
            name,
            file_format.library,
            run_interleaved(candidates, 3, reset_output_directory, warm_up=False),
            1.5,
        )

    return run_benchmark


ROWS = {
    "Keras, 5 x 400 MB .weights.h5": create_benchmark(KerasWeights(), LAYERS),
    "Keras, 5 x 400 MB .keras": create_benchmark(KerasModel(), LAYERS),
    "Orbax, 5 x 400 MB": create_benchmark(Orbax(), LAYERS),
    "Orbax, 5 x one array of 540 MB": create_benchmark(Orbax(), ONE_ARRAY),
    "Stable-Baselines3, 5 x 400 MB .zip": create_benchmark(StableBaselines(), LAYERS),
    "NeMo, 5 x 400 MB .nemo": create_benchmark(Nemo(), LAYERS),
}
