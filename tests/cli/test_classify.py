import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import probgraph
from probgraph.experiments import workers
from tests.nn.graph_samples import rings_and_stars, write_tu

QUICK = "--folds", 2, "--epochs", 2, "--hidden", 6, "--grid", "4x5", "--basis", 3, "--device", "cpu"
GRAPHS, LABELS = rings_and_stars(20)


@pytest.fixture
def tu(tmp_path):
    return write_tu(tmp_path / "TOY", GRAPHS, LABELS)


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr("probgraph.cli.classify._draw", lambda run, folder: None)


def test_classify_refit_and_predict_on_graph_files(cli, tmp_path):
    data, out = tmp_path / "graphs", tmp_path / "run"
    data.mkdir()
    labels = ["=1+1" if label == "ring" else r"$\x$" for label in LABELS]
    for number, graph in enumerate(GRAPHS):
        nx.write_graphml(graph, data / f"{number:02}.graphml")
    pd.DataFrame({"file": [f"{n:02}" for n in range(20)], "label": labels}).to_csv(
        data / "labels.csv", index=False
    )

    ran = cli("classify", data, *QUICK, "--refit", "--out", out)
    assert ran.status == 0 and "20 graphs" in ran.out and "atom (3, one-hot), charge (1, numeric)" in ran.out
    result, folds = json.loads((out / "result.json").read_text()), pd.read_csv(out / "folds.csv")
    assert result["accuracy_mean"] == pytest.approx(folds["accuracy"].mean())
    assert result["accuracy_std"] == pytest.approx(folds["accuracy"].std(ddof=0))
    assert {file.name for file in out.glob("*.png")} == {"curves.png", "confusion.png", "heatmaps.png"}

    model = probgraph.load(out / "model.probgraph")
    assert model.classes_.tolist() == [r"$\x$", "=1+1"]
    for name, source, graphs in ("all", data, GRAPHS), ("one", data / "03.graphml", GRAPHS[3:4]):
        assert cli("predict", out / "model.probgraph", source, "--out", tmp_path / name).status == 0
        table = pd.read_csv(tmp_path / name / "predictions.csv")
        np.testing.assert_allclose(table.filter(like="p_"), model.predict_proba(graphs), atol=1e-6)
        assert set(table["predicted"]) <= {r"$\x$", "'=1+1"}
        np.testing.assert_allclose(table["novelty"], model.novelty(graphs), atol=1e-3)

    assert cli("predict", out, data, "--explain", "03", "--out", tmp_path / "why").status == 0
    nodes = pd.read_csv(tmp_path / "why" / "explanation_03.graphml_nodes.csv").sort_values("node")
    np.testing.assert_allclose(nodes["score"], model.explain(GRAPHS[3]).node_scores, atol=1e-5)
    assert {"explanation_03.graphml.png"} < {file.name for file in (tmp_path / "why").iterdir()}
    regions = pd.read_csv(tmp_path / "why" / "explanation_03.graphml_regions.csv")
    assert regions["graph"].tolist() == [f"{number:02}.graphml" for number in regions["index"]]
    refused = cli("predict", out, data, "--explain", "3", "--out", tmp_path / "why not")
    assert refused.status == 2 and "matches 0 graphs" in refused.err


@pytest.mark.usefixtures("no_pictures")
def test_predict_reads_arcs_if_the_model_was_trained_on_them(cli, tmp_path):
    data, run = tmp_path / "stars", tmp_path / "run"
    data.mkdir()
    for number in range(8):
        arcs = [(0, leaf)[:: 1 if number % 2 else -1] for leaf in range(1, 4 + number)]
        pd.DataFrame(arcs, columns=["source", "target"]).to_csv(data / f"{number}.csv", index=False)
    pd.DataFrame({"file": range(8), "label": ["in", "out"] * 4}).to_csv(data / "labels.csv", index=False)
    assert "52 arcs, directed" in cli("classify", data, *QUICK, "--directed", "--refit", "--out", run).out
    for name, flags in ("told", ["--directed"]), ("not told", ["--explain", "1"]):
        assert cli("predict", run, data, *flags, "--out", tmp_path / name).status == 0
    assert len({(tmp_path / name / "predictions.csv").read_text() for name in ("told", "not told")}) == 1


