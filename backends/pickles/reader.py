"""Interprets a pickle of protocol 2 to 5 into plain containers and inert nodes."""

import itertools
import struct
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable, Mapping
from typing import Any

from averager.storage.files import Region

from ..errors import UnsupportedInputError
from .lists import ListPacker, LongList
from .nodes import Call, Global, Payload, Python2String

type Reducers = Mapping[str, Callable[[Any], Any]]  # by the callee's path; each takes the call's arguments
# Takes the bytes, the offset after the callee and the memo. May return the call's result and its end offset.
type FastPath = Callable[[bytes, int, dict[int, Any]], tuple[Any, int] | None]

MAX_PARSED_BYTES = 200_000_000  # payloads that are skipped do not count
_MAX_KEY_NODES = 1000  # hashing a deep or much-shared tuple would crash or hang
_LOOKAHEAD_BYTES = 600  # covers any opcode with a one-byte length, and the two lines of GLOBAL
_WINDOW_BYTES = 1 << 14
_MIN_PAYLOAD_BYTES = 256  # a byte string of this size or more stays in the file

_unpack_uint16 = struct.Struct("<H").unpack_from
_unpack_int32 = struct.Struct("<i").unpack_from
_unpack_uint32 = struct.Struct("<I").unpack_from
_unpack_float64 = struct.Struct(">d").unpack_from

# Opcodes that are followed by a length and that many bytes: the width of the length, and the value's type.
_LENGTH_PREFIXED = {
    0x8C: (1, "text"), 0x58: (4, "text"), 0x8D: (8, "text"),
    0x43: (1, "bytes"), 0x42: (4, "bytes"), 0x8E: (8, "bytes"), 0x96: (8, "bytearray"),
    0x55: (1, "python2"), 0x54: (4, "python2"),
    0x8A: (1, "integer"), 0x8B: (4, "integer"),
}  # fmt: skip
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "text": lambda data: data.decode("utf-8", "surrogatepass"),
    "bytes": bytes,
    "bytearray": bytearray,
    "python2": lambda data: Python2String(data, "latin1"),
    "integer": lambda data: int.from_bytes(data, "little", signed=True),
}


def _reduce_encode(arguments: Any) -> Any:
    text, encoding = arguments
    if encoding != "latin1":
        return None
    return text if isinstance(text, Payload) else text.encode("latin1")


def _reduce_python2_ordered_dict(arguments: Any) -> Any:
    if not arguments:
        return None
    call = Call(Global("collections", "OrderedDict"))
    call.pairs = {_validate_key(key): value for key, value in arguments[0]}
    return call


_COMMON_REDUCERS: Reducers = {
    "_codecs.encode": _reduce_encode,
    "builtins.bytes": lambda arguments: None if arguments else b"",
    "collections.OrderedDict": _reduce_python2_ordered_dict,
}


