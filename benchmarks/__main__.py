"""Runs the benchmarks whose names contain one of the patterns, or all of them."""

import argparse
import compileall
import contextlib
import importlib
import logging
import re
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import report


def load_benchmarks():
    """Return the `ROWS` of every module that defines some: a function for each benchmark's name."""
    benchmarks = {}
    for path in sorted(Path(__file__).parent.glob("*.py")):
        if re.search("^ROWS = ", path.read_text(), re.MULTILINE):
            try:
                benchmarks |= importlib.import_module(f"benchmarks.{path.stem}").ROWS
            except ModuleNotFoundError as error:
                print(f"{path.name} is skipped: {error}", file=sys.stderr)
    return benchmarks


def run_benchmark(name, benchmark):
    """Print and return the results of one benchmark, which runs in an empty directory."""
    results = []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for result in benchmark(name):
            print(result, flush=True)
            results.append(result)
    return results


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], metavar="PATTERN")
    parser.add_argument("--list", action="store_true", help="print the names of the benchmarks")
    parser.add_argument("--publish", action="store_true", help="write the results into docs/benchmarks.md")
    arguments = parser.parse_args()
    benchmarks = {
        name: benchmark
        for name, benchmark in load_benchmarks().items()
        if any(pattern in name for pattern in arguments.patterns)
    }
    if not benchmarks:
        parser.error("no benchmark matches; see --list")
    if arguments.list:
        print(*benchmarks, sep="\n")
        return 0
    for package in ("averager", "backends", "benchmarks"):  # as pip does on installation
        compileall.compile_dir(package, quiet=1)
    logging.getLogger("averager").setLevel(logging.ERROR)
    print(report.HEADER, end="")
    has_failure = False
    for name, benchmark in benchmarks.items():
        try:
            results = run_benchmark(name, benchmark)
        except Exception:  # such as a missing framework; the other benchmarks still run
            print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)
            has_failure = True
            continue
        has_failure |= not all(result.meets_target for result in results)
        if arguments.publish:
            report.publish_results(results)
    return int(has_failure)


if __name__ == "__main__":
    sys.exit(main())
