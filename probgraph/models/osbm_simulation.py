"""Drawing graphs from the block model without visiting every pair of nodes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from probgraph.errors import InputError, check_choice
from probgraph.models.osbm_data import GraphData
from probgraph.models.osbm_memberships import CHUNK, distinct_patterns
from probgraph.models.osbm_weights import augment
from probgraph.runtime import RandomState, resolve_seed, seeded

MAX_DRAWN_EDGES = 200_000_000
_CERTAIN = 30.0  # a logit beyond which an edge is as good as sure


def draw_edges(memberships: Tensor, weights: Tensor, directed: bool) -> Tensor:
    """Edges (2, E) for 0/1 memberships and W̃, in time O(N + E + P²) for P distinct patterns.

    Each pair receives Poisson(softplus(a)) darts, and so at least one with probability σ(a). Pairs of the same
    two patterns share a rate, so their darts are drawn together and thrown uniformly.
    """
    patterns, which = distinct_patterns(memberships)
    first, sizes, members = augment(patterns), which.bincount(), which.argsort(stable=True)
    starts = sizes.cumsum(0) - sizes
    pieces, expected = [], 0.0
    for rows in torch.arange(len(first), device=first.device).split(max(1, CHUNK // len(first))):
        logits = (first[rows] @ weights.double() @ first.T).clamp(max=_CERTAIN)
        rates = softplus(logits) * torch.outer(sizes[rows], sizes) / (1 if directed else 2)
        expected += float(rates.sum())
        if expected > MAX_DRAWN_EDGES:
            raise InputError(
                f"The graph would take over {MAX_DRAWN_EDGES:,} draws. Lower the bias or n_nodes."
            )
        cumulative = rates.flatten().cumsum(0)
        darts = torch.rand(int(torch.poisson(cumulative[-1])), dtype=torch.float64, device=first.device)
        cells = torch.searchsorted(cumulative, darts * cumulative[-1])
        ends = torch.stack([rows[cells // len(first)], cells % len(first)])
        within = torch.rand(ends.shape, dtype=torch.float64, device=first.device) * sizes[ends]
        pieces.append(members[starts[ends] + within.long()])
    return GraphData.from_rows(range(len(which)), torch.cat(pieces, dim=1), directed).edges


def planted_graph(
    n_nodes: int, proportions: Any, weights: Any, *, directed: bool = True, random_state: RandomState = None
) -> tuple[GraphData, np.ndarray]:
    """Draw a graph and its true (N, Q) 0/1 memberships, given α (Q,) and W̃ (Q+1, Q+1).

    Every estimator and model takes the graph as it is; it also has ``to_networkx()`` and ``to_scipy()``.
    """
    matrix = torch.as_tensor(weights, dtype=torch.float64).cpu()
    alpha = torch.as_tensor(proportions, dtype=torch.float64).cpu()
    if alpha.dim() != 1 or matrix.shape != (len(alpha) + 1,) * 2 or not matrix.isfinite().all():
        raise InputError("Give Q proportions, and finite weights of shape (Q + 1, Q + 1).")
    if n_nodes < 1 or not ((alpha >= 0) & (alpha <= 1)).all():
        raise InputError("n_nodes must be positive, and proportions must lie between 0 and 1.")
    if not directed and not torch.allclose(matrix, matrix.T):
        raise InputError("An undirected graph needs symmetric weights.")
    with seeded(resolve_seed(random_state)):
        memberships = torch.bernoulli(alpha.expand(n_nodes, -1))
        edges = draw_edges(memberships, matrix, directed)
    return GraphData(range(n_nodes), edges, directed, edges[:, :0]), memberships.numpy()


def planted_weights(kind: str, n_clusters: int, strength: float = 4.0, bias: float = -4.5) -> np.ndarray:
    """A W̃ for `planted_graph`.

    ``"assortative"``: each cluster links to itself. ``"hubs"``: cluster 0 to 1, 2 to 3, and so on.
    ``"cyclic"``: each cluster to the next, and the last to the first.
    """
    check_choice("kind", kind, ("assortative", "hubs", "cyclic"))
    weights = np.zeros((n_clusters + 1, n_clusters + 1))
    sources = np.arange(0, n_clusters, 2 if kind == "hubs" else 1)
    weights[sources, (sources + (kind != "assortative")) % max(n_clusters, 1)] = strength
    weights[-1, -1] = bias
    return weights
