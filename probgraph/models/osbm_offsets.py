"""The pattern bound for logits that carry an offset for each pair of nodes.

The bound on E[softplus(a_cd + o)] is convex in o. So its chords between fixed knots lie above it, and are a
bound too. That needs a (P, P) table for each knot, not for each pair of nodes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from probgraph.models.osbm_memberships import PatternFactor

_SPACING = 0.125  # a chord then costs at most 0.2% of the softplus
_MAX_KNOTS = 256
_MAX_CELLS = 1 << 25


def offsets_fit(factor: PatternFactor) -> bool:
    """Whether `expected_costs` stays within about a gigabyte. Beyond that, the pairwise bound serves."""
    n_nodes, n_patterns = len(factor.probs), len(factor.patterns)
    return n_patterns * max(n_nodes**2, _MAX_KNOTS * max(n_nodes, n_patterns)) <= _MAX_CELLS


def expected_costs(factor: PatternFactor, offset: Tensor, costs_at: Callable[[Tensor], Tensor]) -> Tensor:
    """(N, N) upper bounds on Σ_cd π_ic π_jd cost_cd(offset_ij).

    ``costs_at`` maps offsets of shape (G, 1, 1) to tables (G, P, P), and must be convex in the offset.
    """
    probs = factor.probs
    if factor.candidates is not None:
        probs = probs.new_zeros(len(probs), len(factor.patterns)).scatter_add(1, factor.candidates, probs)
    n_nodes = len(probs)
    offset = offset.to(probs.dtype).expand(n_nodes, n_nodes)
    low, high = torch.aminmax(offset.detach())
    spacing = ((high - low) / _MAX_KNOTS).clamp(min=_SPACING)
    first = (low / spacing).floor()
    position = offset / spacing - first
    below = position.detach().nan_to_num().clamp(min=0).long()
    knots = (first + torch.arange(int(below.max()) + 2, device=probs.device)) * spacing
    # Row g·N + i holds node i's expected cost towards each pattern, at knot g.
    towards = (probs @ costs_at(knots[:, None, None])).flatten(0, 1)
    rows = (below * n_nodes + torch.arange(n_nodes, device=probs.device)[:, None]).flatten()
    left, right = (
        (towards.index_select(0, at).view(n_nodes, n_nodes, -1) * probs).sum(-1)
        for at in (rows, rows + n_nodes)
    )
    return torch.lerp(left, right, position - below)
