"""Tells the kinds of source apart, and opens each as a table of text. A folder's paths may give roles."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd

from octjax.common.files import Location, local_path
from octjax.errors import BadOption, InputError, some, warn
from octjax.ingest import formats
from octjax.ingest.checks.problems import Problems
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.limits import check_table
from octjax.ingest.options import Options
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.columns import SPLIT_NAMES
from octjax.ingest.tables.files import from_frame, read_table
from octjax.ingest.tables.roles import EYES
from octjax.ingest.tables.tfds import PREFIX, unpack_dataset
from octjax.storage.roles import column_name
from octjax.storage.store import Store, is_store, open_store

logger = logging.getLogger(__name__)

Source: TypeAlias = Location | pd.DataFrame
Sources: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]
"""A source, several, or several by site name."""

# These fields match only what they can mean, so that a separator inside a neighbouring id does no harm.
_FIELDS = {
    **dict.fromkeys(("day", "week", "month", "slice"), r"-?\d+(?:\.\d+)?"),
    "date": r"\d{8}|\d{1,4}[-_./ ]\w{1,9}?[-_./ ]\d{1,4}",
    "eye": "|".join(EYES),
    "split": "|".join(SPLIT_NAMES),
}


class Opened(NamedTuple):
    table: Table
    columns: Mapping[str, str]
    """The user's headers for roles. It is empty for a folder, whose columns octjax names."""
    locate: Callable[[str], Path]
    """Returns the path of the file that a cell names."""
    cohort: str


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
        raise BadOption(f"A store is used as it is, so {', '.join(options)} cannot apply to it.")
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
        table = from_frame(f"DataFrame {number}", source, options.columns.values())
        return Opened(table, options.columns, under_root, cohort="")
    if str(source).startswith(PREFIX):
        table, files, cohort = unpack_dataset(str(source), scratch / str(number))
        return Opened(table, options.columns, files.__getitem__, cohort)

    path = Path(source).expanduser()
    if is_store(path):
        raise InputError(
            f"{path} is a store, not a source. To join cohorts, list their manifests.", "wrong-source"
        )
    if path.is_dir() and (path / "manifest.csv").is_file() and not options.pattern:
        path = path / "manifest.csv"
    if path.is_dir():
        table = _list_folder(path, problems, by_class=options.patient_per_image and not options.pattern)
        return Opened(table, {}, path.joinpath, path.resolve().name)
    folder = path.parent
    if path.is_file() and formats.has_reader(path):
        table = Table(str(path), pd.DataFrame({"path": [path.name]}, [str(path)]))
        return Opened(table, {}, folder.joinpath, folder.resolve().name)
    table = read_table(path, options.columns, options, problems)
    locate = under_root if options.root else folder.joinpath
    return Opened(table, options.columns, locate, folder.resolve().name)


def _list_folder(folder: Path, problems: Problems, by_class: bool = False) -> Table:
    """Returns a row for each scan below `folder`. Paths like train/AMD/1.png give a split and a label too.

    With `by_class`, paths like AMD/1.png give a label. Without it, such folders may as well be patients.
    """
    files: list[Path] = []
    others: list[Path] = []
    for file in _walk(folder):
        (files if formats.is_scan(file) else others).append(file)
        check_table(str(folder), rows=len(files))
    # Beside other scans, arrays are their masks, surfaces or features.
    if 0 < len(arrays := [file for file in files if kind_of(file)]) < len(files):
        files, others = [file for file in files if not kind_of(file)], others + arrays
    files, what_they_are = (
        sorted(set(files) - formats.heidelberg_xml_pictures(files)),
        formats.name_others(others),
    )
    if others:
        names = some(sorted(_printable(str(file)) for file in others))
        logger.info(f"Passed over what is not a scan: {names}.{what_they_are}")
    if not files:
        raise InputError(
            f"{folder} holds no scans in a format that octjax reads.{what_they_are} "
            "See docs/reference/inputs.md.",
            "no-scans",
        )

    origins = [_printable(str(file)) for file in files]
    for file, origin in zip(files, origins, strict=True):
        if origin != str(file):
            problems.add(origin, "has a name that is not UTF-8, as from an old archive. Rename it.")
    paths = pd.Series([_printable(file.relative_to(folder).as_posix()) for file in files], origins, "str")
    layout = paths.str.extract(f"(?i)^(?P<split>{_FIELDS['split']})/(?:(?P<label>[^/]+)/[^/]+$)?")
    if by_class and layout["split"].isna().all():
        layout["label"] = _class_folders(folder, paths)
    return Table(str(folder), paths.to_frame("path").join(layout.dropna(axis="columns", how="all")))


