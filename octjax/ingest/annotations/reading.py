"""Gives each scan its own mask and surfaces, from files that may hold those of a whole volume."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from octjax.errors import BadFile, InputError, some
from octjax.ingest import formats
from octjax.ingest.annotations.layer_files import Traced, read_layers
from octjax.ingest.annotations.mask_classes import Mask, classify
from octjax.ingest.annotations.mask_files import Fit, all_labels, is_labelme, read_masks
from octjax.ingest.formats.array_files import kind_of
from octjax.ingest.options import Options
from octjax.storage.roles import IGNORED, label_columns, source_slices

logger = logging.getLogger(__name__)

FILES = {"mask_path": "_mask_file", "layers_path": "_layers_file"}
COLUMNS = ["_whole", *(f"_{role}_{part}" for role in FILES for part in ("files", "page", "pages"))]
"""What `Annotations` reads in a row, beside its roles and files."""
STACKS_KEPT = 8
Row = dict[str, Any]


def with_mask_labels(options: Options, scans: pd.DataFrame) -> Options:
    """Numbers the labels of all labelme's files, unless the user has. A store then keeps those numbers."""
    files = scans.reindex(columns=["_mask_file"])["_mask_file"].dropna().unique()
    if options.mask_labels or not (labels := all_labels(map(Path, files))):
        return options
    logger.info(f"The masks' classes are {', '.join(f'{n} {name}' for n, name in enumerate(labels, 1))}.")
    return replace(options, mask_labels=labels)


