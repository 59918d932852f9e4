"""safetensors: an 8-byte length, a JSON header, then the tensors' bytes with no gaps."""

import functools
import json
import sys
from typing import Any

from averager.dtypes import ITEMSIZES
from averager.engine.draft import Draft, Segment
from averager.errors import OutputError
from averager.formats.protocol import Document, Format
from averager.formats.registry import SUFFIXES
from averager.storage.files import BytesFile, Region
from averager.storage.places import Place
from averager.tensors.lazy import Stored, Tensor, create_unsupported_tensor

from ..errors import translate_parse_errors

_DTYPES_BY_CODE = {
    "BOOL": "bool",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
} | {
    f"{code}{bits}": f"{name}{bits}"
    for code, name in (("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}
_CODES_BY_DTYPE = {name: code for code, name in _DTYPES_BY_CODE.items()}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_CACHED_HEADER_BYTES = 1_000_000  # about 8,000 tensors, which take 4 MB when parsed
_METADATA_KEY = "__metadata__"
# Spaces before the header's closing brace mark an average. Readers ignore them, and a re-save drops them.
_MARKER = b" " * 13 + b"}"
_LEGACY_MARKER_KEY = "averager"  # the key in the metadata that release 0.1.0 wrote

# A tensor's start, stop, dtype and shape. A plain tuple is smaller and faster than a named one.
type _Entry = tuple[int, int, str, tuple[int, ...]]


class SafetensorsFormat(Format):
    name = "safetensors"
    suffixes = SUFFIXES[name]

    def recognise(self, place: Place) -> bool:
        head = place.head
        return head[8:9] == b"{" and head[4:8] == bytes(4) and not head.startswith(b"PK\x03\x04")

    def load(self, place: Place) -> Document:
        file = place.file
        with translate_parse_errors(file.label, self.name):
            size = int.from_bytes(file.read(0, 8), "little")
            if size > _MAX_HEADER_BYTES:
                raise ValueError(f"the header is larger than {_MAX_HEADER_BYTES:,} bytes")
            text, data = file.read(8, size), Region.from_file(file).part(8 + size, file.size - 8 - size)
            parse_header = _parse_header_cached if size < _MAX_CACHED_HEADER_BYTES else _parse_header
            metadata, templates = parse_header(text, data.size)
        tensors = {
            name: tensor.with_region(data) if isinstance(tensor, Stored) else tensor
            for name, tensor in templates.items()
        }
        metadata, is_average = dict(metadata), text[-32:].rstrip().endswith(_MARKER)
        is_average |= metadata.pop(_LEGACY_MARKER_KEY, None) is not None
        return Document(tensors, self, [file], is_average=is_average, facts=metadata)

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        tensors = {name: leaf for name, leaf in tree.items() if isinstance(leaf, Tensor)}
        if _METADATA_KEY in tensors:
            message = f"safetensors reserves the tensor name {_METADATA_KEY!r}. Choose another output format."
            raise OutputError(message, code="reserved_tensor_name", tensor=_METADATA_KEY)
        # Hugging Face's loader rejects metadata that does not name a format.
        metadata = dict(like.facts) if like else {"format": "pt"}
        entries = [f'"{_METADATA_KEY}":{json.dumps(metadata, separators=(",", ":"))}'] if metadata else []
        self.require_dtypes(tensors, _CODES_BY_DTYPE)
        data: list[Segment] = []
        offset = 0
        # In order of decreasing item size, every tensor is aligned.
        for name in sorted(tensors, key=lambda name: -ITEMSIZES[tensors[name].dtype]):
            entries.append(_format_entry(name, tensors[name], offset))
            data.append(tensors[name])
            offset += tensors[name].nbytes
        text = b"{" + ",".join(entries).encode() + (_MARKER if mark else b"}")
        text += b" " * (-len(text) % 8)
        dropped = [str(name) for name in tree if name not in tensors]
        segments = [len(text).to_bytes(8, "little") + text, *data]
        return Draft({"": segments}, dropped=dropped, loader="safetensors.torch.load_file({path})")


def _format_entry(name: str, tensor: Tensor, start: int) -> str:
    shape, offsets = ",".join(map(str, tensor.shape)), f"{start},{start + tensor.nbytes}"
    code = _CODES_BY_DTYPE[tensor.dtype]
    return f'{json.dumps(name)}:{{"dtype":"{code}","shape":[{shape}],"data_offsets":[{offsets}]}}'


def _parse_header(text: bytes, size: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the metadata, and the tensors as views of a placeholder region of `size` bytes."""
    header = json.loads(text, object_pairs_hook=_parse_json_object)
    metadata = dict(header.pop(_METADATA_KEY, None) or {})
    tensors: dict[str, Tensor] = {}
    data, end = Region(BytesFile(b"", ""), 0, size), 0
    for name, entry in sorted(header.items(), key=lambda item: item[1][:2]):
        try:
            tensors[sys.intern(name)] = _create_tensor(entry, data, end)
        except ValueError as error:
            raise ValueError(f"tensor {name!r}: {error}") from None
        end = entry[1]
    if end != size:
        raise ValueError(f"the header specifies {end:,} bytes of data, but the file has {size:,}")
    return metadata, tensors


# The checkpoints of a run usually have identical headers. Parsing each one makes a job on 5,000 small
# tensors 50% slower.
_parse_header_cached = functools.lru_cache(maxsize=1)(_parse_header)


def _parse_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Entry:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a name appears twice in the header")
    if type(fields.get("data_offsets")) is list:
        start, stop = fields["data_offsets"]
        return start, stop, sys.intern(fields["dtype"]), tuple(fields["shape"])
    return fields


def _create_tensor(entry: _Entry, data: Region, expected_start: int) -> Tensor:
    start, stop, code, shape = entry
    if start != expected_start:
        raise ValueError("the data does not start where the previous tensor ends")
    if code not in _DTYPES_BY_CODE:
        return create_unsupported_tensor(code)
    tensor = Stored(_DTYPES_BY_CODE[code], shape, data, start)
    if tensor.nbytes != stop - start:
        raise ValueError("the shape does not match the data offsets")
    return tensor


FORMAT = SafetensorsFormat()
