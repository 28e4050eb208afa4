"""The generative topographic mapping as a Pyro model, and its guide."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from probgraph.errors import InputError, check_choice
from probgraph.models import gtm_maths, gtm_weights
from probgraph.models.gtm_likelihood import IndependentRows, LatticeMixture, MixtureRows, normalize
from probgraph.models.gtm_pca import principal_plane, sample_positions, settled_precision
from probgraph.models.gtm_units import ColumnMoments
from probgraph.models.gtm_weights import Regularization, SharedCovarianceNormal
from probgraph.models.lattice import basis_matrix, check_lattice, lattice_points
from probgraph.models.parameters import LocalModule


class WeightedRows(NamedTuple):
    """Data for `GTMModel` in which row n counts ``weights[n]`` times."""

    rows: Any
    weights: Any


class GTMModel(LocalModule):
    """β ~ Gamma, W ~ N(0, 1/λ), and each row from (1/K) Σ_k N(φ_kᵀW, I/β).

    Sites: ``"precision"`` (β) and ``"weights"`` (W, of shape (M, D)), both in the normalised units
    ``(rows - center) / scale``; and ``"rows"`` (N, D), in the data's units, with NaN for a missing cell.
    The first data that the model sees fix ``center`` and ``scale``. To extend it, override `precision_prior`,
    `weights_prior` or `row_distribution`; each may sample further sites.
    """

    lattice: Tensor
    basis_matrix: Tensor
    center: Tensor
    scale: Tensor

    def __init__(
        self,
        grid: Sequence[int] = (20, 20),
        basis: Sequence[int] = (8, 8),
        basis_width: float = 1.0,
        regularization: Regularization = 0.1,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        gtm_weights.check_regularization(regularization)
        self.grid, self.basis = check_lattice(grid, basis, basis_width)
        self.basis_width, self.regularization, self.standardize = basis_width, regularization, standardize
        self.n_rows = 0
        self.register_buffer("lattice", lattice_points(self.grid))
        self.register_buffer("basis_matrix", basis_matrix(self.lattice, self.basis, basis_width))
        self.register_buffer("center", self.lattice.new_empty(0))
        self.register_buffer("scale", self.lattice.new_empty(0))
        if regularization == "auto":
            start = self.lattice.new_tensor(gtm_weights.FIRST_REGULARIZATION)
            self.log_regularization = nn.Parameter(start.log())

    def forward(self, data: Any = None, n_rows: int | None = None) -> Tensor:
        """Observe ``data``; or, given None, draw ``n_rows`` rows (by default as many as were fitted)."""
        rows, row_weights = (None, None) if data is None else _unpack(self.prepare(data))
        if not len(self.center):
            raise InputError("The model has no columns yet. Call model.prepare(rows) before drawing from it.")
        precision = pyro.sample("precision", self.precision_prior())
        weights = pyro.sample("weights", self.weights_prior(precision))
        row = self.row_distribution(weights, precision)
        table = MixtureRows if type(row) is LatticeMixture else IndependentRows
        n_rows = len(rows) if rows is not None else self.n_rows if n_rows is None else n_rows
        return pyro.sample("rows", table(row, n_rows, row_weights), obs=rows)

    def precision_prior(self) -> TorchDistribution:
        return gtm_weights.precision_prior(self.regularization, self.weights_shape.numel(), self.center)

    def weights_prior(self, precision: Tensor) -> TorchDistribution:
        """A distribution with event shape `weights_shape`. Only ``regularization="1/beta"`` uses β."""
        return gtm_weights.weights_prior(self.regularization_at(precision), self.weights_shape)

    def row_distribution(self, weights: Tensor, precision: Tensor) -> TorchDistribution:
        """The distribution of one row, in the data's units, with event shape (D,)."""
        return LatticeMixture(weights, precision, self.basis_matrix, self.center, self.scale)

    @property
    def weights_shape(self) -> torch.Size:
        return torch.Size([self.basis_matrix.shape[1], len(self.center)])

    def centers(self, weights: Tensor) -> Tensor:
        """The (..., K, D) images of the lattice's nodes, in the data's units."""
        return self.center + self.scale * (self.basis_matrix @ weights)

    def noise_scale(self, precision: Tensor) -> Tensor:
        """The (..., 1, D) standard deviation of the noise in the data's units, to go with `centers`."""
        return self.scale * precision.rsqrt()[..., None, None]

    def regularization_at(self, precision: Tensor) -> Tensor:
        """The current λ."""
        if self.regularization == "auto":
            return self.log_regularization.exp()
        return gtm_weights.regularization_at(self.regularization, precision)

    def prepare(self, raw: Any) -> Tensor | WeightedRows:
        """Turn an array, DataFrame, tensor or `WeightedRows` into float64 tensors on the model's device."""
        rows, weights = (None if part is None else self._tensor(part) for part in _unpack(raw))
        if rows is None or rows.dim() != 2 or 0 in rows.shape:
            raise InputError("A GTM takes a table of shape (rows, columns), with at least one of each.")
        if weights is not None and (weights.shape != rows.shape[:1] or not (weights >= 0).all()):
            raise InputError("Row weights must be one non-negative number for each row.")
        if not len(self.center):
            self.set_units(ColumnMoments.of(rows, weights), len(rows))
        if rows.shape[1] != len(self.center):
            raise InputError(f"The model has {len(self.center)} columns, but the data have {rows.shape[1]}.")
        return rows if weights is None else WeightedRows(rows, weights)

    def set_units(self, moments: ColumnMoments, n_rows: int) -> None:
        self.center, self.scale, self.n_rows = moments.mean, moments.scale(self.standardize), n_rows

    def _tensor(self, values: Any) -> Tensor:
        tensor = (
            values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float64))
        )
        return tensor.to(self.lattice)


