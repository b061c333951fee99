"""Takes a source's scans into a store: a new one, or one that exists, in which nobody changes split.

Both go the same way. The scans are listed and held against any earlier store, their files are decoded, their
patients are dealt to splits, and the record is brought up to date. `--add` decodes only the new files.
"""

import logging
from contextlib import closing
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import pandas as pd

from octjax.common.files import Location
from octjax.common.spreadsheets import as_text
from octjax.errors import InputError, some, warn
from octjax.ingest.annotations.colours import MOST_COMPARED, Colours
from octjax.ingest.annotations.reading import with_mask_labels
from octjax.ingest.checks.cohort import cohort_warnings, scarce_labels, shared_splits
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.staging import staged_folder
from octjax.ingest.tables.opening import Sources
from octjax.ingest.tables.read import Listing, central_rows, read_sources, renumbered
from octjax.ingest.update import blocklist, match, settings
from octjax.ingest.update.earlier import EarlierStore, given_names, groups_of, names_by_patient
from octjax.ingest.update.relabel import in_stored_kinds, joined_column, label_changes, updated_labels
from octjax.ingest.update.transaction import Change, StoreWriter, blank_like, changing, holds_only_a_store
from octjax.storage.options import StoreOptions
from octjax.storage.roles import (
    is_annotated,
    label_columns,
    predates_protocols,
    protocols,
    source_paths,
    source_slices,
    store_columns,
)
from octjax.storage.splits import complete_splits, join_groups, with_every_class
from octjax.storage.store import Store, is_store, open_store
from octjax.storage.store_record import SkippedRow, StoreRecord

logger = logging.getLogger(__name__)

_TIME_WORDS = {
    "date": "calendar dates",
    "mixed": "dates for some patients, and time since baseline for others",
}


def make_store(
    sources: Sources,
    out: Path,
    options: Options,
    cohort: str | None = None,
    overwrite: bool = False,
    splits_from: Store | Location | None = None,
) -> Store:
    """Reads scans into a store at `out`, which appears whole or not at all."""
    with staged_folder(out, "store", holds_only_a_store, overwrite) as folder:
        scratch, carried, record = folder.parent / "scratch", None, StoreRecord()
        if splits_from is not None:
            carried = EarlierStore.of(
                open_store(splits_from.path if isinstance(splits_from, Store) else splits_from)
            )
            options = settings.for_carrying(carried, sources, options, scratch)
            carried, cohort = carried.numbered_as(options), cohort or carried.record.cohort
        earlier = [carried] if carried else []
        if is_store(out):
            replaced = EarlierStore.replaced(out)
            record = StoreRecord(cached_as=replaced.record.cached_as)
            if not (carried and carried.path.samefile(out.expanduser())):
                earlier.insert(0, replaced)

        def refuse_if_empty(scans: pd.DataFrame, store: EarlierStore) -> None:
            if scans.empty and store.record.withdrawn.ids:
                remedy = " If these are other people, choose another --out." * (store is not carried)
                raise InputError(
                    f"Every patient of the source has withdrawn from {store.path}.{remedy}", "no-scans"
                )

        def with_splits(scans: pd.DataFrame) -> pd.DataFrame:
            scans = finish_table(scans, options, carried)
            if options.split != "given" and (message := shared_splits(scans)):
                raise InputError(f"{message} To keep them as they are, pass --split given.", "kept-splits")
            return scans

        listing = read_sources(sources, options, scratch)
        for store in earlier:
            listing.scans = blocklist.without_withdrawn(
                listing.scans, store.record.withdrawn, store.names, options
            )
            refuse_if_empty(listing.scans, store)
        if carried:
            listing.scans = carried.match_patients(listing.scans, options)
        # All that needs no pixels comes first, so that a mistake does not cost hours of decoding.
        listing.add_labels()
        if not listing.bad.any():
            with_splits(listing.scans)

        options = with_mask_labels(options, listing.scans)
        with closing(StoreWriter(folder, options.channels)) as writer:
            new = decode_scans(listing.scans, options, listing.problems, writer.add, colours := Colours())
            listing.settle()
            kept = pd.Series(True, new.index)
            for store in earlier:
                kept &= ~blocklist.withdrawn_by_pixels(new, store.record.withdrawn, store.names)
                refuse_if_empty(new[kept], store)
            if not kept.all():
                new = new[kept]
                writer.keep_only(kept)

            scans = with_splits(new)
            for store in earlier:
                scans = blocklist.without_withdrawn_paths(scans, store.record.withdrawn, store.scans)
                record = replace(record, withdrawn=record.withdrawn | store.record.withdrawn)
            split = options.split or (carried.record.options.split if carried else None)
            record = replace(
                _with_scans(record, listing, new, colours, listing.scans[listing.bad], new),
                cohort=cohort or listing.cohort or out.resolve().name,
                time=listing.time,
                sources=tuple(listing.names),
                options=replace(StoreOptions(**vars(options)), split=split),
                groups=names_by_patient(given_names(new)),
                shares=carried.shares(options.split) if carried else None,
            )
            writer.finish(scans, _origins(new, listing), blocklist.redacted(record, scans, StoreRecord()))
    for message in cohort_warnings(scans, listing.time):
        warn(message, "cohort")
    return open_store(out)


