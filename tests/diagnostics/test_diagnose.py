import json
import re

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from probgraph import GTM, OSBM
from probgraph.diagnostics import diagnose
from probgraph.diagnostics.checks import count_triangles
from probgraph.diagnostics.verdict import _sampler
from probgraph.inference.arviz_compat import az
from probgraph.models import planted_graph, planted_weights


def problems(estimator, data):
    diagnosis = diagnose(
        estimator.fit(data), estimator.sample_posterior(data, draws=100, max_observations=1000)
    )
    return {finding.topic for finding in diagnosis.findings if not finding.passed}


def planted(directed):
    weights = planted_weights("assortative", 3, 3.5, -3.5)
    return planted_graph(120, [0.3] * 3, weights, directed=directed, random_state=0)[0]


def curve():
    random = np.random.default_rng(0)
    position = random.uniform(-2, 2, 500)
    return np.column_stack([position, np.sin(2 * position)]) + 0.1 * random.normal(size=(500, 2))


@pytest.mark.parametrize("directed", [True, False])
def test_a_good_fit_passes_and_too_few_clusters_are_flagged(directed):
    assert problems(OSBM(3, random_state=0), planted(directed)) == set()
    assert "Predictive checks" in problems(OSBM(2, random_state=0), planted(directed))


def test_a_map_passes_on_data_of_its_own_kind_and_outliers_are_flagged():
    rows = GTM(grid=(20,), basis=(6,)).fit(curve()).sample(500, random_state=0)
    assert problems(GTM(grid=(20,), basis=(6,), random_state=0), rows) == set()
    rows[:15] += np.random.default_rng(0).normal(0, 1.5, (15, 2))
    assert "Predictive checks" in problems(GTM(grid=(20,), basis=(6,), random_state=0), rows)


def test_an_unfinished_fit_is_flagged():
    assert "Optimisation" in problems(GTM(grid=(20,), basis=(6,), max_iter=2, tol=0, random_state=0), curve())


@pytest.mark.parametrize(
    ("r_hat", "ess", "divergences", "flagged"),
    [
        (1.01, 500, 0, []),
        (1.2, 500, 0, ["R-hat"]),
        (np.nan, 50, 3, ["R-hat", "Effective draws", "Divergences"]),
    ],
)
def test_sampler_faults_come_with_advice(r_hat, ess, divergences, flagged):
    findings = _sampler(pd.DataFrame({"r_hat": [1.0, r_hat], "ess": [900, ess]}), divergences)
    assert [finding.topic for finding in findings if not finding.passed and finding.advice] == flagged


def test_triangles_agree_with_networkx():
    graph = nx.gnp_random_graph(40, 0.2, seed=0, directed=True)
    assert (
        count_triangles(nx.to_scipy_sparse_array(graph))
        == sum(nx.triangles(graph.to_undirected()).values()) / 3
    )


def test_the_command_writes_a_self_contained_page_in_which_names_stay_text(cli, tmp_path):
    pd.DataFrame(curve(), columns=["<script>alert(1)</script>", r"$\x$"]).to_csv(
        tmp_path / "t.csv", index=False
    )
    run = tmp_path / "run"
    mapping = ("map", tmp_path / "t.csv", "--grid", 20, "--basis", 6, "--out", run)
    assert cli(*mapping).status == 0
    assert cli("diagnose", run, "--draws", 50).status == 0
    page = (run / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert az.from_netcdf(run / "posterior.nc").posterior.sizes["draw"] == 50
    assert json.loads((run / "result.json").read_text())["command"] == "map"

    again = cli("diagnose", run)
    assert again.status == 2 and "--overwrite" in again.err
    assert cli(*mapping, "--overwrite").status == 0
    assert not (run / "report.html").exists()


def test_the_command_samples_a_graph_by_mcmc(cli, tmp_path):
    nx.write_edgelist(planted(False).to_networkx(), tmp_path / "g.txt")
    assert cli("communities", tmp_path / "g.txt", "--clusters", 3, "--out", tmp_path / "run").status == 0
    result = cli("diagnose", tmp_path / "run", "--method", "mcmc", "--draws", 300, "--warmup", 100)
    assert "No problem found" in result.out and "R-hat" in result.out


def test_a_folder_without_a_model_is_refused(cli, tmp_path):
    result = cli("diagnose", tmp_path)
    assert result.status == 2 and "holds no model.probgraph" in result.err
