"""Runs side by side, with paired differences."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from probgraph.errors import InputError
from probgraph.experiments.runs import Run, load_run

_PAIRED = ("baseline", "paired_folds", "difference", "difference_low", "difference_high", "p_value")


def compare_runs(runs: Sequence[Run | str | os.PathLike[str]] | Mapping[str, Run]) -> pd.DataFrame:
    """One row a run. Each is paired, fold by fold, with the first run that has the same data and test folds.

    ``difference`` is the run's accuracy less that baseline's, in points, with a 95% interval and a two-sided
    p-value from `corrected_t_test`. A run that has no such baseline has these columns empty.
    """
    if isinstance(runs, Mapping):
        named = list(runs.items())
    else:
        loaded = [run if isinstance(run, Run) else load_run(run) for run in runs]
        names = [run.path.resolve().name if run.path else run.plan["model"] for run in loaded]
        if len(set(names)) < len(names):
            names = [str(run.path or f"{run.plan['model']} {number}") for number, run in enumerate(loaded, 1)]
        named = list(zip(names, loaded, strict=True))
    rows = []
    for position, (name, run) in enumerate(named):
        if not run.folds:
            raise InputError(f"{name} has no finished fold.")
        row = {
            "run": name,
            "model": run.plan["model"],
            "preset": run.plan["preset"],
            "folds": len(run.folds),
            "planned_folds": run.plan["n_folds"],
            "accuracy_mean": run.accuracy_mean,
            "accuracy_std": run.accuracy_std,
            **dict.fromkeys(_PAIRED, np.nan),
        }
        for other_name, other in named[:position]:
            if differences := _paired_differences(run, other):
                tested = np.mean([len(fold["test"]) for fold in run.folds])
                test = corrected_t_test(np.array(differences), tested / (run.plan["n_graphs"] - tested))
                row.update(zip(_PAIRED, (other_name, len(differences), *test), strict=True))
                break
        rows.append(row)
    return pd.DataFrame(rows)


def _paired_differences(run: Run, baseline: Run) -> list[float]:
    if run.plan["data"] != baseline.plan["data"]:
        return []
    ours, theirs = (
        {(fold["repeat"], frozenset(fold["test"])): fold["accuracy"] for fold in one.folds}
        for one in (run, baseline)
    )
    return [accuracy - theirs[key] for key, accuracy in ours.items() if key in theirs]


def corrected_t_test(differences: np.ndarray, test_to_train: float) -> tuple[float, float, float, float]:
    """The mean, its 95% interval and the p-value, by Nadeau and Bengio's corrected resampled t-test.

    Folds share training graphs, so their differences are correlated. The variance of the mean is taken as
    (1/n + test size / training size) s², where an ordinary paired test has s²/n.
    """
    n, mean = len(differences), float(differences.mean())
    if n < 2:
        return mean, np.nan, np.nan, np.nan
    error = float(np.sqrt((1 / n + test_to_train) * differences.var(ddof=1)))
    if error == 0:
        return mean, mean, mean, float(mean == 0)
    margin = float(stats.t.ppf(0.975, n - 1)) * error
    return mean, mean - margin, mean + margin, float(2 * stats.t.sf(abs(mean) / error, n - 1))
