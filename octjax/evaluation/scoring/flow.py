"""Counts who was included and who was left out, and describes the patients of each split. It names nobody."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.evaluation.scoring.scorer import FEWEST_TO_SHOW
from octjax.evaluation.scoring.subgroups import names_patients
from octjax.evaluation.scoring.test_sets import TestSet
from octjax.storage.learnt_from import has_no_patient
from octjax.storage.splits import SPLITS, is_measurement
from octjax.storage.store import Store
from octjax.storage.summary import (
    INSIDE,
    ClassCounts,
    Cohort,
    Column,
    Counts,
    Flow,
    Scored,
    Split,
    TaskInCohort,
)

ALWAYS_DESCRIBED = ("age", "sex", "site")
MOST_VALUES = 20
"""A column of text with more is left out of the table."""


def describe_cohort(cohort: str, store: Store) -> Cohort:
    scans = store.scans
    splits = {name: scans[scans["split"] == name] for name in SPLITS if cohort == INSIDE} | {"all": scans}
    return Cohort(
        simulated=store.simulated,
        unknown_patients=has_no_patient(scans).sum(),
        size="×".join(map(str, store.images.shape[1:3])),
        splits={name: _split(part, sites=part["site"].nunique()) for name, part in splits.items()},
    )


def describe_test_set(test_set: TestSet, covariates: Sequence[str]) -> TaskInCohort:
    labels, scoring, units, pooling = test_set.labels, test_set.scoring, test_set.units, ""
    if scoring.unit != "scan":
        whose = "one eye" if test_set.store.scans["eye"].notna().any() else "one patient"
        pooling = f"A visit is the scans of {whose} on one day. " * (scoring.unit == "visit")
        pooling += labels.target.pooling().truth.replace("Its", f"Each {scoring.unit}'s", 1)
    counts: dict[str, Any] = {"count": len(units.targets), "classes": test_set.classes["count"].to_dict()}
    return TaskInCohort(
        **_counts(test_set.store.scans.iloc[test_set.rows]),
        unit=labels.unit,
        classes=[ClassCounts(name=str(name), **row) for name, row in test_set.classes.iterrows()],
        excluded={reason: count for reason, count in labels.excluded.items() if count},
        cautions=test_set.cautions,
        flow=_flow(test_set, [*ALWAYS_DESCRIBED, *test_set.subgroups, *covariates]),
        scored=Scored(
            per=scoring.unit, pooling=pooling, mixed=units.mixed, excluded=units.excluded, **counts
        ),
        their_classes=test_set.their_classes,
    )


def _flow(test_set: TestSet, columns: Sequence[str]) -> Flow:
    scans, labels, splits = test_set.store.scans, test_set.labels, {"all": test_set.rows}
    if test_set.cohort == INSIDE and not test_set.fold_count:
        splits = {name: np.flatnonzero(labels.known & (scans["split"] == name)) for name in SPLITS}
        splits["test"] = test_set.rows
    elif test_set.cohort == INSIDE and not scans["split"].iloc[test_set.rows].eq("train").any():
        train = np.flatnonzero(labels.known & scans["split"].eq("train"))  # which is then in no fold
        splits = {"train": train} | splits if len(train) else splits
    described = [name for name in columns if name in scans and _describable(scans[name], scans["patient_id"])]
    included = Counts(**_counts(scans.iloc[np.concatenate(list(splits.values()))]))

    def describe(rows: np.ndarray) -> Split:
        part, codes, names = scans.iloc[rows], labels.codes(rows), labels.target.class_names
        classes = [ClassCounts(name=name, **_counts(part[codes == code])) for code, name in enumerate(names)]
        by_column = {x: _column(part[x], part["patient_id"], is_measurement(scans[x])) for x in described}
        return _split(part, classes=classes, columns=by_column)

    return Flow(
        store=Counts(**_counts(scans)),
        excluded=Counter(labels.excluded) + Counter(test_set.units.excluded),
        patients_lost=scans["patient_id"].nunique() - included.patients,
        included=included,
        splits={name: describe(rows) for name, rows in splits.items()},
    )


def _counts(scans: pd.DataFrame) -> dict[str, Any]:
    return {"scans": len(scans), "patients": scans["patient_id"].nunique()}


def _split(scans: pd.DataFrame, **more: Any) -> Split:
    return Split(**_counts(scans), eyes=len(scans[["patient_id", "eye"]].dropna().drop_duplicates()), **more)


def _describable(column: pd.Series, patients: pd.Series) -> bool:
    return is_measurement(column) or (
        0 < column.nunique() <= MOST_VALUES and not names_patients(column, patients)
    )


def _column(values: pd.Series, patients: pd.Series, measured: bool) -> Column:
    """Each patient counts once: with their mean of a measurement, or under each value that they have."""
    missing = (values.groupby(patients).count() == 0).sum()
    if not measured:
        return Column(missing=missing, counts=patients.groupby(values).nunique().rename(as_text).to_dict())
    means = values.astype(float).groupby(patients).mean()
    quartiles = means.quantile([0.25, 0.5, 0.75]) if means.count() >= FEWEST_TO_SHOW else [np.nan] * 3
    return Column(missing=missing, quartiles=[value if np.isfinite(value) else None for value in quartiles])
