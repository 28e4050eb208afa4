"""Data on the nodes whose distribution depends on the memberships."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution

from probgraph.errors import InputError
from probgraph.models.expectation import FactorOf, Integrable
from probgraph.models.osbm_memberships import PatternFactor, all_patterns, distinct_patterns

_MAX_ENUMERATED_CLUSTERS = 10


class PerPattern(TorchDistribution, Integrable):
    """One value for each node, drawn from ``distribution_of(z_i)``. The ELBO takes its exact expectation.

    ``distribution_of`` gets one pattern, a (Q,) tensor of zeros and ones, so it cannot couple the nodes. It
    returns the distribution of one node's value, with batch shape () or (N,).
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]

    def __init__(self, distribution_of: Callable[[Tensor], Distribution], memberships: Tensor) -> None:
        self.distribution_of, self.memberships = distribution_of, memberships
        n_nodes, example = len(memberships), distribution_of(memberships[0])
        if memberships.dim() != 2 or example.batch_shape not in ((), (n_nodes,)):
            raise InputError(
                "PerPattern takes (N, Q) memberships, and a function that gives one node's distribution; "
                f"its batch shape is {tuple(example.batch_shape)}. Use .to_event(1) for several features."
            )
        super().__init__(torch.Size(), torch.Size([n_nodes, *example.event_shape]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        patterns, which = distinct_patterns(self.memberships)
        draws = [self.distribution_of(z).expand(which.shape).sample(sample_shape) for z in patterns]
        nodes = torch.arange(len(which), device=which.device)
        by_node = torch.stack(draws).movedim(1 + len(sample_shape), 1)[which, nodes]
        return by_node.movedim(0, len(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        patterns, which = distinct_patterns(self.memberships)
        table = self._table(patterns, value)
        return table[..., torch.arange(len(which), device=which.device), which].sum(-1)

    def expected_log_prob(self, value: Tensor, factor_of: FactorOf) -> Tensor:
        factor = factor_of(self.memberships)
        if factor is None:
            return self.log_prob(value)
        if isinstance(factor, PatternFactor):
            return (factor.probs * factor.per_candidate(self._table(factor.patterns, value))).sum()
        if self.memberships.shape[1] > _MAX_ENUMERATED_CLUSTERS:
            raise InputError(
                f"PerPattern lists every pattern under bound='pairwise', up to {_MAX_ENUMERATED_CLUSTERS} "
                "clusters. Use bound='pattern'."
            )
        patterns = all_patterns(self.memberships.shape[1], value.device)
        probs = (factor.logits @ patterns.T).softmax(-1)  # type: ignore[attr-defined]
        return (probs * self._table(patterns, value)).sum()

    def _table(self, patterns: Tensor, value: Tensor) -> Tensor:
        return torch.stack([self.distribution_of(pattern).log_prob(value) for pattern in patterns], dim=-1)
