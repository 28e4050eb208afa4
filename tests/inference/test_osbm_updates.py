from itertools import product

import numpy as np
import pytest
import torch

from probgraph.inference.elbo import JaakkolaJordanELBO
from probgraph.inference.osbm_amortized import RelaxedELBO
from probgraph.inference.osbm_search import begin, spare_clusters
from probgraph.inference.osbm_updates import Problem
from probgraph.metrics import bit_error
from probgraph.models.osbm import OSBMGuide, OSBMModel
from probgraph.models.osbm_data import as_graph_data
from probgraph.models.osbm_edges import Edges
from probgraph.models.osbm_simulation import planted_graph, planted_weights
from probgraph.runtime import seeded

SHAPES = list(product([True, False], ["full", "assortative"]))


def noisy_start(n_nodes, n_clusters, directed, proportion=0.3, strength=2.5, flips=0.1):
    weights = planted_weights("assortative", n_clusters, strength, -3.5)
    graph, truth = planted_graph(
        n_nodes, [proportion] * n_clusters, weights, directed=directed, random_state=0
    )
    random = np.random.default_rng(0)
    data = as_graph_data(graph, unobserved=random.integers(n_nodes, size=(3 * n_nodes, 2)))
    return data, truth, np.abs(truth - (random.random(truth.shape) < flips))


def fitted(model, guide, data, start, max_iter, tol):
    with seeded(0):
        updates = begin(Problem.of(model, guide, data), "given", start).updates
        updates.run(max_iter, tol)
    updates.write_to(guide)
    assert np.all(np.diff(updates.history) >= 0)
    assert -JaakkolaJordanELBO().loss(model, guide, data) == pytest.approx(updates.elbo, rel=1e-10)
    return updates


@pytest.mark.parametrize(("directed", "structure"), SHAPES)
@pytest.mark.parametrize(
    ("bound", "estimate", "n_candidates"),
    [
        ("pattern", "bayes", None),
        ("pattern", "point", 3),
        ("pairwise", "bayes", None),
        ("pairwise", "point", None),
    ],
)
def test_updates_climb_to_a_stationary_point_of_pyros_elbo(
    directed, structure, bound, estimate, n_candidates
):
    data, _, start = noisy_start(32, 2, directed)
    model = OSBMModel(2, structure, weight_scale=2.0, proportion_prior=(2.0, 3.0))
    guide = OSBMGuide(2, bound, estimate, n_candidates=n_candidates)
    updates = fitted(model, guide, data, start, 400, 1e-8)
    JaakkolaJordanELBO().differentiable_loss(model, guide, data).backward()
    assert updates.history[-1] > updates.history[0]
    assert max(float(parameter.grad.abs().max()) for parameter in guide.parameters()) < 0.02


def test_few_candidates_agree_with_full_enumeration():
    data, _, start = noisy_start(120, 6, True, proportion=0.2, flips=0.03)
    full, few = (fitted(OSBMModel(6), OSBMGuide(6, n_candidates=k), data, start, 50, 1e-6) for k in (64, 12))
    assert (full.factor.candidates, few.factor.candidates.shape) == (None, (120, 12))
    assert few.elbo == pytest.approx(full.elbo, abs=0.5)
    torch.testing.assert_close(few.factor.mean, full.factor.mean, atol=0.03, rtol=0)


def test_64_clusters_reach_patterns_that_the_start_lacks():
    data, truth, _ = noisy_start(700, 64, False, proportion=0.025, strength=6.0)
    start = truth.copy()
    start[::4] *= start[::4].cumsum(1) == 1  # a quarter of the nodes keep only their first cluster
    updates = fitted(OSBMModel(64), OSBMGuide(64), data, start, 4, 0)
    assert bit_error(truth, updates.factor.mean) < bit_error(truth, start) / 10


@pytest.mark.parametrize(("directed", "structure"), SHAPES)
def test_the_encoders_objective_is_the_likelihood_and_its_subsample_is_unbiased(directed, structure):
    data, truth, _ = noisy_start(40, 2, directed)
    problem = Problem.of(OSBMModel(2, structure), OSBMGuide(2), data)
    z, weights = torch.from_numpy(truth), torch.linspace(1, -2, problem.layout.size).double()
    exact = float(Edges(z, weights, problem.layout, unobserved=data.unobserved).log_prob(data.adjacency))
    objective = RelaxedELBO(problem)
    with seeded(0):
        assert float(objective.log_likelihood(z, weights)) == pytest.approx(exact)
        objective.n_columns = 20
        assert np.mean([objective.log_likelihood(z, weights) for _ in range(200)]) == pytest.approx(
            exact, rel=0.02
        )


def test_empty_and_repeated_clusters_are_spare():
    memberships = torch.tensor([[0.9, 0.1, 0.8, 0.9], [0.9, 0.4, 0.7, 0.0], [0.0, 0.0, 0.0, 0.9]])
    assert spare_clusters(memberships) == ([1], [2])
