"""Compares model configurations. Every key counts, except those that are known to be harmless."""

import functools
import re
import reprlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Self

from averager.tensors.tree import TreeWalker

type _Settings = dict[str, Any]  # by dotted key

_MAX_TABLE_ENTRIES = 256  # a larger table is kept as a hash

# Keys, or whole sections, that cannot change what a trained weight means. Patterns are separated by spaces.
_HARMLESS_NAMES = r"""
    architectures auto_map custom_pipelines task_specific_params finetuning_task problem_type tokenizer_class
    processor_class return_dict\w* output_(attentions|hidden_states|router_logits|past|scores) torchscript
    use_cache cache_implementation tf_legacy_loss use_bfloat16 pretraining_tp quantization_config unsloth_\w+
    max_position_embeddings n_ctx (model_)?max_(seq_)?(len|length) chunk_size_feed_forward use_default_values
    initializer_(range|factor) init_std (use_)?flash_?(attn|attention)\w* (use_)?fused?_\w+ reference_compile
    (use_)?recompute\w* (gradient|grad|activation)_checkpoint\w* drop_?path\w* drop_(rate|connect\w*|last)
    mask_(time|feature)_\w+ router_jitter_noise generation(_config)? decoding do_sample typical_p min_length
    max_new_tokens num_(beams|beam_groups|return_sequences) beam_size (encoder_)?no_repeat_ngram_size
    (length|repetition|diversity)_penalty (begin_)?suppress_tokens bad_words_ids forced_\w+_ids?
    (bos|eos|pad|unk|sep|cls|mask)_token(_id)? (\w+_)?special_tokens\w* added_tokens_decoder chat_template
    (padding|truncation)_(side|strategy) pad_to_multiple_of pad_token_type_id clean_up_tokenization_spaces
    is_local local_files_only (image_processor|feature_extractor)_type steps_offset timestep_spacing
    trainer train(ing)?(_(args|cfg|config|params))? train_(ds|split|size|ratio|fraction|sampling_strategy)
    optim optimi[sz]\w+ opt_(eps|betas) sched solver callbacks exp_manager hydra deepspeed fsdp ddp
    swa_(start|freq)\w* dist_(backend|eval) ((random|manual|global|data|run|train|set)_)?seed(_everything)?
    (early_stop|save|print|logging|cooldown|mixup|cutmix|color_jitter|clip_grad|grad_clip|rand_?aug)\w*
    (grad|gradient)_(accum|clip)\w* accum\w* (max|clip)(_grad)?_norm wd (weight|layer|min)_decay\w* betas
    beta_?[12] decay_(rate|steps|iters) t_max eta_min pct_start lr[0fs] blr nesterov milestones smoothing
    label_smoothing\w* (class|pos)_weights? focal_(alpha|gamma) kl_(weight|coef\w*) l[12]_(reg\w*|lambda)
    mosaic aa reprob hflip vflip random_eras\w+ shuffle pin_mem\w* prefetch\w* frozen_(stages|layers)
    log log_(every|freq|interval|iters|level|name|step|wandb|on_each_node)\w* report_to push_to_hub monitor
    verbose quiet debug (enable_|disable_)?(progress_bar|tqdm|model_summary|checkpointing) profiler?
    (checkpoint|ckpt)_(every|freq|interval|strategy|steps)\w* keep_(last|best)\w* overwrite\w* dry_run
    ((global|curr?(ent)?|start|last|min|max|total|num|n|train|training|completed)_)?(step|iter(ation)?|update)s?
    (epoch|step|iter|batch)s?_(idx|num|count|done|trained) (\w+_)?(seen|consumed)(_\w+)? total_flos
    best ((train|curr?(ent)?|last|min|max|avg|running)_)?(loss|acc\d?|accuracy|score|f1|wer|cer|ppl|bleu|auc)
    loss_(coef|weight|scale|type|fn|history)s? criterion greater_is_better (metric_for|load)_best_model\w*
    do_(train|eval|test|predict) evaluate limit_\w+_batches num_sanity_val_steps max_(train|eval)_samples
    (local|global|node)_rank world_size (num_|n_?)?(gpu|device|node|proc|thread|job)s?(_ids?|_map|_per_node)?
    ((use|no)_)?(cuda|cpu|gpu|amp|fp16|bf16|tf32) port master_(addr|port) is_(master|main_process) pid
    accelerator(_config)? strategy (\w+_)?distributed (mixed_)?precision half (torch_)?compile\w* benchmark
    deterministic full_determinism sync_(bn|batchnorm) \w+_parallel_size parallelism_config (\w+_)?liger_\w+
    find_unused_parameters remove_unused_columns ignore_data_skip average_tokens_across_devices inplace
    (run|exp|experiment|job|project|sweep|trial)(_(name|id|tag))? output out notes? comment description tags?
    host(name)? user(name)? cwd argv cmd command entity fold time (start|wall|elapsed|max)_time time_limit
    elapsed (created|saved|updated)(_at)? git_\w+ commit_hash (init|load|continue|restore)_from load restore
    pretrained finetune ckpt checkpoint \w+_full_eval torch_empty_cache_steps prediction_loss_only
    enable_jit_checkpoint length_column_name use_reentrant keys_to_ignore\w* (aux|z|ctc)_loss(_\w+)?
    ctc_zero_infinity tokenizer_(model_max_length|padding_side)
    (transformers|diffusers|paddlenlp|keras|nemo|peft|torch|pytorch|lightning|python|library)_version
"""
_HARMLESS_FIRST_WORDS = r"""
    lr warmup adam adamw sgd optim ema model_ema wandb mlflow comet neptune trackio tensorboard hub ddp fsdp
    slurm cudnn dataloader resume best val valid validation eval test (un)?freeze tune neftune
    stochastic_depth
"""
_HARMLESS_LAST_WORDS = r"""
    paths? dirs? directory folder files? filepath filename url logdir outdir lr learning_rate momentum
    dropout\d?(_(rate|ratio|prob|p))? p?drop layerdrop drop_(rate|prob) dtype implementation epochs? patience
    (micro_?)?batch_?size bsz? workers (data)?loader optimizer scheduler logger logging hooks warmup uuid
    aug(ment(ation)?s?)? loss_(coef|weight) metrics? date(time)? timestamp commit resumed? wandb tensorboard
    (optimizer|scheduler|logger|loader|loss)_(args|kwargs|params|cfg|config|name|type) from_checkpoint
    device
"""
# Harmless beside one of the keys that show what they are for. Elsewhere they may define the model.
_HARMLESS_IN_CONTEXT = (
    ({"model_type", "do_sample"}, {"temperature", "top_p", "prefix"}),
    ({"do_sample", "transformers_version"}, {"top_k"}),
    ({"optimization_step"}, {"optimization_step", "update_after_step", "use_ema_warmup"}),
    ({"optimization_step"}, {"decay", "inv_gamma", "power"}),
    ({"world_size", "local_rank", "gpu"}, {"rank"}),
    ({"lr", "learning_rate"}, {"opt", "ema", "use_ema", "freeze", "batch", "test"}),
    ({"step_size", "milestones", "lr_step_size"}, {"gamma", "step_size"}),
)
# Rows of an embedding or a classifier. They count in a harmless section too.
_TABLE_NAME = (
    r"labels|classes|categories|symbols|(\w+_)?(vocab|vocabulary|stoi|itos)"
    r"|(label|class)_(names|list|map)|\w+(2|_to)_?(id|idx|index)|(id|idx|index)(2|_to_)\w+"
)
# Where these are null or absent, the library derives them from other keys.
_DERIVED_KEY = (
    r"(.*\.)?(head_dim|num_key_value_heads|n_inner|intermediate_size|(mlp_)?layer_types"
    r"|sliding_window_pattern|id2label\..*)"
)
# A path has a root, a file suffix, or more components than a repository ID such as "owner/model".
_PATH = (
    r"(\.{0,2}/|~/|[A-Za-z]:[\\/]|\w+://|nemo:).|[A-Za-z][\w.=-]+/([\w.=-]+/|$)"
    r"|\S+\.(pth?|ckpt|bin|safetensors|pdparams|pkl|np[yz]|h5|tar|jsonl?|ya?ml|txt|csv|py)\b\W*$"
)
_TIMESTAMP = r"20\d\d-\d\d-\d\d|20\d{6}[T_-]\d{4}|1[5-9]\d{8}\.\d*[1-9]"  # the last is Unix time
# These identify the code that wrote a configuration.
_VERSION_KEYS = (
    "transformers_version",
    "_diffusers_version",
    "_class_name",
    "paddlenlp_version",
    "keras_version",
)
_ROPE_ALIASES = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
    "rope_local_base_freq": "rope_theta_sliding_attention",
    "local_rope_theta": "rope_theta_sliding_attention",
    "swa_rope_theta": "rope_theta_sliding_attention",
}
_ROPE_TYPE_ALIASES = {"mrope": "default", "axial": "default", "su": "longrope"}
# sentence-transformers had one flag for each pooling mode.
_POOLING_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "weightedmean_tokens": "weightedmean",
}
_ABSENT = object()


