"""The paper's network, and the comparators that differ from it in one part."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from probgraph.models.gtm_maths import logit_terms
from probgraph.nn import fused
from probgraph.nn.aggregation import GTMAggregation
from probgraph.nn.batching import Graphs, Rows, dense
from probgraph.nn.recipe import Recipe
from probgraph.nn.som import SelfOrganizingMap

N_LAYERS = 3


def _uniform(fan_in: int, *shape: int) -> nn.Parameter:
    bound = 1 / math.sqrt(fan_in)
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class ConvLayer(nn.Module):
    """PyG's GraphConv, then LeakyReLU and batch norm.

    Neighbours are summed before the product, with the root's and the neighbours' weights stacked, or with
    ``project_first`` after it, with the two side by side. That suits wide or sparse input.
    """

    def __init__(self, in_channels: int, out_channels: int, project_first: bool) -> None:
        super().__init__()
        self.project_first = project_first
        shape = (in_channels, 2 * out_channels) if project_first else (2 * in_channels, out_channels)
        self.weight = _uniform(in_channels, *shape)
        self.bias = _uniform(in_channels, out_channels)
        self.norm = fused.Norm(out_channels)

    def forward(self, x: Rows, graphs: Graphs) -> Tensor:
        if self.project_first:
            z = fused.add_neighbor_sums(fused.product(x, self.weight), graphs)
        else:
            z = fused.append_neighbor_sums(dense(x), graphs) @ self.weight
        return fused.activate(z, self.bias, self.norm)


class GINLayer(nn.Module):
    """A two-layer perceptron of the sum of a node and its neighbours (Xu et al., with ε = 0)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(in_channels, out_channels), nn.Linear(out_channels, out_channels)
        self.inner_norm, self.outer_norm = fused.Norm(out_channels), fused.Norm(out_channels)

    def forward(self, x: Rows, graphs: Graphs) -> Tensor:
        own, heard = fused.append_neighbor_sums(fused.product(x, self.inner.weight.T), graphs).chunk(2, dim=1)
        hidden = fused.activate(own + heard, self.inner.bias, self.inner_norm)
        return fused.activate(hidden @ self.outer.weight.T, self.outer.bias, self.outer_norm)


class Head(nn.Module):
    """Batch norm, then a perceptron of ``depth`` linear layers with dropout before the last."""

    def __init__(self, in_channels: int, width: int, n_classes: int, depth: int, dropout: float) -> None:
        super().__init__()
        # A rare node type is absent from most batches. The large eps stops its running variance from vanishing.
        self.norm = fused.Norm(in_channels, eps=0.01)
        widths = [in_channels, *[width] * (depth - 1), n_classes]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = dropout

    def forward(self, parts: list[Tensor], noise: torch.Generator | None) -> Tensor:
        x = self.norm(torch.cat(parts, dim=1))
        *hidden_layers, last = self.layers
        for layer in hidden_layers:
            x = nn.functional.leaky_relu(layer(x))
        return last(fused.dropout(x, self.dropout * self.training, noise))


class Network(nn.Module):
    """Three widening convolutions; for each, a map, a readout convolution and pooling; then a perceptron.

    ``pooling`` and ``blind`` have no maps, and ``gin`` pools its own layers with no readout convolution.
    Outputs are logits. ``noise`` is the generator behind dropout.
    """

    def __init__(self, model: str, recipe: Recipe, in_channels: int, n_classes: int) -> None:
        super().__init__()
        hidden, self.dropout = recipe.hidden, recipe.dropout
        self.widths = widths = [hidden * (layer + 1) for layer in range(N_LAYERS)]
        self.encoder = nn.ModuleList(
            GINLayer(*pair) if model == "gin" else ConvLayer(*pair, project_first=layer == 0)
            for layer, pair in enumerate(pairwise([in_channels, *widths]))
        )
        # Made before the parts that differ, so that one seed pre-trains the comparators alike.
        self.pretraining_head = None if model == "gin" else Head(3 * sum(widths), 0, n_classes, 1, 0.0)
        self.maps = nn.ModuleList(
            _make_map(model, recipe, width) for width in widths if model in ("gtm", "som")
        )
        inputs = [math.prod(recipe.grid)] * N_LAYERS if self.maps else widths
        self.readouts = nn.ModuleList(ConvLayer(width, hidden, True) for width in inputs if model != "gin")
        pooled = N_LAYERS * hidden if self.readouts else sum(widths)
        self.head = Head(3 * (in_channels + pooled), 2 * hidden, n_classes, recipe.mlp_depth, recipe.dropout)

    def embed(self, graphs: Graphs, noise: torch.Generator | None = None) -> list[Tensor]:
        """The nodes' representations after each convolution."""
        first, *rest = self.encoder
        layers = [first(graphs.x, graphs)]
        for layer in rest:
            layers.append(layer(fused.dropout(layers[-1], self.dropout * layer.training, noise), graphs))
        return layers

    def pretraining_logits(self, graphs: Graphs, noise: torch.Generator | None = None) -> Tensor:
        assert self.pretraining_head is not None
        return self.pretraining_head([fused.pool(x, graphs.ptr) for x in self.embed(graphs, noise)], noise)

    def activations(self, graphs: Graphs, noise: torch.Generator | None = None) -> list[Rows]:
        """What each readout convolution takes: for a GTM, responsibilities divided by each node's largest."""
        bounded = [fused.tanh(x) for x in self.embed(graphs, noise)]
        if not self.maps:
            return list(bounded)
        return [_activate(lattice, x) for lattice, x in zip(self.maps, bounded, strict=True)]

    def pooled(self, graphs: Graphs, noise: torch.Generator | None = None) -> list[Tensor]:
        """The parts of the paper's h_G."""
        if self.readouts:
            activations = graphs.activations or self.activations(graphs, noise)
            layers = [readout(x, graphs) for readout, x in zip(self.readouts, activations, strict=True)]
        else:
            layers = self.embed(graphs, noise)
        return [graphs.summary, *(fused.pool(x, graphs.ptr) for x in layers)]

    def forward(self, graphs: Graphs, noise: torch.Generator | None = None) -> Tensor:
        return self.head(self.pooled(graphs, noise), noise)

    def lattice_activity(self, graphs: Graphs) -> Tensor:
        """(graphs, layers, K): the mean activation of each graph's nodes."""
        layers = [fused.pool(dense(x), graphs.ptr).chunk(3, dim=1)[0] for x in self.activations(graphs)]
        return torch.stack(layers, dim=1)


def _make_map(model: str, recipe: Recipe, width: int) -> nn.Module:
    if model == "som":
        return SelfOrganizingMap(width, recipe.grid)
    return GTMAggregation(
        width,
        recipe.grid,
        basis=recipe.basis,
        basis_width=recipe.basis_width,
        regularization=recipe.regularization,  # type: ignore[arg-type]
        normalize=False,
    )


def _activate(lattice: nn.Module, x: Tensor) -> Rows:
    if isinstance(lattice, GTMAggregation):
        return fused.relative_responsibilities(x, logit_terms(lattice.centers, lattice.precision))
    return lattice(x)
