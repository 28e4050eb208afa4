"""Checking the tables that the GTM estimators are given."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from probgraph.errors import InputError
from probgraph.inference.gtm_rows import RowSource, is_dask
from probgraph.inference.gtm_statistics import chunk_rows
from probgraph.models.gtm_units import ColumnMoments

MAX_CENTER_CELLS = 2**26
"""The largest nodes × columns. A fit holds about ten such float64 arrays."""


def as_array(values: Any) -> Any:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray):  # scikit-learn would drop the mask and keep what it hides
        return np.ma.filled(values.astype(np.float64), np.nan)
    return values


@contextmanager
def unchanged_on_error(estimator: BaseEstimator) -> Iterator[None]:
    """A fit that is refused or interrupted leaves the earlier one whole."""
    earlier = vars(estimator).copy()
    try:
        yield
    except BaseException:
        estimator.__dict__ = earlier
        raise


def check_rows(estimator: BaseEstimator, X: Any, *, reset: bool) -> Any:
    """A 2-D numeric NumPy or Dask array. One that is so already is neither copied nor read."""
    options = {"dtype": "numeric", "ensure_all_finite": False, "ensure_min_samples": 2 if reset else 1}
    try:
        if not is_dask(X):
            return validate_data(estimator, as_array(X), reset=reset, **options)
        if not hasattr(X, "chunks") or np.isnan(X.shape).any():
            raise ValueError(
                "Dask input must be an array of known shape: use to_dask_array(lengths=True) "
                "or compute_chunk_sizes()."
            )
        validate_data(estimator, np.broadcast_to(np.zeros((), X.dtype), X.shape), reset=reset, **options)
        return X
    except ValueError as error:
        raise InputError(str(error)) from error


def check_weights(sample_weight: Any, n_rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    try:
        weights = check_array(as_array(sample_weight), dtype=np.float64, ensure_2d=False, copy=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"sample_weight must hold one finite number for each row. {error}") from error
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows.")
    if (weights < 0).any() or not weights.any():
        raise InputError("sample_weight must not be negative, and the weights must not all be zero.")
    return weights


def check_size(n_nodes: int, n_columns: int) -> None:
    if n_nodes * n_columns > MAX_CENTER_CELLS:
        raise InputError(
            f"{n_nodes:,} nodes × {n_columns:,} columns is beyond the limit of {MAX_CENTER_CELLS:,}. "
            "Use a smaller grid, or fewer columns."
        )


def column_moments(source: RowSource) -> ColumnMoments:
    """One pass over the rows, which also refuses infinities."""
    return source.total(_block_moments)


def _block_moments(block: RowSource) -> ColumnMoments:
    first, *others = (ColumnMoments.of(*c) for c in block.chunks(chunk_rows(block.n_columns, block.device)))
    return sum(others, first)
