"""`--add`: appends new scans to a store. Nobody changes split, and only new files are decoded."""

import logging
from contextlib import closing
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import InputError, some, warn
from octjax.ingest.checks.cohort import cohort_warnings
from octjax.ingest.checks.problems import Problems
from octjax.ingest.cohort import add_labels, modalities, origins_of, skipped_rows, store_columns
from octjax.ingest.colours import ColourCheck
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.tables.opening import Sources
from octjax.ingest.tables.read import read_sources, renumbered
from octjax.ingest.update.blocklist import withdrawn_by_pixels, without_withdrawn
from octjax.ingest.update.match import (
    ScanMatcher,
    check_edited_roles,
    folder_digests,
    match_patients,
    with_own_paths,
    with_site_in_paths,
)
from octjax.ingest.update.redact import redacted, without_withdrawn_paths
from octjax.ingest.update.relabel import in_stored_kinds, joined_column, label_changes, updated_labels
from octjax.ingest.update.settings import for_adding
from octjax.ingest.update.splits import (
    dealt_splits,
    given_names,
    groups_of,
    names_by_patient,
    shares_for,
    shares_of,
    stored_names,
    tied_splits,
)
from octjax.ingest.update.transaction import Change, changing
from octjax.ingest.writing import StoreWriter, blank_like
from octjax.storage.feature_files import cache_keys
from octjax.storage.roles import is_annotated, label_columns, protocols, source_slices
from octjax.storage.store import Store

logger = logging.getLogger(__name__)
_TIME_WORDS = {
    "date": "calendar dates",
    "mixed": "dates for some patients, and time since baseline for others",
}


def add_scans(path: Path, sources: Sources, given: Options, overwrite: bool) -> None:
    """Adds the scans that the store lacks, and fills the others' blank labels, or all with `overwrite`."""
    with changing(path) as change:
        store, problems = change.store, Problems()
        options, names = for_adding(store, sources, given, change.scratch), stored_names(store)
        listing = read_sources(sources, options, problems, change.scratch / "sources", need_paths=True)
        withdrawn = store.recorded.withdrawn
        listing = without_withdrawn(with_site_in_paths(store, listing, sources), withdrawn, names, options)
        listing = match_patients(store, names, listing, options)
        if listing.scans.empty:
            return
        _check_modality(store, listing.scans, options)
        listed = in_stored_kinds(store, add_labels(listing, options, problems))
        time = _joint_time(store, listed[~problems.spoil(listed["_origin"])], listing.time)

        matcher = ScanMatcher(store, listed, listing)
        colours = ColourCheck.of(store.recorded.mask_classes)
        new, again, skipped = _new_and_stored(change, matcher, listed, options, problems, colours)
        new = new[~withdrawn_by_pixels(new, withdrawn, names["patient_id"])]
        new, again = (
            without_withdrawn_paths(part, withdrawn, store.scans, also=new) for part in (new, again)
        )
        stored_origins = store.origins.assign(read_at=matcher.read_at)
        new_origins = origins_of(new, listing.names, matcher.began)
        new, prefixes = with_own_paths(store, new, listing.names)
        check_edited_roles(store, again, options)
        relabelled = updated_labels(store.scans, again, overwrite, options)
        labels, label_sentence = label_changes(store.scans, relabelled)

        # The source may now put stored patients in one group, which ties their splits as a new scan would.
        regrouped = again.assign(split=store.scans["split"].loc[again.index]).dropna(subset="group_id")
        regrouped = regrouped[~_pairs(regrouped).isin(_pairs(names))]
        completed, named = relabelled, 0
        if len(new) or "source_hash" in relabelled:  # Without that column, `protocol` is a label.
            completed, named = _with_protocols(relabelled, again)
        if new.empty and regrouped.empty and not named:
            logger.info("There is no new scan." + f" {label_sentence}" * bool(labels))
            if labels:
                change.commit(relabelled, label_sentence, labels)
            return
        shares = shares_for(store, given)
        tied = pd.concat([new, regrouped], ignore_index=True)
        splits = tied_splits(tied, store, names, options)[: len(new)].set_axis(new.index)
        names = pd.concat([names, given_names(tied)]).drop_duplicates()
        scans = _appended(completed, new.assign(split=splits))
        scans["group_id"] = groups_of(scans, names)
        scans["split"] = dealt_splits(scans, store, shares, options)
        origins = pd.concat([stored_origins, new_origins], ignore_index=True) if len(new) else stored_origins
        if new_origins["central"].any():
            scans = _with_one_centre(scans, origins["central"], len(store))

        if len(new):
            _append_arrays(change, new, options.channels)
        before = store.recorded
        record = replace(
            before,
            folders=tuple(sorted({*(before.folders or ()), *folder_digests(listed, listing.names).dropna()})),
            modalities=tuple(sorted({*before.modalities, *modalities(new)})),
            time=time,
            added=tuple(dict.fromkeys([*before.added, *listing.names, *prefixes])),
            options=replace(before.options, channels=given.channels or before.options.channels),
            skipped=tuple(dict.fromkeys([*before.skipped, *skipped_rows(skipped, problems)])),
            mask_classes=colours.classes,
            groups=names_by_patient(names),
            shares=shares_of(store),  # Any that were given are for these scans alone.
            cached_as=cache_keys(store),
        )
        sentence = " ".join(filter(None, [_sentence(store, scans, len(regrouped), named), label_sentence]))
        change.commit(store_columns(scans), sentence, labels, redacted(record, scans, before), origins)
    logger.info(sentence)
    _warn_of_unknown_protocols(scans)
    for message in cohort_warnings(scans, time):
        warn(message)


