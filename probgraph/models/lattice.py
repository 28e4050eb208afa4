"""The latent lattice of a GTM, and the radial basis functions over it."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from probgraph.errors import InputError

MAX_NODES = 40_000
MAX_BASES = 2_500

Shape = tuple[int, ...]


def check_lattice(grid: Sequence[int], basis: Sequence[int], basis_width: float) -> tuple[Shape, Shape]:
    """Return ``grid`` and ``basis`` as tuples of one length. A line takes the first entry of ``basis``."""
    grid, basis = _check_shape("grid", grid, MAX_NODES), _check_shape("basis", basis, MAX_BASES)
    if len(basis) < len(grid):
        raise InputError(f"basis needs an entry for each axis of grid={grid}; got {basis}.")
    if not (isinstance(basis_width, Real) and 0 < basis_width < math.inf):
        raise InputError(f"basis_width must be a positive number; got {basis_width!r}.")
    return grid, basis[: len(grid)]


def _check_shape(name: str, shape: Sequence[int], limit: int) -> Shape:
    sizes = tuple(shape) if hasattr(shape, "__iter__") else ()
    if len(sizes) not in (1, 2) or not all(isinstance(size, Integral) and size >= 2 for size in sizes):
        raise InputError(
            f"{name} must be one or two whole numbers of at least 2, such as (10, 10), or (10,) for a line; "
            f"got {shape!r}."
        )
    sizes = tuple(map(int, sizes))
    if math.prod(sizes) > limit:
        raise InputError(f"{name}={sizes} has {math.prod(sizes):,} points; the limit is {limit:,}.")
    return sizes


def lattice_points(grid: Shape) -> Tensor:
    """The (K, L) nodes of a regular lattice on [-1, 1]^L. Reshaped to ``grid``, they are indexed [x, y]."""
    return torch.cartesian_prod(*map(_axis, grid)).reshape(-1, len(grid))


def basis_matrix(points: Tensor, basis: Shape, width: float) -> Tensor:
    """Φ, of shape (n, M): Gaussians centred on a ``basis`` lattice, and a last column of ones.

    ``width`` is their standard deviation, in units of the spacing of their centres along each axis.
    """
    ones = points.new_ones(len(points), 1)
    product = ones
    for coordinate, size in zip(points.T, basis, strict=True):
        product = (product[:, :, None] * _axis_gaussians(coordinate, size, width)[:, None, :]).flatten(1)
    return torch.cat([product, ones], dim=1)


def axis_spans(grid: Shape, basis: Shape, width: float) -> list[Tensor]:
    """One orthonormal matrix an axis. Their Kronecker product spans every column of Φ on the lattice."""
    return [
        torch.linalg.qr(basis_matrix(lattice_points((nodes,)), (size,), width)).Q
        for nodes, size in zip(grid, basis, strict=True)
    ]


def _axis(size: int) -> Tensor:
    return torch.linspace(-1, 1, size, dtype=torch.float64, device="cpu")


def _axis_gaussians(coordinate: Tensor, size: int, width: float) -> Tensor:
    spacing = 2 / (size - 1)
    distance = (coordinate[:, None] - _axis(size).to(coordinate)) / (width * spacing)
    # The floor keeps products of these clear of denormal numbers, which are slow.
    return torch.exp((-0.5 * distance**2).clamp(min=-60))
