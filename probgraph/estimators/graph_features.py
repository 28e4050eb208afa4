"""From graphs' node attributes to the network's input. Everything here is learnt from training graphs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from probgraph.errors import InputError, check_choice
from probgraph.files.records import GraphRecord
from probgraph.nn import fused
from probgraph.nn.batching import SPARSE_BELOW, Graphs, Neighbors, SparseRows, pointers

NodeFeatures = str | Sequence[Any] | Mapping[Any, str] | None

MAX_CELLS = 2**30
MAX_CATEGORIES = 2000
_FEW_INTEGERS = 100
_TOP_DEGREE = 63
_DEGREE = "degree"


@dataclass
class Feature:
    """One node attribute, and how it becomes columns."""

    name: Any
    kind: str  # "number", "category", or "degree" for the one that is computed
    categories: list[list[str]] = field(default_factory=list)
    mean: np.ndarray = field(default_factory=lambda: np.empty(0))
    scale: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def width(self) -> int:
        return sum(map(len, self.categories)) + len(self.mean)

    def __str__(self) -> str:
        kinds = {"number": "numeric", "category": "one-hot", _DEGREE: "one-hot and its logarithm"}
        return f"{self.name} ({self.width}, {kinds[self.kind]})"

    def columns(self, graphs: Sequence[GraphRecord]) -> list[np.ndarray]:
        labels, numbers = _parts(_values(graphs, self.name, self.kind), self.kind, self.name)
        if (labels.shape[1], numbers.shape[1]) != (len(self.categories), len(self.mean)):
            raise InputError(
                f"Node attribute {self.name!r} has {max(labels.shape[1], numbers.shape[1])} values a node here, "
                f"and had {max(len(self.categories), len(self.mean))} in training."
            )
        # A category that training never saw matches no column.
        hot = []
        for own, known in zip(labels.T, self.categories, strict=True):
            present, which = np.unique(own, return_inverse=True)
            hot.append((present[:, None] == np.array(known))[which])
        return [*hot, (numbers - self.mean) / self.scale]


def choose_features(
    graphs: Sequence[GraphRecord], wanted: NodeFeatures, standardize: bool
) -> tuple[list[Feature], list[str]]:
    """The features, and notes that say what was used and what was left out."""
    graphs = [graph for graph in graphs if graph.n_nodes]
    if not graphs:
        raise InputError("The training graphs have no nodes.")
    notes: list[str] = []
    if wanted is None:
        wanted = _usable_attributes(graphs, notes)
    elif isinstance(wanted, str):
        wanted = [wanted]
    elif not isinstance(wanted, Sequence | Mapping):
        raise InputError(f"node_features must be a name, a list of names or a dict; got {wanted!r}.")
    features = []
    for name in wanted if len(wanted) else [_DEGREE]:
        kind = wanted.get(name) if isinstance(wanted, Mapping) else None
        check_choice(f"The kind of node feature {name!r}", kind, ("number", "category", None))
        if name == _DEGREE and not (len(wanted) and any(name in graph.attributes for graph in graphs)):
            kind = _DEGREE
        values = _values(graphs, name, kind)
        features.append(_learn(name, kind or _kind_of(values), values, standardize))
    return features, [f"Node features: {', '.join(map(str, features))}.", *notes]


def _usable_attributes(graphs: Sequence[GraphRecord], notes: list[str]) -> list[Any]:
    if all(graph.default_features is not None for graph in graphs):
        return sorted({name for graph in graphs for name in graph.default_features or ()})
    usable = []
    for name in sorted({name for graph in graphs for name in graph.attributes}, key=str):
        columns = [graph.attributes.get(name) for graph in graphs]
        if any(column is None for column in columns):
            notes.append(f"Ignored node attribute {name!r}: not every node has it as text or numbers.")
        elif _are_names(columns):
            notes.append(f"Ignored node attribute {name!r}: it seems to name the nodes.")
        else:
            usable.append(name)
    return usable


def _are_names(columns: list[Any]) -> bool:
    if any(column.dtype.kind != "U" for column in columns):
        return False
    distinct = [set(column[:, 0].tolist()) for column in columns]
    never_repeats = all(len(own) == len(column) for own, column in zip(distinct, columns, strict=True))
    return len(set().union(*distinct)) > MAX_CATEGORIES or (never_repeats and max(map(len, columns)) > 5)


def _values(graphs: Sequence[GraphRecord], name: Any, kind: str | None) -> np.ndarray:
    """The attribute's rows for all nodes."""
    if kind == _DEGREE:
        return np.concatenate([np.bincount(_simple_arcs(g)[1], minlength=g.n_nodes) for g in graphs])[:, None]
    columns: list[np.ndarray] = []
    for graph in (graph for graph in graphs if graph.n_nodes):
        column = graph.attributes.get(name)
        if column is None:
            complete = [str(key) for key, values in graph.attributes.items() if values is not None]
            raise InputError(
                f"A graph lacks the attribute {name!r} on some or all of its nodes. "
                f"Its complete node attributes: {', '.join(complete) or 'none'}."
            )
        if columns and column.shape[1] != columns[0].shape[1]:
            raise InputError(
                f"Node attribute {name!r} has {columns[0].shape[1]} values a node in one graph, and "
                f"{column.shape[1]} in another."
            )
        columns.append(column)
    return np.concatenate(columns)