def with_annotations(scans: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """Adds `COLUMNS`, and marks the rows that only give an earlier row's scan another mask or tracing.

    That earlier row gets all the files, and keeps the labels on which the rows agree.
    """
    joined = pd.Series(False, scans.index)
    if not (roles := [role for role in FILES if role in scans and scans[role].notna().any()]):
        return scans, joined
    keys = scans.reindex(columns=["_file", "frame", "patient_id", "eye", "day"])
    scan = keys.groupby(list(keys), dropna=False).ngroup()
    for role in roles:
        files = scans[FILES[role]]
        # A volume of many files has a page for each of its slices that are listed with this file.
        slices = source_slices(scans).groupby(files)
        several = files.groupby(scan).transform("nunique") > 1
        given = scans.loc[several & files.notna()].groupby(scan)
        lists = {number: dict(zip(rows[role], rows[FILES[role]], strict=True)) for number, rows in given}
        parts = {"page": slices.rank(method="dense") - 1, "pages": slices.transform("nunique")}
        parts["files"] = scan.map(lists.get)
        scans = scans.assign(**{f"_{role}_{part}": column for part, column in parts.items()})
        joined |= several
    if not joined.any():
        return scans, joined
    rows = scans[joined].groupby(scan)
    for name in label_columns(scans):
        scans[name] = scans[name].mask((rows[name].transform("nunique") > 1).reindex(scan.index).eq(True))
    for name in (*roles, *map(FILES.__getitem__, roles)):
        scans[name] = scans[name].fillna(rows[name].transform("first"))
    return scans, joined & scan.duplicated()


class Annotations:
    """Reads the masks and surfaces of rows. A stack is read once for the slices that follow each other.

    An error's message is a whole sentence, which starts with the file's name.
    """

    def __init__(self, options: Options, shared: "Annotations | None" = None) -> None:
        """One that reads for a single scan's file keeps all its stacks. `shared` keeps the latest few."""
        self._options = options
        latest = lru_cache(STACKS_KEPT)(lambda reader, file, fit: reader(Path(file), fit, options))
        self._read: Any = cache(shared._read) if shared else latest
        self._frames = cache(lambda file: sum(one.frames for one in formats.describe(Path(file), options)))

    def mask(self, row: Row, shape: tuple[int, int]) -> Mask:
        files, labels = _files(row, "mask_path"), self._options.mask_labels
        if len(files) > 1 and not labels:
            raise BadFile(
                f"{row['path']!r} has several masks: {some(list(map(repr, files)))}. If each is of one "
                "class, name the classes as those paths do, as in --mask-labels cyst,drusen. If they are "
                "of several graders, list one."
            )
        masks = {}
        for name, file in files.items():
            with _naming(name, file):
                page = self._page(row, "mask_path", file, shape)
                if is_labelme(Path(file)):
                    masks[name] = Mask(page.values, {})
                else:
                    mask = classify(page, self._options)
                    masks[name] = _of_one_label(mask, name, row["path"], labels) if labels else mask
        if not labels:
            return masks[row["mask_path"]]
        # A later class covers an earlier one, and what any file leaves ungraded is ungraded.
        drawn = [number for mask in masks.values() for number in np.unique(mask.classes) if number % IGNORED]
        if len(drawn) > len(set(drawn)):
            raise BadFile(f"{row['path']!r} has several masks of one class. List one grader's.")
        return Mask(np.max([mask.classes for mask in masks.values()], axis=0), {})

    def layers(self, row: Row, shape: tuple[int, int]) -> Traced:
        if len(files := _files(row, "layers_path")) > 1:
            raise BadFile(
                f"{row['path']!r} has several files of surfaces: {some(list(map(repr, files)))}. List one, "
                "with all its surfaces."
            )
        with _naming(row["layers_path"], row["_layers_file"]):
            return self._page(row, "layers_path", row["_layers_file"], shape)

    def _page(self, row: Row, role: str, file: str, shape: tuple[int, int]) -> Any:
        page, slices = row[f"_{role}_page"], row[f"_{role}_pages"]
        if in_volume := pd.notna(row["frame"]):
            page, slices = row["frame"], self._frames(row["_file"])
        array_file = Path(row["_file"]) if kind_of(Path(row["_file"])) else None
        fit = Fit(shape, int(slices) if slices > 1 else 1, array_file)
        pages = self._read(read_masks if role == "mask_path" else read_layers, file, fit)
        if len(pages) == 1 and fit.slices > 1 and in_volume and row["_whole"] == 1:
            raise BadFile(f"is of one B-scan, but {row['path']!r} has {fit.slices:,}. Say which, as `slice`.")
        if len(pages) > 1 and pd.isna(page):
            raise BadFile(f"is of {len(pages):,} B-scans. Say which this is, as `slice`.")
        return pages[int(page) if len(pages) > 1 else 0]


@contextmanager
def _naming(name: str, file: str) -> Iterator[None]:
    try:
        with formats.reading(Path(file)):
            yield
    except BadFile as error:
        raise InputError(f"{name!r} {error}", error.code) from error


def _files(row: Row, role: str) -> dict[str, str]:
    several = row[f"_{role}_files"]
    return several if isinstance(several, dict) else {row[role]: row[FILES[role]]}


def _of_one_label(mask: Mask, name: str, scan_name: str, labels: tuple[str, ...]) -> Mask:
    """Gives all that is drawn the class that the file's path names."""
    drawn = mask.classes % IGNORED > 0
    words = "|".join(re.escape(label.lower()) for label in sorted(labels, key=len, reverse=True))
    # A scan may be named for its diagnosis, and its masks for the scan.
    own = name.lower().replace(PurePosixPath(scan_name).stem.lower(), " ")
    pattern = re.compile(rf"(?<![^\W\d_])(?:{words})(?![^\W\d_])")
    named = set(pattern.findall(own) or pattern.findall(name.lower()))
    if not drawn.any():
        return mask
    if len(named) != 1 or np.ptp(mask.classes[drawn]):
        raise BadFile(
            f"must hold one class, and have one of its labels in its path ({some(list(labels))}). "
            "--mask-labels is for labelme's files, and for masks with a file for each class."
        )
    number = [label.lower() for label in labels].index(named.pop()) + 1
    return Mask(np.where(drawn, np.uint8(number), mask.classes), {})
