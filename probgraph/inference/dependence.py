"""Which latent sites the ELBO may integrate out, and which extensions it must refuse.

A site can be integrated only if nothing uses its draw except distributions that take their own expectation.
We find other uses by changing the draw and seeing what moves. Unlike tracking tensors, that also sees through
NumPy, comparisons and Python branches.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from pyro import poutine
from torch.distributions import Bernoulli, Distribution

from probgraph.errors import InputError
from probgraph.inference.traces import (
    Program,
    Site,
    base_of,
    is_latent,
    is_point,
    latent_values,
    log_density,
    run_with,
)
from probgraph.models.expectation import Integrable
from probgraph.runtime import seeded


@dataclass(frozen=True)
class Dependence:
    integrable: frozenset[str]
    """Sites whose factor may stand in for their draw."""
    independent: frozenset[str]
    """Sites on which no other factor of the guide depends, so that their KL may be analytic."""


def analyse(model: Program, guide: Program) -> Dependence:
    """Inspect a model and guide that take no arguments. Raise `InputError` where the bound would be wrong."""
    with poutine.block(hide_fn=lambda message: message["type"] != "param"), torch.no_grad(), seeded(0):
        guide_sites = run_with(guide, {})
        values = latent_values(guide_sites)
        model_sites = run_with(model, values)
        _check_sites_match(model_sites, guide_sites)
        factors = {name: site["fn"] for name, site in guide_sites.items() if not is_point(site)}
        in_guide, in_model = _terms(guide, values, {}), _terms(model, values, factors)
        integrable, independent = set(), set()
        for name, site in guide_sites.items():
            if not is_latent(site) or is_point(site):
                continue
            guide_users, model_users = set(), set()
            for other in _other_values(site):
                changed = {**values, name: other}
                guide_users |= _moved(in_guide, _terms(guide, changed, {})) - {name}
                model_users |= _moved(in_model, _terms(model, changed, factors)) - {name}
            if not site["fn"].has_rsample:
                _check_discrete(name, model_sites.get(name), model_users, guide_users)
            if not guide_users:
                independent.add(name)
                if not model_users:
                    integrable.add(name)
    return Dependence(frozenset(integrable), frozenset(independent))


def _check_sites_match(model_sites: Mapping[str, Site], guide_sites: Mapping[str, Site]) -> None:
    for name, site in model_sites.items():
        if is_latent(site) and name not in guide_sites:
            raise InputError(
                f"The guide has no factor for the model's site {name!r}. Add one, such as NormalFactor."
            )
        if is_latent(site) and site["value"].shape != site["fn"].shape():
            raise InputError(
                f"Site {name!r} has shape {tuple(site['fn'].shape())} in the model, but "
                f"{tuple(site['value'].shape)} in the guide."
            )
        if isinstance(site["fn"], Integrable) and (
            site["mask"] is not None or torch.is_tensor(site["scale"])
        ):
            raise InputError(
                f"Site {name!r} is bounded as a whole, so it takes no mask or per-element scale. "
                "Mark pairs as unobserved, or cells as NaN, instead."
            )
    for name, site in guide_sites.items():
        in_model = name in model_sites and is_latent(model_sites[name])
        if is_latent(site) and not in_model and not site["infer"].get("is_auxiliary"):
            raise InputError(f"The guide samples {name!r}, which is not a latent site of the model.")


def _check_discrete(name: str, prior: Site | None, model_users: set[str], guide_users: set[str]) -> None:
    if model_users or guide_users:
        where = "Site" if model_users else "The guide's site"
        raise InputError(
            f"{where} {min(model_users or guide_users)!r} uses the draw of {name!r}, which has no gradient, so "
            "the bound would be wrong. Only PerPattern may depend on the memberships, and added sites must be "
            "continuous."
        )
    if prior is None or not (
        isinstance(prior["fn"], Integrable) or isinstance(base_of(prior["fn"]), Bernoulli)
    ):
        raise InputError(f"Site {name!r} cannot be reparameterised, and its prior has no known expectation.")


def _other_values(site: Site) -> Iterator[torch.Tensor]:
    value, factor = site["value"], site["fn"]
    if factor.has_rsample:
        yield factor.sample()
    elif ((value == 0) | (value == 1)).all():
        # The complement moves every bit; random bits catch functions that the complement leaves alone.
        yield 1 - value
        yield from (torch.randint(2, value.shape).to(value) for _ in range(2))
    else:
        yield from (factor.sample() for _ in range(10))


def _terms(
    program: Program, values: Mapping[str, torch.Tensor], factors: Mapping[str, Distribution]
) -> dict[str, float]:
    """Each site's expected log density, were all the ``factors`` integrated out."""

    def factor_of(value: torch.Tensor) -> Distribution | None:
        return next((factors.get(name) for name in values if values[name] is value), None)

    device = next((value.device for value in values.values()), None)
    with seeded(0, device):  # dropout in an encoder must not look like dependence
        return {
            name: float(
                site["fn"].expected_log_prob(site["value"], factor_of)
                if isinstance(site["fn"], Integrable)
                else log_density(site)
            )
            for name, site in run_with(program, values).items()
        }


def _moved(before: Mapping[str, float], after: Mapping[str, float]) -> set[str]:
    # Sums on a GPU vary in their last bits. NaN is the optimiser's to report.
    return {
        name
        for name in before.keys() | after.keys()
        if name not in before
        or name not in after
        or abs(before[name] - after[name]) > 1e-11 * min(abs(before[name]), abs(after[name]))
    }
