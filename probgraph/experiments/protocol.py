"""Repeated cross-validation of a graph classifier."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np
from sklearn.base import clone

from probgraph.errors import InputError
from probgraph.estimators.graph_classifier import GraphClassifier, labeled_records
from probgraph.estimators.graph_features import choose_features
from probgraph.estimators.graph_labels import class_weights, distinct_classes
from probgraph.experiments import workers
from probgraph.experiments.folds import Fold, Job, plan_folds
from probgraph.experiments.runs import FoldsFailed, Run, open_run
from probgraph.files.records import GraphRecord
from probgraph.files.splits import parse_splits, read_splits
from probgraph.progress import progress_bar
from probgraph.runtime import resolve_device, resolve_seed


def cross_validate(
    classifier: GraphClassifier,
    graphs: Iterable[Any],
    y: Any = None,
    *,
    folds: int = 10,
    repeats: int = 1,
    splits: str | os.PathLike[str] | Sequence[dict[str, Any]] | None = None,
    ids: Sequence[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    jobs: int = 1,
    scheduler: str | None = None,
    report: Callable[[str], None] | None = None,
) -> Run:
    """Train and test a copy of ``classifier`` on each fold.

    The folds and each fold's seed follow from ``classifier.random_state`` (0 if that is None), so
    classifiers with one seed meet the same folds.

    Args:
        folds, repeats: Stratified ``folds``-fold cross-validation, ``repeats`` times over.
        splits: Given folds instead: a JSON file, or a list of dicts with ``test`` and optionally ``train``
            and ``validation``.
        ids: Names for the graphs in the table of predictions.
        out: A folder that keeps each fold as it ends. The same call resumes from it; other settings or data
            are refused, unless ``overwrite`` discards the earlier run.
        jobs: Processes to run folds in. They share torch's threads out, and any GPUs.
        scheduler: The address of a Dask scheduler to run them on instead.
        report: Called with a line of text as each fold ends, such as ``print``.

    Raises:
        FoldsFailed: After the other folds have finished and been kept.
    """
    if not isinstance(classifier, GraphClassifier):
        raise InputError(f"Give a GraphClassifier first; got a {type(classifier).__name__}.")
    if not (isinstance(jobs, int) and jobs >= 1) or (scheduler and jobs > 1):
        raise InputError(f"jobs must be at least 1, and left at 1 with a scheduler; got {jobs!r}.")
    if not scheduler:
        resolve_device(classifier.device)
    records, labels = labeled_records(graphs, y)
    if ids is not None and len(ids) != len(records):
        raise InputError(f"Got {len(ids):,} ids for {len(records):,} graphs.")
    given = None
    if isinstance(splits, str | os.PathLike):
        given = read_splits(splits, len(records))
    elif splits is not None:
        given = parse_splits(splits, len(records))
    seed = resolve_seed(0 if classifier.random_state is None else classifier.random_state)
    planned = plan_folds(labels, folds, repeats, given, seed)
    report = report or (lambda line: None)
    plan = describe_plan(classifier, records, labels, planned, seed)
    for note in choose_features(records, classifier.node_features, standardize=False)[1]:
        report(note)

    with open_run(out, plan, overwrite) as run:
        finished = {(fold["repeat"], fold["fold"]) for fold in run.folds}
        waiting = [fold for fold in planned if fold.key not in finished]
        if finished:
            report(f"Resuming: {len(finished)} of {len(planned)} folds are finished.")
        job = Job(
            clone(classifier).set_params(progress=False),
            records,
            labels,
            None if ids is None else list(map(str, ids)),
        )
        if scheduler and waiting:
            outcomes = workers.on_dask(job, waiting, scheduler, report)
        else:
            outcomes = (
                workers.in_processes(job, waiting, jobs)
                if jobs > 1
                else workers.in_this_process(job, waiting)
            )
        errors: dict[tuple[int, int], BaseException] = {}
        with closing(outcomes), progress_bar("Folds", len(waiting), classifier.progress) as advance:
            for fold, outcome in outcomes:
                name = f"Repeat {fold.repeat}, fold {fold.number}" if repeats > 1 else f"Fold {fold.number}"
                if isinstance(outcome, BaseException):
                    errors[fold.key] = outcome
                    report(f"{name}: failed.")
                else:
                    run.add(outcome)
                    report(f"{name}: {outcome['accuracy']:.1f}% in {outcome['cpu_seconds']:.0f} CPU seconds.")
                advance()
        run.write_tables()
    if errors:
        raise FoldsFailed(run, errors) from next(iter(errors.values()))
    return run


def describe_plan(
    classifier: GraphClassifier, graphs: list[GraphRecord], labels: np.ndarray, folds: list[Fold], seed: int
) -> dict[str, Any]:
    """The run's plan. Mistakes that would fail every fold are raised here, before any folder is touched."""
    recipe, classes = classifier._recipe(), distinct_classes(labels)
    class_weights(classifier.class_weight, classes, classes.searchsorted(labels))
    return {
        "model": classifier.model,
        "preset": classifier.preset,
        "settings": asdict(recipe),
        "kept_out_of_search": sorted(classifier._overrides()) if recipe.search else [],
        "node_features": _as_json(classifier.node_features),
        "class_weight": _as_json(classifier.class_weight),
        "seed": seed,
        "repeats": folds[-1].repeat,
        "n_folds": len(folds),
        "n_graphs": len(graphs),
        "classes": classes.tolist(),
        "data": _data_digest(graphs, labels),
        "splits": _digest([fold.split for fold in folds]),
    }


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _data_digest(graphs: list[GraphRecord], labels: np.ndarray) -> str:
    digest = hashlib.sha256(json.dumps(labels.tolist()).encode())
    for graph in graphs:
        named = sorted((str(name), values) for name, values in graph.attributes.items() if values is not None)
        for name, values in [(f"arcs of {graph.n_nodes}", graph.arcs), *named]:
            digest.update(f"{name} {values.dtype.kind} {values.shape}".encode())
            is_text = values.dtype.kind == "U"
            digest.update(json.dumps(values.tolist()).encode() if is_text else values.astype("<f8").tobytes())
    return digest.hexdigest()
