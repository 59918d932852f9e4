import json
import math
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from averager import DirectionError, FormatError, OptionError, SelectionError, average, plan
from averager.weighting import Exponential
from tests.errors import expect_error, get_skip_kinds
from tests.frameworks import make_layer, make_network, save_state_dict, save_state_dicts
from tests.helpers import get_mean_value, get_skip_reasons, get_used_paths, join_notes


def make_run(scores, name="epoch{}.pt", metric="val_acc", directory="run"):
    for epoch, score in enumerate(scores, 1):
        facts = {"epoch": epoch, "step": 100 * epoch} | ({} if score is None else {metric: score})
        save_state_dict({"model": make_layer(epoch), **facts}, Path(directory, name.format(epoch)))


def make_bare_run(count=4, name="epoch{}.pt"):
    for n in range(1, count + 1):
        save_state_dict(make_layer(n), Path("run", name.format(n)))


def select_epochs(sources="run", **options):
    return [entry.epoch for entry in plan(sources, **options).used]


def test_nan_is_not_ranked():
    make_run([0.9, math.nan, 0.5, 0.7])
    assert [entry.score for entry in plan("run", best=2).used] == [0.9, 0.7]


def test_missing_score_is_not_zero():
    make_run([0.9, None, 0.5, 0.7], metric="val_loss")
    result = plan("run", best=2)
    assert (
        get_used_paths(result) == ["epoch3.pt", "epoch4.pt"]
        and get_skip_kinds(result)["epoch2.pt"] == "unscored"
    )


@pytest.mark.parametrize("seed", range(10))
def test_filters_apply_in_order(seed):
    chance = random.Random(seed)
    scores = [chance.randrange(6) / 10 for _ in range(14)]
    make_run(scores)
    first, every, last, mode = chance.randint(1, 3), chance.randint(1, 2), chance.randint(3, 5), "min"
    pool = list(range(13, first - 1, -every))[:last]
    expected = sorted(sorted(pool, key=lambda epoch: (scores[epoch - 1], -epoch))[:2])
    assert (
        select_epochs(epochs=(first, None), steps=(None, 1300), every=every, last=last, best=2, mode=mode)
        == expected
    )


def test_selector_and_weighting_receive_metadata():
    make_run([0.1, 0.2, 0.3, 0.4])
    result = plan("run", select=lambda cs: cs[::2], weights=lambda cs: [c.score for c in cs])
    assert [(e.epoch, e.weight) for e in result.used] == [(1, pytest.approx(0.25)), (3, pytest.approx(0.75))]


def test_too_few_checkpoints_raise():
    make_run([0.1, 0.2])
    expect_error(SelectionError, "too_few_checkpoints", plan, "run", best=3)
    assert select_epochs(best=3, at_least=2) == [1, 2]


def test_empty_selection_raises():
    make_run([0.1, 0.2, 0.3])
    expect_error(SelectionError, "no_checkpoints", plan, "run", epochs=(2, None), steps=(None, 150))


def test_unknown_metric_lists_known_ones():
    make_run([0.1, 0.2])
    expect_error(SelectionError, "unknown_metric", plan, "run", best=1, metric="bleu")


def test_direction_is_never_guessed():
    make_run([0.3, 0.1, 0.2], metric="val_wobble")
    expect_error(DirectionError, "unknown_direction", plan, "run", best=1)
    shutil.copy("run/epoch2.pt", "run/best.pt")
    assert select_epochs(best=2) == [2, 3]
    Path("run/config.yaml").write_text("monitor: val_wobble\nmode: max\n")
    expect_error(SelectionError, "contradicted_ranking", plan, "run", best=2)
    os.remove("run/best.pt")
    assert select_epochs(best=2) == [1, 3]


def test_negated_loss_is_not_minimised():
    for n in (1, 2):
        save_state_dict(make_layer(n), f"run/model_{n}_neg_loss=-0.{n}.pt")
    assert get_used_paths(plan("run", best=1)) == ["model_1_neg_loss=-0.1.pt"]


