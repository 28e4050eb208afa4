import json

import pytest

from probgraph import GTM, InputError
from probgraph.cli.common import RunFolder


def run(path, files, command="map", overwrite=True):
    folder = RunFolder(path, command, overwrite)
    for name, text in files.items():
        folder.file(name).write_text(text)
    folder.finish({"seed": 0}, {"score": 1.5})


def contents(path):
    return {file.name: file.read_text() for file in path.iterdir() if file.name != "result.json"}


def test_a_run_replaces_the_earlier_one_and_nothing_else(tmp_path):
    run(tmp_path, {"a.csv": "old", "b.png": "old"})
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path, {"a.csv": "new"})
    assert contents(tmp_path) == {"a.csv": "new", "notes.txt": "mine"}
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["score"], result["settings"]) == (1.5, {"seed": 0})
    assert "torch" in result["versions"]


def test_other_results_are_not_overwritten(tmp_path):
    run(tmp_path, {"a.csv": "old"})
    with pytest.raises(InputError, match="--overwrite"):
        run(tmp_path, {}, overwrite=False)
    with pytest.raises(InputError, match="results of map, not predict"):
        run(tmp_path, {}, command="predict")
    with pytest.raises(InputError, match="is a file"):
        run(tmp_path / "a.csv", {})


def test_predict_refuses_an_option_of_another_model(cli, tmp_path):
    GTM(grid=(5,), basis=(2,)).fit([[0, 1], [1, 3], [2, 2], [4, 0]]).save(tmp_path / "map")
    result = cli("predict", tmp_path / "map", "--top", 3, "--out", tmp_path / "out")
    assert (result.status, result.err) == (2, "probgraph: --top does not apply to a saved GTM.\n")
