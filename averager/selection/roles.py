"""Skips what is not a checkpoint of the run: averages, exports, training state, data and incomplete saves."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from averager.discovery.candidates import Candidate, Scan, read_data_file
from averager.discovery.file_names import mask_digits
from averager.discovery.reader import CheckpointInfo
from averager.errors import FormatError
from averager.formats import provenance, registry
from averager.formats.words import AVERAGE, CHECKPOINT, get_word_stems, is_training_state_name, make_word_set
from averager.records import RECORD_SUFFIX, Note
from averager.state_dicts.names import has_parameter_names, strip_wrapper_prefixes
from averager.storage import paths

_EARLIER_AVERAGE = Note("an earlier average", "average")
_ROLES = (
    (AVERAGE, _EARLIER_AVERAGE),
    (make_word_set("init initial pretrained untrained"), Note("the weights from before training", "initial")),
    (make_word_set("recovery backup bak"), Note("a recovery or backup file", "stray")),
    (
        make_word_set("tmp temp partial incomplete part"),
        Note("a temporary file, perhaps incomplete", "stray"),
    ),
)
_ROLE_WORDS = frozenset[str]().union(*(words for words, _ in _ROLES))
_PRECISION = re.compile(r"[-_.](?:fp16|bf16|half|int[48]|fp8|quantized)(?![a-z\d])", re.IGNORECASE)


def skip_by_name(scan: Scan) -> dict[Candidate, Note]:
    """Return the candidates that need not be opened."""
    if len(scan.candidates) == 1:
        return {}
    on_disk = [each for each in scan.candidates if each.path]
    skipped = {each: reason for each in on_disk if (reason := _get_non_model_reason(each, scan))}
    remaining = [each for each in on_disk if each not in skipped]
    skipped |= dict.fromkeys(_find_data_files(remaining), Note("data beside the checkpoints", "stray"))
    skipped |= dict.fromkeys(_find_conversions(remaining), Note("an export in another precision", "export"))
    remaining = [each for each in remaining if each not in skipped]
    series_words = _find_series_words(remaining)
    for candidate in remaining:
        words = candidate.parsed.words - series_words
        if reason := next((reason for role_words, reason in _ROLES if words & role_words), None):
            skipped[candidate] = reason
    remaining = [each for each in remaining if each not in skipped]
    counts = Counter(registry.is_package(each.name) for each in remaining if each.parsed.is_checkpoint)
    if counts[False] and counts[False] >= counts[True]:
        skipped |= {each: Note("an export", "export") for each in remaining if registry.is_package(each.name)}
    return skipped


def _get_non_model_reason(candidate: Candidate, scan: Scan) -> Note | None:
    name, parsed = candidate.file_name, candidate.parsed
    if not candidate.is_directory and scan.kind != "directory" and registry.is_non_weight_file(name):
        return Note("not a checkpoint", "stray")
    # A word that every name in the run shares, as in adam_optimizer_epoch3.pt, is no role.
    if is_training_state_name(name) and (
        is_training_state_name(" ".join(parsed.words)) or not parsed.is_checkpoint
    ):
        return Note("training state, not weights", "state")
    return None


def _find_data_files(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Beside a series in a checkpoint format, other pickles are replay buffers, predictions and so on."""
    untyped = {
        c: None for c in candidates if not c.is_directory and not registry.find_format_by_suffix(c.name)
    }
    series = {
        each.parsed.model_words
        for each in candidates
        if each not in untyped and each.parsed.is_numbered
        if not each.parsed.model_words or get_word_stems(registry.strip_suffix(each.name)) & CHECKPOINT
    }
    others = [each for each in untyped if series and each.parsed.model_words not in series]
    return [each for each in others if each.parsed.is_numbered or not get_word_stems(each.name) & CHECKPOINT]


