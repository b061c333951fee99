"""The options with which a store's later scans are read: its own, unless the user gives others."""

import codecs
import logging
import os
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from octjax.errors import InputError, warn
from octjax.ingest.checks.problems import Problems
from octjax.ingest.options import Options
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.dates import Dates, could_be_dates, looks_like_dates
from octjax.ingest.tables.files import decode_text
from octjax.ingest.tables.opening import Sources, compile_pattern, open_source, with_sites
from octjax.ingest.tables.tfds import PREFIX
from octjax.storage.store import Store

_OF_PATIENTS = ("patient_per_image", "patient_ids", "similar_ids", "shifted_dates", "seed")
_FIXED = ("size", "slices", "remove_white_borders", "spacing_um")
_FIXED_ONCE_SET = (
    "channels",
    "pixel_range",
    "modality",
    "mask_colours",
    "mask_ignore",
    "mask_labels",
    "scanner_layers",
)
_OF_FILES = ("source_spacing_um", "cube_shape", "variables", "volume_axes")
_FORMATS = ("date_format", "decimal")
_OF_ONE_TABLE = ("root", "encoding", "hidden_rows", "swapped_dates", "doubtful_dates", "accept", *_FORMATS)
logger = logging.getLogger(__name__)


def given_options(options: Options) -> dict[str, Any]:
    """Returns the options that differ from their defaults."""
    defaults = Options()
    names = [field.name for field in fields(Options)]
    return {
        name: getattr(options, name) for name in names if getattr(options, name) != getattr(defaults, name)
    }


def _stored(store: Store, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(store.recorded.options, name) for name in names}


def _of_patients(store: Store) -> dict[str, Any]:
    # Shares would drop a source's own splits unseen, so they reach the dealing by another way.
    given = {"split": "given"} if store.recorded.options.split == "given" else {}
    return _stored(store, _OF_PATIENTS) | given


def _stored_formats(store: Store, options: Options) -> dict[str, Any]:
    """Returns what the store was told of dates and numbers, and `options` do not say."""
    return {
        name: value
        for name, value in _stored(store, _FORMATS).items()
        if value and not getattr(options, name)
    }


def for_labelling(store: Store, options: Options) -> Options:
    return replace(options, **(_stored(store, ("shifted_dates",)) | given_options(options)))


def for_carrying(store: Store, options: Options) -> Options:
    """Returns the options for a new store that keeps the splits of `store`."""
    if store.recorded.options.patient_ids == "per-site" and options.patient_ids == "global":
        raise InputError(
            f"Each site of {store.path} numbers its own patients. Leave out --patient-ids global."
        )
    return replace(options, **(_of_patients(store) | given_options(options)))


def for_adding(store: Store, sources: Sources, options: Options, scratch: Path) -> Options:
    given, pixels = given_options(options), _stored(store, (*_FIXED, *_FIXED_ONCE_SET, *_OF_FILES))
    if store.images.shape[-1] == 3:
        pixels["channels"] = 3
    for name in (*_FIXED, *_FIXED_ONCE_SET):
        wanted = tuple(given[name]) if isinstance(given.get(name), list) else given.get(name, pixels[name])
        if wanted != pixels[name] and (name in _FIXED or pixels[name] is not None):
            raise InputError(
                f"{store.path} has --{name.replace('_', '-')} {pixels[name]}, and so must the scans that are "
                f"added. Leave the flag out, or make another store with --splits-from {store.path}."
            )
    per_site = store.recorded.options.patient_ids == "per-site"
    if options.patient_ids is not None and (options.patient_ids == "per-site") != per_site:
        raise InputError(
            f"--patient-ids {options.patient_ids} would change the ids of {store.path}. Leave it out, or "
            f"make another store from all the sources, with --splits-from {store.path}."
        )

    # The root and the encoding are known only of the very table that the store was made from.
    places = [
        os.fspath(one) if isinstance(one, str | os.PathLike) else None for _, one in with_sites(sources)
    ]
    again = all(place and str(Path(place).expanduser()) in store.recorded.sources for place in places)
    of_table = _stored(store, _OF_ONE_TABLE)
    inherited = pixels | _of_patients(store) | (of_table if again else {})
    options = replace(options, **(inherited | given))
    if store.recorded.options.columns or store.recorded.options.pattern:
        options = _with_headers(store, _tables(store, sources, options, scratch), options)
    return with_table_options(store, sources, options, scratch)


def with_table_options(store: Store, sources: Sources, options: Options, scratch: Path) -> Options:
    """Adds what the store was told of dates and numbers, unless the sources are written in another way."""
    formats, encoding = _stored_formats(store, options), store.recorded.options.encoding
    if not formats and (options.encoding or not encoding):
        return options
    tables = _tables(store, sources, options, scratch)
    if encoding and not options.encoding:
        _check_encoding(encoding, tables)
    return _with_formats(options, formats, tables) if tables else options


def _tables(store: Store, sources: Sources, options: Options, scratch: Path) -> list[Table]:
    """Returns the sources' tables, for a look at their headers and cells. A dataset would be unpacked."""
    given = [one for _, one in with_sites(sources)]
    if any(isinstance(one, str | os.PathLike) and os.fspath(one).startswith(PREFIX) for one in given):
        return []
    peeking = replace(options, columns={**store.recorded.options.columns, **options.columns})
    return [open_source(one, 0, peeking, Problems(), scratch).table for one in given]


def _with_headers(store: Store, tables: list[Table], options: Options) -> Options:
    """Adds the store's `--column` flags and `--pattern`, where they fit the new sources."""
    columns, pattern = store.recorded.options.columns, store.recorded.options.pattern
    fitting = {role: name for role, name in columns.items() if any(table.header(name) for table in tables)}
    options = replace(options, columns=fitting | dict(options.columns))
    if pattern and not options.pattern:
        expression = compile_pattern(pattern)
        headers = [(table, table.header(options.columns.get("path", "path"))) for table in tables]
        paths = [table.cells[header].dropna().str.replace("\\", "/") for table, header in headers if header]
        if paths and all(any(map(expression.search, found)) for found in paths):
            return replace(options, pattern=pattern)
    return options


def _with_formats(options: Options, formats: dict[str, Any], tables: list[Table]) -> Options:
    """Adds the store's `--date-format` and `--decimal`, unless a table's own cells contradict them."""
    for name, value in formats.items():
        contradicts = _has_other_dates if name == "date_format" else _has_other_mark
        flag = f"--{name.replace('_', '-')} {value!r}"
        if others := [table.name for table in tables if contradicts(table, value)]:
            warn(f"The store's {flag} is not used, as {others[0]} is written in another way.")
        else:
            logger.info(f"Reading with the store's {flag}. If this source differs, give the flag for it.")
            options = replace(options, **{name: value})
    return options


def _check_encoding(stored: str, tables: list[Table]) -> None:
    """Stops at a table that seems to be in another code page than the one that the store was told of."""
    for file in (Path(table.name) for table in tables):
        if file.suffix.lower() in (".csv", ".tsv", ".txt") and file.is_file():
            found = codecs.lookup(decode_text(str(file), file.read_bytes())[1]).name
            if found != codecs.lookup(stored).name and not found.startswith(("utf", "ascii")):
                raise InputError(
                    f"The store's table was read with --encoding {stored}, and {file} seems to be in "
                    f"{found}. Say which it is in, with --encoding."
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
