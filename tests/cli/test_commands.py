import fcntl
import importlib.metadata
import json
import os
import pty
import re
import shlex
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch

import averager
from averager.cli import flags
from averager.cli.main import main
from averager.options import OPTION_SPECS
from tests.frameworks import make_layer, save_state_dict, save_state_dicts
from tests.helpers import ROOT, RUNS, get_mean_value, run_command


def test_command_without_output_prints_plan():
    completed = run_command(RUNS / "timm", "--best", "3")
    assert (completed.returncode, completed.stderr, os.listdir()) == (0, "", [])
    selected = [line.split()[1] for line in completed.stdout.splitlines() if line.startswith("*")]
    assert selected == ["checkpoint-9.pth.tar", "checkpoint-11.pth.tar", "checkpoint-13.pth.tar"]
    for value in ("top1", "last.pth.tar", "model_best.pth.tar", "EMA", "optimizer"):
        assert value in completed.stdout


@pytest.mark.parametrize("output", ["it's a mean.pt", "mean.safetensors"])
def test_last_line_loads_output(output):
    import safetensors.torch

    completed = run_command(
        *save_state_dicts([make_layer(1), make_layer(4)]), "--weights", "-1,2", "-o", output
    )
    assert (
        get_mean_value(eval(completed.stdout.splitlines()[-1], {"torch": torch, "safetensors": safetensors}))
        == 7
    )


def test_json_is_alone_on_standard_output_and_equals_the_record():
    completed = run_command(RUNS / "signx", "--epochs", "8:", "--every", "2", "--json", "-o", "mean.pt")
    assert completed.stdout == Path("mean.pt.avg.json").read_text()
    assert [entry["epoch"] for entry in json.loads(completed.stdout)["used"]] == [8, 10, 12]


@pytest.mark.parametrize(
    "arguments", [[], ["a.pt", "--best", "x"], ["a.pt", "--best", "0"], ["a.pt", "--soup", "greedy"]]
)
def test_usage_error_exits_with_2(arguments):
    completed = run_command(*arguments)
    assert completed.returncode == 2 and "Traceback" not in completed.stderr


def test_help_and_reference_list_every_option(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    text, reference = capsys.readouterr().out, (ROOT / "docs/reference.md").read_text()
    for name, spec in OPTION_SPECS.items():
        assert f"`{name}" in reference
        assert (f"--{name.replace('_', '-')}" in text) == bool(spec.parse)


def test_control_characters_are_escaped():
    files = [save_state_dict({"\x1b[2Jw": torch.tensor([n])}, f"\x1b[31m{n}\n.pt") for n in (1.0, torch.nan)]
    for completed in (run_command(*files), run_command(*files, "-o", "mean.pt")):
        assert (
            "\x1b" not in completed.stdout + completed.stderr
            and "\\x1b[31m" in completed.stdout + completed.stderr
        )


def test_terminal_shows_progress_bar():
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    arguments = [
        sys.executable,
        "-m",
        "averager",
        *save_state_dicts([make_layer(1), make_layer(2)]),
        "-o",
        "mean.pt",
    ]
    subprocess.run(arguments, stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    os.set_blocking(controller, False)
    assert b"averaging" in os.read(controller, 1000)


@pytest.mark.parametrize(
    "name, arguments", [("timm", ["--best", "3"]), ("cvnets", []), ("dcp", ["--last", "1"])]
)
def test_plot_is_written(name, arguments):
    assert main([str(RUNS / name), *arguments, "--plot", "plot.png"]) == 0
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def run_main(capsys, *arguments):
    exit_code = main([str(argument) for argument in arguments])
    return exit_code, *capsys.readouterr()


def test_plot_replaces_file_only_with_overwrite(capsys):
    Path("plot.png").write_text("figure")
    exit_code, output, _ = run_main(capsys, RUNS / "signx", "--plot", "plot.png", "--json")
    error = json.loads(output)["error"]
    assert (exit_code, error["code"], error["suggestions"]) == (1, "output_exists", [{"overwrite": True}])
    assert Path("plot.png").read_text() == "figure"
    assert run_main(capsys, RUNS / "signx", "--plot", "plot.png", "--overwrite")[0] == 0
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_version_equals_distribution_version():
    version = importlib.metadata.version("checkpoint-averager")
    assert (averager.__version__, run_command("--version").stdout) == (version, f"averager {version}\n")


@pytest.mark.parametrize(
    "arguments, exit_code, code",
    [
        (["--bets", "3"], 2, "invalid_usage"),
        (["--best", "0"], 2, "invalid_option"),
        (["--ema", "0.9"], 2, "invalid_usage"),
        (["--ema", "--key", "model"], 2, "conflicting_options"),
    ],
)
def test_json_error_has_code_message_and_suggestions(arguments, exit_code, code, capsys):
    actual_exit_code, output, error_output = run_main(capsys, RUNS / "signx", "--json", *arguments)
    error = json.loads(output)["error"]
    assert (actual_exit_code, error["code"], list(error)) == (
        exit_code,
        code,
        ["code", "message", "suggestions"],
    )
    assert error_output == f"averager: error: {error['message']}\n" and "`" not in error_output


def test_printed_suggestion_can_be_pasted(capsys):
    arguments = [RUNS.with_name("real-runs") / "ignite_unnamed", "--best", "3"]
    exit_code, _, error_output = run_main(capsys, *arguments)
    suggestions = re.findall(r"^To .*, pass (.*)$", error_output, re.MULTILINE)
    assert exit_code == 1 and suggestions
    for suggestion in suggestions:
        assert run_main(capsys, *arguments, *shlex.split(suggestion))[0] == 0


@pytest.mark.parametrize(
    "options",
    [
        {"steps": (None, 12), "epochs": (1.5, None), "best": 3},
        {"pattern": "it's *.pt", "name_regex": r"-(?P<step>\d+) $HOME", "log_offset": -1},
        {"exclude": ["a.*", "-b"], "ignore_config": ["config/x y"], "ema": False, "overwrite": True},
    ],
)
def test_formatted_flags_parse_to_same_options(options):
    parsed = flags.parse_arguments(["run", *shlex.split(flags.format_flags(options))])
    assert {name: getattr(parsed, name) for name in options} == options


@pytest.mark.parametrize("flag", ["--overwirte", "--best", "--exclude", "--metric", "--dtype", "-o"])
def test_misplaced_url_leaks_no_credentials(flag, capsys):
    url = "http://user:secret@127.0.0.1:1/a.pt?signature=secret"
    _, output, error_output = run_main(capsys, RUNS / "signx", "-o", "mean.pt", "--json", flag, url)
    records = "".join(path.read_text() for path in Path().glob("*.json"))
    assert output and "secret" not in output + error_output + records


def test_missing_hub_repository_name_gets_url_hint(capsys):
    assert "hf://org/model" in run_main(capsys, "org/model")[2]
    os.mkdir("org")
    assert "hf://" not in run_main(capsys, "org/model")[2]
