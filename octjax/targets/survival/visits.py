"""Each eye's visits, as a store's scans show them, and whether they are all the visits of its follow-up."""

import numpy as np
import pandas as pd

SAME_VISIT_DAYS = 7
COVERED_SHARE = 0.9
"""Of a site's eyes, whose follow-up must end within reach of their last scan."""
WHOLE_GAP = 0.8
"""A visit comes a whole gap after the scan before it, and a time between visits half a gap, on average."""
FEW_EVENTS = 10
_APART = 1e7  # days between two eyes on one sorted line


class Visits:
    """Every argument and result has a value for each scan: a day of its eye, or NaN."""

    def __init__(self, scans: pd.DataFrame, day: pd.Series) -> None:
        self.day, self._site = day, scans["site"] if "site" in scans else 0 * day
        self.eye = scans.groupby(["patient_id", "eye"], dropna=False).ngroup()
        self.first = day.groupby(self.eye).transform("min")
        self._line = np.r_[-np.inf, np.unique((self.eye * _APART + day).dropna()), np.inf]
        self._gaps = (day - self.last(day - 0.5)).mask(pd.concat([self.eye, day], axis=1).duplicated())
        self.reach = 1.5 * self._gaps.quantile(0.95)  # after which an eye's next visit is overdue

    def last(self, until: pd.Series) -> pd.Series:
        """Returns the last visit on or before each day."""
        return self._at(np.searchsorted(self._line, self.eye * _APART + until + 1e-3) - 1).where(
            until.notna()
        )

    def next(self, since: pd.Series) -> pd.Series:
        """Returns the first visit on or after each day."""
        return self._at(np.searchsorted(self._line, self.eye * _APART + since - 1e-3)).where(since.notna())

    def nearest(self, days: pd.Series, within: float) -> pd.Series:
        """Moves each day to the nearest visit, if that is so near."""
        last, following = self.last(days), self.next(days)
        near = last.where(days - last <= (following - days).fillna(np.inf), following)
        return near.where(abs(near - days) <= within, days)

    def last_free(self, event: pd.Series, end: pd.Series, trusted: bool) -> tuple[pd.Series, pd.Series]:
        """Returns the last visit before the `event` or by the `end`, where the scans cover the follow-up.

        They do if they go on until it ends, and if events are found at visits like theirs. If `trusted`, that
        is not checked. The second result says whether the `end` seems to be a later visit, with no scan.
        """
        last = self.last((event - 0.5).fillna(end))
        one = ~self.eye.duplicated() & last.notna()  # a scan of each eye that was ever at risk
        gaps = self._gaps.where(self.day <= last)
        usual = gaps.groupby(self.eye).transform("mean")
        wait = event.fillna(end) - last
        in_gaps = wait / usual.fillna(usual[one].dropna().median() if gaps.notna().any() else np.nan)

        in_reach = (wait <= self.reach).astype(float).where(one)
        covered = in_reach.groupby(self._site, dropna=False).transform("mean") >= COVERED_SHARE
        found = one & covered & event.notna()
        to_scan = _typical((self.next(event) - event)[found])
        # A few events may come early by chance. That they have scans, as many visits do, then says more.
        excused = found.sum() < FEW_EVENTS and to_scan <= SAME_VISIT_DAYS and gaps.count() > one.sum()
        between = (_typical(in_gaps[found]) < WHOLE_GAP and not excused) or to_scan > SAME_VISIT_DAYS
        covered = (covered & bool(gaps.notna().any() and not between)) | trusted
        unscanned = _typical(in_gaps[one & covered & event.isna() & (wait > SAME_VISIT_DAYS)]) >= WHOLE_GAP
        return last.where(covered), covered & unscanned

    def _at(self, places: np.ndarray) -> pd.Series:
        days = self._line[places.clip(0, len(self._line) - 1)] - self.eye * _APART
        return days.where(abs(days) < _APART / 2).round(4)


def _typical(values: pd.Series) -> float:
    return values.dropna().median() if values.notna().any() else np.nan
