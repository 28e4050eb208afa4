"""One plain form for the graphs of a collection, whichever library or file they came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np

from probgraph.errors import InputError

_NOT_NODE_FEATURES = ("y", "batch", "ptr", "num_nodes")


@dataclass(frozen=True)
class GraphRecord:
    n_nodes: int
    arcs: np.ndarray
    """(2, arcs): sources and targets, numbered from 0. An undirected edge is two arcs."""
    attributes: dict[Any, np.ndarray | None]
    """One row a node; None for an attribute that some nodes lack, or that is neither text nor numbers."""
    default_features: tuple[str, ...] | None = None
    """The attributes that are features by the source's convention, where it has one."""
    label: Any = None
    """A PyG graph's own ``y``."""
    names: Sequence[Any] | None = None
    """The nodes' ids, where they are not simply numbered from 0."""
    name: str | None = None
    """The graph's own id, in a collection that was read from files."""

    @property
    def is_directed(self) -> bool:
        """Whether some arc lacks its reverse."""
        return not np.array_equal(np.unique(self.arcs, axis=1), np.unique(self.arcs[::-1], axis=1))

    @property
    def ids(self) -> Sequence[Any]:
        return range(self.n_nodes) if self.names is None else self.names

    def to_networkx(self, attribute: Any = None) -> nx.Graph:
        """The nodes and edges, to draw. A node's ``text`` is its value of ``attribute``, if given."""
        graph, ids = nx.empty_graph(self.ids, nx.DiGraph if self.is_directed else nx.Graph), self.ids
        if attribute is not None:
            if (values := self.attributes.get(attribute)) is None:
                raise InputError(f"A graph lacks the attribute {attribute!r} on some or all of its nodes.")
            for node, row in zip(ids, values.tolist(), strict=True):
                graph.nodes[node]["text"] = " ".join(
                    f"{x:.3g}" if isinstance(x, float) else str(x) for x in row
                )
        graph.add_edges_from((ids[source], ids[target]) for source, target in self.arcs.T if source != target)
        return graph


def as_records(graphs: Iterable[Any]) -> list[GraphRecord]:
    if hasattr(graphs, "to_data_list"):
        graphs = graphs.to_data_list()
    if isinstance(graphs, nx.Graph | GraphRecord) or hasattr(graphs, "edge_stores"):
        raise InputError("Give a list of graphs; for one graph, [graph].")
    if isinstance(graphs, str) or not (isinstance(graphs, Iterable) or hasattr(graphs, "__getitem__")):
        raise InputError(f"Give a list of networkx graphs or PyG Data; got a {type(graphs).__name__}.")
    return [_as_record(graph, position) for position, graph in enumerate(graphs)]


def _as_record(graph: Any, position: int) -> GraphRecord:
    if isinstance(graph, GraphRecord):
        return graph
    if isinstance(graph, nx.Graph):
        return _from_networkx(graph)
    if hasattr(graph, "edge_stores") and not hasattr(graph, "node_types"):
        return _from_pyg(graph, position)
    raise InputError(f"Graph {position} is a {type(graph).__name__}; give networkx graphs or PyG Data.")


def _from_networkx(graph: nx.Graph) -> GraphRecord:
    number = {node: position for position, node in enumerate(graph)}
    pairs = [(number[source], number[target]) for source, targets in graph.adjacency() for target in targets]
    nodes = [values for _, values in graph.nodes(data=True)]
    names = dict.fromkeys(name for values in nodes for name in values)
    attributes = {name: _column([values.get(name) for values in nodes]) for name in names}
    return GraphRecord(
        len(graph), np.array(pairs, dtype=np.int64).reshape(-1, 2).T, attributes, names=list(graph)
    )


def _from_pyg(data: Any, position: int) -> GraphRecord:
    if "adj_t" in data or "adj" in data:
        raise InputError(f"Graph {position} holds a sparse adjacency matrix; give its edges as edge_index.")
    n_nodes = int(data.num_nodes or 0) if data.keys() else 0
    arcs = np.empty((2, 0)) if data.edge_index is None else data.edge_index.cpu().numpy()
    if arcs.size and (arcs.ndim != 2 or len(arcs) != 2 or arcs.min() < 0 or arcs.max() >= n_nodes):
        raise InputError(
            f"Graph {position}: edge_index must be (2, edges), with nodes from 0 to {n_nodes - 1}."
        )
    attributes = {
        name: _column(value.detach().to_dense().cpu() if hasattr(value, "detach") else value)
        for name, value in data.items()
        if name not in _NOT_NODE_FEATURES and not name.startswith("edge") and _length(value) == n_nodes
    }
    if data.x is not None and "x" not in attributes:
        raise InputError(f"Graph {position}: x must have a row for each of its {n_nodes} nodes.")
    label = data.y.tolist() if hasattr(data.y, "tolist") else data.y
    features = ("x",) if "x" in attributes else ()
    return GraphRecord(n_nodes, arcs.astype(np.int64).reshape(2, -1), attributes, features, label)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or getattr(value, "ndim", 0) > 0 else None


def _column(values: Any) -> np.ndarray | None:
    try:
        column = np.asarray(values)
    except ValueError:
        return None
    if column.dtype.kind not in "biufU":
        return None
    return column.reshape(len(column), int(np.prod(column.shape[1:])))
