"""Finds the format of a name, a suffix, a file or a directory, and the framework of a tensor."""

import functools
import importlib
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from averager.errors import FormatError, OptionError, Suggestion, UnknownFormatError
from averager.formats.array_backend import ArrayBackendFormat, Backend
from averager.formats.protocol import Document, Format
from averager.storage import paths
from averager.storage.files import create_corrupt_file_error
from averager.storage.places import Place


class _BuiltIn(NamedTuple):
    target: str  # below `averager.backends`, as module:attribute
    suffixes: tuple[str, ...] = ()
    hint: Callable[[Place], bool] | None = None  # the module is imported only if this is true


def _is_zip(place: Place) -> bool:
    return place.head.startswith(b"PK")


def _is_tar(place: Place) -> bool:
    return place.head.startswith(b"\x1f\x8b") or place.head[257:262] == b"ustar"


def _is_hdf5(place: Place) -> bool:
    return place.head.startswith(b"\x89HDF") or place.name.endswith(_HDF5_INDEX)


def _has_tree_metadata(place: Place) -> bool:
    return "_CHECKPOINT_METADATA" in place.names or "_METADATA" in place.names


def _may_be_deepspeed(place: Place) -> bool:
    return any(n == "latest" or n.startswith("global_step") or n.endswith("_states.pt") for n in place.names)


def _has_distcp(place: Place) -> bool:
    return any(name.endswith(".distcp") for name in place.names)


# In order of detection. Plug-ins come between the common formats and the others.
_COMMON_FILES = {
    "safetensors": _BuiltIn("safetensors:FORMAT", (".safetensors",)),
    "torch": _BuiltIn("torch:FORMAT", (".pt", ".pth", ".pth.tar", ".ckpt", ".bin")),
    "paddle": _BuiltIn("paddle:FORMAT", (".pdparams", ".pdema", ".pdz")),
}
_OTHER_FILES = {
    "keras": _BuiltIn("archives:KERAS", (".keras",), _is_zip),
    "keras-weights": _BuiltIn("keras:WEIGHTS_H5", (".weights.h5",), _is_hdf5),
    "keras-h5": _BuiltIn("keras:LEGACY_H5", (".h5", ".hdf5"), _is_hdf5),
    "nemo": _BuiltIn("archives:NEMO", (".nemo",), _is_tar),
    "zip": _BuiltIn("archives:ZIP", (".zip",), _is_zip),
    "tar": _BuiltIn("archives:TAR", (), _is_tar),
}
_COMMON_DIRECTORIES = {
    "deepspeed": _BuiltIn("deepspeed:FORMAT", hint=_may_be_deepspeed),
    "distributed": _BuiltIn("distributed:FORMAT", hint=_has_distcp),
}
_OTHER_DIRECTORIES = {
    "orbax": _BuiltIn("orbax:FORMAT", hint=_has_tree_metadata),
    "model directory": _BuiltIn("directories.model_directory:FORMAT"),
}
_FRAMEWORKS = {"torch": "averager.backends.torch.helpers", "paddle": "averager.backends.paddle.helpers"}
NESTED_FORMAT = "torch"  # stores nested lists and every dtype, and is read without its framework
NEUTRAL_SUFFIX = ".safetensors"  # for arrays that belong to no framework
MANIFEST_NAME = ".averaged"  # lists the files of a directory that averager wrote

_BUILT_INS = _COMMON_FILES | _OTHER_FILES | _COMMON_DIRECTORIES | _OTHER_DIRECTORIES
SUFFIXES = {name: built_in.suffixes for name, built_in in _BUILT_INS.items()}
_BUILT_IN_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
_HDF5_INDEX = ".weights.json"  # of Keras' shards
# Suffixes that no format owns. Content decides for the first kind; the second is never opened.
_GENERIC_SUFFIXES = (
    ".pkl",
    ".tar",
    ".th",
    ".pyth",
    ".params",
    ".chkpt",
    ".weights",
    ".checkpoint",
    _HDF5_INDEX,
)
_NON_WEIGHT_SUFFIXES = (
    *(".json", ".yaml", ".yml", ".csv", ".tsv", ".jsonl", ".txt", ".log", ".md", ".py", ".png", ".lock"),
    *(".pdopt", ".states", ".pdstates", ".extra", ".distcp"),
)
# Exports of a model, which are not averaged with it.
_EXPORT_SUFFIXES = (".msgpack", ".onnx", ".onnx_data", ".gguf", ".ot", ".tflite", ".mlmodel", ".mlpackage")
_PACKAGE_SUFFIXES = (".nemo", ".zip")
_UNWRITABLE_SUFFIXES = (*_EXPORT_SUFFIXES, ".gz", ".tgz", ".npz", ".npy", _HDF5_INDEX)
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]*$")  # not a number, as in loss=0.25


