"""A table of text, and the tidying of its cells: spaces, words for a blank, and a spreadsheet's errors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from octjax.common.spreadsheets import INERT_MARK, as_text
from octjax.common.text import PADDING
from octjax.errors import InputError
from octjax.ingest.tables.headers import distinct_headers
from octjax.storage.roles import column_name

BLANKS = ("na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n", "/")
HEADERS_SHOWN = 30

# Errors are translated, as in #BEZUG! and #¡DIV/0!, but keep this form. A column too narrow is saved as ####.
ERROR_VALUE = r"#[^\sa-z#]{3,12}[!?]|#N/?[ADV]|#{3,}|Err:\d{3}"
DITTO_MARK = r"""-?(?:"|''|[〃″“”„])-?|[Dd]itto"""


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

    def header(self, name: str) -> str | None:
        """Returns the header that matches `name`, ignoring case and spaces."""
        return next((header for header in self.cells if column_name(header) == column_name(name)), None)

    def is_filled(self, header: str) -> bool:
        """Whether a column has any value, or a formula or an error in the place of one."""
        errors = header in self.blanked and self.blanked[header].str.fullmatch(ERROR_VALUE).any()
        return bool(errors or header in self.unsaved or self.cells[header].notna().any())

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
    letters: Sequence[str] = (),
) -> Table:
    """Makes a table of columns of text. `known` has the names of the roles' headers, which may not repeat."""
    index = pd.Index(origins, dtype="str")
    cells: dict[str, pd.Series] = {}
    typed, blanked, unsaved = set(), {}, {}
    distinct = distinct_headers(name, [header.strip(PADDING) for header in headers], known)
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
        raise InputError(f"{name} has no rows under a header. It needs a row for each scan.")
    lettered = dict(zip(distinct, letters, strict=False))
    return Table(name, frame[filled], frozenset(typed), blanked, unsaved, lettered)
