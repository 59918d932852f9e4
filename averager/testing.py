"""The conformance suite for formats, which pytest collects from a subclass."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from averager import AveragerError, Backend, average
from averager.dtypes import get_numpy_dtype
from averager.engine.job import Job
from averager.formats.protocol import Format
from averager.formats.registry import to_format
from averager.storage.places import Place
from averager.tensors.lazy import Array, from_numpy


class BackendConformance:
    """The tests that every format must pass. Subclass it in a pytest file, and set `backend`.

    Attributes:
        backend: The `Backend` or the `Format` under test.
        dtypes: The names of the dtypes that it can store.

    Example:
        >>> from pathlib import Path
        >>> from averager.backends import safetensors
        >>> from averager.testing import BackendConformance
        >>> class TestSafetensors(BackendConformance):
        ...     backend = safetensors.FORMAT
        ...     dtypes = (*BackendConformance.dtypes, "bfloat16")
        >>> TestSafetensors().test_dtypes_round_trip(Path.cwd())  # pytest calls each test like this
    """

    backend: Backend | Format
    dtypes: Sequence[str] = ("float64", "float32", "float16", "int64", "int32", "uint8", "bool")

    def _get_path(self, directory: Path, name: str) -> Path:
        return directory / (name + next(iter(self.backend.suffixes), ""))

    def _save_arrays(self, directory: Path, name: str, arrays: Mapping[str, Array]) -> str:
        path = self._get_path(directory, name)
        tensors = {name: from_numpy(array) for name, array in arrays.items()}
        Job().write_draft(to_format(self.backend).draft(tensors, None), str(path))
        assert path.exists(), "save must write exactly the path that it is given"
        return str(path)

    def _load_tree(self, path: str) -> Any:
        return to_format(self.backend).load(Place.from_path(path)).tree

    def _check_round_trip(self, directory: Path, arrays: Mapping[str, Array]) -> None:
        tensors = self._load_tree(self._save_arrays(directory, "saved", arrays))
        assert sorted(tensors) == sorted(arrays)
        for name, array in reversed(list(arrays.items())):
            assert (tensors[name].dtype, tensors[name].shape) == (array.dtype.name, array.shape), name
            assert tensors[name].to_numpy().tobytes() == array.tobytes(), name

    def test_suffixes_are_valid(self) -> None:
        assert self.backend.suffixes or isinstance(self.backend, Format)  # which may be one of directories
        assert not isinstance(self.backend.suffixes, str)
        assert all(suffix.startswith(".") and suffix == suffix.lower() for suffix in self.backend.suffixes)

    def test_dtypes_round_trip(self, tmp_path: Path) -> None:
        values = np.random.default_rng(0).uniform(0, 100, (3, 5))
        self._check_round_trip(tmp_path, {name: values.astype(get_numpy_dtype(name)) for name in self.dtypes})

    def test_shapes_and_strides_round_trip(self, tmp_path: Path) -> None:
        cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
        views = {
            "scalar": cube[1, 2, 3, ...],
            "empty": cube[:0],
            "transposed": cube.T,
            "strided": cube[..., ::2],
        }
        self._check_round_trip(tmp_path, views)

    def test_names_round_trip(self, tmp_path: Path) -> None:
        names = ["layer.0.weight", "with space", "a/b", "gewicht.größe", "file"]
        self._check_round_trip(tmp_path, {name: np.full(2, i, np.float32) for i, name in enumerate(names)})

    def test_averages_file_to_file(self, tmp_path: Path) -> None:
        ramp = np.arange(300_000, dtype=np.float32)
        inputs = [
            self._save_arrays(tmp_path, name, {"w": ramp + shift}) for name, shift in (("a", 0), ("b", 2))
        ]
        output = str(self._get_path(tmp_path, "mean"))
        result = average(inputs, output=output, backend=self.backend)
        assert np.array_equal(result["w"], ramp + 1)
        assert np.array_equal(self._load_tree(output)["w"].to_numpy(), ramp + 1)

    def test_truncated_file_raises(self, tmp_path: Path) -> None:
        path = Path(self._save_arrays(tmp_path, "truncated", {"w": np.arange(10_000, dtype=np.float32)}))
        largest = max(filter(Path.is_file, [path, *path.rglob("*")]), key=os.path.getsize)
        os.truncate(largest, os.path.getsize(largest) // 2)
        try:
            average([path], backend=self.backend)
        except AveragerError as error:
            assert path.name in str(error)
        else:
            raise AssertionError("a truncated file was read without an error")
