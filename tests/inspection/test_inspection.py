import json
import math
import pickle
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from averager import (
    FormatError,
    MismatchError,
    SelectionError,
    average,
    diff_checkpoints,
    inspect_checkpoint,
    plan,
)
from averager.cli.main import main
from averager.storage.files import LocalFile
from tests.errors import expect_error, raises
from tests.helpers import ROOT, RUNS, get_used_paths, make_arrays, save_arrays

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def get_distances(report):
    return {entry.name: entry.distance for entry in report.tensors}


def test_checkpoint_report_lists_state_dicts_and_training_state():
    report = inspect_checkpoint(RUNS / "timm/checkpoint-9.pth.tar")
    assert (report.format, report.epoch, report.is_average) == ("torch", 9, False)
    assert report.scores["metric"] == pytest.approx(94.565, abs=1e-3)
    assert [(each.key, each.role) for each in report.state_dicts] == [
        ("state_dict", "model"),
        ("state_dict_ema", "ema"),
    ]
    assert report.training_state == ["optimizer", "saver"]
    tensors = report.state_dicts[0].tensors
    assert report.parameter_count == sum(math.prod(tensor.shape) for tensor in tensors)
    assert {(tensor.dtype, tensor.norm) for tensor in tensors} == {("float32", None), ("int64", None)}


def test_model_directory_is_one_checkpoint():
    report = inspect_checkpoint(RUNS / "hf_trainer/checkpoint-1300")
    assert report.step == 1300 and "optimizer.pt" in report.training_state


def test_inspect_reads_no_values_by_default(monkeypatch):
    path = save_arrays({"w": np.zeros(1 << 22, np.float32)}, "large.safetensors")
    sizes, read_ranges = [], LocalFile.read_ranges

    def count_bytes(file, reads, *arguments):
        reads = list(reads)
        sizes.extend(len(buffer) for _, buffers in reads for buffer in buffers)
        return read_ranges(file, reads, *arguments)

    monkeypatch.setattr(LocalFile, "read_ranges", count_bytes)
    assert inspect_checkpoint(path).parameter_count == 1 << 22
    assert 0 < sum(sizes) < 1 << 17


def test_statistics_count_nonfinite_values_and_ties_once(either_kernel):
    shared = np.float32([3, np.nan, 4, -np.inf, *[0] * 60])
    report = inspect_checkpoint(
        {"a.weight": shared, "b.weight": shared, "c.count": np.int8([-5, 12])}, statistics=True
    )
    rows = [
        (each.name, each.tied_to, each.norm, each.nonfinite_count) for each in report.state_dicts[0].tensors
    ]
    assert rows == [("a.weight", None, 5, 2), ("b.weight", "a.weight", 5, 2), ("c.count", None, 13, 0)]
    assert report.parameter_count == 66


@pytest.mark.parametrize("statistics", [False, True])
def test_run_report_has_distances_between_consecutive_checkpoints(statistics):
    for step, value in ((10, 4), (20, 5), (30, 5.5)):
        save_arrays(make_arrays(value), f"run/step{step}.safetensors")
    (run,) = inspect_checkpoint("run", statistics=statistics).runs
    assert [entry.step for entry in run.checkpoints] == [10, 20, 30]
    assert [entry.distance for entry in run.checkpoints] == [None, pytest.approx(0.25), pytest.approx(0.1)]


def test_directory_report_gives_options_for_each_run():
    for step in range(1, 7):
        save_arrays(
            {"fc.weight": np.full((2, 3 if step < 3 else 5), step, np.float32)}, f"run/step{step}.safetensors"
        )
    runs = inspect_checkpoint("run").runs
    assert sorted([entry.step for entry in run.checkpoints] for run in runs) == [[1, 2], [3, 4, 5, 6]]
    for run in runs:
        assert get_used_paths(plan("run", **run.options)) == [entry.path for entry in run.checkpoints]


@pytest.mark.parametrize("seed", range(8))
def test_distances_equal_float64_oracle(seed, either_kernel):
    rng = np.random.default_rng(seed)
    shapes = {
        "large.weight": (rng.integers(500, 900), 701),
        "small.weight": (3, 7),
        "gain": (),
        "empty": (0, 2),
    }
    first_dtype, second_dtype = (DTYPES[index] for index in rng.integers(len(DTYPES), size=2))
    first = {name: np.asarray(rng.normal(1, 1, shape)).astype(first_dtype) for name, shape in shapes.items()}
    second = {
        name: np.asarray(rng.normal(1, 1, shape)).astype(second_dtype) for name, shape in shapes.items()
    }
    average([first], output="first.pt")
    second["large.weight"] = np.asarray(second["large.weight"], order="CF"[seed % 2])
    report = diff_checkpoints("first.pt", second)
    wide = {
        name: (first[name].astype(float), second[name].astype(float)) for name in shapes if name != "empty"
    }
    expected = {name: np.linalg.norm(a - b) / np.linalg.norm(a) for name, (a, b) in wide.items()}
    assert get_distances(report) == pytest.approx(expected | {"empty": 0}, rel=1e-10)
    assert list(get_distances(report))[:3] == sorted(expected, key=expected.get, reverse=True)