@pytest.mark.usefixtures("no_pictures")
def test_flags_over_file_over_preset_and_resuming_keeps_the_model(cli, tu, tmp_path):
    (tmp_path / "folds.json").write_text('[{"test": [0, 1, 2]}]')
    (tmp_path / "run.toml").write_text(
        'preset = "paper:PROTEINS"\nsplits = "folds.json"\nhidden = 9\nbatch-size = 8\nseed = 5\n'
        'regularization = "1/beta"\nclass_weight = {1 = 2.0}\n'
    )
    command = "classify", tu, *QUICK[2:], "--config", tmp_path / "run.toml", "--out", tmp_path / "run"
    assert cli(*command, "--refit").status == 0
    settings = json.loads((tmp_path / "run" / "result.json").read_text())["settings"]
    expected = {
        "hidden": 6,
        "batch_size": 8,
        "mlp_depth": 1,
        "regularization": "1/beta",
        "folds": 1,
        "seed": 5,
    }
    assert {name: settings[name] for name in expected} == expected
    assert "Resuming: 1 of 1" in cli(*command).out
    assert (tmp_path / "run" / "model.probgraph").exists()
    refused = cli(*command, "--no-standardize")
    assert refused.status == 2 and "standardize = True, not False" in refused.err


@pytest.mark.parametrize(
    ("toml", "flags", "message"),
    [
        ("hiden = 3", (), "Unknown setting 'hiden'. Did you mean 'hidden'?"),
        ("hidden = ", (), "not valid TOML"),
        ('epochs = "many"', (), "epochs must be a whole number"),
        ("preset = [1]", (), "preset must be one of"),
        ("node_features = 3", (), "node_features must be"),
        ("", ("--grid", "big"), "like 15x20"),
        ("", ("--folds", 21), "folds must be from 2"),
        ("", ("--seed", -1), "random_state"),
        ("", ("--jobs", 0), "jobs must be"),
        ("", ("--node-features", "colour"), "'colour'"),
        ("", ("--splits", "absent.json"), "does not exist"),
    ],
)
def test_mistakes_get_one_line_and_no_folder(cli, tu, tmp_path, toml, flags, message):
    (tmp_path / "run.toml").write_text(toml)
    ran = cli("classify", tu, "--config", tmp_path / "run.toml", *flags, "--out", tmp_path / "run")
    assert ran.status == 2 and message in ran.err and ran.err.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_failed_fold_is_named_and_no_mean_is_reported(cli, tu, tmp_path, monkeypatch):
    run_fold = workers.run_fold
    monkeypatch.setattr(
        workers,
        "run_fold",
        lambda job, fold, device: run_fold(job, fold, device) if fold.number == 1 else 1 / 0,
    )
    ran = cli("classify", tu, *QUICK, "--out", tmp_path / "run")
    assert ran.status == 1 and "fold 2: ZeroDivisionError" in ran.err
    assert len(pd.read_csv(tmp_path / "run" / "folds.csv")) == 1
    assert not (tmp_path / "run" / "result.json").exists()


@pytest.mark.usefixtures("no_pictures")
def test_compare(cli, tu, tmp_path):
    runs = {
        "gin": ("--model", "gin"),
        "blind": ("--model", "blind"),
        "reseeded": ("--model", "gin", "--seed", 1),
    }
    for name, flags in runs.items():
        cli("classify", tu, *QUICK, *flags, "--out", tmp_path / name)
    ran = cli("compare", *(tmp_path / name for name in runs), "--out", tmp_path / "comparison")
    assert ran.status == 0 and "reseeded is not paired" in ran.out
    table = pd.read_csv(tmp_path / "comparison" / "comparison.csv")
    assert table["difference"][1] == pytest.approx(table["accuracy_mean"][1] - table["accuracy_mean"][0])
    assert cli("compare", tu).status == 2
