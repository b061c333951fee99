"""Writes `predictions.csv` as the models are scored, since all its rows together may not fit in memory."""

from collections.abc import Iterable, Mapping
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
_MODEL = {"cohort": str, "task": str, "encoder": str, "labels": int, "run": int, "repeat": int, "fold": int}
_ROLES = ("path", "patient_id", "eye", "day", "slice")
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


class PredictionsFile:
    """Its columns are those of all the test sets together, and a row is blank in those of the others."""

    def __init__(self, file: BinaryIO, test_sets: Iterable[TestSet]) -> None:
        self._file = file
        self._of_scans = {test_set: _scan_columns(test_set) for test_set in test_sets}
        kinds = _MODEL | {"saved": bool}
        types = {name: _TYPES[kind] for name, kind in kinds.items()}
        for columns in self._of_scans.values():
            types |= {name: values.type for name, values in columns.items()}
        for test_set in self._of_scans:
            for name, kind in _model_columns(test_set).items():
                # Classes and measurements share a column if the tasks have both.
                types[name] = _TYPES[kind if types.get(name, _TYPES[kind]) == _TYPES[kind] else str]
        self._types = types
        pyarrow.csv.write_csv(pa.schema({inert(name): x for name, x in types.items()}).empty_table(), file)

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
        columns |= self._of_scans[test_set] | {"fold": _array(predictions[0].folds)}
        for prefix, made, by_fold in zip(_prefixes(test_set), predictions, thresholds, strict=False):
            values = target.prediction_columns(made, test_set.store)
            values |= {"threshold": np.array(by_fold, float)[made.folds]}
            for name, cells in values.items():
                if cells is not None:
                    columns[prefix + name] = (
                        _array(cells).take(test_set.units.index) if prefix else _array(cells)
                    )
        table = {
            name: columns[name].cast(kind) if name in columns else pa.nulls(count, kind)
            for name, kind in self._types.items()
        }
        pyarrow.csv.write_csv(pa.table(table), self._file, pyarrow.csv.WriteOptions(include_header=False))


def _prefixes(test_set: TestSet) -> list[str]:
    return [""] if test_set.scoring.unit == "scan" else ["", "unit_"]


def _model_columns(test_set: TestSet) -> dict[str, type]:
    target = test_set.labels.target
    kinds = target.prediction_names | ({"threshold": float} if target.positive_class else {})
    return {prefix + name: kind for prefix in _prefixes(test_set) for name, kind in kinds.items()}


def _scan_columns(test_set: TestSet) -> dict[str, pa.Array]:
    """Returns the columns that are the same for every model."""
    store, index = test_set.store, test_set.units.index
    columns: dict[str, Any] = given_roles(store.scans.iloc[test_set.rows], _ROLES, store.recorded.time)
    columns |= {f"subgroup {name}": groups[index] for name, groups in test_set.subgroups.items()}
    columns |= {} if test_set.scoring.unit == "scan" else {"unit_id": index}
    # As text, so that stores need not agree on their types.
    return {name: _array(values).cast(pa.string()) for name, values in columns.items()}


def _array(values: Any) -> pa.Array:
    """Returns numbers with blanks for NaN, or text that no spreadsheet will run."""
    if pd.api.types.is_numeric_dtype(values):
        numbers = pa.array(values, from_pandas=True)
        # Through text, a label of 0.1 stays 0.1, and does not become 0.10000000149.
        return numbers.cast(pa.string()).cast(pa.float64()) if numbers.type == pa.float32() else numbers
    names = pd.Categorical(values)
    texts = pa.array([inert(str(name)) for name in names.categories], pa.string())
    return texts.take(pa.array(names.codes, mask=names.codes < 0))
