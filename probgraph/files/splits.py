"""Given folds, in the JSON form of Errica et al. (2020)."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from probgraph.errors import InputError
from probgraph.files.cells import existing_file, open_text

_FORM = 'a list of folds, each {"test": [...], "model_selection": [{"train": [...], "validation": [...]}]}'


class Split(NamedTuple):
    """Positions of graphs, from 0. Without ``validation``, the classifier holds out some of ``train``."""

    train: list[int]
    validation: list[int] | None
    test: list[int]


def read_splits(path: str | os.PathLike[str], n_graphs: int) -> list[Split]:
    path = existing_file(Path(path))
    try:
        with open_text(path) as file:
            folds = json.load(file)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}.") from None
    return parse_splits(folds, n_graphs, path.name)


def parse_splits(folds: Any, n_graphs: int, source: str = "splits") -> list[Split]:
    """Folds as in the file; ``train`` and ``validation`` may also stand beside ``test``, or be left out."""
    if not (
        isinstance(folds, list | tuple) and folds and all(isinstance(f, dict) and "test" in f for f in folds)
    ):
        raise InputError(f"{source} must be {_FORM}.")
    return [_parse(fold, n_graphs, f"{source}, fold {number}") for number, fold in enumerate(folds, 1)]


def _parse(fold: dict[str, Any], n_graphs: int, where: str) -> Split:
    inner = fold.get("model_selection", [fold])
    if not (isinstance(inner, list) and len(inner) == 1 and isinstance(inner[0], dict)):
        raise InputError(f"{where}: model_selection must hold exactly one split into train and validation.")
    given = {
        "test": fold["test"],
        **{key: inner[0][key] for key in ("train", "validation") if key in inner[0]},
    }
    parts: dict[str, list[int]] = {}
    owners: dict[int, str] = {}
    for name, indices in given.items():
        parts[name] = indices = indices.tolist() if hasattr(indices, "tolist") else indices
        if not (isinstance(indices, list) and indices and all(type(index) is int for index in indices)):
            raise InputError(f"{where}: {name} must be a list of whole numbers, and not empty.")
        for index in indices:
            if not 0 <= index < n_graphs:
                raise InputError(
                    f"{where}: {name} lists graph {index}, and the data's graphs are numbered 0 to "
                    f"{n_graphs - 1}. Are these the splits of another data set?"
                )
            if index in owners:
                raise InputError(f"{where}: graph {index} is in {owners[index]} and again in {name}.")
            owners[index] = name
    train = parts.get("train") or [index for index in range(n_graphs) if index not in owners]
    if not train:
        raise InputError(f"{where} leaves no graph to train on.")
    return Split(train, parts.get("validation"), parts["test"])
