"""The user's labels as class numbers, class weights, and a validation split."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from probgraph.errors import InputError

MAX_CLASSES = 1000


def label_array(y: Any) -> np.ndarray:
    """One label a graph, from a list, an array, a Series, a tensor, or a list of one-element tensors."""
    items = y.tolist() if hasattr(y, "tolist") else list(y)
    cells = np.array([item.tolist() if hasattr(item, "tolist") else item for item in items], dtype=object)
    if cells.size != len(cells) or any(isinstance(cell, list | tuple) for cell in cells.flat):
        raise InputError("y must hold one label for each graph.")
    cells = cells.reshape(-1)
    if (missing := pd.isna(cells)).any():
        raise InputError(f"Graph {missing.argmax()} has no label.")
    if len({isinstance(cell, str) for cell in cells}) > 1:
        raise InputError("y mixes text and numbers. Give all labels as one or the other.")
    labels = np.array(cells.tolist())
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError("y holds fractions, as in regression. A classifier needs classes.")
    return labels


def distinct_classes(labels: np.ndarray) -> np.ndarray:
    classes = np.unique(labels)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(f"Training needs graphs of 2 to {MAX_CLASSES:,} classes; got {len(classes):,}.")
    return classes


def encode(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    targets = pd.Index(classes).get_indexer(labels)
    if (targets < 0).any():
        raise InputError(
            f"The validation label {labels.tolist()[targets.argmin()]!r} is on no training graph."
        )
    return targets.astype(np.int64)


def hold_out(targets: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and validation indices, stratified. Every class keeps a training graph, however rare."""
    generator = np.random.default_rng(seed)
    held = np.zeros(len(targets), dtype=bool)
    for target in np.unique(targets):
        members = generator.permutation(np.flatnonzero(targets == target))
        held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    if not held.any():
        raise InputError("Each class has a single graph, so none can be held out. Give more, or validation=.")
    return np.flatnonzero(~held), np.flatnonzero(held)


def class_weights(
    given: str | Mapping[Any, float] | None, classes: np.ndarray, targets: np.ndarray
) -> list[float] | None:
    if given is None:
        return None
    if given == "balanced":
        return (len(targets) / len(classes) / np.bincount(targets)).tolist()
    if not isinstance(given, Mapping):
        raise InputError(
            f"class_weight must be None, 'balanced' or a dict from label to weight; got {given!r}."
        )
    names = [str(label) for label in classes.tolist()]  # a settings file has only text for keys
    weights = dict.fromkeys(names, 1.0)
    for label, weight in given.items():
        name = next((str(own) for own in classes.tolist() if own == label), str(label))
        if name not in weights:
            raise InputError(f"class_weight names {label!r}, and the classes are {', '.join(names)}.")
        if not (isinstance(weight, int | float | np.number) and 0 < weight < np.inf):
            raise InputError(f"The weight of class {label!r} must be a positive number; got {weight!r}.")
        weights[name] = float(weight)
    return list(weights.values())
