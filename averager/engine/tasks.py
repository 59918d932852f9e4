"""The tensors that a job computes, grouped so that outputs with common inputs share their reads.

A *row* is a buffer for one chunk of one input. A group's schedule reads each distinct input into a row once,
computes every task from those rows, and reuses a row when no later task needs it. Sliding windows therefore
need few more rows than one window does, however long the run is.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from averager.dtypes import ITEMSIZES
from averager.engine.operations import AveragedTensor, MergeOperation
from averager.tensors.lazy import Array, Tensor

_MIN_READS_PER_STAGE = 8  # the reads of a stage are concurrent, which hides the latency of remote inputs


@dataclass(eq=False, slots=True)
class TensorTask:
    """A tensor to compute into an array, or into a file at `offset`. The job sets the last two fields."""

    tensor: Tensor
    destination: str | Array
    offset: int = 0
    needs_crc: bool = False
    crc: int = 0
    inputs_differ: bool = False  # the newest input was copied although another one differs

    @property
    def operation(self) -> MergeOperation | None:
        """None for a tensor that is copied."""
        return self.tensor.operation if isinstance(self.tensor, AveragedTensor) else None

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.tensor.inputs if isinstance(self.tensor, AveragedTensor) else (self.tensor,)

    @property
    def name(self) -> str:
        return self.tensor.name if isinstance(self.tensor, AveragedTensor) else ""


class RowRead(NamedTuple):
    """Reads `tasks[task_index].inputs[input_index]` into a row."""

    task_index: int
    input_index: int
    row_index: int


class Computation(NamedTuple):
    """Computes `tasks[task_index]` from one row for each of its inputs."""

    task_index: int
    row_indexes: list[int]


class Stage(NamedTuple):
    """Reads that are performed together, and the computations that follow them."""

    reads: list[RowRead]
    computations: list[Computation]


class Schedule:
    """The order in which a group reads its inputs and computes its tasks.

    Args:
        tasks: The tasks of a group.
        input_ids: For each task, a number for each of its inputs. Equal numbers mean the same input.
    """

    def __init__(self, tasks: Sequence[TensorTask], input_ids: Sequence[Sequence[int]]) -> None:
        self.stages = [Stage([], [])]
        self.row_dtypes: list[str] = []
        self.read_count = 0
        self.input_itemsize = 0  # the bytes that are read for each element
        self.output_itemsize = max(ITEMSIZES[task.tensor.dtype] for task in tasks)
        last_uses = {input_id: index for index, ids in enumerate(input_ids) for input_id in ids}
        live_rows: dict[int, int] = {}  # by input ID
        free_rows: defaultdict[str, list[int]] = defaultdict(list)  # by dtype
        for task_index, (task, ids) in enumerate(zip(tasks, input_ids, strict=True)):
            if len(self.stages[-1].reads) >= _MIN_READS_PER_STAGE and not live_rows.keys() >= set(ids):
                self.stages.append(Stage([], []))
                for input_id in [each for each in live_rows if last_uses[each] < task_index]:
                    row_index = live_rows.pop(input_id)
                    free_rows[self.row_dtypes[row_index]].append(row_index)
            dtypes = task.operation.input_dtypes if task.operation else (task.tensor.dtype,)
            for input_index, (input_id, dtype) in enumerate(zip(ids, dtypes, strict=True)):
                if input_id not in live_rows:
                    live_rows[input_id] = free_rows[dtype].pop() if free_rows[dtype] else self._add_row(dtype)
                    self.stages[-1].reads.append(RowRead(task_index, input_index, live_rows[input_id]))
                    self.read_count += 1
                    self.input_itemsize += ITEMSIZES[dtype]
            self.stages[-1].computations.append(Computation(task_index, [live_rows[each] for each in ids]))
        # The bytes of buffer for each element: all rows, and one result.
        self.buffer_itemsize = sum(ITEMSIZES[dtype] for dtype in self.row_dtypes) + self.output_itemsize

    def _add_row(self, dtype: str) -> int:
        self.row_dtypes.append(dtype)
        return len(self.row_dtypes) - 1


class TaskGroup(NamedTuple):
    """Tasks of one shape, which are split into the same chunks and computed together."""

    tasks: tuple[TensorTask, ...]
    schedule: Schedule


def group_tasks(outputs: Iterable[Iterable[TensorTask]]) -> list[TaskGroup]:
    """Group the corresponding tasks of all outputs. Outputs that share inputs should be adjacent.

    Groups with the same operations and the same pattern of shared inputs get the same `Schedule` object.
    """
    schedules: dict[Hashable, Schedule] = {}
    groups = []
    for tasks in _match_tasks(list(outputs)):
        input_ids = _assign_input_ids(tasks)
        key = *(task.operation or task.tensor.dtype for task in tasks), *input_ids
        schedule = schedules.get(key) or schedules.setdefault(key, Schedule(tasks, input_ids))
        groups.append(TaskGroup(tasks, schedule))
    return groups


def _match_tasks(outputs: Sequence[Iterable[TensorTask]]) -> Iterable[tuple[TensorTask, ...]]:
    """Match tasks by name and shape. A name can repeat in an output, as in raw and EMA weights."""
    if len(outputs) == 1:
        return ((task,) for task in outputs[0])
    matches: defaultdict[Hashable, list[TensorTask]] = defaultdict(list)
    for tasks in outputs:
        occurrences: Counter[Hashable] = Counter()
        for task in tasks:
            key = task.name, task.tensor.shape
            occurrences[key] += 1
            matches[key, occurrences[key]].append(task)
    return map(tuple, matches.values())


def _assign_input_ids(tasks: Sequence[TensorTask]) -> list[Sequence[int]]:
    if len(tasks) == 1:
        return [range(len(tasks[0].inputs))]
    ids: dict[Hashable, int] = {}
    return [tuple([ids.setdefault(each.source_key, len(ids)) for each in task.inputs]) for task in tasks]
