import doctest
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import averager
from averager.backends.torch import to_state_dict
from tests import oracle
from tests.helpers import ROOT, RUNS, get_used_paths, run_command
from tests.pages import PAGES, find_code_blocks

EXAMPLES = ROOT / "docs/examples"


@pytest.mark.parametrize("page", [p for p in PAGES if p.name != "plugins.md"], ids=lambda page: page.name)
def test_manual_examples_run(page, monkeypatch):
    """`python` blocks run, and `pycon` and `console` blocks print what they show, or match its `...`."""
    shutil.copytree(ROOT / "docs", "docs")
    for runs in RUNS.parent.glob("*runs"):
        shutil.copytree(runs, "runs", dirs_exist_ok=True)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    namespace = {"__name__": "example"}
    for language, _, text in find_code_blocks(page):
        if language == "python":
            exec(text, namespace)
        elif language == "pycon":
            example = doctest.DocTestParser().get_doctest(text, namespace, page.name, str(page), 0)
            assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
            namespace |= example.globs
        for line, expected in re.findall(
            r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text * (language == "console"), re.MULTILINE
        ):
            completed = subprocess.run(line, shell=True, capture_output=True, text=True, check=False)
            assert completed.returncode == 0, completed.stderr
            assert doctest.OutputChecker().check_output(
                expected or "...", completed.stdout, doctest.ELLIPSIS
            ), completed.stdout
    for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
        assert (page.parent / target).exists(), target
    for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


@pytest.mark.parametrize("script", ["train_torch.py", "train_paddle.py"])
def test_resumed_run_equals_uninterrupted_run(script):
    def run_training(*arguments):
        return run_command(EXAMPLES / script, *arguments, program="python")

    assert run_training("broken", 7).returncode == -signal.SIGKILL
    assert averager.Keeper("broken").restore().epoch == 6
    resumed, unbroken = run_training("broken"), run_training("unbroken")
    assert resumed.stdout == unbroken.stdout and float(resumed.stdout.split()[-1]) > 0.9, resumed.stderr
    last = [
        to_state_dict(averager.Keeper(directory).restore().weights) for directory in ("broken", "unbroken")
    ]
    oracle.assert_identical(*last)


def test_the_experiment_runs():
    assert (
        "| Digits | 0.03 | 0."
        in run_command(EXAMPLES / "experiment.py", 1, "Digits", program="python").stdout
    )


def test_fine_tuned_weights_match_their_oracle():
    completed = run_command(EXAMPLES / "real_weights.py", RUNS / "peft_lora_base", program="python")
    assert completed.returncode == 0 and " 0 from the oracle's" in completed.stdout, completed.stderr


def test_the_demo_can_be_trained_again():
    assert run_command(shutil.copy(ROOT / "docs/demo/train.py", "."), program="python").returncode == 0
    assert sorted(os.listdir("run")) == sorted(os.listdir(ROOT / "docs/demo/run"))
    assert len(get_used_paths(averager.plan("run"))) == 10
