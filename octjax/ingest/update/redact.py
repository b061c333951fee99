"""Removes withdrawn patients' names from other patients' labels, and from the text of a store's record."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import some, warn
from octjax.ingest.update.blocklist import (
    find_digests,
    is_withdrawn,
    quick_digests,
    resembles_withdrawn,
    with_slow_folders,
)
from octjax.storage.roles import label_columns
from octjax.storage.store_record import SkippedRow, StoreRecord, Withdrawn

MOST_WORDS = 12
"""The longest id that is looked for in a text. With --patient-per-image, an id is a path."""
_LIKE_A_PATH = r"\S/\S|\.[A-Za-z]\w{0,4}$"
_SHORT_ID = r"\d{1,4}|.{1,2}"
_REMOVED = "the details were removed, as they may have named a patient who has withdrawn."
_OWN_NAME = r"(?:DataFrame|added) \d+"  # octjax numbered this source, so the number is no patient's.


def _file_names(scans: pd.DataFrame) -> pd.Series:
    """Returns the ways in which a label may name these scans: by a path, or by any end of one."""
    paths = scans["path"].dropna().unique()
    ends = {path[mark.end() :] for path in paths for mark in re.finditer("^|[/:]", path)}
    return pd.Series([end for end in ends if end and not end.isdecimal()], dtype="str")


def paths_in_labels(scans: pd.DataFrame, leaving: pd.DataFrame) -> pd.Series:
    """Returns the names of the `leaving` scans' files, if any label of the others names a scan at all."""
    theirs = _file_names(leaving)
    names = pd.concat([theirs, _file_names(scans)])
    # A label that repeats its own scan's path names no other.
    naming_others = (cells.isin(names) & ~_is_own(cells, scans) for cells in _texts(scans).values())
    return theirs if any(found.any() for found in naming_others) else theirs[:0]


def _is_own(cells: pd.Series, scans: pd.DataFrame) -> np.ndarray:
    return np.array([str(path).endswith(str(cell)) for path, cell in zip(scans["path"], cells, strict=True)])


def _texts(scans: pd.DataFrame) -> dict[str, pd.Series]:
    texts = [name for name in label_columns(scans) if scans[name].dtype == "str"]
    return {name: scans[name].str.replace("\\", "/") for name in texts}


def without_withdrawn_paths(
    scans: pd.DataFrame,
    withdrawn: Withdrawn,
    stored: pd.DataFrame,
    *,
    also: pd.DataFrame | None = None,
    known: pd.Series | None = None,
) -> pd.DataFrame:
    """Blanks the labels that are a withdrawn scan's path, unless a scan here, `stored` or `also` has it too.

    Those that are `known` to be such paths need no slow digest, and nor do those that are stored already.
    """
    if not withdrawn.paths:
        return scans
    counts, kept = {}, pd.concat(_file_names(part) for part in (scans, stored, also) if part is not None)
    checked = _texts(stored)
    for name, cells in _texts(scans).items():
        paths = cells.str.contains(_LIKE_A_PATH) | cells.isin(kept).any()
        tried = cells.where(paths & ~cells.isin(kept) & ~cells.isin(checked.get(name, [])))
        found = find_digests(quick_digests(tried), withdrawn.paths).notna()
        if known is not None:
            found |= cells.isin(known) & ~cells.isin(kept)
        if found.any():
            scans, counts[name] = scans.assign(**{name: scans[name].mask(found)}), found.sum()
    if listed := _counted(counts):
        warn(f"Blanked the labels that hold the path of a withdrawn scan: {listed}.")
    return scans


def warn_of_ids_in_labels(scans: pd.DataFrame, ids: pd.Series) -> None:
    bare = ids.map(lambda patient: patient.rpartition("/")[2])
    # An id such as 12 is a word of many a date or note, and the value of many a number.
    pattern, counts = id_pattern(list(ids[~bare.str.fullmatch(_SHORT_ID)])), {}
    for name in label_columns(scans):
        values = scans[name].dropna().unique()
        if scans[name].dtype == "str":
            found = [*ids, *filter(pattern.search, values)]
        else:
            found = [value for value in values if pattern.fullmatch(as_text(value))]
        counts[name] = scans[name].isin(found).sum()
    if listed := _counted(counts):
        warn(f"Other patients' scans have a withdrawn id in their {listed}. Correct it with --labels.")


