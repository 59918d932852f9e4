"""ZeRO checkpoints read in place, against converting each with zero_to_fp32 and running the tuned loop.

The environment variable DEEPSPEED names an interpreter that has DeepSpeed. Without it, nothing is run.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import safetensors.torch
import torch

from benchmarks import inputs
from benchmarks.files import BASELINE_PROGRAM, ROOT, reset_output_directory
from benchmarks.measure import AVERAGER, Cost, compare_speedup, run_interleaved, time_process

COUNT, RANKS = 5, 2
SHAPES = inputs.build_transformer_shapes(9, 768, 32_000)
BASELINE_NAME = "zero_to_fp32 and the tuned loop"
# One process converts them all, which favours it: its own command would import DeepSpeed for each.
CONVERT = """import sys
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
for tag in sys.argv[1:]:
    convert("run", f"out/{tag}", max_shard_size=None, safe_serialization=True, tag=tag)"""


def write_checkpoints(python, stage):
    Path("shapes.json").write_text(json.dumps(list(SHAPES.values())))
    launch = f"-m torch.distributed.run --nproc-per-node={RANKS} --master-addr=127.0.0.1".split()
    script = Path(__file__).with_name("deepspeed_save.py")
    subprocess.run([python, *launch, script, str(stage), str(COUNT)], check=True, capture_output=True)


def run_benchmark(stage, name):
    if not (python := os.environ.get("DEEPSPEED")):
        return
    write_checkpoints(python, stage)
    tags = [f"global_step{step}" for step in range(1, COUNT + 1)]
    converted = [f"out/{tag}/model.safetensors" for tag in tags]

    def run_baseline():
        converting = time_process(python, "-c", CONVERT, *tags)()
        looping = time_process(
            sys.executable,
            "-c",
            BASELINE_PROGRAM,
            ROOT,
            "tuned",
            "uniform",
            "out/theirs.safetensors",
            *converted,
        )()
        return Cost(converting.seconds + looping.seconds, max(converting.megabytes, looping.megabytes))

    run_averager = time_process(AVERAGER, "run", "--last", COUNT, "-o", "out/ours.safetensors")
    yield compare_speedup(
        name,
        BASELINE_NAME,
        run_interleaved({"averager": run_averager, BASELINE_NAME: run_baseline}, 3, reset_output_directory),
        5,
    )
    run_averager()
    actual, expected = (
        safetensors.torch.load_file(f"out/{side}.safetensors") for side in ("averager", "theirs")
    )
    torch.testing.assert_close(actual, expected)


ROWS = {f"DeepSpeed ZeRO-{stage}, {RANKS} ranks": functools.partial(run_benchmark, stage) for stage in (2, 3)}