def test_safetensors_header_gives_scores():
    os.mkdir("run")
    for step, name in enumerate("cab"):
        save_file(make_layer(step), f"run/{name}.safetensors", {"step": str(step), "val_loss": str(step % 2)})
    assert get_used_paths(plan("run", best=2)) == ["c.safetensors", "b.safetensors"]


def test_best_so_far_value_is_no_score():
    make_run([0.1, 0.5, 0.5], metric="best_acc")
    expect_error(SelectionError, "no_scores", plan, "run", best=1)


@pytest.mark.parametrize(
    "name",
    [
        "{}.pt",
        "resnet50_{}.pth",
        "ckpt-{}.safetensors",
        "model_e{}.pdparams",
        "step-{}/model.pt",
        "iter_{}k.bin",
    ],
)
def test_numbers_in_names_give_order(name):
    for n in (100, 9, 20, 10):
        save_state_dict(make_layer(n), Path("run", name.format(n)))
    assert get_mean_value(average("run", last=2)) == 60


@pytest.mark.parametrize(
    "name, options",
    [
        ("epoch={}-val_loss={:.2f}.ckpt", {}),
        ("weights.{:02d}-{:.3f}.pt", {"mode": "min"}),
        ("model-epoch{}-valloss{:.2f}.pt", {}),
        ("ep{}_wer_{:.1f}.pt", {}),
        ("model-{}-loss{:.4f}.safetensors", {}),
    ],
)
def test_scores_in_names(name, options):
    for n, score in enumerate([0.4, 0.1, 10.5, 0.2], 1):
        save_state_dict(make_layer(n), Path("run", name.format(n, score)))
    assert get_mean_value(average("run", best=2, **options)) == 3


@pytest.mark.parametrize("side", ["epoch{}.json", "epoch{}.pt.json", "epoch{}.yaml", "epoch{}_metrics.json"])
def test_scores_in_sidecars(side):
    make_bare_run()
    for n, score in enumerate([0.4, 0.1, 0.5, 0.2], 1):
        Path("run", side.format(n)).write_text(json.dumps({"metrics": {"val_loss": score}, "lr": n / 7}))
    assert select_epochs(best=2) == [2, 4]


@pytest.mark.parametrize("kind", [torch.tensor, np.float32, np.array, str])
def test_scores_of_any_type(kind):
    make_run([kind(score) for score in (0.25, 0.75, 0.5)])
    assert select_epochs(best=2) == [2, 3]


def test_counters_among_tensors_give_order():
    for name, n in (("zeta", 1), ("alpha", 3), ("mid", 2)):
        save_state_dict(make_layer(n) | {"bn.num_batches_tracked": torch.tensor(50 * n)}, f"run/{name}.pt")
    assert get_used_paths(plan("run", last=2)) == ["mid.pt", "alpha.pt"]


def test_unordered_list_keeps_order_and_directory_raises():
    files = [
        save_state_dict(make_layer(n), f"run/{name}.pt") for n, name in enumerate(["zeta", "alpha", "mid"])
    ]
    assert get_used_paths(plan(files, last=2)) == ["alpha.pt", "mid.pt"]
    assert len(plan("run").used) == 3
    for options in ({"last": 2}, {"every": 2}, {"weights": "ramp"}):
        expect_error(SelectionError, "unknown_order", plan, "run", **options)


def test_copies_count_once_and_content_decides():
    make_run([0.1, 0.3, 0.2])
    os.link("run/epoch2.pt", "run/model_best.pt")
    os.symlink("epoch1.pt", "run/first.pt")
    os.symlink("gone.pt", "run/final.pt")
    save_state_dict(make_layer(3), "run/export.safetensors")
    save_state_dict({"model": make_layer(4), "epoch": 4, "step": 400}, "run/last.pt")
    assert get_used_paths(plan("run")) == ["epoch1.pt", "epoch2.pt", "epoch3.pt", "last.pt"]
    assert get_used_paths(plan("run", last=2)) == ["epoch3.pt", "last.pt"]


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_one_differing_element_makes_two_checkpoints(suffix):
    for n in (1, 2):
        weight = torch.ones(500, 500)
        weight[3, 3] = n
        save_state_dict({"fc.weight": weight}, f"run/epoch{n}{suffix}")
    assert select_epochs() == [1, 2]


