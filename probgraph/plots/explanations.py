"""The picture of one prediction: scores on the graph and on the maps, and nodes typical of the top regions."""

from collections.abc import Sequence
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from probgraph.plots.canvas import short_label

_MOST_NODES = 400
_MOST_NAMES = 60
_RINGS = "tab:green", "tab:purple", "black"
_COLORS = "RdBu_r"

Example = tuple[nx.Graph, Any, Any]


def plot_explanation(explanation: Any, graph: nx.Graph, examples: Sequence[Sequence[Example]]) -> Figure:
    """``examples`` has, for each layer or for none, typical nodes as (surroundings, node, graph's id)."""
    import matplotlib.pyplot as plt

    maps = () if explanation.region_scores is None else explanation.region_scores
    widths = [7, *[2.9] * bool(len(maps)), *[1.7] * max(map(len, examples), default=0)]
    figure = plt.figure(figsize=(sum(widths), 7), layout="constrained")
    cells = figure.add_gridspec(max(len(maps), 1), len(widths), width_ratios=widths)
    _draw_scores(figure.add_subplot(cells[:, 0]), explanation, graph)
    for layer, scores in enumerate(maps):
        _draw_map(figure.add_subplot(cells[layer, 1]), scores, layer)
    for layer, row in enumerate(examples):
        for column, example in enumerate(row, 2):
            _draw_example(figure.add_subplot(cells[layer, column]), example, _RINGS[layer])
    figure.suptitle(
        f"Class {short_label(explanation.label)}, with probability {explanation.probability:.2f}: "
        "red speaks for it, blue against"
    )
    return figure


def _draw_scores(ax: Axes, explanation: Any, graph: nx.Graph) -> None:
    shown = np.sort(np.argsort(-np.abs(explanation.node_scores), kind="stable")[:_MOST_NODES])
    nodes, scores = [explanation.nodes[row] for row in shown], explanation.node_scores[shown]
    places, area = _draw_edges(ax, graph, nodes), min(300, 12_000 / len(nodes))
    dots = ax.scatter(
        places[:, 0],
        places[:, 1],
        area,
        scores,
        cmap=_COLORS,
        norm=CenteredNorm(),
        edgecolors="0.5",
        linewidths=0.5,
    )
    ax.figure.colorbar(
        dots, ax=ax, location="bottom", shrink=0.6, aspect=30, label="a node's part in the log odds"
    )
    for layer, regions in enumerate(() if explanation.node_regions is None else explanation.node_regions):
        inside = places[regions[shown] == explanation.region_scores[layer].argmax()]
        ax.scatter(
            inside[:, 0],
            inside[:, 1],
            area * (1.3 + 0.3 * layer) ** 2,
            facecolors="none",
            edgecolors=_RINGS[layer],
            linewidths=area / 300,
        )
    for node, place, score in zip(nodes, places, scores, strict=True) if len(nodes) <= _MOST_NAMES else ():
        name = short_label(graph.nodes[node].get("text", node), 12)
        color = "white" if len(name) <= 3 and abs(score) > 0.6 * np.abs(scores).max() else "black"
        ax.annotate(
            name,
            place,
            (0, 0 if len(name) <= 3 else 13),
            textcoords="offset points",
            color=color,
            size=7,
            ha="center",
            va="center",
        )
    remarks = [f"The {len(nodes)} strongest of {len(graph):,} nodes."] * (len(nodes) < len(graph))
    remarks += ["A ring marks the nodes in a map's top region."] * (explanation.node_regions is not None)
    ax.set_title(" ".join(remarks), fontsize=9)


def _draw_map(ax: Axes, scores: np.ndarray, layer: int) -> None:
    plane = scores.reshape(len(scores), -1)
    image = ax.imshow(plane.T, origin="lower", cmap=_COLORS, norm=CenteredNorm(), aspect="auto")
    ax.figure.colorbar(image, ax=ax)
    top = np.unravel_index(plane.argmax(), plane.shape)
    ax.scatter(top[0], top[1], 320, facecolors="none", edgecolors=_RINGS[layer], linewidths=2, clip_on=False)
    ax.set(xticks=[], yticks=[])
    ax.set_title(f"Map {layer + 1}: top region {plane.argmax()}", fontsize=9, color=_RINGS[layer])


def _draw_example(ax: Axes, example: Example, color: str) -> None:
    graph, center, name = example
    nodes = list(nx.bfs_tree(graph.to_undirected(), center))[:_MOST_NAMES]
    places = _draw_edges(ax, graph, nodes)
    ax.scatter(
        places[:, 0], places[:, 1], [70] + [22] * (len(nodes) - 1), [color] + ["0.7"] * (len(nodes) - 1)
    )
    for node, place in zip(nodes, places, strict=True):
        ax.annotate(
            short_label(graph.nodes[node].get("text", ""), 8),
            place,
            (4, 3),
            textcoords="offset points",
            size=7,
        )
    ax.set_title(f"Typical: graph {short_label(name)},\nnode {short_label(center)}", fontsize=8)


def _draw_edges(ax: Axes, graph: nx.Graph, nodes: list[Any]) -> np.ndarray:
    """Returns the nodes' places."""
    matrix = nx.to_scipy_sparse_array(graph, nodes)
    part = nx.from_scipy_sparse_array(matrix)
    layout = nx.kamada_kawai_layout(part) if nx.is_connected(part) else nx.spring_layout(part, seed=0)
    places = np.array([layout[row] for row in range(len(nodes))])
    ax.add_collection(
        LineCollection([places[list(edge)] for edge in part.edges], colors="0.7", linewidths=0.8, zorder=0)
    )
    if graph.is_directed() and matrix.nnz <= _MOST_NODES:
        arrow = {"arrowstyle": "-|>", "color": "0.6", "linewidth": 0}
        for source, target in places[np.transpose(matrix.nonzero())]:
            ax.annotate("", source + 0.7 * (target - source), source, arrowprops=arrow, zorder=0)
    ax.margins(0.08)
    ax.set_axis_off()
    return places
