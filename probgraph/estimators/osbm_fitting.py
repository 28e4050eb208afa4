"""From an estimator's settings to a fitted model and guide."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from probgraph.errors import InputError, check_choice
from probgraph.inference.osbm_amortized import STEPS, fit_globals, train_encoder
from probgraph.inference.osbm_search import Run, Search, begin, spare_clusters
from probgraph.inference.osbm_selection import Selection, select_clusters
from probgraph.inference.osbm_starts import KINDS, Starts
from probgraph.inference.osbm_updates import Problem
from probgraph.inference.svi import maximize_elbo
from probgraph.models.osbm import MAX_CLUSTERS, OSBMGuide, OSBMModel
from probgraph.models.osbm_data import GraphData
from probgraph.models.osbm_edges import check_pairwise_size
from probgraph.progress import progress_bar

if TYPE_CHECKING:
    from probgraph.estimators.osbm import OSBM
    from probgraph.nn.membership_encoder import MembershipEncoder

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
    if (most := int(osbm.max_clusters if osbm.n_clusters == "auto" else osbm.n_clusters)) > MAX_CLUSTERS:
        raise InputError(f"A block model takes at most {MAX_CLUSTERS} clusters; got {most:,}.")
    if not (isinstance(osbm.tol, Real) and 0 <= float(osbm.tol) < np.inf):
        raise InputError(f"tol must be zero or more; got {osbm.tol!r}.")
    if osbm.guide == "graph" and osbm.method == "cavi":
        raise InputError("guide='graph' has no closed-form updates. Use method='auto'.")


def build(osbm: "OSBM", n_clusters: int, data: GraphData) -> tuple[OSBMModel, OSBMGuide]:
    """An unfitted model, and a guide without an encoder."""
    model = OSBMModel(n_clusters, osbm.structure, osbm.weight_scale, osbm.proportion_prior).to(data.device)
    model.prepare(data)
    return model, OSBMGuide(n_clusters, osbm.bound, osbm.estimate, n_candidates=osbm.n_candidates)


def new_encoder(data: GraphData, n_clusters: int, own_signal: bool) -> "MembershipEncoder":
    from probgraph.nn.membership_encoder import MembershipEncoder  # loads PyG

    return MembershipEncoder(data, n_clusters, own_signal)


def fit_settings(osbm: "OSBM", data: GraphData, seed: int) -> Fitted:
    """The caller seeds torch."""
    _check_graph(osbm, data)
    with torch.no_grad(), progress_bar("Fitting", None, osbm.progress) as advance:
        search = Search(Starts(data, seed), osbm.max_iter, osbm.tol, advance)
        problem, run, selection = _search(osbm, data, search)
    if osbm.guide == "graph" and problem.layout.n_clusters:
        fitted = _fit_encoder(osbm, problem, run, selection)
        # On a dense graph an encoder left to itself can settle on little more than a core and its periphery.
        if selection and run is None and 2 * fitted.model.n_clusters < problem.layout.n_clusters:
            return _fit_encoder(osbm, problem, selection.run, selection)
        return fitted
    assert run is not None
    model, guide = build(osbm, problem.layout.n_clusters, data)
    if osbm.method == "svi":
        begin(problem, run.kind, run.logits.sigmoid()).updates.write_to(guide)
        history, converged = maximize_elbo(
            model, guide, data, max_iter=osbm.max_iter, tol=osbm.tol, progress=osbm.progress
        )
    else:
        run.updates.write_to(guide)
        history, converged = run.updates.history, run.updates.converged
    evidence, pruned = (selection.evidence, selection.pruned) if selection else ({}, {})
    return Fitted(model, guide, history, converged, run.kind, evidence, pruned)


def _search(osbm: "OSBM", data: GraphData, search: Search) -> tuple[Problem, Run | None, Selection | None]:
    """The closed-form fit, and what "auto" found. No run means that an encoder is to start from scratch."""
    if not isinstance(osbm.init, str):
        given = given_start(osbm, data)
        problem = Problem.of(*build(osbm, given.shape[1], data), data)
        return problem, search.finish(begin(problem, "given", given)), None
    is_auto = osbm.n_clusters == "auto"
    size = min(osbm.max_clusters, data.n // 2) if is_auto else int(osbm.n_clusters)
    problem = Problem.of(*build(osbm, size, data), data)
    selection = select_clusters(search, problem, osbm.init, osbm.n_init, size) if is_auto else None
    run = selection.run if selection else None
    if run is not None:
        problem = problem.with_clusters(run.updates.layout.n_clusters)
    if (
        osbm.guide == "graph"
        and osbm.init == "all"
        and problem.layout.assortative
        and problem.layout.n_clusters
    ):
        # Where starts disagree, as on social graphs, an encoder does better than any of them.
        run = search.agreed(problem, run)
    elif run is None:
        run = search.best(problem, osbm.init, osbm.n_init)
    elif (problem.bound, problem.bayes) != ("pattern", True):
        run = search.finish(begin(problem, run.kind, run.updates.factor.mean))
    return problem, run, selection


def _fit_encoder(osbm: "OSBM", problem: Problem, run: Run | None, selection: Selection | None) -> Fitted:
    size, steps = problem.layout.n_clusters, min(osbm.max_iter, STEPS)
    encoder = new_encoder(problem.data, size, own_signal=run is not None)
    with torch.enable_grad(), progress_bar("Training the graph guide", steps - 1, osbm.progress) as advance:
        history = train_encoder(encoder, problem, None if run is None else run.updates, steps - 1, advance)
    evidence, pruned = (selection.evidence, dict(selection.pruned)) if selection else ({}, {})
    if selection:
        empty, duplicate = spare_clusters(encoder().sigmoid())
        kept = [q for q in range(size) if q not in empty + duplicate]
        pruned["empty"] += len(empty)
        pruned["duplicate"] += len(duplicate)
        encoder.keep_clusters(kept)
        problem = problem.with_clusters(len(kept))
    model, guide = build(osbm, problem.layout.n_clusters, problem.data)
    guide.encoder, updates = encoder, fit_globals(encoder, problem)
    updates.write_to(guide)
    start = "random" if run is None else run.kind
    return Fitted(model, guide, [*history, updates.elbo], steps == STEPS, start, evidence, pruned)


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


def given_start(osbm: "OSBM", data: GraphData) -> np.ndarray:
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