def _find_conversions(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return files such as epoch6_fp16.pt beside epoch6.pt."""
    stems = {registry.strip_suffix(each.name) for each in candidates if each.parsed.is_numbered}
    converted = (each for each in candidates if _PRECISION.search(each.name))
    return [each for each in converted if registry.strip_suffix(_PRECISION.sub("", each.name)) in stems]


def _find_series_words(candidates: Sequence[Candidate]) -> frozenset[str]:
    """A word that a numbered series shares is its name, as in avg_pool_epoch3.pt.

    It is a role only if the series adds nothing else to the name of another series, as swa_epoch3.pt does
    beside epoch3.pt, or if its number may count inputs, as in avg_5.pt.
    """
    sizes = Counter(each.parsed.template for each in candidates if each.parsed.is_numbered)
    series = {each.parsed.template: each.parsed for each in candidates if sizes[each.parsed.template] > 1}
    without_role = {parsed.model_words for parsed in series.values() if not parsed.words & _ROLE_WORDS}
    found: frozenset[str] = frozenset()
    for parsed in series.values():
        rest = parsed.model_words - _ROLE_WORDS
        is_derived = any(rest <= words for words in without_role) and not parsed.words & {
            "pretrained",
            "init",
        }
        counts_inputs = not rest and parsed.step is None and parsed.epoch is None and parsed.words & AVERAGE
        if not is_derived and not (without_role and (counts_inputs or "tmp" in parsed.words)):
            found |= parsed.words
    return found


def _is_average(checkpoint: CheckpointInfo) -> bool:
    if not checkpoint.is_directory and checkpoint.input.document.is_average:
        return True
    return checkpoint.has_record and provenance.has_valid_provenance(checkpoint.place)


def skip_by_content(
    checkpoints: Sequence[CheckpointInfo], *, keeps_abandoned: bool
) -> dict[CheckpointInfo, Note]:
    """Return what layouts exclude, earlier averages, and files such as predictions or a teacher's weights."""
    skipped = {c: Note(c.metadata.skip, c.metadata.skip_kind) for c in checkpoints if c.metadata.skip}
    if len(checkpoints) < 2:
        return skipped
    averages = [each for each in checkpoints if each.path and each not in skipped and _is_average(each)]
    if len(averages) + len(skipped) == len(checkpoints):  # a run of averages, perhaps with their own average
        averages = [
            c for c in averages if not c.parsed.is_numbered and any(a.parsed.is_numbered for a in averages)
        ]
    skipped |= dict.fromkeys(averages, _EARLIER_AVERAGE)
    if not keeps_abandoned:
        reason = Note("training went back to an earlier step", "abandoned")
        skipped |= {each: reason for each in checkpoints if each.metadata.is_abandoned}
    unlisted = [
        each for each in checkpoints if each.path and each not in skipped and each.metadata.index is None
    ]
    ranks = {each: _rank_as_model(each) for each in unlisted}
    if len(set(ranks.values())) > 1:
        model = max(unlisted, key=ranks.__getitem__)
        names, reason = (
            _get_tensor_names(model),
            Note(f"contains other tensors than {model.full_name}", "stray"),
        )
        skipped |= {
            c: reason for c in unlisted if ranks[c] < ranks[model] and names.isdisjoint(_get_tensor_names(c))
        }
    return skipped


def _get_tensor_names(checkpoint: CheckpointInfo) -> set[str]:
    return set(map(strip_wrapper_prefixes, checkpoint.input.state_dicts.select_weights(False)))


def _rank_as_model(checkpoint: CheckpointInfo) -> tuple[bool, bool, bool]:
    has_parameters = has_parameter_names(checkpoint.input.state_dicts.select_weights(False))
    has_known_format = checkpoint.is_directory or bool(registry.find_format_by_suffix(checkpoint.name))
    return has_parameters, checkpoint.parsed.is_in_series, has_known_format


def skip_exports(checkpoints: Sequence[CheckpointInfo]) -> dict[CheckpointInfo, Note]:
    if not any(each.parsed.is_numbered for each in checkpoints):
        return {}
    return {c: Note(c.metadata.export_reason, "export") for c in checkpoints if c.metadata.export_reason}


def find_incomplete(
    checkpoints: Sequence[CheckpointInfo], unreadable: Collection[Candidate]
) -> tuple[Candidate, Note] | None:
    """Return the newest checkpoint directory, if it is missing files that all the others have."""
    series = [each for each in (*checkpoints, *unreadable) if each.owns_directory and each.parsed.is_numbered]
    newest = max(series, key=lambda each: each.parsed.counters, default=None)
    if newest is None or newest.directory is None:
        return None
    template = mask_digits(newest.name.partition("/")[0])
    others = [c for c in checkpoints if c is not newest and mask_digits(c.name.partition("/")[0]) == template]
    listings = [set(map(mask_digits, each.directory.names)) for each in others if each.directory]
    expected = set.intersection(*listings) if listings else set()
    missing = sorted(expected - set(map(mask_digits, newest.directory.names)))
    if isinstance(newest, CheckpointInfo):
        # Unless weights are missing too, only files that a trainer writes count. Users add others later.
        key_count = len(newest.input.state_dicts.by_key)
        if not all(key_count < len(each.input.state_dicts.by_key) for each in others):
            missing = [
                n for n in missing if is_training_state_name(n) and not newest.metadata.is_fully_written
            ]
    elif not missing and others and len(newest.directory.names) < min(len(c.place.names) for c in others):
        missing = ["some shards"]
    if not missing:
        return None
    reason = f"still being written: {', '.join(missing[:3])} is missing, which the other checkpoints have"
    return newest, Note(reason, "incomplete")


def skip_averages_of_listed(
    checkpoints: Sequence[CheckpointInfo], output: str | None
) -> dict[CheckpointInfo, Note]:
    """In an explicit list, an average counts like any input unless its own inputs are listed too."""
    listed = {paths.make_absolute(each.path) for each in checkpoints if each.path}
    skipped = {}
    for checkpoint in (each for each in checkpoints if len(listed) > 1 and each.path and _is_average(each)):
        path = paths.make_absolute(checkpoint.path)
        inputs = _read_recorded_inputs(path, listed)
        is_own_output = inputs is None and output is not None and paths.make_absolute(output) == path
        if is_own_output or (inputs and inputs <= listed):
            skipped[checkpoint] = Note("an earlier average of other inputs", "average")
    return skipped


def _read_recorded_inputs(path: str, listed: set[str]) -> set[str] | None:
    """Return the inputs of an average that still exist, if any is listed. Return None without a record."""
    try:
        record = read_data_file(path + RECORD_SUFFIX) if os.path.exists(path + RECORD_SUFFIX) else None
        if not isinstance(record, Mapping):
            return None
        used = [os.path.normpath(entry["path"]) for entry in record["used"]]
        # The run may have moved, so its root is wherever the recorded output leads back to this file.
        for root in {p.removesuffix(name) for p in listed for name in used if p.endswith(os.sep + name)}:
            if os.path.normpath(os.path.join(root, record["output"])) == path:
                return {root + name for name in used if os.path.exists(root + name)}
    except (FormatError, LookupError, TypeError):
        return None
    return set()
