"""Groups the tensors of an adapter by their names and shapes."""

import functools
import math
import re
import zlib
from collections.abc import Hashable, Iterator, Mapping

from averager.dtypes import FLOAT_FORMATS
from averager.errors import FormatError
from averager.formats.adapters import (
    MERGE_REMEDY,
    Adapter,
    AdapterConfig,
    FactorGroup,
    FactorReader,
    LoraModule,
    UnmeasurableMethod,
)
from averager.tensors.lazy import Array, Tensor, require_readable

from ..errors import translate_parse_errors
from . import methods

type Tensors = Mapping[str, Tensor]

METHOD_KEY = "peft_type"

# A live model has the adapter's name after the factor's, as in q_proj.lora_A.default.weight.
_DOWN_FACTOR = re.compile(
    r"(?P<stem>(?:(?P<module>.*)[._])?(?:lora(?:_embedding|_linear_layer|\d)?|(?:lora_\w+_)?adapter\.linear)"
    r"[._])(?P<side>A|a|down|in)(?P<suffix>(?:\.(?!bias$)[^.]+)?(?:\.weight)?)"
)
_UP_SIDES = {"A": "B", "a": "b", "down": "up", "in": "out"}
_MAGNITUDE = re.compile(
    r"(?P<module>.*?)(?:\.(?:lora_\w+_)?adapter)?\."
    r"(?:lora_magnitude_vector|dora_scale|(?:weight_)?magnitude|m)(?P<suffix>(?:\.[^.]+){0,2})"
)
_STACKED_EXPERTS = re.compile(r"(^|\.)experts(\.base_layer)*$")
# A factor under a name that no known library uses. "adapter" alone does not imply a product: most modules
# of that name have an activation between their layers.
_CUSTOM_FACTOR = re.compile(
    r".*(?:(?i:lora)(?![a-z])|low_?rank|adapter(?=\.linear_))(?:\w*\.){0,2}?\w*?"
    r"(?:(?<![A-Z])([AB])|(?<![a-z])([ab]|down|up|in|out|left|right))(?![a-zA-Z])"
)
_SUB_ROLE = re.compile(r"\.(X[du]|vector_[ab]|\d+)$")  # of GLoRA, PSOFT and AdaMSS
# Updates that depend on the base weights or on the layer's input, or that select among their parameters.
_UNMEASURABLE = re.compile(r"\b(?:(vblora)_logits|(deft)_P|(peanut|lily)_A|(poly)_lora_A|(osf)_svd_params)")
# Indices and frozen bases, which determine the meaning of the trained tensors.
_FROZEN = re.compile(
    r"\b((shira|paca|supertuning|waveft|unilora|frod_s)_indices\w*|(p?vera|randlora)_[AB]|tinylora_[ABP]"
    r"|frod_V|adamss_newB)\b"
)
_SCALE_SUFFIXES = ("scaling", "lora_alpha", "lora_scale", "lora_scaling")


def group_tensors(tensors: Tensors, label: str, config: AdapterConfig) -> Adapter:
    """Return what the names and shapes specify. `config` has the parameters of nonlinear methods."""
    all_names = "\n".join(tensors)
    if match := _UNMEASURABLE.search(all_names):
        method_name = match[match.lastindex or 0].upper()
        return Adapter(unmeasurable=UnmeasurableMethod(method_name, METHOD_KEY))
    magnitudes = _find_magnitudes(tensors)
    groups = [
        group
        for method in methods.METHODS
        if re.search(rf"\b({method.marker})\b", all_names)
        or (method is methods.LORA and config.get("use_bdlora"))
        for group in _find_method_groups(method, tensors, magnitudes, label, config)
    ]
    grouped_names = {name for group in groups for name in group.tensor_names.values()}
    pairs = [
        _create_module(match, up, tensors, magnitudes, label)
        for match, up in _find_pairs(tensors)
        if up not in grouped_names
    ]
    modules = list(filter(None, pairs))
    adapter = Adapter(settings=_read_constants(tensors, all_names, modules, label))
    if not groups and (not modules or len(modules) < len(pairs)):
        return adapter._replace(groups=list(_find_custom_groups(tensors)))
    if groups:
        return adapter._replace(groups=[*groups, *map(create_product_group, modules)])
    return adapter._replace(modules=modules)


def create_product_group(module: LoraModule) -> FactorGroup:
    roles = (module.down, module.up) if module.transposed else (module.up, module.down)
    sample_update = functools.partial(methods.sample_product, up="left", down="right")
    return FactorGroup(module.name, {"left": roles[0], "right": roles[1]}, sample_update, module.magnitude)


def convert_to_groups(adapter: Adapter) -> Adapter:
    """Return the adapter with its LoRA modules restricted to an elementwise mean."""
    return adapter._replace(modules=(), groups=[*adapter.groups, *map(create_product_group, adapter.modules)])


def has_uncounted_experts(adapter: Adapter) -> bool:
    """Only a config or a live model specifies how many experts are stacked in a pair of factors."""
    return any(module.scale is None and _STACKED_EXPERTS.search(module.name) for module in adapter.modules)


def read_scalar(name: str, tensors: Tensors, label: str) -> float:
    require_readable(tensors[name], name, label)
    value = float(tensors[name].to_numpy().item()) if tensors[name].size == 1 else math.nan
    if not math.isfinite(value):
        raise FormatError(
            f"{label}: tensor {name!r} must be one finite number. Omit this checkpoint.",
            code="invalid_alpha",
            path=label,
            tensor=name,
        )
    return value


