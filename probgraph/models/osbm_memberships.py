"""Distributions of the (N, Q) memberships: the prior, and the guide's two kinds of factor."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from pyro.distributions import Beta, TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints
from torch.nn.functional import embedding_bag, logsigmoid

from probgraph.models.expectation import FactorOf, Integrable
from probgraph.models.osbm_weights import Moments, augment

CHUNK = 1 << 20
"""Elements in a temporary array; small enough to stay in cache."""


def all_patterns(n_clusters: int, device: torch.device | None = None) -> Tensor:
    """(2^Q, Q) float64. Row k holds the binary digits of k, lowest first."""
    codes = torch.arange(2**n_clusters, device=device)
    return ((codes[:, None] >> torch.arange(n_clusters, device=device)) & 1).double()


def distinct_patterns(bits: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of a 0/1 matrix, and which of them each row is."""
    which = torch.zeros(len(bits), dtype=torch.long, device=bits.device)
    for start in range(0, bits.shape[1], 30):
        word = bits[:, start : start + 30].double()
        codes = word @ 2.0 ** torch.arange(word.shape[1], dtype=torch.float64, device=bits.device)
        which = torch.unique((which << 30) + codes.long(), return_inverse=True)[1]
    example = which.new_zeros(int(which.max()) + 1)
    example[which] = torch.arange(len(bits), device=bits.device)
    return bits[example].double(), which


def beta_vector(inside: Tensor, outside: Tensor) -> Any:
    # torch's validation fails on the empty vector of a model with no clusters.
    return Beta(inside, outside, validate_args=False).to_event(1)


def expected_log_proportions(proportions: Tensor | Distribution) -> tuple[Tensor, Tensor]:
    """E[log α] and E[log(1 − α)], for a Beta factor or a point."""
    if isinstance(proportions, Tensor):
        return proportions.log(), (-proportions).log1p()
    beta = proportions.base_dist if isinstance(proportions, Independent) else proportions
    assert isinstance(beta, torch.distributions.Beta)
    total = (beta.concentration1 + beta.concentration0).digamma()
    return beta.concentration1.digamma() - total, beta.concentration0.digamma() - total


def expected_log_prior(sizes: Tensor, n: int, proportions: Tensor | Distribution) -> Tensor:
    """E[log p(Z | α)] from the clusters' expected sizes."""
    inside, outside = expected_log_proportions(proportions)
    return (sizes * inside + (n - sizes) * outside).sum(-1)


class _Memberships(TorchDistribution):
    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.independent(constraints.boolean, 2)


