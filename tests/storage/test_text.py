"""Text files are parsed as plain data."""

import pytest

from averager import FormatError
from averager.storage.files import BytesFile
from averager.storage.text import read_yaml
from tests.errors import raises


def test_read_yaml_keeps_tags_only_on_request():
    file = BytesFile(b"layer: !new:Linear {size: 2}\nactivation: !name ReLU", "config.yaml")
    assert read_yaml(file) == {"layer": {"size": 2}, "activation": None}
    assert read_yaml(file, keep_tags=True) == {
        "layer": {"_target_": "!new:Linear", "size": 2},
        "activation": ["!name", "ReLU"],
    }


@pytest.mark.parametrize("text", [b"a: [", b"a: !!bool x", b"a: !!timestamp x", b"a: !!int ''"])
def test_read_yaml_raises_on_invalid_value(text):
    with raises(FormatError, "corrupt_file", path="config.yaml"):
        read_yaml(BytesFile(text, "config.yaml"))
