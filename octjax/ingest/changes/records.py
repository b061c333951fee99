"""What a store's record must hold, beside its options, for later changes to be right."""

import os
import re
from collections.abc import Collection
from typing import Any

import pandas as pd

from octjax.ingest.changes.groups import given_names, names_record
from octjax.ingest.changes.merging import modalities
from octjax.ingest.changes.paths import folders
from octjax.ingest.problems import Problems
from octjax.ingest.sources.slices import central_rows

_REMOVED = "the details were removed, as they may have named a patient who has withdrawn."
_OWN_NAME = r"(?:DataFrame|added) \d+"  # octjax numbered this source, so the number is no patient's.


def listing_record(scans: pd.DataFrame, sources: list[str]) -> dict[str, Any]:
    """Returns what a store's table does not say of its scans, given before their groups are joined."""
    places = sorted(folders(scans, sources).dropna().unique())
    kinds = {"centres": bool(central_rows(scans).any()), "modalities": sorted(modalities(scans))}
    return {"folders": places, "added": [], **kinds, **names_record(given_names(scans))}


def skipped_record(earlier: dict[str, Any], listed: pd.DataFrame, problems: Problems) -> dict[str, Any]:
    """Returns the errors of skipped rows, `earlier` ones too, and whose row each is."""
    bad = listed[problems.spoil(listed["_origin"])].drop_duplicates("_origin")
    found = [
        (line, None if pd.isna(patient) else patient)
        for origin, patient in bad[["_origin", "patient_id"]].to_numpy()
        for line in problems.lines(pd.Index([origin]))
    ]
    known = _skipped(earlier)
    seen = set(known)
    return _as_record(known + [pair for pair in found if pair not in seen])


def skipped_patients(record: dict[str, Any]) -> list[str]:
    return [patient for _, patient in _skipped(record) if patient is not None]


def without_patients(
    record: dict[str, Any], patients: list[str], unchecked: Collection[str] = ()
) -> dict[str, Any]:
    """Returns a record in which no skipped row, source or option names these patients.

    The `unchecked` lines of skipped rows lose their details too.
    """
    names = naming(patients)
    skipped = []
    for line, patient in _skipped(record):
        # A file may be named for its patient in any way, so a row that could be anyone's loses its text.
        row = re.match(r".*?, row \d+", line)
        origin = row[0] if row and not names.search(row[0].rpartition(", row")[0]) else "A row or file"
        safe = patient is not None and line not in unchecked and not names.search(line.removeprefix(origin))
        if patient not in patients:
            skipped.append((line if safe else f"{origin}: {_REMOVED}", patient))
    skipped = list(dict.fromkeys(skipped))  # A source that is added again reports its rows again.

    def hidden(text: Any) -> Any:
        if not isinstance(text, str | os.PathLike) or re.fullmatch(_OWN_NAME, str(text)):
            return text
        return names.sub("[withdrawn]", str(text))

    sources = {key: list(dict.fromkeys(map(hidden, record[key]))) for key in ("sources", "added")}
    places = {key: hidden(record["options"][key]) for key in ("root", "labels")}
    return record | sources | {"options": record["options"] | places} | _as_record(skipped)


def naming(patients: list[str]) -> re.Pattern[str]:
    """Returns a pattern for these ids in a text, with or without their site, but not inside a longer word."""
    ids = {form for patient in patients for form in (patient, patient.rpartition("/")[2]) if form}
    any_id = "|".join(map(re.escape, sorted(ids))) or "(?!)"
    return re.compile(rf"(?<![^\W_])(?:{any_id})(?![^\W_])", re.IGNORECASE)


def _skipped(record: dict[str, Any]) -> list[tuple[str, str | None]]:
    return list(zip(record["skipped"], record["skipped_patients"], strict=True)) if record else []


def _as_record(skipped: list[tuple[str, str | None]]) -> dict[str, Any]:
    return {"skipped": [line for line, _ in skipped], "skipped_patients": [patient for _, patient in skipped]}
