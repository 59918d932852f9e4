import errno
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from averager import OutputError, average, plan
from averager.pipeline import publishing
from averager.storage import atomic
from averager.storage.places import Place
from tests.errors import expect_error, raises
from tests.helpers import get_mean_value, make_arrays, save_arrays

EPOCHS = [f"epoch{n}.safetensors" for n in (1, 2, 3)]
FILE_AND_DIRECTORY = pytest.mark.parametrize(
    "source, output", [("run", "mean.safetensors"), ("models", "mean")]
)


@pytest.fixture(autouse=True)
def write_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n, name in enumerate(EPOCHS, 1):
        save_arrays(make_arrays(n), f"run/{name}")
        save_arrays(make_arrays(n), f"models/checkpoint-{n}/model.safetensors")
        Path(f"models/checkpoint-{n}/config.json").write_text("{}")


def read_mean(output):
    return get_mean_value(average([output]))


def assert_record_is_correct_or_absent(output):
    if os.path.exists(record := f"{output}.avg.json"):
        count = len(json.loads(Path(record).read_text())["used"])
        assert read_mean(output) == {1: 3, 2: 2.5, 3: 2}[count]


KILL_AT_CALL = """import itertools, os, sys, averager
calls = itertools.count(1)
def add_kill(original):
    return lambda *a, **k: os._exit(9) if next(calls) == int(sys.argv[1]) else original(*a, **k)
for name in ("replace", "rename", "remove", "link"):
    setattr(os, name, add_kill(getattr(os, name)))
averager.average(sys.argv[2], last=1, output=sys.argv[3], overwrite=True)"""


@FILE_AND_DIRECTORY
def test_kill_at_any_rename_leaves_no_wrong_record(source, output):
    for call in range(1, 10):
        average(source, last=3, output=output, overwrite=True)
        assert not list(Path().rglob("*.partial")) and not list(Path().glob(".*"))
        process = subprocess.run([sys.executable, "-c", KILL_AT_CALL, str(call), source, output], check=False)
        assert_record_is_correct_or_absent(output)
        if not process.returncode:
            break
    assert 3 < call < 9 and read_mean(output) == 3


@pytest.mark.parametrize("overwrite", [False, True])
@FILE_AND_DIRECTORY
def test_concurrent_writers_publish_one_at_a_time(source, output, overwrite):
    barrier = threading.Barrier(2)

    def wait_for_other_writer(done, total):
        if done == total:
            barrier.wait(20)

    def try_write(count, target):
        try:
            average(source, last=count, output=target, overwrite=overwrite, progress=wait_for_other_writer)
        except OutputError:
            return False
        return True

    for target in (f"race{n}/{output}" for n in range(10)):
        with ThreadPoolExecutor(2) as pool:
            assert sum(pool.map(try_write, (1, 3), [target] * 2)) == 1 + overwrite
        assert sorted(os.listdir(os.path.dirname(target))) == [output, f"{output}.avg.json"]
        assert_record_is_correct_or_absent(target)


@FILE_AND_DIRECTORY
def test_existing_output_requires_overwrite(source, output):
    average(source, output=output)
    error = expect_error(OutputError, "output_exists", average, source, output=output)
    assert error.suggestions == [{"overwrite": True}]


@pytest.mark.parametrize("name", ["final.safetensors", "avg.safetensors"])
def test_stale_record_does_not_make_checkpoint_replaceable(name):
    average("run", output=f"run/{name}")
    average("run", output=f"run/{name}", overwrite=True)
    checkpoint = save_arrays(make_arrays(9), f"run/{name}").read_bytes()
    with pytest.raises(OutputError) as caught:
        average("run", output=f"run/{name}", overwrite=True)
    assert caught.value.code in ("output_is_input", "output_not_owned")
    assert Path("run", name).read_bytes() == checkpoint


def test_modified_output_directory_is_not_replaced():
    average("models", output="mean")
    shutil.copytree("mean", "copy", copy_function=shutil.copyfile)
    average("models", output="copy", overwrite=True)
    save_arrays(make_arrays(9), "mean/model.safetensors")
    with raises(OutputError, "output_not_owned", path="mean"):
        average("models", output="mean", overwrite=True)


@pytest.mark.parametrize(
    "sources, output",
    [
        ("run/epoch[12].safetensors", f"run/{EPOCHS[2]}"),
        ([f"run/{name}" for name in EPOCHS[:2]], f"run/{EPOCHS[2]}"),
        (["models/checkpoint-1", "models/checkpoint-2"], "models/checkpoint-3/model.safetensors"),
    ],
)
def test_sibling_of_inputs_is_not_replaced(sources, output):
    with raises(OutputError, "output_not_owned", path=output):
        average(sources, output=output, overwrite=True)


@FILE_AND_DIRECTORY
def test_overwrite_preserves_permissions(source, output):
    average(source, output=output)
    entries = [*Path().glob("mean*"), *Path().glob("mean/*")]
    modes = {path: 0o750 if path.is_dir() else 0o640 for path in entries}
    for path, mode in modes.items():
        path.chmod(mode)
    average(source, output=output, overwrite=True)
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes


def test_template_is_not_replaced():
    base = save_arrays(make_arrays(0), "base.safetensors")
    with raises(OutputError, "output_is_input"):
        average("run", like=base, output=base, overwrite=True)


