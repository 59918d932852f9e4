import copy
import itertools
import json
import math
import os
import random
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from averager import (
    FormatError,
    Keeper,
    MismatchError,
    OptionError,
    ReadError,
    RunningAverage,
    SelectionError,
    average,
)
from averager.backends.torch import load_average
from tests import oracle
from tests.errors import raises
from tests.frameworks import make_layer, make_network, paddle, save_state_dict, to_paddle
from tests.helpers import ROOT, get_mean_value, run_command

STATES = {
    ".pt": make_layer,
    ".pdparams": lambda n: {name: to_paddle(tensor) for name, tensor in make_layer(n).items()},
    ".safetensors": lambda n: {name: tensor.numpy() for name, tensor in make_layer(n).items()},
}


def list_steps(keeper, **options):
    return [entry.step for entry in average(keeper.folder, **options).plan.used]


def list_visible_files():
    return sorted(name for name in os.listdir("store") if not name.startswith("."))


@pytest.mark.parametrize("suffix", STATES)
@pytest.mark.parametrize("mode", ["min", "max"])
def test_keeps_the_true_best_and_the_last(mode, suffix):
    generator, scores = random.Random(mode + suffix), {}
    for step in range(15):
        keeper = Keeper("store", mode=mode, best=3, last=2)  # reopened every time
        scores[step] = 0.5 + generator.randrange(10) * 1e-7
        assert keeper.add(STATES[suffix](step), step=step, score=scores[step])
        best = sorted(scores, key=lambda s: (scores[s] if mode == "min" else -scores[s], -s))[:3]
        assert list_steps(keeper) == sorted({*best, *list(scores)[-2:]})
        assert get_mean_value(keeper.average()) == pytest.approx(np.mean(best))
    assert len(list_visible_files()) == len(list_steps(keeper)) + 1 and list_visible_files()[-1].endswith(
        suffix
    )


def test_add_returns_whether_it_wrote_a_snapshot():
    keeper = Keeper("store", mode="max", best=1, last=0)
    scores = [0.5, 0.4, math.nan, math.inf, torch.tensor(0.6)]
    assert [keeper.add(make_layer(n), step=n, score=s) for n, s in enumerate(scores)] == [True] + [
        False
    ] * 3 + [True]


def test_raw_and_ema_are_ranked_separately():
    keeper = Keeper("store", mode="max", best=2, last=0)
    for n in (1, 2, 3):
        keeper.add(make_layer(n), step=n, score=n, ema=make_layer(10 * n), ema_score=-n)
    assert (get_mean_value(keeper.average()), get_mean_value(keeper.average(ema=True))) == (2.5, 15)
    assert get_mean_value(keeper.restore(which="best", ema=True).weights) == 10


def test_scores_require_one_consistent_mode():
    with raises(OptionError, "missing_option", option="mode"):
        Keeper("store").add(make_layer(1), step=1, score=0.5)
    Keeper("store", mode="min").add(make_layer(1), step=1, score=0.5)
    with raises(OptionError, "conflicting_options", option="mode"):
        Keeper("store", mode="max")


def test_repeated_step_replaces_the_earlier_one():
    keeper = Keeper("store", mode="max")
    keeper.add(make_layer(1), step=5, score=0.9)
    keeper.add(make_layer(2), step=5, score=0.1)
    assert (get_mean_value(keeper.average()), keeper.restore().score, len(list_visible_files())) == (
        2,
        0.1,
        2,
    )


def test_without_scores_every_step_can_be_kept():
    keeper = Keeper("store", last=None)
    assert keeper.restore() is None
    with raises(SelectionError, "no_snapshot"):
        keeper.average()
    for n in range(4):
        keeper.add(make_layer(n), step=n)
    assert (get_mean_value(keeper.average()), get_mean_value(keeper.average(last=2))) == (1.5, 2.5)


