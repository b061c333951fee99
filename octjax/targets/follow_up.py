"""What the forecasts share: which scans are at risk of an event, and how long each was followed."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from octjax.data.roles import DAYS_PER_UNIT
from octjax.data.store import Store
from octjax.errors import InputError, warn
from octjax.ingest.label_checks import late_conversion
from octjax.spreadsheets import as_text
from octjax.targets.base import Target
from octjax.targets.task import Task, classes_present, label_column

_SECTION = "The key is under config.outcome for `evaluate`, and config.task for `train`."
_END = f"A forecast needs the end of each eye's follow-up. Name its column in follow_up_label. {_SECTION}"
_AT_RISK = (
    f"It says who is at risk. Name another in at_risk_label, or set at_risk=() for all scans. {_SECTION}"
)


class FollowUp(NamedTuple):
    """The days from each scan to its eye's event and to the end of its follow-up, or NaN."""

    until_event: pd.Series
    followed: pd.Series
    reasons: dict[str, Any]
    """For each reason to leave a scan out, the scans to which it applies."""

    def kept(self, more_reasons: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, int]]:
        """Returns which scans are used, and counts each of the others under its first reason."""
        kept, excluded = np.ones(len(self.followed), bool), {}
        for reason, applies in {**self.reasons, **more_reasons}.items():
            excluded[reason] = int((kept & np.asarray(applies)).sum())
            kept &= ~np.asarray(applies)
        return kept, excluded


class Forecast(Target):
    """A label that is the time of an eye's event, such as conversion to late AMD."""

    # Over an eye's visits, later scans would help to forecast from earlier ones.
    units: ClassVar[tuple[str, ...]] = ("scan", "visit")

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        label_column(store, task.label)
        end = task.follow_up_label or ""
        if end in store.scans and (message := late_conversion(store.scans, task.label, end)):
            warn(message)
        if task.at_risk:
            _column(store, task.at_risk_label, _AT_RISK)
            classes_present(store, task.at_risk_label, task.at_risk)
        _warn_of_missed_events(task, store)
        return task

    @property
    def class_column(self) -> str:
        return self.task.at_risk_label

    @property
    def source_classes(self) -> dict[str, str]:
        return {name: name for name in self.task.at_risk}

    @property
    def at_risk_clause(self) -> str:
        return f" whose {self.task.at_risk_label} is {' or '.join(self.task.at_risk)}" * bool(
            self.task.at_risk
        )

    def follow_up(self, store: Store) -> FollowUp:
        task, scans, day = self.task, store.scans, store.scans["day"]
        conversion, end = label_column(store, task.label), _column(store, task.follow_up_label or "", _END)
        if set(conversion.dropna().unique()) == {0, 1}:
            raise InputError(
                f'{store.path}, column "{task.label}" holds only 0 and 1. A forecast needs the time of each '
                "event, and a blank where there was none."
            )
        stage = _column(store, task.at_risk_label, _AT_RISK).map(as_text, "ignore") if task.at_risk else None
        until_event, followed = (_eye_days(store, cells) - day for cells in (conversion, end))
        never = until_event.isna()
        patient_converts = conversion.notna().groupby(scans["patient_id"]).transform("any")
        eyeless = (conversion.notna() & scans["eye"].isna()).groupby(scans["patient_id"]).transform("any")
        reasons = {
            "no scan time": day.isna(),
            "at or after conversion": until_event <= 0,
            "unknown eye of a patient who converts": never
            & (scans["eye"].isna() | eyeless)
            & patient_converts,
            "no label to tell whether at risk": False if stage is None else stage.isna(),
            "not at risk": False if stage is None else ~stage.isin(task.at_risk),
            "neither conversion nor follow-up recorded": never & followed.isna(),
        }
        return FollowUp(until_event, followed, reasons)


def _column(store: Store, name: str, advice: str) -> pd.Series:
    try:
        return label_column(store, name)
    except InputError as error:
        raise InputError(f"{error} {advice}") from None


def _warn_of_missed_events(task: Task, store: Store) -> None:
    """Looks for the signs of 0 written for no event, and of an event whose time was left out."""
    scans = store.scans.reindex(columns=["patient_id", "eye", "day"])
    if scans["day"].isna().all() or store.record.get("time") not in ("date", *DAYS_PER_UNIT):
        return
    scans["event"] = _eye_days(store, label_column(store, task.label))
    stage = (
        label_column(store, task.at_risk_label).dropna().map(as_text) if task.at_risk else scans["day"][:0]
    )
    scans["at_risk"] = stage.isin(task.at_risk).astype(float)
    eyes = scans.dropna(subset="day").sort_values("day").groupby(["patient_id", "eye"])
    first, last = eyes.first(), eyes.last()
    if (early := (first["event"] <= first["day"]).sum()) and first["event"].notna().all():
        warn(
            f"Every eye has a {task.label}, and for {early:,} of {len(first):,} it is no later than the "
            "first scan. If that stands for no event, leave it blank."
        )
    if left := (eyes["at_risk"].max().eq(1) & last["at_risk"].eq(0) & last["event"].isna()).sum():
        warn(
            f"{left:,} eyes were at risk, but are not at their last scan, and have no {task.label}. They "
            "count as free of the event. If they had it, give its time."
        )


def _eye_days(store: Store, cells: pd.Series) -> pd.Series:
    """Converts a column of times to the scale of `day`. One row of an eye may give it for all the others."""
    scans, time, name = store.scans, store.record.get("time"), cells.name
    if time == "date":
        texts = (
            cells.map(as_text, "ignore")
            .astype("str")
            .str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", regex=True)
        )
        dates = pd.to_datetime(texts, format="%Y-%m-%d", errors="coerce")
        days, wanted = (dates - pd.Timestamp(0)) / pd.Timedelta(days=1), "a date"
    elif time in DAYS_PER_UNIT:
        days, wanted = pd.to_numeric(cells, errors="coerce") * DAYS_PER_UNIT[time], f"a number of {time}s"
    else:
        raise InputError(
            f"Forecasting needs every scan's time, given in one way, which {store.path} lacks. Give the "
            "manifest a column `date`, `day`, `week` or `month`, and prepare the store again."
        )
    if len(bad := scans.index[cells.notna() & days.isna()]):
        raise InputError(
            f'{store.path}, column "{name}": {cells[bad[0]]} (scan {scans["path"][bad[0]]}) is not {wanted}, '
            f"as the scans' own times are. Write it so, or leave it blank."
        )
    of_eye = days.groupby([scans["patient_id"], scans["eye"]])
    if len(torn := scans.index[of_eye.transform("min") < of_eye.transform("max")]):
        patient, eye = scans.loc[torn[0], ["patient_id", "eye"]]
        raise InputError(
            f'{store.path}, column "{name}": eye {eye} of patient {patient!r} has several values. '
            "Give each eye one, on any or all of its rows."
        )
    return days.fillna(of_eye.transform("min"))
