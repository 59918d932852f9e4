"""Checks that an output may be written, stages it, and publishes it together with its record."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from averager.errors import AveragerError, OutputError
from averager.formats import provenance, registry
from averager.options import Options
from averager.records import RECORD_SUFFIX, Plan
from averager.selection.result import Selection
from averager.storage import atomic, paths
from averager.storage.places import Place


@contextmanager
def stage_outputs(outputs: Sequence[str]) -> Iterator[list["StagedOutput"]]:
    """Create a workspace for each output. Those that are not published by the end are discarded."""
    targets = [os.path.realpath(output) for output in outputs]
    with atomic.create_workspaces(targets) as workspaces:
        yield list(map(StagedOutput, outputs, targets, map(_get_record_path, outputs), workspaces))


@dataclasses.dataclass(frozen=True)
class StagedOutput:
    """An output that is written to `path`, and becomes visible by `publish`."""

    output: str  # as the caller specified it
    target: str  # absolute, with symlinks resolved
    record_path: str
    workspace: str

    @property
    def path(self) -> str:
        return os.path.join(self.workspace, paths.get_name(self.output))

    def publish(self, plan: Plan, selection: Selection, options: Options) -> Plan:
        """Sync the output and rename it with its record. Returns `plan` with the output's hashes."""
        with atomic.translate_disk_errors(self.output), ExitStack() as stack:
            staged = Place.from_path(self.path)
            plan = dataclasses.replace(
                plan,
                sha256=_compute_sha256(staged) if options.get("sha256") else None,
                fingerprint=None if staged.is_folder else provenance.compute_fingerprint(staged.file),
            )
            staged_record = None
            if options.get("record", True):
                if staged.is_folder and not os.access(os.path.dirname(self.record_path), os.W_OK):
                    atomic.write_synced_text(os.path.join(self.path, RECORD_SUFFIX), plan.to_json())
                else:
                    staged_record = os.path.join(self._get_record_workspace(stack), ".record")
                    atomic.write_synced_text(staged_record, plan.to_json())
            if staged.is_folder:
                manifest = provenance.build_manifest(Place.from_path(self.path))
                atomic.write_synced_text(os.path.join(self.path, registry.MANIFEST_NAME), manifest)
            atomic.sync_tree(self.path)
            with atomic.lock_output(self.target, self.workspace):
                _check_target(self.output, self.target, selection, options)  # hours may have passed
                self._rename(staged_record, replace=bool(options.get("overwrite")))
            atomic.remove_workspace(self.workspace, self.target)  # frees the space of a replaced output
        return plan

    def _get_record_workspace(self, stack: ExitStack) -> str:
        """Beside a symlink or a mount point, the record is on another file system than the output."""
        if os.path.samefile(os.path.dirname(self.record_path), os.path.dirname(self.workspace)):
            return self.workspace
        return stack.enter_context(atomic.create_workspace(self.record_path))

    def _rename(self, staged_record: str | None, *, replace: bool) -> None:
        """Rename in such an order that a kill never leaves an output with the record of another.

        A new output gets its record first, so that a rerun recognises it. A replacement gets it last.
        """
        atomic.inherit_permissions(self.path, self.target)
        if staged_record:
            atomic.inherit_permissions(staged_record, self.record_path)
        for stale_path in filter(os.path.isfile, (self.record_path, self.target + RECORD_SUFFIX)):
            os.remove(stale_path)
        with ExitStack() as rollback:
            if staged_record and not os.path.lexists(self.target):
                atomic.publish_path(staged_record, self.record_path)
                rollback.callback(os.remove, self.record_path)
                staged_record = None
            atomic.publish_path(self.path, self.target, replace=replace)
            rollback.pop_all()
        if staged_record:
            atomic.publish_path(staged_record, self.record_path)


def _get_record_path(output: str) -> str:
    return paths.make_absolute(output) + RECORD_SUFFIX


def _compute_sha256(output: Place) -> str | dict[str, str]:
    import hashlib

    if output.is_folder:
        return {name: str(_compute_sha256(entry)) for name, entry in provenance.iter_files(output)}
    with open(output.path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def check_output(output: str, selection: Selection, options: Options) -> None:
    """Raise `OutputError` unless `output`, or the target of that symlink, may be created or replaced."""
    _check_target(output, os.path.realpath(output), selection, options)


def _check_target(output: str, target: str, selection: Selection, options: Options) -> None:
    if os.path.isdir(record_path := _get_record_path(output)):
        label = paths.format_path(record_path)
        raise OutputError(
            f"Cannot write the record: {label} is a directory. Move it, or choose another `output`.",
            code="record_is_directory",
            path=label,
        )
    if not os.path.lexists(target):
        return
    with atomic.translate_disk_errors(output):
        existing = Place(target)
        if os.path.isdir(target):
            names = atomic.list_contents(target)
            existing = Place(target, {name: os.path.isdir(os.path.join(target, name)) for name in names})
    if conflict := _find_conflict(existing, selection, options):
        label, (code, reason) = paths.format_path(output), conflict
        raise OutputError(
            f"Cannot replace {label}: {reason}. Choose another `output`.", code=code, path=label
        )
    if not options.get("overwrite") and (existing.names or not existing.is_folder):
        raise atomic.create_exists_error(output)


def _find_conflict(existing: Place, selection: Selection, options: Options) -> tuple[str, str] | None:
    """Return the error code and the reason if even `overwrite` must not replace `existing`."""
    if not existing.is_folder and not os.path.isfile(existing.path):
        return "output_not_regular_file", "it is not a regular file"
    inputs = (member.input.place for member in selection.timeline)
    input_paths = [each.path for each in inputs if each and not paths.is_url(each.path)]
    if like := options.get("like"):
        input_paths.append(str(like))
    for input_path in input_paths:
        if _is_inside(input_path, existing.path) or _is_same_file(input_path, existing.path):
            return "output_is_input", f"that would delete the checkpoint {paths.format_path(input_path)}"
    if existing.is_folder:
        if not provenance.is_unmodified_output(existing):
            return "output_not_owned", "the directory contains files that averager did not write"
    elif _belongs_to_run(existing.path, input_paths, selection) and not _is_replaceable(existing):
        return "output_not_owned", "the file belongs to the run, and averager did not write it"
    return None


def _is_inside(path: str, directory: str) -> bool:
    return (os.path.realpath(path) + os.sep).startswith(os.path.join(os.path.realpath(directory), ""))


def _is_same_file(path: str, other_path: str) -> bool:
    with suppress(OSError):
        return os.path.samefile(path, other_path)
    return False


def _belongs_to_run(path: str, input_paths: Sequence[str], selection: Selection) -> bool:
    """Outside a run directory, a file belongs to the run if only its numbers differ from an input's."""
    if selection.root and selection.protects_root and _is_inside(path, selection.root):
        return True
    skipped_paths = [os.path.join(selection.root, entry.path) for entry in selection.skipped]
    template = _mask_numbers(path)
    run_templates = map(_mask_numbers, [*input_paths, *skipped_paths])
    return any(template == each or template.startswith(each + os.sep) for each in run_templates)


def _mask_numbers(path: str) -> str:
    return re.sub(r"\d+", "#", os.path.realpath(path))


def _is_replaceable(file: Place) -> bool:
    """Accept an earlier average or a placeholder. A numbered file may be a checkpoint in progress."""
    if provenance.has_valid_provenance(file):
        return True
    try:
        if registry.detect_format(file):
            return registry.load_document(file).is_average
    except AveragerError:
        return False
    return registry.may_contain_weights(file.name) and not re.search(r"\d", file.name)
