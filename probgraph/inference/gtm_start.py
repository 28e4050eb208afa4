"""Where a GTM's fit starts."""

import numpy as np
import torch
from torch import Tensor

from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_updates import MapState, MapUpdates

_SAMPLE_ROWS = 8192
_SAMPLE_CELLS = 2**22
_SMALLEST_VARIANCE = 1e-6


def pca_start(updates: MapUpdates, source: RowSource) -> MapState:
    """Lay the lattice over the strongest principal components, the first along its longer side."""
    rows, shares = _sample(source)
    known = shares[:, None] * ~rows.isnan()
    mean = (known * rows.nan_to_num()).sum(0) / known.sum(0).clamp(min=1e-300)
    n_axes = len(updates.grid)
    axes = _principal_axes((rows - mean).nan_to_num() * shares.sqrt()[:, None], n_axes + 1)
    if n_axes == 2 and axes[1].norm() < 1e-4 * axes[0].norm():
        axes[1] = axes[0] / max(updates.grid)  # rows on a line: break the tie that rounding would break
    lattice_axes = axes[:n_axes] if updates.grid[0] >= updates.grid[-1] else axes[:n_axes].flip(0)

    unit_nodes = updates.nodes / updates.nodes.std(0, correction=0)
    targets = mean + unit_nodes @ lattice_axes
    design = updates.basis_matrix
    ridge = 1e-6 * torch.eye(design.shape[1]).to(design)
    weights = torch.linalg.solve(design.T @ design + ridge, design.T @ targets)

    # The noise covers the next component, and at least half the step between neighbouring centres.
    steps = 2 * unit_nodes.amax(0) / (unit_nodes.new_tensor(updates.grid) - 1) * lattice_axes.norm(dim=1)
    variance = torch.maximum(axes[n_axes].square().sum(), (steps.max() / 2) ** 2)
    precision = 1 / variance.clamp(min=_SMALLEST_VARIANCE)
    return MapState(weights, precision, updates.regularization_at(precision))


def random_start(updates: MapUpdates, n_columns: int, generator: torch.Generator | None = None) -> MapState:
    """Standard normal weights, and unit precision."""
    shape = updates.basis_matrix.shape[1], n_columns
    weights = torch.randn(shape, dtype=torch.float64, generator=generator).to(updates.basis_matrix)
    precision = weights.new_ones(())
    return MapState(weights, precision, updates.regularization_at(precision))


def _sample(source: RowSource) -> tuple[Tensor, Tensor]:
    """All rows of a small table, or always the same sample of a large one, with shares that sum to one."""
    size = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // source.n_columns, 256))
    if len(source) > size:
        pool = (
            None if source.weights is None else torch.as_tensor(source.weights).nonzero()[:, 0].cpu().numpy()
        )
        available = len(source) if pool is None else len(pool)
        chosen = np.sort(np.random.default_rng(0).choice(available, min(size, available), replace=False))
        source = source.take(chosen if pool is None else pool[chosen])
    chunks = list(source.chunks(size))
    rows = torch.cat([chunk.rows for chunk in chunks]).double()
    weights = torch.cat([rows.new_ones(len(c.rows)) if c.weights is None else c.weights for c in chunks])
    return rows, weights.double() / weights.sum()


def _principal_axes(centered: Tensor, count: int) -> Tensor:
    """(count, D): each direction times its standard deviation; zero beyond the rank of the data."""
    if len(centered) >= centered.shape[1]:
        variances, directions = torch.linalg.eigh(centered.T @ centered)
        axes = (directions * variances.clamp(min=0).sqrt()).T.flip(0)[:count]
    else:
        axes = torch.linalg.eigh(centered @ centered.T).eigenvectors.T.flip(0)[:count] @ centered
    axes = torch.cat([axes, axes.new_zeros(count - len(axes), axes.shape[1])])
    # Fix each sign against an irregular vector, with which no symmetry of the data ties.
    reference = 2 + torch.arange(axes.shape[1]).to(axes).sin()
    return torch.where((axes @ reference)[:, None] < 0, -axes, axes)
