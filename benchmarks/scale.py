"""Inputs behind a server, larger than memory, and by the measure_thousand_files."""

import os
import sys

import torch

from benchmarks import inputs
from benchmarks.files import LARGE, Workload, reset_output_directory
from benchmarks.measure import (
    AVERAGER,
    Result,
    compare_overhead,
    compare_speedup,
    run_interleaved,
    time_process,
)
from tests.servers import serving


def time_curl_downloads(urls):
    """The lower bound: download all files concurrently to /dev/null."""
    return time_process(
        "sh", "-ec", 'printf "%s\\n" "$@" | xargs -P 8 -n 1 curl -sSf -o /dev/null', "sh", *urls
    )


def measure_remote_inputs(name):
    workload = Workload(LARGE).create_files()
    with serving(".") as server:
        urls = [f"{server.url}/{file}" for file in workload.files]
        contenders = {
            "averager": time_process(AVERAGER, *urls, "-o", workload.output),
            "eight curls": time_curl_downloads(urls),
        }
        for server.delay in (0, 0.05):
            costs = run_interleaved(contenders, 3, reset_output_directory)
            yield compare_overhead(
                f"{name}, HTTP, {server.delay * 1000:.0f} ms a request", "eight curls", costs, 2.5
            )
    yield from _measure_bucket_inputs(f"{name}, S3", workload)


def _measure_bucket_inputs(name, workload):
    from benchmarks.bucket import WEED, serve_bucket

    if not WEED:
        print(f"{name}: skipped; set WEED to the path of the SeaweedFS executable", file=sys.stderr)
        return
    with serve_bucket("models") as (client, environment):
        signed_urls = []
        for file in workload.files:
            location = {"Bucket": "models", "Key": file.name}
            client.upload_file(str(file), **location)
            signed_urls.append(client.generate_presigned_url("get_object", location))
        ours = time_process(
            AVERAGER,
            *(f"s3://models/{file}" for file in workload.files),
            "-o",
            workload.output,
            **environment,
        )
        yield compare_overhead(
            name,
            "eight curls",
            run_interleaved(
                {"averager": ours, "eight curls": time_curl_downloads(signed_urls)}, 3, reset_output_directory
            ),
            2.5,
        )


def measure_fetched_bytes(name):
    workload = Workload(
        inputs.build_resnet50_shapes(), torch.float32, ".pt", count=3, arrange=inputs.add_adam_state
    ).create_files()
    with serving(".") as server:
        ours = time_process(
            AVERAGER, *(f"{server.url}/{file}" for file in workload.files), "-o", workload.output
        )
        cost = run_interleaved({"averager": ours}, 1, reset_output_directory, warm_up=False)["averager"]
    share = sum(server.sent) / workload.bytes_each / workload.count
    yield Result(name, "the weights' bytes", cost, None, share, at_most=1.05)


def measure_cold_cache(name):
    workload = Workload(
        {"embed.weight": (270_000, 8192), "head.weight": (4000, 8192)}, count=7
    ).create_files()

    def evict_page_cache():
        reset_output_directory()
        for file in workload.files:
            with open(file) as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    yield compare_overhead(
        name,
        "floor",
        run_interleaved(
            {"averager": workload.time_averager(), "floor": workload.time_io_floor()},
            1,
            evict_page_cache,
            False,
        ),
        1.25,
    )


def measure_thousand_files(name):
    norms = {name: shape for name, shape in inputs.build_resnet50_shapes().items() if ".bn." in name}
    workload = Workload(norms, torch.float32, ".pt", count=1000).create_files()
    ours = workload.time_averager("sh", "-c", 'ulimit -n 256; exec "$0" "$@"', AVERAGER)
    yield compare_speedup(
        name,
        "tuned loop",
        run_interleaved(
            {"averager": ours, "tuned loop": workload.time_baseline()}, 1, reset_output_directory, False
        ),
        3,
    )


def measure_many_tensors(name):
    """The targets are the memory limit, and ten times the time of a tenth of the tensors."""
    for suffix in (".safetensors", ".pt"):
        costs = {}
        for key, count in (("usual", 10_000), ("averager", 100_000)):
            workload = Workload(
                inputs.build_small_tensor_shapes(count), source=suffix, count=3
            ).create_files()
            costs |= run_interleaved(
                {key: workload.time_averager()}, 1, reset_output_directory, warm_up=False
            )
        yield compare_overhead(f"{name}, {suffix}", "usual", costs, 10)


ROWS = {
    "remote": measure_remote_inputs,
    "remote, bytes fetched": measure_fetched_bytes,
    "1,000 files": measure_thousand_files,
    "100,000 tensors": measure_many_tensors,
    "31 GB, cold cache": measure_cold_cache,
}