def _unpack(data: Any) -> tuple[Any, Any]:
    return data if isinstance(data, WeightedRows) else (data, None)


class GTMGuide(LocalModule):
    """A Gamma for β and a Gaussian for W whose columns share a covariance; points if ``estimate="point"``.

    The responsibilities are not parameters: the ELBO takes them at their optimum, which `responsibilities`
    gives. For Adam's sake the parameters are whitened changes from the values last assigned.
    """

    anchor: Tensor
    anchor_root: Tensor
    whitener: Tensor

    def __init__(self, estimate: str = "bayes") -> None:
        super().__init__()
        check_choice("estimate", estimate, ("bayes", "point"))
        self.estimate = estimate

    def forward(self, data: Any = None, n_rows: int | None = None) -> None:
        pyro.sample("precision", self.precision_factor())
        pyro.sample("weights", self.weights_factor())

    def precision_factor(self) -> TorchDistribution:
        if not hasattr(self, "anchor"):
            raise InputError("The guide has no parameters yet. Call guide.initialize(model, data) first.")
        if self.estimate == "point":
            return dist.Delta(self.log_precision.exp())
        return dist.Gamma(self.log_concentration.exp(), (self.log_concentration - self.log_precision).exp())

    def weights_factor(self) -> TorchDistribution:
        if self.estimate == "point":
            return dist.Delta(self._weights(), event_dim=2)
        return SharedCovarianceNormal(self._weights(), self._root())

    def responsibilities(self, model: GTMModel, data: Any) -> Tensor:
        """The (N, K) factors q(k | row) that maximise the ELBO."""
        rows, observed = normalize(_unpack(model.prepare(data))[0], model.center, model.scale)
        precision, weights = self.precision_factor().mean, self.weights_factor()
        spread = weights.spread(model.basis_matrix) if isinstance(weights, SharedCovarianceNormal) else None
        centers = model.basis_matrix @ weights.mean
        return gtm_maths.responsibilities(gtm_maths.logits(rows, centers, precision, observed, spread))

    def initialize(self, model: GTMModel, data: Any) -> None:
        """Start from the data's principal plane, unless the guide already has values."""
        rows, row_weights = _unpack(model.prepare(data))
        if hasattr(self, "anchor"):
            return
        chosen = sample_positions(len(rows), rows.shape[1], row_weights)
        sample = (rows[chosen] - model.center) / model.scale
        shares = None if row_weights is None else row_weights[chosen]
        self.to(model.lattice.device)
        weights, precision = principal_plane(sample, shares, model.grid, model.basis_matrix)
        self.assign(
            model, weights, settled_precision(sample, shares, model.basis_matrix @ weights, precision)
        )

    def assign(
        self,
        model: GTMModel,
        weights: Tensor,
        precision: Tensor,
        root: Tensor | None = None,
        concentration: Tensor | None = None,
    ) -> None:
        """Take the means of W and β, a root of W's covariance and the Gamma's shape, in normalised units.

        The last two default to what evenly shared rows would give.
        """
        squares, axes = torch.linalg.eigh(model.basis_matrix.T @ model.basis_matrix)
        squares = squares.clamp(min=0)
        if root is None:
            curvature = precision * model.n_rows / len(model.lattice) * squares
            root = axes * (curvature + model.regularization_at(precision).clamp(min=1e-3)).rsqrt()
        if concentration is None:
            concentration = precision.new_tensor(1 + model.n_rows * len(model.center) / 2)
        # A unit step in these coordinates moves the centres by about the data's own spread.
        self._hold(weights, precision, root, concentration, whitener=axes * (squares + 1e-3).rsqrt())

    def copy_from(self, other: "GTMGuide") -> None:
        """Take the values of a fitted guide."""
        precision, concentration = other.log_precision.exp(), other.log_concentration.exp()
        self._hold(other._weights(), precision, other._root(), concentration, other.whitener)

    def _hold(
        self, weights: Tensor, precision: Tensor, root: Tensor, concentration: Tensor, whitener: Tensor
    ) -> None:
        for name, value in (("anchor", weights), ("anchor_root", root), ("whitener", whitener)):
            self.register_buffer(name, value.detach().clone(memory_format=torch.contiguous_format))
        is_bayes = self.estimate == "bayes"
        self.shift = nn.Parameter(torch.zeros_like(self.anchor))
        self.log_precision = nn.Parameter(precision.detach().log())
        self.root_change = nn.Parameter(torch.zeros_like(self.anchor_root), requires_grad=is_bayes)
        self.log_concentration = nn.Parameter(concentration.detach().log(), requires_grad=is_bayes)

    def _weights(self) -> Tensor:
        return self.anchor + self.whitener @ self.shift

    def _root(self) -> Tensor:
        mixing = self.root_change.tril(-1) / len(self.root_change) ** 0.5
        return (
            self.anchor_root @ (mixing + mixing.new_ones(len(mixing)).diag()) * self.root_change.diag().exp()
        )
