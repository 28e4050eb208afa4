"""Tables of numbers, with their ids and labels."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from probgraph.errors import InputError
from probgraph.files.cells import existing_file, open_text, split_lines, to_grid, workbook_rows
from probgraph.files.limits import check_table_size
from probgraph.files.spellings import as_shown, lookalike_notes

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "?")
_DECORATED_NUMBER = r"[-+−(]?[$€£]?\s?[-−]?\d[\d.,'’\s  ]*([eE][-+]?\d+)?\s?[%$€£)-]?"
_GROUPED_NUMBER = r"[-+−]?[1-9]\d{0,2}([.,'’\s])\d{3}((\1\d{3})+|(\1\d{3})*(?!\1)[.,]\d+|(?<=['’\s]\d{3}))"
# 1,234 could be a thousand and more; these cannot.
_SURE_DECIMAL_COMMA = r"[-+−]?(0,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+)([eE][-+]?\d+)?"


@dataclass(frozen=True)
class Table:
    features: pd.DataFrame
    """Floats, with NaN for a missing value."""
    ids: list[str]
    labels: list[str] | None
    notes: list[str]
    """How the file was read, and what was left out."""


def read_table(
    path: str | Path,
    label: str | None = None,
    id: str | None = None,
    ignore: Iterable[str] = (),
    columns: Sequence[str] | None = None,
    sep: str | None = None,
    decimal: str | None = None,
) -> Table:
    """Read CSV, TSV, Parquet, xlsx or npy. ``columns`` asks for exactly those features, in that order."""
    path = existing_file(path)
    if decimal not in (None, ".", ","):
        raise InputError(f"The decimal mark must be '.' or ','; got {decimal!r}.")
    notes: list[str] = []
    frame = read_frame(path, sep, notes, expected=[label, id, *(columns or ())])
    label, id = (name and find_column(path, frame, name) for name in (label, id))
    ignored = [find_column(path, frame, name) for name in ignore]
    if id is None and "id" not in map(_key, columns or ()):
        id = next((name for name in frame if _key(name) in ("id", "") and name != label), None)
        if id is not None:
            notes.append(f"Took the rows' ids from {f'column {id!r}' if id else 'the unnamed first column'}.")
    if columns is None:
        wanted = {name: name for name in frame if name not in (label, id, *ignored)}
    else:
        wanted = {name: find_column(path, frame, name) for name in columns}
        ignored = [name for name in frame if name not in (label, id, *wanted.values())]
    if decimal is None and _has_decimal_commas(frame[list(wanted.values())]):
        decimal = ","
        notes.append("Read commas as decimal marks.")
    parsed = {
        name: _numbers(path, frame[found], decimal, columns is not None) for name, found in wanted.items()
    }
    features = pd.DataFrame({name: values for name, values in parsed.items() if values is not None})
    if features.empty:
        raise InputError(f"{path} has no numeric column to use. Its columns: {_listed(frame)}.")
    if text := [name for name, values in parsed.items() if values is None]:
        notes.append(f"Ignored text or empty columns: {_listed(text)}.")
    if ignored:
        notes.append(f"Ignored columns: {_listed(ignored)}.")
    if missing := int(features.isna().sum().sum()):
        notes.append(f"Missing cells: {missing:,}.")
    _check_no_totals(path, frame, features)
    size = f"{len(features):,} rows, {features.shape[1]} numeric columns"
    summary = f"Read {path.name}: {size} ({_listed(features)})."
    ids = [str(row) for row in range(1, len(frame) + 1)] if id is None else _texts(frame[id])
    labels = None if label is None else _texts(frame[label])
    return Table(features, ids, labels, [summary, *notes, *lookalike_notes(labels or (), "labels")])


def read_frame(
    path: Path, sep: str | None, notes: list[str], expected: Iterable[str | None] = ()
) -> pd.DataFrame:
    """Named columns, indexed by row number. Cells of text files and workbooks stay text."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods"):
        raise InputError(f"{suffix} workbooks are not read. Save {path.name} as xlsx or CSV.")
    if suffix in (".npy", ".parquet", ".pq"):
        frame = _read_npy(path) if suffix == ".npy" else _read_parquet(path)
        frame.index = pd.RangeIndex(1, len(frame) + 1)
    elif suffix in (".xlsx", ".xlsm"):
        frame = _name_columns(to_grid(path, workbook_rows(path, notes), notes), expected, notes)
    else:
        with open_text(path) as file:
            frame = _name_columns(to_grid(path, split_lines(path, file, sep), notes), expected, notes)
    if repeated := [name for name, count in Counter(frame.columns).items() if count > 1]:
        raise InputError(f"{path} has several columns named {repeated[0]!r}. Give each its own name.")
    if frame.empty:
        raise InputError(f"{path} has no rows of data.")
    return frame


def find_column(path: Path, frame: pd.DataFrame, name: str) -> str:
    """The column with this name or, failing that, the only one that differs in case and blanks alone."""
    matches = [name] if name in frame else [column for column in frame if _key(column) == _key(name)]
    if len(matches) != 1:
        raise InputError(f"{path} has no column {name!r}. Its columns: {_listed(frame)}.")
    return matches[0]


def _key(name: str) -> str:
    return as_shown(name.replace("_", " ")).casefold()


def _listed(names: Iterable[str]) -> str:
    names, most = list(names), 14
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _texts(column: pd.Series) -> list[str]:
    return column.astype("string").fillna("").tolist()


