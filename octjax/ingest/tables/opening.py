"""Tells the kinds of source apart, and opens each as a table of text."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from octjax.common.files import Location, local_path
from octjax.errors import InputError
from octjax.ingest import formats
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.folders import list_folder
from octjax.ingest.tables.table import from_frame, read_table
from octjax.ingest.tables.tfds import PREFIX, unpack_dataset
from octjax.storage.store import Store, is_store, open_store

Source: TypeAlias = Location | pd.DataFrame
Sources: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]
"""A source, several, or several by site name."""


@dataclass(frozen=True)
class Opened:
    table: Table
    columns: Mapping[str, str]
    """The user's headers for roles. It is empty for a folder, whose columns octjax names."""
    locate: Callable[[str], Path]
    """Returns the path of the file that a cell names."""
    cohort: str | None


def as_store(source: Sources | Store, options: Collection[str] = ()) -> Store | None:
    """Opens the source if it is a store, and otherwise returns None. A store refuses any `options`.

    Every command calls this first, so it also refuses any source that is a URL.
    """
    for _, location in [] if isinstance(source, Store) else with_sites(source):
        if isinstance(location, str | os.PathLike):
            local_path(os.fspath(location).removeprefix(PREFIX))
    if not (isinstance(source, Store) or (isinstance(source, str | os.PathLike) and is_store(source))):
        return None
    if options:
        raise InputError(f"A store is used as it is, so {', '.join(options)} cannot apply to it.")
    return open_store(source)


def with_sites(sources: Sources) -> list[tuple[str | None, Source]]:
    if isinstance(sources, Mapping):
        return [(str(site), source) for site, source in sources.items()]
    if isinstance(sources, list | tuple):
        return [(None, source) for source in sources]
    return [(None, sources)]


def open_source(source: Source, number: int, options: Options, problems: Problems, scratch: Path) -> Opened:
    """Opens source `number`, counted from 1. `scratch` is a folder that lasts until scans are decoded."""

    def under_root(cell: str) -> Path:
        return Path(options.root, cell.lstrip("/")) if options.root else Path(cell)

    if isinstance(source, pd.DataFrame):
        table = from_frame(f"DataFrame {number}", source, options.columns)
        return Opened(table, options.columns, under_root, cohort=None)
    if str(source).startswith(PREFIX):
        table, files, cohort = unpack_dataset(str(source), scratch / str(number))
        return Opened(table, options.columns, files.__getitem__, cohort)

    path = Path(source).expanduser()
    if is_store(path):
        raise InputError(f"{path} is a store, not a source. To join cohorts, list their manifests.")
    if path.is_dir() and (path / "manifest.csv").is_file() and not options.pattern:
        path = path / "manifest.csv"
    if path.is_dir():
        return Opened(
            list_folder(path, problems, by_class=options.patient_per_image and not options.pattern),
            {},
            path.joinpath,
            path.resolve().name,
        )
    folder = path.parent
    if path.is_file() and formats.has_reader(path):
        table = Table(str(path), pd.DataFrame({"path": [path.name]}, [str(path)]))
        return Opened(table, {}, folder.joinpath, folder.resolve().name)
    table = read_table(path, options.columns, options, problems)
    locate = under_root if options.root else folder.joinpath
    return Opened(table, options.columns, locate, folder.resolve().name)
