"""From an estimator's settings to a fitted model and guide."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from probgraph.errors import InputError, check_choice
from probgraph.inference.osbm_amortized import STEPS, train_encoder
from probgraph.inference.osbm_search import Run, Search, begin
from probgraph.inference.osbm_selection import select_clusters
from probgraph.inference.osbm_starts import KINDS, Starts
from probgraph.inference.osbm_updates import Problem
from probgraph.inference.svi import maximize_elbo
from probgraph.models.osbm import OSBMGuide, OSBMModel
from probgraph.models.osbm_data import GraphData
from probgraph.models.osbm_edges import check_pairwise_size
from probgraph.progress import progress_bar

if TYPE_CHECKING:
    from probgraph.estimators.osbm import OSBM

MAX_ENCODED_NODES = 200_000


@dataclass
class Fitted:
    model: OSBMModel
    guide: OSBMGuide
    history: list[float]
    converged: bool
    start: str
    evidence: dict[int, float]
    pruned: dict[str, int]


def check_settings(osbm: "OSBM") -> None:
    """Those that the model and the guide do not check themselves."""
    check_choice("guide", osbm.guide, ("free", "graph"))
    check_choice("method", osbm.method, ("auto", "cavi", "svi"))
    if isinstance(osbm.init, str):
        check_choice("init", osbm.init, KINDS)
    if not (osbm.n_clusters == "auto" if isinstance(osbm.n_clusters, str) else _is_count(osbm.n_clusters)):
        raise InputError(f"n_clusters must be 'auto' or a positive whole number; got {osbm.n_clusters!r}.")
    for name in ("max_iter", "n_init", "max_clusters"):
        if not _is_count(getattr(osbm, name)):
            raise InputError(f"{name} must be a positive whole number; got {getattr(osbm, name)!r}.")
    if not (isinstance(osbm.tol, Real) and 0 <= float(osbm.tol) < np.inf):
        raise InputError(f"tol must be zero or more; got {osbm.tol!r}.")
    if osbm.guide == "graph" and osbm.method == "cavi":
        raise InputError("guide='graph' has no closed-form updates. Use method='auto'.")


def build(osbm: "OSBM", n_clusters: int, data: GraphData) -> tuple[OSBMModel, OSBMGuide]:
    """An unfitted model, and a guide without an encoder."""
    model = OSBMModel(n_clusters, osbm.structure, osbm.weight_scale, osbm.proportion_prior).to(data.device)
    model.prepare(data)
    return model, OSBMGuide(n_clusters, osbm.bound, osbm.estimate, n_candidates=osbm.n_candidates)


def new_encoder(model: OSBMModel, data: GraphData) -> torch.nn.Module:
    from probgraph.nn.membership_encoder import MembershipEncoder  # loads PyG

    return MembershipEncoder(data, model.n_clusters, model.layout.assortative)


def fit_settings(osbm: "OSBM", data: GraphData, seed: int) -> Fitted:
    """The caller seeds torch."""
    _check_graph(osbm, data)
    given = None if isinstance(osbm.init, str) else _given_start(osbm, data)
    is_auto = isinstance(osbm.n_clusters, str) and given is None
    size = (
        given.shape[1]
        if given is not None
        else min(osbm.max_clusters, data.n // 2)
        if is_auto
        else osbm.n_clusters
    )
    problem = Problem.of(*build(osbm, int(size), data), data)
    # An encoder of assortative clusters does better from scratch than from a free fit.
    from_scratch = (
        osbm.guide == "graph" and problem.layout.assortative and given is None and osbm.init == "all"
    )

    run: Run | None = None
    evidence: dict[int, float] = {}
    pruned: dict[str, int] = {}
    with torch.no_grad(), progress_bar("Fitting", None, osbm.progress) as advance:
        search = Search(Starts(data, seed), osbm.max_iter, osbm.tol, advance)
        if given is not None:
            run = search.finish(begin(problem, "given", given))
        elif is_auto:
            run, evidence, pruned = select_clusters(search, problem, osbm.init, osbm.n_init, int(size))
            problem = problem.with_clusters(run.updates.layout.n_clusters)
            if (problem.bound, problem.bayes) != ("pattern", True):
                run = search.finish(begin(problem, run.kind, run.updates.factor.mean))
        elif not from_scratch:
            run = search.best(problem, osbm.init, osbm.n_init)

    model, guide = build(osbm, problem.layout.n_clusters, data)
    if osbm.guide == "graph" and model.n_clusters:
        guide.encoder, steps = new_encoder(model, data), min(osbm.max_iter, STEPS)
        with (
            torch.enable_grad(),
            progress_bar("Training the graph guide", steps - 1, osbm.progress) as advance,
        ):
            updates = train_encoder(
                guide.encoder, problem, None if run is None else run.updates, steps, advance
            )
        updates.write_to(guide)
        history, converged = updates.history, updates.converged
    elif osbm.method == "svi":
        assert run is not None
        begin(problem, run.kind, run.logits.sigmoid()).updates.write_to(guide)
        history, converged = maximize_elbo(
            model, guide, data, max_iter=osbm.max_iter, tol=osbm.tol, progress=osbm.progress
        )
    else:
        assert run is not None
        run.updates.write_to(guide)
        history, converged = run.updates.history, run.updates.converged
    return Fitted(model, guide, history, converged, "random" if run is None else run.kind, evidence, pruned)


def _check_graph(osbm: "OSBM", data: GraphData) -> None:
    if osbm.bound == "pairwise":
        check_pairwise_size(data.n, "bound='pairwise'", "Use bound='pattern', which is linear in the edges.")
    if osbm.guide == "graph" and data.n > MAX_ENCODED_NODES:
        raise InputError(
            f"guide='graph' takes at most {MAX_ENCODED_NODES:,} nodes; this graph has {data.n:,}. Use guide='free'."
        )
    if not data.edges.shape[1]:
        raise InputError("The graph has no edges between distinct nodes, so there is nothing to cluster.")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _given_start(osbm: "OSBM", data: GraphData) -> np.ndarray:
    init = osbm.init
    if isinstance(init, pd.DataFrame) and set(init.index) == set(data.nodes):
        init = init.loc[list(data.nodes)]
    try:
        start = np.array(init.tolist() if isinstance(init, torch.Tensor) else init, dtype=float)
    except (TypeError, ValueError):
        start = np.zeros(0)
    width = start.shape[-1] if isinstance(osbm.n_clusters, str) and start.ndim == 2 else osbm.n_clusters
    if start.shape != (data.n, width) or not ((start >= 0) & (start <= 1)).all():
        raise InputError(
            f"init must be one of {', '.join(map(repr, KINDS))}, or memberships from 0 to 1 of shape "
            f"({data.n}, {width}); got shape {start.shape}."
        )
    return start
