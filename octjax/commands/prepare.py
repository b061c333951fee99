"""`prepare`: from manifests, folders or TFDS datasets to a store; and later changes to that store."""

import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from octjax.common.files import Location
from octjax.errors import InputError, warn
from octjax.ingest.annotations.reading import with_mask_labels
from octjax.ingest.checks.cohort import cohort_warnings, shared_splits
from octjax.ingest.checks.problems import Problems
from octjax.ingest.cohort import add_labels, finish_table, modalities, origins_of, skipped_rows
from octjax.ingest.colours import ColourCheck
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.staging import staged_folder
from octjax.ingest.tables.labels import read_records
from octjax.ingest.tables.opening import Sources, as_store
from octjax.ingest.tables.read import read_sources
from octjax.ingest.update.add import add_scans
from octjax.ingest.update.match import folder_digests, match_patients
from octjax.ingest.update.redact import redacted, without_withdrawn_paths
from octjax.ingest.update.relabel import relabel
from octjax.ingest.update.settings import for_labelling, given_options
from octjax.ingest.update.splits import SplitTransfer, given_names, names_by_patient
from octjax.ingest.update.withdraw import Exclusion, read_replaced, withdraw_patients
from octjax.ingest.writing import StoreWriter, holds_only_a_store
from octjax.storage.options import StoreOptions
from octjax.storage.store import Store, is_store, open_store
from octjax.storage.store_record import StoreRecord

# The options allowed when updating labels. The others affect pixels, pairs or splits, which cannot change.
_FOR_LABELS = {
    *("labels", "label_columns", "keep_labels", "tolerance_days", "similar_ids", "skip_bad"),
    *("labels_for_all_visits", "labels_for_both_eyes", "encoding", "date_format", "shifted_dates", "decimal"),
    *("hidden_rows", "swapped_dates", "accept"),
}


def prepare(
    source: Sources | Store,
    out: Location | None = None,
    size: tuple[int, int] = (208, 256),
    *,
    cohort: str | None = None,
    overwrite: bool = False,
    add: Sources | None = None,
    withdraw: str | Iterable[str] | None = None,
    splits_from: Store | Location | None = None,
    **options: Any,
) -> Store:
    """Reads scans into a store, split by patient; or changes a store's scans or labels.

    `prepare SOURCE... --out STORE` makes a store, which appears whole or not at all. `prepare STORE` makes
    one change to it, with `--add`, `--withdraw` or `--labels`.

    Args:
        source (SOURCE...): A manifest (CSV, TSV, xlsx, Parquet), a folder, `tfds:NAME` or a store. Several
            may be named as `SITE=SOURCE`. In Python, it may also be a DataFrame, a list, or a dict by site.
        out (--out STORE): The folder to write.
        cohort (--cohort NAME): Stores of one cohort share their patient ids. By default, it is the name of
            the source's folder.
        overwrite (--overwrite): Replaces a store at `--out`, and keeps out who withdrew from it; or replaces
            a store's differing labels.

    When the cohort changes:
        add (--add SOURCE...): Appends the scans that the store lacks. Nobody changes split.
        withdraw (--withdraw PATIENT...): Removes these patients, and keeps them out.
        splits_from (--splits-from STORE): Keeps that store's splits, and leaves out who withdrew from it.

    Returns:
        The store. The other keywords are the flags that say how to read the source, as in
        `octjax.prepare("visits.xlsx", "store", columns={"eye": "Laterality"}, split="80/10/10")`.
    """
    settings, store = Options(size=size, **options), as_store(source)
    if store is None and (add is not None or withdraw is not None):
        named = f"{source} is not one" if isinstance(source, str | Path) else "the first argument is not one"
        raise InputError(
            f"--add and --withdraw change a store, and {named}. Write `prepare STORE --add SOURCE`."
        )
    if store is None:
        if out is None:
            raise InputError("Say where the store goes, with --out STORE.")
        return _make(source, Path(out), settings, cohort, overwrite, splits_from)

    path, given = store.path, set(given_options(settings))
    labelling = for_labelling(store, settings)
    del store  # It is opened again once it is locked.
    if splits_from is not None or cohort or (out is not None and Path(out).resolve() != path.resolve()):
        raise InputError(
            f"{path} is a store already. It is changed in place, with no --out, --cohort or --splits-from. "
            f"To make another, prepare the source again with --splits-from {path}."
        )
    if withdraw is not None:
        if add is not None or given - {"similar_ids"}:
            raise InputError("--withdraw takes no other change or option. Run it by itself.")
        patients = (
            list(withdraw) if isinstance(withdraw, Iterable) and not isinstance(withdraw, str) else [withdraw]
        )
        if not patients:
            raise InputError("Say who withdraws, by their patient_id.")
        withdraw_patients(path, [str(patient) for patient in patients], settings.similar_ids)
    elif add is not None:
        if as_store(add) is not None:
            raise InputError("--add takes a manifest or a folder of scans, and not a store. Give its source.")
        add_scans(path, add, settings, overwrite)
    elif settings.labels is None or given - _FOR_LABELS:
        raise InputError(
            f"{path} is a store already. Change it with --add SOURCE, --withdraw PATIENT, or --labels TABLE "
            f"and that table's options. Otherwise, prepare the source again with --splits-from {path}."
        )
    else:
        relabel(path, read_records(settings.labels, labelling), labelling, overwrite)
    return open_store(path)


