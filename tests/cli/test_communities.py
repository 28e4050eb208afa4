import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import probgraph
from probgraph import OSBM, InputError
from probgraph.cli.communities_files import read_features, read_start

ODD_IDS = ["=1+1", "<script>", r"$\x$", "007", "7", "NA"]


def read_communities(path):
    return [set(line.split("\t")) for line in path.read_text().splitlines()]


@pytest.fixture
def no_pictures(monkeypatch):
    """Rendering takes most of a small run's time."""
    monkeypatch.setattr("probgraph.cli.communities_files._write_pictures", lambda osbm, folder: None)


@pytest.fixture
def cliques(tmp_path):
    """Two cliques that share the node "both"; the first lacks one edge."""
    groups = [{*ODD_IDS, "both"}, {*"abcdefg", "both"}]
    graph = nx.compose_all(nx.complete_graph(sorted(group)) for group in groups)
    graph.remove_edge("007", "7")
    nx.to_pandas_edgelist(graph).to_csv(tmp_path / "edges.csv", index=False)
    return tmp_path / "edges.csv", groups


def test_the_default_run_writes_everything_and_predicts(cli, cliques, tmp_path):
    (path, groups), out = cliques, tmp_path / "run"
    run = cli("communities", path, "--out", out)
    assert run.status == 0 and "graph guide" in run.out and "Clusters kept: 2" in run.out
    assert sorted(read_communities(out / "communities.txt"), key=len) == groups
    assert {p.stem for p in out.glob("*.png")} == {"network", "adjacency", "weights", "overlaps", "evidence"}
    table = pd.read_csv(out / "memberships.csv", dtype={"node": str}, keep_default_na=False)
    assert list(table) == ["node", "cluster_0", "cluster_1"] and {"'=1+1", "007", "NA"} < set(table.node)
    assert nx.read_graphml(out / "graph.graphml").nodes["both"]["clusters"] == "0+1"
    result = json.loads((out / "result.json").read_text())
    assert (result["guide"], result["nodes_in_several"]) == ("graph", 1)

    assert cli("predict", out, "--top", 2, "--out", tmp_path / "top").status == 0
    likeliest = pd.read_csv(tmp_path / "top" / "links.csv", dtype=str)
    assert len(likeliest) == 2 and {likeliest.source[0], likeliest.target[0]} == {"007", "7"}


def test_a_model_from_python_scores_pairs_by_their_text(cli, tmp_path):
    osbm = OSBM(2, init="nmf", random_state=0).fit(nx.karate_club_graph())
    osbm.save(tmp_path / "model")
    (tmp_path / "pairs.csv").write_text("source,target\n0,9\n32,33\n")
    assert cli("predict", tmp_path / "model", tmp_path / "pairs.csv", "--out", tmp_path / "out").status == 0
    scored = pd.read_csv(tmp_path / "out" / "links.csv")
    np.testing.assert_allclose(scored.probability, osbm.predict_proba([(0, 9), (32, 33)]))
    (tmp_path / "pairs.csv").write_text("source,target\n0,99\n")
    refused = cli("predict", tmp_path / "model", tmp_path / "pairs.csv", "--out", tmp_path / "other")
    assert refused.status == 2 and "'99' is not in the graph" in refused.err


def test_side_files_reach_the_fit(cli, cliques, tmp_path, no_pictures):
    path, groups = cliques
    nodes = sorted(set().union(*groups))
    pd.DataFrame({"node": nodes, "size": map(len, nodes)}).to_csv(tmp_path / "features.csv", index=False)
    (tmp_path / "hidden.csv").write_text("source,target\na,b\n")
    sides = ("--features", tmp_path / "features.csv", "--unobserved", tmp_path / "hidden.csv")
    run = cli("communities", path, "--clusters", 2, "--max-iter", 3, *sides, "--out", tmp_path / "run")
    data = probgraph.load(tmp_path / "run" / "model.probgraph").data_
    assert "Unobserved pairs: 1." in run.out and "had not converged" in run.out
    assert data.features[:, 0].tolist() == [len(node) for node in data.nodes]


def test_a_random_graph_is_said_to_have_no_structure(cli, tmp_path):
    nx.write_edgelist(nx.gnp_random_graph(60, 0.15, seed=0), tmp_path / "edges.txt", data=False)
    run = cli("communities", tmp_path / "edges.txt", "--out", tmp_path / "run")
    assert run.status == 0 and "no community structure" in run.out
    assert (tmp_path / "run" / "communities.txt").read_text() == ""


@pytest.mark.parametrize(
    ("option", "value"), [("--clusters", "0"), ("--clusters", "many"), ("--init", "best"), ("--guide", "gnn")]
)
def test_a_bad_option_gets_one_line(cli, cliques, tmp_path, option, value):
    run = cli("communities", cliques[0], option, value, "--out", tmp_path / "run")
    assert run.status == 2 and run.err.count("\n") == 1 and option in run.err


def test_yeast_hubs_and_their_targets_are_found(cli, shared_data, tmp_path, no_pictures):
    yeast = shared_data / "yeast"
    cli(
        "communities",
        yeast / "subnetwork.tsv",
        "--directed",
        "--clusters",
        6,
        "--init",
        "hubs",
        "--out",
        tmp_path,
    )
    published, found = (
        read_communities(p) for p in (yeast / "published_clusters.txt", tmp_path / "communities.txt")
    )
    assert all(hubs in found for hubs in published[::2])
    assert all(max(len(targets & c) for c in found) >= 0.9 * len(targets) for targets in published[1::2])
    assert all(sum(gene in c for c in found) >= 2 for gene in ("SSA4", "TKL2", "HSP78", "CTT1", "PGM2"))


def test_the_papers_updates_keep_its_yeast_clusters(cli, shared_data, tmp_path, no_pictures):
    table, graph = (shared_data / "yeast" / name for name in ("published_clusters.txt", "subnetwork.tsv"))
    cli("communities", graph, "--directed", "--bound", "pairwise", "--init", table, "--out", tmp_path)
    pairs = zip(read_communities(table), read_communities(tmp_path / "communities.txt"), strict=True)
    assert all(len(given & kept) >= 0.85 * len(given | kept) for given, kept in pairs)


def test_side_files_as_people_save_them(tmp_path):
    nodes, file = ["Zoë", "Al B", "7"], tmp_path / "side.txt"
    file.write_text("\ufeff Zoe\u0308 \tAl B\t\r\n\r\n7\r\n", encoding="utf-8")
    assert read_start(str(file), nodes).tolist() == [[True, False], [True, False], [False, True]]
    file.write_text("Age;Node\n3,5;7\n1,5;Zoe\u0308\n2,5;Al B\n", encoding="utf-8")
    assert read_features(file, nodes).tolist() == [[1.5], [2.5], [3.5]]
    file.write_text("who,age\n7,3\nZoë,\nAl B,2\n", encoding="utf-8")
    with pytest.raises(InputError, match="node 'Zoë' has no 'age'"):
        read_features(file, nodes)
