import pickle
from copy import deepcopy
from itertools import combinations, permutations

import networkx as nx
import numpy as np
import pyro
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import roc_auc_score

import probgraph
from probgraph import OSBM, InputError
from probgraph.inference.elbo import JaakkolaJordanELBO
from probgraph.inference.osbm_amortized import train_encoder
from probgraph.inference.osbm_search import Search, begin
from probgraph.inference.osbm_starts import Starts
from probgraph.inference.osbm_updates import Problem
from probgraph.metrics import bit_error
from probgraph.models.osbm_simulation import planted_graph, planted_weights


def planted(kind="assortative", n_nodes=100, n_clusters=2, directed=True, strength=4.0, bias=-4.0):
    proportions = np.resize([0.15, 0.3] if kind == "hubs" else [0.25], n_clusters)
    weights = planted_weights(kind, n_clusters, strength, bias)
    return planted_graph(n_nodes, proportions, weights, directed=directed, random_state=0)


def pyro_elbo(osbm):
    return -JaakkolaJordanELBO().loss(osbm.model_, osbm.guide_, osbm.data_)


@pytest.fixture(scope="module")
def karate():
    graph = nx.relabel_nodes(nx.karate_club_graph(), lambda node: f"n{node}")
    return graph, OSBM(2, random_state=0).fit(graph)


@pytest.mark.parametrize("kind", ["assortative", "hubs", "cyclic"])
@pytest.mark.parametrize("n_nodes", [100, 800])
def test_the_default_fit_recovers_as_well_as_one_from_the_truth(kind, n_nodes):
    graph, truth = planted(kind, n_nodes, 4, bias=0.6 - np.log(n_nodes))
    osbm, oracle = OSBM(4, random_state=0).fit(graph), OSBM(4, init=truth).fit(graph)
    assert bit_error(truth, osbm.memberships_) <= bit_error(truth, oracle.memberships_) + 0.01 < 0.05
    assert osbm.converged_ and np.all(np.diff(osbm.history_) >= 0)
    assert pyro_elbo(osbm) == pytest.approx(osbm.elbo_, rel=1e-10)


def test_a_large_graphs_three_starts_recover_it(monkeypatch):
    monkeypatch.setattr("probgraph.inference.osbm_starts._LARGE", 300)
    graph, truth = planted("cyclic", 400, 3, bias=-5.5)
    assert [start.kind for start in Starts(graph, 0).of_kind("all", 3, False)] == ["spectral", "nmf", "hubs"]
    assert bit_error(truth, OSBM(3, random_state=0).fit(graph).memberships_) < 0.01


@pytest.mark.parametrize(("bound", "directed"), [("pattern", True), ("pairwise", False)])
def test_svi_comes_within_half_a_percent_of_the_closed_form_fit(bound, directed):
    graph, truth = planted(n_nodes=60, directed=directed)
    fast, slow = (
        OSBM(2, bound=bound, method=m, init=0.05 + 0.9 * truth, tol=1e-4, random_state=0).fit(graph)
        for m in ("cavi", "svi")
    )
    assert slow.elbo_ == pytest.approx(fast.elbo_, rel=0.005)
    assert pyro_elbo(slow) == pytest.approx(slow.elbo_)
    assert bit_error(fast.memberships_, slow.memberships_) <= 0.01


def test_a_complemented_start_ends_on_the_smaller_side():
    graph, truth = planted()
    osbm, search = OSBM(2, init=truth).fit(graph), Search(Starts(graph, 0), 100, 1e-5)
    run = search.finish(begin(Problem.of(osbm.model_, osbm.guide_, graph), "given", np.abs(truth - [1, 0])))
    assert bit_error(truth, run.updates.factor.mean) > 0.2
    assert bit_error(truth, search.prefer_smaller_sides(run).updates.factor.mean) < 0.01


@pytest.mark.parametrize(("kind", "n_clusters", "directed"), [("assortative", 3, False), ("cyclic", 2, True)])
def test_auto_finds_the_planted_number(kind, n_clusters, directed):
    graph, truth = planted(kind, 120, n_clusters, directed)
    osbm = OSBM(random_state=0).fit(graph)
    assert osbm.n_clusters_ == n_clusters == max(osbm.evidence_, key=osbm.evidence_.get)
    assert bit_error(truth, osbm.memberships_) < 0.02


def test_auto_finds_no_clusters_in_a_random_graph(tmp_path):
    OSBM(guide="graph", random_state=0).fit(nx.gnp_random_graph(100, 0.1, seed=0)).save(tmp_path / "model")
    osbm = probgraph.load(tmp_path / "model")
    assert (osbm.n_clusters_, osbm.communities_, osbm.memberships_.shape) == (0, [], (100, 0))
    assert osbm.predict_proba([(0, 1)]) == pytest.approx(0.1, abs=0.01)
    assert nx.density(osbm.sample()) == pytest.approx(0.1, abs=0.02)
    assert pyro_elbo(osbm) == pytest.approx(osbm.elbo_)


