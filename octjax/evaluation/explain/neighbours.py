"""Finds the labelled scans that are most like a scan, as the encoder sees them."""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from octjax.inference.reference import Features

BLOCK = 2**24
"""The most similarities that are held at once."""
KIN = ("patient_id", "group_id", "pixel_hash", "source_hash")


def most_similar(
    features: Features, scans: pd.DataFrame, known: Features, known_scans: pd.DataFrame, count: int
) -> tuple[Int[np.ndarray, "scans count"], Float[np.ndarray, "scans count"]]:
    """Returns the nearest rows of `known` and their similarities, with -1 and NaN where there are too few.

    Similarity is the cosine between features, taken from the mean of `known`. A scan is never matched with a
    copy of itself, or with its own patient or group, as those would be alike whatever their disease.
    """
    centre = known.mean(axis=0)
    ours, theirs = (_unit(values - centre) for values in (features, known))
    both = pd.concat([scans, known_scans]).reindex(columns=KIN)
    codes = [np.split(both[name].factorize()[0], [len(scans)]) for name in KIN]
    rows, similarities = np.full((len(ours), count), -1), np.full((len(ours), count), np.nan)
    found = min(count, len(theirs))
    for start in range(0, len(ours), step := max(BLOCK // len(theirs), 1)):
        block = slice(start, start + step)
        cosines = ours[block] @ theirs.T
        for mine, others in codes:
            cosines[(mine[block, None] == others) & (others >= 0)] = -np.inf
        best = np.argpartition(-cosines, found - 1, axis=1)[:, :found]
        best = np.take_along_axis(best, np.take_along_axis(-cosines, best, 1).argsort(1, kind="stable"), 1)
        allowed = np.isfinite(values := np.take_along_axis(cosines, best, 1))
        rows[block, :found], similarities[block, :found] = (
            np.where(allowed, best, -1),
            np.where(allowed, values, np.nan),
        )
    return rows, similarities


def _unit(features: Features) -> Features:
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(np.finfo(np.float32).tiny)
