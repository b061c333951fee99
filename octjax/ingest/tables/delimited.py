"""The rows of a text table, such as CSV or TSV, which may be compressed."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import chardet

from octjax.errors import InputError, some
from octjax.ingest.limits import MAX_TABLE_BYTES, check_table
from octjax.ingest.options import Options
from octjax.ingest.tables.headers import find_header

logger = logging.getLogger(__name__)

ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *(f"cp{page}" for page in (874, 932, 936, 949, 950, *range(1250, 1259))),
)
DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def decode_text(name: str, data: bytes, encoding: str | None = None) -> tuple[str, str]:
    """Returns the text of a user's file, and its encoding, which is detected unless it is given."""
    encoding = (
        encoding or chardet.detect(data, include_encodings=ENCODINGS, max_bytes=MAX_TABLE_BYTES)["encoding"]
    )
    if encoding is None or "\0" in (text := data.decode(encoding)):
        raise InputError(
            f"{name} holds NUL bytes or control codes, unlike text. If it is an archive, unpack it; if it is "
            "a workbook, end its name in .xlsx; if it is text, name its encoding, like --encoding utf-16."
        )
    return text, encoding


def text_rows(name: str, path: Path, options: Options, known: Collection[str]) -> Iterator[list[str]]:
    text, encoding = decode_text(name, _read_within_limits(name, path), options.encoding)
    logger.info(f"Reading {name} as {encoding} text. If its words come out garbled, pass --encoding.")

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
            spanning = (
                [cell for cell in row if "\n" in cell or "\r" in cell] if reader.line_num > line + 1 else []
            )
            if spanning and _swallows_rows(row, spanning, delimiter, separator, len(names)):
                raise InputError(
                    f"{name}, line {line + 1}: a quotation mark opens a cell that runs on to line "
                    f"{reader.line_num}, and would swallow the rows between. If it is a ditto mark, write "
                    "the value out. If the cell really has several lines, save the table as .xlsx."
                )
            if any(len(separator.findall(cell)) >= max(1, len(names) - 2) for cell in spanning):
                doubtful.append(f"{line + 1} to {reader.line_num}")
            line = reader.line_num
            yield row
    except csv.Error as error:
        raise InputError(
            f"{name}, row {number + 1}: {error}. Look for an unmatched quotation mark in line {line + 1}."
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


def _form(cell: str) -> str:
    """Returns the same text for cells such as left_1.png and right_23.png."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+(?: [^\W\d_]+)*", "a", cell.strip()))
