"""Reads any sources into one table of scans, without decoding pixels.

Beside roles and labels, its rows carry `_origin`, for messages, and where their files are: `_file`,
`_mask_file` and `_layers_file`. Bad rows stay in the table, so that one pass checks their files too.
"""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from octjax.common.spreadsheets import as_text
from octjax.errors import BadOption, InputError, some, warn
from octjax.ingest.checks.cohort import refuse_doubtful_roles
from octjax.ingest.checks.problems import Problems
from octjax.ingest.options import Options
from octjax.ingest.tables.cells import Table
from octjax.ingest.tables.columns import ColumnParser, with_bad_rows
from octjax.ingest.tables.labels import join_labels, read_records
from octjax.ingest.tables.opening import Opened, Sources, add_path_fields, open_source, with_sites
from octjax.ingest.tables.patients import one_spelling, refuse_ids_in_names, resolve_patients
from octjax.ingest.tables.roles import assign_roles, check_headers, hints
from octjax.ingest.tables.volumes import expand_files
from octjax.storage.roles import (
    BASE_ROLES,
    FILE_ROLES,
    NUMERIC_ROLES,
    SPACING_ROLES,
    is_annotated,
    label_columns,
)
from octjax.storage.volumes import is_plausible, with_places

logger = logging.getLogger(__name__)

FILE_COLUMNS = dict(zip(FILE_ROLES, ("_file", "_mask_file", "_layers_file"), strict=True))


@dataclass
class Listing:
    """The scans that sources list, with the options that they are read by and the errors found so far."""

    scans: pd.DataFrame
    time: str | None
    """The role that `day` came from, or "mixed" if some sources have dates and others time since baseline."""
    names: list[str]
    cohort: str
    """The default name of the cohort, from the folders or datasets that hold the sources."""
    options: Options
    problems: Problems
    began: float
    """When the reading began, in seconds since 1970."""

    @property
    def bad(self) -> pd.Series:
        return self.problems.spoil(self.scans["_origin"])

    def settle(self) -> list[str]:
        """Raises with the errors of the bad rows or, with --skip-bad, warns of them and returns them."""
        return self.problems.settle(self.scans["_origin"], self.options.skip_bad)

    def add_labels(self) -> None:
        """Joins the labels of `--labels` to the rows without problems."""
        if self.options.labels is not None and not self.bad.all():
            joined = join_labels(self.scans[~self.bad], self.time, read_records(self.options), self.options)
            for name in label_columns(joined):
                self.scans[name] = with_bad_rows(joined[name], self.scans.index)


