"""Classifies a directory by its entries: whether it is one checkpoint, and which entries belong to it."""

import re
from collections.abc import Mapping

from averager.formats import registry
from averager.formats.words import is_training_state_name
from averager.records import RECORD_SUFFIX
from averager.storage.places import Place

type Listing = Mapping[str, bool]  # each entry, with whether it is a directory

SPEECHBRAIN_RECORD = "CKPT.yaml"  # the time and the scores of a checkpoint
# A subdirectory with one of these names makes its parent a checkpoint, even one without weight files.
MAIN_COMPONENTS = (
    "controlnet",
    "prior",
    "text_encoder",
    "transformer",
    "unet",
    "vae",
    "pytorch_model_fsdp_0",
)

_SHARD = re.compile(r"-\d+-of-\d+(\.\w+)+$")
_RANK = re.compile(r"((?<![a-z])(?:rank|tp|pp)[-_]?|consolidated\.)(\d+(?:_\d+)?)", re.IGNORECASE)
_SHARD_INDEX = re.compile(r"(?P<stem>.+?)(?P<suffix>\.\w+)(?P<infix>\.\w+)??\.index(?P<variant>\.\w+)?\.json")
_STANDARD_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|diffusion_pytorch_model)(\.[a-z]+\d*|\.\d\d)?\.(safetensors|bin)"
    r"|model_state\.pdparams|model\.weights\.h5|pytorch_lora_weights\.(safetensors|bin)"
)
_COMPONENT_MANIFESTS = ("model_index.json", "modules.json")  # of diffusers and sentence-transformers
_MODEL_SIDECARS = {"config.json", "adapter_config.json", "trainer_state.json", "optimizer.bin"}
_COMPONENT = re.compile(
    rf"({'|'.join(MAIN_COMPONENTS)}|image_encoder|tokenizer)(_ema|_\d)?|pytorch_model_fsdp_\d+"
    r"|(\w+_)?\d+_[A-Z]\w+"  # the modules of sentence-transformers
)
_TRAINER_STATE = re.compile(
    r"(optimi[sz]er|rng_state|random_states|training_args)([-_](\d+|of|rank))*(\..*)?"
)
_LOGS_OR_EXPORT = re.compile(
    r"__pycache__|runs|(\w+_)?logs|wandb|mlruns|onnx|openvino|coreml|original|sharded"
)
_CHECKPOINT = re.compile(r"(.*[\W_])?(checkpoint|ckpt|step|epoch|iter)[\W_]?\d+(\.ckpt)?", re.IGNORECASE)
_CHECKPOINT_OR_RUN = re.compile(
    r"(.*[\W_])?(checkpoint|ckpt|chkpt|snapshot|save|step|epoch|iter|iteration|seed|fold|trial|run|version)"
    r"s?([\W_]?\d.*)?|[\d\W_]+|(\w+[-_])?(best|last|latest|final)([-_](model|weights))?",
    re.IGNORECASE,
)
# Any other hidden entry may be a cache, a secret or a partial file.
_PORTABLE_HIDDEN_ENTRIES = {".gitattributes", ".gitignore", ".hydra"}
_LOADER_PRECEDENCE = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def list_visible_files(names: Listing) -> list[str]:
    return [name for name, is_directory in names.items() if not is_directory and not name.startswith(".")]


def is_portable_hidden_entry(name: str) -> bool:
    """Return whether a hidden entry is known to be safe to copy into an output."""
    return name in _PORTABLE_HIDDEN_ENTRIES


def get_unsharded_name(index_name: str) -> str | None:
    """Return the name that the shards of an index would have as one file. None for any other file."""
    match = _SHARD_INDEX.fullmatch(index_name)
    if match is None:
        return None
    stem, suffix, variant = match["stem"], match["suffix"], match["infix"] or match["variant"] or ""
    candidates = (stem + variant + suffix, stem + suffix + variant)  # libraries differ in the order
    return next(filter(registry.may_contain_weights, candidates), None)


