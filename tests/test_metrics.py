import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import entropy
from sklearn.metrics import f1_score

from probgraph import InputError
from probgraph.metrics import best_match_f1, bit_error, overlapping_nmi

N = 12
covers = st.lists(st.sets(st.integers(0, N - 1), min_size=1, max_size=N - 1), min_size=1, max_size=4)


def as_matrix(cover):
    return np.array([[node in group for group in cover] for node in range(N)])


def nmi_by_definition(first, second):
    """McDaid, Greene and Hurley's equations, one pair of sets at a time."""
    everyone = set(range(N))

    def own(x):
        return entropy([len(x), N - len(x)])

    def given_one(x, y):
        cells = [len(everyone - x - y), len(y - x), len(x - y), len(x & y)]
        a, b, c, d = (-n / N * np.log(n / N) if n else 0.0 for n in cells)
        return a + b + c + d - own(y) if a + d >= b + c else own(x)

    def information(xs, ys):
        return sum(own(x) - min(given_one(x, y) for y in ys) for x in xs)

    mutual = (information(first, second) + information(second, first)) / 2
    return mutual / max(sum(map(own, first)), sum(map(own, second)))


@given(covers, covers)
def test_nmi_follows_its_definition_for_sets_and_arrays(first, second):
    expected = nmi_by_definition(first, second)
    assert overlapping_nmi(first, second, nodes=N) == pytest.approx(expected, abs=1e-12)
    assert overlapping_nmi(as_matrix(first), as_matrix(second) * 0.8) == pytest.approx(expected, abs=1e-12)
    assert overlapping_nmi(first, pd.DataFrame(as_matrix(second))) == pytest.approx(expected, abs=1e-12)


@given(covers, covers)
def test_f1_agrees_with_scikit_learn(first, second):
    scores = np.array([[f1_score(x, y) for y in as_matrix(second).T] for x in as_matrix(first).T])
    assert best_match_f1(first, second) == pytest.approx((scores.max(0).mean() + scores.max(1).mean()) / 2)


@pytest.mark.parametrize("metric", [overlapping_nmi, best_match_f1])
def test_scores_are_finite_when_nodes_belong_to_nothing(metric):
    some, nothing = as_matrix([{0, 1}, {1, 2}]), np.zeros((N, 2))
    assert metric(some, some[:, ::-1]) == pytest.approx(1)
    assert metric(some, nothing) == metric(some, nothing[:, :0]) == metric([{"a"}, {"b"}], []) == 0
    assert metric(nothing, nothing) == 1


def test_bit_error_matches_clusters_and_optionally_complements():
    truth = as_matrix([{0, 1, 2}, {2, 3}])
    assert bit_error(truth, as_matrix([{2, 3, 4}, {0, 1, 2}])) == 1 / 24
    assert bit_error(truth, truth[:, :1]) == 2 / 24
    assert bit_error(truth, truth ^ [True, False], complements=True) == 0 < bit_error(truth, ~truth)


def test_labels_in_place_of_communities_are_refused():
    with pytest.raises(InputError, match="list of sets"):
        overlapping_nmi([0, 1, 1], [{0}])
    with pytest.raises(InputError, match="12 and 3 rows"):
        overlapping_nmi(np.zeros((N, 1)), np.zeros((3, 1)))
