from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from probgraph.models.osbm_simulation import planted_graph, planted_weights
from probgraph.plots.communities import (
    _cluster_colours,
    plot_adjacency,
    plot_network,
    plot_overlaps,
    plot_weights,
)


def planted(n_nodes, n_clusters):
    weights = planted_weights("assortative", n_clusters, 3.0, -np.log(n_nodes))
    graph, truth = planted_graph(n_nodes, [0.6 / n_clusters] * n_clusters, weights, random_state=0)
    return SimpleNamespace(data_=graph, nodes_=list(graph.nodes), memberships_=truth, weights_=weights)


def test_a_small_graph_shows_every_edge_membership_and_weight():
    fit = planted(40, 2)
    adjacency, network, overlaps, weights = Figure().subplots(1, 4)
    assert plot_adjacency(fit, ax=adjacency).images[0].get_array().sum() == fit.data_.edges.shape[1]
    slices = plot_network(fit, ax=network).collections[1].get_paths()
    assert len(slices) == fit.memberships_.sum(1).clip(1).sum()
    sizes = sorted(int(label.get_text()) for label in plot_overlaps(fit, ax=overlaps).texts)
    assert sizes == sorted(Counter(tuple(row) for row in fit.memberships_ if row.any()).values())
    assert [label.get_text() for label in plot_weights(fit, ax=weights).texts] == ["3.0", "3.0", "-3.7"]


def test_a_large_graph_is_summarised():
    fit = planted(20_000, 30)
    adjacency, network, overlaps = Figure().subplots(1, 3)
    density = plot_adjacency(fit, ax=adjacency).images[0].get_array()
    assert density.sum() / density.size == pytest.approx(fit.data_.edges.shape[1] / 20_000**2)
    assert "of 20,000 nodes" in plot_network(fit, ax=network).get_title()
    assert len(plot_overlaps(fit, ax=overlaps).get_yticks()) == 25
    assert len(np.unique(_cluster_colours(64), axis=0)) == 64
