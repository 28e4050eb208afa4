"""The distribution of the edges, and the two Jaakkola–Jordan bounds on its expected log density."""

from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints
from torch.nn.functional import softplus

from probgraph.errors import InputError
from probgraph.models.expectation import FactorOf, Integrable
from probgraph.models.osbm_data import adjacency_tensor
from probgraph.models.osbm_memberships import CHUNK, PatternFactor
from probgraph.models.osbm_offsets import expected_costs, offsets_fit
from probgraph.models.osbm_simulation import draw_edges
from probgraph.models.osbm_weights import Moments, WeightLayout, augment

MAX_PAIRWISE_NODES = 8_000


def check_pairwise_size(n_nodes: int, cause: str, way_out: str) -> None:
    if n_nodes > MAX_PAIRWISE_NODES:
        raise InputError(
            f"{cause} works on every pair of nodes, and its limit is {MAX_PAIRWISE_NODES:,} nodes; "
            f"this graph has {n_nodes:,}. {way_out}"
        )


def best_xi(second_moment: Tensor) -> Tensor:
    """ξ = √E[a²], which makes the bound tightest; kept off zero, where the root has no gradient."""
    return second_moment.clamp(min=1e-16).sqrt()


def jj_lambda(xi: Tensor) -> Tensor:
    """λ(ξ) = tanh(ξ/2) / 4ξ."""
    return (xi / 2).tanh_().div_(xi).div_(4)


def softplus_bound(mean: Tensor, xi: Tensor) -> Tensor:
    """The upper bound on E[softplus(a)] at the best ξ. It is exact where a has no variance."""
    return (mean + xi) / 2 + softplus(-xi)


