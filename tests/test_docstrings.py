"""The examples in docstrings run, each in an empty directory."""

import doctest
import importlib

import pytest

from tests.helpers import ROOT

MODULE_NAMES = sorted(
    ".".join(("averager", *path.relative_to(ROOT).with_suffix("").parts))
    .replace("averager.averager", "averager")
    .removesuffix(".__init__")
    for path in [*ROOT.glob("averager/**/*.py"), *ROOT.glob("backends/**/*.py")]
    if ">>> " in path.read_text()
)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_run(module_name, tmp_path, monkeypatch):
    examples = [
        test for test in doctest.DocTestFinder().find(importlib.import_module(module_name)) if test.examples
    ]
    assert examples
    for example in examples:
        (tmp_path / example.name).mkdir()
        monkeypatch.chdir(tmp_path / example.name)
        example.globs = {}  # an example imports what it uses
        assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
