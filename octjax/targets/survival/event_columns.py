"""Reads a table of events: dates, times on the scans' own clock, or durations with a status."""

import re

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import BadOption, InputError, some
from octjax.storage.roles import DAYS_PER_UNIT
from octjax.storage.store import Store
from octjax.storage.task import Task, label_column
from octjax.survival import CENSORED, COMPETING, EVENT
from octjax.targets.survival.visits import Visits

_UNITS = {"day": r"days?", "week": r"weeks?|wks?", "month": r"months?|mos?|mths?", "year": r"years?|yrs?"}
_DURATION = re.compile(r"duration|surviv|since|(?:^|_)(?:to|until|tte|futime)(?:_|$)")
_INVERTED = re.compile(r"cens|cnsr|free|alive|(?:^|_)(?:no|not|non)")
"""In such a column, 1 may well stand for no event."""
_YES, _NO = {"1", "true", "yes", "y"}, {"0", "false", "no", "n"}
_SMALL_CODES, _MISSING_CODES = {"0", "1", "2", "3", "4"}, {"-1", "-9", "8", "9", "99", "999"}


def flag(setting: str) -> str:
    return f"--config.outcome.{setting} (under config.task for `train` and `federate`)"


def texts(cells: pd.Series) -> pd.Series:
    return cells.map({value: as_text(value) for value in cells.dropna().unique()}).astype("str")


def needed_column(store: Store, name: str | None, key: str) -> pd.Series:
    try:
        return label_column(store, name or "")
    except InputError as error:
        purpose = {
            "follow_up_label": "A forecast needs the end of each eye's follow-up, or its duration.",
            "at_risk_label": "It says who is at risk; at_risk=() takes all scans instead.",
        }
        advice = f"{purpose.get(key, '')} Name the column with {flag(f'{key}=COLUMN')}."
        raise InputError(f"{error} {advice.strip()}", error.code) from None


