"""Trainers for computer vision."""

import math
import os
import re

from averager.discovery.candidates import Directory
from averager.discovery.file_names import parse_name
from averager.discovery.metadata import Metadata, get_items, to_count
from averager.metrics.number_parsing import to_number
from averager.state_dicts.extraction import Conventions

# mmengine's own load_checkpoint fails on its files since torch 2.6.
_MMENGINE_LOADER = "model.load_state_dict(torch.load({path}, weights_only=False)['state_dict'])"
_MMENGINE_BEST_FILE = re.compile(r"best_(.+)_(?:epoch|iter)_\d+\.pth")
_PADDLE_SOURCE = "the Paddle suite's sidecar files"


def read_ultralytics(found: Metadata) -> None:
    """The weights are the EMA under either key, it tracks fitness, and its log counts from 1."""
    if found.get("train_args") is None or found.get("train_metrics") is None:
        return
    key = ("model",) if found.get("ema") is None else ("ema",)  # at the end, best and last are stripped
    found.conventions = Conventions(ema=key, main=key, loader="ultralytics.YOLO({path})")
    found.series, found.log_offsets["epoch"] = "ema", 1
    found.set_scores(found.get("train_metrics"), is_complete=True)
    found.metric, found.modes["fitness"] = "fitness", "max"
    logged_epoch = to_count(found.get("train_results", "epoch", -1))
    if found.get("epoch") == -1 and logged_epoch and found.file_name == "last.pt":
        found.epoch = logged_epoch - 1


def read_mmcv(found: Metadata) -> None:
    """At the end of an epoch, the model has the EMA and the `ema_*` buffers have the raw weights."""
    if found.get("meta", "mmcv_version") is not None and parse_name(found.file_name).step is None:
        found.conventions = Conventions(ema_in_place=True)


def read_mmengine(found: Metadata) -> None:
    """An EMA hook swaps the two state dicts, and the `step` of a validation may be its epoch."""
    if found.get("meta", "mmengine_version") is None and found.get("message_hub") is None:
        return
    found.conventions = Conventions(loader=_MMENGINE_LOADER)
    if found.get("ema_state_dict") is not None:
        main = ("state_dict",)
        found.conventions = found.conventions._replace(raw=("ema_state_dict",), ema=main, main=main)
    found.set_scores({}, is_complete=True)  # the message hub is filled before the validation
    found.counters = {"step": {}, "epoch": {}}
    found.step, found.epoch = to_count(found.get("meta", "iter")), to_count(found.get("meta", "epoch"))
    found.log_offsets = {"step": 0, "epoch": 0}
    if (parsed := parse_name(found.file_name)).is_numbered:
        found.log_step_axis = "step" if parsed.epoch is None else "epoch"
    config = str(found.get("meta", "cfg"))
    configured = re.search(r"save_best=\[?\s*'(?!auto')([^']+)'", config)
    if metric := configured[1] if configured else found.folder and found.folder.get_cached(_find_best_metric):
        found.metric = metric
        if rule := re.search(r"\brule=\[?\s*'(greater|less)'", config):
            found.modes[metric] = "max" if rule[1] == "greater" else "min"


def _find_best_metric(directory: Directory) -> str | None:
    metrics = {match[1] for match in map(_MMENGINE_BEST_FILE.fullmatch, directory.names) if match}
    return metrics.pop() if len(metrics) == 1 else None


def read_monai(found: Metadata) -> None:
    """It keeps the files with the highest `key_metric`, and negates an error to that end."""
    if "key_metric=" in found.file_name:
        found.modes["metric"] = "max"


def read_super_gradients(found: Metadata) -> None:
    """`acc` is the tracked metric even if that is a loss, and one file contains ten snapshots."""
    tracked = found.get("metrics", "tracked_metric_name")
    is_recognised = isinstance(tracked, str) or any(found.get(k) is not None for k in ("packages", "ema_net"))
    if is_recognised and found.get("net") is not None and "acc" in found.scores:
        found.metric = f"valid/{tracked}" if tracked else "score"
        found.set_scores({found.metric: found.scores.pop("acc")})
    scores = found.get("snapshots_metric")
    scores = scores.to_numpy().tolist() if hasattr(scores, "to_numpy") else scores
    for index, score in enumerate(map(to_number, scores)) if isinstance(scores, list) else ():
        found.is_ema_if_run_has_one = True
        if found.get(f"snapshot{index}") is not None:
            found.slot_scores[f"snapshot{index}"] = math.nan if score is None else score
        elif score is not None and math.isinf(score):  # an empty slot has the worst score
            found.modes["score"] = "max" if score < 0 else "min"
            # Slots fill in order until none is empty. Beside other checkpoints, their order is unknown.
            if not any(name.startswith("ckpt_") for name in found.siblings):
                found.index = 0


def read_paddle_suites(found: Metadata) -> None:
    """PaddleOCR, PaddleClas and PaddleDetection. With an EMA, .pdparams is the EMA and .pdema is raw."""
    stem, suffix = os.path.splitext(found.file_name)
    if suffix not in (".pdparams", ".pdema"):
        return
    if f"{stem}.pdema" in found.siblings:
        found.series = "ema" if suffix == ".pdparams" else "raw"
    if stem.endswith("_student") and f"{stem.removesuffix('_student')}.pdparams" in found.siblings:
        found.skip = "the student's part of another checkpoint"
    _read_paddle_states(found, stem)
    # PaddleOCR stores the best scores so far, which are only those of the best file.
    if (best := found.read_sidecar(f"{stem}.states", "best_model_dict")) is not None:
        if stem.startswith("best"):
            found.set_scores(best, _PADDLE_SOURCE)
        else:
            numbers = ((name, to_number(value)) for name, value in get_items(best))
            found.running_bests |= {f"best_{name}": value for name, value in numbers if value is not None}
        found.epoch = to_count(found.read_sidecar(f"{stem}.states", "epoch"))
        found.step = to_count(found.read_sidecar(f"{stem}.states", "global_step"))


def _read_paddle_states(found: Metadata, stem: str) -> None:
    has_ema, is_detection = f"{stem}.pdema" in found.siblings, stem.isdigit() or stem == "model_final"
    if (epoch := to_count(found.read_sidecar(f"{stem}.pdstates", "epoch"))) is not None:
        found.epoch = epoch
    elif stem.isdigit() and found.folder and found.folder.get_cached(_has_paddle_states):
        found.epoch = int(stem) + 1  # as PaddleDetection's sidecar files count
    if (score := to_number(found.read_sidecar(f"{stem}.pdstates", "metric"))) is None:
        return
    is_better_of_both = has_ema and stem == "best_model" and "latest.pdparams" in found.siblings
    if score != 0 and not is_better_of_both:  # 0 means that it was not evaluated
        found.set_scores({"metric": score}, _PADDLE_SOURCE)
    found.is_scored_on_ema = is_detection and has_ema
    # PaddleDetection stores errors too, as positive numbers. Its best file then shows the direction.
    if stem != "best_model" and not (is_detection and "best_model.pdparams" in found.siblings):
        found.modes["metric"] = "max"


def _has_paddle_states(directory: Directory) -> bool:
    return any(name.endswith(".pdstates") for name in directory.names)


LAYOUTS = (read_monai, read_mmcv, read_mmengine, read_ultralytics, read_paddle_suites, read_super_gradients)
