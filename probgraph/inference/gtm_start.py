"""Where a GTM's closed-form fit starts."""

import torch

from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_updates import MapState, MapUpdates
from probgraph.models.gtm_pca import principal_plane, sample_positions


def pca_start(updates: MapUpdates, source: RowSource) -> MapState:
    sample = source.take(sample_positions(len(source), source.n_columns, source.weights))
    rows = torch.cat([chunk.rows for chunk in sample.chunks(len(sample))]).double()
    row_weights = None if sample.weights is None else torch.as_tensor(sample.weights, device=rows.device)
    weights, precision = principal_plane(rows, row_weights, updates.grid, updates.basis_matrix)
    return MapState(weights, precision, updates.regularization_at(precision))


def random_start(updates: MapUpdates, n_columns: int, generator: torch.Generator | None = None) -> MapState:
    """Standard normal weights, and unit precision."""
    shape = updates.basis_matrix.shape[1], n_columns
    weights = torch.randn(shape, dtype=torch.float64, generator=generator, device="cpu").to(
        updates.basis_matrix
    )
    precision = weights.new_ones(())
    return MapState(weights, precision, updates.regularization_at(precision))
