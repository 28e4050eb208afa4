import copy
import pickle
import random

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import probgraph
from probgraph import GTM, InputError
from probgraph.inference.elbo import JaakkolaJordanELBO
from probgraph.inference.svi import maximize_elbo
from probgraph.models.gtm import WeightedRows
from probgraph.runtime import seeded

SMALL = {"grid": (8, 7), "basis": (3, 3)}
SETTINGS = [
    {},
    {"regularization": "auto", "standardize": True},
    {"grid": (20,), "basis": (5,)},
    {"estimate": "point"},
    {"estimate": "point", "regularization": 0},
    {"estimate": "point", "regularization": "1/beta"},
]


def sheet(n_rows=200, seed=0):
    """Rows near a bent sheet, with noise 0.05, and their places on it."""
    rng = np.random.default_rng(seed)
    u, v = places = rng.uniform(-1, 1, (2, n_rows))
    rows = np.column_stack([2 * u, v, np.sin(2 * u), 0.5 * u * v, 0.5 * np.cos(2 * v)])
    return rows + 0.05 * rng.normal(size=rows.shape), places.T


def with_holes(rows, share=0.2):
    return np.where(np.random.default_rng(1).random(rows.shape) < share, np.nan, rows)


@pytest.fixture(scope="module")
def rows():
    return sheet()[0]


@pytest.fixture(scope="module")
def fitted(rows):
    return GTM(**SMALL, random_state=0).fit(rows)


