import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch_geometric.data import Data

from probgraph import InputError
from probgraph.models.osbm_data import as_graph_data

ARCS = np.array([[1, 2, 0], [0, 0, 1], [0, 0, 0]])


@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        sparse.csr_array,
        sparse.coo_matrix,
        pd.DataFrame,
        torch.tensor,
        lambda matrix: torch.tensor(matrix).to_sparse(),
        lambda matrix: Data(edge_index=torch.tensor(matrix).nonzero().T, num_nodes=3),
    ],
)
def test_every_form_gives_one_graph_without_loops_or_weights(convert, directed):
    data = as_graph_data(convert(ARCS if directed else ARCS + ARCS.T))
    assert (list(data.nodes), data.directed, data.edges.tolist()) == ([0, 1, 2], directed, [[0, 1], [1, 2]])


def test_ids_stay_as_given_and_repeats_count_once():
    data = as_graph_data(nx.MultiGraph([("007", 7), (7, "007"), ("NA", (1, 2))]))
    assert data.nodes == ["007", 7, "NA", (1, 2)]
    assert data.edges.tolist() == [[0, 2], [1, 3]]


def test_an_unobserved_pair_is_no_edge_and_no_absence():
    by_pairs = as_graph_data(nx.path_graph(3), unobserved=[(1, 0)])
    by_nan = as_graph_data([[0, np.nan, 0], [np.nan, 0, 1], [0, 1, 0]])
    for data in (by_pairs, by_nan):
        assert (data.edges.tolist(), data.unobserved.tolist(), data.n_pairs) == ([[1], [2]], [[0], [1]], 2)


def test_a_table_of_features_is_aligned_by_its_index():
    data = as_graph_data(nx.Graph([("a", "b")]), features=pd.DataFrame({"x": [2, 1]}, index=["b", "a"]))
    assert data.features.tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (np.ones((5, 2)), {}, "must be square"),
        ("edges.tsv", {}, "read_graph"),
        (-ARCS, {}, "negative"),
        (ARCS, {"unobserved": [(0, 9)]}, "Node 9 is not in the graph"),
        (ARCS, {"unobserved": [0, 1]}, "list of"),
        (ARCS, {"features": np.ones((2, 2))}, "a row for each"),
        (ARCS, {"features": [1, 2, np.nan]}, "missing"),
        (sparse.coo_array((10**9, 10**9)), {}, "limit is 20,000,000"),
    ],
)
def test_bad_input_is_named(graph, options, message):
    with pytest.raises(InputError, match=message):
        as_graph_data(graph, **options)
