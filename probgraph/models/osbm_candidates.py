"""Which patterns a node's distribution ranges over when there are too many to list."""

import torch
from torch import Tensor

from probgraph.models.osbm_memberships import CHUNK, PatternFactor, all_patterns, distinct_patterns

MAX_PATTERNS = 3_000
"""The bound costs the square of the number of distinct patterns, so their table is capped."""

LISTED_CLUSTERS = 8
"""Up to this many clusters, the table holds all 2^Q patterns."""

_FULL_CELLS = 1 << 21
LOWEST_LOG_PROB = -60.0  # a floor that keeps logits finite, and exp clear of slow denormals


def candidate_count(n_nodes: int, n_clusters: int, asked: int | None) -> int | None:
    """How many patterns each node keeps; None for all 2^Q."""
    if asked is not None:
        return None if 2**n_clusters <= asked else asked
    if n_clusters <= 4 or (n_clusters <= LISTED_CLUSTERS and n_nodes * 2**n_clusters <= _FULL_CELLS):
        return None
    return 16 if n_nodes <= 50_000 else 8


def basic_patterns(n_clusters: int, device: torch.device) -> Tensor:
    """No cluster, then each cluster alone."""
    return torch.eye(n_clusters + 1, dtype=torch.float64, device=device)[:, 1:]


def heaviest_patterns(bits: Tensor, mass: Tensor, limit: int) -> Tensor:
    """The basic patterns and, up to ``limit`` in all, the distinct rows of ``bits`` with the most mass."""
    basic = basic_patterns(bits.shape[1], bits.device)
    patterns, which = distinct_patterns(torch.cat([basic.to(bits.dtype), bits]))
    total = mass.new_zeros(len(patterns)).index_add_(0, which[len(basic) :], mass)
    total[which[: len(basic)]] = torch.inf
    return patterns[total.argsort(descending=True, stable=True)[:limit]]


def nearest_pattern_factor(logits: Tensor, n_candidates: int | None = None) -> PatternFactor:
    """Independent bits with these (N, Q) logits, restricted to each node's likeliest listed patterns."""
    n_nodes, n_clusters = logits.shape
    width = candidate_count(n_nodes, n_clusters, n_candidates)
    if width is None or n_clusters <= LISTED_CLUSTERS:
        patterns = all_patterns(n_clusters, logits.device)
    else:
        patterns = _likely_patterns(logits)
    if width is None:
        return PatternFactor(patterns, normalized(logits @ patterns.T))
    parts = logits.split(max(1, CHUNK // len(patterns)))
    tops = [(part @ patterns.T).topk(min(width, len(patterns)), sorted=False) for part in parts]
    scores, candidates = (torch.cat(column) for column in zip(*tops, strict=True))
    return PatternFactor(patterns, normalized(scores), candidates)


def normalized(scores: Tensor) -> Tensor:
    """Log probabilities over the last dimension."""
    return (scores - scores.amax(-1, keepdim=True)).clamp(min=LOWEST_LOG_PROB).log_softmax(-1)


def _likely_patterns(logits: Tensor) -> Tensor:
    """Each node's likeliest pattern, and those that flip any of its three least sure bits."""
    logits = logits[:: max(1, len(logits) // 100_000)]
    doubt, unsure = logits.abs().topk(3, largest=False)
    flips = all_patterns(3, logits.device)
    mass = (-doubt @ flips.T).softmax(1)
    nodes, choice = (mass > 0.02).nonzero().T
    bits = logits[nodes] > 0
    bits ^= torch.zeros_like(bits).scatter_(1, unsure[nodes], flips[choice].bool())
    return heaviest_patterns(bits, mass[nodes, choice], MAX_PATTERNS)