@functools.cache
def load_plugins(group: str) -> dict[str, Any]:
    """Load the entry points of `group`, and instantiate classes. A broken one is skipped with a warning."""
    from importlib.metadata import entry_points  # slow to import

    loaded = {}
    for entry_point in entry_points(group=group):
        try:
            target = entry_point.load()
            plugin = target() if isinstance(target, type) else target
            if group == "averager.backends":
                plugin = to_format(plugin)
                "".endswith(tuple(plugin.suffixes))  # fails unless they are strings
            loaded[entry_point.name] = plugin
        except (Exception, SystemExit) as error:
            logging.getLogger("averager").warning(
                "Skipping the broken plug-in %r: %r", entry_point.name, error
            )
    return loaded


def to_format(backend: Backend | Format) -> Format:
    return backend if isinstance(backend, Format) else ArrayBackendFormat(backend)


def _import_built_in(name: str) -> Format:
    module, _, attribute = _BUILT_INS[name].target.partition(":")
    found: Format = getattr(importlib.import_module(f"averager.backends.{module}"), attribute)
    return found


def _load_plugin_formats() -> dict[str, Format]:
    return load_plugins("averager.backends")


def _iter_candidates(place: Place) -> Iterator[Format]:
    def iter_hinted(table: dict[str, _BuiltIn]) -> Iterator[Format]:
        return (_import_built_in(name) for name, each in table.items() if not each.hint or each.hint(place))

    yield from iter_hinted(_COMMON_DIRECTORIES if place.is_folder else _COMMON_FILES)
    yield from _load_plugin_formats().values()
    yield from iter_hinted(_OTHER_DIRECTORIES if place.is_folder else _OTHER_FILES)


def get_format(name: str) -> Format:
    if name not in _COMMON_FILES and name in _load_plugin_formats():
        return _load_plugin_formats()[name]
    if name not in _COMMON_FILES | _OTHER_FILES:
        known = ", ".join([*_COMMON_FILES, *_OTHER_FILES, *_load_plugin_formats()])
        raise OptionError(
            f"Unknown `backend` {name!r}. Use one of {known}.", code="invalid_option", option="backend"
        )
    return _import_built_in(name)


def find_format_by_suffix(path: str, preferred: Format | None = None) -> Format | None:
    name = paths.get_name(path).lower()

    def iter_matches() -> Iterator[Format]:
        yield from (_import_built_in(key) for key in _COMMON_FILES if name.endswith(SUFFIXES[key]))
        yield from (
            found for found in _load_plugin_formats().values() if name.endswith(tuple(found.suffixes))
        )
        yield from (_import_built_in(key) for key in _OTHER_FILES if name.endswith(SUFFIXES[key]))

    return preferred if preferred and name.endswith(tuple(preferred.suffixes)) else next(iter_matches(), None)


def resolve_output_format(
    path: str, preferred: Format | None, inherited: Format | None, input_name: str = ""
) -> Format | None:
    """Return the format that the output's suffix or the caller specifies, or else that of the inputs.

    Args:
        path: The output.
        preferred: The `backend` option.
        inherited: The format of the inputs, or of the template.
        input_name: The file name of that input, whose suffix the output may share.

    Raises:
        OptionError: If the suffix would misrepresent the contents.
    """
    if by_suffix := find_format_by_suffix(path, preferred):
        return by_suffix
    output_format, name = preferred or inherited, paths.get_name(path).lower()
    if output_format is None:
        return None
    suffix = match[0] if (match := _SUFFIX.search(name)) else ""
    if name.endswith(_UNWRITABLE_SUFFIXES):
        raise _create_suffix_error(path, suffix, output_format, f"averager cannot write {suffix} files")
    if output_format.needs_suffix:
        reason = f"a {output_format.name} file is only loaded if it ends in {output_format.suffixes[0]}"
        raise _create_suffix_error(path, "", output_format, reason)
    if not suffix or preferred or input_name.lower().endswith(suffix) or suffix == f".{output_format.name}":
        return output_format
    is_generic = suffix in _GENERIC_SUFFIXES and suffix != ".pkl"  # pickle.load could not read the output
    # Directories often have dots in their names, as in model.merged.
    if not is_generic and (output_format.suffixes or _find_similar_suffix(suffix)):
        reason = f"no format has the suffix {suffix}"
        raise _create_suffix_error(path, suffix, output_format, reason, can_force=True)
    return output_format


def _find_similar_suffix(suffix: str) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(suffix, _BUILT_IN_SUFFIXES, 1, cutoff=0.85)), None)


