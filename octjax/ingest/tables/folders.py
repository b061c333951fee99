"""Lists folders of scans, and reads roles from their paths."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from octjax.errors import InputError, some, warn
from octjax.ingest.formats import heidelberg_xml_pictures, is_scan, name_others
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.limits import check_table
from octjax.ingest.problems import Problems
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.columns import SPLIT_NAMES
from octjax.ingest.tables.lookalikes import EYES
from octjax.storage.roles import column_name

logger = logging.getLogger(__name__)

# These fields match only what they can mean, so that a separator inside a neighbouring id does no harm.
_FIELDS = {
    **dict.fromkeys(("day", "week", "month", "slice"), r"-?\d+(?:\.\d+)?"),
    "date": r"\d{8}|\d{1,4}[-_./ ]\w{1,9}?[-_./ ]\d{1,4}",
    "eye": "|".join(EYES),
    "split": "|".join(SPLIT_NAMES),
}


def list_folder(folder: Path, problems: Problems, by_class: bool = False) -> Table:
    """Returns a row for each scan below `folder`. Paths like train/AMD/1.png give a split and a label too.

    With `by_class`, paths like AMD/1.png give a label. Without it, such folders may as well be patients.
    """
    files: list[Path] = []
    others: list[Path] = []
    for file in _walk(folder):
        (files if is_scan(file) else others).append(file)
        check_table(str(folder), rows=len(files))
    # Beside other scans, arrays are their masks, surfaces or features.
    if 0 < len(arrays := [file for file in files if kind_of(file)]) < len(files):
        files, others = [file for file in files if not kind_of(file)], others + arrays
    files = sorted(set(files) - heidelberg_xml_pictures(files))
    what_they_are = name_others(others)
    if others:
        names = some(sorted(_printable(str(file)) for file in others))
        logger.info(f"Passed over what is not a scan: {names}.{what_they_are}")
    if not files:
        raise InputError(
            f"{folder} holds no scans in a format that octjax reads.{what_they_are} See docs/data.md."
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
    if (
        len(names) < 2
        or labels.count() <= len(paths) / 2
        or {name.lower() for name in names} & set(SPLIT_NAMES)
    ):
        return None
    logger.info(f"The folders of {folder} give each scan its label: {some(names)}.")
    if strays := list(paths[labels.isna()]):
        warn(f"{len(strays):,} scans lie outside the class folders, and have no label: {some(strays)}.")
    return labels


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}.")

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
            f"The pattern {pattern!r} fits no path of {table.name}, such as {some(list(paths[:2]))}."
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
        raise InputError(
            f"The pattern {pattern!r} must name roles or labels, like '{{patient_id}}/{{eye}}/*'."
        )
    ending = "[^/]+" if pattern.endswith("/") else r"(?:\.[a-z]\w*)?"  # The extension may be left out.
    return re.compile(f"(?:^|/){''.join(parts)}{ending}$", re.IGNORECASE)