def test_diff_of_special_values(either_kernel):
    pairs = {
        "same_nan": (np.float32([np.nan, 2] * 16), np.float32([np.nan, 3] * 16)),
        "new_nan": (np.float32([1] * 32), np.float32([1, np.nan] * 16)),
        "zero": (np.zeros(2), np.ones(2)),
        "complex": (np.complex64([3 + 4j]), np.complex64([3 + 5j])),
        "integer": (np.int64([2**60]), np.int64([2**60 + 1])),
        "mask": (np.array([True, False]), np.array([True, True])),
    }
    report = diff_checkpoints(*({name: pair[index] for name, pair in pairs.items()} for index in (0, 1)))
    expected = {
        "same_nan": 0.5,
        "new_nan": math.inf,
        "zero": math.inf,
        "complex": 0.2,
        "integer": 2**-60,
        "mask": 1,
    }
    assert get_distances(report) == expected
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["tensors"][0]["distance"] is None


def write_model(name, tensors, **config):
    save_arrays(tensors, f"{name}/model.safetensors")
    Path(name, "config.json").write_text(json.dumps({"model_type": "llama"} | config))


def test_diff_lists_structure_and_configuration():
    write_model("a", make_arrays(1) | {"old.weight": np.ones(2)}, rope_theta=10000)
    write_model("b", make_arrays(2) | {"fc.bias": np.ones(3), "new.weight": np.ones(2)}, rope_theta=500000)
    report = diff_checkpoints("a", "b")
    assert (report.missing, report.unexpected, get_distances(report)) == (
        ["old.weight"],
        ["new.weight"],
        {"fc.weight": 1},
    )
    assert [(each.name, each.shapes) for each in report.mismatched] == [("fc.bias", ((2,), (3,)))]
    assert [(each.key, each.values) for each in report.config] == [("rope_theta", (10000, 500000))]


@pytest.mark.parametrize(
    "tensors, config", [({}, {"rope_theta": 5}), ({"fc.bias": np.ones(3)}, {}), ({"fc.gain": np.ones(3)}, {})]
)
def test_mismatch_error_suggests_diff(tensors, config):
    write_model("model a", make_arrays(1), rope_theta=1)
    write_model("b", make_arrays(2) | tensors, **{"rope_theta": 1} | config)
    with pytest.raises(MismatchError) as caught:
        average(["model a", "b"])
    assert "averager diff 'model a' b" in str(caught.value)


def test_diff_selects_state_dicts():
    Path("both.pdparams").write_bytes(pickle.dumps({"model": make_arrays(2), "model_ema": make_arrays(4)}))
    bare = {f"module.{name}": array for name, array in make_arrays(4).items()}
    assert [diff_checkpoints("both.pdparams", bare, ema=ema).distance for ema in (None, True)] == [1, 0]
    other_ema = {"model": make_arrays(2), "model_ema": make_arrays(5)}
    assert get_distances(diff_checkpoints("both.pdparams", other_ema))["model_ema.fc.bias"] == 0.25
    assert diff_checkpoints("both.pdparams", other_ema, key="model").distance == 0
    expect_error(SelectionError, "missing_variant", diff_checkpoints, bare, bare, ema=True)


def test_diff_takes_the_model_at_the_root_of_a_run():
    run = RUNS.with_name("real-runs") / "hf_root_is_best"
    distances = [diff_checkpoints(run, checkpoint).distance for checkpoint in run.glob("checkpoint-*")]
    assert distances.count(0) == 1 < len(distances)


def test_diff_raises_on_run_directory():
    with raises(SelectionError, "not_a_checkpoint"):
        diff_checkpoints(RUNS / "signx", RUNS / "signx/best_model.pt")


def test_diff_verifies_checksums():
    average([{"w": np.full(1 << 20, 7, np.float32)}], output="a.pt")
    data = bytearray(Path("a.pt").read_bytes())
    data[len(data) // 2] ^= 1
    Path("b.pt").write_bytes(data)
    with raises(FormatError, "corrupt_file", path="b.pt"):
        diff_checkpoints("a.pt", "b.pt")


def test_commands_print_reports(capsys):
    first, second = (str(ROOT / "docs/demo/run" / name) for name in ("epoch1.pt", "epoch2.pt"))
    for arguments, report in (
        (["inspect", first, "--statistics"], inspect_checkpoint(first, statistics=True)),
        (["inspect", str(RUNS / "signx")], inspect_checkpoint(RUNS / "signx")),
        (["diff", first, second], diff_checkpoints(first, second)),
    ):
        assert main([*arguments, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == report.to_dict()
        assert main(arguments) == 0 and arguments[1] in capsys.readouterr().out


@pytest.mark.parametrize("name", ["inspect", "diff"])
def test_existing_path_with_subcommand_name_is_a_source(name, capsys):
    shutil.copytree(ROOT / "docs/demo/run", name)
    assert main([name, "--last", "2", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["used"]) == 2
