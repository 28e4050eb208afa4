"""A Gaussian for a block model's continuous sites, with the curvature of the exact likelihood.

The Jaakkola–Jordan bound is far too curved on sparse graphs, and the guide has no correlations between sites, so
its own intervals are too narrow. This refits one full Gaussian to the exact log joint, averaged over the guide's
memberships, by Newton steps on the variational objective.
"""

from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor

from probgraph.errors import InputError
from probgraph.inference.joint import Joint, Values

MAX_CORRECTED_SIZE = 3_000
_LONGEST_STEP = 3.0  # standard deviations: further out, one Newton step is not to be trusted
_STEP_SIZES = (0.7, 0.5, 0.35)
_FEWEST_DIRECTIONS = 32


@dataclass(frozen=True)
class CorrectedGaussian:
    """point | memberships ~ N(mean + root · shift(memberships), root rootᵀ)."""

    joint: Joint
    mean: Tensor
    root: Tensor

    def pull(self, memberships: Values) -> Tensor:
        """The whitened gradient at the mean: one Newton step towards the optimum for these memberships."""
        return self.joint.gradient(self.mean, memberships) @ self.root

    def points(self, pulls: Tensor, usual_pull: Tensor, noise: Tensor) -> Tensor:
        """Draws for memberships with these pulls, which carry the doubt about them into the weights."""
        return self.mean + ((pulls - usual_pull).clamp(-_LONGEST_STEP, _LONGEST_STEP) + noise) @ self.root.T


def correct(joint: Joint) -> CorrectedGaussian:
    if joint.size > MAX_CORRECTED_SIZE:
        raise InputError(
            f"Posterior draws take at most {MAX_CORRECTED_SIZE:,} continuous values; this model has "
            f"{joint.size:,}. Use fewer clusters, or structure='assortative'."
        )
    mean = torch.stack([joint.unconstrain(joint.draw_from_guide()) for _ in range(20)]).mean(0)
    identity = torch.eye(joint.size).to(mean)
    # The curvature for one draw of the memberships gives coordinates in which averaging over draws is stable.
    _, curvature = _secants(joint, mean, identity, 1e-4 * identity, [joint.draw_memberships()] * joint.size)
    root = _inverse_root(curvature, floor=1e-2)
    n_sets = ceil(_FEWEST_DIRECTIONS / joint.size)
    for step_size in _STEP_SIZES:
        # Orthogonal directions of this length are a cubature rule for the Gaussian.
        axes = [torch.linalg.qr(torch.randn_like(identity)).Q for _ in range(n_sets)]
        directions = torch.cat(axes) * joint.size**0.5
        gradient, curvature = _secants(joint, mean, root, directions, None)
        change = _inverse_root((1 - step_size) * identity + step_size * curvature, floor=0.25)
        root = root @ change
        mean = mean + root @ (step_size * gradient @ change).clamp(-_LONGEST_STEP, _LONGEST_STEP)
    return CorrectedGaussian(joint, mean, root)


def _secants(
    joint: Joint, mean: Tensor, root: Tensor, directions: Tensor, memberships: list[Values] | None
) -> tuple[Tensor, Tensor]:
    """The mean gradient and the negative Hessian, in whitened coordinates, from gradients at ± directions."""
    gradients = []
    for index, step in enumerate(directions @ root.T):
        given = joint.draw_memberships() if memberships is None else memberships[index]
        gradients.append(
            torch.stack([joint.gradient(mean + step, given), joint.gradient(mean - step, given)])
        )
    ahead, behind = (torch.stack(gradients) @ root).unbind(1)
    if not (ahead + behind).isfinite().all():
        raise InputError("The model's density has no finite gradient near the fit, so it cannot be sampled.")
    curvature = directions.T @ (behind - ahead) / (2 * directions.square().sum() / len(mean))
    return (ahead + behind).mean(0) / 2, (curvature + curvature.T) / 2


def _inverse_root(curvature: Tensor, floor: float) -> Tensor:
    values, vectors = torch.linalg.eigh(curvature)
    return vectors * values.abs().clamp(min=floor).rsqrt()
