import json
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

from averager import average
from averager.backends import paddle, safetensors, torch
from averager.formats import Draft, Format, Region, cut
from averager.testing import BackendConformance
from tests.helpers import ROOT, run_command, run_python
from tests.pages import find_code_blocks


class TestTorch(BackendConformance):
    backend = torch.FORMAT
    dtypes = (*BackendConformance.dtypes, "bfloat16", "float8_e4m3fn", "complex64", "uint16")


class TestPaddle(BackendConformance):
    backend = paddle.FORMAT
    dtypes = (*BackendConformance.dtypes, "bfloat16", "complex64")


class TestSafetensors(BackendConformance):
    backend = safetensors.FORMAT
    dtypes = TestTorch.dtypes


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    """The guide's package, installed with two more entry points that are broken."""
    directory = tmp_path_factory.mktemp("guide")
    for _, name, text in find_code_blocks(ROOT / "docs/plugins.md"):
        text = text.replace('npz = "', 'absent = "no_such_module:Backend"\nnpz = "')
        (directory / name).write_text(text.replace('ledger = "', 'raising = "math:sqrt"\nledger = "'))
    install = [
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        directory / "site",
        directory,
    ]
    process = run_command(*install, program="python")
    assert process.returncode == 0, process.stderr
    return directory


@pytest.fixture
def installed(guide):
    return {"env": os.environ | {"PYTHONPATH": str(guide / "site")}}


def test_documented_formats_pass_conformance_suite(guide, installed):
    for name in ("test_npz.py", "test_slab.py"):
        Path(name).write_text((guide / name).read_text())
    assert "12 passed" in run_command("-q", program="pytest", **installed).stdout


def save_slabs(*steps):
    for step in steps:
        os.makedirs(f"run/step-{step}")
        np.full(3, step, np.float32).tofile(f"run/step-{step}/slab.raw")
        index = {"tensors": {"w": ["float32", [3], 0]}, "step": step}
        Path(f"run/step-{step}/slab.json").write_text(json.dumps(index))


def test_directory_format_works_as_entry_point(installed):
    save_slabs(10, 20, 30)
    for output in ("run/mean", "again"):  # the first is no input of the second
        assert run_command("run", "--last", 2, "-o", output, **installed).returncode == 0
        assert np.fromfile(f"{output}/slab.raw", np.float32).tolist() == [25] * 3
    np.savez("one.npz", w=np.ones(2, np.float32))
    assert run_command("one.npz", "-o", "made", "--backend", "slab", **installed).returncode == 0
    assert np.fromfile("made/slab.raw", np.float32).tolist() == [1, 1]


def test_directory_format_works_as_option(guide):
    save_slabs(10, 20, 30)
    slab = runpy.run_path(guide / "averager_slab.py")["Slab"]
    assert average("run", last=2, output="mean", backend=slab)["w"].tolist() == [25] * 3
    assert np.fromfile("mean/slab.raw", np.float32).tolist() == [25] * 3


class RowByRow(Format):
    name, suffixes = "rows", (".rows",)

    def draft(self, tree, like, *, mark=False):
        def write(path, compute):
            with open(path, "wb") as stream:
                for row in range(tree["w"].shape[0]):
                    stream.write(compute(cut(tree["w"], (slice(row, row + 1), slice(2, 900)))))

        return Draft({}, writers={"": write})


def test_writer_computes_parts_and_verifies_inputs_once(monkeypatch):
    ramp = np.arange(50_000, dtype=np.float32).reshape(50, 1000)
    for n in (0, 2):
        average([{"w": ramp + n}], output=f"{n}.pt")
    checked_sizes, compute_crc = [], Region.compute_crc
    monkeypatch.setattr(
        Region, "compute_crc", lambda region: checked_sizes.append(region.size) or compute_crc(region)
    )
    average(["0.pt", "2.pt"], output="mean.rows", backend=RowByRow())
    assert Path("mean.rows").read_bytes() == (ramp + 1)[:, 2:900].tobytes()
    assert ramp.nbytes < sum(checked_sizes) < 3 * ramp.nbytes


def test_broken_plugins_do_not_hide_others(installed):
    os.mkdir("run")
    for value, name in enumerate("abcd"):
        np.savez(f"run/{name}.npz", w=np.full(3, value, np.float32))
    Path("run/ledger.json").write_text(
        json.dumps({"a.npz": [30, 0.1], "b.npz": [10, 0.9], "c.npz": [20, 0.2]})
    )
    record = json.loads(run_command("run", "--best", 2, "-o", "mean.npz", "--json", **installed).stdout)
    assert [entry["path"] for entry in record["used"]] == ["c.npz", "a.npz"]
    assert np.load("mean.npz")["w"].tolist() == [1, 1, 1]
    assert run_command("run/b.npz", "run/d.npz", "-o", "mean.pt", **installed).returncode == 0
    assert average("mean.pt")["w"].tolist() == [2, 2, 2]
    assert "bfloat16" in run_command("mean.pt", "--dtype", "bf16", "-o", "narrow.npz", **installed).stderr


def test_keeper_writes_plugin_format(installed):
    code = """import numpy, averager
keeper = averager.Keeper("store", last=2, suffix=".npz")
for n in range(4):
    keeper.add({"w": numpy.full(2, n / 1)}, step=n)
print(keeper.average()["w"][0])"""
    assert float(run_python(code, **installed)) == 2.5
