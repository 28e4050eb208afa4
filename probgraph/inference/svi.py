"""Gradient ascent on the ELBO, for any model and guide."""

from itertools import pairwise
from math import isfinite
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch
from pyro import poutine

from probgraph.errors import InputError
from probgraph.inference.elbo import JaakkolaJordanELBO
from probgraph.inference.traces import Program
from probgraph.progress import progress_bar

_WINDOW = 25
_RATE_CUTS = 3


class Ascent(NamedTuple):
    history: list[float]
    """The ELBO at each step; the last entry is that of the parameters returned."""
    converged: bool


def maximize_elbo(
    model: Program,
    guide: Program,
    data: Any,
    *,
    max_iter: int,
    tol: float,
    learning_rate: float = 0.05,
    progress: bool = False,
) -> Ascent:
    """Run Adam on the parameters of ``model`` and ``guide``, in place. The caller seeds torch.

    When the mean ELBO of 25 steps has gained less than ``tol`` of its size, or less than its own noise, the rate
    is cut to a third. The fourth such plateau is convergence. ``tol=0`` runs all steps, and cuts the rate at
    fixed points of the second half.
    """
    elbo = JaakkolaJordanELBO()
    with poutine.trace(param_only=True) as capture:
        loss = elbo.differentiable_loss(model, guide, data)
    optimizer = torch.optim.Adam(
        _parameters(capture.trace, model, guide), lr=learning_rate, betas=(0.9, 0.99)
    )
    history: list[float] = []
    cuts, last_cut = 0, 0
    with progress_bar("SVI", max_iter, progress) as advance:
        for step in range(1, max_iter + 1):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss = elbo.differentiable_loss(model, guide, data)
            history.append(-loss.item())
            advance()
            if not isfinite(history[-1]):
                raise InputError(
                    f"The ELBO became {history[-1]} at step {step}. Lower the learning rate, or rescale the data."
                )
            if tol == 0:
                cut = step in (max_iter // 2, max_iter * 3 // 4, max_iter * 9 // 10)
            else:
                cut = step % _WINDOW == 0 and step - last_cut >= 2 * _WINDOW and _is_plateau(history, tol)
            if cut and cuts == _RATE_CUTS:
                return Ascent(history, True)
            if cut:
                cuts, last_cut = cuts + 1, step
                optimizer.param_groups[0]["lr"] /= 3
    return Ascent(history, False)


def _parameters(trace: poutine.Trace, *programs: Program) -> list[torch.Tensor]:
    found = [site["value"].unconstrained() for site in trace.nodes.values()]  # type: ignore[union-attr]
    found += [p for program in programs if isinstance(program, torch.nn.Module) for p in program.parameters()]
    return [parameter for parameter in dict.fromkeys(found) if parameter.requires_grad]


def _is_plateau(history: list[float], tol: float) -> bool:
    recent, earlier = history[-_WINDOW:], history[-2 * _WINDOW : -_WINDOW]
    # Differences of neighbours measure the noise without the trend.
    noise = stdev(after - before for before, after in pairwise(recent)) / _WINDOW**0.5
    return fmean(recent) - fmean(earlier) < max(tol * abs(fmean(recent)), noise / 2)
