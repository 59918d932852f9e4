"""What tensor names indicate: the wrappers that saved them, and whether they belong to a layer."""

import re
from collections.abc import Collection, Iterator, Mapping

from averager.formats import registry
from averager.formats.words import MAIN_KEYS, normalize_key
from averager.tensors.lazy import Tensor
from averager.tensors.packed import PackedTensors
from averager.tensors.tree import KeyPath, format_key_path

type Tensors = Mapping[str, Tensor]

_PRIVATE_WRAPPERS = "_orig_mod|_forward_module|_fsdp_wrapped_module|_checkpoint_wrapped_module"
_PRIVATE_WRAPPER = re.compile(rf"(?:^|(?<=\.))(?:{_PRIVATE_WRAPPERS})\.")
_WRAPPER = re.compile(rf"(?:^|(?<=\.))(?:module|{_PRIVATE_WRAPPERS})\.")
_PARAMETER = re.compile(r"(weight|bias|kernel)$|(^|\.)weight_(orig|g|v|[ih]h\w*)$")
_VARIANCE = re.compile(r"(^|[._/])(var|variance|std)(_\d+)?$|norm\w*[./]vars[./]3$")


def iter_tensor_specs(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Yield each name with a tensor of the right dtype and shape, without unpacking `PackedTensors`."""
    if isinstance(tensors, PackedTensors):
        return ((name, tensors.get_prototype(name)) for name in tensors)
    return iter(tensors.items())


def strip_wrapper_prefixes(name: str) -> str:
    """Remove every component that a wrapper such as DataParallel may have added, to compare names."""
    return _WRAPPER.sub("", name) if "mod" in name else name


def unwrap_names(names: Collection[str]) -> list[str]:
    """Return the unwrapped model's names. "module" is a wrapper only if every name starts with it."""
    unwrapped = [_PRIVATE_WRAPPER.sub("", name) if "_mod" in name else name for name in names]
    if all(name.startswith("module.") for name in unwrapped):
        unwrapped = [name.removeprefix("module.") for name in unwrapped]
    return unwrapped if len(set(unwrapped)) == len(names) else list(names)


def index_by_stripped_name(names: Collection[str]) -> dict[str, str]:
    """Map names without wrapper prefixes to the full names. If two would collide, nothing is stripped."""
    index = {strip_wrapper_prefixes(name): name for name in names}
    return index if len(index) == len(names) else {name: name for name in names}


def is_parameter_name(name: str) -> bool:
    return _PARAMETER.search(name) is not None


def has_parameter_names(names: Collection[str]) -> bool:
    return any(map(_PARAMETER.search, names))


def is_variance(name: str) -> bool:
    return _VARIANCE.search(name) is not None


def get_name_prefix(key: KeyPath) -> str:
    """Return the prefix of a state dict's names in a flat output: "head." for head and head/model.bin."""
    components = []
    for component in key:
        *directories, name = format_key_path((component,)).split("/")
        stem = registry.strip_suffix(name)
        is_generic_file = bool(directories) and stem != name and normalize_key(stem) in MAIN_KEYS
        components += directories if is_generic_file else [*directories, stem]
    return "".join(f"{component}." for component in components)
