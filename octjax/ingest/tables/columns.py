"""Turns the text of a table's columns into values, each as its role requires.

It tells the user of cells that held something but are read as blank.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import pandas as pd

from octjax.common.text import half_width, single_spaced
from octjax.errors import InputError, some, warn
from octjax.ingest.checks.problems import Problems
from octjax.ingest.options import Options
from octjax.ingest.tables import dates
from octjax.ingest.tables.cells import DITTO_MARK, ERROR_VALUE, Table
from octjax.ingest.tables.patients import one_spelling
from octjax.ingest.tables.roles import (
    BIRTH,
    EYES,
    TIMES,
    as_eye_words,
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


_NEVER_NAMES = ("NaN", "nan", "NULL", "null")
FAULTS = {ERROR_VALUE: "is a spreadsheet's error", DITTO_MARK: "is a ditto mark"}

PLACEHOLDERS = ("-", "--", "–", "—", ".", "?", "none", "unknown", "missing")
"""These count as blank among numbers, dates and eyes. In a column of words they may be real values."""

_OTHER_MARK = {".": ",", ",": "."}


class ColumnParser:
    """Parses the columns of one table, and records its bad cells in `problems`."""

    def __init__(self, table: Table, roles: Mapping[str, str], options: Options, problems: Problems) -> None:
        """`roles` has the header of each role."""
        # A file's name may really have two spaces in a row.
        paths = [roles[role] for role in FILE_ROLES if role in roles]
        cells = {name: text if name in paths else single_spaced(text) for name, text in table.cells.items()}
        self._table = replace(table, cells=pd.DataFrame(cells))
        self._roles, self._options, self._problems = roles, options, problems
        self._dates = dates.Dates(options.date_format, options.swapped_dates)

    def parse(self, labels: Mapping[str, str], need_paths: bool = False) -> tuple[pd.DataFrame, str | None]:
        """Returns the roles and the labels under their own names, and the role that the time came from.

        The time is the column `day`. It counts from 1970-01-01 if it came from "date", and not from a unit
        such as "week". The index names each row's origin. The caller reports blank paths.
        """
        self._report_faulty_cells(labels.values())
        cells = self._table.cells
        rows = pd.DataFrame(index=cells.index)
        for role, header in self._roles.items():
            text = self._with_names(header) if role in ("patient_id", "site") else cells[header]
            rows["day" if role in TIMES else role] = self._role(role, without_placeholders(text))

        # A bad row, such as a footer of totals, must not decide what kind of label a column holds.
        good = ~self._problems.spoil(rows.index)
        if need_paths and "path" in rows:
            good = good & rows["path"].notna().to_numpy()
        values = {name: self._label(cells.loc[good, header]) for name, header in labels.items()}
        self._report_label_blanks({labels[name]: label for name, label in values.items()})
        values = {name: with_bad_rows(label, rows.index) for name, label in values.items()}
        time = next((role for role in TIMES if role in self._roles and rows["day"].notna().any()), None)
        return rows.join(pd.DataFrame(values, rows.index)), time

    def _role(self, role: str, cells: pd.Series) -> pd.Series:
        bad = self._problems.add_cells
        if role == "date":
            return self._visits(cells)
        if role in PLAUSIBLE_UM:
            return self._spacing(role, cells)
        if role in FILE_ROLES:
            return cells.str.replace("\\", "/")
        if role in ("patient_id", "group_id", "site"):
            rounded = cells[cells.str.fullmatch(r"\d(?:[.,]\d+)?E\+\d+")]
            bad(rounded, "is an id that a spreadsheet has rounded. Export the column as text.")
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
            values = self._numbers(cells) * DAYS_PER_UNIT.get(role, 1.0)
            fault = f"is not a number. Write the {role} as a number, or leave it blank if unknown."
            if role in DAYS_PER_UNIT:
                remedy = f"is too many {role}s since a baseline. If the column holds dates, name it date."
                bad(cells[values.abs() > MOST_DAYS], remedy)
        bad(cells[cells.notna() & values.isna()], fault)
        return values

    def _spacing(self, role: str, cells: pd.Series) -> pd.Series:
        """Returns µm, also if the header names mm. An implausible size of pixel gives way to the flag's."""
        bad, in_mm = self._problems.add_cells, "mm" in column_name(str(cells.name)).split("_")
        values = self._numbers(cells) * (1000 if in_mm else 1)
        bad(cells[cells.notna() & ~(values > 0)], "is not a spacing. Write it in µm, above zero.")
        if role not in SPACING_ROLES:  # Only maps need the distance between slices, and they check it.
            return values
        plausible, (least, most) = is_plausible(role, values), PLAUSIBLE_UM[role]
        if self._options.source_spacing_um is None:
            fault = f"is not a pixel's size in µm, which lies between {least:g} and {most:,g}."
            remedy = "If it is in mm, multiply it by 1,000. Or give the true sizes with --source-spacing-um."
            bad(cells[(values > 0) & ~plausible], f"{fault} {remedy}")
        return values.where(plausible)

    def _visits(self, cells: pd.Series) -> pd.Series:
        """Returns the days of visits. Unless they were shifted, they must lie in the era of OCT."""
        days, bad, fault = self._dates.parse(cells), self._problems.add_cells, "is not a date of a visit"
        no_date, baseline = self._placeholders(cells, days), dates.possible_baselines(days)
        remedy = "Write it like 2021-04-03, pass --date-format, or leave it blank."
        bad(cells[cells.notna() & days.isna()], f"{fault}. {remedy}")
        placeholder = f"{fault}, but a placeholder for none. Leave it blank"
        bad(cells[no_date & ~baseline], f"{placeholder}.")
        remedy = "or pass --shifted-dates if the dates were shifted to that baseline."
        bad(cells[no_date & baseline], f"{placeholder}, {remedy}")

        impossible = dates.out_of_era(days) & ~no_date & (not self._options.shifted_dates)
        fault += ": it lies in the future or before OCT existed"
        if (numbered := impossible & dates.day_numbers(cells).notna()).any():
            origin = self._dates.origin or "Excel's origin"
            bad(cells[numbered], f"{fault}, counted from {origin}. {dates.suggest_origin(cells)}")
        remedy = "pass --shifted-dates if the dates are meant so, as when shifted to hide identities."
        bad(cells[impossible & ~numbered], f"{fault}. Mend it, or {remedy}")
        return days.mask(no_date | impossible)

    def _placeholders(self, cells: pd.Series, days: pd.Series) -> pd.Series:
        """Returns a mask of the days that stand for no date. One that dates were shifted to is none such."""
        kept = dates.possible_baselines(days) & self._options.shifted_dates
        if kept.any():
            warn(
                f"{_first(cells[kept])} is kept as a shifted date ({kept.sum():,} in all), though it is "
                "often a placeholder. Leave it blank where it means none.",
                "shifted-date",
            )
        return dates.placeholders(days) & ~kept

    def _label_dates(self, cells: pd.Series) -> pd.Series | None:
        """Returns dates as ISO text, without any placeholders, or None if the cells are not all dates."""
        days = self._dates.parse(cells)
        if days.count() < cells.count():
            return None
        no_date = dates.placeholders(days)
        if BIRTH.search(column_name(str(cells.name))):
            no_date &= ~days.between(*_BIRTH_DAYS)
        elif self._options.shifted_dates:
            no_date = self._placeholders(cells, days)
        elif len(odd := cells[dates.out_of_era(days) & ~no_date & dates.day_numbers(cells).notna()]):
            warn(
                f'{odd.index[0]}, column "{cells.name}": as a date, {odd.iloc[0]} would lie in the future or '
                f"before OCT existed, so the column is kept as numbers. {dates.suggest_origin(cells)}",
                "not-dates",
            )
            return None
        if len(nones := cells[no_date]):
            warn(
                f"{_first(nones)} is a placeholder for no date, and is read as blank "
                f"({len(nones):,} in all).",
                "placeholder-date",
            )
        return iso_dates(days.mask(no_date)).astype("str")

    def _label(self, cells: pd.Series) -> pd.Series:
        """Returns numbers or booleans if all cells are such, dates as ISO text, and other text as written."""
        filled = without_placeholders(cells)
        if (count := filled.count()) == 0:
            return cells if cells.count() else cells.astype(float)

        truth = filled.str.lower().map({"true": 1.0, "false": 0.0}).astype(float)
        if truth.count() == count:
            return truth.astype(bool) if count == len(cells) else truth

        dated = "date" in column_name(str(cells.name)).split("_") or dates.looks_like_dates(filled)
        if (dated or holds_day_numbers(filled)) and (written := self._label_dates(filled)) is not None:
            return written

        # Codes with leading zeros, or more digits than a float holds, are text.
        if not filled.str.fullmatch(r"0\d+|\d{16,}").any():
            values = self._numbers(filled)
            if values.count() == count:
                nones = cells[cells.str.lower() == "none"]
                if len(nones) and values.dropna().isin(range(1, MAX_GRADES)).all():
                    fault = f"among numbers that lack 0 may be the lowest grade ({len(nones):,} in all)"
                    fault = f"{_first(nones)} {fault}. Write that as 0."
                    self._options.stop_unless_accepted("blanks", fault, "it means no label")
                whole = count == len(cells) and (values % 1 == 0).all() and values.abs().max() < 2**53
                return values.astype("int64") if whole else values
            if values.count() > count / 2:
                words = filled[values.isna()].dropna()
                warn(
                    f"{_first(words)} is not a number, so the column is kept as text. To use it as numbers, "
                    f"mend or blank such cells ({len(words):,} in all).",
                    "text-in-numbers",
                )
        return one_spelling(cells.str.normalize("NFC"), self._options.similar_ids)

    def _numbers(self, cells: pd.Series) -> pd.Series:
        """Returns floats, with NaN where a cell is no number. A column has one decimal mark for all rows."""
        point, comma = _as_numbers(cells, "."), _as_numbers(cells, ",")
        if cells.name in self._table.typed:
            return point
        if point.count() != comma.count():
            return max(point, comma, key=pd.Series.count)
        ambiguous = cells[point.notna() & comma.notna() & (point != comma)]
        if ambiguous.empty or self._options.decimal:
            return comma if len(ambiguous) and self._options.decimal == "," else point
        # 1.234 is a fraction unless the table has decimal commas; 1,234 must be decided by another column.
        has_comma = ambiguous.str.contains(",").any()
        if self._marks_elsewhere == {"."} or not (self._marks_elsewhere or has_comma):
            return point
        if self._marks_elsewhere == {","} and has_comma:
            return comma
        origin = ambiguous.index[0]
        raise InputError(
            f'{origin}, column "{cells.name}": {ambiguous.iloc[0]} could be {point[origin]:g} or '
            f"{comma[origin]:g}, and no other row decides it. Pass --decimal '.' or --decimal ','.",
            "ambiguous-decimal",
        )

    @cached_property
    def _marks_elsewhere(self) -> set[str]:
        """The decimal marks of those columns that can be read in only one way."""
        columns = (without_placeholders(x.drop_duplicates()).dropna() for _, x in self._table.cells.items())
        fits = ([mark for mark in _OTHER_MARK if _as_numbers(x, mark).notna().all()] for x in columns)
        return {marks[0] for marks in fits if len(marks) == 1}

    def _with_names(self, header: str) -> pd.Series:
        """Returns a column of ids or sites, in which NA may be North America or somebody's initials."""
        blanked = self._table.blanked_in(header)
        if len(kept := blanked[blanked.str.fullmatch("(?i)na|nan|nat|null") & ~blanked.isin(_NEVER_NAMES)]):
            remedy = "If it means unknown, leave those cells blank."
            warn(f"{_first(kept)} is kept as a name ({len(kept):,} in all). {remedy}", "missing-word")
        return self._table.cells[header].fillna(kept)

    def _report_faulty_cells(self, labels: Iterable[str]) -> None:
        """Records formulas without a value as errors, and tells of error values and ditto marks.

        A ditto mark stops the reading. So does an error where a blank is more than unknown: no event, say.
        """
        table, of_splits = self._table, [self._roles.get("group_id"), self._roles.get("split")]
        found = {header: table.blanked_in(header) for header in (*self._roles.values(), *labels)}
        for header in found:
            for origin, address in table.unsaved.get(header, {}).items():
                remedy = "Open the workbook in a spreadsheet program and save it, which calculates them all."
                self._problems.add(origin, f"the formula in {address} has no saved value. {remedy}", header)
        for pattern, fault in FAULTS.items():
            places, stops = [], []
            for header, cells in found.items():
                for origin, text in cells[cells.str.fullmatch(pattern)].items():
                    cell = f" (cell {table.letters.get(header)}{origin.split()[-1]})" * bool(table.letters)
                    places.append(f'{origin}, column "{header}"{cell}: {text!r}')
                    if pattern == DITTO_MARK or header in of_splits or is_outcome(header):
                        stops.append(places[-1])
            if stops:
                message = f"{stops[0]} {fault} ({len(stops):,} in all). Write the values out."
                self._options.stop_unless_accepted(
                    "blanks", message, "such a cell means the same as an empty one"
                )
            if places:
                others = f" So are {some(places[1:], '; ')}." if places[1:] else ""
                warn(
                    f"{places[0]} {fault}, and is read as blank ({len(places):,} in all).{others}",
                    "missing-word",
                )

    def _report_label_blanks(self, labels: Mapping[str, pd.Series]) -> None:
        """Counts the words that became blanks, given the parsed labels by header."""
        table, counts, among_words = self._table, [], False
        for header, label in labels.items():
            if len(cells := table.cells.loc[label.index[label.isna()], header]):
                blanked = table.blanked_in(header).reindex(cells.index).dropna()
                placeholders = cells[cells.str.lower().isin(PLACEHOLDERS)]
                if len(words := pd.concat([blanked[~blanked.str.fullmatch("|".join(FAULTS))], placeholders])):
                    counts.append(f'{len(words):,} in "{header}" ({some(list(map(repr, words.unique())))})')
                    among_words |= label.dtype == "str" and bool(words.str.contains("[A-Za-z]").any())
        message = f"{table.name}: some cells are read as blank, so have no label: {some(counts, '; ')}."
        if among_words:
            warn(f"{message} If such a word is a class, give it another name.", "missing-word")
        elif counts:
            logger.info(message)


def _first(cells: pd.Series) -> str:
    """Names the first of these cells for a message."""
    return f'{cells.index[0]}, column "{cells.name}": {cells.iloc[0]!r}'


def with_bad_rows(label: pd.Series, index: pd.Index) -> pd.Series:
    """Extends a label to rows that will be dropped, without turning whole numbers or booleans into floats."""
    if label.dtype.kind in "ib":
        return label.reindex(index, fill_value=label.iloc[0])
    return label.reindex(index)


def without_placeholders(cells: pd.Series) -> pd.Series:
    return cells.mask(cells.str.lower().isin(PLACEHOLDERS))


def _as_numbers(cells: pd.Series, mark: str) -> pd.Series:
    groups = f"[{_OTHER_MARK[mark]} '’\u00a0\u202f]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{3}})+)"
    number = rf"[+-]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]{{1,2}})?"
    text = half_width(cells).str.replace("−", "-")
    text = text.where(text.str.fullmatch(number))
    return text.str.replace(groups, "", regex=True).str.replace(mark, ".").astype(float)
