"""Gives stored scans new or corrected labels, from `--labels` or from a source that lists them again."""

from pathlib import Path

import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.common.text import single_spaced
from octjax.errors import InputError, some
from octjax.ingest.options import Options
from octjax.ingest.tables.columns import without_placeholders
from octjax.ingest.tables.labels import comparable, join_labels, read_records
from octjax.ingest.tables.patients import one_spelling
from octjax.ingest.update.blocklist import without_withdrawn_paths
from octjax.ingest.update.settings import inherited
from octjax.ingest.update.transaction import changing
from octjax.storage.roles import label_columns
from octjax.storage.store import Store


def relabel(path: Path, given: Options, overwrite: bool) -> None:
    """Joins the table of `--labels` to the store's scans. Its pixels and fingerprint do not change."""
    with changing(path) as change:
        store, original = change.store, change.store.recorded.options
        given = inherited(given, original, "shifted_dates")
        records, options = read_records(given), inherited(given, original, "patient_ids", "similar_ids")
        scans = join_labels(store.scans, store.recorded.time, records, options, overwrite)
        scans = scans if overwrite else _in_stored_spelling(store, scans)
        scans = without_withdrawn_paths(scans, store.recorded.withdrawn, store.scans)
        labels, sentence = label_changes(store.scans, scans)
        if labels:
            change.commit(sentence, labels, scans=scans)


def label_changes(before: pd.DataFrame, after: pd.DataFrame) -> tuple[list[str], str]:
    """Returns the labels that differ between two tables of the same scans, and a sentence that says how."""
    found = {}
    for name in label_columns(after):
        if name in before and before[name].equals(after[name]):
            continue
        old, new = comparable(before.reindex(columns=[name])[name], after[name])
        both = old.notna() & new.notna()
        counts = {
            "corrected": (old[both].to_numpy(object) != new[both].to_numpy(object)).sum(),
            "filled in": (old.isna() & new.notna()).sum(),
        }
        if said := " and ".join(f"{count:,} {verb}" for verb, count in counts.items() if count):
            found[name] = f'"{name}" ({said})'
    return list(found), f"Changed the labels {some(list(found.values()))}." if found else ""


def _in_stored_spelling(store: Store, listed: pd.DataFrame) -> pd.DataFrame:
    """Spells text as the store does, if only spaces, or the case of a label, differ."""
    listed = listed.copy()
    for name in dict.fromkeys(["site", "protocol", *label_columns(listed)]):
        if all(name in side and side[name].dtype == "str" for side in (store.scans, listed)):
            stored = store.scans[name].dropna().drop_duplicates()
            spelling = dict(zip(single_spaced(stored).str.strip(), stored, strict=True))
            others = listed[name].where(~listed[name].isin(stored))
            listed[name] = others.map(spelling).astype("str").fillna(listed[name])
            if name not in ("site", "protocol"):
                listed[name] = one_spelling(listed[name], store.recorded.options.similar_ids, stored)
    return listed


def in_stored_kinds(store: Store, listed: pd.DataFrame) -> pd.DataFrame:
    """Returns `listed` with text where the store has text. It refuses text where the store has numbers."""
    listed = listed.copy()
    for name in label_columns(listed):
        stored, label = store.scans.get(name), listed[name]
        if stored is None or stored.isna().all() or (stored.dtype == "str") == (label.dtype == "str"):
            continue
        if stored.dtype == "str":
            listed[name] = _as_stored_text(label, stored)
            continue
        label = without_placeholders(label)
        if (words := label.notna() & pd.to_numeric(label, errors="coerce").isna()).any():
            examples = some([f"{label[row]!r} ({listed['_origin'][row]})" for row in label.index[words]])
            raise InputError(
                f'"{name}" holds numbers or true and false in {store.path}, but the source has text: '
                f"{examples}. Mend or blank those cells, or give the column another name.",
                "text-in-numbers",
            )
        listed[name] = pd.to_numeric(label).astype(float)
    return _in_stored_spelling(store, listed)


def _as_stored_text(label: pd.Series, stored: pd.Series) -> pd.Series:
    """A few rows may look like numbers, though the column is text. 1.5 is then the store's class "1.50"."""
    classes = stored.dropna().drop_duplicates()
    truths = classes.str.lower().map({"true": 1.0, "false": 0.0})
    values = pd.to_numeric(classes, errors="coerce").fillna(truths).astype(float)
    spelling = dict(zip(values, classes, strict=True)) | {
        value: text for value, text in zip(values, classes, strict=True) if as_text(value) == text
    }
    return label.map(lambda value: spelling.get(value, as_text(value)), "ignore").astype("str")


def updated_labels(
    stored: pd.DataFrame, listed: pd.DataFrame, overwrite: bool, options: Options
) -> pd.DataFrame:
    """Fills blank labels from `listed`, indexed by the store's rows. With `overwrite`, it replaces any."""
    updated = stored.copy()
    for name in label_columns(listed):
        new = listed[name].dropna()
        if new.empty:
            continue
        old = stored[name].dropna() if name in stored else new[:0]
        shared = new.index.intersection(old.index)
        differing = shared[new[shared].to_numpy(object) != old[shared].to_numpy(object)]
        if len(differing) and not overwrite:
            fault = (
                f'The source has another "{name}" for {len(differing):,} stored scans '
                f"({some(list(stored['path'][differing]))}). To correct the store, pass --overwrite."
            )
            options.stop_unless_accepted("stored-scans", fault, "the store is right")
        taken = new.drop(shared.difference(differing) if overwrite else shared)
        if len(taken):
            updated[name] = joined_column([old.drop(taken.index, errors="ignore"), taken], stored.index)
    return updated


def joined_column(parts: list[pd.Series], index: pd.Index) -> pd.Series:
    """Joins parts of a column. A blank part has no say in its type, and booleans with blanks are numbers."""
    column = pd.concat([part for part in parts if part.notna().any()] or parts[:1]).reindex(index)
    return column.astype(float) if column.dtype == object else column
