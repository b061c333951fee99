"""Writes `predictions.csv` as the models are scored, since all its rows together may not fit in memory."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from octjax.common.spreadsheets import inert
from octjax.evaluation.scoring.test_sets import TestSet
from octjax.storage.roles import given_roles
from octjax.targets.base import Predictions

FILE = "predictions.csv"
_MODEL = ["cohort", "task", "encoder", "labels", "run", "repeat", "fold", "saved"]
_ROLES = ("path", "patient_id", "eye", "day", "slice")


class PredictionsFile:
    """Its columns are those of all the test sets together, and a row is blank in those of the others."""

    def __init__(self, file: BinaryIO, test_sets: Sequence[TestSet]) -> None:
        self._file, self._of_scans = file, cache(_scan_columns)
        names = _MODEL + [name for test_set in test_sets for name in self._of_scans(test_set)]
        for test_set in test_sets:
            target = test_set.labels.target
            own = [*_names(test_set), *["threshold"] * bool(target.positive_class)]
            names += [prefix + name for prefix in _prefixes(test_set) for name in own]
        self._names = list(dict.fromkeys(names))
        pyarrow.csv.write_csv(pa.table({inert(name): pa.nulls(0) for name in self._names}), file)

    def add(
        self,
        test_set: TestSet,
        model: Mapping[str, Any],
        predictions: tuple[Predictions, Predictions],
        thresholds: tuple[list[float | None], list[float | None]],
    ) -> None:
        """Appends a row for each scan. Each pair is of the scans and the units. Thresholds are by fold."""
        target, count = test_set.labels.target, len(test_set.rows)
        columns = {name: pa.repeat(inert(value), count) for name, value in model.items()}
        columns |= self._of_scans(test_set) | {"fold": _array(predictions[0].folds)}
        for prefix, made, by_fold in zip(_prefixes(test_set), predictions, thresholds, strict=False):
            values = target.prediction_columns(made, test_set.store)
            values |= {"threshold": np.array(by_fold, float)[made.folds]}
            arrays = {prefix + name: _array(cells) for name, cells in values.items() if cells is not None}
            columns |= {name: x.take(test_set.units.index) if prefix else x for name, x in arrays.items()}
        table = pa.table({name: columns.get(name, pa.nulls(count)) for name in self._names})
        pyarrow.csv.write_csv(table, self._file, pyarrow.csv.WriteOptions(include_header=False))


def _names(test_set: TestSet) -> list[str]:
    """Returns the columns of its kind of label, by asking for those of no scan."""
    target, targets, none = test_set.labels.target, test_set.labels.targets, np.zeros(0, int)
    outputs = np.zeros((0, test_set.labels.head_size))
    empty = Predictions.make(none, none, targets[:0], outputs, none, [target.calibrate(targets[:0], outputs)])
    return list(target.prediction_columns(empty, test_set.store))


def _prefixes(test_set: TestSet) -> list[str]:
    return [""] if test_set.scoring.unit == "scan" else ["", "unit_"]


def _scan_columns(test_set: TestSet) -> dict[str, pa.Array]:
    """Returns the columns that are the same for every model."""
    store, index = test_set.store, test_set.units.index
    columns: dict[str, Any] = given_roles(store.scans.iloc[test_set.rows], _ROLES, store.recorded.time)
    columns |= {f"subgroup {name}": groups[index] for name, groups in test_set.subgroups.items()}
    columns |= {} if test_set.scoring.unit == "scan" else {"unit_id": index}
    return {name: _array(values) for name, values in columns.items()}


def _array(values: Any) -> pa.Array:
    """Returns numbers with blanks for NaN, or text that no spreadsheet will run."""
    if pd.api.types.is_numeric_dtype(values):
        return pa.array(values, from_pandas=True)
    names = pd.Categorical(values)
    texts = pa.array([inert(str(name)) for name in names.categories], pa.string())
    return texts.take(pa.array(names.codes, mask=names.codes < 0))
