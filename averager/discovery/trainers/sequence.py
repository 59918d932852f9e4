"""Trainers for speech, translation and language models."""

import re

from averager.discovery.metadata import Metadata, get_items, get_nested, to_count
from averager.metrics.number_parsing import to_number
from averager.state_dicts.extraction import Conventions

_FAIRSEQ_CONVENTIONS = Conventions(
    required=("cfg", "args", "optimizer_history", "extra_state", "task_state"),
    loader="fairseq.checkpoint_utils.load_model_ensemble_and_task([{path}])",
)
_OPENNMT_KEYS = ("model", "generator", "vocab", "opt")
_SPEECHBRAIN_LOADER = "model.load_state_dict(torch.load({path} + '/model.ckpt'))"


def read_fairseq(found: Metadata) -> None:
    """`val_loss` is whichever metric is tracked, and a score in a name ends in random digits."""
    step = to_count(found.get("optimizer_history", -1, "num_updates"))
    iterator = found.get("extra_state", "train_iterator")
    if step is None and iterator is None:
        return
    found.conventions, found.step = _FAIRSEQ_CONVENTIONS, step
    named = re.match(r"checkpoint\.best_(.+)_(-?\d+\.\d{3})", found.file_name)
    settings = found.get("cfg", "checkpoint") or found.get("args")
    found.metric = str(get_nested(settings, "best_checkpoint_metric") or (named[1] if named else "val_loss"))
    if isinstance(is_maximized := get_nested(settings, "maximize_best_checkpoint_metric"), bool):
        found.modes[found.metric] = "max" if is_maximized else "min"
    score = to_number(found.get("extra_state", "val_loss"))
    found.set_scores({found.metric: named[2] if score is None and named else score}, is_complete=True)
    if numbered := re.match(r"checkpoint_?(\d+)", found.file_name):
        found.epoch = int(numbered[1])
    elif (epoch := to_count(get_nested(iterator, "epoch"))) and get_nested(
        iterator, "iterations_in_epoch"
    ) == 0:
        found.epoch = epoch - 1  # a finished epoch is stored as the start of the next


def read_espnet(found: Metadata) -> None:
    """The scores of every epoch are in the reporter of checkpoint.pth."""
    numbered = re.fullmatch(r"(\d+)epoch\.pth", found.file_name)
    reporter = found.read_sidecar("checkpoint.pth", "reporter") if numbered else found.get("reporter")
    epoch = int(numbered[1]) if numbered else to_count(get_nested(reporter, "epoch"))
    phases = get_items(get_nested(reporter, "stats", epoch))
    scores = {f"{phase}/{name}": value for phase, values in phases for name, value in get_items(values)}
    found.set_scores(scores, "ESPnet's reporter")
    criteria = found.read_sidecar("config.yaml", "best_model_criterion") if scores else None
    for criterion in reversed(criteria) if isinstance(criteria, list) else ():
        match criterion:
            case [str(phase), str(name), ("min" | "max") as mode]:
                found.modes[f"{phase}/{name}"] = mode
                if phase != "train" and f"{phase}/{name}" in found.scores:
                    found.metric = f"{phase}/{name}"


def read_funasr(found: Metadata) -> None:
    """Each checkpoint stores the validation scores of all checkpoints so far, by file name."""
    for name in ("val_acc", "val_loss"):
        found.set_scores({name: found.get(f"{name}_step_or_epoch", found.file_name)})
    if (tracked := f"val_{found.get('avg_keep_nbest_models_type')}") in found.scores:
        found.metric = tracked


def read_wenet(found: Metadata) -> None:
    """The values in `loss_dict` are those of the validation, and the loss is what counts."""
    if found.read_sidecar(found.file_name.removesuffix(".pt") + ".yaml", "loss_dict", "loss") is not None:
        found.metric = "loss"


def read_icefall(found: Metadata) -> None:
    """`model_avg` is a running mean, and a crash leaves a file among the checkpoints."""
    if found.get("model_avg") is not None:
        found.conventions = Conventions(running=("model_avg",))
    if found.file_name.startswith("bad-model"):
        found.skip = "a crash dump"


def read_speechbrain(found: Metadata) -> None:
    """Checkpoints are ordered by their recorded time, and the loader needs a file for each object."""
    if (unix_time := to_number(found.read_sidecar("CKPT.yaml", "unixtime"))) is None:
        return
    found.index = unix_time
    if found.folder and found.folder.path == found.path:
        loader = _SPEECHBRAIN_LOADER if "model.ckpt" in found.siblings else ""
        found.conventions = Conventions(required=("CKPT.yaml", "*.ckpt"), loader=loader)
    numbers = {
        name: value
        for name, value in get_items(found.read_sidecar("CKPT.yaml"))
        if to_number(value) is not None
    }
    scores = {name: value for name, value in numbers.items() if name not in ("unixtime", "epoch", "step")}
    found.set_scores(scores, "CKPT.yaml")
    if len(scores) == 1:  # a recipe records the metric by which it keeps checkpoints
        found.metric = str(*scores)


def read_opennmt(found: Metadata) -> None:
    """The loader needs the vocabulary and the options beside the two state dicts."""
    if all(found.get(key) is not None for key in _OPENNMT_KEYS):
        found.conventions = Conventions(required=_OPENNMT_KEYS)


def read_nanogpt(found: Metadata) -> None:
    """It saves right after an evaluation, whose loss it calls `best_val_loss`."""
    if found.get("model_args") is not None and found.get("iter_num") is not None:
        found.conventions = Conventions(required=("model_args", "config"))
        if found.get("config", "always_save_checkpoint") is not None:
            found.set_scores({"val_loss": found.get("best_val_loss")})


LAYOUTS = (
    *(read_opennmt, read_nanogpt, read_speechbrain, read_icefall),
    *(read_wenet, read_funasr, read_espnet, read_fairseq),
)
