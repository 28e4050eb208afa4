"""Coordinate ascent on the pattern bound, in time linear in the nodes and edges."""

from copy import copy
from math import log

import torch
from torch import Tensor
from torch.nn.functional import softplus

from probgraph.inference.osbm_proposals import revise_table
from probgraph.inference.osbm_updates import ROUNDING, Problem, Updates
from probgraph.models.osbm_candidates import (
    LISTED_CLUSTERS,
    LOWEST_LOG_PROB,
    nearest_pattern_factor,
    normalized,
)
from probgraph.models.osbm_edges import best_xi, edge_statistic, jj_lambda, pattern_logits, softplus_bound
from probgraph.models.osbm_memberships import PatternFactor, average_rows
from probgraph.models.osbm_weights import Moments, augment

_NEGLIGIBLE = 7.0  # nats below a node's best pattern


class PatternUpdates(Updates):
    """Starts from independent bits with ``logits`` (N, Q), and fits the global factors to them."""

    factor: PatternFactor

    def __init__(self, problem: Problem, logits: Tensor) -> None:
        super().__init__(problem)
        self._take(nearest_pattern_factor(logits, problem.n_candidates))
        self.mean = logits.new_zeros(self.layout.size)
        self.mean[-1] = log((self.data.edges.shape[1] + 0.5) / (self.data.n_pairs + 1))
        self.covariance = None
        self.logits, self.xi = pattern_logits(self.layout, self.table, self.mean, None)
        self.update_proportions()
        fixed = self.membership_terms()
        for _ in range(30):
            before, self.elbo = self.elbo, fixed + self._update_weights()
            if self.elbo - before < 1e-4 * abs(self.elbo):
                break

    def try_sweep(self, step: float, cautious: bool) -> bool:
        trial = copy(self)
        stale = None
        if not cautious and self.factor.candidates is not None and self.layout.n_clusters > LISTED_CLUSTERS:
            weights = self.layout.to_matrix(self.mean)
            trial.factor, stale = revise_table(self.problem, self.factor, weights, self.prior_logits())
            trial.table = Moments.of_patterns(trial.factor.patterns)
            trial.logits, trial.xi = pattern_logits(self.layout, trial.table, self.mean, self.covariance)
        trial._take(trial._swept(step, reselect=not cautious, stale=stale), trial.table)
        trial.update_proportions()
        trial.elbo = trial.membership_terms() + trial._update_weights()
        if not trial.elbo >= self.elbo:
            return self.elbo - trial.elbo < ROUNDING * abs(self.elbo)
        vars(self).update(vars(trial))
        return True

    def log_evidence(self) -> float:
        """The ELBO with Laplace's approximation, at the exact curvature, in place of the weights' Gaussian."""
        scale, chance = self.problem.weight_scale, self.logits.sigmoid()
        root = self.precision(self.layout.curvature(self.counts * chance * (1 - chance), self.table))
        likelihood = self.statistic @ self.mean - (self.counts * softplus(self.logits)).sum()
        penalty = self.mean @ self.mean / (2 * scale**2) + (scale * root.diagonal()).log().sum()
        return self.membership_terms() + float(likelihood - penalty)

    def _take(self, factor: PatternFactor, table: Moments | None = None) -> None:
        """Adopt the memberships, and sum what the weights' update needs of them."""
        self.factor, self.table = factor, table or Moments.of_patterns(factor.patterns)
        self.counts = factor.pair_counts(self.data.unobserved, self.data.directed).clamp_(min=0)
        self.statistic = self.layout.fold(edge_statistic(augment(factor.mean), self.data.edges))

    def _swept(self, step: float, reselect: bool, stale: Tensor | None) -> PatternFactor:
        """Each block in turn moves ``step`` of the way to its nodes' optimal distributions."""
        old, table = self.factor, self.table.first
        probs, first, counts = old.probs.clone(), augment(old.mean), old.counts()
        candidates = None if old.candidates is None else old.candidates.clone()
        weights, prior = self.layout.to_matrix(self.mean), self.prior_logits()
        cost = softplus_bound(self.logits, self.xi)
        both = cost + cost.T if self.data.directed else cost
        # Scoring the whole table for every node is the main cost at scale, and needs no double precision.
        dtype = torch.float64 if candidates is None else torch.float32
        own, columns = both.to(dtype), table.T.to(dtype).contiguous()
        sides = (
            [side.to(dtype).contiguous() for side in (cost.T, cost)] if self.data.unobserved.numel() else []
        )
        for block in self.problem.blocks:
            before, kept = probs[block.rows], None if candidates is None else candidates[block.rows]
            # Every node pays for all pairs through the counts, and is refunded its own and the unobserved.
            scores = average_rows(own, before.to(dtype), kept).sub_((both @ counts).to(dtype))
            for partners, side in zip(block.unobserved, sides, strict=False):
                scores += partners.expected_total(side, probs, candidates)
            scores.addmm_(block.field(first, weights).add_(prior).to(dtype), columns)
            if kept is None:
                counts -= before.sum(0)
                counts += before.lerp_(normalized(scores).exp_(), step).sum(0)
            else:
                counts.scatter_add_(0, kept.flatten(), -before.flatten())
                if reselect:
                    _reselect_(scores, kept, before, None if stale is None else stale[block.rows])
                before.lerp_(normalized(scores.gather(1, kept).double()).exp_(), step)
                before /= before.sum(1, keepdim=True)
                counts.scatter_add_(0, kept.flatten(), before.flatten())
            first[block.rows] = average_rows(table, before, kept)
        swept = PatternFactor(old.patterns, probs.log().clamp_(min=LOWEST_LOG_PROB), candidates)
        swept.probs, swept.mean = probs, first[:, :-1]
        return swept

    def _update_weights(self) -> float:
        """The covariance in closed form, then one Newton step for the mean. Returns their part of the ELBO.

        The Jaakkola–Jordan curvature 2λ(ξ) is far too large on sparse graphs, so the step uses the true
        second derivative of the bound, and is halved until the bound rises.
        """
        layout, table, counts, logits = self.layout, self.table, self.counts, self.logits
        variance, precision = logits.new_zeros(()), self.problem.weight_scale**-2
        if self.problem.bayes:
            self.set_covariance(self.precision(layout.curvature(2 * jj_lambda(self.xi) * counts, table)))
            assert self.covariance is not None
            variance = layout.quadratic(self.covariance, table).clamp_(min=0)
        xi = best_xi(logits**2 + variance)
        slope, chance, doubt = 2 * jj_lambda(xi), (-xi).sigmoid_(), variance / xi**2
        expected = table.first.T @ (counts * (0.5 + slope * logits)) @ table.first
        gradient = self.statistic - layout.fold(expected) - precision * self.mean
        curvature = layout.curvature(counts * torch.lerp(chance * (1 - chance), slope, doubt), table)
        direction = torch.cholesky_solve(gradient[:, None], self.precision(curvature))[:, 0]
        change = table.first @ layout.to_matrix(direction) @ table.first.T

        def value() -> float:
            cost = torch.dot(counts.flatten(), softplus_bound(self.logits, self.xi).flatten())
            return float(self.statistic @ self.mean - cost) + self.weight_terms()

        start, self.xi = self.mean, xi
        before, longest = value(), min(1.0, 4 / max(float(direction.abs().max()), 1e-12))
        for length in (*(longest / 3**k for k in range(8)), 0.0):
            self.mean, self.logits = start + length * direction, logits + length * change
            self.xi = best_xi(self.logits**2 + variance)
            if (after := value()) >= before:
                break
        return after


def _reselect_(scores: Tensor, candidates: Tensor, probs: Tensor, stale: Tensor | None) -> None:
    """In place, give new candidates to the nodes that miss a pattern which matters; `topk` is slow."""
    held = scores.gather(1, candidates)
    outside = scores.scatter_(1, candidates, -torch.inf).amax(1)
    scores.scatter_(1, candidates, held)
    missing = outside > torch.maximum(held.amin(1) + 0.5, held.amax(1) - _NEGLIGIBLE)
    rows = (missing if stale is None else missing | stale).nonzero()[:, 0]
    chosen = scores[rows].topk(candidates.shape[1], sorted=False).indices
    probs[rows] = ((chosen[:, :, None] == candidates[rows][:, None, :]) * probs[rows][:, None, :]).sum(2)
    candidates[rows] = chosen
