"""The GTM's closed-form updates and their objective, all in normalised units."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Gamma, kl_divergence

from probgraph.errors import check_choice
from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_statistics import Statistics, collect
from probgraph.models import gtm_maths
from probgraph.models.gtm import GTMGuide, GTMModel
from probgraph.models.gtm_weights import (
    PRECISION_RATE,
    Regularization,
    SharedCovarianceNormal,
    check_regularization,
    expected_log,
    precision_concentration,
    precision_prior,
    regularization_at,
    weights_prior,
)
from probgraph.models.lattice import axis_spans, basis_matrix, check_lattice, lattice_points

# Below this many logits a pass is so short that float32 would save nothing worth its rounding.
_SMALL_PASS = 2**20
# Logits are of the order of β‖x‖². Up to here float32 holds them to about a hundredth of a nat.
_LARGEST_SINGLE_LOGIT = 1e5
_EVIDENCE_STEPS = 10
_REGULARIZATION_RANGE = (1e-8, 1e8)


@dataclass(frozen=True)
class MapState:
    """A map's parameters, in float64. A point estimate has neither ``root`` nor ``concentration``."""

    weights: Tensor
    """(M, D): W, or its posterior mean."""
    precision: Tensor
    """β, or its posterior mean."""
    regularization: Tensor
    """The current λ."""
    root: Tensor | None = None
    """(M, M): a square root of the covariance that W's columns share."""
    concentration: Tensor | None = None
    """The shape of β's Gamma factor."""

    @classmethod
    @torch.no_grad()
    def of(cls, model: GTMModel, guide: GTMGuide) -> "MapState":
        weights, precision = guide.weights_factor(), guide.precision_factor()
        point = weights.mean, precision.mean, model.regularization_at(precision.mean)
        if isinstance(weights, SharedCovarianceNormal) and isinstance(precision, Gamma):
            return cls(*point, weights.root, precision.concentration)
        return cls(*point)

    @torch.no_grad()
    def write(self, model: GTMModel, guide: GTMGuide) -> None:
        if model.regularization == "auto":
            model.log_regularization.copy_(self.regularization.log())
        guide.assign(model, self.weights, self.precision, self.root, self.concentration)

    def factors(self) -> tuple[SharedCovarianceNormal, Gamma] | None:
        if self.root is None or self.concentration is None:
            return None
        precision = Gamma(self.concentration, self.concentration / self.precision, validate_args=False)
        return SharedCovarianceNormal(self.weights, self.root), precision


