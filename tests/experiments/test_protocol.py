import json

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from probgraph import GraphClassifier, InputError
from probgraph.experiments import FoldsFailed, Run, compare_runs, cross_validate, load_run, workers
from probgraph.experiments.comparison import corrected_t_test
from probgraph.experiments.folds import plan_folds
from tests.nn.graph_samples import QUICK, rings_and_stars

GRAPHS, LABELS = rings_and_stars(24)


def run(graphs=GRAPHS, labels=LABELS, settings=None, **options):
    classifier = GraphClassifier(**{**QUICK, "model": "gin", "device": "cpu", **(settings or {})})
    return cross_validate(classifier, graphs, labels, **{"folds": 3, **options})


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@given(st.lists(st.integers(0, 3), min_size=8, max_size=60), st.integers(2, 8))
def test_folds_partition_the_graphs_and_are_stratified(labels, n_folds):
    labels = np.array(labels)
    splits = [fold.split for fold in plan_folds(labels, n_folds, 1, None, seed=0)]
    assert sorted(index for split in splits for index in split.test) == list(range(len(labels)))
    assert all(sorted(split.train + split.test) == list(range(len(labels))) for split in splits)
    counts = np.array([np.bincount(labels[split.test], minlength=4) for split in splits])
    assert np.ptp(counts, axis=0).max() <= 1 and np.ptp(counts.sum(1)) <= 1


def test_repeats_have_their_own_folds_and_seeds():
    folds = plan_folds(np.array(LABELS), 3, 2, None, seed=0)
    assert len({tuple(fold.split.test) for fold in folds}) == len({fold.seed for fold in folds}) == 6


@pytest.mark.parametrize("settings", [{"model": "gtm"}, {"model": "som"}, {"model": "gtm", "search": 2}])
@pytest.mark.parametrize("preset", ["tuned", "paper"])
@pytest.mark.parametrize("split", [{"test": [0, 1, 2]}, {"test": [0, 1, 2], "validation": [3, 4]}])
def test_the_weights_do_not_depend_on_test_graphs_or_their_labels(settings, preset, split, monkeypatch):
    settings = {**settings, "preset": preset}
    weights, fit = [], GraphClassifier.fit

    def watched(self, *arguments, **options):
        fit(self, *arguments, **options)
        weights.append(torch.cat([value.flatten() for value in self.network_.state_dict().values()]))

    monkeypatch.setattr(GraphClassifier, "fit", watched)
    alien = nx.complete_graph(12)
    nx.set_node_attributes(alien, {node: {"atom": "Au", "charge": 1e4} for node in alien})
    run(settings=settings, splits=[split])
    run([alien] * 3 + GRAPHS[3:], ["alien", "star", "ring", *LABELS[3:]], settings, splits=[split])
    run([*GRAPHS[:5], alien, *GRAPHS[6:]], LABELS, settings, splits=[split])
    assert weights[0].equal(weights[1])
    assert not weights[0].equal(weights[2])


def test_scores_follow_from_the_predictions_and_come_back_from_disk(tmp_path):
    labels = ["=a"] * 15 + ["b"] * 8 + ["lone"]
    result = run(labels=labels, repeats=2, out=tmp_path, ids=[f"g{i}" for i in range(24)])
    table = result.predictions
    assert table["label"].tolist() == [labels[i] for i in table["index"]]
    assert table["graph"].tolist() == [f"g{i}" for i in table["index"]]
    assert table.filter(like="p_").idxmax(axis=1).str[2:].tolist() == table["predicted"].tolist()
    assert table.query("label == 'lone'")["p_lone"].tolist() == [0, 0]
    accuracies = 100 * (table["label"] == table["predicted"]).groupby([table["repeat"], table["fold"]]).mean()
    np.testing.assert_allclose(result.table["accuracy"], accuracies)
    assert (result.accuracy_mean, result.accuracy_std) == pytest.approx(
        (accuracies.mean(), accuracies.std(ddof=0))
    )
    assert result.confusion.sum(1).tolist() == [30, 16, 2]
    assert load_run(tmp_path) == result
    assert "'=a" in pd.read_csv(tmp_path / "predictions.csv")["label"].tolist()


