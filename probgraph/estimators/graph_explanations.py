"""Why a graph classifier decided as it did."""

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


@dataclass(frozen=True)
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
    _graph: GraphRecord = field(repr=False)
    _typical: dict[str, Any] | None = field(repr=False)

    def to_frame(self) -> pd.DataFrame:
        """One row a node, the highest score first, with its region on each map."""
        table = pd.DataFrame({"node": pd.Series(self.nodes, dtype=object), "score": self.node_scores})
        for layer, regions in enumerate(() if self.node_regions is None else self.node_regions, 1):
            table[f"region{layer}"] = regions
        return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)

    def regions(self, top: int | None = 3) -> pd.DataFrame:
        """Each layer's ``top`` regions by score (None for all), with a row for each training node typical of one.

        ``graph`` is that node's graph, by its position in the list given to `fit`; ``node`` is its id there.
        """
        if self.region_scores is None or self._typical is None:
            raise InputError("This model has no maps, and so no regions; 'gtm' and 'som' have.")
        scores = self.region_scores.reshape(len(self.region_scores), -1)
        graphs, ids = self._typical["graphs"], self._typical["ids"].reshape(self._typical["graphs"].shape)
        return pd.DataFrame(
            {
                "layer": layer + 1,
                "region": region,
                "score": scores[layer, region],
                "graph": graphs[rank, layer, region],
                "node": ids[rank, layer, region],
                "distance": self._typical["distances"][rank, layer, region],
            }
            for layer in range(len(scores))
            for region in (-scores[layer]).argsort(kind="stable")[:top]
            for rank in range(len(graphs))
        )

    def plot(self, training_graphs: Iterable[Any] | None = None, *, attribute: Any = None) -> "Figure":
        """Draw the scores on the graph and on the maps.

        Given the graphs that `fit` was given, it also draws the nodes typical of each map's top region.
        Nodes show their ids, or their values of ``attribute``.
        """
        from probgraph.plots.explanations import plot_explanation

        examples = []
        if training_graphs is not None and self._typical is not None:
            records = as_records(training_graphs)
            for layer, rows in self.regions(top=1).groupby("layer"):
                examples.append(
                    [
                        _surroundings(records, row.graph, row.node, layer, attribute)
                        for row in rows.itertuples()
                    ]
                )
        return plot_explanation(self, self._graph.to_networkx(attribute), examples)


def typical_nodes(
    network: Trained, graphs: Sequence[Graphs], records: Sequence[GraphRecord], numbers: np.ndarray
) -> dict[str, Any]:
    """For each region, the training nodes nearest to its centre. ``numbers`` are the graphs' own."""
    owners, positions, distances = (x.cpu().numpy() for x in nearest_nodes(network, graphs, _TYPICAL_NODES))
    ids = (records[owner].ids[position] for owner, position in zip(owners.flat, positions.flat, strict=True))
    return {"graphs": numbers[owners], "ids": np.fromiter(map(_savable, ids), object), "distances": distances}


def _savable(node: Any) -> Any:
    if isinstance(node, tuple):
        return tuple(map(_savable, node))
    return int(node) if isinstance(node, Integral) else node if isinstance(node, float) else str(node)


def _surroundings(
    records: list[GraphRecord], number: int, node: Any, radius: int, attribute: Any
) -> tuple[Any, Any, int]:
    """All that a layer sees of a node, the node, and its graph's number."""
    found = [own for own in records[number].ids if _savable(own) == node] if number < len(records) else []
    if not found:
        raise InputError("Give the graphs that fit was given, in the same order.")
    return nx.ego_graph(records[number].to_networkx(attribute), found[0], radius), found[0], number