class MapUpdates:
    """The E-step, M-step and objective of one GTM specification. It holds no fitted values."""

    def __init__(
        self,
        grid: Sequence[int],
        basis: Sequence[int],
        basis_width: float = 1.0,
        regularization: Regularization = 0.1,
        estimate: str = "bayes",
        device: torch.device | None = None,
    ) -> None:
        check_choice("estimate", estimate, ("bayes", "point"))
        check_regularization(regularization, estimate)
        self.grid, basis = check_lattice(grid, basis, basis_width)
        self.regularization, self.estimate = regularization, estimate
        self.nodes = lattice_points(self.grid).to(device)
        self.basis_matrix = basis_matrix(self.nodes, basis, basis_width)
        self._spans = [span.to(device) for span in axis_spans(self.grid, basis, basis_width)]

    def centers(self, state: MapState) -> Tensor:
        return self.basis_matrix @ state.weights

    def regularization_at(self, precision: Tensor) -> Tensor:
        return regularization_at(self.regularization, precision)

    def statistics(self, state: MapState, source: RowSource) -> Statistics:
        """The E-step."""
        factors, centers = state.factors(), self.centers(state)
        spread = None if factors is None else factors[0].spread(self.basis_matrix)
        terms = gtm_maths.logit_terms(centers, state.precision, spread)
        is_small = len(source) * len(centers) <= _SMALL_PASS and source.rows.dtype is not torch.float32
        is_sharp = state.precision * centers.square().sum(1).mean() > _LARGEST_SINGLE_LOGIT
        dtype = torch.float64 if is_small or is_sharp else torch.float32
        return source.prepared(dtype).total(partial(collect, terms=terms, spans=self._spans, dtype=dtype))

    def log_likelihood(self, state: MapState, statistics: Statistics) -> float:
        """The rows' share of the objective, from ``statistics`` that were collected at ``state``."""
        factors = state.factors()
        log_precision = state.precision.log() if factors is None else expected_log(factors[1])
        shared = gtm_maths.shared_log_terms(
            statistics.squares,
            statistics.cells,
            statistics.rows,
            len(self.nodes),
            state.precision,
            log_precision,
        )
        return float(statistics.log_sums + shared)

    def objective(self, state: MapState, statistics: Statistics) -> float:
        """The ELBO, or a point estimate's log joint, from ``statistics`` that were collected at ``state``."""
        on_weights = weights_prior(state.regularization, state.weights.shape)
        on_precision = precision_prior(self.regularization, state.weights.numel(), state.weights)
        if (factors := state.factors()) is None:
            priors = on_weights.log_prob(state.weights) + on_precision.log_prob(state.precision)
        else:
            priors = -kl_divergence(factors[0], on_weights) - kl_divergence(factors[1], on_precision)
        return self.log_likelihood(state, statistics) + float(priors)

    def maximize(self, state: MapState, statistics: Statistics) -> MapState:
        """The M-step: W (and λ, if it is learnt), then β. Each step raises the objective."""
        counts = statistics.counts[:, None] - statistics.missing  # (K, 1), or (K, D) with missing cells
        moments = self.basis_matrix.T @ statistics.sums
        gram = self._gram(counts.mean(1))
        regularization, root = state.regularization, None
        if self.estimate == "bayes":
            eigenvalues, axes = torch.linalg.eigh(gram)
            curvature = state.precision * eigenvalues.clamp(min=0)
            if self.regularization == "auto" and counts.shape[1] == 1:
                regularization = _by_evidence(regularization, curvature, state.precision * axes.T @ moments)
            root = axes * (curvature + regularization).rsqrt()
        weights = self._solve(counts, gram, moments, regularization / state.precision, state.weights)

        centers = self.basis_matrix @ weights
        error = statistics.squares - 2 * (weights * moments).sum() + (counts * centers.square()).sum()
        concentration = precision_concentration(self.regularization, weights.numel()) + statistics.cells / 2
        if root is None:
            precision = self._precision_mode(weights, concentration, PRECISION_RATE + error.clamp(min=0) / 2)
            return MapState(weights, precision, self.regularization_at(precision))

        n_columns = weights.shape[1]
        error = error.clamp(min=0) + n_columns * (root * (gram @ root)).sum().clamp(min=0)
        if self.regularization == "auto":
            second_moment = weights.square().sum() + n_columns * root.square().sum()
            regularization = (weights.numel() / second_moment).clamp(*_REGULARIZATION_RANGE)
        precision = concentration / (PRECISION_RATE + error / 2)
        return MapState(weights, precision, regularization, root, concentration)

    def _gram(self, counts: Tensor) -> Tensor:
        """Φᵀ diag(counts) Φ, for (..., K) counts."""
        return (self.basis_matrix.T * counts[..., None, :]) @ self.basis_matrix

    def _solve(self, counts: Tensor, gram: Tensor, moments: Tensor, ridge: Tensor, old: Tensor) -> Tensor:
        """W from (ΦᵀGΦ + λ/β) W = ΦᵀRᵀX. With missing cells each column has its own G."""
        # A faint pull to the old weights makes a singular system solvable, and moves no fixed point.
        pull = (1e-13 * gram.trace() - ridge).clamp(min=0)
        diagonal = torch.diag((ridge + pull).expand(len(gram)))
        moments = moments + pull * old
        if counts.shape[1] == 1:
            return torch.cholesky_solve(moments, torch.linalg.cholesky(gram + diagonal))
        size = math.ceil(2**21 / self.basis_matrix.numel())
        columns = [
            torch.linalg.solve(self._gram(own_counts) + diagonal, own_moments)
            for own_counts, own_moments in zip(counts.T.split(size), moments.T.split(size), strict=True)
        ]
        return torch.cat(columns).T.contiguous()

    def _precision_mode(self, weights: Tensor, concentration: Tensor, rate: Tensor) -> Tensor:
        if self.regularization != "1/beta":
            return (concentration - 1) / rate
        # The weights' prior now depends on β, which makes the condition for the mode a quadratic.
        linear = concentration - 1 - weights.numel() / 2
        return (linear + (linear**2 + 2 * rate * weights.square().sum()).sqrt()) / (2 * rate)


def _by_evidence(regularization: Tensor, curvature: Tensor, gradient: Tensor) -> Tensor:
    """Alternate the optimal λ and the optimal q(W), in the eigenbasis where both cost O(M)."""
    strength = gradient.square().mean(1)
    for _ in range(_EVIDENCE_STEPS):
        variance = 1 / (curvature + regularization)
        regularization = (1 / (strength * variance**2 + variance).mean()).clamp(*_REGULARIZATION_RANGE)
    return regularization
