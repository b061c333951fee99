"""`--add`: appends new scans to a store. Nobody changes split, and only new files are decoded."""

import logging
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.data.feature_files import cache_keys
from octjax.data.store import Store
from octjax.errors import some, warn
from octjax.ingest.changes import merging
from octjax.ingest.changes.arrays import append_arrays
from octjax.ingest.changes.centres import with_one_centre
from octjax.ingest.changes.edited_roles import check_edited_roles
from octjax.ingest.changes.groups import given_names, groups_of, names_record, stored_names
from octjax.ingest.changes.ids import Withdrawn
from octjax.ingest.changes.kept_splits import dealt_splits, shares_for, shares_of, tied_splits
from octjax.ingest.changes.known import among_patients_of
from octjax.ingest.changes.mentions import unnamed_record, without_paths
from octjax.ingest.changes.paths import folders, with_own_paths, with_site_in_paths
from octjax.ingest.changes.read_times import times_record
from octjax.ingest.changes.recognising import Recogniser
from octjax.ingest.changes.records import skipped_record
from octjax.ingest.changes.relabelling import label_changes
from octjax.ingest.changes.settings import for_adding
from octjax.ingest.changes.transaction import Change, changing
from octjax.ingest.checks import cohort_warnings
from octjax.ingest.cohort import add_labels, store_columns
from octjax.ingest.colours import ColourCheck
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.sources.opening import Sources
from octjax.ingest.sources.read import read_sources
from octjax.ingest.sources.slices import central_rows
from octjax.ingest.writing import StoreWriter

logger = logging.getLogger(__name__)


def add_scans(path: Path, sources: Sources, given: Options, overwrite: bool) -> None:
    """Adds the scans that the store lacks, and fills the others' blank labels, or all with `overwrite`."""
    with changing(path) as change:
        store, problems = change.store, Problems()
        options, names = for_adding(store, sources, given, change.scratch), stored_names(store)
        listing = read_sources(sources, options, problems, change.scratch / "sources", need_paths=True)
        listing = among_patients_of(store, names, with_site_in_paths(store, listing, sources), options)
        if listing.scans.empty:
            return
        merging.check_modality(store, listing.scans, options)
        withdrawn = Withdrawn.of(store.record)
        listed = merging.in_stored_kinds(store, add_labels(listing, options, problems))
        time = merging.joint_time(store, listed[~problems.spoil(listed["_origin"])], listing.time)

        recogniser = Recogniser(store, listed, listing)
        colours = ColourCheck.of(store.record)
        new, again, skipped = _new_and_stored(change, recogniser, listed, options, problems, colours)
        new = new[~withdrawn.by_pixels(new, names["patient_id"])]
        new, again = (without_paths(part, withdrawn, store.scans, also=new) for part in (new, again))
        new, prefixes = with_own_paths(store, new, listing.names)
        check_edited_roles(store, again, options)
        relabelled = merging.updated_labels(store.scans, again, overwrite, options)
        labels, label_sentence = label_changes(store.scans, relabelled)

        # The source may now put stored patients in one group, which ties their splits as a new scan would.
        regrouped = again.assign(split=store.scans["split"].loc[again.index]).dropna(subset="group_id")
        regrouped = regrouped[~_pairs(regrouped).isin(_pairs(names))]
        completed, named = relabelled, 0
        if len(new) or "source_hash" in relabelled:  # Without that column, `protocol` is a label.
            completed, named = merging.with_protocols(relabelled, again)
        if new.empty and regrouped.empty and not named:
            logger.info("There is no new scan." + f" {label_sentence}" * bool(labels))
            if labels:
                change.commit(relabelled, label_sentence, None, labels)
            return
        shares = shares_for(store, given)
        tied = pd.concat([new, regrouped], ignore_index=True)
        splits = tied_splits(tied, store, names, options)[: len(new)].set_axis(new.index)
        names = pd.concat([names, given_names(tied)]).drop_duplicates()
        scans = merging.appended(completed, new.assign(split=splits))
        scans["group_id"] = groups_of(scans, names)
        scans["split"] = dealt_splits(scans, store, shares, options)
        had_centres, central = store.record["centres"], central_rows(new)
        if central.any():
            scans = with_one_centre(scans, central, had_centres)

        if len(new):
            append_arrays(change, new, options.channels)
        added = [*store.record["added"], *listing.names, *prefixes]
        places = {*(store.record["folders"] or []), *folders(listed, listing.names).dropna()}
        record = store.record | names_record(names) | skipped_record(store.record, skipped, problems)
        record |= times_record(np.append(recogniser.read_at, np.full(len(new), recogniser.began)))
        record |= colours.record() | {
            "time": time,
            "options": store.record["options"] | ({"channels": given.channels} if given.channels else {}),
            "shares": shares_of(store),  # Any that were given are for these scans alone.
            "modalities": sorted(merging.modalities(new).union(store.record["modalities"])),
            "added": list(dict.fromkeys(added)),
            "folders": sorted(places),
            "centres": had_centres or bool(central.any()),
            "cached_as": cache_keys(store),
        }
        sentence = " ".join(filter(None, [_sentence(store, scans, len(regrouped), named), label_sentence]))
        change.commit(store_columns(scans), sentence, unnamed_record(record, scans, store.record), labels)
    logger.info(sentence)
    merging.warn_of_unknown_protocols(scans)
    for message in cohort_warnings(scans, time):
        warn(message)


def _new_and_stored(
    change: Change,
    recogniser: Recogniser,
    listed: pd.DataFrame,
    options: Options,
    problems: Problems,
    colours: ColourCheck,
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Parts the listed scans into the new, the stored and the bad.

    The new are decoded, and their index is their row in the scratch arrays. That of the stored is their row
    in the store.
    """
    recogniser.by_path(options)
    if len(archived := listed["path"][recogniser.archived]):
        logger.info(f"Passed over stored volumes whose files are gone: {some(list(archived))}.")
        listed = listed.drop(archived.index)
    unknown = listed.drop(recogniser.rows.index)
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
    recogniser.by_pixels(new, options)
    rows = recogniser.rows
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
