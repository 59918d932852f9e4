"""What tests share that needs no framework. The core's tests use only this."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

ROOT = Path(__file__).parent.parent
RUNS = Path(__file__).parent / "data" / "runs"


def make_arrays(value):
    """A tiny state whose average shows which checkpoints went into it."""
    return {"fc.weight": np.full((2, 3), value, np.float32), "fc.bias": np.full(2, value, np.float32)}


def save_arrays(state, path, **facts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(state, path, {name: str(value) for name, value in facts.items()} or None)
    return Path(path)


def get_mean_value(result):
    return float(result["fc.bias"][0])


def get_used_paths(result):
    plan = getattr(result, "plan", result)
    return [entry.path + (f"#{entry.key}" if entry.key else "") for entry in plan.used]


def get_skip_reasons(result):
    return {entry.path: entry.reason for entry in getattr(result, "plan", result).skipped}


def join_notes(result):
    return "\n".join(getattr(result, "plan", result).notes)


def run_command(*arguments, program="averager", before=None, **settings):
    """`before` is Python that the new process runs first. `preexec_fn` can deadlock beside threads."""
    words = [Path(sys.executable).with_name(program), *map(str, arguments)]
    if before:
        words = [
            sys.executable,
            "-c",
            f"import os, sys; {before}; os.execv(sys.argv[1], sys.argv[1:])",
            *words,
        ]
    return subprocess.run(words, capture_output=True, text=True, check=False, **settings)


def run_python(code, *arguments, **settings):
    done = run_command("-c", code, *arguments, program=Path(sys.executable).name, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout
