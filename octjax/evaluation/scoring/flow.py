"""Counts who was included and who was left out, and describes the patients of each split. It names nobody."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.evaluation.scoring.subgroups import FEWEST_TO_SHOW, names_patients
from octjax.evaluation.scoring.test_sets import TestSet
from octjax.storage.splits import is_measurement

ALWAYS_DESCRIBED = ("age", "sex", "site")
MOST_VALUES = 20
"""A column of text with more is left out of the table."""


def describe_flow(
    test_set: TestSet, splits: Mapping[str, np.ndarray], columns: Sequence[str]
) -> dict[str, Any]:
    """`splits` has the rows that were used in each, and `columns` are described besides the usual ones."""
    scans, labels = test_set.store.scans, test_set.labels
    described = [
        name
        for name in dict.fromkeys([*ALWAYS_DESCRIBED, *columns])
        if name in scans and _describable(scans[name], scans["patient_id"])
    ]
    included = _counts(scans.iloc[np.concatenate(list(splits.values()))])
    excluded = Counter(labels.excluded) + Counter(test_set.units.excluded)

    def describe(rows: np.ndarray) -> dict[str, Any]:
        part, codes = scans.iloc[rows], labels.codes(rows)
        classes = [
            {"name": name, **_counts(part[codes == n])} for n, name in enumerate(labels.target.class_names)
        ]
        by_column = {
            name: _column(part[name], part["patient_id"], is_measurement(scans[name])) for name in described
        }
        eyes = len(part[["patient_id", "eye"]].dropna().drop_duplicates())
        return _counts(part) | {"eyes": eyes, "classes": classes, "columns": by_column}

    return {
        "store": _counts(scans),
        "excluded": dict(excluded),
        "patients_lost": scans["patient_id"].nunique() - included["patients"],
        "included": included,
        "splits": {name: describe(rows) for name, rows in splits.items()},
    }


def describe_scored(test_set: TestSet) -> dict[str, Any]:
    """Says what got one result, and how its scans were pooled."""
    scoring, units, pooling = test_set.scoring, test_set.units, ""
    if scoring.unit != "scan":
        whose = "one eye" if test_set.store.scans["eye"].notna().any() else "one patient"
        pooling = f"A visit is the scans of {whose} on one day. " * (scoring.unit == "visit")
        pooling += f"Each {scoring.unit}'s {test_set.labels.target.pooling_rule(scoring.pooling)}"
    return {
        "per": scoring.unit,
        "count": len(units.targets),
        "classes": [{"name": name, "count": int(n)} for name, n in test_set.classes["count"].items()],
        "pooling": pooling,
        "mixed": units.mixed,
        "excluded": units.excluded,
    }


def _counts(scans: pd.DataFrame) -> dict[str, int]:
    return {"scans": len(scans), "patients": scans["patient_id"].nunique()}


def _describable(column: pd.Series, patients: pd.Series) -> bool:
    return is_measurement(column) or (
        0 < column.nunique() <= MOST_VALUES and not names_patients(column, patients)
    )


def _column(values: pd.Series, patients: pd.Series, measured: bool) -> dict[str, Any]:
    """Each patient counts once: with their mean of a measurement, or under each value that they have."""
    missing = {"missing": int((values.groupby(patients).count() == 0).sum())}
    if not measured:
        return {
            "counts": {as_text(x): int(n) for x, n in patients.groupby(values).nunique().items()}
        } | missing
    means = values.astype(float).groupby(patients).mean()
    quartiles = means.quantile([0.25, 0.5, 0.75]) if means.count() >= FEWEST_TO_SHOW else [np.nan] * 3
    return {"quartiles": [value if np.isfinite(value) else None for value in quartiles]} | missing
