"""Turns the text of a table's columns into values, each as its role requires."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pandas as pd

from octjax.common.text import half_width, single_spaced
from octjax.errors import InputError, some, warn
from octjax.ingest.checks.problems import Problems
from octjax.ingest.options import Options
from octjax.ingest.tables.cells import DITTO_MARK, ERROR_VALUE, Table
from octjax.ingest.tables.dates import (
    Dates,
    day_numbers,
    looks_like_dates,
    out_of_era,
    placeholders,
    possible_baselines,
    suggest_origin,
)
from octjax.ingest.tables.patients import one_spelling
from octjax.ingest.tables.roles import (
    BIRTH,
    EYES,
    TIMES,
    as_eye_words,
    assign_roles,
    holds_day_numbers,
    is_outcome,
)
from octjax.storage.roles import (
    DAYS_PER_UNIT,
    FILE_ROLES,
    FIRST_SLICES,
    SPACING_ROLES,
    column_name,
    iso_dates,
)
from octjax.storage.splits import MAX_GRADES
from octjax.storage.volumes import PLAUSIBLE_UM, is_plausible

logger = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MOST_DAYS = 1_000_000  # More than this is a date like 20210403, and no time since a baseline.
_BIRTH_DAYS = (-60 * 365, 50 * 365)  # From 1910 on, even 1970-01-01 is somebody's birthday.

NAMED_ROLES = ("patient_id", "site")
"""In these, NA may be North America, or somebody's initials."""

_NEVER_NAMES = ("NaN", "nan", "NULL", "null")
_FAULTS = {ERROR_VALUE: "is a spreadsheet's error", DITTO_MARK: "is a ditto mark"}

PLACEHOLDERS = ("-", "--", "–", "—", ".", "?", "none", "unknown", "missing")
"""These count as blank among numbers, dates and eyes. In a column of words they may be real values."""

_OTHER_MARK = {".": ",", ",": "."}


@dataclass(frozen=True)
class Parsed:
    rows: pd.DataFrame
    """Roles under their own names, with time as `day`, and labels. The index names each row's origin."""
    time: str | None
    """The role that time came from: "date" (`day` counts from 1970-01-01), or a unit such as "week"."""
    labels: dict[str, str]
    """The header of each label."""


class Numbers:
    """Reads the numeric columns of one table. A column has one decimal mark, never one for each row."""

    def __init__(self, table: Table, declared_mark: str | None) -> None:
        self._cells, self._typed = table.cells, table.typed
        self._declared_mark = declared_mark

    def parse(self, cells: pd.Series) -> pd.Series:
        """Returns floats, with NaN where a cell is no number."""
        point, comma = _as_numbers(cells, "."), _as_numbers(cells, ",")
        if cells.name in self._typed:
            return point
        if point.count() != comma.count():
            return max(point, comma, key=pd.Series.count)
        ambiguous = cells[point.notna() & comma.notna() & (point != comma)]
        if ambiguous.empty:
            return point
        if self._declared_mark:
            return point if self._declared_mark == "." else comma
        # 1.234 is a fraction unless the table has decimal commas; 1,234 must be decided by another column.
        has_comma = ambiguous.str.contains(",").any()
        if self._marks_elsewhere == {"."} or not (self._marks_elsewhere or has_comma):
            return point
        if self._marks_elsewhere == {","} and has_comma:
            return comma
        origin = ambiguous.index[0]
        raise InputError(
            f'{origin}, column "{cells.name}": {ambiguous.iloc[0]} could be {point[origin]:g} or '
            f"{comma[origin]:g}, and no other row decides it. Pass --decimal '.' or --decimal ','."
        )

    @cached_property
    def _marks_elsewhere(self) -> set[str]:
        """The decimal marks of those columns that can be read in only one way."""
        marks = set()
        for _, column in self._cells.items():
            values = without_placeholders(column.drop_duplicates()).dropna()
            fits = [mark for mark in _OTHER_MARK if _as_numbers(values, mark).notna().all()]
            if len(fits) == 1:
                marks.add(fits[0])
        return marks


def parse_table(
    table: Table,
    columns: Mapping[str, str],
    options: Options,
    problems: Problems,
    required: Sequence[str] = (),
) -> Parsed:
    """Parses a table and records bad cells in `problems`. The caller reports blank `required` roles."""
    return parse_columns(table, *assign_roles(table, columns, "--column"), options, problems, required)


