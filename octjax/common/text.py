"""Makes texts alike that differ only in spaces, in the width of their letters, or by a spreadsheet."""

import pandas as pd

SPACES = " \t\r\n\v\f\u0085\u00a0\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
INVISIBLE = "\u00ad\u200b\u200e\u200f\u202a\u202c\u2060\ufeff"
PADDING = SPACES + INVISIBLE


def single_spaced(cells: pd.Series) -> pd.Series:
    """Turns each run of spaces of any kind into one plain space, and drops characters that do not show."""
    return cells.str.replace(f"[{INVISIBLE}]", "", regex=True).str.replace(f"[{SPACES}]+", " ", regex=True)


def half_width(cells: pd.Series) -> pd.Series:
    """Turns the full-width digits and letters of East Asian keyboards into plain ones."""
    wide = cells.str.contains("[\uff01-\uff5e]")
    return cells.mask(wide, cells[wide].str.normalize("NFKC").reindex(cells.index)) if wide.any() else cells


def id_keys(ids: pd.Series) -> pd.Series:
    """Undoes what a spreadsheet may do to an id, so that 007, 7 and 7.0 are alike, as are ab1 and AB1."""
    return half_width(single_spaced(ids)).str.lower().str.replace(r"^0*(\d+?)(?:\.0)?$", r"\1", regex=True)
