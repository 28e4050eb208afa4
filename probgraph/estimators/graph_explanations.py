"""Why a graph classifier decided as it did."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd

from probgraph.errors import InputError
from probgraph.files.records import GraphRecord, as_records
from probgraph.nn.attribution import nearest_nodes
from probgraph.nn.batching import Graphs
from probgraph.nn.training import Trained

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TYPICAL_NODES = 3


@dataclass(frozen=True, eq=False)
class Explanation:
    """What `GraphClassifier.explain` returns. Scores are in log odds of ``label``: positive ones speak for it."""

    label: Any
    probability: float
    baseline: float
    """The log odds for an average training graph. With the nodes' scores, it adds up to those for this one."""
    nodes: list[Any] = field(repr=False)
    """The graph's own node ids, in the order of ``node_scores``."""
    node_scores: np.ndarray = field(repr=False)
    region_scores: np.ndarray | None = field(repr=False)
    """(layers, *grid): the nodes' scores, shared out over each map by where they lie. None without maps."""
    node_regions: np.ndarray | None = field(repr=False)
    """(layers, nodes): each node's strongest region, numbered as in ``region_scores[layer].ravel()``."""
    node_enrichment: np.ndarray | None = field(repr=False)
    """How much more the class's training graphs use each node's regions than the others' do, as a log ratio."""
    _graph: GraphRecord = field(repr=False)
    _typical: dict[str, Any] | None = field(repr=False)

    def to_frame(self) -> pd.DataFrame:
        """One row a node, the highest score first, with its region on each map."""
        table = pd.DataFrame({"node": pd.Series(self.nodes, dtype=object), "score": self.node_scores})
        if self.node_enrichment is not None:
            table["enrichment"] = self.node_enrichment
        for layer, regions in enumerate(() if self.node_regions is None else self.node_regions, 1):
            table[f"region{layer}"] = regions
        return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)

    def regions(self, top: int | None = 3) -> pd.DataFrame:
        """Each layer's ``top`` regions by score (None for all), with a row for each training node typical of one.

        ``index`` is the position of that node's graph in the list given to `fit`, ``graph`` that graph's id if it
        came from files, and ``node`` the node's id.
        """
        if self.region_scores is None or self._typical is None:
            raise InputError("This model has no maps, and so no regions; 'gtm' and 'som' have.")
        if top is not None and top < 1:
            raise InputError(f"top must be at least 1, or None; got {top!r}.")
        scores = self.region_scores.reshape(len(self.region_scores), -1)
        table = pd.DataFrame(
            {name: self._typical[name] for name in ("layer", "region", "index", "graph", "node", "distance")}
        )
        table.insert(2, "score", scores[table["layer"] - 1, table["region"]])
        table = table.sort_values(
            ["layer", "score", "region", "distance"], ascending=[True, False, True, True]
        )
        per_region = len(table) // scores.size
        return table.groupby("layer").head((top or scores.size) * per_region).reset_index(drop=True)

    def plot(self, training_graphs: Iterable[Any] | None = None, *, attribute: Any = None) -> "Figure":
        """Draw the scores on the graph and on the maps.

        Given the graphs that `fit` was given, it also draws the nodes typical of each map's top region.
        Nodes show their ids, or their values of ``attribute``.
        """
        from probgraph.plots.explanations import plot_explanation

        examples = []
        if training_graphs is not None and self._typical is not None:
            records = as_records(training_graphs)
            for number, digest in zip(self._typical["index"], self._typical["digest"], strict=True):
                if number >= len(records) or _digest(records[number]) != digest:
                    raise InputError("Give the graphs that fit was given, in the same order.")
            for layer, rows in self.regions(top=1).groupby("layer"):
                chosen = rows[["index", "graph", "node"]].to_numpy()
                examples.append(
                    [(*_surroundings(records[at], node, layer, attribute), name) for at, name, node in chosen]
                )
        return plot_explanation(self, self._graph.to_networkx(attribute), examples)


def typical_nodes(
    network: Trained, graphs: Sequence[Graphs], records: Sequence[GraphRecord], numbers: np.ndarray
) -> dict[str, Any]:
    """For each region, the training nodes nearest to its centre. ``numbers`` are the graphs' own."""
    owners, positions, distances = (x.cpu().numpy() for x in nearest_nodes(network, graphs, _TYPICAL_NODES))
    (_, layers, regions), index = np.indices(owners.shape), numbers[owners.ravel()]
    own = [records[owner] for owner in owners.flat]
    return {
        "layer": layers.ravel() + 1,
        "region": regions.ravel(),
        "index": index,
        "graph": np.array([record.name for record in own], object) if own[0].name else index,
        "node": np.fromiter((_savable(g.ids[at]) for g, at in zip(own, positions.flat, strict=True)), object),
        "distance": distances.ravel(),
        "digest": np.array([_digest(record) for record in own]),
    }


def _digest(record: GraphRecord) -> int:
    return zlib.crc32(record.arcs.astype("<i8").tobytes(), record.n_nodes)


def _savable(node: Any) -> Any:
    if isinstance(node, tuple):
        return tuple(map(_savable, node))
    return int(node) if isinstance(node, Integral) else node if isinstance(node, float) else str(node)


def _surroundings(record: GraphRecord, node: Any, radius: int, attribute: Any) -> tuple[nx.Graph, Any]:
    """All that a layer sees of a node, and the node."""
    graph = record.to_networkx(attribute)
    if not (found := [own for own in graph if _savable(own) == node]):
        raise InputError(f"Give the graphs that fit was given: one of these lacks the node {node!r}.")
    heard = nx.ego_graph(nx.reverse_view(graph) if graph.is_directed() else graph, found[0], radius)
    return graph.subgraph(heard), found[0]
