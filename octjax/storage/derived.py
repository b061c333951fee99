"""Columns that are worked out from others: `va>=70`, `va_6m-va_0`, `change(va)>=15` or `baseline(va)`."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from octjax.errors import InputError

_TERM = r"\s*(\w+|(?:change|baseline)\(\w+\))\s*"
_FORMULA = re.compile(rf"{_TERM}(?:-{_TERM})?(?:([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)))?\s*")
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Formula(NamedTuple):
    terms: list[str]
    """One, or two of which the second is subtracted."""
    comparison: str | None
    cut_off: str | None

    @classmethod
    def parse(cls, text: str) -> "Formula | None":
        """Returns None for anything else, such as a column's own name."""
        if re.fullmatch(r"\s*\w+\s*", text) or not (found := _FORMULA.fullmatch(text)):
            return None
        return cls(list(filter(None, found.group(1, 2))), found[3], found[4])

    @property
    def columns(self) -> list[str]:
        return [_column(term) for term in self.terms]

    def values(self, scans: pd.DataFrame, read: Callable[[str], pd.Series]) -> pd.Series:
        """Returns numbers or, with a cut-off, "yes" and "no". It is blank where any of its terms is."""
        first, *second = (_term(term, _numbers(read(_column(term))), scans) for term in self.terms)
        # Rounded, as 0.7 − 0.4 would fall short of 0.3.
        values = (first - sum(second)).round(9)
        if not self.comparison:
            return values
        met = _COMPARISONS[self.comparison](values, float(self.cut_off or 0))
        return met.map({True: "yes", False: "no"}).astype("str").where(values.notna())


def source_columns(name: str) -> list[str]:
    """Returns the stored columns that a name reads."""
    return formula.columns if (formula := Formula.parse(name)) else [name]


def giving_away(covariates: Sequence[str], label: str) -> list[str]:
    """Returns the covariates that read a label's outcome."""

    def measured(name: str) -> set[str]:
        # A baseline is itself the outcome at an eye's first visit, which only a change leaves out.
        terms = formula.terms if (formula := Formula.parse(name)) else [name]
        return {_column(x) for x in terms if not (x.startswith("baseline(") and "change(" in label)}

    # Of a difference, the column that is subtracted is the baseline.
    return [name for name in covariates if source_columns(label)[0] in measured(name)]


def _column(term: str) -> str:
    return term.removesuffix(")").rpartition("(")[2]


def _numbers(column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce").astype(float)
    if len(words := column[column.notna() & ~np.isfinite(numbers)]):
        raise InputError(
            f'A cut-off or a change needs numbers, but "{column.name}" holds {str(words.iloc[0])!r}. If that '
            f"means missing, pass --codes {column.name}={words.iloc[0]}.",
            "bad-label",
        )
    return numbers


def _term(term: str, values: pd.Series, scans: pd.DataFrame) -> pd.Series:
    """The baseline is the eye's first visit that has a value. Up to then there is no change to speak of."""
    if "(" not in term:
        return values
    if scans["day"].isna().all():
        raise InputError(
            f"{term} needs the scans' dates. If the baseline has a column of its own, write AFTER-BEFORE.",
            "bad-label",
        )

    def by_eye(column: pd.Series) -> "pd.api.typing.SeriesGroupBy":
        return column.groupby([scans["patient_id"], scans["eye"]], dropna=False)

    since = scans["day"] - by_eye(scans["day"].where(values.notna())).transform("min")
    baseline = by_eye(values.where(since == 0)).transform("mean")
    return baseline.where(since >= 0) if term.startswith("baseline") else (values - baseline).where(since > 0)
