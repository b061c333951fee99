"""CSV, TSV, xlsx and Parquet files as tables of text, so that all are interpreted by the same code."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.parquet as pq

from octjax.common.files import Location
from octjax.common.text import PADDING
from octjax.errors import InputError, some
from octjax.ingest.limits import check_table
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.tables.cells import Table, as_cell, tidy
from octjax.ingest.tables.delimited import DECOMPRESSORS, text_rows
from octjax.ingest.tables.headers import HEADER_WITHIN_ROWS, Header, find_header
from octjax.storage.roles import ROLES, column_name

logger = logging.getLogger(__name__)

ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar", ".zst", *DECOMPRESSORS)
TEXT_TABLES = (".csv", ".tsv", ".tab", ".txt")


def read_table(source: Location, columns: Mapping[str, str], options: Options, problems: Problems) -> Table:
    """Reads a file. `columns` maps roles to headers, which helps to find the header row."""
    name = str(source)
    file, _, title = name.rpartition("#") if re.search(r"\.xls[xm]#", name, re.I) else (name, "", "")
    path = Path(file)
    if not path.is_file():
        raise InputError(f"{path} does not exist." if not path.exists() else f"{path} is not a table.")
    suffix, known = path.suffix.lower(), _known(columns)
    if suffix in ARCHIVES and not (suffix in DECOMPRESSORS and path.stem.lower().endswith(TEXT_TABLES)):
        raise InputError(f"{name} is an archive. Unpack it, and give the folder or the table that it holds.")
    check_table(name, size_bytes=path.stat().st_size)
    try:
        match suffix:
            case ".xlsx" | ".xlsm":
                from octjax.ingest.tables.workbooks import open_sheet  # openpyxl is slow to import.

                with open_sheet(name, path, title, known) as sheet:
                    layout = sheet.merged, sheet.letters, sheet.hidden_rows
                    return _from_rows(name, sheet.rows, known, options, problems, *layout)
            case ".parquet" | ".pq":
                check_table(name, rows=pq.read_metadata(path).num_rows)
                return from_frame(name, pd.read_parquet(path, dtype_backend="numpy_nullable"), columns)
            case ".xls" | ".xlsb" | ".ods" | ".numbers":
                raise InputError(f"{name}: {path.suffix} files are not read. Save it as .xlsx or CSV.")
        return _from_rows(name, text_rows(name, path, options, known), known, options, problems)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The parsers raise errors of many kinds on a damaged file.
        raise InputError(f"{name} cannot be read as a table ({error}). Save it again.") from error


def from_frame(name: str, frame: pd.DataFrame, columns: Mapping[str, str] | None = None) -> Table:
    check_table(name, rows=len(frame))
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    texts = [[as_cell(cell) for cell in column.array] for _, column in frame.items()]
    origins = [f"{name}, row {number}" for number in range(1, len(frame) + 1)]
    return tidy(name, list(map(str, frame.columns)), texts, origins, _known(columns or {}))


def _known(columns: Mapping[str, str]) -> set[str]:
    return {*ROLES, *map(column_name, columns.values())}


def _from_rows(
    name: str,
    rows: Iterator[list[str]],
    known: Collection[str],
    options: Options,
    problems: Problems,
    merged: Sequence[Any] = (),
    letters: Sequence[str] = (),
    hidden_rows: Collection[int] = (),
) -> Table:
    top = list(islice(rows, HEADER_WITHIN_ROWS))
    header = find_header(top, known)
    start, first, width = header.rows.start, header.rows.stop, len(header.names)
    if len(header.rows) > 1:
        logger.info(f"{name}: rows {start + 1} to {first} are read together as the header.")

    body = _unmerged(chain(top[first:], rows), header, merged)
    header_rows = top[start:first]
    columns: list[list[str]] = [[] for _ in range(width)]
    origins, hidden = [], []
    for number, row in enumerate(body, first + 1):
        check_table(name, rows=number - first)
        if row in header_rows or not "".join(row).strip(PADDING):  # Pasted tables repeat their header.
            continue
        if number in hidden_rows and options.hidden_rows != "read":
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
            "if they were meant to be left out, or --hidden-rows read if a filter was merely left on."
        )
    return tidy(name, header.names, columns, origins, known, letters)


def _unmerged(body: Iterator[list[str]], header: Header, merged: Sequence[Any]) -> Iterator[list[str]]:
    """Repeats the value of each merged range of a sheet in all its rows, and in all its named columns."""
    waiting = sorted(
        (span for span in merged if span.min_row > header.rows.stop), key=lambda span: -span.min_row
    )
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
