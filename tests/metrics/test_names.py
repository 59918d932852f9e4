"""Directions, splits and equality of metric names."""

import pytest

from averager.metrics import names

MINIMIZED = """
    loss val_loss valLoss loss/val val_loss_epoch val/box_loss val_loss/dataloader_idx_1 valid.loss.ave
    val_mean_absolute_error word_error_rate val_error_top1 top5_err val_PER fid50k_full val_depth_map_l1
    val_match_loss val_reward_loss val_time_mse neg_log_likelihood val_cross_entropy val_loss_min hd95
    PER/val
"""
MAXIMIZED = """
    acc val_accuracy eval_top1 accuracy/top5 Prec@1 val_f1_macro f1_score metrics/mAP50-95(B) coco/bbox_mAP_50
    eval_cosine_ndcg@10 eval_rougeLsum eval_rouge1 eval_exact_match eval/mean_reward rollout/ep_rew_mean
    eval/success_rate val_error_detection_f1 val_mean_io_u val_dice_coef val_auc_roc acc_per_class val_r2
    eval_sts-dev_spearman_cosine val_acc_ema
"""
UNDIRECTED = """
    val_false_match_rate val_depth_map_distance val_accuracy_drop loss_reduction delta_acc val_neg_loss
    one_minus_acc val_loss_std loss_scale val_f1_threshold val_recall_latency val_miss_top1 score val_metric
    steps_per_epoch val_loss_ce val_samples_per_s time_per_batch
"""


@pytest.mark.parametrize(
    "direction, metric_names",
    [("min", MINIMIZED), ("max", MAXIMIZED), (None, UNDIRECTED)],
    ids=["min", "max", "none"],
)
def test_direction_comes_from_the_final_metric(direction, metric_names):
    actual = {name: names.get_direction(name) for name in metric_names.split()}
    assert actual == dict.fromkeys(actual, direction)


@pytest.mark.parametrize(
    "first, second",
    [
        ("val_acc", "valid/Accuracy"),
        ("eval_top1", "val_acc1"),
        ("val_top5", "val/accuracy_top5"),
        ("val_loss_epoch", "loss/validation"),
        ("best_val_ppl", "metrics/val_perplexity"),
    ],
)
def test_spellings_of_one_metric_have_equal_keys(first, second):
    assert names.get_metric_key(first) == names.get_metric_key(second)


@pytest.mark.parametrize(
    "first, second",
    [
        ("val_de_en_bleu", "val_en_de_bleu"),
        ("val_tr_en_bleu", "val_en_tr_bleu"),
        ("val_bleu", "val_de_bleu"),
        ("val_average_precision", "val_precision"),
        ("eval_average_loss", "eval_loss"),
        ("val_top1", "val_top5"),
        ("val_loss", "test_loss"),
    ],
)
def test_different_metrics_have_different_keys(first, second):
    assert names.get_metric_key(first) != names.get_metric_key(second)


@pytest.mark.parametrize(
    "name, split",
    [
        ("train/val_loss", "val"),
        ("eval/train_loss", "train"),
        ("eval_test_wer", "test"),
        ("tr_loss", "train"),
        ("val_en_tr_bleu", "val"),
        ("loss", ""),
    ],
)
def test_get_split(name, split):
    assert names.get_split(name) == split


def test_settings_and_counters_are_not_metrics():
    settings = (
        "lr eval/learning_rate eval_runtime eval_samples_per_second best_epoch loss_weight lambda_lpips"
    )
    metrics = "val_loss_epoch val_false_match_rate loss_ce val_weight_mae seed=1/loss score"
    assert [name for name in settings.split() if names.may_be_metric(name)] == []
    assert [name for name in metrics.split() if not names.is_metric(name)] == []


@pytest.mark.parametrize(
    "name, values, direction",
    [
        ("neg_val_loss", [-0.5, float("nan"), -0.2], "max"),
        ("neg_val_loss", [0.5, 0.2], None),
        ("neg_acc", [-0.5, -0.2], "min"),
        ("neg_acc", [0.5, 0.2], None),
        ("val_loss", [-0.5, -0.2], None),
        ("val_loss", [0.0, 0.0], "min"),
        ("mean_reward", [-200.0, -90.0], "max"),
    ],
)
def test_sign_of_values_must_agree_with_the_name(name, values, direction):
    assert names.get_direction(name, values) == direction
