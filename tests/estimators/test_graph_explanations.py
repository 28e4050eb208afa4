import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logit, logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import roc_auc_score

from benchmarks.planted_motifs import motif_auc, motif_graphs
from probgraph import GraphClassifier, InputError, load
from probgraph.estimators.graph_labels import hold_out
from probgraph.files.records import as_records
from probgraph.nn.recipe import MODELS
from tests.nn.graph_samples import LEARNING, QUICK, random_data, rings_and_stars

ODD_IDS = ["007", 7, "=1+1", r"$\x$", (1, "a")]
GRAPHS, LABELS = rings_and_stars()
GRAPHS = [nx.relabel_nodes(graph, dict(enumerate(ODD_IDS)) | {7: 70}) for graph in GRAPHS]


@pytest.fixture(scope="module", params=LEARNING)
def fitted(request):
    return GraphClassifier(**LEARNING[request.param], random_state=0, device="cpu").fit(GRAPHS, LABELS)


def embedded(classifier, graph):
    return [x.detach().tanh() for x in classifier.network_.embed(*classifier._pack(as_records([graph])))]


def test_a_planted_motif_ranks_first_and_an_unseen_one_is_novel():
    graphs, labels = motif_graphs("house or ring", 260, seed=5)
    classifier = GraphClassifier(epochs=40, cycles=2, random_state=0).fit(graphs[:200], labels[:200])
    assert classifier.score(graphs[200:], labels[200:]) > 0.9
    assert motif_auc(classifier, graphs[201::2]) >= 0.85
    assert motif_auc(classifier, graphs[200:], "node_enrichment") >= 0.85  # rings too
    grids = motif_graphs("grid or nothing", 60, seed=6)[0][1::2]
    assert roc_auc_score(np.arange(90) >= 60, classifier.novelty(graphs[200:] + grids)) > 0.8


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("preset", LEARNING)
def test_scores_add_up_to_the_log_odds_of_any_class(model, preset):
    graphs = random_data([6, 9, 12] * 5, directed=True)
    classifier = GraphClassifier(model, **LEARNING[preset], random_state=0).fit(graphs, list("abc") * 5)
    for label, probability in zip("abc", classifier.predict_proba(graphs[2:3])[0], strict=True):
        explanation = classifier.explain(graphs[2], label)
        assert (explanation.label, explanation.probability) == (label, probability)
        total = explanation.node_scores.sum()
        assert total == pytest.approx(logit(probability) - explanation.baseline, abs=0.01, rel=0.01)
        if model in ("gtm", "som"):
            np.testing.assert_allclose(explanation.region_scores.sum((1, 2)), total, atol=1e-4)


def test_scores_go_with_the_ids_in_any_order_and_twins_get_the_same(fitted):
    graph, turned = GRAPHS[0].copy(), nx.Graph()
    graph.nodes[7].update(graph.nodes["=1+1"])  # two leaves of one star
    turned.add_nodes_from(list(graph.nodes(data=True))[::-1])
    turned.add_edges_from(graph.edges)
    first, second = (
        dict(fitted.explain(own).to_frame()[["node", "score"]].values) for own in (graph, turned)
    )
    assert first.keys() == set(graph) and first == pytest.approx(second, abs=1e-3)
    assert first[7] == pytest.approx(first["=1+1"], abs=1e-5)


def test_typical_nodes_are_the_training_nodes_nearest_to_each_centre(fitted, tmp_path):
    training = hold_out(fitted.classes_.searchsorted(LABELS), 0.1, seed=0)[0]
    centers = fitted.network_.maps[1].centers
    distances = {number: cdist(embedded(fitted, GRAPHS[number])[1], centers) for number in training}
    fitted.save(tmp_path / "model")
    table = load(tmp_path / "model", "cpu").explain(GRAPHS[0]).regions(top=None).query("layer == 2")
    assert len(table) == 20 * 3
    for region, rows in table.groupby("region"):
        found = [
            distances[row.graph][list(GRAPHS[row.graph]).index(row.node), region] for row in rows.itertuples()
        ]
        np.testing.assert_allclose(
            found, sorted(own[:, region].min() for own in distances.values())[:3], atol=2e-3
        )


def test_enrichment_is_the_log_ratio_of_the_classes_use_of_a_nodes_regions(fitted):
    training = hold_out(fitted.classes_.searchsorted(LABELS), 0.1, seed=0)[0]
    activity = fitted.lattice_activity(GRAPHS).reshape(40, 3, 20)
    use = [activity[[i for i in training if LABELS[i] == label]].sum(0) for label in ("star", "ring")]
    star, ring = (np.log(own / own.sum(1, keepdims=True) + 1 / 320) for own in use)
    lone = GRAPHS[0].subgraph([7])
    places = fitted.lattice_activity([lone]).reshape(3, 20)
    expected = np.average(star - ring, axis=1, weights=places).mean()
    assert fitted.explain(lone, "star").node_enrichment == pytest.approx([expected], abs=1e-3)