def parse_columns(
    table: Table,
    roles: Mapping[str, str],
    labels: Mapping[str, str],
    options: Options,
    problems: Problems,
    required: Sequence[str] = (),
) -> Parsed:
    """As `parse_table`, given the header of each role and of each label."""
    report_faulty_cells(table, roles, labels.values(), options, problems)
    # A file's name may really have two spaces in a row.
    paths = [roles[role] for role in FILE_ROLES if role in roles]
    cells = {header: text if header in paths else single_spaced(text) for header, text in table.cells.items()}
    table = replace(table, cells=pd.DataFrame(cells))

    numbers, dates = Numbers(table, options.decimal), Dates(options.date_format, options.swapped_dates)
    rows = pd.DataFrame(index=table.cells.index)
    for role, header in roles.items():
        if role == "date":
            rows["day"] = _parse_visits(table.cells[header], dates, options.shifted_dates, problems)
        elif role in PLAUSIBLE_UM:
            rows[role] = _parse_spacing(role, table.cells[header], numbers, options, problems)
        else:
            text = with_names(table, header) if role in NAMED_ROLES else table.cells[header]
            rows["day" if role in TIMES else role] = _parse_role(role, text, numbers, problems)

    # A bad row, such as a footer of totals, must not decide what kind of label a column holds.
    good = ~problems.spoil(rows.index)
    for role in required:
        if role in rows:
            good = good & rows[role].notna().to_numpy()
    values = {
        name: _parse_label(table.cells.loc[good, header], numbers, dates, options)
        for name, header in labels.items()
    }
    report_label_blanks(table, {labels[name]: label for name, label in values.items()})
    values = {name: with_bad_rows(label, rows.index) for name, label in values.items()}
    time = next((role for role in TIMES if role in roles and rows["day"].notna().any()), None)
    return Parsed(rows.join(pd.DataFrame(values, rows.index)), time, dict(labels))


def with_bad_rows(label: pd.Series, index: pd.Index) -> pd.Series:
    """Extends a label to rows that will be dropped, without turning whole numbers or booleans into floats."""
    if label.dtype.kind in "ib":
        return label.reindex(index, fill_value=label.iloc[0])
    return label.reindex(index)


def _parse_role(role: str, cells: pd.Series, numbers: Numbers, problems: Problems) -> pd.Series:
    cells = without_placeholders(cells)
    if role in FILE_ROLES:
        return cells.str.replace("\\", "/")
    if role in ("patient_id", "group_id", "site"):
        rounded = cells[cells.str.fullmatch(r"\d(?:[.,]\d+)?E\+\d+")]
        problems.add_cells(rounded, "is an id that a spreadsheet has rounded. Export the column as text.")
    if role in ("patient_id", "group_id", "site", "protocol", "volume_pattern"):
        return cells.str.normalize("NFC")

    if role == "eye":
        values = as_eye_words(cells).map(EYES).astype("str")
        fault = "is not an eye. Write L/R, OS/OD or left/right, or leave it blank if unknown."
    elif role == "split":
        values = cells.str.lower().map(SPLIT_NAMES).astype("str")
        fault = "is not a split. Write train, val or test, or split anew with --split 70/15/15."
    elif role == "first_slice":
        values = cells.str.lower().where(lambda side: side.isin(FIRST_SLICES))
        fault = "is not the side at which a volume starts. Write superior or inferior, or leave it blank."
    else:
        values = numbers.parse(cells) * DAYS_PER_UNIT.get(role, 1.0)
        fault = f"is not a number. Write the {role} as a number, or leave it blank if unknown."
        if role in DAYS_PER_UNIT:
            remedy = f"is too many {role}s since a baseline. If the column holds dates, name it date."
            problems.add_cells(cells[values.abs() > MOST_DAYS], remedy)
    problems.add_cells(cells[cells.notna() & values.isna()], fault)
    return values


def _parse_spacing(
    role: str, cells: pd.Series, numbers: Numbers, options: Options, problems: Problems
) -> pd.Series:
    """Returns µm, also if the header names mm. An implausible size of pixel gives way to the flag's."""
    cells = without_placeholders(cells)
    values = numbers.parse(cells) * (1000 if "mm" in column_name(str(cells.name)).split("_") else 1)
    problems.add_cells(cells[cells.notna() & ~(values > 0)], "is not a spacing. Write it in µm, above zero.")
    if role not in SPACING_ROLES:  # Only maps need the distance between slices, and they check it.
        return values
    plausible = is_plausible(role, values)
    if options.source_spacing_um is None:
        fault = "is not a pixel's size in µm, which lies between {:g} and {:,g}.".format(*PLAUSIBLE_UM[role])
        remedy = "If it is in mm, multiply it by 1,000. Or give the true sizes with --source-spacing-um."
        problems.add_cells(cells[(values > 0) & ~plausible], f"{fault} {remedy}")
    return values.where(plausible)


