"""The GTM on the oil-flow data: separation of the phases, imputation and the applicability domain.

    python benchmarks/gtm_oil.py --data DIR     # DIR/oil/oil.csv and oil_test.csv; about three minutes

Settings come from `GTM.search`, which sees neither the phases nor the removed cells.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.neighbors import NearestNeighbors

from probgraph import GTM, GTMClassifier


def neighbor_errors(places, labels):
    nearest = NearestNeighbors(n_neighbors=1).fit(places).kneighbors(return_distance=False)[:, 0]
    return int((labels[nearest] != labels).sum())


def separation(rows, phases):
    searches = [GTM(regularization="auto", random_state=seed).search(rows) for seed in range(3)]
    candidates = []
    for place, settings in enumerate(searches[0].cv_results_["params"]):
        gtm = GTM(**settings, regularization="auto").fit(rows)
        held_out = [search.cv_results_["mean_test_score"][place] for search in searches]
        errors = neighbor_errors(gtm.transform(rows), phases)
        candidates.append({**settings, "held_out_by_seed": held_out, "errors": errors})
    return searches[0].best_estimator_, {
        "pca_errors": neighbor_errors(PCA(2).fit_transform(rows), phases),
        "default_errors": neighbor_errors(GTM().fit_transform(rows), phases),
        "searched_errors_by_seed": [neighbor_errors(search.transform(rows), phases) for search in searches],
        "candidates": candidates,
    }


def imputation(rows):
    trials = []
    for seed in range(3):
        removed = np.random.default_rng(seed).random(rows.shape) < 0.2
        holed = np.where(removed, np.nan, rows)
        searched = GTM(regularization="auto", random_state=seed).search(holed).best_estimator_
        mean, std = searched.impute(holed, return_std=True)
        filled = {
            "column_means": SimpleImputer().fit_transform(holed),
            "knn": KNNImputer().fit_transform(holed),
            "gtm_default": GTM().fit(holed).impute(holed),
            "gtm_searched": mean,
        }
        rmse = {name: float(np.sqrt(np.mean((guess - rows)[removed] ** 2))) for name, guess in filled.items()}
        covered = np.mean(np.abs(mean - rows)[removed] < 1.645 * std[removed])
        trials.append({**rmse, "grid": searched.grid, "coverage_of_90_percent_intervals": covered})
    return trials


def landscape(gtm, rows, phases, test_rows, test_phases):
    classifier = GTMClassifier.from_map(gtm, rows, phases)
    shuffled = np.random.default_rng(0).permuted(test_rows, axis=0)
    return {
        "test_accuracy": classifier.score(test_rows, test_phases),
        "test_rows_in_domain": classifier.in_domain(test_rows).mean(),
        "rows_of_shuffled_columns_in_domain": classifier.in_domain(shuffled).mean(),
    }


def read(path):
    table = pd.read_csv(path)
    return table.drop(columns="phase").to_numpy(), table["phase"].to_numpy(str)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    train, test = (read(arguments.data / "oil" / name) for name in ("oil.csv", "oil_test.csv"))
    chosen, separated = separation(*train)
    results = {
        "separation": separated,
        "imputation": imputation(train[0]),
        "landscape": landscape(chosen, *train, *test),
    }
    report = json.dumps(results, indent=1)
    print(report)
    (arguments.out / "gtm_oil.json").write_text(report + "\n")
