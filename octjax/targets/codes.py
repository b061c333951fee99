"""Finds values of a column that are codes, such as 999 for missing, and does what `--codes` says of them.

`--codes` takes `COLUMN=CODE,CODE` for values that mean missing, `COLUMN=numbers` if all values are what they
seem, and `COLUMN=classes` if each stands for a class, in no order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import BadOption, InputError, some
from octjax.storage.derived import Formula
from octjax.storage.splits import MAX_GRADES, is_measurement
from octjax.storage.store import Store

NUMBERS, CLASSES = "numbers", "classes"
MOST_CODES = 4
"""At each end of a scale."""
FEW_VALUES = 30
"""So few whole numbers, which patients share, may as well be a list of diagnoses as a measurement."""

_CODE = re.compile(r"-[1-9]|-?(?:[789]|9+[5-9]|8{2,}9?|7{2,}|6{3,}|9+\.9+)|-9+0")
_CODE_AMONG_TIMES = re.compile(r"9+[89]|8{3,}|7{3,}")
_MISSING = re.compile(
    r"[-?.]+|unk(?:nown)?|ni|nask|asku|navu?|msk|nd|nk|missing|not (?:done|known|graded|recorded|available)"
    r"|(?:un|non-?|not )(?:grade?able|readable)|can(?:not|'t) (?:grade|determine)|indeterminate",
    re.IGNORECASE,
)
_OF_CODES = re.compile(r"(?:^|_)(?:diagnos[ie]s|dx|icd\d*|snomed|codes?|class|category|type|group)(?:_|$)")
_OF_MEASUREMENTS = re.compile(
    r"(?:^|_)(?:age|iop|letters|(?:bc)?va|acuity|thickness|cst|count|number|score|grade|level|severity|hours?"
    r"|days?|weeks?|months?|years?|um|mm|mmhg|db|width|height|area|volume|size|fraction|n|num|injections|visits"
    r"|md|deviation|cct|rnfl|pressure|bmi|duration|change)(?:_|$)"
)


def as_codes(given: str | Sequence[str] | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def said_of(name: str, codes: Sequence[str] | None) -> list[str]:
    """Returns the words that `codes` give this column."""
    words = []
    for text in codes or ():
        column, _, values = text.partition("=")
        if not (column and values):
            raise BadOption(
                f"--codes {text}: write COLUMN=CODE,CODE for values that mean missing, COLUMN={NUMBERS} if "
                f"it has no codes, or COLUMN={CLASSES} if each value is a class."
            )
        words += [word.strip() for word in values.split(",")] * (column == name)
    return words


def decoded(store: Store, codes: Sequence[str] | None) -> Store:
    """Returns the store with blanks in place of the codes for missing, and with classes as text."""
    columns = {}
    for name in store.scans if codes else ():
        if words := said_of(str(name), codes):
            text = store.scans[name].map(as_text, "ignore").astype("str")
            numbers, coded = (pd.to_numeric(x, errors="coerce") for x in (text, pd.Series(words)))
            text = text.mask(text.isin(set(words) - {NUMBERS, CLASSES}) | numbers.isin(coded.dropna()))
            # Text that had no code, such as 01 and 02, stays text.
            was_text = store.scans[name].dtype == "str" and text.count() == store.scans[name].count()
            numeric = CLASSES not in words and not was_text and numbers[text.notna()].notna().all()
            columns[str(name)] = numbers.astype(float).where(text.notna()) if numeric else text
    return replace(store, scans=store.scans.assign(**columns)) if columns else store


def check_codes(
    store: Store, name: str, codes: Sequence[str] | None, named: Sequence[str] = (), measured: bool = False
) -> None:
    """Refuses a decoded column that still seems to hold codes.

    Values that the user has `named` as classes are none. `measured` says that it is a measurement.
    """
    if name not in store.scans and (formula := Formula.parse(name)):
        for source in formula.columns:
            check_codes(store, source, codes, measured=True)
        return
    if {NUMBERS, CLASSES} & set(said := said_of(name, codes)):
        return
    column, opening = store.scans[name], f'{store.path}, column "{name}":'
    if found := [value for value in suspects(column, store.scans["patient_id"]) if value not in named]:
        counts = column.map(as_text, "ignore").value_counts()
        listed = some([f"{value} (in {counts[value]:,} of {counts.sum():,} scans)" for value in found])
        numeric = pd.api.types.is_numeric_dtype(column)
        raise InputError(
            f"{opening} {listed} {'stands apart from the rest' if numeric else 'is no number'}, and may "
            f"be a code for missing or ungradable. If so, pass --codes {name}={','.join(said + found)}. If "
            f"it is a true value, pass --codes {name}={','.join([*said, NUMBERS if numeric else CLASSES])}.",
            "missing-codes",
        )
    if (
        not (measured or named)
        and is_measurement(column)
        and _lists_classes(column, store.scans["patient_id"])
    ):
        values = some([as_text(value) for value in sorted(column.dropna().unique())])
        raise InputError(
            f"{opening} its {column.nunique():,} values ({values}) may be codes for classes, and not a "
            f"measurement. Say which, with --codes {name}={CLASSES} or --codes {name}={NUMBERS}.",
            "class-codes",
        )


def check_times(store: Store, name: str, codes: Sequence[str] | None, named: Sequence[str] = ()) -> None:
    """Refuses a time such as 999. Other far values are true, as many eyes share the day a study ends."""
    if name in store.scans and pd.api.types.is_numeric_dtype(column := store.scans[name]):
        true = [x for x in suspects(column, store.scans["patient_id"]) if not _CODE_AMONG_TIMES.fullmatch(x)]
        check_codes(store, name, codes, [*named, *true], measured=True)


def suspects(column: pd.Series, patients: pd.Series) -> list[str]:
    """Returns the words among a column's numbers, or the numbers that stand apart from the rest."""
    if pd.api.types.is_bool_dtype(column):
        return []
    sharing = patients.groupby(column).nunique()
    if pd.api.types.is_numeric_dtype(column):
        sharing = sharing[np.isfinite(sharing.index.to_numpy(float))]
        return _far_off(sharing) or _heaped(sharing)
    words = [str(x) for x in sharing.index[pd.to_numeric(sharing.index, errors="coerce").isna()]]
    if (numbers := len(sharing) - len(words)) > max(MAX_GRADES, len(words)):
        return words
    # Grades such as 2a are classes, but a U or an X among numbers is none.
    stray = numbers > 1 and all(means_missing(word) or len(word) == 1 for word in words)
    return words if stray else []


