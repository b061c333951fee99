"""`inspect`: counts a cohort's patients, pairs and labels, before any time is spent on training."""

import json
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from octjax.errors import BadOption, some, warn
from octjax.ingest.annotations.reading import with_mask_labels
from octjax.ingest.checks.cohort import cohort_warnings
from octjax.ingest.checks.summary import Summary, summarise
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.staging import temporary_folder
from octjax.ingest.tables.opening import Sources, as_store
from octjax.ingest.tables.read import Listing, read_sources
from octjax.ingest.update.add import finish_table
from octjax.storage.store import Store

logger = logging.getLogger(__name__)


def inspect(source: Sources | Store, *, images: bool = True, **options: Any) -> Summary:
    """Counts a cohort's patients, visits, pairs and labels, to say what it can support.

    A table needs no images.

    Args:
        source (SOURCE...): A store, or anything that `octjax prepare` reads.
        images (--no-images): A source's images are read, where they exist, to find duplicates and bad files.
            The flag saves that time. In Python, pass `False`.

    Returns:
        A dict of counts, which prints as a report. The other keywords are those of `prepare`.
    """
    settings = Options(**options)
    if (store := as_store(source)) is None:
        with temporary_folder() as scratch:
            listing = read_sources(source, settings, scratch, need_paths=False)
            time, (scans, skipped, unreadable) = listing.time, _read(listing, images)
    elif settings != Options():
        raise BadOption(f"{store.path} is a store, and is inspected as it is. Options apply to a source.")
    else:
        scans, time, skipped, unreadable = store.scans, store.recorded.time, store.record["skipped"], []

    messages = cohort_warnings(scans, time)
    if unreadable:
        messages.append(f"Counted, but `prepare` would refuse: {some(unreadable, between=' ')}")
    for message in messages:
        warn(message, "cohort")
    return Summary(summarise(scans), time=time, skipped=skipped, unreadable=unreadable, warnings=messages)


def run_inspect(as_json: bool = False, **arguments: Any) -> None:
    """Prints the summary.

    Args:
        as_json (--json): Prints every count and list as JSON.
    """
    summary = inspect(**arguments)
    print(json.dumps(summary, indent=2) if as_json else summary)


def _read(listing: Listing, images: bool) -> tuple[pd.DataFrame, list[str], list[str]]:
    """Returns the table that `prepare` would make, the errors of rows left out, and those of others."""
    listing.add_labels()
    scans, options, any_bad_row = listing.scans, listing.options, listing.bad.any()
    files = scans["_file"].dropna()
    if images and any(Path(file).exists() for file in files):
        decoded = decode_scans(scans, with_mask_labels(options, scans), listing.problems)
        scans = scans.assign(pixel_hash=decoded["pixel_hash"], source_hash=decoded["source_hash"])
    elif images and len(files):
        logger.info(f"None of the files exists (such as {files.iloc[0]}), so only the table is inspected.")
    # A bad row would make the counts wrong. A bad image would not, so it alone is only a warning.
    if options.skip_bad or any_bad_row:
        skipped = listing.settle()
        return finish_table(scans[~listing.bad], options), skipped, []
    return finish_table(scans, options), [], listing.problems.lines(scans["_origin"])