class Config:
    """A configuration that must agree between inputs. It is not examined until it is compared.

    Args:
        values: Plain data, or the text of a configuration that only its trainer can parse.
        label: The file, for error messages.
    """

    def __init__(self, values: Any, label: str) -> None:
        self._values, self.label = values, label

    def load_values(self) -> Any:
        return self._values

    def is_identical(self, other: "Config") -> bool:
        """Return whether the two are known to be equal without examining their keys."""
        return self is other

    @functools.cached_property
    def _settings(self) -> _Settings:
        values = self.load_values()
        if isinstance(values, str):
            return _parse_lines(values)
        return dict(_iter_settings(values, "", TreeWalker(self.label), 0, tables_only=False))

    def find_differences(self, other: "Config") -> Iterator[tuple[str, Any, Any]]:
        """Yield the dotted key and both values of each setting that differs. An absent value is None."""
        if self.is_identical(other) or self._settings == other._settings:
            return
        first, second = _align_text_configs(self._settings, other._settings)
        versions = [tuple(settings.get(key) for key in _VERSION_KEYS) for settings in (first, second)]
        for key in first | second:
            values = first.get(key, _ABSENT), second.get(key, _ABSENT)
            if key not in _VERSION_KEYS and not _are_equivalent(key, *values, versions):
                first_value, second_value = (None if value is _ABSENT else value for value in values)
                yield key, first_value, second_value