def means_missing(value: str) -> bool:
    return bool(_MISSING.fullmatch(value))


def is_named_for_codes(name: str) -> bool:
    return bool(_OF_CODES.search(name)) and not _OF_MEASUREMENTS.search(name)


def _far_off(sharing: pd.Series) -> list[str]:
    """Returns the most values at the two ends that all stand apart, given each value's number of patients."""
    values, counts = sharing.index.to_numpy(float), sharing.to_numpy()
    found: list[str] = []
    for low, high in product(range(MOST_CODES + 1), repeat=2):
        rest = values[low : max(len(values) - high, 0)]
        if not len(found) < low + high <= len(rest) or len(rest) < 2:
            continue
        ends = [*range(low), *range(len(values) - high, len(values))]
        plain = [n for n in ends if not _CODE.fullmatch(as_text(values[n]))]
        rarer = counts[plain].sum() < counts.sum() - counts[ends].sum()
        if rarer and all(_stands_apart(values[n], counts[n], rest, counts[low]) for n in ends):
            found = [as_text(values[n]) for n in ends]
    return found


def _heaped(sharing: pd.Series) -> list[str]:
    """Returns values such as 99 and -9 that lie on a measurement's scale, but are far too common there."""
    counts = sharing.to_numpy()
    return [
        value
        for n, value in enumerate(map(as_text, sharing.index) if len(counts) > MAX_GRADES else ())
        if re.fullmatch("-9+|99+", value)
        and counts[n] > max(4, 4 * np.r_[counts[max(n - 4, 0) : n], counts[n + 1 : n + 5]].max())
    ]


def _stands_apart(value: float, patients: int, rest: np.ndarray, at_the_lowest: int) -> bool:
    gap, span, step = max(rest[0] - value, value - rest[-1]), np.ptp(rest), np.diff(rest).max()
    if not _CODE.fullmatch(as_text(value)):
        return patients > 1 and gap > max(span if value else span / 2, 2 * step)
    if value < 0 <= rest[0]:  # -1 may also end a tail that thins out
        return gap > 1 or patients > at_the_lowest or len(rest) < MAX_GRADES
    share = 0.2 if patients > 1 or len(rest) < MAX_GRADES else 0.5
    return gap > max(share * span, (1.5 if patients > 2 else 2) * step)  # a thin tail skips a number or so


def _lists_classes(column: pd.Series, patients: pd.Series) -> bool:
    name, values = str(column.name), column.dropna().unique()
    few = len(values) <= min(FEW_VALUES, patients[column.notna()].nunique() / 2) and not (values % 1).any()
    return is_named_for_codes(name) or (few and values.min() >= 0 and not _OF_MEASUREMENTS.search(name))
