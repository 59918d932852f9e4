"""Scaling with the number of threads, against reading the same files on as many threads."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import averager
from averager.storage.threads import count_cores
from benchmarks.files import LARGE, Workload
from benchmarks.measure import compare_overhead, run_interleaved, time_call

READ_BYTES = 1 << 20


def read_files(files, thread_count):
    """Read every file once. Each thread reads its own range of each file into one small buffer."""

    def read_ranges(thread_index):
        buffer = bytearray(READ_BYTES)
        for file in files:
            with open(file, "rb", buffering=0) as stream:
                offsets = range(0, os.path.getsize(file), READ_BYTES)
                start, stop = (len(offsets) * i // thread_count for i in (thread_index, thread_index + 1))
                for offset in offsets[start:stop]:
                    os.preadv(stream.fileno(), [buffer], offset)

    with ThreadPoolExecutor(thread_count) as executor:
        list(executor.map(read_ranges, range(thread_count)))


def benchmark_scaling(name):
    """Average the headline's inputs into memory, so that the speed of the disk does not matter."""
    files, core_count = Workload(LARGE).create_files().files, count_cores()
    for thread_count in sorted({2**power for power in range(core_count.bit_length())} | {core_count}):
        candidates = {
            "averager": time_call(functools.partial(averager.average, files, threads=thread_count)),
            "parallel read": time_call(functools.partial(read_files, files, thread_count)),
        }
        row = f"{name}, {thread_count} of {core_count} cores"
        yield compare_overhead(row, "parallel read", run_interleaved(candidates, 3))


ROWS = {"scaling, into memory": benchmark_scaling}
