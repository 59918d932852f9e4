"""The installed package runs outside the checkout. `make test` repeats this on each supported Python."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import averager
from tests.helpers import ROOT, RUNS

pytestmark = pytest.mark.packaging


def run_process(*arguments, **settings):
    completed = subprocess.run(arguments, capture_output=True, text=True, check=False, **settings)
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def create_requirement(source, checkout):
    for name in ("averager", "backends"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    if source == "wheel":
        run_process(sys.executable, "-m", "pip", "wheel", "--no-deps", checkout)
        return next(Path().glob("checkpoint_averager-*.whl"))
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "a"],
    ):
        run_process("git", *arguments, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_averages_without_frameworks(source, tmp_path):
    checkout, python = tmp_path / "checkout", tmp_path / "bare/bin/python"
    requirement = create_requirement(source, checkout)
    venv.create("bare", symlinks=True)
    run_process(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement)
    site = next(Path("bare/lib").glob("*/site-packages"))
    assert (site / "averager/py.typed").exists()
    assert not any((site / name).exists() for name in ("backends", "torch", "paddle", "llvmlite"))
    assert run_process("bare/bin/averager", "--version").split() == ["averager", averager.__version__]

    run_process("bare/bin/averager", RUNS / "paddlespeech", "--best", "3", "-o", "speech.safetensors")
    assert "ctc_lo.bias" in safetensors.numpy.load_file("speech.safetensors")

    output = tmp_path / "mean.safetensors"
    run_process(python, "-m", "averager", RUNS / "timm", "--best", "3", "-o", output, cwd=checkout)
    (run,) = (
        run for run in json.loads((RUNS / "manifest.json").read_text())["runs"] if run["name"] == "timm"
    )
    expected = run["expected_mean"]["best3"]["ema"]["fc.bias"]["head"]
    np.testing.assert_allclose(safetensors.numpy.load_file(output)["fc.bias"][:3], expected, rtol=1e-6)