def test_what_is_no_checkpoint_is_skipped_with_reason():
    make_run([0.1, 0.2])
    strays = ["init.pt", "avg_5.pt", "recovery-3-10.pt", "tmp.pt"]
    for n, name in enumerate(strays):
        save_state_dict(make_layer(10 + n), f"run/{name}")
    save_state_dict(torch.optim.Adam(make_network().parameters()).state_dict(), "run/optimizer.pt")
    save_state_dict({"logits": torch.ones(5, 3)}, "run/predictions.pt")
    Path("run/epoch3.pt").write_bytes(Path("run/epoch2.pt").read_bytes()[:500])
    for sources in ("run", "run/*.pt"):
        expect_error(SelectionError, "unreadable_checkpoint", plan, sources, last=2)
        result = plan(sources, last=2, epochs=(None, 2))
        assert get_used_paths(result) == ["epoch1.pt", "epoch2.pt"]
        assert set(get_skip_reasons(result)) == {*strays, "optimizer.pt", "predictions.pt", "epoch3.pt"}
    expect_error(FormatError, "corrupt_file", plan, ["run/epoch2.pt", "run/epoch3.pt"])


def test_listed_average_counts_unless_its_inputs_are_listed():
    a, b, c = save_state_dicts([make_layer(1), make_layer(3), make_layer(8)])
    average([a, b], output="mix.pt")
    assert get_used_paths(plan([a, b, c, "mix.pt"])) == ["a.pt", "b.pt", "c.pt"]
    assert get_mean_value(average(["mix.pt", c])) == 5


def test_numeric_weights_take_list_verbatim():
    a, b = save_state_dicts([make_layer(1), make_layer(5)])
    assert get_mean_value(average([a, a, b], weights=[1, 2, 1])) == 2
    assert get_mean_value(average([a, a, b])) == 3
    assert get_mean_value(average([make_layer(1), make_layer(1), make_layer(4)])) == 2
    for sources, options in (("*.pt", {}), ([a, b], {"last": 2})):
        expect_error(OptionError, "conflicting_options", plan, sources, weights=[1, 2], **options)


def test_path_that_exists_is_no_glob():
    make_run([0.1, 0.2], directory="run[1]")
    assert select_epochs("run[1]") == select_epochs(["run[1]/epoch1.pt", "run[1]/epoch2.pt"]) == [1, 2]


def test_several_runs_need_choice():
    make_run([0.1, 0.2], directory="runs/seed1")
    make_run([0.1, 0.2, 0.3], directory="runs/seed2")
    expect_error(SelectionError, "multiple_run_directories", plan, "runs")
    assert select_epochs("runs", pattern="seed2/*") == [1, 2, 3]


def test_missing_indexed_file_is_reported():
    for n, name in enumerate(["zeta", "alpha", "mid"]):
        save_state_dict(make_layer(n), f"run/{name}.pt")
    Path("run/checkpoint").write_bytes(b"\xef\xbb\xbfzeta.pt\r\n\r\nalpha.pt\r\nlost.pt\r\nmid.pt")
    result = plan("run", last=2)
    assert get_used_paths(result) == ["alpha.pt", "mid.pt"] and get_skip_kinds(result)["lost.pt"] == "gone"


def test_numbers_that_count_slots_do_not_mislead_last():
    for slot, step in enumerate([400, 500, 300]):
        save_state_dict({"model": make_layer(step), "step": step}, f"run/slot{slot}.pt")
    assert get_mean_value(average("run", last=2)) == 450


@pytest.mark.parametrize(
    "scores", [{1: 3, 2: 9, 4: 8}, {"epoch2.pt": 9, "epoch4.pt": 8, "epoch1.pt": 0}, lambda c: -(c.epoch % 2)]
)
def test_callers_scores(scores):
    make_bare_run()
    assert select_epochs(best=2, scores=scores, mode="max") == [2, 4]


