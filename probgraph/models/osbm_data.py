"""A simple graph in the form that the block model takes, and the conversions into it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from probgraph.errors import InputError

MAX_NODES = 20_000_000
DENSE_NODES = 2_000
"""Adjacency tensors are dense up to this many nodes, and sparse beyond."""


@dataclass(frozen=True, eq=False, repr=False)
class GraphData:
    """A graph without loops or repeats.

    ``edges`` (2, E) and ``unobserved`` (2, U) hold row numbers, sorted, and share no pair. An undirected graph
    lists each pair once, the lower row first.
    """

    nodes: Sequence[Hashable]
    edges: Tensor
    directed: bool
    unobserved: Tensor
    features: Tensor | None = None

    @classmethod
    def from_rows(
        cls, nodes: Sequence[Hashable], edges: Any, directed: bool, unobserved: Any = None
    ) -> "GraphData":
        """Build from (2, E) row numbers in any order. Drops loops, repeats and unobserved edges."""
        n = len(nodes)
        _check_size(n)
        present = _pair_codes(edges, n, directed)
        hidden = _pair_codes([[], []] if unobserved is None else unobserved, n, directed)
        present = present[~torch.isin(present, hidden)] if len(hidden) else present
        return cls(nodes, _pairs(present, n), directed, _pairs(hidden, n))

    def __repr__(self) -> str:
        return f"GraphData(n={self.n}, edges={self.edges.shape[1]}, directed={self.directed})"

    @property
    def n(self) -> int:
        return len(self.nodes)

    @property
    def device(self) -> torch.device:
        return self.edges.device

    @property
    def n_pairs(self) -> int:
        """How many pairs are observed, as an edge or as its absence."""
        return self.n * (self.n - 1) // (1 if self.directed else 2) - self.unobserved.shape[1]

    @cached_property
    def skipped(self) -> Tensor:
        """The ordered pairs (2, ·) that the likelihood leaves out: loops, and the unobserved."""
        hidden = self.unobserved if self.directed else both_ways(self.unobserved)
        return torch.cat([torch.arange(self.n, device=self.device).expand(2, -1), hidden], dim=1)

    @cached_property
    def adjacency(self) -> Tensor:
        """The value of the observed site."""
        return adjacency_tensor(self.edges, self.n, self.directed)

    def to(self, device: torch.device | str) -> "GraphData":
        edges = self.edges.to(device)
        if edges is self.edges:
            return self
        features = None if self.features is None else self.features.to(device)
        return replace(self, edges=edges, unobserved=self.unobserved.to(device), features=features)

    def to_scipy(self) -> sparse.csr_array:
        """The 0/1 adjacency matrix, symmetric for an undirected graph."""
        return pair_matrix(self.edges, self.n, self.directed)

    def to_networkx(self) -> nx.Graph:
        graph = nx.DiGraph() if self.directed else nx.Graph()
        graph.add_nodes_from(self.nodes)
        graph.add_edges_from(
            (self.nodes[i], self.nodes[j]) for i, j in zip(*self.edges.tolist(), strict=True)
        )
        return graph


def as_graph_data(graph: Any, unobserved: Iterable | None = None, features: Any = None) -> GraphData:
    """Convert a networkx graph, PyG ``Data``, or a matrix, which is directed unless symmetric.

    Edge weights are ignored. NaN in a matrix marks an unobserved pair, as do the pairs of node ids in
    ``unobserved``. ``features`` has a row for each node; PyG's ``x`` is the default.
    """
    if isinstance(graph, GraphData):
        data = graph
    elif isinstance(graph, nx.Graph):
        nodes = list(graph)
        data = GraphData.from_rows(nodes, rows_of_pairs(nodes, graph.edges()), graph.is_directed())
    elif getattr(graph, "edge_index", None) is not None:
        data = _from_arcs(range(graph.num_nodes), graph.edge_index.cpu(), [[], []])
        features = getattr(graph, "x", None) if features is None else features
    else:
        data = _from_matrix(graph)
    if unobserved is not None:
        hidden = torch.cat([data.unobserved.cpu(), rows_of_pairs(data.nodes, unobserved)], dim=1)
        masked = GraphData.from_rows(data.nodes, data.edges.cpu(), data.directed, hidden)
        data = replace(masked, features=data.features).to(data.device)
    if features is not None:
        data = replace(data, features=_feature_matrix(features, data.nodes).to(data.device))
    return data


def rows_of_pairs(nodes: Sequence[Hashable], pairs: Iterable) -> Tensor:
    """Row numbers (2, n) of pairs of node ids."""
    if isinstance(pairs, pd.DataFrame):
        pairs = pairs.itertuples(index=False)
    elif isinstance(pairs, np.ndarray | Tensor):
        pairs = pairs.tolist()
    row_of = {node: row for row, node in enumerate(nodes)}
    try:
        rows = np.fromiter(((row_of[i], row_of[j]) for i, j in pairs), dtype=np.dtype((np.int64, 2)))
    except KeyError as error:
        raise InputError(f"Node {error.args[0]!r} is not in the graph.") from None
    except (TypeError, ValueError):
        raise InputError("Give pairs as a list of (source, target) node ids, or an (n, 2) array.") from None
    return torch.from_numpy(rows).T


def both_ways(pairs: Tensor) -> Tensor:
    return torch.cat([pairs, pairs.flip(0)], dim=1)


def pair_matrix(pairs: Tensor, n: int, directed: bool) -> sparse.csr_array:
    rows = (pairs if directed else both_ways(pairs)).cpu().numpy().astype(np.int32)
    return sparse.csr_array((np.ones(rows.shape[1], dtype=np.float32), tuple(rows)), shape=(n, n))


def adjacency_tensor(edges: Tensor, n: int, directed: bool) -> Tensor:
    arcs = edges if directed else both_ways(edges)
    ones = torch.ones(arcs.shape[1], dtype=torch.float64, device=edges.device)
    matrix = torch.sparse_coo_tensor(arcs, ones, (n, n), check_invariants=False)
    return matrix.to_dense() if n <= DENSE_NODES else matrix.coalesce()


def _check_size(n: int) -> None:
    if n > MAX_NODES:
        raise InputError(f"The graph has {n:,} nodes, and the limit is {MAX_NODES:,}. Fit a part of it.")


def _pair_codes(pairs: Any, n: int, directed: bool) -> Tensor:
    source, target = rows = torch.as_tensor(pairs).long()
    if rows.numel() and not 0 <= rows.min() <= rows.max() < n:
        raise InputError(f"An edge names a node outside 0..{n - 1}.")
    if not directed:
        source, target = torch.minimum(source, target), torch.maximum(source, target)
    return torch.unique((source * n + target)[source != target])


def _pairs(codes: Tensor, n: int) -> Tensor:
    return torch.stack([codes // max(n, 1), codes % max(n, 1)])


def _from_arcs(nodes: Sequence[Hashable], arcs: Any, unobserved: Any) -> GraphData:
    data = GraphData.from_rows(nodes, arcs, True, unobserved)
    sets = (data.edges, data.unobserved)
    if all(2 * len(_pair_codes(pairs, data.n, False)) == pairs.shape[1] for pairs in sets):
        edges, hidden = (pairs[:, pairs[0] < pairs[1]] for pairs in sets)
        return GraphData(nodes, edges, False, hidden)
    return data


def _from_matrix(matrix: Any) -> GraphData:
    given, nodes = type(matrix).__name__, None
    if isinstance(matrix, pd.DataFrame) and matrix.shape[0] == matrix.shape[1]:
        nodes = list(matrix.index)
        if not matrix.index.is_unique:
            raise InputError("The adjacency table's index repeats a node id.")
        matrix = matrix[nodes] if set(nodes) == set(matrix.columns) else matrix
    elif isinstance(matrix, Tensor):
        matrix = matrix.detach().cpu()
        if matrix.layout != torch.strided:
            entries = matrix.to_sparse_coo().coalesce()
            values, rows = entries.values().numpy(), entries.indices().numpy()
            matrix = sparse.coo_array((values, tuple(rows)), shape=matrix.shape)
    try:
        matrix = sparse.coo_array(matrix if sparse.issparse(matrix) else np.asarray(matrix, dtype=float))
    except (TypeError, ValueError):
        raise InputError(
            f"A graph must be a networkx graph, PyG Data, or a square matrix of numbers; got {given}. "
            "probgraph.read_graph reads a file."
        ) from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise InputError(
            f"An adjacency matrix must be square; got shape {matrix.shape}. "
            "For a list of edges, pass networkx.Graph(edges)."
        )
    if (matrix.data < 0).any():
        raise InputError("The adjacency matrix has negative entries. Use 1 for an edge and 0 for none.")
    rows = np.stack(matrix.coords)
    ids = range(matrix.shape[0]) if nodes is None else nodes
    return _from_arcs(ids, rows[:, matrix.data > 0], rows[:, np.isnan(matrix.data)])


def _feature_matrix(features: Any, nodes: Sequence[Hashable]) -> Tensor:
    if isinstance(features, pd.DataFrame) and set(features.index) == set(nodes):
        features = features.loc[list(nodes)]
    if isinstance(features, Tensor):
        features = features.detach().to_dense().cpu().numpy()
    try:
        matrix = np.array(features.toarray() if sparse.issparse(features) else features, dtype=float)
    except (TypeError, ValueError):
        raise InputError("features must be numbers. Encode categories as 0/1 columns.") from None
    if matrix.ndim not in (1, 2) or len(matrix) != len(nodes):
        raise InputError(f"features needs a row for each of the {len(nodes):,} nodes; got {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise InputError("features has missing or infinite values. Fill them in first.")
    return torch.from_numpy(matrix.reshape(len(nodes), -1))
