import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import probgraph
from probgraph import GTM, GTMClassifier, GTMRegressor, InputError

SETTINGS = {"grid": (14, 14), "basis": (4, 4), "tol": 1e-3}


def sheet(n_rows, seed):
    rng = np.random.default_rng(seed)
    u, v = rng.uniform(-1, 1, (2, n_rows))
    rows = np.column_stack([2 * u, v, np.sin(2 * u), u * v]) + 0.05 * rng.normal(size=(n_rows, 4))
    return pd.DataFrame(rows, columns=list("abcd")), u**2 + v + 0.1 * rng.normal(size=n_rows)


(X, Y), (NEW_X, NEW_Y) = sheet(800, 0), sheet(800, 1)


@pytest.fixture(scope="module")
def gtm():
    return GTM(**SETTINGS).fit(X)


@parametrize_with_checks([GTMClassifier((6, 6), (3, 3), max_iter=6, tol=0), GTMRegressor(tol=1e-2)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("error")
def test_classes_are_predicted_from_bayes_rule_on_the_nodes():
    labels, weights = np.where(Y > 0.3, "high", "low"), 1 + np.arange(800) % 3
    classifier = GTMClassifier(**SETTINGS, smoothing=1e-9).fit(X, labels, weights)
    assert classifier.score(NEW_X, np.where(NEW_Y > 0.3, "high", "low")) > 0.92
    shares = classifier.map_.predict_proba(X).T * weights
    high = classifier.map_.predict_proba(NEW_X) @ (shares @ (Y > 0.3) / shares.sum(1))
    np.testing.assert_allclose(classifier.predict_proba(NEW_X), np.column_stack([high, 1 - high]), atol=1e-5)


def test_properties_come_with_honest_spreads(gtm):
    regressor = GTMRegressor.from_map(gtm, X, np.column_stack([Y, 1e9 - Y]))
    mean, std = regressor.predict(NEW_X, return_std=True)
    assert np.std(mean[:, 0] - NEW_Y) < 0.15
    assert 0.85 < np.mean(np.abs(mean[:, 0] - NEW_Y) < 1.645 * std[:, 0]) < 0.99
    np.testing.assert_allclose(1e9 - mean[:, 1], mean[:, 0], atol=1e-5)
    np.testing.assert_allclose(std[:, 1], std[:, 0], atol=1e-5)


def test_a_node_without_rows_predicts_the_mean(gtm):
    left = (X["a"] < -1).to_numpy()
    regressor = GTMRegressor.from_map(gtm, X[left], Y[left])
    np.testing.assert_array_equal(regressor.map_.centers_, gtm.centers_)
    np.testing.assert_allclose(regressor.predict(NEW_X[NEW_X["a"] > 1]), Y[left].mean())


def test_the_domain_holds_typical_rows_and_no_others(gtm):
    regressor = GTMRegressor.from_map(gtm, X, Y, coverage=0.95)
    assert regressor.in_domain(X).mean() == pytest.approx(0.95, abs=0.002)
    np.testing.assert_array_equal(
        regressor.in_domain(NEW_X), gtm.score_samples(NEW_X) >= regressor.threshold_
    )
    assert regressor.in_domain(NEW_X).mean() > 0.88
    assert regressor.in_domain(NEW_X.assign(d=np.nan)).mean() > 0.8
    assert regressor.in_domain(NEW_X.assign(c=NEW_X["c"] + 1)).mean() < 0.02
    assert not regressor.in_domain(NEW_X * np.nan).any()


@pytest.mark.parametrize(("kind", "y"), [(GTMClassifier, np.where(Y > 0, "007", "=7")), (GTMRegressor, Y)])
def test_saved_landscapes_predict_alike(gtm, kind, y, tmp_path):
    landscape = kind.from_map(gtm, X, y)
    landscape.save(tmp_path / "model")
    loaded = probgraph.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(NEW_X), landscape.predict(NEW_X))
    np.testing.assert_array_equal(loaded.in_domain(NEW_X), landscape.in_domain(NEW_X))


def test_a_refused_fit_keeps_the_earlier_classes(gtm):
    classifier = GTMClassifier.from_map(gtm, X, np.where(Y > 0, "up", "down"))
    before = classifier.predict(NEW_X)
    with pytest.raises(InputError, match="800 rows, but y has 3"):
        classifier.fit(X.iloc[:, :2], ["p", "q", "r"])
    np.testing.assert_array_equal(classifier.predict(NEW_X), before)


@pytest.mark.parametrize("settings", [{"smoothing": 0}, {"coverage": 1.5}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        GTMRegressor(**settings).fit(X, Y)
