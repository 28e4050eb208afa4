"""The network that is trained end to end, and the committee of its states at the end of each cycle."""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise, zip_longest
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from probgraph.models.gtm_maths import logit_terms
from probgraph.nn.aggregation import GTMAggregation
from probgraph.nn.batching import Graphs, dense
from probgraph.nn.fused import ConvBlock, Mask, Output
from probgraph.nn.network import N_LAYERS, Head, make_encoder, make_maps
from probgraph.nn.recipe import Recipe

N_VOTES = 2

# A step of EM costs about as much as a step of descent, and the embeddings move slowly.
_BATCHES_PER_EM_STEP = 4
_ROWS_PER_EM_STEP = 1024


class JointNetwork(nn.Module):
    """Three convolutions; for each, a map and a readout convolution; and perceptrons on all that is pooled.

    In training mode the maps follow the embeddings by running EM. ``noise`` is the generator behind dropout.
    """

    def __init__(self, model: str, recipe: Recipe, in_channels: int, n_classes: int) -> None:
        super().__init__()
        hidden, self.dropout = recipe.hidden, recipe.dropout
        self.widths = [hidden] * N_LAYERS
        self.encoder = make_encoder(model, [in_channels, *self.widths])
        self.maps = make_maps(model, recipe, self.widths, max(hidden / recipe.sharpness, 1))
        narrow = 0 if model == "gin" else math.ceil(2 * hidden / 3)
        cells = math.prod(recipe.grid) if self.maps else hidden
        self.readouts = nn.ModuleList(ConvBlock(cells, narrow, True) for _ in self.widths if narrow)
        self.summary_head, self.head = (
            Head(3 * width, 3 * hidden, n_classes, recipe.mlp_depth, 1 - (1 - recipe.dropout) ** 2)
            for width in (in_channels, in_channels + N_LAYERS * (hidden + narrow))
        )
        self.probes = nn.ModuleList(
            Head(3 * N_LAYERS * width, 0, n_classes, 1, self.head.dropout)
            for width in (hidden, narrow)
            if width
        )
        self.batches_seen = 0

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.maps.eval()  # or each would take a step of EM on every batch
        return self

    def embed(self, graphs: Graphs) -> list[Tensor]:
        """The nodes' representations after each convolution."""
        return [layer.nodes for layer in self._convolve(graphs, None)]

    def activations(self, graphs: Graphs) -> list[Tensor]:
        """Each map's activations, scaled to sum to one for a node: for a GTM, tempered responsibilities."""
        layers = zip(self.maps, self.embed(graphs), strict=True)
        return [F.normalize(_activate(lattice, x.tanh()), p=1) for lattice, x in layers]

    def outputs(self, graphs: Graphs, noise: torch.Generator | None = None) -> list[Output]:
        """Those of the three convolutions, and then of the three readouts."""
        layers = self._convolve(graphs, noise)
        if not self.readouts:
            return layers
        inputs = [layer.nodes.tanh() for layer in layers]
        if self.training:
            self._follow(inputs)
        return layers + [
            readout(_activate(lattice, x), graphs, None, True)
            for readout, lattice, x in zip_longest(self.readouts, self.maps, inputs)
        ]

    def pooled(self, graphs: Graphs, noise: torch.Generator | None = None) -> list[Tensor]:
        """The parts of h_G."""
        return [graphs.summary, *(output.pooled for output in self.outputs(graphs, noise))]

    def votes(self, pooled: list[Tensor], noise: torch.Generator | None = None) -> Tensor:
        """Logits, (heads, graphs, classes): from the node features alone, from all of h_G, and from any probes."""
        logits = [self.summary_head(pooled[:1], noise), self.head(pooled, noise)]
        for start, probe in zip((1, 1 + N_LAYERS), self.probes if self.training else (), strict=False):
            logits.append(probe(pooled[start : start + N_LAYERS], noise))
        return torch.stack(logits)

    def forward(self, graphs: Graphs, noise: torch.Generator | None = None) -> Tensor:
        return self.votes(self.pooled(graphs, noise), noise)

    def _convolve(self, graphs: Graphs, noise: torch.Generator | None) -> list[Output]:
        first, *rest = self.encoder
        layers = [first(graphs.x, graphs, None, True)]
        for block in rest:
            x = layers[-1].nodes
            layers.append(block(x, graphs, Mask.draw(x, self.dropout * self.training, noise), True))
        return layers

    def _follow(self, inputs: list[Tensor]) -> None:
        n_nodes = len(inputs[0])
        if self.batches_seen % _BATCHES_PER_EM_STEP == 0 and n_nodes:
            lattice: Any
            for lattice, x in zip(self.maps, inputs, strict=False):
                lattice.partial_fit(x.detach()[:: max(n_nodes // _ROWS_PER_EM_STEP, 1)])
        self.batches_seen += 1


def _activate(lattice: nn.Module | None, x: Tensor) -> Tensor:
    if isinstance(lattice, GTMAggregation):
        slope, intercepts = logit_terms(lattice.centers, lattice.precision / lattice.temperature)
        # The factor gives the readout's input about the spread that its first weights expect.
        return 4 * F.linear(x, slope, intercepts.sum(1)).softmax(1)
    return x if lattice is None else lattice(x)


class Committee(nn.Module):
    """A mixture of the members' votes, in proportion to ``shares`` (members, votes). Outputs are log probabilities.

    The last member is the longest trained, and stands for all where one set of maps or vectors is wanted.
    """

    shares: Tensor

    def __init__(self, members: Iterable[JointNetwork]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        for member in self.members:
            member.probes = nn.ModuleList()
        shares = next(self.parameters()).new_ones(len(self.members), N_VOTES)
        self.register_buffer("shares", shares / shares.sum())

    @property
    def maps(self) -> nn.ModuleList:
        return self.members[-1].maps

    def embed(self, graphs: Graphs) -> list[Tensor]:
        return self.members[-1].embed(graphs)

    def activations(self, graphs: Graphs) -> list[Tensor]:
        return self.members[-1].activations(graphs)

    def pooled(self, graphs: Graphs) -> list[Tensor]:
        return self.members[-1].pooled(graphs)

    def node_vectors(self, graphs: Graphs) -> list[Tensor]:
        """All that is pooled, for each member in turn. Each starts with the same tensor, X."""
        x = dense(graphs.x)
        return [
            nodes
            for member in self.members
            for nodes in (x, *(output.nodes for output in member.outputs(graphs)))
        ]

    def mean_pooled(self) -> Tensor:
        """The pooled `node_vectors` of an average training graph."""
        return torch.cat([member.head.norm.running_mean for member in self.members])

    def decide(self, pooled: list[Tensor]) -> Tensor:
        """Log probabilities from the pooled `node_vectors`."""
        bounds = pairwise(accumulate([len(pooled) // len(self.members)] * len(self.members), initial=0))
        votes = [member.votes(pooled[a:b]) for member, (a, b) in zip(self.members, bounds, strict=True)]
        return self.mix(torch.stack(votes).log_softmax(-1))

    def mix(self, votes: Tensor) -> Tensor:
        """From log probabilities of shape (members, votes, graphs, classes)."""
        return (votes + self.shares.log()[..., None, None]).logsumexp((0, 1))

    def forward(self, graphs: Graphs) -> Tensor:
        return self.decide([part for member in self.members for part in member.pooled(graphs)])
