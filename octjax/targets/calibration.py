"""Turns logits into risks and decisions. Both are fitted on validation, as class weights inflate risks."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy.special
from jaxtyping import Float, Int, Shaped
from scipy.special import expit, log_softmax

from octjax import metrics

Logits = Float[np.ndarray, "scans outputs"]

NO_SIGNAL = (
    "Validation showed no signal: higher scores did not go with the class. So every scan gets the same risk "
    "and the same decision."
)
WEAK_SIGNAL = (
    "Validation did not show that the model beats chance, so its risks and decisions may mean nothing."
)
BY_SHARE = "share"
"""The `goal` of a private run's threshold."""
MIDWAY, FEW_SCANS = "midway", 30
"""The `goal` of a threshold, if a class has fewer validation scans than this."""
ONE_SIDED_95 = 1.645
_THRESHOLDS = {
    "sensitivity": metrics.threshold_for_sensitivity,
    "specificity": metrics.threshold_for_specificity,
}


class Goal(NamedTuple):
    """The sensitivity or the specificity that a threshold must reach on validation."""

    metric: str
    value: float


@dataclass(frozen=True)
class Calibration:
    """Runs and model files store these fields by name."""

    slope: float
    offset: float
    threshold: float
    """With two classes, the logit from which a scan is called positive."""
    goal: str = ""
    """What was asked of the threshold, such as "sensitivity of at least 0.9"."""
    caution: str = ""
    pooled: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields of other calibrations. A model of units has one for a "scan" alone, and a model of scans
    from an earlier release may have one for its pooled logits, such as "eye mean"."""
    shares: list[float] = field(default_factory=list)
    """With over two classes and a slope of 0, each class's share of validation, which is then its risk."""
    usual_risks: list[float] = field(default_factory=list)
    """With over two classes, their mean risks. Any are what a scan's risks are set against to decide."""

    def risks(self, logits: Logits) -> Float[np.ndarray, "scans outputs"]:
        """It and `decide` take NumPy's arrays, or JAX's when a model's `apply` is traced."""
        special: Any = jax.scipy.special if isinstance(logits, jax.Array) else scipy.special
        scaled = self.slope * logits.astype(float) + (np.log([self.shares]) if self.shares else self.offset)
        return special.expit(scaled) if logits.shape[1] == 1 else special.softmax(scaled, axis=1)

    def decide(self, logits: Logits) -> Int[np.ndarray, " scans"]:
        """Returns each scan's class. Where all scans have one risk, all get the likelier class."""
        if self.usual_risks:
            return (self.slope * logits.astype(float) - np.log([self.usual_risks])).argmax(axis=1)
        if logits.shape[1] > 1:
            return (logits if self.slope else self.risks(logits)).argmax(axis=1)
        positive = logits[:, 0].astype(float) >= self.threshold if self.slope else self.offset >= 0
        return (np.zeros(len(logits), bool) | positive).astype(int)

    def balanced(self, targets: np.ndarray, logits: Logits, usual: Logits) -> "Calibration":
        """Makes the decisions allow for rare classes, given these validation scans. Risks stay as they are.

        Of two classes, one may have too few scans to place the best cut, which then does worse on new
        patients than the middle between the classes. Of more, each risk is divided by its mean over the
        `usual` scans, if that raises the balanced accuracy. Those need no labels, and say more than the
        shares of a few chosen ones.
        """
        if not self.slope or self.goal:
            return self
        if logits.shape[1] == 1:
            sides = logits[targets > 0], logits[targets == 0]
            if not 0 < min(map(len, sides)) < FEW_SCANS:
                return self
            return replace(self, threshold=float(sides[0].mean() + sides[1].mean()) / 2, goal=MIDWAY)
        codes = targets.argmax(axis=1)
        weighed = replace(self, usual_risks=self.risks(usual).mean(axis=0).clip(metrics.NEVER).tolist())
        gained = (weighed.decide(logits) == codes).astype(int) - (self.decide(logits) == codes)
        return weighed if gained @ (1 / np.bincount(codes)[codes]) > 1e-9 else self

    def describe(self, binary: bool) -> dict[str, Any]:
        """Returns the threshold as a risk, the rule behind it, and any caution."""
        threshold, rule = None, "The predicted class is the one with the highest risk."
        if self.usual_risks:
            rule = (
                "The predicted class is the one whose risk is highest against its mean risk, as that raised "
                "the balanced accuracy on validation."
            )
        if binary and self.slope:
            threshold = float(expit(self.slope * self.threshold + self.offset))
            aim = f"a {self.goal}" if self.goal else "the best balanced accuracy"
            rule = f"The threshold was chosen on validation, for {aim}."
            if self.goal == BY_SHARE:
                rule = "The threshold is the share of positive training patients, for a balanced accuracy."
            if self.goal == MIDWAY:
                rule = "The threshold lies midway between the classes' mean scores on validation."
        elif binary:
            threshold, rule = 0.5, "No threshold could be chosen, as validation showed no signal."
        caution = self.caution if self.slope else NO_SIGNAL
        return {"threshold": threshold, "rule": rule, "no_signal": not self.slope, "caution": caution}

    def with_pooled(self, key: str, pooled: "Calibration") -> "Calibration":
        return replace(self, pooled=self.pooled | {key: asdict(pooled)})

    def for_pooled(self, key: str) -> "Calibration":
        """Returns the calibration that was fitted to such pooled logits or, if there is none, this one."""
        return type(self)(**self.pooled[key]) if key in self.pooled else self


