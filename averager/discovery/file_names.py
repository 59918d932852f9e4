"""Parses the step, the epoch, the scores and the series from the names of checkpoints."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import Literal, NamedTuple

from averager.discovery.name_tokens import NumberToken, Timestamp, TokenizedName, tokenize_names
from averager.errors import OptionError
from averager.formats import words as known
from averager.formats.words import get_word_stems, make_word_set, split_words
from averager.metrics import names as metric_names

SESSION_LABEL = "version"  # a resumed run gets a new version too
_RUN_LABELS = make_word_set("seed fold run trial exp experiment job task stage phase replica rank version")
_STEP = (known.STEP - {"kimg"}) | make_word_set("ba itr gs timesteps batches globalstep")
_BATCH = make_word_set("batch ba")  # before an epoch or a step, this is the batch size
_SETTINGS = make_word_set("lr wd bs v split size client worker member subject")
_NON_COUNTERS = make_word_set("top slot of")
_FILLER = known.CHECKPOINT | known.BEST | known.LAST | known.EMA | make_word_set("ck cp chk dict")
_TAGS = _FILLER | known.EPOCH | _STEP | metric_names.VALIDATION | metric_names.UNNAMED_METRIC | {"k", "kimg"}
_EVALUATION_LOOPS = metric_names.VALIDATION | metric_names.TEST | {"predict"}
# Why or where a checkpoint was saved. These words do not identify a model.
_SAVE_REASONS = make_word_set(
    "periodic regular interval intermediate top topk manual auto autosave interrupt interrupted "
    "emergency crash preempt preempted hpc end at of dir"
)
_GENERIC_WORDS = _TAGS | _SAVE_REASONS | make_word_set("resume resumed slot test train predict neg")
_EMPTY: Mapping[str, float] = MappingProxyType({})
_SUFFIX = re.compile(r"(\.[a-z]+\d?)+$", re.IGNORECASE)

type _Kind = Literal["step", "epoch", "run_label", "score", "setting", "unlabelled", "ignored"]


class ParsedName(NamedTuple):
    template: str = ""  # the name without its numbers, which the files of one series share
    words: frozenset[str] = frozenset()  # without those that every name in the run has
    model_words: frozenset[str] = frozenset()  # the words that could distinguish two models
    step: int | None = None
    epoch: float | None = None
    numbers: tuple[int, ...] = ()  # unlabelled
    timestamps: tuple[Timestamp, ...] = ()
    scores: Mapping[str, float] = _EMPTY
    run_labels: Mapping[str, float] = _EMPTY  # such as a seed, which identifies a run
    settings: Mapping[str, float] = _EMPTY  # such as lr, which may also change within a run

    @property
    def counters(self) -> tuple[float, ...]:
        return tuple(value for value in (self.epoch, self.step, *self.numbers) if value is not None)

    @property
    def is_numbered(self) -> bool:
        return self.epoch is not None or self.step is not None or bool(self.numbers)

    @property
    def is_in_series(self) -> bool:
        return self.is_numbered or bool(self.scores)

    @property
    def is_best_or_last(self) -> bool:
        return bool(self.words & (known.BEST | known.LAST))

    @property
    def is_checkpoint(self) -> bool:
        return self.is_in_series or self.is_best_or_last


class _Field(NamedTuple):
    """One number of a name, with its meaning."""

    kind: _Kind
    label: str
    value: float
    is_attached: bool = False  # to a word, like the 50 of resnet50


class _Distribution(NamedTuple):
    """The values of one field over the names of a series."""

    distinct_count: int
    file_count: int
    is_evenly_spaced: bool


@functools.lru_cache(maxsize=1 << 12)
def parse_name(name: str) -> ParsedName:
    return parse_names([name])[0]


def parse_names(names: Sequence[str]) -> list[ParsedName]:
    """Parse names together: a number that never changes, like the 50 of resnet50, is no counter."""
    tokenized = tokenize_names(names)
    texts = {each.text for each in tokenized}
    classified = [_classify_numbers(each, texts) for each in tokenized]
    columns: dict[tuple[str, int], list[_Field]] = defaultdict(list)
    for template, fields in classified:
        for index, field in enumerate(fields):
            columns[template, index].append(field)
    distributions = {key: _measure_distribution([f.value for f in column]) for key, column in columns.items()}
    constants = {columns[key][0] for key, d in distributions.items() if d.distinct_count == 1 < d.file_count}
    role_words = list(map(_get_role_words, names))
    shared = frozenset.intersection(*role_words) - known.EMA if len(names) > 1 else frozenset()
    parsed = []
    for (template, fields), tokens, words in zip(classified, tokenized, role_words, strict=True):
        refined = list(_refine_fields(template, fields, distributions, constants))
        parsed.append(_build_name(template, refined, words - shared, tokens.timestamps))
    return parsed


def compile_name_regex(name_regex: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(name_regex)
    except re.error as error:
        problem = f"is not a regular expression: {error}"
    else:
        if pattern.groupindex:
            return pattern
        problem = r"has no named group, such as (?P<step>\d+) or (?P<val_loss>[\d.]+)"
    raise OptionError(f"`name_regex` {problem}.", code="invalid_option", option="name_regex")


def apply_name_regex(pattern: re.Pattern[str], name: str, parsed: ParsedName) -> ParsedName:
    """Replace the counters and scores of a matching name by the named groups of `pattern`."""
    match = pattern.search(name)
    if match is None:
        return parsed
    try:
        values = {group: float(text) for group, text in match.groupdict().items() if text is not None}
        step, epoch = values.pop("step", None), values.pop("epoch", None)
        counted = parsed._replace(
            step=None if step is None else int(step),
            epoch=int(epoch) if epoch is not None and epoch.is_integer() else epoch,
        )
    except (ValueError, OverflowError):
        message = f"`name_regex` captures {match.groupdict()} in {name!r}, but each group must be a number."
        raise OptionError(message, code="invalid_option", option="name_regex", path=name) from None
    return counted._replace(
        template=re.sub(r"\d+", "#", name), numbers=(), timestamps=(), scores=values, settings=_EMPTY
    )


def _measure_distribution(values: Sequence[float]) -> _Distribution:
    """10, 20, 30 are evenly spaced. Three values that start higher, like 91, 92, 93, may be scores."""
    gaps = {b - a for a, b in pairwise(sorted(values))}
    is_even = len(gaps) == 1 and min(gaps) > 0 and not any(value % 1 for value in values)
    is_even = is_even and len(values) > (2 if min(values) <= min(gaps) else 3)
    return _Distribution(len(set(values)), len(values), is_even)


def _refine_fields(
    template: str,
    fields: Sequence[_Field],
    distributions: Mapping[tuple[str, int], _Distribution],
    constants: set[_Field],
) -> Iterator[_Field]:
    """Reclassify each number by its values in the other names of its series."""
    for index, field in enumerate(fields):
        distinct_count, file_count, is_evenly_spaced = distributions[template, index]
        precedes_counter = any(later.kind in ("step", "epoch") for later in fields[index + 1 :])
        is_labelled = len(field.label) > 1 and field.label not in _TAGS
        if field.kind == "score" and is_evenly_spaced and len(fields) == 1 and "=" not in template:
            yield field._replace(kind="unlabelled")  # as in dice_10, dice_20, dice_30
        elif field.kind != "unlabelled":
            yield field
        elif distinct_count == 1 and (file_count > 1 or field.is_attached or field in constants):
            yield field._replace(kind="ignored")
        elif distinct_count < file_count and len(fields) > 1 and (precedes_counter or is_labelled):
            yield field._replace(kind="setting", label=field.label or "number")
        elif isinstance(field.value, float):
            yield field._replace(kind="score", label="score")
        else:
            yield field


def _build_name(
    template: str, fields: list[_Field], words: frozenset[str], timestamps: tuple[Timestamp, ...]
) -> ParsedName:
    def get_values(kind: _Kind) -> dict[str, float]:
        return {field.label: field.value for field in reversed(fields) if field.kind == kind}

    def get_last_value(kind: _Kind) -> float | None:
        return next((field.value for field in reversed(fields) if field.kind == kind), None)

    labels = " ".join(field.label for field in fields if field.kind in ("score", "run_label", "setting"))
    model_words = get_word_stems(_SUFFIX.sub("", template)) - get_word_stems(labels) - _GENERIC_WORDS
    step = get_last_value("step")
    return ParsedName(
        template=template,
        words=words,
        model_words=frozenset(word for word in model_words if not metric_names.get_direction(word)),
        step=None if step is None else int(step),
        epoch=get_last_value("epoch"),
        numbers=tuple(int(field.value) for field in fields if field.kind == "unlabelled"),
        timestamps=timestamps,
        scores=get_values("score"),
        run_labels=get_values("run_label"),
        settings=get_values("setting"),
    )


def _classify_numbers(name: TokenizedName, run_texts: set[str]) -> tuple[str, list[_Field]]:
    """Return the template of a name, without minus signs, and its fields."""
    fields, template = list[_Field](), ""
    labels, pieces = list(_iter_labels(name.numbers)), name.text.split("#")
    for index, (number, label) in enumerate(zip(name.numbers, labels, strict=True)):
        later_labels = {word for words in labels[index + 1 :] for word in words[-1:]}
        field = _classify_number(number, label, {each.kind for each in fields}, later_labels)
        prefix = number.before
        if prefix.endswith("-") and field.kind in ("score", "unlabelled"):
            unsigned_text = "#".join([*pieces[:index], prefix[:-1], *pieces[index + 1 :]])
            if _is_minus_sign(number, field, name) or (field.kind == "score" and unsigned_text in run_texts):
                field, prefix = field._replace(value=-field.value), prefix[:-1]
        fields.append(field)
        template += prefix + "#"
    return template + pieces[-1], fields


def _is_minus_sign(number: NumberToken, field: _Field, name: TokenizedName) -> bool:
    """A dash is a sign after another separator, or where the name uses no other dash as a separator."""
    if number.before[-2:-1] in ("=", "_", "-") and (field.kind == "score" or isinstance(field.value, float)):
        return True
    others = [other.before for other in name.numbers if other is not number]
    is_signed = field.kind == "score" and bool(get_word_stems(field.label) & metric_names.SIGNED)
    return is_signed and bool(others) and not any("-" in text for text in [*others, number.before[:-1]])


def _is_label(word: str) -> bool:
    return word in known.EPOCH or word in _STEP or metric_names.get_direction(word) is not None


def _iter_labels(numbers: Sequence[NumberToken]) -> Iterator[tuple[str, ...]]:
    """Yield the words that describe each number: before it, or after it as in 10epoch.pth."""
    tail = split_words(numbers[-1].after.partition("/")[0])[:2] if numbers else ()
    consumed = 0
    for number in numbers:
        before = split_words(number.before.rpartition("/")[2].rpartition("~")[2])[consumed:]
        after = split_words(number.after.partition("/")[0])
        consumed = 2 if after[:1] and after[0] in metric_names.VALIDATION else 1
        is_labelled = bool(before) and (_is_label(before[-1]) or before[-1] in _RUN_LABELS | _SETTINGS)
        is_attached = bool(before) and number.before[-1:].isalpha() and before[-1] not in _FILLER
        # In 0.91_acc_epoch_3, the next number has its own label.
        has_spare_label = len(after) > consumed and after[-1] in known.EPOCH | _STEP
        may_follow = any(map(_is_label, tail)) or (has_spare_label and isinstance(number.value, float))
        if may_follow and not is_labelled and not is_attached and any(map(_is_label, after[:consumed])):
            yield after[:consumed]
        else:
            consumed = 0
            yield before


def _classify_number(
    number: NumberToken, label: Sequence[str], earlier_kinds: set[_Kind], later_labels: set[str]
) -> _Field:
    word, value = label[-1] if label else "", number.value
    is_integer, is_assigned = isinstance(value, int), number.before.rstrip("-").endswith("=")
    unit = re.fullmatch(r"([a-z]{1,3})(?:[^a-z].*)?", number.after, re.IGNORECASE)
    if word in _BATCH and later_labels & (known.EPOCH | _STEP):
        return _Field("setting", word, value)
    if word in known.EPOCH:
        return _Field("epoch" if math.isfinite(value) else "ignored", word, value)
    if unit and not later_labels and not _is_label(unit[1].lower()):  # step_2bn is not step 2
        return _Field("ignored", word, value)
    if word in _STEP:
        is_evaluation_step = "step" in earlier_kinds and not _EVALUATION_LOOPS.isdisjoint(label)
        return _Field("step" if is_integer and not is_evaluation_step else "ignored", word, value)
    if word in _RUN_LABELS or word in _SETTINGS:
        return _Field("run_label" if word in _RUN_LABELS else "setting", word, value)
    metric = _extract_metric_name(label)
    if metric and (not is_integer or is_assigned or metric_names.get_direction(word)):
        return _Field("score", metric, float(value))
    if word in _NON_COUNTERS or not (is_integer or metric_names.may_be_metric(word)):
        return _Field("ignored", word, value)
    if is_assigned and not is_integer:
        return _Field("score", "_".join(each for each in label if each not in _FILLER), value)
    return _Field("unlabelled", word, value, number.before[-1:].isalpha() and word not in _FILLER)


def _extract_metric_name(label: Sequence[str]) -> str:
    """Return the label from its first word that belongs to a metric's name."""
    for start, word in enumerate(label):
        if metric_names.is_metric(word) or word in ("train", "test", *metric_names.NEGATION):
            metric = "_".join(label[start:])
            return metric if metric_names.is_metric(metric) else ""
    return ""