def _printable(path: str) -> str:
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _class_folders(folder: Path, paths: pd.Series) -> pd.Series | None:
    """Returns the name of each scan's folder, if most scans lie in one of several folders side by side."""
    parts = paths.str.extract(r"^(.*/)?([^/]+)/[^/]+$")
    above = parts[0].fillna("").where(parts[1].notna())
    labels = parts[1].where(above.isin(above.mode()[:1]))
    names = sorted(labels.dropna().unique())
    if len(names) < 2 or labels.count() <= len(paths) / 2 or labels.str.lower().isin(SPLIT_NAMES).any():
        return None
    logger.info(f"The folders of {folder} give each scan its label: {some(names)}.")
    if strays := list(paths[labels.isna()]):
        warn(
            f"{len(strays):,} scans lie outside the class folders, and have no label: {some(strays)}.",
            "no-folder-label",
        )
    return labels


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}.", "unreadable-folder")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # A link back to a folder that was already listed.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def add_path_fields(table: Table, path_header: str, pattern: str, problems: Problems) -> Table:
    """Adds the fields of `pattern` as columns, in place of any columns of the same names."""
    expression = compile_pattern(pattern)
    paths = table.cells[path_header].str.replace("\\", "/").dropna()
    found = {origin: expression.search(path) for origin, path in paths.items()}
    if not any(found.values()):
        raise InputError(
            f"The pattern {pattern!r} fits no path of {table.name}, such as {some(list(paths[:2]))}.",
            "no-scans",
        )
    for origin, match in found.items():
        if match is None:
            problems.add(str(origin), f"{paths[origin]!r} does not fit the pattern {pattern!r}.")
    matched = {origin: match.groupdict() for origin, match in found.items() if match}
    fields = pd.DataFrame(list(matched.values()), list(matched), dtype="str")
    fields = fields.rename(columns=lambda name: name[1:])
    kept = [header for header in table.cells if column_name(header) not in fields]
    return replace(table, cells=table.cells[kept].join(fields))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern for a path's end: `{name}` is a field, `*` part of a name, `**/` any folders."""
    parts, names = [], set()
    pattern = pattern.replace("\\", "/").lstrip("/")
    for token in re.split(r"(\{[^{}]*\}|\*\*/|\*)", pattern):
        name = column_name(token)
        if token == "**/":
            parts.append("(?:[^/]+/)*")
        elif token == "*" or (token.startswith("{") and not name):
            parts.append("[^/]*")
        elif token.startswith("{") and token.endswith("}"):
            parts.append(f"(?P=_{name})" if name in names else f"(?P<_{name}>{_FIELDS.get(name, '[^/]+?')})")
            names.add(name)
        else:
            parts.append(re.escape(token))
    if not names or "path" in names:
        raise BadOption(
            f"The pattern {pattern!r} must name roles or labels, like '{{patient_id}}/{{eye}}/*'."
        )
    ending = "[^/]+" if pattern.endswith("/") else r"(?:\.[a-z]\w*)?"  # The extension may be left out.
    return re.compile(f"(?:^|/){''.join(parts)}{ending}$", re.IGNORECASE)
