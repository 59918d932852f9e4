"""Checks that inputs descend from one initialisation. Unrelated weights have no useful average."""

from collections.abc import Collection, Sequence

import numpy as np

from averager.errors import MismatchError
from averager.state_dicts import sampling
from averager.state_dicts.matching import match_tensor_names
from averager.state_dicts.names import strip_wrapper_prefixes
from averager.state_dicts.open_checkpoint import OpenCheckpoint
from averager.storage.threads import map_in_threads
from averager.tensors.lazy import Array

_MIN_SAMPLE_SIZE = 256  # the cosine of fewer values is noise
_MIN_RELATED_COSINE = 0.25  # measured: at least 0.53 within a run, and 0.06 between seeds
_MAX_CHANCE_DEVIATIONS = 4


class SimilarityCheck:
    """Compares samples of the tensors that all inputs have, except `excluded_names`."""

    def __init__(self, inputs: Sequence[OpenCheckpoint], excluded_names: Collection[str]) -> None:
        self._inputs, self._newest = inputs, inputs[-1].weights
        self._common: list[str] | None = None  # None for all, whose samples the inputs have already
        if excluded_names or any(each.weights.keys() != self._newest.keys() for each in inputs):
            ignored = set(map(strip_wrapper_prefixes, excluded_names))
            self._common = [name for name in self._newest if strip_wrapper_prefixes(name) not in ignored]
            for each in inputs:
                names = match_tensor_names(self._newest, each.weights, renaming="prefix").pairs
                self._common = [name for name in self._common if name in names]
        self._samples = self._sample_inputs(inputs)

    def _sample_inputs(self, inputs: Sequence[OpenCheckpoint]) -> list[Array]:
        def sample_input(each: OpenCheckpoint) -> Array:
            if self._common is None:
                return each.sample
            pairs = match_tensor_names(self._newest, each.weights, renaming="prefix").pairs
            weights = {name: each.weights[counterpart] for name, counterpart in pairs.items()}
            return sampling.sample_weights({name: weights[name] for name in self._common if name in weights})

        return map_in_threads(sample_input, inputs, remote=self._inputs[-1].is_remote)

    def find_dissimilar_inputs(self) -> dict[int, float]:
        """Return the indices of the inputs that do not resemble the newest, each with its cosine."""
        cosines = enumerate(_compute_cosine(values, self._samples[-1]) for values in self._samples[:-1])
        return {index: cosine for index, cosine in cosines if cosine < _MIN_RELATED_COSINE}

    def require_same_initialization(self, unselected: Sequence[OpenCheckpoint]) -> None:
        """A long run drifts far from its start, but each of its checkpoints resembles the next."""
        pending = dict(enumerate([*self._samples, *self._sample_inputs(unselected)]))
        reached = [pending.pop(len(self._inputs) - 1)]
        for known in reached:
            related = [index for index, values in pending.items() if not are_independent(values, known)]
            reached += map(pending.pop, related)
        if unreached := [each for index, each in enumerate(self._inputs) if index in pending]:
            raise MismatchError(
                f"The weights of {unreached[0].label} are unrelated to those of {self._inputs[-1].label}, "
                "as if from another initialisation. Narrow them with `pattern`, or list the files.",
                code="unrelated_weights",
                path=unreached[0].label,
            )


def _compute_cosine(a: Array, b: Array) -> float:
    """Return 1 if the samples are too small or not comparable."""
    if a.size != b.size or a.size < _MIN_SAMPLE_SIZE:
        return 1.0
    usable = (abs(a) < 1e3) & (abs(b) < 1e3)  # excludes masks
    a, b = a[usable], b[usable]
    norms = float(np.sqrt((a * a).sum() * (b * b).sum()))
    return float((a * b).sum()) / norms if norms else 1.0


def are_independent(a: Array, b: Array) -> bool:
    """Return whether signs agree only by chance. Unlike a cosine, no single tensor dominates that."""
    if _compute_cosine(a, b) >= _MIN_RELATED_COSINE:
        return False
    agreements = np.nan_to_num(np.sign(a) * np.sign(b))
    count = int(np.count_nonzero(agreements))
    return count >= _MIN_SAMPLE_SIZE // 2 and bool(
        abs(agreements.sum()) < _MAX_CHANCE_DEVIATIONS * np.sqrt(count)
    )
