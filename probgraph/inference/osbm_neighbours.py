"""The graph cut into blocks of nodes that are updated together."""

import warnings
from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from probgraph.models.osbm_data import GraphData, pair_matrix

_BLOCKS = 8
_BLOCK_ROWS = 2_048


def csr_tensor(*parts: Tensor, shape: tuple[int, int]) -> Tensor:
    """A sparse matrix from its row starts, columns and values."""
    starts, columns, values = parts
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)


class Partners(NamedTuple):
    """For each node of a block, some other nodes: a 0/1 CSR matrix with a column for every node."""

    matrix: Tensor

    @classmethod
    def of(cls, part: sparse.csr_array, device: torch.device) -> "Partners":
        arrays = (part.indptr, part.indices, part.data.astype(float))
        return cls(csr_tensor(*(torch.from_numpy(x).to(device) for x in arrays), shape=part.shape))

    def total(self, values: Tensor) -> Tensor:
        """Σ_j values[j] over each node's partners."""
        return self.matrix @ values

    def expected_total(self, values: Tensor, probs: Tensor, candidates: Tensor | None) -> Tensor:
        """Σ_j E[values[pattern of j]] over each node's partners, for a `PatternFactor`'s arrays."""
        if candidates is None:
            return self.total(probs) @ values
        nodes, starts = self.matrix.col_indices().long(), self.matrix.crow_indices()[:-1].long()
        return embedding_bag(
            candidates[nodes].flatten(),
            values,
            starts * candidates.shape[1],
            per_sample_weights=probs[nodes].flatten().to(values.dtype),
            mode="sum",
        )


class Block(NamedTuple):
    """``linked`` and ``unobserved`` hold targets, then sources if directed; the latter may be empty."""

    rows: slice
    linked: list[Partners]
    unobserved: list[Partners]

    def field(self, first: Tensor, weights: Tensor) -> Tensor:
        """The gradient in E[z̃_i] of the sum of the edges' logits."""
        field = self.linked[0].total(first) @ weights.T
        return field if len(self.linked) == 1 else field.addmm_(self.linked[1].total(first), weights)


def cut_into_blocks(data: GraphData) -> list[Block]:
    """Blocks interleave, since neighbouring rows are often alike and would all jump at once."""
    span = _BLOCKS * _BLOCK_ROWS
    slices = [
        slice(start + shift, start + span, _BLOCKS)
        for start in range(0, data.n, span)
        for shift in range(min(_BLOCKS, data.n - start))
    ]

    def directions(pairs: Tensor) -> list[sparse.csr_array]:
        matrix = pair_matrix(pairs, data.n, data.directed)
        return [matrix, matrix.T.tocsr()] if data.directed else [matrix]

    def partners(matrices: list[sparse.csr_array], rows: slice) -> list[Partners]:
        return [Partners.of(matrix[rows], data.device) for matrix in matrices]

    linked = directions(data.edges)
    unobserved = directions(data.unobserved) if data.unobserved.shape[1] else []
    return [Block(rows, partners(linked, rows), partners(unobserved, rows)) for rows in slices]
