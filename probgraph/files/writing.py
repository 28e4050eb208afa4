"""Writing results so that a crash leaves the earlier file whole, and users' text stays text."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix; it replaces ``path`` once the block has succeeded."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial{target.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: str | os.PathLike[str], content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False, default=_plain) + "\n")


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def inert(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Numbers such as -1 stay."""
    if not (isinstance(value, str) and value.startswith(_FORMULA_STARTS)):
        return value
    return value if np.isfinite(pd.to_numeric(value, errors="coerce")) else f"'{value}"


def write_csv(path: str | os.PathLike[str], table: pd.DataFrame) -> None:
    """Write the columns of ``table``, without its index."""
    safe = table.apply(lambda column: column if pd.api.types.is_numeric_dtype(column) else column.map(inert))
    with atomic_path(path) as temporary:
        safe.to_csv(temporary, index=False, header=[inert(str(name)) for name in table.columns])
