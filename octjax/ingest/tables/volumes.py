"""Reads the headers of files, fills roles from them, and gives each chosen B-scan a row."""

from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from octjax.common.progress import progress
from octjax.common.threads import in_order
from octjax.errors import InputError, warn
from octjax.ingest import formats
from octjax.ingest.formats.series import Series
from octjax.ingest.options import Options
from octjax.ingest.problems import Problems
from octjax.ingest.tables.dates import EPOCH
from octjax.ingest.tables.header_checks import check_headers, keep_best_kind
from octjax.storage.roles import SPACING_ROLES

_FROM_HEADERS = {
    **dict.fromkeys(("patient_id", "eye", "protocol", "volume_pattern", "first_slice"), "str"),
    **dict.fromkeys(("day", "slice", *SPACING_ROLES), "float"),
    **dict.fromkeys(("volume_slices", "volume_place", "spacing_z_um"), "float"),
}


def expand_files(scans: pd.DataFrame, options: Options, problems: Problems, dated: bool) -> pd.DataFrame:
    """Expands each file with a header into a row for each chosen B-scan. The header fills blank cells.

    The header's date is used only if `dated`: it cannot be mixed with time since a baseline.
    """
    files = [file for file in scans["_file"].dropna().unique() if formats.has_header(Path(file))]
    if options.scanner_layers and not any(formats.has_surfaces(Path(file)) for file in files):
        warn("--scanner-layers finds nothing here: only Heidelberg's .vol and XML exports hold surfaces.")
    if not files:
        return scans
    headers = keep_best_kind(_describe(files, options), options.modality)
    found = [series for header in headers.values() if isinstance(header, list) for series in header]
    _check_modalities(Counter(series.modality for series in found if series.modality), options.modality)
    files_in_series = Counter(series.uid for series in found)
    if options.scanner_layers:
        scans = _with_scanner_layers(scans, files)
    scans = scans.assign(_whole=scans["slice"].isna())  # Such a row's mask or layers must be a stack.

    picks: list[dict[str, Any]] = []
    listed = scans[["_origin", "_file", "path", "slice"]]
    for row, origin, file, path, position in listed.itertuples(name=None):
        try:
            chosen = _pick(headers[file], position, options, files_in_series) if file in headers else [{}]
        except InputError as error:
            problems.add(origin, f"{path!r} {error}")
            chosen, file = [{}], None  # Decoding the file would report it a second time.
        picks += [{"row": row, "_file": file, **pick} for pick in chosen]

    kept = ("_file", "frame", "_central", "_series", "_modality")
    picked = pd.DataFrame(picks, columns=["row", *kept, "_header", *_FROM_HEADERS])
    picked = picked.astype({**_FROM_HEADERS, "_file": "str", "frame": "float"})
    picked["day"] = picked["day"] if dated else float("nan")
    scans = scans.loc[picked["row"]].reset_index(drop=True)
    check_headers(scans, picked, options, problems, dated)
    for role in _FROM_HEADERS:
        scans[role] = scans[role].fillna(picked[role]) if role in scans else picked[role]
    return scans.assign(**{name: picked[name] for name in kept})


def _with_scanner_layers(scans: pd.DataFrame, files: list[str]) -> pd.DataFrame:
    """Names each Heidelberg file as its own `layers_path`, unless the table gives other tracings."""
    given = scans.reindex(columns=["layers_path", "_layers_file"]).astype("str")
    own = (
        scans["_file"].isin([x for x in files if formats.has_surfaces(Path(x))]) & given["layers_path"].isna()
    )
    columns = {"layers_path": "path", "_layers_file": "_file"}
    return scans.assign(**{name: given[name].mask(own, scans[source]) for name, source in columns.items()})


def _describe(files: list[str], options: Options) -> dict[str, list[Series] | InputError]:
    def describe(file: str) -> list[Series] | InputError:
        try:
            return formats.describe(Path(file), options)
        except formats.Unreadable as error:
            return error

    headers = {}
    with progress("Reading headers", len(files)) as advance:
        for file, found in zip(files, in_order(describe, files), strict=True):
            headers[file] = found
            advance()
    return headers


def _check_modalities(found: Counter[str], wanted: str | None) -> None:
    listed = ", ".join(f"{count:,} {modality}" for modality, count in sorted(found.items()))
    if found and (wanted.upper() not in found if wanted else len(found) > 1):
        raise InputError(
            f"The DICOM files are {listed} (OPT is OCT, OP a photograph or localiser). "
            f"Choose with --modality {' or '.join(sorted(found))}."
        )


def _pick(
    found: list[Series] | InputError, position: float, options: Options, files_in_series: Counter[str | None]
) -> list[dict[str, Any]]:
    """Returns the B-scans to take from a file. `frame` counts through the file, `slice` through a volume."""
    if isinstance(found, InputError):
        raise found
    picks, first = [], 0
    for series in found:
        if options.modality and series.modality not in (None, options.modality.upper()):
            continue
        central = series.frames > 1 and pd.isna(position) and options.slices == "central"
        if series.frames == 1:
            indices: Any = [0]
        elif pd.isna(position):
            indices = [series.frames // 2] if central else range(series.frames)
        elif position in range(series.frames):
            indices = [int(position)]
        else:
            raise InputError(f"has no slice {position:g}: its {series.frames} slices count from 0.")
        # A file's number is a position only if the series is spread over several files.
        number = series.number if series.uid and files_in_series[series.uid] > 1 else None
        header = {
            "patient_id": series.patient_id,
            "eye": series.eye,
            "protocol": series.protocol,
            "day": (series.date - EPOCH).days if series.date else None,
            **dict(zip(SPACING_ROLES, series.spacing_um or (None, None), strict=True)),
            "volume_pattern": series.pattern,
            "volume_slices": series.frames if series.frames > 1 else None,
            "spacing_z_um": series.slice_step_um,
            "first_slice": series.first_slice,
            "_central": central,
            "_series": series.uid,
            "_modality": series.modality,
            "_header": series,
        }
        several = len(found) > 1 or series.frames > 1
        for index in indices:
            frame = first + index if several else None
            place = {"slice": index, "volume_place": index} if series.frames > 1 else {"slice": number}
            picks.append({**header, "frame": frame, **place})
        first += series.frames
    return picks