def _check_no_totals(path: Path, frame: pd.DataFrame, features: pd.DataFrame) -> None:
    last, sums = features.iloc[-1].dropna(), features.iloc[:-1].sum()
    named = str(frame.iloc[-1, 0]).casefold().rstrip(":") in ("total", "totals", "grand total", "sum")
    adds_up = len(features) > 3 and (last != 0).sum() > 1 and np.allclose(last, sums[last.index], 1e-9, 0)
    if named or adds_up:
        raise InputError(f"{path}, row {frame.index[-1]} is a row of totals. Remove it.")


def _read_npy(path: Path) -> pd.DataFrame:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError:
        raise InputError(f"{path} is damaged, or not an npy file of numbers.") from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}; a table is rows × columns of numbers."
        )
    check_table_size(path, len(array), array.size)
    return pd.DataFrame(array).rename(columns=lambda position: f"column{position + 1}")


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        check_table_size(path, metadata.num_rows, metadata.num_rows * metadata.num_columns)
        frame = pd.read_parquet(path)
    except pyarrow.ArrowException:
        raise InputError(f"{path} is damaged, or not a Parquet file.") from None
    if not isinstance(frame.index, pd.RangeIndex) or frame.index.name:
        frame = frame.reset_index(names=[name or "" for name in frame.index.names], allow_duplicates=True)
    return frame.rename(columns=str)


def _name_columns(grid: pd.DataFrame, expected: Iterable[str | None], notes: list[str]) -> pd.DataFrame:
    first = grid.iloc[0]
    positional = [f"column{position + 1}" for position in range(grid.shape[1])]
    if {_key(name) for name in expected if name} & set(map(_key, first)) or _is_header(grid):
        names = [name or (positional[at] if at else "") for at, name in enumerate(first)]
        return grid.iloc[1:].set_axis(names, axis=1)
    notes.append("Found no header: the first row is data, and the columns are column1, column2, ...")
    return grid.set_axis(positional, axis=1)


def _is_header(grid: pd.DataFrame) -> bool:
    first, body = grid.iloc[0], grid.iloc[1:200]
    is_number = first.str.fullmatch(_DECORATED_NUMBER) | _parse(first).notna()
    if not is_number.any():
        return True
    words = first.index[~is_number & ~_is_missing(first)]
    if any(body[column].str.fullmatch(_DECORATED_NUMBER).mean() > 0.5 for column in words if len(body)):
        return True
    # Numbers can be names too: pandas writes 0, 1, 2, and spectra and years come in order.
    numbers = _parse(first[is_number]).to_numpy()
    if first[is_number].tolist() == [str(count) for count in range(max(len(numbers), 2))]:
        return not body.iloc[:, -1].str.fullmatch(r"\d+").all() or len(numbers) > 3
    steps = np.diff(numbers)
    in_order = len(steps) > 1 and ((steps > 0).all() or (steps < 0).all())
    return bool(
        in_order and len(words) and not any((body[column] == first[column]).any() for column in words)
    )


def _is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(_MISSING)


def _parse(cells: pd.Series) -> pd.Series:
    """NaN where a cell is no number. pandas' own parser can be off in the last bit, so it only checks."""
    cells = cells.str.replace("−", "-")
    return cells.where(pd.to_numeric(cells, errors="coerce").notna(), "nan").astype(object).astype(float)


def _has_decimal_commas(frame: pd.DataFrame) -> bool:
    columns = [frame[name].head(1000) for name in frame if isinstance(frame[name].dtype, pd.StringDtype)]
    return any(column.str.fullmatch(_SURE_DECIMAL_COMMA).any() for column in columns) and not any(
        column.str.fullmatch(r"[-+−]?\d*\.\d+").any() for column in columns
    )


def _advice(cell: str, decimal: str | None) -> str:
    if re.fullmatch(_GROUPED_NUMBER, cell) or (decimal == "," and re.fullmatch(r"-?\d{1,3}\.\d{3}", cell)):
        return "Save the numbers without thousands separators."
    if re.fullmatch(_SURE_DECIMAL_COMMA, cell) or (decimal == "," and re.fullmatch(r"-?\d*\.\d+", cell)):
        return "Use one decimal mark throughout the file, and no thousands separators."
    if re.fullmatch(r"[-+−]?\d+,\d{3}", cell):
        return "If commas are decimal marks, pass --decimal ','. If they separate thousands, remove them."
    return "Correct it, or empty the cell."


def _numbers(path: Path, column: pd.Series, decimal: str | None, required: bool) -> np.ndarray | None:
    """The column as floats, or None if it is text or empty and may be left out."""
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(dtype=float, na_value=np.nan)
    else:
        cells = column.astype("string").fillna("").str.strip()
        missing = _is_missing(cells)
        parsed = _parse(cells.str.replace(".", "_").str.replace(",", ".") if decimal == "," else cells)
        stray = parsed.isna() & ~missing
        if stray.any():
            numeric = (parsed.notna() | cells.str.fullmatch(_DECORATED_NUMBER)).sum()
            if not required and 2 * numeric < (~missing).sum():
                return None
            cell = cells[stray].iloc[0]
            raise InputError(
                f"{path}, row {stray.idxmax()}, column {column.name!r}: {cell!r} is not a plain number. "
                f"{_advice(cell, decimal)}{'' if required else ' --ignore leaves the column out.'}"
            )
        values = parsed.to_numpy()
    if np.isinf(values).any():
        row = column.index[np.isinf(values).argmax()]
        raise InputError(
            f"{path}, row {row}, column {column.name!r} is infinite. Correct it, or empty the cell."
        )
    return None if np.isnan(values).all() and not required else values