class MembershipPrior(_Memberships, Integrable):
    """Z_iq ~ Bernoulli(α_q), independently."""

    def __init__(self, proportions: Tensor, n_nodes: int) -> None:
        self.proportions = proportions
        shape = torch.Size((n_nodes, proportions.shape[-1]))
        super().__init__(proportions.shape[:-1], shape, validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.bernoulli(self.proportions.detach().unsqueeze(-2).expand(self.shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return expected_log_prior(value.sum(-2), value.shape[-2], self.proportions)

    def expected_log_prob(self, value: Tensor, factor_of: FactorOf) -> Tensor:
        own, factor = factor_of(value), factor_of(self.proportions)
        is_beta = isinstance(getattr(factor, "base_dist", factor), torch.distributions.Beta)
        proportions = factor if factor is not None and is_beta else self.proportions
        return expected_log_prior((value if own is None else own.mean).sum(0), len(value), proportions)


class BernoulliFactor(_Memberships):
    """Independent bits with ``logits`` (N, Q): the paper's guide."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        super().__init__(torch.Size(), logits.shape, validate_args=False)

    @cached_property
    def mean(self) -> Tensor:
        return self.logits.sigmoid()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.bernoulli(self.mean.detach().expand(self.shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return (value * self.logits + logsigmoid(-self.logits)).sum((-2, -1))

    def entropy(self) -> Tensor:
        return -self.log_prob(self.mean)

    def moments(self) -> Moments:
        return Moments.of_independent_bits(self.mean)


class PatternFactor(_Memberships):
    """For each node, a categorical distribution over whole membership patterns.

    ``patterns`` (P, Q) is a table of distinct 0/1 rows. Node i has pattern ``patterns[candidates[i, k]]`` with
    probability ``probs[i, k]``. Where ``candidates`` is None, every node ranges over the whole table.
    """

    def __init__(self, patterns: Tensor, log_probs: Tensor, candidates: Tensor | None = None) -> None:
        self.patterns, self.log_probs, self.candidates = patterns, log_probs, candidates
        super().__init__(torch.Size(), torch.Size((len(log_probs), patterns.shape[1])), validate_args=False)

    @classmethod
    def at(cls, memberships: Tensor) -> "PatternFactor":
        """All the mass on the given 0/1 memberships."""
        patterns, which = distinct_patterns(memberships)
        return cls(patterns, patterns.new_zeros(len(which), 1), which[:, None])

    @cached_property
    def probs(self) -> Tensor:
        return self.log_probs.exp()

    @cached_property
    def mean(self) -> Tensor:
        return self.expect(augment(self.patterns))[:, :-1]

    def expect(self, values: Tensor) -> Tensor:
        """Each node's expectation (N, D) of ``values`` (P, D), which has a row for each pattern."""
        return average_rows(values, self.probs, self.candidates)

    def per_candidate(self, values: Tensor) -> Tensor:
        """Line up ``values`` (N, P), one for each node and pattern, with ``probs``."""
        return values if self.candidates is None else values.gather(1, self.candidates)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        choice = torch.distributions.Categorical(self.probs.detach(), validate_args=False).sample(
            sample_shape
        )
        if self.candidates is not None:
            choice = self.candidates[torch.arange(len(self.candidates), device=choice.device), choice]
        return self.patterns[choice]

    def log_prob(self, value: Tensor) -> Tensor:
        flat = value.reshape(value.shape[:-1].numel(), value.shape[-1])
        codes = distinct_patterns(torch.cat([self.patterns, flat]))[1]
        table, given = codes[: len(self.patterns)], codes[len(self.patterns) :].view(*value.shape[:-1], 1)
        matches = given == (table if self.candidates is None else table[self.candidates])
        return torch.where(matches, self.log_probs, -torch.inf).logsumexp(-1).sum(-1)

    def entropy(self) -> Tensor:
        return -torch.dot(self.probs.flatten(), self.log_probs.flatten())

    def moments(self) -> Moments:
        table = Moments.of_patterns(self.patterns)
        return Moments(augment(self.mean), self.expect(table.second), table.pairs)

    def counts(self) -> Tensor:
        """The expected number of nodes (P,) with each pattern."""
        if self.candidates is None:
            return self.probs.sum(0)
        zeros = self.probs.new_zeros(len(self.patterns))
        return zeros.scatter_add(0, self.candidates.flatten(), self.probs.flatten())

    def pair_counts(self, unobserved: Tensor, directed: bool) -> Tensor:
        """The expected number (P, P) of observed pairs of nodes with each pair of patterns."""
        counts = self.counts()
        ordered = torch.outer(counts, counts) - self._joint_counts(None)
        ordered = ordered if directed else ordered / 2
        if not unobserved.shape[1]:
            return ordered
        hidden = self._joint_counts(unobserved)
        return ordered - (hidden if directed else (hidden + hidden.T) / 2)

    def _joint_counts(self, pairs: Tensor | None) -> Tensor:
        """Σ π_i π_jᵀ over the pairs, or over i = j."""
        size, (n, width) = len(self.patterns), self.probs.shape
        total = self.probs.new_zeros(size * size)
        step = max(1, CHUNK // (width if self.candidates is None else width**2))
        for start in range(0, n if pairs is None else pairs.shape[1], step):
            part = slice(start, start + step)
            i, j = (part, part) if pairs is None else pairs[:, part]
            if self.candidates is None:
                total = total + (self.probs[i].T @ self.probs[j]).flatten()
            else:
                cells = (self.candidates[i] * size)[:, :, None] + self.candidates[j][:, None, :]
                mass = self.probs[i][:, :, None] * self.probs[j][:, None, :]
                total.scatter_add_(0, cells.flatten(), mass.flatten())
        return total.view(size, size)


def average_rows(values: Tensor, probs: Tensor, candidates: Tensor | None) -> Tensor:
    """Σ_k probs[i, k] · values[candidates[i, k]]."""
    if candidates is None:
        return probs @ values
    return embedding_bag(candidates, values, per_sample_weights=probs, mode="sum")
