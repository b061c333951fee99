"""Scores a model in each subgroup, such as a sex or a band of ages, and against all the others."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError
from octjax.evaluation.scoring.units import Units
from octjax.metrics import Weights
from octjax.statistics import estimate
from octjax.storage.splits import MAX_GRADES, is_measurement
from octjax.storage.store import Store
from octjax.storage.task import label_column
from octjax.targets.base import Predictions
from octjax.targets.codes import check_codes
from octjax.targets.kinds import Labels

MOST_GROUPS = 50
FEWEST_PATIENTS, FEWEST_IN_A_CLASS = 30, 10
"""With fewer patients in all, or in a class, a result is marked as too small to judge."""
FEWEST_TO_SHOW = 5
"""The scores of fewer patients would be nearly their own results, and would give their diagnoses away."""
DIFFERENCE = ("difference", "difference_low", "difference_high")


def column_of(subgroup: str) -> str:
    return subgroup.partition("=")[0]


def names_patients(column: pd.Series, patients: pd.Series) -> bool:
    """Whether a column is text in which most values are one patient's, as ids and notes are."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    sharing = patients.groupby(column).nunique()
    return len(sharing) > 2 and (sharing == 1).mean() > 0.5


def group_units(
    subgroup: str, store: Store, units: Units, codes: Sequence[str] | None = None
) -> pd.Categorical:
    """Returns each unit's group, given `COLUMN` or `COLUMN=CUT,CUT`. The default cuts are tertiles."""
    name, _, cuts = subgroup.partition("=")
    column = label_column(store, name)
    if names_patients(column, store.scans["patient_id"]):
        raise InputError(
            f'--subgroup {subgroup}: most values of "{name}" are those of one patient, whom the report would '
            "then name. Choose a column that groups patients."
        )
    values = column.iloc[units.rows].reset_index(drop=True)
    if cuts or column.nunique() > MAX_GRADES:
        check_codes(store, name, codes, measured=bool(cuts))
    if cuts or is_measurement(column):
        if not pd.api.types.is_numeric_dtype(column):
            raise InputError(
                f'--subgroup {subgroup}: "{name}" holds text, so it cannot be cut. Give {name} alone.'
            )
        means = values.astype(float).groupby(units.index).mean()
        groups = _bands(means, _parse_cuts(subgroup, cuts) if cuts else _thirds(means))
    else:
        by_unit, order = values.map(as_text, "ignore").groupby(units.index), sorted(values.dropna().unique())
        names = by_unit.first().astype(object).mask(by_unit.nunique() > 1, "mixed")
        groups = pd.Categorical(names, list(dict.fromkeys([*map(as_text, order), "mixed"])))
    groups = groups.set_categories(list(dict.fromkeys([*groups.categories, "missing"]))).fillna("missing")
    if len((groups := groups.remove_unused_categories()).categories) > MOST_GROUPS:
        raise InputError(
            f"--subgroup {subgroup} makes {len(groups.categories):,} groups, and {MOST_GROUPS} is the most. "
            "Choose a column with fewer values."
        )
    return groups


def score_groups(
    groups: pd.Categorical,
    labels: Labels,
    predictions: Predictions,
    resample: Callable[[np.ndarray, int], Weights],
    scans: np.ndarray,
) -> Iterator[dict[str, Any]]:
    """Yields a row for each group and metric. `scans` counts each unit's.

    Both sides share their resamples, so a patient with scans on each is drawn for both or for neither.
    `resample` makes them, given the patients and the number on the smaller side.
    """
    hidden = withheld(pd.Series(predictions.patients).groupby(groups, observed=True).nunique())
    for name in groups.categories:
        inside = np.asarray(groups == name)
        group, rest = predictions.take(inside), predictions.take(~inside)
        sizes = [len(set(side.patients)) for side in (group, rest) if len(side.rows)]
        weights = resample(predictions.patients, min(sizes))
        others = labels.scores(rest, weights[~inside]) if len(rest.rows) else {}
        counts = {
            "scans": int(scans[inside].sum()),
            "patients": sizes[0],
            "count": len(group.rows),
        }
        small = {"too_small": _too_small(labels, group), "rest_too_small": _too_small(labels, rest)}
        # A mean over some classes cannot be set against a mean over others.
        ours, theirs = (set(labels.target.codes(side.targets)) for side in (group, rest))
        small["too_small"] |= not theirs <= ours
        small["rest_too_small"] |= not ours <= theirs
        if name in hidden:  # even these marks would tell which classes it has
            small = dict.fromkeys(small, True)
        for metric, draws in labels.scores(group, weights[inside]).items():
            draws = np.nan * draws if name in hidden else draws
            difference = estimate(draws - others.get(metric, np.nan))
            row = {"group": name, "metric": metric, **estimate(draws)._asdict()}
            yield row | dict(zip(DIFFERENCE, difference, strict=True)) | counts | small


def withheld(patients: pd.Series) -> list[Any]:
    """Returns the groups whose scores may not be shown, given each one's number of patients.

    Those of small groups could be worked out from the whole and all the others. So the next smallest group is
    withheld with them, unless together they have enough patients.
    """
    ordered = patients.sort_values(kind="stable")
    count = int((ordered < FEWEST_TO_SHOW).sum())
    return list(ordered.index[: count + (0 < ordered.iloc[:count].sum() < FEWEST_TO_SHOW)])


def _too_small(labels: Labels, part: Predictions) -> bool:
    if len(set(part.patients)) < FEWEST_PATIENTS:
        return True
    by_class = pd.Series(part.patients).groupby(labels.target.codes(part.targets)).nunique()
    return bool(labels.target.class_names and (by_class >= FEWEST_IN_A_CLASS).sum() < 2)


def _parse_cuts(subgroup: str, text: str) -> list[float]:
    cuts = pd.to_numeric(pd.Series(text.split(",")), errors="coerce").astype(float)
    if not np.isfinite(cuts).all():
        raise InputError(f"--subgroup {subgroup}: numbers follow the =, as in {column_of(subgroup)}=60,75.")
    return sorted(set(cuts))


def _thirds(values: pd.Series) -> list[float]:
    """Returns the tertiles, rounded to about a fiftieth of the range."""
    if not 0 < (span := values.max() - values.min()) < math.inf:
        return []
    return sorted(set(values.quantile([1 / 3, 2 / 3]).round(1 - math.floor(math.log10(span)))))


def _bands(values: pd.Series, cuts: list[float]) -> pd.Categorical:
    edges, names = list(map(as_text, cuts)), ["all"]
    if edges:
        between = [f"{low} to under {high}" for low, high in pairwise(edges)]
        names = [f"under {edges[0]}", *between, f"{edges[-1]} or more"]
    return pd.Categorical.from_codes(np.where(values.isna(), -1, np.digitize(values, cuts)), pd.Index(names))
