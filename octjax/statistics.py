"""The bootstrap over patients.

`Draws` hold a statistic of the test set as it is, followed by the same statistic of each resample. Draws made
with the same weights are paired, so their difference is the draws of a difference.
"""

import math
import zlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from scipy.special import ndtri, stdtrit

Draws = Float[np.ndarray, " 1+resamples"]
LEVEL = 0.95
SMALL_SAMPLE = 25
"""Set by simulation, for patients with unequal numbers of scans (`benchmarks/interval_coverage.py`)."""
_NOBODY = 0.005
"""The lightest 8% of Gamma(½) weights count as none, so that the interval of a share of 1 reaches 1."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __neg__(self) -> "Estimate":
        return Estimate(0 - self.value, 0 - self.high, 0 - self.low)  # 0 - 0.0 is not printed as "-0.00".


def patient_weights(
    patients: Shaped[np.ndarray, " scans"], resamples: int, seed: int, folds: int = 1, fewest: int = 0
) -> Float[np.ndarray, "scans 1+resamples"]:
    """Returns each scan's weight: 1 in the first column, then how often each resample drew its patient.

    Drawing all n patients would make intervals too narrow, so a resample draws fewer, which multiplies the
    variance by n / drawn. That factor is 1 + `SMALL_SAMPLE` / n, up to 2, and does what Student's t does for
    a mean. If only a part will be scored, its `fewest` patients take the place of n.

    With K `folds`, each tested patient has also trained the other folds' models, which would differ if they
    were fitted again. Nadeau and Bengio's correction for that replaces 1/K by 1/K + tested/trained, and so
    multiplies the variance by (2K − 1) / (K − 1).
    """
    names, patient = np.unique(patients, return_inverse=True)
    refitting = (2 * folds - 1) / (folds - 1) if folds > 1 else 1
    factor = max(1 + SMALL_SAMPLE / max(fewest or len(names), SMALL_SAMPLE), refitting)
    return _counts(len(names), max(round(len(names) / factor), 2), resamples, [seed])[patient]


def share(
    hits: Bool[np.ndarray, " scans"],
    among: Bool[np.ndarray, " scans"],
    patients: Int[np.ndarray, " scans"],
    weights: Float[np.ndarray, "scans 1+resamples"],
) -> Draws:
    """Returns the share of the scans `among` that are `hits`, such as a sensitivity.

    Resamples of patients who are all hits would all give 1. So each resample also gets a patient of hits and
    one of misses, with Gamma(½) weights, as in Jeffreys' interval. The same patients get the same weights,
    which keeps models paired.
    """
    names, patient, sizes = np.unique(patients[among], return_inverse=True, return_counts=True)
    if not len(names):
        return np.full(weights.shape[1], np.nan)
    added = _half_patients(zlib.crc32(names.astype("<i8").tobytes()), weights.shape[1])
    sides, whole = np.array([hits & among, ~hits & among]), sizes @ sizes / sizes.sum()
    # An added patient has as many misses as tend to come together. With none to judge by, all its scans.
    runs = np.array([np.bincount(patient, side[among]) for side in sides])
    together = ((runs**2).sum(axis=1) + whole**2 / 2) / (runs.sum(axis=1) + whole / 2)
    counts = sides.astype(weights.dtype) @ weights + added * together[:, None]
    total = counts.sum(axis=0)
    return np.divide(counts[0], total, out=np.full(len(total), np.nan), where=total > 0)


def with_a_guess(
    draws: Draws,
    guess: float,
    patients: Int[np.ndarray, " scans"],
    weights: Float[np.ndarray, "scans 1+resamples"],
) -> Draws:
    """Keeps the interval of a score from shrinking to nothing when a model makes few errors or none.

    As in `share`, each resample gains a patient with a Gamma(½) weight, here one on whom the model scores
    `guess`. `patients` and `weights` are of the scans on which the score rests most, such as the rarer class.
    Two models need not err on the same unseen patient, so they share these weights only if they score alike.
    """
    if not np.isfinite(draws[0]):
        return draws
    added = _half_patients(round(abs(draws[0]) * 1e4), len(draws))[0]
    drawn = len(np.unique(patients)) * drawn_share(weights)
    return draws + (guess - draws) * added / (added + drawn)


def drawn_share(weights: Float[np.ndarray, "scans 1+resamples"]) -> float:
    """Returns the size of a resample, as a share of the whole."""
    return float(weights[:, 1:].mean() / weights[:, 0].mean()) if weights[:, 1:].any() else 1.0


def mean_over_repeats(draws: Float[np.ndarray, "repeats 1+resamples"], stream: list[int]) -> Draws:
    """Returns the mean over repeats. Each resample also resamples the repeats, so intervals cover them.

    It draws as few as give the width of Student's interval, which is two of five. Equally many repeats with
    the same `stream` of random numbers are drawn alike, and so stay paired.
    """
    freedom, upper = max(len(draws) - 1, 1), (1 + LEVEL) / 2
    drawn = max(round(freedom * (ndtri(upper) / stdtrit(freedom, upper)) ** 2), 1)
    counts = _counts(len(draws), drawn, draws.shape[1] - 1, stream)
    return (counts * draws).sum(axis=0) / counts.sum(axis=0)


def estimate(draws: Draws) -> Estimate:
    """Returns the value with its 95% percentile interval, ignoring resamples where it is undefined."""
    defined = np.sort(draws[1:][~np.isnan(draws[1:])])
    if np.isnan(draws[0]) or not len(defined):
        return Estimate(float(draws[0]), np.nan, np.nan)
    # NumPy's "inverted_cdf" quantiles, but faster. Draws may be infinite, so none is interpolated.
    low, high = (defined[math.ceil(len(defined) * q) - 1] for q in ((1 - LEVEL) / 2, (1 + LEVEL) / 2))
    # Nearly all resamples of a perfect score may fall short of it, but an interval holds its own value.
    return Estimate(float(draws[0]), float(min(low, draws[0])), float(max(high, draws[0])))


def labels_to_match(
    sizes: Float[np.ndarray, " sizes"], curve: Float[np.ndarray, "sizes 1+resamples"], target: Draws
) -> Draws:
    """Returns the smallest of the ascending `sizes` at which the curve reaches the target, or infinity."""
    reached = curve >= target
    needed = np.where(reached.any(axis=0), sizes[reached.argmax(axis=0)], np.inf)
    return np.where(np.isnan(target), np.nan, needed)


def _half_patients(seed: int, columns: int) -> Float[np.ndarray, "2 columns"]:
    added = np.random.default_rng(seed).gamma(0.5, size=(2, columns))
    added[added < _NOBODY], added[:, 0] = 0, 0
    return added


def _counts(items: int, drawn: int, resamples: int, stream: list[int]) -> Float[np.ndarray, "items columns"]:
    counts = np.random.default_rng(stream).multinomial(drawn, np.full(items, 1 / items), resamples)
    return np.ascontiguousarray(np.vstack([np.ones(items), counts]).T, np.float32)
