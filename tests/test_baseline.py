"""The plan and the output bytes of every recorded run equal those in data/baseline.json.

After an intended change, `python -m tests.test_baseline JOB...` records those jobs again.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import pytest

from averager import AveragerError, average

DATA = Path(__file__).parent / "data"
BASELINE_PATH = DATA / "baseline.json"
BASELINE = json.loads(BASELINE_PATH.read_text())


def hash_output(path):
    """One digest over the relative path and the bytes of each file."""
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    digest = hashlib.sha256()
    for file in files:
        if file.name != ".averaged":
            digest.update(file.relative_to(path).as_posix().encode() + file.read_bytes())
    return digest.hexdigest()


def hash_tensors(result):
    """For HDF5 outputs, whose bytes contain the time of writing."""
    return hashlib.sha256(b"".join(name.encode() + result[name].tobytes() for name in result)).hexdigest()


def run_job(job, output_directory):
    run_directory, options = DATA / job["run"], dict(job["options"])
    if "scores" in options:
        options["scores"] = run_directory / options["scores"]
    output = Path(output_directory, job["output"])
    try:
        result = average(run_directory, output=output, **options)
    except AveragerError as error:
        return {"error": type(error).__name__}
    plan = result.plan
    return {
        "metric": plan.metric,
        "mode": plan.mode,
        "used": [[row.path, row.key, row.step, row.epoch, row.score, row.weight] for row in plan.used],
        "copied": sorted(plan.copied),
        "dropped": sorted(plan.dropped),
        "sha256": hash_tensors(result) if output.suffix in (".h5", ".keras") else hash_output(output),
    }


@pytest.mark.parametrize("name", BASELINE)
def test_job_equals_baseline(name, tmp_path):
    assert run_job(BASELINE[name], tmp_path) == BASELINE[name]["expected"]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as directory:
            BASELINE[name]["expected"] = run_job(BASELINE[name], directory)
    lines = (f"{json.dumps(name)}: {json.dumps(job)}" for name, job in BASELINE.items())
    BASELINE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
