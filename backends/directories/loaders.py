"""The line of Python that loads a directory. It is empty unless the directory identifies its loader."""

import re
from collections.abc import Mapping
from typing import Any

from averager.formats.directory_layout import is_standard_weight_file
from averager.tensors.tree import to_builtin_value

# The names of a library's own model classes, as opposed to those of users' subclasses.
_LIBRARY_CLASS = re.compile(
    r"\w*?(Model|For(CausalLM|MaskedLM|ConditionalGeneration|CTC|PreTraining|QuestionAnswering|MultipleChoice"
    r"|(Sequence|Token|Image|Audio)Classification|ObjectDetection|SemanticSegmentation))",
    re.ASCII,
)
_SENTENCE_CLASSES = ("SentenceTransformer", "SparseEncoder", "CrossEncoder")


def format_loader(tree: Mapping[str, Any]) -> str:
    weight_files = list(filter(is_standard_weight_file, tree))
    if "modules.json" in tree:
        name = _get_config(tree, "config_sentence_transformers.json").get("model_type", _SENTENCE_CLASSES[0])
        return f"sentence_transformers.{name}({{path}})" if name in _SENTENCE_CLASSES else ""
    if "model_index.json" in tree:
        weight_files = [name for path in tree if is_standard_weight_file(name := path.rpartition("/")[2])]
        return f"diffusers.DiffusionPipeline.from_pretrained({{path}}{_format_variant(weight_files)})"
    if "adapter_config.json" in tree and weight_files:
        return "peft.PeftModel.from_pretrained(base_model, {path})"
    if any(name.startswith("pytorch_lora_weights") for name in weight_files):
        return "pipeline.load_lora_weights({path})"
    if not weight_files:
        return _format_component_loader(tree)
    model_class = _find_model_class(_get_config(tree, "config.json"))
    return f"{model_class}.from_pretrained({{path}}{_format_variant(weight_files)})" if model_class else ""


def _format_component_loader(tree: Mapping[str, Any]) -> str:
    """For a directory around one model, as the trainers of diffusers and accelerate save it."""
    if "pytorch_model_fsdp_0" in tree:
        return "accelerate.utils.load_fsdp_model(accelerator.state.fsdp_plugin, accelerator, model, {path})"
    components: dict[str, list[str]] = {}
    for directory, _, name in (path.partition("/") for path in tree):
        if is_standard_weight_file(name) and not directory.endswith("_ema"):
            components.setdefault(directory, []).append(name)
    if len(components) != 1:
        return ""
    ((directory, weight_files),) = components.items()
    model_class = _find_model_class(_get_config(tree, f"{directory}/config.json"))
    if not model_class or not directory.isidentifier():
        return ""
    return f"{model_class}.from_pretrained({{path}}, subfolder={directory!r}{_format_variant(weight_files)})"


def _get_config(tree: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    config = to_builtin_value(tree.get(path))
    return config if isinstance(config, dict) else {}


def _format_variant(weight_files: list[str]) -> str:
    """Return the argument without which the loader would not find a file like model.fp16.safetensors."""
    variants = sorted({name.split(".")[1] if name.count(".") > 1 else "" for name in weight_files})
    return f", variant={variants[0]!r}" if variants and variants[0] else ""


def _find_model_class(config: Mapping[str, Any]) -> str | None:
    match config:
        case {"auto_map": _}:  # the class is in code that comes with the model
            return None
        case {"_class_name": str(name), "_diffusers_version": _} if name.isidentifier():
            return f"diffusers.{name}"
        case {"architectures": [str(name), *_], "model_type": str(model_type)}:
            prefix = re.sub(r"[\W_]", "", model_type.lower())
            if _LIBRARY_CLASS.fullmatch(name) and name.lower().startswith(prefix):
                package = "paddlenlp.transformers" if "paddlenlp_version" in config else "transformers"
                return f"{package}.{name}"
    return None