def _get_role_words(name: str) -> frozenset[str]:
    """Return the words of a name, without "avg" in avg_loss=0.3 or "temp" in temp0.07."""
    words = split_words(name)
    pairs = zip(words, [*words[1:], ""], strict=False)
    return get_word_stems(" ".join(word for word, following in pairs if not _labels_value(word, following)))


def _labels_value(word: str, following: str) -> bool:
    if word.startswith("temp"):
        return word != "temp" or following.isdigit()
    return word in known.AVERAGE and metric_names.is_metric(following.rstrip("0123456789"))


def is_generic_name(directory_name: str) -> bool:
    """Return whether a name, like checkpoints, best or step-100, cannot be the name of a run."""
    stems = get_word_stems(directory_name)
    specific = {word for word in stems - _TAGS - _SAVE_REASONS if not metric_names.get_direction(word)}
    return parse_name(directory_name).step is not None or (not specific and bool(stems))


def is_single_checkpoint_name(directory_name: str) -> bool:
    """Return True for step-100, best and gpt-2000, but False for checkpoints, version_0 and a date."""
    parsed = parse_name(directory_name)
    if is_generic_name(directory_name):
        return parsed.is_checkpoint
    ends_in_number = len(parsed.numbers) == 1 and directory_name.endswith(str(parsed.numbers[0]))
    return parsed.epoch is not None or ends_in_number


def mask_digits(name: str) -> str:
    return re.sub(r"\d+", "#", name)
