import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sklearn.exceptions import NotFittedError

from probgraph import GTM, InputError

ROWS = np.random.default_rng(0).normal(size=(60, 4)) * [3, 2, 1, 0.5]
HARD = {
    "one column": ROWS[:, :1],
    "two columns": ROWS[:, :2],
    "five rows": ROWS[:5],
    "two rows": ROWS[:2],
    "more columns than rows": np.random.default_rng(1).normal(size=(8, 300)),
    "constant column": np.column_stack([ROWS, np.full(60, 0.1)]),
    "duplicate columns": ROWS[:, [0, 0, 0]],
    "three distinct rows": ROWS[:3].repeat(20, 0),
    "one far outlier": np.vstack([ROWS, [1e9, 0, 0, 0]]),
    "mostly missing": np.where(np.random.default_rng(2).random(ROWS.shape) < 0.8, np.nan, ROWS),
}
QUICK = {"grid": (9, 9), "basis": (4, 4), "max_iter": 25, "tol": 0}


def assert_sound(gtm, rows):
    assert np.abs(gtm.transform(rows)).max() <= 1
    for values in (gtm.score_samples(rows), gtm.impute(rows), gtm.precision_, gtm.history_):
        assert np.isfinite(values).all()
    assert np.diff(gtm.history_).min() > -1e-6 * np.size(rows)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize(
    "settings",
    [{}, {"regularization": "auto", "standardize": True}, {"estimate": "point", "regularization": 0}],
    ids=["default", "auto", "unregularised"],
)
def test_hard_data_fits(name, settings):
    rows = HARD[name]
    gtm = GTM(**QUICK, **settings).fit(rows)
    assert_sound(gtm, rows)
    assert np.max(gtm.precision_ * gtm.model_.scale.numpy() ** 2) <= 1001 * (1 + rows.size / 2)


@given(
    arrays(
        float,
        array_shapes(min_dims=2, max_dims=2, min_side=2),
        elements=st.sampled_from([0, 1, -3e4, np.nan]),
    )
)
def test_any_small_table_fits_or_is_refused_by_name(rows):
    try:
        gtm = GTM((4, 4), (3, 3), max_iter=6, tol=0).fit(rows)
    except InputError as error:
        assert "identical" in str(error) or "only missing" in str(error)
    else:
        assert_sound(gtm, rows)


@pytest.mark.parametrize("name", ["one column", "two columns", "constant column", "mostly missing"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 1e6), (1e-6, 0), (1e40, -1e42)])
def test_units_do_not_move_the_map(name, scale, shift):
    rows = HARD[name]
    plain, moved = GTM(**QUICK).fit(rows), GTM(**QUICK).fit(rows * scale + shift)
    np.testing.assert_allclose(moved.transform(rows * scale + shift), plain.transform(rows), atol=1e-5)
    assert moved.precision_ * scale**2 == pytest.approx(plain.precision_, rel=1e-5)


def test_standardizing_makes_each_columns_unit_irrelevant():
    places = [GTM(**QUICK, standardize=True).fit_transform(ROWS * units) for units in (1, [1e-6, 1, 1e5, 7])]
    np.testing.assert_allclose(*places, atol=1e-7)


def test_every_kind_of_table_gives_one_map():
    rows = np.round(ROWS * 10)
    frozen = rows.copy()
    frozen.flags.writeable = False
    expected = GTM(**QUICK).fit_transform(rows)
    kinds = [rows.astype(kind) for kind in (np.int16, np.float16, np.float32, ">f8", object)]
    kinds += [frozen, rows[::-1].copy()[::-1], np.asfortranarray(rows), rows.tolist()]
    kinds += [
        torch.tensor(rows, requires_grad=True),
        torch.tensor(rows).bfloat16(),
        pd.DataFrame(rows).astype("Int64"),
    ]
    for table in kinds:
        np.testing.assert_allclose(GTM(**QUICK).fit_transform(table), expected, atol=1e-8)
    np.testing.assert_array_equal(rows, np.round(ROWS * 10))


def test_every_mark_of_a_missing_cell_is_honoured():
    rows = HARD["mostly missing"]
    expected = GTM(**QUICK).fit_transform(rows)
    for table in (
        pd.DataFrame(rows).astype("Float64"),
        np.ma.masked_equal(np.nan_to_num(rows, nan=-999), -999),
    ):
        np.testing.assert_allclose(GTM(**QUICK).fit_transform(table), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.full((30, 3), 0.1), "identical"),
        (ROWS[:1], "1 sample"),
        (ROWS[:, 0], "2D array"),
        (np.where(np.arange(4) == 2, np.nan, ROWS), "Column 2 .* only missing"),
        (np.vstack([ROWS, [0, -np.inf, 0, 0]]), "Column 1 .* infinity"),
        (ROWS * 1e200, "too large"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "string"),
        (np.zeros((2, 200_000)), "beyond the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_data_is_refused_by_its_cause(rows, message):
    gtm = GTM()
    with pytest.raises(InputError, match=message):
        gtm.fit(rows)
    with pytest.raises(NotFittedError):
        gtm.transform(ROWS)


def test_a_refused_fit_keeps_the_earlier_one():
    table = pd.DataFrame(ROWS, columns=list("abcd"))
    gtm = GTM(**QUICK).fit(table)
    places = gtm.transform(table)
    for refused in (lambda: gtm.fit(np.ones((5, 2))), lambda: gtm.partial_fit(table * np.inf)):
        with pytest.raises(InputError):
            refused()
        np.testing.assert_array_equal(gtm.transform(table), places)
    with pytest.raises(InputError, match="infinity"):
        gtm.score_samples(table * np.inf)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regularization": 0}, "needs estimate='point'"),
        ({"regularization": "1/beta"}, "needs estimate='point'"),
        ({"regularization": "auto", "estimate": "point"}, "needs estimate='bayes'"),
        ({"regularization": -1}, "at least 0"),
        ({"method": "em"}, "method must be"),
        ({"estimate": "map"}, "estimate must be"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": -1}, "tol"),
        ({"random_state": "x"}, "random_state"),
        ({"grid": (200, 200), "method": "svi"}, "Use method='cavi'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        GTM(**settings).fit(ROWS.repeat(30, 0))


@pytest.mark.parametrize("weights", [np.ones(59), -np.ones(60), np.zeros(60), np.full(60, np.nan), "many"])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="sample_weight"):
        GTM().fit(ROWS, sample_weight=weights)