def _parse_visits(cells: pd.Series, dates: Dates, shifted: bool, problems: Problems) -> pd.Series:
    """Returns the days of visits. Unless they are `shifted`, they must lie in the era of OCT."""
    cells = without_placeholders(cells)
    days = dates.parse(cells)
    no_date, fault = placeholders(days) & ~_kept_baselines(cells, days, shifted), "is not a date of a visit"
    remedy = "Write it like 2021-04-03, pass --date-format, or leave it blank."
    problems.add_cells(cells[cells.notna() & days.isna()], f"{fault}. {remedy}")
    baseline, placeholder = possible_baselines(days), f"{fault}, but a placeholder for none. Leave it blank"
    problems.add_cells(cells[no_date & ~baseline], f"{placeholder}.")
    remedy = "or pass --shifted-dates if the dates were shifted to that baseline."
    problems.add_cells(cells[no_date & baseline], f"{placeholder}, {remedy}")

    impossible, numbered = out_of_era(days) & ~no_date & (not shifted), day_numbers(cells).notna()
    fault += ": it lies in the future or before OCT existed"
    if (impossible & numbered).any():
        origin = dates.origin or "Excel's origin"
        problems.add_cells(
            cells[impossible & numbered], f"{fault}, counted from {origin}. {suggest_origin(cells)}"
        )
    remedy = "Mend it, or pass --shifted-dates if the dates are meant so, as when shifted to hide identities."
    problems.add_cells(cells[impossible & ~numbered], f"{fault}. {remedy}")
    return days.mask(no_date | impossible)


def _kept_baselines(cells: pd.Series, days: pd.Series, shifted: bool) -> pd.Series:
    """Returns a mask of the placeholders that count as dates, since the dates are `shifted`."""
    kept = possible_baselines(days) & shifted
    if kept.any():
        warn(
            f'{kept.idxmax()}, column "{cells.name}": {cells[kept].iloc[0]!r} is kept as a shifted date '
            f"({kept.sum():,} in all), though it is often a placeholder. Leave it blank where it means none."
        )
    return kept


def _label_dates(cells: pd.Series, dates: Dates, shifted: bool) -> pd.Series | None:
    """Returns dates as ISO text, without any placeholders, or None if the cells are not all dates."""
    days = dates.parse(cells)
    if days.count() < cells.count():
        return None
    no_date = placeholders(days)
    if BIRTH.search(column_name(str(cells.name))):
        no_date &= ~days.between(*_BIRTH_DAYS)
    elif shifted:
        no_date &= ~_kept_baselines(cells, days, shifted)
    elif len(odd := cells[out_of_era(days) & ~no_date & day_numbers(cells).notna()]):
        warn(
            f'{odd.index[0]}, column "{cells.name}": as a date, {odd.iloc[0]} would lie in the future or '
            f"before OCT existed, so the column is kept as numbers. {suggest_origin(cells)}"
        )
        return None
    if len(nones := cells[no_date]):
        warn(
            f'{nones.index[0]}, column "{cells.name}": {nones.iloc[0]!r} is a placeholder for no date, and '
            f"is read as blank ({len(nones):,} in all)."
        )
    return iso_dates(days.mask(no_date)).astype("str")


def _parse_label(cells: pd.Series, numbers: Numbers, dates: Dates, options: Options) -> pd.Series:
    """Returns numbers or booleans if all cells are such, dates as ISO text, and other text as written."""
    filled = without_placeholders(cells)
    count = filled.count()
    if count == 0:
        return cells if cells.count() else cells.astype(float)

    truth = filled.str.lower().map({"true": 1.0, "false": 0.0}).astype(float)
    if truth.count() == count:
        return truth.astype(bool) if count == len(cells) else truth

    dated = "date" in column_name(str(cells.name)).split("_") or looks_like_dates(filled)
    dated = dated or holds_day_numbers(filled)
    if dated and (written := _label_dates(filled, dates, options.shifted_dates)) is not None:
        return written

    # Codes with leading zeros, or more digits than a float holds, are text.
    if not filled.str.fullmatch(r"0\d+|\d{16,}").any():
        values = numbers.parse(filled)
        if values.count() == count:
            nones = cells[cells.str.lower() == "none"]
            if len(nones) and values.dropna().isin(range(1, MAX_GRADES)).all():
                fault = (
                    f'{nones.index[0]}, column "{cells.name}": {nones.iloc[0]!r} among numbers that lack 0 '
                    f"may be the lowest grade ({len(nones):,} in all). Write that as 0."
                )
                options.stop_unless_accepted("blanks", fault, "it means no label")
            whole = count == len(cells) and (values % 1 == 0).all() and values.abs().max() < 2**53
            return values.astype("int64") if whole else values
        if values.count() > count / 2:
            words = filled[values.isna()].dropna()
            warn(
                f'{words.index[0]}, column "{cells.name}": {words.iloc[0]!r} is not a number, so the column '
                f"is kept as text. To use it as numbers, mend or blank such cells ({len(words):,} in all)."
            )
    return one_spelling(cells.str.normalize("NFC"), options.similar_ids)


