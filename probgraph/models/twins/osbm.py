"""The overlapping block model in NumPyro."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from probgraph.models.osbm import OSBMModel
from probgraph.models.osbm_data import pair_matrix
from probgraph.models.osbm_memberships import all_patterns

_MAX_TABULATED_CLUSTERS = 8


def augment(memberships: jax.Array) -> jax.Array:
    return jnp.concatenate([memberships, jnp.ones((*memberships.shape[:-1], 1))], axis=-1)


def pattern_codes(memberships: jax.Array) -> jax.Array:
    """Each pattern's row in `all_patterns`."""
    return (memberships @ 2 ** jnp.arange(memberships.shape[-1])).astype(int)


class TwinEdges(dist.Distribution):
    """The adjacency matrix given memberships and W̃. ``counted`` marks the pairs that the density counts."""

    support = dist.constraints.independent(dist.constraints.boolean, 2)

    def __init__(
        self, memberships: jax.Array, matrix: jax.Array, offset: Any, counted: np.ndarray, directed: bool
    ) -> None:
        self.memberships, self.matrix, self.offset = memberships, matrix, offset
        self.counted, self.directed = counted, directed
        n_nodes, n_clusters = memberships.shape
        complete = counted.sum() == n_nodes * (n_nodes - 1) // (1 if directed else 2)
        # Non-edges then enter only through the number of nodes with each pattern.
        self.by_pattern = (
            offset is None and complete and n_clusters <= _MAX_TABULATED_CLUSTERS and 2**n_clusters < n_nodes
        )
        super().__init__(event_shape=counted.shape)

    def logits(self) -> jax.Array:
        first = augment(self.memberships)
        return first @ self.matrix @ first.T + (0.0 if self.offset is None else self.offset)

    def pattern_costs(self) -> jax.Array:
        """softplus of the logit between every two patterns."""
        patterns = augment(jnp.asarray(all_patterns(self.memberships.shape[1]).numpy()))
        return jax.nn.softplus(patterns @ self.matrix @ patterns.T)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        drawn = jax.random.bernoulli(key, jax.nn.sigmoid(self.logits()), self.shape(sample_shape)) * 1.0
        return jnp.triu(drawn, 1) + (jnp.tril(drawn, -1) if self.directed else jnp.triu(drawn, 1).mT)

    def log_prob(self, value: Any) -> jax.Array:
        if not self.by_pattern:
            logits = self.logits()
            return ((value * logits - jax.nn.softplus(logits)) * self.counted).sum((-2, -1))
        first, costs = augment(self.memberships), self.pattern_costs()
        sizes = jnp.bincount(pattern_codes(self.memberships), length=len(costs))
        total = (first.T @ value @ first * self.matrix).sum((-2, -1))
        return (total - sizes @ costs @ sizes + sizes @ jnp.diag(costs)) / (1 if self.directed else 2)


class OSBMTwin:
    """A NumPyro model with the sites, hooks and log joint of ``model``. Extend it as you extended that."""

    def __init__(self, model: OSBMModel) -> None:
        self.model = model

    def proportions_prior(self) -> dist.Distribution:
        inside, outside = map(float, self.model.proportion_prior)
        return dist.Beta(inside, outside).expand((self.model.n_clusters,)).to_event(1)

    def weights_prior(self) -> dist.Distribution:
        return dist.Normal(0.0, self.model.weight_scale).expand((self.model.layout.size,)).to_event(1)

    def offset(self) -> Any:
        """Added to every pair's logit: None, or an array that broadcasts to (N, N). May sample sites."""
        return None

    def __call__(self, graph: Any) -> jax.Array:
        """Returns the memberships, so that a subclass can give them further children."""
        data = self.model.prepare(graph)
        proportions = numpyro.sample("proportions", self.proportions_prior())
        weights = numpyro.sample("weights", self.weights_prior())
        with numpyro.plate("nodes", data.n, dim=-2), numpyro.plate("clusters", self.model.n_clusters, dim=-1):
            memberships = numpyro.sample("memberships", dist.Bernoulli(proportions)) * 1.0
        matrix = jnp.append(weights, 0.0)[self.model.layout.index.numpy()]
        counted = np.triu(~np.eye(data.n, dtype=bool), -data.n if data.directed else 0)
        counted &= pair_matrix(data.unobserved, data.n, data.directed).toarray() == 0
        edges = TwinEdges(memberships, matrix, self.offset(), counted, data.directed)
        numpyro.sample("edges", edges, obs=data.to_scipy().toarray().astype(float))
        return memberships
