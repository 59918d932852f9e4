"""The `Backend` protocol for formats that read whole arrays, and its adapter to `Format`."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from averager.dtypes import ITEMSIZES
from averager.engine.draft import ComputeFunction, Draft
from averager.errors import AveragerError, FormatError, OutputError
from averager.formats.protocol import Document, Format
from averager.storage import paths
from averager.storage.files import ReadBatch
from averager.storage.places import Place
from averager.tensors.geometry import Shape, TensorPart
from averager.tensors.lazy import Array, InMemoryTensor, Tensor, create_unsupported_tensor, from_numpy

_reader_slots = threading.BoundedSemaphore(64)  # each may have an open descriptor


class Reader(Protocol):
    """One file that a `Backend` has opened. It need not be thread-safe."""

    @property
    def specs(self) -> Mapping[str, tuple[Any, Sequence[int]]]:
        """Each tensor's dtype (a numpy dtype or its name) and shape."""

    def read(self, name: str, /) -> Array:
        """Return one tensor, with the dtype and the shape in `specs`."""


class Backend(Protocol):
    """The simplest way to add a file format: named arrays that are read and saved whole.

    averager handles temporary paths, syncing, renaming and error messages.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> class TextReader:
        ...     def __init__(self, path):
        ...         self.array = np.loadtxt(path)
        ...         self.specs = {"w": (self.array.dtype, self.array.shape)}
        ...
        ...     def read(self, name):
        ...         return self.array
        >>> class Text:
        ...     suffixes = (".vec",)
        ...
        ...     def open(self, path):
        ...         return TextReader(path)
        ...
        ...     def save(self, path, tensors):
        ...         np.savetxt(path, tensors["w"])
        >>> np.savetxt("a.vec", [1, 2])
        >>> np.savetxt("b.vec", [3, 4])
        >>> _ = average(["a.vec", "b.vec"], output="mean.vec", backend=Text())
        >>> np.loadtxt("mean.vec")
        array([2., 3.])
    """

    @property
    def suffixes(self) -> Sequence[str]:
        """The suffixes of its files, in lower case and with the dot."""

    def open(self, path: str, /) -> Reader:
        """Open a file, preferably without reading its values.

        Args:
            path: An absolute path or a URL.

        Returns:
            An object with `specs`, each tensor's dtype and shape by name, and `read(name)`.

        Raises:
            Exception: Of any type if the file is corrupt. averager reports it as a `FormatError`.
        """

    def save(self, path: str, tensors: Mapping[str, Array], /) -> None:
        """Write a file.

        Args:
            path: The exact path to create.
            tensors: The arrays by name. Each lookup computes one, so process them one at a time.

        Raises:
            Exception: Of any type if the tensors cannot be stored. averager reports an `OutputError`.
        """


class ArrayBackendFormat(Format):
    def __init__(self, backend: Backend) -> None:
        self.backend, self.suffixes, self.name = backend, backend.suffixes, type(backend).__name__

    def recognise(self, place: Place) -> bool:
        return not place.is_folder and place.name.lower().endswith(tuple(self.suffixes))

    def load(self, place: Place) -> Document:
        file = place.file
        path = place.path if file.is_remote else paths.make_absolute(place.path)
        source = _LazyReader(self.backend, path, file.label)
        tree: dict[str, Tensor] = {}
        try:
            for name, (declared_dtype, shape) in source.get_reader().specs.items():
                dtype = declared_dtype if isinstance(declared_dtype, str) else np.dtype(declared_dtype).name
                if dtype in ITEMSIZES:
                    tree[name] = _BackendTensor(dtype, tuple(shape), source, name)
                else:
                    tree[name] = create_unsupported_tensor(dtype)
        except Exception as error:
            raise source.create_error("the index", error) from None
        return Document(tree, self, [file])

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        tensors = {name: leaf for name, leaf in tree.items() if isinstance(leaf, Tensor)}

        def save(path: str, compute: ComputeFunction) -> None:
            try:
                self.backend.save(path, _ComputedArrays(tensors, compute))
            except (AveragerError, OSError):
                raise
            except Exception as error:
                name = paths.get_name(path)
                raise OutputError(
                    f"The {self.name} backend failed to write {name}: {error!r}. "
                    "Choose an `output` in another format.",
                    code="backend_failed",
                    path=name,
                ) from error

        return Draft({}, writers={"": save}, dropped=[str(name) for name in tree if name not in tensors])


class _LazyReader:
    """Opens a reader when it is needed, so that tensors can be pickled and few files stay open."""

    def __init__(self, backend: Backend, path: str, label: str) -> None:
        self.backend, self.path, self.label = backend, path, label
        self.lock = threading.Lock()
        self._cached_reader: Reader | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return _LazyReader, (self.backend, self.path, self.label)

    def __del__(self) -> None:
        if self._cached_reader is not None:
            _reader_slots.release()

    def get_reader(self) -> Reader:
        if self._cached_reader is not None:
            return self._cached_reader
        reader = self.backend.open(self.path)
        if _reader_slots.acquire(blocking=False):
            self._cached_reader = reader
        return reader

    def create_error(self, subject: str, error: Exception) -> FormatError:
        reason = str(error).replace(self.path, self.label)
        return FormatError(
            f"Cannot read {subject} of {self.label}: {reason}. Copy or save the file again.",
            code="corrupt_file",
            path=self.label,
        )


class _BackendTensor(Tensor):
    __slots__ = ("name", "source")
    is_splittable = False

    def __init__(self, dtype: str, shape: Shape, source: _LazyReader, name: str) -> None:
        super().__init__(dtype, shape)
        self.source, self.name = source, name

    def read(self, part: TensorPart, out: memoryview, batch: ReadBatch) -> None:
        try:
            with self.source.lock:
                tensor = from_numpy(np.asarray(self.source.get_reader().read(self.name)))
            actual, declared = (tensor.dtype, tensor.shape), (self.dtype, self.shape)
            if not isinstance(tensor, InMemoryTensor) or actual != declared:
                raise ValueError(f"the backend returned {actual}, but its specs declare {declared}")
        except Exception as error:
            raise self.source.create_error(f"tensor {self.name!r}", error) from None
        tensor.read(part, out, batch)


class _ComputedArrays(Mapping[str, Array]):
    def __init__(self, tensors: Mapping[str, Tensor], compute: ComputeFunction) -> None:
        self._tensors, self._compute = tensors, compute

    def __getitem__(self, name: str) -> Array:
        return self._compute(self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
