"""Reads CSV, TSV, xlsx and Parquet files as tables of text, so that one code interprets them all."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

import chardet
import pandas as pd
import pyarrow.parquet as pq

from octjax.common.files import Location
from octjax.common.text import PADDING
from octjax.errors import InputError, some, warn
from octjax.ingest.checks.problems import Problems
from octjax.ingest.limits import MAX_TABLE_BYTES, check_table
from octjax.ingest.options import Options
from octjax.ingest.tables.cells import HEADER_WITHIN_ROWS, Header, Table, Unsaved, as_cell, find_header, tidy
from octjax.storage.roles import ROLES, column_name

logger = logging.getLogger(__name__)

TEXT_TABLES = (".csv", ".tsv", ".tab", ".txt")

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
CODE_PAGES = tuple(f"cp{page}" for page in (874, 932, 936, 949, 950, *range(1250, 1259)))
WESTERN = "Windows-1252"
CLEAR_LEAD = 0.005
"""With less of a lead in chardet's confidence, which is low for a table, its choice is in doubt."""
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".zst", *DECOMPRESSORS)

_SHEET = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_ROW, _FORMULA, _VALUE, _MERGE = (f"{{{_SHEET}}}{tag}" for tag in ("row", "f", "v", "mergeCell"))


@dataclass(frozen=True)
class _Layout:
    """What openpyxl leaves out when it streams a sheet. Loading it whole would take many times the memory."""

    merged: list[Any] = field(default_factory=list)
    unsaved: set[str] = field(default_factory=set)
    hidden_rows: set[int] = field(default_factory=set)
    letters: Iterable[str] = ()


def read_table(source: Location, columns: Mapping[str, str], options: Options, problems: Problems) -> Table:
    """Reads a file. `columns` maps roles to headers, which helps to find the header row."""
    name = str(source)
    file, _, title = name.rpartition("#") if re.search(r"\.xls[xm]#", name, re.I) else (name, "", "")
    path = Path(file)
    if not path.is_file():
        raise InputError(
            f"{path} does not exist." if not path.exists() else f"{path} is not a table.", "not-found"
        )
    suffix, known = path.suffix.lower(), {*ROLES, *map(column_name, columns.values())}
    if suffix in ARCHIVES and not (suffix in DECOMPRESSORS and path.stem.lower().endswith(TEXT_TABLES)):
        raise InputError(
            f"{name} is an archive. Unpack it, and give the folder or the table that it holds.", "bad-table"
        )
    check_table(name, size_bytes=path.stat().st_size)
    try:
        match suffix:
            case ".xlsx" | ".xlsm":
                return _read_sheet(name, path, title, known, options, problems)
            case ".parquet" | ".pq":
                check_table(name, rows=pq.read_metadata(path).num_rows)
                return from_frame(name, pd.read_parquet(path, dtype_backend="numpy_nullable"), known)
            case ".xls" | ".xlsb" | ".ods" | ".numbers":
                raise InputError(
                    f"{name}: {path.suffix} files are not read. Save it as .xlsx or CSV.", "bad-table"
                )
        text, encoding = decode_text(name, _read_within_limits(name, path), options.encoding)
        logger.info(f"Reading {name} as {encoding} text. If its words come out garbled, pass --encoding.")
        table = _from_rows(name, _text_rows(name, text, options, known), known, options, problems, _Layout())
        return replace(table, encoding=encoding)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The parsers raise errors of many kinds on a damaged file.
        raise InputError(
            f"{name} cannot be read as a table ({error}). Save it again.", "bad-table"
        ) from error


def from_frame(name: str, frame: pd.DataFrame, headers: Iterable[str] = ()) -> Table:
    """`headers` are those that the user has given a role."""
    check_table(name, rows=len(frame))
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    texts = [[as_cell(cell) for cell in column.array] for _, column in frame.items()]
    origins = [f"{name}, row {number}" for number in range(1, len(frame) + 1)]
    return tidy(name, list(map(str, frame.columns)), texts, origins, {*ROLES, *map(column_name, headers)})


