"""A flat map through the data's principal components, from which every fit starts."""

import numpy as np
import torch
from torch import Tensor

from probgraph.models import gtm_maths
from probgraph.models.lattice import Shape, lattice_points

_SAMPLE_ROWS = 4096
_SAMPLE_CELLS = 2**22
_SMALLEST_VARIANCE = 1e-6


def sample_positions(n_rows: int, n_columns: int, weights: Tensor | np.ndarray | None) -> np.ndarray:
    """The rows that the PCA reads: all of a small table, and always the same sample of a large one."""
    size = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // n_columns, 256))
    weights = weights.numpy(force=True) if isinstance(weights, Tensor) else weights
    pool, available = (
        (n_rows, n_rows) if weights is None else (np.flatnonzero(weights), np.count_nonzero(weights))
    )
    return np.sort(np.random.default_rng(0).choice(pool, min(size, available), replace=False))


def principal_plane(
    rows: Tensor, row_weights: Tensor | None, grid: Shape, basis_matrix: Tensor
) -> tuple[Tensor, Tensor]:
    """W and β that lay the lattice over the strongest components, the first along its longer side."""
    shares = rows.new_ones(len(rows)) if row_weights is None else row_weights.to(rows)
    shares = shares / shares.sum()
    mean = (shares @ rows.nan_to_num() / (shares @ (~rows.isnan()).to(rows))).nan_to_num()
    axes = _principal_axes((rows - mean).nan_to_num_().mul_(shares.sqrt()[:, None]), len(grid) + 1)
    if len(grid) == 2 and axes[1].norm() < 1e-4 * axes[0].norm():
        axes[1] = axes[0] / max(grid)  # rows on a line: break the tie that rounding would break
    lattice_axes = axes[:-1] if grid[0] >= grid[-1] else axes[:-1].flip(0)

    nodes = lattice_points(grid).to(rows)
    nodes = nodes / nodes.std(0, correction=0)
    gram = basis_matrix.T @ basis_matrix + 1e-6 * rows.new_ones(basis_matrix.shape[1]).diag()
    weights = torch.linalg.solve(gram, basis_matrix.T @ (mean + nodes @ lattice_axes))

    # The noise covers the next component, and at least half the step between neighbouring centres.
    steps = 2 * nodes.amax(0) / (nodes.new_tensor(grid) - 1) * lattice_axes.norm(dim=1)
    variance = torch.maximum(axes[-1].square().sum(), (steps.max() / 2) ** 2)
    return weights.contiguous(), 1 / variance.clamp(min=_SMALLEST_VARIANCE)


def settled_precision(rows: Tensor, row_weights: Tensor | None, centers: Tensor, precision: Tensor) -> Tensor:
    """β after a few EM steps with the centres held. Adam moves β slowly, and a map collapses while it is low."""
    rows, observed = gtm_maths.split_missing(rows)
    row_weights = rows.new_ones(len(rows)) if row_weights is None else row_weights
    closeness = gtm_maths.logits(rows, centers, 1.0, observed)
    for _ in range(3):
        errors = rows.square().sum(1) - 2 * (
            gtm_maths.responsibilities(precision * closeness) * closeness
        ).sum(1)
        precision = 1 / (row_weights @ errors / (row_weights @ observed.sum(1))).clamp(min=_SMALLEST_VARIANCE)
    return precision


def _principal_axes(centered: Tensor, count: int) -> Tensor:
    """(count, D): each direction times its standard deviation; zero beyond the rank of the data."""
    if len(centered) >= centered.shape[1]:
        variances, directions = torch.linalg.eigh(centered.T @ centered)
        axes = (directions * variances.clamp(min=0).sqrt()).T.flip(0)[:count]
    else:
        axes = torch.linalg.eigh(centered @ centered.T).eigenvectors.T.flip(0)[:count] @ centered
    axes = torch.cat([axes, axes.new_zeros(count - len(axes), axes.shape[1])])
    # Fix each sign against an irregular vector, with which no symmetry of the data ties.
    reference = 2 + torch.arange(axes.shape[1], dtype=axes.dtype, device=axes.device).sin()
    return torch.where((axes @ reference)[:, None] < 0, -axes, axes)
