"""Metric names: their tokens, their data split, and the direction in which they improve.

A name is an ordered sequence of tokens, and two names match only as a whole. The direction comes from the
known metric that the name ends in, apart from splits and qualifiers. Every other name has no direction.
"""

import functools
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from averager.formats.words import make_word_set, split_words
from averager.records import Mode

type Split = Literal["val", "test", "train", ""]
type Tokens = tuple[str, ...]

VALIDATION = make_word_set("val valid validation validate eval evaluation evaluator dev cv holdout heldout")
TRAINING = make_word_set("train training trn tr rollout running batch")
TEST = make_word_set("test testing tst")
UNNAMED_METRIC = make_word_set("metric metrics score scores")
NEGATION = make_word_set("neg negative negated minus")
RUNNING_BEST = make_word_set("best lowest highest")
LOSS = make_word_set("loss losses nll xent crossentropy")
SIGNED = make_word_set("reward rew return returns likelihood loglik elbo sdr sisdr snr sisnr")
ERROR_RATES = make_word_set("error errors err wer cer ter der eer per misclassification")

_SPLITS = VALIDATION | TRAINING | TEST
_LANGUAGE_CODES = make_word_set("tr cv")  # splits only in a name that has no other split
_MINIMIZED = LOSS | ERROR_RATES
_MINIMIZED |= make_word_set(
    "ppl mse mae rmse rmsle msle mape smape l1 fid kid fvd lpips mpjpe epe bpc bpb bpd nme mcd ade fde ece "
    "brier crps logloss hausdorff hd chamfer levenshtein absrel meanrank medianrank"
)
_MAXIMIZED = SIGNED | make_word_set(
    "acc f1 fscore fmeasure auc auroc auprc aucpr map ap miou iou jaccard dice mdice dsc bleu sacrebleu "
    "rouge rougel rougelsum precision recall psnr ssim hmean mrr ndcg r2 pearson pearsonr spearman spearmanr "
    "mcc matthews kappa chrf meteor cider fitness pesq stoi exactmatch success hits winrate qwk corr "
    "correlation concordance pck sensitivity specificity explainedvariance"
)
# Tokens that may follow a metric without changing its direction, as in f1_macro or mAP50-95(B).
_QUALIFIERS = (_SPLITS | RUNNING_BEST | UNNAMED_METRIC) | make_word_set(
    "epoch mean avg ave average median total overall all full min max value rate pct percent db ema raw "
    "macro micro weighted top at k b m s l p small medium large cosine dataloader idx perepoch perclass"
)
# Tokens that derive a different quantity from the metric after them, as in delta_acc.
_TRANSFORMS = make_word_set("gain improvement reduction drop delta diff gap inv inverse")
_SPREADS = make_word_set("std stddev var variance")
# Before a known metric, these name a setting, as in lambda_lpips.
_COEFFICIENTS = make_word_set("lr weight lambda coef scale decay smoothing threshold patience num count grad")
_SETTINGS_AND_COUNTERS = _SPREADS | make_word_set(
    "lr learning rate weight scale decay smoothing threshold interval freq frequency every step steps epoch "
    "epochs perepoch size time unixtime timestamp runtime second seconds sec seed version num count coef "
    "lambda patience flos grad norm period idx iter iters iteration iterations samples ratio split "
    "dur duration elapsed eta memory mem fps throughput speed momentum seen timesteps "
    "length len hp fold rank pid id frame frames tokens"
)
# The canonical token for each sequence of whole tokens. Applied in this order.
_SYNONYMS = {
    "top1": ("top 1",),
    "top5": ("top 5",),
    "acc": (
        *("accuracy", "accuracies", "accs", "accu"),
        *("acc top1", "top1 acc", "acc 1", "acc1", "prec 1", "prec1"),
    ),
    "acc5": ("acc top5", "top5 acc", "acc 5", "prec 5", "prec5"),
    "loss": ("losses",),
    "nll": ("negative log likelihood", "neg log likelihood"),
    "crossentropy": ("cross entropy",),
    "ppl": ("perplexity",),
    "ap": ("average precision",),
    "map": ("mean ap",),
    "auroc": ("auc roc", "roc auc"),
    "auprc": ("auc pr", "pr auc"),
    "iou": ("io u",),
    "dice": ("dice coef", "dice coeff", "dice coefficient"),
    "corr": ("corr coef", "corrcoef"),
    "rougelsum": ("rouge lsum",),
    "exactmatch": ("exact match",),
    "hits": ("hit rate",),
    "winrate": ("win rate",),
    "mrr": ("mean reciprocal rank", "reciprocal rank"),
    "meanrank": ("mean rank", "average rank", "avg rank"),
    "medianrank": ("median rank",),
    "explainedvariance": ("explained variance",),
    "levenshtein": ("edit distance", "edit dist"),
    "hausdorff": ("hausdorff distance",),
    "chamfer": ("chamfer distance",),
    "concordance": ("c index",),
    "absrel": ("abs rel",),
    "perepoch": ("per epoch",),
    "perclass": ("per class",),
}
_TOP_K_ACCURACIES = {"top1": "acc", "top5": "acc5"}


class _ParsedName(NamedTuple):
    split: Split
    tokens: Tokens  # canonical, without the split
    final_metric: str  # the known metric that the name ends in, or ""


