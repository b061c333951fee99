"""Takes the central B-scan of each volume, whether that is one file or has a row for each slice."""

import logging

import pandas as pd

from octjax.errors import InputError
from octjax.ingest.problems import Problems
from octjax.storage.roles import is_annotated

logger = logging.getLogger(__name__)


def take_central(scans: pd.DataFrame, problems: Problems) -> pd.DataFrame:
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
    if central.any():
        others = f", and {annotated.sum():,} others that have masks or layers" if annotated.any() else ""
        logger.info(
            f"Taking the central B-scan of {central.sum():,} volumes{others}; --slices all takes every one."
        )

    position = renumbered(scans, central, annotated)
    source_slice = scans["slice"].where(scans["slice"] != position)
    scans = scans.assign(slice=position, source_slice=source_slice, _central=central)
    return scans[middle | listed.isna() | annotated | problems.spoil(scans["_origin"])].reset_index(drop=True)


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
            "tells their slices apart. Keep one, give each a folder of its own, or pass --slices all."
        )
    return codes
