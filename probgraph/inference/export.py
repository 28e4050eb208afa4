"""Draws as labelled xarray groups: what each model's variables, observations and names are."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
import xarray as xr

from probgraph.inference.alignment import align_clusters
from probgraph.inference.joint import Joint
from probgraph.models.osbm_weights import augment

Draws = dict[str, np.ndarray]
"""Each site's values, (chain, draw, ...)."""

DRAW = ("chain", "draw")
# The subset depends on the data's size alone, so that az.compare sees the same one for every model.
_SUBSET_SEED = 0


def _coordinate(names: Sequence[Hashable]) -> np.ndarray:
    """Whole numbers stay numbers. Anything else becomes text, which netCDF can hold."""
    if all(isinstance(name, Integral) and abs(int(name)) < 2**63 for name in names):
        return np.array(names, dtype=np.int64)
    return np.array([str(name) for name in names], dtype=object)


def _subset(total: int, size: int) -> np.ndarray:
    if total <= size:
        return np.arange(total)
    return np.sort(np.random.default_rng(_SUBSET_SEED).choice(total, size, replace=False))


class GraphExport:
    site, unit = "edges", "pair"

    def __init__(self, joint: Joint, max_observations: int) -> None:
        self.joint, data = joint, joint.data
        self.layout, self.total = joint.sites["edges"]["fn"].layout, data.n_pairs
        source, target = self.pairs = _observed_pairs(data, _subset(data.n_pairs, max_observations))
        edges = data.edges.cpu().numpy()
        self.observed = np.isin(source * data.n + target, edges[0] * data.n + edges[1]).astype(np.int8)
        nodes, clusters = _coordinate(data.nodes), np.arange(self.layout.n_clusters)
        sides = _coordinate([*clusters, "bias"])
        self.coords = {"node": nodes, "cluster": clusters, "sender": sides, "receiver": sides}
        self.dims = {
            "weights": ("sender", "receiver"),
            "proportions": ("cluster",),
            "memberships": ("node", "cluster"),
        }
        self.observed_dims: tuple[str, ...] = ("pair",)
        self.observed_coords: dict[str, Any] = {
            "pair": np.arange(len(source)),
            "source": ("pair", nodes[source]),
            "target": ("pair", nodes[target]),
        }

    def pointwise(self, edges: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """One draw's log-likelihood and replicate of the kept pairs."""
        source, target = torch.from_numpy(self.pairs).to(edges.weights.device)
        senders, receivers = augment(edges.memberships[source]), augment(edges.memberships[target])
        logits = (senders @ self.layout.to_matrix(edges.weights) * receivers).sum(1)
        if edges.offset is not None:
            logits = logits + edges.offset.expand(edges.event_shape)[source, target]
        signs = 2 * torch.from_numpy(self.observed).to(logits) - 1
        return torch.nn.functional.logsigmoid(signs * logits), logits.sigmoid().bernoulli().to(torch.int8)

    def variables(self, draws: Draws) -> Draws:
        """W̃ as a matrix, and the clusters labelled as in the fit."""
        draws = draws | {"weights": self.layout.to_matrix(torch.from_numpy(draws["weights"])).numpy()}
        names = ("memberships", "weights", "proportions")
        # How an added site for each cluster follows a relabelling is unknown, so such draws stay as they are.
        added = [values for name, values in draws.items() if name not in names]
        if "proportions" not in draws or any(self.layout.n_clusters in values.shape[2:] for values in added):
            return draws
        reference = self.joint.guide_sites["memberships"]["fn"].mean.cpu().numpy()
        memberships, weights, proportions = (draws[name] for name in names)
        aligned = align_clusters(
            memberships, weights, proportions, reference, complements=not self.layout.assortative
        )
        return draws | dict(zip(names, aligned, strict=True))


def _observed_pairs(data: Any, ranks: np.ndarray) -> np.ndarray:
    """The (2, n) rows of the pairs with these ranks among the observed pairs, without listing all pairs."""
    lengths = np.full(data.n, data.n - 1) if data.directed else np.arange(data.n)[::-1]
    starts = np.cumsum(lengths) - lengths
    source, target = data.unobserved.cpu().numpy()
    hidden = np.sort(starts[source] + target - ((target > source) if data.directed else source + 1))
    positions = ranks + np.searchsorted(hidden - np.arange(len(hidden)), ranks, side="right")
    source = np.searchsorted(starts, positions, side="right") - 1
    within = positions - starts[source]
    return np.stack([source, within + ((within >= source) if data.directed else source + 1)])


class TableExport:
    site, unit = "rows", "row"

    def __init__(
        self,
        joint: Joint,
        max_observations: int,
        ids: Sequence[Hashable] | None,
        columns: Sequence[Hashable] | None,
    ) -> None:
        rows = joint.sites["rows"]["value"]
        self.scale = joint.model.scale.cpu().numpy()  # type: ignore[attr-defined]
        # A row with no known cell has likelihood 1 under every draw, which az.loo cannot take.
        usable = (~rows.isnan().all(1)).nonzero()[:, 0].cpu().numpy()
        self.total, n_columns = len(usable), rows.shape[1]
        kept = usable[_subset(self.total, min(max_observations, max(2 * max_observations // n_columns, 1)))]
        self.rows = rows[kept]
        self.observed = self.rows.cpu().numpy()
        self.coords = {"feature": _coordinate(range(n_columns) if columns is None else columns)}
        self.dims: dict[str, tuple[str, ...]] = {"weights": ("basis", "feature")}
        if (self.scale != self.scale[0]).any():
            self.dims["precision"] = ("feature",)
        self.observed_dims: tuple[str, ...] = ("row", "feature")
        self.observed_coords: dict[str, Any] = {
            "row": kept if ids is None else _coordinate(ids)[kept],
            **self.coords,
        }

    def pointwise(self, table: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return table.row_log_prob(self.rows), table.row.sample((len(self.rows),))

    def variables(self, draws: Draws) -> Draws:
        """In the data's units, like the estimator's own attributes."""
        precision = draws["precision"][..., None] / self.scale**2
        precision = precision if "precision" in self.dims else precision[..., 0]
        return draws | {"weights": draws["weights"] * self.scale, "precision": precision}


def build_groups(
    export: GraphExport | TableExport,
    joint: Joint,
    draws: Draws,
    dims: Mapping[str, Sequence[str]],
    advance: Callable[[], None],
) -> dict[str, xr.Dataset]:
    shape, like = draws["weights"].shape[:2], joint.sites["weights"]["value"]
    log_likelihood = np.empty((*shape, len(export.observed)))
    replicates = np.empty((*shape, *export.observed.shape), dtype=export.observed.dtype)
    for index in np.ndindex(shape):
        sites = joint.run({name: torch.tensor(values[index]).to(like) for name, values in draws.items()})
        densities, replicate = export.pointwise(sites[export.site]["fn"])
        log_likelihood[index], replicates[index] = densities.cpu().numpy(), replicate.cpu().numpy()
        advance()

    dims = {**export.dims, **dims}
    posterior = xr.Dataset(
        {
            name: (
                (*DRAW, *dims.get(name, [f"{name}_dim_{axis}" for axis in range(values.ndim - 2)])),
                values,
            )
            for name, values in export.variables(draws).items()
        }
    )
    observed = export.observed_dims
    groups = {
        "posterior": numbered(posterior, export.coords),
        "log_likelihood": xr.Dataset({export.site: ((*DRAW, export.unit), log_likelihood)}),
        "posterior_predictive": xr.Dataset({export.site: ((*DRAW, *observed), replicates)}),
        "observed_data": xr.Dataset({export.site: (observed, export.observed)}),
    }
    for name in ("log_likelihood", "posterior_predictive", "observed_data"):
        groups[name] = numbered(groups[name], export.observed_coords)
        groups[name].attrs = {"kept": len(export.observed), "total": export.total}
    return groups


def numbered(dataset: xr.Dataset, coords: Mapping[str, Any]) -> xr.Dataset:
    """Attach the coordinates that apply, and number every other dimension."""
    fitting = {n: c for n, c in coords.items() if (c[0] if isinstance(c, tuple) else n) in dataset.dims}
    return dataset.assign_coords({**{dim: np.arange(size) for dim, size in dataset.sizes.items()}, **fitting})
