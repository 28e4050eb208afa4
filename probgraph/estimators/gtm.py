"""The GTM estimator: fitting, and saving the fit."""

import math
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.utils import Tags

from probgraph.errors import InputError, check_choice
from probgraph.estimators.gtm_input import (
    check_rows,
    check_size,
    check_weights,
    column_moments,
    unchanged_on_error,
)
from probgraph.estimators.gtm_queries import MapQueries
from probgraph.estimators.gtm_search import search_lattices
from probgraph.estimators.posterior import PosteriorMixin
from probgraph.inference.gtm_em import IncrementalEM, fit_batch
from probgraph.inference.gtm_rows import RowSource, is_dask
from probgraph.inference.gtm_start import pca_start
from probgraph.inference.gtm_statistics import Statistics
from probgraph.inference.gtm_updates import MapState, MapUpdates
from probgraph.inference.svi import maximize_elbo
from probgraph.models.gtm import GTMGuide, GTMModel, WeightedRows
from probgraph.models.gtm_weights import Regularization
from probgraph.runtime import RandomState, resolve_device, resolve_seed, seeded

# SVI differentiates through several N × K matrices.
MAX_SVI_LOGITS = 2**26
_MODEL_SETTINGS = ("grid", "basis", "basis_width", "regularization", "standardize")


