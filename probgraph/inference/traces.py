"""Reading Pyro traces."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.distributions import Distribution, Independent

Program = Callable[..., Any]
Site = Any
"""One node of a trace: a dict with ``fn``, ``value``, ``is_observed``, ``scale`` and ``mask``."""


class _Substitute(Messenger):
    """Like `poutine.condition`, but the sites stay latent."""

    def __init__(self, values: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.values and not msg["is_observed"]:
            msg["value"] = self.values[msg["name"]]
            msg["done"] = True


def run_with(program: Program, values: Mapping[str, torch.Tensor], *args: Any) -> dict[str, Site]:
    """The sample sites of one run in which the named latent sites take the given values."""
    return sample_sites(poutine.trace(_Substitute(values)(program)).get_trace(*args))


def sample_sites(trace: poutine.Trace) -> dict[str, Site]:
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


def latent_values(sites: Mapping[str, Site]) -> dict[str, torch.Tensor]:
    return {name: site["value"] for name, site in sites.items() if not site["is_observed"]}


def is_latent(site: Site) -> bool:
    return not site["is_observed"] and not site_is_subsample(site)


def base_of(distribution: Distribution) -> Distribution:
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    return distribution


def is_point(site: Site) -> bool:
    return isinstance(base_of(site["fn"]), dist.Delta)


def weighted(site: Site, term: torch.Tensor) -> torch.Tensor:
    """Sum a site's term under its plates' scale and its mask."""
    return scale_and_mask(term, site["scale"], site["mask"]).sum()


def log_density(site: Site) -> torch.Tensor:
    return weighted(site, site["fn"].log_prob(site["value"]))
