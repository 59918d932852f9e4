"""The inert nodes that represent the globals, calls and long payloads of a pickle."""

import codecs
import collections
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from averager.dtypes import ITEMSIZES
from averager.errors import OutputError
from averager.storage.files import BytesFile, Region
from averager.storage.streams import StagedFile
from averager.tensors.lazy import Stored, Tensor, UnreadableTensor
from averager.tensors.tree import MAX_DEPTH, MAX_ENTRIES, OpaqueObject

from ..errors import WEIGHTS_ONLY
from ..views import TransformedTensor

type _LinkedPath = tuple[_LinkedPath, Any] | None  # the path to the parent, and the last key

# The `origin` of a plain torch tensor with requires_grad=True: an empty tuple of wrapper calls.
REQUIRES_GRAD = ()
_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_SET_CLASSES = ("builtins.set", "builtins.frozenset", "__builtin__.set", "__builtin__.frozenset")
_NUMPY_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}


class Global:
    """A qualified name that is never imported."""

    __slots__ = ("module", "name", "path")

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name, self.path = module, name, f"{module}.{name}"


class Python2String(str):
    """A Python 2 `str`, decoded as latin-1. The loader decides whether it is text or bytes."""

    __slots__ = ()


class Payload(NamedTuple):
    """A long byte string that stays in the file. Protocol 2 stores them as latin-1 text, in UTF-8."""

    region: Region
    is_utf8: bool = False

    def __deepcopy__(self, memo: object) -> "Payload":
        return self


class DeferredValue(OpaqueObject):
    """A value that is parsed only if it is written."""

    def load_value(self) -> Any:
        raise NotImplementedError


class Call(OpaqueObject):
    """An object, represented by the call that would create it and the state that would be set on it."""

    __slots__ = ("_tensors", "arguments", "callee", "items", "keywords", "new", "pairs", "state")

    def __init__(self, callee: Any, arguments: Any = (), new: bool = False, keywords: Any = None) -> None:
        self.callee, self.arguments, self.keywords = callee, arguments, keywords
        self.new = new  # whether the object is created with `callee.__new__`
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: dict[Any, Any] | None = None
        self._tensors: dict[str, Tensor] | None = None  # the cached result of find_tensors

    @property
    def path(self) -> str:
        return self.callee.path if isinstance(self.callee, Global) else ""

    @property
    def attributes(self) -> Mapping[Any, Any]:
        return self.state if isinstance(self.state, dict) else {}

    @property
    def sole_argument(self) -> Any:
        return self.arguments[0] if type(self.arguments) is tuple and len(self.arguments) == 1 else None

    @property
    def is_model(self) -> bool:
        return self.pairs is None and "_parameters" in self.attributes

    @property
    def _is_frozen_dict(self) -> bool:
        """An immutable mapping is pickled with its items as the constructor's argument."""
        return type(self.sole_argument) is dict and self.path.lower().endswith(".frozendict")

    def set_state(self, state: Any) -> Any:
        """Apply the BUILD opcode. A result other than None replaces this node."""
        self.state = state

    def get_children(self) -> Mapping[Any, Any] | None:
        """Return a mapping's items, a module's state dict, or the tensors anywhere inside another object."""
        if self.pairs is not None:
            return self.pairs
        if self._is_frozen_dict:
            return dict(self.sole_argument)
        if not self.is_model:
            return self.find_tensors() or None
        state_dict = dict(_iter_state_dict(self, "", itertools.count(1)))
        unlisted = self.find_unlisted_tensors(state_dict)
        return state_dict | {name: tensor for name, tensor in unlisted.items() if _is_trained(tensor)}

    def find_unlisted_tensors(self, children: Mapping[Any, Any]) -> dict[str, Tensor]:
        """Return the reachable tensors that are not among `children`."""
        listed_ids = set(map(id, children.values()))
        return {name: tensor for name, tensor in self.find_tensors().items() if id(tensor) not in listed_ids}

    def find_tensors(self) -> dict[str, Tensor]:
        """Return every reachable tensor, named by its shortest path."""
        if self._tensors is not None:
            return self._tensors
        tensors: dict[str, Tensor] = {}
        visited: dict[int, Any] = {id(self): self}
        queue = collections.deque[tuple[_LinkedPath, Any]]([(None, self)])
        while queue:
            path, node = queue.popleft()
            for key, child in _list_references(node):
                if id(child) in visited or not isinstance(child, Tensor | Call | dict | list | tuple):
                    continue
                visited[id(child)] = child
                if isinstance(child, Tensor):
                    name = _format_path((path, key))
                    tensors[f"{name}.{len(tensors)}" if name in tensors else name] = child
                elif not isinstance(child, Call) or child._tensors != {}:
                    queue.append(((path, key), child))
        # If there are no tensors, none of the visited objects needs a search of its own.
        for node in [self] if tensors else visited.values():
            if isinstance(node, Call):
                node._tensors = tensors
        return tensors

    def with_children(self, children: Mapping[Any, Any]) -> "Call":
        if self.pairs is not None:
            result = copy.copy(self)
            result.pairs = dict(children)
            if self.attributes.keys() == self.pairs.keys():  # EasyDict mirrors its items as attributes
                result.state = dict(children)
            return result
        if self._is_frozen_dict:
            result = copy.copy(self)
            result.arguments, result._tensors = (dict(children),), None
            return result
        previous = self.get_children() or {}
        replacements = {id(previous[key]): child for key, child in children.items() if key in previous}
        try:
            return copy.deepcopy(self, replacements)  # aliases and cycles must refer to the new tensors too
        except RecursionError:
            message = f"An object of class {self.path} in the newest input is nested too deeply to be copied."
            raise OutputError(message, code="limit_exceeded", suggestions=[WEIGHTS_ONLY]) from None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Call":
        result = memo[id(self)] = copy.copy(self)
        result._tensors = None
        for field in ("arguments", "keywords", "state", "items", "pairs"):
            setattr(result, field, copy.deepcopy(getattr(self, field), memo))
        return result

    def to_builtin_value(self) -> Any:
        if self.pairs is not None:
            return self.pairs
        if self.path == "collections.OrderedDict":
            return {}
        if self.path in _NUMPY_SCALARS:
            return _decode_numpy_scalar(self.arguments)
        if self.path.startswith("omegaconf."):
            return self.attributes.get("_content", self.attributes.get("_val"))
        if self.path in _SET_CLASSES and isinstance(items := self.sole_argument, list):
            return frozenset(item for item in items if isinstance(item, str | int | float))
        if self.path == "torch.Size" or self._is_frozen_dict:
            return self.sole_argument
        return self.attributes or None


