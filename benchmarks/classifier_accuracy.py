"""The paper's Table 1: run the published settings, keep each fold's figures, and write the docs' table.

python benchmarks/classifier_accuracy.py --data DIR --runs RUNS   # train (hours; resumes), collect, tabulate
python benchmarks/classifier_accuracy.py --data DIR               # train only the folds that the results lack
python benchmarks/classifier_accuracy.py --runs RUNS              # collect the finished folds, and tabulate
python benchmarks/classifier_accuracy.py                          # tabulate benchmarks/results/ alone
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd

from probgraph.files.writing import write_csv, write_json, write_text

RESULTS = Path(__file__).parent / "results" / "classifier_accuracy"
PAGE = Path(__file__).parents[1] / "docs" / "classification.md"
TABLE = re.compile(r"(?<=<!-- accuracy table -->\n).*?(?=<!-- end of accuracy table -->)", re.DOTALL)
PUBLISHED = {"PTC_MR": 62.5, "NCI1": 82.5, "PROTEINS": 72.9, "DD": 78.3, "ENZYMES": 59.0}
N_FOLDS = 10


def train(data, runs, name, jobs):
    from probgraph.cli.classify import classify

    splits = data / "splits" / f"{name}_splits.json"
    source = str(data / "tu" / f"{name}.zip")
    classify(
        source, preset=f"paper:{name}", splits=splits if splits.exists() else None, out=runs / name, jobs=jobs
    )


def train_missing(data, name, jobs):
    """Train the folds that the results lack. Each has its own seed, so no run folder is needed."""
    from probgraph import GraphClassifier
    from probgraph.experiments import Run, read_collection, workers
    from probgraph.experiments.folds import Job, plan_folds
    from probgraph.files.splits import read_splits

    collection, splits = read_collection(data / "tu" / f"{name}.zip"), data / "splits" / f"{name}_splits.json"
    job = Job(GraphClassifier(preset=f"paper:{name}"), collection.graphs, np.array(collection.labels), None)
    given = read_splits(splits, len(job.labels)) if splits.exists() else None
    table = RESULTS / f"{name}.csv"
    finished = set(pd.read_csv(table)["fold"]) if table.exists() else set()
    folds = [
        fold for fold in plan_folds(job.labels, N_FOLDS, 1, given, seed=0) if fold.number not in finished
    ]
    for fold, outcome in workers.in_processes(job, folds, jobs):
        if isinstance(outcome, BaseException):
            raise outcome
        keep(name, Run({}, [outcome]))
        print(f"{name}, fold {fold.number}: {outcome['accuracy']:.1f}%", flush=True)


def keep(name, run):
    """Add the run's folds to the results, in place of any earlier ones with their numbers."""
    path = RESULTS / f"{name}.csv"
    table = run.table.assign(cpu_seconds=[fold["cpu_seconds"] for fold in run.folds]).round(4)
    if path.exists():
        table = pd.concat([table, pd.read_csv(path)]).drop_duplicates("fold").sort_values("fold")
    write_csv(path, table)


def collect(runs):
    from probgraph.experiments import load_run

    for plan in sorted(runs.glob("*/run.json")):
        run = load_run(plan.parent)
        if run.folds:
            keep(plan.parent.name, run)
            write_json(RESULTS / f"{plan.parent.name}.json", {**run.plan, "notes": run.folds[0]["notes"]})


def markdown():
    rows = [
        "| Data set | Published | probgraph | Difference | Folds | CPU minutes |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    complete = []
    for name, published in PUBLISHED.items():
        if not (RESULTS / f"{name}.csv").exists():
            rows.append(f"| {name} | {published} | not run | | 0 of {N_FOLDS} | |")
            continue
        folds = pd.read_csv(RESULTS / f"{name}.csv")
        mean, spread = folds["accuracy"].mean(), folds["accuracy"].std(ddof=0)
        count = len(folds) if len(folds) == N_FOLDS else f"{len(folds)} of {N_FOLDS}"
        minutes = folds["cpu_seconds"].sum() / 60
        rows.append(
            f"| {name} | {published} | {mean:.1f} ± {spread:.1f} | {mean - published:+.1f} | {count} | {minutes:.0f} |"
        )
        complete += [mean] * (len(folds) == N_FOLDS)
    theirs, ours = sum(PUBLISHED.values()) / len(PUBLISHED), sum(complete) / len(PUBLISHED)
    result = f"{ours:.1f} | {ours - theirs:+.1f}" if len(complete) == len(PUBLISHED) else "incomplete |"
    return "\n".join([*rows, f"| Mean | {theirs:.1f} | {result} | | |", ""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="holds tu/NAME.zip and splits/NAME_splits.json")
    parser.add_argument("--runs", type=Path, help="holds a run folder for each data set")
    parser.add_argument("--names", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    for name in arguments.names if arguments.data else ():
        if arguments.runs:
            train(arguments.data, arguments.runs, name, arguments.jobs)
        else:
            train_missing(arguments.data, name, arguments.jobs)
    if arguments.runs:
        collect(arguments.runs)
    print(markdown())
    write_text(PAGE, TABLE.sub(markdown(), PAGE.read_text(encoding="utf-8")))
