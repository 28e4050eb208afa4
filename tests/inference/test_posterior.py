import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit, logsumexp

from probgraph import GTM, OSBM, InputError
from probgraph.inference.arviz_compat import az, convergence, group, pareto_k
from probgraph.inference.export import _observed_pairs
from probgraph.models import planted_graph, planted_weights
from probgraph.models.osbm_data import GraphData


@pytest.fixture(scope="module")
def graph():
    data, _ = planted_graph(60, [0.35, 0.35], planted_weights("assortative", 2, 3.5, -3.0), random_state=0)
    return nx.relabel_nodes(data.to_networkx(), lambda node: f"{node:03}")


@pytest.fixture(scope="module")
def osbm(graph):
    return OSBM(2, random_state=0).fit(graph)


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    position = random.uniform(-1, 1, 150)
    rows = 1000 + 10 * np.column_stack([position, position**2]) + random.normal(size=(150, 2))
    rows[3, 0] = np.nan
    return pd.DataFrame(rows, columns=["width", "=height"], index=[f"s{row}" for row in range(150)])


@pytest.fixture(scope="module")
def gtm(table):
    return GTM(grid=(15,), basis=(3,), random_state=0).fit(table)


@pytest.fixture(scope="module")
def posteriors(osbm, graph, gtm, table):
    options = {"draws": 250, "warmup": 150, "max_observations": 200}
    return {
        (name, method): estimator.sample_posterior(data, method, **options)
        for name, estimator, data in (("osbm", osbm, graph), ("gtm", gtm, table))
        for method in ("vi", "mcmc")
    }


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["osbm", "gtm"])
@pytest.mark.parametrize("method", ["vi", "mcmc"])
def test_arviz_takes_the_result(posteriors, tmp_path, name, method):
    posterior = posteriors[name, method]
    assert type(posterior).__name__ == ("InferenceData" if az.__version__.startswith("0.") else "DataTree")
    assert hasattr(posterior, "sample_stats") == (method == "mcmc")
    small = "proportions" if name == "osbm" else "precision"
    assert az.summary(posterior, var_names=[small])["r_hat"].astype(float).max() < 1.05
    assert np.median(az.loo(posterior, pointwise=True).pareto_k) < 0.5
    assert az.plot_trace(posterior, var_names=[small]) is not None
    posterior.to_netcdf(str(tmp_path / "p.nc"))
    back = az.from_netcdf(tmp_path / "p.nc")
    for part in ("posterior", "posterior_predictive", "log_likelihood", "observed_data"):
        assert group(back, part).equals(group(posterior, part))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_compare_prefers_the_planted_number_of_clusters(posteriors, graph):
    too_few = OSBM(1, random_state=0).fit(graph).sample_posterior(graph, draws=250, max_observations=200)
    assert az.compare({"one": too_few, "two": posteriors["osbm", "vi"]}).index[0] == "two"


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_arviz_takes_weights_that_are_fixed_at_zero(graph):
    undirected = graph.to_undirected()
    posterior = OSBM(1, random_state=0).fit(undirected).sample_posterior(undirected, draws=30)
    assert az.summary(posterior, var_names=["weights"])["sd"].astype(float).gt(0).tolist() == [
        True,
        False,
        False,
        True,
    ]
    assert az.plot_trace(posterior, var_names=["weights"]) is not None


def test_variational_draws_agree_with_mcmc_and_the_bounds_own_do_not(posteriors, osbm):
    variational, sampled = (
        posteriors["osbm", m].posterior["weights"].values.reshape(2, 250, -1) for m in ("vi", "mcmc")
    )
    spread = sampled.std((0, 1))
    assert convergence(sampled)["r_hat"].max() < 1.05
    assert np.abs((variational - sampled).mean((0, 1)) / spread).max() < 0.4
    assert 0.85 < np.median(variational.std((0, 1)) / spread) < 1.15
    assert np.median(osbm.guide_.weights_factor().stddev.detach().numpy() / spread) < 0.8
    assert posteriors["osbm", "vi"].posterior.attrs["pareto_k"] < 0.7


def test_graph_draws_carry_ids_and_the_exact_likelihood(posteriors, graph):
    posterior = posteriors["osbm", "mcmc"]
    draw, edges = group(posterior, "posterior").isel(chain=1, draw=7), posterior.observed_data["edges"]
    assert list(draw["node"].values) == list(graph)
    assert group(posterior, "log_likelihood").attrs == {"kept": 200, "total": 60 * 59}
    pairs = list(zip(edges["source"].values, edges["target"].values, strict=True))
    assert list(edges.values) == [graph.has_edge(*pair) for pair in pairs]
    first = {node: np.append(draw["memberships"].sel(node=node), 1) for node in graph}
    chances = expit([first[source] @ draw["weights"].values @ first[target] for source, target in pairs])
    np.testing.assert_allclose(
        posterior.log_likelihood["edges"][1, 7], stats.bernoulli.logpmf(edges, chances)
    )
    assert float(posterior.posterior_predictive["edges"].mean()) == pytest.approx(chances.mean(), abs=0.02)


@pytest.mark.parametrize("method", ["vi", "mcmc"])
def test_table_draws_carry_names_and_the_datas_units(posteriors, gtm, table, method):
    posterior = posteriors["gtm", method]
    assert list(posterior.posterior["feature"].values) == list(table.columns)
    assert list(posterior.log_likelihood["row"].values) == list(table.index)
    assert float(posterior.posterior["precision"].mean()) == pytest.approx(gtm.precision_, rel=0.1)
    draw = group(posterior, "posterior").isel(chain=0, draw=3)
    centers = gtm.model_.center.numpy() + gtm.model_.basis_matrix.numpy() @ draw["weights"].values
    cells = stats.norm.logpdf(table.to_numpy()[:, None], centers, float(draw["precision"]) ** -0.5)
    np.testing.assert_allclose(
        posterior.log_likelihood["rows"][0, 3], logsumexp(np.nansum(cells, 2), 1) - np.log(15)
    )


@pytest.mark.parametrize("directed", [True, False])
def test_pairs_are_ranked_as_a_listing_would(directed):
    data = GraphData.from_rows(range(5), [[0], [3]], directed, [[0, 0, 3, 4], [1, 2, 4, 2]])
    listing = (itertools.permutations if directed else itertools.combinations)(range(5), 2)
    expected = [pair for pair in map(list, listing) if pair not in data.unobserved.T.tolist()]
    assert _observed_pairs(data, np.arange(data.n_pairs)).T.tolist() == expected


def test_k_hat_finds_a_known_tail():
    exponential = np.random.default_rng(0).exponential(size=20_000)
    np.testing.assert_allclose(pareto_k(np.outer([0.2, 0.9], exponential)), [0.2, 0.9], atol=0.15)


def test_one_seed_gives_one_posterior_and_the_callers_state_is_untouched(osbm, graph):
    state = torch.get_rng_state()
    first, second = (group(osbm.sample_posterior(graph, draws=5), "posterior") for _ in range(2))
    assert first.equals(second)
    assert torch.equal(state, torch.get_rng_state())


def test_requests_that_cannot_be_met_name_the_cause(osbm, graph, table):
    with pytest.raises(InputError, match="method must be one of"):
        osbm.sample_posterior(graph, "nuts")
    with pytest.raises(InputError, match="Keep draws × chains to"):
        osbm.sample_posterior(graph, draws=10**7)
    with pytest.raises(InputError):
        osbm.sample_posterior(nx.path_graph(60))
    with pytest.raises(InputError, match="estimate='bayes'"):
        GTM(grid=(15,), basis=(3,), estimate="point").fit(table).sample_posterior(table)