def test_a_failed_fold_is_named_the_others_are_kept_and_only_it_runs_again(tmp_path, monkeypatch):
    run_fold, ran = workers.run_fold, []

    def failing_once(job, fold, device):
        ran.append(fold.number)
        if ran == [1, 2]:
            raise MemoryError("no room")
        return run_fold(job, fold, device)

    monkeypatch.setattr(workers, "run_fold", failing_once)
    with pytest.raises(FoldsFailed, match="Repeat 1, fold 2: MemoryError: no room"):
        run(out=tmp_path)
    assert pd.read_csv(tmp_path / "folds.csv")["fold"].tolist() == [1, 3]
    resumed = run(out=tmp_path)
    assert ran == [1, 2, 3, 2]
    assert resumed.predictions.equals(run().predictions)


def test_other_settings_or_data_are_refused_and_change_nothing(tmp_path):
    run(out=tmp_path)
    before = contents(tmp_path)
    rewired, charged = [graph.copy() for graph in GRAPHS], [graph.copy() for graph in GRAPHS]
    rewired[0].add_edge(1, 2)
    charged[0].nodes[0]["charge"] += 1e-9
    for message, change in [
        ("hidden = 6, not 7", {"settings": {"hidden": 7}}),
        ("model = gin, not blind", {"settings": {"model": "blind"}}),
        ("seed = 0, not 1", {"settings": {"random_state": 1}}),
        ("node_features", {"settings": {"node_features": ["atom"]}}),
        ("n_folds = 3, not 4", {"folds": 4}),
        ("other splits", {"splits": [{"test": [i]} for i in range(3)]}),
        ("other data", {"labels": LABELS[::-1]}),
        ("other data", {"graphs": rewired}),
        ("other data", {"graphs": charged}),
        ("hidden must be", {"settings": {"hidden": 0}, "overwrite": True}),
    ]:
        with pytest.raises(InputError, match=message):
            run(out=tmp_path, **change)
    assert contents(tmp_path) == before
    (tmp_path / "notes.txt").write_text("mine")
    assert len(run(out=tmp_path, folds=2, overwrite=True).folds) == len(load_run(tmp_path).folds) == 2
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_foreign_busy_damaged_and_newer_folders(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="not empty"):
        run(out=tmp_path)

    (tmp_path / "result.json").write_text('{"command": "map"}')
    with pytest.raises(InputError, match="another command"):
        run(out=tmp_path, overwrite=True)

    def second_run(line):
        if line.startswith("Fold"):
            run(out=tmp_path / "run")

    with pytest.raises(InputError, match="Another run is working"):
        run(out=tmp_path / "run", report=second_run)
    (tmp_path / "run" / "folds" / "repeat1-fold1.json").write_text('{"repeat": ')
    with pytest.raises(InputError, match=r"repeat1-fold1\.json is damaged"):
        run(out=tmp_path / "run")
    (tmp_path / "run" / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        load_run(tmp_path / "run")


def test_the_corrected_test_widens_the_paired_t_test():
    differences = np.array([1.0, 3, -2, 4, 2, 0, 5, 1, 2, 3])
    plain = stats.ttest_1samp(differences, 0)
    assert corrected_t_test(differences, 0) == pytest.approx(
        (1.9, *plain.confidence_interval(), plain.pvalue)
    )
    assert corrected_t_test(differences, 1 / 9)[2] - 1.9 == pytest.approx(
        (plain.confidence_interval().high - 1.9) * (1 + 10 / 9) ** 0.5
    )


def test_runs_are_paired_by_their_test_graphs():
    def made(accuracies, tests, data="a"):
        plan = {"model": "gtm", "preset": "paper", "n_folds": 3, "n_graphs": 3, "data": data}
        return Run(
            plan, [{"repeat": 1, "test": [t], "accuracy": a} for a, t in zip(accuracies, tests, strict=True)]
        )

    table = compare_runs(
        {
            "base": made([50, 60, 70], [0, 1, 2]),
            "unfinished": made([74, 52], [2, 0]),
            "other data": made([1, 2, 3], [0, 1, 2], data="b"),
        }
    ).set_index("run")
    assert table.loc["unfinished", ["baseline", "paired_folds", "difference"]].tolist() == ["base", 2, 3]
    assert table["difference"].isna().tolist() == [True, False, True]
