import itertools

import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from scipy import special, stats

from probgraph import InputError
from probgraph.models.osbm import OSBMGuide, OSBMModel
from probgraph.models.osbm_candidates import nearest_pattern_factor
from probgraph.models.osbm_data import GraphData
from probgraph.models.osbm_edges import Edges
from probgraph.models.osbm_memberships import BernoulliFactor, MembershipPrior, PatternFactor, all_patterns
from probgraph.models.osbm_simulation import draw_edges, planted_graph, planted_weights
from probgraph.models.osbm_weights import Moments, WeightLayout, augment
from probgraph.runtime import seeded

LAYOUTS = list(itertools.product([True, False], repeat=2))


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def tiny(directed):
    return GraphData.from_rows(range(4), [[0, 1, 2, 3], [1, 2, 0, 2]], directed, unobserved=[[3], [1]])


def scipy_log_likelihood(data, z, matrix, offset=0.0):
    first = np.c_[z, np.ones(len(z))]
    terms = stats.bernoulli.logpmf(data.adjacency.numpy(), special.expit(first @ matrix @ first.T + offset))
    pairs = (itertools.permutations if data.directed else itertools.combinations)(range(data.n), 2)
    hidden = set(map(tuple, data.unobserved.T.tolist()))
    return sum(terms[pair] for pair in pairs if pair not in hidden)


def expectation(edges, data, memberships, weights=None):
    factors = {id(edges.memberships): memberships, id(edges.weights): weights}
    return edges.expected_log_prob(data.adjacency, lambda value: factors.get(id(value)))


@pytest.mark.parametrize(("directed", "assortative"), LAYOUTS)
def test_bounds_are_ordered_below_the_enumerated_evidence(directed, assortative):
    data, layout = tiny(directed), WeightLayout(2, directed, assortative)
    weights, alpha = 2 * randn(layout.size), torch.tensor([0.3, 0.6], dtype=torch.float64)
    bits = BernoulliFactor(randn(4, 2))
    states = all_patterns(8).view(-1, 4, 2)
    likelihood = np.array([scipy_log_likelihood(data, z, layout.to_matrix(weights).numpy()) for z in states])
    prior = stats.bernoulli.logpmf(states.numpy(), alpha.numpy()).sum((1, 2))
    q = bits.log_prob(states).exp().numpy()

    edges = Edges(bits.sample(), weights, layout, unobserved=data.unobserved)
    rest = MembershipPrior(alpha, 4).log_prob(bits.mean) + bits.entropy()
    pairwise = expectation(edges, data, bits) + rest
    pattern = expectation(edges, data, nearest_pattern_factor(bits.logits)) + rest
    few = nearest_pattern_factor(bits.logits, n_candidates=2)

    assert pairwise < pattern < special.logsumexp(likelihood + prior)
    assert float(pattern) == pytest.approx(q @ (likelihood + prior - np.log(q)))
    assert float(expectation(edges, data, few)) == pytest.approx(
        few.log_prob(states).exp().numpy() @ likelihood
    )


@pytest.mark.parametrize(("directed", "assortative"), LAYOUTS)
@pytest.mark.parametrize("with_offset", [False, True])
def test_log_prob_is_the_bernoulli_likelihood(directed, assortative, with_offset):
    data, layout = tiny(directed), WeightLayout(3, directed, assortative)
    z, weights = (randn(4, 3) > 0).double(), randn(layout.size)
    offset = randn(4, 4) if with_offset else None
    edges = Edges(z, weights, layout, offset, data.unobserved)
    expected = scipy_log_likelihood(
        data, z, layout.to_matrix(weights).numpy(), offset.numpy() if with_offset else 0
    )
    for value in (data.adjacency, data.adjacency.to_sparse(), data.adjacency[None]):
        assert float(edges.log_prob(value)) == pytest.approx(expected)
    sure = BernoulliFactor(80 * z - 40)
    assert float(expectation(edges, data, sure)) == pytest.approx(expected)


@pytest.mark.parametrize(("directed", "assortative"), LAYOUTS)
def test_bounds_with_gaussian_weights_lie_just_below_the_sampled_expectation(directed, assortative):
    data, layout = tiny(directed), WeightLayout(2, directed, assortative)
    bits = BernoulliFactor(randn(4, 2))
    gaussian = dist.MultivariateNormal(randn(layout.size), scale_tril=0.4 * torch.eye(layout.size).double())
    draws = Edges(bits.sample((20_000,)), gaussian.sample((20_000,)), layout, unobserved=data.unobserved)
    sampled = draws.log_prob(data.adjacency).mean()
    edges = Edges(bits.sample(), gaussian.sample(), layout, unobserved=data.unobserved)
    pattern = expectation(edges, data, nearest_pattern_factor(bits.logits), gaussian)
    assert expectation(edges, data, bits, gaussian) < pattern < sampled + 0.05 < pattern + 0.5


