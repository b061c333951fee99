"""A task as a user declares it: the column to predict, and what its values mean."""

import difflib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from octjax.data.roles import label_choices
from octjax.data.store import Store
from octjax.errors import InputError, some
from octjax.ranges import Positive, Share
from octjax.spreadsheets import as_text


@dataclass(frozen=True)
class Task:
    """One of a config's `tasks`. Runs store these fields by name."""

    label: str
    """A column of the store, or "layers". For a forecast, the column with the time of the event."""
    kind: str = "auto"
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    """Either side, if empty, is all classes that the other does not name."""
    classes: tuple[str, ...] = ()
    """The classes of a multi-class task; by default, all."""
    grades: tuple[str, ...] | None = None
    """Those classes from the mildest to the worst, if they have an order. Numbers need not be listed."""
    codes: tuple[str, ...] | None = None
    """What `--codes` says of columns, such as "letters=999". `targets/codes.py` reads it."""
    width_share: Share = 0.75
    """The central share of the width over which layers are predicted: 192 of 256 in Holland et al."""
    window_days: Positive | None = None
    follow_up_label: str | None = "follow_up_end"
    at_risk_label: str = ""
    at_risk: tuple[str, ...] = ()
    censored: str = "drop"
    horizons_days: tuple[float, ...] | None = None
    """The days at which a time to an event is scored."""

    def __post_init__(self) -> None:
        for name in (
            "positive",
            "negative",
            "classes",
            "grades",
            "at_risk",
        ):  # one class, or numbers, will do
            values = [given] if np.isscalar(given := getattr(self, name)) else given or ()
            object.__setattr__(self, name, tuple(map(as_text, values)))
        object.__setattr__(self, "grades", self.grades or None)  # as in the records that lack it
        codes = (self.codes,) if isinstance(self.codes, str) else tuple(self.codes or ())
        object.__setattr__(self, "codes", codes or None)
        object.__setattr__(self, "horizons_days", checked_horizons(self.horizons_days or ()) or None)

    @classmethod
    def parse(cls, text: str) -> "Task":
        """Reads a `--label`: `COLUMN`, `COLUMN=A,B:C,D` with either side left open, `COLUMN@DAYS`, or
        `COLUMN@time` with any `:DAYS,DAYS`."""
        label, _, sides = text.partition("=")
        if "@" in label:
            label, _, days = text.partition("@")
            word, colon, listed = days.partition(":")
            numbers = listed.split(",") * bool(colon) if word == "time" else [days]
            if not all(number.replace(".", "", 1).isdecimal() for number in numbers):
                raise InputError(
                    f"--label {text}: a window in days follows the @, as in {label}@365. For the time to the "
                    f"event, write {label}@time, or {label}@time:90,365 to choose its horizons."
                )
            if word == "time":
                return cls(label, kind="time", horizons_days=tuple(map(float, numbers)))
            return cls(label, window_days=float(days))
        positive, negative = (tuple(filter(None, side.split(","))) for side in sides.partition(":")[::2])
        return cls(label, positive=positive, negative=negative)

    def with_follow_up_of(self, other: "Task") -> "Task":
        """Returns a parsed forecast with the other task's rules of who is at risk, and any horizons."""
        names = "follow_up_label", "at_risk_label", "at_risk", "censored"
        horizons = self.horizons_days or (other.horizons_days if self.kind == "time" else None)
        return replace(self, horizons_days=horizons, **{name: getattr(other, name) for name in names})

    @property
    def is_forecast(self) -> bool:
        return self.kind == "time" or self.window_days is not None


def checked_horizons(days: Any) -> tuple[float, ...]:
    """Returns one horizon or several, in order."""
    given = np.ravel(days)
    if given.dtype.kind not in "iuf" or not (np.isfinite(given) & (given > 0)).all():
        raise InputError(f"Horizons are numbers of days above 0, unlike {days!r}.")
    return tuple(np.unique(given.astype(float)).tolist())


def label_column(store: Store, name: str) -> pd.Series:
    known = [*label_choices(store.scans), "site", "eye"]
    if name not in known:
        close = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
        raise InputError(f'{store.path} has no label column "{name}". {hint}')
    return store.scans[name]


def classes_present(store: Store, label: str, named: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the classes of a column in order, and refuses any of those `named` that no scan has."""
    present = tuple(map(as_text, sorted(label_column(store, label).dropna().unique())))
    if absent := [name for name in named if name not in present]:
        raise InputError(
            f'{store.path}, column "{label}": no scan is {absent[0]!r}. Choose from {some(list(present))}.'
        )
    return present