def is_shard(name: str) -> bool:
    return _SHARD.search(name) is not None and registry.may_contain_weights(name)


def is_standard_weight_file(name: str) -> bool:
    """Return whether `from_pretrained`, or the like, looks for this name."""
    return _STANDARD_WEIGHTS.fullmatch(name) is not None


def find_weight_files(names: Listing) -> list[str]:
    """Return the files that make a directory one checkpoint, the main one first. Empty if it is not one."""
    files = list_visible_files(names)
    if SPEECHBRAIN_RECORD in names:
        return [SPEECHBRAIN_RECORD, *filter(registry.may_contain_weights, files)]
    sharded = [*filter(get_unsharded_name, files), *filter(is_shard, files)]
    standard = list(filter(is_standard_weight_file, files))
    manifests = [name for name in _COMPONENT_MANIFESTS if name in names]
    if sharded or manifests or _MODEL_SIDECARS & names.keys():
        return [*sharded, *standard, *manifests]
    # Without other evidence, a standard name beside other weight files is one checkpoint of a run.
    return standard if standard and standard == list(filter(_has_weight_file_name, files)) else []


def _has_weight_file_name(name: str) -> bool:
    has_format = registry.find_format_by_suffix(name) is not None
    return has_format and not registry.is_package(name) and not is_training_state_name(name)


def find_rank_files(names: Listing) -> list[str]:
    """Return the entries that differ only in a rank number, such as model_rank0.pt and model_rank1.pt."""
    templates: dict[str, dict[int, str]] = {}
    for name, is_directory in names.items():
        numbers = [number for _, number in _RANK.findall(name)]
        if not numbers or is_training_state_name(name):
            continue
        if is_directory or registry.may_contain_weights(name):
            rank = sum(int(digits) for number in numbers for digits in number.split("_"))
            templates.setdefault(_RANK.sub(r"\1", name), {})[rank] = name
    groups = [ranks for ranks in templates.values() if {0, 1} <= ranks.keys()]
    return list(groups[0].values()) if len(groups) == 1 else []


def is_component(name: str) -> bool:
    """Return whether a subdirectory, even a numbered one, is named as a part of its parent's model."""
    return _COMPONENT.fullmatch(name) is not None


def is_trainer_state_name(name: str) -> bool:
    """Return whether a trainer saves its own state under exactly this name, so it need not be opened."""
    return _TRAINER_STATE.fullmatch(name) is not None


def is_checkpoint_directory_name(name: str) -> bool:
    return _CHECKPOINT.fullmatch(name) is not None


def is_excluded_subdirectory(parent: Place, name: str, *, inside_checkpoint: bool = False) -> bool:
    """Return whether a subdirectory contains logs, an export, an average or other checkpoints.

    Args:
        parent: A directory of a checkpoint.
        name: The subdirectory.
        inside_checkpoint: Whether the checkpoint is named as one. If not, it may be a run directory
            that has its final weights beside its checkpoints.
    """
    if is_component(name):
        return False
    if _LOGS_OR_EXPORT.fullmatch(name) or is_checkpoint_directory_name(name):
        return True
    if not inside_checkpoint and _CHECKPOINT_OR_RUN.fullmatch(name):
        return True
    entries = (parent / name).names
    if registry.MANIFEST_NAME in entries or "trainer_state.json" in entries:
        return True
    if inside_checkpoint or "adapter_config.json" in entries or not re.search(r"\d", name):
        return False
    return bool(set(find_weight_files(entries)) & parent.names.keys())  # as gpt-2000 beside the final weights


def find_stale_files(names: Listing) -> set[str]:
    """Return the copies of the weights that are not averaged, and that a loader might prefer."""
    files = list_visible_files(names)
    stale = set([name for name in _LOADER_PRECEDENCE if name in names][1:])
    stale |= {name for name in files if name.endswith(".bin") and f"{name[:-4]}.safetensors" in names}
    stale |= set(filter(registry.is_export, files))
    return stale | {name for name in files if name.endswith(RECORD_SUFFIX) or name + RECORD_SUFFIX in names}