def _make(
    source: Sources, out: Path, settings: Options, cohort: str | None, overwrite: bool, splits_from: Any
) -> Store:
    with staged_folder(out, "store", holds_only_a_store, overwrite) as folder:
        scratch, transfer = folder.parent / "scratch", None
        if splits_from is not None:
            earlier = open_store(getattr(splits_from, "path", splits_from))
            transfer = SplitTransfer(earlier, source, settings, scratch)
            settings, cohort = transfer.options, cohort or earlier.cohort
        exclusions, cached_as = _earlier_stores(out, transfer)

        def finish(scans: pd.DataFrame) -> pd.DataFrame:
            scans = transfer.finish_table(scans) if transfer else finish_table(scans, settings)
            if settings.split != "given" and (message := shared_splits(scans)):
                raise InputError(f"{message} To keep them as they are, pass --split given.")
            return scans

        problems, began = Problems(), time.time()
        listing = read_sources(source, settings, problems, scratch, need_paths=True)
        for exclusion in exclusions:
            listing = exclusion.listing(listing, settings)
        if transfer:
            listing = match_patients(transfer.store, transfer.names, listing, settings)
        # All that needs no pixels comes first, so that a mistake does not cost hours of decoding.
        scans = add_labels(listing, settings, problems)
        if not problems.spoil(scans["_origin"]).any():
            finish(scans)

        settings = with_mask_labels(settings, scans)
        with closing(StoreWriter(folder, settings.channels)) as writer:
            scans = decode_scans(scans, settings, problems, writer.add, colours := ColourCheck())
            problems.settle(listing.scans["_origin"], settings.skip_bad)
            kept = np.all([exclusion.kept(scans) for exclusion in exclusions], axis=0)
            if not kept.all():
                scans = scans[kept]
                writer.keep_only(np.flatnonzero(kept))
            record = StoreRecord(
                cohort=cohort or listing.cohort or out.resolve().name,
                time=listing.time,
                sources=tuple(listing.names),
                options=StoreOptions(**vars(settings)),
                skipped=skipped_rows(listing.scans, problems),
                folders=tuple(sorted(folder_digests(scans, listing.names).dropna().unique())),
                modalities=tuple(sorted(modalities(scans))),
                mask_classes=colours.classes,
                groups=names_by_patient(given_names(scans)),
                cached_as=cached_as,
            )
            if transfer:
                split = settings.split or transfer.store.recorded.options.split
                record = replace(record, options=replace(record.options, split=split), shares=transfer.shares)
            origins, scans = origins_of(scans, listing.names, began), finish(scans)
            for exclusion in exclusions:
                scans = without_withdrawn_paths(scans, exclusion.withdrawn, exclusion.scans)
                record = replace(record, withdrawn=record.withdrawn | exclusion.withdrawn)
            writer.finish(scans, origins, redacted(record, scans, earlier=StoreRecord()))
    for message in cohort_warnings(scans, listing.time):
        warn(message)
    return open_store(out)


def _earlier_stores(out: Path, transfer: SplitTransfer | None) -> tuple[list[Exclusion], tuple[str, ...]]:
    """Returns who must stay out of a new store at `out`, and the cache keys of any that it replaces."""
    exclusions, cached_as = list[Exclusion](), tuple[str, ...]()
    if is_store(out):
        replaced, cached_as = read_replaced(out)
        if transfer is None or not transfer.store.path.samefile(out.expanduser()):
            exclusions.append(replaced)
    if transfer:
        store = transfer.store
        exclusions.append(Exclusion(store.path, store.recorded.withdrawn, store.scans, transfer.names))
    return exclusions, cached_as
