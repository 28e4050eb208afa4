"""Agreement between two sets of overlapping communities.

Each set is given either as a list of communities (sets or lists of node ids), or as an (n, Q) array or DataFrame
of memberships, which are rounded at one half.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import entr

from probgraph.errors import InputError

__all__ = ["best_match_f1", "bit_error", "overlapping_nmi"]


def overlapping_nmi(truth: Any, found: Any, nodes: int | Iterable[Hashable] | None = None) -> float:
    """McDaid, Greene and Hurley's normalised mutual information (max form), from 0 to 1.

    Nodes in no community count too. Arrays have a row for them; with lists, pass ``nodes`` (all the ids, or
    their number), which otherwise are those that either list names.
    """
    both, rows, columns, n = _overlaps(truth, found, nodes)
    row_entropy, column_entropy = (entr(s / n) + entr(1 - s / n) for s in (rows, columns))
    largest = max(row_entropy.sum(), column_entropy.sum())
    if largest == 0:
        return float((rows == n).any() == (columns == n).any())
    agree = entr(both / n) + entr((n - rows[:, None] - columns + both) / n)
    disagree = entr((rows[:, None] - both) / n) + entr((columns - both) / n)
    # A community says nothing about one that resembles its complement.
    shared = np.where(agree >= disagree, row_entropy[:, None] + column_entropy - agree - disagree, 0.0)
    information = (shared.max(1, initial=0).sum() + shared.max(0, initial=0).sum()) / 2
    return float(min(information / largest, 1.0))


def best_match_f1(truth: Any, found: Any) -> float:
    """Each community's F1 with its best match in the other set, averaged within each set, then over the two.

    Empty communities are left out.
    """
    both, rows, columns, _ = _overlaps(truth, found, None)
    f1 = (2 * both / np.maximum(rows[:, None] + columns, 1))[rows > 0][:, columns > 0]
    if f1.size == 0:
        return float(f1.shape == (0, 0))
    return float((f1.max(1).mean() + f1.max(0).mean()) / 2)


def bit_error(
    truth: Any, found: Any, nodes: int | Iterable[Hashable] | None = None, *, complements: bool = False
) -> float:
    """The share of wrong memberships under the best one-to-one matching of communities.

    The smaller set is padded with empty communities. ``complements`` also lets a community match the
    complement of another, which a full weight matrix cannot tell apart.
    """
    both, rows, columns, n = _overlaps(truth, found, nodes)
    size = max(*both.shape, 1)
    rows, columns = (np.pad(s, (0, size - len(s))) for s in (rows, columns))
    wrong = rows[:, None] + columns - 2 * np.pad(both, [(0, size - side) for side in both.shape])
    if complements:
        wrong = np.minimum(wrong, n - wrong)
    return float(wrong[linear_sum_assignment(wrong)].sum() / (n * size))


def _overlaps(truth: Any, found: Any, nodes: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Sizes of all intersections, sizes of both sets' communities, and the number of nodes."""
    covers = (truth, found)
    if all(hasattr(cover, "shape") and not isinstance(cover, pd.DataFrame) for cover in covers):
        first, second = map(_rounded, covers)
        if len(first) != len(second):
            raise InputError(f"The memberships have {len(first):,} and {len(second):,} rows.")
        n = len(first)
        first, second = sparse.csc_array(first, dtype=float), sparse.csc_array(second, dtype=float)
    else:
        row_of: dict[Hashable, int] = {}
        members = [_rows_of_members(cover, row_of) for cover in covers]
        n = len(row_of)
        if nodes is not None:
            n = int(nodes) if isinstance(nodes, int | np.integer) else len(set(nodes))
            if n < len(row_of):
                raise InputError(f"The communities name {len(row_of):,} nodes, but nodes gives only {n:,}.")
        first, second = (_indicator(groups, n) for groups in members)
    return (first.T @ second).toarray(), first.sum(0), second.sum(0), max(n, 1)


def _rounded(memberships: Any) -> np.ndarray:
    array = np.asarray(memberships.toarray() if sparse.issparse(memberships) else memberships, dtype=float)
    if array.ndim != 2 or not ((array >= 0) & (array <= 1 + 1e-6)).all():
        raise InputError("Memberships must be an (n, Q) array of numbers from 0 to 1.")
    return array > 0.5


def _rows_of_members(cover: Any, row_of: dict[Hashable, int]) -> list[set[int]]:
    """Numbers the node ids as they are met. An array's ids are its row numbers, a DataFrame's its index."""
    if hasattr(cover, "shape"):
        ids = cover.index if isinstance(cover, pd.DataFrame) else range(cover.shape[0])
        rows = np.array([row_of.setdefault(node, len(row_of)) for node in ids], dtype=int)
        return [set(rows[column]) for column in _rounded(cover).T]
    communities = list(cover)
    if not all(isinstance(group, Collection) and not isinstance(group, str) for group in communities):
        raise InputError("Give communities as a list of sets of node ids, or as an (n, Q) array.")
    return [{row_of.setdefault(node, len(row_of)) for node in group} for group in communities]


def _indicator(groups: list[set[int]], n: int) -> sparse.csc_array:
    rows = np.array([row for group in groups for row in group], dtype=int)
    starts = np.cumsum([0, *map(len, groups)])
    return sparse.csc_array((np.ones(len(rows)), rows, starts), shape=(n, len(groups)))
