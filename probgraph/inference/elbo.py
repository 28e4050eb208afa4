"""The objective of every fit."""

from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.infer import ELBO
from pyro.poutine.util import prune_subsample_sites
from torch.distributions import Distribution, kl_divergence
from torch.nn.functional import logsigmoid

from probgraph.inference.dependence import Dependence, analyse
from probgraph.inference.traces import Program, Site, base_of, is_point, log_density, sample_sites, weighted
from probgraph.models.expectation import FactorOf, Integrable


class JaakkolaJordanELBO(ELBO):
    """An ELBO that takes expectations in closed form where it can, and samples the rest.

    - The graph's likelihood becomes its Jaakkola–Jordan bound: the pairwise one under a Bernoulli guide for the
      memberships, the pattern one under a guide over patterns.
    - A GTM's rows are taken with their responsibilities at the optimum.
    - KL divergences are analytic where torch knows them. A `Delta` factor adds its prior's log density.
    - Continuous sites that an extension adds are sampled, ``num_particles`` times.

    For the built-in models the value is therefore exact, not an estimate. An extension that would make it wrong
    raises `InputError` with the site's name. As everywhere in Pyro, ``loss`` is the negative ELBO.
    """

    def __init__(self, num_particles: int = 1) -> None:
        super().__init__(num_particles=num_particles)
        self._programs: tuple[Program, Program] | None = None
        self._calls = 0
        self._dependence = Dependence(frozenset(), frozenset())

    def differentiable_loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._inspect(model, guide, args, kwargs)
        elbos = [self._elbo(*traces) for traces in self._get_traces(model, guide, args, kwargs)]
        return -torch.stack(elbos).mean()

    def loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return self.differentiable_loss(model, guide, *args, **kwargs).item()

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        loss.backward()
        return loss.item()

    def _get_trace(self, model: Program, guide: Program, args: Any, kwargs: Any) -> tuple[Any, Any]:
        guide_trace = poutine.trace(guide).get_trace(*args, **kwargs)
        model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(*args, **kwargs)
        return prune_subsample_sites(model_trace), prune_subsample_sites(guide_trace)

    def _inspect(self, model: Program, guide: Program, args: Any, kwargs: Any) -> None:
        if self._programs != (model, guide):
            self._programs, self._calls = (model, guide), 0
        self._calls += 1
        # Look again at calls 2, 4, 8, ...: a coefficient that starts at zero hides a dependence at first.
        if self._calls.bit_count() == 1:
            try:
                self._dependence = analyse(partial(model, *args, **kwargs), partial(guide, *args, **kwargs))
            except Exception:
                self._programs = None  # so that trying again is refused again
                raise

    def _elbo(self, model_trace: poutine.Trace, guide_trace: poutine.Trace) -> torch.Tensor:
        model_sites, guide_sites = sample_sites(model_trace), sample_sites(guide_trace)

        def factor_of(value: torch.Tensor) -> Distribution | None:
            sites = (guide_sites[name] for name in self._dependence.integrable)
            return next((site["fn"] for site in sites if site["value"] is value), None)

        terms = [self._term(site, guide_sites.get(name), factor_of) for name, site in model_sites.items()]
        terms += [-log_density(site) for name, site in guide_sites.items() if name not in model_sites]
        return sum(terms[1:], terms[0])

    def _term(self, site: Site, guide_site: Site | None, factor_of: FactorOf) -> torch.Tensor:
        """E[log p] at an observed site, and E[log p − log q] at a latent one."""
        prior = site["fn"]
        if isinstance(prior, Integrable):
            expected = site["scale"] * prior.expected_log_prob(site["value"], factor_of)
        elif guide_site is None or is_point(guide_site):
            expected = log_density(site)
        elif not guide_site["fn"].has_rsample:
            # A Bernoulli prior is linear in the memberships.
            logits, mean = base_of(prior).logits, guide_site["fn"].mean  # type: ignore[attr-defined]
            cells = mean * logits + logsigmoid(-logits)
            expected = weighted(site, cells.reshape(*prior.batch_shape, -1).sum(-1))
        else:
            if site["name"] in self._dependence.independent:
                try:
                    return -weighted(site, kl_divergence(guide_site["fn"], prior))
                except NotImplementedError:
                    pass
            expected = log_density(site)
        return expected if guide_site is None else expected + _entropy(guide_site)


def _entropy(site: Site) -> torch.Tensor:
    if is_point(site):
        return -log_density(site)  # zero, or the Jacobian of a transformed auxiliary site
    try:
        return weighted(site, site["fn"].entropy())
    except NotImplementedError:
        return -log_density(site)
