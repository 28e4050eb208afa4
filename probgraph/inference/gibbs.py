"""A Gibbs sweep over the memberships, in JAX.

Each node draws several bits at once from their exact conditional, so it can move from one cluster to another
without passing through both or neither.
"""

from collections.abc import Callable
from math import ceil

import jax
import jax.numpy as jnp
import numpy as np

from probgraph.models.osbm_memberships import all_patterns
from probgraph.models.twins.osbm import TwinEdges, augment, pattern_codes

Score = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""(memberships, node, candidates (C, Q)) to the log joint with each candidate in place, up to a constant."""

_BLOCK = 4


def sweep(key: jax.Array, memberships: jax.Array, score: Score) -> jax.Array:
    """Visit every node once for each block of clusters. The blocks are drawn anew for each sweep."""
    n_nodes, n_clusters = memberships.shape
    width = min(n_clusters, _BLOCK)
    n_blocks, bits = ceil(n_clusters / width), all_patterns(width).numpy()
    order_key, noise_key = jax.random.split(key)
    blocks = jnp.resize(jax.random.permutation(order_key, n_clusters), (n_blocks, width))
    chosen = jax.nn.one_hot(blocks, n_clusters)
    settings, kept = bits @ chosen, 1 - chosen.sum(1)

    def visit(current: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        index, noise = step
        block, node = jnp.divmod(index, n_nodes)
        candidates = current[node] * kept[block] + settings[block]
        return current.at[node].set(candidates[jnp.argmax(score(current, node, candidates) + noise)]), None

    noise = jax.random.gumbel(noise_key, (n_blocks * n_nodes, len(bits)))
    return jax.lax.scan(visit, memberships, (jnp.arange(len(noise)), noise))[0]


def edge_score(edges: TwinEdges, adjacency: np.ndarray, prior_logits: jax.Array) -> Score:
    """The terms that hold one node, where the edges are the memberships' only child: O(N) for each."""
    matrix, shape = edges.matrix, adjacency.shape
    offset = jnp.broadcast_to(0.0 if edges.offset is None else edges.offset, shape)
    if edges.directed:
        sides = [
            (matrix, adjacency, edges.counted, offset),
            (matrix.T, adjacency.T, edges.counted.T, offset.T),
        ]
    else:
        sides = [(matrix, adjacency, edges.counted | edges.counted.T, jnp.triu(offset) + jnp.triu(offset).T)]
    sides = [tuple(map(jnp.asarray, side)) for side in sides]
    if edges.by_pattern:
        costs = edges.pattern_costs()
        costs = costs + costs.T if edges.directed else costs

    def score(memberships: jax.Array, node: jax.Array, candidates: jax.Array) -> jax.Array:
        first, own = augment(memberships), augment(candidates)
        total = candidates @ prior_logits[node]
        for weights, arcs, counted, offsets in sides:
            total += own @ (weights @ (arcs[node] @ first))
            if not edges.by_pattern:
                total -= jax.nn.softplus(own @ weights @ first.T + offsets[node]) @ counted[node].astype(
                    float
                )
        if edges.by_pattern:
            codes = pattern_codes(memberships)
            others = jnp.zeros(len(costs)).at[codes].add(jnp.arange(len(codes)) != node)
            total -= costs[pattern_codes(candidates)] @ others
        return total

    return score


def joint_score(log_joint: Callable[[jax.Array], jax.Array]) -> Score:
    """Right for any model, at the price of the whole log joint for each candidate."""

    def score(memberships: jax.Array, node: jax.Array, candidates: jax.Array) -> jax.Array:
        return jax.vmap(lambda candidate: log_joint(memberships.at[node].set(candidate)))(candidates)

    return score
