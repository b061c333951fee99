"""Reduces a written date to its words and numbers, without its weekday, time of day or time zone."""

import pandas as pd

from octjax.common.text import half_width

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


def without_time(cells: pd.Series) -> pd.Series:
    """Drops the time of day and its zone, which leaves the calendar date of the place that wrote it."""
    cells = half_width(cells)
    for pattern, rest in _TIMES_OF_DAY.items():
        cells = cells.str.replace(f"(?i){pattern}", rest, regex=True)
    return cells


def date_words(cells: pd.Series) -> pd.Series:
    return spaced(without_time(cells))


def spaced(cells: pd.Series) -> pd.Series:
    """Turns a date such as "Sat, April 3rd, 2021" into "April 3 2021"."""
    text = cells.str.replace(_WEEKDAY, "", regex=True)
    text = text.str.replace(r"(?i)(\d)(?:st|nd|rd|th)\b", r"\1", regex=True)
    text = text.str.replace(r"(?i)\bsept\b", "sep", regex=True)
    return text.str.replace(r"[-/.,_ 年月日]+", " ", regex=True).str.strip()