def _list_references(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    if not isinstance(node, Call):
        return enumerate(node)
    fields = node.attributes.items() or [("state", node.state)]
    arguments = [("arguments", node.arguments), ("keywords", node.keywords)]
    return [*fields, *(node.pairs or {}).items(), *enumerate(node.items or ()), *arguments]


def _format_path(path: _LinkedPath) -> str:
    keys: list[str] = []
    while path and len(keys) < MAX_DEPTH:
        path, key = path
        if key not in ("_modules", "_parameters", "_buffers"):
            keys.append(str(key) if isinstance(key, str | int) else "?")
    return ".".join(reversed(keys))


def _is_trained(tensor: Tensor) -> bool:
    """Return whether a tensor outside a module's state dict receives gradients, or is a packed weight."""
    origin = tensor.origin
    if isinstance(tensor, UnreadableTensor):
        return isinstance(origin, Call) and origin.path.endswith("qtensor")
    if not isinstance(origin, tuple):
        return False
    return origin == REQUIRES_GRAD or any(
        callee.name.startswith("_rebuild_parameter") for callee, _ in origin
    )


def _to_mapping(node: Any) -> Mapping[Any, Any]:
    return node if isinstance(node, dict) else getattr(node, "pairs", None) or {}


def _iter_state_dict(
    module: Call, prefix: str, module_counter: Iterator[int], depth: int = 0
) -> Iterator[tuple[str, Tensor]]:
    """Yield the entries that `torch.nn.Module.state_dict` would return."""
    if depth > MAX_DEPTH or next(module_counter) > MAX_ENTRIES // 10:
        raise RecursionError
    fields = module.attributes
    non_persistent = fields.get("_non_persistent_buffers_set")
    if isinstance(non_persistent, Call):  # a set, before protocol 4
        non_persistent = non_persistent.sole_argument
    non_persistent = non_persistent if isinstance(non_persistent, set | list) else ()
    for group in ("_parameters", "_buffers"):
        for name, tensor in _to_mapping(fields.get(group)).items():
            if isinstance(tensor, Tensor) and name not in non_persistent:
                yield f"{prefix}{name}", tensor
    for name, child in _to_mapping(fields.get("_modules")).items():
        if isinstance(child, Call):
            yield from _iter_state_dict(child, f"{prefix}{name}.", module_counter, depth + 1)


class NumpyDtype(NamedTuple):
    name: str
    is_big_endian: bool
    is_ml_dtype: bool


def parse_numpy_dtype(node: Any) -> NumpyDtype | None:
    """Return the dtype that a pickled `numpy.dtype` describes, if it is one of ml_dtypes or of ITEMSIZES."""
    match node:
        case Call(path="numpy.dtype", arguments=(Global(module="ml_dtypes", name=name), *_), state=state):
            return NumpyDtype(name, state[1] == ">", is_ml_dtype=True)
        case Call(path="numpy.dtype", arguments=(str(code), *_), state=state) if code[1:].isdigit():
            name = "bool" if code == "b1" else f"{_NUMPY_KINDS.get(code[0])}{8 * int(code[1:])}"
            return NumpyDtype(name, state[1] == ">", is_ml_dtype=False) if name in ITEMSIZES else None
    return None


def get_payload_region(payload: Any, size: int, label: str) -> Region:
    """Return the `size` bytes of an array, however they were pickled."""
    if isinstance(payload, Call) and payload.path == "builtins.bytearray":
        payload = payload.sole_argument
    if isinstance(payload, Python2String):
        payload = payload.encode("latin1")
    if isinstance(payload, bytes | bytearray):
        region = Region.from_file(BytesFile(bytes(payload), label))
    elif payload.is_utf8:
        region = Region.from_file(StagedFile(_decode_utf8, [payload.region], min(size, payload.region.size)))
    else:
        region = payload.region
    if region.size != size:
        raise ValueError(f"the shape of an array requires {size:,} bytes, but {region.size:,} are stored")
    return region


def _decode_utf8(regions: Sequence[Region]) -> Iterator[bytes]:
    for text in codecs.iterdecode(regions[0].iter_blocks(), "utf-8", "replace"):
        yield text.encode("latin1", "ignore")  # invalid text shortens the result, which StagedFile rejects


def _decode_numpy_scalar(arguments: Any) -> Any:
    try:
        dtype_node, payload = arguments
        if (dtype := parse_numpy_dtype(dtype_node)) is None:
            return None
        scalar = Stored(dtype.name, (), get_payload_region(payload, ITEMSIZES[dtype.name], ""))
        return (TransformedTensor(scalar, swap=True) if dtype.is_big_endian else scalar).to_numpy().item()
    except (ValueError, TypeError, LookupError, AttributeError):
        return None