def finish_table(scans: pd.DataFrame, options: Options, carried: EarlierStore | None = None) -> pd.DataFrame:
    """Assigns groups and splits to valid scans, and returns them with the columns of a store."""
    scans = scans.reset_index(drop=True)
    if carried:
        scans["split"] = carried.tied_splits(scans, options)
        if "pixel_hash" in scans:
            carried.report_known(scans, options)
    scans["group_id"] = join_groups(scans)
    if carried:
        return store_columns(scans.assign(split=carried.dealt_splits(scans, options)))
    dealt = scans.assign(split=complete_splits(scans, options.split, options.stratify, options.seed))
    if scans["split"].isna().all() and (labels := scarce_labels(scans)):
        mended = with_every_class(dealt, labels, options.seed)
        if "pixel_hash" in scans and (moved := scans["patient_id"][mended != dealt["split"]].nunique()):
            logger.info(
                f"Few patients have {some(labels)}, so {moved} swapped splits, to bring more classes into "
                "both train and test."
            )
        dealt["split"] = mended
    return store_columns(dealt)


def _origins(new: pd.DataFrame, listing: Listing) -> pd.DataFrame:
    paths = source_paths(new, listing.names)
    return pd.DataFrame({"source_path": paths, "read_at": listing.began, "central": central_rows(new)})


def _modalities(scans: pd.DataFrame) -> set[str]:
    """Returns what the DICOM files among listed scans say that they are."""
    return set(scans["_modality"].dropna()) if "_modality" in scans else set()


def _with_scans(
    record: StoreRecord,
    listing: Listing,
    new: pd.DataFrame,
    colours: Colours,
    bad: pd.DataFrame,
    found: pd.DataFrame,
) -> StoreRecord:
    """Adds to a record what the `new` scans are, the `bad` rows, and the folders of the `found`."""
    skipped = [
        SkippedRow(line, None if pd.isna(patient) else patient)
        for origin, patient in bad.drop_duplicates("_origin")[["_origin", "patient_id"]].to_numpy()
        for line in listing.problems.lines(pd.Index([origin]))
    ]
    return replace(
        record,
        folders=tuple(
            sorted({*(record.folders or ()), *match.folder_digests(found, listing.names).dropna()})
        ),
        modalities=tuple(sorted({*record.modalities, *_modalities(new)})),
        skipped=tuple(dict.fromkeys([*record.skipped, *skipped])),
        mask_classes=tuple(colours)[:MOST_COMPARED],  # without the paths, which may name a patient
    )


