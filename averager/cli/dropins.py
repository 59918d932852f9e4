"""The flags, defaults and output files of three other projects' scripts, on top of `average`."""

import glob
import json
import os
import shutil
import statistics
from collections.abc import Sequence
from typing import Any

from averager.api import average, execute_job, plan, resolve_job
from averager.cli import process, table
from averager.cli.flags import ArgumentParser
from averager.errors import DirectionError, OptionError
from averager.records import RECORD_SUFFIX
from averager.state_dicts.extraction import find_state_dicts
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.storage import atomic
from averager.storage.places import open_file
from averager.storage.text import read_text


def run_timm(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser("averager-timm", description="Replaces timm's avg_checkpoints.py.")
    parser.add_argument("--input", default="", metavar="PATH", help="the run directory")
    parser.add_argument("--filter", default="*.pth.tar", metavar="GLOB", help="default: %(default)s")
    parser.add_argument("--output", metavar="PATH", help="default: ./averaged.pth")
    parser.add_argument(
        "--no-use-ema", action="store_true", help="take the raw weights even where there is an EMA"
    )
    parser.add_argument("--no-sort", action="store_true", help="take every checkpoint, whatever its score")
    parser.add_argument(
        "-n", type=int, default=10, help="how many of the best, at most (default: %(default)s)"
    )
    parser.add_argument("--safetensors", action="store_true", help="write safetensors")

    def run_job() -> None:
        parsed = parser.parse_args(arguments)
        output = parsed.output or ("./averaged.safetensors" if parsed.safetensors else "./averaged.pth")
        if not os.path.splitext(output)[1]:
            output += ".safetensors" if parsed.safetensors else ".pth"
        if parsed.safetensors and not output.lower().endswith(".safetensors"):
            raise OptionError(
                f"With --safetensors, --output must end in .safetensors, not {output}.",
                code="conflicting_options",
            )
        source = os.path.join(
            glob.escape(parsed.input), parsed.filter.lstrip("/") if parsed.input else parsed.filter
        )
        options: Any = {"keep": "weights", "sha256": True, "ema": False if parsed.no_use_ema else None}
        options |= {} if parsed.no_sort else {"best": parsed.n, "at_least": 1}
        try:
            job = resolve_job(source, output, options)
        except DirectionError:  # timm only ever minimises a metric that it calls loss
            job = resolve_job(source, output, options | {"mode": "max"})
        for checkpoint in job.selection.used:
            _strip_container(checkpoint.input)
        job.options.pop("ema", None)
        process.print_lines(*table.format_result(execute_job(job)))

    return process.run_program(parser.prog, run_job)


def _strip_container(checkpoint: OpenCheckpoint) -> None:
    """Leave only the chosen weights, under the names that timm's script gives them."""
    tensors = {
        name.removeprefix("module.").removeprefix("_orig_mod."): tensor
        for name, tensor in checkpoint.weights.items()
    }
    checkpoint.document.tree, checkpoint.state_dicts = tensors, find_state_dicts(tensors, checkpoint.label)
    checkpoint.weights, checkpoint.ema = tensors, False


def run_signx(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser("averager-signx", description="Replaces SignX's smkd/ckpt_avg.py.")
    parser.add_argument("--path", required=True, help="the run directory")
    parser.add_argument("--checkpoints", type=int, required=True, metavar="N", help="how many, at most")
    parser.add_argument(
        "--output", required=True, metavar="DIRECTORY", help="gets average.pt and the run's JSON files"
    )
    parser.add_argument("--gpu", type=int, default=0, help="accepted, and not needed")

    def run_job() -> None:
        parsed = parser.parse_args(arguments)
        output, index = os.path.join(parsed.output, "average.pt"), os.path.join(parsed.output, "checkpoint")
        files = _select_signx_files(parsed.path, parsed.checkpoints)
        result = average(files, weights=[1] * len(files), keep="all", output=output, overwrite=True)
        if os.path.exists(index) and read_text(open_file(index)).split() != ["average.pt"]:
            process.print_lines(f"Left {index} as it is, because it lists a run's checkpoints.")
        elif not os.path.samefile(parsed.path, parsed.output):
            atomic.write_text(index, "average.pt\n")
            for path in glob.glob(os.path.join(glob.escape(parsed.path), "*.json")):
                if not path.endswith(RECORD_SUFFIX):
                    shutil.copy(path, parsed.output)
        process.print_lines(*table.format_result(result))

    return process.run_program(parser.prog, run_job)


def _select_signx_files(run_directory: str, count: int) -> list[str]:
    """The last lines of the user's own list, else the best and the newest. The last gives the container."""
    if count < 1:
        raise OptionError(f"--checkpoints must be a positive integer, not {count}.", code="invalid_option")
    index, best = os.path.join(run_directory, "checkpoint"), os.path.join(run_directory, "best_model.pt")
    if os.path.isfile(index):
        lines = filter(None, map(str.strip, read_text(open_file(index)).splitlines()))
        return [os.path.join(run_directory, line) for line in lines][-count:]
    newest = plan(run_directory, pattern="*.pt", last=count, at_least=1)
    files = [os.path.join(newest.root, entry.path) for entry in newest.used]
    if not os.path.isfile(best):
        return files
    others = [file for file in files if len(plan([file, best]).used) == 2]
    return [*others, best][-count:]


def run_paddlespeech(arguments: Sequence[str] | None = None) -> int:
    parser = ArgumentParser("averager-paddlespeech", description="Replaces PaddleSpeech's avg_model.py.")
    parser.add_argument("--dst_model", required=True, help="the output, such as avg_5.pdparams")
    parser.add_argument("--ckpt_dir", required=True, help="the run directory")
    parser.add_argument("--val_best", action="store_true", help="take the lowest val_loss, not the newest")
    parser.add_argument("--num", type=int, default=5, help="how many (default: %(default)s)")
    parser.add_argument("--min_epoch", type=int, default=0, help="the first epoch to consider")
    parser.add_argument("--max_epoch", type=int, default=65536, help="the last epoch to consider")

    def run_job() -> None:
        parsed = parser.parse_args(arguments)
        options: Any = {"best": parsed.num, "metric": "val_loss"} if parsed.val_best else {"last": parsed.num}
        window = parsed.min_epoch, parsed.max_epoch
        result = average(parsed.ckpt_dir, epochs=window, output=parsed.dst_model, overwrite=True, **options)
        used = result.plan.used[::-1]
        used = sorted(used, key=lambda entry: entry.score or 0) if parsed.val_best else used
        losses = [entry.score for entry in used]
        summary = {
            "mode": "val_best" if parsed.val_best else "latest",
            "avg_ckpt": parsed.dst_model,
            "val_loss_mean": None if None in losses else statistics.fmean(loss or 0 for loss in losses),
            "ckpts": [os.path.join(parsed.ckpt_dir, entry.path) for entry in used],
            "epochs": [entry.epoch for entry in used],
            "val_losses": losses,
        }
        atomic.write_text(os.path.splitext(parsed.dst_model)[0] + RECORD_SUFFIX, json.dumps(summary) + "\n")
        process.print_lines(*table.format_result(result))

    return process.run_program(parser.prog, run_job)
