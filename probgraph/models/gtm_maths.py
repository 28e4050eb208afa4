"""The GTM's mixture density on plain tensors. Everything here is differentiable and has no branch on data.

Shapes: ``rows`` (..., D), ``centers`` (K, D). ``observed`` is 1 at a known cell and 0 at a missing one, where
``rows`` must hold 0. ``spread`` (K,) is the guide's variance φᵀΣφ of each coordinate of a centre.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

Scalar = Tensor | float

# A responsibility below e^-40 of the largest is lost in rounding, and denormal numbers are slow.
LOGIT_FLOOR = -40.0


class LogitTerms(NamedTuple):
    """A row's logits are ``rows @ slope.T + observed @ intercepts.T``. Both have shape (K, D)."""

    slope: Tensor
    intercepts: Tensor


def logit_terms(centers: Tensor, precision: Scalar, spread: Tensor | None = None) -> LogitTerms:
    second_moment = centers.square() if spread is None else centers.square() + spread[:, None]
    return LogitTerms(precision * centers, -0.5 * precision * second_moment)


def logits(
    rows: Tensor,
    centers: Tensor,
    precision: Scalar,
    observed: Tensor | None = None,
    spread: Tensor | None = None,
) -> Tensor:
    """-β/2 E‖x - c_k‖² for each node k, less the term in ‖x‖² that all nodes share. Shape (..., K)."""
    slope, intercepts = logit_terms(centers, precision, spread)
    if observed is None:
        return torch.nn.functional.linear(rows, slope, intercepts.sum(-1))
    return rows @ slope.T + observed @ intercepts.T


def relative_responsibilities(logits: Tensor) -> Tensor:
    """Responsibilities divided by each row's largest, as the paper's network takes them."""
    return (logits - logits.amax(-1, keepdim=True)).clamp(min=LOGIT_FLOOR).exp()


def responsibilities(logits: Tensor) -> Tensor:
    """p(k | x): the softmax of `logits`."""
    return (logits - logits.detach().amax(-1, keepdim=True)).clamp(min=LOGIT_FLOOR).softmax(-1)


def shared_log_terms(
    squares: Tensor, cells: Scalar, rows: Scalar, nodes: int, precision: Scalar, log_precision: Scalar
) -> Tensor:
    """What `logits` leaves out of the log density, given Σx² and the numbers of known cells and of rows."""
    normalizer = 0.5 * cells * (log_precision - math.log(2 * math.pi)) - rows * math.log(nodes)
    return -0.5 * precision * squares + normalizer


def log_density(
    rows: Tensor,
    centers: Tensor,
    precision: Scalar,
    observed: Tensor | None = None,
    spread: Tensor | None = None,
    log_precision: Tensor | None = None,
) -> Tensor:
    """log p(x) = log (1/K) Σ_k N(x | c_k, I/β) over the observed cells. Shape (...).

    With a guide's E[β], ``spread`` and E[log β] this is a row's share of the ELBO,
    logsumexp_k E[log p(x, k | W, β)].
    """
    if log_precision is None:
        log_precision = torch.as_tensor(precision, dtype=rows.dtype, device=rows.device).log()
    cells = rows.shape[-1] if observed is None else observed.sum(-1)
    shared = shared_log_terms(rows.square().sum(-1), cells, 1, len(centers), precision, log_precision)
    scores = logits(rows, centers, precision, observed, spread)
    best = scores.detach().amax(-1, keepdim=True)
    return (scores - best).clamp(min=LOGIT_FLOOR).exp().sum(-1).log() + best.squeeze(-1) + shared


def split_missing(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Turn rows with NaN into the pair (``rows``, ``observed``) that the functions here take."""
    missing = rows.isnan()
    return rows.masked_fill(missing, 0), (~missing).to(rows.dtype)
