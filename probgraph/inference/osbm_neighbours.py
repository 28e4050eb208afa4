"""The graph cut into blocks of nodes that are updated together."""

from typing import NamedTuple

import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag

from probgraph.models.osbm_data import GraphData, pair_matrix

_BLOCKS = 8
_BLOCK_ROWS = 2_048


class Partners(NamedTuple):
    """For each node of a block, a list of other nodes, in CSR form."""

    nodes: Tensor
    starts: Tensor

    def total(self, values: Tensor) -> Tensor:
        """Σ_j values[j] over each node's partners."""
        return embedding_bag(self.nodes, values, self.starts, mode="sum")

    def expected_total(self, values: Tensor, probs: Tensor, candidates: Tensor | None) -> Tensor:
        """Σ_j E[values[pattern of j]] over each node's partners, for a `PatternFactor`'s arrays."""
        if candidates is None:
            return self.total(probs) @ values
        return embedding_bag(
            candidates[self.nodes].flatten(),
            values,
            self.starts * candidates.shape[1],
            per_sample_weights=probs[self.nodes].flatten().to(values.dtype),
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
        parts = (matrix[rows] for matrix in matrices)
        arrays = ((part.indices, part.indptr[:-1]) for part in parts)
        return [Partners(*(torch.from_numpy(x).to(data.device, torch.long) for x in pair)) for pair in arrays]

    linked = directions(data.edges)
    unobserved = directions(data.unobserved) if data.unobserved.shape[1] else []
    return [Block(rows, partners(linked, rows), partners(unobserved, rows)) for rows in slices]
