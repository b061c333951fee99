"""A store's `--date-format` and `--decimal` hold for a later table, unless its own cells contradict them."""

import codecs
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from octjax.errors import InputError, warn
from octjax.ingest.options import Options
from octjax.ingest.sources.cells import Table
from octjax.ingest.sources.dates import Dates, could_be_dates, looks_like_dates
from octjax.ingest.sources.delimited import decode_text

logger = logging.getLogger(__name__)


def with_declared(options: Options, declared: dict[str, Any], tables: list[Table]) -> Options:
    for name, value in declared.items():
        contradicts = _has_other_dates if name == "date_format" else _has_other_mark
        flag = f"--{name.replace('_', '-')} {value!r}"
        if others := [table.name for table in tables if contradicts(table, value)]:
            warn(f"The store's {flag} is not used, as {others[0]} is written in another way.")
        else:
            logger.info(f"Reading with the store's {flag}. If this source differs, give the flag for it.")
            options = replace(options, **{name: value})
    return options


def check_encoding(stored: str, tables: list[Table]) -> None:
    """Stops at a table that seems to be in another code page than the one that the store was told of."""
    for file in (Path(table.name) for table in tables):
        if file.suffix.lower() in (".csv", ".tsv", ".txt") and file.is_file():
            found = codecs.lookup(decode_text(str(file), file.read_bytes())[1]).name
            if found != codecs.lookup(stored).name and not found.startswith(("utf", "ascii")):
                raise InputError(
                    f"The store's table was read with --encoding {stored}, and {file} seems to be in "
                    f"{found}. Say which it is in, with --encoding."
                )


def _has_other_dates(table: Table, date_format: str) -> bool:
    columns = (column.dropna().drop_duplicates() for _, column in table.cells.items())
    # An origin is for day numbers alone, so no written date speaks against it.
    return "%" in date_format and any(
        (could_be_dates(cells) & Dates(date_format).parse(cells).isna()).any()
        for cells in columns
        if looks_like_dates(cells[:1])
    )


def _has_other_mark(table: Table, mark: str) -> bool:
    """Whether numbers such as 0.5, whose mark cannot separate thousands, all have the other mark."""
    written = [column for header, column in table.cells.items() if header not in table.typed]

    def has(mark: str) -> bool:
        fraction = rf"[+-]?(?:\d*{re.escape(mark)}(?:\d\d?|\d{{4,}})|0{re.escape(mark)}\d+)"
        return any(column.str.fullmatch(fraction).any() for column in written)

    return has("," if mark == "." else ".") and not has(mark)
