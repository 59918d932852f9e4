"""DeepSpeed checkpoints, read in place from the float32 master weights. The output is not sharded."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from averager.engine.draft import Draft
from averager.errors import FormatError, OutputError, Suggestion
from averager.formats import registry
from averager.formats.directory_layout import is_checkpoint_directory_name, is_standard_weight_file
from averager.formats.protocol import Document, Format
from averager.formats.words import make_word_set
from averager.storage.places import Place
from averager.tensors.lazy import Tensor
from averager.tensors.tree import TreeWalker, to_builtin_value

from ..directories.model_directory import DirectoryContents, add_weights, load_directory
from ..directories.sidecars import replace_config_dtype
from ..errors import translate_parse_errors
from ..state import OptimizerState
from .partitions import PartitionedTensor, build_state_dict, get_parameter_groups
from .ranks import STATE_FILE, RankFiles, contains_state_files, get_fields

_HELPER_FILES = ("latest", "zero_to_fp32.py", "zero_to_torch.py")  # beside the tag directory
_ADAPTER_CONFIG = "adapter_config.json"
_MODEL_DIRECTORY_FILES = {"config.json", _ADAPTER_CONFIG, "trainer_state.json"}  # any one identifies it
_STEP_TAG = re.compile(r"global_step\d+")
_ENGINE_KEY = re.compile(
    r"module|optimizer|lr_scheduler|data_sampler|random_ltd|buffer_names|shared_params|(frozen_)?param_\w+"
    r"|\w+_tensor_module_names|skipped_steps|[dm]p_world_size|ds_\w+|checkpoint_parallel_dimensions"
    r"|universal_checkpoint_info"
)
_LIGHTNING_VERSION_KEY = "pytorch-lightning_version"
_OPTIMIZER_KEY = "optimizer"
_OPTIMIZER_PARTITIONS = OptimizerState({})  # represents them in the tree, though they cannot be written

_ADAPTER_NAME = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")  # in memory, but not in PEFT's files
# The PEFT methods whose file is their state dict without the adapter's name. The others convert tensors.
_PLAIN_PEFT_TYPES = make_word_set(
    "ADAMSS BEFT BOFT C3A DEFT DELORA FOURIERFT GLORA GRALORA HIRA HRA IA3 LILY LN_TUNING LOHA LOKR LORA "
    "MISS OFT OSF PACA POLY PSOFT ROAD SUPERTUNING TRAINABLE_TOKENS WAVEFT"
)


class DeepSpeedFormat(Format):
    name = "DeepSpeed"
    framework = "torch"

    def __init__(self, suffixes: Sequence[str] = ()) -> None:
        self.suffixes = suffixes

    def recognise(self, place: Place) -> bool:
        return contains_state_files(place) or _find_only_tag(place) is not None

    def list_parts(self, directory: Place) -> Sequence[str]:
        if tag := _find_only_tag(directory):
            return [*filter(is_standard_weight_file, directory.names), tag]
        return list(filter(STATE_FILE.fullmatch, directory.names))

    def load(self, place: Place) -> Document:
        tag = _find_only_tag(place)
        if tag is None:
            return _load_tag(place)[0]
        document = load_directory(place, FORMAT, claimed=(tag, *_HELPER_FILES))
        contents: DirectoryContents = document.details
        omitted = [*document.omitted, *(name for name in _HELPER_FILES if name in place.names)]
        weight_paths = list(filter(is_standard_weight_file, contents.weights))
        if not any(_is_gathered(document.tree[path]) for path in weight_paths):
            tag_document, trained_names = _load_tag(place / tag)
            if not contents.weights and not document.tree.keys() & _MODEL_DIRECTORY_FILES:
                in_tag = [f"{tag}/{name}" for name in tag_document.omitted]
                tag_document.omitted = [*omitted, *document.tree, *in_tag]
                tag_document.settings = document.settings
                return tag_document
            for path in weight_paths:  # placeholders, which a loader might prefer
                entry, _ = contents.weights.pop(path), document.tree.pop(path)
                omitted += filter(None, [*entry.paths, entry.index_path])
            _add_master_weights(document, tag_document, trained_names, place.label)
        document.omitted = [*(path for path in omitted if path not in document.tree), f"{tag}/"]
        document.tree[_OPTIMIZER_KEY] = _OPTIMIZER_PARTITIONS
        return document

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        assert like is not None
        entries = get_fields(tree)
        if entries.get(_OPTIMIZER_KEY) is _OPTIMIZER_PARTITIONS:
            raise OutputError(
                "A DeepSpeed checkpoint cannot be written for resuming: its optimizer partitions contain "
                "their own copy of the weights, which would replace the average on loading.",
                code="cannot_resume",
                suggestions=[Suggestion("write the average as initial weights for a new run", keep=None)],
                option="keep",
            )
        if isinstance(like.details, DirectoryContents):
            return like.details.draft(tree, like)
        client_state = {name: node for name, node in entries.items() if name != "module"}
        is_state_dict = "module" in entries and not TreeWalker("the output").contains_tensors(client_state)
        draft = registry.get_format("torch").draft(
            entries["module"] if is_state_dict else tree, None, mark=mark
        )
        draft.dropped += map(str, client_state if is_state_dict else ())
        return draft


FORMAT = DeepSpeedFormat()
_FILE_FORMAT = DeepSpeedFormat(registry.SUFFIXES["torch"])  # of a tag without a model directory around it


def _find_only_tag(directory: Place) -> str | None:
    """Return the subdirectory with the rank files, if `directory` was made for that one checkpoint."""
    subdirectories = [name for name, is_directory in directory.names.items() if is_directory]
    step_tags = list(filter(_STEP_TAG.fullmatch, subdirectories))
    if len(step_tags) > 1 or not directory.names.keys() & {"latest", "trainer_state.json"}:
        return None
    if "latest" not in directory.names:  # only that file is evidence for a tag with another name
        subdirectories = step_tags
    tags = [name for name in subdirectories if contains_state_files(directory / name)]
    has_checkpoints = any(name not in tags and is_checkpoint_directory_name(name) for name in subdirectories)
    return tags[0] if len(tags) == 1 and not has_checkpoints else None


def _is_gathered(state_dict: Any) -> bool:
    """Unless ZeRO-3 gathers the parameters, a trainer saves none of them, or empty placeholders."""
    tensors = [node for node in get_fields(state_dict).values() if isinstance(node, Tensor)]
    return bool(tensors) and all(tensor.size for tensor in tensors)


def _load_tag(directory: Place) -> tuple[Document, set[str]]:
    """Return the document, and the names of the parameters that the optimizer trains, if they are stored."""
    if "offloaded_tensors" in directory.names:
        raise FormatError(
            f"DeepSpeed offloaded the weights of {directory.label} to NVMe files, which have no index. "
            "Save each checkpoint with save_16bit_model.",
            code="unsupported_layout",
            path=directory.label,
            layout="nvme",
        )
    with translate_parse_errors(directory.label, "DeepSpeed"):
        ranks = RankFiles(directory)
        weights = build_state_dict(ranks)
        trained_names = {name for group in get_parameter_groups(ranks.model_state) for name in group}
        tree = {key: node for key, node in ranks.model_state.items() if not _ENGINE_KEY.fullmatch(str(key))}
        if _LIGHTNING_VERSION_KEY in tree:  # before 2.1, Lightning wrapped the model
            tree["state_dict"] = {name.removeprefix("_forward_module."): weights[name] for name in weights}
        else:
            tree["module"] = weights
    facts = {key: node for key, node in tree.items() if isinstance(node, int | float)}
    omitted = [name for name in directory.names if not STATE_FILE.fullmatch(name)]
    tree[_OPTIMIZER_KEY] = _OPTIMIZER_PARTITIONS
    return Document(tree, _FILE_FORMAT, ranks.files, facts=facts, omitted=omitted), trained_names


def _add_master_weights(document: Document, tag: Document, trained_names: set[str], label: str) -> None:
    """Put the master weights into the file that `from_pretrained` looks for."""
    tree = document.tree
    weights: Mapping[str, Any] = tag.tree.get("module") or tag.tree.get("state_dict") or {}
    if _ADAPTER_CONFIG in tree:
        weights = _extract_adapter(weights, trained_names, tree, label)
    file_name = "adapter_model.safetensors" if _ADAPTER_CONFIG in tree else "model.safetensors"
    add_weights(document, file_name, weights, tag.files)
    has_masters = any(
        isinstance(tensor, PartitionedTensor) and tensor.dtype == "float32" for tensor in weights.values()
    )
    if has_masters and isinstance(config := to_builtin_value(tree.get("config.json")), dict):
        tree["config.json"] = replace_config_dtype(config, "float32")
    document.facts = tag.facts


def _extract_adapter(
    weights: Mapping[str, Any], trained_names: Collection[str], tree: Mapping[str, Any], label: str
) -> dict[str, Any]:
    """Return what PEFT's `save_pretrained` would write, and every other trained parameter."""
    config = get_fields(to_builtin_value(tree[_ADAPTER_CONFIG]))
    peft_type = config.get("peft_type")
    has_second_adapter = any(f"/{_ADAPTER_CONFIG}" in path for path in tree)
    if has_second_adapter or str(peft_type) not in _PLAIN_PEFT_TYPES:
        adapters = "several adapters" if has_second_adapter else f"a {peft_type} adapter"
        raise FormatError(
            f"{label} has {adapters} only in DeepSpeed's partitions, which only PEFT can convert. "
            "Save the checkpoints with stage3_gather_16bit_weights_on_model_save.",
            code="ungathered_weights",
            path=label,
        )
    # `bias` is "none", "all", or like "lora_only". PEFT also saves an embedding layer that it adapts.
    bias = config.get("bias") or "none"
    bias_suffix = {"none": (), "all": ("bias",)}.get(str(bias), (".base_layer.bias",))
    factor_names = (name.partition(".lora_embedding_A") for name in weights)
    embeddings = tuple(f"{module}.base_layer." for module, factor, _ in factor_names if factor)
    adapter = {}
    for name, tensor in weights.items():
        is_adapter_tensor = _ADAPTER_NAME.search(name) or name in trained_names or name.startswith(embeddings)
        if is_adapter_tensor or (name.endswith(bias_suffix) and ".original_module." not in name):
            saved_name = _ADAPTER_NAME.sub("", name).replace("magnitude_vector.weight", "magnitude_vector")
            adapter[saved_name] = tensor
    return adapter
