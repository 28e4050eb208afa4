"""Pictures of a fitted `OSBM`. Each takes the estimator and optional axes, and returns the axes."""

from typing import Any

import networkx as nx
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import LogNorm, to_rgba_array
from matplotlib.patches import Patch, Wedge
from matplotlib.ticker import MaxNLocator
from scipy import sparse
from scipy.spatial import KDTree

from probgraph.plots.canvas import axes_or_new, literal

__all__ = ["plot_adjacency", "plot_evidence", "plot_network", "plot_overlaps", "plot_weights"]

_NONE = "0.82"
_PIXELS = 400
_DRAWN_NODES, _DRAWN_EDGES, _NAMED_NODES = 400, 4_000, 12


def plot_adjacency(osbm: Any, *, ax: Axes | None = None) -> Axes:
    """The adjacency matrix ordered by pattern, beside the memberships. A large one shows densities."""
    ax = axes_or_new(ax, (7.4, 6.8))
    members, matrix = osbm.memberships_ > 0.5, osbm.data_.to_scipy()
    n, n_clusters = members.shape
    degrees = matrix.sum(0) + matrix.sum(1)
    order = np.lexsort((-degrees, *~members[:, np.argsort(members.sum(0), kind="stable")].T))
    side = n if n <= _PIXELS else _PIXELS // (1 if matrix.nnz > _PIXELS**2 else 2)
    cells = sparse.csr_array((np.ones(n), (np.arange(n) * side // n, order)), shape=(side, n))
    sizes = cells.sum(1)
    density = (cells @ matrix @ cells.T).toarray() / np.outer(sizes, sizes)
    shown: dict[str, Any] = {"extent": (0, n, n, 0), "interpolation": "nearest", "aspect": "auto"}
    if side == n:
        ax.imshow(density, cmap="Greys", vmin=0, vmax=1, **shown)
    else:
        scale = LogNorm(density[density > 0].min() / 2, density.max())
        image = ax.imshow(density, cmap="Greys", norm=scale, **shown)
        ax.figure.colorbar(image, ax=ax, label="share of pairs with an edge", shrink=0.7)
    ax.set(
        title=f"{n:,} nodes, ordered by their clusters", xlabel="target" if osbm.data_.directed else "node"
    )
    if n_clusters:
        colours = np.tile(_cluster_colours(n_clusters), (side, 1, 1))
        colours[..., 3] = (cells @ osbm.memberships_ / sizes[:, None]).clip(0, 1)
        width = min(0.03 * n_clusters, 0.3)
        strip = ax.inset_axes((-width - 0.01, 0, width, 1))
        strip.imshow(colours, **{**shown, "extent": (-0.5, n_clusters - 0.5, n, 0)})
        strip.set(xlabel="cluster", ylabel="source" if osbm.data_.directed else "node")
        strip.set_xticks(range(0, n_clusters, 1 if n_clusters <= 10 else -(-n_clusters // 5)))
        ax.set_yticks([])
    return ax


def plot_weights(osbm: Any, *, ax: Axes | None = None) -> Axes:
    """W̃ as a heatmap. The bias is written out, and kept off the colour scale, which it would swamp."""
    ax = axes_or_new(ax)
    weights = osbm.weights_.copy()
    side, bias = len(weights), weights[-1, -1]
    weights[-1, -1] = np.nan
    reach = np.nanmax(np.abs(weights), initial=1.0)
    image = ax.imshow(weights, cmap=colormaps["RdBu_r"].with_extremes(bad="0.7"), vmin=-reach, vmax=reach)
    ax.figure.colorbar(image, ax=ax, label="added to the log odds of an edge", shrink=0.8)
    if side <= 13:
        for (row, column), value in np.ndenumerate(osbm.weights_):
            colour = "white" if abs(weights[row, column]) > 0.6 * reach else "black"
            if value:
                ax.text(column, row, f"{value:z.1f}", ha="center", va="center", color=colour, size=9)
    step = -(-side // 17)
    ticks = [*range(0, side - step, step), side - 1]
    names = [*map(str, ticks[:-1]), "any"]
    ax.set_xticks(ticks, names)
    ax.set_yticks(ticks, names)
    ax.axhline(side - 1.5, color="black", linewidth=0.8)
    ax.axvline(side - 1.5, color="black", linewidth=0.8)
    ends = ("target's", "source's") if osbm.data_.directed else ("one end's", "the other end's")
    ax.set(title=f"Weights (bias {bias:.1f})", xlabel=f"{ends[0]} cluster", ylabel=f"{ends[1]} cluster")
    return ax


def plot_network(osbm: Any, *, ax: Axes | None = None) -> Axes:
    """The graph with a pie for each node, a slice for each of its clusters. A large one shows a sample."""
    ax = axes_or_new(ax, (9.0, 8.0))
    members, matrix = osbm.memberships_ > 0.5, osbm.data_.to_scipy()
    matrix = matrix.maximum(matrix.T).tocsr()
    degrees = matrix.sum(1)
    rows = _rows_to_draw(matrix, members)
    links = np.array(sparse.triu(matrix[rows][:, rows]).nonzero()).T
    positions = _layout(links, members[rows])
    radii = (0.6 + 0.9 * np.sqrt(degrees[rows] / degrees.max())) * min(0.04, 0.3 / np.sqrt(len(rows)))
    _separate(positions, radii)

    drawn = np.random.default_rng(0).permutation(links)[:_DRAWN_EDGES]
    opacity = float(np.clip(8 / np.sqrt(len(drawn) + 1), 0.1, 0.6))
    ax.add_collection(LineCollection(list(positions[drawn]), colors="0.35", linewidths=0.5, alpha=opacity))
    colours, slices = _cluster_colours(members.shape[1]), []
    for centre, radius, pattern in zip(positions, radii, members[rows], strict=True):
        own = list(colours[pattern]) or [_NONE]
        angles = np.linspace(90, 450, len(own) + 1)
        slices += [
            Wedge(centre, radius, *angles[k : k + 2], facecolor=c, linewidth=0) for k, c in enumerate(own)
        ]
    ax.add_collection(PatchCollection(slices, match_original=True, zorder=2))
    _name_hubs(ax, [osbm.nodes_[row] for row in rows], positions, radii)

    sizes = members.sum(0)
    keys = [Patch(color=colours[q], label=f"{q} ({sizes[q]:,})") for q in np.flatnonzero(sizes)[:64]]
    keys.append(Patch(color=_NONE, label=f"none ({(~members.any(1)).sum():,})"))
    ax.legend(
        handles=keys,
        title="cluster (nodes)",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=8,
        ncols=1 + len(keys) // 36,
    )
    part = f"{len(rows):,} of {len(members):,} nodes" if len(rows) < len(members) else f"{len(rows):,} nodes"
    ax.set(
        title=part + (f", {len(drawn):,} of their {len(links):,} links" if len(drawn) < len(links) else "")
    )
    ax.set_aspect("equal")
    ax.autoscale_view()
    ax.set_axis_off()
    return ax


def plot_overlaps(osbm: Any, *, ax: Axes | None = None, top: int = 25) -> Axes:
    """How many nodes have each exact combination of clusters: the commonest, overlaps before single ones."""
    ax = axes_or_new(ax, (7.0, 6.4))
    members = np.pad(osbm.memberships_ > 0.5, ((0, 0), (0, 1)))  # so that no clusters still gives a column
    packed = np.ascontiguousarray(np.packbits(members, axis=1))
    _, examples, counts = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    order = order[members[examples[order]].any(1)]  # the nodes in no cluster would dwarf the rest
    is_overlap = members[examples[order]].sum(1) > 1
    singles = order[~is_overlap][: max(top // 3, top - is_overlap.sum())]
    chosen = [*order[is_overlap][: top - len(singles)], *singles]
    colours, names = _cluster_colours(members.shape[1] - 1), []
    for row, pattern in enumerate(chosen):
        own, count = np.flatnonzero(members[examples[pattern]]), counts[pattern]
        ax.barh(row, count / len(own), left=np.arange(len(own)) * count / len(own), color=colours[own])
        ax.annotate(
            f"{count:,}", (count, row), xytext=(3, 0), textcoords="offset points", va="center", size=8
        )
        names.append(" + ".join(map(str, own[:6])) + " + …" * (len(own) > 6))
    ax.set_yticks(range(len(chosen)), names)
    ax.invert_yaxis()
    ax.set_xlim(0, 1.12 * counts[chosen].max(initial=1))
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    title = f"Nodes in several clusters: {(members.sum(1) > 1).sum():,}; in none: {(~members.any(1)).sum():,}"
    rest = f" ({len(chosen)} of {len(order):,} combinations)" if len(chosen) < len(order) else ""
    ax.set(title=title, xlabel="nodes in exactly these clusters" + rest)
    return ax


def plot_evidence(osbm: Any, *, ax: Axes | None = None) -> Axes:
    """The curve by which ``n_clusters="auto"`` chose."""
    ax = axes_or_new(ax, (6.4, 4.2))
    sizes, values = np.array(list(osbm.evidence_)), np.array(list(osbm.evidence_.values()))
    ax.plot(sizes, values - values.max(initial=-np.inf), marker="o")
    ax.axvline(osbm.n_clusters_, color="0.4", linestyle="--", label=f"kept: {osbm.n_clusters_}")
    ax.set_yscale("symlog", linthresh=10)
    ax.set_ylim(top=2)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="clusters", ylabel="log evidence, less its maximum (nats)", title="Estimated evidence")
    ax.legend(frameon=False)
    return ax


def _cluster_colours(n_clusters: int) -> np.ndarray:
    """(Q, 4) RGBA. Grey is left out: it marks nodes in no cluster."""
    paired = [c for k, c in enumerate(colormaps["tab20"](np.arange(20))) if k // 2 != 7]
    listed = [*paired[::2], *paired[1::2], *colormaps["tab20b"](np.arange(20) * 9 % 20)]
    extra = colormaps["turbo"](np.arange(max(0, n_clusters - len(listed))) * 0.618 % 1)
    return to_rgba_array([*listed, *extra])[:n_clusters]


def _rows_to_draw(matrix: sparse.csr_array, members: np.ndarray) -> np.ndarray:
    """All nodes, or from each cluster some members and their neighbours in it, so that links survive."""
    n = len(members)
    if n <= _DRAWN_NODES:
        return np.arange(n)
    random, chosen = np.random.default_rng(0), set()
    groups = [group for group in members.T if group.any()] or [np.ones(n, dtype=bool)]
    weights = np.sqrt([group.sum() for group in groups])
    for group, quota in zip(groups, _DRAWN_NODES * weights / weights.sum(), strict=True):
        taken: dict[int, None] = {}
        for seed in random.permutation(np.flatnonzero(group))[:_DRAWN_NODES]:
            around = matrix.indices[matrix.indptr[seed] : matrix.indptr[seed + 1]]
            taken.update(dict.fromkeys([seed, *random.permutation(around[group[around]])[:4]]))
        chosen.update(list(taken)[: max(1, int(quota))])
    return np.array(sorted(chosen))


def _layout(links: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Springs along the links and to an unseen node for each cluster; a weak one keeps strays near."""
    n, graph = len(members), nx.Graph()
    graph.add_nodes_from(range(n))
    graph.add_edges_from(links.tolist(), weight=min(1.0, n / (len(links) + 1)))
    graph.add_edges_from(((row, n + q) for row, q in np.argwhere(members).tolist()), weight=1.0)
    graph.add_edges_from(((node, -1) for node in list(graph)), weight=0.1)
    placed = nx.spring_layout(graph, seed=0, iterations=120, k=2 / np.sqrt(len(graph)))
    positions = np.array([placed[row] for row in range(n)])
    positions -= positions.mean(0)
    return positions / np.abs(positions).max().clip(1e-9)


def _separate(positions: np.ndarray, radii: np.ndarray) -> None:
    """Push overlapping pies apart, in place."""
    for _ in range(40):
        i, j = KDTree(positions).query_pairs(2.2 * radii.max(), output_type="ndarray").T
        between = positions[i] - positions[j]
        distance = np.linalg.norm(between, axis=1).clip(1e-9)
        push = between * ((1.1 * (radii[i] + radii[j]) - distance).clip(0) / (3 * distance))[:, None]
        np.add.at(positions, i, push)
        np.subtract.at(positions, j, push)


def _name_hubs(ax: Axes, nodes: list[Any], positions: np.ndarray, radii: np.ndarray) -> None:
    """Name the best-connected nodes whose labels would not collide."""
    taken: list[np.ndarray] = []
    box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.6}
    for row in np.argsort(-radii, kind="stable")[: 3 * _NAMED_NODES]:
        x, y = spot = positions[row] + (0, radii[row])
        if len(taken) < _NAMED_NODES and not any(
            (np.abs(spot - other) < (0.22, 0.045)).all() for other in taken
        ):
            ax.text(x, y, literal(str(nodes[row])[:20]), ha="center", va="bottom", size=8, bbox=box)
            taken.append(spot)
