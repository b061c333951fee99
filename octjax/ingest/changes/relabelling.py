"""`--labels` on a store: new or corrected labels, with a line in its history."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from octjax.data.roles import label_columns
from octjax.errors import some
from octjax.ingest.changes.ids import Withdrawn
from octjax.ingest.changes.mentions import without_paths
from octjax.ingest.changes.merging import in_stored_spelling
from octjax.ingest.changes.transaction import changing
from octjax.ingest.labels import join_labels
from octjax.ingest.options import Options
from octjax.ingest.sources.records import Records
from octjax.spreadsheets import as_text


def relabel(path: Path, records: Records, given: Options, overwrite: bool) -> None:
    """Joins `records` to the store's scans. Its pixels and fingerprint do not change."""
    with changing(path) as change:
        store, original = change.store, change.store.record["options"]
        similar_ids = given.similar_ids or original["similar_ids"]
        options = replace(given, patient_ids=original["patient_ids"], similar_ids=similar_ids)
        scans = join_labels(store.scans, store.record["time"], records, options, overwrite)
        scans = scans if overwrite else in_stored_spelling(store, scans)
        scans = without_paths(scans, Withdrawn.of(store.record), store.scans)
        labels, sentence = label_changes(store.scans, scans)
        if labels:
            change.commit(scans, sentence, None, labels)


def label_changes(before: pd.DataFrame, after: pd.DataFrame) -> tuple[list[str], str]:
    """Returns the labels that differ between two tables of the same scans, and a sentence that says how."""
    found = {}
    for name in label_columns(after):
        if name in before and before[name].equals(after[name]):
            continue
        new = after[name]
        old = before[name] if name in before else pd.Series(index=new.index, dtype=float)
        both = old.notna() & new.notna()
        if (old.dtype == "str") != (new.dtype == "str"):
            old, new = (label.map(as_text, "ignore") for label in (old, new))
        counts = {
            "corrected": (old[both].to_numpy(object) != new[both].to_numpy(object)).sum(),
            "filled in": (old.isna() & new.notna()).sum(),
        }
        if said := " and ".join(f"{count:,} {verb}" for verb, count in counts.items() if count):
            found[name] = f'"{name}" ({said})'
    return list(found), f"Changed the labels {some(list(found.values()))}." if found else ""
