"""A task as a user declares it: the column to predict, and what its values mean."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd

from octjax.common.ranges import OptionalText, Positive, Share, Unchecked
from octjax.common.spreadsheets import as_text
from octjax.errors import BadConfig, BadOption, InputError, some
from octjax.storage.derived import Formula, source_columns
from octjax.storage.roles import DAYS_PER_UNIT, column_name, label_choices
from octjax.storage.store import Store

FOLLOW_UP_KEYS = (
    *("follow_up_label", "last_free_label", "competing_label", "time_unit", "counted_from", "event_times"),
    *("at_risk_label", "at_risk", "left_stage", "protocol", "censored"),
)
"""The fields that say how a forecast is read, which a `--label` takes from its config."""
_CHOICES = {
    "time_unit": tuple(f"{unit}s" for unit in DAYS_PER_UNIT),
    "event_times": ("visits", "exact", "own"),
    "left_stage": ("event", "censored", "free"),
    "protocol": ("emre",),
}
Names = Annotated[tuple[str, ...], Unchecked]
"""One name or several, which may be given as numbers."""


@dataclass(frozen=True)
class Task:
    """One of a config's `tasks`. Runs store these fields by name."""

    label: str
    """A column of the store, a formula such as `va>=70`, or "layers". For a forecast, the column with the
    event's time or status."""
    kind: str = "auto"
    """`auto`, `binary`, `multiclass`, `regression`, `layers`, `window`, `time`, or `conversion`, which is a
    window by Emre et al.'s protocol."""
    positive: Names = ()
    """The positive classes. For a forecast, the codes of the event."""
    negative: Names = ()
    """The negative classes, or the codes of censoring. A side that is empty is all the other classes."""
    classes: Names = ()
    """The classes of a multi-class task; by default, all."""
    grades: Names | None = None
    """Those classes from the mildest to the worst, if they have an order. Numbers need not be listed."""
    codes: Names | None = None
    """What `--codes` says of columns, such as "letters=999"."""
    width_share: Share = 0.75
    """The central share of the width over which layers are predicted: 192 of 256 in Holland et al."""
    window_days: Positive | None = None
    """A forecast is of conversion within so many days."""
    follow_up_label: str | None = "follow_up_end"
    """The column with the end of follow-up, or with a status's duration."""
    at_risk_label: OptionalText = ""
    """The column whose classes say which scans are at risk."""
    at_risk: Names = ()
    """Its classes that are at risk. If it is empty, every scan before conversion is."""
    censored: str = "drop"
    """Under Emre et al.'s protocol, `drop` or `negative`, for eyes followed for less than the window."""
    horizons_days: Annotated[tuple[float, ...], Unchecked] | None = None
    """The days at which a time to an event is scored."""
    last_free_label: str | None = None
    """The column with the last visit that was free of the event."""
    competing_label: str | None = None
    """The column with the time of a competing event, such as death."""
    competing_status: Names | None = None
    """Of a column of statuses, the codes of a competing event. `positive` has those of the event itself."""
    time_unit: str | None = None
    """The unit of durations: `days`, `weeks`, `months` or `years`."""
    counted_from: str | None = None
    """Where durations start: "first_scan", "each_scan", "zero" or a column."""
    event_times: str | None = None
    """`visits` or `exact`. Unset, events lie between the scans' visits if those cover the follow-up. A
    private run has `own`, which is exact, and lets no patient's cells decide how another's are read."""
    left_stage: str | None = None
    """`event`, `censored` or `free`, for an eye that leaves the classes at risk with no event's time."""
    protocol: str | None = None
    """`emre` takes times as exact, and fits a window without the scans that are `censored`."""

    def __post_init__(self) -> None:
        for name in (
            "positive",
            "negative",
            "classes",
            "grades",
            "at_risk",
            "competing_status",
        ):  # one class, or numbers, will do
            values = [given] if np.isscalar(given := getattr(self, name)) else given or ()
            object.__setattr__(self, name, tuple(map(as_text, values)))
        object.__setattr__(self, "grades", self.grades or None)  # as in the records that lack it
        codes = (self.codes,) if isinstance(self.codes, str) else tuple(self.codes or ())
        object.__setattr__(self, "codes", codes or None)
        object.__setattr__(self, "horizons_days", checked_horizons(self.horizons_days or ()) or None)
        object.__setattr__(self, "competing_status", self.competing_status or None)
        object.__setattr__(self, "time_unit", self.time_unit and f"{self.time_unit.removesuffix('s')}s")
        for name, choices in _CHOICES.items():
            object.__setattr__(self, name, value := getattr(self, name) or None)
            if value not in (None, *choices):
                raise BadConfig(f"A task's {name} is unset or one of {', '.join(choices)}, not {value!r}.")

    @classmethod
    def parse(cls, text: str) -> "Task":
        """Reads a `--label`: `COLUMN`, `COLUMN=A,B:C,D` with either side left open, `COLUMN@DAYS`, or
        `COLUMN@time` with any `:DAYS,DAYS`. Before the @, a status may have `=EVENT:CENSORED:COMPETING`.
        A `Formula` may stand for the column."""
        if Formula.parse(text):
            return cls(text)
        label, _, sides = text.partition("=")
        if "@" not in label and not re.search(r"@(?:time(?::.*)?|[\d.]+)$", sides):
            positive, negative = (tuple(filter(None, side.split(","))) for side in sides.partition(":")[::2])
            return cls(label, positive=positive, negative=negative)
        column, _, days = text.rpartition("@")
        label, _, sides = column.partition("=")
        word, colon, listed = days.partition(":")
        numbers = listed.split(",") * bool(colon) if word == "time" else [days]
        if sides.count(":") > 2 or not all(number.replace(".", "", 1).isdecimal() for number in numbers):
            raise BadOption(
                f"--label {text}: a window in days follows the @, as in {label}@365. For the time to the "
                f"event, write {label}@time, or {label}@time:90,365 to choose its horizons."
            )
        event, censored, competing = (tuple(filter(None, x.split(","))) for x in f"{sides}::".split(":")[:3])
        task = cls(label, positive=event, negative=censored, competing_status=competing)
        if word == "time":
            return replace(task, kind="time", horizons_days=tuple(map(float, numbers)))
        return replace(task, window_days=float(days))

    def with_follow_up_of(self, other: "Task") -> "Task":
        """Returns a parsed forecast with the other task's rules of who is at risk, and any horizons."""
        horizons = self.horizons_days or (other.horizons_days if self.kind == "time" else None)
        rules = {name: getattr(other, name) for name in FOLLOW_UP_KEYS}
        return replace(self, horizons_days=horizons, **rules)

    def read_as(self, outcome: Mapping[str, Any]) -> "Task":
        """Returns a fitted forecast's task for a store that gives its events otherwise. Text will do."""
        keys = [key for key in FOLLOW_UP_KEYS if self.is_forecast and key not in ("protocol", "censored")]
        if unknown := [key for key in outcome if key not in keys]:
            allowed = f"Its keys are {', '.join(keys)}." if keys else "It is for a forecast."
            raise BadConfig(f"The model cannot take config.outcome.{unknown[0]}. {allowed}")
        changes: dict[str, Any] = {key: None if x in ("", "None", "()") else x for key, x in outcome.items()}
        if isinstance(changes.get("at_risk"), str):
            changes["at_risk"] = changes["at_risk"].split(",")
        return replace(self, **changes)

    @property
    def is_forecast(self) -> bool:
        return self.kind == "time" or self.window_days is not None

    @property
    def class_column(self) -> str:
        """The column whose values another cohort may spell otherwise."""
        return self.at_risk_label if self.is_forecast else self.label

    @property
    def source_classes(self) -> dict[str, str]:
        """The values of that column that a resolved task knows, each with the class that it counts as."""
        if self.kind == "binary":
            return {value: ", ".join(side) for side in (self.negative, self.positive) for value in side}
        return {
            x: x for x in (self.at_risk if self.is_forecast else self.classes * (self.kind == "multiclass"))
        }

    @property
    def competes(self) -> bool:
        return bool(self.competing_label or self.competing_status)

    @property
    def outcome_columns(self) -> list[str]:
        """The columns besides the label that tell of a forecast's future."""
        return list(filter(None, [self.follow_up_label, self.last_free_label, self.competing_label]))

    @property
    def columns(self) -> list[str]:
        """Every label column that it reads."""
        if not (self.is_forecast or self.kind in ("window", "conversion")):
            return ["layers"] if self.kind == "layers" else source_columns(self.label)
        origin = None if self.counted_from in ("first_scan", "each_scan", "zero") else self.counted_from
        return [self.label, *self.outcome_columns, *filter(None, [self.at_risk_label, origin])]


