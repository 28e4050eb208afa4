"""Planning the folds, and running one."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone

from probgraph.errors import InputError
from probgraph.estimators.graph_classifier import GraphClassifier
from probgraph.files.records import GraphRecord
from probgraph.files.splits import Split

MAX_FOLDS = 100_000


@dataclass(frozen=True)
class Fold:
    repeat: int  # from 1
    number: int  # from 1
    split: Split
    seed: int

    @property
    def key(self) -> tuple[int, int]:
        return self.repeat, self.number


@dataclass(frozen=True)
class Job:
    """All that a worker needs, so that it reads no file."""

    classifier: GraphClassifier
    graphs: Sequence[GraphRecord]
    labels: np.ndarray
    ids: list[str] | None


def plan_folds(
    labels: np.ndarray, n_folds: int, repeats: int, splits: list[Split] | None, seed: int
) -> list[Fold]:
    """Each repeat has new folds, unless ``splits`` are given, and each fold its own seed."""
    if not (isinstance(repeats, int | np.integer) and repeats >= 1):
        raise InputError(f"repeats must be a whole number, at least 1; got {repeats!r}.")
    if splits is None and not (isinstance(n_folds, int | np.integer) and 2 <= n_folds <= len(labels)):
        raise InputError(f"folds must be from 2 to the number of graphs, {len(labels):,}; got {n_folds!r}.")
    if repeats * (len(splits) if splits else n_folds) > MAX_FOLDS:
        raise InputError(f"A run is limited to {MAX_FOLDS:,} folds over all its repeats.")
    return [
        Fold(repeat, number, split, int(np.random.SeedSequence([seed, repeat, number]).generate_state(1)[0]))
        for repeat in range(1, repeats + 1)
        for number, split in enumerate(splits or _stratified(labels, n_folds, [seed, repeat]), 1)
    ]


def _stratified(labels: np.ndarray, n_folds: int, seed: list[int]) -> list[Split]:
    """Deal each class's shuffled graphs round the folds. Unlike scikit-learn's, this takes classes of any size."""
    order = np.random.default_rng(seed).permutation(len(labels))
    folds = order[labels[order].argsort(kind="stable")].argsort() % n_folds
    return [
        Split(np.flatnonzero(folds != fold).tolist(), None, np.flatnonzero(folds == fold).tolist())
        for fold in range(n_folds)
    ]


def run_fold(job: Job, fold: Fold, device: str) -> dict[str, Any]:
    """Train, and only then look at the test graphs. Returns the content of the fold's file."""

    def part(indices: list[int]) -> tuple[list[GraphRecord], np.ndarray]:
        return [job.graphs[index] for index in indices], job.labels[indices]

    started, split = time.process_time(), fold.split
    classifier = clone(job.classifier).set_params(random_state=fold.seed, device=device)
    classifier.fit(*part(split.train), validation=part(split.validation) if split.validation else None)

    graphs, labels = part(split.test)
    classes = np.unique(job.labels)
    truth = classes.searchsorted(labels)
    probabilities = np.zeros((len(graphs), len(classes)))
    probabilities[:, classes.searchsorted(classifier.classes_)] = classifier.predict_proba(graphs)
    predicted = probabilities.argmax(1)
    members = [truth == target for target in range(len(classes))]
    activity = None
    if classifier.network_.maps:
        per_graph = classifier.lattice_activity(graphs).astype(float)
        activity = [per_graph[own].mean(0).round(5).tolist() if own.any() else None for own in members]
    return {
        "repeat": fold.repeat,
        "fold": fold.number,
        "seed": fold.seed,
        "accuracy": 100 * float((predicted == truth).mean()),
        "balanced_accuracy": 100
        * float(np.mean([(predicted == truth)[own].mean() for own in members if own.any()])),
        "validation_accuracy": classifier.validation_accuracy_,
        "validation_loss": classifier.validation_loss_,
        "cpu_seconds": time.process_time() - started,
        "test": split.test,
        "ids": job.ids and [job.ids[index] for index in split.test],
        "truth": truth.tolist(),
        "predicted": predicted.tolist(),
        "probabilities": probabilities.tolist(),
        "settings": classifier.settings_,
        "notes": classifier.notes_,
        "trials": classifier.trials_,
        "history": classifier.history_,
        "activity": activity,
    }