def _create_suffix_error(
    path: str, suffix: str, output_format: Format, reason: str, *, can_force: bool = False
) -> OptionError:
    replacement = (can_force and _find_similar_suffix(suffix)) or next(iter(output_format.suffixes), "")
    suggestions = [Suggestion("use a supported name", output=path[: len(path) - len(suffix)] + replacement)]
    if can_force and output_format.name in _COMMON_FILES | _OTHER_FILES:
        purpose = f"write the {output_format.name} format under that name"
        suggestions.append(Suggestion(purpose, backend=output_format.name))
    label = paths.format_path(path)
    return OptionError(
        f"Invalid `output` {label}: {reason}.", code="unsupported_suffix", suggestions=suggestions, path=label
    )


def strip_suffix(name: str, preferred: Format | None = None) -> str:
    """Remove a checkpoint suffix from `name`. Any other ending, as in loss=0.25, is kept."""
    lower = name.lower()
    known = [*_BUILT_IN_SUFFIXES, *_GENERIC_SUFFIXES, *(preferred.suffixes if preferred else ())]
    is_known = lower.endswith(tuple(known))
    if not is_known and may_contain_weights(name) and (plugin := find_format_by_suffix(name)):
        known += plugin.suffixes
    longest = max((len(suffix) for suffix in known if lower.endswith(suffix)), default=0)
    return name[: len(name) - longest]


def is_non_weight_file(name: str) -> bool:
    """Return whether a file should not be opened as a checkpoint even if a glob matches it."""
    has_non_weight_suffix = name.lower().endswith(_NON_WEIGHT_SUFFIXES) and not name.endswith(_HDF5_INDEX)
    return has_non_weight_suffix or name.startswith((".", "events.out."))


def may_contain_weights(name: str, preferred: Format | None = None) -> bool:
    """Return whether the suffix of `name` is one that checkpoints use."""
    if is_non_weight_file(name) or "." not in name:
        return False
    known = name.lower().endswith(_BUILT_IN_SUFFIXES + _GENERIC_SUFFIXES)
    return known or find_format_by_suffix(name, preferred) is not None


def is_training_state_file(name: str) -> bool:
    """Return whether the suffix marks a file that is only needed to resume training."""
    return name.lower().endswith(".pdopt")


def is_package(name: str) -> bool:
    """Return whether the suffix marks a file that, beside other checkpoints, is an export or a backup."""
    return name.lower().endswith(_PACKAGE_SUFFIXES) or _is_legacy_hdf5(name)


def is_export(name: str) -> bool:
    """Return whether the suffix marks an export, which in a model directory duplicates the weights."""
    return _is_legacy_hdf5(name) or (
        name.lower().endswith(_EXPORT_SUFFIXES) and find_format_by_suffix(name) is None
    )


def _is_legacy_hdf5(name: str) -> bool:
    lower = name.lower()
    return lower.endswith(SUFFIXES["keras-h5"]) and not lower.endswith(SUFFIXES["keras-weights"])


def detect_format(place: Place, preferred: Format | None = None) -> Format | None:
    """Detect a format by content. The one that the suffix or the caller specifies is tried first."""
    expected = preferred if place.is_folder else find_format_by_suffix(place.path, preferred) or preferred
    if expected and expected.recognise(place):
        return expected
    return next((found for found in _iter_candidates(place) if found.recognise(place)), None)


def list_parts(directory: Place, preferred: Format | None = None) -> list[str]:
    """Return the entries that make a directory one checkpoint. Empty for any other directory."""
    found = detect_format(directory, preferred)
    return list(found.list_parts(directory)) if found else []


def load_document(place: Place, preferred: Format | None = None) -> Document:
    if place.is_folder:
        return (detect_format(place, preferred) or _import_built_in("model directory")).load(place)
    if not place.head:
        raise create_corrupt_file_error(place.label, "is empty")
    if place.head.startswith(b"version https://git-lfs"):
        raise FormatError(
            f"{place.label} is a Git LFS pointer, not the weights. Run: git lfs pull",
            code="lfs_pointer",
            path=place.label,
        )
    if found := detect_format(place, preferred) or (None if find_format_by_suffix(place.path) else preferred):
        return found.load(place)
    raise UnknownFormatError(
        f"{place.label} is in no known checkpoint format. Check the file, or install a backend for it.",
        code="unknown_format",
        path=place.label,
    )


def find_framework_helpers(value_type: type, /) -> Any:
    """Return the helpers module for the class of a tensor or a model, or None."""
    return _find_helpers_cached(value_type)


@functools.lru_cache(maxsize=256)  # it is called for every tensor
def _find_helpers_cached(value_type: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in value_type.__mro__)
    return next((import_framework_helpers(name) for name in packages if name in _FRAMEWORKS), None)


def import_framework_helpers(name: str) -> Any:
    return importlib.import_module(_FRAMEWORKS[name])
