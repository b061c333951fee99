"""Calendar dates in their usual spellings. The order of day and month is decided once for a column."""

import re
from datetime import date, datetime, timedelta
from itertools import chain

import pandas as pd

from octjax.common.text import half_width
from octjax.errors import BadOption, InputError

EPOCH = date(1970, 1, 1)
FIRST_OCT = date(1991, 1, 1)
ORIGINS = {
    "excel": date(1899, 12, 30),
    "excel1904": date(1904, 1, 1),
    "sas": date(1960, 1, 1),
    "stata": date(1960, 1, 1),
    "epic": date(1840, 12, 31),
    "unix": EPOCH,
}
"""Day zero of the programs that write a date as a number of days."""

_NULL_DATES = {*ORIGINS.values(), date(1901, 1, 1), date(1969, 12, 31), date(1980, 1, 1), date(2099, 12, 31)}
_ZERO_DATE = r"0000 ?00 ?00|00 00 0000|1900 01 00|0?0 0?1 1900|0?1 0?0 1900"

_DATELIKE = r"(?i)(?:[a-z]+|\d{1,4}) (?:[a-z]+|\d{1,2}) \d{1,4}|\d{1,2}[a-z]{3}\d{2,4}"

# Formats of text whose separators have become single spaces.
_UNAMBIGUOUS = (
    *("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
    *("%d %b %y", "%d %B %y", "%b %d %y", "%d%b%Y", "%d%b%y"),
)
_ORDERS = {
    "day first": ("%d %m %Y", "%d %m %y"),
    "month first": ("%m %d %Y", "%m %d %y"),
    "year first": ("%y %m %d",),
}

_CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,:]\d+)?)?"
_AFTER_CLOCK = (
    r" ?(?:[ap]\.?m\.?)? ?(?:[a-z]{1,5}|[a-z]+/[\w/-]+)? ?(?:[+-][\d:]+)?(?: [a-z]{3,5}| ?[(\[].*[)\]])?"
)
_BEFORE_CLOCK = r"(?:T|,? +(?:at |- )?|[:_])"
_TIMES_OF_DAY = {
    rf"{_BEFORE_CLOCK}{_CLOCK}{_AFTER_CLOCK}$": "",
    rf"^{_CLOCK}(?: ?[ap]m)?,? ": "",
    rf" {_CLOCK}{_AFTER_CLOCK}( \d{{4}})$": r"\1",  # Sat Apr 03 10:00:00 GMT 2021
    # 10.30, 10h30 and 1030 are times only after a whole date.
    rf"^(\d{{1,4}}[-/.][^\W_]+[-/.]\d{{1,4}}|(?:[a-z]+,? )?\w+ \w+,? \d{{4}}|\d{{8}}){_BEFORE_CLOCK}"
    rf"\d{{1,2}}(?:[.h-]?\d\d){{0,2}}(?:[.,]\d+)?{_AFTER_CLOCK}$": r"\1",
}
_WEEKDAY = r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "


def is_placeholder(date: date) -> bool:
    """Whether this is what a database, a device or an anonymiser writes for no date, such as 1900-01-01."""
    day = date.date() if isinstance(date, datetime) else date
    return not 1900 < day.year <= 2200 or day in _NULL_DATES


def placeholders(days: pd.Series) -> pd.Series:
    """Returns a mask of the days since 1970 that stand for no date."""
    distinct = days.dropna().unique()
    return days.isin([day for day in distinct if is_placeholder(EPOCH + timedelta(days=day))])


def possible_baselines(days: pd.Series) -> pd.Series:
    """Returns a mask of the placeholders, such as 1970-01-01, to which real dates may have been shifted.

    One that lies over ten years from all the other dates is no baseline of theirs.
    """
    real = days[~placeholders(days)].dropna()
    candidates = [(day - EPOCH).days for day in _NULL_DATES if day.year > 1900]
    return days.isin([day for day in candidates if real.empty or (real - day).abs().min() <= 3653])


def out_of_era(days: pd.Series) -> pd.Series:
    """Returns a mask of the days since 1970 that lie before OCT existed, or in the future."""
    tomorrow = (date.today() - EPOCH).days + 1  # It is that already in some time zones.
    return (days < (FIRST_OCT - EPOCH).days) | (days > tomorrow)


def swapped(days: pd.Series) -> pd.Series:
    """Returns the days since 1970 with day and month exchanged, or NaN where the day is above 12."""

    def swap(day: float) -> float:
        read = EPOCH + timedelta(days=day)
        return (date(read.year, read.day, read.month) - EPOCH).days if read.day <= 12 else float("nan")

    return days.map({day: swap(day) for day in days.dropna().unique()}).astype(float)