def _counted(counts: dict[str, int]) -> str:
    return some([f'"{name}" ({count:,} scans)' for name, count in counts.items() if count])


def redacted(record: StoreRecord, scans: pd.DataFrame, earlier: StoreRecord) -> StoreRecord:
    """Returns `record` as a withdrawal leaves it, though the store now knows those ids only by digest.

    The texts of the `earlier` record need no search. New errors of skipped rows have too many words to try,
    so they lose their details.
    """
    if not (withdrawn := record.withdrawn).ids:
        return record
    texts = _names_of_files(record) - _names_of_files(earlier)
    words = pd.Series(list({phrase for text in texts for phrase in _phrases(text)}), dtype="str")
    words = words if record.options.patient_per_image else words[~words.str.contains(r"[/\\]")]
    sites = scans["site"].dropna().unique() if "per-site" in withdrawn.numbering else []
    known = known_patients(scans, record)
    named: list[str] = []
    for ids in (words, *(f"{site}/" + words for site in sites)):
        ids = ids.mask(ids.isin(known))
        alike = resembles_withdrawn(ids, withdrawn) & ~words.str.isdecimal()
        named += list(ids[is_withdrawn(ids, withdrawn) | alike])
    unchecked = {row.error for row in record.skipped} - {row.error for row in earlier.skipped}
    return without_patients(record, named, unchecked)


def _names_of_files(record: StoreRecord) -> set[str]:
    places = record.options.root, record.options.labels
    return {*record.sources, *record.added, *(str(place) for place in places if place)}


def _phrases(text: str) -> list[str]:
    words = list(re.finditer(r"[^\W_]+", text))
    return [
        text[first.start() : last.end()]
        for number, first in enumerate(words)
        for last in words[number : number + MOST_WORDS]
    ]


def known_patients(scans: pd.DataFrame, record: StoreRecord) -> pd.Series:
    """Returns the ids of the patients who have a scan in the store, or a row that was skipped."""
    skipped = [row.patient for row in record.skipped if row.patient is not None]
    return pd.Series([*scans["patient_id"].unique(), *skipped], dtype="str")


def without_patients(
    record: StoreRecord, patients: list[str], unchecked: Collection[str] = ()
) -> StoreRecord:
    """Returns a record in which no skipped row, source, option or folder names these patients.

    The `unchecked` lines of skipped rows lose their details too.
    """
    names = id_pattern(patients)
    skipped = []
    for line, patient in record.skipped:
        # A file may be named for its patient in any way, so a row that could be anyone's loses its text.
        row = re.match(r".*?, row \d+", line)
        origin = row[0] if row and not names.search(row[0].rpartition(", row")[0]) else "A row or file"
        safe = patient is not None and line not in unchecked and not names.search(line.removeprefix(origin))
        if patient not in patients:
            skipped.append(SkippedRow(line if safe else f"{origin}: {_REMOVED}", patient))

    def hidden(text: Any) -> Any:
        if not isinstance(text, str | os.PathLike) or re.fullmatch(_OWN_NAME, str(text)):
            return text
        return names.sub("[withdrawn]", str(text))

    return replace(
        with_slow_folders(record),
        sources=tuple(dict.fromkeys(map(hidden, record.sources))),
        added=tuple(dict.fromkeys(map(hidden, record.added))),
        options=replace(
            record.options, root=hidden(record.options.root), labels=hidden(record.options.labels)
        ),
        skipped=tuple(dict.fromkeys(skipped)),  # A source that is added again reports its rows again.
    )


def id_pattern(patients: list[str]) -> re.Pattern[str]:
    """Returns a pattern for these ids in a text, with or without their site, but not inside a longer word."""
    ids = {form for patient in patients for form in (patient, patient.rpartition("/")[2]) if form}
    any_id = "|".join(map(re.escape, sorted(ids))) or "(?!)"
    return re.compile(rf"(?<![^\W_])(?:{any_id})(?![^\W_])", re.IGNORECASE)
