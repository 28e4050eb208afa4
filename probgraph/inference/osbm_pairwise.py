"""The paper's updates: one ξ for each pair of nodes, and so quadratic time and memory."""

from copy import copy

import torch
from torch import Tensor

from probgraph.inference.osbm_pattern import PatternUpdates
from probgraph.inference.osbm_updates import ROUNDING, Problem, Updates
from probgraph.models.osbm_edges import best_xi, edge_statistic, jj_lambda, softplus_bound
from probgraph.models.osbm_memberships import CHUNK, BernoulliFactor
from probgraph.models.osbm_weights import Moments

_SUREST = 30.0


class PairwiseUpdates(Updates):
    """Starts from ``logits`` (N, Q) and the best weights for them."""

    factor: BernoulliFactor

    def __init__(self, problem: Problem, logits: Tensor) -> None:
        super().__init__(problem)
        # At sure memberships the two bounds coincide, and the other finds the weights far sooner.
        start = PatternUpdates(problem, logits)
        self.mean, self.covariance = start.mean, start.covariance
        self.factor = BernoulliFactor(logits)
        self.update_proportions()
        self.lambdas = logits.new_empty(self.data.n, self.data.n)
        self._update_xi()
        self._update_weights()
        self.elbo = self._update_xi() + self.membership_terms() + self.weight_terms()

    def try_sweep(self, step: float, cautious: bool) -> bool:
        trial = copy(self)
        trial.factor = self._swept(step)
        trial.update_proportions()
        trial._update_weights()
        trial.elbo = trial._update_xi() + trial.membership_terms() + trial.weight_terms()
        if not trial.elbo >= self.elbo:
            self._update_xi()  # the trial wrote into the same (N, N) array
            return self.elbo - trial.elbo < ROUNDING * abs(self.elbo)
        vars(self).update(vars(trial))
        return True

    def _square(self) -> Tensor:
        square = torch.outer(self.mean, self.mean)
        return square if self.covariance is None else square + self.covariance

    def _update_xi(self) -> float:
        """Set every λ(ξ_ij) at its optimum, and return the bound on the log likelihood."""
        nodes, layout, skipped = self.factor.moments(), self.layout, self.data.skipped
        coupled = layout.couple(self._square(), nodes)
        sent = nodes.first @ layout.to_matrix(self.mean)
        cost, step = self.mean.new_zeros(()), max(1, CHUNK // (8 * self.data.n))
        for start in range(0, self.data.n, step):
            rows = slice(start, start + step)
            xi = best_xi(nodes.second[rows] @ coupled.T)
            cost += softplus_bound(sent[rows] @ nodes.first.T, xi).sum()
            self.lambdas[rows] = jj_lambda(xi)
        for i, j in skipped.split(max(1, CHUNK // nodes.second.shape[1]), dim=1):
            xi = best_xi((nodes.second[i] * coupled[j]).sum(1))
            cost -= softplus_bound((sent[i] * nodes.first[j]).sum(1), xi).sum()
            self.lambdas[i, j] = 0
        return float(
            layout.fold(edge_statistic(nodes.first, self.data.edges)) @ self.mean - layout.share * cost
        )

    def _update_weights(self) -> None:
        """Given ξ the bound is quadratic in the weights."""
        nodes, layout = self.factor.moments(), self.layout
        total = nodes.first.sum(0)
        observed = layout.share * (torch.outer(total, total) - edge_statistic(nodes.first, self.data.skipped))
        linear = layout.fold(edge_statistic(nodes.first, self.data.edges) - observed / 2)
        root = self.precision(2 * layout.share * layout.curvature(self.lambdas, nodes))
        self.mean = torch.cholesky_solve(linear[:, None], root)[:, 0]
        if self.problem.bayes:
            self.set_covariance(root)

    def _swept(self, step: float) -> BernoulliFactor:
        """Given ξ the bound is linear in each τ_iq, so the bits of a block are set one cluster at a time."""
        logits, nodes = self.factor.logits.clone(), self.factor.moments()
        first, second, (q, s) = nodes.first, nodes.second, nodes.pairs
        weights, prior = self.layout.to_matrix(self.mean), self.prior_logits()
        coupling = self.layout.coupling(self._square(), nodes.pairs)
        coupling = coupling.diag() if self.layout.assortative else coupling
        sides = [(self.lambdas, weights.T, coupling.T), (self.lambdas.T, weights, coupling)]
        if self.data.directed:
            sides[1] = (self.lambdas.T.contiguous(), weights, coupling)
        for block in self.problem.blocks:
            own = first[block.rows]
            linear, quadratic = block.field(first, weights) + prior, torch.zeros_like(second[block.rows])
            for side, (lambdas, matrix, coupled) in enumerate(sides[: len(block.linked)]):
                hidden = block.unobserved[side].total(first) if block.unobserved else 0
                linear -= (first.sum(0) - own - hidden) @ matrix / 2
                quadratic -= lambdas[block.rows] @ second @ coupled
            linear += quadratic[:, q == s]
            between = own.new_zeros(*own.shape, own.shape[1])
            between[:, q, s] = between[:, s, q] = quadratic * (q != s)
            for cluster in range(self.layout.n_clusters):
                best = (linear[:, cluster] + (between[:, cluster] * own).sum(1)).clamp(-_SUREST, _SUREST)
                own[:, cluster] = torch.lerp(own[:, cluster], best.sigmoid(), step)
                logits[block.rows, cluster] = best if step == 1 else own[:, cluster].logit()
            second[block.rows] = Moments.of_independent_bits(own[:, :-1]).second
        return BernoulliFactor(logits)
