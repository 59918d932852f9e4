"""Reads text, JSON and YAML files within size limits, without executing anything."""

import contextlib
import functools
import io
import json
from collections.abc import Iterator
from typing import Any, TextIO

from averager.errors import FormatError
from averager.storage.files import BLOCK_BYTES, File, Region, create_corrupt_file_error, open_descriptors
from averager.storage.streams import RegionStream

MAX_TEXT_BYTES = 64 << 20
MAX_YAML_BYTES = 2 << 20  # its parser is a hundred times slower
_PREFIX_BYTES = 64 << 10


@contextlib.contextmanager
def open_bytes(file: File) -> Iterator[io.BufferedReader]:
    """Open a stream that ends at `file.size`, even if a trainer appends to the file meanwhile."""
    with open_descriptors([file]) as descriptors:
        yield io.BufferedReader(RegionStream(Region.from_file(file), descriptors.get(file)), BLOCK_BYTES)


@contextlib.contextmanager
def open_text(file: File, limit: int = MAX_TEXT_BYTES) -> Iterator[TextIO]:
    """Open a UTF-8 stream with universal newlines."""
    _check_size(file, limit)
    with open_bytes(file) as stream:
        yield io.TextIOWrapper(stream, "utf-8-sig", "replace")


def read_text_prefix(file: File) -> str:
    """Return enough of the text to detect its format."""
    return _decode_prefix(file, min(file.size, _PREFIX_BYTES)).replace("\r\n", "\n").replace("\r", "\n")


def read_text(file: File, limit: int = MAX_TEXT_BYTES) -> str:
    _check_size(file, limit)
    return _decode_prefix(file, file.size)


def _check_size(file: File, limit: int) -> None:
    if file.size > limit:
        raise FormatError(
            f"{file.label} has {file.size:,} bytes, but the limit for its type is {limit >> 20} MB.",
            code="limit_exceeded",
            path=file.label,
        )


def _decode_prefix(file: File, size: int) -> str:
    text = file.read(0, size).decode("utf-8-sig", "replace").rstrip("\0")  # a crash may leave NULs
    if "\0" in text:
        raise FormatError(
            f"{file.label} is not UTF-8 text; it may be UTF-16 or a workbook. Save it as UTF-8.",
            code="invalid_encoding",
            path=file.label,
        )
    return text


def read_json(file: File) -> Any:
    try:
        return json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        problem = f"is not valid JSON: {error}"
        raise create_corrupt_file_error(file.label, problem, "Repair or remove it") from None


def read_yaml(file: File, *, keep_tags: bool = False) -> Any:
    """Without `keep_tags`, a tagged mapping loses its tag, and any other tagged value is None."""
    import yaml

    try:
        return yaml.load(read_text(file, MAX_YAML_BYTES), _create_yaml_loader(keep_tags))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, RecursionError):
        raise create_corrupt_file_error(file.label, "is not valid YAML", "Repair or remove it") from None


@functools.cache
def _create_yaml_loader(keep_tags: bool) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads a tagged object as plain data instead of rejecting the file."""

    def construct_untagged(loader: Loader, tag: str, node: yaml.Node) -> Any:
        return loader.construct_mapping(node) if isinstance(node, yaml.MappingNode) else None

    def construct_tagged(loader: Loader, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {"_target_": tag, **loader.construct_mapping(node)}
        return [tag, loader.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value]

    Loader.add_multi_constructor("", construct_tagged if keep_tags else construct_untagged)
    return Loader
