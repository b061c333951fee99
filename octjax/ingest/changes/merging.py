"""Joins the table of new scans to a store's: their labels, protocols, modality and kind of time."""

import pandas as pd

from octjax.data.roles import label_columns, protocols
from octjax.data.store import Store
from octjax.errors import InputError, some, warn
from octjax.ingest.options import Options
from octjax.ingest.sources.cells import single_spaced
from octjax.ingest.sources.numbers import without_placeholders
from octjax.ingest.sources.patients import one_spelling
from octjax.spreadsheets import as_text

_TIME_WORDS = {
    "date": "calendar dates",
    "mixed": "dates for some patients, and time since baseline for others",
}


def joint_time(store: Store, new: pd.DataFrame, time: str | None) -> str | None:
    """Returns the store's kind of time once it has the `new` scans, whose kind is `time`."""
    stored, timed = store.record["time"], new["patient_id"][new["day"].notna()]
    if timed.empty or stored is None:
        return stored if timed.empty else time
    ours, theirs = (_TIME_WORDS.get(kind, "time since baseline") for kind in (stored, time or ""))
    # A store of both kinds does not say which a patient has.
    known = store.scans["patient_id"][store.scans["day"].notna()]
    if known.isin(timed.unique()).any() if stored == "mixed" else ours != theirs:
        raise InputError(
            f"{store.path} has {ours}, and the new scans have {theirs}, so gaps may be wrong. Give "
            f"time as the store has it, or prepare all the sources with --splits-from {store.path}."
        )
    return stored if stored in (time, "mixed") else "day"


def modalities(scans: pd.DataFrame) -> set[str]:
    """Returns what the DICOM files among listed scans say that they are."""
    return set(scans["_modality"].dropna()) if "_modality" in scans else set()


def check_modality(store: Store, listed: pd.DataFrame, options: Options) -> None:
    stored = store.record["modalities"]
    if stored and not options.modality and (others := sorted(modalities(listed).difference(stored))):
        raise InputError(
            f"The DICOM files of {store.path} are {' and '.join(stored)}, and the source has "
            f"{' and '.join(others)} (OPT is OCT, OP a photograph or localiser). Give those a store of their "
            f"own or, to mix them, pass --modality {others[0]}."
        )


def in_stored_spelling(store: Store, listed: pd.DataFrame) -> pd.DataFrame:
    """Spells text as the store does, if only spaces, or the case of a label, differ."""
    listed = listed.copy()
    for name in dict.fromkeys(["site", "protocol", *label_columns(listed)]):
        if all(name in side and side[name].dtype == "str" for side in (store.scans, listed)):
            stored = store.scans[name].dropna().drop_duplicates()
            spelling = dict(zip(single_spaced(stored).str.strip(), stored, strict=True))
            others = listed[name].where(~listed[name].isin(stored))
            listed[name] = others.map(spelling).astype("str").fillna(listed[name])
            if name not in ("site", "protocol"):
                listed[name] = one_spelling(listed[name], store.record["options"]["similar_ids"], stored)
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
                f"{examples}. Mend or blank those cells, or give the column another name."
            )
        listed[name] = pd.to_numeric(label).astype(float)
    return in_stored_spelling(store, listed)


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
            updated[name] = _stacked([old.drop(taken.index, errors="ignore"), taken], stored.index)
    return updated


def appended(stored: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of `stored`, and then those of `new`. A column that one lacks is blank there."""
    if new.empty:
        return stored.copy()
    new = new.set_axis(range(len(stored), len(stored) + len(new)))
    index = pd.RangeIndex(len(stored) + len(new))
    names = [name for name in dict.fromkeys([*stored, *new]) if not name.startswith("_")]
    columns = {
        name: _stacked([side[name] for side in (stored, new) if name in side], index) for name in names
    }

    def lacked(scans: pd.DataFrame, other: pd.DataFrame) -> list[str]:
        labels = [name for name in label_columns(other) if name not in scans and other[name].notna().any()]
        site = ["site"] if scans["site"].isna().all() and other["site"].notna().any() else []
        return [f'"{name}"' for name in [*site, *labels]]

    if lacking := lacked(new, stored):
        warn(f"The {len(new):,} new scans have no {some(lacking)}. Labels can be joined with --labels.")
    if extra := lacked(stored, new):
        warn(f"The {len(stored):,} earlier scans have no {some(extra)}, which the new ones have.")
    return pd.DataFrame(columns)


def with_protocols(stored: pd.DataFrame, listed: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Fills blank protocols from `listed`, indexed by the store's rows. Returns the table, and how many."""
    if "protocol" in label_columns(stored):
        warn('The store\'s label "protocol" is now a role: scans of different protocols never pair.')
    old, new = (
        side.reindex(stored.index, columns=["protocol"])["protocol"].map(as_text, "ignore").astype("str")
        for side in (stored, listed)
    )
    return stored.assign(protocol=old.fillna(new)), int((old.isna() & new.notna()).sum())


def warn_of_unknown_protocols(scans: pd.DataFrame) -> None:
    known = protocols(scans).notna().groupby(scans["patient_id"])
    if count := (known.any() & ~known.all()).sum():
        warn(
            f"{count:,} patients have scans with a protocol and scans without, which never pair. To fill in "
            "those of stored scans, give --add a source that lists them too."
        )


def _stacked(parts: list[pd.Series], index: pd.Index) -> pd.Series:
    """Joins parts of a column. A blank part has no say in its type, and booleans with blanks are numbers."""
    column = pd.concat([part for part in parts if part.notna().any()] or parts[:1]).reindex(index)
    return column.astype(float) if column.dtype == object else column
