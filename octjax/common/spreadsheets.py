"""CSV files of results, in which users' text stays text when a spreadsheet opens them."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

_SIGNS = "=+@\uff1d\uff0b\uff20\uff0d-"  # East Asian spreadsheets take the full-width signs too.
_FORMULA_STARTS = (*_SIGNS, "\t", "\r", "\n", "'")
INERT_MARK = rf"^'([{_SIGNS}]|'.)"
"""Matches the apostrophe that `inert` adds, and then, as a group, the start of the text."""
_TEXT = (
    *("cohort", "task", "encoder", "versus", "baseline", "unit", "note", "model", "site", "trained_at"),
    *("class", "column", "group"),
)


def inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def as_csv(table: pd.DataFrame) -> bytes:
    text = table.select_dtypes(exclude=["number", "bool"]).columns
    table = table.assign(**{name: table[name].map(inert) for name in text}).rename(columns=inert)
    return table.to_csv(index=False, lineterminator="\r\n").encode()


def read_csv(path: Path) -> pd.DataFrame:
    """One of a run's tables, with its names as they were given, even `007` or `NA`."""
    table = pd.read_csv(path, dtype=dict.fromkeys(_TEXT, "str"), keep_default_na=False, na_values=[""])
    texts = {name: table[name].fillna("").str.removeprefix("'") for name in _TEXT if name in table}
    return table.assign(**texts)


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)