def test_directory_is_a_run_for_the_command():
    keeper = Keeper("store", mode="min", best=3)
    for n, score in enumerate([0.3, 0.1, 0.2, 0.9]):
        keeper.add(make_layer(n), step=n, epoch=n, score=score, extra={"n": n})
    assert run_command("store", "--best", "2", "-o", "store/mean.pt").returncode == 0
    assert get_mean_value(torch.load("store/mean.pt")) == 1.5 and get_mean_value(keeper.average()) == 1


def test_keeper_deletes_only_indexed_files():
    save_state_dict(make_layer(9), "store/step-00000001.pt")
    keeper = Keeper("store")
    for n in (1, 2):
        keeper.add(make_layer(n), step=n, extra=n)
    assert get_mean_value(keeper.average()) == 2
    keeper.clear()
    assert list_visible_files() == ["keeper.json", "step-00000001.pt"]


@pytest.mark.parametrize(
    "change, code", [({"unwanted": ["../mine.pt"]}, "corrupt_file"), ({"version": 2}, "unsupported_version")]
)
def test_unsafe_or_newer_index_is_rejected(change, code):
    Keeper("store").add(make_layer(1), step=1)
    index = Path("store/keeper.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with raises(FormatError, code):
        Keeper("store")


@pytest.mark.parametrize("framework", [torch, paddle], ids=["torch", "paddle"])
def test_extra_round_trips(framework):
    extra = {
        "python": random.getstate(),
        "numpy": np.random.default_rng(1).bit_generator.state,
        "mixed": {3: (b"\0\xff" * 300, None, math.inf, Path("a"), {1, 2}, np.float32(0.5))},
    }
    tensors = [torch.ones(2, dtype=torch.bfloat16), framework.arange(3), np.arange(3, dtype=np.uint32)]
    Keeper("store").add(make_layer(1), step=7, epoch=2, extra=[extra, tensors])
    restored = Keeper("store").restore()
    assert (restored.step, restored.epoch, restored.extra[0]) == (7, 2, extra)
    assert [repr(tensor) for tensor in restored.extra[1]] == [repr(tensor) for tensor in tensors]
    with raises(OptionError, "unsupported_extra", key="extra['f']"):
        Keeper("store").add(make_layer(1), step=8, extra={"f": list_steps})


def test_restore_fills_the_model_and_its_ema_or_neither():
    model, ema = make_network(0), torch.optim.swa_utils.AveragedModel(make_network(1))
    Keeper("store").add(torch.nn.DataParallel(model), step=1, ema=ema)
    fresh, fresh_ema = make_network(2), torch.optim.swa_utils.AveragedModel(make_network(3))
    with raises(MismatchError, "tensor_mismatch"):
        Keeper("store").restore(fresh, ema=torch.nn.Linear(2, 2))
    oracle.assert_identical(fresh.state_dict(), make_network(2).state_dict())
    Keeper("store").restore(fresh, ema=fresh_ema)
    oracle.assert_identical(fresh.state_dict(), model.state_dict())
    oracle.assert_identical(fresh_ema.state_dict(), ema.state_dict())


KILLED_SCRIPT = """import os, sys, numpy, averager
countdown = int(sys.argv[1])
def hook(event, arguments):
    global countdown
    if event in ("os.rename", "os.remove", "os.mkdir") and (countdown := countdown - 1) < 0:
        os.kill(os.getpid(), 9)
keeper = averager.Keeper("store", mode="max", best=2, last=0)
sys.addaudithook(hook)
keeper.add({"fc.bias": numpy.full(2, 30.0)}, step=3, score=3, extra=30)"""


def test_kill_at_any_moment_leaves_every_committed_snapshot():
    outcomes = []
    for event_count in itertools.count():
        shutil.rmtree("store", ignore_errors=True)
        keeper = Keeper("store", mode="max", best=2, last=0)
        for n in (1, 2):
            keeper.add({"fc.bias": np.full(2, 10.0 * n)}, step=n, score=n, extra=10 * n)
        code = run_command("-B", "-c", KILLED_SCRIPT, event_count, program="python").returncode
        outcomes.append((get_mean_value(average("store")), keeper.restore().extra))
        keeper.add({"fc.bias": np.zeros(2)}, step=4, score=4, extra=0)
        assert len(set(os.listdir("store")) - {".keeper.lock"}) == 5, os.listdir("store")
        if code == 0:
            break
    assert sorted(set(outcomes)) == [(15, 20), (25, 30)] and outcomes == sorted(outcomes)


def test_two_processes_share_one_directory():
    code = """import sys, numpy, averager
keeper = averager.Keeper("store", mode="min", best=4, last=1)
for step in range(int(sys.argv[1]), 60, 2):
    keeper.add({"fc.bias": numpy.full(9, step / 1)}, step=step, score=abs(step - 30.2))
    keeper.average()"""
    processes = [subprocess.Popen([sys.executable, "-c", code, first]) for first in "01"]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert list_steps(Keeper("store"), best=4) == [29, 30, 31, 32] and len(list_visible_files()) == 6
    assert Keeper("store").restore().step in (58, 59)  # whichever was added last


def test_directory_of_format_version_1_opens():
    shutil.copytree(ROOT / "tests/data/keeper-v1", "store")
    keeper = Keeper("store", mode="max")
    restored = keeper.restore()
    assert (restored.step, restored.epoch, restored.score) == (20, 2, 0.25)
    assert restored.extra["lr"] == (0.1, 2) and restored.extra["moment"].tolist() == [2, 2]
    assert (get_mean_value(keeper.average()), get_mean_value(keeper.average(ema=True))) == (1.5, 15)


def list_weights(models):
    return [value.tolist() for model in models for value in model.state_dict().values()]


@pytest.mark.parametrize(
    "make_model", [torch.nn.Linear, lambda *sizes: paddle.nn.Linear(*sizes)], ids=["torch", "paddle"]
)
@pytest.mark.parametrize(
    "keys", [("G", "D"), ("model", "head"), ("model", "ema"), ("net", "sampler"), (0, 1)]
)
def test_dict_of_modules_is_stored_whole(keys, make_model):
    trained, fresh = ({key: make_model(2, 2) for key in keys} for _ in range(2))
    Keeper("store").add(trained, step=1)
    assert len(Keeper("store").restore(fresh).weights) == len(Keeper("store").average()) == 4
    assert list_weights(fresh.values()) == list_weights(trained.values())


@pytest.mark.parametrize(
    "make_model", [torch.nn.Linear, lambda *sizes: paddle.nn.Linear(*sizes)], ids=["torch", "paddle"]
)
def test_main_module_can_be_taken_alone(make_model):
    keeper, model = Keeper("store"), make_model(2, 2)
    trained = {"model": make_model(2, 2), "head": make_model(2, 3)}
    keeper.add(trained, step=1)
    keeper.restore(model)
    assert list_weights([model]) == list_weights([trained["model"]])
    assert load_average(model, "store").dropped == ["head.weight", "head.bias"]
    assert keeper.average(key="head")["weight"].tolist() == trained["head"].weight.tolist()


def test_running_average_is_stored_as_its_average():
    running, model = RunningAverage(), torch.nn.ModuleDict({"fc": torch.nn.Linear(3, 2)})
    for n in (1, 3):
        running.update(make_layer(n))
    Keeper("store").add(make_layer(3), step=1, ema=running)
    load_average(model, running)
    assert get_mean_value(Keeper("store").average(ema=True)) == get_mean_value(model.state_dict()) == 2
    with raises(OptionError, "invalid_model"):
        Keeper("store").restore(ema=running)


def test_nested_states_and_loose_tensors_are_stored_whole():
    def make_model():
        model = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2)})  # its names clash with the second head's
        critics = [torch.nn.Linear(2, 1), torch.nn.Linear(2, 1).state_dict()]
        return {"model": model, "head": torch.nn.Linear(2, 2), "critics": critics, "loss": torch.randn(1)}

    def list_values(state):
        modules = list_weights([state["model"], state["head"], state["critics"][0]])
        return modules, state["critics"][1]["weight"].tolist(), state["loss"].item()

    trained, fresh = make_model(), make_model()
    Keeper("store").add(trained, step=1)
    Keeper("store").restore(fresh)
    assert list_values(fresh) == list_values(trained)


