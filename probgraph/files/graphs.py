"""Graph files as simple networkx graphs."""

import re
from collections.abc import Callable, Iterable
from io import BytesIO
from itertools import chain
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx
import scipy.io
import scipy.sparse

from probgraph.errors import InputError
from probgraph.files.cells import existing_file, open_text
from probgraph.files.edge_lists import read_edge_list, read_node_list
from probgraph.files.limits import check_file_size, check_graph_size
from probgraph.files.spellings import lookalike_notes


def read_graph(
    path: str | Path, directed: bool | None = None, nodes: str | Path | Iterable[str] | None = None
) -> nx.Graph:
    """Read an edge list, GraphML, GML, GEXF, Pajek or MatrixMarket file, chosen by its suffix.

    The graph is undirected unless the file or ``directed`` says otherwise. Node ids are text, as in the file.
    ``nodes`` is a node list (a file, or the ids), which adds isolated nodes and sets the order. Loops,
    repeated edges and edge attributes are dropped, and ``graph.graph["notes"]`` says so.
    """
    path = existing_file(path)
    attributes: dict[str, dict] = {}
    if path.suffix.lower() in _FORMATS:
        parsed = _parse(path)
        directed = parsed.is_directed() if directed is None else directed
        notes = []
        if directed and not parsed.is_directed():
            notes.append("The file is undirected, so each edge became two arcs.")
            parsed = parsed.to_directed()
        attributes = {str(node): values for node, values in parsed.nodes(data=True)}
        pairs = [(str(source), str(target)) for source, target in parsed.edges()]
        if names := sorted({str(name) for *_, values in parsed.edges(data=True) for name in values} - {"id"}):
            notes.append(f"Ignored edge attributes: {', '.join(names)}.")
    else:
        listed = read_edge_list(path)
        pairs, notes = listed.pairs, listed.notes
        directed = bool(listed.directed) if directed is None else directed

    graph = nx.DiGraph() if directed else nx.Graph()
    if nodes is not None:
        known = {*attributes, *chain.from_iterable(pairs)}
        if isinstance(nodes, str | Path):
            nodes = read_node_list(existing_file(nodes), known, notes)
        graph.add_nodes_from(map(str, nodes))
        if added := [node for node in graph if node not in known]:
            notes.append(f"Isolated nodes from the node list: {len(added):,}, such as {added[0]!r}.")
    n_listed = len(graph)
    graph.add_nodes_from(attributes.items())
    graph.add_edges_from(pairs)
    if nodes is not None and len(graph) > n_listed:
        notes.append(
            f"Nodes that the node list lacks: {len(graph) - n_listed:,}, such as {list(graph)[n_listed]!r}."
        )
    graph.remove_edges_from(list(nx.selfloop_edges(graph)))
    loops = sum(source == target for source, target in pairs)
    if loops:
        notes.append(f"Dropped loops: {loops:,}.")
    if repeats := len(pairs) - loops - graph.number_of_edges():
        notes.append(f"Dropped repeated edges{'' if directed else ', in either direction'}: {repeats:,}.")
    kind = "arcs, directed" if directed else "edges, undirected"
    graph.graph["notes"] = [
        f"Read {path.name}: {len(graph):,} nodes, {graph.number_of_edges():,} {kind}.",
        *notes,
        *lookalike_notes(graph, "node ids"),
    ]
    return graph


def read_pairs(path: str | Path) -> list[tuple[str, str]]:
    """Pairs of node ids in the form of an edge list, in order, with repeats kept."""
    return read_edge_list(existing_file(path), lone_first_pair_is_data=True).pairs


def _parse(path: Path) -> nx.Graph:
    name, parse = _FORMATS[path.suffix.lower()]
    check_file_size(path)
    try:
        return parse(path)
    except InputError:
        raise
    except (nx.NetworkXError, ParseError, ValueError, LookupError, TypeError, StopIteration) as error:
        raise InputError(
            f"{path} cannot be read as {name}: {str(error).rstrip('.') or 'it ends too soon'}."
        ) from error


