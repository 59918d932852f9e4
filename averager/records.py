"""Plain data: checkpoint metadata, notes, and the plan, which is also the record of each output."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from averager.errors import FormatError, Suggestion, render_message
from averager.redaction import redact_text
from averager.version import VERSION

RECORD_SUFFIX = ".avg.json"
RECORD_VERSION = 1
Mode = Literal["min", "max"]
type WeightVariant = Literal["raw", "ema", "running_mean"]


@dataclass(frozen=True)
class Checkpoint:
    """The metadata of a checkpoint, as selectors, weightings and score functions receive it.

    Attributes:
        path: Its path or URL, without credentials.
        key: Its key, if one file contains several checkpoints.
        step: Its training step, if known.
        epoch: Its epoch, if known.
        score: Its score under the metric in use.
        number: A counter in its name that is labelled as neither a step nor an epoch.
        scalars: Every number that it stores, by name.

    Example:
        >>> from averager import Checkpoint
        >>> Checkpoint("epoch3.pt", epoch=3).time
        3
    """

    path: str
    key: str | None = None
    step: int | None = None
    epoch: float | None = None
    score: float | None = None
    number: int | None = None
    scalars: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)

    @property
    def time(self) -> float | None:
        """The step, else the epoch, else the number."""
        return next((value for value in (self.step, self.epoch, self.number) if value is not None), None)


class Note(str):
    """A sentence for people, with a `kind` and `suggestions` for programs."""

    message: str  # without the suggestions
    kind: str
    is_warning: bool
    suggestions: Sequence[Suggestion]

    def __new__(
        cls, message: str, kind: str = "", *, is_warning: bool = False, suggestions: Sequence[Suggestion] = ()
    ) -> "Note":
        lines = render_message(message, suggestions)
        note = super().__new__(cls, ". ".join(lines))
        note.message, note.kind, note.is_warning, note.suggestions = lines[0], kind, is_warning, suggestions
        return note


@dataclass(frozen=True)
class _Entry:
    path: str
    key: str | None

    @property
    def full_name(self) -> str:
        return format_full_name(self.path, self.key)


@dataclass(frozen=True)
class TimelineEntry(_Entry):
    """One distinct checkpoint of a run."""

    step: int | None
    epoch: float | None
    score: float | None


@dataclass(frozen=True)
class UsedEntry(TimelineEntry):
    """A checkpoint that goes into the average."""

    weight: float


@dataclass(frozen=True)
class SkippedEntry(_Entry):
    """A checkpoint that was not selected, or a file that is no checkpoint."""

    reason: str
    kind: str


@dataclass(frozen=True)
class Trial:
    """One average that a soup evaluated."""

    paths: list[str]
    score: float | None
    accepted: bool  # whether it was the best so far
    weights: list[float]  # one for each path


@dataclass(frozen=True)
class PlannedInput:
    """The location of one checkpoint of a plan's timeline."""

    source: Any  # an absolute path, a URL, or the mapping itself
    is_directory: bool | None  # None if it is unknown
    checkpoint: Checkpoint
    version: object  # of its files when they were planned; None if it is unknown


@dataclass(frozen=True)
class Request:
    """What `average` needs to execute a plan. It may contain credentials, and is never recorded."""

    inputs: Mapping[str, PlannedInput] | None  # by full name; None in a result's plan, if they were in memory
    options: Mapping[str, Any]
    output: str | None  # as it was given
    notes: Sequence[Note]  # those about the selection
    fixed_fields: Mapping[str, object]  # the plan's fields that an edit cannot change
    working_directory: str = ""  # against which `output` is resolved
    protects_root: bool = True
    is_ordered: bool = True


