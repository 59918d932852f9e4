"""Finds the score logs in a directory, and reads them into columns."""

import os
from collections.abc import Callable

from averager.formats.words import get_word_stems, make_word_set, split_words
from averager.metrics import event_logs, json_logs, mlflow, text_logs
from averager.metrics.columns import extract_columns
from averager.metrics.names import get_direction, is_metric
from averager.metrics.table import Column, Table
from averager.storage.places import Place
from averager.storage.text import read_text_prefix

LOG_TOKENS = make_word_set(
    "log logs history hist metrics result results scores scalars summary stats progress"
)
_TEXT_SUFFIXES = make_word_set("csv tsv tab jsonl jsonlines ndjson txt log dat")
# Predictions, tokenizers, label maps and configs are data, whichever keys they contain.
_DATA_TOKENS = make_word_set(
    "prediction predictions pred preds submission tokenizer vocab vocabulary merges config args hparams"
)
_LABEL_MAP_TOKENS = make_word_set("labels classes tokens")  # unless they describe a run: log_100_labels.csv


def find_logs(directory: Place) -> list[Place]:
    """Return the entries of `directory` that may be logs, judged by their names alone."""
    return [
        directory / name
        for name, is_directory in directory.names.items()
        if (mlflow.is_store_directory(directory, name) if is_directory else _may_be_log_file(name))
    ]


def read_columns(
    path: Place, *, regex: str | None = None, name_filter: Callable[[str], bool] | None = None
) -> list[Column]:
    """Read the columns of a log. A file that is not a log has none.

    Args:
        path: A log file, or an MLflow directory.
        regex: The value of `scores_regex`. If given, `path` is read as free text.
        name_filter: Selects columns by name. An invalid number in any other column is not an error.

    Raises:
        FormatError: If the log is corrupt, ambiguous or exceeds a limit.
        OptionError: If `regex` is invalid.
    """
    table = Table(path.label)
    if regex is not None:
        text_logs.read_regex_matches(path.file, table, regex)
    elif path.is_folder:
        mlflow.read_store(path, table)
    elif read_binary_log := _get_binary_reader(path.name):
        read_binary_log(path, table)
    elif json_logs.is_json(read_text_prefix(path.file)):
        json_logs.read_json(path.file, table)
    else:
        text_logs.read_csv(path.file, table)
    return list(extract_columns(table, path.path, name_filter))


def _get_binary_reader(name: str) -> Callable[[Place, Table], None] | None:
    if "tfevents" in name:
        return event_logs.read_tensorboard
    if "vdlrecords" in name:
        return event_logs.read_visualdl
    if mlflow.is_database(name):
        return mlflow.read_store
    return json_logs.read_saved_history if json_logs.is_saved_history(name) else None


def _may_be_log_file(name: str) -> bool:
    if name.startswith("."):
        return False
    if _get_binary_reader(name):
        return True
    stem, suffix = os.path.splitext(name.lower())
    suffix = suffix.removeprefix(".")
    if suffix in LOG_TOKENS:
        return True
    if _is_data_file(stem):
        return False
    if suffix in _TEXT_SUFFIXES:
        return True
    if get_word_stems(stem) & LOG_TOKENS:
        return suffix in ("json", "")
    return suffix == "json" and is_metric(stem)


def _is_data_file(stem: str) -> bool:
    """Return True for val_predictions and prediction_scores, and False for prediction_metrics."""
    tokens = get_word_stems(stem)
    if not (tokens & _DATA_TOKENS or (tokens & _LABEL_MAP_TOKENS and not tokens & LOG_TOKENS)):
        return False
    return split_words(stem)[-1] not in ("log", "logs", "history", "metrics") and not get_direction(stem)