@functools.lru_cache(1 << 12)
def is_harmless_key(name: str) -> bool:
    """Return whether the value or section under `name` cannot change what a weight means."""
    snake_case = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|[-\s]", "_", name).lower()
    return name == "__version__" or _compile_harmless_pattern().fullmatch(snake_case.strip("_")) is not None


@functools.cache
def _compile_harmless_pattern() -> re.Pattern[str]:
    lists = (_HARMLESS_NAMES, _HARMLESS_FIRST_WORDS, _HARMLESS_LAST_WORDS)
    names, first_words, last_words = ("|".join(text.split()) for text in lists)
    return re.compile(rf"{names}|({first_words})_\w+|(\w+_)?({last_words})")


def _are_equivalent(key: str, first: Any, second: Any, versions: list[tuple[Any, ...]]) -> bool:
    if first == second or (first != first and second != second):  # the second test is for NaN
        return True
    if _is_path(first) or _is_path(second) or all(re.match(_TIMESTAMP, str(v)) for v in (first, second)):
        return True
    if key.endswith("_config.model_type") and versions[0] != versions[1]:
        return True  # transformers renames the types of nested configs, which the root's type determines
    present = [value for value in (first, second) if value is not _ABSENT and value is not None]
    if len(present) == 2:
        return False
    if not present or re.fullmatch(_DERIVED_KEY, key):
        return True
    if first is None or second is None:
        return not present[0] and present[0] != 0  # an empty collection
    if key.rpartition(".")[2] == "rope_type":
        return bool(present[0] == "default")
    # One version of a library writes the same keys each time. Another may omit a key that has its default.
    if versions[0] != versions[1]:
        return True
    return not present[0] and not any(versions[0])


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and re.match(_PATH, value) is not None


