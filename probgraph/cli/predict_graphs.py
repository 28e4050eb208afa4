"""``probgraph predict`` for a graph classifier."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from probgraph.cli.common import RunFolder, say
from probgraph.errors import InputError
from probgraph.files.collections import read_collection
from probgraph.files.writing import write_csv
from probgraph.plots.canvas import save_figure


def predict_with(
    estimator: Any,
    source: Path | None,
    folder: RunFolder,
    labels: Path | None = None,
    directed: bool = False,
    explain: Sequence[str] = (),
) -> dict[str, Any]:
    """Write predictions.csv for a collection or a single graph file, and score it if it has labels."""

    if source is None:
        raise InputError(
            "Give the graphs to classify: a TU folder or zip, a folder of graph files, or one file."
        )
    collection = read_collection(source, labels, directed or estimator._directed or None)
    if estimator._directed:
        say("The model was trained on directed graphs, so edges are read as arcs.")
    elif estimator._model != "blind" and any(graph.is_directed for graph in collection.graphs):
        say("The model was trained on undirected graphs, and these are directed: its answers may be poor.")
    for note in *collection.notes, estimator.notes_[0]:
        say(note)
    explained = [_position(name, collection.ids) for name in dict.fromkeys(explain)]
    probabilities = estimator.predict_proba(collection.graphs)
    table = pd.DataFrame({"graph": collection.ids, "predicted": estimator.classes_[probabilities.argmax(1)]})
    figures: dict[str, Any] = {"graphs": len(table)}
    if collection.labels is not None:
        table.insert(1, "label", collection.labels)
        figures["accuracy"] = 100 * (table["label"].astype(str) == table["predicted"].astype(str)).mean()
        say(f"Accuracy against their labels: {figures['accuracy']:.1f}%.")
    columns = pd.DataFrame(probabilities, columns=[f"p_{label}" for label in estimator.classes_])
    if estimator._model == "gtm":
        columns["novelty"] = estimator.novelty(collection.graphs)
    write_csv(folder.file("predictions.csv"), pd.concat([table, columns], axis=1))
    for position in explained:
        _write_explanation(estimator.explain(collection.graphs[position]), collection.ids[position], folder)
    return figures


def _position(name: str, ids: list[str]) -> int:
    """The graph with this id, or with this file name less its suffix."""
    matches = [i for i, own in enumerate(ids) if own == name] or [
        i for i, own in enumerate(ids) if Path(own).stem == name
    ]
    if len(matches) != 1:
        raise InputError(f"--explain {name} matches {len(matches)} graphs. Their ids look like {ids[0]}.")
    return matches[0]


def _write_explanation(explanation: Any, graph: str, folder: RunFolder) -> None:
    name = "explanation_" + re.sub(r"[^\w.-]", lambda sign: quote(sign[0], safe=""), graph)

    save_figure(folder.file(f"{name}.png"), explanation.plot())
    write_csv(folder.file(f"{name}_nodes.csv"), explanation.to_frame())
    if explanation.region_scores is not None:
        write_csv(folder.file(f"{name}_regions.csv"), explanation.regions())
