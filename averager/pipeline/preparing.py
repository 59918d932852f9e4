"""Plans an output's tensors and layout from the selected checkpoints. It computes no average."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from averager.engine.draft import Draft
from averager.errors import OptionError, Suggestion, format_name_list
from averager.formats import registry
from averager.formats.adapters import Adapter
from averager.formats.protocol import Document, Format
from averager.lora import AdapterAverager, AdapterOptions
from averager.options import Options, extract_options
from averager.records import Note
from averager.selection.result import Selection
from averager.state_dicts import validation
from averager.state_dicts.alignment import Aligner, Container
from averager.state_dicts.builder import (
    OutputLayout,
    OutputReader,
    OutputTree,
    build_output_tree,
    is_required,
)
from averager.state_dicts.classification import remove_stale_metadata
from averager.state_dicts.extraction import Conventions, find_state_dicts
from averager.state_dicts.model_config import require_same_settings
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.state_dicts.similarity import SimilarityCheck
from averager.state_dicts.tensor_planner import TensorOptions, TensorPlanner
from averager.storage import paths
from averager.storage.files import File
from averager.storage.places import Place
from averager.tensors.tree import KeyPath, format_key_path


class PreparedOutput(NamedTuple):
    files: list[File]  # of the inputs and the template
    output_tree: OutputTree
    reader: OutputReader
    format: Format | None
    draft: Draft | None  # None for a result in memory
    adapters: Sequence[Adapter]  # with the ranks, scales and configs of the output
    notes: list[Note]
    max_threads: int | None  # if more would exceed the memory limit


def prepare_output(
    selection: Selection,
    options: Options,
    output: str | None,
    *,
    in_memory: bool,
    for_live_model: bool = False,
) -> PreparedOutput:
    """Plan one output. Without `output` or `in_memory`, it is planned in the inputs' format."""
    inputs = [member.input for member in selection.used]
    newest, labels = inputs[-1], [checkpoint.label for checkpoint in inputs]
    ignore = options.get("ignore_config") or ()
    template = _open_template(options, newest)
    base = template or newest  # whose container, headers and sidecar files the output has
    output_format = None if in_memory else _resolve_format(base, options, output)
    layout = _create_layout(base, output_format, options, is_template=template is not None)
    validation.require_separate_memory(inputs)
    require_same_settings([checkpoint.settings for checkpoint in inputs], labels, ignore)

    keeps_headers = template is None and _find_header(base, base.document, output_format) is not None
    adapter_options = AdapterOptions(
        rank=options.get("rank"),
        keeps_headers=keeps_headers,
        keeps_sidecars=keeps_headers and layout.keep != "weights",
        allow_nonfinite=bool(options.get("allow_nonfinite")),
        for_live_model=for_live_model,
        ignore_config=ignore,
    )
    adapters = AdapterAverager(inputs, selection.weights, adapter_options)
    tensor_options = extract_options(options, TensorOptions)
    planner = TensorPlanner(
        selection.weights, tensor_options, inputs, adapters, is_one_run=_is_one_run(selection)
    )
    aligner = Aligner(inputs, planner, keep_constants=for_live_model and in_memory)
    output_tree = build_output_tree(aligner, layout)
    validation.require_updated_ema(inputs)
    adapters.validate_rank_option()
    if template:
        _require_template_settings(newest, template, output_tree.key, ignore)
        adapters.validate_template(template)

    conventions = Conventions() if layout.keep == "weights" else base.conventions
    is_key_requested = template is None and newest.state_dicts.requested is not None
    reader = OutputReader(output_tree.key, is_key_requested, newest.ema, conventions, aligner.data_paths)
    draft, notes = None, list[Note]()
    if output_format is not None:
        document = _remove_stale_headers(base.document)
        if document.tree is None:
            document.tree = (layout.template or aligner.newest).tree
        tree, document = adapters.update_metadata(output_tree.tree, document)
        draft = output_format.draft(tree, _find_header(base, document, output_format), mark=True)
        draft.loader = draft.loader if conventions.loader is None else conventions.loader
        dropped = list(dict.fromkeys([*output_tree.dropped, *draft.dropped]))
        copied = [path for path in output_tree.copied if path not in draft.dropped]
        output_tree = output_tree._replace(tree=tree, copied=copied, dropped=dropped)
        notes += _create_list_notes("dropped", "dropped", dropped, 40)
        notes += _create_list_notes(
            "foreign", "kept foreign classes, which loading will import", sorted(draft.foreign), 40
        )
    notes += [*_iter_copy_notes(aligner, planner, layout, output_tree), *adapters.notes]
    warnings = [
        *_iter_warnings(aligner, planner, output_format),
        *_check_initialization(selection, adapters.factor_names),
    ]
    notes += [Note(text, "caution", is_warning=True) for text in warnings]
    files = list(dict.fromkeys(file for each in (*inputs, base) for file in each.document.files))
    return PreparedOutput(
        files, output_tree, reader, output_format, draft, adapters.outputs, notes, adapters.max_threads
    )


