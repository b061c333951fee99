"""What a private run has found besides its weights: noisy counts, centres, sizes and a calibration."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from octjax.errors import warn
from octjax.inference.labels import Head
from octjax.targets.base import Target
from octjax.targets.calibration import BY_SHARE
from octjax.targets.survival.hazards import HazardCalibration

SCALING = "scaling"
"""Their name among the frozen weights, with which they travel to the sites and into checkpoints."""
TOO_FEW = (
    "The patients, or those of a class, were so few that the noise may outweigh them. Test the model before "
    "any use. More sites or a larger ε would help."
)


def as_paid_for(
    head: Head, target: Target, scaling: dict[str, Any], guarantee: dict[str, Any] | None
) -> Head:
    """Returns the head with noisy counts. Its outputs are calibrated, so its threshold follows from those."""
    classes, calibration, caution = scaling["classes"], head.calibration, TOO_FEW * bool(scaling["doubtful"])
    if isinstance(calibration, HazardCalibration):  # How long anybody was followed is not known.
        calibration = replace(calibration, followed_days=calibration.horizons_days[-1], caution="")
    elif calibration:
        threshold = math.log(classes[1] / classes[0]) if target.positive_class else 0.0
        calibration = replace(calibration, threshold=threshold, goal=BY_SHARE, caution="")
    if caution:
        warn(caution, "few-patients")
    patients = round(float(classes.sum()))
    counts = dict.fromkeys(head.counts, 0) | {"train_patients": patients}
    privacy = guarantee and guarantee | {"caution": caution}
    return replace(head, calibration=calibration, labels=0, counts=counts, privacy=privacy)


def uncalibrated(outputs: int) -> dict[str, np.ndarray]:
    return {"slope": np.ones((), np.float32), "offset": np.zeros(outputs, np.float32)}
