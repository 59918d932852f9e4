"""`diff` against reading both files."""

from averager import diff_checkpoints
from benchmarks import inputs
from benchmarks.files import Workload
from benchmarks.measure import AVERAGER, compare_overhead, run_interleaved, time_call, time_process


def benchmark_diff(name):
    files = Workload(inputs.build_transformer_shapes(20, 2048, 32_000), count=2).create_files().files
    candidates = {
        "command": time_process(AVERAGER, "diff", *files),
        "function": time_call(lambda: diff_checkpoints(*files)),
        "reading both": time_process("cat", *files),
    }
    costs = run_interleaved(candidates)
    for subject in ("function", "command"):
        yield compare_overhead(f"{name}, {subject}", "reading both", costs, 1.5, subject=subject)


ROWS = {"diff of two bfloat16 files": benchmark_diff}
