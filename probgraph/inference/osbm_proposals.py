"""Keeping the table of patterns up to date when there are too many to list."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from probgraph.inference.osbm_updates import Problem
from probgraph.models.osbm_candidates import LOWEST_LOG_PROB, MAX_PATTERNS, heaviest_patterns
from probgraph.models.osbm_memberships import CHUNK, PatternFactor, distinct_patterns
from probgraph.models.osbm_weights import augment

_ADMITTED, _DROPPED = 0.05, 0.01  # expected numbers of nodes
_SCORED_CELLS = 1 << 25


def revise_table(
    problem: Problem, factor: PatternFactor, weights: Tensor, prior_logits: Tensor
) -> tuple[PatternFactor, Tensor]:
    """Drop unused patterns, and admit those one bit from a node's best that some node would take.

    Returns the same memberships over the new table, and which nodes lost a candidate. Their lists may repeat
    a pattern until the next sweep refills them. Proposals are scored roughly: the sweep judges them exactly.
    """
    assert factor.candidates is not None
    counts = factor.counts()
    best = factor.candidates.gather(1, factor.probs.argmax(1, keepdim=True))[:, 0]
    proposed, demand = _proposals(problem, factor, counts, best, weights, prior_logits)
    counts[best] += 2 * problem.data.n  # no node loses its best pattern
    mass = torch.cat([counts, demand])
    bits = torch.cat([factor.patterns, proposed])
    floor = torch.cat([torch.full_like(counts, _DROPPED), torch.full_like(demand, _ADMITTED)])
    width = factor.candidates.shape[1]
    keep = (mass >= floor) | (torch.arange(len(mass), device=mass.device) < width)
    patterns = heaviest_patterns(bits[keep], mass[keep], MAX_PATTERNS)

    codes = distinct_patterns(torch.cat([patterns, factor.patterns]))[1]
    position = torch.full_like(codes, -1)
    position[codes[: len(patterns)]] = torch.arange(len(patterns), device=codes.device)
    candidates = position[codes[len(patterns) :]][factor.candidates]
    lost = candidates < 0
    log_probs = factor.log_probs.masked_fill(lost, LOWEST_LOG_PROB).log_softmax(1)
    return PatternFactor(patterns, log_probs, candidates.clamp_(min=0)), lost.any(1)


def _proposals(
    problem: Problem, factor: PatternFactor, counts: Tensor, best: Tensor, weights: Tensor, prior: Tensor
) -> tuple[Tensor, Tensor]:
    """Patterns one bit from a node's best, and roughly how many nodes would take each."""
    n_clusters = factor.patterns.shape[1]
    bases, base_of = best.unique(return_inverse=True)
    partners = counts >= min(0.2, float(counts.max()))
    affordable = max(1, _SCORED_CELLS // (n_clusters * int(partners.sum())))
    tried = torch.randperm(len(bases), device=best.device)[:affordable]

    table = augment(factor.patterns)
    sides = [side.float() for side in ((weights, weights.T) if problem.data.directed else (weights,))]
    others, sizes = table[partners].float(), counts[partners].float()
    flips = torch.eye(n_clusters + 1, device=best.device)
    flips[-1] = 0  # the last variant is the base itself
    costs = torch.full((len(bases), n_clusters), torch.inf, device=best.device)
    for part in tried.split(max(1, CHUNK // (n_clusters * len(others)))):
        base = table[bases[part]].float()
        variants = (base[:, None] - flips).abs()
        cost = torch.zeros_like(variants[..., 0])
        for side in sides:
            sent = variants @ side
            cost += softplus(sent @ others.T) @ sizes - softplus((sent * base[:, None]).sum(-1))
        costs[part] = cost[:, :-1] - cost[:, -1:]

    first, demand = augment(factor.mean), torch.zeros_like(costs, dtype=torch.float64)
    for block in problem.blocks:
        sign = 1 - 2 * factor.patterns[best[block.rows]]
        gain = sign * (block.field(first, weights) + prior)[:, :-1] - costs[base_of[block.rows]]
        shares = torch.nn.functional.pad(gain, (0, 1)).softmax(1)[:, :-1]
        demand.index_add_(0, base_of[block.rows], shares)
    base, bit = (demand >= _ADMITTED).nonzero().T
    return (factor.patterns[bases[base]] - flips[bit, :-1]).abs(), demand[base, bit]
