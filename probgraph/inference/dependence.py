"""Which latent sites the ELBO may integrate out, and which extensions it must refuse.

A site can be integrated only if nothing uses its draw except distributions that take their own expectation.
We find other uses by changing the draw and seeing what moves. Unlike tracking tensors, that also sees through
NumPy, comparisons and Python branches.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from pyro import poutine
from torch.distributions import Bernoulli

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
    with poutine.block(), torch.no_grad(), seeded(0):
        guide_sites = run_with(guide, {})
        values = latent_values(guide_sites)
        model_sites = run_with(model, values)
        _check_sites_match(model_sites, guide_sites)
        in_guide, in_model = _footprint(guide, values), _footprint(model, values)
        offered = [
            argument
            for site in model_sites.values()
            if isinstance(site["fn"], Integrable)
            for argument in site["fn"].integrated_arguments()
        ]
        integrable, independent = set(), set()
        for name, site in guide_sites.items():
            if not is_latent(site) or is_point(site):
                continue
            guide_users, model_users = set(), set()
            for other in _other_values(site):
                changed = {**values, name: other}
                guide_users |= _moved(in_guide, _footprint(guide, changed)) - {name}
                if not site["fn"].has_rsample or any(site["value"] is argument for argument in offered):
                    model_users |= _moved(in_model, _footprint(model, changed)) - {name}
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


def _footprint(program: Program, values: Mapping[str, torch.Tensor]) -> dict[str, list[torch.Tensor]]:
    """For each site, everything that the ELBO takes from it as drawn."""
    with seeded(0):  # dropout in an encoder must not look like dependence
        sites = run_with(program, values)
    footprint = {}
    for name, site in sites.items():
        distribution = site["fn"]
        if isinstance(distribution, Integrable):
            arguments = distribution.integrated_arguments()
            derived = [argument for argument in arguments if all(argument is not v for v in values.values())]
            footprint[name] = [*derived, *distribution.sampled_arguments(), site["value"]]
        else:
            footprint[name] = [log_density(site)]
    return footprint


def _moved(before: Mapping[str, list[torch.Tensor]], after: Mapping[str, list[torch.Tensor]]) -> set[str]:
    return set(before.keys() ^ after.keys()) | {
        name
        for name in before.keys() & after.keys()
        if len(before[name]) != len(after[name]) or not all(map(_same, before[name], after[name]))
    }


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second or first.layout != torch.strided:  # sparse tensors are data
        return True
    # Sums on a GPU vary in their last bits.
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-10, atol=0, equal_nan=True)
