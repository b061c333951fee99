"""The options with which a store's later scans are read: its own, unless the user gives others."""

import codecs
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from octjax.errors import InputError, warn
from octjax.ingest.checks.problems import Problems
from octjax.ingest.options import Options
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.dates import Dates, could_be_dates, looks_like_dates
from octjax.ingest.tables.opening import Sources, compile_pattern, open_source, with_sites
from octjax.ingest.tables.tfds import PREFIX
from octjax.ingest.update.earlier import EarlierStore
from octjax.storage.options import StoreOptions
from octjax.storage.store import Store

_OF_PATIENTS = ("patient_per_image", "patient_ids", "similar_ids", "shifted_dates", "seed")
_FIXED = ("size", "slices", "remove_white_borders", "spacing_um")
_OF_ANNOTATIONS = ("mask_colours", "mask_ignore", "mask_labels", "scanner_layers")
_FIXED_ONCE_SET = ("channels", "pixel_range", "modality", *_OF_ANNOTATIONS)
_OF_FILES = ("source_spacing_um", "cube_shape", "variables", "volume_axes")
_FORMATS = ("date_format", "decimal")
_OF_ONE_TABLE = ("root", "encoding", "hidden_rows", "swapped_dates", "doubtful_dates", "accept", *_FORMATS)
logger = logging.getLogger(__name__)


def given_options(options: Options) -> dict[str, Any]:
    """Returns the options that differ from their defaults."""
    defaults = vars(Options())
    return {name: value for name, value in vars(options).items() if value != defaults[name]}


def inherited(options: Options, stored: StoreOptions, *names: str) -> Options:
    """Returns `options` with the `stored` value of each of `names` that the user has not given."""
    return replace(options, **{name: getattr(stored, name) for name in names} | given_options(options))


def for_carrying(store: EarlierStore, sources: Sources, options: Options, scratch: Path) -> Options:
    """Returns the options for a new store that keeps the splits of `store`."""
    if store.record.options.patient_ids == "per-site" and options.patient_ids == "global":
        raise InputError(
            f"Each site of {store.path} numbers its own patients. Leave out --patient-ids global.",
            "ids-per-site",
        )
    return _for_sources(store.record.options, sources, options, scratch, with_headers=False)


def for_adding(store: Store, sources: Sources, options: Options, scratch: Path) -> Options:
    given, stored = given_options(options), store.recorded.options
    if store.images.shape[-1] == 3:
        stored = replace(stored, channels=3)
    for name in filter(given.__contains__, (*_FIXED, *_FIXED_ONCE_SET)):
        value, wanted = getattr(stored, name), tuple(x) if isinstance(x := given[name], list) else x
        if wanted != value and (name in _FIXED or value is not None):
            raise InputError(
                f"{store.path} has --{name.replace('_', '-')} {value}, and so must the scans that are "
                f"added. Leave the flag out, or make another store with --splits-from {store.path}.",
                "store-options",
            )
    if options.patient_ids and (options.patient_ids == "per-site") != (stored.patient_ids == "per-site"):
        raise InputError(
            f"--patient-ids {options.patient_ids} would change the ids of {store.path}. Leave it out, or "
            f"make another store from all the sources, with --splits-from {store.path}.",
            "ids-per-site",
        )
    # The root and the encoding are known only of the very table that the store was made from.
    again = all(
        isinstance(one, str | os.PathLike) and str(Path(one).expanduser()) in store.recorded.sources
        for _, one in with_sites(sources)
    )
    options = inherited(options, stored, *_FIXED, *_FIXED_ONCE_SET, *_OF_FILES, *_OF_ONE_TABLE * again)
    return _for_sources(stored, sources, options, scratch, bool(stored.columns or stored.pattern))


def _for_sources(
    stored: StoreOptions, sources: Sources, options: Options, scratch: Path, with_headers: bool
) -> Options:
    """Adds what the store was told of its patients, and of its tables where the sources are written alike."""
    # Shares would drop a source's own splits unseen, so they reach the dealing by another way.
    options = inherited(options, stored, *_OF_PATIENTS, *["split"] * (stored.split == "given"))
    unsaid = [x for x in ("encoding", *_FORMATS) if getattr(stored, x) and not getattr(options, x)]
    given = [one for _, one in with_sites(sources)]
    # A look at a dataset's table would unpack it.
    if not (unsaid or with_headers) or any(
        isinstance(x, str | Path) and str(x).startswith(PREFIX) for x in given
    ):
        return options
    peeking = replace(options, columns={**stored.columns, **options.columns})
    try:
        tables = [open_source(one, 0, peeking, Problems(), scratch).table for one in given]
    except InputError as error:
        if error.code == "encoding" and "encoding" in unsaid:
            raise InputError(
                f"{error} The store's was read with --encoding {stored.encoding}.", "encoding"
            ) from None
        raise
    options = _with_headers(stored, tables, options) if with_headers else options
    for name in unsaid:
        flag = f"--{name.replace('_', '-')} {(value := getattr(stored, name))!r}"
        contradicts = _has_other_dates if name == "date_format" else _has_other_mark
        if name == "encoding":
            _check_encoding(value, tables)
        elif others := [table.name for table in tables if contradicts(table, value)]:
            warn(
                f"The store's {flag} is not used, as {others[0]} is written in another way.", "store-options"
            )
        else:
            logger.info(f"Reading with the store's {flag}. If this source differs, give the flag for it.")
            options = inherited(options, stored, name)
    return options


def _with_headers(stored: StoreOptions, tables: list[Table], options: Options) -> Options:
    """Adds the store's `--column` flags and `--pattern`, where they fit the new sources."""
    fitting = {role: name for role, name in stored.columns.items() if any(x.header(name) for x in tables)}
    options = replace(options, columns=fitting | dict(options.columns))
    if stored.pattern:
        headers = [(table, table.header(options.columns.get("path", "path"))) for table in tables]
        paths = [table.cells[header].dropna().str.replace("\\", "/") for table, header in headers if header]
        if paths and all(any(map(compile_pattern(stored.pattern).search, found)) for found in paths):
            return inherited(options, stored, "pattern")
    return options


def _check_encoding(stored: str, tables: list[Table]) -> None:
    """Stops at a table that seems to be in another code page than the one that the store was told of."""
    for table in tables:
        found = codecs.lookup(table.encoding).name
        if found != codecs.lookup(stored).name and not found.startswith(("utf", "ascii")):
            raise InputError(
                f"The store's table was read with --encoding {stored}, and {table.name} seems to be in "
                f"{found}. Say which it is in, with --encoding.",
                "encoding",
            )


def _has_other_dates(table: Table, date_format: str) -> bool:
    columns = (column.dropna().drop_duplicates() for _, column in table.cells.items())
    # An origin is for day numbers alone, so no written date speaks against it.
    return "%" in date_format and any(
        (could_be_dates(cells) & Dates(date_format).parse(cells).isna()).any()
        for cells in columns
        if looks_like_dates(cells[:1])
    )


def _has_other_mark(table: Table, mark: str) -> bool:
    """Whether numbers such as 0.5, whose mark cannot separate thousands, all have the other mark."""
    written = [column for header, column in table.cells.items() if header not in table.typed]

    def has(mark: str) -> bool:
        fraction = rf"[+-]?(?:\d*{re.escape(mark)}(?:\d\d?|\d{{4,}})|0{re.escape(mark)}\d+)"
        return any(column.str.fullmatch(fraction).any() for column in written)

    return has("," if mark == "." else ".") and not has(mark)
