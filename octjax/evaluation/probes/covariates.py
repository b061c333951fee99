"""Clinical columns as a probe's inputs, alone or beside an encoder's features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError
from octjax.evaluation.probes.protocol import INSIDE, Protocol
from octjax.storage.store import Store
from octjax.storage.task import label_column
from octjax.targets.codes import check_codes, decoded
from octjax.training.tasks.predictor import Features

NAME = "covariates"
MOST_LEVELS = 50


@dataclass(frozen=True, eq=False)
class Covariates:
    tables: dict[str, pd.DataFrame]
    """The columns of each cohort, as floats or as text."""

    @classmethod
    def read(
        cls, columns: Sequence[str], stores: Mapping[str, Store], protocols: Sequence[Protocol]
    ) -> "Covariates":
        for protocol in protocols:
            if protocol.task.label in columns:
                raise InputError(
                    f"--covariate {protocol.task.label} is what {protocol.name} predicts. Leave it out."
                )
            if protocol.task.is_forecast and (ends := set(protocol.task.outcome_columns) & set(columns)):
                raise InputError(
                    f"--covariate {min(ends)} lies in the future, and gives the outcome away. Leave it out."
                )
        codes = protocols[0].task.codes
        stores = {cohort: decoded(store, codes) for cohort, store in stores.items()}
        inside = stores[INSIDE]
        return cls(
            {
                cohort: pd.DataFrame({name: _read(name, store, inside, codes) for name in columns})
                for cohort, store in stores.items()
            }
        )

    def encode(self, reference: np.ndarray) -> dict[str, Features]:
        """Returns each cohort's inputs. Means and levels come from the inside `reference` rows alone.

        A blank number takes the mean, and sets a feature of its own. Text has a feature for each level.
        """
        learnt = self.tables[INSIDE].iloc[reference]
        return {
            cohort: np.hstack([_encode(table[name], learnt[name]) for name in table], dtype=np.float32)
            for cohort, table in self.tables.items()
        }

    def notes(self, protocols: Sequence[Protocol]) -> list[str]:
        """Counts the tested scans whose value is blank, or is a level that no probe learnt from."""
        notes = []
        for protocol in protocols:
            learnt = self.tables[INSIDE].iloc[protocol.largest_subset.train]
            for cohort, test_set in protocol.test_sets.items():
                where = "" if cohort == INSIDE else f" of the cohort {cohort}"
                for name, values in self.tables[cohort].iloc[test_set.rows].items():
                    opening = f"{protocol.name}: of {len(values):,} tested scans{where},"
                    if blank := values.isna().sum():
                        notes.append(
                            f"{opening} {blank:,} have no {name}, which the model is told is missing."
                        )
                    if values.dtype != float and (new := (values.notna() & ~values.isin(learnt[name])).sum()):
                        notes.append(f"{opening} {new:,} have a value of {name} that no training scan has.")
        return notes


def combined_name(encoder: str) -> str:
    return f"{encoder} + {NAME}"


def _read(name: str, store: Store, inside: Store, codes: Sequence[str] | None) -> pd.Series:
    column = label_column(store, name)
    check_codes(store, name, codes)
    if column.isna().all():
        raise InputError(
            f'--covariate {name}: no scan of {store.path} has a value of "{name}". Leave it out.'
        )
    if pd.api.types.is_numeric_dtype(inside.scans[name]):
        if not pd.api.types.is_numeric_dtype(column) or np.isinf(numbers := column.astype(float)).any():
            raise InputError(
                f'--covariate {name}: in {store.path}, "{name}" must hold finite numbers or blanks.'
            )
        return numbers
    if column.nunique() > MOST_LEVELS:
        raise InputError(
            f"--covariate {name}: in {store.path} it is text with {column.nunique():,} values, and "
            f"{MOST_LEVELS} is the most. If it is a measurement, leave only numbers and blanks in it."
        )
    return column.map(as_text, "ignore").astype("str")


def _encode(values: pd.Series, learnt: pd.Series) -> np.ndarray:
    if values.dtype == float:
        # Centred in float64, as float32 would blur a number such as a date.
        return np.column_stack([(values - learnt.mean()).fillna(0), values.isna()])
    return np.column_stack([*(values == level for level in sorted(learnt.dropna().unique())), values.isna()])
