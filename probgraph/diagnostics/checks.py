"""Posterior predictive checks: do data drawn from the fit look like the real data?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from scipy import sparse

from probgraph.inference.traces import run_with
from probgraph.models.gtm_likelihood import normalize
from probgraph.models.osbm_data import GraphData, pair_matrix

N_REPLICATES = 200
_BINS = 30
_POWER_ITERATIONS = 15


@dataclass(frozen=True)
class Check:
    """One statistic of the data and of each replicate. The data's may vary with the draw too."""

    name: str
    observed: np.ndarray
    replicated: np.ndarray
    small_is_fine: bool = False

    @property
    def p_value(self) -> float:
        """The share of replicates above the data, ties counting half."""
        return float(np.mean((np.sign(self.replicated - self.observed) + 1) / 2))

    @property
    def failed(self) -> bool:
        """Far out on both counts, so that several checks of a right model rarely raise an alarm."""
        gaps = self.replicated - self.observed
        if self.small_is_fine and gaps.mean() > 0:
            return False
        return bool(min(self.p_value, 1 - self.p_value) <= 0.01 and abs(gaps.mean()) > 3.5 * gaps.std())


@dataclass(frozen=True)
class Histogram:
    """Counts of the data (B,) and of each replicate (R, B) in the same bins."""

    name: str
    edges: np.ndarray
    observed: np.ndarray
    replicated: np.ndarray


def _histogram(
    name: str, observed: np.ndarray, replicated: list[np.ndarray], whole: bool = False
) -> Histogram:
    pooled = np.concatenate([observed, *replicated[:5]])
    edges = np.histogram_bin_edges(pooled, _BINS)
    if whole:
        step = np.ceil((pooled.max() + 1) / _BINS)
        edges = np.arange(-0.5, pooled.max() + step, step)
    counts = np.array([np.histogram(values, edges)[0] for values in (observed, *replicated)])
    return Histogram(name, edges, counts[0], counts[1:])


def _chosen_draws(draws: xr.Dataset) -> Iterator[dict[str, np.ndarray]]:
    shape = draws.sizes["chain"], draws.sizes["draw"]
    total = shape[0] * shape[1]
    arrays = {str(name): values.to_numpy() for name, values in draws.items()}
    for flat in np.linspace(0, total - 1, min(total, N_REPLICATES), dtype=int):
        yield {name: values[np.unravel_index(flat, shape)] for name, values in arrays.items()}


def check_graph(model: Any, data: GraphData, posterior: xr.Dataset) -> tuple[list[Check], list[Histogram]]:
    """Whole graphs are drawn, and compared on the observed pairs."""
    hidden = pair_matrix(data.unobserved, data.n, data.directed)
    real = data.to_scipy()
    statistics, degrees = _summarize_graph(real, data.directed)

    def replicate(edges: Any) -> sparse.csr_array:
        matrix = pair_matrix(edges.sample().to_sparse().indices(), data.n, directed=True)
        return matrix - matrix * hidden

    replicates, leftovers = [], []
    for draw in _chosen_draws(posterior):
        values = {name: torch.tensor(value).to(model.anchor) for name, value in draw.items()}
        values["weights"] = model.layout.to_free(values["weights"])
        edges = run_with(model, values, data)["edges"]["fn"]
        first, second = replicate(edges), replicate(edges)
        replicates.append(_summarize_graph(first, data.directed))
        # A second replicate stands in for the edge probabilities, which would be a dense matrix.
        leftovers.append([_spectral_norm(graph - second) for graph in (real, first)])
    checks = [
        Check(name, np.array([value]), np.array([found[name] for found, _ in replicates]))
        for name, value in statistics.items()
    ]
    in_data, in_replicates = np.transpose(leftovers)
    checks.append(Check("strongest pattern in the residuals", in_data, in_replicates, small_is_fine=True))
    histograms = [
        _histogram(name, values, [found[name] for _, found in replicates], whole=True)
        for name, values in degrees.items()
    ]
    return checks, histograms


