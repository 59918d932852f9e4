"""PEFT's config: which keys must agree, the rank and scale of each module, and the config for a new rank."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from averager.errors import FormatError
from averager.formats.adapters import MERGE_REMEDY, Adapter, AdapterConfig, LoraModule, UnmeasurableMethod
from averager.formats.words import make_word_set

from . import names

CONFIG_FILE_NAME = "adapter_config.json"
WEIGHTS_FILE_STEM = "adapter_model"

_BASE_MODEL_PREFIX = "base_model.model."
_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_ATTENTION_OUTPUT = ".base_layer.out_proj"  # of MultiheadAttention, which gives it its own rank and alpha
_MAX_TARGET_PARAMETERS = 6  # of one layer; real layers have two to four

# Keys that do not affect inference, or whose effect is visible in the tensor names. So is every *dropout.
_HARMLESS_KEYS = make_word_set(
    "peft_version inference_mode auto_mapping runtime_config runtime_offload_base_weight progressbar "
    "megatron_core eva_config fan_in_fan_out target_modules exclude_modules layers_to_transform "
    "layers_pattern modules_to_save modules_to_tie target_modules_to_tie"
)
SIZE_KEYS = make_word_set("r lora_alpha rank_pattern alpha_pattern use_rslora")
_OPTIONAL_KEYS = ("base_model_name_or_path", "revision", "task_type")  # compared where both inputs set them
_UNORDERED_KEYS = ("target_parameters", "feedforward_modules")
_DEFAULTS = {"bias": "none", "qalora_group_size": 16}  # which a config of an older release omits
# These initialise only the factors. Any other value is assumed to modify the base weights on loading.
_FACTOR_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

# The stored tensors are used as they are, or the update is linear in them.
_LINEAR_METHODS = make_word_set(
    "BEFT C3A CARTRIDGE CPT FOURIERFT FROD IA3 LN_TUNING MISS PACA PREFIX_TUNING PROMPT_TUNING P_TUNING "
    "SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS WAVEFT"
)
# `methods.METHODS` has the update of these.
_NONLINEAR_METHODS = make_word_set(
    "ADALORA ADAMSS ADAPTION_PROMPT BOFT DELORA GLORA GRALORA HIRA HRA LOHA LOKR LORA "
    "MULTITASK_PROMPT_TUNING OFT PSOFT PVERA RANDLORA ROAD UNILORA VERA"
)


def get_method(config: AdapterConfig) -> str:
    return str(config.get(names.METHOD_KEY) or "LORA").upper()


def strip_model_prefix(name: str) -> str:
    """Return the name of a module within the base model."""
    return _WRAPPER.sub("", name).split(_BASE_MODEL_PREFIX, 1)[-1]


def apply_config(adapter: Adapter, config: AdapterConfig, name: str = "") -> Adapter:
    """Add what `config` specifies apart from scales. `name` distinguishes several configs of one input."""
    method, reason = get_method(config), _get_fixed_rank_reason(config)
    optional = {key: config[key] for key in _OPTIONAL_KEYS if config.get(key)}
    if "base_model_name_or_path" in optional:
        optional["base_model_name_or_path"] = normalize_model_name(optional["base_model_name_or_path"])
    alpha = config.get("lora_alpha")
    adapter = adapter._replace(
        configs={**adapter.configs, name: normalize_config(config)},
        settings={**adapter.settings, **{f"{name}.{key}".lstrip("."): v for key, v in optional.items()}},
        alpha=alpha if not name and isinstance(alpha, int | float) else None,
        fixed_rank_reason=adapter.fixed_rank_reason or reason,
        modifies_base=adapter.modifies_base or _get_base_initialization(config) is not None,
    )
    if config.get("arrow_config"):
        return adapter._replace(unmeasurable=UnmeasurableMethod("Arrow", names.METHOD_KEY))
    if method not in _LINEAR_METHODS | _NONLINEAR_METHODS:
        return adapter._replace(unmeasurable=UnmeasurableMethod(method, names.METHOD_KEY))
    if method != "LORA" and not name:
        adapter = names.convert_to_groups(adapter)
    return adapter._replace(is_linear=method in _LINEAR_METHODS)


def normalize_config(config: AdapterConfig) -> dict[str, Any]:
    """Return the keys that must agree between inputs, without those that have their default value."""
    method = get_method(config)
    is_plain_lora = method == "LORA" and not (config.get("use_bdlora") or config.get("kasa_config"))
    handles_sizes = is_plain_lora and not _get_fixed_rank_reason(config)
    values = {**config, names.METHOD_KEY: method, "init_lora_weights": _get_base_initialization(config)}
    normalized = {}
    for key, value in sorted(values.items()):
        is_harmless = key in _HARMLESS_KEYS or key.endswith("dropout") or key.startswith("_")
        is_handled = key in _OPTIONAL_KEYS or (handles_sizes and key in SIZE_KEYS)
        is_random_init = value is True and key.startswith("init_")
        is_default = value is False or value in (None, "", [], {}, _DEFAULTS.get(key))
        if not (is_harmless or is_handled or is_random_init or is_default):
            normalized[key] = sorted(value) if key in _UNORDERED_KEYS and isinstance(value, list) else value
    return normalized


def _get_base_initialization(config: AdapterConfig) -> str | None:
    initialization = str(config.get("init_lora_weights")).lower()
    return None if initialization in _FACTOR_INITIALIZATIONS else initialization


def _get_fixed_rank_reason(config: AdapterConfig) -> str:
    if initialization := _get_base_initialization(config):
        return f"init_lora_weights={initialization!r} modifies the base weights depending on the rank"
    return "the samplers of MonteCLoRA have the adapter's rank" if config.get("monteclora_config") else ""


def normalize_model_name(path: str) -> str:
    """Return the same name for a Hub repository, its cache directory and a local copy."""
    directory = re.sub(r"/snapshots/\w+$", "", path.replace("\\", "/").rstrip("/"))
    return re.split("/|--", directory)[-1].lower()


def create_config(config: AdapterConfig, rank: int) -> dict[str, Any]:
    """Return `config` with `rank` and a scale of 1 for every module."""
    # On loading, PEFT appends patterns that double the rank of fused experts. The first match wins.
    patterns = {".*": rank} if config.get("target_parameters") else {}
    sizes = {"r": rank, "lora_alpha": rank, "rank_pattern": patterns, "alpha_pattern": patterns}
    updated = {**config, **sizes, "use_rslora": False}
    # Loading repeats the initialisation before it overwrites the factors, and some reject certain ranks.
    if str(config.get("init_lora_weights")).lower() in ("eva", "orthogonal", "mica"):
        updated |= {"init_lora_weights": True} | dict.fromkeys(config.keys() & {"eva_config"})
    return updated


def double_legacy_scales(adapter: Adapter, config: AdapterConfig) -> Adapter:
    """Before 0.22, PEFT applied the out_proj update of MultiheadAttention twice. It still loads it so."""
    version = str(config.get("peft_version") or "0")
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    doubled = {module for module in adapter.modules if module.name.endswith(_ATTENTION_OUTPUT)}
    if not doubled or release >= (0, 22) or (release >= (0, 21, 1) and "dev" in version):
        return adapter
    modules = [
        module._replace(scale=2 * module.scale) if module in doubled and module.scale else module
        for module in adapter.modules
    ]
    reason = "an adapter of MultiheadAttention from PEFT before 0.22 is rescaled on loading"
    return adapter._replace(modules=modules, fixed_rank_reason=adapter.fixed_rank_reason or reason)


def add_scales(
    modules: Sequence[LoraModule], config: AdapterConfig, label: str, prefix: str = ""
) -> Iterator[LoraModule]:
    """Yield the modules with the rank, scale and expert count from `config`. Their names have `prefix`."""
    by_layer: dict[str, list[LoraModule]] = {}
    for module in modules:  # each additional target parameter of a layer wraps that layer again
        name = strip_model_prefix(module.name.removeprefix(prefix))
        by_layer.setdefault(re.sub(r"(\.base_layer)+$", "", name), []).append(module)
    for layer, layer_modules in by_layer.items():
        sizes = _match_sizes(layer, layer_modules, config, label)
        for module, (rank, alpha) in zip(layer_modules, sizes, strict=True):
            scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
            yield module._replace(rank=rank, scale=scale, experts=module.rank // rank)


def _match_sizes(
    layer: str, modules: Sequence[LoraModule], config: AdapterConfig, label: str
) -> Sequence[tuple[int, float]]:
    """Return the rank and alpha of each module of one layer.

    Factors are not named after their target parameter. But all parameters of a layer have the same number
    of experts, which determines the assignment of ranks.
    """
    parameters = _find_target_parameters(layer, config)
    if len(parameters) > _MAX_TARGET_PARAMETERS:
        raise ValueError(f"the config targets more than {_MAX_TARGET_PARAMETERS} parameters of {layer!r}")
    candidates = [
        _get_rank_and_alpha(name, config) for name in parameters or [layer.removesuffix(_ATTENTION_OUTPUT)]
    ]
    matches = set()
    for sizes in itertools.permutations(candidates, len(modules)):
        experts = {module.rank / rank for module, (rank, _) in zip(modules, sizes, strict=True)}
        if len(experts) == 1 and (experts.pop().is_integer() if parameters else experts == {1}):
            matches.add(sizes)
    if not matches:
        raise FormatError(
            f"{label}: the config gives {layer!r} the rank {candidates[0][0]}, but {modules[0].down!r} "
            f"has rank {modules[0].rank}. Restore the config that was saved with these weights.",
            code="adapter_rank_mismatch",
            path=label,
            tensor=modules[0].down,
        )
    if len(matches) > 1:
        raise FormatError(
            f"{label}: the adapter config gives the parameters of {layer!r} different ranks or alphas, and "
            f"does not specify which factors belong to which parameter. {MERGE_REMEDY}",
            code="ambiguous_scale",
            path=label,
            module=layer,
        )
    return matches.pop()


def _find_target_parameters(layer: str, config: AdapterConfig) -> list[str]:
    """Return the full names of the target parameters that `layer` may have."""
    parameters, target_modules = config.get("target_parameters"), config.get("target_modules") or []
    if not parameters or _is_target_module(layer, target_modules):
        return []
    targets = (target.rpartition(".") for target in parameters)
    return [f"{layer}.{leaf}" for parent, _, leaf in targets if not parent or _has_suffix(layer, parent)]


def _is_target_module(name: str, target_modules: str | Sequence[str]) -> bool:
    if isinstance(target_modules, str):
        return _compile_pattern(target_modules).fullmatch(name) is not None
    return any(_has_suffix(name, target) for target in target_modules)


def _has_suffix(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")


def _get_rank_and_alpha(name: str, config: AdapterConfig) -> tuple[int, float]:
    rank = _match_pattern(name, config.get("rank_pattern") or {}, config.get("r", 8))
    alpha = _match_pattern(name, config.get("alpha_pattern") or {}, config.get("lora_alpha", 8))
    if type(rank) is not int or rank < 1 or not alpha or not math.isfinite(alpha):
        raise ValueError(f"the config gives {name!r} the rank {rank!r} and the alpha {alpha!r}")
    return rank, alpha


def _match_pattern(name: str, patterns: AdapterConfig, default: Any) -> Any:
    matches = (value for key, value in patterns.items() if _compile_pattern(rf"(.*\.)?({key})$").match(name))
    return next(matches, default)


@functools.lru_cache(8192)  # some configs have one pattern for each module, more than `re` caches
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error:
        raise ValueError(f"the config's pattern {pattern!r} is not a regular expression") from None