def settle_swapped(days: pd.Series, swapped_dates: str | None, fault: str) -> pd.Series:
    """Returns days that seem to be swapped as --swapped-dates says, or stops with the `fault`."""
    if swapped_dates is None:
        raise InputError(
            f"{fault} Pass --swapped-dates mend to swap them back, or --swapped-dates keep.", "swapped-dates"
        )
    return swapped(days) if swapped_dates == "mend" else days


def day_numbers(cells: pd.Series) -> pd.Series:
    """Returns the whole days of cells such as 44289.75. Five digits reach from 1927 to 2173 in Excel."""
    return cells.where(cells.str.fullmatch(r"[1-9][0-9]{4}(?:[.,][0-9]+)?")).str[:5].astype(float)


def suggest_origin(cells: pd.Series) -> str:
    """Returns advice for day numbers, with each origin that would make them all dates of visits."""
    numbers = day_numbers(cells).dropna()
    choices = [
        f"{name} (which makes {numbers.iloc[0]:.0f} {origin + timedelta(days=numbers.iloc[0])})"
        for name, origin in ORIGINS.items()
        if name != "stata" and not out_of_era(numbers + (origin - EPOCH).days).any()
    ]
    return f"Name the origin with --date-format {' or '.join(choices) or repr('days since YYYY-MM-DD')}."


def looks_like_dates(cells: pd.Series) -> bool:
    distinct = cells.dropna().drop_duplicates()
    # The first cell rules out most columns at little cost.
    return bool(len(distinct)) and all(
        date_words(part).str.fullmatch(_DATELIKE).all() for part in (distinct[:1], distinct)
    )


def could_be_dates(cells: pd.Series) -> pd.Series:
    """Returns a mask of the cells that are written dates in some order of day, month and year."""
    formats = (*_UNAMBIGUOUS, *chain(*_ORDERS.values()))
    return _read(date_words(cells), formats).fillna(_read_compact(without_time(cells))).notna()


class Dates:
    """Reads the date columns of one table. An order proved by one column is used for later ambiguous ones."""

    def __init__(self, declared_format: str | None, swapped_dates: str | None = "keep") -> None:
        self.origin = _origin(declared_format) if declared_format else None
        self._declared_format = None if self.origin else declared_format
        self._swapped_dates = swapped_dates
        self._order: str | None = None

    def parse(self, cells: pd.Series) -> pd.Series:
        """Returns whole days since 1970-01-01, or NaN where a cell is no date. The time of day is dropped."""
        distinct = cells.dropna().drop_duplicates()
        bare = without_time(distinct)
        words = spaced(bare)
        words = words.mask(words.str.fullmatch(_ZERO_DATE), "0001 01 01")
        days = _read(words, _UNAMBIGUOUS).fillna(_read_compact(bare)).fillna(self._read_numbers(distinct))
        converted = days.dropna()
        if self._declared_format:
            formats = (self._declared_format,)
            declared = _read(distinct, formats).fillna(_read(bare, formats))
            days, converted = declared.fillna(days), days[declared.isna()].dropna()
        elif days.isna().any():
            days = days.fillna(self._read_ordered(distinct[days.isna()]))
        converted, written = converted[~placeholders(converted)], days.drop(converted.index).dropna()
        # Excel in another locale converts only the dates that it can misread, and leaves the rest as text.
        written, other = written[~placeholders(written)], swapped(converted)
        misread = other.notna().all() and (other != converted).any()
        if misread and len(written) and swapped(written).isna().all():
            fault = (
                f'Column "{cells.name}" has text such as {distinct[written.index[0]]} where the day is above '
                f"12, and dates such as {distinct[converted.index[0]]} where it is not. A spreadsheet that "
                "expected another order seems to have swapped day and month in those."
            )
            days[converted.index] = settle_swapped(converted, self._swapped_dates, fault)
        return cells.map(days.set_axis(distinct)).astype(float)

    def _read_numbers(self, cells: pd.Series) -> pd.Series:
        if self.origin is None:
            return day_numbers(cells) + (ORIGINS["excel"] - EPOCH).days
        days = cells.str.extract(r"^(-?\d{1,6})(?:[.,]\d+)?$")[0].astype(float) + (self.origin - EPOCH).days
        return days.where(days.between((date.min - EPOCH).days, (date.max - EPOCH).days))

    def _read_ordered(self, cells: pd.Series) -> pd.Series:
        words = date_words(cells)
        readings = pd.DataFrame({order: _read(words, formats) for order, formats in _ORDERS.items()})
        # 21/04/03 is rarely year first. It may be where that brings the dates closer together.
        spans = readings.max() - readings.min()
        marks = "[-/.]" if spans["year first"] < spans.drop("year first").min() else "-"
        readings.loc[~cells.str.match(rf"\d\d{marks}\d\d{marks}\d\d\b"), "year first"] = float("nan")
        readings = readings.dropna(how="all")
        fits = readings.dropna(axis="columns")
        if fits.shape[1] == 0:
            misfits = [readings[order].isna().idxmax() for order in ("month first", "day first")]
            examples = [f"{cells[origin]} ({origin})" for origin in misfits]
            raise InputError(
                f'Column "{cells.name}" mixes orders of day and month: {" and ".join(examples)}. '
                "Write the dates in one order, or pass --date-format to list the rows that differ from it.",
                "mixed-dates",
            )
        ambiguous = fits[fits.nunique(axis="columns") > 1]
        if len(ambiguous) and self._order not in fits:
            raise InputError(_ambiguity(cells, ambiguous.iloc[0]), "ambiguous-date")
        if fits.shape[1] == 1:
            self._order = fits.columns[0]
        return fits[self._order if self._order in fits else fits.columns[0]]


