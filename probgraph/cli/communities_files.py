"""The side files that ``probgraph communities`` reads, and the results that it writes."""

import csv
import io
import re
from pathlib import Path

import networkx as nx
import numpy as np

from probgraph.cli.common import RunFolder, say
from probgraph.errors import InputError
from probgraph.estimators.osbm import OSBM
from probgraph.files.tables import read_frame, read_table
from probgraph.files.writing import atomic_path, write_csv, write_text
from probgraph.inference.osbm_starts import KINDS
from probgraph.plots import communities as plots
from probgraph.plots.canvas import save_figure

_GRAPHML_EDGES = 1_000_000
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")


def read_start(init: str, nodes: list[str]) -> str | np.ndarray:
    """A kind of start as it is, or the (n, Q) memberships in a file of one community a line."""
    if init in KINDS:
        return init
    if not Path(init).is_file():
        raise InputError(f"--init must be one of {', '.join(KINDS)}, or a file of communities; got {init!r}.")
    with open(init, encoding="utf-8-sig", errors="replace", newline="") as file:
        groups = [set(line) - {""} for line in csv.reader(file, delimiter="\t")]
    groups = [group for group in groups if group]
    if not groups:
        raise InputError(f"{init} lists no communities.")
    if unknown := set().union(*groups) - set(nodes):
        raise InputError(f"{init} names {min(unknown)!r}, which is not in the graph. Separate ids by tabs.")
    return np.array([[node in group for group in groups] for node in nodes])


def read_features(path: Path, nodes: list[str]) -> np.ndarray:
    """Rows in the order of ``nodes``, from a table whose first column holds node ids."""
    table = read_table(path, id=read_frame(path, None, []).columns[0])
    for note in table.notes:
        say(note)
    row_of = {node: row for row, node in enumerate(table.ids)}
    if len(row_of) < len(table.ids):
        raise InputError(f"{path} repeats a node id. Its first column must hold one id for each node.")
    if missing := [node for node in nodes if node not in row_of]:
        raise InputError(
            f"{path} has no row for node {missing[0]!r}. Its first column must hold the node ids."
        )
    return table.features.to_numpy()[[row_of[node] for node in nodes]]


def write_results(osbm: OSBM, folder: RunFolder) -> None:
    write_csv(folder.file("memberships.csv"), osbm.to_frame().round(6).reset_index())
    lines = io.StringIO()
    csv.writer(lines, delimiter="\t", lineterminator="\n").writerows(
        [osbm.nodes_[row] for row in np.flatnonzero(column > 0.5)] for column in osbm.memberships_.T
    )
    write_text(folder.file("communities.txt"), lines.getvalue())
    _write_graphml(osbm, folder)
    _write_pictures(osbm, folder)


def _write_pictures(osbm: OSBM, folder: RunFolder) -> None:
    pictures = {"network": plots.plot_network, "adjacency": plots.plot_adjacency}
    if osbm.n_clusters_:
        pictures.update(weights=plots.plot_weights, overlaps=plots.plot_overlaps)
    if osbm.evidence_:
        pictures.update(evidence=plots.plot_evidence)
    for name, plot in pictures.items():
        save_figure(folder.file(f"{name}.png"), plot(osbm))


def _write_graphml(osbm: OSBM, folder: RunFolder) -> None:
    if osbm.data_.edges.shape[1] > _GRAPHML_EDGES:
        say(
            f"No GraphML file is written beyond {_GRAPHML_EDGES:,} edges; memberships.csv has the same values."
        )
    elif any(_NOT_XML.search(str(node)) for node in osbm.nodes_):
        say("No GraphML file is written: a node id holds a control character, which XML forbids.")
    else:
        with atomic_path(folder.file("graph.graphml")) as temporary:
            nx.write_graphml(osbm.to_networkx(), temporary, named_key_ids=True)
