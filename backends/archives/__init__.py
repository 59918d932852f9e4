"""Checkpoints that are a directory in a zip or a tar: of Keras, NeMo, Stable-Baselines3 or any other."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from averager.engine.draft import Draft, Segment
from averager.errors import FormatError, OutputError, Suggestion, UnknownFormatError, format_name_list
from averager.formats import registry
from averager.formats.configs import Config
from averager.formats.protocol import Document, Format
from averager.storage.files import Region
from averager.storage.places import Place
from averager.storage.text import read_json
from averager.tensors.tree import TreeWalker

from .. import zips
from ..directories import model_directory
from ..errors import create_template_error, translate_parse_errors
from . import tars
from .members import ArchiveMember, MemberIndex, UnpackLimit, open_archive

_AVERAGE_MARKER = b"an average, by averager"  # the last bytes of an archive
# What Stable-Baselines3 builds the policy from. The rest of `data` is training state.
_AGENT_POLICY_KEYS = ("policy_kwargs", "observation_space", "action_space", "use_sde")
_AGENT_HARMLESS_KEYS = (":serialized:", "_np_random")


class _Framework(NamedTuple):
    members: tuple[str, ...] = ()  # that identify its archives, and that its loader needs
    loader: str = ""
    add_metadata: Callable[[Document, Place], None] | None = None


def _add_agent_metadata(document: Document, root: Place) -> None:
    """Stable-Baselines3 stores the attributes of an agent as JSON in the member `data`."""
    data = root / "data"
    fields = read_json(data.file)
    facts = {key: fields.get(key) for key in ("start_time", "_num_timesteps_at_start")}
    facts["step"] = fields.get("num_timesteps")
    document.facts = {fact: value for fact, value in facts.items() if isinstance(value, int | float)}
    policy = {key: _remove_process_state(fields[key]) for key in _AGENT_POLICY_KEYS if key in fields}
    document.settings = {**document.settings, "data": Config(policy, data.label)}
    document.required = (*document.required, "*.pth")  # `load` fails without the optimizers


def _remove_process_state(node: Any) -> Any:
    """Remove pickles, random generators and memory addresses. Beside each pickle is its `repr`."""
    if isinstance(node, dict):
        return {key: _remove_process_state(node[key]) for key in node if key not in _AGENT_HARMLESS_KEYS}
    return re.sub(r" at 0x\w+", "", node) if isinstance(node, str) else node


_FRAMEWORKS = (
    _Framework(("config.json", "model.weights.h5"), "keras.saving.load_model({path})"),
    _Framework(("model_config.yaml",), "nemo.core.ModelPT.restore_from({path})"),
    _Framework(("data", "policy.pth"), "type(model).load({path})", _add_agent_metadata),
)


class _Container(NamedTuple):
    matches: Callable[[Place], bool]
    read_index: Callable[[Place, UnpackLimit], MemberIndex]
    build_archive: Callable[[Mapping[str, Sequence[Segment]], str, bytes], list[Segment]]


class _Details(NamedTuple):
    directory_format: Format
    directory_details: Any
    prefix: str  # the directories that every member is in
    framework: _Framework


class ArchiveFormat(Format):
    """Delegates the contents to the format of the directory inside."""

    def __init__(
        self, name: str, container: _Container, framework: str = "", *, needs_suffix: bool = False
    ) -> None:
        self.name, self._container, self.framework = name, container, framework
        self.suffixes, self.needs_suffix = registry.SUFFIXES[name], needs_suffix

    def recognise(self, place: Place) -> bool:
        """A framework's archive is identified by its suffix, as its loader does."""
        has_suffix = place.name.lower().endswith(tuple(self.suffixes))
        return (has_suffix or not self.framework) and self._container.matches(place)

    def load(self, place: Place) -> Document:
        with translate_parse_errors(place.label, self.name):
            root, invalid_names, macos_names = open_archive(place, self._container.read_index)
            root, prefix = _skip_enclosing_directories(root)
            matches = (entry for entry in _FRAMEWORKS if root.names.keys() >= set(entry.members))
            framework = next(matches, _Framework())
            directory_format = model_directory.FORMAT if framework.members else _detect_directory_format(root)
            if invalid_names:
                raise FormatError(
                    f"The member {invalid_names[0]!r} of {place.label} is a link, a duplicate, or outside "
                    "the archive's directory. Pack regular files with relative names.",
                    code="invalid_member",
                    path=place.label,
                    member=invalid_names[0],
                )
            document = directory_format.load(root)
            if not TreeWalker(place.label).contains_tensors(document.tree):
                raise _create_unknown_format_error(root)
            if framework.add_metadata:
                framework.add_metadata(document, root)
        file, marker_size = place.file, len(_AVERAGE_MARKER)
        return dataclasses.replace(
            document,
            format=self,
            files=[file, *document.files],
            details=_Details(directory_format, document.details, prefix, framework),
            is_average=file.read(file.size - marker_size, marker_size) == _AVERAGE_MARKER,
            omitted=[*document.omitted, *macos_names],
        )

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        if like is None:
            raise create_template_error(f"A {self.name} archive contains a whole checkpoint directory")
        directory_format, directory_details, prefix, framework = like.details
        directory = dataclasses.replace(like, format=directory_format, details=directory_details)
        draft: Draft = directory_format.draft(tree, directory)
        if missing := [name for name in framework.members if name not in draft.files]:
            raise OutputError(
                f"A {self.name} archive needs {format_name_list(missing, 3)}, which `keep` drops.",
                code="missing_member",
                suggestions=[Suggestion("write a whole archive", keep=None)],
                missing=missing,
            )
        if path := next(iter(draft.writers), None):
            raise OutputError(
                f"The backend of {path} cannot write into an archive. Unpack the inputs.",
                code="unwritable_member",
                path=path,
            )
        segments = self._container.build_archive(draft.files, prefix, _AVERAGE_MARKER if mark else b"")
        return dataclasses.replace(draft, files={"": segments}, loader=framework.loader)


