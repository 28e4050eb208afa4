import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from probgraph import GraphClassifier
from probgraph.estimators.graph_features import choose_features, pack
from probgraph.files.records import as_records
from probgraph.nn import GTMAggregation, cycles, fused
from probgraph.nn.batching import Graphs
from probgraph.nn.building import build_network
from probgraph.nn.recipe import resolve_recipe
from probgraph.nn.som import SelfOrganizingMap
from probgraph.nn.training import Labeled
from tests.nn.graph_samples import LEARNING, QUICK, random_data, rings_and_stars


def prepared(model="gtm", class_weights=None):
    records = as_records(random_data([0, 9, 14, 1, 30, 7, 12, 22], directed=True))
    graphs = pack(records, choose_features(records, None, False)[0], torch.device("cpu"))
    labeled, recipe = Labeled(graphs, torch.arange(8) % 3), resolve_recipe("tuned", QUICK)
    network = build_network(model, recipe, 5, 3, seed=0).eval()
    trainer = cycles.CycleTrainer(network, recipe, labeled, labeled, 0, class_weights)
    trainer.fit_maps(patience=2)
    return trainer, Graphs.join(graphs)


@given(st.integers(1, 2000), st.integers(1, 30))
def test_cycles_use_all_the_epochs_and_none_is_empty(epochs, count):
    ends = cycles.cycle_ends(epochs, count)
    assert ends[-1] == epochs and len(ends) <= count and np.diff([0, *ends]).min() > 0


def test_cycles_double_and_rates_rise_and_fall():
    assert np.diff([0, *cycles.cycle_ends(124, 5)]).tolist() == [4, 8, 16, 32, 64]
    expected = np.interp(np.arange(200) + 0.5, [0, 20, 200], [0, 0.3, 0])
    np.testing.assert_allclose(list(cycles.rates(0.3, 200)), expected)


def test_shares_are_the_posterior_mode():
    generator = np.random.default_rng(0)
    likelihoods, weights = generator.random((4, 60)) ** [[1], [2], [0.5], [1]], generator.random(60)

    def minus_log_posterior(free):
        data = np.log(softmax(free) @ likelihoods) @ weights / weights.mean()
        return -data - cycles._PRIOR_GRAPHS / 4 * log_softmax(free).sum()

    found = cycles.mixture_shares(torch.tensor(likelihoods).log(), torch.tensor(weights))
    np.testing.assert_allclose(found, softmax(minimize(minus_log_posterior, np.zeros(4)).x), atol=1e-4)


def test_the_loss_weighs_each_graphs_smoothed_cross_entropy():
    trainer, _ = prepared(class_weights=[1.0, 5.0, 2.0])
    logits, targets = np.random.default_rng(0).normal(size=(4, 8, 3)), trainer.training.targets
    each = -(log_softmax(logits, axis=2) * (0.9 * np.eye(3)[targets] + 0.1 / 3)).sum(2).mean(0)
    expected = np.average(each, weights=np.array([1, 5, 2])[targets])
    assert trainer.loss(torch.tensor(logits).float(), targets) == pytest.approx(expected, rel=1e-5)


def test_the_network_takes_the_aggregators_tempered_responsibilities():
    trainer, graphs = prepared()
    network = trainer.network
    for lattice, x, found in zip(
        network.maps, network.embed(graphs), network.activations(graphs), strict=True
    ):
        assert lattice.temperature == QUICK["hidden"] / 3
        torch.testing.assert_close(found, lattice.responsibilities(x.tanh()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", ["gtm", "som", "pooling"])
def test_gradients_through_the_maps_match_finite_differences(model):
    def loss(network, graphs):
        """Of the readouts alone, so that nothing reaches the first layer except through the maps."""
        return torch.cat(network.pooled(graphs)[4:], dim=1).sin().sum()

    trainer, graphs = prepared(model)
    network, weight = trainer.network, trainer.network.encoder[0].weight
    (fast,) = torch.autograd.grad(loss(network, graphs), weight)
    network.double()
    graphs.x, step = graphs.x.double(), 1e-7 * fast / fast.norm()
    with torch.no_grad():
        before = loss(network, graphs)
        weight += step
        assert (loss(network, graphs) - before) / 1e-7 == pytest.approx(fast.norm().item(), rel=0.01)
    assert fast.norm() > 0.1 and not fused.has_kernels(weight)


@pytest.mark.parametrize("kind", [GTMAggregation, SelfOrganizingMap])
def test_maps_are_refitted_each_cycle_and_follow_the_embeddings_within_it(kind, monkeypatch):
    def misfit():
        classifier = GraphClassifier(model, **settings).fit(*rings_and_stars())
        network, batch = classifier.network_, Graphs.join(classifier._pack(as_records(rings_and_stars()[0])))
        layers = zip(network.maps, network.embed(batch), strict=True)
        return sum(torch.cdist(x.tanh(), lattice.centers).amin(1).mean() for lattice, x in layers)

    model = "gtm" if kind is GTMAggregation else "som"
    settings = {**LEARNING["tuned"], "batch_size": 8, "random_state": 0, "device": "cpu"}
    fits, fit = [], kind.fit
    monkeypatch.setattr(kind, "fit", lambda self, *a, **k: fits.append(self) or fit(self, *a, **k))
    following = misfit()
    assert len(fits) == 2 * 3
    monkeypatch.setattr(kind, "partial_fit", lambda self, x: None)
    assert following < 0.9 * misfit()


def test_the_prediction_is_the_mixture_of_each_cycles_votes_and_has_the_reported_score():
    graphs, labels = rings_and_stars(20, seed=2)
    classifier = GraphClassifier(**LEARNING["tuned"], random_state=0, device="cpu")
    committee = classifier.fit(*rings_and_stars(), validation=(graphs, labels)).network_
    batch = Graphs.join(classifier._pack(as_records(graphs)))
    votes = torch.stack([member(batch).softmax(2) for member in committee.members])
    probabilities = classifier.predict_proba(graphs)
    np.testing.assert_allclose(probabilities, torch.einsum("mv,mvgc->gc", committee.shares, votes), atol=1e-6)
    assert classifier.history_[0]["snapshots"] == [7, 20] and not votes[0].allclose(votes[1], atol=0.01)
    assert committee.shares[:, 1].sum() > 0.7  # only the second head sees the edges
    right = probabilities[range(20), classifier.classes_.searchsorted(labels)]
    assert classifier.validation_loss_ == pytest.approx(-np.log(right).mean(), abs=1e-5)


def test_training_stops_once_more_cycles_only_hurt():
    graphs, labels = rings_and_stars()
    settings = {**LEARNING["tuned"], "epochs": 62, "cycles": 5, "patience": 5, "random_state": 0}
    classifier = GraphClassifier("gin", **settings).fit(graphs, labels, validation=(graphs, labels[::-1]))
    assert classifier.history_[0]["snapshots"] == [2, 6, 14]
