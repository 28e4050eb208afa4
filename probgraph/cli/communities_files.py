"""The side files that ``probgraph communities`` reads, and the results that it writes."""

import csv
import io
import re
from collections.abc import Hashable, Sequence
from itertools import chain
from pathlib import Path

import networkx as nx
import numpy as np

from probgraph.cli.common import RunFolder, say
from probgraph.errors import InputError
from probgraph.estimators.osbm import OSBM
from probgraph.files.cells import existing_file, open_text, split_lines
from probgraph.files.edge_lists import id_column
from probgraph.files.graphs import read_pairs
from probgraph.files.spellings import as_shown, find_nodes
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
    with open_text(Path(init)) as file:
        lines = [filter(None, cells) for _, cells in split_lines(Path(init), file, "\t")]
    if not lines:
        raise InputError(f"{init} lists no communities.")
    groups = [set(find_nodes(line, nodes, f"{init} (ids split by tabs)")) for line in lines]
    return np.array([[node in group for group in groups] for node in nodes])


def read_node_pairs(path: Path, nodes: Sequence[Hashable]) -> list[tuple[Hashable, Hashable]]:
    ends = find_nodes(chain.from_iterable(read_pairs(path)), nodes, path)
    return list(zip(ends[::2], ends[1::2], strict=True))


def read_features(path: Path, nodes: list[str]) -> np.ndarray:
    """Rows in the order of ``nodes``, from a table with their ids in a column named so, or in its first."""
    columns = read_frame(existing_file(path), None, []).columns
    named = id_column(columns)
    id = columns[0] if named is None or columns[named].casefold() == "label" else columns[named]
    table = read_table(path, id=id)
    for note in table.notes:
        say(note)
    if len(set(table.ids)) < len(table.ids):
        raise InputError(f"{path} repeats a node id. Column {id!r} must hold one id for each node.")
    row_of = {as_shown(node): row for row, node in enumerate(table.ids)}
    row_of.update((node, row) for row, node in enumerate(table.ids))
    rows = [row_of.get(node, row_of.get(as_shown(node))) for node in nodes]
    if None in rows:
        raise InputError(f"{path} has no row for node {nodes[rows.index(None)]!r} in column {id!r}.")
    features = table.features.to_numpy()[rows]
    if np.isnan(features).any():
        row, column = np.argwhere(np.isnan(features))[0]
        raise InputError(
            f"{path}: node {nodes[row]!r} has no {table.features.columns[column]!r}. Fill it in."
        )
    return features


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