def _is_zip(file: Place) -> bool:
    if not file.head.startswith(zips.MAGIC):
        return False
    with translate_parse_errors(file.label, "zip"):
        names = zips.ZipReader(Region.from_file(file.file)).get_member_sizes()
    return not any(name.partition("/")[2] == "data.pkl" for name in names)  # as torch.save writes


def _read_zip_index(archive: Place, limit: UnpackLimit) -> MemberIndex:
    reader = zips.ZipReader(Region.from_file(archive.file))
    sizes = {name: size for name, size in reader.get_member_sizes().items() if not name.endswith("/")}
    return MemberIndex(sizes, reader.get_member)


def _skip_enclosing_directories(root: ArchiveMember) -> tuple[ArchiveMember, str]:
    prefix = ""
    while list(root.names.values()) == [True]:
        (name,) = root.names
        root, prefix = root / name, f"{prefix}{name}/"
    return root, prefix


def _detect_directory_format(root: Place) -> Format:
    format = registry.detect_format(root)
    if format is None and sum(map(registry.may_contain_weights, root.names)) != 1:
        raise _create_unknown_format_error(root)
    return format or model_directory.FORMAT


def _create_unknown_format_error(root: Place) -> UnknownFormatError:
    return UnknownFormatError(
        f"The archive {root.label} does not contain exactly one checkpoint. Unpack it, or check the path.",
        code="unknown_format",
        path=root.label,
    )


_ZIP = _Container(_is_zip, _read_zip_index, zips.build_archive)
_TAR = _Container(tars.is_tar, tars.read_index, tars.build_archive)
KERAS, ZIP = ArchiveFormat("keras", _ZIP, "Keras", needs_suffix=True), ArchiveFormat("zip", _ZIP)
NEMO, TAR = ArchiveFormat("nemo", _TAR, "torch"), ArchiveFormat("tar", _TAR)
