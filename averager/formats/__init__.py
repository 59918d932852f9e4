"""The format protocol, and the registry that finds the format of a file or a directory.

The exported names are all that a plug-in needs to add a format that is read by byte range.
"""

from averager.engine.draft import Checksum, Draft, cut
from averager.formats.protocol import Document, Format
from averager.storage.files import File, Region
from averager.storage.places import Place
from averager.tensors.lazy import Stored, Tensor

__all__ = ["Checksum", "Document", "Draft", "File", "Format", "Place", "Region", "Stored", "Tensor", "cut"]
