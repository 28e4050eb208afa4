"""First guesses at the memberships. The start decides the result, and each kind wins on some graphs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import FastICA, non_negative_factorization
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.extmath import randomized_svd

from probgraph.models.osbm_data import GraphData

KINDS = ("all", "hubs", "spectral", "nmf")
_MEMBER_SHARE = 0.25
_LARGE = 50_000  # nodes


class Start(NamedTuple):
    kind: str
    memberships: Callable[[], np.ndarray]
    """Computes the (N, Q) guess, which a search that ends early never asks for."""
    diagonal_first: bool = False
    """Whether to begin with some iterations at a diagonal W."""


class Starts:
    """The starts for one graph, at any number of clusters."""

    def __init__(self, data: GraphData, seed: int) -> None:
        self.adjacency, self.directed, self.n = data.to_scipy(), data.directed, data.n
        self.is_large = data.n > _LARGE
        self.random = np.random.default_rng(seed)
        self._embeddings: dict[bool, tuple[np.ndarray, np.ndarray]] = {}

    def of_kind(self, kind: str, n_clusters: int, assortative: bool, rounds: int = 1) -> Iterator[Start]:
        """The likeliest to win come first. A large graph gets one start of each kind, without warm-up."""
        one_sided = assortative or not self.directed
        for turn in range(rounds):
            listed = [
                Start("spectral", partial(self.unmixed, n_clusters, one_sided, shrink=True, turn=turn)),
                Start("nmf", partial(self.nmf, n_clusters, raw=False, turn=turn), True),
                Start("hubs", partial(self.hubs, n_clusters, turn)),
                Start("spectral", partial(self.unmixed, n_clusters, one_sided, shrink=False, turn=turn)),
                Start("spectral", partial(self.grouped, n_clusters, one_sided, spare=turn % 2 == 1)),
                Start("nmf", partial(self.nmf, n_clusters, raw=True, turn=turn + 1), True),
                Start("hubs", partial(self.hubs, n_clusters, turn + 1)),
            ]
            if kind == "all" and self.is_large:
                listed = [start._replace(diagonal_first=False) for start in listed[:3]]
            wanted = [kind] if kind != "all" else ["spectral", "nmf", *["hubs"] * (not assortative)]
            yield from (start for start in listed if start.kind in wanted)

    def unmixed(self, n_clusters: int, one_sided: bool, shrink: bool, turn: int) -> np.ndarray:
        """Independent components of the spectral embedding.

        The logits are linear in each node's bits, and the bits are independent and mostly zero, so the most
        skewed directions are the clusters. ``shrink`` evens out the lengths, which overlaps inflate.
        """
        points = self._points(n_clusters + shrink, one_sided, shrink)
        points -= points.mean(0)
        variances, axes = np.linalg.eigh(points.T @ points / self.n)
        kept = np.flatnonzero(variances > 1e-10 * variances[-1] + 1e-20)[-n_clusters:]
        sources = points @ (axes[:, kept] / np.sqrt(variances[kept]))
        contrast = "logcosh" if turn % 2 else _skewness
        unmixing = FastICA(whiten=False, fun=contrast, max_iter=60, tol=1e-3, random_state=self._seed())
        # A graph with no skewed direction, such as one edge, defeats the rotation: the axes then serve.
        with _roughly(), suppress(ValueError):
            sources = unmixing.fit(self._sample(sources)).transform(sources)
        return _padded(_upper_groups(sources * np.sign((sources * sources * sources).sum(0))), n_clusters)

    def grouped(self, n_clusters: int, one_sided: bool, spare: bool) -> np.ndarray:
        """k-means on the spectral embedding. A spare group takes the nodes that belong to nothing."""
        points = self._points(n_clusters, one_sided, shrink=True)
        with _roughly():
            means = KMeans(min(n_clusters + spare, self.n), n_init=2, random_state=self._seed())
            means.fit(self._sample(points))
        order = np.argsort(-np.linalg.norm(means.cluster_centers_, axis=1))
        return _padded(means.predict(points)[:, None] == order, n_clusters)

    def nmf(self, n_clusters: int, raw: bool, turn: int) -> np.ndarray:
        """A non-negative factorisation of the symmetrised matrix: groups that link among themselves."""
        return self.groups_in(self._symmetric if raw else _regularized(self._symmetric), n_clusters, turn)

    def groups_in(self, matrix: sparse.csr_array, n_clusters: int, turn: int = 0) -> np.ndarray:
        sources, targets = self._factorize(matrix, n_clusters, turn)
        factors = np.sqrt(sources * targets)
        # The largest value grows with the graph and its hubs, so compare with a member's typical one.
        typical = (factors**2).sum(0) / factors.sum(0).clip(1e-30)
        return _padded(factors > _MEMBER_SHARE * typical, n_clusters)

    def hubs(self, n_clusters: int, turn: int) -> np.ndarray:
        """A factorisation of the directed matrix at half the rank: groups of sources, and their targets."""
        sources, targets = self._factorize(self.adjacency, (n_clusters + 1) // 2, turn)
        return _padded(np.stack([_members(sources), _members(targets)], 2).reshape(self.n, -1), n_clusters)

    @cached_property
    def _symmetric(self) -> sparse.csr_array:
        return self.adjacency.maximum(self.adjacency.T) if self.directed else self.adjacency

    def _seed(self) -> int:
        return int(self.random.integers(2**31))

    def _sample(self, points: np.ndarray) -> np.ndarray:
        return points[self.random.choice(self.n, _LARGE)] if self.is_large else points

    def _points(self, rank: int, one_sided: bool, shrink: bool) -> np.ndarray:
        """Each node's place as a source and, unless ``one_sided``, as a target."""
        known = self._embeddings.get(one_sided)
        if known is None or known[0].shape[1] < min(rank, self.n):
            matrix = _regularized(self._symmetric if one_sided else self.adjacency)
            known = self._embeddings[one_sided] = self._leading_directions(matrix, min(rank, self.n))
        sides = [side[:, :rank].astype(float) for side in known[: 2 - one_sided]]
        if shrink:
            lengths = [np.linalg.norm(side, axis=1, keepdims=True) for side in sides]
            sides = [side / (length + length.mean()) for side, length in zip(sides, lengths, strict=True)]
        return np.hstack(sides)

    def _leading_directions(self, matrix: sparse.csr_array, rank: int) -> tuple[np.ndarray, np.ndarray]:
        left, values, right = randomized_svd(
            matrix, rank, n_oversamples=6, n_iter=10, random_state=self._seed()
        )
        return left * values, right.T * values

    def _factorize(self, matrix: sparse.csr_array, rank: int, turn: int) -> tuple[np.ndarray, np.ndarray]:
        with _roughly():
            sources, targets, _ = non_negative_factorization(
                matrix,
                n_components=min(rank, self.n),
                init="random" if turn else "nndsvd",
                max_iter=20 if self.is_large else 40,
                tol=1e-3,
                random_state=self._seed(),
            )
        return sources, targets.T


