"""Sets results against a reference: the CPU's, or the plain path's."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def compare(
    found: Mapping[str, np.ndarray], reference: Mapping[str, np.ndarray], tolerance: float
) -> dict[str, Any]:
    """The largest difference in any array, as a share of the largest magnitude in its reference.

    The row has an `error` if that is above the tolerance, or if the results differ in more than their
    numbers: in their names, their shapes, their text, or where they are not finite.
    """
    row = {"tolerance": tolerance, "largest_difference": None, "within_tolerance": False}
    if not reference:
        return row | {"error": "there are no results to compare"}
    if found.keys() != reference.keys():
        return row | {"error": f"only one side has {', '.join(sorted(found.keys() ^ reference.keys()))}"}
    differences = {name: difference(found[name], reference[name]) for name in reference}
    worst = max(differences, key=differences.__getitem__)
    if np.isinf(differences[worst]):
        return row | {"error": f"{worst} differs in its shape, its text or its missing values"}
    row |= {"largest_difference": float(f"{differences[worst]:.3g}")}
    row |= {"largest_in": worst if differences[worst] else None}
    if differences[worst] > tolerance:
        return row | {"error": f"{worst} differs by {differences[worst]:.3g}, above {tolerance:g}"}
    return row | {"within_tolerance": True}


def difference(found: np.ndarray, reference: np.ndarray) -> float:
    """max |found - reference| / max |reference|, or infinity for arrays that cannot be set side by side."""
    if found.shape != reference.shape:
        return np.inf
    if "U" in (found.dtype.kind, reference.dtype.kind):
        return 0.0 if np.array_equal(found, reference) else np.inf
    found, reference = found.astype(np.float64), reference.astype(np.float64)
    finite = np.isfinite(reference)
    if not np.isfinite(found[finite]).all():
        return np.inf
    if not np.array_equal(found[~finite], reference[~finite], equal_nan=True):
        return np.inf
    scale = np.abs(reference[finite]).max(initial=0) or 1.0
    return float(np.abs(found[finite] - reference[finite]).max(initial=0) / scale)