def get_direction(name: str, values: Iterable[float] = ()) -> Mode | None:
    """Return the direction in which the metric `name` improves, or None if it is unknown.

    If `values` are given, their sign must agree with the name. A loss with negative values may have been
    negated, and neg_loss with positive values may be the loss on negative examples.
    """
    parsed = _parse_name(name)
    if not parsed.final_metric or not (_TRANSFORMS | _SPREADS).isdisjoint(parsed.tokens):
        return None
    finite_values = list(filter(math.isfinite, values))
    has_negated_values = not is_signed(name) and any(finite_values) and max(finite_values) <= 0
    if has_negated_values != is_negated(name):
        return None
    return "min" if (parsed.final_metric in _MINIMIZED) != has_negated_values else "max"


def get_split(name: str) -> Split:
    """Return the data split of `name`: "train" for eval/train_loss, and "val" for train/val_loss."""
    return _parse_name(name).split


def normalize_metric_name(name: str) -> Tokens:
    """Return the ordered tokens of the measured quantity: ("acc",) for both valid/Top1 and best_acc."""
    ignored = RUNNING_BEST | {"metric", "metrics", "epoch"}
    return tuple(token for token in _parse_name(name).tokens if token not in ignored)


def get_metric_key(name: str) -> tuple[Split, Tokens]:
    """Return a key that is equal for two spellings of one metric on one split."""
    return get_split(name), normalize_metric_name(name)


def may_be_metric(name: str) -> bool:
    """Return False for the name of a setting or counter, such as a learning rate or a duration."""
    parsed = _parse_name(name)
    if parsed.final_metric:
        is_coefficient = parsed.split not in ("val", "test") and not _COEFFICIENTS.isdisjoint(parsed.tokens)
        return not is_coefficient and _SPREADS.isdisjoint(parsed.tokens)
    stems = set(map(_strip_digits, parsed.tokens))
    if _mentions_metric(parsed):
        stems -= {"epoch", "rate"}
    elif parsed.split in ("val", "test"):
        stems -= {"rate"}
    return stems.isdisjoint(_SETTINGS_AND_COUNTERS)


def is_metric(name: str) -> bool:
    """Return whether `name` is a candidate for ranking. It may have no direction, like val_loss_ce."""
    parsed = _parse_name(name)
    is_score = parsed.split == "val" or not UNNAMED_METRIC.isdisjoint(map(_strip_digits, parsed.tokens))
    return (is_score or _mentions_metric(parsed)) and may_be_metric(name)


def is_loss(name: str) -> bool:
    """Return whether `name` is a loss or a term of one, like loss_ce."""
    return not LOSS.isdisjoint(map(_strip_digits, _parse_name(name).tokens))


def is_signed(name: str) -> bool:
    """Return whether `name` ends in a metric whose values may be negative, such as a reward."""
    return _parse_name(name).final_metric in SIGNED


def is_negated(name: str) -> bool:
    """Return whether `name` has a token such as "neg"."""
    return not NEGATION.isdisjoint(_parse_name(name).tokens)


def may_be_running_best(name: str) -> bool:
    """Return True for best_acc and val_loss_min, and False for val_max_error."""
    tokens = split_words(name)
    return bool(RUNNING_BEST.intersection(tokens) or {"min", "max"}.intersection(tokens[:1] + tokens[-1:]))


@functools.lru_cache(maxsize=1 << 12)  # every checkpoint of a run repeats the same names
def _parse_name(name: str) -> _ParsedName:
    text = f" {' '.join(split_words(name))} "
    for canonical, synonyms in _SYNONYMS.items():
        for synonym in synonyms:
            text = text.replace(f" {synonym} ", f" {canonical} ")
    tokens = text.split()
    splits = [stem for stem in map(_strip_digits, tokens) if stem in _SPLITS]
    splits = [stem for stem in splits if stem not in _LANGUAGE_CODES] or splits
    # "per" is the phoneme error rate in val_per and per/val, but a preposition in samples_per_s.
    is_ratio = "per" in tokens[:-1] and not all(map(_is_qualifier, tokens[: tokens.index("per")]))
    tokens = [token for token in tokens if token not in splits]
    if all(map(_is_qualifier, tokens)):  # top1 is an accuracy by itself, but qualifies error_top1
        tokens = [_TOP_K_ACCURACIES.get(token, token) for token in tokens]
    final_token = next((token for token in reversed(tokens) if not _is_qualifier(token)), "")
    final_metric = "" if is_ratio and final_token == "per" else _get_known_metric(final_token)
    return _ParsedName(_resolve_split(splits), tuple(tokens), final_metric)


def _resolve_split(splits: list[str]) -> Split:
    if not splits:
        return ""
    if splits[-1] in TRAINING:
        return "train"
    return "val" if TEST.isdisjoint(splits) else "test"


def _is_qualifier(token: str) -> bool:
    stem = _strip_digits(token)
    return not stem or token in _QUALIFIERS or stem in _SPLITS or stem in ("top", "at")


def _get_known_metric(token: str) -> str:
    """Return the known metric that `token` is, with or without a numeric suffix as in bleu4, or ""."""
    forms = (token, _strip_digits(token))
    return next((form for form in forms if form in _MINIMIZED or form in _MAXIMIZED), "")


def _mentions_metric(parsed: _ParsedName) -> bool:
    known_metrics = set(map(_get_known_metric, parsed.tokens)) - {"", "per"}
    return bool(parsed.final_metric or known_metrics)


def _strip_digits(token: str) -> str:
    return token.rstrip("0123456789")
