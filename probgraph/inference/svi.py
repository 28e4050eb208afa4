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
from probgraph.models.osbm import OSBMGuide
from probgraph.progress import progress_bar

_WINDOW = 25
_RATE_CUTS = 3
_NATURAL_STEP = 0.2
_SUREST_LOGIT = 25.0  # beyond this, the gradient of a probability is lost to rounding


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
    _move_memberships(guide, 0.0)
    with poutine.trace(param_only=True) as capture:
        loss = elbo.differentiable_loss(model, guide, data)
    parameters = _parameters(capture.trace, model, guide)
    optimizer = torch.optim.Adam(parameters, lr=learning_rate, betas=(0.9, 0.99))
    history: list[float] = []
    cuts, last_cut = 0, 0
    with progress_bar("SVI", max_iter, progress) as advance:
        for step in range(1, max_iter + 1):
            optimizer.zero_grad()
            loss.backward()
            _move_memberships(guide, _NATURAL_STEP / 2**cuts)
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


@torch.no_grad()
def _move_memberships(guide: Program, step_size: float) -> None:
    """A natural-gradient step, in place of Adam's, for free memberships.

    The plain gradient of a sure node vanishes, so it would keep the pattern that it started with, however wrong an
    extension makes that. A natural step of size 1 is the node's closed-form update.
    """
    logits = guide.membership_logits if isinstance(guide, OSBMGuide) else None
    if logits is None or not logits.requires_grad or not logits.numel():
        return
    by_pattern = guide.patterns is not None  # type: ignore[attr-defined]
    if step_size and logits.grad is not None:
        fisher = logits.softmax(-1) if by_pattern else logits.sigmoid() * (-logits).sigmoid()
        logits.sub_(step_size * logits.grad / fisher)
    logits.grad = None
    if by_pattern:
        logits.sub_(logits.amax(-1, keepdim=True))
    logits.clamp_(-_SUREST_LOGIT, _SUREST_LOGIT)


def _parameters(trace: poutine.Trace, *programs: Program) -> list[torch.Tensor]:
    found = [site["value"].unconstrained() for site in trace.nodes.values()]  # type: ignore[union-attr]
    found += [p for program in programs if isinstance(program, torch.nn.Module) for p in program.parameters()]
    return [parameter for parameter in dict.fromkeys(found) if parameter.requires_grad]


def _is_plateau(history: list[float], tol: float) -> bool:
    recent, earlier = history[-_WINDOW:], history[-2 * _WINDOW : -_WINDOW]
    # Differences of neighbours measure the noise without the trend.
    noise = stdev(after - before for before, after in pairwise(recent)) / _WINDOW**0.5
    return fmean(recent) - fmean(earlier) < max(tol * abs(fmean(recent)), noise / 2)
