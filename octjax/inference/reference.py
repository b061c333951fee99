"""What a model met and scored where it was made, and whether that beats chance. Nothing is per scan."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from octjax.statistics import Draws, Estimate, estimate
from octjax.storage.summary import ClassCounts, InternalResults
from octjax.targets.base import Predictions, Target
from octjax.targets.calibration import WEAK_SIGNAL, Calibration
from octjax.targets.kinds import Labels

Features = Float[np.ndarray, "scans features"]
PERCENTILES = tuple(range(5, 100, 5))
FEWEST_SCANS = 10
"""Statistics of fewer scans would say little, and too much of each one."""
VARIANCE_FLOOR = 0.01
"""This share of the mean variance is added to each feature's, as some are nearly always zero."""
CHANCE = {"auroc": 0.5, "c_index": 0.5, "r2": 0.0}
"""The score of a model that knows nothing, for each metric by which that is judged."""
_WHERE = {
    "test": "On its test scans",
    "cross-validation": "In cross-validation",
    "validation": "On validation",
}


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """Runs and model files store these fields by name."""

    mean: Float[np.ndarray, " features"]
    std: Float[np.ndarray, " features"]
    percentiles: tuple[float, ...] = ()
    """The `PERCENTILES` of the distances of scans that were held out from `mean` and `std`."""

    @classmethod
    def fit(cls, train: Features, held_out: Features) -> "FeatureStatistics | None":
        """Returns None if either set is too small, or if the features do not vary."""
        if min(len(train), len(held_out)) < FEWEST_SCANS:
            return None
        mean, variance = train.mean(axis=0, dtype=float), train.var(axis=0)
        if not 0 < variance.mean() < np.inf:
            return None
        std = np.sqrt(variance + VARIANCE_FLOOR * variance.mean())
        plain = cls(mean.astype(np.float32), std.astype(np.float32))
        return cls(
            plain.mean, plain.std, tuple(np.percentile(plain.distances(held_out), PERCENTILES).tolist())
        )

    def distances(self, features: Features) -> Float[np.ndarray, " scans"]:
        """Returns the root mean square of each scan's z-scores, which is about 1 for a training scan."""
        return np.sqrt(np.square((features - self.mean) / self.std).mean(axis=1, dtype=float))


def internal_results(
    split: str,
    labels: Labels,
    scans: Predictions,
    scores: Mapping[str, Estimate],
    by_class: Mapping[str, Mapping[str, Draws]] = {},
    per: str = "scan",
    sizes: np.ndarray | None = None,
) -> InternalResults:
    """Returns a model's own results, which `validate` sets beside those of another cohort.

    If they are `per` visit, eye or patient, `sizes` has the number of scans in each.
    """
    codes, patients = labels.target.codes(scans.targets), scans.patients
    sizes = np.ones(len(codes), int) if sizes is None else sizes
    classes = [
        ClassCounts(
            name=name,
            scans=sizes[codes == code].sum(),
            patients=len(set(patients[codes == code])),
            sensitivity=estimate(by_class[name]["sensitivity"]) if name in by_class else None,
        )
        for code, name in enumerate(labels.target.class_names)
    ]
    counts = {"scans": sizes.sum(), "patients": len(set(patients)), "per": per}
    return InternalResults(split=split, classes=classes, scores=dict(scores), unit=labels.unit, **counts)


def against_chance(metric: str, low: float, high: float) -> str:
    """Says how an interval lies, in words that follow "is". They are empty if it lies above chance."""
    if low > CHANCE[metric]:
        return ""
    worse = high < CHANCE[metric]
    if metric == "r2":
        return f"{'worse' if worse else 'not clearly better'} than always giving the mean"
    return f"{'below' if worse else 'not clearly above'} chance (0.5)"


def caution_of(target: Target, calibration: Calibration | None, internal: InternalResults | None) -> str:
    """Returns any warning on a saved model, which its report, its card and `predict` all give.

    Its results in its own cohort decide where they have an interval. Otherwise the test on validation does.
    """
    decisions = target.decisions(calibration)
    metric = next((name for name in (internal.scores if internal else ()) if name in CHANCE), None)
    if not (internal and metric) or decisions["no_signal"] or np.isnan(internal.scores[metric][1:]).any():
        return decisions["caution"]
    verdict = against_chance(metric, *internal.scores[metric][1:])
    warning = f"{_WHERE[internal.split]}, the model is {verdict}, so do not rely on its predictions."
    return f"{warning * bool(verdict)} {decisions['caution'].replace(WEAK_SIGNAL, '')}".strip()
