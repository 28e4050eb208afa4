"""Posterior probabilities of edges."""

import numpy as np
import torch
from torch import Tensor

from probgraph.models.osbm import OSBMGuide
from probgraph.models.osbm_candidates import nearest_pattern_factor
from probgraph.models.osbm_data import GraphData
from probgraph.models.osbm_edges import pattern_logits
from probgraph.models.osbm_memberships import CHUNK, BernoulliFactor, PatternFactor
from probgraph.models.osbm_weights import Moments

SEARCHED_NODES = 20_000


class LinkProbabilities:
    """E[σ(a_ij)] under the guide. Given two patterns a logit is Gaussian, which quadrature averages over."""

    @torch.no_grad()
    def __init__(self, guide: OSBMGuide) -> None:
        factor, weights = guide.memberships_factor(), guide.weights_factor()
        self.factor = nearest_pattern_factor(factor.logits) if isinstance(factor, BernoulliFactor) else factor
        assert guide.layout is not None
        table, covariance = (
            Moments.of_patterns(self.factor.patterns),
            getattr(weights, "covariance_matrix", None),
        )
        logits, xi = pattern_logits(guide.layout, table, weights.mean, covariance)
        spread = (xi**2 - logits**2).clamp(min=0).sqrt()
        points, masses = np.polynomial.hermite_e.hermegauss(11)
        self.chances = torch.zeros_like(logits)
        for point, mass in zip(points, masses / masses.sum(), strict=True):
            self.chances += mass * (logits + point * spread).sigmoid()

    def of_pairs(self, pairs: Tensor) -> Tensor:
        """Probabilities of the (2, n) pairs of rows. A loop's is zero."""
        parts = []
        for i, j in pairs.to(self.chances.device).split(max(1, CHUNK // len(self.chances)), dim=1):
            targets = self._of_rows(j)
            parts.append(
                (targets.per_candidate(self._of_rows(i).expect(self.chances)) * targets.probs).sum(1)
                * (i != j)
            )
        return torch.cat(parts).clamp(max=1)

    def likeliest(self, data: GraphData, count: int) -> tuple[Tensor, Tensor]:
        """The likeliest pairs (2, count) that are not edges, and their probabilities.

        Exact up to `SEARCHED_NODES` nodes. Of a larger graph, those with the highest reachable probability
        are searched.
        """
        searched = torch.arange(data.n, device=data.device)
        if data.n > SEARCHED_NODES:
            ceiling = torch.maximum(self.chances.amax(0), self.chances.amax(1))[:, None]
            searched = self.factor.expect(ceiling)[:, 0].topk(SEARCHED_NODES).indices.sort().values
        known, targets = (
            data.to_scipy()[searched.cpu().numpy()][:, searched.cpu().numpy()],
            self._of_rows(searched),
        )
        scores, codes = self.chances.new_zeros(0), searched[:0]
        step = max(1, CHUNK // len(searched))
        for start in range(0, len(searched), step):
            rows = searched[start : start + step]
            block = targets.expect(self._of_rows(rows).expect(self.chances).T.contiguous()).T
            is_open = rows[:, None] != searched if data.directed else rows[:, None] < searched
            is_open &= torch.from_numpy(known[start : start + step].toarray() == 0).to(data.device)
            i, j = (is_open & (block > (scores[-1] if len(scores) == count else -1))).nonzero().T
            scores, codes = (
                torch.cat([scores, block[i, j]]),
                torch.cat([codes, rows[i] * data.n + searched[j]]),
            )
            scores, order = scores.topk(min(count, len(scores)))
            codes = codes[order]
        return torch.stack([codes // data.n, codes % data.n]), scores.clamp(max=1)

    def _of_rows(self, rows: Tensor) -> PatternFactor:
        candidates = None if self.factor.candidates is None else self.factor.candidates[rows]
        return PatternFactor(self.factor.patterns, self.factor.log_probs[rows], candidates)