def _from_rows(
    name: str,
    rows: Iterator[list[str]],
    known: set[str],
    options: Options,
    problems: Problems,
    sheet: _Layout,
) -> Table:
    top = list(islice(rows, HEADER_WITHIN_ROWS))
    header = find_header(top, known)
    start, first, width = header.rows.start, header.rows.stop, len(header.names)
    if len(header.rows) > 1:
        logger.info(f"{name}: rows {start + 1} to {first} are read together as the header.")

    body = _unmerged(chain(top[first:], rows), header, sheet.merged)
    header_rows = top[start:first]
    columns: list[list[str]] = [[] for _ in range(width)]
    origins, hidden = [], []
    for number, row in enumerate(body, first + 1):
        check_table(name, rows=number - first)
        if row in header_rows or not "".join(row).strip(PADDING):  # Pasted tables repeat their header.
            continue
        if number in sheet.hidden_rows and options.hidden_rows != "read":
            hidden.append(str(number))
            continue
        origins.append(f"{name}, row {number}")
        if "".join(row[width:]).strip(PADDING):
            message = f"has {len(row)} cells under {width} headers. Quote cells that hold a separator."
            problems.add(origins[-1], message)
        for column, cell in zip(columns, chain(row, [""] * width), strict=False):
            column.append(cell)
    if hidden and options.hidden_rows is None:
        raise InputError(
            f"{name} has hidden rows ({len(hidden):,} in all: row {some(hidden)}). Pass --hidden-rows skip "
            "if they were meant to be left out, or --hidden-rows read if a filter was merely left on.",
            "hidden-rows",
        )
    return tidy(name, header.names, columns, origins, known, sheet.letters)


def _unmerged(body: Iterator[list[str]], header: Header, merged: Sequence[Any]) -> Iterator[list[str]]:
    """Repeats the value of each merged range of a sheet in all its rows, and in all its named columns."""
    waiting = sorted((x for x in merged if x.min_row > header.rows.stop), key=lambda span: -span.min_row)
    width = len(header.names)
    held: dict[int, tuple[int, str]] = {}  # By column: the last row of its range, and the value.
    for number, row in enumerate(body, header.rows.stop + 1):
        if waiting or held:
            row = [*row, *[""] * (width - len(row))]
            while waiting and waiting[-1].min_row == number:
                span = waiting.pop()
                for column in range(span.min_col - 1, min(span.max_col, width)):
                    if column == span.min_col - 1 or header.names[column].strip():
                        held[column] = span.max_row, row[span.min_col - 1]
            held = {column: (last, value) for column, (last, value) in held.items() if last >= number}
            if "".join(row).strip(PADDING):  # A row that only makes merged cells taller is no scan.
                for column, (_, value) in held.items():
                    row[column] = value
        yield row


def decode_text(name: str, data: bytes, encoding: str | None = None) -> tuple[str, str]:
    """Returns the text of a user's file, and its encoding, which is detected unless it is given."""
    if encoding is None:
        found = chardet.detect(data, include_encodings=UNICODE + CODE_PAGES, max_bytes=MAX_TABLE_BYTES)
        encoding = found["encoding"]
        if encoding and not encoding.lower().startswith(("ascii", "utf")):
            encoding = _code_page(name, data)
    if encoding is None or "\0" in (text := data.decode(encoding)):
        raise InputError(
            f"{name} holds NUL bytes or control codes, unlike text. If it is an archive, unpack it; if it is "
            "a workbook, end its name in .xlsx; if it is text, name its encoding, like --encoding utf-16.",
            "bad-table",
        )
    return text, encoding


