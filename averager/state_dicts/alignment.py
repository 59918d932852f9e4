"""Pairs the state dicts of all inputs, plans their averages, and accounts for every input tensor and file."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from averager.dtypes import FLOAT_FORMATS
from averager.errors import FormatError, MismatchError, Suggestion
from averager.formats import registry
from averager.formats.memory import is_extra_state_key
from averager.formats.protocol import SidecarFile
from averager.state_dicts import buffers, roles, validation
from averager.state_dicts.classification import StateClassifier
from averager.state_dicts.extraction import StateDicts
from averager.state_dicts.names import Tensors, get_name_prefix
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.state_dicts.roles import EmaMapping
from averager.state_dicts.tensor_planner import PlannedStateDict, TensorPlanner
from averager.tensors.lazy import Tensor
from averager.tensors.tree import KeyPath, OpaqueObject, TreeWalker, format_key_path, get_children, get_node


class Container:
    """The tree of the newest input or of a template, divided into state dicts and other nodes."""

    def __init__(self, checkpoint: OpenCheckpoint) -> None:
        self.checkpoint, self.state_dicts = checkpoint, checkpoint.state_dicts
        self.tree = checkpoint.load_tree()
        self._classifier = StateClassifier(self.tree)
        # For each state dict whose node is not simply its tensors, the key of each tensor below the node.
        self.tensor_keys: dict[KeyPath, dict[str, KeyPath]] = {}
        occupied = set()
        for key, tensors in self.state_dicts.by_key.items():
            node = get_node(self.tree, key)
            children = get_children(node) or {}
            if key not in self.state_dicts.loose and children.keys() == tensors.keys():
                occupied.add(key)
                continue
            if key in self.state_dicts.loose:
                leaves: Iterator[tuple[KeyPath, Any]] = (((name,), child) for name, child in children.items())
            else:
                leaves = TreeWalker(checkpoint.label).iter_leaves(node)
            names = ((format_key_path(path, "."), path) for path, leaf in leaves if isinstance(leaf, Tensor))
            self.tensor_keys[key] = {name: below for name, below in names if name in tensors}
            occupied.update((*key, *below) for below in self.tensor_keys[key].values())
        ancestors = {key[:depth] for key in occupied for depth in range(len(key))}

        def iter_other_nodes(node: Any, key: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
            if key in ancestors:
                for name, child in (get_children(node) or {}).items():
                    yield from iter_other_nodes(child, (*key, name))
            elif key not in occupied:
                yield key, node

        # The largest subtrees without any tensor of a state dict.
        self.other_nodes = dict(iter_other_nodes(self.tree, ()))

    def is_training_state(self, key: KeyPath) -> bool:
        return self._classifier.is_training_state(key[-1], self.other_nodes[key])

    def format_tensor_names(self, key: KeyPath, names: Sequence[str]) -> list[str]:
        """Return the paths of `names`, or only that of their state dict if they are all of it."""
        if key and key not in self.state_dicts.loose and len(names) == len(self.state_dicts.by_key[key]):
            return [format_key_path(key)]
        return [format_key_path((*key, name)) for name in names]


class _Plan(NamedTuple):
    key: KeyPath
    substitute: EmaMapping | None
    planned: PlannedStateDict

    def get_source(self, name: str) -> tuple[KeyPath, str]:
        """Return where the newest input stores the tensor from which `name` is computed."""
        if self.substitute is None or (self.substitute.links and name not in self.substitute.links):
            return self.key, name
        return self.substitute.key, self.substitute.links[name] if self.substitute.links else name


class Accounting(NamedTuple):
    copied: list[str]
    dropped: list[str]
    from_template: list[str]


class Aligner:
    """Plans the state dicts that an output requests. `account` then compares that output with the inputs."""

    def __init__(
        self, inputs: Sequence[OpenCheckpoint], planner: TensorPlanner, *, keep_constants: bool
    ) -> None:
        self.inputs, self.newest, self.state_dicts = inputs, Container(inputs[-1]), inputs[-1].state_dicts
        self.unaligned: dict[str, None] = {}  # the paths of data whose names or shapes differ between inputs
        self.data_paths: set[str] = set()  # those, and the paths of data that is equal in all inputs
        self._planner, self._keep_constants, self._plans = planner, keep_constants, list[_Plan]()
        for key in self.newest.other_nodes:
            if buffers.is_packed_weight(key[-1]) and self.state_dicts.requested in (None, key[:-1]):
                raise FormatError(
                    f"{format_key_path(key)!r} in {inputs[-1].label} is quantized. "
                    "Average the checkpoints before quantizing them.",
                    code="quantized_weights",
                    path=inputs[-1].label,
                    tensor=format_key_path(key),
                )

    def plan_average(
        self, key: KeyPath, ema: bool | None, dtypes: Mapping[str, str] | None = None
    ) -> PlannedStateDict:
        """Plan the raw or EMA variant of the state dict at `key`, or with None, the tensors stored there.

        The result is empty for an optional variant of the model that some input is missing.
        """
        state_dicts = self.state_dicts
        inputs = [self._get_tensors(checkpoint.state_dicts, key, ema) for checkpoint in self.inputs]
        if not all(inputs) and _is_optional(state_dicts, key):
            return PlannedStateDict({}, set(), [])
        if ema:
            self._require_ema_in_all(key)
        prefix = "" if key == state_dicts.primary else get_name_prefix(key)
        is_module = key == state_dicts.primary or state_dicts.has_layers(key)
        if is_module:
            excluded = self._planner.find_excluded(inputs[-1], prefix)
            validation.require_gathered_weights(inputs[-1], excluded, state_dicts.label)
        try:
            planned = self._planner.plan_state_dict(inputs, prefix, dtypes or {})
        except (MismatchError, FormatError) as error:
            if is_module or error.code == "resampled_tensor" or self._has_unaligned_matrix(inputs, prefix):
                raise
            planned = self._plan_unaligned_data(key, inputs, dtypes or {})
        if not self._keep_constants:
            self._record_constants(key, inputs)
        self._plans.append(_Plan(key, None if ema is None else state_dicts.get_substitute(key, ema), planned))
        return planned

    def _get_tensors(self, state_dicts: StateDicts, key: KeyPath, ema: bool | None) -> Tensors:
        counterpart = self._find_counterpart(state_dicts, key, ema)
        if counterpart not in state_dicts.by_key:
            return {}
        return state_dicts.by_key[counterpart] if ema is None else state_dicts.get_variant(counterpart, ema)

    def _find_counterpart(self, other: StateDicts, key: KeyPath, ema: bool | None) -> KeyPath:
        """Return the key in `other` that has the role of `key` in the newest input, or else `key`."""
        newest = self.state_dicts
        pairs = [(newest.raw, other.raw), (newest.ema, other.ema)] if ema is None else []
        pairs.append((newest.primary, other.primary))
        return next(
            (other_key for role_key, other_key in pairs if role_key == key and other_key is not None), key
        )

    def _require_ema_in_all(self, key: KeyPath) -> None:
        """An input may have an EMA of only some modules. Its raw weights must not replace a missing one."""
        labels = {
            bool(other.get_ema_mappings(self._find_counterpart(other, key, True))): other.label
            for other in (checkpoint.state_dicts for checkpoint in self.inputs)
            if other.has_raw_and_ema
        }
        if len(labels) > 1:
            raise MismatchError(
                f"{labels[False]} has no EMA of {format_key_path(key)!r}, but {labels[True]} has one.",
                code="missing_ema",
                suggestions=[Suggestion("average the raw weights", ema=False)],
                path=labels[False],
                key=format_key_path(key),
            )

    def _has_unaligned_matrix(self, inputs: Sequence[Tensors], prefix: str) -> bool:
        """Return whether a float matrix that may be trained is resized, or is missing from some input."""
        tensors = {name: tensor for state_dict in inputs for name, tensor in state_dict.items()}
        for name in tensors.keys() - self._planner.find_excluded(tensors, prefix):
            is_list_item = any(map(str.isdecimal, name.split(".")))
            if is_list_item or tensors[name].dtype not in FLOAT_FORMATS or is_vector(tensors[name]):
                continue
            if not all(name in state_dict for state_dict in inputs):
                return True
            # A history grows, but keeps its first row.
            matrices = [state_dict[name] for state_dict in inputs if state_dict[name].size]
            if (
                len({matrix.shape for matrix in matrices}) > 1
                and len(set(map(_read_first_row, matrices))) > 1
            ):
                return True
        return False

    def _plan_unaligned_data(
        self, key: KeyPath, inputs: Sequence[Tensors], dtypes: Mapping[str, str]
    ) -> PlannedStateDict:
        """Copy data that grows during training, and average the tensors beside it."""
        newest = inputs[-1]
        is_growing_list = key not in self.state_dicts.loose and any(name[:1].isdecimal() for name in newest)
        names = [name for name in newest if not is_growing_list and _is_aligned(name, inputs)]
        aligned = [{name: tensors[name] for name in names} for tensors in inputs]
        planned = self._planner.plan_state_dict(aligned, get_name_prefix(key), dtypes)
        copied = [name for name in newest if name not in planned.tensors]
        self.unaligned |= dict.fromkeys(self.newest.format_tensor_names(key, copied))
        self.data_paths.update(self.unaligned)
        older_names = [name for tensors in inputs for name in tensors if name not in newest]
        return PlannedStateDict({**newest, **planned.tensors}, {*planned.copied, *copied}, older_names)

    def _record_constants(self, key: KeyPath, inputs: Sequence[Tensors]) -> None:
        """Record vectors beside the model that never change, such as class weights or data statistics."""
        state_dicts, newest = self.state_dicts, inputs[-1]
        is_module = state_dicts.has_layers(key) and not roles.is_loss_key(key)
        if is_module or state_dicts.primary in (None, key) or len(inputs) < 2:
            return
        constants = [
            name
            for name, tensor in newest.items()
            if is_vector(tensor)
            and _is_aligned(name, inputs)
            and all(buffers.are_tensors_equal(tensors[name], tensor) for tensors in inputs[:-1])
        ]
        # Dotted names belong to layers, such as frozen BatchNorm statistics that are stored separately.
        if key in state_dicts.loose or (len(constants) == len(newest) and "." not in "".join(constants)):
            self.data_paths.update(format_key_path((*key, name)) for name in constants)

    def account(self, output: Any, template: Container | None, *, is_flat: bool) -> Accounting:
        """List what `output` copies and drops, as the difference between it and what the inputs contain."""
        walker = TreeWalker("the output")
        present = {id(leaf) for _, leaf in walker.iter_leaves(output)}
        copied, dropped, from_template = list[str](), list[str](), list[str]()
        used: dict[KeyPath, set[str]] = {key: set() for key in self.state_dicts.by_key}
        for plan in self._plans:
            for name, tensor in plan.planned.tensors.items():
                if id(tensor) in present:
                    key, source_name = plan.get_source(name)
                    used[key].add(source_name)
                    if name in plan.planned.copied:
                        copied.append(format_key_path((*key, source_name)))
        for key, tensors in self.state_dicts.by_key.items():
            unused = [name for name in tensors if name not in used[key]]
            copied += [format_key_path((*key, name)) for name in unused if id(tensors[name]) in present]
            dropped += self.newest.format_tensor_names(
                key, [n for n in unused if id(tensors[n]) not in present]
            )

        for container in filter(None, (self.newest, template)):
            for key in container.state_dicts.by_key:
                node = get_node(container.tree, key)
                if isinstance(node, OpaqueObject) and node.is_model:
                    is_kept = container is (template or self.newest) and not is_flat
                    is_kept = is_kept and isinstance(get_node(output, key), OpaqueObject)
                    names = list(node.find_unlisted_tensors(node.get_children() or {}))
                    (copied if is_kept else dropped).extend(format_key_path((*key, name)) for name in names)

        def is_present(key: KeyPath, node: Any = ...) -> bool:
            if is_flat:
                return is_extra_state_key(key[-1]) and bool(used.get(key[:-1]))
            return _contains_key(output, key, allow_none=node is None)

        for key, tensors in template.state_dicts.by_key.items() if template else ():
            names = [name for name in tensors if id(tensors[name]) in present]
            from_template += template.format_tensor_names(key, names) if template else ()
        copied += from_template
        for container in filter(None, (self.newest, template)):
            for key, node in container.other_nodes.items():
                if not is_present(key, node):
                    dropped.append(format_key_path(key))
                elif container is (template or self.newest):
                    from_template += [format_key_path(key)] if template else []
                    if (
                        walker.contains_tensors(node)
                        or _may_contain_weights(node)
                        or container.is_training_state(key)
                    ):
                        copied.append(format_key_path(key))
            dropped += [path for path in container.checkpoint.document.omitted if not is_present((path,))]
        for plan in self._plans:
            if used[plan.key] or plan.substitute:
                dropped += [format_key_path((*plan.key, name)) for name in plan.planned.older_names]
        for checkpoint in self.inputs[:-1]:
            dropped += self._iter_unpaired_state_dicts(checkpoint)
            keys = [*checkpoint.state_dicts.state_keys, *checkpoint.state_dicts.sidecar_keys]
            absent = [key for key in keys if not _contains_key(self.newest.tree, key) and not is_present(key)]
            dropped += map(format_key_path, absent)
        return Accounting(*(list(dict.fromkeys(paths)) for paths in (copied, dropped, from_template)))

    def _iter_unpaired_state_dicts(self, checkpoint: OpenCheckpoint) -> Iterator[str]:
        """Yield the paths of the state dicts that only an older input has. Raise if one is a module."""
        other = checkpoint.state_dicts
        paired = {self._find_counterpart(other, key, None) for key in self.state_dicts.by_key}
        if other.primary is not None and (substitute := other.get_substitute(other.primary, checkpoint.ema)):
            paired.add(substitute.key)
        for key, tensors in other.by_key.items():
            if key in paired:
                continue
            inputs, prefix = (
                [tensors if each is checkpoint else {} for each in self.inputs],
                get_name_prefix(key),
            )
            is_required = other.requested is None and not _is_optional(other, key)
            if is_required and (other.has_layers(key) or self._has_unaligned_matrix(inputs, prefix)):
                self._planner.plan_state_dict(inputs, prefix, {})  # raises unless it is excluded
            yield from (
                (format_key_path((*key, name)) for name in tensors)
                if key in other.loose
                else [format_key_path(key)]
            )


def _contains_key(tree: Any, key: KeyPath, *, allow_none: bool = False) -> bool:
    """In a list, None replaces a removed item."""
    if get_node(tree, key) is not None:
        return True
    return allow_none and key[-1] in (get_children(get_node(tree, key[:-1])) or {})


def _may_contain_weights(node: Any) -> bool:
    return isinstance(node, SidecarFile) and not registry.is_non_weight_file(node.place.name)


def _is_optional(state_dicts: StateDicts, key: KeyPath) -> bool:
    """Return whether `key` is only another variant of the model, which an output does not need."""
    if key == state_dicts.primary:
        return False
    return state_dicts.is_variant(key) or (roles.is_model_key(key) and state_dicts.matches_primary(key))


def _is_aligned(name: str, inputs: Sequence[Tensors]) -> bool:
    specs = {(tensors[name].dtype, tensors[name].shape) if name in tensors else None for tensors in inputs}
    return len(specs) == 1 and inputs[-1][name].dtype != "unreadable"


def _read_first_row(tensor: Tensor) -> bytes:
    box = tuple(slice(0, length if axis else 1) for axis, length in enumerate(tensor.shape))
    return tensor.read_array(box).tobytes()


def is_vector(tensor: Tensor) -> bool:
    """Return whether at most one dimension exceeds 1. A constant matrix may be a frozen part of the model."""
    return sum(length > 1 for length in tensor.shape) < 2
