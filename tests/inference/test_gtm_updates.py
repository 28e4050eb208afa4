from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

from probgraph import InputError
from probgraph.inference import gtm_products
from probgraph.inference.gtm_em import IncrementalEM, fit_batch, fit_incremental
from probgraph.inference.gtm_rows import RowSource
from probgraph.inference.gtm_start import pca_start, random_start
from probgraph.inference.gtm_statistics import collect
from probgraph.inference.gtm_updates import MapUpdates
from probgraph.models.gtm_maths import logit_terms
from probgraph.models.lattice import axis_spans


def sheet(n_rows, n_columns=6, seed=0):
    frequencies = np.random.default_rng(0).normal(size=(2, n_columns))
    rng = np.random.default_rng(seed)
    return np.sin(rng.uniform(-1, 1, (n_rows, 2)) @ frequencies) + 0.1 * rng.normal(size=(n_rows, n_columns))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("grid", "n_columns", "factored"), [((14, 11), 3, False), ((14, 11), 40, True), ((90,), 40, True)]
)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("holes", [0, 0.2])
def test_every_route_gives_the_plain_statistics(monkeypatch, dtype, grid, n_columns, factored, sparse, holes):
    monkeypatch.setattr(gtm_products, "_SPARSE_SHARE", float(sparse))
    monkeypatch.setattr("probgraph.inference.gtm_statistics.chunk_rows", lambda *_: 64)
    rng, basis = np.random.default_rng(0), (4, 3)[: len(grid)]
    features, spans = MapUpdates(grid, basis).basis_matrix.numpy(), axis_spans(grid, basis, 1.0)
    centers = features @ rng.normal(size=(features.shape[1], n_columns))
    rows, weights, spread = sheet(150, n_columns), rng.random(150), rng.random(len(centers))
    known = rng.random(rows.shape) >= holes
    known[:64] = True
    terms = logit_terms(torch.tensor(centers), 3.0, torch.tensor(spread))
    route = gtm_products.cheapest_map(terms.slope, terms.intercepts.sum(1), spans, dtype)
    assert isinstance(route, gtm_products.FactoredLogitMap) == factored

    found = collect(RowSource(np.where(known, rows, np.nan), weights), terms, spans, dtype)

    exponents = -1.5 * (((rows[:, None] - centers) ** 2 + spread[:, None]) * known[:, None]).sum(-1)
    shares = softmax(exponents, 1).T * weights
    close = {"rtol": 0, "atol": 2e-3 if dtype == torch.float32 else 1e-9}
    np.testing.assert_allclose(found.counts, shares.sum(1), **close)
    np.testing.assert_allclose(features.T @ found.sums.numpy(), features.T @ shares @ (rows * known), **close)
    np.testing.assert_allclose(found.missing.expand(centers.shape), shares @ ~known, **close)
    np.testing.assert_allclose(
        found.log_sums - 1.5 * found.squares, weights @ logsumexp(exponents, 1), **close
    )
    np.testing.assert_allclose([found.rows, found.cells], [weights.sum(), weights @ known.sum(1)])


@pytest.mark.parametrize("regularization", [0, 0.1, 10])
def test_point_estimates_follow_the_textbook_em(regularization):
    rows, updates = sheet(300), MapUpdates((7, 6), (3, 3), 1.0, regularization, "point")
    start = pca_start(updates, RowSource(rows))
    features, weights, precision = updates.basis_matrix.numpy(), start.weights.numpy(), float(start.precision)
    for _ in range(5):
        shares = softmax(-precision / 2 * cdist(features @ weights, rows, "sqeuclidean"), 0)
        system = features.T @ np.diag(shares.sum(1)) @ features + regularization / precision * np.eye(10)
        weights = np.linalg.solve(system, features.T @ shares @ rows)
        error = (shares * cdist(features @ weights, rows, "sqeuclidean")).sum()
        precision = rows.size / (error + 2e-3)  # the prior's rate is the one departure
    fit = fit_batch(updates, RowSource(rows), start, max_iter=5, tol=0, momentum=False)
    np.testing.assert_allclose(updates.centers(fit.state), features @ weights, atol=1e-6)
    assert fit.state.precision == pytest.approx(precision)