def names_sides(label: str) -> bool:
    """Whether a `--label` chooses the classes of its two sides, unlike `va>=70`."""
    return "=" in label and not Formula.parse(label)


def checked_horizons(days: Any) -> tuple[float, ...]:
    """Returns one horizon or several, in order."""
    given = np.ravel(days)
    if given.dtype.kind not in "iuf" or not (np.isfinite(given) & (given > 0)).all():
        raise BadOption(f"Horizons are numbers of days above 0, unlike {days!r}.")
    return tuple(np.unique(given.astype(float)).tolist())


def label_column(store: Store, name: str) -> pd.Series:
    known = [*label_choices(store.scans), "site", "eye"]
    formula = None if name in known else Formula.parse(name)
    if formula and (formula.comparison or column_name(name) not in known):  # or it is a header, misspelt
        return formula.values(store.scans, partial(label_column, store)).rename(name)
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
        raise InputError(f'{store.path} has no label column "{name}". {hint}', "unknown-column")
    return store.scans[name]


def classes_present(store: Store, label: str, named: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the classes of a column in order, and refuses any of those `named` that no scan has."""
    present = tuple(map(as_text, sorted(label_column(store, label).dropna().unique())))
    if absent := [name for name in named if name not in present]:
        raise InputError(
            f'{store.path}, column "{label}": no scan is {absent[0]!r}. Choose from {some(list(present))}.',
            "unknown-class",
        )
    return present
