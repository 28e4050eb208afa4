"""What a fitted GTM says about rows and about places on its map."""

import math
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_array, check_is_fitted
from torch import Tensor

from probgraph.errors import InputError
from probgraph.estimators.base import Estimator
from probgraph.estimators.gtm_input import as_array, check_rows, check_weights
from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_statistics import chunk_rows
from probgraph.models import gtm_maths
from probgraph.models.gtm import GTMGuide, GTMModel
from probgraph.models.gtm_likelihood import LatticeMixture, normalize
from probgraph.models.gtm_units import refuse_infinities
from probgraph.models.lattice import basis_matrix
from probgraph.runtime import RandomState, resolve_seed, seeded

MAX_OUTPUT_CELLS = 2**30


class MapQueries(Estimator):
    """Every answer is read from ``model_`` and ``guide_``, at the posterior means of W and β."""

    model_: GTMModel
    guide_: GTMGuide
    random_state: RandomState

    @property
    def lattice_(self) -> np.ndarray:
        """(K, L): the nodes' places on the map."""
        check_is_fitted(self)
        return _numpy(self.model_.lattice).copy()

    @property
    def centers_(self) -> np.ndarray:
        """(K, D): the nodes' images, in the data's units."""
        weights = self._mixture().weights
        return _numpy(self.model_.centers(weights))

    @property
    def precision_(self) -> float | np.ndarray:
        """β in the data's units: one number, or with ``standardize=True`` one for each column."""
        mixture = self._mixture()
        precision = _numpy(mixture.precision / mixture.scale.square())
        return precision if self.model_.standardize else float(precision[0])

    @property
    def regularization_(self) -> float:
        """λ in normalised units: the number given, or the one learnt."""
        precision = self._mixture().precision
        return self.model_.regularization_at(precision).item()

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, K): each row's posterior over the nodes."""
        return self._per_row(X, lambda rows, shares: shares)

    def predict(self, X: Any) -> np.ndarray:
        """The index of each row's most probable node. ``lattice_[predict(X)]`` are the posterior modes."""
        return self._per_row(X, lambda rows, shares: shares.argmax(1))

    def position_std(self, X: Any) -> np.ndarray:
        """(n, L): the posterior standard deviation of each row's place on the map."""
        return self._per_row(X, lambda rows, shares: _variance(shares, self.model_.lattice).sqrt())

    def occupancy(self, X: Any, sample_weight: Any = None) -> np.ndarray:
        """(K,): how many of the rows each node explains."""
        rows = self._source(X).rows
        weights = check_weights(sample_weight, len(rows))
        return self._node_sums(rows, (np.ones(len(rows)) if weights is None else weights)[:, None])[:, 0]

    def score_samples(self, X: Any) -> np.ndarray:
        """The log density of each row's known cells, in the data's units."""
        mixture, source = self._mixture(), self._source(X)
        return _gather(map(mixture.log_prob, self._chunks(source)), len(source))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        scores = self.score_samples(X)
        return float(np.average(scores, weights=check_weights(sample_weight, len(scores))))

    def impute(self, X: Any, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """``X`` with each NaN replaced by its posterior mean; if asked, also the standard deviations."""
        mixture = self._mixture()
        centers = mixture.basis_matrix @ mixture.weights

        def fill(rows: Tensor, shares: Tensor) -> Tensor:
            return torch.where(rows.isnan(), mixture.center + mixture.scale * (shares @ centers), rows)

        def doubt(rows: Tensor, shares: Tensor) -> Tensor:
            return rows.isnan() * mixture.scale * (_variance(shares, centers) + 1 / mixture.precision).sqrt()

        return (self._per_row(X, fill), self._per_row(X, doubt)) if return_std else self._per_row(X, fill)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """(n, D): the images of places on the map, in the data's units."""
        mixture = self._mixture()
        return _numpy(mixture.center + mixture.scale * (self._features(self._places(X)) @ mixture.weights))

    def magnification(self, places: Any = None) -> np.ndarray:
        """√det(JᵀJ) at each place (by default, each node): the area, or length, that a unit of map covers.

        It is in the data's units, or with ``standardize=True`` in standard deviations.
        """
        mixture = self._mixture()
        points = self.model_.lattice if places is None else self._places(places)
        weights = mixture.weights if self.model_.standardize else mixture.weights * mixture.scale
        step = 1e-5 * self.model_.basis_width / max(self.model_.basis)
        steps = step * points.new_ones(points.shape[1]).diag()
        slopes = torch.stack([self._features(points + h) - self._features(points - h) for h in steps], 1)
        jacobian = slopes / (2 * step) @ weights
        return _numpy(torch.linalg.det(jacobian @ jacobian.mT).clamp(min=0).sqrt())

    def sample(self, n: int = 1, random_state: RandomState = None) -> np.ndarray:
        """(n, D) rows drawn from the fitted density. The seed defaults to the estimator's own."""
        mixture = self._mixture()
        if not (isinstance(n, Integral) and n >= 0):
            raise InputError(f"n must be a whole number of rows; got {n!r}.")
        _check_output((n, max(mixture.weights.shape)))
        seed = resolve_seed(self.random_state if random_state is None else random_state)
        with seeded(seed, mixture.weights.device):
            return _numpy(mixture.sample((n,)))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "guide_")

    def _mixture(self) -> LatticeMixture:
        check_is_fitted(self)
        weights, precision = self.guide_.weights_factor().mean, self.guide_.precision_factor().mean
        model = self.model_
        return LatticeMixture(
            weights.detach(), precision.detach(), model.basis_matrix, model.center, model.scale
        )

    def _source(self, X: Any, checked: bool = False) -> RowSource:
        check_is_fitted(self)
        rows = X if checked else check_rows(self, X, reset=False)
        return RowSource(rows, device=self.model_.lattice.device)

    def _chunks(self, source: RowSource) -> Iterator[Tensor]:
        for chunk in source.chunks(
            chunk_rows(max(len(self.model_.lattice), source.n_columns), source.device)
        ):
            refuse_infinities(chunk.rows)
            yield chunk.rows.double()

    def _posteriors(self, source: RowSource) -> Iterator[tuple[Tensor, Tensor]]:
        """Chunks of rows, in the data's units, with their responsibilities."""
        mixture = self._mixture()
        centers = mixture.basis_matrix @ mixture.weights
        for raw in self._chunks(source):
            rows, observed = normalize(raw, mixture.center, mixture.scale)
            yield (
                raw,
                gtm_maths.responsibilities(gtm_maths.logits(rows, centers, mixture.precision, observed)),
            )

    def _per_row(
        self, X: Any, answer: Callable[[Tensor, Tensor], Tensor], checked: bool = False
    ) -> np.ndarray:
        source = self._source(X, checked)
        return _gather((answer(*chunk) for chunk in self._posteriors(source)), len(source))

    def _node_sums(self, rows: Any, values: np.ndarray) -> np.ndarray:
        """(K, T): Σ_n r_nk values_n, for rows that have been checked."""
        sums, start = self.model_.lattice.new_zeros(len(self.model_.lattice), values.shape[1]), 0
        for _, shares in self._posteriors(self._source(rows, checked=True)):
            sums += shares.T @ shares.new_tensor(values[start : start + len(shares)])
            start += len(shares)
        return _numpy(sums)

    def _places(self, places: Any) -> Tensor:
        lattice = self.model_.lattice
        try:
            points = check_array(as_array(places), dtype=np.float64, order="C", copy=True)
        except ValueError as error:
            raise InputError(str(error)) from error
        if points.shape[1] != lattice.shape[1]:
            raise InputError(
                f"Places on this map have {lattice.shape[1]} coordinates; got {points.shape[1]}."
            )
        return torch.from_numpy(points).to(lattice)

    def _features(self, points: Tensor) -> Tensor:
        return basis_matrix(points, self.model_.basis, self.model_.basis_width)


def _variance(shares: Tensor, values: Tensor) -> Tensor:
    return (shares @ values.square() - (shares @ values).square()).clamp(min=0)


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _gather(parts: Iterator[Tensor], n_rows: int) -> np.ndarray:
    """Concatenate into one allocation, so that the parts are never all held beside it."""
    first = _numpy(next(parts))
    _check_output((n_rows, *first.shape[1:]))
    result = np.empty((n_rows, *first.shape[1:]), first.dtype)
    result[: (stop := len(first))] = first
    for part in parts:
        result[stop : stop + len(part)] = _numpy(part)
        stop += len(part)
    return result


def _check_output(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_OUTPUT_CELLS:
        raise InputError(
            f"The result would hold {math.prod(shape):,} numbers; the limit is {MAX_OUTPUT_CELLS:,}. "
            "Ask for the rows in parts."
        )
