"""From a fitted model and guide to ArviZ."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyro
import torch
import xarray as xr

from probgraph import __version__
from probgraph.errors import InputError, check_choice
from probgraph.inference.arviz_compat import container, pareto_k
from probgraph.inference.export import DRAW, GraphExport, TableExport, build_groups, numbered
from probgraph.inference.joint import Joint
from probgraph.inference.traces import Program, is_point
from probgraph.inference.variational_draws import draw_corrected, draw_from_guide
from probgraph.models.gtm_likelihood import IndependentRows
from probgraph.models.osbm_edges import Edges
from probgraph.progress import progress_bar
from probgraph.runtime import RandomState, resolve_seed, seeded

MAX_MCMC_NODES = 3_000
MAX_POSTERIOR_BYTES = 4 * 2**30


def sample_posterior(
    model: Program,
    guide: Program,
    data: Any,
    *,
    method: str = "vi",
    draws: int = 1000,
    chains: int = 2,
    warmup: int = 500,
    twin: Program | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    max_observations: int = 10_000,
    random_state: RandomState = None,
    progress: bool = False,
    row_ids: Sequence[Hashable] | None = None,
    columns: Sequence[Hashable] | None = None,
) -> Any:
    """The arguments are those of `PosteriorMixin.sample_posterior`; ``data`` is what the model takes."""
    check_choice("method", method, ("vi", "mcmc"))
    counts = {"draws": draws, "chains": chains, "warmup": warmup, "max_observations": max_observations}
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"{name} must be a whole number of at least 1; got {count!r}.")
    seed, total = resolve_seed(random_state), draws * chains
    device = next(model.buffers()).device if isinstance(model, torch.nn.Module) else None
    with seeded(seed, device), torch.no_grad(), pyro.validation_enabled(False):
        joint = Joint(model, guide, data)
        export = _exporter(joint, max_observations, row_ids, columns)
        _check_request(joint, export, total, dims or {})
        attributes: dict[str, Any] = {"method": method, "probgraph_version": __version__}
        groups = {}
        if method == "mcmc":
            if joint.discrete and data.n > MAX_MCMC_NODES:
                raise InputError(
                    f"MCMC takes at most {MAX_MCMC_NODES:,} nodes; this graph has {data.n:,}. Use method='vi'."
                )
            twin = twin or _built_in_twin(joint, export)
            from probgraph.inference.mcmc import run_chains

            with progress_bar("MCMC", chains * (warmup + draws), progress) as advance:
                values, statistics = run_chains(
                    joint, twin, draws=draws, chains=chains, warmup=warmup, seed=seed, advance=advance
                )
            groups["sample_stats"] = numbered(xr.Dataset({n: (DRAW, s) for n, s in statistics.items()}), {})
        else:
            with progress_bar("Drawing", total, progress) as advance:
                drawn = (draw_corrected if joint.discrete else draw_from_guide)(joint, total, advance)
            values = {
                name: flat.reshape(chains, draws, *flat.shape[1:]) for name, flat in drawn.values.items()
            }
            attributes["pareto_k"] = float(np.median(pareto_k(drawn.log_weights)))
            attributes["pareto_k_of"] = f"{', '.join(drawn.judged)}, given the {', '.join(drawn.given)}"
        with progress_bar("Predicting", total, progress) as advance:
            groups = build_groups(export, joint, values, dims or {}, advance) | groups
    groups["posterior"].attrs = attributes
    return container(groups)


def _exporter(
    joint: Joint,
    max_observations: int,
    row_ids: Sequence[Hashable] | None,
    columns: Sequence[Hashable] | None,
) -> GraphExport | TableExport:
    if isinstance(joint.sites.get("edges", {}).get("fn"), Edges):
        return GraphExport(joint, max_observations)
    if not isinstance(joint.sites.get("rows", {}).get("fn"), IndependentRows):
        raise InputError("sample_posterior takes models built on OSBMModel or GTMModel.")
    if points := [name for name, site in joint.guide_sites.items() if is_point(site)]:
        raise InputError(
            f"{points[0]!r} was fitted as a point, so it has no posterior. Use estimate='bayes'."
        )
    return TableExport(joint, max_observations, row_ids, columns)


def _check_request(
    joint: Joint, export: GraphExport | TableExport, total: int, dims: Mapping[str, Sequence[str]]
) -> None:
    for name, names in dims.items():
        if (
            name not in joint.transforms
            or isinstance(names, str)
            or len(names) != joint.sites[name]["value"].dim()
        ):
            raise InputError(f"dims[{name!r}] must list one name for each dimension of an added latent site.")
    bits = sum(joint.sites[name]["value"].numel() for name in joint.discrete)
    per_draw = bits + 8 * (joint.size + len(export.observed)) + export.observed.nbytes
    if total * per_draw > MAX_POSTERIOR_BYTES:
        raise InputError(
            f"{total:,} draws would take {total * per_draw / 2**30:.1f} GiB, and the limit is "
            f"{MAX_POSTERIOR_BYTES >> 30} GiB. Keep draws × chains to {MAX_POSTERIOR_BYTES // per_draw:,}."
        )


def _built_in_twin(joint: Joint, export: GraphExport | TableExport) -> Program:
    from probgraph.models.twins import GTMTwin, OSBMTwin

    return (OSBMTwin if isinstance(export, GraphExport) else GTMTwin)(joint.model)  # type: ignore[arg-type]
