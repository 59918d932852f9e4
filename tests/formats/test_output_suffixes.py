"""The suffix of an output never misrepresents its contents."""

import os
import zipfile
from pathlib import Path

import pytest

from averager import OptionError, average
from tests.errors import expect_error
from tests.helpers import get_mean_value, make_arrays, save_arrays


def write_torch_files(suffix=".pt"):
    return [average([make_arrays(n)], output=f"epoch{n}{suffix}", backend="torch").output for n in (1, 3)]


def write_model_directories():
    for n in (1, 3):
        save_arrays(make_arrays(n), f"step{n}/model.safetensors")
        Path(f"step{n}/config.json").write_text("{}")
    return ["step1", "step3"]


@pytest.mark.parametrize(
    "output, expected",
    [
        ("mean.npz", "mean.pt"),
        ("mean.gguf", "mean.pt"),
        ("mean.pkl", "mean.pt"),
        ("mean.json", "mean.pt"),
        ("mean.xyz", "mean.pt"),
        ("mean.safetensor", "mean.safetensors"),
        ("MEAN.SAFTENSORS", "MEAN.safetensors"),
    ],
)
def test_foreign_or_unknown_suffix_raises(output, expected):
    error = expect_error(OptionError, "unsupported_suffix", average, write_torch_files(), output=output)
    assert error.suggestions[0] == {"output": expected}
    assert not os.path.exists(output)


def test_backend_does_not_override_suffix_of_other_format():
    inputs = write_torch_files()
    expect_error(OptionError, "unsupported_suffix", average, inputs, output="mean.npz", backend="torch")


@pytest.mark.parametrize(
    "input_suffix, output",
    [(".pt", "mean"), (".pt", "loss=0.25"), (".pt", "mean.th"), (".pkl", "mean.pkl"), (".xyz", "mean.xyz")],
)
def test_neutral_or_inherited_suffix_takes_input_format(input_suffix, output):
    assert get_mean_value(average(write_torch_files(input_suffix), output=output)) == 2
    assert zipfile.is_zipfile(output)


@pytest.mark.parametrize("output", ["mean.npz", "mean.safetensor"])
def test_directory_is_not_written_under_file_suffix(output):
    expect_error(OptionError, "unsupported_suffix", average, write_model_directories(), output=output)


@pytest.mark.parametrize("output", ["Llama-3.1-8B", "model.merged", "model.v2"])
def test_directory_name_may_contain_dots(output):
    average(write_model_directories(), output=output)
    assert Path(output, "model.safetensors").is_file()
