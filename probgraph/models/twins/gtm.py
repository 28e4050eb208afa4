"""The generative topographic mapping in NumPyro."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from probgraph.models.gtm import GTMModel, WeightedRows


class GTMTwin:
    """A NumPyro model with the sites and log joint of ``model``. Extend it as you extended that.

    The lattice positions are summed out, so the rows enter as a factor.
    """

    def __init__(self, model: GTMModel) -> None:
        self.model = model

    def precision_prior(self) -> dist.Distribution:
        prior: Any = GTMModel.precision_prior(self.model)
        return dist.Gamma(prior.concentration.item(), prior.rate.item())

    def weights_prior(self, precision: jax.Array) -> dist.Distribution:
        regularization = self.model.regularization_at(self.model.scale.new_ones(())).item()
        return dist.Normal(0.0, regularization**-0.5).expand(tuple(self.model.weights_shape)).to_event(2)

    def row_log_density(self, rows: np.ndarray, weights: jax.Array, precision: jax.Array) -> jax.Array:
        """(N,) log densities of rows in the data's units. NaN cells are marginalised."""
        center, scale, basis = (
            buffer.cpu().numpy() for buffer in (self.model.center, self.model.scale, self.model.basis_matrix)
        )
        known, rows = ~np.isnan(rows), np.nan_to_num((rows - center) / scale)
        centers = basis @ weights
        lengths = jnp.square(centers).sum(1) if known.all() else known @ jnp.square(centers).T
        mixture = jax.nn.logsumexp(precision * (rows @ centers.T - lengths / 2), axis=1) - np.log(len(basis))
        normalizer = known.sum(1) * jnp.log(precision / (2 * np.pi)) / 2 - known @ np.log(scale)
        return mixture - precision * np.square(rows).sum(1) / 2 + normalizer

    def __call__(self, table: Any) -> None:
        data = self.model.prepare(table)
        rows, counts = (data.rows, data.weights) if isinstance(data, WeightedRows) else (data, None)
        precision = numpyro.sample("precision", self.precision_prior())
        weights = numpyro.sample("weights", self.weights_prior(precision))
        densities = self.row_log_density(rows.cpu().numpy(), weights, precision)
        numpyro.factor("rows", densities if counts is None else densities * counts.cpu().numpy())