class GTM(ClassNamePrefixFeaturesOutMixin, TransformerMixin, PosteriorMixin, MapQueries):
    """Generative topographic mapping: a probabilistic map of a table's rows. See docs/gtm.md.

    Parameters
    ----------
    grid : nodes along each axis of the lattice; one entry gives a line.
    basis : Gaussian basis functions along each axis. More of them let the map bend more.
    basis_width : their standard deviation, in units of their spacing.
    regularization : the weights' prior precision λ, or ``"auto"`` to maximise the evidence.
        Point estimates also take 0 and ``"1/beta"``.
    standardize : give each column unit variance. Otherwise all columns share one scale.
    max_iter, tol : stop when an iteration gains less than ``tol`` nats a row. ``tol=0`` runs all iterations.
    method : ``"cavi"`` (closed-form updates, also ``"auto"``) or ``"svi"`` (Adam; give it more iterations).
    estimate : ``"bayes"`` (variational Bayes) or ``"point"`` (the classical EM).

    Attributes
    ----------
    centers_, precision_, lattice_, regularization_ : the fitted map.
    history_, converged_, n_iter_ : the objective after each iteration, and how the fit ended.
    model_, guide_ : the Pyro model and guide that hold the fit.
    """

    def __init__(
        self,
        grid: Sequence[int] = (20, 20),
        basis: Sequence[int] = (8, 8),
        basis_width: float = 1.0,
        regularization: Regularization = 0.1,
        *,
        standardize: bool = False,
        max_iter: int = 200,
        tol: float = 1e-4,
        method: str = "auto",
        estimate: str = "bayes",
        device: str = "auto",
        random_state: RandomState = None,
        progress: bool = False,
    ) -> None:
        self.grid = grid
        self.basis = basis
        self.basis_width = basis_width
        self.regularization = regularization
        self.standardize = standardize
        self.max_iter = max_iter
        self.tol = tol
        self.method = method
        self.estimate = estimate
        self.device = device
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to an array, DataFrame, tensor, memory map or Dask array. NaN marks a missing cell."""
        with unchanged_on_error(self):
            updates, model, source, log_scales = self._begin(X, sample_weight)
            if self.method == "svi":
                state, history, converged = self._fit_by_gradient(model, source)
                total = updates.statistics(state, source)
            else:
                state, history, converged, total = fit_batch(
                    updates,
                    source,
                    pca_start(updates, source),
                    max_iter=self.max_iter,
                    tol=self.tol,
                    momentum=self.estimate == "bayes",
                    progress=self.progress,
                )
                history = [objective - log_scales for objective in history]
        self._hold(model, IncrementalEM(updates, state, total), history, converged)
        if self.tol > 0 and not converged:
            message = f"The map was still improving after max_iter={self.max_iter} iterations. Raise it."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if self._has_collapsed():
            message = (
                "The map shrank to a point: the rows are too few, or too much like noise, to support one. "
                "Try fewer bases with a small fixed regularization, or estimate='point'."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, batch_id: Hashable | None = None
    ) -> Self:
        """One step of incremental EM on a batch. The first batch, which should be typical, sets the start.

        To pass over the same batches repeatedly, give each its ``batch_id``: it then replaces its earlier
        statistics. A batch without one counts as new rows. ``history_`` gains an estimate of the objective.
        """
        if self.__sklearn_is_fitted__():
            model, history, em = self.model_, list(self.history_), self._em
            em.state = MapState.of(model, self.guide_)
            rows = check_rows(self, X, reset=False)
            raw = RowSource(rows, check_weights(sample_weight, len(rows)), device=model.lattice.device)
            source = raw.normalized(model.center, model.scale)
            log_scales = float(column_moments(raw).count @ model.scale.log())
        else:
            updates, model, source, log_scales = self._begin(X, sample_weight)
            history, em = [], IncrementalEM(updates, pca_start(updates, source))
        before, batch = em.state, em.step(source, batch_id)
        assert em.total is not None
        batches = float(em.total.rows / batch.rows)
        history.append(em.updates.objective(before, batch * batches) - batches * log_scales)
        self._hold(model, em, history, False)
        return self

    def transform(self, X: Any) -> np.ndarray:
        """(n, L): the posterior mean of each row's place on the map, in [-1, 1]."""
        return self._per_row(X, lambda rows, shares: (shares @ self.model_.lattice).clamp(-1, 1))

    def search(
        self,
        X: Any,
        candidates: Any = None,
        *,
        cv: Any = 3,
        sample_weight: Any = None,
        n_jobs: int | None = None,
    ) -> GridSearchCV:
        """Choose the grid and basis by held-out likelihood; the other settings are this estimator's.

        ``candidates`` is a ``param_grid``, by default a ladder from coarse and stiff to fine and supple.
        Returns the fitted `GridSearchCV`, whose ``best_estimator_`` is fitted to all rows.
        """
        return search_lattices(self, X, candidates, cv, sample_weight, n_jobs)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.model_.grid)

    def _fitted_data(self, data: Any) -> tuple[Any, dict[str, Any]]:
        from probgraph.inference.extension import table_names

        table, weights = data if isinstance(data, WeightedRows) else (data, None)
        source = self._source(table)
        source.weights = check_weights(weights, len(source))
        state = MapState.of(self.model_, self.guide_)
        given = self._em.updates.statistics(state, source.normalized(self.model_.center, self.model_.scale))
        if self._em.total is None or not given.is_of_same_rows(self._em.total):
            raise InputError(
                "These are not the rows that the map was fitted to. If they had weights, pass "
                "probgraph.models.WeightedRows(X, sample_weight)."
            )
        return self.model_.prepare(WeightedRows(source.rows, source.weights)), table_names(table)

    def _has_collapsed(self) -> bool:
        """Whether the centres lie within a tenth of the noise's deviation, so that all rows get one place."""
        state = MapState.of(self.model_, self.guide_)
        return bool(self._em.updates.centers(state).var(0).sum() * state.precision < 0.01)

    def _specify(self) -> tuple[MapUpdates, GTMModel]:
        check_choice("method", self.method, ("auto", "cavi", "svi"))
        if not (isinstance(self.max_iter, Integral) and self.max_iter >= 1):
            raise InputError(f"max_iter must be a whole number of at least 1; got {self.max_iter!r}.")
        if not (isinstance(self.tol, Real) and 0 <= self.tol < math.inf):
            raise InputError(f"tol must be a number of at least 0; got {self.tol!r}.")
        resolve_seed(self.random_state)
        device = resolve_device(self.device)
        shape = self.grid, self.basis, self.basis_width, self.regularization
        return MapUpdates(*shape, self.estimate, device), GTMModel(*shape, bool(self.standardize)).to(device)

    def _begin(self, X: Any, sample_weight: Any) -> tuple[MapUpdates, GTMModel, RowSource, float]:
        """Also returns what the objective loses on going from normalised units to the data's."""
        updates, model = self._specify()
        rows = check_rows(self, X, reset=True)
        check_size(max(model.basis_matrix.shape), rows.shape[1])
        raw = RowSource(rows, check_weights(sample_weight, len(rows)), device=model.lattice.device)
        moments = column_moments(raw)
        model.set_units(moments, len(rows))
        log_scales = float(moments.count @ model.scale.log())
        return updates, model, raw.normalized(model.center, model.scale), log_scales

    def _fit_by_gradient(self, model: GTMModel, source: RowSource) -> tuple[MapState, list[float], bool]:
        if is_dask(source.rows) or len(source) * len(model.lattice) > MAX_SVI_LOGITS:
            raise InputError(
                f"method='svi' needs the rows in memory, and rows × nodes of at most {MAX_SVI_LOGITS:,}. "
                "Use method='cavi'."
            )
        data, guide = model.prepare(WeightedRows(source.rows, source.weights)), GTMGuide(self.estimate)
        guide.initialize(model, data)
        with seeded(resolve_seed(self.random_state), source.device):
            ascent = maximize_elbo(
                model, guide, data, max_iter=self.max_iter, tol=self.tol, progress=self.progress
            )
        return MapState.of(model, guide), ascent.history, ascent.converged

    def _hold(self, model: GTMModel, em: IncrementalEM, history: list[float], converged: bool) -> None:
        guide = GTMGuide(em.updates.estimate)
        em.state.write(model, guide)
        self.model_, self.guide_, self._em = model, guide, em
        self.history_, self.converged_, self.n_iter_ = np.array(history), converged, len(history)

    def _export_state(self) -> dict[str, Any]:
        assert self._em.total is not None
        # The settings may have been changed since the fit.
        fitted_with = {name: getattr(self.model_, name) for name in _MODEL_SETTINGS}
        return {
            "fitted_with": fitted_with | {"estimate": self.guide_.estimate},
            "columns": getattr(self, "feature_names_in_", None),
            "center": self.model_.center,
            "scale": self.model_.scale,
            "n_rows": self.model_.n_rows,
            "map": asdict(MapState.of(self.model_, self.guide_)),
            "statistics": asdict(self._em.total),
            "batches": {key: asdict(batch) for key, batch in self._em.batches.items()},
            "history": self.history_,
            "converged": self.converged_,
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        updates, model = GTM(**state["fitted_with"], device=self.device)._specify()

        def moved(tensors: dict[str, Any]) -> dict[str, Any]:
            return {name: None if part is None else part.to(model.lattice) for name, part in tensors.items()}

        model.center, model.scale = state["center"].to(model.lattice), state["scale"].to(model.lattice)
        model.n_rows, self.n_features_in_ = state["n_rows"], len(model.center)
        if state["columns"] is not None:
            self.feature_names_in_ = state["columns"]
        em = IncrementalEM(updates, MapState(**moved(state["map"])), Statistics(**moved(state["statistics"])))
        em.batches = {key: Statistics(**moved(batch)) for key, batch in state["batches"].items()}
        self._hold(model, em, list(state["history"]), state["converged"])
