"""Parameters that live in their module, and that Pyro's optimisers can still find."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import am_i_wrapped, effectful
from torch import nn


@effectful(type="param")
def _announce(parameter: nn.Parameter) -> torch.Tensor:
    view = parameter.view_as(parameter)
    view.unconstrained = lambda: parameter  # type: ignore[attr-defined]  # where pyro.infer.SVI looks
    return view


class LocalModule(nn.Module):
    """Base of models and guides: `pyro.infer.SVI` trains their parameters, and the global store stays empty."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if am_i_wrapped():
            for name, parameter in self.named_parameters():
                if parameter.requires_grad:
                    _announce(parameter, name=f"{type(self).__name__}.{name}")
        return result


class NormalFactor(nn.Module):
    """A guide's factor for one added site: a diagonal Gaussian, or a log-normal if ``positive``.

    Keep it as an attribute of the guide, and call it in ``forward``. ``loc`` and ``scale`` are the
    Gaussian's starting values.
    """

    def __init__(
        self,
        site: str,
        shape: tuple[int, ...] = (),
        *,
        loc: float | torch.Tensor = 0.0,
        scale: float = 0.1,
        positive: bool = False,
    ) -> None:
        super().__init__()
        self.site = site
        self.positive = positive
        self.loc = nn.Parameter(torch.as_tensor(loc, dtype=torch.float64).expand(shape).clone())
        self.log_scale = nn.Parameter(torch.full(shape, scale, dtype=torch.float64).log())

    def forward(self) -> torch.Tensor:
        family = dist.LogNormal if self.positive else dist.Normal
        return pyro.sample(self.site, family(self.loc, self.log_scale.exp()).to_event(self.loc.dim()))
