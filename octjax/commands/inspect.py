"""`inspect`: counts a cohort's patients, pairs and labels, before any time is spent on training."""

import json
import logging
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from octjax.errors import InputError, some, warn
from octjax.ingest.annotations.reading import with_mask_labels
from octjax.ingest.checks.cohort import cohort_warnings
from octjax.ingest.checks.problems import Problems
from octjax.ingest.checks.summary import Summary, summarise
from octjax.ingest.cohort import add_labels, finish_table
from octjax.ingest.decoding import decode_scans
from octjax.ingest.options import Options
from octjax.ingest.staging import temporary_folder
from octjax.ingest.tables.opening import Sources, as_store
from octjax.ingest.tables.read import read_sources
from octjax.storage.store import Store

logger = logging.getLogger(__name__)


class _Cohort(NamedTuple):
    scans: pd.DataFrame
    time: str | None
    skipped: list[str]
    """The errors of rows that are left out."""
    unreadable: list[str]
    """The errors of files whose rows are still counted."""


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
    if (store := as_store(source)) is not None:
        if settings != Options():
            raise InputError(
                f"{store.path} is a store, and is inspected as it is. Options apply to a source."
            )
        cohort = _Cohort(
            store.scans, store.recorded.time, [row.error for row in store.recorded.skipped], unreadable=[]
        )
    else:
        with temporary_folder() as scratch:
            cohort = _read(source, settings, images, scratch)

    messages = cohort_warnings(cohort.scans, cohort.time)
    if cohort.unreadable:
        messages.append(f"Counted, but `prepare` would refuse: {some(cohort.unreadable, between=' ')}")
    for message in messages:
        warn(message)
    problems = {"skipped": cohort.skipped, "unreadable": cohort.unreadable, "warnings": messages}
    return Summary(summarise(cohort.scans), time=cohort.time, **problems)


def run_inspect(as_json: bool = False, **arguments: Any) -> None:
    """Prints the summary.

    Args:
        as_json (--json): Prints every count and list as JSON.
    """
    summary = inspect(**arguments)
    print(json.dumps(summary, indent=2) if as_json else summary)


def _read(source: Sources, settings: Options, images: bool, scratch: Path) -> _Cohort:
    """Reads a source into the table that `prepare` would make."""
    problems = Problems()
    listing = read_sources(source, settings, problems, scratch, need_paths=False)
    scans = add_labels(listing, settings, problems)
    bad_rows = problems.spoil(scans["_origin"])
    if images and any(Path(file).exists() for file in scans["_file"].dropna()):
        decoded = decode_scans(scans, with_mask_labels(settings, scans), problems, keep=lambda _: None)
        scans = scans.assign(pixel_hash=decoded["pixel_hash"], source_hash=decoded["source_hash"])
    elif images and scans["_file"].notna().any():
        example = scans["_file"].dropna().iloc[0]
        logger.info(f"None of the files exists (such as {example}), so only the table is inspected.")

    # A bad row would make the counts wrong. A bad image would not, so it alone is only a warning.
    if settings.skip_bad or bad_rows.any():
        skipped = problems.settle(scans["_origin"], settings.skip_bad)
        scans = scans[~problems.spoil(scans["_origin"])]
        return _Cohort(finish_table(scans, settings), listing.time, skipped, unreadable=[])
    unreadable = problems.lines(scans["_origin"])
    return _Cohort(finish_table(scans, settings), listing.time, skipped=[], unreadable=unreadable)
