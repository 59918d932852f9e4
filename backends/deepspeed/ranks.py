"""Opens the files of a DeepSpeed tag directory by rank, and rejects those that cannot be joined."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from averager.errors import FormatError
from averager.storage import paths
from averager.storage.files import File, Region
from averager.storage.places import Place
from averager.storage.threads import map_in_threads
from averager.tensors.lazy import Tensor
from averager.tensors.tree import get_children, to_builtin_value

from ..errors import create_missing_rank_error
from ..torch import reader

type State = Mapping[str, Any]

STATE_FILE = re.compile(r"(.*_)?mp_rank_\d+_(model|optim)_states\.pt|layer_\d+-(model_\d+-)?model_states\.pt")
_RANK_FILE = re.compile(r"(?:bf16_)?(?:zero_pp_rank_(\d+)_?)?mp_rank_0+_(model|optim)_states\.pt")
_MODEL_PARALLEL_FILES = {
    "expert": re.compile(r".*(expert|expp_rank)_\d+_.*"),
    "pipeline": re.compile(r"layer_\d+-.*"),
    "tensor or pipeline": re.compile(r".*mp_rank_0*[1-9].*"),
}
_MAX_COMPARED_MODEL_FILES = 8


def contains_state_files(directory: Place) -> bool:
    return any(map(STATE_FILE.fullmatch, directory.names))


def get_fields(node: Any) -> Mapping[Any, Any]:
    return get_children(node) or {}


class RankFiles:
    """The files of one tag directory. Of each rank's state, only what is needed stays in memory.

    Attributes:
        files: The files that were opened.
        model_state: The contents of rank 0's model file.
    """

    def __init__(self, directory: Place) -> None:
        self.label, self._directory = directory.label, directory
        self.files: list[File] = []
        self._names: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
        names = list(filter(STATE_FILE.fullmatch, directory.names))
        for parallelism, pattern in _MODEL_PARALLEL_FILES.items():
            if name := next(filter(pattern.fullmatch, names), None):
                raise self._create_parallelism_error(parallelism, name)
        for name in names:
            if match := _RANK_FILE.fullmatch(name):
                if self._names[match[2]].setdefault(int(match[1] or 0), name) != name:
                    raise self._create_mixed_files_error(f"{name} duplicates another file of its rank")
        (self.model_state,) = self._map_ranks("model", range(1), lambda state: state)
        self._require_data_parallel()

    @property
    def has_optimizer_files(self) -> bool:
        return bool(self._names["optim"])

    @property
    def is_stage_3(self) -> bool:
        return self._names["model"][0].startswith("zero_pp_rank")

    def read_partitions(self) -> tuple[list[Sequence[Tensor]], State]:
        """Return each rank's float32 vector for each parameter group, and rank 0's optimizer state."""
        (first,) = self._map_ranks("optim", range(1), lambda state: get_fields(state["optimizer_state_dict"]))
        if first.get("ds_zero_partition_groups"):
            raise self._create_parallelism_error("expert", "ds_zero_partition_groups")
        counts = to_builtin_value(first["partition_count"])
        rank_count = max(counts) if isinstance(counts, list) else counts
        if extra_names := [name for rank, name in self._names["optim"].items() if rank >= rank_count]:
            raise self._create_mixed_files_error(f"{extra_names[0]} is beyond its {rank_count} ranks")
        progress = _read_progress(first)
        partition_key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"

        def get_partitions(state: State) -> tuple[Sequence[Tensor], State]:
            optimizer = get_fields(state["optimizer_state_dict"])
            return optimizer[partition_key], _read_progress(optimizer)

        others = self._map_ranks("optim", range(1, rank_count), get_partitions)
        self._require_same_progress([progress, *(rank_progress for _, rank_progress in others)])
        self._require_current_model_files(first, rank_count, has_step="step" in progress)
        return [first[partition_key], *(partitions for partitions, _ in others)], first

    def map_model_states[T](self, rank_count: int, extract: Callable[[State], T]) -> list[T]:
        """Return `extract` of each rank's model file, after checking that all are from one step."""

        def extract_with_step(state: State) -> tuple[T, State]:
            return extract(state), {"global_steps": to_builtin_value(state.get("global_steps"))}

        results = [extract_with_step(self.model_state)]
        results += self._map_ranks("model", range(1, rank_count), extract_with_step)
        self._require_same_progress([progress for _, progress in results])
        return [result for result, _ in results]

    def _map_ranks[T](self, kind: str, ranks: range, extract: Callable[[State], T]) -> list[T]:
        names = self._names[kind]
        ranks = ranks[: len(names) + 10]  # a corrupt count can be of any size
        if missing := [f"the {kind}_states file of rank {rank}" for rank in ranks if rank not in names]:
            raise create_missing_rank_error(self.label, missing)

        def load_rank(rank: int) -> tuple[File, T]:
            file = (self._directory / names[rank]).file
            return file, extract(get_fields(reader.read_checkpoint(Region.from_file(file))[0]))

        results = map_in_threads(load_rank, ranks, remote=paths.is_url(self._directory.path))
        self.files += [file for file, _ in results]
        return [result for _, result in results]

    def _require_same_progress(self, progress_by_rank: Sequence[State]) -> None:
        first = progress_by_rank[0]
        for rank, progress in enumerate(progress_by_rank):
            for key in first.keys() & progress.keys():
                if progress[key] != first[key]:
                    difference = f"{key} is {first[key]} on rank 0, but {progress[key]} on rank {rank}"
                    raise self._create_mixed_files_error(difference)

    def _require_current_model_files(self, optimizer: State, rank_count: int, *, has_step: bool) -> None:
        """Rank 0's model file has the buffers, so it must not be left over from another checkpoint."""
        step, global_steps = _read_parameter_step(optimizer), self.model_state.get("global_steps")
        # The optimizer's count may be the lower one, after overflows or a restart without its state.
        if isinstance(step, int | float) and isinstance(global_steps, int) and step > global_steps:
            raise self._create_mixed_files_error(f"step is {step}, but global_steps is {global_steps}")
        has_all_model_files = self.is_stage_3 and len(self._names["model"]) == rank_count
        if has_all_model_files and not self.model_state.get("frozen_param_shapes"):  # or they are read anyway
            # Where the optimizer has no step, these files are the only evidence about every rank.
            checked_count = min(rank_count, _MAX_COMPARED_MODEL_FILES) if has_step else rank_count
            self.map_model_states(checked_count, lambda state: None)

    def _require_data_parallel(self) -> None:
        state = self.model_state
        degrees = get_fields(state.get("checkpoint_parallel_dimensions"))
        if state["module"] is None or degrees.get("pp_degree", 1) > 1:
            raise self._create_parallelism_error("pipeline", "its layers are in separate files")
        if degrees.get("tp_degree", state.get("mp_world_size") or 1) > 1:
            raise self._create_parallelism_error("tensor", "mp_world_size")
        if state.get("ds_autoep_layers") or state.get("autoep_layers") or state.get("num_experts"):
            raise self._create_parallelism_error("expert", "its experts are in separate files")

    def _create_parallelism_error(self, parallelism: str, evidence: str) -> FormatError:
        return FormatError(
            f"The DeepSpeed checkpoint {self.label} uses {parallelism} parallelism ({evidence}), so only the "
            "model's code can join its shards. Export each checkpoint as a whole state dict.",
            code="unsupported_layout",
            path=self.label,
            layout=parallelism,
        )

    def _create_mixed_files_error(self, evidence: str) -> FormatError:
        return FormatError(
            f"The rank files in {self.label} are from different checkpoints: {evidence}. "
            "Copy one whole checkpoint into an empty directory.",
            code="mixed_rank_files",
            path=self.label,
        )


def _get_base_optimizer(optimizer: State) -> State:
    return get_fields(optimizer.get("base_optimizer_state") or optimizer.get("optimizer_state_dict"))


def _read_parameter_step(optimizer: State) -> Any:
    """Return the number of updates of the first partition, if the optimizer stores it."""
    step = get_fields(get_fields(_get_base_optimizer(optimizer).get("state")).get(0)).get("step")
    return step.to_numpy().item() if isinstance(step, Tensor) and step.size == 1 else to_builtin_value(step)


def _read_progress(optimizer: State) -> State:
    """Return the values of an optimizer file that change during training, and are equal on all ranks."""
    group = get_fields(get_fields(_get_base_optimizer(optimizer).get("param_groups")).get(0))
    step = _read_parameter_step(optimizer)
    if step is None:
        step = to_builtin_value(group.get("step", optimizer.get("base_optimizer_state_step")))
    progress = {"step": step, "lr": to_builtin_value(group.get("lr"))}
    return {key: value for key, value in progress.items() if isinstance(value, int | float)}
