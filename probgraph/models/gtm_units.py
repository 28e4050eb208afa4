"""The centre and scale that put a table into the GTM's normalised units."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probgraph.errors import InputError

# A standard deviation this small beside the mean is the rounding of a constant column.
_ROUNDING = 1e-14


@dataclass(frozen=True)
class ColumnMoments:
    """Each column's weighted count of known cells, mean and sum of squared deviations. Parts can be added."""

    count: Tensor
    mean: Tensor
    deviations: Tensor

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor | None = None) -> "ColumnMoments":
        rows = rows.double()
        weights = rows.new_ones(len(rows)) if weights is None else weights.double()
        count, total, missing = weights.sum().expand(rows.shape[1]), weights @ rows, None
        if not total.isfinite().all():
            refuse_infinities(rows)
            missing = rows.isnan()
            count, total = weights @ (~missing).double(), weights @ rows.masked_fill(missing, 0)
        mean = (total / count).nan_to_num(nan=0)
        centered = rows - mean if missing is None else (rows - mean).masked_fill_(missing, 0)
        return cls(count, mean, weights @ centered.square_())

    def __add__(self, other: "ColumnMoments") -> "ColumnMoments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = (other.count / count).nan_to_num(nan=0)
        deviations = self.deviations + other.deviations + gap.square() * self.count * share
        return ColumnMoments(count, self.mean + share * gap, deviations)

    def scale(self, standardize: bool) -> Tensor:
        """(D,): each column's standard deviation, or for all of them the root of the mean variance."""
        if (self.count == 0).any():
            column = int((self.count == 0).nonzero()[0])
            raise InputError(f"Column {column} (counting from 0) has only missing values. Drop it.")
        spread = (self.deviations / self.count).sqrt()
        if not spread.square().sum().isfinite():
            raise InputError("The values are too large to square (beyond about 1e150). Rescale them.")
        varies = spread > _ROUNDING * self.mean.abs()
        if not varies.any():
            raise InputError("All rows are identical, so there is nothing to map.")
        if standardize:
            return torch.where(varies, spread, 1)
        return (spread * varies).square().mean().sqrt().expand_as(spread).clone()


def refuse_infinities(rows: Tensor) -> None:
    infinite = rows.isinf()
    if infinite.any():
        column = int(infinite.any(0).nonzero()[0])
        raise InputError(
            f"Column {column} (counting from 0) holds infinity. Replace it by NaN to treat it as missing."
        )
