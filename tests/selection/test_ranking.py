"""Which score ranks the checkpoints, and which way."""

import shutil

import pytest

from averager import DirectionError, SelectionError, plan
from tests.errors import expect_error, get_note_kinds
from tests.helpers import make_arrays
from tests.selection.helpers import (
    SUFFIX,
    save_checkpoint,
    save_epochs,
    save_series,
    select_names,
    write_file,
    write_log,
)

LOW = [0.4, 0.1, 0.5, 0.2]  # lowest at epoch 2, highest at epoch 3
FALLING = [0.9, 0.7, 0.5, 0.3]


def save_columns(**columns):
    for n in range(4):
        save_checkpoint(
            f"epoch{n + 1}", n, epoch=n + 1, **{name: values[n] for name, values in columns.items()}
        )


def copy_as_best(epoch, name="best"):
    shutil.copy(f"run/epoch{epoch}{SUFFIX}", f"run/{name}{SUFFIX}")


@pytest.mark.parametrize(
    "columns, best",
    [
        ({"loss": FALLING, "val_loss": LOW}, 2),
        ({"loss": FALLING, "test_acc": LOW}, 3),
        ({"loss": FALLING, "bleu": LOW}, 3),
        ({"loss": LOW, "train_loss": FALLING}, 2),
        ({"val_loss": LOW, "test_loss": FALLING}, 2),
        ({"val_loss": LOW, "val_loss_ctc": FALLING}, 2),
        ({"val_top1": LOW, "val_top5": FALLING}, 3),
        ({"val_loss": LOW, "val_acc": [1 - x for x in LOW]}, 2),
        ({"loss": LOW, "best_loss": [0.4, 0.1, 0.1, 0.1]}, 2),
        ({"val_loss": [0.0, 0.3, 0.0, 0.4]}, 2),
        ({"val_loss": [-1, 0.3, 0.5, 0.4]}, 2),
        ({"val_q": LOW, "val_acc": LOW, "config": [{"monitor": "min val_q"}] * 4}, 2),
        ({"val_max_error": LOW}, 2),
        ({"max_f1": LOW}, 3),
        ({"best_val_loss": LOW}, 2),
        ({"best_acc": [0.1, 0.2, 0.3, 0.4]}, 4),
        ({"neg_val_loss": [-x for x in LOW]}, 2),
        ({"val_neg_log_likelihood": LOW}, 2),
        ({"mean_reward": [-x for x in LOW], "std_reward": FALLING}, 2),
        ({"val_loss": LOW, "best": [{"val_loss": min(LOW[: n + 1])} for n in range(4)]}, 2),
        ({"acc": LOW, "best_acc": [0.4, 0.4, 0.5, 0.5], "loss": FALLING}, 3),
        ({"val_losses": [LOW[: n + 1] for n in range(4)]}, 2),
        ({"history": [{"val_acc": LOW[: n + 1]} for n in range(4)]}, 3),
        ({"history": [[{"epoch": e + 1, "val_acc": LOW[e]} for e in range(n + 1)] for n in range(4)]}, 3),
        ({"val_loss": [0.41234567, 0.12345678, 0.12345678, 0.22345678]}, 2),
        ({"val_loss": LOW, "config": [{"mode": "max", "maximize": True}] * 4}, 2),
        ({"val_loss": LOW, "config": [{"scheduler": {"monitor": "val_acc", "mode": "max"}}] * 4}, 2),
        ({"val_loss": FALLING, "val_q": LOW, "config": [{"monitor": "val_q", "mode": "max"}] * 4}, 3),
        ({"val_q": LOW, "args": [{"greater_is_better": False}] * 4}, 2),
        ({"val_acc": FALLING, "val_acc_ema": LOW, "model_ema": [make_arrays(n + 9) for n in range(4)]}, 3),
        ({"val_acc": LOW, "ema_val_acc": FALLING}, 3),
    ],
)
def test_stored_scores_rank_checkpoints(columns, best):
    save_columns(**columns)
    assert select_names(best=1) == [f"epoch{best}"]


@pytest.mark.parametrize(
    "columns, code",
    [
        ({"train_loss": FALLING}, "no_scores"),
        ({"loss": FALLING}, "no_scores"),
        ({"loss": FALLING, "acc": FALLING[::-1]}, "ambiguous_metric"),
        ({"val_loss": LOW, "val_acc": LOW, "lr": FALLING, "tokens": FALLING}, "ambiguous_metric"),
        ({"best_acc": [0.4, 0.4, 0.5, 0.5]}, "no_scores"),
        ({"val_loss": [-x for x in LOW]}, "unknown_direction"),
        ({"val_loss": LOW, "config": [{"metric": "val_loss", "mode": "max"}] * 4}, "unknown_direction"),
    ],
)
def test_ambiguous_scores_raise(columns, code):
    save_columns(**columns)
    expect_error(SelectionError, code, plan, "run", best=1)


@pytest.mark.parametrize("metric", ["val_loss", "acc", "f1"])
def test_name_never_matches_another_metric(metric):
    save_columns(loss=LOW, val_loss_ctc=LOW, val_top5_acc=LOW, val_balanced_acc=LOW, best_f1=[1, 1, 2, 2])
    expect_error(SelectionError, "unknown_metric", plan, "run", best=1, metric=metric)


def test_best_file_shows_metric_but_never_overrules_its_name():
    save_columns(val_loss=LOW, val_acc=LOW)
    copy_as_best(3)
    assert select_names(best=1) == ["epoch3"]
    assert select_names(best=1, metric="val_loss") == ["epoch2"]


def test_best_file_of_another_metric_gives_no_direction():
    save_columns(val_acc=LOW, val_q=LOW)
    copy_as_best(3, "best_acc")
    expect_error(DirectionError, "unknown_direction", plan, "run", best=1, metric="val_q")


