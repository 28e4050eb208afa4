"""How a distribution tells the ELBO that it can take its own expectation under the guide."""

from collections.abc import Callable

import torch
from torch.distributions import Distribution

FactorOf = Callable[[torch.Tensor], Distribution | None]
"""Maps a tensor to the guide's factor for the site whose value is that very tensor.

It gives ``None`` for anything else: a constant, a transformed value, a point estimate, or a site that has to be
sampled. Use the tensor itself in that case.
"""


class Integrable:
    """Mixin for a distribution whose expected log density under the guide has a closed form or a bound."""

    def expected_log_prob(self, value: torch.Tensor, factor_of: FactorOf) -> torch.Tensor:
        """A scalar lower bound on the guide's expectation of ``log_prob(value).sum()``.

        At a latent site ``value`` is itself a draw, and ``factor_of(value)`` gives its factor.
        """
        raise NotImplementedError