@pytest.mark.parametrize(("directed", "assortative"), LAYOUTS)
@pytest.mark.parametrize("n_clusters", [2, 14])
def test_quadratic_forms_match_the_explicit_design_matrix(directed, assortative, n_clusters):
    layout = WeightLayout(n_clusters, directed, assortative)
    patterns = (randn(7, n_clusters) > 0).double()
    first, basis = augment(patterns), layout.to_matrix(torch.eye(layout.size).double())
    design = torch.einsum("cq,kqr,dr->cdk", first, basis, first)
    root, weight, table = randn(layout.size, layout.size), randn(7, 7), Moments.of_patterns(patterns)
    torch.testing.assert_close(layout.quadratic(root @ root.T, table), (design @ root).square().sum(-1))
    torch.testing.assert_close(
        layout.curvature(weight, table), torch.einsum("cd,cdk,cdl->kl", weight, design, design)
    )
    torch.testing.assert_close(layout.to_free(layout.to_matrix(root)), root)


@pytest.mark.parametrize("n_candidates", [None, 3])
@pytest.mark.parametrize("with_offset", [False, True])
def test_gradients_match_finite_differences(n_candidates, with_offset):
    data, layout = tiny(True), WeightLayout(2, True, False)
    start = nearest_pattern_factor(randn(4, 2), n_candidates)

    def bound(logits, weights, offset):
        factor = PatternFactor(start.patterns, logits.log_softmax(1), start.candidates)
        edges = Edges(factor.sample(), weights, layout, offset if with_offset else None, data.unobserved)
        return expectation(edges, data, factor) + factor.entropy()

    assert torch.autograd.gradcheck(
        bound, [x.requires_grad_() for x in (start.log_probs, randn(9), randn(4, 1))]
    )


def test_pattern_factor_draws_follow_its_probabilities_at_64_clusters():
    factor = nearest_pattern_factor(2 * randn(5, 64) - 3)
    draws = factor.sample((4_000,))
    torch.testing.assert_close(draws.mean(0), factor.mean, atol=0.04, rtol=0)
    assert float(-factor.log_prob(draws).mean()) == pytest.approx(float(factor.entropy()), abs=0.1)


@pytest.mark.parametrize("directed", [True, False])
def test_simulated_edges_have_the_models_probabilities(directed):
    z, layout = (randn(6, 2) > 0).double(), WeightLayout(2, directed, False)
    edges = Edges(z, 1.5 * randn(layout.size), layout)
    frequency = torch.stack([edges.sample() for _ in range(1_500)]).mean(0)
    torch.testing.assert_close(frequency, edges.logits.sigmoid().fill_diagonal_(0), atol=0.05, rtol=0)


def test_simulation_never_visits_all_pairs():
    graph, truth = planted_graph(
        300_000, [0.1, 0.1], planted_weights("cyclic", 2, 1.0, -14.0), random_state=0
    )
    expected = 300_000**2 * np.exp(-14) * (1 + 0.01 * (np.e - 1)) ** 2
    assert graph.edges.shape[1] == pytest.approx(expected, rel=0.02)
    with pytest.raises(InputError, match="Lower the bias"):
        draw_edges(torch.from_numpy(truth), torch.zeros(3, 3), True)


@pytest.mark.parametrize("bound", ["pattern", "pairwise"])
@pytest.mark.parametrize("estimate", ["bayes", "point"])
def test_stock_pyro_tools_take_the_model_and_guide(bound, estimate):
    graph, model, guide = nx.karate_club_graph(), OSBMModel(3), OSBMGuide(3, bound, estimate)
    guide.initialize(model, graph)
    draws = Predictive(model, guide=guide, num_samples=3)()["edges"].view(3, 34, 34)
    assert torch.equal(draws, draws.mT) and draws.sum() > 0
    assert np.isfinite(Trace_ELBO().loss(model, guide, graph))
    assert not list(pyro.get_param_store().keys())


def test_copy_from_converts_between_bounds_and_estimates():
    source, target = OSBMGuide(3, "pairwise", "point"), OSBMGuide(3)
    source.initialize(OSBMModel(3), nx.karate_club_graph())
    target.copy_from(source)
    for name in ("proportions_factor", "weights_factor", "memberships_factor"):
        torch.testing.assert_close(getattr(target, name)().mean, getattr(source, name)().mean)
    with pytest.raises(InputError, match="another graph"):
        target.initialize(OSBMModel(3), nx.path_graph(5))