@parametrize_with_checks([GTM((5, 5), (3, 3), max_iter=8, tol=0)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_a_planted_sheet_is_recovered():
    rows, places = sheet(1500)
    gtm = GTM((25, 25), (5, 5)).fit(rows)
    assert gtm.converged_
    assert (np.abs(np.corrcoef(gtm.transform(rows).T, places.T).diagonal(2)) > 0.99).all()
    assert gtm.precision_**-0.5 == pytest.approx(0.05, rel=0.2)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("awkward", [False, True], ids=["plain", "holes and weights"])
def test_history_rises_to_pyros_elbo(rows, settings, awkward):
    data = WeightedRows(with_holes(rows), np.arange(200) % 4 / 2) if awkward else WeightedRows(rows, None)
    gtm = GTM(**SMALL | settings, max_iter=40, tol=0).fit(data.rows, sample_weight=data.weights)
    assert len(gtm.history_) == gtm.n_iter_ == 40
    assert np.diff(gtm.history_).min() > -1e-8
    assert -JaakkolaJordanELBO().loss(gtm.model_, gtm.guide_, data) == pytest.approx(
        gtm.history_[-1], abs=1e-6
    )


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_closed_form_updates_stop_where_pyros_gradient_vanishes(rows, settings):
    data = with_holes(rows[:80])
    gtm = GTM(**{"grid": (4, 3), "basis": (2, 2)} | settings, max_iter=2000, tol=1e-12).fit(data)
    JaakkolaJordanELBO().differentiable_loss(gtm.model_, gtm.guide_, data).backward()
    parameters = [p for p in (*gtm.model_.parameters(), *gtm.guide_.parameters()) if p.requires_grad]
    assert max(parameter.grad.abs().max() for parameter in parameters) < 0.01


def test_single_precision_keeps_the_objective():
    rows = sheet(4000)[0] @ np.random.default_rng(0).normal(size=(5, 30))
    gtm = GTM(max_iter=60, tol=0).fit(rows + 1e6)
    assert np.diff(gtm.history_).min() / 4000 > -1e-4
    elbo = -JaakkolaJordanELBO().loss(gtm.model_, gtm.guide_, rows + 1e6)
    assert gtm.history_[-1] / 4000 == pytest.approx(elbo / 4000, abs=1e-4)


@pytest.mark.parametrize("estimate", ["bayes", "point"])
def test_svi_comes_within_a_hundredth_of_a_nat_a_row(estimate):
    rng = np.random.default_rng(0)
    u, v = np.repeat(np.mgrid[-1:2, -1:2].reshape(2, -1), 15, axis=1)
    rows = np.column_stack([2 * u, 1.2 * v, 0.4 * u**2, 0.3 * u * v]) + 0.15 * rng.normal(size=(135, 4))
    settings = {"grid": (3, 3), "basis": (3, 3), "estimate": estimate}
    fast, slow = GTM(**settings).fit(rows), GTM(**settings, method="svi", max_iter=600).fit(rows)
    assert slow.history_[-1] / 135 == pytest.approx(fast.history_[-1] / 135, abs=0.01)
    assert -JaakkolaJordanELBO().loss(slow.model_, slow.guide_, rows) == pytest.approx(slow.history_[-1])
    np.testing.assert_allclose(slow.centers_, fast.centers_, atol=0.02)
    with seeded(0):
        further = maximize_elbo(fast.model_, fast.guide_, rows, max_iter=40, tol=0, learning_rate=0.003)
    assert max(further.history) < fast.history_[-1] + 0.01


@pytest.mark.parametrize("standardize", [False, True])
def test_answers_marginalise_missing_cells_exactly(rows, standardize):
    holed = with_holes(rows * [1, 10, 1, 1, 0.1] + 3)
    holed[0] = np.nan
    gtm = GTM(**SMALL, standardize=standardize).fit(holed)
    cells = stats.norm.logpdf(holed[:, None], gtm.centers_, gtm.precision_**-0.5)
    joint = np.nansum(cells, -1) - np.log(56)
    shares = softmax(joint, 1)
    means, expected = shares @ gtm.lattice_, shares @ gtm.centers_
    np.testing.assert_allclose(gtm.score_samples(holed), logsumexp(joint, 1), atol=1e-9)
    np.testing.assert_allclose(gtm.predict_proba(holed), shares, atol=1e-9)
    np.testing.assert_allclose(gtm.transform(holed), means, atol=1e-9)
    np.testing.assert_allclose(gtm.occupancy(holed), shares.sum(0), atol=1e-9)
    np.testing.assert_array_equal(gtm.predict(holed[1:]), shares[1:].argmax(1))
    np.testing.assert_allclose(gtm.position_std(holed) ** 2, shares @ gtm.lattice_**2 - means**2, atol=1e-9)
    filled, std = gtm.impute(holed, return_std=True)
    known = ~np.isnan(holed)
    np.testing.assert_array_equal(filled[known], holed[known])
    np.testing.assert_allclose(filled[~known], expected[~known])
    np.testing.assert_allclose(std**2, ~known * (shares @ gtm.centers_**2 - expected**2 + 1 / gtm.precision_))


def test_a_weight_counts_as_repeats(rows):
    counts, holed = np.arange(200) % 3, with_holes(rows)
    weighted = GTM(**SMALL).fit(holed, sample_weight=counts)
    repeated = GTM(**SMALL).fit(holed.repeat(counts, 0))
    np.testing.assert_allclose(weighted.history_, repeated.history_)
    assert weighted.score(holed, sample_weight=counts) == pytest.approx(
        repeated.score(holed.repeat(counts, 0))
    )


def test_auto_regularization_has_the_best_evidence(rows):
    auto = GTM(**SMALL, regularization="auto").fit(rows)
    for factor in (0.1, 10):
        assert (
            GTM(**SMALL, regularization=factor * auto.regularization_).fit(rows).history_[-1]
            < auto.history_[-1]
        )


def test_inverse_transform_and_magnification(fitted):
    np.testing.assert_allclose(fitted.inverse_transform(fitted.lattice_), fitted.centers_)
    corner, right, up = fitted.inverse_transform([[0.3, -0.2], [0.3001, -0.2], [0.3, -0.1999]])
    area = np.linalg.svd([right - corner, up - corner], compute_uv=False).prod()
    assert fitted.magnification([[0.3, -0.2]]) == pytest.approx([area / 1e-8], rel=1e-3)


def test_samples_follow_the_density(fitted):
    draws = fitted.sample(20_000)
    expected = np.cov(fitted.centers_.T, bias=True) + np.eye(5) / fitted.precision_
    np.testing.assert_allclose(np.cov(draws.T), expected, atol=0.03)
    np.testing.assert_array_equal(draws, fitted.sample(20_000))
    assert not np.array_equal(draws, fitted.sample(20_000, random_state=1))


@pytest.mark.parametrize("method", ["cavi", "svi"])
def test_fits_leave_each_other_and_the_caller_alone(rows, method):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))  # noqa: NPY002

    settings = SMALL | {"method": method, "max_iter": 5, "tol": 0}
    with pyro.get_param_store().scope():
        pyro.param("weights", torch.ones(2))
        before, first = states(), GTM(**settings, random_state=0).fit(rows)
        places = first.transform(rows)
        GTM(**settings).fit(-rows[:50]).sample(3)
        assert states() == before
        assert {name: value.tolist() for name, value in pyro.get_param_store().items()} == {"weights": [1, 1]}
    np.testing.assert_array_equal(first.transform(rows), places)
    np.testing.assert_array_equal(GTM(**settings, random_state=0).fit_transform(rows), places)