LOGS = {
    "plain": "epoch,val_loss\n1,0.4\n2,0.1\n3,0.5\n4,0.2\n",
    "spreadsheet": "\ufeffEpoch;Val Loss\r\n1;0,4\r\n;\r\n2;0,1\r\n\r\n3;0,5\r\n4;0,2",
    "title": "My run\n\nepoch\tval_loss\n1\t0.4\n2\t1e-1\n3\t0.5\n4\t0.2\n",
    "resumed": "epoch,val_loss\n1,0.4\n2,0.1\n3,0.01\nepoch,lr,val_loss\n3,1,0.5\n4,1,0.2\n",
    "sparse": "epoch,step,train_loss,val_loss\n1,5,9,\n1,5,,0.4\n2,9,,0.1\n2,9,8,\n3,12,,nan\n4,20,,0.2\n",
    "by file": "checkpoint,val_loss\nrun/epoch1.pt,0.4\nrun/epoch2.pt,0.1\nrun/epoch4.pt,0.2\n",
    "lines": "".join(f'{{"epoch": {n}, "val_loss": {s}}}\n' for n, s in enumerate([4, 1, 5, 2], 1)) + '{"epo',
    "records": json.dumps([{"epoch": n, "val": {"loss": s}} for n, s in enumerate([4, 1, 5, 2], 1)]),
    "columns": json.dumps({"epoch": [1, 2, 3, 4], "val_loss": [4, 1, None, 2]}),
}


@pytest.mark.parametrize("form", LOGS)
def test_score_logs_as_people_save_them(form):
    make_bare_run()
    Path("elsewhere.txt").write_bytes(LOGS[form].encode())
    assert select_epochs(best=2, scores="elsewhere.txt") == [2, 4]
    os.rename("elsewhere.txt", "run/log.txt")
    assert select_epochs(best=2) == [2, 4]


@pytest.mark.parametrize(
    "content, code",
    [
        (LOGS["plain"].encode("utf-16"), "invalid_encoding"),
        (b"epoch,val_loss\n1,0,4\n", "extra_cells"),
        (b'{"epoch": 1, "val_loss": 4,}\n{"epoch": 2, "val_loss": 1}', "corrupt_file"),
        (b"val_loss\n0.4\n", "no_score_rows"),
    ],
)
def test_unclear_log_names_code(content, code):
    make_bare_run()
    Path("log.csv").write_bytes(content)
    expect_error(FormatError, code, plan, "run", best=1, scores="log.csv")


@pytest.mark.parametrize(
    "scheme, expected",
    [
        ("uniform", [1, 1, 1, 1]),
        ("ramp", [1, 2, 3, 4]),
        ("exponential:0.5", [1, 2, 4, 8]),
        (Exponential(0.5), [1, 2, 4, 8]),
        ("sqrt-decay", [0.5, 0.20711, 0.15892, 0.13397]),
        ("cosine-decay", [0.14645, 0.35355, 0.35355, 0.14645]),
        ("interval", [-100, 400]),
        ("power:0.1", [t**7.9372 - (t - 1) ** 7.9372 for t in (1, 2, 3, 4)]),
    ],
)
def test_weighting_schemes(scheme, expected):
    make_run([None] * 4)
    weights = [entry.weight for entry in plan("run", weights=scheme, key="model").used]
    assert weights == pytest.approx([weight / sum(expected) for weight in expected], rel=1e-3)


def test_input_from_another_initialisation_gets_note():
    torch.manual_seed(0)
    first, other = torch.randn(2, 64, 64)
    files = save_state_dicts([{"fc.weight": w} for w in (other, first, first + 0.3 * torch.randn(64, 64))])
    assert "a.pt (cosine" in join_notes(plan(files)) and "b.pt (cosine" not in join_notes(plan(files))
    assert "unrelated" not in join_notes(plan(files[1:]))


def test_container_whose_keys_are_objects():
    for n, score in enumerate([0.1, 0.2, 0.9], 1):
        save_state_dict(
            {Path("model"): make_layer(n), Path("version"): "1"}, f"run/epoch{n}_val_loss={score}.pt"
        )
    assert [float(array.mean()) for array in average("run", best=2).values()] == [1.5, 1.5]