def test_the_complete_graph_has_density_one():
    osbm = OSBM(1, estimate="point", weight_scale=30.0, random_state=0).fit(nx.complete_graph(4))
    assert osbm.predict_proba(combinations(range(4), 2)).min() > 0.99


@pytest.mark.parametrize("n_clusters", [2, 15, "auto"])
def test_two_cliques_and_an_isolated_node(n_clusters):
    graph = nx.disjoint_union(nx.complete_graph(6), nx.complete_graph(6))
    graph.add_node("alone")
    osbm = OSBM(n_clusters, random_state=0).fit(graph)
    assert np.isfinite(osbm.memberships_).all()
    assert {frozenset(c) for c in osbm.communities_ if c} == {frozenset(range(6)), frozenset(range(6, 12))}


@pytest.mark.parametrize("graph", [nx.DiGraph([(0, 1)]), nx.Graph([(0, 1), (7, 8)]), nx.star_graph(4)])
@pytest.mark.parametrize("n_clusters", [3, "auto"])
def test_tiny_graphs_give_finite_fits(graph, n_clusters):
    osbm = OSBM(n_clusters, random_state=0).fit(graph)
    assert osbm.nodes_ == list(graph) and np.isfinite(osbm.elbo_) and np.isfinite(osbm.memberships_).all()


def test_unobserved_pairs_are_not_absent_and_are_predicted():
    graph, truth = planted(n_nodes=120)
    pairs = np.array(list(permutations(range(120), 2)))
    hidden = pairs[np.random.default_rng(0).random(len(pairs)) < 0.5]
    matrix = graph.adjacency.numpy().copy()
    was_edge = matrix[tuple(hidden.T)] > 0
    masked = OSBM(2, init=truth).fit(graph, unobserved=hidden).predict_proba(hidden)
    matrix[tuple(hidden.T)] = 0
    absent = OSBM(2, init=truth).fit(matrix).predict_proba(hidden)
    assert masked.mean() == pytest.approx(was_edge.mean(), rel=0.1)
    assert absent.mean() == pytest.approx(was_edge.mean() / 2, rel=0.1)
    assert roc_auc_score(was_edge, masked) > 0.85


@pytest.mark.parametrize(
    ("directed", "settings"), [(True, {"n_candidates": 3}), (False, {"bound": "pairwise"})]
)
def test_missing_links_are_the_likeliest_non_edges(directed, settings):
    graph, truth = planted(n_nodes=40, directed=directed, strength=2.5)
    osbm = OSBM(2, init=truth, **settings).fit(graph)
    links, absent = osbm.missing_links(15), list(nx.non_edges(graph.to_networkx()))
    np.testing.assert_allclose(links.probability, np.sort(osbm.predict_proba(absent))[::-1][:15])
    np.testing.assert_allclose(links.probability, osbm.predict_proba(links[["source", "target"]]))
    assert len(osbm.missing_links(10_000)) == len(absent)


def test_probabilities_are_the_frequencies_in_sampled_graphs(karate):
    graph, osbm = karate
    frequency = np.mean([nx.to_numpy_array(osbm.sample(seed)) for seed in range(300)], axis=0)
    expected = osbm.predict_proba([(i, j) for i in graph for j in graph]).reshape(34, 34)
    assert np.abs(frequency - expected).max() < 0.12
    assert frequency.sum() == pytest.approx(expected.sum(), rel=0.03)


def test_a_seed_gives_one_result_and_global_state_is_left_alone(karate):
    graph, first = karate
    before, own = first.memberships_.copy(), pyro.param("weights_loc", torch.tensor(7.0))
    states = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    try:
        again = clone(first).fit(graph)
        with pytest.warns(ConvergenceWarning):
            OSBM(3, method="svi", init="nmf", max_iter=3).fit(graph).sample()
        assert list(pyro.get_param_store().keys()) == ["weights_loc"] and own.item() == 7
    finally:
        pyro.clear_param_store()
    np.testing.assert_array_equal(again.memberships_, before)
    np.testing.assert_allclose(first.guide_.memberships_factor().mean.detach(), before)
    assert torch.equal(states[0], torch.get_rng_state())
    np.testing.assert_array_equal(states[1], np.random.get_state()[1])  # noqa: NPY002


def test_a_table_of_memberships_starts_a_fit_by_its_ids_and_is_saved(karate, tmp_path):
    graph, first = karate
    OSBM(init=first.to_frame()[::-1]).fit(graph).save(tmp_path / "model")
    assert probgraph.load(tmp_path / "model").communities_ == first.communities_


