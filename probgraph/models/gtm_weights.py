"""The GTM's priors, and the Gaussian that approximates the posterior of its weights."""

import math
from numbers import Real
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Independent, Normal, constraints, register_kl

from probgraph.errors import InputError

Regularization = float | str
"""The weights' prior precision λ: a number, ``"auto"`` (by the evidence) or ``"1/beta"``."""

# Vague in normalised units, but it keeps β finite when the map passes through every row.
PRECISION_RATE = 1e-3
FIRST_REGULARIZATION = 0.1


def check_regularization(regularization: Regularization, estimate: str | None = None) -> None:
    is_number = isinstance(regularization, Real) and 0 <= regularization < math.inf
    if not (is_number or (isinstance(regularization, str) and regularization in ("auto", "1/beta"))):
        raise InputError(
            f"regularization must be a number of at least 0, 'auto' or '1/beta'; got {regularization!r}."
        )
    if estimate == "bayes" and regularization in (0, "1/beta"):
        raise InputError(f"regularization={regularization!r} needs estimate='point'.")
    if estimate == "point" and regularization == "auto":
        raise InputError("regularization='auto' uses the evidence, which needs estimate='bayes'.")


def regularization_at(regularization: Regularization, precision: Tensor) -> Tensor:
    """λ as specified; for ``"auto"``, its starting value."""
    if regularization == "1/beta":
        return 1 / precision
    return precision.new_tensor(FIRST_REGULARIZATION if regularization == "auto" else regularization)


def weights_prior(regularization: Tensor, shape: tuple[int, ...]) -> dist.TorchDistribution:
    """N(0, 1/λ) on each weight. λ = 0 is the flat prior, which adds nothing to the objective."""
    if bool((regularization == 0).all()):
        return weights_prior(regularization + 1, shape).mask(False)
    scale = regularization.rsqrt()[..., None, None].expand(*regularization.shape, *shape)
    return dist.Normal(scale.new_zeros(()), scale).to_event(2)


def precision_concentration(regularization: Regularization, n_weights: int) -> float:
    # With λ = 1/β the weights' normaliser β^(-MD/2) would pull β down, as the paper's EM does not. Cancel it.
    return 1 + n_weights / 2 if regularization == "1/beta" else 1.0


def precision_prior(regularization: Regularization, n_weights: int, like: Tensor) -> dist.Gamma:
    concentration = precision_concentration(regularization, n_weights)
    return dist.Gamma(like.new_tensor(concentration), like.new_tensor(PRECISION_RATE))


def expected_log(precision: torch.distributions.Gamma) -> Tensor:
    """E[log β]."""
    return precision.concentration.digamma() - precision.rate.log()


class SharedCovarianceNormal(dist.TorchDistribution):
    """An (M, D) Gaussian matrix whose columns are independent, with one covariance Σ = root rootᵀ."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, loc: Tensor, root: Tensor) -> None:
        self.loc, self.root = loc, root
        super().__init__(torch.Size(), loc.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.root.square().sum(-1, keepdim=True).expand_as(self.loc)

    def spread(self, basis_matrix: Tensor) -> Tensor:
        """φᵀΣφ for each row φ of ``basis_matrix``: the variance of each coordinate of that centre."""
        return (basis_matrix @ self.root).square().sum(-1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.loc + self.root @ self.loc.new_empty(self._extended_shape(sample_shape)).normal_()

    def log_prob(self, value: Tensor) -> Tensor:
        white = torch.linalg.inv(self.root) @ (value - self.loc)
        return 0.5 * (self.loc.numel() - white.square().sum((-2, -1))) - self.entropy()

    def entropy(self) -> Tensor:
        log_determinant = torch.linalg.slogdet(self.root).logabsdet
        return 0.5 * self.loc.numel() * (1 + math.log(2 * math.pi)) + self.loc.shape[1] * log_determinant


@register_kl(SharedCovarianceNormal, Independent)
def _divergence_from_independent_normals(guide: SharedCovarianceNormal, prior: Independent) -> Tensor:
    if not isinstance(prior.base_dist, Normal):
        raise NotImplementedError
    penalty = 0.5 * (guide.variance / prior.variance).sum((-2, -1))
    return penalty - prior.log_prob(guide.loc) - guide.entropy()
