"""Splits file names and keys into words, and lists the conventional ones."""

import functools
import re

from averager.formats import registry


def _make_key_list(text: str) -> list[str]:
    return text.split()


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Whole keys, most trusted first.
STEP_KEYS = _make_key_list(
    "global_step global_steps num_updates batch_idx_train step steps train_step current_step iteration "
    "iterations iter iters iter_num cur_iter global_iter update updates completed_steps"
)
EPOCH_KEYS = _make_key_list("epoch cur_epoch current_epoch epoch_id epoch_idx epoch_num epochs")
MAIN_KEYS = _make_key_list(
    "state_dict model_state_dict model_state model net module model_weights weights params network "
    "pytorch_model adapter_model diffusion_pytorch_model"
)
# Single words.
EPOCH = make_word_set("epoch epochs ep e")
STEP = make_word_set("step steps iter iters iteration iterations it update updates batch kimg")
LAST = make_word_set("last latest final newest current")
BEST = make_word_set("best")
EMA = make_word_set("ema")
AVERAGE = make_word_set("avg ave average averaged swa soup merged")
CHECKPOINT = make_word_set(
    "checkpoint checkpoints ckpt ckpts chkpt model models weights snapshot snapshots save saves saved "
    "global state states params net training"
)
CONFIG = make_word_set("args arguments cfg conf config configs hparams hyper opts options settings param")
_DATA_SUFFIX = re.compile(r"(\.index)?\.(json|ya?ml)$")
_WORD_BOUNDARY = re.compile(
    r"(?<=[a-z]{2})(?=[A-Z])|(?:(?<=val)|(?<=dev)|(?<=test)|(?<=train))(?=loss|acc|[wc]er)"
)


@functools.lru_cache(maxsize=1 << 14)
def split_words(text: str) -> tuple[str, ...]:
    """Return lower-case words with their trailing digits: "valTop1/acc" has val, top1 and acc."""
    return tuple(re.findall(r"[^\W\d_]+\d*|\d+", _WORD_BOUNDARY.sub("_", text).lower()))


@functools.lru_cache(maxsize=1 << 14)
def get_word_stems(text: str) -> frozenset[str]:
    """Return the words without their trailing digits."""
    return frozenset(word.rstrip("0123456789") for word in split_words(text)) - {""}


def normalize_key(key: object) -> str:
    """Return a key or file name in snake case, without a checkpoint suffix."""
    return _normalize_text(key) if isinstance(key, str) else ""


@functools.lru_cache(maxsize=1 << 14)
def _normalize_text(key: str) -> str:
    return "_".join(split_words(registry.strip_suffix(_DATA_SUFFIX.sub("", key)) if "." in key else key))


OPTIMIZER = make_word_set("optimizer optimizers optimiser optim opt")
_STATE_WORDS = OPTIMIZER - {"opt"} | {"rng", "rngs"}
_AMBIGUOUS_WORDS = make_word_set(
    "scheduler schedulers sched scaler sampler dataloader callbacks loops saver amp random replay"
)
_STATE_QUALIFIERS = make_word_set("state states dict lr grad gradient loss native train g d last buffer")
_STATE_KEYS = {"trainer_state", "opt_state"}


def is_training_state_name(key: str) -> bool:
    """Return whether a key or file name suggests that it is only needed to resume training."""
    name = normalize_key(key)
    is_pickled_arguments = name == "training_args" and registry.strip_suffix(key) != key
    if name in _STATE_KEYS or is_pickled_arguments or registry.is_training_state_file(key):
        return True
    words = get_word_stems(name)
    if words & (CONFIG | {"history", "name", "model"}):  # a loader may need optimizer_history
        return False
    return bool(words & _STATE_WORDS) or (
        bool(words & _AMBIGUOUS_WORDS) and words <= _AMBIGUOUS_WORDS | _STATE_QUALIFIERS
    )
