"""What a trained network says of single nodes: their part in a decision, and their place on the maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probgraph.models.gtm_maths import log_density
from probgraph.nn import fused
from probgraph.nn.batching import Graphs, dense, runs_of_nodes
from probgraph.nn.joint_network import Committee
from probgraph.nn.training import Trained

_PATH_POINTS = 128
# Where few embeddings are distinct, a map's β grows without bound, and would make the least offset a surprise.
_MOST_PRECISION = 100.0
# Every class is taken to use every region a little, as a share of even use.
_LEAST_USE = 1 / 16


def node_scores(network: Trained, graph: Graphs, target: int, intrinsic: list[bool]) -> tuple[Tensor, float]:
    """Each node's part in the log odds of class ``target``, and the log odds that an average graph gets.

    Integrated gradients (Sundararajan et al.) share the difference among the pooled values. Each of those is
    a mean, a sum or a maximum, so its part goes to the nodes exactly. A node keeps what its ``intrinsic``
    input columns earn. The rest comes from its neighbours too, and is shared evenly with them: otherwise a hub
    and its leaves get large scores that only cancel.
    """
    with torch.no_grad():
        vectors = network.node_vectors(graph)
    parts = [fused.pool(x, graph.ptr) for x in vectors]
    pooled, start, widths = torch.cat(parts, dim=1), network.mean_pooled(), [part.shape[1] for part in parts]

    def log_odds(points: Tensor) -> Tensor:
        logits = network.decide(list(points.split(widths, dim=1)))
        others = torch.cat([logits[:, :target], logits[:, target + 1 :]], dim=1)
        return logits[:, target] - others.logsumexp(1)

    steps, weights = map(pooled.new_tensor, np.polynomial.legendre.leggauss(_PATH_POINTS))
    with torch.enable_grad():
        path = (start + (steps[:, None] + 1) / 2 * (pooled - start)).requires_grad_()
        slopes = torch.autograd.grad(log_odds(path) @ weights / 2, path)[0].sum(0)
    kept, shared = torch.zeros_like(vectors[0][:, 0]), torch.zeros_like(vectors[0][:, 0])
    for x, slope, usual in zip(vectors, slopes.split(widths), start.split(widths), strict=True):
        (of_mean, of_sum, of_max), (mean, total, largest) = slope.view(3, -1), usual.view(3, -1)
        winners = torch.isclose(x, x.amax(0), atol=1e-6).to(x)  # nodes that tie share a maximum
        earned = (x - mean) * of_mean / len(x) + (x - total / len(x)) * of_sum
        earned += winners * (x - largest) * of_max / winners.sum(0)
        own = earned @ x.new_tensor(intrinsic) if x is vectors[0] else 0
        kept += own
        shared += earned.sum(1) - own
    shared /= graph.incoming.counts + 1
    sources, targets = graph.incoming.edge_index
    with torch.no_grad():
        return (kept + shared).index_add(0, sources, shared[targets]), float(log_odds(start[None]))


def node_places(network: Trained, graphs: Graphs) -> Tensor:
    """(layers, nodes, K): each node's activation of each map, scaled to sum to one."""
    with torch.no_grad():
        activations = torch.stack([dense(x) for x in network.activations(graphs)])
    return activations / activations.sum(2, keepdim=True)


def lattice_activity(network: Trained, graphs: Graphs) -> Tensor:
    """(graphs, layers, K): the mean activation of each graph's nodes."""
    return torch.stack([_means(dense(x), graphs) for x in network.activations(graphs)], dim=1)


@torch.no_grad()
def class_activity(network: Trained, graphs: Sequence[Graphs], targets: Tensor, n_classes: int) -> Tensor:
    """(classes, layers, K): the sum of `lattice_activity` over each class's graphs."""
    runs = list(runs_of_nodes(graphs))
    total: Any = None
    for run, own in zip(runs, targets.split(list(map(len, runs))), strict=True):
        activity = lattice_activity(network, Graphs.join(run))
        total = activity.new_zeros(n_classes, *activity.shape[1:]) if total is None else total
        total.index_add_(0, own, activity)
    return total


def enrichment(places: Tensor, activity: Tensor, target: int) -> Tensor:
    """For each node, the mean log ratio of its regions' use by class ``target`` to their use by the others."""
    sides = torch.stack([activity[target], activity.sum(0) - activity[target]]).to(places)
    own, others = (torch.nn.functional.normalize(sides, p=1, dim=2) + _LEAST_USE / places.shape[2]).log()
    return torch.einsum("lnk,lk->n", places, own - others) / len(places)


def surprise(network: Trained, graphs: Graphs) -> Tensor:
    """For each graph, -log p(tanh h) under the maps: summed over the layers, and averaged over nodes and cycles."""
    members: Any = network.members if isinstance(network, Committee) else [network]
    densities = [
        log_density(x.tanh(), lattice.centers, lattice.precision.clamp(max=_MOST_PRECISION))
        for member in members
        for lattice, x in zip(member.maps, member.embed(graphs), strict=True)
    ]
    return -_means(torch.stack(densities, dim=1), graphs).sum(1) / len(members)


@torch.no_grad()
def nearest_nodes(network: Trained, graphs: Sequence[Graphs], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The ``count`` nodes nearest to each centre, at most one a graph. No graph may be empty.

    Returns their graphs, their positions in them, and their distances, each of shape (count, layers, K).
    """
    kept: list[tuple[Tensor, ...]] = []
    first = 0
    for run in runs_of_nodes(graphs):
        batch = Graphs.join(run)
        layers: Any = zip(network.maps, network.embed(batch), strict=True)
        distances = torch.stack([torch.cdist(x.tanh(), lattice.centers) for lattice, x in layers], dim=1)
        for number, own in enumerate(distances.split(batch.sizes.tolist()), first):
            nearest, positions = own.min(0, keepdim=True)
            kept.append((torch.full_like(positions, number), positions, nearest))
        columns = [torch.cat(column) for column in zip(*kept, strict=True)]
        order = columns[2].argsort(dim=0, stable=True)[:count]
        kept, first = [tuple(column.gather(0, order) for column in columns)], first + len(run)
    return kept[0][0], kept[0][1], kept[0][2]


def _means(x: Tensor, graphs: Graphs) -> Tensor:
    return fused.pool(x, graphs.ptr).chunk(3, dim=1)[0]