@pytest.mark.parametrize(
    "names",
    [
        "ep1_reward-120 ep2_reward-15 ep3_reward-300",
        "ep1_reward_-120.5 ep2_reward_-15.0 ep3_reward_-300.1",
        "ep-1_reward-12.5 ep-2_reward-150.0 ep-3_reward--300.5",
        "m_1_r2-0.9 m_2_r2-0.95 m_3_r2--0.99",
        "ep1_reward-120.5 ep2_reward35.2 ep3_reward7.5",
        "epoch1_loss-0.5 epoch2_loss-0.1 epoch3_loss-0.3",
        "epoch1_acc_0p5 epoch2_acc_0p91 epoch3_acc_0p875",
        "epoch1_acc9 epoch2_acc91 epoch3_acc87",
        "epoch1_valloss2e-3 epoch2_valloss9e-4 epoch3_valloss0.01",
        "epoch1_loss0.9_valacc0.5 epoch2_loss0.5_valacc0.8 epoch3_loss0.1_valacc0.6",
        "e1_loss_0_45 e2_loss_0_1 e3_loss_0_35",
        "1_0.5acc 2_0.9acc 3_0.7acc",
    ],
)
def test_scores_in_names(names):
    save_series(*names.split())
    assert select_names(best=1) == [names.split()[1]]


@pytest.mark.parametrize("side", ["metrics_{}.json", "epoch{}_eval.json", "eval/epoch_{}.json"])
def test_sidecars_are_matched_by_number(side):
    save_epochs([1, 2, 3, 4])
    for epoch, loss in enumerate(LOW, 1):
        write_file(side.format(epoch), {"loss": loss})
    assert select_names(best=1) == ["epoch2"]


def test_conflicting_name_and_container_scores_raise():
    for epoch, (named, inside) in enumerate(zip(LOW, FALLING, strict=True)):
        save_checkpoint(f"epoch{epoch}_val_loss={named}", epoch, val_loss=inside)
    expect_error(SelectionError, "conflicting_scores", plan, "run", best=1)


def test_deleted_better_checkpoint_gets_note():
    save_epochs([1, 3, 4])
    write_log([1, 2, 3, 4], LOW)
    assert "gone" in get_note_kinds(plan("run", best=2))
    assert "gone" in get_note_kinds(plan("run", best=1, mode="max", scores={"lost": 2, f"epoch1{SUFFIX}": 1}))


@pytest.mark.parametrize("name, blank", [("val_loss", 0), ("val_loss", -1), ("val_wer", -1), ("val_mae", 0)])
def test_placeholder_in_log_is_no_score(name, blank):
    save_epochs(range(1, 5))
    write_log(range(1, 5), [blank, 0.3, blank, 0.4], header=f"epoch,{name}")
    assert select_names(best=1) == ["epoch2"]


def test_periodically_repeated_score_raises():
    for epoch, accuracy in enumerate([0.0, 0.7, 0.7, 0.8, 0.8, 0.5], 1):
        save_checkpoint(f"epoch{epoch}", epoch, val_acc=accuracy)
    expect_error(SelectionError, "repeated_scores", select_names, best=2)


def test_score_may_precede_its_name():
    save_series(*(f"{value}_acc_epoch_{epoch}" for epoch, value in enumerate(LOW, 1)))
    assert select_names(best=1) == ["0.5_acc_epoch_3"]


def test_log_may_count_updates_in_names_while_files_store_batches():
    for n in range(1, 5):
        save_checkpoint(f"step-{100 * n}", n, iter_num=400 * n)
    write_log([100, 200, 300, 400], LOW, header="step,val_loss")
    assert select_names(best=1) == ["step-200"]


@pytest.mark.parametrize("text", ['{"val_loss": 0.1,}', ""])
def test_corrupt_sidecar_raises_for_best(text):
    save_epochs(range(1, 5))
    for epoch, loss in enumerate(LOW, 1):
        write_file(f"epoch{epoch}.json", {"val_loss": loss})
    write_file("epoch2.json", text)
    expect_error(SelectionError, "unreadable_scores", select_names, best=1)
    assert select_names(last=1) == ["epoch4"]


@pytest.mark.parametrize(
    "name, best",
    [
        *((name, "epoch2") for name in ("val_mean_rank", "val_misclassification_rate", "val_time_mse")),
        *(
            (name, "epoch3")
            for name in ("val_hit_rate", "val_mean_reciprocal_rank", "val_explained_variance")
        ),
    ],
)
def test_metric_may_have_word_of_setting(name, best):
    save_epochs([1, 2, 3])
    write_log([1, 2, 3], ["0.4,3,1", "0.1,1,2", "0.9,2,1"], header=f"epoch,{name},val_loss_time,val_std_loss")
    assert select_names(best=1) == [best]


@pytest.mark.parametrize("sign, best", [("", "0.7000"), ("-", "-0.2000")])
def test_monais_key_metric_is_better_when_higher(sign, best):
    for value in (0.2, 0.7, 0.4):
        save_checkpoint(f"net_key_metric={sign}{value:.4f}", value)
    assert select_names(best=1) == [f"net_key_metric={best}"]


def test_model_named_like_metric_is_numbered_not_scored():
    save_epochs([10, 20, 30], "dice_{}")
    write_log([10, 20, 30], [0.4, 0.1, 0.9])
    assert select_names(best=1) == ["dice_20"]
    assert select_names(last=1) == ["dice_30"]


def test_whole_scores_in_names_are_still_scores():
    save_epochs([91, 92, 93], "model_acc_{}")
    assert select_names(best=1) == ["model_acc_93"]
