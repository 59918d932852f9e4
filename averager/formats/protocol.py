"""The protocol of every format, whether its checkpoints are files, directories or archives."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from averager.engine.draft import Draft
from averager.errors import OutputError, Suggestion
from averager.storage.files import File
from averager.storage.places import Place
from averager.storage.text import read_json
from averager.tensors.lazy import Tensor
from averager.tensors.tree import OpaqueObject, TreeWalker, format_key_path


@dataclass(eq=False)
class SidecarFile(OpaqueObject):
    """A file or a subdirectory of a checkpoint that contains no weights, and is copied unchanged.

    A plain dict that replaces it in the tree is written as JSON.
    """

    place: Place

    def to_builtin_value(self) -> Any:
        """Parse a JSON file, on each call. Returns None for any other file."""
        is_json = self.place.name.endswith(".json") and not self.place.is_folder
        return read_json(self.place.file) if is_json else None


@dataclass
class Document:
    """An opened checkpoint, none of whose tensors has been read.

    Attributes:
        tree: Nested dicts and lists, whose leaves are lazy tensors and plain values.
        format: The format that loaded it. None for a mapping in memory.
        files: Every file that its tensors are read from. The job fails if one of them changes.
        details: Any value that the format needs in `draft`.
        is_average: Whether it has the label that `draft` writes with `mark=True`.
        settings: Values that must be equal in all inputs that have them. The mapping may be lazy.
        notes: Remarks for the plan.
        facts: A step or scores that are stored outside the tree.
        required: Globs of the keys without which the format's own loader fails.
        parts: For a directory, its entries with weights, by path. Each is the `like` of its own draft.
        omitted: Paths that were listed but are not in `tree`, and so never reach an output.

    Example:
        >>> import numpy as np
        >>> from averager.formats import Document, Place, Stored
        >>> np.float32([1, 2]).tofile("weights.raw")
        >>> region = Place("weights.raw").region
        >>> document = Document({"w": Stored("float32", [2], region, 0)}, None, [region.file])
        >>> document.tree["w"].to_numpy()
        array([1., 2.], dtype=float32)
    """

    tree: Any
    format: "Format | None"
    files: list[File]
    details: Any = None
    is_average: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    required: Sequence[str] = ()
    parts: Mapping[str, "Document"] = field(default_factory=dict)
    omitted: Sequence[str] = ()


class Format:
    """The base class of a format that is read by byte range.

    A subclass specifies where the bytes of each tensor are, and averager reads and writes them.

    Attributes:
        name: The name in messages.
        suffixes: The suffixes of its files, in lower case. A format of directories has none.
        needs_suffix: Whether its own loader rejects a file without one of `suffixes`.
        is_single_part: Whether, as a subdirectory of a checkpoint, it is one part and not one for each file.
        framework: The framework whose tensor names and memory layouts it uses, if that is certain.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> from averager.formats import Document, Draft, Format, Stored
        >>> class Vector(Format):
        ...     name, suffixes = "vector", (".vec",)
        ...
        ...     def recognise(self, place):
        ...         return place.head.startswith(b"VEC1")
        ...
        ...     def load(self, place):
        ...         tensor = Stored("float32", [place.file.size // 4 - 1], place.region, 4)
        ...         return Document({"w": tensor}, self, [place.file])
        ...
        ...     def draft(self, tree, like, *, mark=False):
        ...         return Draft({"": [b"VEC1", tree["w"]]})
        >>> states = [{"w": np.float32([1, 2])}, {"w": np.float32([3, 4])}]
        >>> average(states, output="mean.vec", backend=Vector())["w"]
        array([2., 3.], dtype=float32)
    """

    name: str
    suffixes: Sequence[str] = ()
    needs_suffix = False
    is_single_part = True
    framework = ""

    def recognise(self, place: Place) -> bool:
        """Return whether a file (by its `head`) or a directory (by its `names`) is one checkpoint."""
        raise NotImplementedError

    def list_parts(self, directory: Place, /) -> Sequence[str]:
        """Return the entries of a recognised directory that belong to it, the most specific first."""
        return list(directory.names)

    def load(self, place: Place) -> Document:
        """Index a checkpoint without reading its tensors.

        Args:
            place: A file or a directory that `recognise` accepted.

        Returns:
            A document whose tensors refer to regions of its files.

        Raises:
            FormatError: If the checkpoint is corrupt.
        """
        raise NotImplementedError

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        """Lay out an output without computing its tensors.

        Args:
            tree: What to write. If `like` is None, it is a flat dict of tensors.
            like: The newest input, or None if that is in another format.
            mark: Whether to write a label that `load` reports as `is_average`.

        Returns:
            The segments of each output file.

        Raises:
            OutputError: If the format cannot store `tree`.
        """
        raise NotImplementedError

    def require_dtypes(self, tree: Any, supported: Container[str]) -> None:
        """Raise `OutputError` if a tensor in `tree` has a dtype that is not in `supported`."""
        for key, leaf in TreeWalker("the output").iter_leaves(tree):
            if isinstance(leaf, Tensor) and leaf.dtype not in supported:
                name, can_widen = format_key_path(key), "float" in leaf.dtype and "float32" in supported
                raise OutputError(
                    f"The {self.name} format cannot store tensor {name!r}, which is {leaf.dtype}. "
                    "Choose an `output` in another format.",
                    code="unsupported_dtype",
                    suggestions=[Suggestion("convert it", dtype="float32")] if can_widen else [],
                    tensor=name,
                    dtype=leaf.dtype,
                )
