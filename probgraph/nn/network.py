"""The paper's network, and the comparators that differ from it in one part."""

import math
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from probgraph.models.gtm_maths import logit_terms
from probgraph.nn import fused
from probgraph.nn.aggregation import GTMAggregation
from probgraph.nn.batching import Graphs, Rows, dense
from probgraph.nn.fused import ConvBlock, Mask, Output
from probgraph.nn.recipe import Recipe
from probgraph.nn.som import SelfOrganizingMap

N_LAYERS = 3


class GINBlock(nn.Module):
    """A two-layer perceptron of the sum of a node and its neighbours (Xu et al., with ε = 0)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.perceptron = nn.Sequential()
        for width in in_channels, out_channels:
            self.perceptron.extend([nn.Linear(width, out_channels), nn.LeakyReLU(), fused.Norm(out_channels)])

    def forward(self, x: Rows, graphs: Graphs, mask: Mask | None = None, pooled: bool = False) -> Output:
        x = mask.apply(dense(x)) if mask else dense(x)
        nodes = self.perceptron(x + fused.neighbor_sums(x, graphs))
        return Output(nodes, fused.pool(nodes, graphs.ptr) if pooled else None)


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
        mask = Mask.draw(x, self.dropout * self.training, noise)
        return last(mask.apply(x) if mask else x)


class Network(nn.Module):
    """Three widening convolutions; for each, a map, a readout convolution and pooling; then a perceptron.

    ``pooling`` and ``blind`` have no maps, and ``gin`` pools its own layers with no readout convolution.
    Outputs are logits. ``noise`` is the generator behind dropout.
    """

    def __init__(self, model: str, recipe: Recipe, in_channels: int, n_classes: int) -> None:
        super().__init__()
        hidden, self.dropout = recipe.hidden, recipe.dropout
        self.widths = widths = [hidden * (layer + 1) for layer in range(N_LAYERS)]
        self.encoder = make_encoder(model, [in_channels, *widths])
        # Made before the parts that differ, so that one seed pre-trains the comparators alike.
        self.pretraining_head = None if model == "gin" else Head(3 * sum(widths), 0, n_classes, 1, 0.0)
        self.maps = make_maps(model, recipe, widths)
        inputs = [math.prod(recipe.grid)] * N_LAYERS if self.maps else widths
        self.readouts = nn.ModuleList(ConvBlock(width, hidden, True) for width in inputs if model != "gin")
        pooled = N_LAYERS * hidden if self.readouts else sum(widths)
        self.head = Head(3 * (in_channels + pooled), 2 * hidden, n_classes, recipe.mlp_depth, recipe.dropout)

    def embed(
        self, graphs: Graphs, noise: torch.Generator | None = None, pooled: bool = False
    ) -> list[Tensor]:
        """The nodes' representations after each convolution, or each graph's pooled ones."""
        first, *rest = self.encoder
        layers = [first(graphs.x, graphs, None, pooled)]
        for block in rest:
            x = layers[-1].nodes
            layers.append(block(x, graphs, Mask.draw(x, self.dropout * block.training, noise), pooled))
        return [layer.pooled if pooled else layer.nodes for layer in layers]

    def pretraining_logits(self, graphs: Graphs, noise: torch.Generator | None = None) -> Tensor:
        assert self.pretraining_head is not None
        return self.pretraining_head(self.embed(graphs, noise, pooled=True), noise)

    def activations(self, graphs: Graphs, noise: torch.Generator | None = None) -> list[Rows]:
        """What each readout convolution takes: for a GTM, responsibilities divided by each node's largest."""
        layers = self.embed(graphs, noise)
        return [_activate(lattice, x) for lattice, x in zip_longest(self.maps, layers)]

    def pooled(self, graphs: Graphs, noise: torch.Generator | None = None) -> list[Tensor]:
        """The parts of the paper's h_G."""
        if not self.readouts:
            return [graphs.summary, *self.embed(graphs, noise, pooled=True)]
        layers = zip(self.readouts, graphs.activations or self.activations(graphs, noise), strict=True)
        return [graphs.summary, *(readout(x, graphs, None, True).pooled for readout, x in layers)]

    def forward(self, graphs: Graphs, noise: torch.Generator | None = None) -> Tensor:
        return self.head(self.pooled(graphs, noise), noise)

    def node_vectors(self, graphs: Graphs) -> list[Tensor]:
        """All that is pooled into h_G."""
        if not self.readouts:
            return [dense(graphs.x), *self.embed(graphs)]
        layers = zip(self.readouts, self.activations(graphs), strict=True)
        return [dense(graphs.x), *(readout(x, graphs).nodes for readout, x in layers)]

    def mean_pooled(self) -> Any:
        """h_G of an average training graph."""
        return self.head.norm.running_mean

    def decide(self, pooled: list[Tensor]) -> Tensor:
        return self.head(pooled, None)


def make_encoder(model: str, widths: list[int]) -> nn.ModuleList:
    return nn.ModuleList(
        GINBlock(*pair) if model == "gin" else ConvBlock(*pair, project_first=layer == 0)
        for layer, pair in enumerate(pairwise(widths))
    )


def make_maps(model: str, recipe: Recipe, widths: list[int], temperature: float = 1.0) -> nn.ModuleList:
    if model == "som":
        return nn.ModuleList(SelfOrganizingMap(width, recipe.grid) for width in widths)
    return nn.ModuleList(
        GTMAggregation(
            width,
            recipe.grid,
            basis=recipe.basis,
            basis_width=recipe.basis_width,
            regularization=recipe.regularization,  # type: ignore[arg-type]
            normalize=False,
            temperature=temperature,
        )
        for width in widths
        if model == "gtm"
    )


def _activate(lattice: nn.Module | None, x: Tensor) -> Rows:
    if isinstance(lattice, GTMAggregation):
        return fused.lattice_activations(x, logit_terms(lattice.centers, lattice.precision))
    return fused.tanh(x) if lattice is None else lattice(fused.tanh(x))
