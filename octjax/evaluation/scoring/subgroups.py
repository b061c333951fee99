"""Scores a model in each subgroup, such as a sex or a band of ages, and against all the others."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import BadOption, InputError
from octjax.evaluation.scoring.scorer import FEWEST_TO_SHOW, Group, score_predictions, subtract
from octjax.metrics import Weights
from octjax.storage.splits import MAX_GRADES, is_measurement
from octjax.storage.store import Store
from octjax.storage.task import label_column
from octjax.targets.base import Predictions
from octjax.targets.codes import check_codes
from octjax.targets.kinds import Labels
from octjax.targets.units import Units

MOST_GROUPS = 50
FEWEST_PATIENTS, FEWEST_IN_A_CLASS = 30, 10
"""With fewer patients in all, or in a class, a result is marked as too small to judge."""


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
            "then name. Choose a column that groups patients.",
            "bad-subgroup",
        )
    values = column.iloc[units.rows].reset_index(drop=True)
    if cuts or column.nunique() > MAX_GRADES:
        check_codes(store, name, codes, measured=bool(cuts))
    if cuts or is_measurement(column):
        if not pd.api.types.is_numeric_dtype(column):
            raise BadOption(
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
            "Choose a column with fewer values.",
            "bad-subgroup",
        )
    return groups


def score_groups(
    groups: pd.Categorical,
    labels: Labels,
    predictions: Predictions,
    resample: Callable[[np.ndarray, int], Weights],
    scans: np.ndarray,
) -> pd.DataFrame:
    """Returns each group's scores, and their differences from the rest's. `scans` counts each unit's.

    Both sides share their resamples, so a patient with scans on each is drawn for both or for neither.
    `resample` makes them, given the patients and the number on the smaller side.
    """
    patients, codes, tables = predictions.patients, labels.target.codes(predictions.targets), []
    hidden = withheld(pd.Series(patients).groupby(groups, observed=True).nunique())
    for name in groups.categories:
        own = np.asarray(groups == name)
        sizes = [len(set(patients[side])) for side in (own, ~own) if side.any()]
        weights = resample(patients, min(sizes))
        columns = {"group": name, "scans": scans[own].sum(), "patients": sizes[0], "count": own.sum()}
        for mark, side in ("too_small", own), ("rest_too_small", ~own):
            # A mean over some classes cannot be set against a mean over others. Of a hidden group, even
            # these marks would tell which classes it has.
            lacks_a_class = not set(codes) <= set(codes[side])
            columns[mark] = name in hidden or lacks_a_class or _too_small(labels, patients[side], codes[side])
        group = Group(own, patients[own], weights[own], columns, name in hidden)
        rest = [] if own.all() else [Group(~own, patients[~own], weights[~own])]
        ours, theirs = (score_predictions(labels, predictions, side) for side in ([group], rest))
        tables.append(subtract(ours, theirs[["metric", "draws"]]))
    return pd.concat(tables, ignore_index=True)


def withheld(patients: pd.Series) -> list[Any]:
    """Returns the groups whose scores may not be shown, given each one's number of patients.

    Those of small groups could be worked out from the whole and all the others. So the next smallest group is
    withheld with them, unless together they have enough patients.
    """
    ordered = patients.sort_values(kind="stable")
    count = int((ordered < FEWEST_TO_SHOW).sum())
    return list(ordered.index[: count + (0 < ordered.iloc[:count].sum() < FEWEST_TO_SHOW)])


def _too_small(labels: Labels, patients: np.ndarray, codes: np.ndarray) -> bool:
    filled = (pd.Series(patients).groupby(codes).nunique() >= FEWEST_IN_A_CLASS).sum()
    return len(set(patients)) < FEWEST_PATIENTS or bool(labels.target.class_names and filled < 2)


def _parse_cuts(subgroup: str, text: str) -> list[float]:
    cuts = pd.to_numeric(pd.Series(text.split(",")), errors="coerce").astype(float)
    if not np.isfinite(cuts).all():
        raise BadOption(f"--subgroup {subgroup}: numbers follow the =, as in {column_of(subgroup)}=60,75.")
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
