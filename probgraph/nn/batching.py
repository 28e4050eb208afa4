"""Graphs stored so that making a batch is a few concatenations, on the device where they live."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

# Below this share of non-zeros, products with compressed rows beat dense ones on a CPU.
SPARSE_BELOW = 0.15


def pointers(counts: Tensor) -> Tensor:
    """Where each of several runs starts, and where the last one ends."""
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


@dataclass
class SparseRows:
    """A matrix in compressed rows: row i has the next ``counts[i]`` of ``columns`` and ``values``."""

    counts: Tensor
    columns: Tensor
    values: Tensor
    width: int

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseRows":
        rows, columns = x.nonzero(as_tuple=True)
        return cls(x.count_nonzero(dim=1), columns.int(), x[rows, columns], x.shape[1])

    @cached_property
    def ptr(self) -> Tensor:
        return pointers(self.counts)

    def to_dense(self) -> Tensor:
        rows = torch.repeat_interleave(self.counts, output_size=len(self.columns))
        return self.values.new_zeros(len(self.counts), self.width).index_put(
            (rows, self.columns.long()), self.values
        )


Rows = Tensor | SparseRows


def dense(rows: Rows) -> Tensor:
    return rows if isinstance(rows, Tensor) else rows.to_dense()


def split_rows(rows: Rows, sizes: list[int]) -> Sequence[Rows]:
    """Views of consecutive runs of rows."""
    if isinstance(rows, Tensor):
        return rows.split(sizes)
    entries = rows.ptr[pointers(rows.counts.new_tensor(sizes))].diff().tolist()
    parts = rows.counts.split(sizes), rows.columns.split(entries), rows.values.split(entries)
    return [SparseRows(*part, rows.width) for part in zip(*parts, strict=True)]


def join_rows(parts: list) -> Rows:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return SparseRows(
        torch.cat([part.counts for part in parts]),
        torch.cat([part.columns for part in parts]),
        torch.cat([part.values for part in parts]),
        parts[0].width,
    )


@dataclass
class Neighbors:
    """For each node in turn, the nodes that it hears from.

    They are stored as hops, their number less its own, which stay the same wherever a graph stands in
    a batch.
    """

    counts: Tensor
    hops: Tensor

    @classmethod
    def from_edges(cls, sources: Tensor, targets: Tensor, n_nodes: int) -> "Neighbors":
        order = (targets * n_nodes + sources).argsort()
        return cls(torch.bincount(targets, minlength=n_nodes), (sources - targets)[order].int())

    @classmethod
    def join(cls, parts: list["Neighbors"]) -> "Neighbors":
        return cls(torch.cat([part.counts for part in parts]), torch.cat([part.hops for part in parts]))

    @cached_property
    def ptr(self) -> Tensor:
        return pointers(self.counts)

    @cached_property
    def edge_index(self) -> Tensor:
        targets = torch.repeat_interleave(self.counts, output_size=len(self.hops))
        return torch.stack([targets + self.hops, targets])

    def split(self, sizes: list[int]) -> list["Neighbors"]:
        edges = self.ptr[pointers(self.counts.new_tensor(sizes))].diff().tolist()
        return [
            Neighbors(*part) for part in zip(self.counts.split(sizes), self.hops.split(edges), strict=True)
        ]


@dataclass
class Graphs:
    """One graph, or several side by side."""

    x: Rows
    incoming: Neighbors
    outgoing: Neighbors | None  # None where every edge runs both ways
    sizes: Tensor  # nodes in each graph
    summary: Tensor  # mean, sum and maximum of x in each graph
    activations: list[Rows] | None = None  # on each map, while the layers beneath it are frozen

    @cached_property
    def ptr(self) -> Tensor:
        return pointers(self.sizes)

    @classmethod
    def join(cls, parts: Sequence["Graphs"]) -> "Graphs":
        directed = any(part.outgoing for part in parts)
        activations = [part.activations for part in parts if part.activations]
        return cls(
            join_rows([part.x for part in parts]),
            Neighbors.join([part.incoming for part in parts]),
            Neighbors.join([part.outgoing or part.incoming for part in parts]) if directed else None,
            torch.cat([part.sizes for part in parts]),
            torch.cat([part.summary for part in parts]),
            [join_rows(list(layer)) for layer in zip(*activations, strict=True)] or None,
        )

    def split(self) -> list["Graphs"]:
        sizes = self.sizes.tolist()
        parts = zip(
            split_rows(self.x, sizes),
            self.incoming.split(sizes),
            self.outgoing.split(sizes) if self.outgoing else [None] * len(sizes),
            self.sizes.split(1),
            self.summary.split(1),
            strict=True,
        )
        return [Graphs(*part) for part in parts]


def with_activations(graphs: Sequence[Graphs], activations: list[Rows]) -> list[Graphs]:
    """Hand each graph its own rows of a batch's activations."""
    sizes = [len(graph.incoming.counts) for graph in graphs]
    layers = zip(*(split_rows(rows, sizes) for rows in activations), strict=True)
    return [replace(graph, activations=list(own)) for graph, own in zip(graphs, layers, strict=True)]


def runs_of_nodes(graphs: Sequence[Graphs], n_nodes: int = 2048) -> Iterator[Sequence[Graphs]]:
    """Consecutive graphs with about ``n_nodes`` between them, for passes that need no shuffling."""
    start = total = 0
    for stop, graph in enumerate(graphs, 1):
        total += len(graph.incoming.counts)
        if total >= n_nodes or stop == len(graphs):
            yield graphs[start:stop]
            start, total = stop, 0


def shuffled_batches(n_graphs: int, batch_size: int, generator: torch.Generator) -> list[Tensor]:
    """Indices for one epoch. A last graph on its own joins the batch before: batch norm needs two."""
    batches = list(torch.randperm(n_graphs, generator=generator, device=generator.device).split(batch_size))
    if len(batches) > 1 and len(batches[-1]) == 1:
        batches[-2:] = [torch.cat(batches[-2:])]
    return batches
