import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import KNNImputer

import probgraph
from probgraph import GTM, GTMClassifier, GTMRegressor
from probgraph.files.archive import read_archive

QUICK = ("--grid", "8x6", "--basis", "3x3")


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    kinds = np.arange(60) % 2
    frame = pd.DataFrame(rng.normal(size=(60, 3)) + 6 * kinds[:, None], columns=["a", "b", "c"]) * [
        1,
        1e4,
        1e-3,
    ]
    frame.loc[5, "b"] = np.nan
    frame["name"] = ["007", "7", "NA", "=1+1", *(f"n{row}" for row in range(56))]
    frame["kind"] = np.array([r"$\x$", "plain"])[kinds]
    frame.to_csv(tmp_path / "table.csv", index=False)
    return frame


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr("probgraph.cli.map._draw_map_itself", lambda *_: None)


def read(path):
    return pd.read_csv(path, dtype={"id": str}, keep_default_na=False)


def neighbor_errors(places, labels):
    distances = squareform(pdist(places)) + np.diag(np.full(len(places), np.inf))
    return (labels[distances.argmin(1)] != labels).sum()


def test_map_then_predict_with_the_same_scaling(cli, table, tmp_path):
    out = tmp_path / "run"
    run = cli("map", tmp_path / "table.csv", "--label", "kind", "--id", "name", *QUICK, "--out", out)
    assert run.status == 0 and "standardised" in run.out and "0 of 60 rows" in run.out
    places = read(out / "coordinates.csv")
    assert list(places) == ["id", "x", "y"] and list(places["id"][:4]) == ["007", "7", "NA", "'=1+1"]
    features = table[["a", "b", "c"]]
    expected = GTM((8, 6), (3, 3), regularization="auto").fit_transform(features / features.std(ddof=0))
    np.testing.assert_allclose(places[["x", "y"]], expected, atol=1e-6)
    np.testing.assert_allclose(read_archive(out / "data.probgraph")["rows"], features)
    np.testing.assert_allclose(
        read(out / "imputed.csv").iloc[:, 1:], probgraph.load(out / "model.probgraph").impute(features)
    )
    for picture in ("map", "density", "magnification", "features"):
        assert (out / f"{picture}.png").read_bytes().startswith(b"\x89PNG")

    table[["c", "b", "a"]][:7].to_csv(tmp_path / "new.csv", index=False)
    assert (
        cli("predict", out / "model.probgraph", tmp_path / "new.csv", "--out", tmp_path / "new").status == 0
    )
    np.testing.assert_allclose(
        read(tmp_path / "new/coordinates.csv")[["x", "y"]], places[["x", "y"]][:7], atol=1e-9
    )


def test_a_search_over_weighted_lines(cli, table, tmp_path, monkeypatch, no_pictures):
    monkeypatch.setattr("probgraph.estimators.gtm_search._LADDER", ((2, 2), (8, 3)))
    table.assign(count=np.arange(60) % 3).to_csv(tmp_path / "table.csv", index=False)
    options = ("--search", "--grid", "30", "--weight", "count", "--out", tmp_path / "run")
    assert cli("map", tmp_path / "table.csv", *options).status == 0
    result = json.loads((tmp_path / "run/result.json").read_text())
    best = max(result["search"], key=lambda entry: entry["held_out_log_density"])
    assert (
        len(result["search"]) == 2 and result["settings"]["grid"] == best["grid"] and result["columns"] == 3
    )
    assert (read(tmp_path / "run/coordinates.csv")["y"] == 0).all()
    np.testing.assert_array_equal(read_archive(tmp_path / "run/data.probgraph")["weights"], np.arange(60) % 3)


@pytest.mark.parametrize(("kind", "target"), [(GTMClassifier, "kind"), (GTMRegressor, "a")])
def test_predict_with_a_landscape(cli, table, tmp_path, kind, target):
    landscape = kind((6, 6), (3, 3), standardize=True).fit(table[["b", "c"]], table[target])
    landscape.save(tmp_path / "model")
    assert cli("predict", tmp_path / "model", tmp_path / "table.csv", "--out", tmp_path / "new").status == 0
    predicted = read(tmp_path / "new/predictions.csv")["prediction"]
    assert list(predicted) == pytest.approx(list(landscape.predict(table[["b", "c"]])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--grid", "big"), "like 20x20"),
        (("--grid", "900x900"), "limit"),
        (("--regularization", "0"), "positive number or auto"),
        (("--label", "phase"), "no column 'phase'"),
        (("--weight", "a"), "at least 0"),
    ],
)
def test_mistakes_get_one_line(cli, table, tmp_path, options, message):
    run = cli("map", tmp_path / "table.csv", *options, "--out", tmp_path / "run")
    assert run.status == 2 and message in run.err and run.err.count("\n") == 1


def test_oil_flow_phases_separate(cli, shared_data, tmp_path, no_pictures):
    source = shared_data / "oil/oil.csv"
    assert cli("map", source, "--label", "phase", "--no-standardize", "--out", tmp_path).status == 0
    errors = neighbor_errors(
        read(tmp_path / "coordinates.csv")[["x", "y"]], pd.read_csv(source)["phase"].to_numpy()
    )
    assert errors <= 20
    assert json.loads((tmp_path / "result.json").read_text())["nearest_neighbor_errors"] == pytest.approx(
        errors, abs=2
    )


def test_oil_flow_is_imputed_better_than_by_neighbours(shared_data):
    rows = pd.read_csv(shared_data / "oil/oil.csv").drop(columns="phase").to_numpy()
    holed = np.where(np.random.default_rng(0).random(rows.shape) < 0.2, np.nan, rows)
    error = np.linalg.norm(GTM().fit(holed).impute(holed) - rows)
    assert error < np.linalg.norm(np.where(np.isnan(holed), np.nanmean(holed, 0), rows) - rows) / 2
    assert error < np.linalg.norm(KNNImputer().fit_transform(holed) - rows)


def test_a_map_that_shrinks_to_a_point_says_so_and_its_advice_works(cli, tmp_path):
    rows = load_iris(as_frame=True).data[::15]
    rows.to_csv(tmp_path / "few.csv", index=False)
    assert "shrank to a point" in cli("map", tmp_path / "few.csv", "--out", tmp_path / "a").out
    ran = cli("map", tmp_path / "few.csv", "--basis", "2x2", "--regularization", 0.1, "--out", tmp_path / "b")
    assert "shrank" not in ran.out and np.ptp(pd.read_csv(tmp_path / "b/coordinates.csv")["x"]) > 1
    with pytest.warns(ConvergenceWarning, match="shrank to a point"):
        assert np.ptp(GTM(regularization="auto", standardize=True).fit_transform(rows)) < 0.05
