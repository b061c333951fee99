"""`prepare`: from manifests, folders or TFDS datasets to a store; and later changes to that store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from octjax.common.files import Location
from octjax.errors import BadOption, InputError
from octjax.ingest.options import Options
from octjax.ingest.tables.opening import Sources, as_store
from octjax.ingest.update.add import add_scans, make_store
from octjax.ingest.update.relabel import relabel
from octjax.ingest.update.settings import given_options
from octjax.ingest.update.withdraw import withdraw_patients
from octjax.storage.store import Store, open_store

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
        raise BadOption(
            f"--add and --withdraw change a store, and {named}. Write `prepare STORE --add SOURCE`."
        )
    if store is None:
        if out is None:
            raise InputError("Say where the store goes, with --out STORE.", "missing-option")
        return make_store(source, Path(out), settings, cohort, overwrite, splits_from)

    path, given = store.path, set(given_options(settings))
    del store  # It is opened again once it is locked.
    if splits_from is not None or cohort or (out is not None and Path(out).resolve() != path.resolve()):
        raise BadOption(
            f"{path} is a store already. It is changed in place, with no --out, --cohort or --splits-from. "
            f"To make another, prepare the source again with --splits-from {path}."
        )
    if withdraw is not None:
        if add is not None or given - {"similar_ids"}:
            raise BadOption("--withdraw takes no other change or option. Run it by itself.")
        patients = (
            list(withdraw) if isinstance(withdraw, Iterable) and not isinstance(withdraw, str) else [withdraw]
        )
        if not patients:
            raise InputError("Say who withdraws, by their patient_id.", "missing-option")
        withdraw_patients(path, [str(patient) for patient in patients], settings.similar_ids)
    elif add is not None:
        if as_store(add) is not None:
            raise BadOption("--add takes a manifest or a folder of scans, and not a store. Give its source.")
        add_scans(path, add, settings, overwrite)
    elif settings.labels is None or given - _FOR_LABELS:
        raise InputError(
            f"{path} is a store already. Change it with --add SOURCE, --withdraw PATIENT, or --labels TABLE "
            f"and that table's options. Otherwise, prepare the source again with --splits-from {path}.",
            "out-exists",
        )
    else:
        relabel(path, settings, overwrite)
    return open_store(path)
