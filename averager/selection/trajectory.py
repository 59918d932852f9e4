"""Checks an order against the distances between sampled weights. Distances reject an order, but set none."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from averager.discovery.reader import CheckpointInfo
from averager.state_dicts import similarity

_MIN_SAMPLE_SIZE = 256
_MIN_JUMP_RATIO = 2  # of the distance across a discontinuity to the adjacent distances
_MAX_COMPARED_COUNT = 64  # of the checkpoints before a jump


def _measure_distance(a: CheckpointInfo, b: CheckpointInfo) -> float:
    """Return the Euclidean distance between two samples, or NaN if they are not comparable."""
    first, second = a.input.sample, b.input.sample
    if len(a.input.weights) != len(b.input.weights) or not first.size == second.size >= _MIN_SAMPLE_SIZE:
        return math.nan
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(first - second))


def is_nearer_to_older(
    checkpoint: CheckpointInfo, ordered: Sequence[CheckpointInfo], ratio: float = 1.25
) -> bool:
    """Return whether `checkpoint` is `ratio` times nearer to an older one of `ordered` than to the last."""
    distances = [_measure_distance(checkpoint, each) for each in ordered]
    return any(ratio * distance < distances[-1] for distance in distances[:-1])


def may_lie_between(
    checkpoint: CheckpointInfo, neighbors: Sequence[CheckpointInfo], series: Iterable[CheckpointInfo]
) -> bool:
    """Return False if another checkpoint of `series` is clearly nearer than each of `neighbors`."""
    others = [each for each in series if each is not checkpoint and each not in neighbors]
    return not all(is_nearer_to_older(checkpoint, [*others, neighbor]) for neighbor in neighbors)


def iter_discontinuities(series: Sequence[CheckpointInfo]) -> Iterator[tuple[CheckpointInfo, CheckpointInfo]]:
    """Yield the consecutive checkpoints between which one run's files end and another's begin.

    A loss spike or a warm restart also moves the weights far, but it does not move them back: only a run
    that branched earlier is nearer to an older checkpoint than to its predecessor.
    """
    pairs = list(pairwise(series))
    distances = [_measure_distance(a, b) for a, b in pairs]
    gaps = [b.parsed.counters[-1] - a.parsed.counters[-1] for a, b in pairs]
    for index, (earlier, later) in enumerate(pairs[1:], 1):
        adjacent = [other for other in (index - 1, index + 1) if other < len(pairs)]
        is_jump = all(
            gaps[other] > 0
            and distances[index] > _MIN_JUMP_RATIO * distances[other] * max(1, gaps[index] / gaps[other])
            for other in adjacent
        )
        if is_jump and (
            is_nearer_to_older(
                later, [*series[: index : index // _MAX_COMPARED_COUNT + 1], earlier], ratio=1.1
            )
            or similarity.are_independent(earlier.input.sample, later.input.sample)
        ):
            yield earlier, later
