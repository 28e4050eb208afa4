"""The distribution of a GTM's observed site: a mixture for one row, and a table of independent rows."""

from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Gamma, constraints

from probgraph.errors import InputError
from probgraph.models import gtm_maths
from probgraph.models.expectation import FactorOf, Integrable
from probgraph.models.gtm_weights import SharedCovarianceNormal, expected_log


class LatticeMixture(dist.TorchDistribution):
    """One row, in the data's units: an equal mixture of Gaussians at ΦW. NaN cells are marginalised.

    ``weights`` (..., M, D) and ``precision`` (...) are in normalised units.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(
        self, weights: Tensor, precision: Tensor, basis_matrix: Tensor, center: Tensor, scale: Tensor
    ) -> None:
        self.weights, self.precision = weights, precision
        self.basis_matrix, self.center, self.scale = basis_matrix, center, scale
        batch_shape = torch.broadcast_shapes(weights.shape[:-2], precision.shape)
        super().__init__(batch_shape, weights.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        if not self.batch_shape:
            return self._log_density(value, self.weights, self.precision)
        shape = torch.broadcast_shapes(value.shape[:-1], self.batch_shape)
        leading = shape[: -len(self.batch_shape)]
        values = value.expand(*shape, -1).reshape(*leading, -1, value.shape[-1]).unbind(-2)
        weights = self.weights.expand(*shape[len(leading) :], -1, -1).flatten(0, -3)
        precisions = self.precision.expand(shape[len(leading) :]).flatten()
        return torch.stack(list(map(self._log_density, values, weights, precisions)), -1).reshape(shape)

    def expected_log_prob(self, value: Tensor, factor_of: FactorOf) -> Tensor:
        """Each row's logsumexp_k E[log p(x, k | W, β)]: its share of the ELBO at the best responsibilities.

        A site whose factor is of another family than the built-in guide's is used as drawn.
        """
        on_weights, on_precision = factor_of(self.weights), factor_of(self.precision)
        weights, precision, spread, log_precision = self.weights, self.precision, None, None
        if isinstance(on_weights, SharedCovarianceNormal):
            weights, spread = on_weights.mean, on_weights.spread(self.basis_matrix)
        if isinstance(on_precision, Gamma):
            precision, log_precision = on_precision.mean, expected_log(on_precision)
        return self._log_density(value, weights, precision, spread, log_precision)

    def _log_density(
        self,
        value: Tensor,
        weights: Tensor,
        precision: Tensor,
        spread: Tensor | None = None,
        log_precision: Tensor | None = None,
    ) -> Tensor:
        rows, observed = normalize(value, self.center, self.scale)
        centers = self.basis_matrix @ weights
        log_scale = self.scale.log().sum() if observed is None else observed @ self.scale.log()
        return gtm_maths.log_density(rows, centers, precision, observed, spread, log_precision) - log_scale

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        with torch.no_grad():
            nodes = torch.randint(len(self.basis_matrix), shape[:-1], device=self.weights.device)
            centers = torch.einsum("...m,...md->...d", self.basis_matrix[nodes], self.weights)
            noise = torch.randn_like(centers) * self.precision.rsqrt()[..., None]
            return self.center + self.scale * (centers + noise)


def normalize(rows: Tensor, center: Tensor, scale: Tensor) -> tuple[Tensor, Tensor | None]:
    """Rows in normalised units with 0 at missing cells, and the mask of known cells if any is missing."""
    rows = (rows - center) / scale
    return gtm_maths.split_missing(rows) if rows.isnan().any() else (rows, None)


class IndependentRows(dist.TorchDistribution):
    """An (N, D) table of draws from one row's distribution. A row of weight w counts as w rows."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(self, row: Distribution, n_rows: int, row_weights: Tensor | None = None) -> None:
        if len(row.event_shape) != 1:
            raise InputError(
                f"row_distribution must have one row's event shape (D,); got {tuple(row.event_shape)}."
            )
        self.row, self.row_weights = row, row_weights
        super().__init__(row.batch_shape, torch.Size([n_rows, *row.event_shape]), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.independent(self.row.support, 1)

    def row_log_prob(self, value: Tensor) -> Tensor:
        """The log density of each row, unweighted: shape (..., N)."""
        if not isinstance(self.row, LatticeMixture) and value.isnan().any():
            raise InputError(
                "Only the built-in row distribution marginalises missing values. Fill them first."
            )
        batch_shape = torch.broadcast_shapes(value.shape[:-2], self.batch_shape)
        return self.row.log_prob(value.expand(*batch_shape, -1, -1).movedim(-2, 0)).movedim(0, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._total(self.row_log_prob(value))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.row.sample(torch.Size([self.event_shape[0], *sample_shape])).movedim(0, -2)

    def _total(self, terms: Tensor) -> Tensor:
        return terms.sum(-1) if self.row_weights is None else terms @ self.row_weights


class MixtureRows(IndependentRows, Integrable):
    """Rows of the built-in mixture, whose expectation under the guide has a closed form."""

    row: LatticeMixture

    def expected_log_prob(self, value: Tensor, factor_of: FactorOf) -> Tensor:
        return self._total(self.row.expected_log_prob(value, factor_of))