def _summarize_graph(
    matrix: sparse.csr_array, directed: bool
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    matrix = matrix.astype(np.int32)
    axes = {"out-degree": 1, "in-degree": 0} if directed else {"degree": 0}
    degrees = {name: matrix.sum(axis).astype(np.int32) for name, axis in axes.items()}
    n_arcs = float(matrix.sum())
    statistics = {"number of edges": n_arcs if directed else n_arcs / 2}
    statistics |= {f"spread of {name}s": float(values.std()) for name, values in degrees.items()}
    if directed:
        statistics["reciprocity"] = float((matrix * matrix.T).sum()) / max(n_arcs, 1)
    statistics["number of triangles"] = count_triangles(matrix)
    return statistics, degrees


def _spectral_norm(matrix: sparse.csr_array) -> float:
    """By a fixed number of power iterations: a missed cluster stands out at once, and noise need not converge."""
    vector, transposed = np.random.default_rng(0).normal(size=matrix.shape[0]), matrix.T
    for _ in range(_POWER_ITERATIONS):
        vector = transposed @ (matrix @ (vector / (np.linalg.norm(vector) or 1)))
    return float(np.linalg.norm(vector) ** 0.5)


def count_triangles(matrix: sparse.csr_array) -> float:
    """Whatever the arcs' directions. Pointing each edge at its busier end keeps the product sparse."""
    linked = ((matrix + matrix.T) > 0).astype(np.int32)
    order = np.argsort(linked.sum(0))
    upward = sparse.triu(linked[order][:, order], format="csr")
    return float(((upward @ upward) * upward).sum())


def check_table(
    model: Any, posterior: xr.Dataset, predictive: xr.Dataset, observed: xr.Dataset
) -> tuple[list[Check], list[Histogram]]:
    """Each draw's replicate has the data's missing cells, and both are measured against that draw's map."""
    rows, columns = observed["rows"].to_numpy(), observed["feature"].to_numpy()
    tables, distances = [], []
    for draw in _chosen_draws(posterior[["weights"]].assign(rows=predictive["rows"])):
        tables.append(np.where(np.isnan(rows), np.nan, draw["rows"]))
        distances.append([_distances(model, draw["weights"], table) for table in (rows, tables[-1])])
    real, replicated = np.array(distances).transpose(1, 0, 2)
    checks = [
        Check(f"{name} distance to the map", np.quantile(real, level, 1), np.quantile(replicated, level, 1))
        for name, level in (("median", 0.5), ("99th percentile of the", 0.99))
    ]
    cells = np.stack([rows, *tables]).transpose(2, 0, 1)
    known = {name: part[:, ~np.isnan(part[0])] for name, part in zip(columns, cells, strict=True)}
    gaps = {name: _distribution_gaps(part) for name, part in known.items() if part.size}
    largest = np.max(list(gaps.values()), axis=0)
    # Only a large gap is a misfit: a flexible map follows the data more closely than a replicate does.
    checks.append(Check("largest gap in a column's distribution", largest[:1], largest[1:], True))
    worst = sorted(gaps, key=lambda name: -gaps[name][0])[:5]
    return checks, [
        _histogram("distance to the map", real[0], list(replicated)),
        *(_histogram(f"column {name}", known[name][0], list(known[name][1:])) for name in worst),
    ]


def _distances(model: Any, weights: np.ndarray, table: np.ndarray) -> np.ndarray:
    """To the nearest centre, over each row's known cells, in the model's normalised units."""
    centers = model.basis_matrix @ (torch.tensor(weights).to(model.scale) / model.scale)
    rows, known = normalize(torch.tensor(table).to(model.scale), model.center, model.scale)
    lengths = centers.square().sum(1) if known is None else known @ centers.square().T
    squares = (lengths - 2 * rows @ centers.T).amin(1) + rows.square().sum(1)
    return squares.clamp(min=0).sqrt().cpu().numpy()


def _distribution_gaps(samples: np.ndarray) -> np.ndarray:
    """The Kolmogorov–Smirnov distance of each sample from the pooled replicates, at their percentiles."""
    levels = np.linspace(0.01, 0.99, 99)
    cuts = np.quantile(samples[1:], levels)
    shares = np.array([np.searchsorted(np.sort(sample), cuts) for sample in samples]) / samples.shape[1]
    return np.abs(shares - levels).max(1)