def test_tol_zero_runs_every_iteration(karate):
    assert len(OSBM(2, init="nmf", tol=0, max_iter=25, random_state=0).fit(karate[0]).history_) == 25


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bound": "pairwise", "estimate": "point"},
        {"n_clusters": 9, "guide": "graph", "max_iter": 5, "tol": 0},
    ],
)
def test_saved_pickled_and_copied_fits_are_the_same(settings, karate, tmp_path):
    osbm = OSBM(**{"n_clusters": 2, "init": "nmf", "random_state": 0, **settings}).fit(karate[0])
    osbm.save(tmp_path / "model")
    for other in (probgraph.load(tmp_path / "model"), pickle.loads(pickle.dumps(osbm)), deepcopy(osbm)):
        assert other.to_frame().equals(osbm.to_frame()) and other.communities_ == osbm.communities_
        assert other.missing_links(5).equals(osbm.missing_links(5))
        assert pyro_elbo(other) == pytest.approx(osbm.elbo_)


def test_the_graph_guide_recovers_planted_clusters_and_reports_pyros_elbo():
    graph, truth = planted(n_clusters=3, directed=False)
    osbm = OSBM(3, guide="graph", random_state=0).fit(graph)
    assert bit_error(truth, osbm.memberships_) < 0.02
    assert osbm.guide_.membership_logits is None
    assert pyro_elbo(osbm) == pytest.approx(osbm.elbo_)


def test_auto_keeps_its_clusters_when_an_encoder_from_scratch_loses_them(monkeypatch):
    def collapsing(encoder, problem, start, steps, advance):
        if start is not None:
            return train_encoder(encoder, problem, start, steps, advance)
        torch.nn.init.constant_(encoder.eval().output.bias, -100)
        return []

    monkeypatch.setattr("probgraph.inference.osbm_search.Search.agreed", lambda *_: None)
    monkeypatch.setattr("probgraph.estimators.osbm_fitting.train_encoder", collapsing)
    graph, truth = planted(directed=False)
    osbm = OSBM(guide="graph", max_clusters=2, random_state=0).fit(graph)
    assert bit_error(truth, osbm.memberships_) < 0.02


def test_settings_changed_since_the_fit_do_not_change_the_saved_fit(karate, tmp_path):
    deepcopy(karate[1]).set_params(structure="full", estimate="point").save(tmp_path / "model")
    assert probgraph.load(tmp_path / "model").missing_links(5).equals(karate[1].missing_links(5))


def test_the_graph_guide_learns_from_features():
    graph, truth = planted(n_nodes=300, directed=False, strength=2.5, bias=-5.7)
    features = truth + 0.1 * np.random.default_rng(0).normal(size=truth.shape)
    plain, informed = (
        OSBM(2, guide="graph", random_state=0).fit(graph, features=x) for x in (None, features)
    )
    assert bit_error(truth, informed.memberships_) < 0.7 * bit_error(truth, plain.memberships_)


def test_a_posterior_needs_the_fitted_graph_in_any_node_order(karate):
    graph, osbm = karate
    reordered = nx.Graph(list(graph.edges)[::-1])
    assert osbm._fitted_data(reordered)[0] is osbm.data_
    reordered.remove_edge("n0", "n1")
    with pytest.raises(InputError, match="not the graph that was fitted"):
        osbm.sample_posterior(reordered)


@pytest.mark.parametrize(
    ("settings", "graph", "message"),
    [
        ({}, nx.empty_graph(5), "no edges"),
        ({"bound": "pairwise"}, sparse.eye_array(100_000, k=1), "limit is 8,000 nodes.*bound='pattern'"),
        ({"guide": "graph"}, sparse.eye_array(200_001, k=1), "guide='free'"),
        ({"n_clusters": 10, "n_candidates": 1024}, sparse.eye_array(200_000, k=1), "Lower n_clusters"),
        ({"n_clusters": 0}, None, "positive whole number"),
        ({"n_clusters": 10**6}, None, "at most 256"),
        ({"n_clusters": 100, "structure": "full"}, None, "structure='assortative'"),
        ({"n_clusters": 2, "init": np.ones((4, 3))}, None, r"shape \(4, 2\)"),
        ({"init": "random"}, None, "init must be one of"),
        ({"bound": "tight"}, None, "bound must be one of"),
        ({"weight_scale": 0}, None, "positive"),
        ({"guide": "graph", "method": "cavi"}, None, "no closed-form"),
    ],
)
def test_mistakes_are_refused_by_name(settings, graph, message):
    with pytest.raises(InputError, match=message):
        OSBM(**settings).fit(nx.path_graph(4) if graph is None else graph)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"n_candidates": 3}, {"bound": "pairwise"}, {"guide": "graph"}])
def test_a_gpu_fit_agrees_with_the_cpu(settings, tmp_path):
    graph, _ = planted(n_clusters=3)
    cpu, gpu = (
        OSBM(3, device=d, random_state=0, **settings).fit(graph, unobserved=[(0, 1)]) for d in ("cpu", "cuda")
    )
    assert gpu.elbo_ == pytest.approx(cpu.elbo_, rel=0.02 if "guide" in settings else 1e-4)
    gpu.save(tmp_path / "model")
    moved = probgraph.load(tmp_path / "model", device="cpu")
    np.testing.assert_allclose(
        moved.missing_links(5).probability, gpu.missing_links(5).probability, rtol=1e-4
    )
