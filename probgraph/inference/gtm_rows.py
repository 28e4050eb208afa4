"""A table of any size, read in chunks and in normalised units."""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Summary = TypeVar("Summary")

# Sums are taken block by block and added in order, in memory and under Dask alike, so the two agree.
BLOCK_CELLS = 2**22
_CHUNK_STEP = 512


class Chunk(NamedTuple):
    rows: Tensor
    """(n, D), with NaN at missing cells."""
    weights: Tensor | None


class RowSource:
    """Rows in a tensor, an array, a memory map or a Dask array, with optional weights.

    Chunks come out as ``(rows - center) / scale``, on ``device`` (by default a tensor's own).
    The table is never copied whole, unless it is as small as one block.
    """

    def __init__(
        self,
        rows: Any,
        weights: Tensor | np.ndarray | None = None,
        *,
        center: Tensor | None = None,
        scale: Tensor | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.rows: Any = rows.detach() if isinstance(rows, Tensor) else rows
        self.weights = weights
        self.center, self.scale = center, scale
        self.device = device or (rows.device if isinstance(rows, Tensor) else torch.device("cpu"))
        self._prepared: dict[torch.dtype, RowSource] = {}

    def __len__(self) -> int:
        return self.rows.shape[0]

    @property
    def n_columns(self) -> int:
        return self.rows.shape[1]

    def normalized(self, center: Tensor, scale: Tensor) -> "RowSource":
        return RowSource(self.rows, self.weights, center=center, scale=scale, device=self.device)

    def take(self, index: Any) -> "RowSource":
        """The rows at a slice or at an array of positions."""
        weights = None if self.weights is None else self.weights[index]
        return RowSource(self.rows[index], weights, center=self.center, scale=self.scale, device=self.device)

    def prepared(self, dtype: torch.dtype) -> "RowSource":
        """For repeated passes: a small table is normalised once, and kept on the device in ``dtype``."""
        if self.center is None or is_dask(self.rows) or len(self) > self._block_rows():
            return self
        if dtype not in self._prepared:
            rows = torch.cat([chunk.rows.to(dtype) for chunk in self.chunks(_CHUNK_STEP)])
            self._prepared[dtype] = RowSource(rows, self.weights)
        return self._prepared[dtype]

    def chunks(self, size: int) -> Iterator[Chunk]:
        """Normalised chunks: in float64, or as they are where there is nothing to normalise."""
        for block in self._blocks():
            rows = block.rows.compute() if is_dask(block.rows) else block.rows
            for start in range(0, len(block), size):
                chunk = self._tensor(rows[start : start + size])
                if self.center is not None and self.scale is not None:
                    chunk = (chunk - self.center).mul_(1 / self.scale)
                weights = None if block.weights is None else self._tensor(block.weights[start : start + size])
                yield Chunk(chunk, weights)

    def total(self, summarize: Callable[["RowSource"], Summary]) -> Summary:
        """The sum of ``summarize`` over blocks of rows. Dask's workers each return only their summaries."""
        if not is_dask(self.rows):
            return reduce(operator.add, map(summarize, self._blocks()))
        import dask

        size = self._block_rows()
        task = dask.delayed(_Summarizer(summarize, self.center, self.scale, self.device), traverse=False)
        parts = [
            task(rows, None if self.weights is None else self.weights[place * size : (place + 1) * size])
            for place, rows in enumerate(self.rows.rechunk((size, -1)).to_delayed().ravel())
        ]
        return reduce(operator.add, parts).compute()

    def _block_rows(self) -> int:
        return _CHUNK_STEP * min(max(BLOCK_CELLS // (self.n_columns * _CHUNK_STEP), 1), 256)

    def _blocks(self) -> Iterator["RowSource"]:
        size = self._block_rows()
        return (self.take(slice(start, start + size)) for start in range(0, len(self), size))

    def _tensor(self, values: Tensor | np.ndarray) -> Tensor:
        if isinstance(values, np.ndarray):
            # torch takes neither read-only arrays, negative strides nor every dtype.
            dtype = np.float32 if values.dtype == np.float32 else np.float64
            values = torch.from_numpy(np.require(values, dtype, ["C", "W", "A", "E"]))
        return values.to(self.device)


class _Summarizer:
    """Runs on a Dask worker. As a plain object it is pickled whole, where Dask would take a partial apart."""

    def __init__(
        self, summarize: Callable[[RowSource], Any], center: Any, scale: Any, device: torch.device
    ) -> None:
        self.summarize, self.center, self.scale, self.device = summarize, center, scale, device

    def __call__(self, rows: Any, weights: Any) -> Any:
        return self.summarize(
            RowSource(rows, weights, center=self.center, scale=self.scale, device=self.device)
        )


def is_dask(rows: Any) -> bool:
    return hasattr(rows, "__dask_graph__")
