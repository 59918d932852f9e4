"""Finds inputs with equal weights, reading as little of them as possible."""

import os
from collections.abc import Callable, Hashable, Iterator

from zlib_ng.zlib_ng import crc32

from averager import lora
from averager.dtypes import ITEMSIZES
from averager.state_dicts import sampling
from averager.state_dicts.names import Tensors, strip_wrapper_prefixes
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.storage import paths
from averager.storage.files import BLOCK_BYTES
from averager.storage.threads import map_in_threads
from averager.tensors.geometry import split_into_boxes
from averager.tensors.lazy import Stored, Tensor, UnreadableTensor, as_bytes
from averager.tensors.tree import KeyPath

type Probe = Callable[[OpenCheckpoint], Hashable]
type Role = str | KeyPath


def find_duplicate_groups(inputs: list[OpenCheckpoint]) -> list[list[OpenCheckpoint]]:
    """Return each group of two or more inputs with equal weights."""
    found = []
    for similar in _split_group(inputs, lambda each: each.sample.tobytes()):
        links: dict[Hashable, list[OpenCheckpoint]] = {}
        for each in similar:
            links.setdefault(_get_file_identity(each), []).append(each)
        for same in _cluster_duplicates([same[0] for same in links.values()]):
            found.append([link for each in same for link in links[_get_file_identity(each)]])
    # Equal factors under another scale are another adapter.
    return [part for same in found for part in _split_group(same, lora.read_scales)]


def _get_file_identity(each: OpenCheckpoint) -> Hashable:
    if each.place is None:
        return each
    if paths.is_url(each.place.path):
        return each.place.path, each.key
    try:
        status = os.stat(each.place.path)
    except OSError:
        return each
    return status.st_dev, status.st_ino or each.place.path, each.key


def _split_group(group: list[OpenCheckpoint], probe: Probe) -> list[list[OpenCheckpoint]]:
    """Return the subgroups whose members `probe` cannot distinguish."""
    if len(group) < 2:
        return []
    parts: dict[Hashable, list[OpenCheckpoint]] = {}
    results = map_in_threads(probe, group, remote=any(each.is_remote for each in group))
    for each, result in zip(group, results, strict=True):
        parts.setdefault(result, []).append(each)
    return [part for part in parts.values() if len(part) > 1]


def _cluster_duplicates(group: list[OpenCheckpoint]) -> list[list[OpenCheckpoint]]:
    """An input with a subset of another's state dicts duplicates it, if there is only one such other."""
    weights = {each: _get_weights_by_role(each) for each in group}
    by_roles: dict[frozenset[Role], list[OpenCheckpoint]] = {}
    for each in sorted(group, key=lambda each: -len(weights[each])):
        by_roles.setdefault(frozenset(weights[each]), []).append(each)
    clusters: dict[OpenCheckpoint, list[OpenCheckpoint]] = {}  # by their first member
    for roles, members in by_roles.items():
        supersets = dict.fromkeys(first for first in clusters if weights[first].keys() > roles)
        compared = {each: {role: weights[each][role] for role in roles} for each in (*supersets, *members)}
        clustered = set()
        for same in _confirm_duplicates(compared):
            originals = [each for each in same if each in supersets]
            if own := [each for each in same if each not in originals]:
                clusters.setdefault(originals[0] if len(originals) == 1 else own[0], []).extend(own)
                clustered.update(own)
        clusters |= {each: [each] for each in members if each not in clustered}
    return list(clusters.values())


def _get_weights_by_role(each: OpenCheckpoint) -> dict[Role, Tensors]:
    """Return the trained state dicts by role, since files of one run may store them under other keys."""
    state_dicts = each.state_dicts
    keys = [*state_dicts.modules, *(mapping.key for mapping in state_dicts.ema_mappings)]
    if state_dicts.primary is None:
        return {key: state_dicts.by_key[key] for key in keys}
    substitute = state_dicts.get_substitute(state_dicts.primary, each.ema)
    selected_key = substitute.key if substitute else state_dicts.primary
    contains_both = substitute is not None and substitute.key == substitute.base
    roles: dict[KeyPath | None, Role] = {state_dicts.ema: "ema", state_dicts.raw: "raw"}
    others = {
        roles.get(key, key): state_dicts.by_key[key] for key in keys if key != selected_key or contains_both
    }
    return {"selected": each.weights, **others}


def _confirm_duplicates(weights: dict[OpenCheckpoint, dict[Role, Tensors]]) -> list[list[OpenCheckpoint]]:
    group = list(weights)
    if len(group) < 2:
        return []
    contents: dict[OpenCheckpoint, Tensors] = {}
    for each, state_dicts in weights.items():
        contents[each] = {
            f"{role}/{strip_wrapper_prefixes(n)}": t
            for role, tensors in state_dicts.items()
            for n, t in tensors.items()
        }
        if any(isinstance(tensor, UnreadableTensor) for tensor in contents[each].values()):
            return []

    def get_structure(each: OpenCheckpoint) -> Hashable:
        return frozenset((name, tensor.dtype, tensor.shape) for name, tensor in contents[each].items())

    confirmed = []
    for similar in _split_group(group, get_structure):
        groups = [similar]
        for probe in _iter_probes(contents, contents[similar[0]]):
            groups = [part for same in groups for part in _split_group(same, probe)]
        confirmed += groups
    return confirmed


def _iter_probes(contents: dict[OpenCheckpoint, Tensors], model: Tensors) -> Iterator[Probe]:
    """Yield a probe of every tensor's middle, then checksums of whole tensors, smallest first."""
    names = sorted(model, key=lambda name: (model[name].nbytes, name))
    if not any(each.is_remote for each in contents):  # there, each would be a request
        yield lambda c: b"".join(
            array.tobytes() for array in sampling.read_middle_values(contents[c], names, 16)
        )
    start = 0
    while start < len(names):
        batch = names[start : 4 * start + 8]
        yield lambda c, batch=batch: tuple(_compute_crc(contents[c][name]) for name in batch)  # type: ignore[misc]
        start += len(batch)


def _compute_crc(tensor: Tensor) -> int:
    region = tensor.region if isinstance(tensor, Stored) and tensor.is_contiguous else None
    if region and region.crc and region.size == tensor.nbytes:
        return region.crc
    value = 0
    limit = 8 * BLOCK_BYTES // ITEMSIZES[tensor.dtype] if tensor.is_splittable else tensor.size
    for box in split_into_boxes(tensor.shape, limit):
        value = crc32(as_bytes(tensor.read_array(box)), value)
    return value
