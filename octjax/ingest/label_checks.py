"""Finds labels that cannot give a sound result: scarce classes, and conversions after follow-up."""

import re
from collections.abc import Iterator
from itertools import product

import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import some
from octjax.storage.roles import label_columns
from octjax.storage.splits import SPLITS, is_measurement

MAX_CLASSES = 20
FEW_PATIENTS = 3
"""With fewer patients of a class than this, a split can give no usable score for it."""

_CONVERSION = re.compile(r"conver(?:sion|t)")
_FOLLOW_UP = re.compile(
    r"follow_?up_(?:end|date)|end_(?:of_)?follow_?up|last_(?:follow_?up|visit|seen)|censor"
)
_NOT_CLASSES = re.compile(
    r"(?:^|_)(?:id|number|index|visit|session|date|time|days?|weeks?|months?|years?|original)(?:_|$)"
)


def few_of_a_class(scans: pd.DataFrame) -> Iterator[str]:
    """Gives one warning for all labels, about the splits that are not empty."""
    splits = [name for name in SPLITS if scans["split"].eq(name).any()]
    scarce = []
    for name in label_columns(scans) if len(splits) > 1 else ():
        if not _has_classes(scans[name], scans["patient_id"]):
            continue
        patients = scans.groupby([name, "split"])["patient_id"].nunique().unstack(fill_value=0)
        for value, counts in patients.reindex(columns=splits, fill_value=0).iterrows():
            if len(few := counts[counts < FEW_PATIENTS]):
                places = " and ".join(f"{count or 'none'} in {split}" for split, count in few.items())
                scarce.append((few.min(), name, f'{as_text(value)!r} of "{name}" has {places}'))
    if scarce:
        scarce.sort(key=lambda found: found[0])
        yield (
            f"A split has no or very few patients of a class: {some([text for *_, text in scarce], '; ')}. "
            f"Scores for such a class will be missing or unsteady. Split with --stratify {scarce[0][1]}, "
            "merge classes, or add patients."
        )


def _has_classes(label: pd.Series, patients: pd.Series) -> bool:
    """Whether a column looks like something to classify, and not like a measurement, a time or an id."""
    if _NOT_CLASSES.search(str(label.name)) or not 2 <= label.nunique() <= MAX_CLASSES:
        return False
    values = label.dropna().drop_duplicates()
    fractions = pd.api.types.is_float_dtype(values) and bool((values % 1).any())
    if is_measurement(values) or fractions or _as_times(values).dtype.kind == "M":
        return False
    return len(values) <= max(2, patients[label.notna()].nunique() / 2)


def late_conversions(scans: pd.DataFrame) -> Iterator[str]:
    """Compares the columns that are named like `conversion_date` and `follow_up_end`."""
    labels = label_columns(scans)
    for conversion, follow_up in product(
        filter(_CONVERSION.search, labels), filter(_FOLLOW_UP.search, labels)
    ):
        if message := late_conversion(scans, conversion, follow_up):
            yield message


def late_conversion(scans: pd.DataFrame, conversion: str, follow_up: str) -> str | None:
    """Returns a warning if an eye converts after its follow-up ends. Any of its rows may give each time."""
    times = pd.DataFrame({"converts": _as_times(scans[conversion]), "ends": _as_times(scans[follow_up])})
    flags = [column.dropna().isin([0, 1]).all() for _, column in times.items() if column.dtype.kind == "f"]
    if any(flags) or len(flags) == 1:
        return None
    eyes = times.groupby([scans["patient_id"], scans["eye"].fillna("unknown")]).max()
    late = [f"eye {eye} of {patient!r}" for patient, eye in eyes.index[eyes["converts"] > eyes["ends"]]]
    if not late:
        return None
    return (
        f'In {len(late):,} of {eyes["converts"].count():,} eyes that convert, "{conversion}" lies after '
        f'the end of follow-up, "{follow_up}": {some(late)}. They still count as converting. '
        "Check both times."
    )


def _as_times(label: pd.Series) -> pd.Series:
    """Returns dates or numbers, and NaN for a column that holds neither."""
    if pd.api.types.is_numeric_dtype(label):
        return label.astype(float)
    dates = pd.to_datetime(label, format="%Y-%m-%d", errors="coerce")
    return dates if dates.notna().any() else pd.to_numeric(label, errors="coerce").astype(float)