def _code_page(name: str, data: bytes) -> str:
    """Shows chardet only the cells outside ASCII, as a table's paths and numbers would drown a few words."""
    cells = b", ".join(cell for cell in dict.fromkeys(re.split(rb"[,;\t\r\n]", data)) if not cell.isascii())
    # The line's end is needed, or chardet would forgive half a character there.
    found = chardet.detect_all(cells + b"\n", True, include_encodings=CODE_PAGES, max_bytes=MAX_TABLE_BYTES)
    close = [x["encoding"] or WESTERN for x in found if x["confidence"] > found[0]["confidence"] - CLEAR_LEAD]
    close.sort(key=lambda page: page != WESTERN)  # In doubt, the commonest is taken.
    western = cells.decode(WESTERN, "replace")
    # Accents and signs among ASCII mislead chardet, whatever its lead: it takes "20 µm, 250 µm" for Korean.
    if "\ufffd" not in western and 2 * len(cells.decode("ascii", "ignore")) >= len(cells):
        close.append(WESTERN)
    readings: dict[str, str] = {}
    for page in close:
        readings.setdefault(cells.decode(page, "replace"), page)
    if len(readings) > 1:
        choices = some([f"{text[:40]!r} (--encoding {page})" for text, page in readings.items()])
        doubt = f"{name} has too few words to tell its encoding."
        if next(iter(readings)) != western:
            raise InputError(f"{doubt} Save it as UTF-8, or choose among {choices}.", "encoding")
        warn(f"{doubt} It is read as the first of {choices}.", "encoding")
    return close[0]


def _text_rows(name: str, text: str, options: Options, known: Collection[str]) -> Iterator[list[str]]:
    def rows(delimiter: str, strict: bool = False) -> Any:
        lines = io.StringIO(text, newline="")
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    # The delimiter is the one that makes the best header.
    headers = {delimiter: find_header(rows(delimiter), known) for delimiter in ",;\t|"}
    delimiter = max(headers, key=lambda each: headers[each].rank)
    names = headers[delimiter].names
    # In a note, a comma has a space after it. Between cells it has none, unless the header's have too.
    spaced = delimiter == "\t" or f"{delimiter} ".join(names) in text
    separator = re.compile(re.escape(delimiter) + ("" if spaced else r"(?![ \r\n])"))
    reader, number, line, doubtful = rows(delimiter, strict=True), 0, 0, []
    try:
        for number, row in enumerate(reader, 1):  # noqa: B007
            spanning = [x for x in row if "\n" in x or "\r" in x] if reader.line_num > line + 1 else []
            if spanning and _swallows_rows(row, spanning, delimiter, separator, len(names)):
                raise InputError(
                    f"{name}, line {line + 1}: a quotation mark opens a cell that runs on to line "
                    f"{reader.line_num}, and would swallow the rows between. If it is a ditto mark, write "
                    "the value out. If the cell really has several lines, save the table as .xlsx.",
                    "bad-table",
                )
            if any(len(separator.findall(cell)) >= max(1, len(names) - 2) for cell in spanning):
                doubtful.append(f"{line + 1} to {reader.line_num}")
            line = reader.line_num
            yield row
    except csv.Error as error:
        raise InputError(
            f"{name}, row {number + 1}: {error}. Look for an unmatched quotation mark in line {line + 1}.",
            "bad-table",
        ) from error
    if doubtful:
        options.stop_unless_accepted(
            "multiline-cells",
            f"{name}: quotation marks make one row of lines {some(doubtful)}, though the cell between them "
            "has as many separators as a row. If those lines are rows of their own, remove the marks.",
            "they are one cell",
        )


def _read_within_limits(name: str, path: Path) -> bytes:
    blocks, size_bytes, lines = [], 0, 0
    with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        while block := file.read(1 << 20):
            size_bytes, lines = size_bytes + len(block), lines + block.count(b"\n")
            check_table(name, rows=lines - 1, size_bytes=size_bytes)
            blocks.append(block)
    return b"".join(blocks)


