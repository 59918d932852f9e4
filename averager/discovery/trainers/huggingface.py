"""Hugging Face's Trainer and its derivatives, diffusers, and kohya's sd-scripts."""

import math
import re
from collections.abc import Mapping
from typing import Any

from averager.discovery.file_names import parse_name
from averager.discovery.metadata import Metadata, get_items, to_count
from averager.metrics.number_parsing import to_number

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_RUN_ARGUMENTS = ("learning_rate", "per_device_train_batch_size", "seed", "warmup_ratio", "weight_decay")


def _contains_checkpoints(found: Metadata) -> bool:
    return any(re.fullmatch(r"checkpoint-\d+", name) for name in found.siblings)


def read_trainer(found: Metadata) -> None:
    """A checkpoint's own scores are the rows of `log_history` at its step."""
    if not (_STATE in found.siblings or _ARGUMENTS in found.siblings) or not found.owns_directory:
        return
    reloads_best = found.read_sidecar(_ARGUMENTS, "load_best_model_at_end")
    best_path = found.read_sidecar(_STATE, "best_model_checkpoint")
    if reloads_best is None:
        reloads_best = _contains_checkpoints(found) and best_path is not None
    if (
        reloads_best is True
        and "checkpoint-" not in found.file_name
        and not parse_name(found.name).is_numbered
    ):
        # The state beside these weights is that of the last step.
        found.export_reason = "the best checkpoint, saved again at the end"
        found.counters = {"step": {}, "epoch": {}}
        found.set_scores({}, is_complete=True)
        return
    found.step = to_count(found.read_sidecar(_STATE, "global_step"))
    if (epoch := to_number(found.read_sidecar(_STATE, "epoch"))) is not None and math.isfinite(epoch):
        found.epoch = int(epoch) if epoch.is_integer() else epoch
    history = found.read_sidecar(_STATE, "log_history")
    if not isinstance(history, list):
        found.unreadable_sidecar = _STATE if _STATE in found.siblings and found.step is None else None
        return
    found.is_fully_written = True
    rows = [row for row in history if isinstance(row, dict)]
    own_rows = [row for row in reversed(rows) if row.get("step") == found.step]  # the first has precedence
    scores = {name: value for row in own_rows for name, value in row.items() if name not in ("step", "epoch")}
    # The scores in sidecar files such as eval_results.json may be those of other weights.
    found.set_scores(scores, _STATE, is_complete=True)
    found.log_offsets["step"] = 0
    for name in ("loss", "eval_loss"):
        points = [(row.get("step"), row[name]) for row in rows if name in row]
        if points and all(isinstance(value, int | float) for point in points for value in point):
            found.set_history(name, points)  # type: ignore[arg-type]
    found.config = _read_run_config(found)
    _read_tracked_metric(found, rows)
    if isinstance(best_path, str) and found.metric in found.modes:
        found.best_file_name = re.split(r"[/\\]", best_path.rstrip("/\\"))[-1]


def _read_run_config(found: Metadata) -> frozenset[tuple[str, str]]:
    """Return the settings that distinguish runs which were too short to log a loss."""
    config = {f"training_args/{key}": found.read_sidecar(_ARGUMENTS, key) for key in _RUN_ARGUMENTS}
    steps, epochs = (to_count(found.read_sidecar(_STATE, key)) for key in ("max_steps", "num_train_epochs"))
    if steps and epochs and steps % epochs == 0:
        config["trainer_state/batch_count"] = steps // epochs
    return frozenset((key, repr(value)) for key, value in config.items() if isinstance(value, int | float))


def _read_tracked_metric(found: Metadata, rows: list[dict[str, Any]]) -> None:
    """Without the arguments, `best_metric` still shows which metric was tracked, and its direction."""
    best = to_number(found.read_sidecar(_STATE, "best_metric"))
    columns: dict[str, set[float]] = {}
    for name, stored in (item for row in rows for item in get_items(row) if item[0].startswith("eval_")):
        if (value := to_number(stored)) is not None and math.isfinite(value):
            columns.setdefault(name, set()).add(value)
    matching = [name for name, values in columns.items() if best in values]
    configured = found.read_sidecar(_ARGUMENTS, "metric_for_best_model")
    if isinstance(configured, str):
        found.metric = configured if configured.startswith("eval_") else f"eval_{configured}"
    elif len(matching) == 1 or (best is None and "eval_loss" in columns):
        found.metric = matching[0] if matching else "eval_loss"
    else:
        return
    values, is_maximized = (
        columns.get(found.metric, set()),
        found.read_sidecar(_ARGUMENTS, "greater_is_better"),
    )
    if isinstance(configured, str) and isinstance(is_maximized, bool):
        found.modes[found.metric] = "max" if is_maximized else "min"
    elif len(values) > 1 and best in (min(values), max(values)):
        found.modes[found.metric] = "max" if best == max(values) else "min"


def read_diffusers(found: Metadata) -> None:
    """The pipeline in a run's root may contain the EMA, and is not one of the run's checkpoints."""
    if "model_index.json" in found.siblings and found.owns_directory and _contains_checkpoints(found):
        found.export_reason = "the pipeline that was exported at the end"


def read_kohya(found: Metadata) -> None:
    """The final file has no number, but the header of each file has its step and epoch."""
    header: Mapping[str, float] = found.scores
    if "ss_steps" in header or "ss_epoch" in header:
        found.step, found.epoch = to_count(header.get("ss_steps")), to_count(header.get("ss_epoch"))


LAYOUTS = (read_kohya, read_diffusers, read_trainer)