def report_faulty_cells(
    table: Table, roles: Mapping[str, str], labels: Iterable[str], options: Options, problems: Problems
) -> None:
    """Records formulas without a value as errors, and tells of error values and ditto marks.

    A ditto mark stops the reading. So does an error where a blank is more than unknown: no event, say.
    """
    headers = list(dict.fromkeys([*roles.values(), *labels]))
    for header in headers:
        for origin, address in table.unsaved.get(header, {}).items():
            remedy = "Open the workbook in a spreadsheet program and save it, which calculates them all."
            problems.add(str(origin), f"the formula in {address} has no saved value. {remedy}", header)
    found = {header: _blanked(table, header) for header in headers}
    of_splits = [roles.get("group_id"), roles.get("split")]
    for pattern, fault in _FAULTS.items():
        places, stops = [], []
        for header, cells in found.items():
            for origin, text in cells[cells.str.fullmatch(pattern)].items():
                places.append(f'{origin}, column "{header}"{_address(table, header, str(origin))}: {text!r}')
                if pattern == DITTO_MARK or header in of_splits or is_outcome(header):
                    stops.append(places[-1])
        if stops:
            message = f"{stops[0]} {fault} ({len(stops):,} in all). Write the values out."
            options.stop_unless_accepted("blanks", message, "such a cell means the same as an empty one")
        if places:
            others = f" So are {some(places[1:], '; ')}." if places[1:] else ""
            warn(f"{places[0]} {fault}, and is read as blank ({len(places):,} in all).{others}")


def refuse_faulty_cells(table: Table, header: str, problems: Problems) -> None:
    """Records error values and ditto marks as errors, for a column in which a blank has a meaning."""
    cells = _blanked(table, header).rename(header)
    problems.add_cells(cells[cells.str.fullmatch("|".join(_FAULTS))], "stands for a value. Write that out.")


def with_names(table: Table, header: str) -> pd.Series:
    """Returns a column of ids or sites, in which words such as NA are kept."""
    blanked = _blanked(table, header)
    kept = blanked[blanked.str.fullmatch("(?i)na|nan|nat|null") & ~blanked.isin(_NEVER_NAMES)]
    if len(kept):
        warn(
            f'{kept.index[0]}, column "{header}": {kept.iloc[0]!r} is kept as a name ({len(kept):,} in all). '
            "If it means unknown, leave those cells blank."
        )
    return table.cells[header].fillna(kept)


def report_label_blanks(table: Table, labels: Mapping[str, pd.Series]) -> None:
    """Counts the words that became blanks, given the parsed labels by header."""
    counts, among_words = [], False
    for header, label in labels.items():
        cells = table.cells.loc[label.index[label.isna()], header]
        if cells.empty:
            continue
        blanked = _blanked(table, header).reindex(cells.index).dropna()
        words = pd.concat(
            [blanked[~blanked.str.fullmatch("|".join(_FAULTS))], cells[cells.str.lower().isin(PLACEHOLDERS)]]
        )
        if len(words):
            counts.append(f'{len(words):,} in "{header}" ({some(list(map(repr, words.unique())))})')
            among_words |= label.dtype == "str" and bool(words.str.contains("[A-Za-z]").any())
    if counts:
        message = f"{table.name}: some cells are read as blank, so have no label: {some(counts, '; ')}."
        if among_words:
            warn(f"{message} If such a word is a class, give it another name.")
        else:
            logger.info(message)


def _blanked(table: Table, header: str) -> pd.Series:
    cells = table.blanked.get(header, pd.Series(dtype="str"))
    # Its row may have been dropped as empty, or its column replaced by a field of the paths.
    return cells[table.cells[header].isna().reindex(cells.index, fill_value=False)] if len(cells) else cells


def _address(table: Table, header: str, origin: str) -> str:
    return f" (cell {table.letters[header]}{origin.rpartition(' ')[2]})" if header in table.letters else ""


def without_placeholders(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.str.lower().isin(PLACEHOLDERS))


def _as_numbers(cells: pd.Series, mark: str) -> pd.Series:
    groups = f"[{_OTHER_MARK[mark]} '’\u00a0\u202f]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{3}})+)"
    number = rf"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]{{1,2}})?"
    text = half_width(cells).str.replace("−", "-")
    text = text.where(text.str.fullmatch(number))
    return text.str.replace(groups, "", regex=True).str.replace(mark, ".").astype(float)
