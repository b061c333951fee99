"""Parses numbers with a decimal point or a decimal comma, where the other mark may separate thousands."""

from functools import cached_property

import pandas as pd

from octjax.common.text import half_width
from octjax.errors import InputError
from octjax.ingest.tables.cells import Table

PLACEHOLDERS = ("-", "--", "–", "—", ".", "?", "none", "unknown", "missing")
"""These count as blank among numbers, dates and eyes. In a column of words they may be real values."""

_OTHER_MARK = {".": ",", ",": "."}


def without_placeholders(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.str.lower().isin(PLACEHOLDERS))


class Numbers:
    """Reads the numeric columns of one table. A column has one decimal mark, never one for each row."""

    def __init__(self, table: Table, declared_mark: str | None) -> None:
        self._cells, self._typed = table.cells, table.typed
        self._declared_mark = declared_mark

    def parse(self, cells: pd.Series) -> pd.Series:
        """Returns floats, with NaN where a cell is no number."""
        point, comma = _read(cells, "."), _read(cells, ",")
        if cells.name in self._typed:
            return point
        if point.count() != comma.count():
            return max(point, comma, key=pd.Series.count)
        ambiguous = cells[point.notna() & comma.notna() & (point != comma)]
        if ambiguous.empty:
            return point
        if self._declared_mark:
            return point if self._declared_mark == "." else comma
        # 1.234 is a fraction unless the table has decimal commas; 1,234 must be decided by another column.
        has_comma = ambiguous.str.contains(",").any()
        if self._marks_elsewhere == {"."} or not (self._marks_elsewhere or has_comma):
            return point
        if self._marks_elsewhere == {","} and has_comma:
            return comma
        origin = ambiguous.index[0]
        raise InputError(
            f'{origin}, column "{cells.name}": {ambiguous.iloc[0]} could be {point[origin]:g} or '
            f"{comma[origin]:g}, and no other row decides it. Pass --decimal '.' or --decimal ','."
        )

    @cached_property
    def _marks_elsewhere(self) -> set[str]:
        """The decimal marks of those columns that can be read in only one way."""
        marks = set()
        for _, column in self._cells.items():
            values = without_placeholders(column.drop_duplicates()).dropna()
            fits = [mark for mark in _OTHER_MARK if _read(values, mark).notna().all()]
            if len(fits) == 1:
                marks.add(fits[0])
        return marks


def _read(cells: pd.Series, mark: str) -> pd.Series:
    groups = f"[{_OTHER_MARK[mark]} '’\u00a0\u202f]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{3}})+)"
    number = rf"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]{{1,2}})?"
    text = half_width(cells).str.replace("−", "-")
    text = text.where(text.str.fullmatch(number))
    return text.str.replace(groups, "", regex=True).str.replace(mark, ".").astype(float)