def _kind_of(values: np.ndarray) -> str:
    if values.dtype.kind in "iu" and values.shape[1] == 1:
        return "category" if len(np.unique(values)) <= _FEW_INTEGERS else "number"
    return "category" if values.dtype.kind == "U" else "number"


def _parts(values: np.ndarray, kind: str, name: Any) -> tuple[np.ndarray, np.ndarray]:
    """The columns of text to be one-hot encoded, and the columns of numbers."""
    nothing = np.empty((len(values), 0))
    if kind == _DEGREE:
        return np.minimum(values, _TOP_DEGREE).astype("U2"), np.log1p(values)
    if kind == "category":
        if values.dtype.kind == "f":  # 6.0 is the category 6
            return np.char.mod("%.15g", values), nothing
        return values.astype(str, copy=False), nothing
    try:
        numbers = values.astype(np.float64)
    except ValueError as error:
        raise InputError(f"Node attribute {name!r} must be numeric: {error}.") from None
    if not np.isfinite(numbers).all():
        raise InputError(
            f"Node attribute {name!r} has NaN or infinite values. Fill them in, or leave it out."
        )
    return nothing, numbers


def _learn(name: Any, kind: str, values: np.ndarray, standardize: bool) -> Feature:
    labels, numbers = _parts(values, kind, name)
    categories = [sorted(np.unique(own).tolist(), key=lambda text: (len(text), text)) for own in labels.T]
    if sum(map(len, categories)) > MAX_CATEGORIES:
        raise InputError(
            f"Node attribute {name!r} has more than {MAX_CATEGORIES:,} categories. Leave it out."
        )
    # Indicator columns stay as they are: scaling would blow up the rare ones.
    scaled = standardize & ~np.isin(numbers, (0, 1)).all(0)
    varies = np.ptp(numbers, axis=0) > 0
    mean, scale = np.where(scaled, numbers.mean(0), 0), np.where(scaled & varies, numbers.std(0), 1)
    return Feature(name, kind, categories, mean, scale)


def _simple_arcs(graph: GraphRecord) -> np.ndarray:
    """Without loops and repeats."""
    sources, targets = graph.arcs
    keys = np.sort((sources * graph.n_nodes + targets)[sources != targets])
    return np.stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], max(graph.n_nodes, 1)))


def pack(
    graphs: Sequence[GraphRecord], features: list[Feature], device: torch.device, edges: bool = True
) -> list[Graphs]:
    """The graphs as the network takes them, on ``device``."""
    sizes = [graph.n_nodes for graph in graphs]
    n_nodes, width = sum(sizes), sum(feature.width for feature in features)
    if n_nodes * width > MAX_CELLS:
        raise InputError(f"{n_nodes:,} nodes × {width:,} features is past the limit of {MAX_CELLS:,} values.")
    blocks = [block for feature in features for block in feature.columns(graphs)] if n_nodes else []
    x = torch.from_numpy(np.concatenate(blocks or [np.empty((0, width))], axis=1, dtype=np.float32)).to(
        device
    )
    if not x.isfinite().all():
        raise InputError("Some node features are too large for single precision. Rescale them.")

    starts = np.cumsum([0, *sizes])
    arcs = [_simple_arcs(graph) + start for graph, start in zip(graphs, starts, strict=False) if edges]
    sources, targets = torch.from_numpy(np.concatenate([np.empty((2, 0), np.int64), *arcs], axis=1)).to(
        device
    )
    incoming, outgoing = (
        Neighbors.from_edges(sources, targets, n_nodes),
        Neighbors.from_edges(targets, sources, n_nodes),
    )
    symmetric = incoming.counts.equal(outgoing.counts) and incoming.hops.equal(outgoing.hops)
    counts = torch.tensor(sizes, device=device)
    is_sparse = fused.has_kernels(x) and x.count_nonzero() < SPARSE_BELOW * x.numel()
    return Graphs(
        SparseRows.from_dense(x) if is_sparse else x,
        incoming,
        None if symmetric else outgoing,
        counts,
        fused.pool(x, pointers(counts)),
    ).split()
