"""What the closed-form updates of both bounds share: the global factors, and the ascent itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import log, pi

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from probgraph.errors import InputError
from probgraph.inference.osbm_neighbours import Block, cut_into_blocks
from probgraph.models.osbm import OSBMGuide, OSBMModel
from probgraph.models.osbm_candidates import candidate_count
from probgraph.models.osbm_data import GraphData
from probgraph.models.osbm_memberships import (
    BernoulliFactor,
    PatternFactor,
    beta_vector,
    expected_log_prior,
    expected_log_proportions,
)
from probgraph.models.osbm_weights import WeightLayout

MAX_CELLS = 200_000_000
ROUNDING = 1e-10
_STEPS = (1.0, 0.5, 0.25, 0.08)


@dataclass(frozen=True)
class Problem:
    """A graph, the built-in model's priors, and the form of the guide."""

    data: GraphData
    blocks: list[Block]
    layout: WeightLayout
    weight_scale: float
    proportion_prior: tuple[float, float]
    bound: str
    bayes: bool
    n_candidates: int | None

    @classmethod
    def of(cls, model: OSBMModel, guide: OSBMGuide, data: GraphData) -> "Problem":
        data = model.prepare(data)
        width = candidate_count(data.n, model.n_clusters, guide.n_candidates) or 2**model.n_clusters
        if data.n * max(width, model.n_clusters) > MAX_CELLS:
            raise InputError(
                f"Nodes times clusters, or times candidates, may be at most {MAX_CELLS:,}. "
                "Lower n_clusters, max_clusters or n_candidates."
            )
        priors = (model.weight_scale, model.proportion_prior)
        bayes = guide.estimate == "bayes"
        return cls(data, cut_into_blocks(data), model.layout, *priors, guide.bound, bayes, guide.n_candidates)

    def with_clusters(self, n_clusters: int) -> "Problem":
        return replace(self, layout=replace(self.layout, n_clusters=n_clusters))


class Updates:
    """One fit in progress. Subclasses supply the likelihood's bound, and the updates that depend on it."""

    factor: BernoulliFactor | PatternFactor
    mean: Tensor
    covariance: Tensor | None

    def __init__(self, problem: Problem) -> None:
        self.problem, self.data, self.layout = problem, problem.data, problem.layout
        self.history: list[float] = []
        self.converged = False
        self.elbo = -torch.inf
        self._damping = 0

    def run(self, max_iter: int, tol: float, advance: Callable[[], None] = lambda: None) -> None:
        """Iterate until the history is ``max_iter`` long, or gains less than ``tol`` of the ELBO's size."""
        while len(self.history) < max_iter and not self.is_settled(tol):
            self.iterate()
            self.history.append(self.elbo)
            advance()
        self.converged = self.is_settled(tol)

    def is_settled(self, tol: float) -> bool:
        return tol > 0 and len(self.history) > 2 and self.elbo - self.history[-3] <= 2 * tol * abs(self.elbo)

    def iterate(self) -> None:
        """Nodes of a block move at once, which can overshoot: then the sweep is redone with shorter steps."""
        for damping in range(max(self._damping - 1, 0), len(_STEPS)):
            self._damping = damping
            if self.try_sweep(_STEPS[damping], cautious=damping == len(_STEPS) - 1):
                break

    def try_sweep(self, step: float, cautious: bool) -> bool:
        """Update every factor. Keep the result unless it lowers the ELBO; False asks for a shorter step."""
        raise NotImplementedError

    def write_to(self, guide: OSBMGuide) -> None:
        guide.set_proportions(*self.concentrations)
        guide.set_weights(self.layout, self.mean, self.covariance)
        guide.set_memberships(self.factor)

    def update_proportions(self) -> None:
        """The Beta's optimum; for a point, concentrations whose mean is the mode."""
        sizes, less = self.factor.mean.sum(0), 0 if self.problem.bayes else 1
        inside, outside = (prior - less for prior in self.problem.proportion_prior)
        self.concentrations = (
            (inside + sizes).clamp(min=1e-6),
            (outside + self.data.n - sizes).clamp(min=1e-6),
        )

    def proportions(self) -> Tensor | Distribution:
        inside, outside = self.concentrations
        return beta_vector(inside, outside) if self.problem.bayes else inside / (inside + outside)

    def prior_logits(self) -> Tensor:
        """E[log α − log(1 − α)], with a zero for the constant bit of z̃."""
        inside, outside = expected_log_proportions(self.proportions())
        return torch.nn.functional.pad(inside - outside, (0, 1))

    def membership_terms(self) -> float:
        """The ELBO's terms in Z and α alone."""
        proportions, ones = self.proportions(), torch.ones_like(self.concentrations[0])
        prior = beta_vector(*(ones * x for x in self.problem.proportion_prior))
        own = (
            prior.log_prob(proportions)
            if isinstance(proportions, Tensor)
            else -kl_divergence(proportions, prior)
        )
        expected = expected_log_prior(self.factor.mean.sum(0), self.data.n, proportions)
        return float(expected + self.factor.entropy() + own)

    def precision(self, curvature: Tensor) -> Tensor:
        """The Cholesky factor of the prior's precision plus ``curvature``, which it overwrites."""
        curvature.diagonal().add_(self.problem.weight_scale**-2)
        return torch.linalg.cholesky(curvature)

    def set_covariance(self, root: Tensor) -> None:
        """Take the Gaussian whose precision is root rootᵀ."""
        self.covariance = torch.cholesky_inverse(root)
        self._log_volume = -float(root.diagonal().log().sum())

    def weight_terms(self) -> float:
        """−KL of the weights' Gaussian; for a point, the prior's log density."""
        scale, size = self.problem.weight_scale, self.layout.size
        value = -float(self.mean @ self.mean) / (2 * scale**2) - size * log(scale)
        if self.covariance is None:
            return value - size * log(2 * pi) / 2
        return value + size / 2 - float(self.covariance.trace()) / (2 * scale**2) + self._log_volume