class EventTable:
    """Gives each scan the times of its eye, on the scale of `day`. One row of an eye may hold them."""

    def __init__(self, task: Task, store: Store) -> None:
        self.task, self.store, self.clock = task, store, store.recorded.time
        # Scans without times are all taken at the start of follow-up.
        undated = bool(store.scans["day"].isna().all())
        self.day = store.scans["day"].fillna(0).astype(float) if undated else store.scans["day"]
        if not (self.clock in ("date", *DAYS_PER_UNIT) or (undated and task.time_unit)):
            raise InputError(
                f"Forecasting needs every scan's time, given in one way, which {store.path} lacks. Give the "
                "manifest a column `date`, `day`, `week` or `month`, and prepare the store again."
                + f" If durations count from these scans, pass their unit: {flag('time_unit=months')}."
                * undated,
                "no-time",
            )
        self.visits = Visits(store.scans, self.day)
        self._eyes = self.visits.eye.where(store.scans["eye"].notna())  # scans of unknown eyes share nothing

    def read(self) -> tuple[pd.Series, pd.Series, pd.Series]:
        """Returns the days of the event, of the end of follow-up and of a competing event, or NaN."""
        task, cells = self.task, label_column(self.store, self.task.label)
        if task.label == task.follow_up_label:
            raise BadOption(
                f"{self._where(cells)} cannot give both the event and the end of follow-up, as every eye "
                "would then have the event. Name the column with the status, as in --label STATUS@time."
            )
        ends = needed_column(self.store, task.follow_up_label, "follow_up_label")
        if task.positive or _holds_codes(cells):
            status, end = self._status(cells), self.days(ends, duration=True)
            event, competing = (end.where(status == code) for code in (EVENT, COMPETING))
            end = end.where(status.notna())
        else:
            event = self.days(cells.mask(texts(cells).isin(task.negative)) if task.negative else cells)
            end, competing = self.days(ends), self.day * np.nan
            self._refuse_placeholders(cells, event, end)
        return event, end, competing.fillna(self._competing(end))

    def days(self, cells: pd.Series, duration: bool = False) -> pd.Series:
        numbers = pd.to_numeric(cells, errors="coerce").astype(float)
        if self.clock == "date":
            dashed = texts(cells).str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True)
            dates = pd.to_datetime(dashed, format="%Y-%m-%d", errors="coerce")
            if dates.notna().any() or numbers.isna().all():
                self._refuse_others(cells, dates, "a date, as the scans' own times are")
                return self._of_eye((dates - pd.Timestamp(0)) / pd.Timedelta(days=1), cells)
        unit = self._unit(cells)
        self._refuse_others(cells, numbers.where(np.isfinite(numbers)), f"a number of {unit}s")
        days = numbers * DAYS_PER_UNIT[unit]
        if self.task.time_unit and days.min() > 90 * DAYS_PER_UNIT["year"]:
            raise InputError(
                f"{self._where(cells)}: as {unit}s, all its durations would be over 90 years. If they are a "
                "spreadsheet's day numbers or years of the calendar, write them as dates.",
                "time-unit",
            )
        if self.task.counted_from == "each_scan":
            days += self.day
            days = days.fillna(days.groupby(self._eyes).transform("median"))
        else:
            days = self._of_eye(days, cells) + self._origin(cells, duration)
        # A rounded duration means the visit that it rounds from, whose scan must not seem to come before it.
        fine = (numbers % 1).any()
        if self.task.event_times == "own":
            fine = (numbers % 1 > 0).groupby(self.store.scans["patient_id"]).transform("any")
        precision = DAYS_PER_UNIT[unit] / (2 + 18 * fine)
        return days if unit == self.clock else self.visits.nearest(days, precision)

    def _unit(self, cells: pd.Series) -> str:
        named = _unit_in(str(cells.name))
        if self.task.time_unit:
            return named or self.task.time_unit.removesuffix("s")
        if self.clock == "date" or named not in (None, self.clock):
            setting = f"time_unit={named or 'month'}s"
            holds = f"is named in {named}s" if named else "holds numbers, and is not a date"
            raise InputError(
                f"{self._where(cells)} {holds}, but the scans' times are {self.clock}s. If the table has "
                f"durations from each eye's first scan, pass their unit: {flag(setting)}.",
                "time-unit",
            )
        return str(self.clock)

    def _origin(self, cells: pd.Series, duration: bool) -> pd.Series | float:
        origin = self.task.counted_from or ("first_scan" if self.task.time_unit else None)
        first = self.visits.first
        if origin is None and (duration or _DURATION.search(str(cells.name))) and first.fillna(0).any():
            raise InputError(
                f"{self._where(cells)} seems to hold durations, but not every eye's first scan is at time 0. "
                f"Say where they start with {flag('counted_from=first_scan')}, or with each_scan, zero or a "
                "column in place of first_scan.",
                "time-unit",
            )
        if origin in (None, "zero", "first_scan"):
            return first if origin == "first_scan" else 0.0
        on_the_clock = EventTable(Task(self.task.label, counted_from="zero"), self.store)
        return on_the_clock.days(needed_column(self.store, origin, "counted_from"))

    def _status(self, cells: pd.Series) -> pd.Series:
        task, text = self.task, texts(cells)
        present, named = set(text.dropna()), task.positive + task.negative + (task.competing_status or ())
        events = set(task.positive) or {code for code in present if code.lower() in _YES}
        others = present - events - set(named)
        # An end of follow-up may lie long after the event, so only a duration that was named goes unasked.
        plain = {code.lower() for code in others} <= _NO and not _INVERTED.search(task.label)
        plain &= task.follow_up_label != Task.follow_up_label
        unclear = len(others) > 1 and not task.negative if task.positive else not plain
        unclear |= task.event_times == "own" and not (others or task.negative)
        if unclear or not events & present:
            codes = sorted(present)
            example = (
                codes[0 if _INVERTED.search(task.label) else -1]
                if len(codes) < 3
                else f"{codes[1]}:{codes[0]}:{codes[2]}"
            )
            raise InputError(
                f"{self._where(cells)} holds the codes {some(codes)}, and not times. If the event's time, or "
                f'else that of censoring, is in "{task.follow_up_label}", name them as EVENT or '
                f"EVENT:CENSORED[:COMPETING], as in --label {task.label}={example}@"
                + ("time" if task.window_days is None else f"{task.window_days:g}")
                + f". If they are times after all, put their unit in the header, as in {task.label}_years.",
                "event-codes",
            )
        status = dict.fromkeys(task.negative or others, CENSORED) | dict.fromkeys(events, EVENT)
        status |= dict.fromkeys(task.competing_status or (), COMPETING)
        found = self._of_eye(text.map(status).astype(float), cells)
        # A blank is the code for censoring only if no other is.
        return found if others or task.negative else found.fillna(CENSORED)

    def _competing(self, end: pd.Series) -> pd.Series:
        if not self.task.competing_label:
            return self.day * np.nan
        cells = needed_column(self.store, self.task.competing_label, "competing_label")
        if not _holds_codes(cells):
            days = self.days(cells)
        elif set((text := texts(cells).str.lower()).dropna()) <= _YES | _NO:
            days = end.where(text.isin(_YES).groupby(self.visits.eye).transform("any"))
        else:
            raise InputError(
                f"{self._where(cells)} holds codes. Give the time of the competing event, or 1 where it "
                "ended the follow-up and 0 elsewhere.",
                "event-codes",
            )
        if re.search("death|died|dead|deceased|^dod$", self.task.competing_label):  # which both eyes share
            return days.fillna(days.groupby(self.store.scans["patient_id"]).transform("max"))
        return days

    def _of_eye(self, values: pd.Series, cells: pd.Series) -> pd.Series:
        of_eye, scans = values.groupby(self._eyes), self.store.scans
        if len(torn := scans.index[of_eye.transform("min") < of_eye.transform("max")]):
            patient, eye = scans.loc[torn[0], ["patient_id", "eye"]]
            raise InputError(
                f"{self._where(cells)}: eye {eye} of patient {patient!r} has several values. Give each eye "
                f"one, on any or all of its rows. For durations from each row's own scan, pass "
                f"{flag('counted_from=each_scan')}.",
                "several-values",
            )
        return values.fillna(of_eye.transform("min"))

    def _refuse_placeholders(self, cells: pd.Series, event: pd.Series, end: pd.Series) -> None:
        """Where no eye has a blank, a time outside follow-up that several share stands for no event."""
        outside = texts(cells[(event <= self.visits.first) | (event > end)])
        if self.task.negative or (event.isna() & end.notna()).any() or outside.isna().all():
            return
        patients = self.store.scans["patient_id"].groupby(outside).nunique()
        if patients.max() > 1 or patients.idxmax() == "0":
            raise InputError(
                f"{self._where(cells)}: every eye has a time, and for {patients.max():,} patients it is "
                f"{patients.idxmax()}, which lies outside their follow-up. If that stands for no event, "
                f"pass --label {self.task.label}=:{patients.idxmax()}@time. Otherwise leave those eyes out.",
                "bad-event",
            )

    def _refuse_others(self, cells: pd.Series, read: pd.Series, wanted: str) -> None:
        if len(bad := cells.index[cells.notna() & read.isna()]):
            raise InputError(
                f"{self._where(cells)}: {cells[bad[0]]} (scan {self.store.scans['path'][bad[0]]}) is not "
                f"{wanted}. Write it so, or leave it blank.",
                "bad-event",
            )

    def _where(self, cells: pd.Series) -> str:
        return f'{self.store.path}, column "{cells.name}"'


def _unit_in(header: str) -> str | None:
    found = (
        unit for unit, words in _UNITS.items() if re.search(rf"(?:^|_)(?:{words})(?:_|$)|{unit}s", header)
    )
    return next(found, None)


def _holds_codes(cells: pd.Series) -> bool:
    """Whether a column has words, or the few small numbers that a status has, in place of times."""
    values = {as_text(value) for value in cells.dropna().unique()}
    if not any(re.match(r"-?\.?\d", value) for value in values):
        return bool(values)
    if values <= {"0", "1"} or ("status" in str(cells.name) and all(len(x) < 3 for x in values)):
        return not _unit_in(str(cells.name)) or values == {"0", "1"}
    small = values <= _SMALL_CODES | _MISSING_CODES and bool(values & {"1", "2"})
    return small and not _unit_in(str(cells.name))