@contextmanager
def _roughly() -> Iterator[None]:
    """A start need not converge, and on a degenerate graph may hold NaN, which counts as no membership."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def _skewness(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return x * x, 2 * x.mean(-1)


def _upper_groups(sources: np.ndarray) -> np.ndarray:
    """Two-means on each standardised column."""
    threshold = np.full(sources.shape[1], 0.5)
    for _ in range(8):
        upper = sources > threshold
        count, total = upper.sum(0), (sources * upper).sum(0)
        threshold = (total / count.clip(1) + (sources.sum(0) - total) / (len(sources) - count).clip(1)) / 2
    return sources > threshold


def _regularized(matrix: sparse.csr_array) -> sparse.csr_array:
    """Divide by the roots of the degrees, each raised by the mean degree."""
    rows, columns = ((degrees + degrees.mean()) ** -0.5 for degrees in (matrix.sum(1), matrix.sum(0)))
    values = matrix.data * np.repeat(rows, np.diff(matrix.indptr)) * columns[matrix.indices]
    return sparse.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def _members(factors: np.ndarray) -> np.ndarray:
    return factors > _MEMBER_SHARE * factors.max(0)


def _padded(members: np.ndarray, n_clusters: int) -> np.ndarray:
    return np.pad(members[:, :n_clusters], ((0, 0), (0, max(0, n_clusters - members.shape[1]))))
