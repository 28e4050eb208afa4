"""The GTM's E-step: one pass over the rows that keeps their sufficient statistics and no N × K matrix."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from probgraph.inference.gtm_products import BITS, DenseShares, SparseShares, cheapest_map, sparse_shares
from probgraph.inference.gtm_rows import RowSource
from probgraph.models.gtm_maths import LogitTerms, split_missing

_LOGITS_PER_CHUNK = {"cpu": 2**19, "cuda": 2**25}


@dataclass(frozen=True)
class Statistics:
    """Weighted sums over rows, in float64. They can be added, and multiplied by a number."""

    counts: Tensor
    """(K,): Σ r."""
    sums: Tensor
    """(K, D): Σ r x, or its projection on a space that holds Φ's columns, which is all that is used."""
    missing: Tensor
    """(K, D): Σ r over the rows that lack a column; a scalar zero if no row does."""
    squares: Tensor
    """Σ x²."""
    log_sums: Tensor
    """Σ logsumexp(logits), at the parameters of this E-step."""
    rows: Tensor
    cells: Tensor

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def __mul__(self, factor: float | Tensor) -> "Statistics":
        return Statistics(*(getattr(self, f.name) * factor for f in fields(self)))

    def is_of_same_rows(self, other: "Statistics") -> bool:
        """Compare the sums that do not depend on the map."""
        mine, theirs = (torch.cat([s.cells[None], s.squares[None], s.sums.sum(0)]) for s in (self, other))
        return torch.allclose(mine, theirs, rtol=1e-6, atol=1e-4 * float(other.rows))


def collect(source: RowSource, terms: LogitTerms, spans: list[Tensor], dtype: torch.dtype) -> Statistics:
    """The statistics of ``source``. Products over a chunk are in ``dtype``, sums over chunks in float64."""
    slope, intercept = terms.slope * BITS, terms.intercepts.sum(1) * BITS
    n_nodes, n_columns = slope.shape
    to_logits, intercepts = cheapest_map(slope, intercept, spans, dtype), (terms.intercepts * BITS).to(dtype)

    zero = slope.new_zeros(())
    counts, sums = zero.new_zeros(n_nodes), zero.new_zeros(n_nodes, n_columns)
    compressed_sums = zero.new_zeros(to_logits.slope.shape)
    missing = squares = log_sums = n_rows = n_missing = zero
    try_sparse = True
    for rows, weights in source.chunks(chunk_rows(max(n_nodes, n_columns), source.device)):
        weights = zero.new_ones(len(rows)) if weights is None else weights.double()
        rows, observed = rows.to(dtype), None
        chunk_squares = _weighted_squares(rows, weights)
        if chunk_squares.isnan():
            rows, observed = split_missing(rows)
            chunk_squares = _weighted_squares(rows, weights)

        logits = to_logits(rows)
        if observed is not None:
            logits.addmm_(intercepts, (observed - 1).T)
        best = logits.amax(0)
        shares: SparseShares | DenseShares | None = (
            sparse_shares(logits, best, weights) if try_sparse else None
        )
        if shares is not None:
            sums += shares.sum(rows)
        else:
            shares, try_sparse = DenseShares(logits, best, weights), False
            compressed_sums += shares.sum(rows, to_logits)

        counts += shares.counts
        squares, n_rows = squares + chunk_squares, n_rows + weights.sum()
        log_sums = log_sums + weights @ (shares.totals.log2() + best)
        if observed is not None:
            missing = missing + shares.sum(1 - observed).double()
            n_missing = n_missing + weights @ (n_columns - observed.sum(1)).double()

    sums += to_logits.expand(compressed_sums)
    # Rounding the parameters moves all of a node's rows alike, so it would not average out. Take it back.
    rounding = (
        counts @ (intercept - to_logits.intercept)
        + (sums * (slope - to_logits.expand(to_logits.slope))).sum()
    )
    cells = n_rows * n_columns - n_missing
    return Statistics(counts, sums, missing, squares, (log_sums + rounding) / BITS, n_rows, cells)


def _weighted_squares(rows: Tensor, weights: Tensor) -> Tensor:
    return weights @ torch.linalg.vector_norm(rows, dim=1).double().square()


def chunk_rows(width: int, device: torch.device) -> int:
    """How many rows to take at once, so that ``width`` numbers for each stay in cache."""
    return max(_LOGITS_PER_CHUNK[device.type] // (64 * width), 1) * 64
