"""Turns the state of a running average into an `Average`, in memory or in a file."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from averager.api import Average, execute_job, resolve_job
from averager.errors import MismatchError, OptionError
from averager.formats import registry
from averager.formats.protocol import Document
from averager.options import OutputOptions, Path, validate_options
from averager.records import Plan, UsedEntry
from averager.state_dicts.builder import FlatStateDict
from averager.storage import paths
from averager.storage.places import Place
from averager.training import loading, model_state
from averager.training.accumulator import Accumulator, AveragedState
from averager.training.lora_error import LoraErrorEstimator
from averager.training.operations import run_on_ranks


@dataclass(frozen=True)
class AverageReader:
    """Reads the average of one decay."""

    accumulator: Accumulator
    lora_estimator: LoraErrorEstimator
    index: int
    model: Any  # the one that was averaged, if it still exists

    def create_result(self, output: Path | None, options: Mapping[str, Any]) -> Average:
        """If the average is sharded and has an `output`, only the first rank writes."""
        options = validate_options(options)
        if unknown := options.keys() - OutputOptions.__annotations__.keys():
            message = f"A running average has no checkpoints to select, so `{min(unknown)}` does not apply."
            raise OptionError(message, code="invalid_option", option=min(unknown))
        sharding = None if output is None else self.accumulator.sharding
        is_writer = sharding is None or sharding.is_first_rank
        state = self.accumulator.compute_average(
            self.index, is_rounded="dtype" not in options, is_needed=is_writer
        )
        if sharding is None:
            return self._convert_state(state, output, options)
        result = run_on_ranks(
            sharding, lambda: self._convert_state(state, output, options) if is_writer else None
        )
        summary = (
            None if result is None else (replace(result.plan, request=None), result.output, result.loader)
        )
        shared: Any = sharding.gather_objects(summary)[0]
        if result is not None:
            return result
        plan, path, loader = shared
        absolute_path = paths.make_absolute(path)
        return Average(plan, path, lambda: _open_output(absolute_path), loader)

    def _convert_state(
        self, state: AveragedState, output: Path | None, options: Mapping[str, Any]
    ) -> Average:
        notes = self.lora_estimator.create_notes(self.index, state.state_dict.tensors)

        def amend_plan(plan: Plan) -> Plan:
            """To the pipeline the average is a single input, whose adapter has no error."""
            other_notes = [note for note in plan.notes if note.kind != "adapter"]
            copied = [name for name in state.copied_names if name not in plan.dropped]
            return replace(plan, notes=other_notes + notes, copied=list(dict.fromkeys(plan.copied + copied)))

        def convert_weights(weights: Mapping[str, Any]) -> Average:
            return execute_job(replace(resolve_job([weights], output, options), amend_plan=amend_plan))

        used = UsedEntry("the running average", None, None, None, None, 1.0)
        result = model_state.create_average(state.state_dict, used)
        result.plan = amend_plan(result.plan)
        if output is None and not options:
            return result
        helpers = registry.find_framework_helpers(type(self.model))
        if helpers and "like" in options:
            state_dict = loading.to_native_state_dict(result, helpers, share=True)
            if saved := helpers.convert_to_saved_layout(self.model, state_dict):
                with suppress(MismatchError):  # `like` may have the names in memory instead
                    return convert_weights(saved)
        return convert_weights(result)


def _open_output(path: str) -> tuple[Document, FlatStateDict]:
    document = registry.load_document(Place.from_path(path))
    state = model_state.flatten_tree(document.tree, path)
    return document, FlatStateDict(state.tensors, state.extras, state.auxiliary_tensor_names)
