"""Choosing a GTM's lattice and basis by held-out likelihood."""

import warnings
from numbers import Integral
from typing import Any

from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold

from probgraph.errors import InputError
from probgraph.estimators.gtm_input import as_array, check_rows, check_weights
from probgraph.inference.gtm_rows import is_dask
from probgraph.runtime import resolve_seed

# Nodes and bases along an axis. At 2.5 nodes a basis, neighbouring components overlap into a smooth sheet.
_LADDER = ((8, 3), (12, 5), (20, 8), (30, 12), (40, 16))


def search_lattices(
    template: Any, X: Any, candidates: Any, cv: Any, sample_weight: Any, n_jobs: int | None
) -> GridSearchCV:
    updates, _ = template._specify()
    if is_dask(X):
        raise InputError("A search needs its rows in memory. Search on a sample, then fit the Dask array.")
    n_rows = len(check_rows(clone(template), X, reset=True))
    if candidates is None:
        axes = len(updates.grid)
        candidates = [{"grid": [(nodes,) * axes], "basis": [(bases,) * axes]} for nodes, bases in _LADDER]
    if isinstance(cv, Integral):
        if not 2 <= int(cv) <= n_rows // 2:
            raise InputError(
                f"A search needs at least 2 folds of at least 2 rows; got {cv} for {n_rows} rows."
            )
        cv = KFold(int(cv), shuffle=True, random_state=resolve_seed(template.random_state))
    weights = {} if sample_weight is None else {"sample_weight": check_weights(sample_weight, n_rows)}
    search = GridSearchCV(template, candidates, cv=cv, n_jobs=n_jobs, error_score="raise")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the winner's converged_ says what matters
        return search.fit(as_array(X), **weights)