def read_sources(sources: Sources, options: Options, scratch: Path, need_paths: bool = True) -> Listing:
    """`scratch` is a folder that lasts until the scans are decoded."""
    if (given_um := options.source_spacing_um) and not all(map(is_plausible, SPACING_ROLES, given_um)):
        raise InputError(
            f"--source-spacing-um takes µm, like 3.9x11.7, and no scan has pixels of {given_um[0]:g}×"
            f"{given_um[1]:g} µm. If those are mm, multiply them by 1,000.",
            "bad-spacing",
        )
    named, problems, began = with_sites(sources), Problems(), time.time()
    if not named:
        raise InputError("There is no source. Give a manifest, a folder or tfds:NAME.", "missing-option")
    if options.labels is None and (options.label_columns or options.keep_labels):
        raise BadOption("--label-column and --keep-labels need --labels. For a manifest, use --column.")
    opened = []
    for number, (_, source) in enumerate(named, 1):
        one = open_source(source, number, options, problems, scratch)
        path_header = one.table.header(one.columns.get("path", "path")) or one.table.header("path")
        if path_header is None and (need_paths or options.pattern):
            raise _missing_column(one.table, "path")
        if options.pattern and path_header:
            one = one._replace(table=add_path_fields(one.table, path_header, options.pattern, problems))
        opened.append(one)
    check_headers([one.table for one in opened if one.columns], options.columns, "--column")

    tables = []
    for (site, _), one in zip(named, opened, strict=True):
        scans = _parse(one, options, problems, need_paths)
        if len(named) > 1:  # Two sources may well use the same relative paths.
            for role in set(FILE_ROLES) & set(scans):
                scans[role] = f"{site or one.table.name}:" + scans[role]
        if site is not None:
            original_site = {"site_original": scans["site"]} if scans["site"].notna().any() else {}
            scans = scans.assign(site=site, **original_site)
        if options.patient_per_image:
            refuse_ids_in_names(scans[scans["patient_id"].isna()], options)
            scans["patient_id"] = scans["patient_id"].fillna(scans["path"].fillna(scans["_origin"]))
        tables.append(scans)

    scans = pd.concat(tables, ignore_index=True)
    for name in label_columns(scans) if len(tables) > 1 else ():
        if (label := scans[name]).dtype == object:  # Its kind differs between the sources, or one lacks it.
            textual = any(table[name].dtype == "str" for table in tables if name in table)
            label = label.map(as_text, "ignore").astype("str") if textual else label.astype(float)
        scans[name] = one_spelling(label, options.similar_ids)
    scans = with_places(resolve_patients(scans, options))
    if need_paths:  # `inspect` stores nothing, so it goes on and warns.
        refuse_doubtful_roles(scans, options)
    if options.slices == "central":
        scans = _take_central(scans, problems)
    names, cohort = (
        [one.table.name for one in opened],
        "+".join(sorted({one.cohort for one in opened} - {""})),
    )
    return Listing(scans, _common_time(scans), names, cohort, options, problems, began)


def _parse(opened: Opened, options: Options, problems: Problems, need_paths: bool) -> pd.DataFrame:
    table, columns = opened.table, dict(opened.columns)
    if options.split not in (None, "given") and (given := table.header(columns.pop("split", "split"))):
        table = replace(table, cells=table.cells.drop(columns=given))

    roles, labels = assign_roles(table, columns, "--column")
    rows, time = ColumnParser(table, roles, options, problems).parse(labels, need_paths)
    scans, required = rows.reset_index(names="_origin"), ["path"] if need_paths else []
    for role in BASE_ROLES:
        if role not in scans:
            scans[role] = pd.Series(index=scans.index, dtype="float" if role in NUMERIC_ROLES else "str")
    for role, column in FILE_COLUMNS.items():
        if role in scans:
            scans[column] = scans[role].map(lambda cell: str(opened.locate(cell)), "ignore").astype("str")
    scans = expand_files(scans, options, problems, dated=time in (None, "date"))

    # Where ids come from paths or headers, a row that failed there has been reported already.
    expected = ~problems.spoil(scans["_origin"]) | ("patient_id" in rows and not options.pattern)
    if not options.patient_per_image:
        if "patient_id" not in rows and scans["patient_id"].isna().all() and expected.any():
            raise _missing_column(table, "patient_id")
        required.append("patient_id")
    for role in required:
        for origin in scans.loc[scans[role].isna() & expected, "_origin"]:
            problems.add(origin, "is blank. Every scan needs one.", role)
    missing = [role for role, column in (("eye", "eye"), ("time", "day")) if scans[column].isna().all()]
    if advice := list(hints(labels.values(), missing)):
        warn(
            f"{table.name} gives no {' and no '.join(missing)}, so no visits pair. {some(advice, ' ')}",
            "missing-role",
        )
    return scans.assign(_time=time or "date")


def _missing_column(table: Table, role: str) -> InputError:
    others = ", read it from the paths with --pattern, or make each image a patient with --patient-per-image"
    return InputError(
        f"{table.name} gives no {role}; it has {table.headers()}. "
        f"Name its column with --column {role}=HEADER{others if role == 'patient_id' else ''}.",
        "missing-role",
    )


