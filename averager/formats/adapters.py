"""The description of an adapter, which `backends.adapters` reads and `lora` averages."""

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from averager.errors import AveragerError
from averager.tensors.geometry import Shape
from averager.tensors.lazy import Array

type AdapterConfig = Mapping[str, Any]

MERGE_REMEDY = "Merge each adapter into its base model, and average the merged models."
# The backend is imported only for a checkpoint with one of these in a tensor name or a file name.
_NAME_HINTS = (
    *("lora", "adapter", "low_rank", "lowrank", "base_model.", "base_layer."),
    *("hada_w", "lokr_w", "vera_lambda", "hira_", "hra_u", "oft_"),
)


def load_adapter_backend() -> Any:
    return importlib.import_module("averager.backends.adapters")


def has_adapter_names(names: Iterable[object]) -> bool:
    text = "\n".join(map(str, names)).lower()
    return any(hint in text for hint in _NAME_HINTS)


class LoraModule(NamedTuple):
    """The names of the tensors of one update, scale * up @ down."""

    name: str
    down: str  # (rank, inputs, *kernel)
    up: str  # (outputs, rank)
    rank: int
    scale: float | None = None  # None if the checkpoint does not store it
    transposed: bool = False  # applies to both factors
    experts: int = 1  # the number of updates: down is (experts * rank, ...), up is (..., rank * experts)
    bias: str | None = None  # scaled like the update
    alpha: str | None = None  # a tensor that contains scale * rank
    magnitude: str | None = None  # DoRA's vector, which multiplies the normalised layer


class FactorReader(Protocol):
    """Reads the tensors of a `FactorGroup` by role, from one input or from the mean of the inputs."""

    shapes: Mapping[str, Shape]

    def __call__(self, role: str, axis: int | None = None, count: int = 256) -> Array:
        """Return a tensor in float64, with at most `count` indices of `axis`.

        The indices depend only on the length of the axis and on `count`.
        """


class FactorGroup(NamedTuple):
    """The tensors of one nonlinear update, which can only be averaged elementwise."""

    name: str
    tensor_names: Mapping[str, str]  # by role
    sample_update: Callable[[FactorReader], Array]  # elements of the update, up to a constant factor
    magnitude: str | None = None


class AdapterSource(NamedTuple):
    """Everything besides a state dict that may specify the config of its adapter."""

    label: str
    file_name: str = ""  # empty for an input in memory
    header: Mapping[str, Any] = {}
    list_sidecars: Callable[[], Collection[str]] = tuple  # the names in the directory of the file
    read_sidecar: Callable[[str], Any] = lambda name: None  # parsed JSON or YAML; None if missing
    load_tree: Callable[[], Any] = dict  # the container of the state dict
    model: Any = None  # the caller's object, for an input in memory


class MetadataUpdate(NamedTuple):
    """The changes after which a loader gives every module a new rank and a scale of 1."""

    header: Mapping[str, Any] = {}  # only the entries that change
    sidecar: AdapterConfig | None = None  # the whole new content of `Adapter.sidecar_name`


class UnreadableConfig(NamedTuple):
    """A config file that is required and missing, or that a server denies."""

    file_name: str
    error: AveragerError | None  # None if it is missing


class UnmeasurableMethod(NamedTuple):
    """A method whose update cannot be computed from the checkpoint alone."""

    name: str
    key: str  # the config key that names the method, for `ignore_config`


class Adapter(NamedTuple):
    """The adapter in one state dict. It has `modules` or `groups`, never both."""

    modules: Sequence[LoraModule] = ()
    groups: Sequence[FactorGroup] = ()
    is_linear: bool = False  # the mean of the tensors is the mean of the updates
    unmeasurable: UnmeasurableMethod | None = None
    # By component or adapter name, which is "" if there is only one. An omitted key has its default value.
    configs: Mapping[str, AdapterConfig] = {}
    settings: Mapping[str, Any] = {}  # compared only between inputs that both have the key
    alpha: float | None = None  # the overall LoRA alpha, which is compared if a scale is unknown
    unreadable_config: UnreadableConfig | None = None
    create_metadata: Callable[[int], MetadataUpdate] | None = None  # None if nothing stores the rank
    sidecar_name: str | None = None  # the file that stores the rank; None if the header does
    fixed_rank_reason: str = ""
    modifies_base: bool = False  # the factors also contain a part of the base weights
    directory: str = ""  # within the checkpoint
    # Only of an averaged adapter:
    prefix: str = ""  # of its tensor names, if it is not in the primary state dict
    ignore_config: Sequence[str] = ()
