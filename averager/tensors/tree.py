"""The contents of a checkpoint: a tree of dicts, lists, scalars, lazy tensors and opaque objects."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from averager.errors import FormatError
from averager.tensors.lazy import Tensor

type KeyPath = tuple[Any, ...]  # the keys and indexes from the root to a node

MAX_DEPTH = 100
MAX_ENTRIES = 2_000_000


class OpaqueObject:
    """An object that a file describes, but that is never instantiated."""

    __slots__ = ()

    is_training_state = False  # set where the format specifies it

    @property
    def is_model(self) -> bool:
        return False

    def get_children(self) -> Mapping[Any, Any] | None:
        """Return the items of a mapping, or the state dict of a model."""
        return None

    def find_unlisted_tensors(self, children: Mapping[Any, Any]) -> Mapping[str, Any]:
        """Return the tensors inside the object that are not among `children`, such as a model's caches."""
        return {}

    def with_children(self, children: Mapping[Any, Any]) -> "OpaqueObject":
        raise NotImplementedError

    def to_builtin_value(self) -> Any:
        """Return the object as built-in types (a Namespace as a dict, a scalar as a number), or None."""
        return None


def get_children(node: Any) -> Mapping[Any, Any] | None:
    """Return the children of a container by key or index, or None for a leaf."""
    if isinstance(node, dict):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    return node.get_children() if isinstance(node, OpaqueObject) else None


def to_builtin_value(node: Any) -> Any:
    return node.to_builtin_value() if isinstance(node, OpaqueObject) else node


def with_children(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, OpaqueObject):
        return node.with_children(children)
    return children if isinstance(node, dict) else type(node)(children.values())


def get_node(node: Any, key: KeyPath) -> Any:
    """Return the node at `key`, or None if there is none."""
    for component in key:
        is_index = isinstance(node, list | tuple) and type(component) is int and 0 <= component < len(node)
        node = node[component] if is_index else (get_children(node) or {}).get(component)
    return node


def format_key_path(key: KeyPath, separator: str = "/") -> str:
    return separator.join(
        str(component) if isinstance(component, str | int | float) else "?" for component in key
    )


DELETE = object()


def replace_nodes(node: Any, changes: Mapping[KeyPath, Any]) -> Any:
    """Return a copy with the node at each key replaced, or removed by `DELETE`. Other subtrees are shared.

    A node that is removed from a list becomes None, because loaders access lists by index.
    """
    if () in changes:
        return changes[()]
    changes_by_child: dict[Any, dict[KeyPath, Any]] = {}
    for key, value in changes.items():
        changes_by_child.setdefault(key[0], {})[key[1:]] = value
    if not changes_by_child:
        return node
    children = dict(get_children(node) or {})
    for component, child_changes in changes_by_child.items():
        children[component] = replace_nodes(children.get(component), child_changes)
    if isinstance(node, list | tuple):
        return type(node)(None if child is DELETE else child for child in children.values())
    return with_children(
        node, {component: child for component, child in children.items() if child is not DELETE}
    )


class TreeWalker:
    """Traverses one tree, with limits on its depth and size that also apply to shared nodes and cycles."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._results: dict[
            int, tuple[Any, bool]
        ] = {}  # by `id`; the node is kept so that its `id` stays unique
        self._visited_count = 0

    def check_limits(self, depth: int, child_count: int) -> None:
        self._visited_count += child_count
        if depth > MAX_DEPTH or self._visited_count > MAX_ENTRIES:
            raise FormatError(
                f"{self._label} is nested deeper than {MAX_DEPTH} levels or has more than {MAX_ENTRIES:,} "
                "entries. Save the state dict in a separate file.",
                code="limit_exceeded",
                path=self._label,
            )

    def contains_tensors(self, node: Any, depth: int = 0) -> bool:
        if isinstance(node, Tensor):
            return True
        if not isinstance(node, dict | list | tuple | OpaqueObject):
            return False
        if id(node) not in self._results:
            self._results[id(node)] = node, False  # the result for a cycle
            children = node if isinstance(node, list | tuple) else (get_children(node) or {}).values()
            self.check_limits(depth, 1)
            self._results[id(node)] = node, any(self.contains_tensors(child, depth + 1) for child in children)
        return self._results[id(node)][1]

    def iter_leaves(
        self, node: Any, skip: Callable[[KeyPath, Any], bool] | None = None, key: KeyPath = ()
    ) -> Iterator[tuple[KeyPath, Any]]:
        """Yield every tensor, and every subtree that contains no tensor, with its key path."""
        children = get_children(node) or {}
        self.check_limits(len(key), len(children))
        for component, child in children.items():
            if skip and skip((*key, component), child):
                continue
            if isinstance(child, Tensor) or not self.contains_tensors(child):
                yield (*key, component), child
            else:
                yield from self.iter_leaves(child, skip, (*key, component))
