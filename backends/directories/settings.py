"""The configs and vocabularies among a directory's sidecar files, which must agree between inputs.

Nothing is read until two inputs are compared, and files with equal bytes are never parsed.
"""

import functools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from averager.errors import FormatError, Suggestion
from averager.formats.configs import Config
from averager.storage.files import File, Region, create_corrupt_file_error
from averager.storage.places import Place
from averager.storage.text import MAX_TEXT_BYTES, read_json, read_text, read_yaml

from ..errors import translate_parse_errors
from ..keras_config import is_keras_config, normalize_keras_config

_CONFIG_STEM = re.compile(
    r"(.*[_.-])?(config|configuration|conf|cfg|h?params|hyper_?param(eter)?s|args|arguments|options|settings)"
    r"([_.-].*)?|modules"
)
# These configure training or generation. An adapter's config is compared with its tensors.
_OTHER_CONFIG_STEM = re.compile(
    r"(generation|adapter|ds|deepspeed|accelerate|optimizer)_config|training_(args|arguments|config)"
)
_VOCABULARY_FILE = re.compile(
    r"tokenizer\.json|(\w+_)?vocab(ulary)?\.(json|txt)|added_tokens\.json"
    r"|(labels|classes|tokens|(label|class)_(names|map|list|to_idx)|label2id|id2label)\.(json|txt)"
    r"|(\w+_)?(tokenizer|spiece|sentencepiece[\w.]*)\.model|.*\.tiktoken"
)
# In tokenizer.json, "model" is the last section and nearly all of the bytes. It ends with the merges.
_MODEL_SECTION = re.compile(rb'"model":\s*\{')
_MERGES = re.compile(rb',\s*"merges":\s*\[')
_MAX_TOKENIZER_HEAD_BYTES = 4 << 20


def is_config_stem(stem: str) -> bool:
    return bool(_CONFIG_STEM.fullmatch(stem)) and not _OTHER_CONFIG_STEM.fullmatch(stem)


def find_setting(sidecar: Place, path: str, root: Place) -> "ConfigFile | Vocabulary | None":
    """Return the entry of `Document.settings` for the file at `path` in the checkpoint `root`, if any."""
    if sidecar.is_folder:
        return None
    if _VOCABULARY_FILE.fullmatch(sidecar.name):
        return Vocabulary(sidecar)
    stem, _, suffix = sidecar.name.rpartition(".")
    if not is_config_stem(stem):
        return None
    if suffix == "json":
        return ConfigFile(sidecar, path, functools.partial(_read_json_config, stem=stem, root=root))
    if suffix in ("yaml", "yml"):  # a tag such as !name:torch.nn.ReLU is a setting
        return ConfigFile(sidecar, path, functools.partial(read_yaml, keep_tags=True))
    readers: dict[str, Callable[[File], Any]] = {"toml": _read_toml, "gin": read_text}
    return ConfigFile(sidecar, path, readers[suffix]) if suffix in readers else None


class ConfigFile(Config):
    """A config that `reader` parses from the file at `path` in its checkpoint."""

    def __init__(self, source: Place, path: str, reader: Callable[[File], Any]) -> None:
        super().__init__(None, source.label)
        self._source, self._path, self._reader = source, path, reader

    @functools.cached_property
    def _fingerprint(self) -> tuple[int, int]:
        return self._source.file.size, Region.from_file(self._source.file).compute_crc()

    def is_identical(self, other: Config) -> bool:
        return isinstance(other, ConfigFile) and self._fingerprint == other._fingerprint

    def load_values(self) -> Any:
        try:
            return self._reader(self._source.file)
        except FormatError as error:
            raise FormatError(
                f"The config {self.label} differs between the inputs and cannot be compared. {error.message}",
                code="unreadable_config",
                suggestions=[Suggestion("skip the comparison", ignore_config=[self._path])],
                path=self.label,
            ) from None


