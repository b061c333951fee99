"""Tells the user of cells that held something but are read as blank, and keeps those that are names."""

import logging
from collections.abc import Iterable, Mapping

import pandas as pd

from octjax.errors import some, warn
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.tables.cells import DITTO_MARK, ERROR_VALUE, Table
from octjax.ingest.tables.lookalikes import is_outcome
from octjax.ingest.tables.numbers import PLACEHOLDERS

logger = logging.getLogger(__name__)

NAMED_ROLES = ("patient_id", "site")
"""In these, NA may be North America, or somebody's initials."""

_NEVER_NAMES = ("NaN", "nan", "NULL", "null")
_FAULTS = {ERROR_VALUE: "is a spreadsheet's error", DITTO_MARK: "is a ditto mark"}


def report_faulty_cells(
    table: Table, roles: Mapping[str, str], labels: Iterable[str], options: Options, problems: Problems
) -> None:
    """Records formulas without a value as errors, and tells of error values and ditto marks.

    A ditto mark stops the reading. So does an error where a blank is more than unknown: no event, say.
    """
    headers = list(dict.fromkeys([*roles.values(), *labels]))
    for header in headers:
        for origin, address in table.unsaved.get(header, {}).items():
            remedy = "Open the workbook in a spreadsheet program and save it, which calculates them all."
            problems.add(str(origin), f"the formula in {address} has no saved value. {remedy}", header)
    found = {header: _blanked(table, header) for header in headers}
    of_splits = [roles.get("group_id"), roles.get("split")]
    for pattern, fault in _FAULTS.items():
        places, stops = [], []
        for header, cells in found.items():
            for origin, text in cells[cells.str.fullmatch(pattern)].items():
                places.append(f'{origin}, column "{header}"{_address(table, header, str(origin))}: {text!r}')
                if pattern == DITTO_MARK or header in of_splits or is_outcome(header):
                    stops.append(places[-1])
        if stops:
            message = f"{stops[0]} {fault} ({len(stops):,} in all). Write the values out."
            options.stop_unless_accepted("blanks", message, "such a cell means the same as an empty one")
        if places:
            others = f" So are {some(places[1:], '; ')}." if places[1:] else ""
            warn(f"{places[0]} {fault}, and is read as blank ({len(places):,} in all).{others}")


def refuse_faulty_cells(table: Table, header: str, problems: Problems) -> None:
    """Records error values and ditto marks as errors, for a column in which a blank has a meaning."""
    cells = _blanked(table, header).rename(header)
    problems.add_cells(cells[cells.str.fullmatch("|".join(_FAULTS))], "stands for a value. Write that out.")


def with_names(table: Table, header: str) -> pd.Series:
    """Returns a column of ids or sites, in which words such as NA are kept."""
    blanked = _blanked(table, header)
    kept = blanked[blanked.str.fullmatch("(?i)na|nan|nat|null") & ~blanked.isin(_NEVER_NAMES)]
    if len(kept):
        warn(
            f'{kept.index[0]}, column "{header}": {kept.iloc[0]!r} is kept as a name ({len(kept):,} in all). '
            "If it means unknown, leave those cells blank."
        )
    return table.cells[header].fillna(kept)


def report_label_blanks(table: Table, labels: Mapping[str, pd.Series]) -> None:
    """Counts the words that became blanks, given the parsed labels by header."""
    counts, among_words = [], False
    for header, label in labels.items():
        cells = table.cells.loc[label.index[label.isna()], header]
        if cells.empty:
            continue
        blanked = _blanked(table, header).reindex(cells.index).dropna()
        words = pd.concat(
            [blanked[~blanked.str.fullmatch("|".join(_FAULTS))], cells[cells.str.lower().isin(PLACEHOLDERS)]]
        )
        if len(words):
            counts.append(f'{len(words):,} in "{header}" ({some(list(map(repr, words.unique())))})')
            among_words |= label.dtype == "str" and bool(words.str.contains("[A-Za-z]").any())
    if counts:
        message = f"{table.name}: some cells are read as blank, so have no label: {some(counts, '; ')}."
        if among_words:
            warn(f"{message} If such a word is a class, give it another name.")
        else:
            logger.info(message)


def _blanked(table: Table, header: str) -> pd.Series:
    cells = table.blanked.get(header, pd.Series(dtype="str"))
    # Its row may have been dropped as empty, or its column replaced by a field of the paths.
    return cells[table.cells[header].isna().reindex(cells.index, fill_value=False)] if len(cells) else cells


def _address(table: Table, header: str, origin: str) -> str:
    return f" (cell {table.letters[header]}{origin.rpartition(' ')[2]})" if header in table.letters else ""
