"""A scan's geometry: the size of its pixels, the pattern of its volume, and its place in that volume."""

import re

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from octjax.storage.roles import source_slices

PLAUSIBLE_UM = {"spacing_y_um": (0.3, 250.0), "spacing_x_um": (0.3, 2_000.0), "spacing_z_um": (2.0, 3_000.0)}
"""A spacing in mm lies below these ranges. One in nm, a screen's, or a default of 1 mm lies above."""

MACULAR_RASTER, RASTER, OTHER = "macular raster", "raster", "other"
"""The patterns. A raster's B-scans run from left to right at even steps. A plain `RASTER` may be of the
macula or not, and `OTHER` is known to be another pattern or of another place."""

_OTHER_PATTERN = re.compile(
    r"radial|radiär|\bspoke|starburst|asterisk|crosshair|circ(?:le|ul|um)|vertical|(?<!etdrs )grid"
    r"|rnfl|papill|nerve|cornea|anterior|periph"
    r"|\b(?:star|stern|kreis|rings?|cross(?! section)|v(?! \d)|montage|other)\b"  # Topcon's V is vertical.
    r"|\b(?:dis[ck]|optic|onh|angle|lesion cent\w+)\b"
)
_RASTER = re.compile(r"cube|volum|raster|\b3 d\b")
_MACULA = re.compile(r"\b(?:m[aá][ck]ul|fove|p(?:ost|osterior)? ?pole)")
# Without a word for a raster, "line" is one line. Without one for the macula, a wide scan takes in the disc.
_LINE, _WIDE = re.compile(r"\bline\b"), re.compile(r"\bwide")


def is_plausible(role: str, spacing_um: ArrayLike) -> np.ndarray:
    """Whether a scan of an eye can have this spacing. NaN is not plausible."""
    least, most = PLAUSIBLE_UM[role]
    return np.greater_equal(spacing_um, least) & np.less_equal(spacing_um, most)


def pattern_of(*descriptions: object) -> str | None:
    """Returns the pattern that protocols and headers describe together, or None if they do not tell.

    One word against a macular raster outweighs all for it, as in "Macula Radial 6 lines".
    """
    text = " ".join(each for each in descriptions if isinstance(each, str))
    text = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=\D)", " ", text)
    words = re.sub(r"[\W_]+", " ", text).lower()
    raster, macular = _RASTER.search(words), _MACULA.search(words)
    if _OTHER_PATTERN.search(words) or (_LINE.search(words) and not raster):
        return OTHER
    if macular:
        return MACULAR_RASTER
    return OTHER if _WIDE.search(words) else RASTER if raster else None


def volume_codes(scans: pd.DataFrame) -> pd.Series:
    """Numbers the volumes of the rows that have a slice. A folder tells them apart if nothing else does."""
    keys = ["patient_id", "eye", "day", "protocol", "site", "_series"]
    table = scans.reindex(columns=[*keys, "frame", "path"])
    table = table.assign(slice=source_slices(scans)).dropna(subset="slice")
    # Within one file, each volume starts at a frame of its own.
    table = table.assign(
        file=table["path"].where(table["frame"].notna()), first=table["frame"] - table["slice"]
    )
    keys += ["file", "first"]
    visits = table.groupby(keys, dropna=False)["slice"]
    unclear = (visits.transform("nunique") < visits.transform("size")) | table["patient_id"].isna()
    table["folder"] = table["path"].astype("str").str.replace("[^/]*$", "", regex=True).where(unclear)
    return table.groupby([*keys, "folder"], dropna=False, sort=False).ngroup()


def with_places(scans: pd.DataFrame) -> pd.DataFrame:
    """Fills the blanks of `volume_slices` and `volume_place`, as far as the listed slices' numbers tell.

    Slices that run from 0 or 1 without a gap are a whole volume. Others have a place only if their
    volume's number of slices is known, and it is clear where the numbering starts.
    """
    known = scans.reindex(columns=["volume_slices", "volume_place", "frame"]).astype(float)
    if not (known["volume_place"].isna() & scans["slice"].notna()).any():
        return scans
    codes = volume_codes(scans)
    slices, given = source_slices(scans)[codes.index], known.loc[codes.index]
    low, high, listed = (slices.groupby(codes).transform(name) for name in ("min", "max", "nunique"))
    counted = (slices % 1 == 0).groupby(codes).transform("all") & (listed > 1)
    in_file = given["frame"].notna()  # A file's slices count from 0, and only its header says how many.
    whole = counted & (high - low + 1 == listed) & low.isin((0, 1)) & ~in_file
    count = given["volume_slices"].fillna(listed.where(whole))
    first = np.select([in_file | (low == 0), high - low + 1 == count, high == count], [0, low, 1], np.nan)
    place = (slices - first).where(counted & (slices >= first) & (high - first < count))
    return scans.assign(
        volume_slices=known["volume_slices"].fillna(count), volume_place=known["volume_place"].fillna(place)
    )