def _common_time(scans: pd.DataFrame) -> str | None:
    timed = scans.dropna(subset="day")
    kinds = set(timed["_time"])
    if len(kinds) < 2:
        return next(iter(kinds), None)
    kinds_per_patient = (timed["_time"] == "date").groupby(timed["patient_id"]).nunique()
    if (kinds_per_patient > 1).any():
        raise InputError(
            f"Patient {kinds_per_patient.idxmax()!r} has calendar dates in one source and time since "
            "baseline in another, so the gaps between them are unknown. Give time in one way.",
            "mixed-time",
        )
    return "mixed" if "date" in kinds else "day"


def _take_central(scans: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Keeps each volume's middle slice (the later of two), which `_central` marks, and rows without a slice.

    Rows with masks or layers stay too, and so do bad rows, which are yet to be reported.
    """
    was_central = central_rows(scans)
    listed = scans["slice"].mask(was_central)
    visits = listed.groupby(_volumes(scans.assign(slice=listed)))
    counts = visits.transform("nunique")
    middle = visits.rank(method="dense") == counts // 2 + 1
    central = was_central | (middle & (counts > 1))
    annotated = is_annotated(scans) & listed.notna() & ~middle
    kept = middle | listed.isna() | annotated | problems.spoil(scans["_origin"])
    unread = scans["volume_slices"][was_central] - 1 if was_central.any() else []
    if left_out := int(sum(unread) + (~kept).sum()):
        others = f", and {annotated.sum():,} others that have masks or layers" if annotated.any() else ""
        logger.info(
            f"Taking the central B-scan of {central.sum():,} volumes{others}, and leaving out {left_out:,} "
            "slices. --slices all takes every one, for a model of whole volumes (--unit visit)."
        )

    position = renumbered(scans, central, annotated)
    source_slice = scans["slice"].where(scans["slice"] != position)
    scans = scans.assign(slice=position, source_slice=source_slice, _central=central)
    return scans[kept].reset_index(drop=True)


def renumbered(scans: pd.DataFrame, central: pd.Series, annotated: pd.Series) -> pd.Series:
    """Returns the slices, with one number for each eye's `central` rows that no `annotated` other row has.

    The centres of a 25-slice and a 49-slice volume are one place, so they must be able to pair.
    """
    slices, eyes = scans["slice"], scans.groupby(["patient_id", "eye"], dropna=False).ngroup()
    centre = slices.where(central).groupby(eyes).transform("min")
    taken = (annotated & (slices == centre)).groupby(eyes).transform("any")
    return slices.mask(central, centre.mask(taken, slices.groupby(eyes).transform("min").clip(upper=0) - 1))


def central_rows(scans: pd.DataFrame) -> pd.Series:
    """Returns a mask of the listed scans that were taken as the centre of a volume."""
    return scans["_central"].eq(True) if "_central" in scans else pd.Series(False, scans.index)


def _volumes(scans: pd.DataFrame) -> pd.Series:
    """Returns a code for each row's volume, from its visit, protocol, DICOM series and, if need be, folder.

    Volumes with the same slice numbers may share a code, as they have one centre.
    """
    keys = ["patient_id", "eye", "day", "site", "protocol", "_series", "_folder"]
    table = scans.reindex(columns=[*keys, "slice"])

    def uneven() -> tuple[pd.Series, pd.Series]:
        codes = table.groupby(keys, dropna=False).ngroup()
        repeats = table["slice"].groupby([codes, table["slice"]]).transform("size")
        return codes, repeats.groupby(codes).transform("nunique") > 1

    table["_folder"] = scans["path"].str.replace("[^/]*$", "", regex=True).where(uneven()[1])
    codes, mixed = uneven()
    if mixed.any():
        raise InputError(
            f"{scans['_origin'][mixed.idxmax()]}: this visit has volumes of different lengths, and nothing "
            "tells their slices apart. Keep one, give each a folder of its own, or pass --slices all.",
            "ambiguous-slices",
        )
    return codes