class Unpickler:
    """Reads consecutive pickles from a region. A reducer that returns None leaves the call inert."""

    def __init__(
        self,
        region: Region,
        reducers: Reducers | None = None,
        persistent_load: Callable[[Any], Any] | None = None,
        window: int = _WINDOW_BYTES,
        fast_paths: Mapping[str, FastPath] | None = None,
    ) -> None:
        self.position = 0
        self.protocol = 2
        self._region, self._persistent_load = region, persistent_load
        self._window = max(window, 2 * _LOOKAHEAD_BYTES)
        self._reducers = {**_COMMON_REDUCERS, **(reducers or {})}
        self._fast_paths = fast_paths or {}
        self._parsed_bytes = 0

    def _read_bytes(self, offset: int, size: int) -> bytes:
        self._parsed_bytes += size
        if self._parsed_bytes > MAX_PARSED_BYTES:
            cause = f"the pickle contains more than {MAX_PARSED_BYTES:,} bytes that are not tensors"
            raise UnsupportedInputError(cause, "limit_exceeded")
        return self._region.read(offset, size)

    def load(self, memo: dict[int, Any] | None = None) -> Any:
        memo = {} if memo is None else memo
        packer, parsed_bytes = ListPacker(memo), self._parsed_bytes
        try:
            return self._execute_opcodes(memo, packer)
        except KeyError:  # the pickle refers to an item of a packed list
            if not packer.evicted_count:
                raise
        self._parsed_bytes = parsed_bytes
        return self._execute_opcodes({}, None)

    def _execute_opcodes(self, memo: dict[int, Any], packer: ListPacker | None) -> Any:
        # One flat loop with the most frequent opcodes first: planning a run spends most of its time here.
        stack: list[Any] = []
        marks: list[list[Any]] = []
        reducers, fast_paths, push = self._reducers, self._fast_paths, stack.append
        data, window_offset, cursor, refill_cursor = b"", self.position, 0, 0
        while True:
            if cursor >= refill_cursor:
                window_offset, cursor = window_offset + cursor, 0
                remaining = self._region.size - window_offset
                data = self._read_bytes(window_offset, min(self._window, remaining) or 1)
                refill_cursor = len(data) if len(data) == remaining else len(data) - _LOOKAHEAD_BYTES
            opcode = data[cursor]
            cursor += 1
            if opcode == 0x72:  # LONG_BINPUT
                memo[_unpack_uint32(data, cursor)[0]] = stack[-1]
                cursor += 4
            elif opcode == 0x68 or opcode == 0x6A:  # BINGET, LONG_BINGET
                node = memo[data[cursor] if opcode == 0x68 else _unpack_uint32(data, cursor)[0]]
                cursor += 1 if opcode == 0x68 else 4
                if type(node) is Global and node.path in fast_paths:
                    node, cursor = fast_paths[node.path](data, cursor, memo) or (node, cursor)
                push(node)
            elif opcode == 0x4B:  # BININT1
                push(data[cursor])
                cursor += 1
            elif opcode == 0x28:  # MARK
                marks.append(stack)
                stack = []
                push = stack.append
            elif opcode == 0x94:  # MEMOIZE
                memo[len(memo) + (packer.evicted_count if packer else 0)] = stack[-1]
            elif opcode == 0x74:  # TUPLE
                group, stack = stack, marks.pop()
                push = stack.append
                push(tuple(group))
            elif opcode == 0x52:  # REDUCE
                arguments, callee = stack.pop(), stack[-1]
                reducer = reducers.get(callee.path) if type(callee) is Global else None
                result = reducer(arguments) if reducer else None
                stack[-1] = Call(callee, arguments) if result is None else result
            elif opcode == 0x58 and (size := _unpack_uint32(data, cursor)[0]) < _MIN_PAYLOAD_BYTES:
                cursor += 4 + size  # a short BINUNICODE
                push(data[cursor - size : cursor].decode("utf-8", "surrogatepass"))
            elif opcode == 0x4D:  # BININT2
                push(_unpack_uint16(data, cursor)[0])
                cursor += 2
            elif opcode == 0x29:  # EMPTY_TUPLE
                push(())
            elif opcode == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif opcode == 0x89:  # NEWFALSE
                push(False)
            elif opcode == 0x51 and self._persistent_load:  # BINPERSID
                stack[-1] = self._persistent_load(stack[-1])
            elif opcode == 0x71:  # BINPUT
                memo[data[cursor]] = stack[-1]
                cursor += 1
            elif opcode == 0x7D:  # EMPTY_DICT
                push({})
            elif opcode == 0x4A:  # BININT
                push(_unpack_int32(data, cursor)[0])
                cursor += 4
            elif opcode == 0x86 or opcode == 0x87:  # TUPLE2, TUPLE3
                stack[0x84 - opcode :] = [tuple(stack[0x84 - opcode :])]
            elif opcode == 0x73:  # SETITEM
                _set_items(stack[-3], stack[-2:])
                del stack[-2:]
            elif opcode == 0x62:  # BUILD
                state, target = stack.pop(), stack[-1]
                if (result := target.set_state(state)) is not None:
                    stack[-1] = result
                    recent = itertools.islice(reversed(memo), 64)  # an array's state memoizes about ten
                    memo[next((i for i in recent if memo[i] is target), -1)] = result
            elif opcode in _MARK_OPCODES:
                group, stack = stack, marks.pop()
                push = stack.append
                if opcode == 0x65 and packer and isinstance(stack[-1], list | LongList):  # APPENDS
                    packer.append_items(stack, marks, group)
                else:
                    _MARK_OPCODES[opcode](stack, group)
            elif opcode == 0x61 and packer and isinstance(stack[-2], LongList):  # APPEND
                packer.append_items(stack, marks, [stack.pop()])
            elif opcode in _LENGTH_PREFIXED:
                width, kind = _LENGTH_PREFIXED[opcode]
                size = int.from_bytes(data[cursor : cursor + width], "little")
                cursor += width + size
                if size < _MIN_PAYLOAD_BYTES:
                    push(_DECODERS[kind](data[cursor - size : cursor]))
                else:
                    push(self._read_long_value(kind, window_offset + cursor - size, size, stack))
            elif opcode in _STACK_OPCODES:
                _STACK_OPCODES[opcode](stack)
            elif opcode == 0x47:  # BINFLOAT
                push(_unpack_float64(data, cursor)[0])
                cursor += 8
            elif opcode == 0x63:  # GLOBAL
                module, name, _ = data[cursor : cursor + _LOOKAHEAD_BYTES].split(b"\n", 2)
                push(self._create_global(module.decode(), name.decode()))
                cursor += len(module) + len(name) + 2
            elif opcode == 0x49:  # INT, which Python 2 wrote for 64-bit values
                digits, _ = data[cursor : cursor + _LOOKAHEAD_BYTES].split(b"\n", 1)
                push(int(digits))
                cursor += len(digits) + 1
            elif opcode == 0x95:  # FRAME
                cursor += 8
            elif opcode == 0x80:  # PROTO
                self.protocol = data[cursor]
                cursor += 1
            elif opcode == 0x2E:  # STOP
                self.position = window_offset + cursor
                return stack.pop()
            else:
                raise ValueError(f"pickle opcode {opcode:#04x} is not used by protocols 2 to 5")

    def _create_global(self, module: str, name: str) -> Global:
        """Protocol 2 uses the Python 2 names of the standard library."""
        if self.protocol > 2:
            return Global(module, name)
        return Global(*NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))

    def _read_long_value(self, kind: str, offset: int, size: int, stack: list[Any]) -> Any:
        is_encode_argument = bool(stack) and type(stack[-1]) is Global and stack[-1].path == "_codecs.encode"
        if kind in ("bytes", "python2") or (kind == "text" and is_encode_argument):
            return Payload(self._region.part(offset, size), is_utf8=kind == "text")
        if kind == "bytearray":  # protocol 5 stores a writable array this way
            return Call(Global("builtins", "bytearray"), (Payload(self._region.part(offset, size)),))
        return _DECODERS[kind](self._read_bytes(offset, self._region.part(offset, size).size))


