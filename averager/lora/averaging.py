"""Plans the adapter tensors of each state dict, and collects the metadata that the output needs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from averager.engine.arithmetic import ScaledWeights
from averager.errors import OptionError, Suggestion
from averager.formats.adapters import Adapter, MetadataUpdate
from averager.formats.protocol import Document
from averager.lora import inputs
from averager.lora.merging import AdapterMerger, AdapterOptions
from averager.records import Note
from averager.state_dicts.names import Tensors, strip_wrapper_prefixes
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.state_dicts.tensor_planner import DtypeResolver
from averager.tensors.lazy import Tensor
from averager.tensors.tree import replace_nodes


class AdapterAverager:
    """The `GroupPlanner` for adapters.

    Attributes:
        notes: One note for each adapter, with its error.
        outputs: The averaged adapters, with the tensor names, ranks and scales of the output.
        max_threads: The limit on threads, if new factors are computed.
    """

    def __init__(
        self, checkpoints: Sequence[OpenCheckpoint], weights: Sequence[float], options: AdapterOptions
    ) -> None:
        self._checkpoints, self._weights, self._options = checkpoints, weights, options
        self.notes: list[Note] = []
        self.outputs: list[Adapter] = []
        self.max_threads: int | None = None
        self._reader = inputs.AdapterReader()
        self._headers: dict[str, Mapping[str, Any]] = {}  # by file in the checkpoint, or ""
        self._sidecars: dict[str, Mapping[str, Any] | None] = {}  # None for a config that stays unchanged

    @property
    def factor_names(self) -> set[str]:
        return {
            name
            for adapter in self.outputs
            for module in adapter.modules
            for name in (module.up, module.down)
        }

    def __call__(
        self,
        state_dicts: Sequence[Tensors],
        prefix: str,
        copied: Collection[str],
        resolve_dtype: DtypeResolver,
    ) -> dict[str, Tensor]:
        """Return the output tensors that are not an elementwise mean of the aligned `state_dicts`."""
        newest = self._checkpoints[-1]
        if not inputs.may_contain_adapter(newest, state_dicts[-1]):
            return {}
        tensors: dict[str, Tensor] = {}
        for file, names in inputs.group_by_file(newest, state_dicts[-1]).items():
            parts = [{name: state[name] for name in names if name in state} for state in state_dicts]
            tensors |= self._plan_file(parts, file, prefix, copied, resolve_dtype)
        return tensors

    def _plan_file(
        self,
        state_dicts: Sequence[Tensors],
        file: str,
        prefix: str,
        copied: Collection[str],
        resolve_dtype: DtypeResolver,
    ) -> dict[str, Tensor]:
        options, labels = self._options, [checkpoint.label for checkpoint in self._checkpoints]
        adapters = []
        for checkpoint, tensors in zip(self._checkpoints, state_dicts, strict=True):
            own_file = next(iter(inputs.group_by_file(checkpoint, tensors)), "")
            adapters.append(self._reader.read_adapter(checkpoint, tensors, own_file))
        inputs.require_same_configs(adapters, labels, options.ignore_config)

        newest, weights = adapters[-1], ScaledWeights(self._weights)
        # A config next to a single file is not part of the output.
        keeps_metadata = (
            (options.keeps_sidecars and bool(file)) if newest.sidecar_name else options.keeps_headers
        )
        stores_rank = keeps_metadata and newest.create_metadata is not None
        coefficients = list(map(float, weights.values / weights.total))
        is_remote = any(checkpoint.is_remote for checkpoint in self._checkpoints)
        merger = AdapterMerger(
            adapters, state_dicts, labels, coefficients, options, stores_rank, is_remote, resolve_dtype
        )
        result = merger.merge_adapters(copied)

        self.notes += result.notes
        if any(module.up in result.tensors for module in result.modules):
            self.max_threads = 1  # each thread would need its own matrices, and LAPACK is multithreaded
        if stores_rank and result.modules:
            self._record_metadata(result.metadata, newest, file)
        if result.modules or newest.configs or newest.groups:
            modules = [m._replace(up=prefix + m.up, down=prefix + m.down) for m in result.modules]
            self.outputs.append(
                newest._replace(modules=modules, prefix=prefix, ignore_config=options.ignore_config)
            )
        return result.tensors

    def _record_metadata(self, metadata: MetadataUpdate | None, adapter: Adapter, file: str) -> None:
        if metadata:
            self._headers[file] = metadata.header
        if adapter.sidecar_name:
            path = f"{adapter.directory}/{adapter.sidecar_name}".lstrip("/")
            config = metadata.sidecar if metadata else None
            if self._sidecars.setdefault(path, config) != config:
                label = self._checkpoints[-1].label
                raise OptionError(
                    f"{label}: {path} describes several state dicts whose averages need different ranks.",
                    code="conflicting_ranks",
                    suggestions=[Suggestion("give all of them one rank", rank="exact")],
                    path=label,
                )

    def update_metadata(self, tree: Any, document: Document) -> tuple[Any, Document]:
        """Return the output tree, and the document that supplies its headers, with the new ranks."""

        def update_header(part: Document, file: str) -> Document:
            return replace(part, facts={**part.facts, **self._headers.get(file, {})})

        parts = {file: update_header(part, file) for file, part in document.parts.items()}
        tree = replace_nodes(tree, {(path,): config for path, config in self._sidecars.items() if config})
        return tree, replace(update_header(document, ""), parts=parts)

    def validate_template(self, template: OpenCheckpoint) -> None:
        """Check that the averaged tensors mean the same under the config of the `like` checkpoint."""
        targets = list(self._reader.read_adapters(template)) if self.outputs else []
        for average in self.outputs:
            names = {strip_wrapper_prefixes(module.up) for module in average.modules}
            matching = [
                target
                for target in targets
                if target.directory == average.directory
                or any(strip_wrapper_prefixes(module.up) in names for module in target.modules)
            ]
            for target in targets if len(targets) == 1 else matching:
                inputs.require_compatible_target(average, target, template.label)

    def validate_rank_option(self) -> None:
        if self._options.rank is not None and not self.factor_names:
            label = self._checkpoints[-1].label
            raise OptionError(
                f"`rank` requires plain LoRA factors, but {label} contains none.",
                code="rank_without_lora",
                suggestions=[Suggestion("average the tensors elementwise", rank=None)],
                option="rank",
                path=label,
            )
