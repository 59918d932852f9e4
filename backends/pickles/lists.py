"""Stores long lists without tensors, such as a training history, as bytes in an eighth of the memory."""

import io
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from averager.tensors.lazy import Tensor
from averager.tensors.tree import OpaqueObject

from .nodes import Call, Global, Payload

MIN_PACKED_LENGTH = 2000
_MAX_BATCH_BYTES = 4 << 20


class LongList(OpaqueObject):
    __slots__ = ("batches", "length")

    def __init__(self) -> None:
        self.batches: list[bytes] = []
        self.length = 0

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.iter_batches())

    def iter_batches(self) -> Iterator[list[Any]]:
        return map(pickle.loads, self.batches)  # only bytes that _pack_items produced from inert nodes

    def to_builtin_value(self) -> list[Any]:
        return list(self)


class _NodePickler(pickle.Pickler):
    def reducer_override(self, node: Any) -> Any:
        if isinstance(node, Tensor | Payload):
            raise pickle.PicklingError
        return NotImplemented


class ListPacker:
    """Packs the lists of one pickle as they grow, and evicts their items from its memo."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.evicted_count = 0  # memo entries
        self._memo = memo
        self._memo_indices: dict[int, int | None] = {}  # by the id of a packed list
        self._memo_sizes: dict[int, int] = {}  # after that list's last batch
        self._unpackable: dict[int, list[Any]] = {}

    def append_items(self, stack: list[Any], marks: list[list[Any]], items: list[Any]) -> None:
        """Add a batch of items to the list on top of the stack, which may be replaced."""
        target = stack[-1]
        if isinstance(target, list):
            target += items
            if len(target) < MIN_PACKED_LENGTH or id(target) in self._unpackable:
                return
            items = target
        batch = _pack_items(items, {id(node) for level in (*marks, stack) for node in level})
        if batch is None:
            unpacked = target if isinstance(target, list) else target.to_builtin_value() + items
            self._unpackable[id(unpacked)] = unpacked
            self._replace_top(stack, unpacked)
            return
        if isinstance(target, list):
            self._replace_top(stack, LongList())
        else:
            self._evict_memo_entries(self._memo_sizes[id(target)])
        stack[-1].batches.append(batch)
        stack[-1].length += len(items)
        self._memo_sizes[id(stack[-1])] = len(self._memo)

    def _replace_top(self, stack: list[Any], new: Any) -> None:
        old = stack[-1]
        if new is old:
            return
        if isinstance(old, LongList):
            index = self._memo_indices[id(old)]
        else:
            index = next((index for index in reversed(self._memo) if self._memo[index] is old), None)
        if index is not None:
            self._memo[index] = new
        stack[-1], self._memo_indices[id(new)] = new, index

    def _evict_memo_entries(self, length: int) -> None:
        """Evict the entries from `length` on, except names. If one is referenced, parsing restarts."""
        recent = [self._memo.popitem() for _ in range(len(self._memo) - length)]
        retained = [(index, node) for index, node in reversed(recent) if _is_shared_name(node)]
        self._memo.update(retained)
        self.evicted_count += len(recent) - len(retained)


def _is_shared_name(node: Any) -> bool:
    return isinstance(node, str | Global) or (isinstance(node, Call) and node.path == "numpy.dtype")


def _pack_items(items: list[Any], open_container_ids: set[int]) -> bytes | None:
    """Return None if `items` contain a tensor, or refer to a container that is still being filled."""
    stream = io.BytesIO()
    pickler = _NodePickler(stream, 5)
    try:
        pickler.dump(list(items))
    except (pickle.PicklingError, RecursionError):
        return None
    pickled_objects = pickler.memo.copy()
    is_cyclic = any(
        isinstance(pickled_objects[key][1], dict | list | OpaqueObject)
        for key in open_container_ids & pickled_objects.keys()
    )
    return None if is_cyclic or stream.tell() > _MAX_BATCH_BYTES else stream.getvalue()
