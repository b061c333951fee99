"""What the forecasts share: which scans are at risk of an event, and how long each was followed."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from octjax.errors import InputError, some, warn
from octjax.storage.store import Store
from octjax.storage.task import Task, classes_present, label_column
from octjax.targets.base import Pooling, Target, Targets, by_unit
from octjax.targets.survival.event_columns import EventTable, flag, needed_column, texts
from octjax.targets.survival.intervals import Times
from octjax.targets.survival.visits import Visits

logger = logging.getLogger(__name__)

FEWEST_PATIENTS = 10
"""On either side of a horizon."""
LONGEST_GAP_DAYS = 400
"""Between two visits, if the scans do not show it."""


@dataclass(frozen=True, eq=False)
class FollowUp:
    """Days of each scan's eye, on the scale of the scans' own, or NaN."""

    visits: Visits
    event: pd.Series
    end: pd.Series
    competing: pd.Series
    """True where a competing event ended the follow-up."""
    free: pd.Series
    """When the eye was last known to be free of the event."""
    by_scans: pd.Series
    """True where the scans are all the eye's visits."""
    reasons: dict[str, Any]
    """For each reason to leave a scan out, the scans to which it applies."""

    @classmethod
    def read(cls, task: Task, store: Store) -> "FollowUp":
        table, scans = EventTable(task, store), store.scans
        (event, end, competing), day = table.read(), table.day
        stage = None
        if task.at_risk:
            stage = texts(needed_column(store, task.at_risk_label, "at_risk_label"))
            left = _left_the_stage(table, stage, event, end)
            event = event.fillna(left) if task.left_stage == "event" else event
            end = np.fmin(end, left) if task.left_stage == "censored" else end
        competing = competing.mask((event <= competing) | _after_it_was_lost(competing, end, table.visits))
        event, seen = event.where(competing.isna()), np.fmin(end, competing)

        free, by_scans = _last_free(table, event, seen, competing)

        never, patients = event.isna(), scans["patient_id"].factorize()[0]
        eyeless = (~never & scans["eye"].isna()).groupby(patients).transform("any")
        reasons = {
            "no scan time": day.isna(),
            "at or after conversion": event <= day,
            "unknown eye of a patient who converts": never
            & (scans["eye"].isna() | eyeless)
            & (~never).groupby(patients).transform("any"),
            "no label to tell whether at risk": False if stage is None else stage.isna(),
            "not at risk": False if stage is None else ~stage.isin(task.at_risk),
            "neither conversion nor follow-up recorded": never & seen.isna(),
        }
        if task.competes and competing.notna().any():
            # Deaths are learnt of for a while after the last visit, so the living were watched that long too.
            watched = (competing - free)[~table.visits.eye.duplicated()].mean().round()
            end = competing.fillna(end.mask(never & (end == free), end + watched))
        elif not task.competes:
            end = free.where(never, end)
        return cls(table.visits, event, end, competing.notna(), free, by_scans, reasons)

    def kept(self, more_reasons: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, int]]:
        """Returns which scans are used, and counts each of the others under its first reason."""
        kept, excluded = np.ones(len(self.end), bool), {}
        for reason, applies in {**self.reasons, **more_reasons}.items():
            excluded[reason] = int((kept & np.asarray(applies)).sum())
            kept &= ~np.asarray(applies)
        return kept, excluded

    def times(self) -> tuple[Targets, dict[str, int]]:
        """Returns the columns of `Times`, and the number of scans left out for each reason."""
        ends = self.event.fillna(self.end)
        days, free = ends - self.visits.day, self.free - self.visits.day
        kept, excluded = self.kept({"no follow-up after the scan": days <= 0})
        # Whole days, so that month 12, which is 365.25 days, lies within a horizon of 365.
        days = days.round().clip(lower=1)
        free = free.round().clip(lower=0).where(self.free < ends, days)
        targets = np.column_stack(Times(days, self.event.notna(), free, self.competing))
        return np.where(kept[:, None], targets, np.nan).astype(np.float32), excluded


class Forecast(Target):
    """A label that is the time of an eye's event, such as conversion to late AMD."""

    @classmethod
    def resolve(cls, task: Task, store: Store) -> Task:
        label_column(store, task.label)
        if task.at_risk:
            needed_column(store, task.at_risk_label, "at_risk_label")
            classes_present(store, task.at_risk_label, task.at_risk)
        if "day" in store.scans:  # a consortium's coordinator has the classes alone
            _check_times(cls(task), store)
        return task

    @property
    def horizons(self) -> tuple[float, ...]:
        return (float(max(round(self.task.window_days or 0), 1)),)

    @property
    def at_risk_clause(self) -> str:
        return f" whose {self.task.at_risk_label} is {' or '.join(self.task.at_risk)}" * bool(
            self.task.at_risk
        )

    @property
    def timing(self) -> str:
        """Sentences on when an event is taken to happen, and on what competes with it."""
        task = self.task
        sentence = (
            "An event lies between the visit that found it and the last one free of it, if that is known."
        )
        if task.event_times in ("exact", "own") or task.protocol == "emre":
            sentence = "The time of each event is taken as exact."
        competing = task.competing_label or f"{task.label} {' or '.join(task.competing_status or ())}"
        if task.competes:
            return f"{sentence} The risk is the cumulative incidence, with {competing} as a competing event."
        return f"{sentence} Any death counts as censoring."

    def doubts(self, targets: Targets, patients: Int[np.ndarray, " scans"]) -> list[str]:
        times, found = Times.of(targets), []
        for day in self.horizons:
            cases, free = (len(set(patients[x])) for x in (self.may_convert(times, day), times.free >= day))
            if not (cases and free):
                why = "no event comes by then" if free else "no scan is followed so long"
                found.append(f"Scores at {day:g} days are undefined, as {why}. Choose other days in --label.")
            elif min(cases, free) < FEWEST_PATIENTS:
                found.append(
                    f"Scores at {day:g} days rest on few patients ({cases:,} with an event by then, and "
                    f"{free:,} followed so long), so they are unsteady."
                )
        exact = (times.event == 1) & (times.free == times.days)
        if exact.any() and self.task.event_times is None and self.task.protocol is None:
            found.append(
                f"The event's time is taken as exact for {len(set(patients[exact])):,} patients, as the "
                "scans do not show the visit before it. If visits found the events, risks are too low. Name "
                f"a column with the last visit free of the event in {flag('last_free_label=COLUMN')}."
            )
        return found

    @staticmethod
    def may_convert(times: Times, day: float) -> np.ndarray:
        """Returns which scans have an event that came, or may have come, by that day."""
        return (times.event == 1) & ((times.free < day) | (times.days <= day))

    def pooling(self, how: str = "mean") -> Pooling:
        """It pools only a visit, as an eye's later scans would help to forecast from its earlier ones."""
        return super().pooling(how)._replace(units=("scan", "visit"), targets=by_unit("first"))