def _new_and_stored(
    change: Change,
    matcher: ScanMatcher,
    listed: pd.DataFrame,
    options: Options,
    problems: Problems,
    colours: ColourCheck,
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Parts the listed scans into the new, the stored and the bad.

    The new are decoded, and their index is their row in the scratch arrays. That of the stored is their row
    in the store.
    """
    matcher.by_path(options)
    if len(archived := listed["path"][matcher.archived]):
        logger.info(f"Passed over stored volumes whose files are gone: {some(list(archived))}.")
        listed = listed.drop(archived.index)
    unknown = listed.drop(matcher.rows.index)
    # A file is decoded whole, or a B-scan that was left out as blank would be taken for a blank file.
    reading = listed[
        listed.index.isin(unknown.index) | listed["_file"].isin(unknown["_file"].dropna().unique())
    ]
    with closing(StoreWriter(change.scratch, options.channels)) as writer:
        new = reading.reset_index(drop=True).assign(pixel_hash="", source_hash="")
        new = decode_scans(new, options, problems, writer.add, colours) if len(new) else new
    bad = problems.spoil(listed["_origin"])
    # The stored rows count as good ones, so that --skip-bad works even if all the others are bad.
    problems.settle(listed["_origin"][~bad | listed.index.isin(unknown.index)], options.skip_bad)
    new = new.set_axis(reading.index[new.index])
    matcher.by_pixels(new, options)
    rows = matcher.rows
    if len(rows):
        logger.info(f"{len(rows):,} of the {len(listed):,} scans listed are in the store already.")
    if lines := problems.lines(listed["_origin"][rows.index]):
        warn(f"The store keeps its labels for these faulty rows of stored scans: {some(lines, ' ')}")
    new, rows = new.reset_index(drop=True)[~new.index.isin(rows.index)], rows[~bad[rows.index]]
    stored = listed.loc[rows.index].set_axis(rows.to_numpy())
    return new, stored, unknown[bad[unknown.index]]


def _pairs(names: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(names[["patient_id", "group_id"]])


def _sentence(store: Store, scans: pd.DataFrame, regrouped: int, named: int) -> str:
    new = scans["patient_id"][len(store) :]
    known = store.scans["patient_id"].loc[lambda ids: ids.isin(new.unique())].nunique()
    counts = {
        f"Added {len(new):,} scans, of {new.nunique() - known:,} new and {known:,} known patients.": len(new),
        f"Regrouped {regrouped:,} scans.": regrouped,
        f"Filled in the protocol of {named:,} scans.": named,
    }
    return " ".join(sentence for sentence, count in counts.items() if count)


def _append_arrays(change: Change, new: pd.DataFrame, channels: int | None) -> None:
    """Appends the rows of the scratch arrays that the index of `new` names."""
    store, images = change.store, np.load(change.scratch / "images.npy", mmap_mode="r")
    channels = channels or store.images.shape[-1]
    if images.shape[-1] > channels:
        colour = [(images[row] != images[row, ..., :1]).any() for row in new.index]
        if paths := list(new["path"][colour]):
            raise InputError(
                f"{store.path} is grey, and {len(paths):,} new scans have colour ({some(paths)}). Pass "
                "--channels 1 to make them grey, or --channels 3 to give the whole store three channels."
            )
    rows = (images[row, ..., :channels] for row in new.index)
    if channels > store.images.shape[-1]:
        change.replace("images", chain((image.repeat(channels, axis=-1) for image in store.images), rows))
    else:
        change.append("images", rows)

    for kind, role in {"masks": "mask_path", "layers": "layers_path"}.items():
        old = getattr(store, kind)
        if role in new and new[role].notna().any():
            array = np.load(change.scratch / f"{kind}.npy", mmap_mode="r")
            rows = (array[row] for row in new.index)
            if old is None:
                change.replace(kind, chain(repeat(None, len(store)), rows))
            elif old.shape[1:] == array.shape[1:]:
                change.append(kind, rows)
            else:
                raise InputError(
                    f"The new layers have {array.shape[1]} surfaces, and those of {store.path} have "
                    f"{old.shape[1]}. Give the same surfaces, with NaN for missing ones."
                )
        elif old is not None:
            warn(f"The {len(new):,} new scans have no {role}, so their {kind} are blank.")
            change.append(kind, repeat(blank_like(old[0]), len(new)))


def _with_one_centre(scans: pd.DataFrame, central: pd.Series, stored: int) -> pd.DataFrame:
    """Numbers the central B-scans of an eye alike, as `take_central` does in one source, so that they pair.

    Only eyes with a new centre change. The new rows come after the `stored` ones.
    """
    eyes = scans.groupby(["patient_id", "eye"], dropna=False).ngroup()
    central = central & eyes.isin(eyes[central & (scans.index >= stored)])
    position, source = renumbered(scans, central, is_annotated(scans) & ~central), source_slices(scans)
    return scans.assign(slice=position, source_slice=source.where(source != position))


def _joint_time(store: Store, new: pd.DataFrame, time: str | None) -> str | None:
    """Returns the store's kind of time once it has the `new` scans, whose kind is `time`."""
    stored, timed = store.recorded.time, new["patient_id"][new["day"].notna()]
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


def _check_modality(store: Store, listed: pd.DataFrame, options: Options) -> None:
    stored = store.recorded.modalities
    if stored and not options.modality and (others := sorted(modalities(listed).difference(stored))):
        raise InputError(
            f"The DICOM files of {store.path} are {' and '.join(stored)}, and the source has "
            f"{' and '.join(others)} (OPT is OCT, OP a photograph or localiser). Give those a store of their "
            f"own or, to mix them, pass --modality {others[0]}."
        )


def _appended(stored: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of `stored`, and then those of `new`. A column that one lacks is blank there."""
    if new.empty:
        return stored.copy()
    new = new.set_axis(range(len(stored), len(stored) + len(new)))
    index = pd.RangeIndex(len(stored) + len(new))
    names = [name for name in dict.fromkeys([*stored, *new]) if not name.startswith("_")]
    columns = {
        name: joined_column([side[name] for side in (stored, new) if name in side], index) for name in names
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


def _with_protocols(stored: pd.DataFrame, listed: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Fills blank protocols from `listed`, indexed by the store's rows. Returns the table, and how many."""
    if "protocol" in label_columns(stored):
        warn('The store\'s label "protocol" is now a role: scans of different protocols never pair.')
    old, new = (
        side.reindex(stored.index, columns=["protocol"])["protocol"].map(as_text, "ignore").astype("str")
        for side in (stored, listed)
    )
    return stored.assign(protocol=old.fillna(new)), int((old.isna() & new.notna()).sum())


def _warn_of_unknown_protocols(scans: pd.DataFrame) -> None:
    known = protocols(scans).notna().groupby(scans["patient_id"])
    if count := (known.any() & ~known.all()).sum():
        warn(
            f"{count:,} patients have scans with a protocol and scans without, which never pair. To fill in "
            "those of stored scans, give --add a source that lists them too."
        )
