import numpy as np
import pytest
import torch

from probgraph import InputError
from probgraph.models.lattice import axis_spans, basis_matrix, check_lattice, lattice_points


def test_nodes_are_indexed_by_x_then_y():
    points = lattice_points((3, 2)).reshape(3, 2, 2)
    assert points[:, 0, 0].tolist() == [-1, 0, 1]
    assert points[0, :, 1].tolist() == [-1, 1]


def test_width_is_in_units_of_each_axis_spacing():
    points = np.random.default_rng(0).uniform(-1, 1, (7, 2))
    gaps = (points[:, None] - lattice_points((3, 5)).numpy()) / (1.5 * np.array([1, 0.5]))
    expected = np.column_stack([np.exp(-0.5 * (gaps**2).sum(-1)), np.ones(7)])
    np.testing.assert_allclose(basis_matrix(torch.tensor(points), (3, 5), 1.5), expected)


@pytest.mark.parametrize(
    ("grid", "basis", "width"), [((9, 7), (4, 3), 1), ((3, 8), (6, 2), 0.2), ((20, 20), (8, 8), 9)]
)
def test_axes_span_the_basis(grid, basis, width):
    span = torch.kron(*(axis.contiguous() for axis in axis_spans(grid, basis, width)))
    features = basis_matrix(lattice_points(grid), basis, width)
    np.testing.assert_allclose(span @ (span.T @ features), features, atol=1e-12)


@pytest.mark.parametrize(
    ("grid", "basis", "width", "message"),
    [
        (20, (4, 4), 1, "grid must be"),
        ((5, 1), (4, 4), 1, "at least 2"),
        ((5, 5, 5), (4, 4), 1, "one or two"),
        ((5, 5), (4.5, 4), 1, "basis must be"),
        ((5, 5), (4,), 1, "each axis"),
        ((10**6, 10**6), (4, 4), 1, "limit is 40,000"),
        ((5, 5), (60, 60), 1, "limit is 2,500"),
        ((5, 5), (4, 4), float("nan"), "positive"),
    ],
)
def test_bad_lattices_are_refused(grid, basis, width, message):
    with pytest.raises(InputError, match=message):
        check_lattice(grid, basis, width)
