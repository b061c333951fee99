"""Decides which of a table's columns has each role, and which are labels."""

from collections.abc import Mapping, Sequence

import pandas as pd

from octjax.errors import InputError
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.lookalikes import BIRTH, mapping
from octjax.storage.roles import DAYS_PER_UNIT, NOT_LABELS, ROLES, column_name

TIMES = ("date", *DAYS_PER_UNIT)
_LAST_IN_CALENDAR = {"day": 366, "week": 53, "month": 12}
_YEAR = {"year", "yr", "yyyy", "yy"}


def check_headers(tables: Sequence[Table], columns: Mapping[str, str], flag: str) -> None:
    """Refuses a mapped header that none of the tables has. A typing error would otherwise go unseen."""
    for role, header in columns.items():
        if not any(table.header(header) for table in tables):
            has = (
                f"{tables[0].name} has {tables[0].headers()}"
                if tables
                else "A folder or a scan has no headers"
            )
            raise InputError(f'{mapping(flag, role, header)}: there is no column "{header}". {has}.')


def assign_roles(
    table: Table, columns: Mapping[str, str], flag: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the header of each role, and the header of each label. `flag` is the one that maps columns."""
    headers = {column_name(header): header for header in table.cells}
    chosen = {}
    for role, header in columns.items():
        if column_name(header) in headers:
            chosen[role] = headers[column_name(header)]
        elif role not in headers or role not in ROLES:  # One of several sources may use the role's own name.
            raise InputError(f'{table.name} has no column "{header}". It has {table.headers()}.')
    roles = {
        name: header for name, header in headers.items() if name in ROLES and header not in chosen.values()
    }
    roles |= chosen

    times = [role for role in TIMES if role in roles]
    filled = [role for role in times if table.is_filled(roles[role])]
    wanted = [role for role in times if role in chosen] or filled
    if "date" not in wanted:
        for role in reversed(wanted):
            if role not in chosen:
                _refuse_calendar(table, role, roles[role], flag)
        if len(wanted) > 1:
            raise InputError(
                f"{table.name} gives time as {' and '.join(wanted)}. Say which is the time since the "
                f"patient's baseline, like {mapping(flag, wanted[0], roles[wanted[0]])}."
            )
    roles = {role: header for role, header in roles.items() if role not in times or role in wanted[:1]}

    labels = {
        f"{name}_original" if name in NOT_LABELS else name: header
        for name, header in headers.items()
        if header not in roles.values() and (name not in times or name in filled)
    }
    return roles, labels


def _refuse_calendar(table: Table, role: str, header: str, flag: str) -> None:
    """Refuses a day, week or month that could be the calendar's, as a column of years stands beside it."""

    def numbers(name: str) -> pd.Series:
        return pd.to_numeric(table.cells[name], errors="coerce").dropna()

    def holds_years(other: str) -> bool:
        name = column_name(other)
        if name in _YEAR:
            return len(numbers(other)) > 0
        named = bool(_YEAR & set(name.split("_"))) and not BIRTH.search(name)
        return named and bool(numbers(other).between(1900, 2200).mean() > 0.5)

    # A few values may be a code for unknown, such as 0 or 99.
    if not numbers(header).between(1, _LAST_IN_CALENDAR[role]).mean() > 0.9:
        return
    for other in table.cells:
        if holds_years(other):
            raise InputError(
                f'{table.name}: "{header}" is ambiguous. Beside "{other}" it could be a {role} of the '
                f"calendar, or the {role}s since the patient's baseline. If it is the calendar's, join them "
                f"in a column named date, like 2021-04-01. Otherwise pass {mapping(flag, role, header)}."
            )
