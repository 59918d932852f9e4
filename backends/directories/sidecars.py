"""Writes the sidecar files of an output: copied, or restated so that they are true of the average."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from averager.dtypes import FLOAT_FORMATS
from averager.engine.draft import Draft, Segment
from averager.errors import FormatError, OutputError
from averager.formats import registry
from averager.formats.words import EPOCH_KEYS, STEP_KEYS
from averager.storage.files import create_corrupt_file_error
from averager.storage.places import Place
from averager.storage.text import read_yaml
from averager.tensors.lazy import Stored, Tensor
from averager.tensors.tree import TreeWalker, to_builtin_value

from ..errors import StoredCallError

MAX_DIRECTORY_DEPTH = 6
_PROGRESS_KEYS = {"unixtime", *STEP_KEYS, *EPOCH_KEYS}


def merge_draft(draft: Draft, part: Draft, path: str = "") -> None:
    """Add the file or directory of `part` to the directory of `draft`, at `path`."""

    def join_path(name: str) -> str:
        return f"{path}/{name}".strip("/")

    draft.files |= {join_path(name): segments for name, segments in part.files.items()}
    draft.writers |= {join_path(name): writer for name, writer in part.writers.items()}
    draft.dropped += map(join_path, part.dropped)
    draft.foreign |= part.foreign


def encode_json(value: Any) -> list[Segment]:
    return [json.dumps(value, indent=2).encode() + b"\n"]


def check_directory_depth(directory: Place, path: str) -> None:
    if path.count("/") >= MAX_DIRECTORY_DEPTH:
        raise FormatError(
            f"{directory.label} is more than {MAX_DIRECTORY_DEPTH} directories deep in its checkpoint. "
            "Move it out of the checkpoint.",
            code="limit_exceeded",
            path=directory.label,
        )


def copy_sidecar(source: Place, path: str) -> Iterator[tuple[str, list[Segment]]]:
    """Yield the output path and the content of a file, or of each file in a directory."""
    if source.is_folder:
        check_directory_depth(source, path)
        for name in source.names:
            yield from copy_sidecar(source / name, f"{path}/{name}")
    else:
        _reject_stored_calls(source)
        yield path, [Stored.from_region(source.region)]


def _reject_stored_calls(sidecar: Place) -> None:
    """A sidecar file may be a pickle. Drafting it finds the functions that loading it would call."""
    if registry.is_non_weight_file(sidecar.name) or not sidecar.head.startswith((b"\x80", b"PK")):
        return
    try:
        if format := registry.detect_format(sidecar):
            document = format.load(sidecar)
            format.draft(document.tree, document)
    except StoredCallError as error:
        details = error.details | {"path": sidecar.label}
        message = f"Cannot copy {sidecar.label}. {error.message}"
        raise OutputError(message, code=error.code, suggestions=error.suggestions, **details) from None
    except (FormatError, OutputError):
        pass  # the file is only copied, so its format need not be writable


def update_config_dtypes(tree: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `tree` with the new dtype of the weights in each config.json, since loaders cast to that."""
    updated = {}
    for path, node in tree.items():
        directory, _, name = path.rpartition("/")
        if name != "config.json":
            continue
        siblings = {key: child for key, child in tree.items() if key.rpartition("/")[0] == directory}
        if (dtype := _find_new_dtype(siblings)) and isinstance(config := to_builtin_value(node), dict):
            updated[path] = replace_config_dtype(config, dtype)
    return {**tree, **updated}


def replace_config_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return `config` with `dtype` wherever it, or a config nested in it, specifies one."""
    nested = {
        name: replace_config_dtype(value, dtype)
        for name, value in config.items()
        if name.endswith("_config") and isinstance(value, dict)
    }
    return config | dict.fromkeys(config.keys() & {"dtype", "torch_dtype"}, dtype) | nested


def _find_new_dtype(tree: Mapping[str, Any]) -> str | None:
    """Return the dtype that all weights have, if the newest input had another."""
    leaves = TreeWalker("the output").iter_leaves(tree)
    weights = [leaf for _, leaf in leaves if isinstance(leaf, Tensor) and leaf.dtype in FLOAT_FORMATS]
    output_dtypes = {tensor.dtype for tensor in weights}
    input_dtypes = {getattr(tensor, "inputs", [tensor])[-1].dtype for tensor in weights}
    return weights[0].dtype if len(output_dtypes) == 1 and input_dtypes != output_dtypes else None


def draft_speechbrain_record(record: Place) -> Draft:
    """Keep the time, counters and flags of a CKPT.yaml. Every other number in it is a score."""
    import yaml  # slow to import

    fields = read_yaml(record.file)
    if not isinstance(fields, dict):
        raise create_corrupt_file_error(record.label, "is not a YAML mapping", "Repair or remove it")
    kept = {
        name: value
        for name, value in fields.items()
        if name in _PROGRESS_KEYS or isinstance(value, bool | str)
    }
    dropped = [f"{record.name}/{name}" for name in fields if name not in kept]
    return Draft({record.name: [yaml.safe_dump(kept, sort_keys=False).encode()]}, dropped=dropped)
