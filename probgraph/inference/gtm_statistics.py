"""The GTM's E-step: one pass over the rows that keeps their sufficient statistics and no N × K matrix."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from probgraph.inference.gtm_rows import RowSource
from probgraph.models.gtm_maths import LOGIT_FLOOR, LogitTerms, split_missing

_BITS = 1 / math.log(2)  # exp2 takes half the time of exp
_LOGITS_PER_CHUNK = {"cpu": 2**18, "cuda": 2**25}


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


class _Products:
    """The two large products of an E-step, with nodes along the first axis and rows along the second."""

    def __init__(self, slope: Tensor, dtype: torch.dtype) -> None:
        self.slope = slope.to(dtype)

    def logits(self, rows: Tensor, intercept: Tensor) -> Tensor:
        return torch.addmm(intercept, self.slope, rows.T)

    def sums(self, shares: Tensor, rows: Tensor) -> Tensor:
        return shares @ rows

    def on_lattice(self, sums: Tensor) -> Tensor:
        return sums


class _FactoredProducts(_Products):
    """The same, through the lattice's axes.

    The centres lie in the span of U ⊗ V, the axes' own bases, so a product with K centres becomes one with
    about M coefficients and two small ones along the axes. It is exact.
    """

    def __init__(self, slope: Tensor, spans: list[Tensor], dtype: torch.dtype) -> None:
        self.spans = spans if len(spans) == 2 else [spans[0], slope.new_ones(1, 1)]
        self.across, self.along = (span.to(dtype).contiguous() for span in self.spans)
        super().__init__(_apply_axes(self.spans[0].T, self.spans[1].T, slope), dtype)

    def logits(self, rows: Tensor, intercept: Tensor) -> Tensor:
        return _apply_axes(self.across, self.along, self.slope @ rows.T).add_(intercept)

    def sums(self, shares: Tensor, rows: Tensor) -> Tensor:
        return _apply_axes(self.across.T, self.along.T, shares) @ rows

    def on_lattice(self, sums: Tensor) -> Tensor:
        return _apply_axes(self.spans[0], self.spans[1], sums)

    @staticmethod
    def is_cheaper(spans: list[Tensor], n_columns: int) -> bool:
        nodes, rank = (math.prod(span.shape[axis] for span in spans) for axis in (0, 1))
        # Thin products run at about half speed.
        through_axes = 2 * spans[0].shape[1] * (nodes + rank / spans[0].shape[1] * nodes / len(spans[0]))
        return rank * n_columns + through_axes < nodes * n_columns


def _apply_axes(first: Tensor, second: Tensor, matrix: Tensor) -> Tensor:
    """(first ⊗ second) @ matrix. The unbatched product takes the larger side."""
    width = matrix.shape[1]
    if first.shape[0] >= first.shape[1]:
        inner = second @ matrix.reshape(first.shape[1], second.shape[1], width)
        return (first @ inner.flatten(1)).view(-1, width)
    inner = first @ matrix.reshape(first.shape[1], -1)
    return (second @ inner.view(len(first), -1, width)).view(-1, width)


def collect(source: RowSource, terms: LogitTerms, spans: list[Tensor], dtype: torch.dtype) -> Statistics:
    """The statistics of ``source``. Products over a chunk are in ``dtype``, sums over chunks in float64."""
    slope, intercepts = terms.slope * _BITS, terms.intercepts * _BITS
    nodes, n_columns = slope.shape
    factored = _FactoredProducts.is_cheaper(spans, n_columns)
    products = _FactoredProducts(slope, spans, dtype) if factored else _Products(slope, dtype)
    intercept, intercepts = intercepts.sum(1, keepdim=True).to(dtype), intercepts.to(dtype)

    zero = slope.new_zeros(())
    counts, sums = slope.new_zeros(nodes), slope.new_zeros(products.slope.shape)
    missing = squares = log_sums = n_rows = n_missing = zero
    for rows, weights in source.chunks(chunk_rows(nodes, source.device)):
        weights = zero.new_ones(len(rows)) if weights is None else weights.double()
        rows = rows.to(torch.promote_types(rows.dtype, dtype))
        norms, gaps = torch.linalg.vector_norm(rows, dim=1), None
        if norms.isnan().any():
            rows, observed = split_missing(rows)
            norms, gaps = torch.linalg.vector_norm(rows, dim=1), 1 - observed.to(dtype)
        rows = rows.to(dtype)

        logits = products.logits(rows, intercept if gaps is None else intercepts @ (1 - gaps).T)
        best = logits.amax(0)
        shares = logits.sub_(best).clamp_(min=LOGIT_FLOOR * _BITS).exp2_()
        totals = shares.sum(0).double()
        # Normalise the narrow rows, not the wide shares.
        factors = (weights / totals).to(dtype)

        counts += shares @ factors
        sums += products.sums(shares, rows * factors[:, None])
        squares = squares + weights @ norms.double().square()
        log_sums = log_sums + weights @ (totals.log2() + best)
        n_rows = n_rows + weights.sum()
        if gaps is not None:
            missing = missing + (shares @ (gaps * factors[:, None])).double()
            n_missing = n_missing + weights @ gaps.sum(1).double()
    cells = n_rows * n_columns - n_missing
    return Statistics(counts, products.on_lattice(sums), missing, squares, log_sums / _BITS, n_rows, cells)


def chunk_rows(width: int, device: torch.device) -> int:
    """How many rows to take at once, so that ``width`` numbers for each stay in cache."""
    return max(_LOGITS_PER_CHUNK[device.type] // width, 64)