def calibrate(
    targets: Float[np.ndarray, "scans outputs"],
    logits: Logits,
    patients: Shaped[np.ndarray, " scans"] | None = None,
    goal: Goal | None = None,
) -> Calibration:
    """Fits Platt's scaling for two classes, or a temperature for more. It never reverses the scans' order.

    Targets are softened as Platt did, or a validation set that is classed without error would give certainty.
    """
    from scipy.optimize import minimize  # slow to import, and `predict` fits nothing

    if not len(logits):
        return Calibration(1.0, 0.0, 0.0)
    binary = logits.shape[1] == 1
    truth = targets[:, 0] > 0
    if binary:
        soft = np.where(truth, (truth.sum() + 1) / (truth.sum() + 2), 1 / ((~truth).sum() + 2))[:, None]
    else:
        soft = (len(targets) * targets + 1) / (len(targets) + targets.shape[1])
    # The search is made on logits of unit spread, so that it ends alike for a timid probe and a bold one.
    centre = logits.mean() if binary else logits.mean(axis=1, keepdims=True)
    spread = float((logits - centre).std()) or 1.0
    scaled = (logits - centre) / spread

    def loss(parameters: np.ndarray) -> tuple[float, list[float]]:
        z = parameters[0] * scaled + parameters[1]
        normaliser = np.logaddexp(0, z) if binary else np.logaddexp.reduce(z, axis=1, keepdims=True)
        error = (np.exp(z - normaliser) - soft) / len(z)
        return (normaliser.sum() - (soft * z).sum()) / len(z), [(error * scaled).sum(), error.sum()]

    slope, offset = minimize(loss, [1.0, 0.0], jac=True, bounds=[(0, None), (None, None)]).x / [spread, 1]
    slope *= np.ptp(scaled) > 0  # the search has no reason to leave its start if all logits are equal
    caution = "" if _evidence(targets, logits, patients) > ONE_SIDED_95 else WEAK_SIGNAL
    if not binary:
        shares = [] if slope else soft.mean(axis=0, dtype=float).tolist()
        return Calibration(float(slope), 0.0, 0.0, caution=caution, shares=shares)
    threshold, scores, asked = 0.0, logits[:, 0].astype(float), ""
    if 0 < truth.sum() < len(truth):
        threshold = (
            _THRESHOLDS[goal.metric](truth, scores, goal.value)
            if goal
            else metrics.best_threshold(truth, scores)
        )
        asked = f"{goal.metric} of at least {goal.value:g}" if goal else ""
    return Calibration(float(slope), float(offset - slope * centre), threshold, asked, caution)


def _evidence(targets: np.ndarray, logits: Logits, patients: np.ndarray | None) -> float:
    """Returns the z of a rank test of whether the scores go with the classes, clustered by patient."""
    ranks = pd.DataFrame(logits if logits.shape[1] == 1 else log_softmax(logits, axis=1)).rank().to_numpy()
    products = ((targets - targets.mean(axis=0)) * (ranks - ranks.mean(axis=0))).sum(axis=1)
    sums = products if patients is None else np.bincount(pd.factorize(patients)[0], products)
    return float(sums.sum() / (np.linalg.norm(sums) or 1.0))
