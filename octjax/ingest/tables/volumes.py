"""Reads the headers of files, fills roles from them, and gives each chosen B-scan a row."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from octjax.common.threads import with_progress
from octjax.errors import BadFile, InputError, some, warn
from octjax.ingest import formats
from octjax.ingest.checks.cohort import SEVERAL_PEOPLE, is_stand_in
from octjax.ingest.checks.problems import Problems
from octjax.ingest.formats.series import Series
from octjax.ingest.options import Options
from octjax.ingest.tables.dates import EPOCH, out_of_era, settle_swapped, swapped
from octjax.storage.roles import SPACING_ROLES

_FROM_HEADERS = {
    **dict.fromkeys(("patient_id", "eye", "protocol", "volume_pattern", "first_slice"), "str"),
    **dict.fromkeys(("day", "slice", *SPACING_ROLES), "float"),
    **dict.fromkeys(("volume_slices", "volume_place", "spacing_z_um"), "float"),
}

Headers = dict[str, list[Series] | InputError]
"""By file: what it holds, or why it cannot be read."""

MANY_FOLDERS, MANY_FILES = 3, 8

_REMEDIES = {
    "day": "Give the visit's date in a manifest, or read it from the paths with --pattern.",
    "eye": "Give the eye in a manifest, or read it from the paths with --pattern.",
    "spacing_y_um": "If it is needed, pass --source-spacing-um.",
}


def expand_files(scans: pd.DataFrame, options: Options, problems: Problems, dated: bool) -> pd.DataFrame:
    """Expands each file with a header into a row for each chosen B-scan. The header fills blank cells.

    The header's date is used only if `dated`: it cannot be mixed with time since a baseline.
    """
    files = [file for file in scans["_file"].dropna().unique() if formats.has_header(Path(file))]
    traced = [file for file in files if options.scanner_layers and formats.has_surfaces(Path(file))]
    if options.scanner_layers and not traced:
        warn(
            "--scanner-layers finds nothing here: only Heidelberg's .vol and XML exports hold surfaces.",
            "no-surfaces",
        )
    if not files:
        return scans

    def describe(file: str) -> list[Series] | InputError:
        try:
            return formats.describe(Path(file), options)
        except BadFile as error:
            return error

    headers = dict(zip(files, with_progress("Reading headers", describe, files), strict=True))
    headers = _keep_best_kind(headers, options.modality)
    found = [series for header in headers.values() if isinstance(header, list) for series in header]
    kinds = Counter(sorted(series.modality for series in found if series.modality))
    if kinds and (options.modality.upper() not in kinds if options.modality else len(kinds) > 1):
        raise InputError(
            f"The DICOM files are {', '.join(f'{count:,} {kind}' for kind, count in kinds.items())} (OPT is "
            f"OCT, OP a photograph or localiser). Choose with --modality {' or '.join(kinds)}.",
            "modality",
        )
    files_in_series = Counter(series.uid for series in found)
    if traced:  # Each such file is its own `layers_path`, unless the table gives other tracings.
        given = scans.reindex(columns=["layers_path", "_layers_file"]).astype("str")
        own = scans["_file"].isin(traced) & given["layers_path"].isna()
        scans["layers_path"] = given["layers_path"].mask(own, scans["path"])
        scans["_layers_file"] = given["_layers_file"].mask(own, scans["_file"])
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
    _check_headers(scans, picked, options, problems, dated)
    for role in _FROM_HEADERS:
        scans[role] = scans[role].fillna(picked[role]) if role in scans else picked[role]
    return scans.assign(**{name: picked[name] for name in kept})


def _pick(
    found: list[Series] | InputError, position: float, options: Options, files_in_series: Counter[str | None]
) -> list[dict[str, Any]]:
    """Returns the B-scans to take from a file. `frame` counts through the file, `slice` through a volume."""
    if isinstance(found, InputError):
        raise found
    picks, first = [], 0
    for series in (one for one in found if one.is_of(options.modality)):
        central = series.frames > 1 and pd.isna(position) and options.slices == "central"
        if series.frames == 1:
            indices: Any = [0]
        elif pd.isna(position):
            indices = [series.frames // 2] if central else range(series.frames)
        elif position in range(series.frames):
            indices = [int(position)]
        else:
            raise BadFile(f"has no slice {position:g}: its {series.frames} slices count from 0.")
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


def _keep_best_kind(headers: Headers, modality: str | None) -> Headers:
    """Empties the headers of en-face pictures, screen captures and the like, if the source has scans too."""
    pictures = {file: found[0] for file, found in headers.items() if isinstance(found, list)}
    kinds = {
        file: x.other_kind
        for file, x in pictures.items()
        if (x.modality or x.other_kind) and x.is_of(modality)
    }
    ranks = {file: 1 + ("Secondary Capture" in kind) if kind else 0 for file, kind in kinds.items()}
    best = min(ranks.values(), default=0)

    def counted(files: list[str]) -> str:
        counts = Counter(kinds[file] for file in files).most_common()
        return f"{some([f'{count:,} {kind}' for kind, count in counts])}, such as {files[0]}"

    if left_out := [file for file in ranks if ranks[file] > best]:
        warn(
            f"Left out {len(left_out):,} DICOM files that are neither B-scans nor photographs: "
            f"{counted(left_out)}. To use such files, give them as a source of their own.",
            "modality",
        )
    if best:
        taken = [file for file in ranks if ranks[file] == best]
        warn(
            f"No DICOM file is of a class for B-scans or photographs. Taken instead: {counted(taken)}.",
            "modality",
        )
    return headers | {file: [] for file in left_out}


def _check_headers(
    scans: pd.DataFrame, picked: pd.DataFrame, options: Options, problems: Problems, dated: bool
) -> None:
    """Compares the table's roles with those of the headers, which `picked` has, row for row.

    It mends or blanks the days of both in place, where the options say so.
    """
    _settle_header_dates(scans, picked, options, problems)
    _compare_with_table(scans, picked, options)

    blank = scans.reindex(columns=["patient_id", *_REMEDIES]).isna()
    wanted = {"day": dated, "eye": True, "spacing_y_um": options.source_spacing_um is None}
    for role in filter(wanted.get, _REMEDIES):
        paths = defaultdict(list)
        # A doubt about a date that could be read has been settled above.
        unread = role != "day" or picked["_header"].map(lambda header: not getattr(header, "date", None))
        for _, path, doubts in _doubts(scans, picked, blank[role] & unread):
            if role in doubts:
                paths[doubts[role]].append(path)
        for doubt, files in paths.items():
            warn(
                f"In {len(files):,} of the files ({some(files)}), {doubt}. {_REMEDIES[role]}", "dicom-header"
            )

    for origin, path, doubts in _doubts(scans, picked, blank["patient_id"]):
        if "patient_id" in doubts and not options.patient_per_image:
            remedy = "Give the patient_id in a manifest, or read it from the paths with --pattern."
            problems.add(origin, f"{path!r} {doubts['patient_id']}. {remedy}")
    named = picked.assign(path=scans["path"])[blank["patient_id"] & picked["patient_id"].notna()]
    if len(named):
        _check_shared_ids(named.drop_duplicates(["path", "patient_id"]), blank["patient_id"].all(), options)


def _settle_header_dates(
    scans: pd.DataFrame, picked: pd.DataFrame, options: Options, problems: Problems
) -> None:
    """Stops where a date that only a header gives may be the export's, be swapped, or be impossible."""
    days, paths = picked["day"].where(scans["day"].isna()), scans["path"]
    doubts = picked["_header"].map(lambda header: header.doubts if isinstance(header, Series) else {})

    # Cirrus's names put the month first. One that does not shows that the others may not either.
    day_first = doubts.map(lambda found: "day_first" in found).astype(bool)
    unsure = paths.str.lower().str.endswith(".img") & ~day_first & (swapped(days).fillna(days) != days)
    if day_first.any() and (unsure := unsure & days.notna()).any():
        fault = (
            f"{paths[day_first].iloc[0]!r} has the day before the month, so day and month seem to be swapped "
            f"in the dates read from {some(list(paths[unsure].unique()))}."
        )
        picked.loc[unsure, "day"] = settle_swapped(days[unsure], options.swapped_dates, fault)

    doubtful = days.notna() & doubts.map(lambda found: "day" in found).astype(bool)
    impossible = out_of_era(picked["day"].where(days.notna())) & (not options.shifted_dates)
    if options.doubtful_dates == "blank":
        picked.loc[doubtful | impossible, "day"] = float("nan")
        if files := list(paths[doubtful | impossible].unique()):
            warn(
                f"The doubtful dates of {len(files):,} files' headers are left blank: {some(files)}.",
                "doubtful-date",
            )
    elif options.doubtful_dates is None:
        remedy = "Pass --doubtful-dates use to take it, or --doubtful-dates blank to leave the date unknown."
        for origin, path, found in _doubts(scans, picked, doubtful | impossible):
            doubt = found.get("day", "the header's date lies in the future or before OCT existed")
            problems.add(origin, f"in {path!r}, {doubt}. {remedy}")