def test_novelty_is_minus_the_mean_log_likelihood_from_that_of_the_training_graphs(fitted):
    def surprise(graph):
        total = 0
        members = getattr(fitted.network_, "members", [fitted.network_])
        for member in members:
            for lattice, x in zip(member.maps, member.embed(*fitted._pack(as_records([graph]))), strict=True):
                variance = max(1 / lattice.precision.item(), 0.01)
                logs = [multivariate_normal(c, variance).logpdf(x.detach().tanh()) for c in lattice.centers]
                total -= (logsumexp(logs, axis=0) - np.log(20)).mean()
        return total / len(members)

    found = fitted.novelty([nx.Graph(), *GRAPHS])
    assert np.isnan(found[0])
    assert found[1] - found[2] == pytest.approx(surprise(GRAPHS[0]) - surprise(GRAPHS[1]), abs=0.01)
    training = hold_out(fitted.classes_.searchsorted(LABELS), 0.1, seed=0)[0]
    assert found[1:][training].mean() == pytest.approx(0, abs=1e-3)


def test_novelty_keeps_its_scale_where_few_nodes_differ():
    graphs = [make(n) for n in range(5, 20) for make in (nx.cycle_graph, nx.path_graph)]
    classifier = GraphClassifier(epochs=10, random_state=0).fit(graphs, [0, 1] * 15)
    assert np.abs(classifier.novelty(graphs)).max() < 100 < classifier.novelty([nx.complete_graph(6)])[0]


def test_the_callers_torch_modes_change_nothing(tmp_path):
    def answers():
        GraphClassifier(**QUICK, random_state=0, device="cpu").fit(GRAPHS, LABELS).save(tmp_path / "model")
        return load(tmp_path / "model", "cpu")

    plain = answers()
    with torch.inference_mode():
        inferred = answers()
        np.testing.assert_array_equal(*(own.explain(GRAPHS[0]).node_scores for own in (plain, inferred)))
    with torch.autocast("cpu"):
        lowered = plain.predict_proba(GRAPHS)
    np.testing.assert_array_equal(lowered, plain.predict_proba(GRAPHS))
    torch.set_default_dtype(torch.float64)
    try:
        assert np.isfinite(answers().explain(GRAPHS[0]).node_scores).all()
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_picture_shows_the_scores_and_keeps_text_as_text(fitted):
    explanation = fitted.explain(GRAPHS[0])
    figure = explanation.plot(GRAPHS)
    figure.canvas.draw()
    np.testing.assert_array_equal(figure.axes[0].collections[1].get_array(), explanation.node_scores)
    maps = [ax.images[0].get_array().T for ax in figure.axes if ax.images]
    np.testing.assert_array_equal(maps, explanation.region_scores)
    assert sum(ax.get_title().startswith("Typical") for ax in figure.axes) == 9
    assert {text.get_text() for text in explanation.plot(attribute="atom").axes[0].texts} <= set("CNO")
    plt.close("all")


@pytest.mark.parametrize("graph", [nx.empty_graph(1), nx.empty_graph(3), nx.path_graph(450)])
def test_any_graph_is_drawn_even_without_maps_or_on_a_line(graph):
    for model in "gin", "gtm":
        classifier = GraphClassifier(model, **{**QUICK, "grid": (6,), "basis": (3,)}, node_features="degree")
        figure = classifier.fit(GRAPHS, LABELS).explain(graph).plot()
        assert len(figure.axes[0].collections[1].get_offsets()) == min(len(graph), 400)
    plt.close("all")


def test_mistakes_are_named(fitted):
    plain = GraphClassifier("pooling", **QUICK).fit(GRAPHS, LABELS)
    for message, mistake in {
        "one graph": lambda: fitted.explain(GRAPHS),
        "no nodes": lambda: fitted.explain(nx.Graph()),
        "'ring', 'star'": lambda: fitted.explain(GRAPHS[0], "cube"),
        "graphs that fit was given": lambda: fitted.explain(GRAPHS[0]).plot(GRAPHS[::-1]),
        "lacks the attribute 'mass'": lambda: fitted.explain(GRAPHS[0]).plot(attribute="mass"),
        "top must": lambda: fitted.explain(GRAPHS[0]).regions(0),
        "no maps": lambda: plain.explain(GRAPHS[0]).regions(),
        "model='pooling' lacks": lambda: plain.novelty(GRAPHS),
    }.items():
        with pytest.raises(InputError, match=message):
            mistake()
