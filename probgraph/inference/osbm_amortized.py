"""Training an encoder of the memberships on the ELBO."""

from collections.abc import Callable
from math import log

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from probgraph.inference.osbm_pairwise import PairwiseUpdates
from probgraph.inference.osbm_pattern import PatternUpdates
from probgraph.inference.osbm_updates import Problem, Updates
from probgraph.models.osbm_edges import edge_statistic
from probgraph.models.osbm_memberships import BernoulliFactor, expected_log_prior
from probgraph.models.osbm_weights import augment

STEPS = 200
_IMITATION_STEPS = 40
_RATE, _WEIGHTS_RATE, _DECAY = 3e-3, 2e-2, 3e-2
_TEMPERATURE = 0.7
_FIRST_WEIGHT = 3.0
_SCORED_PAIRS = 1 << 20


class RelaxedELBO:
    """An estimate of the ELBO at a point W̃, from one relaxed draw of the memberships.

    It approaches the pattern bound as the temperature falls, at any number of clusters. Beyond about a million
    pairs, the cost of all pairs is estimated from a random set of columns.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, data = problem, problem.data
        self.n_columns = min(data.n, max(64, _SCORED_PAIRS // data.n))

    def __call__(self, logits: Tensor, weights: Tensor) -> Tensor:
        problem, n = self.problem, self.problem.data.n
        drawn = ((logits + torch.rand_like(logits).logit(1e-6)) / _TEMPERATURE).sigmoid()
        factor, (inside, outside) = BernoulliFactor(logits), problem.proportion_prior
        sizes = factor.mean.sum(0)
        proportions = (sizes.detach() + inside) / (n + inside + outside)
        priors = expected_log_prior(sizes, n, proportions) - weights @ weights / (2 * problem.weight_scale**2)
        return self.log_likelihood(drawn, weights) + priors + factor.entropy()

    def log_likelihood(self, memberships: Tensor, weights: Tensor) -> Tensor:
        data, layout = self.problem.data, self.problem.layout
        first, matrix = augment(memberships), layout.to_matrix(weights)
        sent, (i, j) = first @ matrix, data.skipped
        columns = first[torch.randperm(data.n, device=data.device)[: self.n_columns]]
        cost = softplus(sent @ columns.T).sum() * (data.n / self.n_columns)
        cost = cost - softplus((sent[i] * first[j]).sum(1)).sum()
        return (edge_statistic(first, data.edges) * matrix).sum() - layout.share * cost


def train_encoder(
    encoder: nn.Module, problem: Problem, start: Updates | None, steps: int, advance: Callable[[], None]
) -> list[float]:
    """Train by Adam, and return the estimate of the ELBO at each step.

    With a ``start`` the encoder first learns to imitate it. Without one, W is diagonal with strong ties.
    Either way only the bias of W̃ moves: ties that are left free weaken, and clusters turn into faint features.
    """
    data, layout = problem.data, problem.layout
    matrices = [parameter for parameter in encoder.parameters() if parameter.dim() > 1]
    biases = [parameter for parameter in encoder.parameters() if parameter.dim() == 1]
    encoder.train()
    if start is None:
        ties = torch.full((layout.n_clusters,), _FIRST_WEIGHT, device=data.device)
        bias = nn.Parameter(ties.new_tensor([log(data.edges.shape[1] / data.n_pairs) - 2]))
    else:
        ties, bias = start.mean[:-1].float(), nn.Parameter(start.mean[-1:].float())
        _imitate(encoder, start.factor.mean.float(), data)
    groups: list[dict] = [{"params": matrices, "weight_decay": _DECAY}, {"params": biases}]
    optimizer = torch.optim.Adam([*groups, {"params": [bias], "lr": _WEIGHTS_RATE}], lr=_RATE)
    objective, history = RelaxedELBO(problem), []
    for _ in range(steps):
        optimizer.zero_grad()
        elbo = objective(encoder(data), torch.cat([ties, bias]))
        (-elbo / data.edges.shape[1]).backward()
        optimizer.step()
        history.append(elbo.item())
        advance()
    optimizer.zero_grad()
    encoder.eval()
    return history


@torch.no_grad()
def fit_globals(encoder: nn.Module, problem: Problem) -> Updates:
    """The factors of W̃ and α, and the exact ELBO, at the encoder's memberships."""
    updates = PatternUpdates if problem.bound == "pattern" else PairwiseUpdates
    return updates(problem, encoder(problem.data).double())


def _imitate(encoder: nn.Module, memberships: Tensor, data: object) -> None:
    optimizer = torch.optim.Adam(encoder.parameters(), lr=2e-2)
    for _ in range(_IMITATION_STEPS):
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(encoder(data), memberships).backward()
        optimizer.step()
