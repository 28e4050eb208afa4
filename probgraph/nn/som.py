"""The self-organising map that the GTM aggregator was designed to replace (Pasa, Navarin and Sperduti)."""

import torch
from torch import Tensor

from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_start import pca_start
from probgraph.inference.gtm_updates import MapUpdates

_EPOCHS = 30
_FINAL_RADIUS = 1.0
_CHUNK_ROWS = 2048
_NEW_SHARE = 0.1


class SelfOrganizingMap(torch.nn.Module):
    centers: Tensor
    squared_steps: Tensor
    running: Tensor

    def __init__(self, in_channels: int, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.grid, self.radius = grid, max(grid) / 2
        cells = torch.cartesian_prod(*(torch.arange(float(size)) for size in grid)).reshape(-1, len(grid))
        self.register_buffer("centers", torch.zeros(len(cells), in_channels))
        self.register_buffer("squared_steps", (cells[:, None] - cells).square().sum(-1), persistent=False)
        self.register_buffer("running", torch.zeros(len(cells), in_channels + 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """exp(-(d_k - d_min)) times a Gaussian of the lattice distance from k to the winner."""
        squares = self._scores(x) + x.square().sum(1, keepdim=True)
        distances = squares.clamp(min=1e-6).sqrt()
        nearest, winners = distances.min(dim=1, keepdim=True)
        return (nearest - distances).exp() * self._neighborhood(self.radius)[winners[:, 0]]

    def fit(self, x: Tensor) -> list[float]:
        """Kohonen's batch rule from a PCA start, with a shrinking radius. Returns each epoch's squared error."""
        plane = MapUpdates(self.grid, (4, 4), basis_width=2.0, estimate="point", device=x.device)
        self.centers.copy_(plane.centers(pca_start(plane, RowSource(x))))
        errors, squares = [], x.square().sum()
        for epoch in range(_EPOCHS):
            nearest = [self._scores(chunk).min(dim=1) for chunk in x.split(_CHUNK_ROWS)]
            scores, winners = map(torch.cat, zip(*nearest, strict=True))
            errors.append(float(squares + scores.sum()) / len(x))
            radius = self.radius * (_FINAL_RADIUS / self.radius) ** (epoch / (_EPOCHS - 1))
            self._move(self._totals(x, winners), radius)
        self.running.zero_()
        return errors

    def partial_fit(self, x: Tensor) -> None:
        """One step of the batch rule on running totals, at the final radius."""
        self.running.lerp_(self._totals(x, self._scores(x).argmin(dim=1)), _NEW_SHARE)
        self._move(self.running, _FINAL_RADIUS)

    def _totals(self, x: Tensor, winners: Tensor) -> Tensor:
        """The sum of each cell's rows, and then their number."""
        return torch.zeros_like(self.running).index_add_(
            0, winners, torch.nn.functional.pad(x, (0, 1), value=1)
        )

    def _move(self, totals: Tensor, radius: float) -> None:
        pulled = self._neighborhood(radius) @ totals
        self.centers.copy_(pulled[:, :-1] / pulled[:, -1:])

    def _scores(self, x: Tensor) -> Tensor:
        """Squared distances to the centres, less ‖x‖²."""
        return torch.addmm(self.centers.square().sum(1), x, self.centers.T, alpha=-2)

    def _neighborhood(self, radius: float) -> Tensor:
        return (self.squared_steps / (-2 * radius**2)).clamp(min=-40).exp()
