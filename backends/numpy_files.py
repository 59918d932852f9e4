""".npy and .npz files beside a model's weights, such as a trained prompt. Alone they are not checkpoints."""

import io
import math
from typing import Any

from numpy.lib import format as npy

from averager.dtypes import ITEMSIZES, STORAGE_DTYPES
from averager.engine.draft import Draft, Segment
from averager.formats.protocol import Document, Format
from averager.storage.files import Region
from averager.storage.places import Place
from averager.tensors.geometry import compute_c_strides
from averager.tensors.lazy import Stored, Tensor

from . import zips
from .errors import translate_parse_errors
from .views import TransformedTensor

_MAX_HEADER_BYTES = 1 << 14
_DTYPES = {name for name in ITEMSIZES if STORAGE_DTYPES[name].name == name}


class NumpyFormat(Format):
    name = "numpy"

    def recognise(self, place: Place) -> bool:
        is_archive = place.name.endswith(".npz") and place.head.startswith(zips.MAGIC)
        return is_archive or place.head.startswith(npy.MAGIC_PREFIX)

    def load(self, place: Place) -> Document:
        """The tree is None unless every array is numeric."""
        tree: Any
        with translate_parse_errors(place.label, self.name):
            if place.head.startswith(npy.MAGIC_PREFIX):
                tree = _parse_npy(place.region)
            else:
                archive = zips.ZipReader(place.region)
                tree = {
                    name.removesuffix(".npy"): _parse_npy(archive.get_member(name))
                    for name in archive.get_member_sizes()
                }
                tree = None if None in tree.values() else tree
        return Document(tree, self, [place.file])

    def draft(self, tree: Any, like: Document | None, *, mark: bool = False) -> Draft:
        self.require_dtypes({"array": tree} if isinstance(tree, Tensor) else tree, _DTYPES)
        if isinstance(tree, Tensor):
            return Draft({"": _build_npy(tree)})
        members = {f"{name}.npy": _build_npy(tensor) for name, tensor in tree.items()}
        return Draft({"": zips.build_archive(members)})


def _parse_npy(region: Region) -> Tensor | None:
    stream = io.BytesIO(region.read(0, min(region.size, _MAX_HEADER_BYTES)))
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.name not in _DTYPES:
        return None
    values = region.part(stream.tell(), math.prod(shape) * dtype.itemsize)
    strides = compute_c_strides(shape[::-1])[::-1] if is_fortran else None
    stored = Stored(dtype.name, shape, values, 0, strides)
    return stored if dtype.isnative else TransformedTensor(stored, swap=True)


def _build_npy(tensor: Tensor) -> list[Segment]:
    header = io.BytesIO()
    fields = {"descr": STORAGE_DTYPES[tensor.dtype].str, "fortran_order": False, "shape": tensor.shape}
    npy.write_array_header_1_0(header, fields)
    return [header.getvalue(), tensor]


FORMAT = NumpyFormat()