def test_training_state_must_be_passed_in_extra(caplog):
    model = make_network()
    with raises(OptionError, "training_state_in_snapshot", key="optimizer"):
        Keeper("store").add({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, step=1)
    with raises(OptionError, "invalid_model"):
        Keeper("store").add("model.pt", step=1)
    Keeper("store").add({"model": model, "epoch": 3}, step=1)
    assert "epoch" in caplog.text and Keeper("store").restore().weights.keys() == model.state_dict().keys()


class NamedLikeAnEMA(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.ema, self.module = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)


class AveragedWithAHead(torch.optim.swa_utils.AveragedModel):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, 2))
        self.head = torch.nn.Linear(2, 2)


@pytest.mark.parametrize("make_model", [NamedLikeAnEMA, AveragedWithAHead])
def test_model_is_not_mistaken_for_a_wrapper(make_model):
    trained, fresh = make_model(), make_model()
    Keeper("store").add(trained, step=1)
    Keeper("store").restore(fresh)
    assert list_weights([fresh]) == list_weights([trained])


class EmaContainer:
    def __init__(self, model):
        self.ema_model, self.online, self.decay = model, make_network(9), 0.9


class EmaContainerWithState(EmaContainer):
    def state_dict(self):
        return {"module": copy.deepcopy(self.ema_model.state_dict()), "updates": 3}

    def load_state_dict(self, state):
        self.ema_model.load_state_dict(state["module"])


