"""The one verdict on whether a model beats chance, which its report, its card and `predict` all give."""

from octjax.targets.base import Target
from octjax.targets.calibration import WEAK_SIGNAL, Calibration
from octjax.training.tasks.reference import Inside

CHANCE = {"auroc": 0.5, "c_index": 0.5, "r2": 0.0}
"""The score of a model that knows nothing, for each metric by which that is judged."""
_WHERE = {
    "test": "On its test scans",
    "cross-validation": "In cross-validation",
    "validation": "On validation",
}


def against_chance(metric: str, low: float, high: float) -> str:
    """Says how an interval lies, in words that follow "is". They are empty if it lies above chance."""
    if low > CHANCE[metric]:
        return ""
    worse = high < CHANCE[metric]
    if metric == "r2":
        return f"{'worse' if worse else 'not clearly better'} than always giving the mean"
    return f"{'below' if worse else 'not clearly above'} chance (0.5)"


def caution_of(target: Target, calibration: Calibration | None, inside: Inside | None) -> str:
    """Returns any warning on a saved model, given its results for single scans of its own cohort.

    Those results decide where they have an interval. Otherwise the test that was made on validation does.
    """
    decisions = target.decisions(calibration)
    judged = [(name, x) for name, x in (inside.scores if inside else {}).items() if name in CHANCE]
    if inside is None or not judged or decisions["no_signal"]:
        return decisions["caution"]
    metric, score = judged[0]
    if (low := score["low"]) is None or (high := score["high"]) is None:
        return decisions["caution"]
    verdict = against_chance(metric, low, high)
    warning = f"{_WHERE[inside.split]}, the model is {verdict}, so do not rely on its predictions."
    return f"{warning * bool(verdict)} {decisions['caution'].replace(WEAK_SIGNAL, '')}".strip()
