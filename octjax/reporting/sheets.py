"""A sheet for a grader to fill in, and a page of its scans."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from octjax.common.drawing import inline_png
from octjax.common.spreadsheets import as_csv
from octjax.inference.scans import identifying_columns
from octjax.reporting.rendering import TEMPLATES
from octjax.storage.roles import source_slices
from octjax.storage.store import Store

SHEET, PAGE, MOST_SHOWN = "sheet.csv", "index.html", 1_000


def adding_command(store: Store, out: Path, *flags: str) -> str:
    """Returns the command that adds a filled sheet to the store, from any folder."""
    return shlex.join(
        ["octjax", "prepare", str(store.path.resolve()), "--labels", str(out.resolve() / SHEET), *flags]
    )


def write_sheet(
    store: Store, table: pd.DataFrame, captions: Mapping[int, str], words: Sequence[str], folder: Path
) -> pd.DataFrame:
    """Takes a table by rows of the store, the captions of those to show, and the page's title and lead."""
    columns = identifying_columns(store)
    columns |= {"slice": source_slices(store.scans)} if "slice" in columns else {}  # as `--labels` reads it
    sheet = pd.DataFrame(columns).loc[table.index].join(table)
    (folder / SHEET).write_bytes(as_csv(sheet))
    pictures = [
        {"picture": f"data:image/png;base64,{inline_png(store.images[row], 384, enlarge=True)}"}
        | {"caption": f"Row {sheet.index.get_loc(row) + 2}: {caption}"}  # as a spreadsheet numbers it
        for row, caption in list(captions.items())[:MOST_SHOWN]
    ]
    parts = [(f"{len(pictures):,} of the {len(sheet):,} scans in {SHEET}", pictures)]
    page = TEMPLATES.get_template("pictures.html").render(title=words[0], lead=words[1], parts=parts)
    (folder / PAGE).write_text(page, encoding="utf-8")
    return sheet.reset_index(drop=True)
