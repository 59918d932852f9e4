"""The mean of low-rank updates, computed without forming a dense update.

With the inputs' factors stacked into B and A, the mean is B D A', where the diagonal matrix D contains each
weight times its scale. Its norms and singular values follow from the Gram matrices B'B and A'A, whose size
is the sum of the ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from averager.lora.factors import FactorStack
from averager.storage.files import ReadBatch
from averager.tensors.lazy import Array

MAX_TOTAL_RANK = 1536  # of all inputs; memory is quadratic in it, and time is cubic
MIN_RELATIVE_NORM = 1e-4  # a sum that is a smaller fraction of its terms is mostly rounding error
_SINGULAR_VALUE_CUTOFF = 1e-6  # relative; Gram matrices keep half of the digits of float64
_FLOAT64 = np.finfo(np.float64)


class NonFiniteError(ArithmeticError):
    """A Gram matrix contains NaN or an infinity."""


@dataclass(frozen=True)
class UpdateErrors:
    """Frobenius norms, relative to `norm`."""

    factor_mean: float  # the error of the elementwise mean; infinite if the ranks differ
    by_rank: Array  # the error of the best approximation, from rank 0 to the sum of the ranks
    spread: float  # the root-mean-square distance of the inputs' updates from their mean
    norm: float  # of the mean update

    def get_truncation_error(self, rank: int) -> float:
        return float(self.by_rank[min(rank, len(self.by_rank) - 1)])


@dataclass(frozen=True, eq=False)
class MeanUpdate:
    """The weighted mean of one module's updates."""

    up: FactorStack
    down: FactorStack
    weights: Sequence[float]  # they sum to 1
    scales: Sequence[float]

    @property
    def total_rank(self) -> int:
        return sum(self.up.ranks)

    @property
    def _diagonal(self) -> Array:
        return np.repeat(np.multiply(self.weights, self.scales), self.up.ranks)

    def measure_errors(self) -> UpdateErrors:
        up, down = _compute_gram(self.up), _compute_gram(self.down)
        distance, spread = self._measure_factor_mean(up, down), self._measure_spread(up, down)
        up *= np.outer(self._diagonal, self._diagonal)
        term_norms, root = _compute_term_norms(up, down), _compute_cholesky(down)
        eigenvalues = np.linalg.eigvalsh(root.mT @ up @ root).clip(0).sum(axis=0)  # in ascending order
        residuals = np.sqrt(np.append(np.cumsum(eigenvalues)[::-1], 0))
        min_norm = MIN_RELATIVE_NORM * np.linalg.norm(term_norms) if term_norms.any() else 1.0
        norm = float(max(residuals[0], min_norm))
        return UpdateErrors(distance / norm, residuals / norm, spread / norm, norm)

    def _measure_factor_mean(self, up: Array, down: Array) -> float:
        """The two updates differ by B X A', whose squared norm is the trace of B'B X A'A X."""
        rank, *other_ranks = set(self.up.ranks)
        if other_ranks:
            return np.inf
        difference = np.diag(self._diagonal)
        difference -= np.kron(self.scales[-1] * np.outer(self.weights, self.weights), np.eye(rank))
        return float(np.sqrt(abs(np.vdot(up @ difference, difference @ down))))

    def _measure_spread(self, up: Array, down: Array) -> float:
        """The inner product of two updates is the sum of one block of B'B * A'A."""
        starts, weights = np.cumsum([0, *self.up.ranks[:-1]]), np.asarray(self.weights)
        products = np.add.reduceat(np.einsum("eij,eij->ij", up, down), starts, axis=0)
        products = np.add.reduceat(products, starts, axis=1) * np.outer(self.scales, self.scales)
        squared_distances = np.diag(products) - 2 * products @ weights + weights @ products @ weights
        return float(np.sqrt(abs(weights) @ squared_distances.clip(0)))

    def compute_coefficients(self, rank: int, scale: float) -> tuple[Array, Array]:
        """Return the matrices that turn the up and down stacks into the best factors of `rank`."""
        diagonal = self._diagonal / scale
        if rank >= self.total_rank:  # the stacks themselves are exact
            identity = np.eye(self.total_rank, rank)
            return identity, identity * diagonal[:, None]
        up, down = _compute_gram(self.up) * np.outer(diagonal, diagonal), _compute_gram(self.down)
        term_norms, root = _compute_term_norms(up, down), _compute_cholesky(down)
        eigenvalues, eigenvectors = np.linalg.eigh(root.mT @ up @ root)
        singular_values = np.sqrt(eigenvalues.clip(0))[:, None, : -rank - 1 : -1]
        # Each factor gets the square root of each singular value. Those below the cutoff give zeros.
        singular_values[singular_values <= _SINGULAR_VALUE_CUTOFF * term_norms[:, None, None]] = np.inf
        directions = root @ eigenvectors[..., : -rank - 1 : -1] * singular_values**-0.5
        return directions * diagonal[:, None], up @ directions / singular_values


def _compute_gram(stack: FactorStack) -> Array:
    gram = np.zeros((stack.experts, sum(stack.ranks), sum(stack.ranks)))
    with np.errstate(all="ignore"):
        for block in stack.iter_blocks(ReadBatch()):
            gram += block.mT @ block
    if not np.isfinite(gram).all():
        raise NonFiniteError
    return gram


def _compute_term_norms(up: Array, down: Array) -> Array:
    """For each expert, the norm that the mean would have if its rank-1 terms were orthogonal."""
    return np.asarray(np.sqrt(np.einsum("eii,eii->e", up, down)))


def _compute_cholesky(gram: Array) -> Array:
    """The diagonal of `gram` is increased in place by its rounding error, as it may be singular."""
    diagonal = np.einsum("eii->ei", gram)
    diagonal += diagonal * (16 * gram.shape[1] * _FLOAT64.eps) + _FLOAT64.tiny
    return np.linalg.cholesky(gram)