def _after_it_was_lost(competing: pd.Series, end: pd.Series, visits: Visits) -> pd.Series:
    """Returns which competing events came after follow-up. Those of other lost eyes would have been missed.

    If most come after its `end`, that is the last visit, and they count until the next one was overdue.
    """
    lags, reach = (competing - end)[~visits.eye.duplicated()].dropna(), visits.reach
    overdue = reach if reach > 0 and (end - visits.last(end)).median() <= reach else LONGEST_GAP_DAYS
    return competing > end + (overdue if (lags > 0).sum() > (lags == 0).sum() else 0)


def _left_the_stage(table: EventTable, stage: pd.Series, event: pd.Series, end: pd.Series) -> pd.Series:
    """Returns the day on which an eye with no event left the stages at risk for one that may show it.

    A stage is known not to show it if it comes mostly before events, or before the stages at risk.
    """
    task, day, eyes = table.task, table.day, table.visits.eye
    last_at_risk = day.where(at_risk := stage.isin(task.at_risk)).groupby(eyes).transform("max")
    before, after = (
        x.groupby(stage).transform("sum") for x in (day < np.fmax(event, last_at_risk), day >= event)
    )
    leaves = event.isna() & (last_at_risk < day) & (day <= end) & ~at_risk & (before <= after)
    if leaves.any() and task.left_stage is None:
        raise InputError(
            f"{table.store.path}: {eyes[leaves].nunique():,} eyes "
            f"have no {task.label}, but their {task.at_risk_label} goes from {' or '.join(task.at_risk)} to "
            f"{some(sorted(set(stage[leaves])), ' or ')}. If that visit found the event, pass "
            f"{flag('left_stage=event')}. In place of event, censored ends their follow-up there, and free "
            "keeps them free of the event.",
            "left-stage",
        )
    return day.where(leaves).groupby(eyes).transform("min")


def _last_free(
    table: EventTable, event: pd.Series, seen: pd.Series, competing: pd.Series
) -> tuple[pd.Series, pd.Series]:
    """Returns when each eye was last known to be free of the event, and whether its scans show that."""
    task, exact, nowhere = table.task, event.fillna(seen), pd.Series(False, event.index)
    if task.event_times in ("exact", "own") or task.protocol == "emre":
        return exact, nowhere
    last, end_is_visit = table.visits.last_free(event, seen, trusted=task.event_times == "visits")
    free = last.mask(end_is_visit & event.isna() & (seen != competing)).fillna(exact)
    if not task.last_free_label:
        return free, last.notna()
    given = table.days(needed_column(table.store, task.last_free_label, "last_free_label"))
    if len(late := table.store.scans["patient_id"][given > event].unique()):
        raise InputError(
            f'For {some(list(map(repr, late)))}, "{task.last_free_label}" lies after the event. Mend it, or '
            f"name another column with {flag('last_free_label=COLUMN')}.",
            "late-event",
        )
    return np.fmin(given, exact).where(given.notna(), free), nowhere


def _check_times(target: Forecast, store: Store) -> None:
    """Says how the events were read, and refuses durations that are too short to be in their unit."""
    task = target.task
    found = FollowUp.read(task, store)
    one = ~found.visits.eye.duplicated()
    event, day = found.event[one], found.visits.day
    if spans := (found.free[one] < event).sum():
        events = (event > found.visits.first[one]).sum()  # the others came before any scan
        logger.info(f"{task.label}: {spans:,} of {events:,} events lie between two known visits.")
    written = pd.to_numeric(store.scans[task.label][one], errors="coerce")
    if len(negative := written[(event < day[one]) & (written < 0)]):
        warn(
            f'"{task.label}" is negative for {len(negative):,} eyes. They are left out, as having had the '
            "event before their scans. If it stands for no event, say so as in "
            f"--label {task.label}=:{negative.min():g}@time.",
            "early-event",
        )
    if late := (event > found.end[one]).sum():
        warn(
            f'In {late:,} of {event.count():,} eyes that convert, "{task.label}" lies after the end of '
            f'follow-up, "{task.follow_up_label}". They count as followed until then. Check both times.',
            "late-event",
        )
    longest, clock = (found.event.fillna(found.end) - day).max(), store.recorded.time
    if clock != "date" and not task.time_unit and longest < target.horizons[0] / 2:
        raise InputError(
            f"{store.path}: no eye is followed for over {longest:.0f} days, which cannot give a risk by "
            f"{target.horizons[0]:g} days. The times were read as {clock}s, like the scans' own. Give their "
            f"unit with {flag('time_unit=months')}, or choose fewer days in --label.",
            "time-unit",
        )
