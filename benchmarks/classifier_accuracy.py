"""Test accuracy on the paper's five data sets. Trains the folds that the results lack, then writes the docs' tables.

python benchmarks/classifier_accuracy.py --data DIR                  # everything (hours; it resumes)
python benchmarks/classifier_accuracy.py --data DIR --runs tuned-gtm --names ENZYMES
python benchmarks/classifier_accuracy.py                             # the tables alone

Delete a result file to train its folds again. They are those of ``probgraph classify`` with seed 0.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd

from probgraph import GraphClassifier
from probgraph.experiments import Run, read_collection, workers
from probgraph.experiments.comparison import corrected_t_test
from probgraph.experiments.folds import Job, plan_folds
from probgraph.experiments.protocol import describe_plan
from probgraph.files.splits import read_splits
from probgraph.files.writing import write_csv, write_json, write_text

RESULTS = Path(__file__).parent / "results" / "classifier_accuracy"
PAGE = Path(__file__).parents[1] / "docs" / "classification.md"
TABLE = re.compile(r"(?<=<!-- accuracy tables -->\n).*?(?=<!-- end of accuracy tables -->)", re.DOTALL)
PUBLISHED = {"PTC_MR": 62.5, "NCI1": 82.5, "PROTEINS": 72.9, "DD": 78.3, "ENZYMES": 59.0}
BEST_KNOWN = {"PTC_MR": 62.5, "NCI1": 85.0, "PROTEINS": 75.8, "DD": 78.4, "ENZYMES": 65.2}
COMPARATORS = ("pooling", "som", "gin", "blind")
COMPARED_ON = ("PTC_MR", "PROTEINS", "ENZYMES")
RUNS = {
    "paper-gtm": tuple(PUBLISHED),
    "tuned-gtm": tuple(PUBLISHED),
    **{f"tuned-{model}": COMPARED_ON for model in COMPARATORS},
}
N_FOLDS = 10


def read_folds(data, name):
    collection, splits = read_collection(data / "tu" / f"{name}.zip"), data / "splits" / f"{name}_splits.json"
    labels = np.array(collection.labels)
    given = read_splits(splits, len(labels)) if splits.exists() else None
    return collection.graphs, labels, plan_folds(labels, N_FOLDS, 1, given, seed=0)


def train_missing(data, run, name, jobs):
    """Each fold has its own seed, so it comes out the same whenever it is run."""
    preset, model = run.split("-")
    classifier = GraphClassifier(model, f"paper:{name}" if preset == "paper" else preset)
    graphs, labels, folds = read_folds(data, name)
    path, table = RESULTS / run / f"{name}.csv", results(run, name)
    waiting = [fold for fold in folds if fold.number not in table.index]
    for fold, outcome in workers.in_processes(Job(classifier, graphs, labels, None), waiting, jobs):
        if isinstance(outcome, BaseException):
            raise outcome
        row = Run({}, [outcome]).table.assign(cpu_seconds=outcome["cpu_seconds"]).round(4)
        write_csv(path, pd.concat([pd.read_csv(path), row]).sort_values("fold") if path.exists() else row)
        plan = describe_plan(classifier, graphs, labels, folds, 0)
        write_json(path.with_suffix(".json"), {**plan, "notes": outcome["notes"]})
        print(f"{run}, {name}, fold {fold.number}: {outcome['accuracy']:.1f}%", flush=True)


def results(run, name):
    path = RESULTS / run / f"{name}.csv"
    return (
        pd.read_csv(path, index_col="fold")
        if path.exists()
        else pd.DataFrame(columns=["accuracy", "cpu_seconds"])
    )


def accuracy(folds):
    if folds.empty:
        return "not run"
    unfinished = f" ({len(folds)} folds)" * (len(folds) < N_FOLDS)
    return f"{folds['accuracy'].mean():.1f} ± {folds['accuracy'].std(ddof=0):.1f}{unfinished}"


def difference(ours, theirs):
    paired = (ours["accuracy"] - theirs["accuracy"]).dropna().to_numpy()
    if len(paired) < 2:
        return ""
    return "{:+z.1f} ({:+z.1f} to {:+z.1f})".format(*corrected_t_test(paired, 1 / (N_FOLDS - 1)))


def table(header, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:], ""])


def markdown():
    rows = [
        [title, *figures.values(), f"{np.mean(list(figures.values())):.1f}"]
        for title, figures in (("Published", PUBLISHED), ("Best known", BEST_KNOWN))
    ]
    times = []
    for preset in "paper", "tuned":
        sets = [results(f"{preset}-gtm", name) for name in PUBLISHED]
        complete = all(len(folds) == N_FOLDS for folds in sets)
        mean = (
            f"**{np.mean([folds['accuracy'].mean() for folds in sets]):.1f}**" if complete else "unfinished"
        )
        rows.append([f"`{preset}`", *map(accuracy, sets), mean])
        minutes = [folds["cpu_seconds"].sum() / 60 for folds in sets]
        times.append([f"CPU minutes, `{preset}`", *(f"{x:.1f}" for x in minutes), f"{np.mean(minutes):.1f}"])
    ours = [results("tuned-gtm", name) for name in COMPARED_ON]
    compared = [["`gtm`", *map(accuracy, ours)]]
    for model in COMPARATORS:
        theirs = [results(f"tuned-{model}", name) for name in COMPARED_ON]
        compared += [
            [f"`{model}`", *map(accuracy, theirs)],
            [f"`gtm` less `{model}`", *map(difference, ours, theirs)],
        ]
    return "\n".join(
        [
            table(["", *PUBLISHED, "Mean"], rows + times),
            table(["`tuned`, with `--model`", *COMPARED_ON], compared),
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="holds tu/NAME.zip and splits/NAME_splits.json")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--names", nargs="+", choices=PUBLISHED, help="by default, those in the tables")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    for run in arguments.runs if arguments.data else ():
        for name in arguments.names or RUNS[run]:
            train_missing(arguments.data, run, name, arguments.jobs)
    print(markdown())
    write_text(PAGE, TABLE.sub(markdown(), PAGE.read_text(encoding="utf-8")))
