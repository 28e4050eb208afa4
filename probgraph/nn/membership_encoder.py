"""The graph network of the block model's amortised guide."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from probgraph.inference.osbm_neighbours import csr_tensor
from probgraph.models.osbm_data import GraphData, both_ways

_DROPOUT = 0.5
_FIRST_LOGIT = -2.0  # few members at first, so that clusters which the graph does not call for stay empty


class MembershipEncoder(nn.Module):
    """Two graph convolutions from each node's adjacency row, and its features, to Q logits.

    The encoder holds the graph that it was built on. Convolutions make linked nodes alike, which suits social
    circles. With ``own_signal`` each layer also passes a node's own input on, so that it can output anything.
    """

    features: Tensor | None

    def __init__(self, data: GraphData, n_clusters: int, own_signal: bool = False, hidden: int = 128) -> None:
        super().__init__()
        links = both_ways(GraphData.from_rows(data.nodes, data.edges, False).edges)
        looped, weights = gcn_norm(links, num_nodes=data.n)
        self.smooth = _FixedConv(looped, weights, data.n, data.n)
        # A directed graph's row lists a node's targets, then its sources.
        shift = torch.tensor([[0], [data.n]], device=data.device)
        rows = torch.cat([data.edges, data.edges.flip(0) + shift], dim=1) if data.directed else links
        unit_length = rows[0].bincount()[rows[0]] ** -0.5
        self.rows = _FixedConv(rows, unit_length, data.n, data.n * (1 + data.directed))
        self.embedding = nn.Parameter(nn.init.xavier_uniform_(torch.empty(self.rows.shape[1], hidden)))
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.register_buffer("features", _unit_rows(data.features), persistent=False)
        self.from_features = None if self.features is None else _linear(self.features.shape[1], hidden)
        norm = nn.BatchNorm1d(hidden, affine=False, track_running_stats=False)
        self.between = nn.Sequential(nn.ReLU(), norm, nn.Dropout(_DROPOUT))
        self.output = _linear(hidden, n_clusters)
        self.own_output = _linear(hidden, n_clusters) if own_signal else None
        nn.init.constant_(self.output.bias, _FIRST_LOGIT)
        self.to(data.device)

    def forward(self, data: Any = None) -> Tensor:
        inputs = self.rows(self.embedding)
        if self.from_features is not None:
            inputs = inputs + self.from_features(self.features)
        smoothed = self.smooth(inputs) + self.bias
        hidden = self.between(smoothed if self.own_output is None else smoothed + inputs)
        logits = self.smooth(self.output(hidden))
        return logits if self.own_output is None else logits + self.own_output(hidden)

    def keep_clusters(self, clusters: list[int]) -> None:
        """Drop the other outputs."""
        for layer in filter(None, (self.output, self.own_output)):
            layer.weight, layer.bias = (
                nn.Parameter(x.detach()[clusters]) for x in (layer.weight, layer.bias)
            )
            layer.out_features = len(clusters)


class _FixedConv(MessagePassing):
    """Weighted sums over a fixed graph. It keeps the transpose too, which torch would rebuild every step."""

    def __init__(self, pairs: Tensor, weights: Tensor, n_rows: int, n_columns: int) -> None:
        super().__init__(aggr="sum")
        self.shape = (n_rows, n_columns)
        for side, (rows, columns) in enumerate((pairs, pairs.flip(0))):
            order = (rows * max(self.shape) + columns).argsort()
            starts = nn.functional.pad(rows.bincount(minlength=self.shape[side]).cumsum(0), (1, 0))
            parts = (starts.int(), columns[order].int(), weights[order].float())
            for name, part in zip(("starts", "columns", "values"), parts, strict=True):
                self.register_buffer(f"{name}{side}", part, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.propagate(self._matrix(0), x=(x, None))

    def message_and_aggregate(self, adj_t: Tensor, x: tuple[Tensor, None]) -> Tensor:
        return _Product.apply(x[0], adj_t, self._matrix(1))

    def _matrix(self, side: int) -> Tensor:
        parts = (self.get_buffer(f"{name}{side}") for name in ("starts", "columns", "values"))
        return csr_tensor(*parts, shape=(self.shape[side], self.shape[1 - side]))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Tensor, transposed: Tensor) -> Tensor:
        context.transposed = transposed
        return matrix @ x

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return context.transposed @ gradient.contiguous(), None, None


def _linear(n_inputs: int, n_outputs: int) -> nn.Linear:
    layer = nn.Linear(n_inputs, n_outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _unit_rows(features: Tensor | None) -> Tensor | None:
    """Standardised columns, scaled so that a row weighs about as much as an adjacency row."""
    if features is None or not features.shape[1]:
        return None
    spread = features.std(0)
    return ((features - features.mean(0)) / spread.where(spread > 0, 1) / features.shape[1] ** 0.5).float()
