"""Collections of labelled graphs: TU folders, zips and names, and folders of graph files."""

import os
import re
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from probgraph.errors import InputError
from probgraph.files.cells import existing_file
from probgraph.files.graphs import read_graph
from probgraph.files.limits import MAX_GRAPHS, check_text_size, check_unpacked_size
from probgraph.files.records import GraphRecord, as_records
from probgraph.files.spellings import as_shown, lookalike_notes
from probgraph.files.tables import find_column, read_frame

_TU_MARK = "_graph_indicator.txt"
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
_FILE_COLUMNS = ("file", "filename", "graph", "name", "id")
_LABEL_COLUMNS = ("label", "class", "y")


@dataclass(frozen=True)
class Collection:
    name: str
    graphs: list[GraphRecord]
    """`GraphClassifier` takes these as it takes networkx graphs and PyG Data."""
    labels: list[Any] | None
    ids: list[str]
    """File names, or a TU collection's own numbers, which start at 1."""
    notes: list[str]


def read_collection(
    source: str | os.PathLike[str], labels: str | os.PathLike[str] | None = None, directed: bool | None = None
) -> Collection:
    """Read a TU folder or zip, a folder or zip of graph files, or one graph file; or download a TU name.

    A TU collection's node attributes are ``label`` (categories) and ``attributes`` (numbers). Graph files
    are listed with their classes in the table ``labels``, by default the folder's own ``labels.csv``.
    """
    path, table = Path(source), None if labels is None else existing_file(Path(labels))
    if not path.exists() and re.fullmatch(r"[A-Za-z][\w-]*", os.fspath(source)):
        path = _download(path.name)
    if path.is_dir():
        return _read_folder(path, path, table, directed)
    if existing_file(path).suffix.lower() != ".zip":
        return _read_files(path, [path], None, directed, [])
    with TemporaryDirectory() as unpacked:
        try:
            with zipfile.ZipFile(path) as archive:
                check_unpacked_size(archive)
                archive.extractall(unpacked)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"{path} cannot be unpacked: {error}.") from None
        return _read_folder(Path(unpacked), path, table, directed)