def _is_one_run(selection: Selection) -> bool:
    """Return whether the inputs are saves at different steps or epochs, in one directory."""
    checkpoints = [member.metadata for member in selection.used]
    times = {(checkpoint.step, checkpoint.epoch) for checkpoint in checkpoints} - {(None, None)}
    directories = {posixpath.dirname(checkpoint.path.rstrip("/")) for checkpoint in checkpoints}
    return len(times) == len(checkpoints) and len(directories) == 1


def _open_template(options: Options, newest: OpenCheckpoint) -> OpenCheckpoint | None:
    """Open `like`. If it has the inputs' format and keys, their trainer's conventions apply to it too."""
    if (path := options.get("like")) is None:
        return None
    place = Place.from_path(str(path))
    document = registry.load_document(place, cast(Format | None, options.get("backend")))
    state_dicts = find_state_dicts(document.tree, place.label)
    has_same_keys = state_dicts.by_key.keys() == newest.state_dicts.by_key.keys()
    conventions = (
        newest.conventions if has_same_keys and document.format is newest.document.format else Conventions()
    )
    state_dicts.apply_conventions(conventions)
    return OpenCheckpoint(place.label, place, document, state_dicts, conventions, ema=False)


def _resolve_format(base: OpenCheckpoint, options: Options, output: str | None) -> Format | None:
    preferred, base_format = cast(Format | None, options.get("backend")), base.document.format
    if output is None:
        return base_format

    def measure_suffix(candidate: Format | None) -> int:
        name, suffixes = paths.get_name(output).lower(), candidate.suffixes if candidate else ()
        return max((len(suffix) for suffix in suffixes if name.endswith(suffix)), default=0)

    # Formats may share a suffix, but a longer one, as .weights.h5 is beside .h5, names the other format.
    if not preferred and measure_suffix(base_format) >= max(
        1, measure_suffix(registry.find_format_by_suffix(output))
    ):
        return base_format
    input_name = base.place.name if base.place else ""
    if output_format := registry.resolve_output_format(output, preferred, base_format, input_name):
        return output_format
    raise OptionError(
        f"The suffix of the output {paths.format_path(output)} names no format.",
        code="unsupported_suffix",
        suggestions=[Suggestion("write safetensors", output=f"{output}.safetensors")],
        path=output,
    )


def _create_layout(
    base: OpenCheckpoint, output_format: Format | None, options: Options, *, is_template: bool
) -> OutputLayout:
    keep = options.get("keep") or "config"
    has_base_format = output_format is not None and output_format is base.document.format
    if is_template and keep == "weights":
        raise OptionError(
            f"`like` gives the output the container of {base.label}, which `keep` would remove.",
            code="conflicting_options",
            suggestions=[Suggestion("write that container", keep=None)],
            option="keep",
        )
    if is_template and output_format is not None and not has_base_format:
        raise OptionError(
            f"`like` gives the output the format of {base.label}, but the suffix of `output` names "
            f"{output_format.name}. Give it the template's suffix, or none for a directory.",
            code="conflicting_options",
            option="output",
        )
    has_container = is_template or (has_base_format and base.key is None)
    return OutputLayout(
        template=Container(base) if is_template else None,
        keep=keep if has_container else "weights",
        is_file=output_format is not None,
        has_input_format=has_base_format,
        is_variant_selected="ema" in options,
        use_template_dtypes="dtype" not in options,
        required=[*base.conventions.required, *base.document.required],
    )


