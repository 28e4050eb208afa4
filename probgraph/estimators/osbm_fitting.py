"""From an estimator's settings to a fitted model and guide."""

from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from probgraph.errors import InputError, check_choice
from probgraph.inference.osbm_search import Run, Search, begin
from probgraph.inference.osbm_selection import select_clusters
from probgraph.inference.osbm_starts import KINDS, Starts
from probgraph.inference.osbm_updates import Problem
from probgraph.inference.svi import maximize_elbo
from probgraph.models.osbm import OSBMGuide, OSBMModel
from probgraph.models.osbm_data import GraphData
from probgraph.models.osbm_edges import check_pairwise_size
from probgraph.models.osbm_memberships import BernoulliFactor
from probgraph.progress import progress_bar

if TYPE_CHECKING:
    from probgraph.estimators.osbm import OSBM

_SOFT_START = 3.0  # logits; gradients cannot move a sure membership


@dataclass
class Fitted:
    model: OSBMModel
    guide: OSBMGuide
    elbo: float
    history: list[float]
    converged: bool
    start: str
    evidence: dict[int, float] = field(default_factory=dict)
    pruned: dict[str, int] = field(default_factory=dict)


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


def fit_settings(osbm: "OSBM", data: GraphData, seed: int) -> Fitted:
    """The caller seeds torch."""
    if osbm.bound == "pairwise":
        check_pairwise_size(data.n, "bound='pairwise'", "Use bound='pattern', which is linear in the edges.")
    if not data.edges.shape[1]:
        raise InputError("The graph has no edges between distinct nodes, so there is nothing to cluster.")
    given = None if isinstance(osbm.init, str) else _given_start(osbm, data)
    is_auto = isinstance(osbm.n_clusters, str) and given is None
    size = (
        min(osbm.max_clusters, data.n // 2)
        if is_auto
        else osbm.n_clusters
        if given is None
        else given.shape[1]
    )
    problem = Problem.of(*build(osbm, int(size), data), data)

    selection = None
    with torch.no_grad(), progress_bar("Fitting", None, osbm.progress) as advance:
        search = Search(Starts(data, seed), osbm.max_iter, osbm.tol, advance)
        if given is not None:
            run = search.finish(begin(problem, "given", given))
        elif is_auto:
            selection = select_clusters(search, problem, osbm.init, osbm.n_init, int(size))
            run = selection.run
            problem = problem.with_clusters(run.updates.layout.n_clusters)
            if (problem.bound, problem.bayes) != ("pattern", True):
                run = search.finish(begin(problem, run.kind, run.updates.factor.mean))
        else:
            run = search.best(problem, osbm.init, osbm.n_init)

    model, guide = build(osbm, problem.layout.n_clusters, data)
    run.updates.write_to(guide)
    fitted = Fitted(model, guide, run.updates.elbo, run.updates.history, run.updates.converged, run.kind)
    if osbm.method == "svi":
        fitted = _by_gradients(osbm, fitted, run)
    return (
        fitted if selection is None else replace(fitted, evidence=selection.evidence, pruned=selection.pruned)
    )


def _by_gradients(osbm: "OSBM", fitted: Fitted, run: Run) -> Fitted:
    """SVI from where the winning run began."""
    problem = run.updates.problem
    begin(problem, run.kind, run.logits.sigmoid()).updates.write_to(fitted.guide)
    fitted.guide.set_memberships(BernoulliFactor(run.logits.clamp(-_SOFT_START, _SOFT_START)))
    ascent = maximize_elbo(
        fitted.model,
        fitted.guide,
        problem.data,
        max_iter=osbm.max_iter,
        tol=osbm.tol,
        learning_rate=0.1,
        progress=osbm.progress,
    )
    return replace(fitted, elbo=ascent.history[-1], history=ascent.history, converged=ascent.converged)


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
