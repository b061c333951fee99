"""The clinical columns that a model takes beside the image, or in place of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError, some, warn
from octjax.storage.store import Store
from octjax.storage.task import label_column
from octjax.targets.codes import decoded

FEWEST_PATIENTS = 5
"""A level that fewer training patients have is not learnt, as it would say little, and might name them."""
MOST_DEVIATIONS = 10
BLANK = " is blank"
Table = Float[np.ndarray, "scans columns"]
"""A number as it is, and text as its place among the `levels`, or −1. NaN is blank."""


@dataclass(frozen=True)
class Covariate:
    """Runs and model files store these fields by name."""

    name: str
    levels: Sequence[str] | None = None
    """Those of text, in sorted order. A number has None, unless too few patients have it to learn from."""
    mean: float = 0.0
    reach: float = 0.0
    """A number that lies further from the `mean` is taken for a mistake."""
    least: float = 0.0
    """Of a number that stays far above 0, such as letters or µm. Below it lie logMAR or mm."""

    @classmethod
    def fit(cls, values: pd.Series, patients: np.ndarray) -> "Covariate":
        if values.dtype != float:
            counts = pd.Series(patients).groupby(values.to_numpy()).nunique()
            return cls(str(values.name), list(counts.index[counts >= FEWEST_PATIENTS]))
        if len(set(patients[values.notna()])) < FEWEST_PATIENTS:  # whose mean would give their values away
            return cls(str(values.name), [])
        mean, low = float(values.mean()), values.quantile(0.1)
        reach = max(MOST_DEVIATIONS * values.std(), 2 * (values - mean).abs().max())
        least = low / 5 if low > max(mean / 5, 5) else 0
        # Rounded, so that they give away no patient's value.
        return cls(str(values.name), None, mean, float(f"{reach:.1g}"), float(f"{least:.1g}"))

    @property
    def terms(self) -> list[str]:
        """The names of the features that `encode` makes of it."""
        own = [self.name] if self.levels is None else [f"{self.name}={level}" for level in self.levels]
        return [*own, self.name + BLANK]

    def numbers(self, values: pd.Series) -> Float[np.ndarray, " scans"]:
        if self.levels is None:
            return values.to_numpy(float)
        # `prepare` joins values that differ only in case, under whichever spelling a table has most.
        places = {x: n for spell in (str.casefold, str) for n, x in enumerate(map(spell, self.levels))}
        found = {x: places.get(x, places.get(str(x).casefold(), -1)) for x in values.dropna().unique()}
        return values.map(found).to_numpy(float)

    def check_scale(self, values: pd.Series, store: Store) -> None:
        """Refuses new scans' numbers that cannot be on the scale that it learnt."""
        if self.levels is not None or not self.reach:
            return
        far, low = values[abs(values - self.mean) > self.reach], values[values < self.least]
        # One patient may truly read 2 letters, but not 0.6.
        if self.least and 2 * len(low) > values.count() and ((low % 1).any() or low.nunique() > 2):
            far = low
        if len(far):
            raise InputError(
                f"{self.name} was about {self.mean:.3g} in training, so {as_text(far.iloc[0])} in "
                f"{store.scans['path'][far.index[0]]}'s row is a code, or is in another unit. Correct it, or "
                "leave it blank.",
                "bad-covariate",
            )


def encode(covariates: Sequence[Covariate], table: Any) -> Any:
    """Returns a `Table`'s `terms`, in NumPy or JAX. A blank number takes the mean."""
    xp, terms = table.__array_namespace__(), []
    for number, one in enumerate(covariates):
        blank = xp.isnan(values := table[:, number : number + 1])
        if one.levels is None:  # centred first, as float32 would blur a number such as a date
            terms += [xp.where(blank, 0, values - one.mean), blank]
        else:
            terms += [values == np.arange(len(one.levels))[None], blank]
    return xp.concatenate([term.astype(np.float32) for term in terms], axis=1)


def as_table(covariates: Sequence[Covariate], columns: Any) -> Table:
    return np.column_stack([one.numbers(columns[one.name]) for one in covariates])


def example_table(covariates: Sequence[Covariate]) -> Table:
    """Returns three rows to test an export on: two that differ, and a blank one."""
    rows = [
        (0, 1) if x.levels is not None else (x.mean - x.reach / 10, x.mean + x.reach / 20) for x in covariates
    ]
    return np.vstack([np.transpose(rows), np.full(len(rows), np.nan)], dtype=np.float32)


def read_column(store: Store, name: str, numeric: bool) -> pd.Series:
    """Returns a column of a decoded store as floats, or as text."""
    column = label_column(store, name)
    if not numeric:
        return column.map(as_text, "ignore").astype("str")
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if len(wrong := column[column.notna() & ~np.isfinite(numbers)]):
        raise InputError(
            f'The covariate "{name}" must hold finite numbers or blanks, unlike {str(wrong.iloc[0])!r} in '
            f"{store.scans['path'][wrong.index[0]]}'s row.",
            "bad-covariate",
        )
    return numbers


def read_table(covariates: Sequence[Covariate], store: Store, codes: Sequence[str] | None) -> Table:
    """Reads a fitted model's columns from new scans, and refuses values that it cannot make sense of."""
    store, columns = decoded(store, codes), {}
    for one in covariates:
        try:
            values = columns[one.name] = read_column(store, one.name, one.levels is None)
        except InputError as error:
            if error.code != "unknown-column":
                raise
            raise InputError(
                f"The model takes {some([x.name for x in covariates])}, but these scans have no "
                f'"{one.name}". Give a manifest with those columns or, of a run, choose a model of the image '
                "alone with --encoder.",
                "missing-covariate",
            ) from None
        one.check_scale(values, store)
        if one.levels and len(new := values[one.numbers(values) < 0]):
            text = f"The model knows {one.name} as {some(list(one.levels))}, unlike {some(sorted(set(new)))}."
            if 2 * len(new) > values.count():
                raise InputError(f"{text} Write it as the model does, or leave it blank.", "bad-covariate")
            warn(f"{text} It ignores that column for those {len(new):,} scans.", "new-level")
        if one.levels != [] and (blank := values.isna().sum()):
            text = f"{blank:,} of {len(values):,} scans have no {one.name}"
            warn(f"{text}, so the model answers without it for them.", "blank-covariate")
    return as_table(covariates, columns)