def test_directory_at_record_path_is_not_replaced():
    os.mkdir("mean.pt.avg.json")
    with raises(OutputError, "record_is_directory"):
        average("run", output="mean.pt")


def test_only_old_unlocked_workspace_is_removed():
    for name in ("0" * 12, "1" * 12):
        os.mkdir(f".mean.pt.{name}.partial")
    os.utime(f".mean.pt.{'0' * 12}.partial", (1, 1))
    average("run", output="mean.pt")
    assert [path.name for path in Path().glob(".*")] == [f".mean.pt.{'1' * 12}.partial"]


def test_parent_of_symlink_is_resolved_before_normalisation():
    os.makedirs("storage/models")
    os.symlink("storage/models", "link")
    unrelated = save_arrays(make_arrays(9), "x.safetensors")
    result = average("run", output="link/../x.safetensors", overwrite=True)
    assert get_mean_value(result) == read_mean("storage/x.safetensors") == 2
    assert read_mean("link/../x.safetensors") == 2 and read_mean(unrelated) == 9
    assert sorted(os.listdir("storage")) == ["models", "x.safetensors", "x.safetensors.avg.json"]


@pytest.mark.parametrize(
    "source, output, is_dangling",
    [("run", "mean.safetensors", True), ("models", "mean", True), ("models", "mean", False)],
)
def test_symlink_output_is_written_through(source, output, is_dangling):
    os.makedirs("storage" if is_dangling else f"storage/{output}")
    os.symlink(f"storage/{output}", output)
    average(plan(source, output=output))
    assert read_mean(f"storage/{output}") == 2
    expect_error(OutputError, "output_exists", average, source, output=output)
    average(source, last=1, output=output, overwrite=True)
    assert os.path.islink(output) and read_mean(f"storage/{output}") == 3
    assert os.listdir("storage") == [output] and os.path.isfile(f"{output}.avg.json")


def test_symlink_to_input_is_not_written_through():
    os.symlink(f"run/{EPOCHS[0]}", "mean.safetensors")
    with raises(OutputError, "output_is_input"):
        average("run", output="mean.safetensors", overwrite=True)


@pytest.fixture(params=["other device", "busy"])
def mount_point(request, monkeypatch):
    """An empty directory that fails like a mount point. Mounting one would need privileges."""
    mount = os.path.realpath("volume")
    os.mkdir(mount)

    def add_mount_errors(original):
        def call(*arguments, **options):
            paths = [os.path.abspath(path) for path in arguments]
            if mount in paths and not options.get("dir_fd"):
                raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
            if request.param == "other device" and len({path.startswith(mount + "/") for path in paths}) > 1:
                raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
            return original(*arguments, **options)

        return call

    for name in ("rename", "replace", "link", "rmdir"):
        monkeypatch.setattr(os, name, add_mount_errors(getattr(os, name)))
    return "volume"


def test_mount_point_is_filled_in_place(mount_point):
    average("models", output=mount_point)
    assert read_mean(mount_point) == 2
    average("models", last=1, output=mount_point, overwrite=True)
    assert read_mean(mount_point) == 3
    assert sorted(os.listdir(mount_point)) == [".averaged", "config.json", "model.safetensors"]
    assert not list(Path().glob(".*")) and os.path.isfile("volume.avg.json")


def test_recovery_directory_of_mount_is_ignored(mount_point, monkeypatch):
    monkeypatch.setattr(os.path, "ismount", lambda path: path.endswith("volume"))
    os.mkdir("volume/lost+found")
    Path("volume/lost+found/12345").touch()
    average("models", output=mount_point)
    assert Path("volume/lost+found/12345").exists()
    assert list(Place.from_path(mount_point).names) == [".averaged", "config.json", "model.safetensors"]


def test_failed_replacement_in_mount_point_is_rolled_back(mount_point, monkeypatch):
    average("models", output=mount_point)
    rename = os.rename

    def fail_on_new_weights(source, destination):
        if source.endswith(".partial/volume/model.safetensors"):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        rename(source, destination)

    monkeypatch.setattr(os, "rename", fail_on_new_weights)
    with raises(OutputError, "write_failed"):
        average("models", last=1, output=mount_point, overwrite=True)
    assert read_mean(mount_point) == 2


def test_record_is_inside_output_if_parent_is_read_only(mount_point, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.samefile(path, "."))
    for _ in range(2):
        average("models", output=mount_point, overwrite=True)
    assert len(json.loads(Path("volume/.avg.json").read_text())["used"]) == 3
    assert read_mean(mount_point) == 2


def test_empty_working_directory_is_valid_output(monkeypatch):
    os.mkdir("mean")
    monkeypatch.chdir("mean")
    assert get_mean_value(average("../models", output=".")) == 2
    assert sorted(os.listdir()) == [".averaged", "config.json", "model.safetensors"]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_staged_outputs_share_one_descriptor_and_survive_cleanup(has_hard_links, monkeypatch):
    def reject_link(*arguments):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    outputs = [f"out/{n}/mean.pt" for n in range(300)]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        with publishing.stage_outputs(outputs) as staged:
            os.utime(staged[-1].workspace, (1, 1))
            atomic.write_text(outputs[-1], "from another job")
            assert all(os.path.isdir(each.workspace) for each in staged)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not list(Path().rglob(".*"))
