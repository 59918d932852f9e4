"""Writes containers and inert nodes back as a pickle, preserving shared references."""

import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from averager.errors import OutputError
from averager.storage.files import BLOCK_BYTES
from averager.tensors.lazy import Stored, Tensor

from ..errors import WEIGHTS_ONLY
from .allowlist import validate_call, validate_global
from .lists import LongList
from .nodes import Call, DeferredValue, Global, Payload, Python2String

MAX_DEPTH = 2000
_ENCODE = Global("_codecs", "encode")


class PersistentId(NamedTuple):
    """A value that is written with the BINPERSID opcode."""

    value: Any


class Unshared(NamedTuple):
    """Calls and tuples that nothing else refers to, which therefore need no memo entry."""

    value: Any


class InlineBytes(NamedTuple):
    """A tensor's bytes, as a `bytes` object."""

    tensor: Tensor


class Pickler:
    """`reduce_tensor` returns the node that represents a tensor."""

    def __init__(self, protocol: int, reduce_tensor: Callable[[Tensor], Any]) -> None:
        self.segments: list[bytes | Tensor] = []
        self.globals: set[str] = set()
        self._protocol, self._reduce_tensor = protocol, reduce_tensor
        self._is_memoizing = True
        self._buffer = bytearray(pickle.PROTO + bytes([protocol]))
        self._memo: dict[object, int] = {}
        self._memo_nodes: list[Any] = []  # keeps memoized nodes alive, so that no id is reused

    def dump(self, root: Any) -> list[bytes | Tensor]:
        # Each level is a generator that yields its children, so depth costs no recursion.
        levels: list[Iterator[Any]] = [iter([root])]
        while levels:
            for node in levels[-1]:
                if not self._write_atom(node):
                    levels.append(self._write_compound(node))
                    break
            else:
                levels.pop()
            if len(self._buffer) > BLOCK_BYTES:  # so that a long pickle is never in memory twice
                self._flush_buffer()
            if len(levels) > MAX_DEPTH:
                message = f"The newest input is nested deeper than {MAX_DEPTH:,} levels."
                raise OutputError(message, code="limit_exceeded", suggestions=[WEIGHTS_ONLY], limit=MAX_DEPTH)
        self._buffer += pickle.STOP
        self._flush_buffer()
        return self.segments

    def _flush_buffer(self) -> None:
        self.segments.append(bytes(self._buffer))
        self._buffer.clear()

    def _write_atom(self, node: Any) -> bool:
        node_type = type(node)
        key = node if node_type is str else (node.path,) if node_type is Global else id(node)
        if node is None or node_type is bool:
            self._buffer += pickle.NONE if node is None else pickle.NEWTRUE if node else pickle.NEWFALSE
        elif node_type is int and 0 <= node < 256:
            self._buffer += pickle.BININT1 + bytes([node])
        elif node_type is int:
            self._buffer += pickle.dumps(node, 2)[2:-1]
        elif node_type is float:
            self._buffer += pickle.BINFLOAT + struct.pack(">d", node)
        elif node_type is tuple and not node:
            self._buffer += pickle.EMPTY_TUPLE
        elif key in self._memo:
            self._write_memo_index(pickle.BINGET, pickle.LONG_BINGET, self._memo[key])
        elif node_type is str:
            self._write_sized(pickle.BINUNICODE, node.encode("utf-8", "surrogatepass"))
            if self._is_memoizing or not node.isdigit():
                self._memoize_node(node, key)
            else:  # a storage key, in the form that the reader's fast path expects; its index is reused
                self._buffer += pickle.LONG_BINPUT + struct.pack("<I", len(self._memo))
        elif node_type is Python2String and len(node) < 256:  # the only form in torch's restricted loader
            self._buffer += pickle.SHORT_BINSTRING + bytes([len(node)]) + node.encode("latin1")
        elif node_type is Python2String:
            self._write_sized(pickle.BINSTRING, node.encode("latin1"))
        else:
            return False
        return True

    def _write_compound(self, node: Any) -> Iterator[Any]:
        if isinstance(node, Tensor):
            yield self._reduce_tensor(node)
            self._memoize_node(node)
        elif isinstance(node, Call):
            yield from self._write_call(node)
        elif isinstance(node, Global):
            yield from self._write_global(node)
        elif isinstance(node, DeferredValue):
            yield node.load_value()
        elif isinstance(node, LongList):
            yield from self._write_long_list(node)
        elif isinstance(node, Unshared):
            self._is_memoizing = False
            yield node.value
            self._is_memoizing = True
        elif isinstance(node, PersistentId):
            yield node.value
            self._buffer += pickle.BINPERSID
        elif isinstance(node, bytes | Payload | InlineBytes):
            yield from self._write_bytes(node)
            self._memoize_node(node)
        elif isinstance(node, dict | list):
            self._buffer += pickle.EMPTY_DICT if isinstance(node, dict) else pickle.EMPTY_LIST
            self._memoize_node(node)
            yield from self._write_items(node)
        elif isinstance(node, tuple):
            self._buffer += pickle.MARK
            yield from node
            self._buffer += pickle.TUPLE
            self._memoize_node(node)
        elif isinstance(node, set | frozenset | bytearray):
            contents = bytes(node) if isinstance(node, bytearray) else sorted(node, key=_get_sort_key)
            yield Call(Global("builtins", type(node).__name__), (contents,))
            self._memoize_node(node)
        else:
            name = type(node).__name__
            message = f"The newest input contains a value of type {name}, which cannot be saved."
            raise OutputError(message, code="unsupported_value", suggestions=[WEIGHTS_ONLY], type=name)

    def _write_long_list(self, node: LongList) -> Iterator[Any]:
        self._buffer += pickle.EMPTY_LIST
        self._memoize_node(node)
        for batch in node.iter_batches():
            memo_size = len(self._memo)
            yield from self._write_items(batch)
            while len(self._memo) > memo_size:
                self._memo.popitem()
                self._memo_nodes.pop()

    def _write_call(self, node: Call) -> Iterator[Any]:
        validate_call(node)
        yield node.callee
        yield node.arguments
        if node.keywords is not None:
            yield node.keywords
        self._buffer += (
            pickle.REDUCE if not node.new else pickle.NEWOBJ if node.keywords is None else pickle.NEWOBJ_EX
        )
        self._memoize_node(node)
        yield from self._write_items(node.items or [])
        yield from self._write_items(node.pairs or {})
        if node.state is not None:
            yield node.state
            self._buffer += pickle.BUILD

    def _write_global(self, node: Global) -> Iterator[Any]:
        validate_global(node)
        self.globals.add(node.path)
        if self._protocol >= 4 or not node.path.isprintable():  # a line break would end the name
            yield node.module
            yield node.name
            self._buffer += pickle.STACK_GLOBAL
        else:
            self._buffer += pickle.GLOBAL + f"{node.module}\n{node.name}\n".encode()
        self._memoize_node(node, (node.path,))

    def _write_bytes(self, node: bytes | Payload | InlineBytes) -> Iterator[Any]:
        if isinstance(node, InlineBytes):
            self._write_payload(pickle.BINBYTES, pickle.BINBYTES8, node.tensor)
        elif isinstance(node, Payload):
            stored = Stored.from_region(node.region)
            if not node.is_utf8:
                self._write_payload(pickle.BINBYTES, pickle.BINBYTES8, stored)
                return
            yield _ENCODE
            self._write_payload(pickle.BINUNICODE, pickle.BINUNICODE8, stored)
            yield "latin1"
            self._buffer += pickle.TUPLE2 + pickle.REDUCE
        elif self._protocol >= 3:
            self._write_sized(pickle.BINBYTES, node)
        else:
            yield Call(_ENCODE, (node.decode("latin1"), "latin1"))

    def _write_payload(self, short_opcode: bytes, long_opcode: bytes, tensor: Tensor) -> None:
        size = tensor.nbytes
        self._buffer += (
            short_opcode + struct.pack("<I", size) if size < 2**32 else long_opcode + struct.pack("<Q", size)
        )
        self._flush_buffer()
        self.segments.append(tensor)

    def _write_items(self, contents: dict[Any, Any] | list[Any]) -> Iterator[Any]:
        if not contents:
            return
        self._buffer += pickle.MARK
        if isinstance(contents, dict):
            for pair in contents.items():
                yield from pair
        else:
            yield from contents
        self._buffer += pickle.SETITEMS if isinstance(contents, dict) else pickle.APPENDS

    def _write_sized(self, opcode: bytes, data: bytes) -> None:
        self._buffer += opcode + struct.pack("<I", len(data)) + data

    def _memoize_node(self, node: Any, key: object = None) -> None:
        if key is not None or self._is_memoizing:
            index = self._memo.setdefault(id(node) if key is None else key, len(self._memo))
            self._memo_nodes[index : index + 1] = [node]
            self._write_memo_index(pickle.BINPUT, pickle.LONG_BINPUT, index)

    def _write_memo_index(self, short_opcode: bytes, long_opcode: bytes, index: int) -> None:
        self._buffer += (
            short_opcode + bytes([index]) if index < 256 else long_opcode + struct.pack("<I", index)
        )


def _get_sort_key(member: Any) -> str:
    """Makes outputs reproducible: the iteration order of a set of strings differs between processes."""
    return repr(member) if isinstance(member, str | bytes | int | float) else ""
