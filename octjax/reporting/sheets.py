"""A sheet for a grader to fill in, and a page of its scans."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from octjax.common.drawing import inline_png
from octjax.common.spreadsheets import as_csv
from octjax.inference.scans import identifying_columns
from octjax.reporting.rendering import TEMPLATES
from octjax.storage.store import Store

SHEET, PAGE, MOST_SHOWN = "sheet.csv", "index.html", 1_000


def write_sheet(
    store: Store, table: pd.DataFrame, captions: Mapping[int, str], words: Sequence[str], folder: Path
) -> pd.DataFrame:
    """Takes a table by rows of the store, the captions of those to show, and the page's title and lead."""
    sheet = pd.DataFrame(identifying_columns(store)).loc[table.index].join(table)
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