@pytest.mark.parametrize("n_rows", [20, 500])
def test_the_start_spans_the_strongest_directions_wherever_they_stand(n_rows):
    rows = np.random.default_rng(0).normal(size=(n_rows, 40)) * 0.01
    rows[:, 31] *= 900
    rows[:, 7] *= 300
    updates = MapUpdates((5, 9), (4, 4))
    centers = updates.centers(pca_start(updates, RowSource(rows))).numpy()
    assert np.argsort(-centers.std(0))[:2].tolist() == [31, 7]
    assert abs(np.corrcoef(centers[:, 31], updates.nodes[:, 1])[0, 1]) > 0.98


def test_a_random_start_is_seeded_and_learns():
    updates, source = MapUpdates((8, 8), (3, 3), estimate="point"), RowSource(sheet(300))
    first, second = (random_start(updates, 6, torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first.weights, second.weights)
    assert fit_batch(updates, source, first, max_iter=60, tol=0).state.precision > 30


def test_momentum_gets_further_in_the_same_number_of_steps():
    updates, source = MapUpdates((12, 12), (5, 5)), RowSource(sheet(1000))
    start = pca_start(updates, source)
    fast = fit_batch(updates, source, start, max_iter=20, tol=0).history
    plain = fit_batch(updates, source, start, max_iter=40, tol=0, momentum=False).history
    assert fast[-1] > plain[-1]


def test_keyed_batches_end_at_a_fixed_point_of_batch_em():
    rows = sheet(200)
    rows[::7, 2] = np.nan
    updates, source = MapUpdates((4, 4), (2, 2)), RowSource(rows)
    em = IncrementalEM(updates, pca_start(updates, source))
    for step in range(300):
        em.step(source.take(slice(step % 3, None, 3)), step % 3)
    assert em.total.rows == pytest.approx(200)
    again = updates.maximize(em.state, updates.statistics(em.state, source))
    np.testing.assert_allclose(again.weights, em.state.weights, atol=1e-4)


def test_a_bad_batch_loses_nothing():
    updates, source = MapUpdates((4, 4), (2, 2)), RowSource(sheet(50))
    em = IncrementalEM(updates, pca_start(updates, source))
    em.step(source)
    state, total = em.state, em.total
    with pytest.raises(InputError, match="too large"):
        em.step(RowSource(sheet(50) * 1e200))
    assert em.state is state and em.total is total


def test_incremental_em_returns_the_best_state_on_validation_rows():
    updates = MapUpdates((10, 10), (7, 7), regularization=0, estimate="point")
    source, validation = RowSource(sheet(80)), RowSource(sheet(200, seed=1))
    fit = fit_incremental(updates, source, pca_start(updates, source), validation=validation, patience=2)
    assert fit.converged and fit.history[-1] < max(fit.history)
    score = updates.log_likelihood(fit.state, updates.statistics(fit.state, validation)) / 200
    assert score == pytest.approx(max(fit.history))


def test_incremental_em_needs_fewer_passes():
    updates, source = (
        MapUpdates((8, 8), (4, 4), estimate="point"),
        RowSource(torch.tensor(sheet(20_000)).float()),
    )
    start = pca_start(updates, source)
    state = fit_incremental(
        updates, source, start, max_epochs=6, generator=torch.Generator().manual_seed(0)
    ).state
    plain = fit_batch(updates, source, start, max_iter=8, tol=0, momentum=False)
    assert updates.objective(state, updates.statistics(state, source)) > plain.history[-1]


def test_a_very_sharp_map_is_scored_in_double_precision():
    updates = MapUpdates((8, 8), (3, 3), estimate="point")
    state = replace(
        pca_start(updates, RowSource(sheet(50))), precision=torch.tensor(1e8, dtype=torch.float64)
    )
    rows = updates.centers(state).float()
    expected = 3 * np.log(1e8 / (2 * np.pi)) - np.log(64)
    assert updates.log_likelihood(state, updates.statistics(state, RowSource(rows))) / 64 == pytest.approx(
        expected
    )