def _origin(declared_format: str) -> date | None:
    """Returns the day zero that --date-format names, or None if it is a format such as %d/%m/%Y."""
    if "%" in declared_format:
        return None
    name = declared_format.lower().strip().removeprefix("days since ")
    try:
        return ORIGINS.get(name) or date.fromisoformat(name)
    except ValueError:
        raise BadOption(
            f"--date-format takes a format such as %d/%m/%Y, or the origin of day numbers: "
            f"{', '.join(ORIGINS)} or 'days since 1960-01-01'. It cannot be {declared_format!r}."
        ) from None


def _ambiguity(cells: pd.Series, readings: pd.Series) -> str:
    text = cells[readings.name]
    mark = next(character for character in text if not character.isdigit())
    whole_year = len(date_words(pd.Series([text]))[0].split()[2]) == 4
    meanings = [f"{day.day} {day:%B %Y}" for day in pd.to_datetime(readings.drop_duplicates(), unit="D")]
    choices = [_ORDERS[order][0 if whole_year else -1].replace(" ", mark) for order in readings.index]
    return (
        f'{readings.name}, column "{cells.name}": {text} could be {" or ".join(meanings)}, and no other row '
        f"decides it. Pass --date-format {' or '.join(choices)}."
    )


def _read_compact(cells: pd.Series) -> pd.Series:
    """Reads dates like 20210403, with or without a time."""
    compact = cells.str.extract(r"^((?:19|20)\d{6}|99991231)(?:\.0|T?\d{4}(?:\d\d\S*)?)?$")[0]
    return _read(compact, ("%Y%m%d",))


def _read(cells: pd.Series, formats: tuple[str, ...]) -> pd.Series:
    def day(text: str) -> float:
        for form in formats:
            try:
                found = datetime.strptime(text, form).date()
            except (ValueError, re.error):
                continue
            if "%y" in form and found.year > date.today().year + 10:  # A date of birth, such as 1/5/48.
                found = found.replace(year=found.year - 100)
            return (found - EPOCH).days
        return float("nan")

    return cells.map({text: day(text) for text in cells.dropna().unique()}).astype(float)


def without_time(cells: pd.Series) -> pd.Series:
    """Drops the time of day and its zone, which leaves the calendar date of the place that wrote it."""
    cells = half_width(cells)
    for pattern, rest in _TIMES_OF_DAY.items():
        cells = cells.str.replace(f"(?i){pattern}", rest, regex=True)
    return cells


def spaced(cells: pd.Series) -> pd.Series:
    """Turns a date such as "Sat, April 3rd, 2021" into "April 3 2021"."""
    text = cells.str.replace(_WEEKDAY, "", regex=True)
    text = text.str.replace(r"(?i)(\d)(?:st|nd|rd|th)\b", r"\1", regex=True)
    text = text.str.replace(r"(?i)\bsept\b", "sep", regex=True)
    return text.str.replace(r"[-/.,_ 年月日]+", " ", regex=True).str.strip()


def date_words(cells: pd.Series) -> pd.Series:
    return spaced(without_time(cells))
