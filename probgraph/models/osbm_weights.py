"""Where the free weights stand in W̃, and the moments of the logits a = z̃ᵀ W̃ z̃′.

A logit is linear in the free weights, a = φᵀw, with φ the folded outer product of z̃ and z̃′. Both bounds and
their updates need only φᵀCφ for every pair, and the transpose of that map, Σ weight · φφᵀ.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_SPARSE_PRODUCTS = 64


def augment(memberships: Tensor) -> Tensor:
    """z̃ = (z, 1)."""
    return torch.nn.functional.pad(memberships, (0, 1), value=1.0)


@dataclass(frozen=True)
class Moments:
    """E[z̃] (n, Q+1) of nodes or patterns, and E[z̃_q z̃_s] (n, A) for the ``pairs`` (2, A) with q ≤ s."""

    first: Tensor
    second: Tensor
    pairs: Tensor
    mostly_zero: bool = False

    @classmethod
    def of_independent_bits(cls, probabilities: Tensor) -> "Moments":
        first = augment(probabilities)
        q, s = pairs = torch.triu_indices(first.shape[1], first.shape[1], device=first.device)
        return cls(first, torch.where(q == s, first[:, q], first[:, q] * first[:, s]), pairs)

    @classmethod
    def of_patterns(cls, patterns: Tensor) -> "Moments":
        """Leaves out the pairs of clusters that no pattern holds together, which is most at large Q."""
        first = augment(patterns)
        q, s = pairs = (first.T @ first).triu().nonzero().T
        return cls(first, first[:, q] * first[:, s], pairs, mostly_zero=len(q) > _SPARSE_PRODUCTS)

    @cached_property
    def _second(self) -> Tensor:
        return self.second.to_sparse() if self.mostly_zero else self.second

    def times(self, matrix: Tensor) -> Tensor:
        return self._second @ matrix.contiguous()

    def transposed_times(self, matrix: Tensor) -> Tensor:
        return self._second.t() @ matrix.contiguous()


@dataclass(frozen=True)
class WeightLayout:
    """Maps the vector of free weights to W̃ = [[W, U], [Vᵀ, W*]] and back.

    Free entries run row by row: all of them (full and directed), the upper triangle (full and undirected),
    or the diagonal (assortative). The last is always the bias W*.
    """

    n_clusters: int
    directed: bool
    assortative: bool

    @cached_property
    def entries(self) -> Tensor:
        """Row and column (2, size) of each free weight."""
        side = self.n_clusters + 1
        if self.assortative:
            return torch.arange(side).expand(2, side)
        free = torch.ones(side, side)
        return (free if self.directed else free.triu()).nonzero().T

    @property
    def size(self) -> int:
        return self.entries.shape[1]

    @property
    def share(self) -> float:
        """What a sum over ordered pairs of nodes is multiplied by, so that each pair counts once."""
        return 1.0 if self.directed else 0.5

    @cached_property
    def index(self) -> Tensor:
        """(Q+1, Q+1) position of each entry in the free vector; ``size`` where it is fixed at zero."""
        index = torch.full((self.n_clusters + 1,) * 2, self.size)
        rows, columns = self.entries
        index[columns, rows] = torch.arange(self.size)
        index[rows, columns] = torch.arange(self.size)
        return index

    def to_matrix(self, free: Tensor) -> Tensor:
        """(..., size) to (..., Q+1, Q+1)."""
        return torch.nn.functional.pad(free, (0, 1))[..., self.index.to(free.device)]

    def to_free(self, matrix: Tensor) -> Tensor:
        """(..., Q+1, Q+1) to (..., size)."""
        rows, columns = self.entries.to(matrix.device)
        return matrix[..., rows, columns]

    def fold(self, matrix: Tensor) -> Tensor:
        """The transpose of `to_matrix`: turns a gradient in W̃ into one in the free weights."""
        positions = self.index.to(matrix.device).flatten()
        return matrix.new_zeros(self.size + 1).index_add(0, positions, matrix.flatten())[:-1]

    def coupling(self, square: Tensor, pairs: Tensor) -> Tensor:
        """M (A, A) such that E[φᵀ square φ] = second_i M second_jᵀ; its diagonal alone if assortative."""
        if self.assortative:
            q, s = pairs
            return square[q, s] * (1 + (q != s))
        straight, crossed, multiplicity = self._positions(pairs)
        return (square.take(straight) + square.take(crossed)) * multiplicity

    def couple(self, square: Tensor, moments: Moments) -> Tensor:
        """M second_jᵀ for every row j, of shape (n, A)."""
        coupling = self.coupling(square, moments.pairs)
        return moments.second * coupling if self.assortative else moments.times(coupling.T)

    def quadratic(self, square: Tensor, moments: Moments) -> Tensor:
        """E[φᵀ square φ] (n, n) for every pair of rows. With W̃'s covariance: the variance of the logits."""
        return moments.times(self.couple(square, moments).T)

    def curvature(self, weight: Tensor, moments: Moments) -> Tensor:
        """Σ_ij weight_ij E[φφᵀ], of shape (size, size)."""
        half = moments.transposed_times(weight)
        total = weight.new_zeros(self.size, self.size)
        if self.assortative:
            q, s = moments.pairs
            total[q, s] = total[s, q] = (half * moments.second.T).sum(1)
            return total
        straight, crossed, multiplicity = self._positions(moments.pairs)
        sums = (moments.transposed_times(half.T).T * multiplicity).flatten()
        total.view(-1).index_add_(0, straight.flatten(), sums).index_add_(0, crossed.flatten(), sums)
        return (total + total.T) / 2

    def _positions(self, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Where (W_qr, W_st) and (W_qt, W_sr) stand in a flat square, for pairs (q, s) by (r, t)."""
        q, s = pairs
        index = self.index.to(pairs.device)
        of_q, of_s = index[q] * self.size, index[s]
        orders = 1.0 + (q != s)
        return of_q[:, q] + of_s[:, s], of_q[:, s] + of_s[:, q], orders[:, None] * orders / 2