def add_scans(path: Path, sources: Sources, given: Options, overwrite: bool) -> None:
    """Adds the scans that the store lacks, and fills the others' blank labels, or all with `overwrite`."""
    with changing(path) as change:
        store, earlier = change.store, EarlierStore.of(change.store)
        options, withdrawn = (
            settings.for_adding(store, sources, given, change.scratch),
            earlier.record.withdrawn,
        )
        listing = read_sources(sources, options, change.scratch / "sources")
        listed = match.with_site_in_paths(store, listing.scans, sources)
        listed = blocklist.without_withdrawn(listed, withdrawn, earlier.names, options)
        listing.scans = earlier.match_patients(listed, options)
        if listed.empty:
            return
        _check_modality(store, listed, options)
        listing.add_labels()
        listing.scans = in_stored_kinds(store, listing.scans)
        time = _joint_time(store, listing.scans[~listing.bad], listing.time)

        matcher, colours = (
            match.ScanMatcher(store, listing),
            dict.fromkeys(store.recorded.mask_classes, "the store"),
        )
        new, again, bad = _new_stored_and_bad(change, matcher, listing, colours)
        new = new[~blocklist.withdrawn_by_pixels(new, withdrawn, earlier.names)]
        new, again = (blocklist.without_withdrawn_paths(x, withdrawn, store.scans, new) for x in (new, again))
        origins = store.origins.assign(read_at=matcher.read_at)
        origins = pd.concat([origins, _origins(new, listing)], ignore_index=True) if len(new) else origins
        new, prefixes = match.with_own_paths(store, new, listing.names)
        match.check_edited_roles(store, again, options)
        scans = updated_labels(store.scans, again, overwrite, options)
        labels, label_sentence = label_changes(store.scans, scans)
        named = 0
        if len(new) or not predates_protocols(scans):
            scans, named = _with_protocols(scans, again)

        # The source may now put stored patients in one group, which ties their splits as a new scan would.
        regrouped = again.assign(split=store.scans["split"].loc[again.index]).dropna(subset="group_id")
        regrouped = regrouped.merge(earlier.names, how="left_anti")
        if new.empty and regrouped.empty and not named:
            logger.info("There is no new scan." + f" {label_sentence}" * bool(labels))
            if labels:
                change.commit(label_sentence, labels, scans=scans)
            return
        tied = pd.concat([new, regrouped], ignore_index=True)
        new["split"] = earlier.tied_splits(tied, options)[: len(new)].set_axis(new.index)
        names = pd.concat([earlier.names, given_names(tied)]).drop_duplicates()
        scans = _appended(scans, new)
        scans["group_id"] = groups_of(scans, names)
        scans["split"] = earlier.dealt_splits(scans, options)
        if len(new):
            scans = _with_one_centre(scans, origins["central"], len(store))
            _append_arrays(change, new, options.channels)

        before = earlier.record
        record = replace(
            _with_scans(before, listing, new, colours, bad, listing.scans),
            time=time,
            added=tuple(dict.fromkeys([*before.added, *listing.names, *prefixes])),
            options=replace(before.options, channels=given.channels or before.options.channels),
            groups=names_by_patient(names),
            shares=earlier.shares(),  # Any that were given are for these scans alone.
        )
        ids = new["patient_id"].drop_duplicates()
        known = ids.isin(store.scans["patient_id"]).sum()
        done = {
            f"Added {len(new):,} scans, of {len(ids) - known:,} new and {known:,} known patients.": len(new),
            f"Regrouped {len(regrouped):,} scans.": len(regrouped),
            f"Filled in the protocol of {named:,} scans.": named,
            label_sentence: len(labels),
        }
        sentence = " ".join(filter(done.get, done))
        record = blocklist.redacted(record, scans, before)
        change.commit(sentence, labels, scans=store_columns(scans), recorded=record, origins=origins)
    logger.info(sentence)
    has_protocol = protocols(scans).notna().groupby(scans["patient_id"])
    if count := (has_protocol.any() & ~has_protocol.all()).sum():
        warn(
            f"{count:,} patients have scans with a protocol and scans without, which never pair. To fill in "
            "those of stored scans, give --add a source that lists them too.",
            "missing-role",
        )
    for message in cohort_warnings(scans, time):
        warn(message, "cohort")