@pytest.mark.parametrize("container_type", [EmaContainer, EmaContainerWithState])
def test_plain_ema_containers(container_type):
    keeper, fresh, plain = Keeper("store"), container_type(make_network(2)), make_network(3)
    keeper.add(make_network(0), step=1, ema=container_type(make_network(1)))
    keeper.restore(ema=fresh)
    keeper.restore(plain, ema=True)
    assert list_weights([fresh.ema_model, plain, fresh.online]) == list_weights(map(make_network, (1, 1, 9)))


def test_container_of_the_raw_model_is_not_mistaken_for_its_ema():
    container = types.SimpleNamespace(model=make_network(0), shadow=make_network(1).state_dict())
    with raises(OptionError, "invalid_model"):
        Keeper("store").add(make_network(0), step=1, ema=container)


@pytest.mark.parametrize("wrap", [torch.optim.swa_utils.AveragedModel, torch.nn.DataParallel, torch.compile])
def test_extra_stores_the_state_dict_of_a_wrapper(wrap):
    Keeper("store").add(make_layer(1), step=1, extra={"it": wrap(make_network(0))})
    fresh = wrap(make_network(1))
    fresh.load_state_dict(Keeper("store").restore().extra["it"])
    assert list_weights([fresh]) == list_weights([wrap(make_network(0))])


def test_average_on_disk_can_be_kept():
    Keeper("store").add(average([make_layer(1), make_layer(2)], output="mean.pt"), step=1)
    assert get_mean_value(Keeper("store").restore().weights) == 1.5


