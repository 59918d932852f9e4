import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from safetensors.numpy import load_file

from averager.cli.main import main
from tests.helpers import get_mean_value, make_arrays, save_arrays


def save_step(step):
    save_arrays(make_arrays(step), f"run/step{step}.safetensors")


def test_evaluate_scores_and_plots_each_output(capsys):
    for step in (1, 2, 3):
        save_step(step)
    Path("score.py").write_text(
        "import sys, struct\nprint(struct.unpack('f', open(sys.argv[1], 'rb').read()[-4:])[0])"
    )
    arguments = ["run", "--last", "2,3", "--weights", "uniform", "--weights", "ramp", "--stride", "1"]
    arguments += [
        "-o",
        "{step}-{last}-{weights}.safetensors",
        "--evaluate",
        f"{sys.executable} score.py {{}}",
    ]
    assert main([*arguments, "--json", "--plot", "curves.svg"]) == 0
    records = json.loads(capsys.readouterr().out)
    assert [round(record["score"], 3) for record in records] == [1.5, 1.667, 2.5, 2.667, 2, 2.333]
    assert {record["status"] for record in records} == {"written"}
    assert all(label in Path("curves.svg").read_text() for label in ("checkpoints", "last 3, ramp"))
    assert main(arguments) == 0
    assert capsys.readouterr().out.count("up to date") == 6


def test_windows_without_output_write_nothing(capsys):
    for step in (1, 2, 3):
        save_step(step)
    assert main(["run", "--last", "2", "--stride", "1", "--json"]) == 0
    assert [record["used"][-1]["step"] for record in json.loads(capsys.readouterr().out)] == [2, 3]
    assert os.listdir() == ["run"]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_watch_follows_rotating_run_until_interrupted():
    save_step(1)
    # A background job inherits an ignored SIGINT.
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from averager.cli import main, windows; windows._MIN_POLL_SECONDS = 0.05; sys.exit(main.main())"
    )
    arguments = ["run", "--watch", "--last", "2", "--stride", "2", "--json", "-o", "avg-{step}.safetensors"]
    with subprocess.Popen(
        [sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True
    ) as watcher:
        try:
            save_step(2)
            wait_until(Path("avg-2.safetensors.avg.json").exists)
            save_step(3)
            os.remove("run/step1.safetensors")
            Path("run/step4.safetensors").write_bytes(Path("run/step3.safetensors").read_bytes()[:-8])
            time.sleep(0.5)
            assert not Path("avg-4.safetensors").exists()
            save_step(4)
            records = [json.loads(watcher.stdout.readline()) for _ in range(2)]
        finally:
            watcher.send_signal(signal.SIGINT)
    assert watcher.returncode == 130
    assert [[entry["step"] for entry in record["used"]] for record in records] == [[1, 2], [3, 4]]
    outputs = {path.name: get_mean_value(load_file(path)) for path in Path().glob("avg-*.safetensors")}
    assert outputs == {"avg-2.safetensors": 1.5, "avg-4.safetensors": 3.5}