def _download(name: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "probgraph"
    if not (cache / name).is_dir():
        from torch_geometric.datasets import TUDataset

        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as partial:
            try:
                TUDataset(partial, name)
            except Exception as error:  # PyG passes on whatever its HTTP library raises
                raise InputError(
                    f"{name} is no file or folder here, and PyG could not download a TU data set of that name "
                    f"({type(error).__name__}). Check the name, or give the path of its zip."
                ) from error
            (Path(partial) / name / "raw").replace(cache / name)
    return cache / name


def _visible(files: Iterable[Path]) -> list[Path]:
    return sorted(file for file in files if not file.name.startswith((".", "__MACOSX")))


def _read_folder(folder: Path, source: Path, table: Path | None, directed: bool | None) -> Collection:
    marks = [mark for depth in ("", "*/", "*/*/") for mark in _visible(folder.glob(f"{depth}*{_TU_MARK}"))]
    if len(marks) > 1:
        raise InputError(f"{source} holds several TU collections, such as {marks[1].name}. Give one.")
    if marks:
        if table is not None:
            raise InputError(f"{source} is a TU collection, which has its own labels. Leave --labels out.")
        return _read_tu(marks[0].parent, marks[0].name.removesuffix(_TU_MARK), bool(directed))
    entries = _visible(folder.iterdir())
    if len(entries) == 1 and entries[0].is_dir():
        return _read_folder(entries[0], source, table, directed)
    own = [
        file for file in entries if file.stem.lower() == "labels" and file.suffix.lower() in _TABLE_SUFFIXES
    ]
    table = table or next(iter(own), None)
    files = [
        file
        for file in entries
        if file.is_file() and file not in own and not (table and file.samefile(table))
    ]
    if table is None:
        return _read_files(
            source, [f for f in files if not f.stem.lower().startswith("readme")], None, directed, []
        )
    notes: list[str] = []
    listed, classes = _read_labels(table, folder, files, notes)
    if unlisted := sorted(set(files) - set(listed)):
        notes.append(
            f"Ignored files that {table.name} does not list: {len(unlisted):,}, such as {unlisted[0].name}."
        )
    return _read_files(source, listed, classes, directed, notes)


def _read_labels(
    table: Path, folder: Path, files: list[Path], notes: list[str]
) -> tuple[list[Path], list[str]]:
    names = [name for file in files for name in (file.name, file.stem)]
    frame = (
        read_frame(table, None, notes, expected=_FILE_COLUMNS + _LABEL_COLUMNS).astype("string").fillna("")
    )
    if frame.columns[0] in (*names, "column1"):
        raise InputError(f"{table.name} needs a header row, such as: file,label")
    headers = [str(column).strip().casefold() for column in frame]
    file_column, label_column = (
        find_column(table, frame, next((name for name in known if name in headers), fallback))
        for known, fallback in (
            (_FILE_COLUMNS, frame.columns[0] if len(headers) == 2 else "file"),
            (_LABEL_COLUMNS, frame.columns[1] if len(headers) == 2 else "label"),
        )
    )
    notes.append(
        f"Took file names from column {file_column!r} of {table.name}, and classes from {label_column!r}."
    )
    by_name: dict[str, list[Path]] = {}
    for file in files:
        for name in {file.stem, file.name}:  # macOS encodes the accents of file names its own way
            by_name.setdefault(as_shown(name), []).append(file)
    listed: dict[Path, str] = {}
    for row, name, label in frame[[file_column, label_column]].itertuples():
        inside = (folder / name).resolve().parent.is_relative_to(folder.resolve()) or name in names
        matches = [folder / name] if inside and (folder / name).is_file() else by_name.get(as_shown(name), [])
        if len(matches) != 1:
            raise InputError(
                f"{table.name}, row {row}: {len(matches) or 'no'} files in the folder match {name!r}."
            )
        if matches[0] in listed or not label:
            raise InputError(
                f"{table.name}, row {row}: {name!r} {'is listed twice' if label else 'has no label'}."
            )
        listed[matches[0]] = label
    notes += lookalike_notes(listed.values(), "labels")
    return list(listed), list(listed.values())


def _read_files(
    source: Path, files: list[Path], labels: list[str] | None, directed: bool | None, notes: list[str]
) -> Collection:
    if not files:
        raise InputError(f"{source} holds neither a TU collection (NAME{_TU_MARK}) nor graph files.")
    graphs, remarks = [], []
    for file in files:
        graph = read_graph(file, directed)
        graphs.append(replace(as_records([graph])[0], name=file.name))
        remarks += [f"{file.name}: {note}" for note in graph.graph["notes"][1:]]
    if len(remarks) > 3:
        remarks[3:] = [f"... and {len(remarks) - 3:,} more notes on single files."]
    name = source.resolve().stem
    notes = [_summary(source.name or name, graphs, labels), *notes, *remarks]
    return Collection(name, graphs, labels, [file.name for file in files], notes)


def _summary(name: str, graphs: list[GraphRecord], labels: list[Any] | None) -> str:
    nodes, arcs = sum(graph.n_nodes for graph in graphs), sum(graph.arcs.shape[1] for graph in graphs)
    classes = "" if labels is None else f", {len(set(labels)):,} classes"
    count = f"{len(graphs):,} graphs" if len(graphs) > 1 else "1 graph"
    links = (
        f"{arcs:,} arcs, directed" if any(graph.is_directed for graph in graphs) else f"{arcs // 2:,} edges"
    )
    return f"Read {name}: {count}, {nodes:,} nodes, {links}{classes}."


def _read_tu(folder: Path, name: str, directed: bool) -> Collection:
    def numbers(part: str, dtype: type, rows: int | None = None, width: int | None = None) -> Any:
        return _read_numbers(folder / f"{name}_{part}.txt", dtype, rows, width)

    owners = numbers("graph_indicator", np.int64, width=1)[:, 0] - 1
    labels, arcs = numbers("graph_labels", np.int64, width=1), numbers("A", np.int64, width=2)
    if arcs is None:
        raise InputError(f"The TU collection {name} lacks its edges, {name}_A.txt.")
    n_nodes, n_graphs = len(owners), int(owners.max(initial=-1)) + 1 if labels is None else len(labels)
    if not 0 < n_graphs <= MAX_GRAPHS:
        raise InputError(f"The TU collection {name} has {n_graphs:,} graphs; it needs 1 to {MAX_GRAPHS:,}.")
    if ((owners < 0) | (owners >= n_graphs)).any():
        raise InputError(
            f"{name}{_TU_MARK} must number the graphs from 1 to {n_graphs:,}, one for each label."
        )
    arcs = arcs - 1
    if ((arcs < 0) | (arcs >= n_nodes)).any():
        raise InputError(f"{name}_A.txt must number the nodes from 1 to {n_nodes:,}.")
    if (crossing := owners[arcs[:, 0]] != owners[arcs[:, 1]]).any():
        raise InputError(f"{name}_A.txt, row {crossing.argmax() + 1}: the edge joins two different graphs.")

    notes: list[str] = []
    arcs = _simplified(arcs, n_nodes, directed, notes)
    order, sizes = owners.argsort(kind="stable"), np.bincount(owners, minlength=n_graphs)
    local = order.argsort() - (sizes.cumsum() - sizes)[owners]
    arc_owners = owners[arcs[:, 0]]
    arc_ends = np.bincount(arc_owners, minlength=n_graphs).cumsum()[:-1]
    own_arcs = np.split(local[arcs[arc_owners.argsort(kind="stable")]], arc_ends)

    columns = {}
    if (kinds := numbers("node_labels", np.int64, rows=n_nodes)) is not None:
        columns["label"] = kinds.astype(f"U{len(str(np.abs(kinds).max(initial=0))) + 1}")
    if (measures := numbers("node_attributes", np.float64, rows=n_nodes)) is not None:
        columns["attributes"] = measures
    pieces = {key: np.split(values[order], sizes.cumsum()[:-1]) for key, values in columns.items()}
    node_numbers = np.split(order + 1, sizes.cumsum()[:-1])
    graphs = [
        GraphRecord(
            int(sizes[g]),
            own_arcs[g].T,
            {key: parts[g] for key, parts in pieces.items()},
            tuple(pieces),
            names=node_numbers[g].tolist(),
            name=str(g + 1),
        )
        for g in range(n_graphs)
    ]
    unused = ("edge_labels", "edge_attributes", "graph_attributes")
    if ignored := [part.replace("_", " ") for part in unused if (folder / f"{name}_{part}.txt").exists()]:
        notes.append(f"Ignored {' and '.join(ignored)}.")
    classes = None if labels is None else labels[:, 0].tolist()
    ids = [str(g + 1) for g in range(n_graphs)]
    return Collection(name, graphs, classes, ids, [_summary(name, graphs, classes), *notes])


def _simplified(arcs: np.ndarray, n_nodes: int, directed: bool, notes: list[str]) -> np.ndarray:
    loops = arcs[:, 0] == arcs[:, 1]
    keys = distinct = np.unique(arcs[~loops] @ [n_nodes, 1])
    if not directed:
        keys = np.union1d(keys, keys % n_nodes * n_nodes + keys // n_nodes)
    counts = {
        "Dropped loops": loops.sum(),
        "Dropped repeated arcs": (~loops).sum() - len(distinct),
        "Added missing reverse arcs (--directed keeps them out)": len(keys) - len(distinct),
    }
    notes += [f"{what}: {count:,}." for what, count in counts.items() if count]
    return np.stack(np.divmod(keys, max(n_nodes, 1)), axis=1)


def _read_numbers(path: Path, dtype: type, rows: int | None, width: int | None) -> np.ndarray | None:
    if not path.exists():
        return None
    check_text_size(path)
    try:
        values = pd.read_csv(path, header=None, dtype=dtype, skipinitialspace=True).to_numpy()
    except pd.errors.EmptyDataError:
        values = np.empty((0, width or 1), dtype)
    except (ValueError, OverflowError) as error:
        kind = "whole numbers" if dtype is np.int64 else "numbers"
        raise InputError(
            f"{path.name} must hold rows of {kind}, split by commas: {str(error).strip()}"
        ) from None
    if rows not in (None, len(values)):
        raise InputError(f"{path.name} has {len(values):,} rows, and the collection has {rows:,} nodes.")
    if width not in (None, values.shape[1]):
        raise InputError(
            f"{path.name} must have {width} number(s) a row, split by commas; it has {values.shape[1]}."
        )
    if not (finite := np.isfinite(values).all(1)).all():
        raise InputError(f"{path.name}, row {finite.argmin() + 1} has a missing or infinite value.")
    return values