def test_pipelines_searches_and_pandas(rows):
    table = pd.DataFrame(rows, columns=list("abcde"), index=range(500, 700))
    pipeline = make_pipeline(StandardScaler(), GTM((8, 8), tol=1e-2)).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"gtm__basis": [(2, 2), (4, 4)]}, cv=2).fit(table)
    assert search.best_params_ == {"gtm__basis": (4, 4)}
    places = search.transform(table)
    assert list(places.columns) == ["gtm0", "gtm1"] and places.index.equals(table.index)
    with pytest.raises(InputError, match="feature names"):
        GTM(**SMALL).fit(table).transform(table[list("edcba")])


def test_search_avoids_both_too_stiff_and_too_supple(rows):
    template = GTM((12, 12), regularization=1e-3, estimate="point", tol=1e-3, random_state=0)
    search = template.search(rows, {"basis": [(2, 2), (4, 4), (12, 12)]}, cv=2, sample_weight=np.ones(200))
    assert search.best_estimator_.basis == (4, 4)
    assert not hasattr(template, "n_features_in_")


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_saved_and_copied_maps_predict_and_learn_alike(rows, settings, tmp_path):
    table = pd.DataFrame(with_holes(rows), columns=list("abcde"))
    gtm = GTM(**SMALL | settings).partial_fit(table[:120], batch_id=0).partial_fit(table[120:], batch_id="b")
    gtm.set_params(basis_width=3.0).save(tmp_path / "map")
    twins = probgraph.load(tmp_path / "map"), pickle.loads(pickle.dumps(gtm)), copy.deepcopy(gtm)
    scores, next_scores = (
        gtm.score_samples(table),
        gtm.partial_fit(table[:120], batch_id=0).score_samples(table),
    )
    for twin in twins:
        np.testing.assert_allclose(twin.score_samples(table), scores)
        np.testing.assert_allclose(
            twin.partial_fit(table[:120], batch_id=0).score_samples(table), next_scores
        )


def test_posterior_draws_need_the_fitted_rows(rows, fitted):
    np.testing.assert_array_equal(fitted._fitted_data(rows)[0], rows)
    weighted = GTM(**SMALL).fit(rows, sample_weight=np.arange(200) % 3)
    assert weighted._fitted_data(WeightedRows(rows, np.arange(200) % 3))[0].weights.sum() == 199
    for gtm, other in (
        (fitted, rows[1:]),
        (fitted, rows + 0.01),
        (fitted, sheet(seed=1)[0]),
        (weighted, rows),
    ):
        with pytest.raises(InputError, match="not the rows"):
            gtm.sample_posterior(other)


def test_stopping_early_is_reported(rows):
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert not GTM(**SMALL, max_iter=3).fit(rows).converged_
    with pytest.raises(NotFittedError):
        GTM().inverse_transform([[0, 0]])


def test_nothing_is_made_on_the_default_device(rows, fitted):
    with torch.device("meta"):  # as the CPU is to a fit on a GPU
        gtm = GTM(**SMALL, device="cpu").fit(rows)
        answers = gtm.transform(rows), gtm.magnification(), gtm.score_samples(rows)
    np.testing.assert_array_equal(answers[0], fitted.transform(rows))


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["cavi", "svi"])
def test_the_gpu_agrees_with_the_cpu(rows, method, tmp_path):
    holed, settings = with_holes(rows), SMALL | {"method": method, "max_iter": 20, "tol": 0}
    cpu, gpu = (GTM(**settings, device=device).fit(holed) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.impute(holed), cpu.impute(holed), atol=1e-5)
    gpu.save(tmp_path / "map")
    np.testing.assert_allclose(
        probgraph.load(tmp_path / "map", "cpu").transform(holed), gpu.transform(holed), atol=1e-9
    )
