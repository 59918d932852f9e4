"""Archives as directories. The standard library packs the inputs and unpacks the outputs."""

import gzip
import io
import os
import random
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from averager import AveragerError, FormatError, MismatchError, OptionError, OutputError, average, plan
from tests.errors import raises
from tests.helpers import get_mean_value, get_used_paths, make_arrays, run_python, save_arrays
from tests.servers import serving

LONG_NAME = "größe/" + "long" * 40 + ".txt"


def make_members(value):
    weights = safetensors.numpy.save(make_arrays(value))
    return {"config.json": b"{}", "model.safetensors": weights, LONG_NAME: f"of {value}".encode()}


def write_zip(path, files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def write_tar(path, files, mode="w", tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(path, mode, format=tar_format) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if data is None:
                member.type, member.linkname = tarfile.SYMTYPE, "../elsewhere"
            member.size = len(data or b"")
            archive.addfile(member, io.BytesIO(data or b""))
    return path


PACKERS = {
    "zip": write_zip,
    "deflated.zip": lambda path, files: write_zip(path, files, zipfile.ZIP_DEFLATED),
    "tar": write_tar,
    "gnu.tar": lambda path, files: write_tar(path, files, tar_format=tarfile.GNU_FORMAT),
    "tar.gz": lambda path, files: write_tar(path, files, "w:gz"),
}


@pytest.mark.parametrize("prefix", ["", "./", "export/model/"])
@pytest.mark.parametrize("suffix", PACKERS)
def test_packed_directory_is_averaged_into_same_container(suffix, prefix):
    paths = [
        PACKERS[suffix](f"{n}.{suffix}", {prefix + k: v for k, v in make_members(n).items()}) for n in (1, 3)
    ]
    output = "mean.zip" if suffix.endswith("zip") else "mean.tar"
    assert get_mean_value(average(paths, output=output)) == 2
    shutil.unpack_archive(output, "mean")
    assert get_mean_value(safetensors.numpy.load_file(f"mean/{prefix}model.safetensors")) == 2
    assert Path(f"mean/{prefix}{LONG_NAME}").read_text() == "of 3"
    assert sum(len(names) for _, _, names in os.walk("mean")) == 3


@pytest.mark.parametrize("suffix", PACKERS)
def test_url_input_converts_to_safetensors(suffix):
    names = [PACKERS[suffix](f"{n}.{suffix}", make_members(n)) for n in (1, 3)]
    with serving(".") as server:
        average([f"{server.url}/{name}?token=secret" for name in names], output="mean.safetensors")
    assert get_mean_value(safetensors.numpy.load_file("mean.safetensors")) == 2


def test_average_in_run_is_not_selected():
    for suffix in ("zip", "nemo"):
        os.mkdir(suffix)
        for n in (1, 2, 3):
            (write_zip if suffix == "zip" else write_tar)(f"{suffix}/step{n}.{suffix}", make_members(n))
        average(suffix, last=2, output=f"{suffix}/step9.{suffix}", record=False)
        assert get_used_paths(plan(suffix, last=2)) == [f"step2.{suffix}", f"step3.{suffix}"]


def test_exports_and_backups_are_not_selected():
    for n in (1, 2, 3):
        save_arrays(make_arrays(n), f"run/step{n}.safetensors")
    write_tar("run/final.nemo", make_members(9))
    write_zip("run/code.zip", {"src/train.py": b""})
    write_tar("run/shard-7.tar", {"1.jpg": b"x"})
    Path("run/features-8.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    assert get_mean_value(average("run", last=2)) == 2.5


def test_archive_without_weights_is_copied():
    for n in (1, 3):
        save_arrays(make_arrays(n), f"{n}/model.safetensors")
        Path(f"{n}/config.json").write_text("{}")
        write_zip(f"{n}/code.zip", {"src/train.py": b"pass"})
        np.savez(f"{n}/statistics.npz", mean=np.ones(2))
    average(["1", "3"], output="mean")
    assert Path("mean/code.zip").read_bytes() == Path("3/code.zip").read_bytes()
    with np.load("mean/statistics.npz") as statistics:
        assert statistics["mean"].tolist() == [1, 1]


@pytest.mark.parametrize("pack", [write_zip, write_tar])
@pytest.mark.parametrize(
    "name", ["../x", "/x", "a/../../x", "..\\x", "C:x", "./config.json", "config.json/x"]
)
def test_unsafe_or_duplicate_member_name_raises(pack, name):
    with raises(FormatError, "invalid_member"):
        plan([pack("bad", make_members(1) | {name: b"x"})])


def test_nemo_files_with_different_labels_raise():
    for n, labels in enumerate([b"labels: [a, b]", b"labels: [b, a]"]):
        write_tar(f"{n}.nemo", make_members(n + 1) | {"model_config.yaml": labels})
    with pytest.raises(MismatchError):
        average(["0.nemo", "1.nemo"])


def test_link_member_raises():
    with raises(FormatError, "invalid_member", member="tokenizer"):
        plan([write_tar("bad.tar", make_members(1) | {"tokenizer": None})])


def test_size_limits_raise():
    with zipfile.ZipFile(write_zip("large.zip", make_members(1)), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("zeros", b"")
        archive.getinfo("zeros").file_size = 1 << 40
    with raises(FormatError, "limit_exceeded"):
        plan(["large.zip"])
    header = tarfile.TarInfo("zeros").tobuf()
    Path("large.tar.gz").write_bytes(gzip.compress(header) + gzip.compress(bytes(1 << 20)) * 400)
    with raises(FormatError, "limit_exceeded"):
        plan(["large.tar.gz"])
    Path("many.tar").write_bytes(header * 100_001)
    with raises(FormatError, "corrupt_file"):
        plan(["many.tar"])


@pytest.mark.parametrize("output", ["mean.nemo", "mean.keras", "mean.zip"])
def test_archive_output_needs_template(output):
    with raises(OutputError, "template_required"):
        average([make_arrays(1)], output=output)


@pytest.mark.parametrize("output", ["mean.tar.gz", "mean.onnx", "mean.msgpack"])
def test_unwritable_suffix_raises(output):
    with pytest.raises(OptionError):
        average(write_tar("1.tar.gz", make_members(1), "w:gz"), output=output)


@pytest.mark.parametrize("suffix", PACKERS)
def test_corrupt_archive_raises_or_is_unaffected(suffix):
    path, rng = Path(PACKERS[suffix](f"a.{suffix}", make_members(1))), random.Random(0)
    content = path.read_bytes().rstrip(b"\0") if suffix.endswith("tar") else path.read_bytes()
    for size in rng.sample(range(len(content) - 1), 20):
        path.write_bytes(content[:size])
        with pytest.raises(FormatError) as caught:
            average(path)
        assert path.name in str(caught.value)
    for _ in range(60):
        data = bytearray(PACKERS[suffix](path, make_members(1)).read_bytes())
        data[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        try:
            result = average(path, output="mean", overwrite=True)
        except AveragerError:
            continue
        assert (
            suffix.endswith("tar") or get_mean_value(result) == 1
        )  # a plain tar has no checksum of its data


def test_common_job_imports_no_other_format():
    for n in (1, 2):
        save_arrays(make_arrays(n), f"run/step{n}/model.safetensors")
        Path(f"run/step{n}/spiece.model").write_bytes(b"\n\x0e")
    code = """import sys, averager
averager.average("run", last=2, output="a.pt")
averager.average("a.pt", output="b.pt")
print(*sys.modules)"""
    others = {f"averager.backends.{name}" for name in ("archives", "keras", "orbax")}
    assert not {*others, "h5py", "tensorstore", "zstandard"} & set(run_python(code).split())


@pytest.mark.parametrize("prefix", ["模型/", "wide\u3000space/"])
def test_zip_keeps_non_ascii_names(prefix):
    paths = [write_zip(f"{n}.zip", {prefix + k: v for k, v in make_members(n).items()}) for n in (1, 3)]
    average(paths, output="mean.zip")
    assert sorted(zipfile.ZipFile("mean.zip").namelist()) == sorted(zipfile.ZipFile("3.zip").namelist())


@pytest.mark.parametrize("suffix", ["zip", "tar"])
def test_macos_files_are_dropped(suffix):
    added = dict.fromkeys(["._ck", ".DS_Store", "ck/._model.safetensors", "__MACOSX/ck/._x"], b"\0\5")
    for n in (1, 3):
        PACKERS[suffix](f"{n}.{suffix}", added | {f"ck//{k}": v for k, v in make_members(n).items()})
    result = average([f"1.{suffix}", f"3.{suffix}"], output=f"mean.{suffix}")
    assert sorted(result.plan.dropped) == sorted(added)
    shutil.unpack_archive(f"mean.{suffix}", "mean")
    assert get_mean_value(safetensors.numpy.load_file("mean/ck/model.safetensors")) == 2


@pytest.mark.parametrize("outer", ["zip", "deflated.zip", "tar"])
@pytest.mark.parametrize("inner", ["zip", "tar"])
def test_weights_in_nested_archive_are_averaged(outer, inner):
    for value in (1, 3):
        head = Path(PACKERS[inner]("head", make_members(10 * value))).read_bytes()
        PACKERS[outer](f"{value}.{outer}", make_members(value) | {f"head.{inner}": head})
    shutil.unpack_archive(average([f"1.{outer}", f"3.{outer}"], output=f"mean.{outer}").output, "mean")
    shutil.unpack_archive(f"mean/head.{inner}", "mean/head")
    assert get_mean_value(safetensors.numpy.load_file("mean/head/model.safetensors")) == 20


def test_config_in_nested_archive_is_compared():
    for value in (1, 3):
        head = write_zip("head", make_members(value) | {"config.json": b'{"scale": %d}' % value})
        write_zip(f"{value}.zip", make_members(value) | {"head.zip": Path(head).read_bytes()})
    with pytest.raises(MismatchError):
        plan(["1.zip", "3.zip"])


def test_three_nested_archives_raise():
    content = b""
    for _ in range(3):
        content = Path(write_zip("outer.zip", make_members(1) | {"inner.zip": content})).read_bytes()
    with raises(FormatError, "limit_exceeded"):
        plan(["outer.zip"])


def test_nested_gzip_with_weights_cannot_be_written():
    head = Path(write_tar("head", make_members(1), "w:gz")).read_bytes()
    with raises(OutputError, "unwritable_member", path="head.tar.gz"):
        plan([write_zip("1.zip", make_members(1) | {"head.tar.gz": head})], output="mean.zip")