def _swallows_rows(
    row: list[str], spanning: list[str], delimiter: str, separator: re.Pattern[str], width: int
) -> bool:
    """Whether a row whose cells `spanning` have several lines is really several rows, between stray marks."""
    divided = [cell for cell in spanning if separator.search(cell)]
    # A mark that stands alone is followed by the end of its line or of its cell.
    ditto = any(cell.lstrip(" ").startswith(("\r", "\n", delimiter)) for cell in divided)
    lines = filter(None, delimiter.join(row).splitlines())
    if ditto or all(line.count(delimiter) == width - 1 for line in lines):
        return True
    # A swallowed row may have more or fewer cells, but starts like this one. A mere word proves nothing.
    start = _form(row[0].partition(delimiter)[0])
    later = (separator.split(line) for cell in divided for line in cell.splitlines()[1:])
    return start not in ("", "a") and any(len(cells) > 1 and _form(cells[0]) == start for cells in later)


def _read_sheet(
    name: str, path: Path, wanted: str, known: set[str], options: Options, problems: Problems
) -> Table:
    """Reads the sheet called `wanted`, or else the one that has a table of scans, as Excel shows it."""
    import openpyxl  # It is slow to import.
    from openpyxl.worksheet.cell_range import CellRange

    with zipfile.ZipFile(path) as archive:
        check_table(name, size_bytes=sum(member.file_size for member in archive.infolist()))
        settings = archive.read("xl/workbook.xml") if "xl/workbook.xml" in archive.namelist() else b""

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        ranks = {title: find_header(_sheet_rows(sheet), known).rank for title, sheet in sheets.items()}
        best = [title for title in sheets if ranks[title][0]] or [max(ranks, key=ranks.__getitem__)]
        if (wanted and wanted not in sheets) or (not wanted and len(best) > 1):
            raise InputError(
                f"{path} has the sheets {', '.join(sheets)}. Name one, like '{path}#{best[0]}'.",
                "which-sheet",
            )
        if not wanted and (others := [title for title in sheets if title != best[0] and ranks[title][2]]):
            logger.info(
                f"Reading the sheet {best[0]}, not {some(others)}. Name another like '{path}#{others[0]}'."
            )

        sheet, results, number = sheets[wanted or best[0]], {}, 0
        layout = _Layout(letters=map(openpyxl.utils.get_column_letter, count(1)))
        with sheet._get_source() as source:
            for _, element in iterparse(source):
                if element.tag == _MERGE:
                    layout.merged.append(CellRange(element.get("ref")))
                elif element.tag == _ROW:
                    number = int(element.get("r", number + 1))
                    if element.get("hidden") in ("1", "true") or float(element.get("ht", 1)) == 0:
                        layout.hidden_rows.add(number)
                    # A formula whose result is empty text has the type "str", and that is a saved value.
                    for cell in element.iterfind(f"*[{_FORMULA}]"):
                        results[cell.get("r", "")] = cell.findtext(_VALUE) or cell.get("t") == "str"
                    element.clear()
        # XlsxWriter saves 0 for every formula, and asks Excel to calculate them on opening.
        stand_ins = b'fullCalcOnLoad="1"' in settings and set(results.values()) == {"0"}
        layout.unsaved.update(cell for cell, result in results.items() if cell and (stand_ins or not result))
        return _from_rows(name, _sheet_rows(sheet, layout.unsaved), known, options, problems, layout)


def _sheet_rows(sheet: Any, unsaved: Collection[str] = ()) -> Iterator[list[str]]:
    def shown(cell: Any) -> str:
        if unsaved and getattr(cell, "coordinate", "") in unsaved:
            return Unsaved(cell.coordinate)
        # A format such as 000 shows leading zeros.
        padded = (text := as_cell(cell.value)).isdigit() and re.fullmatch("0+", cell.number_format or "")
        return text.zfill(len(cell.number_format)) if padded else text

    sheet.reset_dimensions()  # Some programs write a wrong extent.
    return (list(map(shown, row)) for row in sheet.iter_rows())


def _form(cell: str) -> str:
    """Returns the same text for cells such as left_1.png and right_23.png."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+(?: [^\W\d_]+)*", "a", cell.strip()))