@pytest.mark.parametrize("last", [2, None])
def test_earlier_step_starts_a_new_branch(last):
    keeper = Keeper("store", mode="min", best=2, last=last)
    for step, score in ((1, 0.3), (2, 0.2), (8, 0.1), (9, 9.0), (3, 0.5), (4, 0.6)):
        assert keeper.add(make_layer(step), step=step, score=score)
        assert keeper.restore().step == step
    assert (list_steps(keeper, last=2), list_steps(keeper, best=2)) == ([3, 4], [2, 8])
    assert keeper.restore(which="best").step == 8 and get_mean_value(keeper.average()) == 5
    assert ("step-00000009.pt" in list_visible_files()) == (last is None)
    keeper.add(make_layer(10), step=10, score=0.7)
    assert list_steps(keeper, last=2) == [4, 10]


@pytest.mark.parametrize("name", ["step-00000002.pt", "step-00000002.extra"])
def test_missing_file_raises(name):
    keeper = Keeper("store", mode="max")
    for n in (1, 2):
        keeper.add(make_layer(n), step=n, score=n, extra=n)
    os.remove(f"store/{name}")
    for call in [keeper.restore, keeper.average][: 1 + name.endswith(".pt")]:
        with raises(ReadError, "file_not_found", path=f"{keeper.folder}/{name}"):
            call()
    assert keeper.add(make_layer(3), step=3, score=3) and keeper.restore().step == 3


@pytest.mark.parametrize(
    "old, new",
    [
        *(("0.5", score) for score in ('"0.5"', "NaN", "[]", "1" * 400)),
        *(('"step": 1', f'"step": {step}') for step in ("null", '"1"', "1.5")),
        *(('"min"', mode) for mode in ("null", '"low"', "{}")),
        ('".pt"', '"/../x.pt"'),
        ('"ema": false', '"ema": "no"'),
        ('"step-00000001.pt"', '""'),
        ('"abandoned": []', '"abandoned": 3'),
        ('"snapshots"', '"snap'),
    ],
)
def test_corrupt_index_raises(old, new):
    Keeper("store", mode="min").add(make_layer(1), step=1, score=0.5)
    index = Path("store/keeper.json")
    index.write_text(index.read_text().replace(old, new))
    with raises(FormatError, "corrupt_file"):
        Keeper("store")


def make_weights(seed, name="encoder.weight", size=32):
    return {name: np.random.default_rng(seed).normal(size=(size, 32)), "norm.weight": np.ones(32)}


@pytest.mark.parametrize(
    "weights, step",
    [
        (make_weights(0, "classifier.weight"), 0),
        (make_weights(0, "classifier.weight"), 2000),
        (make_weights(0, size=64), 2000),
        (make_weights(1), 0),
        (make_weights(1), 1000),
    ],
)
@pytest.mark.parametrize("last", [0, 1])
def test_unrelated_model_does_not_displace_earlier_run(weights, step, last):
    keeper = Keeper("store", mode="max", best=1, last=last)
    keeper.add(make_weights(0), step=1000, score=0.5)
    before = {path.name: path.read_bytes() for path in Path("store").iterdir()}
    with raises(MismatchError, "unrelated_model"):
        keeper.add(weights, step=step, score=0.9)
    assert {path.name: path.read_bytes() for path in Path("store").iterdir()} == before
    keeper.clear()
    assert keeper.add(weights, step=step, score=0.9)


def test_related_model_may_grow_drift_and_roll_back():
    keeper = Keeper("store", mode="min", best=1)
    keeper.add(make_weights(0), step=1, score=0.1)
    keeper.add(make_weights(1) | {"head.weight": np.ones((3, 32))}, step=9, score=9)
    assert keeper.add(make_weights(0), step=2, score=0.2) and keeper.restore().step == 2
    Path("store/step-00000002.safetensors").write_bytes(b"corrupt")
    assert keeper.add(make_weights(0), step=3, score=0.3)


def test_directory_behind_a_symlink_is_resolved_by_the_file_system():
    os.makedirs("real/inner")
    os.symlink("real/inner", "link")
    Keeper("link/../store").add(make_layer(1), step=1)
    assert os.path.exists("real/store/keeper.json")
