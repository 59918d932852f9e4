"""Matches weights with one module by name, and records what is missing, unexpected or incompatible."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from averager.engine import accumulation
from averager.engine.job import Job
from averager.formats import memory
from averager.state_dicts.matching import match_tensor_names
from averager.state_dicts.names import index_by_stripped_name, strip_wrapper_prefixes
from averager.tensors.lazy import InMemoryTensor, Tensor, UnreadableTensor
from averager.training.live_state import LiveTensor
from averager.training.model_state import materialize_tensors

type NamedValues = Mapping[str, Any]  # lazy tensors and extra state


@dataclass(frozen=True)
class LoadTarget:
    """One call that loads a module."""

    state_dict: Mapping[str, Any]  # the live tensors and extra state, under the names that `assign` takes
    assign: Callable[[dict[str, Any]], object]
    # Whether the module resizes the named tensor on loading, given all the values that it will be assigned.
    can_resize: Callable[[str, NamedValues], bool] = lambda name, values: False
    optional_names: Collection[str] = ()  # that the module's checkpoints may omit


def create_in_place_target(tensors: Mapping[str, Any]) -> LoadTarget:
    def assign_values(values: dict[str, Any]) -> None:
        for name, value in values.items():
            source = value.to_numpy() if isinstance(value, Tensor) else value
            LiveTensor(tensors[name]).assign(LiveTensor(source))

    return LoadTarget(tensors, assign_values)


class LoadProblem(NamedTuple):
    """A reason not to load that no option overrides."""

    name: str
    code: str
    description: str  # continues a sentence that starts with the name


@dataclass(frozen=True)
class LoadMapping:
    loads: list[tuple[LoadTarget, dict[str, Any]]] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    problems: list[LoadProblem] = field(default_factory=list)
    # Names that are missing or unexpected without indicating another model.
    allowed_missing: list[str] = field(default_factory=list)
    allowed_unexpected: list[str] = field(default_factory=list)

    @property
    def tensor_count(self) -> int:
        return sum(len(values) for _, values in self.loads)

    @property
    def difference_count(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.problems)

    @property
    def is_exact(self) -> bool:
        return self.tensor_count > 0 and not self.difference_count

    def with_prefix(self, prefix: str) -> "LoadMapping":
        """Return the mapping with the names that the enclosing module uses."""
        missing, unexpected, allowed_missing, allowed_unexpected = (
            [prefix + name for name in names]
            for names in (self.missing, self.unexpected, self.allowed_missing, self.allowed_unexpected)
        )
        problems = [problem._replace(name=prefix + problem.name) for problem in self.problems]
        return LoadMapping(self.loads, missing, unexpected, problems, allowed_missing, allowed_unexpected)

    def __add__(self, other: "LoadMapping") -> "LoadMapping":
        return LoadMapping(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def match_by_name(target: LoadTarget, values: NamedValues) -> tuple[LoadMapping, NamedValues]:
    """Return the mapping of the values that `target` takes, and the other values."""
    extra_names = list(filter(memory.is_extra_state_key, target.state_dict))
    specs = {
        name: spec
        for name, value in target.state_dict.items()
        if not memory.is_extra_state_key(name) and (spec := memory.to_tensor(value, values=False))
    }
    tensors = {name: value for name, value in values.items() if not memory.is_extra_state_key(name)}
    match = match_tensor_names(specs, tensors)
    extra_index = index_by_stripped_name(values.keys() - tensors.keys())
    sources = match.pairs | {
        name: source
        for name in extra_names
        if (source := name if name in values else extra_index.get(strip_wrapper_prefixes(name)))
    }
    assigned = {name: values[sources[name]] for name in target.state_dict if name in sources}

    mapping, first_names = LoadMapping([(target, assigned)]), dict[Hashable, str]()
    for name in filter(assigned.__contains__, specs):
        spec, tensor = specs[name], assigned[name]
        first_name = first_names.setdefault(spec.identity, name) if spec.size else name
        if problem := _find_problem(name, tensor, spec, is_mismatched=name in match.mismatched):
            if not target.can_resize(name, assigned):
                mapping.problems.append(problem)
        elif not _have_same_bits(tensor, assigned[first_name]):
            description = f"differs from {first_name!r} in the weights, but the two are tied in the model"
            mapping.problems.append(LoadProblem(name, "tied_tensor_mismatch", description))
    for name in match.missing:
        (mapping.allowed_missing if name in target.optional_names else mapping.missing).append(name)
    mapping.allowed_missing.extend(name for name in extra_names if name not in sources)
    taken = set(sources.values())
    return mapping, {name: value for name, value in values.items() if name not in taken}


def _find_problem(name: str, tensor: Tensor, spec: Tensor, *, is_mismatched: bool) -> LoadProblem | None:
    if isinstance(spec, UnreadableTensor):
        return LoadProblem(name, "tensor_not_writable", f"in the model {spec.problem.removesuffix('.')}")
    if isinstance(spec, InMemoryTensor) and not spec.array.flags.writeable:
        return LoadProblem(name, "tensor_not_writable", "is read-only in the model")
    if is_mismatched:
        description = (
            f"is {tensor.dtype} {tensor.shape} in the weights, but {spec.dtype} {spec.shape} in the model"
        )
        return LoadProblem(name, "tensor_mismatch", description)
    return None


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    if first is second or first.identity == second.identity:
        return True
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    tensors = materialize_tensors({"first": first, "second": second}, Job())
    return accumulation.has_same_bits(*(tensor.array.reshape(-1) for tensor in tensors.values()))
