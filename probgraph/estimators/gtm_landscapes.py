"""Class and property landscapes: a GTM whose nodes are coloured by the rows that they explain."""

from collections.abc import Sequence
from copy import deepcopy
from numbers import Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from probgraph.errors import InputError
from probgraph.estimators.base import Estimator
from probgraph.estimators.gtm import GTM
from probgraph.estimators.gtm_input import as_array, check_rows, check_weights, unchanged_on_error
from probgraph.models.gtm_weights import Regularization
from probgraph.runtime import RandomState

_OWN_SETTINGS = ("smoothing", "coverage")


class _Landscape(Estimator):
    _LEARNT: tuple[str, ...] = ("landscape_", "occupancy_", "threshold_")
    map_: GTM
    threshold_: float

    def __init__(
        self,
        grid: Sequence[int] = (20, 20),
        basis: Sequence[int] = (8, 8),
        basis_width: float = 1.0,
        regularization: Regularization = 0.1,
        *,
        smoothing: float = 0.01,
        coverage: float = 0.99,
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
        self.smoothing = smoothing
        self.coverage = coverage
        self.standardize = standardize
        self.max_iter = max_iter
        self.tol = tol
        self.method = method
        self.estimate = estimate
        self.device = device
        self.random_state = random_state
        self.progress = progress

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit a map to ``X`` without looking at ``y``, then colour it."""
        with unchanged_on_error(self):
            return self._color(None, X, y, sample_weight)

    @classmethod
    def from_map(cls, gtm: GTM, X: Any, y: Any, sample_weight: Any = None, **settings: Any) -> Self:
        """Colour a copy of a map that is already fitted, perhaps to many more rows than have a ``y``."""
        check_is_fitted(gtm)
        gtm._source(X)  # its columns must be the map's
        return cls(**gtm.get_params(), **settings)._color(deepcopy(gtm), X, y, sample_weight)

    def in_domain(self, X: Any) -> np.ndarray:
        """Whether each row lies in the applicability domain: its density reaches ``threshold_``.

        The threshold is set so that a share ``coverage`` of the training rows does.
        """
        rows = self._rows(X)
        return self._typicality(rows) >= self.threshold_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "threshold_")

    @property
    def n_iter_(self) -> int:
        return self.map_.n_iter_

    def _encode(self, y: Any) -> np.ndarray:
        """(n, T) numbers whose averages over each node make the landscape."""
        raise NotImplementedError

    def _keep(self, averages: np.ndarray) -> None:
        self.landscape_ = averages

    def _color(self, gtm: GTM | None, X: Any, y: Any, sample_weight: Any) -> Self:
        if not (isinstance(self.smoothing, Real) and 0 < self.smoothing < np.inf):
            raise InputError(f"smoothing must be a positive number of rows; got {self.smoothing!r}.")
        if not (isinstance(self.coverage, Real) and 0 < self.coverage <= 1):
            raise InputError(f"coverage must be a share above 0 and at most 1; got {self.coverage!r}.")
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        rows = check_rows(self, X, reset=True)
        weights = check_weights(sample_weight, len(rows))
        try:
            targets = self._encode(as_array(y))
        except ValueError as error:
            raise InputError(str(error)) from error
        if len(targets) != len(rows):
            raise InputError(f"X has {len(rows)} rows, but y has {len(targets)}.")

        self.map_ = self._new_map().fit(X, sample_weight=weights) if gtm is None else gtm
        weights = np.ones(len(rows)) if weights is None else weights
        sums = self.map_._node_sums(rows, weights[:, None] * np.column_stack([np.ones(len(rows)), targets]))
        self.occupancy_ = sums[:, 0]
        # Each node also gets a fraction of an average row, so an empty one predicts the overall mean.
        prior = self.smoothing * np.average(targets, axis=0, weights=weights)
        self._keep((sums[:, 1:] + prior) / (sums[:, :1] + self.smoothing))
        scores = self._typicality(rows)
        usable = weights * np.isfinite(scores)
        self.threshold_ = float(np.quantile(scores, 1 - self.coverage, weights=usable, method="inverted_cdf"))
        return self

    def _new_map(self) -> GTM:
        return GTM(**{name: value for name, value in self.get_params().items() if name not in _OWN_SETTINGS})

    def _rows(self, X: Any) -> Any:
        check_is_fitted(self)
        return check_rows(self, X, reset=False)

    def _typicality(self, rows: Any) -> np.ndarray:
        """The log density, with each missing cell scored as typical noise. An empty row gets the lowest."""
        mixture = self.map_._mixture()
        noise = torch.distributions.Normal(0, mixture.scale * mixture.precision.rsqrt())

        def score(chunk: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
            scores = mixture.log_prob(chunk) - chunk.isnan().double() @ noise.entropy()
            return scores.masked_fill(chunk.isnan().all(1), -np.inf)

        return self.map_._per_row(rows, score, checked=True)

    def _average(self, X: Any, values: np.ndarray) -> np.ndarray:
        """Each row's posterior mean of the nodes' ``values``."""
        rows, on_nodes = self._rows(X), torch.tensor(values, device=self.map_.model_.lattice.device)
        return self.map_._per_row(rows, lambda chunk, shares: shares @ on_nodes, checked=True)

    def _export_state(self) -> dict[str, Any]:
        names = (*self._LEARNT, "n_features_in_", "feature_names_in_")
        learnt = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return {"map": self.map_._export_state(), "learnt": learnt}

    def _restore_state(self, state: dict[str, Any]) -> None:
        self.map_ = self._new_map()
        self.map_._restore_state(state["map"])
        for name in (*self._LEARNT, "n_features_in_", "feature_names_in_"):
            if name in state["learnt"]:
                setattr(self, name, state["learnt"][name])


class GTMClassifier(ClassifierMixin, _Landscape):
    """A class landscape: p(class | row) = Σ_k p(class | node k) p(node k | row).

    It takes the settings of `GTM`, and two more. ``smoothing`` is the number of average rows added to each
    node. ``coverage`` is the share of training rows that `in_domain` accepts.

    Attributes
    ----------
    map_ : the fitted `GTM`.
    landscape_ : (K, classes), each node's class probabilities.
    occupancy_ : (K,), the training rows that each node explains.
    threshold_ : the least log density inside the applicability domain.
    """

    _LEARNT = (*_Landscape._LEARNT, "classes_")

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._average(X, self.landscape_)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def _encode(self, y: Any) -> np.ndarray:
        y = column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        return codes[:, None] == np.arange(len(self.classes_))


class GTMRegressor(RegressorMixin, _Landscape):
    """A property landscape: E[y | row] = Σ_k E[y | node k] p(node k | row), for one property or several.

    Settings and attributes are those of `GTMClassifier`. ``landscape_`` holds each node's mean, of shape (K,)
    or (K, properties), and ``landscape_std_`` its standard deviation.
    """

    _LEARNT = (*_Landscape._LEARNT, "landscape_std_")

    def predict(self, X: Any, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The mean and, if asked, the standard deviation: within the row's nodes and between them."""
        check_is_fitted(self)
        mean = self._average(X, self.landscape_)
        if not return_std:
            return mean
        middle = self.landscape_.mean(0)
        second_moment = self._average(X, self.landscape_std_**2 + (self.landscape_ - middle) ** 2)
        return mean, np.sqrt((second_moment - (mean - middle) ** 2).clip(min=0))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _encode(self, y: Any) -> np.ndarray:
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        self._middle = y.mean(0)  # squares of the raw values could lose the variance to rounding
        return np.column_stack([y - self._middle, (y - self._middle) ** 2])

    def _keep(self, averages: np.ndarray) -> None:
        mean, second_moment = (half.reshape(-1, *self._middle.shape) for half in np.hsplit(averages, 2))
        self.landscape_ = self._middle + mean
        self.landscape_std_ = np.sqrt((second_moment - mean**2).clip(min=0))