def _new_stored_and_bad(
    change: Change, matcher: match.ScanMatcher, listing: Listing, colours: Colours
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Parts the listed scans into the new, the stored and the bad.

    The new are decoded, and their index is their row in the scratch arrays. That of the stored is their row
    in the store.
    """
    listed, options, problems = listing.scans, listing.options, listing.problems
    matcher.by_path()
    if len(archived := listed["path"][matcher.archived]):
        logger.info(f"Passed over stored volumes whose files are gone: {some(list(archived))}.")
        listed = listed.drop(archived.index)
    unknown = ~listed.index.isin(matcher.rows.index)
    # A file is decoded whole, or a B-scan that was left out as blank would be taken for a blank file.
    reading = listed[unknown | listed["_file"].isin(listed["_file"][unknown].dropna().unique())]
    with closing(StoreWriter(change.scratch, options.channels)) as writer:
        new = decode_scans(reading, options, problems, writer.add, colours)
    bad = problems.spoil(listed["_origin"])
    # The stored rows count as good ones, so that --skip-bad works even if all the others are bad.
    problems.settle(listed["_origin"][~bad | unknown], options.skip_bad)
    matcher.by_pixels(new)
    if len(rows := matcher.rows):
        logger.info(f"{len(rows):,} of the {len(listed):,} scans listed are in the store already.")
    if lines := problems.lines(listed["_origin"][rows.index]):
        warn(
            f"The store keeps its labels for these faulty rows of stored scans: {some(lines, ' ')}",
            "kept-labels",
        )
    new, rows = new.reset_index(drop=True)[~new.index.isin(rows.index)], rows[~bad[rows.index]]
    return new, listed.loc[rows.index].set_axis(rows.to_numpy()), listed[unknown & bad]


def _with_protocols(stored: pd.DataFrame, listed: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Fills blank protocols from `listed`, indexed by the store's rows. Returns the table, and how many."""
    old = protocols(stored)
    if "protocol" in label_columns(stored):
        warn(
            'The store\'s label "protocol" is now a role: scans of different protocols never pair.', "cohort"
        )
        old = stored["protocol"].map(as_text, "ignore").astype("str")
    filled = old.fillna(protocols(listed))
    return stored.assign(protocol=filled), filled.count() - old.count()


def _check_modality(store: Store, listed: pd.DataFrame, options: Options) -> None:
    stored = store.recorded.modalities
    if stored and not options.modality and (others := sorted(_modalities(listed).difference(stored))):
        raise InputError(
            f"The DICOM files of {store.path} are {' and '.join(stored)}, and the source has "
            f"{' and '.join(others)} (OPT is OCT, OP a photograph or localiser). Give those a store of their "
            f"own or, to mix them, pass --modality {others[0]}.",
            "modality",
        )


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
            f"time as the store has it, or prepare all the sources with --splits-from {store.path}.",
            "mixed-time",
        )
    return stored if stored in (time, "mixed") else "day"


def _append_arrays(change: Change, new: pd.DataFrame, channels: int | None) -> None:
    """Appends the rows of the scratch arrays that the index of `new` names."""
    store, images = change.store, np.load(change.scratch / "images.npy", mmap_mode="r")
    channels = channels or store.images.shape[-1]
    if images.shape[-1] > channels:
        colour = [(images[row] != images[row, ..., :1]).any() for row in new.index]
        if paths := list(new["path"][colour]):
            raise InputError(
                f"{store.path} is grey, and {len(paths):,} new scans have colour ({some(paths)}). Pass "
                "--channels 1 to make them grey, or --channels 3 to give the whole store three channels.",
                "colour-scans",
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
                    f"{old.shape[1]}. Give the same surfaces, with NaN for missing ones.",
                    "other-surfaces",
                )
        elif old is not None:
            warn(f"The {len(new):,} new scans have no {role}, so their {kind} are blank.", "missing-values")
            change.append(kind, repeat(blank_like(old[0]), len(new)))


def _with_one_centre(scans: pd.DataFrame, central: pd.Series, stored: int) -> pd.DataFrame:
    """Numbers the central B-scans of an eye alike, as `take_central` does in one source, so that they pair.

    Only eyes with a new centre change. The new rows come after the `stored` ones.
    """
    eyes = scans.groupby(["patient_id", "eye"], dropna=False).ngroup()
    central = central & eyes.isin(eyes[central & (scans.index >= stored)])
    if not central.any():
        return scans
    position, source = renumbered(scans, central, is_annotated(scans) & ~central), source_slices(scans)
    return scans.assign(slice=position, source_slice=source.where(source != position))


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
        warn(
            f"The {len(new):,} new scans have no {some(lacking)}. Labels can be joined with --labels.",
            "missing-values",
        )
    if extra := lacked(stored, new):
        warn(
            f"The {len(stored):,} earlier scans have no {some(extra)}, which the new ones have.",
            "missing-values",
        )
    return pd.DataFrame(columns)
