"""Many averages of one run: sliding windows, in one call of `average_many`."""

import os
import sys
import threading
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.files import BASELINE_PROGRAM, ROOT, Workload, reset_output_directory
from benchmarks.measure import Result, compare_overhead, compare_speedup, run_interleaved, time_process
from tests.servers import serving

WINDOW_COUNT, WINDOW_LENGTH = 20, 9
SHAPES = inputs.build_transformer_shapes(8, 512, 32_000)  # 50 million parameters
SERVER_BYTES_PER_SECOND = 250e6

# Every read of a local input goes through `os.preadv`, so wrapping it counts the bytes.
SHARED_PROGRAM = """import os, pathlib, resource, sys
from averager import average_many, plan_windows
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
lengths, sources = list(map(int, sys.argv[1].split(","))), sys.argv[2:]
inodes, preadv, read_sizes = {os.stat(path).st_ino for path in sources if "://" not in path}, os.preadv, []

def count_preadv(descriptor, buffers, offset):
    size = preadv(descriptor, buffers, offset)
    read_sizes.append(size * (os.fstat(descriptor).st_ino in inodes))
    return size

os.preadv = count_preadv
average_many(plan_windows(sources, last=lengths, stride=1, output="out/{last}-{step}.safetensors"))
pathlib.Path("read_bytes.txt").write_text(str(sum(read_sizes)))"""

SEPARATE_PROGRAM = """import sys
from averager import average
length, sources = int(sys.argv[1]), sys.argv[2:]
for stop in range(length, len(sources) + 1):
    average(sources[stop - length : stop], output=f"out/{stop}.safetensors")"""


def create_run(shapes=None, count=WINDOW_COUNT + WINDOW_LENGTH - 1):
    return Workload(shapes or SHAPES, count=count).create_files().files


def compare_bytes_read(name, cost, read_bytes, files):
    ratio = read_bytes / sum(map(os.path.getsize, files))
    return Result(name, "the inputs' bytes", cost, None, ratio, at_most=1.05)


def benchmark_local_windows(name):
    files = create_run()
    paths = list(map(str, files))
    copies = "; ".join(f"cat {path} > out/{path}" for path in paths[-WINDOW_COUNT:])
    baseline_arguments = BASELINE_PROGRAM, ROOT, "sliding", WINDOW_LENGTH, "out/mean.safetensors", *files
    candidates = {
        "shared": time_process(sys.executable, "-c", SHARED_PROGRAM, WINDOW_LENGTH, *files),
        # Each input is read once: the copied ones by the copy itself.
        "floor": time_process("sh", "-ec", f"cat {' '.join(paths[:-WINDOW_COUNT])}; {copies}; sync out/*"),
        "running-sum loop": time_process(sys.executable, "-c", *baseline_arguments),
    }
    costs = run_interleaved(candidates, 3, reset_output_directory, warm_up=False)
    yield compare_bytes_read(name, costs["shared"], int(Path("read_bytes.txt").read_text()), files)
    yield compare_overhead(name, "floor", costs, 1.25, subject="shared")
    yield compare_speedup(name, "running-sum loop", costs, 2, subject="shared")


class RateLimiter:
    """Delays each response until a link that all requests share would have transferred it."""

    def __init__(self, bytes_per_second):
        self._bytes_per_second, self._busy_until, self._lock = bytes_per_second, 0, threading.Lock()

    def __call__(self, request):
        with self._lock:
            start = max(self._busy_until, time.monotonic())
            end = self._busy_until = start + len(request.span or ()) / self._bytes_per_second
        time.sleep(max(end - time.monotonic(), 0))


def benchmark_remote_windows(name):
    files = create_run(inputs.build_transformer_shapes(4, 512, 8000))
    with serving(".") as server:
        server.intercept = RateLimiter(SERVER_BYTES_PER_SECOND)
        arguments = WINDOW_LENGTH, *(f"{server.url}/{file}" for file in files)
        costs = {}
        for label, program in (("separate jobs", SEPARATE_PROGRAM), ("shared", SHARED_PROGRAM)):
            reset_output_directory()
            server.sent.clear()
            costs[label] = time_process(sys.executable, "-c", program, *arguments)()
    yield compare_bytes_read(name, costs["shared"], sum(server.sent), files)
    yield compare_speedup(name, "separate jobs", costs, 3, subject="shared")


def benchmark_long_run(name):
    """1,168 outputs of 109 tensors each, under limits of 256 MB and 256 open files."""
    files = create_run(inputs.build_transformer_shapes(12, 96, 8000), 400)
    reset_output_directory()
    cost = time_process(sys.executable, "-c", SHARED_PROGRAM, "5,10,20", *files)()
    yield compare_bytes_read(name, cost, int(Path("read_bytes.txt").read_text()), files)


ROWS = {
    "20 windows of 9, local": benchmark_local_windows,
    "20 windows of 9, server at 250 MB/s": benchmark_remote_windows,
    "400 checkpoints, 3 windows each": benchmark_long_run,
}