def _read_gml(path: Path) -> nx.Graph:
    with open_text(path) as file:
        # networkx refuses repeated edges unless the file declares them.
        text = re.sub(r"^\s*multigraph\s+\d", "", file.read(), flags=re.MULTILINE)
    graph = nx.parse_gml(re.sub(r"\bgraph\s*\[", r"\g<0> multigraph 1 ", text, count=1), label="id")
    labels = {node: str(label) for node, label in graph.nodes(data="label") if label is not None}
    # The attribute stays: in a tiny molecule, atom types can all differ too.
    return nx.relabel_nodes(graph, labels) if len(set(labels.values())) == len(graph) else graph


def _read_pajek(path: Path) -> nx.Graph:
    """networkx reads everything after ``*Arcs`` as arcs, so it gets one section at a time."""
    with open_text(path) as file:
        lines = [line.strip() for line in file if line.strip() and not line.startswith("%")]
    sections = [
        part.splitlines() for part in re.split(r"^(?=\*)", "\n".join(lines), flags=re.MULTILINE) if part
    ]
    kinds = [section[0].split()[0].lower() for section in sections]
    if "*vertices" not in kinds:
        raise ValueError("it has no *Vertices line")
    if listed := {"*arcslist", "*edgeslist"}.intersection(kinds):
        raise ValueError(f"{listed.pop()} is not supported; save it with *Arcs or *Edges")
    heading, *vertices = sections[kinds.index("*vertices")]
    n_nodes = int(heading.split()[1])
    check_graph_size(path, n_nodes)
    vertices = [f"*vertices {n_nodes}", *(vertices or (f"{i} {i}" for i in range(1, n_nodes + 1)))]
    graph = nx.MultiGraph(nx.parse_pajek(vertices))
    if len(graph) < n_nodes:
        raise ValueError("two vertices have the same label")
    parts = [
        nx.parse_pajek(vertices + section)
        for kind, section in zip(kinds, sections, strict=True)
        if kind in ("*arcs", "*edges", "*matrix") and len(section) > 1
    ]
    if any(part.is_directed() for part in parts):
        graph, parts = graph.to_directed(), [part.to_directed() for part in parts]
    for part in parts:
        graph.add_edges_from(part.edges(data=True))
    return graph


def _read_matrix_market(path: Path) -> nx.Graph:
    with open_text(path) as file:
        content = file.read().encode()  # SciPy takes neither a byte-order mark nor every kind of line end
    n_rows, n_columns, n_entries, _, field, _ = scipy.io.mminfo(BytesIO(content))
    if n_rows != n_columns:
        raise ValueError(f"an adjacency matrix is square, and this one is {n_rows} × {n_columns}")
    check_graph_size(path, n_rows, n_entries)
    matrix = scipy.sparse.csr_array(scipy.io.mmread(BytesIO(content)))
    matrix.eliminate_zeros()
    present = matrix.astype(bool)
    graph = nx.DiGraph() if (present != present.T).nnz else nx.Graph()
    graph.add_nodes_from(range(1, n_rows + 1))
    sources, targets = present.nonzero()
    ignored = {} if field == "pattern" else {"weight": None}
    graph.add_edges_from(zip((sources + 1).tolist(), (targets + 1).tolist(), strict=True), **ignored)
    return graph


_FORMATS: dict[str, tuple[str, Callable[[Path], nx.Graph]]] = {
    ".graphml": ("GraphML", nx.read_graphml),
    ".gexf": ("GEXF", nx.read_gexf),
    ".gml": ("GML", _read_gml),
    ".net": ("Pajek", _read_pajek),
    ".paj": ("Pajek", _read_pajek),
    ".mtx": ("MatrixMarket", _read_matrix_market),
}
