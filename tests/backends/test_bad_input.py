import json
import os
import pickle
import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from averager import (
    AveragerError,
    ChangedError,
    FormatError,
    NumericError,
    OptionError,
    OutputError,
    average,
    plan,
)
from averager.engine import job
from tests.errors import expect_error
from tests.frameworks import (
    SUFFIXES,
    load_state_dict,
    make_layer,
    make_random_states,
    save_state_dict,
    save_state_dicts,
)
from tests.helpers import RUNS, get_mean_value, run_command


def assert_rejected(files, error_type, code, **details):
    """Assert that averaging raises, and leaves the working directory and the previous output unchanged."""
    Path("mean.pt").write_bytes(b"previous")
    names = sorted(os.listdir())
    error = expect_error(error_type, code, average, files, output="mean.pt", overwrite=True, details=details)
    assert (sorted(os.listdir()), Path("mean.pt").read_bytes()) == (names, b"previous")
    return error


def test_nan_is_rejected():
    files = save_state_dicts([make_layer(1), make_layer(torch.nan)])
    assert_rejected(files, NumericError, "nan_value", path="b.pt", tensor="fc.weight")


@pytest.mark.parametrize(
    "content, code",
    [
        (b"", "corrupt_file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "lfs_pointer"),
        (b"<html>Not found</html>", "unknown_format"),
    ],
)
def test_file_that_is_not_a_checkpoint_is_rejected(content, code):
    files = save_state_dicts([make_layer(1), make_layer(2)])
    files[1].write_bytes(content)
    assert_rejected(files, FormatError, code, path="b.pt")


def test_missing_file_is_rejected():
    files = [save_state_dict(make_layer(1), "a.pt"), "missing.pt"]
    assert_rejected(files, ChangedError, "file_not_found", path="missing.pt")


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".legacy"])
def test_file_truncated_at_any_offset_is_rejected(suffix):
    path = save_state_dict(make_layer(1), f"a{suffix}")
    if suffix == ".legacy":
        torch.save(make_layer(1), path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(FormatError) as caught:
            average([path])
        assert caught.value.details["path"] == path.name


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[:200]])
def test_flipped_bit_fails_the_crc_check(view):
    files = save_state_dicts([{"fc.weight": view(state["fc.weight"])} for state in make_random_states(2)])
    data = bytearray(files[0].read_bytes())
    data[len(data) // 2 & ~3] ^= 1
    files[0].write_bytes(data)
    assert_rejected(files, FormatError, "corrupt_file", path="a.pt", tensor="fc.weight")


def test_unsupported_zip_compression_is_not_reported_as_corruption():
    with zipfile.ZipFile("a.pt", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a/data.pkl", pickle.dumps({}))
    assert_rejected(["a.pt"], FormatError, "unsupported_archive", path="a.pt")


@pytest.mark.parametrize(
    "entry, code",
    [
        ({"dtype": "F32", "shape": [1 << 40], "data_offsets": [0, 1 << 42]}, "corrupt_file"),
        ({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}, "corrupt_file"),
        ({"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}, "corrupt_file"),
        ({"dtype": "F4", "shape": [16], "data_offsets": [0, 8]}, "unsupported_tensor"),
    ],
)
def test_invalid_safetensors_entry_is_rejected(entry, code):
    header = json.dumps({"w": entry}).encode()
    Path("a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert_rejected(["a.safetensors"], FormatError, code, path="a.safetensors")


def test_excessive_nesting_is_rejected():
    inner = pickle.dumps({"w": np.ones(1)}, 3)[2:-1]
    Path("a.pdparams").write_bytes(b"\x80\x03" + b"}K\x01" * 100_000 + inner + b"s" * 100_000 + b".")
    assert_rejected(["a.pdparams"], FormatError, "limit_exceeded", path="a.pdparams")


def test_subtree_shared_a_billion_times_is_rejected(monkeypatch):
    monkeypatch.setattr("averager.tensors.tree.MAX_ENTRIES", 10_000)
    node = make_layer(1)
    for _ in range(30):
        node = {"a": node, "b": node}
    assert_rejected([save_state_dict(node, "a.pt")], FormatError, "limit_exceeded")


@pytest.mark.parametrize(
    "make_tensor",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.empty(2, device="meta"),
        lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    ],
    ids=["sparse", "meta", "quantized"],
)
def test_tensor_without_dense_values_is_rejected(make_tensor):
    state = make_layer(1) | {"other.weight": make_tensor()}
    for source in (save_state_dict(state, "a.pt"), state):
        assert_rejected([source], FormatError, "unsupported_tensor", tensor="other.weight")


def test_dtensor_is_rejected(tmp_path):
    from torch.distributed import destroy_process_group, init_device_mesh, init_process_group
    from torch.distributed.tensor import Shard, distribute_tensor

    init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        state = {"fc.weight": distribute_tensor(torch.ones(4), init_device_mesh("cpu", (1,)), [Shard(0)])}
        for source in (save_state_dict(state, "a.pt"), state):
            assert_rejected([source], FormatError, "unsupported_tensor", tensor="fc.weight")
    finally:
        destroy_process_group()


def test_torchscript_file_is_rejected():
    shutil.copy(
        RUNS.parent / "samples/linear.torchscript", "a.pt"
    )  # a scripted nn.Linear, without debug data
    assert_rejected(["a.pt"], FormatError, "torchscript_file", path="a.pt")


def test_full_disk_leaves_the_previous_output():
    files = save_state_dicts(make_random_states(2))
    Path("mean.pt").write_bytes(b"previous")
    set_limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"
    process = run_command(*files, "-o", "mean.pt", "--overwrite", "--json", before=set_limit)
    assert (process.returncode, json.loads(process.stdout)["error"]["code"]) == (1, "write_failed")
    assert (sorted(os.listdir()), Path("mean.pt").read_bytes()) == (["a.pt", "b.pt", "mean.pt"], b"previous")


def test_kill_during_write_leaves_the_previous_output():
    files = save_state_dicts(make_random_states(2))
    save_state_dict(make_layer(7), "mean.pt")
    code = """import os, sys, averager
kill_process = lambda done, total: os.kill(os.getpid(), 9)
averager.average(sys.argv[1:], output="mean.pt", overwrite=True, progress=kill_process)"""
    assert run_command("-c", code, *files, program="python").returncode == -signal.SIGKILL
    assert get_mean_value(load_state_dict("mean.pt")) == 7
    average(files, output="mean.pt", overwrite=True)
    assert sorted(os.listdir()) == ["a.pt", "b.pt", "mean.pt", "mean.pt.avg.json"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("change", ["rewrite", "truncate", "remove"])
def test_input_that_changes_during_the_job_is_rejected(suffix, change, monkeypatch):
    monkeypatch.setattr(job, "BUFFER_BYTES", 20_000)
    states = make_random_states(3)
    files = save_state_dicts(states[:2], suffix)
    actions = {
        "rewrite": lambda: save_state_dict(states[2], files[0]),
        "truncate": lambda: os.truncate(files[0], 100),
        "remove": files[0].unlink,
    }
    pending = [actions[change]]
    with pytest.raises(ChangedError) as caught:
        average(files, output="mean.pt", threads=1, progress=lambda *_: pending and pending.pop()())
    assert caught.value.details["path"] == files[0].name
    assert set(os.listdir()) <= {file.name for file in files}


def test_plan_rejects_an_input_that_changed_after_planning():
    files = save_state_dicts([make_layer(1), make_layer(3)])
    planned = plan(files)
    assert get_mean_value(average(planned)) == 2
    save_state_dict(make_layer(5) | {"x": torch.ones(1)}, files[0])
    with pytest.raises(ChangedError):
        average(planned)


def test_existing_output_requires_overwrite():
    files = save_state_dicts([make_layer(1), make_layer(3)])
    Path("mean.pt").write_text("mine")
    expect_error(OutputError, "output_exists", average, files, output="mean.pt")


@pytest.mark.parametrize("output", ["run/epoch1.pt", "run/epoch3.pt", "run", ".", "notes", "link.pt"])
def test_overwrite_never_replaces_a_checkpoint_or_an_unrelated_directory(output):
    for n in (1, 2, 3):
        save_state_dict(make_layer(n), f"run/epoch{n}.pt")
    save_state_dict(make_layer(0), "notes/mine.pt")
    os.symlink("run/epoch1.pt", "link.pt")
    with pytest.raises(OutputError):
        average("run", last=2, output=output, overwrite=True)
    assert [get_mean_value(load_state_dict(f"run/epoch{n}.pt")) for n in (1, 2, 3)] == [1, 2, 3]
    assert os.listdir("notes") == ["mine.pt"]


@pytest.mark.parametrize(
    "options",
    [{"best": 0}, {"last": "3"}, {"keep": "some"}, {"dtype": "int8"}, {"bets": 3}, {"backend": "hdf5"}],
)
def test_invalid_option_is_rejected(options):
    with pytest.raises(OptionError) as caught:
        average([make_layer(1)], **options)
    assert caught.value.details["option"] in options


@pytest.mark.parametrize("sources", [[], "", [3], None, "*.nothing", [{}], [{"epoch": 3}]])
def test_invalid_sources_are_rejected(sources):
    with pytest.raises(AveragerError):
        average(sources)