def _read_constants(
    tensors: Tensors, all_names: str, modules: list[LoraModule], label: str
) -> dict[str, Hashable]:
    """Return the checksums of frozen tensors, and the scales that a custom layer stores as buffers."""
    constants: dict[str, Hashable] = {}
    checksums: dict[Hashable, str] = {}  # a live model repeats a shared basis in every layer
    for name in filter(_FROZEN.search, tensors) if _FROZEN.search(all_names) else ():
        tensor = tensors[name]
        if tensor.identity not in checksums:
            require_readable(tensor, name, label)
            checksums[tensor.identity] = f"CRC-32 {zlib.crc32(tensor.read_array().tobytes()):08x}"
        constants[name] = checksums[tensor.identity]
    for name in (f"{module.name}.{suffix}" for module in modules for suffix in _SCALE_SUFFIXES):
        if name in tensors and tensors[name].size == 1:
            constants[name] = read_scalar(name, tensors, label)
    return constants


def _get_adapter_name(suffix: str) -> str:
    return suffix.removesuffix(".weight")


def _find_magnitudes(tensors: Tensors) -> dict[tuple[str, str], str]:
    """Return the names of DoRA's vectors by module and adapter name."""
    candidates = (name for name in tensors if "magnitude" in name or name.endswith((".m", "dora_scale")))
    matches = filter(None, map(_MAGNITUDE.fullmatch, candidates))
    return {(match["module"], _get_adapter_name(match["suffix"])): match[0] for match in matches}


def _find_method_groups(
    method: methods.Method,
    tensors: Tensors,
    magnitudes: Mapping[tuple[str, str], str],
    label: str,
    config: AdapterConfig,
) -> Iterator[FactorGroup]:
    def sample_update(read: FactorReader) -> Array:
        with translate_parse_errors(label, "adapter"):  # a tensor of the group is missing or malformed
            return method.sample_update(read, config)

    pattern = re.compile(rf"(?:(?P<module>.*)\.)?(?P<role>{method.roles})(?P<suffix>(?:\.[^.]+)*)")
    groups: dict[tuple[str, str], dict[str, str]] = {}
    for match in filter(None, map(pattern.fullmatch, tensors)):
        if _is_factor(match[0], tensors[match[0]]):
            role, suffix = match["role"], match["suffix"]
            if role.startswith(("glora", "psoft", "adamss")) and (sub_role := _SUB_ROLE.search(suffix)):
                role, suffix = role + sub_role[0], suffix[: sub_role.start()]
            groups.setdefault((match["module"] or "", _get_adapter_name(suffix)), {})[role] = match[0]
    for key, names in groups.items():
        is_marked = any(re.fullmatch(method.marker, role.partition(".")[0]) for role in names)
        if is_marked or (method is methods.LORA and config.get("use_bdlora")):
            yield FactorGroup("".join(key), names, sample_update, magnitudes.get(key))


def _find_custom_groups(tensors: Tensors) -> Iterator[FactorGroup]:
    """Yield the pairs of names that differ only in the side of a product."""
    groups: dict[str, list[str]] = {}
    for name in sorted(tensors):
        if (match := _CUSTOM_FACTOR.match(name)) and _is_factor(name, tensors[name]):
            start, end = match.span(match.lastindex or 0)
            groups.setdefault(f"{name[:start]}*{name[end:].removesuffix('.weight')}", []).append(name)
    for key, names in groups.items():
        for pair in zip(names[::2], names[1::2], strict=False):
            yield FactorGroup(key, {name: name for name in pair}, methods.sample_inferred_product)


def _is_factor(name: str, tensor: Tensor) -> bool:
    is_auxiliary = name.endswith((".bias", "_bias", ".alpha", "lora_alpha")) or "magnitude" in name
    return tensor.dtype in FLOAT_FORMATS and tensor.size > 0 and not is_auxiliary


def _find_pairs(tensors: Tensors) -> Iterator[tuple[re.Match[str], str]]:
    for match in filter(None, map(_DOWN_FACTOR.fullmatch, tensors)):
        up = match["stem"] + _UP_SIDES[match["side"]] + match["suffix"]
        if up in tensors:
            yield match, up


def _create_module(
    match: re.Match[str], up: str, tensors: Tensors, magnitudes: Mapping[tuple[str, str], str], label: str
) -> LoraModule | None:
    """Return None unless the update is the plain product of the two factors."""
    name, down = match["module"] or "", match[0]
    down_shape, up_shape = tensors[down].shape, tensors[up].shape
    match down_shape, up_shape:
        case [rank, _, _, *_], [_, group_rank, 1, *_] if 0 < group_rank < rank:
            raise FormatError(
                f"{label}: {down!r} adapts a grouped convolution, whose update is not a plain product. "
                + MERGE_REMEDY,
                code="unsupported_adapter",
                path=label,
                tensor=down,
            )
    if min(len(down_shape), len(up_shape)) < 2 or 0 in (*down_shape, *up_shape) or _find_bias(down, tensors):
        return None
    is_standard = down_shape[0] == up_shape[1] and math.prod(up_shape[2:]) == 1
    transposed = len(down_shape) == len(up_shape) == 2 and down_shape[1] == up_shape[0]
    if is_standard and transposed:  # a square layer: the rank of a bare parameter is its shorter axis
        is_bare_parameter = not down.endswith(".weight") and "lora_embedding" not in down
        transposed = is_bare_parameter and down_shape[1] < down_shape[0]
    if not (is_standard or transposed):
        return None
    return LoraModule(
        name,
        down,
        up,
        rank=down_shape[1] if transposed else down_shape[0],
        transposed=transposed,
        bias=_find_bias(up, tensors),
        magnitude=magnitudes.get((name, _get_adapter_name(match["suffix"]))),
    )


def _find_bias(factor: str, tensors: Tensors) -> str | None:
    name = factor.removesuffix("weight") + "bias"
    return name if name in tensors else None
