"""The rows of an Excel sheet, as the sheet shows them."""

import logging
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils import get_column_letter
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHEET_MAIN_NS

from octjax.errors import InputError, some
from octjax.ingest.limits import check_table
from octjax.ingest.tables.cells import Unsaved, as_cell
from octjax.ingest.tables.headers import find_header

logger = logging.getLogger(__name__)

_ROW, _FORMULA, _VALUE, _MERGE = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "f", "v", "mergeCell"))
_MOST_COLUMNS = 16_384


@dataclass(frozen=True)
class Sheet:
    rows: Iterator[list[str]]
    merged: list[CellRange]
    letters: list[str]
    hidden_rows: set[int]


@dataclass(frozen=True)
class _Layout:
    """What openpyxl leaves out when it streams a sheet. Loading it whole would take many times the memory."""

    merged: list[CellRange] = field(default_factory=list)
    unsaved: set[str] = field(default_factory=set)
    hidden_rows: set[int] = field(default_factory=set)


@contextmanager
def open_sheet(name: str, path: Path, wanted: str, known: Collection[str]) -> Iterator[Sheet]:
    """Opens the sheet called `wanted`, or else the one that has a table of scans."""
    with zipfile.ZipFile(path) as archive:
        check_table(name, size_bytes=sum(member.file_size for member in archive.infolist()))
        settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        ranks = {title: find_header(_rows(sheet), known).rank for title, sheet in sheets.items()}
        best = [title for title in sheets if ranks[title][0]] or [max(ranks, key=ranks.__getitem__)]
        if (wanted and wanted not in sheets) or (not wanted and len(best) > 1):
            raise InputError(f"{path} has the sheets {', '.join(sheets)}. Name one, like '{path}#{best[0]}'.")
        if not wanted and (others := [title for title in sheets if title != best[0] and ranks[title][2]]):
            logger.info(
                f"Reading the sheet {best[0]}, not {some(others)}. Name another like '{path}#{others[0]}'."
            )

        sheet = sheets[wanted or best[0]]
        layout = _layout(sheet, never_calculated=b'fullCalcOnLoad="1"' in settings)
        letters = [get_column_letter(number) for number in range(1, _MOST_COLUMNS + 1)]
        yield Sheet(_rows(sheet, layout.unsaved), layout.merged, letters, layout.hidden_rows)


def _rows(sheet: Any, unsaved: Collection[str] = ()) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write a wrong extent.
    for row in sheet.iter_rows():
        yield [
            Unsaved(cell.coordinate)
            if unsaved and getattr(cell, "coordinate", "") in unsaved
            else _as_shown(cell)
            for cell in row
        ]


def _as_shown(cell: Any) -> str:
    """Returns a worksheet cell as text, with the leading zeros that a format such as 000 shows."""
    text = as_cell(cell.value)
    padded = text.isdigit() and re.fullmatch("0+", cell.number_format or "")
    return text.zfill(len(cell.number_format)) if padded else text


def _layout(sheet: Any, never_calculated: bool) -> _Layout:
    layout, results, number = _Layout(), {}, 0
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == _MERGE:
                layout.merged.append(CellRange(element.get("ref")))
            elif element.tag == _ROW:
                number = int(element.get("r", number + 1))
                if element.get("hidden") in ("1", "true") or float(element.get("ht", 1)) == 0:
                    layout.hidden_rows.add(number)
                for cell in element:
                    # A formula whose result is empty text has the type "str", and that is a saved value.
                    if cell.find(_FORMULA) is not None:
                        results[cell.get("r", "")] = cell.findtext(_VALUE) or cell.get("t") == "str"
                element.clear()
    # XlsxWriter saves 0 for every formula, and asks Excel to calculate them on opening.
    stand_ins = never_calculated and set(results.values()) == {"0"}
    layout.unsaved.update(
        address for address, result in results.items() if address and (stand_ins or not result)
    )
    return layout
