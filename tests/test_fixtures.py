"""Files of format 1, saved by another process, open and answer as they did then."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import probgraph
from tests.fixtures.answers import ASKED, CLASSIFY, V1, answers

MODELS = sorted((V1 / "models").glob("*.probgraph"))


def read(path):
    return pd.read_csv(path, dtype={"id": str, "node": str}, keep_default_na=False)


def test_every_kind_has_a_fixture():
    assert {type(probgraph.load(path)).__name__ for path in MODELS} == set(ASKED)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_saved_model_answers_as_it_did(path, device, tmp_path):
    expected, estimator = json.loads(path.with_suffix(".json").read_text()), probgraph.load(path, device)
    estimator.save(tmp_path / "again")
    for found in answers(estimator), answers(probgraph.load(tmp_path / "again", "cpu")):
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            if np.asarray(values).dtype.kind == "f":
                # Networks compute in single precision, which rounds differently on another processor.
                least = 1e-3 if path.stem.startswith("graphs") else 1e-6
                np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=least, err_msg=name)
            else:
                assert found[name] == values


def test_predict_places_the_rows_of_a_map_run_as_it_did(cli, tmp_path):
    assert cli("predict", V1 / "runs/map", V1 / "inputs/table.csv", "--out", tmp_path).status == 0
    for name in "coordinates.csv", "uncertainty.csv", "imputed.csv":
        pd.testing.assert_frame_equal(read(tmp_path / name), read(V1 / "runs/map" / name), atol=1e-7)


def test_predict_finds_the_edges_left_out_of_a_communities_run(cli, tmp_path):
    run = V1 / "runs/communities"
    assert cli("predict", run, "--top", 2, "--out", tmp_path).status == 0
    links = pd.read_csv(tmp_path / "links.csv", dtype=str)
    assert set(map(frozenset, links[["source", "target"]].to_numpy())) == {
        frozenset(["007", "7"]),
        frozenset("ae"),
    }
    np.testing.assert_allclose(
        probgraph.load(run / "model.probgraph").memberships_,
        read(run / "memberships.csv").iloc[:, 1:],
        atol=1e-6,
    )


def test_a_classification_run_resumes_compares_and_predicts(cli, tmp_path, monkeypatch):
    run = shutil.copytree(V1 / "runs/classify", tmp_path / "run")
    monkeypatch.chdir(V1)
    assert "Resuming: 2 of 2" in cli(*CLASSIFY.split(), "--out", run).out
    for name in "folds.csv", "predictions.csv":
        pd.testing.assert_frame_equal(read(run / name), read(V1 / "runs/classify" / name))
    assert cli("compare", run, V1 / "runs/classify", "--out", tmp_path / "both").status == 0
    assert read(tmp_path / "both/comparison.csv")["difference"].tolist() == ["", "0.0"]
    assert cli("predict", run, "inputs/TOY", "--out", tmp_path / "new").status == 0
    assert len(read(tmp_path / "new/predictions.csv")) == 12


@pytest.mark.parametrize("name", ["map", "communities"])
def test_diagnose_opens_a_run(cli, tmp_path, name):
    from probgraph.inference.arviz_compat import az

    assert cli("diagnose", V1 / "runs" / name, "--draws", 50, "--out", tmp_path).status == 0
    posterior = az.from_netcdf(tmp_path / "posterior.nc")
    ids = posterior.observed_data["row"] if name == "map" else posterior.posterior["node"]
    assert {"007", "7", "NA", "=1+1", "<script>"} < set(ids.values)
    assert "<script" not in (tmp_path / "report.html").read_text(encoding="utf-8")