def _find_header(base: OpenCheckpoint, document: Document, output_format: Format | None) -> Document | None:
    """Return `document` or its part with the weights, whichever has the output's format."""
    primary = base.state_dicts.primary
    candidates = [document, document.parts.get(primary[0]) if primary else None]
    return next(
        (each for each in candidates if each and output_format and each.format is output_format), None
    )


def _remove_stale_headers(document: Document) -> Document:
    parts = {path: _remove_stale_headers(part) for path, part in document.parts.items()}
    return replace(document, facts=remove_stale_metadata(document.facts), parts=parts)


def _require_template_settings(
    newest: OpenCheckpoint, template: OpenCheckpoint, target: KeyPath | None, ignore: Sequence[str]
) -> None:
    """The output has the template's settings. Those in a component's subdirectory are compared too."""
    source_directory, target_directory = (
        "".join(format_key_path(key[:1]).rpartition("/")[:2]) if key else ""
        for key in (newest.state_dicts.primary, target)
    )
    settings = {
        target_directory + name.removeprefix(source_directory): value
        for name, value in newest.document.settings.items()
        if name.startswith(source_directory)
    }
    require_same_settings(
        [{**newest.settings, **settings}, template.settings], [newest.label, template.label], ignore
    )


def _create_list_notes(kind: str, text: str, names: Sequence[str], limit: int = 5) -> list[Note]:
    return [Note(f"{text}: {format_name_list(names, limit)}", kind)] if names else []


def _iter_copy_notes(
    aligner: Aligner, planner: TensorPlanner, layout: OutputLayout, output_tree: OutputTree
) -> Iterator[Note]:
    yield from _create_list_notes(
        "copied", "state buffers copied from the newest input", list(planner.state_buffers)
    )
    if layout.template:
        text = f"copied from the template {layout.template.checkpoint.label}"
        yield from _create_list_notes("template", text, output_tree.from_template, 40)
    elif layout.keep == "config":
        keys = (key for key in aligner.newest.other_nodes if is_required(key, layout.required))
        names = [format_key_path(key) for key in keys if aligner.newest.is_training_state(key)]
        yield from _create_list_notes(
            "copied", "training state that the loader needs, from the newest input", names
        )


def describe_differing_integers(names: Sequence[str]) -> list[Note]:
    return _create_list_notes("copied", "integer tensors that differ come from the newest input", names)


def _iter_warnings(aligner: Aligner, planner: TensorPlanner, output_format: Format | None) -> Iterator[str]:
    document = aligner.newest.checkpoint.document
    yield from document.notes
    source, target = (each.framework if each else "" for each in (document.format, output_format))
    if source and target and source != target:
        yield (
            f"conversion keeps names and shapes, but {source} and {target} may name tensors "
            "differently, and store linear layers transposed"
        )
    yield from (f"`exclude` {glob!r} matches no tensor" for glob in planner.unused_globs)
    if aligner.unaligned:
        names = format_name_list(list(map(repr, aligner.unaligned)), 5)
        yield f"the data under {names} differs in shape or presence between inputs, and is not averaged"


def _check_initialization(selection: Selection, factor_names: set[str]) -> list[str]:
    """Unrelated weights are an error, or a warning in an explicit list. LoRA factors may have any seed."""
    used = selection.used
    similarity = SimilarityCheck([member.input for member in used], factor_names)
    if not (dissimilar := similarity.find_dissimilar_inputs()):
        return []
    if not selection.is_explicit_list:
        similarity.require_same_initialization([member.input for member in selection.unselected])
    names = [f"{used[index].name} (cosine {cosine:.2f})" for index, cosine in dissimilar.items()]
    return [
        f"{format_name_list(names, 3)} may be unrelated to {used[-1].name}: weights from another "
        "initialisation do not average well, so evaluate the result before you use it"
    ]