class TableHash(int):
    """The hash of a large table, which is printed as the table's first entries."""

    preview: str

    def __new__(cls, rows: Hashable, table: Any) -> Self:
        table_hash = super().__new__(cls, hash(rows))
        table_hash.preview = reprlib.repr(table)
        return table_hash

    def __repr__(self) -> str:
        return self.preview


def _iter_settings(
    node: Any, path: str, walker: TreeWalker, depth: int, *, tables_only: bool
) -> Iterator[tuple[str, Any]]:
    """Yield each setting with its dotted key. `tables_only` is set inside a harmless section."""
    if not isinstance(node, Mapping | list | tuple):
        yield from () if tables_only else [(path or "value", node)]
        return
    walker.check_limits(depth, len(node))  # YAML aliases can repeat a section without end
    prefix = f"{path}." if path else ""
    children = node.values() if isinstance(node, Mapping) else node
    is_flat = not any(isinstance(child, Mapping | list | tuple) for child in children)
    if is_flat and (not isinstance(node, Mapping) or _is_table(path, node)):
        yield from () if tables_only else [(path or "value", _compact_table(node))]
    elif isinstance(node, Mapping):
        section = _normalize_section({str(name): value for name, value in node.items()})
        harmless = _find_harmless_keys(section, is_root=not path)
        for name, value in section.items():
            is_table = isinstance(value, Mapping | list | tuple) and re.fullmatch(_TABLE_NAME, name)
            is_skipped = not is_table and (tables_only or name in harmless)
            yield from _iter_settings(value, prefix + name, walker, depth + 1, tables_only=is_skipped)
    else:
        yield from () if tables_only else [(f"{prefix}length", len(node))]
        for index, item in enumerate(node):
            yield from _iter_settings(item, f"{prefix}{index}", walker, depth + 1, tables_only=tables_only)


def _is_table(path: str, mapping: Mapping[Any, Any]) -> bool:
    """Return whether the keys of `mapping` are data, such as tokens, and not names of settings."""
    name = path.rpartition(".")[2]
    is_indexed = name != "id2label" and all(isinstance(value, int) for value in mapping.values())
    return is_indexed and re.fullmatch(_TABLE_NAME, name) is not None


def _compact_table(table: Any) -> Any:
    is_mapping = isinstance(table, Mapping)
    if len(table) <= _MAX_TABLE_ENTRIES:
        return dict(table) if is_mapping else list(table)
    return TableHash(tuple(sorted(map(repr, table.items())) if is_mapping else map(repr, table)), table)


def _find_harmless_keys(section: _Settings, *, is_root: bool) -> set[str]:
    harmless = {name for name in section if any(map(is_harmless_key, name.split(".")))}
    for evidence, names in _HARMLESS_IN_CONTEXT:
        harmless |= names if evidence & section.keys() else set()
    if any("expert" in name for name in section):
        harmless.discard("top_k")
    # At the root, `name` is the experiment's, and the versions decide what an absent key means.
    return (harmless | {"name"}) - set(_VERSION_KEYS) if is_root else harmless


