"""Lightning, and NeMo, which is built on it."""

import re
from typing import Any

from averager.discovery.file_names import parse_name
from averager.discovery.metadata import Metadata, get_items, get_nested, to_count
from averager.state_dicts.extraction import Conventions

_PATH_KEYS = ("best_model_path", "kth_best_model_path", "last_model_path")
_MAX_RETAINED_FILES = 32


def read_lightning(found: Metadata) -> None:
    """`current_score` can be an earlier epoch's, and a score is logged one step before its checkpoint."""
    callbacks = get_items(found.get("callbacks"))
    savers = [(str(key), state) for key, state in callbacks if get_nested(state, "best_k_models") is not None]
    if found.get("pytorch-lightning_version") is None and not savers:
        return
    found.log_offsets = {"step": -1, "epoch": 0}
    is_directory = found.folder is not None and found.folder.path == found.path
    found.conventions = Conventions(
        loader=None if is_directory else "YourModule.load_from_checkpoint({path})"
    )
    if found.get("current_model_state") is not None:  # then state_dict is a callback's average
        averaged = ("state_dict",)
        found.conventions = found.conventions._replace(
            raw=("current_model_state",), ema=averaged, main=averaged
        )
    for key, state in reversed(savers):  # the first callback takes precedence
        _read_saver(found, key, state)


def _read_saver(found: Metadata, key: str, state: Any) -> None:
    scores = {_get_base_name(path): score for path, score in get_items(get_nested(state, "best_k_models"))}
    best_name, _, last_name = named = [_get_base_name(get_nested(state, name) or "") for name in _PATH_KEYS]
    found.related_files.update(list(scores)[-2:], named)
    found.last_file_name = (
        last_name if re.fullmatch(r"last(-v\d+)?\.ckpt", last_name) else found.last_file_name
    )
    if 0 < len(scores) <= _MAX_RETAINED_FILES:
        found.retained_files[f"{key} {get_nested(state, 'dirpath')}"] = frozenset(scores)
    monitor = get_nested(state, "monitor")
    if not isinstance(monitor, str) or monitor in ("step", "epoch", "global_step"):
        return
    found.metric, found.best_file_name = monitor, best_name
    if mode := re.search(r"'mode': '(min|max)'", key):
        found.modes[monitor] = "max" if mode[1] == "max" else "min"
    # Another callback may have saved these weights under another name.
    name, step = found.file_name, to_count(found.get("global_step"))
    if name not in scores and step is not None:
        name = next((other for other in reversed(scores) if parse_name(other).step == step), "")
    found.set_scores({monitor: scores.get(name)})


def _get_base_name(path: object) -> str:
    return re.split(r"[/\\]", str(path))[-1]


def read_nemo(found: Metadata) -> None:
    """X.ckpt and X-EMA.ckpt share one score, which was measured on the EMA."""
    stem = found.file_name.removesuffix(".ckpt").removesuffix("-EMA")
    if f"{stem}-EMA.ckpt" in found.siblings and f"{stem}.ckpt" in found.siblings:
        found.series = "ema" if found.file_name.endswith("-EMA.ckpt") else "raw"
        found.is_scored_on_ema = True


LAYOUTS = (read_lightning, read_nemo)
