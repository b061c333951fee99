"""The risk of an event within a window, with censoring: `COLUMN@DAYS`.

The head gives one logit, and is fitted by the likelihood of each scan's follow-up. Calibration, scores and
figures are those of two classes, on the scans whose outcome is known, with censoring weights.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import logit

from octjax import metrics
from octjax.metrics import Weights
from octjax.statistics import Draws
from octjax.storage.store import Store
from octjax.survival import CENSORED
from octjax.targets.base import Outputs, Pooling, Predictions, Targets
from octjax.targets.calibration import Calibration, Goal, calibrate
from octjax.targets.survival.conversion import Conversion
from octjax.targets.survival.follow_up import FollowUp, Forecast
from octjax.targets.survival.intervals import Times, cut_spans, interval_loss, without_thin_intervals

BAND_SCANS = 100
EXTRAPOLATED = "No validation scan was followed for the whole window, so the risks are extrapolated."


class Window(Conversion):
    """Its targets are the columns of `Times`, and three for the loss: the time free of the event and the
    event's span, both in windows, and 1 if the event counts."""

    kind = "window"
    note = (
        "Scores and counts of errors have censoring weights, from the tested scans. In other counts, a scan "
        "converts if its event may have come within the window, and any other scan does not."
    )

    @property
    def definition(self) -> str:
        return (
            f"A scan is positive if its eye converts within {self.task.window_days:g} days. Only scans "
            f"before conversion{self.at_risk_clause} are used. Each counts in the model's likelihood for as "
            f"long as it was followed, and calibration and scores have censoring weights. {self.timing}"
        )

    def read(self, store: Store) -> tuple[Targets, dict[str, int]]:
        follow_up, [window] = FollowUp.read(self.task, store), self.horizons
        targets, excluded = follow_up.times()
        times, visits = Times.of(targets), follow_up.visits
        # The fit follows a scan until the first time at which its outcome is known. A column of last visits
        # does not say when that is.
        visit = (visits.next(visits.day + window - 0.5) - visits.day).round().fillna(np.inf)
        until = np.where(follow_up.by_scans, visit, np.inf if self.task.last_free_label else window)
        counts = (times.event == 1) & (times.days <= until)
        # An eye that dies can no longer convert, so it stays free for the whole window (Fine and Gray).
        free = np.where(times.competing == 1, np.maximum(times.free, window), times.free).clip(max=until)
        for_loss = np.column_stack([free / window, counts * (times.days - free) / window, counts])
        return np.hstack([targets, for_loss + 0 * targets[:, :1]]).astype(np.float32), excluded

    def codes(self, targets: Targets) -> Int[np.ndarray, " scans"]:
        return self.may_convert(Times.of(targets), *self.horizons).astype(int)

    def is_certain(self, targets: Targets) -> np.ndarray:
        times, [window] = Times.of(targets), self.horizons
        ended = (times.event == 1) & (times.days <= window) | (times.competing == 1) & (
            times.free == times.days
        )
        return ended | (times.free >= window)

    def doubts(self, targets: Targets, patients: Int[np.ndarray, " scans"]) -> list[str]:
        return Forecast.doubts(self, targets, patients)

    def initial_bias(self, targets: Targets, positive_weight: float) -> Float[np.ndarray, " outputs"]:
        free, span, event = targets[:, -3:].T.astype(float)
        exposed = (1 + (positive_weight - 1) * event) @ (free + span / 2)
        return np.log(np.expm1([min(positive_weight * (event.sum() + 0.5) / (exposed + 1), 10)]), dtype="f")

    @staticmethod
    def loss(outputs: Array, targets: Array, positive_weight: float) -> Array:
        """The hazard is constant, and sums over the window to −log(1 − risk), which is softplus(logit)."""
        hazard, (free, span, event) = jax.nn.softplus(outputs[:, 0].clip(-30)), targets[:, -3:].T
        losses = interval_loss(hazard * free, hazard * span, jnp.log(hazard), event)
        return (1 + (positive_weight - 1) * event) * losses

    def for_least_squares(self, targets: Targets) -> Targets:
        free, span, event = targets[:, -3:].T
        return (event - (free + span / 2) * event.sum() / (free + span / 2).sum())[:, None]

    def main_score(self, targets: Targets, outputs: Outputs, weights: Weights, patients: np.ndarray) -> Draws:
        scans, case, weighted = self._known(targets, outputs[:, 0], weights)
        return metrics.auroc(case, outputs[scans, 0], weighted)

    def scores(self, predictions: Predictions, weights: Weights) -> dict[str, Draws]:
        scans, case, weighted = self._known(predictions.targets, _logits(predictions), weights)
        if not weighted[:, 0].any():
            return {metric.name: np.full(weights.shape[1], np.nan) for metric in self.metrics}
        known = predictions.take(scans)._replace(targets=case[:, None].astype(np.float32))
        return without_thin_intervals(Conversion(self.task).scores(known, weighted), weighted)

    def calibrate(
        self, targets: Targets, outputs: Outputs, patients: np.ndarray | None = None, goal: Goal | None = None
    ) -> Calibration:
        scans, case = self._drawn(targets, outputs[:, 0])
        fitted = calibrate(case, outputs[scans], None if patients is None else patients[scans], goal)
        if len(targets) and Times.of(targets).days.max() < self.horizons[0]:
            return replace(fitted, caution=f"{fitted.caution} {EXTRAPOLATED}".strip())
        return fitted

    def for_bins(self, targets: Targets, outputs: Outputs) -> tuple[np.ndarray, Targets, Outputs]:
        scans, case = self._drawn(targets, outputs[:, 0])
        [window] = self.horizons
        return (
            scans,
            np.where(case, [window, 1, window, 0, 1, 0, 1], [window, 0, window, 0, 1, 0, 0]),
            outputs[scans],
        )

    def prediction_columns(self, predictions: Predictions, store: Store) -> dict[str, Any]:
        names, times = np.array(self.class_names), Times.of(predictions.targets)
        truth = np.where(
            self.is_certain(predictions.targets), names[self.codes(predictions.targets)], "unknown"
        )
        status = np.array(["censored", "event", "competing"])[times.status]
        columns = {"truth": truth, "status": status, "days": times.days, "days free": times.free}
        return super().prediction_columns(predictions, store) | columns

    def figures(self, predictions: Predictions) -> dict[str, Any]:
        scans, case = self._drawn(predictions.targets, _logits(predictions), most_bands=1)  # as in the scores
        drawn = predictions.take(scans)._replace(targets=case)
        followed = Times.of(predictions.targets).days.max() >= self.horizons[0]
        return Conversion(self.task).figures(drawn) if followed else {}

    def pooling(self, how: str = "mean") -> Pooling:
        rule = f"score is the {'mean' if how == 'mean' else 'highest'} of its scans' logits."
        return super().pooling(how)._replace(rule=rule)

    def _known(
        self, targets: Targets, logits: np.ndarray, weights: Weights
    ) -> tuple[np.ndarray, np.ndarray, Weights]:
        return cut_spans(Times.of(targets), logits, self.horizons).at(self.horizons[0], weights)

    def _drawn(self, targets: Targets, logits: np.ndarray, most_bands: int = 8) -> tuple[np.ndarray, Targets]:
        """Returns as many scans again, with sure classes, drawn at even steps in proportion to their weights.

        They stand for the cohort without censoring, to within one scan on either side of any threshold.
        """
        if not len(targets):
            return np.zeros(0, int), np.zeros((0, 1), np.float32)
        # Eyes at high risk are often followed for longer, so each band of logits has its own weights.
        count = np.clip(len(targets) // BAND_SCANS, 1, most_bands)
        band = np.searchsorted(np.quantile(logits, np.arange(1, count) / count), logits)
        bands, times, [window] = band[:, None] == np.unique(band), Times.of(targets), self.horizons
        # Where no scan of a band was followed so long, weights cannot help, and the likelihood goes on alone.
        unseen = ~(bands @ ((times.days >= window) @ bands)) & (times.status == CENSORED)
        pieces = cut_spans(times._replace(days=np.where(unseen, window, times.days)), logits, self.horizons)
        scans, case, weighted = pieces.at(window, bands.astype(float))
        order = np.lexsort([logits[scans], case])
        up_to = weighted[order].sum(axis=1).cumsum()
        drawn = order[np.searchsorted(up_to, np.arange(0.5, up_to[-1] if len(up_to) else 0))]
        return scans[drawn], case[drawn, None].astype(np.float32)


def _logits(predictions: Predictions) -> np.ndarray:
    """Returns what ranks the scans of all folds together."""
    return logit(predictions.risks[:, 0].clip(metrics.NEVER, 1 - metrics.NEVER))