def _normalize_section(section: _Settings) -> _Settings:
    """Rewrite the settings that a library spells in several ways. Modifies `section`."""
    if section.get("use_sliding_window") is False:
        section |= {"sliding_window": None, "max_window_layers": None}
    if "_sliding_window_pattern" in section:
        section["sliding_window_pattern"] = section.pop("_sliding_window_pattern")
    if isinstance(section.get("label2id"), Mapping):
        section.setdefault("id2label", {str(index): label for label, index in section["label2id"].items()})
    if isinstance(labels := section.get("id2label"), Mapping):  # without labels, they are LABEL_0 and so on
        named = {index: label for index, label in labels.items() if label != f"LABEL_{index}"}
        section["id2label"] = {index: str(label).casefold() for index, label in named.items()}
    section.pop("label2id", None)
    if flags := {key: section.pop(key) for key in list(section) if key.startswith("pooling_mode_")}:
        modes = [
            _POOLING_MODES.get(name := key.removeprefix("pooling_mode_"), name) for key in flags if flags[key]
        ]
        section.setdefault("pooling_mode", modes[0] if len(modes) == 1 else modes)
    return _normalize_rope(section)


def _normalize_rope(section: _Settings) -> _Settings:
    """transformers 4 has `rope_theta` and `rope_scaling`; 5 has `rope_parameters`, perhaps by layer type."""
    rope = {key: section.pop(alias) for alias, key in _ROPE_ALIASES.items() if alias in section}
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(section.get(name), Mapping | None):
            parameters = section.pop(name, None) or {}
            rope |= _flatten_rope_parameters(parameters)
            for layer_type, nested in parameters.items():
                if isinstance(nested, Mapping):
                    suffix = "" if layer_type == "full_attention" else f"_{layer_type}"
                    rope |= {key + suffix: value for key, value in _flatten_rope_parameters(nested).items()}
    if rope.get("rope_type") == "dynamic":  # which scales from this length on
        rope["rope_max_position_embeddings"] = section.get("max_position_embeddings")
    return section | {key: value for key, value in rope.items() if value is not None}


def _flatten_rope_parameters(parameters: Mapping[Any, Any]) -> _Settings:
    scalars = {str(name): value for name, value in parameters.items() if not isinstance(value, Mapping)}
    rope_type = str(scalars.pop("type", "default"))
    rope_type = str(scalars.pop("rope_type", rope_type))
    flat = {_ROPE_ALIASES.get(name, f"rope_{name}"): value for name, value in scalars.items()}
    rope_type = _ROPE_TYPE_ALIASES.get(rope_type, rope_type)
    return flat if rope_type == "default" else flat | {"rope_type": rope_type}


def _align_text_configs(first: _Settings, second: _Settings) -> tuple[_Settings, _Settings]:
    """If only one configuration nests its language model under `text_config`, move those keys to the root."""
    prefix = "text_config."
    nested = [{key for key in settings if key.startswith(prefix)} for settings in (first, second)]
    if all(nested) or not any(nested):
        return first, second

    def move_to_root(settings: _Settings, keys: set[str]) -> _Settings:
        root = {key: value for key, value in settings.items() if key not in keys}
        return {key.removeprefix(prefix): settings[key] for key in sorted(keys)} | root

    return move_to_root(first, nested[0]), move_to_root(second, nested[1])


def _parse_lines(text: str) -> _Settings:
    """Read `key = value` and `key: value` lines, nested by their indentation."""
    settings: dict[str, list[str]] = {}
    parents: list[tuple[int, str]] = []
    for line in text.splitlines():
        content = line.partition(" #")[0].strip(" \t,)]}")
        if not content or content.startswith("#"):
            continue
        indent = len(line) - len(line.lstrip())
        parents = [parent for parent in parents if parent[0] < indent]
        if assignment := re.fullmatch(r"([\w.-]+)\s*[=:]\s*(.*)", content):
            parents.append((indent, assignment[1]))
            content = assignment[2]
        key = ".".join(name for _, name in parents)
        if not any(map(is_harmless_key, key.split("."))) and not _is_path(content.lstrip("'\"")):
            settings.setdefault(key or "value", []).append(content)
    return {key: " ".join(values) for key, values in settings.items()}
