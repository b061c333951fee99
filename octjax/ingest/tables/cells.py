"""A table of text: its header, which may lie under a title or span rows, and its tidied cells."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, repeat, zip_longest
from typing import Any, NamedTuple

import pandas as pd

from octjax.common.spreadsheets import INERT_MARK, as_text
from octjax.common.text import PADDING
from octjax.errors import InputError, some
from octjax.storage.roles import ROLES, column_name

logger = logging.getLogger(__name__)

BLANKS = ("na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "/")
HEADERS_SHOWN = 30

# Errors are translated, as in #BEZUG! and #¡DIV/0!, but keep this form. A column too narrow is saved as ####.
ERROR_VALUE = r"#[^\sa-z#]{3,12}[!?]|#N/?[ADV]|#{3,}|Err:\d{3}"
DITTO_MARK = r"""-?(?:"|''|[〃″“”„])-?|[Dd]itto"""

HEADER_WITHIN_ROWS = 50
DEEPEST_HEADER = 3

_UNIT = re.compile(
    r"\(.*[^\W\d].*\)|\[.*[^\W\d].*\]|mm ?hg|[µμumcn]m[23²³]?|microns?|db|%|°|deg(?:rees)?"
    r"|dpt|diopt(?:re|er)s|logmar|snellen|(?:etdrs )?letters|years|yrs|months|weeks|days"
    r"|[-–—]|kg|mg|ml|ms|(?:mmol|[µμu]mol|m?g|kg)/\w+",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Table:
    name: str
    cells: pd.DataFrame
    """Text or missing, under the headers as written. The index names each row's origin."""
    typed: frozenset[str] = frozenset()
    """The columns that the file stored as floats, whose text is therefore known to use a decimal point."""
    blanked: Mapping[str, pd.Series] = field(default_factory=dict)
    """By header, what stood in the cells that are read as missing, such as NA or #REF!."""
    unsaved: Mapping[str, pd.Series] = field(default_factory=dict)
    """By header, the addresses of the cells whose formulas were saved without a value."""
    letters: Mapping[str, str] = field(default_factory=dict)
    """By header, the column's letter in a workbook."""
    encoding: str = "utf-8"
    """That of its file, if it is text."""

    def header(self, name: str) -> str | None:
        """Returns the header that matches `name`, ignoring case and spaces."""
        return next((header for header in self.cells if column_name(header) == column_name(name)), None)

    def is_filled(self, header: str) -> bool:
        """Whether a column has any value, or a formula or an error in the place of one."""
        errors = header in self.blanked and self.blanked[header].str.fullmatch(ERROR_VALUE).any()
        return bool(errors or header in self.unsaved or self.cells[header].notna().any())

    def blanked_in(self, header: str) -> pd.Series:
        cells = self.blanked.get(header, pd.Series(dtype="str")).rename(header)
        # Its row may have been dropped as empty, or its column replaced by a field of the paths.
        return (
            cells[self.cells[header].isna().reindex(cells.index, fill_value=False)] if len(cells) else cells
        )

    def headers(self) -> str:
        """Lists the headers for a message."""
        headers = [header[:60] for header in self.cells]
        more = f", and {len(headers) - HEADERS_SHOWN:,} more" if len(headers) > HEADERS_SHOWN else ""
        return ", ".join(headers[:HEADERS_SHOWN]) + more


class FloatText(str):
    """Marks the text of a cell that the file stored as a float."""


class Unsaved(str):
    """Stands for a formula without a value. The text is the cell's address."""


def as_cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value) is True:
        return ""
    text = as_text(value)
    return FloatText(text) if "." in text and not isinstance(value, bytes) else text


def tidy(
    name: str,
    headers: Sequence[str],
    columns: Sequence[list[str]],
    origins: list[str],
    known: Collection[str],
    letters: Iterable[str] = (),
) -> Table:
    """Makes a table of columns of text. `known` has the names of the roles' headers, which may not repeat."""
    index = pd.Index(origins, dtype="str")
    cells: dict[str, pd.Series] = {}
    typed, blanked, unsaved = set(), {}, {}
    distinct = _distinct(name, [header.strip(PADDING) for header in headers], known)
    for written, header, column in zip(headers, distinct, columns, strict=True):
        # ="007" is how exports keep a spreadsheet from dropping zeros.
        text = pd.Series(column, index, "str").str.strip(PADDING).str.replace(r'^="(.*)"$', r"\1", regex=True)
        text = text.str.replace(INERT_MARK, r"\1", regex=True)
        worded = text.str.lower().isin(BLANKS) | text.str.fullmatch(f"{ERROR_VALUE}|{DITTO_MARK}")
        blank = worded | (text == "")
        if not column_name(written) and blank.all():
            continue
        kinds = set(map(type, column))
        if FloatText in kinds:
            typed.add(header)
        if Unsaved in kinds:
            formulas = pd.Series([isinstance(cell, Unsaved) for cell in column], index)
            unsaved[header], blank = text[formulas], blank | formulas
        cells[header], blanked[header] = text.mask(blank), text[worded]

    frame = pd.DataFrame(cells, index)
    filled = frame.notna().any(axis="columns")
    for addresses in unsaved.values():
        filled[addresses.index] = True
    if not filled.any():
        raise InputError(f"{name} has no rows under a header. It needs a row for each scan.", "bad-table")
    lettered = dict(zip(distinct, letters, strict=False))
    return Table(name, frame[filled], frozenset(typed), blanked, unsaved, lettered)


class Header(NamedTuple):
    names: list[str]
    rows: range
    """The rows that it takes up, counted from 0."""
    rank: tuple[bool, int, int]
    """Whether it names a path or a patient, how many roles it names, and how many columns."""


def find_header(rows: Iterable[Sequence[str]], known: Collection[str]) -> Header:
    """Returns the first header of the highest rank. `known` has the names of the roles' headers."""
    top = list(islice(rows, HEADER_WITHIN_ROWS)) or [[]]
    identifying = {"path", "patient_id"} | (set(known) - set(ROLES))

    def header_at(start: int) -> Header:
        levels = _levels(top[start : start + DEEPEST_HEADER], known)
        names = _joined(levels) if len(levels) > 1 else list(levels[0])
        found = set(map(column_name, names)) - {""}
        rank = bool(found & identifying), len(found & set(known)), len(found)
        return Header(names, range(start, start + len(levels)), rank)

    best = max(map(header_at, range(len(top))), key=lambda header: header.rank)
    above = top[best.rows.start - 1] if best.rows.start else []
    # Repeated names, such as the OD under "VA" and that under "IOP", get the names of their groups.
    counts, grouped, group = Counter(map(column_name, best.names)), [], ""
    for name, cell in zip(best.names, chain(above, repeat("")), strict=False):
        group = cell.strip() or group
        repeated = column_name(name) not in ("", *known) and counts[column_name(name)] > 1
        grouped.append(f"{group} {name}".strip() if repeated else name)
    return best._replace(names=grouped) if len(set(map(column_name, grouped))) > len(counts) else best


def _levels(rows: Sequence[Sequence[str]], known: Collection[str]) -> list[Sequence[str]]:
    """Returns the first row, and the rows below it that divide its names into parts or give their units.

    Such a row is blank under the roles, so it cannot be a scan. It names the first part of a group under the
    group's own name, and the next under the blank that a merged cell leaves.
    """
    names = [column_name(cell) for cell in rows[0]]
    named = [number for number, name in enumerate(names) if name]
    keys = {number for number in named if names[number] in known} or set(named[:1])
    levels, covered = [rows[0]], set(named)
    for row in rows[1:]:
        filled = {number for number, cell in enumerate(row) if column_name(cell)}
        groups = {max((left for left in covered if left < part), default=-1) for part in filled - covered}
        written = [cell.strip() for cell in row if cell.strip()]
        units = written and all(map(_UNIT.fullmatch, written))
        if filled & keys or not (groups & filled or units):
            break
        levels.append(row)
        covered |= filled
    return levels


def _joined(levels: Sequence[Sequence[str]]) -> list[str]:
    """Puts each group's name before those of its parts, as in "RNFL Mean" and "RNFL S"."""
    names, groups = [], [""] * len(levels)
    for column in zip_longest(*levels, fillvalue=""):
        words = [cell.strip() for cell in column]
        first = next((level for level, word in enumerate(words) if word), 0)
        words[:first] = groups[:first]
        names.append(" ".join(dict.fromkeys(filter(None, words))))
        groups = [word if any(words[level + 1 :]) else "" for level, word in enumerate(words)]
    return names


def _distinct(table: str, headers: Sequence[str], known: Collection[str]) -> list[str]:
    """Numbers the headers that are blank or repeated. A role's header may not repeat."""
    headers = [header if column_name(header) else f"column {n}" for n, header in enumerate(headers, 1)]
    names, distinct, last_number = list(map(column_name, headers)), [], Counter[str]()
    taken = set(names)
    for name, header in zip(names, headers, strict=True):
        if last_number[name] and name in known:
            first = headers[names.index(name)]
            raise InputError(
                f'{table} has two columns of one name, "{first}" and "{header}". Rename one.', "bad-table"
            )
        last_number[name] += 1
        while last_number[name] > 1 and f"{name}_{last_number[name]}" in taken:
            last_number[name] += 1
        distinct.append(header if last_number[name] == 1 else f"{header} {last_number[name]}")
    if numbered := [column_name(new) for old, new in zip(headers, distinct, strict=True) if old != new]:
        logger.info(f"{table} repeats some headers, so the later ones are numbered: {some(numbered)}.")
    return distinct