def _read_json_config(file: File, stem: str, root: Place) -> Any:
    config = read_json(file)
    if stem == "modules" and isinstance(config, list):  # sentence-transformers moves its classes at times
        types = (module.get("type") if isinstance(module, dict) else module for module in config)
        return {"modules": [str(module_type).rpartition(".")[2] for module_type in types]}
    if not isinstance(config, dict):
        return config
    if is_keras_config(config):
        with translate_parse_errors(file.label, "Keras config"):
            return normalize_keras_config(config, _read_field(root, "metadata.json", "keras_version"))
    # What an absent key means depends on the version that wrote the file.
    if stem == "tokenizer_config":  # it has whichever arguments the tokenizer was given, in any version
        return config | {"transformers_version": file.label}
    version = _read_field(root, "config.json", "transformers_version")
    if stem != "config" or "model_type" not in config:  # a file that sentence-transformers may have written
        versions = _read_field(root, "config_sentence_transformers.json", "__version__")
        version = f"{version} {versions}" if versions else version
    return {"transformers_version": version} | config if version else config


def _read_field(directory: Place, file_name: str, key: str) -> Any:
    fields = read_json((directory / file_name).file) if file_name in directory.names else None
    return fields.get(key) if isinstance(fields, dict) else None


def _read_toml(file: File) -> Any:
    import tomllib

    try:
        return tomllib.loads(read_text(file))
    except (ValueError, RecursionError):
        raise create_corrupt_file_error(file.label, "is not valid TOML", "Repair or remove it") from None


class Vocabulary:
    """A tokenizer or a list of labels. It equals another that has the same tokens in the same rows."""

    is_vocabulary = True

    def __init__(self, source: Place) -> None:
        self._source = source
        self._equal_fingerprints: set[object] = set()  # so that the copies of one file are parsed once

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        if self is other or self._fingerprint == other._fingerprint:
            return True
        if other._fingerprint in self._equal_fingerprints or self._fingerprint in other._equal_fingerprints:
            return True
        if self._digest != other._digest:
            return False
        self._equal_fingerprints.add(other._fingerprint)
        other._equal_fingerprints.add(self._fingerprint)
        return True

    def __repr__(self) -> str:
        return f"the vocabulary with checksum {self._digest[:8]}"

    @functools.cached_property
    def _fingerprint(self) -> tuple[str, int, int]:
        """A checksum of the bytes, without the settings that using a tokenizer changes, such as padding."""
        region, added_tokens = Region.from_file(self._source.file), {}
        if self._source.name == "tokenizer.json":
            head = region.read(0, min(region.size, _MAX_TOKENIZER_HEAD_BYTES))
            if model := _MODEL_SECTION.search(head):
                with suppress(ValueError, RecursionError):
                    added_tokens = _get_added_tokens(json.loads(head[: model.start()] + b'"model": null}'))
                    region = region.part(model.start(), region.size - model.start())
        return json.dumps(added_tokens), region.size, region.compute_crc()

    @functools.cached_property
    def _digest(self) -> str:
        import hashlib

        tokens: Any = self._fingerprint
        if self._source.name.endswith(".json"):
            tokens = _get_token_rows(_read_without_merges(self._source.file))
        elif self._source.name.endswith(".txt"):
            tokens = read_text(self._source.file).splitlines()
        return hashlib.sha256(json.dumps(tokens, sort_keys=True).encode()).hexdigest()


def _read_without_merges(file: File) -> Any:
    """Parse a vocabulary. The merges of a tokenizer would take most of the time and memory."""
    content = file.read(0, min(file.size, MAX_TEXT_BYTES))
    if merges := _MERGES.search(content):
        content = content[: merges.start()] + b"}}"
        with suppress(ValueError, RecursionError):
            match tokenizer := json.loads(content):
                case {"added_tokens": _, "model": {"vocab": _}}:
                    return tokenizer
    return read_json(file)


def _get_token_rows(tokenizer: Any) -> Any:
    match tokenizer:
        case {"model": {"vocab": dict(rows)}}:
            return rows | _get_added_tokens(tokenizer)
        case {"model": {"vocab": list(pairs)}}:  # of a token and its score
            rows = {str(pair[0]): row for row, pair in enumerate(pairs) if isinstance(pair, list) and pair}
            return rows | _get_added_tokens(tokenizer)
    return tokenizer


def _get_added_tokens(tokenizer: dict[str, Any]) -> dict[str, Any]:
    added = tokenizer.get("added_tokens")
    tokens = [token for token in added if isinstance(token, dict)] if isinstance(added, list) else []
    return {str(token.get("content")): token.get("id") for token in tokens}