@dataclass(frozen=True)
class Plan:
    """Which checkpoints are averaged, with what weights, and why. `average` executes it.

    `used` may be edited. An edit of `root`, `metric`, `mode` or `output` raises an error.

    Attributes:
        root: The run directory, or the inputs' common parent. Other paths are relative to it.
        metric: The name of the score in use.
        mode: "min" or "max", the direction in which that score improves.
        used: The inputs, oldest first. Their weights sum to 1.
        skipped: Every other candidate, with its reason and `kind`.
        notes: Sentences that explain the decisions, each with a `kind`.
        output: The output's path.
        trials: The trials of a soup.
        sha256: The output's hash, if requested; for a directory, the hash of each file.
        fingerprint: The size and a sample of an output file, which tie the record to that file.
        job_digest: A hash of the inputs' versions, weights and options, by which a job recognises its output.
        copied: What the output takes from one input without averaging.
        dropped: What the inputs contain and the output does not.
        timeline: Every distinct checkpoint, selected or not, oldest first.
        distances: Relative distances between some of the inputs, by index in `used`.
        options: The options that affect the output, as JSON values.
        variant: The weights that are read from each input: "raw", "ema" or "running_mean".
        unscaled_weights: The weights before they were scaled to sum to 1, which rounds them.
        locations: The path of each input that is not at its name, such as a model in `root` itself.
        library_version: The version of averager that made the plan.

    Example:
        >>> import numpy as np
        >>> from averager import Plan, plan
        >>> planned = plan([{"w": np.ones(2)}, {"w": np.zeros(2)}], weights=[3, 1])
        >>> [entry.weight for entry in Plan.from_dict(planned.to_dict()).used]
        [0.75, 0.25]
    """

    root: str
    metric: str | None
    mode: Mode | None
    used: list[UsedEntry]
    skipped: list[SkippedEntry]
    notes: list[Note]
    output: str | None
    trials: list[Trial] = field(default_factory=list)
    sha256: str | dict[str, str] | None = None
    fingerprint: str | None = None
    copied: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    timeline: list[TimelineEntry] = field(default_factory=list)
    distances: dict[int, list[float]] = field(default_factory=dict, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)
    library_version: str | None = VERSION
    job_digest: str | None = field(default=None, repr=False, compare=False)
    variant: WeightVariant = "raw"
    unscaled_weights: list[float] = field(default_factory=list, repr=False)
    locations: dict[str, str] = field(default_factory=dict, repr=False)
    request: Request | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the record: the plan as JSON values, without credentials."""
        record = {
            "version": RECORD_VERSION,
            "library_version": self.library_version,
            "root": self.root,
            "options": self.options,
            "metric": self.metric,
            "mode": self.mode,
            "used": [vars(entry) for entry in self.used],
            "variant": self.variant,
            "unscaled_weights": self.unscaled_weights,
            "skipped": [vars(entry) for entry in self.skipped],
            "notes": self.notes,
            "note_details": [vars(note) for note in self.notes],
            "output": self.output,
        }
        optional = {
            "copied": self.output and self.copied,
            "dropped": self.output and self.dropped,
            "trials": [vars(trial) for trial in self.trials],
            "locations": self.locations,
            "sha256": self.sha256,
            "fingerprint": self.fingerprint,
            "job_digest": self.job_digest,
        }
        redacted: dict[str, Any] = to_json_value(
            record | {key: value for key, value in optional.items() if value}
        )
        return redacted

    def to_json(self) -> str:
        """Return the record as JSON text."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> "Plan":
        """Read a record that this or an earlier release wrote.

        Args:
            record: The result of `to_dict`, or the parsed JSON of an `OUTPUT.avg.json` file.

        Returns:
            The plan. Its `root` is empty if the record is from 0.2.0 or earlier, which did not store it.

        Raises:
            FormatError: If `record` is not a record, or has a newer format version.
        """
        try:
            if record["version"] > RECORD_VERSION:
                raise FormatError(
                    f"The record has format version {record['version']}, but this release reads up to "
                    f"{RECORD_VERSION}. Upgrade averager.",
                    code="unsupported_version",
                )
            details = record.get("note_details") or [{}] * len(record["notes"])
            return cls(
                root=record.get("root", ""),
                metric=record["metric"],
                mode=record["mode"],
                used=[_parse_entry(UsedEntry, row) for row in record["used"]],
                skipped=[_parse_entry(SkippedEntry, {"kind": "", **row}) for row in record["skipped"]],
                notes=[_parse_note(*pair) for pair in zip(record["notes"], details, strict=True)],
                output=record["output"],
                trials=[_parse_entry(Trial, {"weights": [], **row}) for row in record.get("trials", [])],
                sha256=record.get("sha256"),
                fingerprint=record.get("fingerprint"),
                job_digest=record.get("job_digest"),
                copied=list(record.get("copied", [])),
                dropped=list(record.get("dropped", [])),
                options=dict(record.get("options", {})),
                variant=record.get("variant", "raw"),
                unscaled_weights=list(record.get("unscaled_weights", [])),
                locations=dict(record.get("locations", {})),
                library_version=record.get("library_version"),
            )
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(
                f"Not a valid record ({type(error).__name__}: {error}). Pass the parsed OUTPUT.avg.json.",
                code="invalid_record",
            ) from None


def _parse_entry[T](entry_type: type[T], row: Mapping[str, Any]) -> T:
    """Ignore the fields that a later release added."""
    return entry_type(**{name: row[name] for name in vars(entry_type)["__dataclass_fields__"]})


def _parse_note(text: str, details: Mapping[str, Any]) -> Note:
    note = Note(text, details.get("kind", ""), is_warning=details.get("is_warning", False))
    note.message = details.get("message", text)
    note.suggestions = [Suggestion("resolve it", **options) for options in details.get("suggestions", [])]
    return note


def to_json_value(value: Any) -> Any:
    """Return a copy of plain data with every string redacted, and None for each non-finite number."""
    if isinstance(value, float):
        return to_finite(value)
    if isinstance(value, str):
        return redact_text(str(value))
    if isinstance(value, Mapping):
        return {to_json_value(key): to_json_value(item) for key, item in value.items()}
    return [to_json_value(item) for item in value] if isinstance(value, list | tuple) else value


def format_full_name(path: str, key: str | None) -> str:
    """Append `key`, which is set if one file contains several checkpoints."""
    return f"{path}#{key}" if key else path


def to_finite(score: float | None) -> float | None:
    """Replace NaN and infinities, which JSON cannot represent, by None."""
    return score if score is not None and math.isfinite(score) else None


class Selector(Protocol):
    """A function for the `select` option: from checkpoints, oldest first, to those to average.

    Example:
        >>> import numpy as np
        >>> from averager import average
        >>> inputs = [{"w": np.float32([value])} for value in (1, 2, 5)]
        >>> average(inputs, select=lambda checkpoints: checkpoints[::2])["w"]
        array([3.], dtype=float32)
    """

    def __call__(self, checkpoints: Sequence[Checkpoint], /) -> Sequence[Checkpoint]: ...


def rank_scores(scores: Sequence[float | None], mode: Mode) -> list[int]:
    """Return the indices of the finite scores, best first. The later index wins a tie."""
    sign = 1 if mode == "max" else -1
    finite = [
        (sign * score, i) for i, score in enumerate(scores) if score is not None and math.isfinite(score)
    ]
    return [index for _, index in sorted(finite, reverse=True)]
