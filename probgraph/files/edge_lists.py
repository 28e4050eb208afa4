"""Edge lists and node lists, as text or in a table."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path

import pandas as pd

from probgraph.errors import InputError
from probgraph.files.cells import open_text, split_lines, to_grid, workbook_rows
from probgraph.files.spellings import as_shown
from probgraph.files.tables import read_frame

_NODE = "(node|vertex|id|name|gene|protein|user)"
_SOURCE = re.compile(rf"(source|src|from|sender){_NODE}?(id)?|{_NODE}(1|a)")
_TARGET = re.compile(rf"(target|dst|dest|destination|to|receiver){_NODE}?(id)?|{_NODE}(2|b)")
_NODE_HEADERS = ("id", "node", "nodeid", "vertex", "nodes", "name", "label")
_TRAILER = re.compile(r"\s(#\s.*|\{('.*)?\})\s*$")  # a comment, or the attributes that networkx writes


@dataclass
class EdgeList:
    pairs: list[tuple[str, str]] = field(default_factory=list)
    directed: bool | None = None
    """What the file itself says, if anything."""
    notes: list[str] = field(default_factory=list)


def read_edge_list(path: Path, *, lone_first_pair_is_data: bool = False) -> EdgeList:
    result = EdgeList()
    grid = _read_grid(path, result)
    if grid.shape[1] < 2:
        raise InputError(f"{path} has one column. An edge list has two node ids on each line.")
    header = _header_columns(grid.iloc[0]) if _header_row(grid.head(200).to_numpy().tolist()) == 0 else None
    if header is None and grid.shape[1] > 4:
        raise InputError(
            f"{path} has {grid.shape[1]} columns, and none named source and target. Name those two; "
            "an adjacency matrix must be saved as an edge list or as MatrixMarket."
        )
    ends = list(header or grid.columns[:2])
    names = {column: f"column {position + 1}" for position, column in enumerate(grid.columns)}
    if header or _has_other_header(path, grid, lone_first_pair_is_data):
        names, grid = grid.iloc[0].to_dict(), grid.iloc[1:]
        result.notes.append(f"Edges run from column {names[ends[0]]!r} to {names[ends[1]]!r}.")
        if (repeats := (grid[ends] == [names[end] for end in ends]).all(axis=1)).any():
            raise InputError(f"{path}, line {repeats.idxmax()} repeats the header. Remove it.")
    if (blank := (grid[ends] == "").any(axis=1)).any():
        raise InputError(
            f"{path}, line {blank.idxmax()} lacks a node id. List isolated nodes in a node list."
        )
    others = [column for column in grid if column not in ends]
    for column in others:
        kinds = set(grid[column].str.lower())
        if kinds == {"directed", "undirected"}:
            raise InputError(f"{path} mixes directed and undirected edges. Make them all one kind.")
        if kinds in ({"directed"}, {"undirected"}):
            result.directed = kinds == {"directed"}
    if others:
        ignored = ", ".join(names[column] or "the unnamed column" for column in others)
        result.notes.append(f"Ignored {ignored}: every listed pair is one edge, whatever its weight.")
    result.pairs = list(zip(grid[ends[0]].tolist(), grid[ends[1]].tolist(), strict=True))
    return result


def read_node_list(path: Path, known: set[str], notes: list[str]) -> list[str]:
    """One id a line, or a table with a column such as ``id`` or ``node`` (else its first).

    An id that reads the same as one of the ``known`` ones, whatever its encoding, is that one.
    """
    grid = _read_grid(path, EdgeList(notes=notes), node_list=True)
    column = id_column(grid.iloc[0])
    ids = grid.iloc[:, 0] if column is None else grid.iloc[1:, column]
    if (ids == "").any():
        raise InputError(f"{path}, line {(ids == '').idxmax()} lacks a node id.")
    spellings = {as_shown(node): node for node in sorted(known)}
    listed = [node if node in known else spellings.get(as_shown(node), node) for node in ids]
    strangers = takewhile(lambda node: node not in known, listed[:20] if column is None else ())
    if (header := id_column(strangers)) is not None:
        raise InputError(
            f"{path}, line {ids.index[header]}: {listed[header]!r} could be a node, or a header under a title. "
            "Start the file with the header id, and remove any title."
        )
    return listed


def id_column(names: Iterable[str]) -> int | None:
    """The position of the column whose name says that it holds node ids."""
    keys = [_key(name) for name in names]
    return next((keys.index(name) for name in _NODE_HEADERS if name in keys), None)


def _read_grid(path: Path, result: EdgeList, node_list: bool = False) -> pd.DataFrame:
    if path.suffix.lower() in (".parquet", ".pq"):
        frame = read_frame(path, None, result.notes).convert_dtypes().astype("string").fillna("")
        return pd.concat([pd.DataFrame([frame.columns], columns=frame.columns, dtype="string"), frame])
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        rows = workbook_rows(path, result.notes)
    else:
        with open_text(path) as file:
            lines = list(_without_comments(path, file, result))
        # Blanks in a node list belong to the names.
        filled = list(islice(filter(str.strip, lines), 200))
        one_column = node_list and 2 * sum(bool(re.search("[,;\t]", line)) for line in filled) <= len(filled)
        rows = list(split_lines(path, lines, "\t" if one_column else None))
    start = _header_row([cells for _, cells in rows[:200]]) or 0
    if start:
        result.notes.append(f"Skipped what stands above the header on line {rows[start][0]}.")
    if not rows and not node_list:
        raise InputError(f"{path} lists no edges.")
    return to_grid(path, rows[start:], result.notes)


def _without_comments(path: Path, lines: Iterable[str], result: EdgeList) -> Iterator[str]:
    """Comments become empty lines, which keeps the line numbers."""
    for number, line in enumerate(lines, 1):
        text = line.lstrip()
        if not text.startswith(("#", "%")):
            yield _TRAILER.sub("\n", line) if "#" in line or "{" in line else line
            continue
        words = pd.Series(re.split(r"[\s,;]+", text.strip()))
        could_be_edge = len(words) == 2 or (len(words) == 3 and re.fullmatch(r"[\d.]+", words[2]))
        if re.match(r"#\w", text) and could_be_edge and not _header_columns(words):
            raise InputError(
                f"{path}, line {number}: {text.strip()!r} could be a comment or an edge. "
                "Put a blank after the # of a comment, or quotation marks round an id."
            )
        if kind := re.match(r"#\s*(un)?directed graph", text, re.IGNORECASE):
            result.directed = not kind[1]
        yield "\n"


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _header_columns(row: pd.Series) -> tuple[int, int] | None:
    source, target = (
        next((column for column, name in row.items() if pattern.fullmatch(_key(name))), None)
        for pattern in (_SOURCE, _TARGET)
    )
    return None if source is None or target is None else (source, target)


def _header_row(rows: list[list[str]]) -> int | None:
    """Where a header with known names stands. "node1, node2" is none in a file whose ids look like that."""
    for at, cells in enumerate(rows[:20]):
        if ends := _header_columns(pd.Series(cells)):
            shapes = {re.sub(r"\d+", "0", cells[end]) for end in ends}
            ids = (cell for other in rows if other != cells for cell in other)
            if not any(re.sub(r"\d+", "0", cell) in shapes for cell in ids):
                return at
    return None


def _has_other_header(path: Path, grid: pd.DataFrame, lone_first_pair_is_data: bool) -> bool:
    first, body = grid.iloc[0], grid.iloc[1:]
    if body.empty or body.iloc[:, :2].isin(first.iloc[:2].tolist()).any(axis=None):
        return False
    names = [_key(name) for name in first.iloc[:2]]
    if len({"source", "target"}.intersection(names)) == 1:
        raise InputError(f"{path} names only one of the columns source and target: {', '.join(first)}.")
    numeric = grid.head(200).apply(lambda column: pd.to_numeric(column, errors="coerce").notna())
    if numeric.iloc[0].any():
        return False
    if numeric.iloc[1:].all().any():
        return True
    # Ids such as n1 and n20 have one shape, which no header shares.
    shapes = grid.iloc[:200, :2].replace(r"\d+", "0", regex=True)
    if lone_first_pair_is_data or shapes.iloc[1:].isin(shapes.iloc[0].tolist()).any(axis=None):
        return False
    raise InputError(
        f"{path}: the first line ({first.iloc[0]!r}, {first.iloc[1]!r}) could be a header or an edge. "
        "Start the file with a header that names the columns source and target."
    )
