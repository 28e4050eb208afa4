"""A delimited text file or a workbook as a grid of text, indexed by the line numbers that the user sees."""

import csv
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from probgraph.errors import InputError
from probgraph.files.limits import check_table_size, check_text_size, check_unpacked_size

Row = tuple[int, list[str]]

_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLE_ROWS = 200


def existing_file(path: str | Path) -> Path:
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file.")
    return path


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    check_text_size(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from None


def split_lines(path: Path, lines: Iterable[str], sep: str | None) -> Iterator[Row]:
    """The rows that hold anything. Without ``sep``, take the separator that gives the most even rows."""
    lines = iter(lines)
    sample = list(islice(lines, _SAMPLE_ROWS))
    if sample and (hint := re.fullmatch(r"sep=(.)\n", sample[0])):  # Excel's own notation
        sep, sample[0] = sep or hint[1], ""
    sep = {"tab": "\t", r"\t": "\t"}.get(sep or "", sep) or max(
        _SEPARATORS, key=lambda s: _evenness(sample, s)
    )
    if len(sep) != 1:
        raise InputError(f"The separator must be one character, or 'tab'; got {sep!r}.")
    reader = _reader(chain(sample, lines), sep)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. Is a quotation mark left open?") from None


def _reader(lines: Iterable[str], sep: str) -> "csv._reader":  # type: ignore[name-defined]
    if sep == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=sep, skipinitialspace=True)


def _evenness(sample: list[str], sep: str) -> float:
    try:
        widths = [len(cells) for cells in _reader(sample, sep) if any(cell.strip() for cell in cells)]
    except csv.Error:
        return 0
    most = max(Counter(width for width in widths if width > 1).values(), default=0)
    share = most / max(len(widths), 1)
    # Blanks also stand inside names and titles, so they must split most rows, and far more than a mark.
    return share if sep != " " else share * 0.6 * (share > 0.5)


def workbook_rows(path: Path, notes: list[str]) -> list[Row]:
    """The first visible sheet with a table on it, which skips a cover; failing that, the longest."""
    from openpyxl import load_workbook

    chosen: list[Row] = []
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(archive)
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
                rows = _sheet_rows(path, sheet)
                is_table = sum(sum(map(bool, cells)) > 1 for _, cells in rows) > 1
                if is_table or len(rows) > len(chosen):
                    chosen, title = rows, sheet.title
                if is_table:
                    break
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError):  # the last is XML's ParseError
        raise InputError(f"{path} is damaged, or not an xlsx workbook.") from None
    if chosen and len(book.worksheets) > 1:
        notes.append(f"Read sheet {title!r} only, of {len(book.worksheets)}.")
    return chosen


def _sheet_rows(path: Path, sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some writers state a wrong size
    rows, width = [], 0
    for line, values in enumerate(sheet.values, 1):
        cells = ["" if cell is None else str(cell).strip() for cell in values]
        if any(cells):
            rows.append((line, cells))
            width = max(width, len(cells))
            check_table_size(path, len(rows), len(rows) * width)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def to_grid(path: Path, rows: Iterable[Row], notes: list[str]) -> pd.DataFrame:
    """Skip a title, check that the rows are equally long, and drop columns with nothing in them."""
    rows = iter(rows)
    sample = list(islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} holds no rows.")
    width = Counter(len(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
    filled = max(sum(map(bool, cells)) for _, cells in sample)
    while len(sample) > 1 and _is_title(sample[0][1], width, filled):
        line, cells = sample.pop(0)
        notes.append(f"Skipped line {line} as a title: {' '.join(filter(None, cells))[:60]!r}.")
    parts = []
    rows = chain(sample, rows)
    while part := list(islice(rows, 20_000)):
        for line, cells in part:
            if len(cells) < width or any(cells[width:]):
                raise InputError(
                    f"{path}, line {line} has {len(cells)} cells where most rows have {width}. Remove titles "
                    "and footnotes, and quote any value that holds the separator."
                )
        parts.append(
            pd.DataFrame([c[:width] for _, c in part], index=[line for line, _ in part], dtype="string")
        )
    grid = pd.concat(parts)
    return grid.loc[:, (grid != "").any()]


def _is_title(cells: list[str], width: int, filled: int) -> bool:
    texts = [cell for cell in cells if cell]
    if filled < 2 or pd.notna(pd.to_numeric(texts[0], errors="coerce")):
        return False
    if len(texts) == 1:
        return filled > 2 or bool(cells[0])  # ",name" is the header of an index and one column
    return len(texts) <= filled // 2 and (len(cells) != width or len(texts) == 2 < filled - 2)