def _compare_with_table(scans: pd.DataFrame, picked: pd.DataFrame, options: Options) -> None:
    """The table outranks the headers, but another eye, or a swapped day and month, stops the reading."""

    def differing(role: str, rows: pd.Series) -> str:
        rows = rows & scans[role].notna() & picked[role].notna() & (scans[role] != picked[role])
        origins = [origin for origin, _, doubts in _doubts(scans, picked, rows) if role not in doubts]
        return some(origins, "; ")

    everywhere = pd.Series(True, scans.index)
    if origins := differing("eye", everywhere):
        fault = f"The table gives one eye and the file's header the other: {origins}. Mend the table."
        options.stop_unless_accepted("eyes", fault, "the table is right")
    mixed_up = swapped(picked["day"]) == scans["day"]
    if origins := differing("day", mixed_up):
        fault = f"The table's date is that of the file's header with day and month swapped: {origins}."
        scans.loc[mixed_up, "day"] = settle_swapped(scans["day"][mixed_up], options.swapped_dates, fault)
    if origins := differing("day", everywhere):
        warn(f"The table's date is used where the file's header gives another: {origins}.", "doubtful-date")


def _doubts(
    scans: pd.DataFrame, picked: pd.DataFrame, rows: pd.Series
) -> list[tuple[str, str, dict[str, str]]]:
    """Returns the origin, the path and the header's doubts for each file among these rows."""
    rows = rows & picked["_header"].notna()
    found: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for origin, path, header in scans[["_origin", "path"]].join(picked["_header"])[rows].to_numpy():
        found[origin, path] |= header.doubts
    return [(origin, path, doubts) for (origin, path), doubts in found.items()]


def _check_shared_ids(files: pd.DataFrame, alone: bool, options: Options) -> None:
    """Looks for ids that an anonymiser may have given to many. `checks/cohort.py` knows the usual words."""
    files = files[~files["patient_id"].map(is_stand_in).astype(bool)]
    ids = files["patient_id"]
    births = files["_header"].map(lambda header: header.birth).groupby(ids).nunique()
    if several := [f"{name!r} has {count:,} dates of birth" for name, count in births[births > 1].items()]:
        fault = f"In the files' headers, the patient id {some(several)}. {SEVERAL_PEOPLE}"
        options.stop_unless_accepted("patient-ids", fault, "each id is one person's")
    folders = files["path"].str.replace("[^/]*$", "", regex=True).nunique()
    volumes = files["_series"].fillna(files["path"]).nunique()
    # One patient's visits look like this too, and a store of one patient has nobody to test on.
    if alone and ids.nunique() == 1 and (folders >= MANY_FOLDERS or volumes >= MANY_FILES):
        fault = f"In the files' headers, the patient id {ids.iloc[0]!r} has all {len(files):,} files."
        warn(f"{fault} {SEVERAL_PEOPLE}", "one-patient")
