"""A fitted model's log joint density, as a function of one unconstrained vector."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import biject_to

from probgraph.inference.traces import Program, Site, is_latent, latent_values, log_density, run_with

Values = dict[str, Tensor]
_BATCH_CELLS = 1 << 20


class Joint:
    """The continuous latent sites are laid end to end, in the model's order. Memberships are passed apart."""

    def __init__(self, model: Program, guide: Program, data: Any) -> None:
        self.model, self.guide, self.data = model, guide, data
        with torch.no_grad():
            self.guide_sites = run_with(guide, {}, data)
            self.sites = self.run(latent_values(self.guide_sites))
        latent = {name: site for name, site in self.sites.items() if is_latent(site)}
        self.discrete = [
            name for name, site in latent.items() if not self.guide_sites[name]["fn"].has_rsample
        ]
        self.transforms = {
            name: biject_to(site["fn"].support) for name, site in latent.items() if name not in self.discrete
        }
        self.shapes = {
            name: to.inverse_shape(latent[name]["value"].shape) for name, to in self.transforms.items()
        }
        self.slices, self.size = {}, 0
        for name, shape in self.shapes.items():
            self.slices[name] = slice(self.size, self.size + torch.Size(shape).numel())
            self.size = self.slices[name].stop

    def run(self, values: Values) -> dict[str, Site]:
        return run_with(self.model, values, self.data)

    @torch.no_grad()
    def draw_from_guide(self) -> Values:
        values = latent_values(run_with(self.guide, {}, self.data))
        return {name: values[name] for name in (*self.transforms, *self.discrete)}

    def draw_memberships(self) -> Values:
        return {name: self.guide_sites[name]["fn"].sample() for name in self.discrete}

    def split(self, point: Any) -> dict[str, Any]:
        """Cut (..., size) into the sites' unconstrained shapes. Takes torch, NumPy and JAX arrays."""
        return {
            name: point[..., self.slices[name]].reshape((*point.shape[:-1], *shape))
            for name, shape in self.shapes.items()
        }

    def constrain(self, point: Tensor) -> Values:
        return {name: self.transforms[name](part) for name, part in self.split(point).items()}

    def unconstrain(self, values: Values) -> Tensor:
        return torch.cat([to.inv(values[name]).flatten().double() for name, to in self.transforms.items()])

    def log_joint(self, values: Values) -> Tensor:
        return torch.stack([log_density(site).double() for site in self.run(values).values()]).sum()

    def log_density(self, point: Tensor, memberships: Values) -> Tensor:
        """The log joint of the unconstrained point, Jacobians included."""
        values, parts = self.constrain(point), self.split(point)
        jacobian = sum(
            to.log_abs_det_jacobian(parts[n], values[n]).sum() for n, to in self.transforms.items()
        )
        return self.log_joint(values | memberships) + jacobian

    def log_densities(self, points: Tensor, memberships: Values) -> Tensor:
        """`log_density` of each row. Tracing costs more than the arithmetic, so rows share a trace if they can."""
        cells = max(site["value"].numel() for site in self.sites.values())
        if (batch := _BATCH_CELLS // cells) > 1:
            with suppress(RuntimeError):  # vmap refuses a model that branches on a value
                return torch.vmap(self.log_density, (0, None), chunk_size=batch)(points, memberships)
        return torch.stack([self.log_density(point, memberships) for point in points])

    def gradient(self, point: Tensor, memberships: Values) -> Tensor:
        with torch.enable_grad():
            point = point.detach().requires_grad_()
            return torch.autograd.grad(self.log_density(point, memberships), point)[0]
