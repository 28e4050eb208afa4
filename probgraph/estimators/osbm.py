"""The overlapping block model as an estimator."""

import os
import warnings
from collections.abc import Hashable, Iterable
from copy import copy
from dataclasses import replace
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from probgraph.errors import InputError
from probgraph.estimators.base import Estimator
from probgraph.estimators.osbm_fitting import (
    Fitted,
    build,
    check_settings,
    fit_settings,
    given_start,
    new_encoder,
)
from probgraph.estimators.posterior import PosteriorMixin
from probgraph.inference.osbm_links import LinkProbabilities
from probgraph.models.osbm_data import GraphData, as_graph_data, rows_of_pairs
from probgraph.models.osbm_simulation import draw_edges
from probgraph.runtime import RandomState, resolve_device, resolve_seed, seeded


class OSBM(PosteriorMixin, Estimator):
    """Overlapping communities: each node belongs to any number of clusters, or to none.

    Parameters
    ----------
    n_clusters : int or "auto"
        "auto" chooses from 0 to ``max_clusters`` by an estimate of the evidence.
    bound : "pattern" or "pairwise"
        "pattern" is tighter, and linear in the edges. "pairwise" is the paper's, and quadratic in the nodes.
    structure : "auto", "full" or "assortative"
        Which entries of W̃ are free. "auto" is full for a directed graph and assortative otherwise.
    guide : "free" or "graph"
        Parameters for each node, or a graph network that outputs the memberships and takes ``features``.
    method : "auto", "cavi" or "svi"
        Closed-form updates, which "auto" uses for the free guide, or gradients.
    estimate : "bayes" or "point"
        Posteriors for W̃ and α, or their modes: the paper's EM.
    init : "all", "hubs", "spectral", "nmf", or memberships of shape (n, Q)
    n_init : int
        How many times to draw each start.
    n_candidates : int, optional
        Patterns kept for each node. By default all 2^Q where that is cheap, else 16, or 8 on large graphs.
    weight_scale, proportion_prior
        The standard deviation of the Gaussian prior on each weight; the Beta prior on each proportion.
    max_iter, tol
        A fit ends when an iteration gains less than ``tol`` of the ELBO's size. ``tol=0`` runs ``max_iter``.

    Attributes
    ----------
    nodes_ : list of the graph's node ids, in row order
    n_clusters_ : int, zero where "auto" finds no structure
    memberships_ : (n, Q) posterior probabilities
    communities_ : Q sets of the nodes with a probability above one half
    weights_, proportions_ : (Q+1, Q+1) and (Q,) posterior means of W̃ and α
    elbo_, history_, converged_, start_ : the bound, its course from the winning start, and that start's kind
    evidence_, pruned_ : from "auto", the log evidence at each Q tried, and the clusters removed by cause
    model_, guide_, data_ : Pyro callables that hold the fit, and the graph as they take it
    """

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        bound: str = "pattern",
        structure: str = "auto",
        guide: str = "free",
        method: str = "auto",
        estimate: str = "bayes",
        init: Any = "all",
        n_init: int = 1,
        max_clusters: int = 32,
        n_candidates: int | None = None,
        weight_scale: float = 4.0,
        proportion_prior: tuple[float, float] = (1.0, 1.0),
        max_iter: int = 500,
        tol: float = 1e-5,
        device: str = "auto",
        random_state: RandomState = None,
        progress: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.bound = bound
        self.structure = structure
        self.guide = guide
        self.method = method
        self.estimate = estimate
        self.init = init
        self.n_init = n_init
        self.max_clusters = max_clusters
        self.n_candidates = n_candidates
        self.weight_scale = weight_scale
        self.proportion_prior = proportion_prior
        self.max_iter = max_iter
        self.tol = tol
        self.device = device
        self.random_state = random_state
        self.progress = progress

    def fit(
        self, graph: Any, y: None = None, *, unobserved: Iterable | None = None, features: Any = None
    ) -> Self:
        """Fit a networkx graph, PyG ``Data``, or a SciPy or dense matrix (directed unless symmetric).

        Loops, repeats and weights are ignored. ``unobserved`` lists pairs of node ids that count neither as
        edges nor as absent. ``features`` (n, F) feeds ``guide="graph"``.
        """
        check_settings(self)
        if features is not None and self.guide != "graph":
            raise InputError("Only guide='graph' uses features. Set it, or leave them out.")
        device, seed = resolve_device(self.device), resolve_seed(self.random_state)
        if self.guide == "free" and getattr(graph, "edge_index", None) is not None:
            graph = type(graph)(edge_index=graph.edge_index, num_nodes=graph.num_nodes)
        data = as_graph_data(graph, unobserved, features).to(device)
        with seeded(seed, device):
            self._adopt(fit_settings(self, data, seed), data, seed)
        if not self.converged_ and self.tol > 0:
            warnings.warn(
                f"The fit did not converge in {self.max_iter} iterations. Raise max_iter or tol.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def predict_proba(self, pairs: Iterable) -> np.ndarray:
        """The posterior probability of an edge for each (source, target) pair of node ids."""
        check_is_fitted(self)
        return LinkProbabilities(self.guide_).of_pairs(rows_of_pairs(self.nodes_, pairs)).cpu().numpy()

    def missing_links(self, n: int = 100) -> pd.DataFrame:
        """The ``n`` likeliest pairs that are not edges, as columns source, target and probability."""
        check_is_fitted(self)
        if n < 1:
            raise InputError(f"The number of links must be positive; got {n}.")
        pairs, probabilities = LinkProbabilities(self.guide_).likeliest(self.data_, n)
        source, target = ([self.nodes_[row] for row in rows] for rows in pairs.tolist())
        return pd.DataFrame({"source": source, "target": target, "probability": probabilities.cpu().numpy()})

    def sample(self, random_state: RandomState = None) -> nx.Graph:
        """A graph on the same nodes, from one posterior draw of the memberships and weights."""
        check_is_fitted(self)
        seed = resolve_seed(self._random if random_state is None else random_state)
        with torch.no_grad(), seeded(seed, self.data_.device):
            weights = self.model_.layout.to_matrix(self.guide_.weights_factor().sample())
            edges = draw_edges(self.guide_.memberships_factor().sample(), weights, self.data_.directed)
        return replace(self.data_, edges=edges).to_networkx()

    def to_frame(self) -> pd.DataFrame:
        """``memberships_`` indexed by node id, with columns cluster_0, cluster_1, ..."""
        check_is_fitted(self)
        index = pd.Index(self.nodes_, name="node", tupleize_cols=False)
        return pd.DataFrame(self.memberships_, index, [f"cluster_{q}" for q in range(self.n_clusters_)])

    def to_networkx(self) -> nx.Graph:
        """The fitted graph, with node attributes that `networkx.write_graphml` takes and Gephi colours by.

        They are each cluster's probability, ``clusters`` (such as "0+2", or "none") and ``n_clusters``.
        """
        frame, graph = self.to_frame(), self.data_.to_networkx()
        for node, row in zip(self.nodes_, self.memberships_.tolist(), strict=True):
            own = [str(q) for q, probability in enumerate(row) if probability > 0.5]
            graph.nodes[node].update(zip(frame.columns, row, strict=True))
            graph.nodes[node].update(clusters="+".join(own) or "none", n_clusters=len(own))
        return graph

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit and its graph to one file, which `probgraph.load` opens on any device."""
        check_is_fitted(self)
        plain = copy(self)
        plain.init = self.init if isinstance(self.init, str) else given_start(self, self.data_)
        Estimator.save(plain, path)

    def _fitted_data(self, data: Any) -> tuple[GraphData, dict[str, Any]]:
        given, fitted = as_graph_data(data), self.data_
        if given.directed == fitted.directed and set(given.nodes) == set(self.nodes_):
            row_of = {node: row for row, node in enumerate(self.nodes_)}
            edges = torch.tensor([row_of[node] for node in given.nodes])[given.edges.cpu()]
            aligned = GraphData.from_rows(self.nodes_, edges, given.directed, fitted.unobserved.cpu())
            if torch.equal(aligned.edges, fitted.edges.cpu()):
                return fitted, {}
        raise InputError(
            "This is not the graph that was fitted: its nodes, edges or direction differ. Fit it first."
        )

    @torch.no_grad()
    def _adopt(self, fitted: Fitted, data: GraphData, seed: int) -> None:
        self.model_, self.guide_, self.data_ = fitted.model, fitted.guide, data
        self.nodes_: list[Hashable] = list(data.nodes)
        self.n_clusters_ = fitted.model.n_clusters
        self.memberships_ = fitted.guide.memberships_factor().mean.clamp(0, 1).cpu().numpy()
        self.communities_ = [
            {self.nodes_[row] for row in np.flatnonzero(column > 0.5).tolist()}
            for column in self.memberships_.T
        ]
        self.weights_ = fitted.model.layout.to_matrix(fitted.guide.weights_factor().mean).cpu().numpy()
        self.proportions_ = fitted.guide.proportions_factor().mean.cpu().numpy()
        self.elbo_, self.history_, self.converged_ = (
            fitted.history[-1],
            np.array(fitted.history),
            fitted.converged,
        )
        self.start_, self.evidence_, self.pruned_ = fitted.start, fitted.evidence, fitted.pruned
        self._seed, self._random = seed, np.random.default_rng(seed)

    def _export_state(self) -> dict[str, Any]:
        data = self.data_
        # The settings may have been changed since the fit.
        of_model = {
            name: getattr(self.model_, name) for name in ("structure", "weight_scale", "proportion_prior")
        }
        of_guide = {name: getattr(self.guide_, name) for name in ("bound", "estimate", "n_candidates")}
        return {
            "fitted_with": of_model | of_guide,
            "graph": {
                "nodes": len(data.nodes) if data.nodes == range(data.n) else self.nodes_,
                "edges": data.edges,
                "directed": data.directed,
                "unobserved": data.unobserved,
                "features": data.features,
            },
            "n_clusters": self.n_clusters_,
            "guide": dict(self.guide_.state_dict()),
            "fit": {
                "history": self.history_,
                "converged": self.converged_,
                "start": self.start_,
                "evidence": self.evidence_,
                "pruned": self.pruned_,
            },
            "seed": self._seed,
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        graph, device = state["graph"], resolve_device(self.device)
        nodes = range(graph["nodes"]) if isinstance(graph["nodes"], int) else graph["nodes"]
        data = GraphData(**{**graph, "nodes": nodes}).to(device)
        model, guide = build(OSBM(**state["fitted_with"]), state["n_clusters"], data)
        guide.layout = model.layout
        if any(name.startswith("encoder.") for name in state["guide"]):
            with seeded(0, device):  # building it draws weights, which the saved ones replace
                own_signal = "encoder.own_output.weight" in state["guide"]
                guide.encoder = new_encoder(data, model.n_clusters, own_signal).eval()
        guide.load_state_dict(state["guide"])
        self._adopt(Fitted(model, guide.to(device), **state["fit"]), data, state["seed"])
