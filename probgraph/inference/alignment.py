"""Undoing the block model's symmetries, so that chains can be compared."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def align_clusters(
    memberships: np.ndarray,
    weights: np.ndarray,
    proportions: np.ndarray,
    reference: np.ndarray,
    *,
    complements: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Relabel each draw to lie nearest to ``reference`` (N, Q), leaving every edge probability as it was.

    The draws have shapes (..., N, Q), (..., Q+1, Q+1) and (..., Q). Clusters are permuted and, with
    ``complements``, may be replaced by their complement, which only a full W̃ can absorb.
    """
    memberships, weights, proportions = memberships.copy(), weights.copy(), proportions.copy()
    n_nodes, n_clusters = reference.shape
    clusters = np.arange(n_clusters)
    for draw in np.ndindex(proportions.shape[:-1]):
        bits = memberships[draw]
        wrong = reference.T @ (1 - bits) + (1 - reference).T @ bits
        cost = np.minimum(wrong, n_nodes - wrong) if complements else wrong
        order = linear_sum_assignment(cost - 1e-9 * np.eye(n_clusters))[1]  # ties keep their labels
        flipped = cost[clusters, order] < wrong[clusters, order]
        # z̃ = change · z̃′, so W̃′ = changeᵀ W̃ change.
        change = np.zeros((n_clusters + 1, n_clusters + 1))
        change[order, clusters], change[order, -1], change[-1, -1] = 1 - 2 * flipped, flipped, 1
        weights[draw] = change.T @ weights[draw] @ change
        memberships[draw] = np.abs(bits[:, order] - flipped)
        proportions[draw] = np.abs(proportions[draw][order] - flipped)
    return memberships, weights, proportions
