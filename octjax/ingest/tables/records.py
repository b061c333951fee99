"""Reads a table of labels, such as an export of the health record."""

from dataclasses import dataclass, field, replace

import pandas as pd

from octjax.common.files import Location
from octjax.common.text import single_spaced
from octjax.errors import InputError, some
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.tables.assigning import TIMES, assign_roles, check_headers
from octjax.ingest.tables.blanks import refuse_faulty_cells
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.columns import parse_columns
from octjax.ingest.tables.lookalikes import BOTH_EYES, as_eye_words, role_by_content, times_no_visit
from octjax.ingest.tables.table import read_table
from octjax.storage.roles import column_name

FLAG = "--label-column"


@dataclass(frozen=True)
class Records:
    """A table of labels, with the roles that tie it to scans."""

    name: str
    rows: pd.DataFrame
    time: str | None
    labels: list[str]
    unused: dict[str, str] = field(default_factory=dict)
    """By header, the role that a column seems to hold, where the table gives no eye or no time."""


def read_records(source: Location, options: Options) -> Records:
    problems = Problems()
    table = read_table(source, options.label_columns, options, problems)
    check_headers([table], options.label_columns, FLAG)
    roles, labels = assign_roles(table, options.label_columns, FLAG)
    if "protocol" in roles:  # It does not tie a record to a scan, so here it can only be a label.
        labels["protocol"] = roles.pop("protocol")
    if "patient_id" not in roles and "path" not in roles:
        raise InputError(
            f"{table.name} gives no patient_id; it has {table.headers()}. "
            f"Name its column with {FLAG} patient_id=HEADER."
        )
    if not labels:
        raise InputError(f"{table.name} has no labels: all its columns ({table.headers()}) are roles.")
    kept = _kept_labels(table, labels, options)

    # Read as a blank, a spoilt eye or time would make its record hold for all.
    for header in (roles[role] for role in ("eye", "slice", *TIMES) if role in roles):
        refuse_faulty_cells(table, header, problems)
    cells = table.cells.copy()
    if eye := roles.get("eye"):
        cells[eye] = cells[eye].mask(as_eye_words(single_spaced(cells[eye])).isin(BOTH_EYES))
    parsed = parse_columns(replace(table, cells=cells), roles, kept, options, problems)
    problems.settle(parsed.rows.index, options.skip_bad)
    rows = parsed.rows[~problems.spoil(parsed.rows.index)].rename_axis("_origin").reset_index()

    has_eyes, unused = eye is not None and table.cells[eye].notna().any(), {}
    for header in labels.values() if not (has_eyes and parsed.time) else ():
        found = role_by_content(single_spaced(table.cells[header]))
        if found and not (has_eyes if found == "eye" else parsed.time):
            unused[header] = found
    sides = [header for header, role in unused.items() if role == "eye"]
    keys = [cells[roles[role]] for role in ("patient_id", "path", "site", "eye") if role in roles]
    by_eye = cells.groupby([*keys, *(cells[header] for header in sides)], dropna=False)
    unused = {
        header: role
        for header, role in unused.items()
        # A table of nothing but, say, each patient's study eye has no label that could go astray.
        if [header] != list(kept.values())
        and (role == "eye" or by_eye[header].nunique().max() > 1 or not times_no_visit(header, role, labels))
    }
    return Records(table.name, rows, parsed.time, list(kept), unused)


def _kept_labels(table: Table, labels: dict[str, str], options: Options) -> dict[str, str]:
    chosen = options.keep_labels
    names = [column_name(name) for name in (chosen.split(",") if isinstance(chosen, str) else chosen)]
    if unknown := [name for name in names if name not in labels]:
        raise InputError(
            f"--keep-labels names {unknown[0]!r}, but the labels of {table.name} are {some(list(labels))}."
        )
    return {name: header for name, header in labels.items() if name in names or not names}
