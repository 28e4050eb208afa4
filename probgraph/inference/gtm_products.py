"""The two large products of the GTM's E-step, and the structure that makes them cheap.

Logits and responsibilities are (K, n) here: with the rows along the last axis, every reduction vectorises.
"""

import math

import numpy as np
import torch
from torch import Tensor

from probgraph.models.gtm_maths import LOGIT_FLOOR

BITS = 1 / math.log(2)
"""Logits are kept in bits, since exp2 takes half the time of exp."""

# Below e^-17 of the largest, a responsibility is lost in float32's rounding.
_NEGLIGIBLE = {torch.float32: -17 * BITS, torch.float64: LOGIT_FLOOR * BITS}
_SPARSE_SHARE = 0.04


class LogitMap:
    """The affine map from a chunk of rows to its logits, rounded to ``dtype``."""

    def __init__(self, slope: Tensor, intercept: Tensor, dtype: torch.dtype) -> None:
        self.slope, self.intercept = slope.T.to(dtype).contiguous().T, intercept.to(dtype)
        self._workspace = self.intercept.new_empty(0)

    def __call__(self, rows: Tensor) -> Tensor:
        """The next call overwrites the result."""
        return torch.addmm(self.intercept[:, None], self.slope, rows.T, out=self._logits(len(rows)))

    def compress(self, shares: Tensor) -> Tensor:
        """From K rows to as few as ``slope`` has."""
        return shares

    def expand(self, compressed: Tensor) -> Tensor:
        """Back to K rows, in float64."""
        return compressed.double()

    def _logits(self, n_rows: int) -> Tensor:
        size = len(self.intercept) * n_rows
        if len(self._workspace) < size:  # fresh memory for each chunk would cost its page faults
            self._workspace = self.intercept.new_empty(size)
        return self._workspace[:size].view(-1, n_rows)


class FactoredLogitMap(LogitMap):
    """The same map, through the lattice's axes.

    The centres lie in the span of U ⊗ V, the axes' own bases, so a product with K centres becomes one with
    about M coefficients and two small ones along the axes. Nothing is approximated.
    """

    def __init__(self, slope: Tensor, intercept: Tensor, spans: list[Tensor], dtype: torch.dtype) -> None:
        first, second = spans if len(spans) == 2 else (slope.new_ones(1, 1), spans[0])
        super().__init__(_kronecker_product(first.T, second.T, slope), intercept, dtype)
        self.first, self.second = first.to(dtype).contiguous(), second.to(dtype).contiguous()
        # The intercepts ride along as one more column, which meets a row of ones.
        intercepts = self.intercept.view(len(first), -1, 1)
        self._last = torch.cat([self.second.expand(len(first), -1, -1), intercepts], dim=2)
        self._inner = self._workspace

    def __call__(self, rows: Tensor) -> Tensor:
        if self._inner.shape[-1] != len(rows):
            self._inner = rows.new_ones(len(self.first), self._last.shape[2], len(rows))
        coefficients = (self.slope @ rows.T).view(self.first.shape[1], -1)
        torch.mm(self.first, coefficients, out=self._inner[:, :-1].view(len(self.first), -1))
        logits = self._logits(len(rows))
        torch.bmm(self._last, self._inner, out=logits.view(len(self.first), -1, len(rows)))
        return logits

    def compress(self, shares: Tensor) -> Tensor:
        return _kronecker_product(self.first.T, self.second.T, shares)

    def expand(self, compressed: Tensor) -> Tensor:
        return _kronecker_product(self.first.double(), self.second.double(), compressed.double())


def cheapest_map(slope: Tensor, intercept: Tensor, spans: list[Tensor], dtype: torch.dtype) -> LogitMap:
    n_nodes, n_columns = slope.shape
    rank = math.prod(span.shape[1] for span in spans)
    along_axes = spans[-1].shape[1] * n_nodes + rank * n_nodes / len(spans[-1])
    # Thin products run at about half speed.
    if rank * n_columns + 2 * along_axes < n_nodes * n_columns:
        return FactoredLogitMap(slope, intercept, spans, dtype)
    return LogitMap(slope, intercept, dtype)


def _kronecker_product(first: Tensor, second: Tensor, matrix: Tensor) -> Tensor:
    """(first ⊗ second) @ matrix."""
    inner = (first @ matrix.reshape(first.shape[1], -1)).unflatten(1, (second.shape[1], -1))
    return torch.bmm(second.expand(len(first), -1, -1), inner).flatten(0, 1)


class DenseShares:
    """A chunk's responsibilities, times the rows' weights. It overwrites ``logits``."""

    def __init__(self, logits: Tensor, best: Tensor, weights: Tensor) -> None:
        self.shares = logits.sub_(best).clamp_(min=LOGIT_FLOOR * BITS).exp2_()
        self.totals = self.shares.sum(0).double()
        # Applied to the narrow rows, which is cheaper than normalising the wide shares.
        self.factors = (weights / self.totals).to(logits.dtype)
        self.counts = self.shares @ self.factors

    def sum(self, values: Tensor, through: LogitMap | None = None) -> Tensor:
        """Σ_n r_kn values_n: of shape (K, D), or compressed by ``through``."""
        shares = self.shares if through is None else through.compress(self.shares)
        return shares @ (values * self.factors[:, None])


class SparseShares:
    """The same from a list of entries. In many dimensions a row has two or three that matter."""

    def __init__(self, logits: Tensor, best: Tensor, weights: Tensor, entries: np.ndarray) -> None:
        n_nodes, n_rows = logits.shape
        nodes = entries // n_rows
        rows = entries - nodes * n_rows
        shares = np.exp2(logits.numpy().ravel()[entries] - best.numpy()[rows])
        totals = np.bincount(rows, shares, n_rows)
        shares = shares * (weights.numpy() / totals)[rows]
        self.totals, self.counts = (
            torch.from_numpy(totals),
            torch.from_numpy(np.bincount(nodes, shares, n_nodes)),
        )
        self.rows, self.shares = torch.from_numpy(rows), torch.from_numpy(shares).to(logits.dtype)
        self.starts = torch.from_numpy(np.searchsorted(nodes, np.arange(n_nodes)))

    def sum(self, values: Tensor) -> Tensor:
        """Σ_n r_kn values_n, of shape (K, D)."""
        return torch.embedding_bag(
            values.contiguous(), self.rows, self.starts, per_sample_weights=self.shares
        )[0]


def sparse_shares(logits: Tensor, best: Tensor, weights: Tensor) -> SparseShares | None:
    """None where dense products are faster: on a GPU, and while the responsibilities are broad."""
    if logits.device.type != "cpu":
        return None
    matters = logits.numpy() >= (best + _NEGLIGIBLE[logits.dtype]).numpy()  # NumPy's is six times as fast
    if np.count_nonzero(matters) > _SPARSE_SHARE * matters.size:
        return None
    return SparseShares(logits, best, weights, np.flatnonzero(matters))
