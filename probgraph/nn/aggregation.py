"""Pooling through a generative topographic map (Frazzetto, Pasa, Navarin and Sperduti)."""

import math
from dataclasses import fields
from enum import IntEnum
from numbers import Integral
from typing import Self

import torch
from torch import Tensor
from torch_geometric.nn.aggr import Aggregation

from probgraph.errors import InputError, check_choice
from probgraph.inference.gtm_em import IncrementalEM, fit_incremental
from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_start import pca_start, random_start
from probgraph.inference.gtm_statistics import Statistics
from probgraph.inference.gtm_updates import MapState, MapUpdates
from probgraph.models import gtm_maths
from probgraph.models.gtm_weights import Regularization

# The running statistics count at most this many batches, so that the map follows a moving input.
_REMEMBERED_BATCHES = 100
_RUNNING_SCALARS = ("squares", "log_sums", "rows", "cells")


class _Status(IntEnum):
    CLEARED = 0
    FOLLOWING = 1
    FIXED = 2


class GTMAggregation(Aggregation):
    r"""Pool the rows of each group by where they fall on a GTM's lattice.

    .. math:: \mathrm{out}_{gk} = \mathop{\mathrm{reduce}}_{i \in g}\; p(k \mid x_i), \qquad
              p(k \mid x) \propto \exp(-\tfrac{\beta}{2} \lVert x - c_k \rVert^2)

    The output is differentiable in ``x``. The map is not trained by gradients: either `fit` sets it and it
    stays fixed, or it takes a step of EM on each batch that it sees in training mode. It lives in the
    ``state_dict``, and `reset_parameters` clears it.

    Args:
        in_channels: The width of ``x``.
        grid: The lattice's shape; K is its product.
        reduce: ``"mean"``, ``"sum"`` or ``"max"``.
        out_channels: Project the K outputs to this width. As a layer's ``aggr=`` or inside
            ``MultiAggregation``, give ``in_channels``: PyG assumes that an aggregation keeps the width.
        basis, basis_width, regularization, estimate: As for `probgraph.GTM`.
        normalize: Centre the rows and divide them by one scale, both taken from the first rows seen.
        temperature: Divides β in the output, and not in EM. Above 1, a row spreads over more of the lattice,
            and more gradient passes; ``in_channels / 3`` suits a network that is trained through the map.
    """

    centers: Tensor
    precision: Tensor
    weights: Tensor
    origin: Tensor
    scale: Tensor
    running_counts: Tensor
    running_sums: Tensor
    running_scalars: Tensor

    def __init__(
        self,
        in_channels: int,
        grid: tuple[int, ...] = (15, 20),
        reduce: str = "mean",
        out_channels: int | None = None,
        *,
        basis: tuple[int, ...] = (12, 12),
        basis_width: float = 1.0,
        regularization: Regularization = 0.1,
        estimate: str = "point",
        normalize: bool = True,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        check_choice("reduce", reduce, ("mean", "sum", "max"))
        _check_counts(in_channels=in_channels, out_channels=1 if out_channels is None else out_channels)
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature must be a positive number; got {temperature!r}.")
        self.temperature = float(temperature)
        self._specification = grid, basis, basis_width, regularization, estimate
        self._updates = MapUpdates(*self._specification, device=torch.device("cpu"))
        n_nodes, n_bases = self._updates.basis_matrix.shape
        self.in_channels, self.out_channels = in_channels, out_channels or n_nodes
        self.grid, self.reduction, self.normalize = self._updates.grid, reduce, normalize
        self.projection = torch.nn.Linear(n_nodes, out_channels) if out_channels else None
        shapes = {
            "centers": (n_nodes, in_channels),
            "precision": (),
            "weights": (n_bases, in_channels),
            "origin": (in_channels,),
            "scale": (),
            "running_counts": (n_nodes,),
            "running_sums": (n_nodes, in_channels),
            "running_scalars": (len(_RUNNING_SCALARS),),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape))
        self._clear()

    def reset_parameters(self) -> None:
        """Forget the map. It refits from the next batches in training mode, and refuses to predict before."""
        self._clear()
        if self.projection is not None:
            self.projection.reset_parameters()

    def fit(
        self,
        x: Tensor,
        validation: Tensor | None = None,
        *,
        start: str = "pca",
        max_epochs: int = 100,
        patience: int = 3,
        tol: float = 1e-3,
        generator: torch.Generator | None = None,
    ) -> Self:
        """Fit the map to the rows of ``x`` by incremental EM, and fix it.

        It stops after ``patience`` epochs in which the log likelihood of ``validation`` (or else of ``x``)
        has not gained ``tol`` nats a row. ``history_`` holds that score. ``generator``, on the CPU, draws the
        batches and the ``"random"`` start; without one, the same rows always give the same map.
        """
        check_choice("start", start, ("pca", "random"))
        _check_counts(max_epochs=max_epochs, patience=patience)
        rows = self._checked_rows(x)
        held_out = None if validation is None else self._checked_rows(validation)
        generator = generator or torch.Generator().manual_seed(0)
        self._clear()
        self._choose_units(rows)
        updates, source = self._updates_on(rows.device), _distinct(self._in_units(rows))
        fitted = fit_incremental(
            updates,
            source,
            pca_start(updates, source)
            if start == "pca"
            else random_start(updates, self.in_channels, generator),
            validation=None if held_out is None else _distinct(self._in_units(held_out)),
            max_epochs=max_epochs,
            patience=patience,
            tol=tol,
            generator=generator,
        )
        self._keep(fitted.state, updates.statistics(fitted.state, source), _Status.FIXED)
        self.history_ = [score - self.in_channels * float(self.scale.log()) for score in fitted.history]
        return self

    def responsibilities(self, x: Tensor) -> Tensor:
        """p(k | x) for each row, of shape (..., K). Reshaped to ``grid``, the K values are indexed [x, y]."""
        self._check_width(x)
        if self.training and self._status != _Status.FIXED and x.numel() > 0:
            self.partial_fit(x)
        elif not self.training:
            self._check_fitted()
        logits = gtm_maths.logits(self._in_units(x), self.centers, self.precision / self.temperature)
        return gtm_maths.responsibilities(logits)

    def log_likelihood(self, x: Tensor) -> Tensor:
        """log p(x) for each row, in the units of ``x``. It leaves the map as it is, and ignores the temperature."""
        self._check_width(x)
        self._check_fitted()
        density = gtm_maths.log_density(self._in_units(x), self.centers, self.precision)
        return density - self.in_channels * self.scale.log()

    def forward(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        if dim in (-1, x.dim() - 1):
            raise InputError(f"GTMAggregation needs the channels on the last axis, so dim cannot be {dim}.")
        if index is None:
            assert ptr is not None
            index = torch.repeat_interleave(ptr.diff(), output_size=x.shape[dim]).long()
        pooled = self.reduce(self.responsibilities(x), index, None, dim_size, dim, self.reduction)
        return pooled if self.projection is None else self.projection(pooled)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(int(self._status), device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._status = _Status(int(state))

    def __repr__(self) -> str:
        widths = f"{self.in_channels}, {self.out_channels}"
        return f"{type(self).__name__}({widths}, grid={self.grid}, reduce={self.reduction!r})"

    @torch.compiler.disable
    def partial_fit(self, x: Tensor) -> None:
        """One step of EM on running statistics, in either mode. A map that was fixed follows from here on."""
        rows = self._checked_rows(x)
        updates, total = self._updates_on(rows.device), None
        starts = not self._has_map() or self._has_outgrown_units(rows)
        if starts:
            self._choose_units(rows)
        source = RowSource(self._in_units(rows))
        with torch.autocast(rows.device.type, enabled=False):
            if starts:
                state = pca_start(updates, source)
            else:
                precision = self.precision.double()
                state = MapState(self.weights.double(), precision, updates.regularization_at(precision))
            if not starts and self.running_counts.any():
                total = self._running_statistics()
                total *= (_REMEMBERED_BATCHES * len(rows) / total.rows).clamp(max=1)
            em = IncrementalEM(updates, state, total)
            em.step(source)
        assert em.total is not None
        self._keep(em.state, em.total, _Status.FOLLOWING)

    def _has_map(self) -> bool:
        # Weight averaging copies the buffers and not the status, so a map can arrive unannounced.
        return self._status != _Status.CLEARED or bool(self.precision > 0)

    def _has_outgrown_units(self, rows: Tensor) -> bool:
        """Whether recent rows have spread ten times more, or less, than those that set the units."""
        if not (self.normalize and self.running_counts.any()):
            return False
        total = self._running_statistics()
        variance = total.squares / total.cells - (total.sums.sum(0) / total.rows).square().mean()
        return not 0.01 < variance < 100 and bool((rows != rows[0]).any())

    def _running_statistics(self) -> Statistics:
        known = dict(zip(_RUNNING_SCALARS, self.running_scalars, strict=True))
        known.update(counts=self.running_counts, sums=self.running_sums, missing=self.scale.new_zeros(()))
        return Statistics(*(known[field.name].double() for field in fields(Statistics)))

    def _clear(self) -> None:
        for buffer in self.buffers(recurse=False):
            buffer.zero_()
        self.scale.fill_(1)
        self._status = _Status.CLEARED
        self.history_ = []

    def _keep(self, state: MapState, total: Statistics, status: _Status) -> None:
        self.centers.copy_(self._updates.centers(state))
        self.weights.copy_(state.weights)
        self.precision.copy_(state.precision)
        self.running_counts.copy_(total.counts)
        self.running_sums.copy_(total.sums)
        self.running_scalars.copy_(torch.stack([getattr(total, name) for name in _RUNNING_SCALARS]))
        self._status = status

    def _updates_on(self, device: torch.device) -> MapUpdates:
        if self._updates.nodes.device != device:
            self._updates = MapUpdates(*self._specification, device=device)
        return self._updates

    def _choose_units(self, rows: Tensor) -> None:
        if self.normalize:
            variance, mean = torch.var_mean(rows, dim=0, correction=0)
            self.origin.copy_(mean)
            self.scale.copy_(torch.where(variance.any(), variance.mean().sqrt(), 1))

    def _in_units(self, x: Tensor) -> Tensor:
        return (x - self.origin) / self.scale if self.normalize else x

    def _check_fitted(self) -> None:
        if not self._has_map():
            raise InputError(
                "This GTMAggregation has no map yet. Call fit(x), or run it on some batches in training mode."
            )

    def _check_width(self, x: Tensor) -> None:
        if x.shape[-1] != self.in_channels:
            raise InputError(f"x has {x.shape[-1]} channels, and this map was built for {self.in_channels}.")

    def _checked_rows(self, x: Tensor) -> Tensor:
        rows = torch.as_tensor(x, device=self.centers.device).detach().to(self.centers.dtype)
        self._check_width(rows)
        if rows.numel() == 0 or not rows.isfinite().all():
            raise InputError("A map is fitted to at least one row, with no NaN or infinite value.")
        return rows.reshape(-1, self.in_channels)


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not (isinstance(count, Integral) and count > 0):
            raise InputError(f"{name} must be a positive whole number; got {count!r}.")


def _distinct(rows: Tensor) -> RowSource:
    """Each distinct row once, with its count: most nodes of molecules share their embedding with others."""
    irregular = torch.arange(1, rows.shape[1] + 1, dtype=torch.float64, device=rows.device).square().sin()
    keys = torch.cat([(chunk * irregular).sum(1) for chunk in rows.split(4096)])
    keys, order = keys.sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    return RowSource(rows[order[counts.cumsum(0) - 1]], counts)