def edge_statistic(first: Tensor, edges: Tensor) -> Tensor:
    """Σ_edges E[z̃_i] E[z̃_j]ᵀ. Its inner product with W̃ is the sum of the edges' logits."""
    total = first.new_zeros(first.shape[1], first.shape[1])
    for source, target in edges.split(CHUNK // (4 * first.shape[1]), dim=1):
        total = total + first.index_select(0, source).T @ first.index_select(0, target)
    return total


def pattern_logits(
    layout: WeightLayout, table: Moments, mean: Tensor, covariance: Tensor | None
) -> tuple[Tensor, Tensor]:
    """E[a_cd] and ξ_cd, both (P, P)."""
    logits = table.first @ layout.to_matrix(mean) @ table.first.T
    variance = 0.0 if covariance is None else layout.quadratic(covariance, table)
    return logits, best_xi(logits**2 + variance)


def pairwise_logits(
    layout: WeightLayout, nodes: Moments, mean: Tensor, covariance: Tensor | None
) -> tuple[Tensor, Tensor]:
    """E[a_ij] and E[a_ij²], both (N, N)."""
    square = torch.outer(mean, mean) + (0.0 if covariance is None else covariance)
    return nodes.first @ layout.to_matrix(mean) @ nodes.first.T, layout.quadratic(square, nodes)


class Edges(TorchDistribution, Integrable):
    """X_ij ~ Bernoulli(σ(z̃_iᵀ W̃ z̃_j + offset_ij)) for i ≠ j.

    A value is an (N, N) adjacency tensor, dense or sparse. ``unobserved`` pairs (2, U) count for nothing in the
    density. An undirected graph counts each pair once and reads ``offset`` above the diagonal.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.independent(constraints.boolean, 2)

    def __init__(
        self,
        memberships: Tensor,
        weights: Tensor,
        layout: WeightLayout,
        offset: Tensor | None = None,
        unobserved: Tensor | None = None,
    ) -> None:
        self.memberships, self.weights, self.layout, self.offset = memberships, weights, layout, offset
        self.n = memberships.shape[-2]
        none = torch.zeros(2, 0, dtype=torch.long, device=weights.device)
        self.unobserved = none if unobserved is None else unobserved
        shapes = [memberships.shape[:-2], weights.shape[:-1]]
        if offset is not None:
            check_pairwise_size(self.n, "A model with an offset", "Fit a part of the graph.")
            if any(side not in (1, self.n) for side in offset.shape[-2:]):
                raise InputError(
                    f"offset() must broadcast to ({self.n}, {self.n}); got shape {tuple(offset.shape)}."
                )
            shapes.append(offset.shape[:-2])
        super().__init__(torch.broadcast_shapes(*shapes), torch.Size((self.n, self.n)), validate_args=False)

    @property
    def logits(self) -> Tensor:
        """Every pair's logit, (..., N, N)."""
        first = augment(self.memberships).to(self.weights.dtype)
        logits = first @ self.layout.to_matrix(self.weights) @ first.mT
        return logits if self.offset is None else logits + self.offset

    def counted_pairs(self) -> Tensor:
        """(N, N) mask of the pairs that the density counts."""
        mask = torch.ones(self.n, self.n, dtype=torch.bool, device=self.weights.device)
        mask[self.unobserved[0], self.unobserved[1]] = False
        return mask.fill_diagonal_(False) if self.layout.directed else mask.triu_(1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        directed = self.layout.directed
        with torch.no_grad():
            if self.offset is None and not self.batch_shape and not sample_shape:
                edges = draw_edges(self.memberships, self.layout.to_matrix(self.weights), directed)
                return adjacency_tensor(edges, self.n, directed)
            drawn = torch.bernoulli(self.logits.sigmoid().expand(self.shape(sample_shape)))
            return drawn.triu(1) + (drawn.tril(-1) if directed else drawn.triu(1).mT)

    def log_prob(self, value: Tensor) -> Tensor:
        z = self.memberships
        single = value.dim() == 2 and not self.batch_shape
        if single and self.offset is None and not z.requires_grad and bool(((z == 0) | (z == 1)).all()):
            factor = PatternFactor.at(z)
            if len(factor.patterns) <= MAX_PAIRWISE_NODES:
                return self._pattern_bound(value, factor, self.weights, None)
        check_pairwise_size(self.n, "This density", "Use one draw of 0/1 memberships with fewer patterns.")
        logits = self.logits
        return self._sum_over_pairs(value, logits, softplus(logits, threshold=40))

    def expected_log_prob(self, value: Tensor, factor_of: FactorOf) -> Tensor:
        """The pattern bound for a `PatternFactor`, unless offsets make it too large; else the pairwise."""
        mean, covariance = _mean_and_covariance(self.weights, factor_of(self.weights))
        factor = factor_of(self.memberships)
        if factor is None and covariance is None:
            return self.log_prob(value)
        if factor is None:
            factor = PatternFactor.at(self.memberships)
        if isinstance(factor, PatternFactor) and self.offset is None:
            return self._pattern_bound(value, factor, mean, covariance)
        if isinstance(factor, PatternFactor) and self.offset is not None and offsets_fit(factor):
            table, xi = pattern_logits(self.layout, Moments.of_patterns(factor.patterns), mean, covariance)
            costs = expected_costs(
                factor, self.offset, lambda o: softplus_bound(table + o, best_xi(xi**2 + o * (2 * table + o)))
            )
            first = augment(factor.mean)
            return self._sum_over_pairs(
                value, first @ self.layout.to_matrix(mean) @ first.T + self.offset, costs
            )
        check_pairwise_size(self.n, "bound='pairwise'", "Use bound='pattern'.")
        nodes = (
            factor.moments()
            if isinstance(factor, PatternFactor)
            else Moments.of_independent_bits(factor.mean)
        )
        logits, square = pairwise_logits(self.layout, nodes, mean, covariance)
        if self.offset is not None:
            logits, square = logits + self.offset, square + self.offset * (2 * logits + self.offset)
        return self._sum_over_pairs(value, logits, softplus_bound(logits, best_xi(square)))

    def _sum_over_pairs(self, value: Tensor, logits: Tensor, cost: Tensor) -> Tensor:
        return ((value.to_dense() * logits - cost) * self.counted_pairs()).sum((-2, -1))

    def _pattern_bound(
        self, value: Tensor, factor: PatternFactor, mean: Tensor, covariance: Tensor | None
    ) -> Tensor:
        statistic = edge_statistic(augment(factor.mean), self._observed_edges(value))
        mean = mean.to(statistic.dtype)
        logits, xi = pattern_logits(self.layout, Moments.of_patterns(factor.patterns), mean, covariance)
        counts = factor.pair_counts(self.unobserved, self.layout.directed)
        return self.layout.fold(statistic) @ mean - (counts * softplus_bound(logits, xi)).sum()

    def _observed_edges(self, value: Tensor) -> Tensor:
        source, target = arcs = value.coalesce().indices() if value.is_sparse else value.nonzero().T
        keep = source != target if self.layout.directed else source < target
        if self.unobserved.shape[1]:
            keep &= ~torch.isin(source * self.n + target, self.unobserved[0] * self.n + self.unobserved[1])
        return arcs[:, keep]


def _mean_and_covariance(value: Tensor, factor: Distribution | None) -> tuple[Tensor, Tensor | None]:
    """The factor's moments where they are known in full; otherwise the draw stands in, as a point."""
    if factor is not None and hasattr(factor, "covariance_matrix"):
        return factor.mean, factor.covariance_matrix
    if isinstance(factor, Independent) and isinstance(factor.base_dist, torch.distributions.Normal):
        return factor.mean, factor.variance.diag_embed()
    return value, None
