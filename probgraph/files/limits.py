"""How large an input file may be. Each check runs before the file's contents are held in memory."""

import zipfile
from collections import Counter
from functools import partial
from pathlib import Path

from probgraph.errors import InputError

MAX_BYTES = 4 * 2**30
MAX_ROWS = 100_000_000
MAX_CELLS = 500_000_000
MAX_NODES = 10_000_000
MAX_GRAPHS = 10_000_000


def check_file_size(path: Path) -> None:
    _check_bytes(f"{path} holds", path.stat().st_size)


def check_unpacked_size(archive: zipfile.ZipFile) -> None:
    _check_bytes(f"{archive.filename} unpacks to", sum(member.file_size for member in archive.infolist()))


def check_text_size(path: Path) -> None:
    """Count lines and separators, unless the file has too few bytes to pass a limit."""
    check_file_size(path)
    if path.stat().st_size <= MAX_ROWS:
        return
    marks: Counter[bytes] = Counter()
    with path.open("rb") as file:
        for block in iter(partial(file.read, 2**24), b""):
            marks.update(
                {mark: block.count(mark) for mark in (b"\n", b",", b";", b"\t", b"|") if mark in block}
            )
    rows = marks.pop(b"\n", 0)
    check_table_size(path, rows, rows + max(marks.values(), default=0))


def check_table_size(path: Path, rows: int, cells: int) -> None:
    if rows > MAX_ROWS or cells > MAX_CELLS:
        raise InputError(
            f"{path} has {rows:,} rows and {cells:,} cells; the limit is {MAX_ROWS:,} rows and {MAX_CELLS:,} "
            "cells. From Python, GTM fits memory-mapped and Dask arrays, and OSBM fits SciPy matrices."
        )


def check_graph_size(path: Path, n_nodes: int, n_edges: int = 0) -> None:
    if n_nodes > MAX_NODES or n_edges > MAX_ROWS:
        raise InputError(f"{path} is past the limit of {MAX_NODES:,} nodes and {MAX_ROWS:,} edges.")


def _check_bytes(subject: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{subject} {size / 2**30:.1f} GiB; the limit is {MAX_BYTES >> 30} GiB.")