def _validate_key(key: Any) -> Any:
    pending = [key]
    for _ in range(_MAX_KEY_NODES):
        if isinstance(node := pending.pop(), tuple | frozenset):
            pending += node
        if not pending:
            return key
    raise ValueError("a key is nested too deeply")


def _set_items(target: Any, keys_and_values: list[Any]) -> None:
    if isinstance(target, Call):
        target.pairs = target = target.pairs or {}
    keys = [key if type(key) is str else _validate_key(key) for key in keys_and_values[::2]]
    dict.update(target, zip(keys, keys_and_values[1::2], strict=True))


def _append_items(target: Any, values: list[Any]) -> None:
    if isinstance(target, Call):
        target.items = target = target.items or []
    list.extend(target, values)


def _execute_newobj(stack: list[Any], keywords: Any = None) -> None:
    arguments = stack.pop()
    stack[-1] = Call(stack[-1], arguments, new=True, keywords=keywords)


def _execute_stack_global(stack: list[Any]) -> None:
    name = stack.pop()
    stack[-1] = Global(stack[-1] + "", name + "")


_MARK_OPCODES: dict[int, Callable[[list[Any], list[Any]], object]] = {
    0x75: lambda stack, group: _set_items(stack[-1], group),  # SETITEMS
    0x65: lambda stack, group: _append_items(stack[-1], group),  # APPENDS
    0x90: lambda stack, group: set.update(stack[-1], map(_validate_key, group)),  # ADDITEMS
    0x91: lambda stack, group: stack.append(frozenset(map(_validate_key, group))),  # FROZENSET
    0x31: lambda stack, group: None,  # POP_MARK
}
_STACK_OPCODES: dict[int, Callable[[list[Any]], object]] = {
    0x4E: lambda stack: stack.append(None),
    0x88: lambda stack: stack.append(True),
    0x5D: lambda stack: stack.append([]),
    0x8F: lambda stack: stack.append(set()),
    0x61: lambda stack: _append_items(stack[-2], [stack.pop()]),  # APPEND
    0x81: _execute_newobj,  # NEWOBJ
    0x92: lambda stack: _execute_newobj(stack, stack.pop()),  # NEWOBJ_EX
    0x93: _execute_stack_global,
    0x30: list.pop,  # POP
}
